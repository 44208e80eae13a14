"""How much memory this process may use, and how much of that each shard gets."""

import contextlib
import math
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from apex_replay_server.config.options import Options

# What a shard takes before it holds anything. Of the rest, one fraction is the budget of its
# tables, and one is for the buffers that it shares with clients. What is left is for messages.
_SHARD_BYTES = 150_000_000
_TABLES_FRACTION = 0.8
_SHARED_FRACTION = 0.1
# Past memory.high the kernel does not kill a process, but slows it almost to a halt.
_V2_FILES = ("memory.max", "memory.high")
# memory.stat has the limit of parents that a container cannot see, such as its task's on ECS.
_V1_FILES = ("memory.limit_in_bytes", "memory.stat")
# A number alone, or that line of memory.stat. A file with no limit says "max".
_LIMIT = re.compile(r"^(?:hierarchical_memory_limit )?([0-9]+)$", re.MULTILINE)


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's memory, and the limits of the process's cgroup and its parents."""
    limits = [int(psutil.virtual_memory().total)]
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        memberships = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            folder = root / "sys/fs/cgroup"
            names = _V2_FILES
        elif "memory" in controllers.split(","):
            folder = root / "sys/fs/cgroup/memory"
            names = _V1_FILES
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for each in (own, *own.parents):
            for name in names:
                with contextlib.suppress(OSError):  # a container sees only some of these
                    limits += map(int, _LIMIT.findall((folder / each / name).read_text()))
    return min(limits)


def memory_for_local() -> int:
    """The limit that a Local goes by. It is lower than the process's if its program is large."""
    limit = memory_limit_bytes()
    # Rounded up, so that the next run of the program mostly gets the same.
    step = limit / 32
    program_bytes = step * math.ceil(psutil.Process().memory_info().rss / step)
    # A Local has no buffers to share, so its tables may have their fraction too.
    fraction = (_TABLES_FRACTION + _SHARED_FRACTION) / _TABLES_FRACTION
    return _SHARD_BYTES + int(fraction * max(limit - program_bytes, limit / 8))


class ShardMemory(NamedTuple):
    budget_bytes: int
    shared_bytes: int


def shard_memory(options: Options) -> ShardMemory:
    limit = memory_limit_bytes() / (options.service.shards + options.neighbours)
    limit = min(limit, options.shard_memory_bytes or limit)
    free = max(limit - _SHARD_BYTES, limit / 8)
    return ShardMemory(int(_TABLES_FRACTION * free), int(_SHARED_FRACTION * free))

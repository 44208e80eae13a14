"""How much memory this process may use, and how much of that each table gets."""

import contextlib
import re
from pathlib import Path, PurePosixPath

import psutil

from apex_replay_server.config.options import Options

# What a shard takes beside its tables, and the fraction of the rest that they may fill by default.
_SHARD_BYTES = 150_000_000
_TABLES_FRACTION = 0.8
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
            folder, names = root / "sys/fs/cgroup", _V2_FILES
        elif "memory" in controllers.split(","):
            folder, names = root / "sys/fs/cgroup/memory", _V1_FILES
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for each in (own, *own.parents):
            for name in names:
                with contextlib.suppress(OSError):  # a container sees only some of these
                    limits += map(int, _LIMIT.findall((folder / each / name).read_text()))
    return min(limits)


def shard_max_bytes(options: Options) -> dict[str, int]:
    """Each table's max_bytes for one shard. Those that set none share what the others leave."""
    service = options.service
    given = {
        n: t.max_bytes // service.shard_count for n, t in options.tables.items() if t.max_bytes
    }
    limit = memory_limit_bytes() / (service.shards + options.neighbours)
    limit = min(limit, options.shard_memory_bytes or limit)
    free = max(_TABLES_FRACTION * (limit - _SHARD_BYTES) - sum(given.values()), limit / 10)
    each = int(free / max(len(options.tables) - len(given), 1))
    return {name: given.get(name, each) for name in options.tables}

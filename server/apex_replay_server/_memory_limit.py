"""How much memory this process may use, and its tables' shares of that."""

import contextlib
from pathlib import Path, PurePosixPath

import psutil

from apex_replay_server._options import Options

# What a shard takes beside its tables, and the share of the rest that they may fill by default.
_SHARD_BYTES = 150_000_000
_TABLES_SHARE = 0.8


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
            folder, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            folder, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for each in (own, *own.parents):
            # A container sees only some of these, and "max" means that there is no limit.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / each / name).read_text()))
    return min(limits)


def shard_max_bytes(options: Options) -> dict[str, int]:
    """Each table's max_bytes for one shard. Those that set none share what the others leave."""
    service = options.service
    given = {
        n: t.max_bytes // service.shard_count for n, t in options.tables.items() if t.max_bytes
    }
    limit = memory_limit_bytes() / (service.shards + options.neighbours)
    limit = min(limit, options.shard_memory_bytes or limit)
    free = max(_TABLES_SHARE * (limit - _SHARD_BYTES) - sum(given.values()), limit / 10)
    each = int(free / max(len(options.tables) - len(given), 1))
    return {name: given.get(name, each) for name in options.tables}

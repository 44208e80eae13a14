"""How much memory this process may use."""

import contextlib
from pathlib import Path, PurePosixPath

import psutil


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

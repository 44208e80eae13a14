"""A memory cgroup to run a program in. It needs Linux and root."""

import contextlib
import os
from pathlib import Path


@contextlib.contextmanager
def capped_group(cap_bytes):
    """A new cgroup below this process's own, of version 1 or 2."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    _, kind, own = max((line for line in lines if line[1] in ("", "memory")), key=lambda x: x[1])
    group = Path("/sys/fs/cgroup", kind, own.lstrip("/"), f"apex-replay-{os.getpid()}")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if kind else "memory.max")).write_text(str(cap_bytes))
        yield group
    finally:
        group.rmdir()


def inside(group, *command):
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs", *command]

"""Runs a command with only loopback for a network, and so that none of its processes outlive it."""

import os

from building import attempt, need
from support import missing

_ISOLATED = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(["--map-root-user"] if os.geteuid() else []),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def isolated():
    """What to put before the command. Its mounts are its own too."""
    need("unshare", "ip")
    if attempt(*_ISOLATED, "true").returncode != 0:
        missing("the right to make namespaces")
    return _ISOLATED

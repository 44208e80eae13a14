"""How many connections a shard takes, and the warning when it has that many."""

import contextlib
import logging
import sys
import threading
import time

import psutil

from apex_replay_core import limits

log = logging.getLogger("apex_replay_server")

# File descriptors that connections leave for the data directory and the libraries.
_OTHER_FILES = 128
_WANTED_FILES = limits.CONNECTIONS + _OTHER_FILES
_CHECK_INTERVAL_S = 1.0
_WARNING_GAP_S = 60.0
# Listing thousands of sockets is slow, so checks are spaced to take at most this much of the time.
_CHECKING_FRACTION = 0.01


def allow_connections() -> int:
    """The most to accept, once the limit on open files is raised for them as far as it can be."""
    if sys.platform == "win32":
        return limits.CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):
            allowed = soft
    return max(allowed - _OTHER_FILES, allowed // 2)


def warn_at_limit(address: str, port: int, limit: int) -> None:
    """Starts a thread that counts the connections to `port`. gRPC refuses the excess silently."""
    watch = threading.Thread(target=_watch, args=(address, port, limit), daemon=True)
    watch.start()


def _watch(address: str, port: int, limit: int) -> None:
    process = psutil.Process()
    pause_s = _CHECK_INTERVAL_S
    while True:
        time.sleep(pause_s)
        began = time.thread_time()
        if _is_at_limit(process, port, limit):
            log.warning(
                "the shard on %s is at its limit of %s connections, and refuses new clients until "
                "one closes. Each client makes one, so close those not in use, or let one Actor "
                "write for several environments.%s",
                *(address, f"{limit:,}", _how_to_raise(limit)),
            )
            pause_s = _WARNING_GAP_S
        else:
            pause_s = max((time.thread_time() - began) / _CHECKING_FRACTION, _CHECK_INTERVAL_S)


def _is_at_limit(process: psutil.Process, port: int, limit: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide the sockets
        if sys.platform == "win32":
            open_files = process.num_handles()
        else:
            open_files = process.num_fds()
        if open_files >= limit:
            sockets = process.net_connections("tcp")
            return sum(1 for each in sockets if each.raddr and each.laddr[1:] == (port,)) >= limit
    return False


def _how_to_raise(limit: int) -> str:
    if limit >= limits.CONNECTIONS:
        return ""
    return (
        f" With a hard limit on open files (ulimit -Hn) of {_WANTED_FILES}, it would take "
        f"{limits.CONNECTIONS:,}."
    )

"""A program's clients store what they hold before the service that it started for them stops.

If something is lost where no caller could be given an error, the process ends with status 1,
or with the program's own status of failure if a client's `with` block has seen that.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection

log = logging.getLogger("apex_replay")

# The client library adds a function to each, which acts on its clients of a service on these ports.
client_storers: list[Callable[[Collection[int]], None]] = []  # stores what they hold
client_closers: list[Callable[[Collection[int]], None]] = []  # closes them, as the program ends

_FAILURE = "_apex_replay_failure"
_failing_status = [1]  # a list, so that a _Failure sees later changes


class OwnService:
    """Closes a service at exit, and puts this process's clients first whenever it stops."""

    def __init__(self, close: Callable[[], None], ports: Collection[int]) -> None:
        self._close, self._ports = close, ports
        atexit.register(self._close_at_exit)

    def stop(self, stop_shards: Callable[[], None]) -> None:
        """For the service's `close`. The shards stop even if this raises for a client."""
        atexit.unregister(self._close_at_exit)
        ports = self._ports
        self._ports = ()  # by a second call, another service may have them
        try:
            for store_for_clients in client_storers:
                store_for_clients(ports)
        finally:
            stop_shards()

    def _close_at_exit(self) -> None:
        try:
            for close_clients in client_closers:
                close_clients(self._ports)
        finally:
            close_or_fail(self._close, "Server")


def close_or_fail(close: Callable[[], None], kind: str) -> None:
    """For a `close` that no caller waits for, and that raises only if something is lost."""
    try:
        close()
    except (Exception, KeyboardInterrupt) as error:
        why = str(error) or "it was interrupted"
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            _failing_status[0] = 130  # as a shell reports a program that Ctrl-C has ended
        log.error(
            "closing the %s failed, so this process will end with status %d: %s",
            *(kind, _failing_status[0], why),
        )
        if not _has_failed():
            setattr(sys, _FAILURE, _Failure())


def note_ending(error: BaseException | None) -> None:
    """If `error` is the program's request for a status of failure, a loss keeps that status."""
    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
        is_failing = isinstance(error.code, int) and 0 < error.code < 256
        _failing_status[0] = int(error.code or 1) if is_failing else 1


def end_now_if_failed() -> None:
    """For a process that is about to end with no clean-up, as a forked one of multiprocessing."""
    if _has_failed():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
                stream.flush()
        os._exit(_failing_status[0])


def _has_failed() -> bool:
    failure = getattr(sys, _FAILURE, None)
    return failure is not None and failure.pid == os.getpid()


class _Failure:
    """Ends its process with a status of failure when the interpreter frees it.

    A function of `atexit` cannot change the status, and to end the process there would skip the
    program's other such functions and leave its files unwritten. So this is kept in the module
    `sys`, which the interpreter empties after all others.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        # By then, this module's names are gone.
        self._getpid = os.getpid
        self._exit = os._exit
        self._status = _failing_status

    def __del__(self) -> None:
        if self._getpid() == self.pid:
            self._exit(self._status[0])

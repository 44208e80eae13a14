"""The order in which a program's clients and its own service close as it ends.

Clients store what they hold before the service that the program started for them stops. If
something is lost where no caller could be given an error, the process ends with status 1, or with
the program's own status of failure if a client's `with` block has seen that.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection
from typing import Protocol

log = logging.getLogger("apex_replay")


class Clients(Protocol):
    """This process's open clients. The server cannot import them, so they register here."""

    def store_before_stop(self, ports: Collection[int]) -> None:
        """Stores what the clients of the service on these ports hold, and leaves them open."""

    def close_before_stop(self, ports: Collection[int]) -> None:
        """Closes the clients of the service on these ports, as the program ends."""

    def close_all(self) -> None: ...


class _Process:
    """What is known of how this process ends. A forked child starts with a new one."""

    def __init__(self) -> None:
        self.is_exiting = False
        self.has_child_finalizers = False
        self.error_of_child: BaseException | None = None


_clients: list[Clients] = []  # empty unless the client library has been imported
_processes: dict[int, _Process] = {}  # by process id

_FAILURE = "_apex_replay_failure"
_failing_status = [1]  # a list, so that a _Failure sees later changes


def register_clients(clients: Clients) -> None:
    """Closing them at exit also keeps their threads out of gRPC then, which could crash."""
    _clients.append(clients)
    atexit.register(_close_all_clients)


def is_exiting() -> bool:
    return _this_process().is_exiting


def _this_process() -> _Process:
    return _processes.setdefault(os.getpid(), _Process())


def _close_all_clients() -> None:
    _this_process().is_exiting = True
    for clients in _clients:
        clients.close_all()


class OwnService:
    """Closes a service at exit, and puts this process's clients first whenever it stops."""

    def __init__(self, close: Callable[[], None], ports: Collection[int]) -> None:
        self._close = close
        self._ports = ports
        atexit.register(self._close_at_exit)

    def stop(self, stop_shards: Callable[[], None]) -> None:
        """For the service's `close`. The shards stop even if this raises for a client."""
        atexit.unregister(self._close_at_exit)
        ports = self._ports
        self._ports = ()  # by a second call, another service may have them
        try:
            for clients in _clients:
                clients.store_before_stop(ports)
        finally:
            stop_shards()

    def _close_at_exit(self) -> None:
        _this_process().is_exiting = True
        try:
            for clients in _clients:
                clients.close_before_stop(self._ports)
        finally:
            close_or_fail(self._close, "Server")


# Children of multiprocessing


def close_clients_at_end_of_child() -> None:
    """Does nothing unless this process is a child of multiprocessing.

    A "fork" or "forkserver" child ends without running `atexit`, and no child sets
    `sys.last_value` when an error ends it.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if not multiprocessing or not multiprocessing.parent_process():
        return
    process = _this_process()
    if not process.has_child_finalizers:
        process.has_child_finalizers = True
        multiprocessing.util.Finalize(None, _note_error_of_child, exitpriority=1)
        if multiprocessing.get_start_method(allow_none=True) != "spawn":
            multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


def error_of_child() -> BaseException | None:
    """The error that is ending this child. Python 3.13 and later show none to a finalizer."""
    return _this_process().error_of_child


def _note_error_of_child() -> None:
    _this_process().error_of_child = sys.exception()
    note_ending(sys.exception())


def _end_child() -> None:
    """Runs before the child waits for its other threads, which may still use clients."""
    if _other_threads():
        threading.Thread(target=_close_after_other_threads, name="apex-replay close").start()
    else:
        _close_all_clients()
        # After the child's other finalizers, such as those that empty its queues.
        finalize = sys.modules["multiprocessing"].util.Finalize
        finalize(None, _end_now_if_failed, exitpriority=-1000)


def _close_after_other_threads() -> None:
    while threads := _other_threads():
        threads[0].join()
    _close_all_clients()
    _end_now_if_failed()


def _other_threads() -> list[threading.Thread]:
    """Those that the process waits for before it ends."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [thread for thread in others if not thread.daemon and thread.is_alive()]


# The exit status


def close_or_fail(close: Callable[[], None], kind: str) -> None:
    """For a `close` that no caller waits for, and that raises only if something is lost."""
    try:
        close()
    except (Exception, KeyboardInterrupt) as error:
        fail_process(error, kind)


def fail_process(error: BaseException, kind: str) -> None:
    """Logs that closing a `kind` has lost something, and has the process end in failure."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _failing_status[0] = 130  # as a shell reports a program that Ctrl-C has ended
    log.error(
        "closing the %s failed, so this process will end with status %d: %s",
        kind,
        _failing_status[0],
        str(error) or "it was interrupted",
    )
    if not _has_failed():
        setattr(sys, _FAILURE, _Failure())


def note_ending(error: BaseException | None) -> None:
    """If `error` is the program's request for a status of failure, a loss keeps that status."""
    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
        is_failing = isinstance(error.code, int) and 0 < error.code < 256
        _failing_status[0] = int(error.code or 1) if is_failing else 1


def _end_now_if_failed() -> None:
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

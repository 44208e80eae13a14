"""Closes the clients that a program has left open: when it drops them, and when it ends."""

import _thread
import atexit
import os
import sys
import threading
from collections.abc import Collection
from typing import Protocol

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.waits import deadline_in, start_thread
from apex_replay._flow.deadlines import Deadline
from apex_replay._local.cluster import LocalCluster
from apex_replay_proto import exit_order

# How long a client may still send once its program is on its way out.
LEAVING_S = 2.0


class _Client(Protocol):
    cluster: Cluster
    closes_when_dropped: bool
    is_dropped: bool
    timeout_when_dropped_s: float | None

    def note_fork(self) -> None: ...

    def close_quietly(self, deadline: Deadline) -> None: ...

    def close_if_done(self) -> None: ...


# A dict's methods are atomic, so any thread may use this with no lock.
_open_clients: dict[_Client, None] = {}
# The ids of processes, since a forked child inherits them.
_exiting_pid = _finalizer_pid = 0


def add(client: _Client) -> None:
    _open_clients[client] = None


def discard(client: _Client) -> None:
    _open_clients.pop(client, None)


def is_exiting() -> bool:
    return _exiting_pid == os.getpid()


def close_dropped(client: _Client) -> None:
    """The garbage collector calls this at any point of any thread, so it takes no lock."""
    if client not in _open_clients or not client.closes_when_dropped:
        return
    if isinstance(client.cluster, LocalCluster):
        client.is_dropped = True
        client.cluster.transport.postpone(client.close_if_done)
    else:
        deadline = deadline_in(client.timeout_when_dropped_s)
        # Thread.start takes a lock and waits, so it is left to a bare thread.
        _thread.start_new_thread(start_thread, ("close", client.close_quietly, deadline))


def close_at_end_of_child() -> None:
    """A "fork" or "forkserver" child of multiprocessing ends without running `atexit`."""
    global _finalizer_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if _finalizer_pid == os.getpid() or not multiprocessing or not multiprocessing.parent_process():
        return
    _finalizer_pid = os.getpid()
    if multiprocessing.get_start_method(allow_none=True) != "spawn":
        multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


def _end_child() -> None:
    """Runs before the child waits for its other threads, which may still use clients."""
    if _other_threads():
        threading.Thread(target=_close_after_other_threads, name="apex-replay close").start()
    else:
        _close_all()


def _close_after_other_threads() -> None:
    while threads := _other_threads():
        threads[0].join()
    _close_all()


def _other_threads() -> list[threading.Thread]:
    """Those that the process waits for before it ends."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [thread for thread in others if not thread.daemon and thread.is_alive()]


@atexit.register
def _close_all() -> None:
    """This also keeps threads out of gRPC while the interpreter ends, which could crash it."""
    _close_on_exit(list(_open_clients))


def _close_clients_of(ports: Collection[int]) -> None:
    """A host has many names, so a client of another one with the same port closes early too."""
    if own := [c for c in list(_open_clients) if any(a.port in ports for a in c.cluster.given)]:
        _close_on_exit(own)


def _close_on_exit(clients: list[_Client]) -> None:
    global _exiting_pid
    _exiting_pid = os.getpid()
    # Those that cannot reach their service share one wait, and take none from the others.
    shared = deadline_in(LEAVING_S)
    for client in clients:
        client.close_quietly(deadline_in(LEAVING_S) if client.cluster.live() else shared)


def _note_fork() -> None:
    for client in list(_open_clients):
        client.note_fork()


exit_order.client_closers.append(_close_clients_of)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

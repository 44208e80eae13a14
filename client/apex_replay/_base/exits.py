"""Closes the clients that a program has left open: when it drops them, and when it ends."""

import _thread
import atexit
import os
import sys
import threading
from collections.abc import Collection
from typing import Protocol

from apex_replay._deadlines import Deadline
from apex_replay._local.cluster import LocalCluster
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.waits import deadline_in, start_thread
from apex_replay_core import exit_order

# How long a client may still send once its program is on its way out, if no steps are at stake or
# the program is in a hurry.
LEAVING_S = 2.0
# How long an actor with no timeout may, since a program must end some time.
PATIENCE_S = 60.0


class OpenClient(Protocol):
    cluster: Cluster
    source: Source
    timeout_s: float | None
    holds_steps: bool
    closes_when_dropped: bool
    is_dropped: bool
    timeout_when_dropped_s: float | None

    def note_fork(self) -> None: ...

    def note_service_stops(self) -> None: ...

    def has_steps_at_stake(self) -> bool: ...

    def has_service_stopped(self) -> bool: ...

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None: ...

    def discard_held(self, deadline: Deadline) -> None: ...

    def close_unattended(self, deadline: Deadline) -> None: ...

    def close_if_done(self) -> None: ...


# A dict's methods are atomic, so any thread may use this with no lock.
_open_clients: dict[OpenClient, None] = {}
# The ids of processes, since a forked child inherits them.
_exiting_pid = _finalizer_pid = _hurried_pid = 0


def add(client: OpenClient) -> None:
    _open_clients[client] = None


def discard(client: OpenClient) -> None:
    _open_clients.pop(client, None)


def open_clients() -> list[OpenClient]:
    """Those that this process can use."""
    return [client for client in list(_open_clients) if not client.cluster.is_forked]


def is_hurried(error: BaseException | None) -> bool:
    """An Unavailable has just shown that waiting is useless, and Ctrl-C asks for none."""
    return isinstance(error, KeyboardInterrupt | ConnectionError)


def wait_to_leave_s(client: OpenClient, is_service_up: bool = False) -> float:
    """How long a client may take to close, if its program is ending."""
    is_useless = client.has_service_stopped() and not is_service_up
    if is_useless or not client.has_steps_at_stake():
        return LEAVING_S
    return _patience_s(client, getattr(sys, "last_value", None))


def _patience_s(client: OpenClient, error: BaseException | None) -> float:
    """For a client that has something to store, while `error` is ending the program."""
    if is_hurried(error) or _hurried_pid == os.getpid():
        return LEAVING_S
    return client.timeout_s or PATIENCE_S


def is_exiting() -> bool:
    return _exiting_pid == os.getpid()


def close_dropped(client: OpenClient) -> None:
    """The garbage collector calls this at any point of any thread, so it takes no lock."""
    if client not in _open_clients or not client.closes_when_dropped:
        return
    if isinstance(client.cluster, LocalCluster):
        client.is_dropped = True
        client.cluster.transport.postpone(client.close_if_done)
    else:
        deadline = deadline_in(client.timeout_when_dropped_s)
        # Thread.start takes a lock and waits, so it is left to a bare thread.
        _thread.start_new_thread(start_thread, ("close", client.close_unattended, deadline))


def close_at_end_of_child() -> None:
    """For a child of multiprocessing, which sets no `sys.last_value` when an error ends it.

    A "fork" or "forkserver" child also ends without running `atexit`.
    """
    global _finalizer_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if _finalizer_pid == os.getpid() or not multiprocessing or not multiprocessing.parent_process():
        return
    _finalizer_pid = os.getpid()
    multiprocessing.util.Finalize(None, _note_error_of_child, exitpriority=1)
    if multiprocessing.get_start_method(allow_none=True) != "spawn":
        multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


def _note_error_of_child() -> None:
    """From Python 3.13 on, this sees none, since the error is over before any finalizer runs."""
    global _hurried_pid
    exit_order.note_ending(sys.exception())
    if is_hurried(sys.exception()):
        _hurried_pid = os.getpid()


def _end_child() -> None:
    """Runs before the child waits for its other threads, which may still use clients."""
    if _other_threads():
        threading.Thread(target=_close_after_other_threads, name="apex-replay close").start()
    else:
        _close_all()
        # After the child's other finalizers, such as those that empty its queues.
        finalize = sys.modules["multiprocessing"].util.Finalize
        finalize(None, exit_order.end_now_if_failed, exitpriority=-1000)


def _close_after_other_threads() -> None:
    while threads := _other_threads():
        threads[0].join()
    _close_all()
    exit_order.end_now_if_failed()


def _other_threads() -> list[threading.Thread]:
    """Those that the process waits for before it ends."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [thread for thread in others if not thread.daemon and thread.is_alive()]


@atexit.register
def _close_all() -> None:
    """This also keeps threads out of gRPC while the interpreter ends, which could crash it."""
    _close_on_exit(list(_open_clients))


def _clients_of(ports: Collection[int]) -> list[OpenClient]:
    """Those of a service that this process is stopping, which are told so.

    A host has many names, so a client of another one with the same port counts too.
    """
    found = []
    for client in open_clients():
        cluster = client.cluster
        if any(link.is_other_job for link in cluster.shards):
            continue
        addresses = [link.address for link in cluster.shards] or cluster.given
        own = {address.port for address in addresses}
        if not own.isdisjoint(ports):
            found.append(client)
            if own.issubset(ports):
                client.note_service_stops()
    return found


def _store_for_clients_of(ports: Collection[int]) -> None:
    """They stay open, since the program may start the service again."""
    errors = []
    for client in _clients_of(ports):
        if client.cluster.may_have_data_dir():
            wait_s = _patience_s(client, sys.exception())
            try:
                client.store_held(deadline_in(wait_s), Urgency.LAST)
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _close_clients_of(ports: Collection[int]) -> None:
    if own := _clients_of(ports):
        _close_on_exit(own, is_service_up=True)


def _close_on_exit(clients: list[OpenClient], is_service_up: bool = False) -> None:
    global _exiting_pid
    _exiting_pid = os.getpid()
    waits_s = [wait_to_leave_s(client, is_service_up) for client in clients]
    # Those that cannot reach their service share one wait, and take none from the others.
    shared = {wait_s: deadline_in(wait_s) for wait_s in waits_s}
    for client, wait_s in zip(clients, waits_s, strict=True):
        client.close_unattended(deadline_in(wait_s) if client.cluster.live() else shared[wait_s])


def _note_fork() -> None:
    for client in list(_open_clients):
        client.note_fork()


exit_order.client_storers.append(_store_for_clients_of)
exit_order.client_closers.append(_close_clients_of)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

"""Closes the clients that a program leaves open: when it ends, or stops its own service.

`apex_replay_core.exit_order` says when that happens, and this module how long each client may take.
"""

import os
import sys
from collections.abc import Collection

from apex_replay._deadlines import deadline_in
from apex_replay._guard import Guard, Urgency, open_guards
from apex_replay_core import exit_order

# How long a client may still send once its program is on its way out, if no steps are at stake or
# the program is in a hurry.
LEAVING_S = 2.0
# How long an actor with no timeout may send, since a program must end some time.
PATIENCE_S = 60.0


def close_after_error(guard: Guard, error: BaseException) -> None:
    """For a `with` block that `error` has ended. An error from closing must not hide that one."""
    if _is_hurried(error):
        guard.close_quietly(deadline_in(LEAVING_S))
    elif isinstance(error, Exception):
        guard.close_quietly(guard.deadline())
    else:  # such as SystemExit, with which the process may end as if all were well
        exit_order.note_ending(error)
        guard.close_unattended(deadline_in(_time_to_leave_s(guard, is_service_up=False)))


class _OpenClients:
    """This library's side of `exit_order.Clients`."""

    def store_before_stop(self, ports: Collection[int]) -> None:
        errors = []
        for guard in _clients_of_stopping_service(ports):
            if guard.backend.view.may_have_data_dir():
                try:
                    guard.store_held(deadline_in(_patience_s(guard, sys.exception())), Urgency.LAST)
                except Exception as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def close_before_stop(self, ports: Collection[int]) -> None:
        _close(_clients_of_stopping_service(ports), is_service_up=True)

    def close_all(self) -> None:
        _close(list(open_guards), is_service_up=False)


def _clients_of_stopping_service(ports: Collection[int]) -> list[Guard]:
    """Finds them, and tells them that their service stops."""
    return [
        guard
        for guard in list(open_guards)
        if not guard.is_forked and guard.backend.note_stop_of(ports)
    ]


def _close(guards: list[Guard], is_service_up: bool) -> None:
    waits_s = [_time_to_leave_s(guard, is_service_up) for guard in guards]
    # Clients that cannot reach their service share one wait, and take no time from the others.
    shared = {wait_s: deadline_in(wait_s) for wait_s in waits_s}
    for guard, wait_s in zip(guards, waits_s, strict=True):
        can_reach = bool(guard.backend.view.live())
        guard.close_unattended(deadline_in(wait_s) if can_reach else shared[wait_s])


def _time_to_leave_s(guard: Guard, is_service_up: bool) -> float:
    """How long a client may take to close while its program is ending."""
    is_useless = guard.backend.has_service_stopped() and not is_service_up
    if is_useless or not guard.has_steps_at_stake():
        return LEAVING_S
    return _patience_s(guard, getattr(sys, "last_value", None))


def _patience_s(guard: Guard, error: BaseException | None) -> float:
    """For a client that has something to store, while `error` is ending the program."""
    if _is_hurried(error) or _is_hurried(exit_order.error_of_child()):
        return LEAVING_S
    return guard.timeout_s or PATIENCE_S


def _is_hurried(error: BaseException | None) -> bool:
    """An Unavailable has just shown that waiting is useless, and Ctrl-C asks for no wait."""
    return isinstance(error, KeyboardInterrupt | ConnectionError)


def _note_fork() -> None:
    for guard in list(open_guards):
        guard.note_fork()


exit_order.register_clients(_OpenClients())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

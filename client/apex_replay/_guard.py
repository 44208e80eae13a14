"""The guard of a client: its timeout, a failure from the background, and its closing.

`close()` can come from the user's thread, another thread, a signal handler or a finalizer, and
several can run at once. All go through `Guard.close`, which keeps these rules:

- It takes no lock, since a signal handler may have interrupted the lock's holder.
- A client goes from open to closing to closed, and each flag is only ever set.
- A closing client refuses new calls, but its backend still works, so its holders can finish.
- A close() that has interrupted a call to a Local runs when that call is over.

Background threads refer to the guard and never to the public object, which is therefore collected
as soon as its user drops it.
"""

import contextlib
import enum
import logging
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from apex_replay._deadlines import Deadline, Notices, deadline_in, log
from apex_replay._recording.fast_path import Permit
from apex_replay._values.warn_once import WarnOnce
from apex_replay_core import exit_order
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable

if TYPE_CHECKING:
    from apex_replay._backend import Backend


class Urgency(enum.Enum):
    """How much of what a client holds must be stored for another client's call."""

    PACED = enum.auto()  # what the ratio and a queue take at once, since a loop may make the call
    BACKUP = enum.auto()  # all that a queue has room for, whatever the ratio says
    SNAPSHOT = enum.auto()  # as BACKUP, except on a Local, whose snapshot copies what actors hold
    LAST = enum.auto()  # everything, since the service is about to stop


class Holder(Protocol):
    """A part of a client that holds steps, updates, batches or params. Any thread may call it."""

    def finish(self, deadline: Deadline) -> None:
        """Sends what it holds, as the client closes. Several threads may run this at once."""

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        """Sends what it holds, before another client reads the whole table."""

    def discard_held(self, deadline: Deadline) -> None:
        """Drops what a clear or a deletion by another client has made stale."""


# The guards of this process's open clients. A dict's methods are atomic, so it needs no lock.
open_guards: dict["Guard", None] = {}


class Guard:
    """Owns a client's backend and holders, and closes them. Any thread may use it."""

    backend: "Backend"  # which sets this when it is made

    def __init__(self, kind: str, timeout_s: float | None) -> None:
        self.kind = kind  # the client's class, for messages
        self.timeout_s = timeout_s
        self.warn = WarnOnce()
        self.failure: BaseException | None = None  # for the user's next call to raise
        self.permit = Permit()  # an actor's, which is withdrawn whenever `check` has work to do
        self.holders: list[Holder] = []  # they finish in this order
        self.on_fork: list[Callable[[], None]] = []
        self.holds_steps = False  # the client is an actor
        self.adding_thread: int | None = None  # the last thread that added a step
        self.is_closing = False
        self.is_closed = False
        self.is_forked = False  # the client connected in a parent process
        self._has_finished = False  # the holders have sent everything
        self._is_dropped = False
        self._runs_users_code = False
        self._is_left_running = False  # a daemon thread goes on adding after its service's stop
        self._is_used_here = False  # in this process
        self._why_closed = ""
        self._notices = Notices()

    def hold_steps(self, holder: Holder, runs_users_code: bool) -> None:
        """Makes this an actor's guard. `runs_users_code` if the actor has a priority_fn."""
        self.holds_steps = True
        self._runs_users_code = runs_users_code
        self.holders.append(holder)

    # The user's calls

    def deadline(self) -> Deadline:
        return deadline_in(self.timeout_s, self._notices)

    def check(self) -> None:
        """Begins each of the user's calls. It raises an error from the background, once."""
        if self.is_closing or not self._is_used_here:
            self.check_open()
            exit_order.close_clients_at_end_of_child()
            self._is_used_here = True
        if self.failure is not None:
            self._raise_failure()

    def check_for_reading(self) -> None:
        """As `check`, for a call that `priority_fn` may make while the client is closing."""
        if self.is_closed or not self.is_closing:
            self.check()

    def check_open(self) -> None:
        """Refuses new work once the client has begun to close."""
        if self.is_closing:
            if exit_order.is_exiting() and threading.current_thread().daemon:
                raise SystemExit  # which ends the thread with no traceback
            raise InvalidInput(f"this {self.kind} is closed{self._why_closed}; make a new one")
        self.check_connected()

    def check_connected(self) -> None:
        """Ends work that is under way, such as a wait, once the backend is of no use."""
        if self.is_closed:
            raise Unavailable("the client is closed")
        if self.is_forked:
            raise InvalidInput(self.backend.fork_advice)

    def fail(self, error: BaseException) -> None:
        """Keeps an error from the background for the user's next call. The first one wins."""
        self.failure = self.failure or error
        self.permit.withdraw()

    def note_fork(self) -> None:
        """In a forked child, which may use a client that has not connected yet."""
        self.is_forked = self.backend.has_connected()
        self._is_used_here = False
        self.permit.withdraw()
        for callback in self.on_fork:
            callback()

    # Other clients' calls

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        with self._unless_closed():
            for holder in self.holders:
                holder.store_held(deadline, urgency)
            if urgency is Urgency.LAST:
                daemons = [thread.ident for thread in threading.enumerate() if thread.daemon]
                self._is_left_running = self.adding_thread in daemons

    def discard_held(self, deadline: Deadline) -> None:
        with self._unless_closed():
            for holder in self.holders:
                holder.discard_held(deadline)

    def note_service_stops(self) -> None:
        """This process is about to stop the client's service."""
        self._is_left_running = False

    def has_steps_at_stake(self) -> bool:
        """Whether a failed close loses steps that would have outlasted this process."""
        if self._is_left_running and self.backend.has_service_stopped():
            return False
        return self.holds_steps and self.backend.may_outlast_process()

    # Closing

    def close(self, deadline: Deadline, why: str = "") -> None:
        """Lets the holders finish, and closes the backend even if that fails.

        `why` goes into later errors, if it is not the user who closes the client.
        """
        holders = self.holders  # first, since another thread's close() empties the list
        if self.is_closed:
            return
        self._why_closed = why or self._why_closed
        if self.backend.postpone_if_mid_call(lambda: self.close_unattended(deadline)):
            return
        try:
            self._finish(holders, deadline)
        finally:
            self.is_closed = True
            self.backend.close()
            open_guards.pop(self, None)
            # These refer back to the guard, and a cycle would keep their memory.
            self.holders = []
            self.on_fork = []

    def close_quietly(self, deadline: Deadline) -> None:
        """For when an error from closing would hide the one that matters."""
        try:
            self.close(deadline)
        except Exception as error:
            self._warn_of_closing(error)

    def close_unattended(self, deadline: Deadline) -> None:
        """For when no caller gets an error. If steps are lost, the process's status says so."""
        try:
            self.close(deadline)
        except (Exception, KeyboardInterrupt) as error:
            # Asked only now, since the program may have stopped its service during the wait.
            if self.has_steps_at_stake():
                exit_order.fail_process(error, self.kind)
            else:
                self._warn_of_closing(error)

    def note_dropped(self) -> None:
        """The garbage collector calls this, at any point of any thread.

        An actor with a priority_fn stays open until the program ends, because that function must
        only run in the user's own threads.
        """
        if not (self.is_closed or self._runs_users_code):
            self._is_dropped = True
            self.backend.close_dropped()

    def close_if_dropped(self) -> None:
        """Closes a dropped client if that takes no wait, as it borrows a caller's thread.

        While a full queue keeps its items waiting, it stays open, and a waiting draw tries again.
        """
        if not self._is_dropped:
            return
        try:
            self._finish(self.holders, deadline_in(0))
        except ReplayTimeout:
            return
        except Exception as error:
            self.fail(error)
        self.close_unattended(deadline_in(0))

    def _finish(self, holders: list[Holder], deadline: Deadline) -> None:
        self.is_closing = True
        self.permit.withdraw()
        if self.is_forked:  # what it holds is the parent's to send
            return
        try:
            for holder in holders:
                holder.finish(deadline)
            self._has_finished = True
        except ReplayError:
            if self._has_finished:  # another thread's close() sent everything, and ended this one
                return
            if self.failure is None:  # otherwise the failure is the cause
                raise
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def _warn_of_closing(self, error: BaseException) -> None:
        has_traceback = not isinstance(error, ReplayError) and log.isEnabledFor(logging.DEBUG)
        log.warning("closing the %s failed: %s", self.kind, error, exc_info=has_traceback)

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Another client's call must not fail because this client closes meanwhile."""
        try:
            yield
        except ReplayError:
            if not self.is_closed:
                raise

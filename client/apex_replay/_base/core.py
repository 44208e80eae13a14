"""The part of a client that its background threads may refer to.

No thread refers to the public object, so that is collected once its user drops it.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from apex_replay._base import exits
from apex_replay._base.held import Holder
from apex_replay._deadlines import Deadline, Notices, log
from apex_replay._local.cluster import LocalCluster
from apex_replay._recording.permit import Permit
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.waits import deadline_in
from apex_replay._values.warn_once import WarnOnce
from apex_replay_core import exit_order
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout


class Core:
    """Owns a client's cluster, its timeout, a failure from the background, and its closing.

    Any thread may use it, and so may a signal handler: it has no lock. Several may close it at
    once, so each of `finishers` is safe to run again, and beside itself.
    """

    def __init__(self, kind: str, cluster: Cluster, timeout_s: float | None) -> None:
        self.kind, self.cluster, self.timeout_s = kind, cluster, timeout_s
        self.warn = WarnOnce()
        self.failure: BaseException | None = None  # for the user's next call to raise
        self.is_closing = False
        self.permit = Permit()  # an actor's, which is withdrawn whenever `check` has work to do
        self.closes_when_dropped, self.is_dropped = True, False
        self.timeout_when_dropped_s = timeout_s
        self.finishers: list[Callable[[Deadline], None]] = []  # they send what is still waiting
        self.holders: list[Holder] = []
        self.source: Source = cluster  # or the tables of a mix
        self.holds_steps = False  # it is an actor
        # A daemon thread adds its steps, and those from before its service's stop are stored.
        self.is_left_running = False
        self._stopped_instances: list[int] | None = None  # shards that this process has stopped
        self.after_fork: list[Callable[[], None]] = [cluster.note_fork]
        self._notices, self._is_used_here = Notices(), False
        self._has_finished = False
        exits.add(self)
        if isinstance(cluster, LocalCluster):
            cluster.close_with_service(lambda: self.close(deadline_in(exits.LEAVING_S)))

    def deadline(self) -> Deadline:
        return deadline_in(self.timeout_s, self._notices)

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.permit.withdraw()

    def check(self) -> None:
        """Begins each of the user's calls."""
        if self.is_closing or not self._is_used_here:
            self.check_open()
            exits.close_at_end_of_child()
            self._is_used_here = True
        if self.failure is not None:
            self._raise_failure()

    def check_for_reading(self) -> None:
        """As `check`, for a call that `priority_fn` may make while the client is closing."""
        if not self.is_closing or self.cluster.is_closed:
            self.check()

    def check_open(self) -> None:
        if self.is_closing:
            if exits.is_exiting() and threading.current_thread().daemon:
                raise SystemExit  # which ends the thread with no traceback
            raise InvalidInput(
                f"this {self.kind} is closed{self.cluster.why_closed}; make a new one"
            )
        self.cluster.check_open()

    def note_fork(self) -> None:
        """In a forked child, which may use a client that has not connected yet."""
        self._is_used_here = False
        self.permit.withdraw()
        for callback in self.after_fork:
            callback()

    def note_service_stops(self) -> None:
        self._stopped_instances = self.cluster.instance_ids()
        self.is_left_running = False

    def has_service_stopped(self) -> bool:
        """Whether this process has stopped the service, and no other has answered since."""
        return self._stopped_instances == self.cluster.instance_ids()

    def has_steps_at_stake(self) -> bool:
        """Not if the table ends with this process anyway, or a daemon thread has outlasted it."""
        if self.is_left_running and self.has_service_stopped():
            return False
        ends_here = self.cluster.is_local or self.has_service_stopped()
        return self.holds_steps and (self.cluster.may_have_data_dir() or not ends_here)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        with self._unless_closed():
            for holder in self.holders:
                holder.store_held(deadline, urgency)

    def discard_held(self, deadline: Deadline) -> None:
        with self._unless_closed():
            for holder in self.holders:
                holder.discard_held(deadline)

    def close(self, deadline: Deadline) -> None:
        finishers, cluster = self.finishers, self.cluster
        if cluster.is_closed:
            return
        if isinstance(cluster, LocalCluster) and cluster.transport.is_mid_call():
            cluster.transport.postpone(lambda: self.close_unattended(deadline))
            return
        try:
            self.is_closing = True
            self.permit.withdraw()
            if not self.cluster.is_forked:
                self._finish(finishers, deadline)
        finally:
            self.cluster.close()
            exits.discard(self)
            self.finishers, self.holders, self.after_fork = [], [], []  # which refer back to this

    def close_quietly(self, deadline: Deadline) -> None:
        """For when an error from closing would hide the one that matters, or has nowhere to go."""
        try:
            self.close(deadline)
        except Exception as error:
            self._warn_of_closing(error)

    def close_unattended(self, deadline: Deadline) -> None:
        """For when no caller gets an error. If steps are lost, the process's status says so."""

        def close() -> None:
            try:
                self.close(deadline)
            except (Exception, KeyboardInterrupt) as error:
                # Asked only now, since the program may have stopped its service during the wait.
                if self.has_steps_at_stake():
                    raise
                self._warn_of_closing(error)

        exit_order.close_or_fail(close, self.kind)

    def close_if_done(self) -> None:
        """For a dropped client of a Local, which borrows a thread that it must not hold up.

        If a full queue keeps its items waiting, it stays open, and a waiting draw tries again.
        """
        try:
            self.is_closing = True
            self.permit.withdraw()
            self._finish(self.finishers, deadline_in(0))
        except ReplayTimeout:
            return
        except Exception as error:
            self.fail(error)
        self.close_unattended(deadline_in(0))

    def _warn_of_closing(self, error: BaseException) -> None:
        detail = not isinstance(error, ReplayError) and log.isEnabledFor(logging.DEBUG)
        log.warning("closing the %s failed: %s", self.kind, error, exc_info=detail)

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """For another client's call, which must not fail because this client closes meanwhile."""
        try:
            yield
        except ReplayError:
            if not self.cluster.is_closed:
                raise

    def _finish(self, finishers: list[Callable[[Deadline], None]], deadline: Deadline) -> None:
        try:
            for finish in finishers:
                finish(deadline)
            self._has_finished = True
        except ReplayError:
            if self._has_finished:  # another thread's close() has, and so has ended this one
                return
            if self.failure is None:  # otherwise that is the cause
                raise
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

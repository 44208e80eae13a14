"""Takes an actor's steps into its Recorder, and decides when to seal them into blocks to send.

The lock is not held to wait. A caller that needs room first waits for it, and then takes the lock
and looks again.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from apex_replay._base.core import Core
from apex_replay._deadlines import Deadline
from apex_replay._local.writer import LocalWriter
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.fast_path import BY_PERMIT
from apex_replay._recording.open_episodes import OpenEpisodes
from apex_replay._recording.pending_block import PendingBlock
from apex_replay._recording.recorder import ItemMaker, PriorityFn, Recorder, Sealed
from apex_replay._recording.step_info import StepInfo
from apex_replay._remote.deadlock_check import DeadlockCheck
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.waits import deadline_in
from apex_replay._remote.writing.writer import Writer
from apex_replay._values.convert import flag, flag_column
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayTimeout

# Steps that may wait for seconds are looked at seldom, as a process may have hundreds of actors.
_TICK_S, _SLOW_TICK_S = 0.1, 0.5
# The first step waits this long for the table's schema, to be refused at once if it does not fit.
_FIRST_LOOK_S = 2.0
# Writers' threads take turns to seal, though none waits long for its turn. A hundred at once
# would spend their time passing the GIL around, while holding up the callers of `add`.
_sealing = threading.Lock()

# The arguments of `Recorder.add_one`.
Step = tuple[Any, Any, Mapping[str, Any], Any, Any, Any, Any, Any, Any]
Result = TypeVar("Result")


class StepSender:
    """Owns an actor's Recorder, Autoreset, OpenEpisodes and Writer.

    The user's threads and the writer's thread use the first three under `_lock`. That is reentrant,
    so that a signal handler can close the actor in the middle of an `add`.
    """

    def __init__(
        self,
        core: Core,
        maker: ItemMaker,
        envs: int,
        autoreset: Autoreset | None,
        priority_fn: PriorityFn | None,
    ) -> None:
        self._core, self._cluster = core, core.cluster
        self._maker, self._envs = maker, envs
        self._autoreset, self._priority_fn = autoreset, priority_fn
        self._deadlock_check = DeadlockCheck(core.cluster, "adds")
        new_writer: Callable[..., Writer] = LocalWriter if core.cluster.is_local else Writer
        self.writer = new_writer(
            core.cluster, core.timeout_s, self._deadlock_check, self._note_failure, self._tick
        )
        self._backlog = self.writer.backlog
        self._backlog.envs = envs
        self._lock, self._episodes = threading.RLock(), OpenEpisodes(core.cluster)
        self._recorder: Recorder | None = None
        self._refused_schema: Schema | None = None
        self._sealed: Sealed | None = None  # until it is both out of the log and submitted
        self._is_due = False  # the log must be sealed before it takes another step
        self._is_busy = False  # the lock's holder is in the middle of a change
        self._waiting_since = 0.0
        self.add_by_permit: Callable[[tuple[Any, ...]], bool] = lambda _: False
        # priority_fn is the user's code, and only ever runs in the user's threads.
        core.closes_when_dropped = priority_fn is None
        core.timeout_when_dropped_s = None  # its steps wait for the service until the program ends
        core.finishers.append(self._finish)
        core.holders.append(self)
        core.holds_steps = True
        self._deadlock_check.send_pending = self._send_pending  # last, as other threads call it

    def add_fast(self, step: tuple[Any, ...]) -> bool:
        """Returns False, with nothing changed, if the step needs `add`. See fast_path.py.

        Try `add_by_permit` first, which is the same but needs no lock.
        """
        self._core.check()
        with self._lock:
            recorder = self._recorder
            if not recorder or recorder.schema is self._refused_schema:
                return False
            if not (self._is_due or self._is_busy or self._core.is_closing):
                self._core.permit.withdraw()
                self._deadlock_check.thread = thread = threading.get_ident()
                if recorder.fast_path(recorder.seal_at, step):
                    if self._cluster.is_closed:
                        self._refuse_if_unsent(recorder)
                    if not recorder.needs_lock:
                        self._give_permit(recorder, thread)
                    return True
                if not recorder.is_full():
                    return False
        self._seal_when_room(False, self._core.deadline())
        return self.add_fast(step)

    def add(self, step: Step, info: StepInfo | None, rows: int | None) -> None:
        """`rows` is the number of rows in the step, or None for a single environment."""
        self._deadlock_check.note_use()
        while True:
            new = None if self._usable_recorder() else self._new_recorder(step[0], step[2], rows)
            if self._change(self._try_to_add, step, info, new):
                return
            # Before the step is taken, so that a failure leaves it untaken.
            self._seal_when_room(False, self._core.deadline())

    def end_episodes(self, mask: Any) -> None:
        self._change(self._end_episodes, np.flatnonzero(flag_column("mask", mask, self._envs)))

    def flush(self, deadline: Deadline) -> None:
        self._seal_when_room(True, deadline)
        self.writer.wait(lambda: self._backlog.is_empty() or self._core.failure, deadline, True)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        core, is_last = self._core, urgency is Urgency.LAST

        def seal() -> None:
            # A seal with no room would let the actor run further ahead at each call.
            is_ahead = self._cluster.is_paced and not self._backlog.has_room()
            if not (is_ahead and urgency is Urgency.PACED):
                self._seal_all(is_last or core.is_closing)

        self._seal_for_other(deadline, seal)
        self.writer.wait_for_unsettled(urgency, lambda: core.failure, deadline)
        if is_last:
            adder = self._deadlock_check.thread
            core.is_left_running = any(t.daemon and t.ident == adder for t in threading.enumerate())

    def discard_held(self, deadline: Deadline) -> None:
        """Unfinished items go too, so the next step starts an episode."""
        self._seal_for_other(deadline, self._drop_steps)
        blocks = self.writer.unsettled.copy()
        for block in blocks:
            block.is_abandoned = True
        self.writer.wake()
        # A request that is under way must not arrive after what the caller does next.
        self.writer.wait(lambda: self.writer.unsettled.isdisjoint(blocks), deadline)

    def _seal_for_other(self, deadline: Deadline, seal: Callable[[], None]) -> None:
        """For another client's call. That may come from this actor's `priority_fn`."""
        self._wait_for_shards(deadline)
        with self._locked(deadline):
            if not (self._is_busy or self._core.failure):
                self._run_busy(seal)

    def _seal_all(self, ends_episodes: bool) -> None:
        if ends_episodes and self._recorder:
            self._recorder.log.cut(np.arange(self._envs))
        self._seal(True)

    def _drop_steps(self) -> None:
        if recorder := self._usable_recorder():
            recorder.log.cut(np.arange(self._envs))
            recorder.seal(True, self._backlog.block_items, None, self._episodes).remove_from_log()
        self._episodes = OpenEpisodes(self._cluster)

    def _give_permit(self, recorder: Recorder, thread: int) -> None:
        core = self._core
        self.add_by_permit = functools.partial(recorder.fast_path, BY_PERMIT)
        core.permit.grant(thread, recorder.seal_at)
        # Others note their reason and then withdraw it, so a look after the grant misses none.
        is_barred = self._is_due or core.is_closing or core.failure is not None
        if is_barred or recorder is not self._usable_recorder():
            core.permit.withdraw()

    def _change(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a function that changes the recorder, unless the actor is closing."""
        with self._lock:
            self._core.check_open()
            self._check_not_reentered()
            return self._run_busy(function, *arguments)

    def _check_not_reentered(self) -> None:
        if self._is_busy:
            raise InvalidInput(
                "this actor was called from a signal handler or its priority_fn, in the middle "
                "of another of its calls; only close() may be called there"
            )

    def _run_busy(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            self._is_busy = True
            self._core.permit.withdraw()
            self._submit_sealed()
            return function(*arguments)
        finally:
            self._is_busy = False

    def _try_to_add(self, step: Step, info: StepInfo | None, new: Recorder | None) -> bool:
        recorder, autoreset = self._usable_recorder() or new, self._autoreset
        if not recorder or (recorder is not new and (self._is_due or recorder.is_full())):
            return False
        if autoreset and info and _needs_autoreset(autoreset, *step[4:6]):
            recorder.add_many(*step, autoreset, info)
        else:
            recorder.add_one(*step)
        if recorder is not self._recorder:
            self._recorder, self._waiting_since = recorder, time.monotonic()
            self._backlog.needs_shards = self._maker.has_episodes
            self.writer.start()
        if self._cluster.is_closed:
            self._refuse_if_unsent(recorder)
        return True

    def _refuse_if_unsent(self, recorder: Recorder) -> None:
        """A signal handler has closed the actor during `add`, before or after the step went in."""
        if recorder.log.fresh:
            self._core.check_open()

    def _end_episodes(self, envs: Any) -> None:
        if self._recorder is not None:
            self._recorder.end_episodes(envs)

    def _usable_recorder(self) -> Recorder | None:
        """None before the first step, and after the service has refused the steps' schema."""
        recorder = self._recorder
        return recorder if recorder and recorder.schema is not self._refused_schema else None

    def _new_recorder(self, obs: Any, carried: Mapping[str, Any], rows: int | None) -> Recorder:
        table, warn = self._table_schema(), self._core.warn
        recorder = Recorder(
            self._maker,
            self._envs,
            obs,
            carried,
            rows,
            table,
            self._autoreset,
            warn,
            self._cluster.is_local,
            self._core.permit,
        )
        recorder.hold_at_most(self._backlog.seal_items())
        return recorder

    def _table_schema(self) -> Schema | None:
        cluster, deadline = (
            self._cluster,
            deadline_in(self._core.deadline().remaining_s(_FIRST_LOOK_S)),
        )
        try:
            if cluster.shards:
                cluster.describe(cluster.live(), deadline)
            else:
                cluster.try_to_find(deadline)
        except ReplayTimeout:
            return None
        return cluster.schema

    def _seal_when_room(self, is_flush: bool, deadline: Deadline) -> None:
        core = self._core
        with self._lock:
            self._check_not_reentered()
        self.writer.wait(
            lambda: self._backlog.has_room() or core.failure or core.is_closing, deadline, True
        )
        core.check()
        self._change(self._seal, is_flush)

    def _seal(self, is_flush: bool) -> None:
        if recorder := self._usable_recorder():
            sealed = recorder.seal(
                is_flush, self._backlog.block_items, self._priority_fn, self._episodes
            )
            self._cluster.check_open()  # a signal handler may have closed it, and sent these steps
            self._is_due, self._sealed = True, sealed
            self._submit_sealed()
            recorder.hold_at_most(self._backlog.seal_items())
        self._is_due, self._waiting_since = False, time.monotonic()

    def _submit_sealed(self) -> None:
        """Both parts are safe to repeat, so after Ctrl-C, the lock's next holder completes this."""
        if sealed := self._sealed:
            sealed.remove_from_log()
            if sealed.blocks:
                self.writer.submit(*sealed.blocks)
            self._sealed = None

    def _seal_if_free(self, is_flush: bool) -> None:
        """Seals if there is room and no call is under way.

        An error is kept for the actor, except on a Local, where a draw's caller can be given it.
        """
        if self._backlog.has_room() and self._lock.acquire(blocking=False):
            try:
                if not (self._is_busy or self._core.is_closing or self._core.failure):
                    self._run_busy(self._seal, is_flush)
            except Exception as error:
                if self._core.is_closing:
                    return
                if self._cluster.is_local:
                    raise
                self._core.fail(error)
            finally:
                self._lock.release()

    def _send_pending(self, is_flush: bool) -> None:
        """For when this actor's own thread waits for a batch; or on a Local, any thread."""
        if self._core.is_dropped:
            self._core.close_if_done()
        elif self._cluster.is_local:
            self.writer.start()  # for blocks that the ratio or a full queue has held back
        if (recorder := self._usable_recorder()) and (is_flush or recorder.has_news()):
            self._seal_if_free(is_flush)

    def _tick(self) -> float:
        """In the writer's thread: seals steps that would go stale. Returns the time to the next."""
        recorder = self._usable_recorder()
        if recorder and not recorder.has_news():
            self._waiting_since = time.monotonic()
        if (
            recorder
            and recorder.is_due(time.monotonic() - self._waiting_since)
            and self._backlog.has_room()
        ):
            self._is_due = True
            self._core.permit.withdraw()
            if self._priority_fn is None:
                has_turn = _sealing.acquire(timeout=_SLOW_TICK_S)
                try:
                    if self._is_due:
                        self._seal_if_free(False)
                finally:
                    if has_turn:
                        _sealing.release()
        can_wait = self._cluster.shards and recorder and recorder.wait_s
        return _SLOW_TICK_S if can_wait and not self._cluster.is_paced else _TICK_S

    def _note_failure(self, error: BaseException, block: PendingBlock | None) -> None:
        if block and isinstance(error, InvalidInput):
            if block.schema is self._refused_schema:
                return
            # The steps in hand are of the same schema, so the actor starts afresh.
            self._refused_schema = block.schema
            error = InvalidInput(
                f"the service refused this actor's steps, which are dropped: {error}"
            )
        self._core.fail(error)

    def _finish(self, deadline: Deadline) -> None:
        """No other call can change the recorder any more, though one may still be doing so."""
        # The learners may be gone, and what is left counts as in flight, so the ratio lets it in.
        self.writer.ignore_ratio()
        # An earlier failure must not keep the remaining steps from being sent.
        core = self._core
        earlier, core.failure = core.failure, None
        try:
            self._wait_for_shards(deadline)
            with self._locked(deadline):
                self._submit_sealed()
                self._seal_all(ends_episodes=True)
            self.writer.wait(lambda: self._backlog.is_empty() or core.failure, deadline)
        finally:
            core.failure = earlier or core.failure

    def _wait_for_shards(self, deadline: Deadline) -> None:
        if self._backlog.needs_shards:
            self.writer.wait(lambda: self._cluster.shards or self._core.failure, deadline)

    @contextlib.contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        if not self._lock.acquire(timeout=deadline.remaining_s(threading.TIMEOUT_MAX)):
            raise ReplayTimeout("gave up waiting for another thread to return from priority_fn")
        try:
            yield
        finally:
            self._lock.release()


def _needs_autoreset(autoreset: Autoreset, terminated: Any, truncated: Any) -> bool:
    """Within an episode, a single environment's steps are the same in every mode."""
    if autoreset.is_vector or autoreset.is_after_end():
        return True
    return flag("terminated", terminated) or flag("truncated", truncated)

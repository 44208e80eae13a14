"""Seals an actor's steps into blocks, and hands those to its Writer.

Four things make it seal: a full log, a flush or a close, another client's call, and the writer
(`seal_if_free`), which does so for old steps on a service and for any reader on a Local.

The rules that this file and step_sender.py keep:

- The recorder changes only in `_run_busy`, under the lock, or in the fast path, by the permit.
- The lock is never held to wait. A caller first waits for room, and then looks again under it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from apex_replay._deadlines import Deadline
from apex_replay._guard import Guard, Urgency
from apex_replay._recording.recipe import Recipe
from apex_replay._recording.recorder import Recorder, Sealed
from apex_replay._recording.steps import Extent
from apex_replay._recording.writer import Writer
from apex_replay_core.errors import InvalidInput, ReplayTimeout, Unavailable

Result = TypeVar("Result")


class Sealer:
    """The part of a StepSender that its Writer and its Guard call. Any thread may call it.

    `_lock` is reentrant, so that a signal handler can close the actor in the middle of an `add`.
    """

    def __init__(self, guard: Guard, writer: Writer, recipe: Recipe) -> None:
        self.guard = guard
        self.recipe = recipe
        self._lock = threading.RLock()
        self.is_due = False  # the log must be sealed before it takes another step
        self._recorder: Recorder | None = None
        self._sealed: Sealed | None = None  # until it is both out of the log and submitted
        self._is_busy = False  # the lock's holder is in the middle of a change
        self.writer = writer
        self._backlog = self.writer.backlog
        self._backlog.envs = recipe.autoreset.envs
        self._backlog.drops = recipe.drops
        guard.hold_steps(self, runs_users_code=recipe.priority_fn is not None)

    @property
    def recorder(self) -> Recorder | None:
        """None before the first step, and after the table has refused the steps' schema."""
        recorder = self._recorder
        return recorder if recorder and recorder.schema is not self.writer.refused_schema else None

    # The writer's calls

    def run_if_idle(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Lets a function read the log, unless a change is unfinished or the actor is ending.

        The permit stays, so steps may be appended meanwhile.
        """
        with self._lock:
            if self._is_busy or self._sealed or self.guard.is_closing or self.guard.failure:
                return None
            try:
                self._is_busy = True
                return function(*arguments)
            finally:
                self._is_busy = False

    def seal_pending_items(self) -> None:
        """For another writer, whose items cannot be stored before them."""
        with self._lock:
            if not (self._is_busy or self.guard.is_closed):
                self._run_busy(self._seal_pending_items)

    def seal_if_free(self, extent: Extent, wait_s: float = 0) -> bool:
        """Seals if there is room. Returns False if another thread has the lock for `wait_s`."""
        try:
            if not self._lock.acquire(timeout=wait_s):
                return False
            recorder = self.recorder
            if not recorder or self._is_busy or self.guard.failure or self.guard.is_closed:
                return True
            must_wait = extent is Extent.COMPLETE and recorder.is_in_doubt()
            if self._backlog.has_room() and not must_wait:
                self._run_busy(self._seal, extent)
            return True
        finally:
            # Ctrl-C may come just after `acquire`, so only the lock itself knows who holds it.
            try:  # noqa: SIM105 - `suppress` is Python code, which Ctrl-C could stop in
                self._lock.release()
            except RuntimeError:
                pass

    # The guard's calls

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        if urgency is Urgency.SNAPSHOT and self.writer.is_copied_by_snapshots:
            return
        with self._locked(deadline):
            # A seal with no room would let the actor run further ahead at each call.
            is_ahead = self._backlog.view.is_paced and not self._backlog.has_room()
            must_wait = is_ahead and urgency is Urgency.PACED
            # The call may come from this actor's own priority_fn.
            if not (self._is_busy or self.guard.failure or must_wait):
                if urgency is Urgency.LAST or self.guard.is_closing:
                    self._run_busy(self._seal_last_steps)
                else:
                    self._run_busy(self._seal, Extent.FLUSH)
        try:
            self.writer.wait_for_unsettled(urgency, deadline)
        except (ReplayTimeout, Unavailable):
            if not (self.recipe.drops and urgency is Urgency.LAST):  # as in its own close()
                raise

    def discard_held(self, deadline: Deadline) -> None:
        """Unfinished items go too, so the next step starts an episode."""
        with self._locked(deadline):
            if not (self._is_busy or self.guard.failure):
                self._run_busy(self._discard_steps)
        self.writer.abandon_unsettled(deadline)

    def finish(self, deadline: Deadline) -> None:
        """No new call can change the recorder any more, though one may still be doing so."""
        guard = self.guard
        # The learners may be gone, and what is left counts as in flight, so the ratio lets it in.
        self.writer.ignore_ratio()
        # An earlier failure must not keep the remaining steps from being sent.
        earlier = guard.failure
        guard.failure = None
        try:
            with self._locked(deadline):
                self._submit_sealed()
                self._seal_last_steps()
                self._forget_refused_steps()
            self.writer.wait_to_close(deadline)
        finally:
            guard.failure = earlier or guard.failure

    def _forget_refused_steps(self) -> None:
        if self._recorder and not self.recorder:
            steps = self._recorder.unsent_steps()
            self._recorder = None
            self.writer.count_dropped(steps)

    def _discard_steps(self) -> None:
        if recorder := self.recorder:
            self._seal_pending_items()
            recorder.discard()

    # Sealing

    def _seal_when_room(self, extent: Extent, deadline: Deadline) -> None:
        guard = self.guard
        with self._lock:
            self._check_not_reentered()
        self.writer.wait(
            lambda: self._backlog.has_room() or guard.failure or guard.is_closing,
            deadline,
            waits_while_paced=True,
        )
        guard.check()
        self._change(self._seal, extent)
        self.writer.start()

    def _seal_last_steps(self) -> None:
        if recorder := self.recorder:
            self._seal_pending_items()
            recorder.cut_all()
        self._seal(Extent.FLUSH)

    def _seal_pending_items(self) -> None:
        """Items that draws already count must not change, as a cut or a refusal would make them."""
        if self._has_counted_steps():
            self._seal(Extent.SETTLED)
            self.writer.start()

    def _has_counted_steps(self) -> bool:
        """Whether a read of a Local has put off its seal, by making the items pending."""
        recorder = self.recorder
        writer = self.writer
        if not (recorder and self._backlog.is_empty()):
            return False
        return writer.pending_items > 0 or writer.pending_steps > recorder.log.sealed_steps

    def _seal(self, extent: Extent) -> None:
        if recorder := self.recorder:
            if extent is Extent.SETTLED and self._has_counted_steps():
                # Just the seal that was put off, so that later ones fall where they would have.
                sealed = recorder.seal(Extent.COMPLETE, self.writer.pending_steps)
            else:
                sealed = recorder.seal(extent)
            self.guard.check_connected()  # a signal handler's close() may have sent these steps
            if sealed.blocks and self.recipe.drops and not self.guard.is_closing:
                self.writer.drop_oldest()
            self.is_due = True
            self._sealed = sealed
            self._submit_sealed()
            recorder.hold_at_most(self._backlog.seal_items())
        self.is_due = False

    def _submit_sealed(self) -> None:
        """Both parts are safe to repeat, so after Ctrl-C, the lock's next holder completes this."""
        if sealed := self._sealed:
            sealed.remove_from_log()
            self.writer.submit(*sealed.blocks)
            self._sealed = None

    # The lock

    def _change(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a change for one of the actor's own calls, unless the actor is closing."""
        with self._lock:
            self.guard.check_open()
            self._check_not_reentered()
            return self._run_busy(function, *arguments)

    def _run_busy(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Not a context manager, which Ctrl-C could leave entered."""
        try:
            self._is_busy = True
            self.guard.permit.withdraw()
            self._submit_sealed()
            return function(*arguments)
        finally:
            self._is_busy = False

    def _check_not_reentered(self) -> None:
        if self._is_busy:
            raise InvalidInput(
                "this actor was called from a signal handler or its priority_fn, in the middle "
                "of another of its calls; only close() may be called there"
            )

    @contextlib.contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        """For the guard's calls. A StepActor first needs to know its shards, to place episodes."""
        # Only if it must, since on a Local a wait stores any block that the ratio now lets in.
        if self._backlog.needs_shards and not self._backlog.view.shards:
            self.writer.wait(lambda: self._backlog.view.shards or self.guard.failure, deadline)
        if not self._lock.acquire(timeout=deadline.remaining_s(threading.TIMEOUT_MAX)):
            raise ReplayTimeout("gave up waiting for another thread to return from priority_fn")
        try:
            yield
        finally:
            self._lock.release()

"""Takes an actor's steps into its Recorder, and hands the sealed blocks to its Writer.

Four things make it seal: a full log, a flush or a close, another client's call, and the writer
(`seal_if_free`), which does so for old steps on a service and for any reader on a Local.

The rules that this file keeps:

- The recorder changes only in `_run_busy`, under the lock, or in the fast path, by the permit.
- The lock is never held to wait. A caller first waits for room, and then looks again under it.
- If `add` raises, even for Ctrl-C, either the whole step is in the log or none of it is.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Urgency, open_guards
from apex_replay._recording import actor_state
from apex_replay._recording.arguments import Arguments
from apex_replay._recording.fast_path import BY_PERMIT, FastPath, no_fast_path
from apex_replay._recording.recorder import Recipe, Recorder, Sealed
from apex_replay._recording.step_nests import StepNests
from apex_replay._recording.steps import Extent
from apex_replay._values.convert import flag_column
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._backend import Backend

# The first step waits this long for the table's schema, to be refused at once if it does not fit.
_FIRST_LOOK_S = 2.0

Result = TypeVar("Result")


class StepSender:
    """Owns an actor's Recorder and Writer. Any thread may call it.

    `_lock` is reentrant, so that a signal handler can close the actor in the middle of an `add`.
    """

    _last_turn = 0  # the highest in this process

    def __init__(self, backend: "Backend", recipe: Recipe) -> None:
        self.guard = backend.guard
        self.recipe = recipe
        self._lock = threading.RLock()
        self.is_due = False  # the log must be sealed before it takes another step
        self.turn = 0  # a Local stores its actors' items in this order, which a state keeps
        self._backend = backend
        self._identity = recipe.identity.in_table(backend.table)
        self._recorder: Recorder | None = None
        self._fast_path: FastPath = no_fast_path
        self._sealed: Sealed | None = None  # until it is both out of the log and submitted
        self._is_busy = False  # the lock's holder is in the middle of a change
        self.writer = backend.new_writer(self)
        self._backlog = self.writer.backlog
        self._backlog.envs = recipe.autoreset.envs
        self.guard.hold_steps(self, runs_users_code=recipe.priority_fn is not None)

    @property
    def recorder(self) -> Recorder | None:
        """None before the first step, and after the table has refused the steps' schema."""
        recorder = self._recorder
        return recorder if recorder and recorder.schema is not self.writer.refused_schema else None

    # The actor's calls

    def add(self, arguments: Arguments) -> None:
        # Nearly every step ends here: one call into C, with no lock. See fast_path.py.
        if self._fast_path(BY_PERMIT, arguments):
            return
        self.guard.check()
        self.guard.adding_thread = self.writer.deadlock_check.thread = threading.get_ident()
        while True:
            new = None if self.recorder else self._first_recorder(arguments)
            if self._change(self._try_to_add, arguments, new):
                return
            self._seal_when_room(Extent.SETTLED, self.guard.deadline())

    def end_episodes(self, mask: Any) -> None:
        envs = np.flatnonzero(flag_column("mask", mask, self.recipe.autoreset.envs))
        self._change(self._end_episodes, envs)

    def flush(self, deadline: Deadline) -> None:
        self._seal_when_room(Extent.FLUSH, deadline)
        self.writer.wait_until_stored(deadline, waits_while_paced=True)

    def _first_recorder(self, arguments: Arguments) -> Recorder:
        first = self.recipe.read(arguments)
        table = self._table_schema()
        return self._new_recorder(StepNests.of(first, table), table)

    def _table_schema(self) -> Schema | None:
        wait_s = self.guard.deadline().remaining_s(_FIRST_LOOK_S)
        return self._backend.first_schema(deadline_in(wait_s))

    def _new_recorder(self, nests: StepNests, table: Schema | None) -> Recorder:
        guard = self.guard
        seals_by_age = self.writer.seals_by_age
        return Recorder(
            self.recipe, nests, table, self._backlog, seals_by_age, guard.permit, guard.warn
        )

    def _begin_with(self, recorder: Recorder, turn: int | None = None) -> None:
        """With no `turn`, the actor comes after all those that have begun or resumed so far."""
        self.turn = turn or StepSender._last_turn + 1
        StepSender._last_turn = max(StepSender._last_turn, self.turn)
        self.writer.pending_steps = 0
        self._backlog.needs_shards = self.recipe.maker.has_episodes
        self._recorder = recorder
        self.writer.note_first_step()

    def _try_to_add(self, arguments: Arguments, new: Recorder | None) -> bool:
        """Returns False, with the step not taken, if the log must be sealed first."""
        if recorder := self.recorder:
            if self.is_due:
                return False
            if recorder.fast_path(recorder.seal_at, arguments):
                self._grant_permit(recorder)
            elif recorder.is_full():
                return False
            else:
                self._seal_pending_items()
                recorder.add(self.recipe.read(arguments))
        elif recorder := new:
            recorder.add(self.recipe.read(arguments))
            self._begin_with(recorder)
        else:
            return False
        # A signal handler may have closed the actor, and only a step from before that was sent.
        if self.guard.is_closed and recorder.log.fresh:
            self.guard.check_open()
        return True

    def _grant_permit(self, recorder: Recorder) -> None:
        if recorder.needs_lock:
            return
        guard = self.guard
        self._fast_path = recorder.fast_path
        guard.permit.grant(threading.get_ident(), recorder.seal_at)
        # Other threads set their flag before they withdraw the permit, so check the flags again.
        if self.is_due or guard.is_closing or guard.failure or recorder is not self.recorder:
            guard.permit.withdraw()

    def _end_episodes(self, envs: Ints) -> None:
        if recorder := self.recorder:
            if recorder.log.has_open_episode(envs):
                self._seal_pending_items()
            recorder.end_episodes(envs)

    # Saved states

    def state(self) -> dict[str, Any]:
        return actor_state.pack(self._identity, self._change(self._contents))

    def load(self, state: Any) -> None:
        contents = actor_state.unpack(self._identity, state)
        self._change(self._check_has_no_steps)
        if contents is None:
            return
        saved = contents["recorder"]
        recorder = self._new_recorder(StepNests.load(saved["nests"]), self._table_schema())
        recorder.load(saved)
        self._check_has_no_twin(recorder.actor_id)
        blocks = [actor_state.block_from(each, recorder.schema) for each in contents["blocks"]]
        ids = {receipt_id for block in blocks for receipt_id, _ in block.receipts}
        claim = actor_state.claim_of(recorder.position(), blocks)
        stored = self.writer.stored_receipts(
            {recorder.actor_id, *ids}, claim, self.guard.deadline()
        )

        def resume() -> None:
            self._check_has_no_steps()
            recorder.resume(saved, stored.get(recorder.actor_id, 0))
            recorder.hold_at_most(self._backlog.seal_items())
            self.writer.resume(blocks, stored, contents["is_held"])
            self._begin_with(recorder, contents["turn"])

        self._change(resume)

    @contextlib.contextmanager
    def holding_steps(self) -> Iterator[Callable[[], list[pb.UnstoredItems]]]:
        """For a Local's snapshot: keeps the log still, and gives a way to copy the unstored items.

        Any reader may store the writer's blocks, so call the result under the shard's lock.
        """
        with self._locked(self.guard.deadline()):
            recorder = self.recorder
            # The call may come from this actor's own priority_fn.
            if not recorder or self._is_busy or self.guard.failure or self.guard.is_closed:
                yield list
                return
            self._run_busy(self._seal_pending_items)
            in_log = self._run_busy(recorder.preview)
            position = recorder.position()
            yield lambda: actor_state.unstored_items(position, self.writer.blocks_to_save(), in_log)

    def _contents(self) -> dict[str, Any] | None:
        if not (recorder := self.recorder):
            return None
        self._seal_pending_items()
        if self.writer.seals_by_age:
            self._seal_for_state(recorder)
        return {
            "recorder": recorder.state(),
            "blocks": list(map(actor_state.block_state, self.writer.blocks_to_save())),
            "is_held": self._backlog.progress.is_held,
            "turn": self.turn,
        }

    def _seal_for_state(self, recorder: Recorder) -> None:
        """A later seal by age might reach only some shards in time for their snapshots.

        Blocks that a state holds can be found one by one. A StepActor's newest steps go too, so
        that a close has nothing to send, and leaves the episodes open on their shards.
        """
        backlog = self._backlog
        if recorder.is_in_doubt() or (backlog.needs_shards and not backlog.view.shards):
            return
        self._seal(Extent.COMPLETE if self.recipe.maker.has_episodes else Extent.SETTLED)
        self.is_due = not backlog.has_room()  # or else states would let the actor run ahead

    def _check_has_no_steps(self) -> None:
        if self.recorder:
            raise InvalidInput(
                "this actor already has steps, or a state; load a state into a new actor, before "
                "its first add()"
            )

    def _check_has_no_twin(self, actor_id: int) -> None:
        """Both would store the state's items, and each would take the other's marks for its own."""
        for other in [holder for guard in list(open_guards) for holder in guard.holders]:
            if not (isinstance(other, StepSender) and (recorder := other.recorder)):
                continue
            if recorder.actor_id != actor_id or other.guard.is_forked:
                continue
            deadline = self.guard.deadline()
            self._backend.find(deadline)
            other.guard.close_if_dropped()
            is_open = not other.guard.is_closing
            if is_open and self._backend.has_same_service(other._backend, deadline):
                raise InvalidInput(
                    "another open actor of this table has made or loaded this state, so its items "
                    "would be stored twice. Give each actor a state of its own, or close that one."
                )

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
        self.writer.wait_for_unsettled(urgency, deadline)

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
            self.writer.wait_to_close(deadline)
        finally:
            guard.failure = earlier or guard.failure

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

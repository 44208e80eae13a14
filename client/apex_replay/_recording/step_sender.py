"""Takes an actor's steps into its Recorder, and saves and loads its state. sealer.py sends them.

If `add` raises, even for Ctrl-C, either the whole step is in the log or none of it is.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import open_guards
from apex_replay._recording import actor_state
from apex_replay._recording.arguments import Arguments
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.fast_path import BY_PERMIT, FastPath, no_fast_path
from apex_replay._recording.recipe import Recipe
from apex_replay._recording.recorder import Recorder
from apex_replay._recording.rollout import Rollout
from apex_replay._recording.sealer import Sealer
from apex_replay._recording.selection import Selection
from apex_replay._recording.step_nests import StepNests
from apex_replay._recording.steps import Extent
from apex_replay._values.convert import flag_column
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._backend import Backend

# The first step waits this long for the table's schema, to be refused at once if it does not fit.
_FIRST_LOOK_S = 2.0
# An actor that drops waits that long when it is made, and at its first step only this long.
_GLANCE_S = 0.01


class StepSender(Sealer):
    """Owns an actor's Recorder and Writer. Any thread may call it."""

    _last_turn = 0  # the highest in this process

    def __init__(self, backend: "Backend", recipe: Recipe) -> None:
        self.turn = 0  # a Local stores its actors' items in this order, which a state keeps
        self._backend = backend
        self._identity = recipe.identity.in_table(backend.table)
        self._fast_path: FastPath = no_fast_path
        super().__init__(backend.guard, backend.new_writer(self), recipe)
        if recipe.drops:
            with contextlib.suppress(ReplayError):  # which the first step meets again
                self._table_schema()

    # The actor's calls

    def add(self, arguments: Arguments) -> None:
        # Nearly every step ends here: one call into C, with no lock. See fast_path.py.
        if self._fast_path(BY_PERMIT, arguments):
            return
        self.guard.check()
        self._add_under_lock(Selection.of(arguments, None, self.recipe.autoreset))

    def add_valid(self, arguments: Arguments, valid: Any) -> None:
        self.guard.check()
        autoreset = self.recipe.autoreset
        if autoreset.has_final_obs and _is_all_true(valid, arguments[-1], autoreset):
            self.add(arguments)
        else:
            self._add_under_lock(Selection.of(arguments, valid, autoreset))

    def extend(self, arguments: Arguments, valid: Any) -> None:
        self.guard.check()
        rollout = Rollout(arguments, valid, self.recipe.autoreset)
        for number, (step, own_valid) in enumerate(rollout):
            try:
                if own_valid is None:
                    self.add(step)
                else:
                    self.add_valid(step, own_valid)
            except ReplayError as error:
                taken = f"took the {number:,} before it" if number else "took none"
                error.args = (f"extend() stopped at step {number:,}, and {taken}: {error}",)
                raise

    def end_episodes(self, mask: Any) -> None:
        envs = np.flatnonzero(flag_column("mask", mask, self.recipe.autoreset.envs))
        self._change(self._end_episodes, envs)

    def flush(self, deadline: Deadline) -> None:
        self._seal_when_room(Extent.FLUSH, deadline)
        self.writer.wait_until_stored(deadline, waits_while_paced=True)

    def _add_under_lock(self, rows: Selection) -> None:
        self.guard.adding_thread = self.writer.deadlock_check.thread = threading.get_ident()
        try:
            while True:
                new = None if self.recorder or not rows.arguments else self._first_recorder(rows)
                if self._change(self._try_to_add, rows, new):
                    return
                self._seal_when_room(Extent.SETTLED, self.guard.deadline())
        except InvalidInput:
            rows.check_numbers()
            raise

    def _first_recorder(self, rows: Selection) -> Recorder:
        first = self.recipe.read(rows)
        table = self._table_schema(_GLANCE_S if self.recipe.drops else _FIRST_LOOK_S)
        nests = StepNests.of(first, table, self.recipe.spaces)
        may_wait = not (self._backlog.view.shards or self.recipe.drops)
        if may_wait and nests != StepNests.of(first, table, {}):
            # The table may hold these steps' own dtypes, and would refuse those of the spaces.
            with contextlib.suppress(Unavailable, ReplayTimeout):
                self._backend.find(self.guard.deadline())
            table = self._backlog.view.schema
            nests = StepNests.of(first, table, self.recipe.spaces)
        return self._new_recorder(nests, table)

    def _table_schema(self, most_s: float = _FIRST_LOOK_S) -> Schema | None:
        """As last heard, if the service does not say in time."""
        wait_s = self.guard.deadline().remaining_s(most_s)
        return self._backend.first_schema(deadline_in(wait_s)) or self._backlog.view.schema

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
        self._forget_refused_steps()
        self.writer.pending_steps = 0
        self._backlog.needs_shards = self.recipe.maker.has_episodes and not self.recipe.drops
        self._recorder = recorder
        self.writer.note_first_step()

    def _try_to_add(self, rows: Selection, new: Recorder | None) -> bool:
        """Returns False, with the step not taken, if the log must be sealed first."""
        if not len(rows.left_out):
            return self._try_to_log(rows, new)
        autoreset = self.recipe.autoreset
        will_reset = autoreset.will_reset(rows.left_out, rows.ended)
        recorder = self.recorder or new
        if recorder and recorder.log.has_open_episode(rows.left_out):
            self._seal_pending_items()
        steps = recorder.log.total if recorder else 0

        def leave_out_others() -> None:
            if rows.arguments and not (recorder and recorder.log.total > steps):
                return
            if recorder:
                recorder.leave_out(rows.left_out, is_whole_step=not rows.arguments)
            autoreset.has_ended[rows.left_out] = will_reset
            autoreset.has_row[rows.left_out] = autoreset.is_vector

        try:
            is_taken = not rows.arguments or self._try_to_log(rows, new)
            leave_out_others()
        except BaseException:  # Ctrl-C may come once the other rows are in the log
            leave_out_others()
            raise
        return is_taken

    def _try_to_log(self, rows: Selection, new: Recorder | None) -> bool:
        if recorder := self.recorder:
            if self.is_due:
                return False
            if recorder.fast_path(recorder.seal_at, rows.arguments):
                recorder.note_given(rows.given)
                self._grant_permit(recorder)
            elif recorder.is_full():
                return False
            else:
                self._seal_pending_items()
                recorder.add(self.recipe.read(rows))
        elif recorder := new:
            recorder.add(self.recipe.read(rows))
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


def _is_all_true(valid: Any, info: Any, autoreset: Autoreset) -> bool:
    """The usual case, in which the step can go by the permit."""
    is_partial = isinstance(info, Mapping) and "env_id" in info
    return not is_partial and bool(flag_column("valid", valid, autoreset.envs).all())

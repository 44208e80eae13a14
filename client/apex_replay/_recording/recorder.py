"""Logs an actor's steps, and seals them into blocks of items. No I/O.

A Recorder holds all that an actor remembers: the log of its unfinished items, its open episodes,
and what its resets have shown. Steps enter the log by fast_path.py or python_path.py.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from apex_replay._recording.arguments import Arguments, Step
from apex_replay._recording.backlog import Backlog, PendingBlock
from apex_replay._recording.block_parts import Part, episode_blocks, item_blocks, reordered
from apex_replay._recording.fast_path import FastPath, Permit, fast_path_into, no_fast_path
from apex_replay._recording.marks import MAX_CUTS, Moment, mark_of, new_id, read_mark
from apex_replay._recording.nstep import Items
from apex_replay._recording.open_episodes import OpenEpisodes, Placed
from apex_replay._recording.packer import Packer
from apex_replay._recording.python_path import PythonPath
from apex_replay._recording.recipe import PriorityFn, Recipe
from apex_replay._recording.seal_limits import ENOUGH_STEPS, seal_limits
from apex_replay._recording.spaces import Casts
from apex_replay._recording.step_nests import StepNests
from apex_replay._recording.steplog import StepLog
from apex_replay._recording.steps import Extent, Steps
from apex_replay._recording.value_table import ValueTable
from apex_replay._values.convert import finite_column
from apex_replay._values.variable import check_typed, decode
from apex_replay._values.warn_once import Warn
from apex_replay_core import end_marks
from apex_replay_core.arrays import Floats, Ints, keep_freed_memory
from apex_replay_core.codec.encoder import Column, Encoder, arrays_of, rows_of
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema

_LARGE_LOG_BYTES = 8 << 20
_SEAL_VALUE_BYTES = 32 << 20  # of variable fields
# A larger step is copied with the GIL released, and so under the actor's lock.
_MAX_UNLOCKED_BYTES = 1 << 19
# Steps that may turn out to be false wait so much longer: for one more step, or for some episodes.
_NEXT_STEP_WAIT_S = 0.5
_DOUBTFUL_WAIT_S = 3.0


class Sealed(NamedTuple):
    """New blocks, whose items are still in the log."""

    blocks: list[PendingBlock]
    changes: list[Callable[[], None]]

    def remove_from_log(self) -> None:
        """Safe to repeat until the log takes another step, in case Ctrl-C cuts it short."""
        for change in self.changes:
            change()


class Recorder:
    """Owns an actor's state, and the schema of its items. It is used under the actor's lock."""

    def __init__(
        self,
        recipe: Recipe,
        nests: StepNests,
        table: Schema | None,
        backlog: Backlog,
        seals_by_age: bool,
        permit: Permit,
        warn: Warn,
    ) -> None:
        """`table` is its schema, if it has one. Unless `seals_by_age`, the log is full sooner."""
        maker = self._maker = recipe.maker
        autoreset = self._autoreset = recipe.autoreset
        self._priority_fn = recipe.priority_fn
        self._backlog = backlog
        self.is_in_priority_fn = False
        self.actor_id = new_id()  # which a loaded state replaces
        self._sealed_mark = 0  # the highest so far
        self._last_cut = Moment(0)
        # By mark, the log's `open_times` at each preview that no seal has passed yet.
        self._previews: dict[int, Ints] = {}
        self._name_seed = os.urandom(16)  # of new episodes
        self._steps_at_state = -1  # when a state was last made or loaded

        self._nests = nests
        obs = nests.obs
        carried = dict(nests.carried)
        self.schema = Schema(dict_nest(maker.nests(obs, carried)), maker.has_episodes)
        if table is not None:
            table.check_same(self.schema)
        check_typed(dict_nest({"obs": obs}))  # before next_obs, which has obs's dtypes
        check_typed(self.schema.nest)
        self._carried_names = nests.carried.keys()
        if maker.reward_shape:  # such rewards are logged as one more nest
            carried["reward"] = Nest(ARRAY, dtype="float64", shape=maker.reward_shape)

        self.limits = seal_limits(maker.window, autoreset.envs, obs, carried.values())
        self._room = self.limits.room_steps
        self.hold_at_most(backlog.seal_items())
        # A full log is sealed by the next step, which completes the count.
        env_steps = min(maker.steps_between_seals, self.limits.enough_steps)
        self._max_env_steps = sys.maxsize if seals_by_age else env_steps - 1
        if self.limits.room_bytes > _LARGE_LOG_BYTES:
            keep_freed_memory()

        self._casts = Casts(recipe.spaces, obs, carried["action"])
        self._needs_casts = False  # for good, once a step has
        warn = self._casts.quietly(warn)
        values = self._values = ValueTable(self.schema)
        self.log = StepLog(
            Packer(obs, "obs", values, warn),
            {name: Packer(nest, name, values, warn) for name, nest in carried.items()},
            autoreset.envs,
            maker.window,
            self._room,
            may_overlap=autoreset.is_plain,
        )
        python_path = self._python_path = PythonPath(
            self.log, values, autoreset, self._carried_names, maker.reward_shape, maker.has_episodes
        )
        self._breaks = python_path.breaks
        self._resets = python_path.resets
        self._episodes = OpenEpisodes(backlog.view)
        self._encoder = Encoder(self.schema)
        self._fast_paths = {
            is_trusted: fast_path_into(
                self.log,
                autoreset,
                is_trusted,
                self._max_env_steps,
                python_path.reward_limit,
                permit,
                python_path.last_next_obs,
            )
            for is_trusted in (False, True)
        }
        is_large = autoreset.envs * self.log.obs.row_bytes > _MAX_UNLOCKED_BYTES
        self.needs_lock = is_large or not autoreset.has_final_obs  # see selection.py

    # Taking steps

    @property
    def fast_path(self) -> FastPath:
        """`add` in C, for most steps."""
        if self._python_path.is_resuming:
            return no_fast_path
        add = self._fast_paths[self._resets.is_trusted]
        if self._needs_casts:
            return self._casts.before(add, self._python_path.last_next_obs)
        return add

    def add(self, step: Step) -> None:
        self._python_path.add(step)
        self._needs_casts = self._needs_casts or self._casts.are_needed(step)

    def note_given(self, given: Arguments) -> None:
        """For a step that the fast path has taken in another form than the caller gave it."""
        self._python_path.last_next_obs[0] = given[3]

    def end_episodes(self, envs: Ints) -> None:
        """The caller is about to reset these environments."""
        self._resets.note_reset_by_caller(envs)
        self._count_cut()
        self.log.cut(envs)
        self._autoreset.note_reset_by_caller(envs)

    def leave_out(self, envs: Ints, is_whole_step: bool) -> None:
        """Ends the episodes of environments whose rows are not stored. Safe to repeat."""
        if is_whole_step and self.log.has_open_episode(envs):
            self._count_cut()
        self.log.leave_out(envs)

    def cut_all(self) -> None:
        """Ends the open episodes, as the actor closes.

        Right after a state, those whose steps are all sent stay open, for the actor that loads it.
        """
        self._count_cut()
        if self._maker.has_episodes and self._steps_at_state == self.log.total:
            self.log.cut_unsent()
        else:
            self.log.cut_all()

    def _count_cut(self) -> None:
        steps, cuts = self._moment(self.log.total)
        self._last_cut = Moment(steps, min(cuts + 1, MAX_CUTS))

    def _moment(self, steps: int) -> Moment:
        return self._last_cut if self._last_cut.steps == steps else Moment(steps)

    # When to seal

    def hold_at_most(self, items: int) -> None:
        self.seal_at = min(self._room, items * self._maker.window.period)

    def is_full(self) -> bool:
        """Whether the log must be sealed before it takes another step."""
        log = self.log
        if self._values.fresh_bytes >= _SEAL_VALUE_BYTES or log.fresh >= self._room:
            return True
        has_enough = log.fresh >= self.seal_at or log.longest >= self._max_env_steps
        return has_enough and not self.is_in_doubt()

    def is_due(self, waited_s: float) -> bool:
        """Whether the steps that have waited this long are better sent than kept."""
        if not self.log.has_changed():
            return False
        if self.is_in_doubt():
            longer_s = _NEXT_STEP_WAIT_S if self._resets.awaits_first_reset() else _DOUBTFUL_WAIT_S
            return waited_s >= self.limits.wait_s + longer_s
        return waited_s >= self.limits.wait_s or self.log.fresh >= self.limits.enough_steps

    def is_in_doubt(self) -> bool:
        """Whether later steps may show that some in the log are false. Only `add` starts that."""
        return self._resets.holds_steps() or self._breaks.holds_steps()

    # Making items

    def seal(self, extent: Extent, total: int | None = None) -> Sealed:
        """Makes blocks of the items that were finished after `total` steps, or that are now.

        It changes neither the log nor the open episodes.
        """
        if extent is Extent.FLUSH:
            self._resets.check_flush()
        self._resets.note_seal()
        return self._sealed(extent, self._moment(self.log.total if total is None else total))

    def preview(self) -> list[PendingBlock]:
        """The blocks that a flush would make. Later seals are as if this had not been called."""
        self._resets.check_flush()
        moment = self._moment(self.log.total)
        unpassed = {mark: own for mark, own in self._previews.items() if mark > self._sealed_mark}
        self._previews = unpassed | {mark_of(moment, Extent.FLUSH): self.log.open_times()}
        return self._sealed(Extent.FLUSH, moment).blocks

    def _sealed(self, extent: Extent, moment: Moment, makes_blocks: bool = True) -> Sealed:
        later = self.log.total - moment.steps
        mark = max(mark_of(moment, extent), self._sealed_mark)
        sealed = Sealed([], [lambda: setattr(self, "_sealed_mark", mark)])
        kept = []
        marks: list[PendingBlock] = []
        for steps in self.log.steps(later):
            starts = steps.finished(extent)
            if makes_blocks and self._maker.has_episodes and self.log.has_cut:
                marks += self._end_marks(steps, mark)
            if len(starts):
                items = self._maker.items(steps, starts, list(self._carried_names))
                counts = steps.counts(starts) if self._maker.window.period > 1 else None
                placed = None
                if items.episodes:
                    placed = self._episodes.place(items.episodes, self._name_seed + b"%d" % mark)
                    sealed.changes.append(placed.remember)
                if (order := steps.in_order_of_reads(starts, self.log.reads)) is not None:
                    items = items.rows(order)
                    counts = None if counts is None else counts[order]
                    placed = placed and reordered(placed, order)
                if makes_blocks:
                    sealed.blocks.extend(self._blocks(items, counts, placed, mark))
            kept.append(steps.kept_after(starts))
        sealed.blocks.extend(marks)
        sealed.changes.append(self.log.removal_of_all_but(kept, extent, later))
        if self.schema.variable:
            sealed.changes.append(self._drop_unused_values)
        return sealed

    def _drop_unused_values(self) -> None:
        self._values.keep_only(self.log.handles() + self._resets.handles())

    def discard(self) -> None:
        """Drops every step, so that no later item covers one."""
        if self._maker.has_episodes:
            # Later steps keep their positions, or the rest of an episode would pass for all of it.
            self._count_cut()
            self.log.mark_all_as_sent()
        else:
            self.cut_all()
        kept = [steps.kept_after(np.empty(0, np.int64)) for steps in self.log.steps()]
        self.log.removal_of_all_but(kept, Extent.FLUSH)()
        self._episodes = OpenEpisodes(self._backlog.view)

    def unsent_steps(self) -> int:
        return sum(int(steps.counts(steps.unsent()).sum()) for steps in self.log.steps())

    def complete_items(self) -> tuple[list[Column], Floats]:
        """Their columns and priorities, as a seal would give them. They last until the next one."""
        (steps,) = self.log.steps()
        starts = steps.finished(Extent.COMPLETE)
        if not len(starts):
            return [], np.empty(0)
        items = self._maker.items(steps, starts, list(self._carried_names))
        if (order := steps.in_order_of_reads(starts, self.log.reads)) is not None:
            items = items.rows(order)
        return self._columns_of(items), items.priorities

    def _columns_of(self, items: Items) -> list[Column]:
        columns = [column for name in self.schema.nest.names for column in items.fields[str(name)]]
        for field in self.schema.variable:
            columns[field] = self._values.cells(arrays_of(columns[field]))
        return columns

    def _blocks(
        self, items: Items, counts: Ints | None, placed: Placed | None, mark: int
    ) -> Iterator[PendingBlock]:
        """`counts` are the steps of each item, unless each has one."""
        count = len(items.priorities)
        columns = self._columns_of(items)
        if writable := self._backlog.view.settings.writable:  # known once the service is found
            self._encoder.set_writable(writable)
        parts: Iterator[Part]
        if placed:
            most = self._backlog.block_items(count, count)
            parts = episode_blocks(self._encoder, columns, placed, most)
        else:
            most = self._backlog.block_items(count, ENOUGH_STEPS)
            parts = item_blocks(self._encoder, columns, count, most)
        for block, rows, shard in parts:
            priorities = items.priorities[rows]
            if self._priority_fn and (is_missing := np.isnan(priorities)).any():
                own = [rows_of(column, rows) for column in columns]
                found = self._call_priority_fn(self._priority_fn, own, block.items)
                priorities = np.where(is_missing, found, priorities)
            steps = block.items if counts is None else int(counts[rows].sum())
            yield PendingBlock(
                self.schema, block, priorities, shard=shard, mark=(self.actor_id, mark), steps=steps
            )

    def _end_marks(self, steps: Steps, mark: int) -> Iterator[PendingBlock]:
        for shard, episodes in self._episodes.to_end(steps.cut_after_sending()).items():
            yield PendingBlock(
                self.schema,
                end_marks.block_of(episodes),
                np.zeros(0),
                shard=shard,
                mark=(self.actor_id, mark),
                skips_ratio=True,
            )

    def _call_priority_fn(self, function: PriorityFn, columns: list[Column], items: int) -> Floats:
        arrays: list[Any] = [arrays_of(column) for column in columns]
        for field, variable in self.schema.variable.items():
            arrays[field] = decode(variable, arrays[field])
        try:
            self.is_in_priority_fn = True
            found = function(self.schema.build(arrays))
        finally:
            self.is_in_priority_fn = False
        return finite_column("the result of priority_fn", found, items)

    # Saved states

    def position(self) -> tuple[int, ...]:
        """The same for two states of an actor only if they hold the same steps."""
        return (self.actor_id, *self._moment(self.log.total), self._sealed_mark)

    def state(self) -> dict[str, Any]:
        self._steps_at_state = self.log.total
        return {
            "nests": self._nests.state(),
            "actor_id": self.actor_id,
            "sealed_mark": self._sealed_mark,
            "last_cut": self._last_cut,
            "previews": [(mark, times.tolist()) for mark, times in self._previews.items()],
            "name_seed": self._name_seed,
            "log": self.log.state(),
            "values": self._values.state(),
            "autoreset": self._autoreset.state(),
            "resets": self._resets.state(),
            "breaks": self._breaks.state(),
            "episodes": self._episodes.state(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """For a new Recorder. It changes nothing outside this one. Call `resume` next."""
        self.actor_id = state["actor_id"]
        self._sealed_mark = state["sealed_mark"]
        self._last_cut = Moment(*state["last_cut"])
        # The first states of version 1 have none.
        self._previews = {mark: np.array(times) for mark, times in state.get("previews", [])}
        self._name_seed = state["name_seed"]
        self.log.load(state["log"])
        self._values.load(state["values"])
        self._resets.load(state["resets"])
        self._breaks.load(state["breaks"])
        self._episodes.load(state["episodes"])
        self._python_path.is_resuming = True

    def resume(self, state: Mapping[str, Any], stored_mark: int) -> None:
        """Leaves out the items that the table got after the state was taken. See marks.py."""
        if stored_mark > self._sealed_mark:
            moment, extent = read_mark(stored_mark)
            if moment > self._moment(self.log.total):
                # The actor went on, or closed. Any of its items may be stored, so none is sent.
                self.log.mark_all_as_sent()
                self._episodes = OpenEpisodes(self._backlog.view)
                self.log.sealed_steps += moment.steps - self.log.total
                self._last_cut = moment
            elif moment.steps >= self.log.sealed_steps:  # or else a clear has dropped those steps
                # Only a preview can be older than the state. Later cuts gave the table no items.
                open_times = self._previews.get(stored_mark, self.log.open_times())
                with self.log.without_later_cuts(open_times, self.log.total - moment.steps):
                    self._sealed(extent, moment, makes_blocks=False).remove_from_log()
            self._sealed_mark = stored_mark
        self._name_seed = os.urandom(16)  # a state may be loaded more than once
        self._steps_at_state = self.log.total
        self._autoreset.load(state["autoreset"])

"""Checks an actor's steps, logs them, and seals them into blocks of items. No I/O.

A Recorder holds all that an actor remembers: the log of its unfinished items, its open episodes,
and what its resets have shown. Every method checks all of its input before it changes anything.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from apex_replay._recording.actor_state import Identity
from apex_replay._recording.arguments import Arguments, Step, read_step, reward_rows
from apex_replay._recording.autoreset import Autoreset, check_not_timed_out
from apex_replay._recording.backlog import Backlog, PendingBlock
from apex_replay._recording.block_parts import Part, episode_blocks, item_blocks, reordered
from apex_replay._recording.breaks import Breaks
from apex_replay._recording.fast_path import FastPath, fast_path_into, no_fast_path
from apex_replay._recording.marks import MAX_CUTS, Moment, mark_of, new_id, read_mark
from apex_replay._recording.nstep import Items
from apex_replay._recording.open_episodes import OpenEpisodes, Placed
from apex_replay._recording.packer import Packer
from apex_replay._recording.permit import Permit
from apex_replay._recording.reset_check import ResetCheck
from apex_replay._recording.seal_limits import ENOUGH_STEPS, seal_limits
from apex_replay._recording.step_info import StepInfo
from apex_replay._recording.step_nests import StepNests
from apex_replay._recording.steplog import StepLog
from apex_replay._recording.steps import Extent, Steps, Window
from apex_replay._recording.value_table import ValueTable
from apex_replay._values.convert import finite_column, finite_number, flag, flag_column
from apex_replay._values.variable import check_typed, decode
from apex_replay._values.warn_once import Warn, never_warn
from apex_replay_core import limits
from apex_replay_core.arrays import Bytes, Floats, Ints, byte_rows, keep_freed_memory
from apex_replay_core.codec.encoder import Column, Encoder, arrays_of, rows_of
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

_LARGE_LOG_BYTES = 8 << 20
_SEAL_VALUE_BYTES = 32 << 20  # of variable fields
# A larger step is copied with the GIL released, and so under the actor's lock.
_MAX_UNLOCKED_BYTES = 1 << 19
# Steps that may turn out to be false wait so much longer: for one more step, or for some episodes.
_NEXT_STEP_WAIT_S = 0.5
_DOUBTFUL_WAIT_S = 3.0

PriorityFn = Callable[[dict[str, Any]], Any]


class ItemMaker(Protocol):
    """All that differs between the kinds of actor: which items are made of the steps."""

    window: Window
    has_episodes: bool  # the items are steps
    reward_shape: tuple[int, ...]  # of one step's
    steps_between_seals: int  # of one environment, where no thread seals them by age

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        """An item's fields, given those of a step."""

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        """The items that start at these steps."""


class Recipe(NamedTuple):
    """An actor's checked options."""

    maker: ItemMaker
    autoreset: Autoreset
    priority_fn: PriorityFn | None
    keeps_q_values: bool
    identity: Identity

    def read(self, arguments: Arguments) -> Step:
        has_array_rewards = bool(self.maker.reward_shape)
        return read_step(arguments, self.autoreset, self.keeps_q_values, has_array_rewards)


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
        self._name_seed = os.urandom(16)  # of new episodes
        self._is_resuming = False  # a state has been loaded, and no step has come since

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
        # No sum of a window's rewards may overflow a float32.
        longest = limits.WINDOW if maker.has_episodes else maker.window.length
        self._reward_limit = float(np.finfo(np.float32).max) / longest

        self.limits = seal_limits(maker.window, autoreset.envs, obs, carried.values())
        self._room = self.limits.room_steps
        self.hold_at_most(backlog.seal_items())
        # A full log is sealed by the next step, which completes the count.
        self._max_env_steps = sys.maxsize if seals_by_age else maker.steps_between_seals - 1
        if self.limits.room_bytes > _LARGE_LOG_BYTES:
            keep_freed_memory()

        values = self._values = ValueTable(self.schema)
        self.log = StepLog(
            Packer(obs, "obs", values, warn),
            {name: Packer(nest, name, values, warn) for name, nest in carried.items()},
            autoreset.envs,
            maker.window,
            self._room,
            may_overlap=autoreset.is_plain,
        )
        # Gymnasium casts every observation to the dtype of its space, except an episode's last.
        self._final_obs = Packer(obs, "obs", values, never_warn)
        self._breaks = Breaks(self.log, maker.has_episodes or maker.window.length > 1)
        self._resets = ResetCheck(self.log, values, autoreset)
        self._episodes = OpenEpisodes(backlog.view)
        self._encoder = Encoder(self.schema)
        self._last_next_obs: list[Any] = [None]  # as the caller gave it
        self._fast_paths = {
            is_trusted: fast_path_into(
                self.log,
                autoreset,
                is_trusted,
                self._max_env_steps,
                self._reward_limit,
                permit,
                self._last_next_obs,
            )
            for is_trusted in (False, True)
        }
        self.needs_lock = autoreset.envs * self.log.obs.row_bytes > _MAX_UNLOCKED_BYTES

    # Taking steps

    @property
    def fast_path(self) -> FastPath:
        """`add` in C, for most steps."""
        return no_fast_path if self._is_resuming else self._fast_paths[self._resets.is_trusted]

    def add(self, step: Step) -> None:
        if step.carried.keys() != self._carried_names:
            self._refuse_names(step.carried)
        if step.info and self._needs_autoreset(step):
            self._add_rows(step, step.info)
        else:
            self._add_one(step)
        self._last_next_obs[0] = step.next_obs
        self._is_resuming = False

    def end_episodes(self, envs: Ints) -> None:
        """The caller is about to reset these environments."""
        self._resets.note_reset_by_caller(envs)
        self._count_cut()
        self.log.cut(envs)
        self._autoreset.note_reset_by_caller(envs)

    def cut_all(self) -> None:
        """Ends every open episode, as the actor closes."""
        self._count_cut()
        self.log.cut_all()

    def _count_cut(self) -> None:
        steps, cuts = self._moment(self.log.total)
        self._last_cut = Moment(steps, min(cuts + 1, MAX_CUTS))

    def _moment(self, steps: int) -> Moment:
        return self._last_cut if self._last_cut.steps == steps else Moment(steps)

    def _needs_autoreset(self, step: Step) -> bool:
        """Within an episode, a single environment's steps are the same in every mode."""
        if self._autoreset.is_vector or self._autoreset.has_ended[0]:
            return True
        return flag("terminated", step.terminated) or flag("truncated", step.truncated)

    def _add_one(self, step: Step) -> None:
        obs, next_obs, carried, reward, terminated, truncated, priority, numbers = step[:8]
        log = self.log
        obs_bytes = log.obs.one("obs", obs)
        follows = is_same, is_open = log.follows_one(obs_bytes)
        next_bytes = log.obs.one("next_obs", next_obs)
        packed = {name: log.carried[name].one(name, value) for name, value in carried.items()}
        if self._maker.reward_shape:
            rewards, has_any = self._array_rewards(step)
            packed["reward"] = rewards.tobytes()
            reward = has_any.item()
        reward = finite_number("reward", reward, self._reward_limit)
        priority = math.nan if priority is None else finite_number("priority", priority)
        terminated = terminated is not False and flag("terminated", terminated)
        truncated = truncated is not False and flag("truncated", truncated)
        ended = terminated or truncated
        if ended:
            self._autoreset.check_single_info(_as_row(next_bytes), step.given_info, self._final_obs)
        if is_open and not is_same:
            given = (obs, next_obs, self._last_next_obs[0])
            self._breaks.check(given, _as_row(obs_bytes), np.zeros(1, np.int64))
        if not log.total:
            self._note_first_step(step, _as_row(obs_bytes), reward)
        elif not self._resets.is_trusted and self._autoreset.has_ended[0]:
            may_be_reset = not (reward or ended)
            next_row = _as_row(next_bytes)[0]
            self._resets.check_single(obs, self._last_next_obs[0], is_same, next_row, may_be_reset)
        numbers = (reward, priority, *numbers)
        log.add_one(follows, obs_bytes, next_bytes, packed, numbers, terminated, truncated)
        self._autoreset.has_ended[0] = ended

    def _add_rows(self, step: Step, info: StepInfo) -> None:
        """As `_add_one`, with a row for each of `info.envs`, read as the autoreset mode says."""
        log = self.log
        autoreset = self._autoreset
        envs = info.envs
        count = len(envs)

        def packed(packer: Packer, name: str, value: Any) -> Bytes:
            if autoreset.is_vector:
                return packer.many(name, value, count)
            return _as_row(packer.one(name, value))

        obs = packed(log.obs, "obs", step.obs)
        next_obs = packed(log.obs, "next_obs", step.next_obs)
        carried = {name: packed(log.carried[name], name, v) for name, v in step.carried.items()}
        reward = step.reward
        if self._maker.reward_shape:
            carried["reward"], reward = self._array_rewards(step)
        reward = finite_column("reward", reward, count, self._reward_limit, broadcast=True)
        priority: Floats | float = math.nan
        if step.priority is not None:
            priority = finite_column("priority", step.priority, count, broadcast=True)
        terminated = flag_column("terminated", step.terminated, count)
        truncated = flag_column("truncated", step.truncated, count)
        ended = terminated | truncated
        follows = is_same, is_open = log.follows(envs, obs)
        if (is_break := is_open & ~is_same).any():
            given = (step.obs, step.next_obs, self._last_next_obs[0])
            self._breaks.check(given, obs[is_break], envs[is_break])
        check_not_timed_out(terminated, info)
        next_obs = autoreset.last_observations(next_obs, ended, info, self._final_obs)
        if not log.total:
            self._note_first_step(step, obs, reward)
        if self._is_resuming and autoreset.has_restarted(envs, follows, reward, ended):
            autoreset.note_reset_by_caller(np.arange(autoreset.envs))
        has_info = step.given_info is not None
        is_reset = self._resets.resets(envs, follows, reward, ended, next_obs, has_info)
        is_reset |= autoreset.first_resets(info, obs, step.next_obs)
        *others, next_best = step.numbers
        if autoreset.mode == "same_step":
            # In an ending row, the caller's next_obs and its Q-values are the next episode's.
            next_best = np.where(ended, np.nan, next_best)
        numbers = (reward, priority, *others, next_best)
        log.add_many(
            envs, follows, is_reset, obs, next_obs, carried, numbers, terminated, truncated
        )
        autoreset.note_rows(envs, ended)

    def _note_first_step(self, step: Step, obs_rows: Bytes, reward: Floats | float) -> None:
        self._resets.note_first_step(step.obs, obs_rows, reward)
        self._breaks.note_first_step(step.obs, step.next_obs, len(obs_rows))

    def _array_rewards(self, step: Step) -> tuple[Bytes, Floats]:
        """Their rows, and for the log's one number, 1 where any of a row is not 0."""
        rewards = reward_rows(step.reward, self._maker.reward_shape, step.rows, self._reward_limit)
        return byte_rows(rewards), np.sign(np.abs(rewards).max(axis=1))

    def _refuse_names(self, carried: Mapping[str, Any]) -> None:
        name = min(carried.keys() ^ self._carried_names)
        first, now = ("no", "is given") if name in carried else ("some", "is missing")
        raise InvalidInput(
            f"{name} {now}, but this actor's first step had {first} {name}; every item of a table "
            "has the same fields, so give it with every step or with none"
        )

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
        return self._sealed(extent, self.log.total if total is None else total)

    def preview(self) -> list[PendingBlock]:
        """The blocks that a flush would make. Later seals are as if this had not been called."""
        self._resets.check_flush()
        return self._sealed(Extent.FLUSH, self.log.total).blocks

    def _sealed(self, extent: Extent, total: int, makes_blocks: bool = True) -> Sealed:
        later = self.log.total - total
        mark = max(mark_of(self._moment(total), extent), self._sealed_mark)
        sealed = Sealed([], [lambda: setattr(self, "_sealed_mark", mark)])
        kept = []
        for steps in self.log.steps(later):
            starts = steps.finished(extent)
            if len(starts):
                items = self._maker.items(steps, starts, list(self._carried_names))
                placed = None
                if items.episodes:
                    placed = self._episodes.place(items.episodes, self._name_seed + b"%d" % mark)
                    sealed.changes.append(placed.remember)
                if (order := steps.in_order_of_reads(starts, self.log.reads)) is not None:
                    items = items.rows(order)
                    placed = placed and reordered(placed, order)
                if makes_blocks:
                    sealed.blocks.extend(self._blocks(items, placed, mark))
            kept.append(steps.kept_after(starts))
        sealed.changes.append(self.log.removal_of_all_but(kept, extent, later))
        if self.schema.variable:
            sealed.changes.append(lambda: self._values.keep_only(self.log.handles()))
        return sealed

    def discard(self) -> None:
        """Drops every step, so that the next one starts an episode."""
        self.cut_all()
        kept = [steps.kept_after(np.empty(0, np.int64)) for steps in self.log.steps()]
        self.log.removal_of_all_but(kept, Extent.FLUSH)()
        self._episodes = OpenEpisodes(self._backlog.view)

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

    def _blocks(self, items: Items, placed: Placed | None, mark: int) -> Iterator[PendingBlock]:
        count = len(items.priorities)
        columns = self._columns_of(items)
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
            yield PendingBlock(
                self.schema, block, priorities, shard=shard, mark=(self.actor_id, mark)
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
        return {
            "nests": self._nests.state(),
            "actor_id": self.actor_id,
            "sealed_mark": self._sealed_mark,
            "last_cut": self._last_cut,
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
        self._name_seed = state["name_seed"]
        self.log.load(state["log"])
        self._values.load(state["values"])
        self._resets.load(state["resets"])
        self._breaks.load(state["breaks"])
        self._episodes.load(state["episodes"])
        self._is_resuming = True

    def resume(self, state: Mapping[str, Any], stored_mark: int) -> None:
        """Leaves out the items that the table got after the state was taken. See marks.py."""
        if stored_mark > self._sealed_mark:
            moment, extent = read_mark(stored_mark)
            if moment <= self._moment(self.log.total):
                self._sealed(extent, moment.steps, makes_blocks=False).remove_from_log()
            else:
                # The actor went on, or closed. Any of its items may be stored, so none is sent.
                self.log.mark_all_as_sent()
                self._episodes = OpenEpisodes(self._backlog.view)
                self.log.sealed_steps += moment.steps - self.log.total
                self._last_cut = moment
            self._sealed_mark = stored_mark
        self._name_seed = os.urandom(16)  # a state may be loaded more than once
        self._autoreset.load(state["autoreset"])


def _as_row(packed: bytes) -> Bytes:
    return np.frombuffer(packed, np.uint8)[None]

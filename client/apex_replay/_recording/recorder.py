"""Turns an actor's steps into blocks: what the three kinds of actor share, less the I/O.

Every method checks all of its input before it changes anything.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from apex_replay._recording.autoreset import Autoreset, check_not_timed_out
from apex_replay._recording.breaks import Breaks
from apex_replay._recording.episode_blocks import episode_blocks
from apex_replay._recording.fast_path import FastPath, fast_path_into
from apex_replay._recording.nstep import Items
from apex_replay._recording.open_episodes import OpenEpisodes
from apex_replay._recording.packer import Packer
from apex_replay._recording.pending_block import PendingBlock
from apex_replay._recording.permit import Permit
from apex_replay._recording.reset_check import ResetCheck
from apex_replay._recording.rewards import reward_rows
from apex_replay._recording.step_info import StepInfo
from apex_replay._recording.steplog import StepLog
from apex_replay._recording.steps import Steps, Window
from apex_replay._recording.value_table import ValueTable
from apex_replay._values import nests
from apex_replay._values.convert import finite_column, finite_number, flag, flag_column
from apex_replay._values.variable import check_typed, decode
from apex_replay._values.warn_once import Warn, never_warn
from apex_replay_core import limits
from apex_replay_core.arrays import Bytes, Floats, Ints, byte_rows, keep_freed_memory
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.encoder import Column, Encoder, arrays_of, rows_of
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

# Steps are sealed into blocks when they fill the first size and there are enough of them from each
# environment that few observations are repeated between blocks; in any case at the second size.
# The first is just under two blocks. Most actors never fill it, since age seals their steps sooner.
_SEAL_BYTES = 60 << 20
_MAX_SEAL_BYTES = 256 << 20
_LARGE_SEAL_BYTES = 8 << 20
_SEAL_VALUE_BYTES = 32 << 20  # of variable fields
_ENOUGH_STEPS = 128
_MAX_UNLOCKED_BYTES = 1 << 19
# Observations up to this size are cheap to repeat, so they need not wait for enough steps.
_SMALL_OBS_BYTES = 256
# A seal and its request have a fixed cost, which so many small steps make a small part of theirs.
_SMALL_STEPS, _LARGE_STEPS = 1 << 14, 1 << 12
_LARGE_OBS_WAIT_S = 3.0
_MAX_WAIT_S = 15.0
# Steps that may turn out to be false wait so much longer: for one more step, or for some episodes.
_NEXT_STEP_WAIT_S, _DOUBTFUL_WAIT_S = 0.5, 3.0

PriorityFn = Callable[[dict[str, Any]], Any]


class ItemMaker(Protocol):
    window: Window
    has_episodes: bool  # the items are steps
    reward_shape: tuple[int, ...]  # of one step's
    steps_between_seals: int  # of one environment, on a Local

    def nests(self, obs: Nest, carried: Mapping[str, Nest]) -> dict[str, Nest]:
        """An item's fields, given those of a step."""

    def items(self, steps: Steps, starts: Ints, carried: Sequence[str]) -> Items:
        """The items that start at these steps."""


class Sealed(NamedTuple):
    blocks: list[PendingBlock]
    remove_from_log: Callable[[], None]  # safe to repeat, until the log takes another step


class Recorder:
    """Owns an actor's step log, and the schema of its items. It is used under the actor's lock."""

    def __init__(
        self,
        maker: ItemMaker,
        envs: int,
        first_obs: Any,
        first_carried: Mapping[str, Any],
        rows: int | None,
        table: Schema | None,
        autoreset: Autoreset | None,
        warn: Warn,
        seals_by_count: bool,
        permit: Permit,
    ) -> None:
        """The first step fixes the nests, in the dtypes of the `table` if it has a schema.

        `rows` is the number of rows in that step, or None for a single environment.
        `seals_by_count`: no thread will seal the steps as they age, so the log is full sooner.
        """
        obs = _nest_of("obs", first_obs, rows, table)
        carried = {name: _nest_of(name, v, rows, table) for name, v in first_carried.items()}
        if "next_q_values" in carried:
            carried["next_q_values"] = carried["q_values"]
        self.schema = Schema(dict_nest(maker.nests(obs, carried)), maker.has_episodes)
        if table is not None:
            table.check_same(self.schema)
        check_typed(dict_nest({"obs": obs}))  # before next_obs, which has obs's dtypes
        check_typed(self.schema.nest)
        self._values = values = ValueTable(self.schema)
        self._given_names = frozenset(carried)
        if maker.reward_shape:  # such rewards are logged as one more nest
            carried["reward"] = Nest(ARRAY, dtype="float64", shape=maker.reward_shape)
        self._maker, self._encoder = maker, Encoder(self.schema)
        # No sum of a window's rewards may overflow a float32.
        longest = limits.WINDOW if maker.has_episodes else maker.window.length
        self._reward_limit = float(np.finfo(np.float32).max) / longest

        obs_bytes = sum(field.size_bytes for field in obs.fields())
        step_bytes = (
            obs_bytes + sum(f.size_bytes for n in carried.values() for f in n.fields()) + 64
        )
        stretch = max(4 * (maker.window.length + maker.window.before) / _ENOUGH_STEPS, 1)
        self._enough = int(envs * _ENOUGH_STEPS * stretch)
        is_small = obs_bytes <= _SMALL_OBS_BYTES
        most = _SMALL_STEPS if is_small else _LARGE_STEPS
        wanted = max(min(_SEAL_BYTES // step_bytes, most), self._enough)
        self._room = max(min(wanted, _MAX_SEAL_BYTES // step_bytes), 1)
        self.seal_at = self._room
        self.wait_s = 0.0 if is_small else min(_LARGE_OBS_WAIT_S * stretch, _MAX_WAIT_S)
        if self._room * step_bytes > _LARGE_SEAL_BYTES:
            keep_freed_memory()
        packers = {name: Packer(nest, name, values, warn) for name, nest in carried.items()}
        self.log = StepLog(
            Packer(obs, "obs", values, warn),
            packers,
            envs,
            maker.window,
            self._room,
            may_overlap=not autoreset,
        )
        self._breaks = Breaks(self.log, maker.has_episodes or maker.window.length > 1)
        self._last_next_obs = list[Any]([None])
        self._autoreset = autoreset or Autoreset(None, "disabled")
        self._resets = ResetCheck(self.log, values, self._autoreset)
        # Gymnasium casts every observation to the dtype of its space, except an episode's last.
        self._final_obs = Packer(obs, "obs", values, never_warn)
        # A full log is sealed by the next step, which is then the 128th.
        self._max_env_steps = maker.steps_between_seals - 1 if seals_by_count else sys.maxsize
        self._fast_paths = {
            is_trusted: fast_path_into(
                self.log,
                self._autoreset,
                is_trusted,
                self._max_env_steps,
                self._reward_limit,
                permit,
                self._last_next_obs,
            )
            for is_trusted in (False, True)
        }
        # A larger step is copied with the GIL released, and so under the lock.
        self.needs_lock = envs * obs_bytes > _MAX_UNLOCKED_BYTES

    @property
    def fast_path(self) -> FastPath:
        return self._fast_paths[self._resets.is_trusted]

    def is_full(self) -> bool:
        if self._values.fresh_bytes >= _SEAL_VALUE_BYTES or self.log.fresh >= self._room:
            return True
        has_enough = self.log.fresh >= self.seal_at or self.log.longest >= self._max_env_steps
        return has_enough and not self._is_in_doubt()

    def hold_at_most(self, items: int) -> None:
        self.seal_at = min(self._room, items * self._maker.window.period)

    def has_news(self) -> bool:
        return self.log.fresh > 0 or self.log.has_cut

    def is_due(self, waited_s: float) -> bool:
        """Whether the steps that have waited this long are better sent than kept."""
        if self._is_in_doubt():
            longer_s = _NEXT_STEP_WAIT_S if self._resets.awaits_first_reset() else _DOUBTFUL_WAIT_S
            return self.has_news() and waited_s >= self.wait_s + longer_s
        return self.has_news() and (waited_s >= self.wait_s or self.log.fresh >= self._enough)

    def end_episodes(self, envs: Ints) -> None:
        """The caller is about to reset these environments."""
        self._resets.note_reset_by_caller(envs)
        self.log.cut(envs)
        self._autoreset.were_reset(envs)

    def add_one(
        self,
        obs: Any,
        next_obs: Any,
        carried: Mapping[str, Any],
        reward: Any,
        terminated: Any,
        truncated: Any,
        priority: Any,
        numbers: tuple[float, ...],
        given_info: Any,
    ) -> None:
        """`numbers` are the rest of the log's NUMBERS, after reward and priority."""
        log = self.log
        if carried.keys() != self._given_names:
            self._refuse_names(carried)
        obs_bytes = log.obs.one("obs", obs)
        follows = same, is_open = log.follows_one(obs_bytes)
        next_bytes = log.obs.one("next_obs", next_obs)
        packed = {name: log.carried[name].one(name, value) for name, value in carried.items()}
        if self._maker.reward_shape:
            rewards, has_any = self._array_rewards(reward, None)
            packed["reward"], reward = rewards.tobytes(), has_any.item()
        reward = finite_number("reward", reward, self._reward_limit)
        priority = math.nan if priority is None else finite_number("priority", priority)
        terminated = terminated is not False and flag("terminated", terminated)
        truncated = truncated is not False and flag("truncated", truncated)
        ended, has_ended = terminated or truncated, self._autoreset.flags[0]
        if ended:
            self._autoreset.check_single_info(_as_row(next_bytes), given_info, self._final_obs)
        if is_open and not same:
            given = (obs, next_obs, self._last_next_obs[0])
            self._breaks.check(given, _as_row(obs_bytes), np.zeros(1, np.int64))
        if not self._resets.is_trusted:
            if not log.total:
                self._resets.note_first_step(obs, _as_row(obs_bytes), reward)
            elif has_ended[0]:
                last, next_row = self._last_next_obs[0], _as_row(next_bytes)[0]
                self._resets.check_single(obs, last, same, next_row, not (reward or ended))
        numbers = (reward, priority, *numbers)
        log.add_one(follows, obs_bytes, next_bytes, packed, numbers, terminated, truncated)
        has_ended[0] = ended
        self._last_next_obs[0] = next_obs

    def add_many(
        self,
        obs: Any,
        next_obs: Any,
        carried: Mapping[str, Any],
        reward: Any,
        terminated: Any,
        truncated: Any,
        priority: Any,
        numbers: tuple[Floats | float, ...],
        given_info: Any,
        autoreset: Autoreset,
        info: StepInfo,
    ) -> None:
        """As `add_one`, with a row for each of `info.envs`, read as the autoreset mode says."""
        log, envs, count = self.log, info.envs, len(info.envs)

        def packed(packer: Packer, name: str, value: Any) -> Bytes:
            if autoreset.is_vector:
                return packer.many(name, value, count)
            return _as_row(packer.one(name, value))

        if carried.keys() != self._given_names:
            self._refuse_names(carried)
        obs_rows = packed(log.obs, "obs", obs)
        next_rows = packed(log.obs, "next_obs", next_obs)
        rows = {name: packed(log.carried[name], name, value) for name, value in carried.items()}
        if self._maker.reward_shape:
            rows["reward"], reward = self._array_rewards(
                reward, count if autoreset.is_vector else None
            )
        reward = finite_column("reward", reward, count, self._reward_limit, broadcast=True)
        if priority is not None:
            priority = finite_column("priority", priority, count, broadcast=True)
        terminated = flag_column("terminated", terminated, count)
        truncated = flag_column("truncated", truncated, count)
        ended, follows = terminated | truncated, log.follows(envs, obs_rows)
        if (is_break := follows[1] & ~follows[0]).any():
            given = (obs, next_obs, self._last_next_obs[0])
            self._breaks.check(given, obs_rows[is_break], envs[is_break])
        check_not_timed_out(terminated, info)
        next_rows = autoreset.last_observations(next_rows, ended, info, self._final_obs)
        if not log.total:
            self._resets.note_first_step(obs, obs_rows, reward)
        has_info = given_info is not None
        is_reset = self._resets.resets(envs, follows, reward, ended, next_rows, has_info)
        is_reset |= autoreset.first_resets(info, obs_rows, next_obs)
        if autoreset.mode == "same_step":
            # In an ending row, the caller's next_obs and its Q-values are the next episode's.
            numbers = (*numbers[:-1], np.where(ended, np.nan, numbers[-1]))
        numbers = (reward, math.nan if priority is None else priority, *numbers)
        log.add_many(
            envs, follows, is_reset, obs_rows, next_rows, rows, numbers, terminated, truncated
        )
        autoreset.took(envs, ended)
        self._last_next_obs[0] = next_obs

    def seal(
        self,
        is_flush: bool,
        block_items: Callable[[int, int], int],
        priority_fn: PriorityFn | None,
        episodes: OpenEpisodes,
    ) -> Sealed:
        """The finished items, as blocks. Neither the log nor the open episodes are changed yet."""
        self._resets.check_seal(is_flush)
        blocks, kept, changes = list[PendingBlock](), [], []
        names = [name for name in self.log.carried if name in self._given_names]
        for steps in self.log.steps():
            starts = steps.finished(is_flush)
            if count := len(starts):
                items = self._maker.items(steps, starts, names)
                columns = [c for name in self.schema.nest.names for c in items.fields[str(name)]]
                for field in self.schema.variable:
                    columns[field] = self._values.cells(arrays_of(columns[field]))
                parts: Iterable[tuple[Block, slice | Ints, int | None]]
                if items.episodes:
                    placed = episodes.place(items.episodes)
                    changes.append(placed.remember)
                    parts = episode_blocks(
                        self._encoder, columns, placed, block_items(count, count)
                    )
                else:
                    parts = self._blocks(columns, count, block_items(count, _ENOUGH_STEPS))
                for block, rows, shard in parts:
                    own = self._priorities(items.priorities[rows], columns, rows, priority_fn)
                    blocks.append(PendingBlock(self.schema, block, own, shard=shard))
            kept.append(steps.kept_after(starts))
        changes.append(self.log.removal_of_all_but(kept))
        if self.schema.variable:
            changes.append(lambda: self._values.keep_only(self.log.handles()))

        def remove_from_log() -> None:
            for change in changes:
                change()

        return Sealed(blocks, remove_from_log)

    def _blocks(
        self, columns: list[Column], items: int, most: int
    ) -> Iterator[tuple[Block, slice, None]]:
        done = 0
        for block in self._encoder.blocks(columns, items, most):
            yield block, slice(done, done := done + block.items), None

    def _priorities(
        self, own: Floats, columns: list[Column], rows: slice | Ints, priority_fn: PriorityFn | None
    ) -> Floats:
        if priority_fn is None or not np.isnan(own).any():
            return own
        arrays: list[Any] = [arrays_of(rows_of(column, rows)) for column in columns]
        for field, variable in self.schema.variable.items():
            arrays[field] = decode(variable, arrays[field])
        data = self.schema.build(arrays)
        found = finite_column("the result of priority_fn", priority_fn(data), len(own))
        return np.where(np.isnan(own), found, own)

    def _array_rewards(self, reward: Any, rows: int | None) -> tuple[Bytes, Floats]:
        """Their rows, and for the log's one number, 1 where any of a row is not 0."""
        rewards = reward_rows(reward, self._maker.reward_shape, rows, self._reward_limit)
        return byte_rows(rewards), np.sign(np.abs(rewards).max(axis=1))

    def _is_in_doubt(self) -> bool:
        return self._resets.holds_steps() or self._breaks.holds_steps()

    def _refuse_names(self, carried: Mapping[str, Any]) -> None:
        name = min(carried.keys() ^ self._given_names)
        first, now = ("no", "is given") if name in carried else ("some", "is missing")
        raise InvalidInput(
            f"{name} {now}, but this actor's first step had {first} {name}; every item of a table "
            "has the same fields, so give it with every step or with none"
        )


def _nest_of(name: str, value: Any, rows: int | None, table: Schema | None) -> Nest:
    if value is None:
        raise InvalidInput(f"{name} is None, which may stand only for a part of a dict or a tuple")
    found = (
        nests.flatten(value, (name,)) if rows is None else nests.flatten_rows(value, (name,), rows)
    )
    if table is None:
        return found[0]
    if known := table.nest.children_by_key().get(name):
        found = nests.matched_by_name(*found, known, (name,), "the table")
    return nests.with_dtypes(*found, (name,), table.fields)


def _as_row(packed: bytes) -> Bytes:
    return np.frombuffer(packed, np.uint8)[None]

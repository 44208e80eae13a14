"""An actor's recent steps, from any number of environments. No I/O.

Adding a step only copies it. Items are made later, for many steps at once, out of `Steps`.

A step is written to free rows, and then made part of the log by assignments with no call between
them. Python runs signal handlers only at calls and loops, so Ctrl-C cannot leave half a step.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.ma  # or np.unique would, at a moment that a signal handler's seal could interrupt

from apex_replay._inputs.nests import Packer
from apex_replay._trajectory import kernels
from apex_replay._trajectory.kernels.twin import NUMBERS, STEP
from apex_replay_proto.arrays import Array, Bools, Bytes, Floats, Ints
from apex_replay_proto.codec import kernels as block_kernels
from apex_replay_proto.codec.encoder import Column, Pick, Source

_ONE_STEP = struct.Struct("<6dq3i3?")
_ZERO_OBS = 0
_NO_STEP = -1
# What the log counts: its rows of steps and of observations, its fresh steps, and the most of those
# from one environment.
_STEPS, _OBSERVATIONS, _FRESH, _LONGEST = range(4)


class Window(NamedTuple):
    """An item starts every `period` steps, and covers `before` steps back and `length` ahead."""

    length: int
    period: int = 1
    before: int = 0


class StepLog:
    """Owns the tables of an actor's steps and observations. It is used under the actor's lock."""

    def __init__(
        self, obs: Packer, carried: Mapping[str, Packer], envs: int, window: Window, room: int
    ) -> None:
        """`carried` are the step's other nests. There is `room` for so many steps between seals."""
        self.obs, self.carried = obs, carried
        self.window = window
        self._removed = 0  # steps before the last seal
        self.has_cut = False  # since then
        size = room + envs * (window.length + window.before + 1)
        self._counts = np.array([0, 1, 0, 0], np.int64).data
        self._steps = np.zeros(size, STEP)
        self._obs_table = np.zeros((2 * size + envs + 1, self.obs.row_bytes), np.uint8)
        self.carried_tables = {
            name: np.zeros((size, packer.row_bytes), np.uint8)
            for name, packer in self.carried.items()
        }
        # For each environment: the last step of its open episode, and its last next_obs.
        self._last_step = np.full(envs, _NO_STEP)
        self._last_obs = np.full(envs, _ZERO_OBS)
        self._time = np.zeros(envs, np.int64)
        self._fresh_of = np.zeros(envs, np.int64)
        # One environment's steps are written through these, at a fraction of NumPy's cost.
        self._cells = (
            self._last_step.data,
            self._last_obs.data,
            self._time.data,
            self._fresh_of.data,
        )
        self._step_bytes = self._steps.view(np.uint8).data
        self._obs_bytes = self._obs_table.reshape(-1).data
        self._table_bytes = {
            name: table.reshape(-1).data for name, table in self.carried_tables.items()
        }

    @property
    def fresh(self) -> int:
        """The steps since the last seal."""
        return self._counts[_FRESH]

    @property
    def longest(self) -> int:
        """The most fresh steps that one environment has."""
        return self._counts[_LONGEST]

    @property
    def total(self) -> int:
        return self._removed + self.fresh

    def tables(self) -> tuple[Any, ...]:
        """What the fast path writes to. None of them is ever replaced."""
        of_envs = (self._last_step, self._last_obs, self._time, self._fresh_of)
        return (self._steps, self._obs_table, *of_envs, self._counts)

    def follows_one(self, obs: bytes) -> tuple[bool, bool]:
        """`follows`, for the only environment."""
        at = self._cells[1][0] * len(obs)
        return obs.startswith(self._obs_bytes[at : at + len(obs)]), self._cells[0][0] != _NO_STEP

    def add_one(
        self,
        follows: tuple[bool, bool],
        obs: bytes,
        next_obs: bytes,
        carried: Mapping[str, bytes],
        numbers: tuple[float, ...],
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Adds a step of the only environment."""
        (same, is_open), (last_step, last_obs, times, fresh_of) = follows, self._cells
        counts = self._counts
        at, row, size = counts[_STEPS], counts[_OBSERVATIONS], len(obs)
        obs_row, time = last_obs[0], times[0] + 1 if same and is_open else 0
        if not same:
            if is_open:
                self.cut(np.zeros(1, np.int64))
            self._obs_bytes[row * size : (row + 1) * size] = obs
            obs_row, row = row, row + 1
        self._obs_bytes[row * size : (row + 1) * size] = next_obs
        for name, value in carried.items():
            self._table_bytes[name][at * len(value) : (at + 1) * len(value)] = value
        _ONE_STEP.pack_into(
            self._step_bytes,
            at * STEP.itemsize,
            *numbers,
            *(time, 0, obs_row, row, terminated, truncated, False),
        )
        last_step[0] = _NO_STEP if terminated or truncated else at
        last_obs[0], times[0] = row, time
        counts[_STEPS], counts[_OBSERVATIONS] = at + 1, row + 1
        counts[_FRESH] = counts[_LONGEST] = fresh_of[0] = counts[_FRESH] + 1

    def follows(self, envs: Ints, obs: Bytes) -> tuple[Bools, Bools]:
        """For each row: whether obs is its environment's last next_obs, and its episode is open."""
        same = np.empty(len(envs), np.bool_)
        block_kernels.active.rows_equal(obs, self._obs_table, self._last_obs[envs], same)
        return same, self._last_step[envs] != _NO_STEP

    def last_next_obs(self, envs: Ints) -> Bytes:
        return self._obs_table.take(self._last_obs[envs], axis=0)

    def add_many(
        self,
        envs: Ints,
        follows: tuple[Bools, Bools],
        is_reset: Bools,
        obs: Bytes,
        next_obs: Bytes,
        carried: Mapping[str, Bytes],
        numbers: tuple[Floats | float, ...],
        terminated: Bools,
        truncated: Bools,
    ) -> None:
        """Adds a step of each of `envs`. Rows that are resets give no item."""
        (same, is_open), count, counts = follows, len(envs), self._counts
        here, row = slice(counts[_STEPS], counts[_STEPS] + count), counts[_OBSERVATIONS]
        obs_rows = self._last_obs[envs]
        if not same.all():
            new = np.flatnonzero(~same)
            self.cut(envs[new])
            obs_rows[new] = np.arange(row, row + len(new))
            self._obs_table[row : row + len(new)] = obs[new]
            row += len(new)
        self._obs_table[row : row + count] = next_obs
        for name, value in carried.items():
            self.carried_tables[name][here] = value
        steps = self._steps[here]
        for name, column in zip(NUMBERS, numbers, strict=True):
            steps[name] = column
        steps["time"] = times = (self._time[envs] + 1) * (same & is_open)
        steps["env"] = np.where(is_reset, -1, envs)
        steps["obs"] = obs_rows
        steps["next_obs"] = next_rows = np.arange(row, row + count)
        steps["terminated"], steps["truncated"], steps["is_sent"] = terminated, truncated, False
        is_over = terminated | truncated | is_reset
        last_steps = np.where(is_over, _NO_STEP, np.arange(here.start, here.stop))
        fresh_of = self._fresh_of[envs] + 1
        longest = max(counts[_LONGEST], int(fresh_of.max()))
        self._last_step[envs], self._last_obs[envs], self._time[envs] = last_steps, next_rows, times
        counts[_STEPS], counts[_OBSERVATIONS] = here.stop, row + count
        counts[_FRESH] += count
        self._fresh_of[envs], counts[_LONGEST] = fresh_of, longest

    def cut(self, envs: Ints) -> None:
        """Ends the open episodes of these environments, as truncated."""
        last = self._last_step[envs]
        last = last[last != _NO_STEP]
        self.has_cut |= len(last) > 0
        self._steps["truncated"][last], self._last_step[envs] = True, _NO_STEP

    def steps(self) -> "Steps":
        logged, obs_table = (
            self._steps[: self._counts[_STEPS]],
            self._obs_table[: self._counts[_OBSERVATIONS]],
        )
        order, rows = np.empty(len(logged), np.int64), np.empty_like(logged)
        count = kernels.active.sort_steps(logged, len(self._time), order, rows)
        return Steps(self, rows[:count], order[:count], obs_table, self.carried_tables)

    def removal_of(self, steps: "Steps", sent: Ints) -> Callable[[], None]:
        """A function that marks the items at `sent` as made, and drops what no later item needs.

        It only assigns what is worked out here, so if Ctrl-C cuts it short, it can be run again.
        """
        steps.rows["is_sent"][sent] = True
        is_near_end = steps.remaining <= self.window.length + self.window.before
        keep = np.flatnonzero(is_near_end & ~steps.is_closed)
        rows = steps.rows.take(keep)
        is_used = np.zeros(len(steps.obs_table), np.bool_)
        for obs_rows in (_ZERO_OBS, rows["obs"], rows["next_obs"], self._last_obs):
            is_used[obs_rows] = True
        used, moved_to = np.flatnonzero(is_used), np.empty(len(is_used), np.int32)
        moved_to[used] = np.arange(len(used))
        rows["obs"], rows["next_obs"] = moved_to[rows["obs"]], moved_to[rows["next_obs"]]
        is_last, last_step = steps.remaining[keep] == 1, self._last_step.copy()
        last_step[rows["env"][is_last]] = np.flatnonzero(is_last)
        logged_at = steps.order[keep]
        kept_rows = [
            (_as_bytes(self._steps), _as_bytes(rows)),
            (self._obs_table, self._obs_table.take(used, axis=0)),
            (self._last_obs, moved_to[self._last_obs]),
            (self._last_step, last_step),
            *((table, table.take(logged_at, axis=0)) for table in self.carried_tables.values()),
        ]
        total = self.total

        def remove() -> None:
            for array, kept in kept_rows:
                array[: len(kept)] = kept
            self._counts[_STEPS], self._counts[_OBSERVATIONS] = len(rows), len(used)
            self._fresh_of[:] = self._counts[_LONGEST] = 0
            self._removed, self._counts[_FRESH], self.has_cut = total, 0, False

        return remove


def _as_bytes(rows: Array) -> Bytes:
    """NumPy copies an array of records field by field, which is ten times slower."""
    return rows.view(np.uint8)


class Steps:
    """The log's steps by environment, then by time, so that each episode is a run of rows.

    It reads the log's tables, so it lasts for one seal, under the actor's lock.
    """

    def __init__(
        self, log: StepLog, rows: Array, order: Ints, obs_table: Bytes, tables: Mapping[str, Bytes]
    ) -> None:
        self.rows, self.order, self.obs_table = rows, order, obs_table
        self._log, self._tables = log, tables
        count = len(rows)
        self.remaining = np.empty(count, np.int64)  # the run's steps from this one on
        self.is_closed = np.empty(count, np.bool_)  # the run's episode is over
        # A run of T steps has T + 1 observations, so step i's are at obs_at[i] and obs_at[i] + 1.
        self.obs_at, obs_rows = np.empty(count, np.int64), np.empty(2 * count + 1, np.int64)
        self.zero_obs_at = kernels.active.find_runs(
            rows, self.remaining, self.is_closed, self.obs_at, obs_rows
        )
        obs_rows = obs_rows[: self.zero_obs_at + 1]
        obs_rows[-1] = _ZERO_OBS
        self._sources = [
            Source(obs_table, start, obs_rows, field.dtype, field.shape, is_in_episodes=True)
            for start, field in zip(log.obs.starts, log.obs.fields, strict=False)
        ]

    def __getitem__(self, name: str) -> Any:
        return self.rows[name]

    def finished(self, is_flush: bool) -> Ints:
        """The steps at which an item starts that can be made now.

        An item that ends on its environment's latest step waits for the next, unless this is a
        flush: that step brings its bootstrap value, or shows that the episode was cut there.
        """
        window, starts = self._log.window, np.empty(len(self.rows), np.int64)
        needed = window.length + (not is_flush)
        count = kernels.active.find_starts(
            self.rows, self.remaining, self.is_closed, needed, window.period, starts
        )
        return starts[:count]

    def observations(self, at: Ints) -> list[Column]:
        return [Pick(source, at) for source in self._sources]

    def carried(self, name: str, steps: Ints) -> list[Array]:
        """The arrays of a carried nest, each with the shape of `steps` in front of its own."""
        rows = self._tables[name].take(self.order[steps.reshape(-1)], axis=0)
        arrays = self._log.carried[name].arrays(rows)
        return [array.reshape(steps.shape + array.shape[1:]) for array in arrays]

"""An actor's recent steps, from any number of environments. No I/O.

Adding a step only copies it. Items are made later, for many steps at once, out of `Steps`.

A step is written to free rows, and then made part of the log by assignments with no call between
them. Python runs signal handlers only at calls and loops, so Ctrl-C cannot leave half a step.

An observation is usually one row of its table. For a single environment with no autoreset, one that
has the shape of a stack of frames takes a row for each frame, and is named by the first. Where the
fast path finds that next_obs is obs moved on by a frame, it writes only the new frame.
"""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from apex_replay._recording.kernels.twin import NUMBERS, STEP
from apex_replay._recording.logged_rows import NO_STEP, PlainItems
from apex_replay._recording.packer import Packer
from apex_replay._recording.steps import ZERO_OBS, Window
from apex_replay_core.arrays import Array, Bools, Bytes, Floats, Ints
from apex_replay_core.codec.nest import ARRAY, Nest

# A row of STEP.
_ONE_STEP = struct.Struct("<6dq3i3?x")
_MAX_STACKED_FRAMES = 32
_MIN_STACKED_FRAME_BYTES = 1024
# What the log counts: its rows of steps and of observations, its fresh steps, and the most of those
# from one environment.
STEPS, OBSERVATIONS, FRESH, LONGEST = range(4)


class StepTables:
    """Owns the tables of an actor's steps and observations. It is used under the actor's lock."""

    def __init__(
        self,
        obs: Packer,
        carried: Mapping[str, Packer],
        envs: int,
        window: Window,
        room: int,
        may_overlap: bool,
    ) -> None:
        """`carried` are the step's other nests. There is `room` for so many steps between seals.

        With `may_overlap`, stacks may share frames, and `add_many` must not be used.
        """
        self.obs_rows = _stacked_frames(obs.nest) if may_overlap else 1  # of one observation
        self.obs = obs
        self.carried = carried
        self.window = window
        self.sealed_steps = 0  # those before the last seal
        self._kept_steps = 0  # those that the last seal left in the log
        self._has_cut = False  # since the last seal
        self._kept_items = False  # the last seal may have left complete items behind
        # The rows that it had at each read of a Local since the last seal; see open_tail.py.
        self.reads: list[int] = []
        size = room + envs * (window.length + window.before + 1)
        self._counts = np.array([0, self.obs_rows, 0, 0], np.int64).data
        self._steps = np.zeros(size, STEP)
        self._obs_row_bytes = obs.row_bytes // self.obs_rows
        rows = (2 * size + envs + 1) * self.obs_rows
        self._obs_table = np.zeros((rows, self._obs_row_bytes), np.uint8)
        self.carried_tables = {
            name: np.zeros((size, packer.row_bytes), np.uint8)
            for name, packer in self.carried.items()
        }
        # For each environment: the last step of its open episode, and its last next_obs.
        self._last_step = np.full(envs, NO_STEP)
        self._last_obs = np.full(envs, ZERO_OBS)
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
        self._plain_items = PlainItems(self._step_bytes, window)
        self._obs_bytes = self._obs_table.reshape(-1).data
        self._table_bytes = {
            name: table.reshape(-1).data for name, table in self.carried_tables.items()
        }

    @property
    def fresh(self) -> int:
        """The steps since the last seal."""
        return self._counts[FRESH]

    @property
    def longest(self) -> int:
        """The most fresh steps that one environment has."""
        return self._counts[LONGEST]

    @property
    def total(self) -> int:
        return self.sealed_steps + self._counts[FRESH]

    @property
    def has_cut(self) -> bool:
        """Whether an episode has been ended from outside since the last seal."""
        return self._has_cut

    def has_changed(self) -> bool:
        """Since the last seal."""
        return self._counts[FRESH] > 0 or self._has_cut

    def may_hold_items(self) -> bool:
        """False only if it has no complete item."""
        return self._counts[FRESH] > 0 or self._has_cut or self._kept_items

    def has_only_fresh_items(self) -> bool:
        """Whether fresh steps have completed all of its items, rather than cuts or older steps."""
        return not (self._has_cut or self._kept_items)

    def rows_after(self, total: int) -> int:
        """The rows that it had after so many steps, which must not be before the last seal."""
        return self._kept_steps + total - self.sealed_steps

    def count_plain_items(self, rows: int) -> int | None:
        """The items that fresh steps in the first `rows` complete; None if any has a priority."""
        return self._plain_items.count(rows, self._kept_steps)

    def tables(self) -> tuple[Any, ...]:
        """What the fast path writes to. None of them is ever replaced."""
        of_envs = (self._last_step, self._last_obs, self._time, self._fresh_of)
        return (self._steps, self._obs_table, *of_envs, self._counts)

    def follows_one(self, obs: bytes) -> tuple[bool, bool]:
        """`follows`, for the only environment."""
        at = self._cells[1][0] * self._obs_row_bytes
        return obs.startswith(self._obs_bytes[at : at + len(obs)]), self._cells[0][0] != NO_STEP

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
        same, is_open = follows
        last_step, last_obs, times, fresh_of = self._cells
        counts = self._counts
        at = counts[STEPS]
        row = counts[OBSERVATIONS]
        size = self._obs_row_bytes
        obs_row = last_obs[0]
        time = times[0] + 1 if same and is_open else 0
        if not same:
            if is_open:
                self.cut(np.zeros(1, np.int64))
            self._obs_bytes[row * size : row * size + len(obs)] = obs
            obs_row = row
            row += self.obs_rows
        self._obs_bytes[row * size : row * size + len(obs)] = next_obs
        for name, value in carried.items():
            self._table_bytes[name][at * len(value) : (at + 1) * len(value)] = value
        _ONE_STEP.pack_into(
            self._step_bytes,
            at * STEP.itemsize,
            *numbers,
            *(time, 0, obs_row, row, terminated, truncated, False),
        )
        last_step[0] = NO_STEP if terminated or truncated else at
        last_obs[0] = row
        times[0] = time
        counts[STEPS] = at + 1
        counts[OBSERVATIONS] = row + self.obs_rows
        counts[FRESH] = counts[LONGEST] = fresh_of[0] = counts[FRESH] + 1

    def follows(self, envs: Ints, obs: Bytes) -> tuple[Bools, Bools]:
        """For each row: whether obs is its environment's last next_obs, and its episode is open."""
        same = (obs == self._obs_table.take(self._last_obs[envs], axis=0)).all(axis=1)
        return same, self._last_step[envs] != NO_STEP

    def has_one_step(self, envs: Ints) -> Bools:
        """For the open episodes of these environments."""
        is_first: Bools = self._time[envs] == 0
        return is_first

    def last_next_obs(self, envs: Ints) -> Bytes:
        return self._rows_of(self._last_obs[envs]).reshape(len(envs), self.obs.row_bytes)

    def last_obs(self, env: int) -> Bytes | None:
        """The obs of an environment's latest step, unless that has left the log."""
        logged = self._steps[: self._counts[STEPS]]
        own = logged["obs"][logged["env"] == env]
        return self._rows_of(own[-1:].astype(np.int64)).reshape(-1) if len(own) else None

    def newest_steps(self, count: int) -> tuple[Array, Bytes, Bytes]:
        """Their rows, and the obs and the next_obs of each."""
        steps = self._steps[: self._counts[STEPS]][-count:]
        obs, next_obs = (
            self._rows_of(steps[name].astype(np.int64)).reshape(len(steps), self.obs.row_bytes)
            for name in ("obs", "next_obs")
        )
        return steps, obs, next_obs

    def newest_observations(self, count: int) -> Bytes:
        """Of a stack, each frame is a row."""
        return self._obs_table[self.obs_rows : self._counts[OBSERVATIONS]][-count:]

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
        same, is_open = follows
        count = len(envs)
        counts = self._counts
        here = slice(counts[STEPS], counts[STEPS] + count)
        row = counts[OBSERVATIONS]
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
        steps["time"] = times = np.where(same & is_open, self._time[envs] + 1, 0)
        steps["env"] = np.where(is_reset, -1, envs)
        steps["obs"] = obs_rows
        steps["next_obs"] = next_rows = np.arange(row, row + count)
        steps["terminated"] = terminated
        steps["truncated"] = truncated
        steps["is_sent"] = False
        is_over = terminated | truncated | is_reset
        last_steps = np.where(is_over, NO_STEP, np.arange(here.start, here.stop))
        fresh_of = self._fresh_of[envs] + 1
        longest = max(counts[LONGEST], int(fresh_of.max()))
        self._last_step[envs] = last_steps
        self._last_obs[envs] = next_rows
        self._time[envs] = times
        self._fresh_of[envs] = fresh_of
        counts[STEPS] = here.stop
        counts[OBSERVATIONS] = row + count
        counts[FRESH] += count
        counts[LONGEST] = longest

    def cut(self, envs: Ints) -> None:
        """Ends the open episodes of these environments, as truncated."""
        last = self._last_step[envs]
        last = last[last != NO_STEP]
        if len(last):
            self._has_cut = True
            self._plain_items.counted = (0, 0)
        self._steps["truncated"][last] = True
        self._last_step[envs] = NO_STEP

    def _rows_of(self, observations: Ints) -> Bytes:
        if self.obs_rows > 1:
            observations = (observations[:, None] + np.arange(self.obs_rows)).reshape(-1)
        return self._obs_table.take(observations, axis=0)


def _stacked_frames(obs: Nest) -> int:
    """1 unless its shape is that of a stack along the first axis. A wrong guess does no harm."""
    if obs.kind != ARRAY or obs.variable or not obs.shape:
        return 1
    frames = obs.shape[0]
    size = obs.fields()[0].size_bytes
    is_like_stack = 1 < frames <= _MAX_STACKED_FRAMES and size >= frames * _MIN_STACKED_FRAME_BYTES
    return frames if is_like_stack else 1

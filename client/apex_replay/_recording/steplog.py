"""An actor's recent steps, from any number of environments. No I/O.

Adding a step only copies it. Items are made later, for many steps at once, out of `Steps`.

A step is written to free rows, and then made part of the log by assignments with no call between
them. Python runs signal handlers only at calls and loops, so Ctrl-C cannot leave half a step.

An observation is usually one row of its table. For a single environment with no autoreset, one that
has the shape of a stack of frames takes a row for each frame, and is named by the first. Where the
fast path finds that next_obs is obs moved on by a frame, it writes only the new frame.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.ma  # or np.unique would, at a moment that a signal handler's seal could interrupt

from apex_replay._recording import kernels
from apex_replay._recording.kernels.twin import NUMBERS, STEP
from apex_replay._recording.logged_rows import NO_STEP, PlainItems, from_first_ends, last_rows_at
from apex_replay._recording.packer import Packer
from apex_replay._recording.steps import ZERO_OBS, Extent, Kept, LoggedNest, Steps, Window
from apex_replay_core.arrays import Array, Bools, Bytes, Floats, Ints
from apex_replay_core.codec import kernels as block_kernels
from apex_replay_core.codec.nest import ARRAY, Nest, Path

# A row of STEP.
_ONE_STEP = struct.Struct("<6dq3i3?x")
_GROUP_STEPS = 15_000  # two blocks of small items
_MAX_STACKED_FRAMES = 32
_MIN_STACKED_FRAME_BYTES = 1024
# What the log counts: its rows of steps and of observations, its fresh steps, and the most of those
# from one environment.
_STEPS, _OBSERVATIONS, _FRESH, _LONGEST = range(4)


class StepLog:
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
        return self._counts[_FRESH]

    @property
    def longest(self) -> int:
        """The most fresh steps that one environment has."""
        return self._counts[_LONGEST]

    @property
    def total(self) -> int:
        return self.sealed_steps + self._counts[_FRESH]

    @property
    def has_cut(self) -> bool:
        """Whether an episode has been ended from outside since the last seal."""
        return self._has_cut

    def has_changed(self) -> bool:
        """Since the last seal."""
        return self._counts[_FRESH] > 0 or self._has_cut

    def may_hold_items(self) -> bool:
        """False only if it has no complete item."""
        return self._counts[_FRESH] > 0 or self._has_cut or self._kept_items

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
        at = counts[_STEPS]
        row = counts[_OBSERVATIONS]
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
        counts[_STEPS] = at + 1
        counts[_OBSERVATIONS] = row + self.obs_rows
        counts[_FRESH] = counts[_LONGEST] = fresh_of[0] = counts[_FRESH] + 1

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
        logged = self._steps[: self._counts[_STEPS]]
        own = logged["obs"][logged["env"] == env]
        return self._rows_of(own[-1:].astype(np.int64)).reshape(-1) if len(own) else None

    def newest_steps(self, count: int) -> tuple[Array, Bytes, Bytes]:
        """Their rows, and the obs and the next_obs of each."""
        steps = self._steps[: self._counts[_STEPS]][-count:]
        obs, next_obs = (
            self._rows_of(steps[name].astype(np.int64)).reshape(len(steps), self.obs.row_bytes)
            for name in ("obs", "next_obs")
        )
        return steps, obs, next_obs

    def newest_observations(self, count: int) -> Bytes:
        """Of a stack, each frame is a row."""
        return self._obs_table[self.obs_rows : self._counts[_OBSERVATIONS]][-count:]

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
        here = slice(counts[_STEPS], counts[_STEPS] + count)
        row = counts[_OBSERVATIONS]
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
        longest = max(counts[_LONGEST], int(fresh_of.max()))
        self._last_step[envs] = last_steps
        self._last_obs[envs] = next_rows
        self._time[envs] = times
        self._fresh_of[envs] = fresh_of
        counts[_STEPS] = here.stop
        counts[_OBSERVATIONS] = row + count
        counts[_FRESH] += count
        counts[_LONGEST] = longest

    def cut(self, envs: Ints) -> None:
        """Ends the open episodes of these environments, as truncated."""
        last = self._last_step[envs]
        last = last[last != NO_STEP]
        if len(last):
            self._has_cut = True
            self._plain_items.counted = (0, 0)
        self._steps["truncated"][last] = True
        self._last_step[envs] = NO_STEP

    def leave_out(self, envs: Ints) -> None:
        """These environments have had a row that is not logged. Safe to repeat."""
        self.cut(envs)
        self._last_obs[envs] = ZERO_OBS

    def was_left_out(self, envs: Ints) -> Bools:
        """Whether the log lacks the latest row of each of these environments."""
        is_unknown: Bools = self._last_obs[envs] == ZERO_OBS
        return is_unknown

    def has_open_episode(self, envs: Ints) -> bool:
        return bool((self._last_step[envs] != NO_STEP).any())

    def cut_all(self) -> None:
        self.cut(np.arange(len(self._time)))

    def cut_unsent(self) -> None:
        """Ends the open episodes whose last steps have given no item yet."""
        (envs,) = (self._last_step != NO_STEP).nonzero()
        self.cut(envs[~self._steps["is_sent"][self._last_step[envs]]])

    def open_times(self) -> Ints:
        """For each environment, the time of its open episode's last step, or NO_STEP."""
        return np.where(self._last_step == NO_STEP, NO_STEP, self._time)

    @contextlib.contextmanager
    def without_later_cuts(self, open_times: Ints, later: int) -> Iterator[None]:
        """For repeating a seal that found these `open_times`, before the newest `later` steps."""

        def rows() -> Ints:  # which the seal moves
            return last_rows_at(self._steps[: self._counts[_STEPS] - later], open_times)

        has_later_cut = self._has_cut and later > 0
        was_cut = np.zeros(len(open_times), np.bool_)
        was_cut[self._steps["env"][rows()]] = self._steps["truncated"][rows()]
        self._steps["truncated"][rows()] = False
        yield
        self._steps["truncated"][rows()] = was_cut[self._steps["env"][rows()]]
        self._has_cut = has_later_cut or bool(was_cut.any())

    def discard_from_first_ends(self, have_left: bool = False) -> None:
        """Each environment's first step that ends an episode gives no item, and nor do later ones.

        The episode of that step ends before it, as truncated. If those steps may `have_left` the
        log, none in it gives an item.
        """
        logged = self._steps[: self._counts[_STEPS]]
        false_rows, changed, last_kept = from_first_ends(logged, len(self._time), have_left)
        logged["env"][false_rows] = -1
        self._last_step[changed] = last_kept
        self._plain_items.counted = (0, 0)
        self.cut(changed)

    def discard_lone_steps(self, envs: Ints) -> None:
        """The open episodes of these environments, which have one step each, give no item."""
        self._steps["env"][self._last_step[envs]] = -1
        self._last_step[envs] = NO_STEP
        self._plain_items.counted = (0, 0)

    def steps(self, later: int = 0) -> Iterator[Steps]:
        """All but the newest `later`, in groups of whole environments that fit in a cache."""
        logged = self._steps[: self._counts[_STEPS] - later]
        order = np.empty(len(logged), np.int64)
        ends = np.empty(len(self._time), np.int64)
        kernels.active.sort_steps(logged, order, ends)
        count = ends.item(-1)
        edges = [0, count]
        if not self.reads and (groups := min(-(-count // _GROUP_STEPS), len(ends))) > 1:
            edges[1:1] = ends[ends.searchsorted(np.arange(1, groups) * count // groups)].tolist()
        obs = LoggedNest(self.obs, self._obs_table)
        carried = {
            name: LoggedNest(p, self.carried_tables[name]) for name, p in self.carried.items()
        }
        for start, stop in pairwise(edges):
            yield Steps(logged, order[start:stop], self.window, obs, carried)

    def handles(self) -> list[tuple[Path, Array]]:
        """Those of each variable field that it holds."""
        steps = self._counts[_STEPS]
        found = self.obs.handles_in(self._obs_table[: self._counts[_OBSERVATIONS]])
        for name, packer in self.carried.items():
            found += packer.handles_in(self.carried_tables[name][:steps])
        return found

    def removal_of_all_but(
        self, groups: list[Kept], extent: Extent, later: int = 0
    ) -> Callable[[], None]:
        """A function that drops the other steps, and the observations that only they need.

        The newest `later` steps stay too, and stay fresh. The function only assigns what is worked
        out here, so if Ctrl-C cuts it short, it can be run again.
        """
        logged = self._counts[_STEPS]
        if later:
            newest = np.arange(logged - later, logged)
            groups = [*groups, Kept(self._steps.take(newest), newest)]
        rows, logged_at = groups[0]
        if len(groups) > 1:
            rows = np.concatenate([_as_bytes(kept.rows) for kept in groups]).view(STEP)
            logged_at = np.concatenate([kept.logged_at for kept in groups])
        needed = np.concatenate([[ZERO_OBS], rows["obs"], rows["next_obs"], self._last_obs])
        used = np.empty_like(needed)
        moved_to = np.empty_like(needed)
        used = used[: block_kernels.active.rank_distinct(needed, used, moved_to)]
        moved_to *= self.obs_rows
        count = len(rows)
        last_step = self._last_step.copy()
        rows["obs"], rows["next_obs"] = moved_to[1 : 2 * count + 1].reshape(2, count)
        is_latest = logged_at == last_step[rows["env"]]
        last_step[rows["env"][is_latest]] = is_latest.nonzero()[0]
        kept_rows = [
            (_as_bytes(self._steps), _as_bytes(rows)),
            (self._obs_table, self._rows_of(used)),
            (self._last_obs, moved_to[2 * count + 1 :]),
            (self._last_step, last_step),
            *((table, table.take(logged_at, axis=0)) for table in self.carried_tables.values()),
        ]
        sealed_steps = self.total - later
        longest = later // len(self._time)

        def remove() -> None:
            for array, kept in kept_rows:
                array[: len(kept)] = kept
            self._counts[_STEPS] = count
            self._kept_steps = count - later
            self._counts[_OBSERVATIONS] = len(used) * self.obs_rows
            self._counts[_FRESH] = later
            self._counts[_LONGEST] = self._fresh_of[:] = longest
            self.sealed_steps = sealed_steps
            self._has_cut = False
            self._kept_items = extent is Extent.SETTLED
            self.reads = []
            self._plain_items.counted = (0, 0)

        return remove

    def mark_all_as_sent(self) -> None:
        """The steps so far start no more items, though later items may look back at them."""
        logged = self._steps[: self._counts[_STEPS]]
        logged["is_sent"] = True
        logged["priority"] = 0  # which no item uses, but `count_plain_items` must not count them

    def state(self) -> dict[str, Any]:
        return {
            "counts": self._counts.tolist(),
            "tables": {name: rows.tobytes() for name, rows in self._rows_in_use().items()},
            "sealed_steps": self.sealed_steps,
            "kept_steps": self._kept_steps,
            "has_cut": self._has_cut,
            "kept_items": self._kept_items,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._counts[:] = np.array(state["counts"], np.int64).data
        for name, rows in self._rows_in_use().items():
            rows[:] = np.frombuffer(state["tables"][name], rows.dtype).reshape(rows.shape)
        self.sealed_steps = state["sealed_steps"]
        self._kept_steps = state["kept_steps"]
        self._has_cut = state["has_cut"]
        self._kept_items = state["kept_items"]

    def _rows_in_use(self) -> dict[str, Array]:
        steps = self._counts[_STEPS]
        return {
            "steps": _as_bytes(self._steps[:steps]),
            "obs": self._obs_table[: self._counts[_OBSERVATIONS]],
            "last_step": self._last_step,
            "last_obs": self._last_obs,
            "time": self._time,
            "fresh_of": self._fresh_of,
            **{name: table[:steps] for name, table in self.carried_tables.items()},
        }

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


def _as_bytes(rows: Array) -> Bytes:
    """NumPy copies an array of records field by field, which is many times slower."""
    return rows.view(np.uint8)

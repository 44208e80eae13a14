"""An actor's log of steps: how episodes are cut there, how a seal takes steps out, and its state.

step_tables.py has the tables, and writes each step to them. No I/O.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.ma  # or np.unique would, at a moment that a signal handler's seal could interrupt

from apex_replay._recording import kernels
from apex_replay._recording.kernels.twin import STEP
from apex_replay._recording.logged_rows import NO_STEP, from_first_ends, last_rows_at
from apex_replay._recording.step_tables import FRESH, LONGEST, OBSERVATIONS, STEPS, StepTables
from apex_replay._recording.steps import ZERO_OBS, Extent, Kept, LoggedNest, Steps
from apex_replay_core.arrays import Array, Bools, Bytes, Ints
from apex_replay_core.codec import kernels as block_kernels
from apex_replay_core.codec.nest import Path

_GROUP_STEPS = 15_000  # two blocks of small items


class StepLog(StepTables):
    """It is used under the actor's lock."""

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
            return last_rows_at(self._steps[: self._counts[STEPS] - later], open_times)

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
        logged = self._steps[: self._counts[STEPS]]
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
        logged = self._steps[: self._counts[STEPS] - later]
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
        steps = self._counts[STEPS]
        found = self.obs.handles_in(self._obs_table[: self._counts[OBSERVATIONS]])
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
        logged = self._counts[STEPS]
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
            self._counts[STEPS] = count
            self._kept_steps = count - later
            self._counts[OBSERVATIONS] = len(used) * self.obs_rows
            self._counts[FRESH] = later
            self._counts[LONGEST] = self._fresh_of[:] = longest
            self.sealed_steps = sealed_steps
            self._has_cut = False
            self._kept_items = extent is Extent.SETTLED
            self.reads = []
            self._plain_items.counted = (0, 0)

        return remove

    def mark_all_as_sent(self) -> None:
        """The steps so far start no more items, though later items may look back at them."""
        logged = self._steps[: self._counts[STEPS]]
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
        steps = self._counts[STEPS]
        return {
            "steps": _as_bytes(self._steps[:steps]),
            "obs": self._obs_table[: self._counts[OBSERVATIONS]],
            "last_step": self._last_step,
            "last_obs": self._last_obs,
            "time": self._time,
            "fresh_of": self._fresh_of,
            **{name: table[:steps] for name, table in self.carried_tables.items()},
        }


def _as_bytes(rows: Array) -> Bytes:
    """NumPy copies an array of records field by field, which is many times slower."""
    return rows.view(np.uint8)

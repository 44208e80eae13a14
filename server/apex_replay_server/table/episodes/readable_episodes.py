"""Questions about a table's episodes: which steps lie around a step, and where its episode ends.

links.py keeps the runs that these read, and explains their two kinds of number.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, NAME, POSITION, RUN_COLUMNS
from apex_replay_core.windows import Hindsight
from apex_replay_server.table import kernels
from apex_replay_server.table.episodes.episode_index import EpisodeIndex
from apex_replay_server.table.episodes.run_list import ARRIVAL, ENDED, RunList
from apex_replay_server.table.episodes.step_order import StepOrder
from apex_replay_server.table.kernels.twin import AHEAD

_ANY_DISTANCE = 1 << 62


class FrozenRuns(NamedTuple):
    """The runs as they were at one moment. Any thread may use them."""

    firsts: Ints
    labels: Ints
    has_ended: Bools
    order: StepOrder

    def of(self, numbers: Ints, block_starts: Ints | int = 0) -> Ints:
        """Block.runs for all the live numbers of a range, cut at these indices into them."""
        steps = self.order.to_sorted(numbers)
        rows = self.firsts.searchsorted(steps, "right") - 1
        is_start = np.diff(rows, prepend=-1) != 0
        is_start[block_starts] = True
        starts = np.flatnonzero(is_start)
        counts = np.diff(starts, append=len(rows))
        rows = rows[starts]
        firsts = steps[starts]
        runs = np.empty((len(rows), RUN_COLUMNS), np.int64)
        runs[:, NAME] = self.labels[rows, NAME]
        runs[:, POSITION] = self.labels[rows, POSITION] + firsts - self.firsts[rows]
        runs[:, COUNT] = counts
        runs[:, ENDS] = self.has_ended[rows] & (firsts + counts == self.firsts[rows + 1])
        return runs


class ReadableEpisodes:
    """The part of `Episodes` that changes no link."""

    _runs: RunList
    _order: StepOrder
    _newest_of_long: int
    _index: EpisodeIndex | None

    def follow(self, numbers: Ints, offset: int, length: int) -> Ints:
        """For each live step, the `length` steps from so many after it; -1 where there is none."""
        return self._order.to_numbers(self._follow(self._order.to_sorted(numbers), offset, length))

    def may_grow(self, numbers: Ints, length: int) -> bool:
        """Whether a later step could join the `length` steps from any of these live ones."""
        steps = self._follow(self._order.to_sorted(numbers), 0, length)
        (short,) = (steps[:, -1] < 0).nonzero()
        if not len(short):
            return False
        lasts = steps.take(short, axis=0).max(axis=1)
        return 0 in self._runs.links[self._runs.rows_at(lasts), AHEAD].tolist()

    def with_goals(self, numbers: Ints, window: Hindsight, rng: np.random.Generator) -> Ints:
        """A row for each live step: itself, and the step whose achieved goal it takes, or -1."""
        steps = self._order.to_sorted(numbers)
        found = np.empty((len(steps), 2), np.int64)
        uniform = rng.random((2, len(steps)))
        if self._newest_of_long >= self._runs.labels.item(0, ARRIVAL):
            if self._index is None or self._index.is_worn_out:
                self._index = EpisodeIndex(self._runs)
            found[:, 0] = steps
            found[:, 1] = self._index.choose_goals(steps, uniform, window)
        else:
            rule = window.strategy == "episode", window.strategy == "final", window.share
            kernels.active.choose_goals(self._runs.for_kernels(), steps, uniform, rule, found)
        return self._order.to_numbers(found)

    def extent(self, numbers: Ints, most_before: int, most_after: int) -> Ints:
        """Two rows: the live steps before each step in its episode, and those after it."""
        steps = self._order.to_sorted(numbers)
        found = np.empty((2, len(numbers)), np.int64)
        kernels.active.extent(self._runs.for_kernels(), steps, most_before, most_after, found)
        return found

    def ends(self, numbers: Ints) -> Bools:
        """Whether each live step is the one with which its writer has ended its episode."""
        runs = self._runs
        steps = self._order.to_sorted(numbers)
        rows = runs.rows_at(steps)
        ends: Bools = (runs.links[rows, AHEAD] == ENDED) & (runs.firsts[rows + 1] == steps + 1)
        return ends

    def firsts(self, numbers: Ints) -> Ints:
        """For each live step, the first live step of its episode."""
        return self._edges(numbers, is_last=False)

    def lasts(self, numbers: Ints) -> Ints:
        return self._edges(numbers, is_last=True)

    def lengths(self, numbers: Ints) -> Ints:
        """For each live step, the live steps of its episode from it on."""
        lengths: Ints = self.extent(numbers, 0, _ANY_DISTANCE)[1] + 1
        return lengths

    def onward(self, numbers: Ints, lengths: Ints) -> Ints:
        """For each live step in turn, lengths[i] steps from it on; -1 where there is none."""
        found = np.empty(lengths.sum(), np.int64)
        starts = lengths.cumsum() - lengths
        # The kernel fills a rectangle, so it is given lengths that differ by less than twofold.
        classes = np.frexp(lengths)[1]
        for each in np.unique(classes).tolist():
            (rows,) = (classes == each).nonzero()
            places = np.arange(lengths[rows].max())
            is_wanted = places < lengths[rows, None]
            steps = self.follow(numbers[rows], 0, len(places))
            found[(starts[rows, None] + places)[is_wanted]] = steps[is_wanted]
        return found

    def steps_of(self, numbers: Ints) -> Ints:
        """All the live steps of these live steps' episodes, rising and each once."""
        return np.sort(self.around(numbers)[0])

    def around(self, numbers: Ints) -> tuple[Ints, Ints]:
        """`steps_of` in any order, and the distance of each from one given step of its episode."""
        steps = [numbers[:0]]
        distances = [numbers[:0]]
        while len(numbers):
            # One step of each name, as a walk from every step would take quadratic time. A name
            # is left for another round only if a gap has split its episode.
            chosen = numbers[np.unique(self.labels(numbers)[:, NAME], return_index=True)[1]]
            before, after = self.extent(chosen, _ANY_DISTANCE, _ANY_DISTANCE)
            lengths = before + 1 + after
            steps.append(self.onward(self.firsts(chosen), lengths))
            chosen_at = lengths.cumsum() - after - 1
            distances.append(np.abs(np.arange(len(steps[-1])) - chosen_at.repeat(lengths)))
            numbers = numbers[~np.isin(numbers, steps[-1])]
        return np.concatenate(steps), np.concatenate(distances)

    def labels(self, numbers: Ints) -> Ints:
        """For each live step, the name of its episode and its position there."""
        return self._labels(self._order.to_sorted(numbers))

    def frozen(self) -> FrozenRuns:
        runs = self._runs
        labels = runs.labels[:, :COUNT].copy()
        has_ended = runs.links[:, AHEAD] == ENDED
        return FrozenRuns(runs.firsts.copy(), labels, has_ended, self._order.copy())

    def _edges(self, numbers: Ints, is_last: bool) -> Ints:
        """The kernel's lowest choice among an episode's steps is the first one."""
        found = np.empty((len(numbers), 2), np.int64)
        choices = np.zeros((2, len(numbers)))
        rule = not is_last, is_last, 1.0
        steps = self._order.to_sorted(numbers)
        kernels.active.choose_goals(self._runs.for_kernels(), steps, choices, rule, found)
        return self._order.to_numbers(found[:, 1].copy())

    def _follow(self, numbers: Ints, offset: int, length: int) -> Ints:
        found = np.empty((len(numbers), length), np.int64)
        kernels.active.follow(self._runs.for_kernels(), numbers, offset, found)
        return found

    def _labels(self, numbers: Ints) -> Ints:
        rows = self._runs.rows_at(numbers)
        labels: Ints = self._runs.labels[rows, :COUNT]
        labels[:, POSITION] += numbers - self._runs.firsts[rows]
        return labels

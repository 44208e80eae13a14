"""Which step of a table follows which. See Block.runs in replay.proto.

Steps arrive in runs, whose numbers are consecutive. So only the runs are listed, and each is linked
to the one before it and the one after it in its episode.
"""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.codec.blocks import COUNT, ENDS, NAME, POSITION, RUN_COLUMNS
from apex_replay_proto.windows import Hindsight
from apex_replay_server.memory import kernels
from apex_replay_server.memory.kernels.twin import AHEAD, BACK, Runs

_ENDED = -1  # as a link ahead
_MIN_ROWS = 256


class Episodes:
    """Owns the runs that have a live step, and the episodes that may go on. It has no lock."""

    def __init__(self) -> None:
        self.count = 0  # of the episodes that have a live step
        # The runs are the rows _head <= row < _tail, and row 0 is run number _base.
        self._firsts: Ints = np.zeros(1, np.int64)
        self._links: Array = np.zeros((0, 2), np.int32)
        self._labels: Ints = np.zeros((0, 2), np.int64)  # NAME and POSITION
        self._head = self._tail = self._base = self._oldest = 0
        # By the name and position of the run that would continue it, a run's number; oldest first.
        self._open: OrderedDict[tuple[int, int], int] = OrderedDict()

    def add(self, first_number: int, runs: Ints) -> None:
        """Takes the runs of a checked block, whose first item has this number."""
        if self._tail + len(runs) > len(self._links):
            self._make_room(len(runs))
        start, stop = self._tail, self._tail + len(runs)
        self._firsts[start] = first_number
        self._firsts[start + 1 : stop + 1] = first_number + runs[:, COUNT].cumsum()
        self._links[start:stop, AHEAD] = runs[:, ENDS] * _ENDED
        self._labels[start:stop] = runs[:, :COUNT]
        self._tail, self.count = stop, self.count + len(runs)
        partial = np.flatnonzero((runs[:, POSITION] > 0) | (runs[:, ENDS] == 0))
        if len(partial):
            self._link((self._base + start + partial).tolist(), runs[partial].tolist())

    def forget_before(self, number: int) -> None:
        """The steps below this number are gone."""
        self._oldest = number
        gone = int(self._firsts[self._head + 1 : self._tail + 1].searchsorted(number, "right"))
        self.count -= int(np.count_nonzero(self._links[self._head :][:gone, AHEAD] <= 0))
        self._head += gone

    def follow(self, numbers: Ints, offset: int, length: int) -> Ints:
        """For each live step, the `length` steps from so many after it; -1 where there is none."""
        found = np.empty((len(numbers), length), np.int64)
        kernels.active.follow(self._runs(), numbers, offset, found)
        return found

    def with_goals(self, numbers: Ints, window: Hindsight, rng: np.random.Generator) -> Ints:
        """A row for each live step: itself, and the step whose achieved goal it takes, or -1."""
        found, uniform = np.empty((len(numbers), 2), np.int64), rng.random((2, len(numbers)))
        rule = window.strategy == "episode", window.strategy == "final", window.share
        kernels.active.choose_goals(self._runs(), numbers, uniform, rule, found)
        return found

    def extent(self, numbers: Ints, most_before: int, most_after: int) -> Ints:
        """Two rows: the live steps before each step in its episode, and those after it."""
        found = np.empty((2, len(numbers)), np.int64)
        kernels.active.extent(self._runs(), numbers, most_before, most_after, found)
        return found

    def labels(self, numbers: Ints) -> Ints:
        """For each live step, the name of its episode and its position there."""
        firsts = self._runs()[0]
        rows = firsts.searchsorted(numbers, "right") - 1
        labels: Ints = self._labels[self._head + rows]
        labels[:, POSITION] += numbers - firsts[rows]
        return labels

    def runs_now(self) -> Callable[[int, int], Ints]:
        """A function that gives a live block's runs, from its first number and its count.

        It goes on working after the block is dropped.
        """
        (firsts, links, _), labels = self._runs(), self._labels[self._head : self._tail]

        def runs_of(first_number: int, items: int) -> Ints:
            start, stop = firsts.searchsorted([first_number, first_number + items]).tolist()
            runs = np.zeros((1 + stop - start, RUN_COLUMNS), np.int64)
            runs[0, COUNT], runs[0, ENDS] = firsts[start] - first_number, 1  # the forgotten ones
            runs[1:, [NAME, POSITION]] = labels[start:stop]
            runs[1:, COUNT] = np.diff(firsts[start : stop + 1])
            runs[1:, ENDS] = links[start:stop, AHEAD] == _ENDED
            return runs if runs[0, COUNT] else runs[1:]

        return runs_of

    def _runs(self) -> Runs:
        head, tail = self._head, self._tail
        return self._firsts[head : tail + 1], self._links[head:tail], self._oldest

    def _link(self, run_numbers: list[int], runs: list[list[int]]) -> None:
        is_open, oldest_run, pairs = self._open, self._base + self._head, []
        for run, (name, position, count, ends) in zip(run_numbers, runs, strict=True):
            if (before := is_open.pop((name, position), -1)) >= oldest_run:
                pairs.append((before, run))
            if not ends:
                is_open[name, position + count] = run
                if len(is_open) > limits.OPEN_EPISODES:
                    is_open.popitem(last=False)
        if pairs:
            earlier, later = np.array(pairs).T - self._base
            self._links[earlier, AHEAD] = self._links[later, BACK] = later - earlier
            self.count -= len(pairs)

    def _make_room(self, runs: int) -> None:
        """In new arrays, since `runs_now` may still read the old ones."""
        (firsts, links, _), labels = self._runs(), self._labels[self._head : self._tail]
        size = max((len(links) + runs) * 5 // 4, _MIN_ROWS)
        self._firsts = np.zeros(size + 1, np.int64)
        self._links, self._labels = np.zeros((size, 2), np.int32), np.zeros((size, 2), np.int64)
        self._firsts[: len(firsts)] = firsts
        self._links[: len(links)], self._labels[: len(links)] = links, labels
        self._head, self._tail, self._base = 0, len(links), self._base + self._head

"""Which step of a table follows which. See Block.runs in replay.proto.

Steps arrive in runs, whose numbers are consecutive. So only the runs are listed, and each is linked
to the one before it and the one after it in its episode. The holes that deleted steps leave are
runs too, with no links.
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

_ENDED, _HOLE = -1, -2  # as links ahead
# A run's labels are its NAME, its POSITION, and the number that its first step had on arrival.
_ARRIVAL, _LABEL_COLUMNS = 2, 3
_MIN_ROWS = 256
# An entry of an OrderedDict, with its tuple and three integers.
_OPEN_EPISODE_BYTES = 280


class Episodes:
    """Owns the runs that have a live step, and the episodes that may go on. It has no lock."""

    def __init__(self) -> None:
        self.count = 0  # of the episodes that have a live step
        # The runs are the rows _head <= row < _tail.
        self._firsts: Ints = np.zeros(1, np.int64)
        self._links: Array = np.zeros((0, 2), np.int32)
        self._labels: Ints = np.zeros((0, _LABEL_COLUMNS), np.int64)
        self._head = self._tail = self._oldest = 0
        # By the name and position of the step that would follow it, a step's number on arrival.
        self._open: OrderedDict[tuple[int, int], int] = OrderedDict()

    @property
    def size_bytes(self) -> int:
        """All the memory that it holds, with the room that it keeps for more runs."""
        arrays = self._firsts.nbytes + self._links.nbytes + self._labels.nbytes
        return arrays + _OPEN_EPISODE_BYTES * len(self._open)

    def add(self, first_number: int, runs: Ints) -> None:
        """Takes the runs of a checked block, whose first item has this number."""
        if self._tail + len(runs) > len(self._links):
            self._make_room(len(runs))
        start, stop = self._tail, self._tail + len(runs)
        self._firsts[start] = first_number
        self._firsts[start + 1 : stop + 1] = first_number + runs[:, COUNT].cumsum()
        self._links[start:stop, AHEAD] = runs[:, ENDS] * _ENDED
        self._labels[start:stop, :COUNT] = runs[:, :COUNT]
        self._labels[start:stop, _ARRIVAL] = self._firsts[start:stop]
        self._tail, self.count = stop, self.count + len(runs)
        partial = np.flatnonzero((runs[:, POSITION] > 0) | (runs[:, ENDS] == 0))
        if len(partial):
            self._link(start + partial, runs[partial].tolist())

    def forget_before(self, number: int) -> None:
        """The steps below this number are gone."""
        self._oldest = number
        gone = int(self._firsts[self._head + 1 : self._tail + 1].searchsorted(number, "right"))
        self.count -= _count_lasts(self._links[self._head :][:gone])
        self._head += gone

    def delete(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Takes rising numbers. Returns the steps that now end episodes, and those that start."""
        before, _, after = self.follow(numbers, -1, 3).T
        rows, firsts, ends, labels = self._rows_of(range(numbers.item(0), numbers.item(-1) + 1))
        edges = np.setxor1d(numbers, numbers + 1, assume_unique=True)  # of stretches of them
        at = firsts.searchsorted(edges)
        is_new = firsts[at] != edges
        cuts = np.insert(firsts, at[is_new], edges[is_new])[:-1]
        whole = np.insert(np.arange(len(firsts)), at[is_new], at[is_new] - 1)[:-1]
        labels = labels[whole]
        labels[:, POSITION:] += (cuts - firsts[whole])[:, None]
        first_pieces = np.flatnonzero(np.diff(whole, prepend=-1, append=len(rows)))
        last_pieces = first_pieces[1:] - 1
        new_ends = np.where(ends[whole] == _HOLE, _HOLE, 0)
        new_ends[last_pieces] = ends
        new_ends[edges.searchsorted(cuts, "right") % 2 == 1] = _HOLE
        self._replace(rows, cuts, new_ends, labels, first_pieces[:-1], last_pieces)
        gone = np.append(numbers, -1)
        return before[~np.isin(before, gone)], after[~np.isin(after, gone)]

    def move(self, numbers: range) -> None:
        """The live steps among these numbers, which are whole runs, now come after the holes."""
        rows, firsts, ends, labels = self._rows_of(numbers)
        if (is_live := ends != _HOLE).all():
            return
        moved = numbers.stop - np.diff(firsts)[is_live][::-1].cumsum()[::-1]
        # One hole stands for them all. It takes the first run's labels, so that arrivals still
        # rise.
        kept, new_rows = np.concatenate([labels[:1], labels[is_live]]), is_live.cumsum()
        firsts, ends = np.append(firsts[0], moved), np.append(_HOLE, ends[is_live])
        self._replace(rows, firsts, ends, kept, new_rows, new_rows)

    def run_start(self, number: int) -> int:
        """The first number of the run that has this one."""
        firsts = self._runs()[0]
        return int(firsts[firsts.searchsorted(number, "right") - 1])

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
        labels: Ints = self._labels[self._head + rows, :COUNT]
        labels[:, POSITION] += numbers - firsts[rows]
        return labels

    def runs_now(self) -> Callable[[Ints], Ints]:
        """A function that gives Block.runs for rising numbers that are live at this call."""
        (firsts, links, _), labels = self._runs(), self._labels[self._head : self._tail]

        def runs_of(numbers: Ints) -> Ints:
            rows = firsts.searchsorted(numbers, "right") - 1
            rows, starts, counts = np.unique(rows, return_index=True, return_counts=True)
            runs = np.empty((len(rows), RUN_COLUMNS), np.int64)
            runs[:, NAME] = labels[rows, NAME]
            runs[:, POSITION] = labels[rows, POSITION] + numbers[starts] - firsts[rows]
            runs[:, COUNT], runs[:, ENDS] = counts, links[rows, AHEAD] == _ENDED
            return runs

        return runs_of

    def _runs(self) -> Runs:
        head, tail = self._head, self._tail
        return self._firsts[head : tail + 1], self._links[head:tail], self._oldest

    def _link(self, rows: Ints, runs: list[list[int]]) -> None:
        is_open, pairs = self._open, []
        for row, stop, run in zip(
            rows.tolist(), self._firsts[rows + 1].tolist(), runs, strict=True
        ):
            name, position, count, ends = run
            if (before := is_open.pop((name, position), None)) is not None:
                pairs.append((before, row))
            if not ends:
                is_open[name, position + count] = stop - 1
                if len(is_open) > limits.OPEN_EPISODES:
                    is_open.popitem(last=False)
        if pairs:
            steps, later = np.array(pairs).T
            arrivals = self._labels[self._head : self._tail, _ARRIVAL]
            earlier = self._head + np.maximum(arrivals.searchsorted(steps, "right") - 1, 0)
            counts = self._firsts[earlier + 1] - self._firsts[earlier]
            is_live = self._labels[earlier, _ARRIVAL] + counts - 1 == steps
            is_live &= self._links[earlier, AHEAD] != _HOLE
            earlier, later = earlier[is_live], later[is_live]
            self._links[earlier, AHEAD] = self._links[later, BACK] = later - earlier
            self.count -= len(later)

    def _rows_of(self, numbers: range) -> tuple[range, Ints, Array, Ints]:
        """The runs that have these numbers, counted from the oldest, which starts with the span.

        Also their firsts and the last one's stop, their links ahead if at most 0, and their labels.
        """
        firsts, links, oldest = self._runs()
        low, high = firsts.searchsorted([numbers.start, numbers.stop - 1], "right").tolist()
        firsts, labels = (
            firsts[low - 1 : high + 1],
            self._labels[self._head :][low - 1 : high].copy(),
        )
        labels[0, POSITION:] += max(oldest - firsts[0], 0)
        ends = np.minimum(links[low - 1 : high, AHEAD], 0)
        return range(low - 1, high), np.maximum(firsts, oldest), ends, labels

    def _replace(
        self, rows: range, firsts: Ints, ends: Array, labels: Ints, starts: Ints, stops: Ints
    ) -> None:
        """Puts new runs in the place of some, in new arrays, as `runs_now` may read the old ones.

        A link that led to rows[i] now leads to the new run starts[i], and one from it, from
        stops[i].
        """
        (all_firsts, old, _), low, high = self._runs(), rows.start, rows.stop
        own = np.stack([np.zeros_like(ends), ends], axis=1)
        links = np.concatenate([old[:low], own, old[high:]], dtype=np.int32)
        # Those that reach into the rows or over them, and those from within.
        (earlier,) = (old[:high, AHEAD] >= np.arange(low, low - high, -1).clip(1)).nonzero()
        later = earlier + old[earlier, AHEAD]
        is_within, is_after = earlier >= low, later >= high
        earlier[is_within] = low + stops[earlier[is_within] - low]
        later[~is_after] = low + starts[later[~is_after] - low]
        later[is_after] += len(ends) - len(rows)
        is_hole = links[earlier, AHEAD] == _HOLE
        gaps = np.where(is_hole | (links[later, AHEAD] == _HOLE), 0, later - earlier)
        links[earlier, AHEAD], links[later, BACK] = np.where(is_hole, _HOLE, gaps), gaps
        all_labels = self._labels[self._head : self._tail]
        self._firsts = np.concatenate([all_firsts[:low], firsts, all_firsts[high:]])
        self._links, self._labels = (
            links,
            np.concatenate([all_labels[:low], labels, all_labels[high:]]),
        )
        self._head, self._tail, self.count = 0, len(links), _count_lasts(links)

    def _make_room(self, runs: int) -> None:
        """In new arrays, since `runs_now` may still read the old ones."""
        (firsts, links, _), labels = self._runs(), self._labels[self._head : self._tail]
        size = max((len(links) + runs) * 5 // 4, _MIN_ROWS)
        self._firsts, self._links = np.zeros(size + 1, np.int64), np.zeros((size, 2), np.int32)
        self._labels = np.zeros((size, _LABEL_COLUMNS), np.int64)
        self._firsts[: len(firsts)] = firsts
        self._links[: len(links)], self._labels[: len(links)] = links, labels
        self._head, self._tail = 0, len(links)


def _count_lasts(links: Array) -> int:
    """The runs that are the last of their episode."""
    ahead = links[:, AHEAD]
    return int(np.count_nonzero((ahead <= 0) & (ahead != _HOLE)))

"""Which step of a table follows which. See Block.runs in replay.proto.

Steps arrive in runs, whose numbers are consecutive. So only the runs are listed (run_list.py), and
each is linked to the one before it and the one after it in its episode. The holes that deleted
steps leave are runs too, with no links.

Callers give and get the index's numbers. The list has sorted numbers, which differ where episodes
were interleaved (step_order.py). The private methods use only those.

This file changes the links, and readable_episodes.py answers questions about them.
"""

from collections import OrderedDict

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, POSITION
from apex_replay_server.table.episodes.episode_index import INDEXED_RUN_BYTES
from apex_replay_server.table.episodes.readable_episodes import ReadableEpisodes
from apex_replay_server.table.episodes.run_list import ARRIVAL, CUT, ENDED, HOLE, RUN_BYTES, RunList
from apex_replay_server.table.episodes.step_order import MOST_SORTED_STEPS, StepOrder
from apex_replay_server.table.kernels.twin import AHEAD, BACK

# To walk along an episode of more runs than this takes longer than to search an EpisodeIndex.
_MOST_RUNS_WALKED = 64
# An entry of an OrderedDict, with its two tuples and their integers.
_OPEN_EPISODE_BYTES = 340


class Episodes(ReadableEpisodes):
    """Owns the runs that have a live step, and the episodes that may go on. It has no lock."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.count = 0  # of the episodes that have a live step
        self.longest = 0  # the most steps that an episode has had when it ended
        self._runs = RunList()
        self._order = StepOrder()
        self._forgotten_before = 0
        # By the name and position of the step that would follow it: the number that an episode's
        # last step had on arrival, and how many runs the episode has had. The oldest is first.
        self._open: OrderedDict[tuple[int, int], tuple[int, int]] = OrderedDict()
        # The arrival of the newest step whose episode has too many runs to walk along.
        self._newest_of_long = -1
        self._index = None  # only once Hindsight has needed one

    @property
    def size_bytes(self) -> int:
        """The memory of the runs, with room to grow. It falls as the oldest steps go."""
        run_bytes = RUN_BYTES + (INDEXED_RUN_BYTES if self._index else 0)
        open_bytes = _OPEN_EPISODE_BYTES * len(self._open)
        return run_bytes * len(self._runs) + open_bytes + self._order.size_bytes

    def add(self, first_number: int, runs: Ints, step_order: Ints | None = None) -> None:
        """Takes the runs of a checked block, whose first item has this number.

        With a `step_order`, the runs are for the block's rows in that order.
        """
        if step_order is not None:
            self._order.rearrange(first_number + step_order, first_number + len(step_order))
        if self._lengthen_newest(first_number, runs[0].tolist()):
            if len(runs) == 1:
                return
            first_number += runs.item(0, COUNT)
            runs = runs[1:]
        start = self._runs.append(first_number, runs)
        self.count += len(runs)
        if len(runs) > 1 or runs.item(0, ENDS):
            lengths = (runs[:, POSITION] + runs[:, COUNT]) * runs[:, ENDS]
            self.longest = max(self.longest, lengths.item(lengths.argmax()))
        partial = np.flatnonzero((runs[:, POSITION] > 0) | (runs[:, ENDS] == 0))
        if len(partial):
            self._link(start + partial, runs[partial].tolist())

    def open_lasts(self, runs: Ints) -> Ints:
        """The live steps that these runs would follow, rising and each once."""
        found = [self._open.get((name, position)) for name, position in runs[:, :COUNT].tolist()]
        arrivals = np.array([each[0] for each in found if each], np.int64)
        if not (len(arrivals) and len(self._runs)):
            return arrivals[:0]
        rows, is_live = self._rows_ending_with(arrivals)
        return np.unique(self._order.to_numbers(self._runs.firsts[rows[is_live] + 1] - 1))

    def mark_ended(self, numbers: Ints) -> None:
        """Ends the episodes of these live steps, after the fact. No step may follow any of them."""
        if len(numbers):
            steps = self._order.to_sorted(numbers)
            self._forget_open(steps)
            self._runs.links[self._runs.rows_at(steps), AHEAD] = ENDED
            self.longest = max(self.longest, int(self._runs.label(steps, POSITION).max()) + 1)

    def sort_newest(self, first_number: int) -> None:
        """Shortens the list, if episodes are interleaved from this number on.

        The steps from there must be in one block, and no compaction may have moved them.
        """
        runs = self._runs
        stop = runs.firsts.item(-1)
        first_number = self._order.edge_before(first_number)
        if stop - first_number > MOST_SORTED_STEPS:
            return
        if (numbers := runs.sort_newest(first_number)) is None:
            return
        span = range(stop - len(numbers), stop)
        self._order.rearrange(numbers, stop)
        self._index = None  # its addresses lead to the old rows
        if self._newest_of_long >= span.start:
            self._newest_of_long = stop - 1
        low = runs.rows_at(np.array([span.start])).item()
        lasts = runs.firsts[low + 1 :][runs.links[low:, AHEAD] == 0] - 1
        old_lasts = numbers[lasts - span.start].tolist()
        labels = self._labels(lasts).tolist()
        for (name, position), last, old in zip(labels, lasts.tolist(), old_lasts, strict=True):
            arrival, run_count = self._open.get((name, position + 1), (-1, 0))
            if arrival == old:
                self._open[name, position + 1] = last, run_count

    def forget_before(self, number: int) -> None:
        """The steps below this number are gone. The step that has it, if any, is live."""
        edge = self._order.edge_before(number)
        first_live = number
        if self._order.overlaps(range(edge, number + 1)):
            # In a sorted block, the oldest steps lie among later ones.
            steps = self._order.to_sorted(np.arange(max(edge, self._forgotten_before), number))
            if len(steps := np.sort(steps[self._runs.is_live(steps)])):
                self._delete(steps)
            steps = np.arange(edge, self._order.to_sorted(np.array([number])).item() + 1)
            first_live = steps.item(self._runs.is_live(steps).argmax())
        self._order.forget_before(edge)
        self._forgotten_before = number
        self._drop_before(first_live)

    def delete(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Takes live steps. Returns the steps that now end episodes, and those that start."""
        lasts, firsts = self._delete(np.sort(self._order.to_sorted(numbers)))
        return self._order.to_numbers(lasts), self._order.to_numbers(firsts)

    def move(self, numbers: range) -> None:
        """The live steps among these numbers now come after the holes.

        The numbers must start at the oldest live step or at `edge_before`, and stop at an edge.
        """
        order = self._order
        runs = self._runs
        if order.overlaps(numbers):
            numbers = range(order.edge_before(numbers.start), numbers.stop)
            steps = np.arange(numbers.start, numbers.stop)
            order.close_holes(numbers, steps[runs.is_live(steps)])
        runs.close_holes(range(max(numbers.start, runs.firsts.item(0)), numbers.stop))

    def edge_before(self, number: int) -> int:
        """The highest number up to this one that does not lie within a sorted block."""
        return self._order.edge_before(number)

    def _drop_before(self, number: int) -> None:
        runs = self._runs
        if not len(runs) or number <= runs.firsts.item(0):
            return
        gone, firsts = runs.drop_before(number)
        self.count -= gone
        oldest_arrival = runs.labels.item(0, ARRIVAL) if len(runs) else number
        while self._open and next(iter(self._open.values()))[0] < oldest_arrival:
            self._open.popitem(last=False)
        if self._index and self._index.is_worn_out:
            self._index = None
        if self._index:
            self._index.cut(firsts[:0], firsts)

    def _delete(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The numbers must rise."""
        runs = self._runs
        gone = np.append(numbers, -1)
        before, _, after = self._follow(numbers, -1, 3).T
        lasts, firsts = before[~np.isin(before, gone)], after[~np.isin(after, gone)]
        self._forget_open(numbers[after < 0])
        runs.split(np.setxor1d(numbers, numbers + 1, assume_unique=True))  # at stretches' edges
        runs.links[runs.rows_at(numbers)] = 0, HOLE
        runs.links[runs.rows_at(lasts), AHEAD] = CUT
        runs.links[runs.rows_at(firsts), BACK] = 0
        self.count += len(lasts) - int(np.count_nonzero(after < 0))
        if self._index:
            self._index.cut(lasts, firsts)
        return lasts, firsts

    def _lengthen_newest(self, first_number: int, run: list[int]) -> bool:
        """Adds this run to the newest one, if it continues that. Steps that one environment sends
        one at a time then take no more rows than if they had come together."""
        name, position, count, ends = run
        last_arrival, run_count = self._open.get((name, position), (-1, 0))
        if not run_count or last_arrival != first_number - 1:
            return False
        if not self._runs.lengthen_last(count, bool(ends)):
            return False
        del self._open[name, position]
        if ends:
            self.longest = max(self.longest, position + count)
        else:
            self._open[name, position + count] = last_arrival + count, run_count
        if run_count > _MOST_RUNS_WALKED:
            self._newest_of_long = last_arrival + count
        return True

    def _forget_open(self, lasts: Ints) -> None:
        """No later run will continue the episodes whose last steps these are."""
        runs = self._runs
        lasts = lasts[runs.links[runs.rows_at(lasts), AHEAD] == 0]
        arrivals = runs.label(lasts, ARRIVAL).tolist()
        for (name, position), arrival in zip(self._labels(lasts).tolist(), arrivals, strict=True):
            # A later episode may have been given the same name.
            if self._open.get((name, position + 1), (-1, 0))[0] == arrival:
                del self._open[name, position + 1]

    def _link(self, rows: Ints, new: list[list[int]]) -> None:
        """Links each of these new runs to the one that it continues, if that is still live."""
        runs = self._runs
        open_episodes = self._open
        pairs = []
        for row, stop, run in zip(rows.tolist(), runs.firsts[rows + 1].tolist(), new, strict=True):
            name, position, count, ends = run
            before, earlier_runs = open_episodes.pop((name, position), (-1, 0))
            if earlier_runs:
                pairs.append((before, row))
                if earlier_runs >= _MOST_RUNS_WALKED:
                    self._newest_of_long = stop - 1
            if not ends:
                open_episodes[name, position + count] = stop - 1, earlier_runs + 1
                if len(open_episodes) > limits.OPEN_EPISODES:
                    open_episodes.popitem(last=False)
        if pairs:
            arrivals, later = np.array(pairs).T
            earlier, is_live = self._rows_ending_with(arrivals)
            runs.join(earlier[is_live], later[is_live])
            self.count -= int(np.count_nonzero(is_live))

    def _rows_ending_with(self, arrivals: Ints) -> tuple[Ints, Bools]:
        """The rows of open episodes' last steps, and whether each of those steps is still live."""
        runs = self._runs
        rows = np.maximum(runs.rows_at_arrivals(arrivals), 0)
        is_live = runs.labels[rows, ARRIVAL] + runs.counts(rows) - 1 == arrivals
        is_live &= runs.links[rows, AHEAD] != HOLE
        return rows, is_live

"""The sampler "rank": ranks come from a sort that can be paused, and from estimates in between."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_server.table.samplers.sampler import Sampler

if TYPE_CHECKING:
    from apex_replay_server.table.views import View

_ALWAYS_EXACT_ITEMS = 8192
# A sort takes two units of work for each item.
_WORK_PER_BATCH = 4096
_WORK_PER_INSERT = 4

RUN = 1 << 14  # the values that one slice sorts
_SAMPLES_PER_RUN = 32
_TRACKED_VALUES = 4096


class Rank(Sampler, name="rank"):
    """mass = rank ** -alpha, rank 1 being the highest priority, and of equal ones the newest.

    A small table is sorted after every change. A large one is sorted a slice at a time, a fixed
    amount for each batch and insert, so that no call waits long and the same calls give the same
    masses. In between, a new priority is ranked against the result of the last sort.
    """

    # Two arrays of 8 bytes for the last sort, and three for the one that is under way.
    extra_item_bytes = 40
    uses_alpha = True
    has_fixed_masses = True

    def __init__(self, view: "View", alpha: float, rng: np.random.Generator) -> None:
        super().__init__(view, alpha, rng)
        self._ranking = Ranking(np.zeros(0))  # of the priorities negated, so that they rise
        # The span and size at the start of the last sort; None once a priority has changed.
        self._sorted_for: tuple[range, int] | None = None
        self._sort: Iterator[int] | None = None  # the one that is under way
        self._work_due = 0

    def masses(self, priorities: Floats) -> Floats:
        if not len(priorities):
            return priorities
        self._sorted_for = None
        return self._ranking.ranks(-priorities, self.view.size) ** -self.alpha

    def maintain(self, batches: int, inserted: int) -> None:
        view = self.view
        if self._sort is None and self._sorted_for == (view.index.span, view.size):
            return
        if len(view.index) <= _ALWAYS_EXACT_ITEMS:
            for _ in self.refresh():
                pass
            return
        self._sort = self._sort or self._new_sort()
        self._work_due += batches * _WORK_PER_BATCH + inserted * _WORK_PER_INSERT
        while self._work_due > 0:
            work = next(self._sort, None)
            if work is None:
                self._end_sort()
                return
            self._work_due -= work

    def refresh(self) -> Iterator[None]:
        for _ in self._new_sort():
            yield
        self._end_sort()

    def _end_sort(self) -> None:
        self._sort = None
        self._work_due = 0

    def _new_sort(self) -> Iterator[int]:
        """Yields the work of each slice. It starts again if items move to other slots."""
        moves = None
        while moves != self.view.moves:
            moves = self.view.moves
            for work in self._sort_and_set_masses():
                yield work
                if moves != self.view.moves:
                    break

    def _sort_and_set_masses(self) -> Iterator[int]:
        view = self.view
        index = view.index
        span = index.span
        self._sorted_for = (span, view.size)

        def negated(rows: Ints) -> Floats:
            """Row 0 is the newest item. Slots outside the view get infinity, and so come last."""
            # An item that was removed meanwhile reads as the oldest one, and is left out below.
            slots = index.slots_of(np.maximum(span.stop - 1 - rows, index.span.start))
            return np.where(view.contains(slots), -view.tree.priorities(slots), np.inf)

        ordered = np.empty(len(span))
        done = 0
        for work, rows, values in sort_in_slices(len(span), negated):
            ordered[done : done + len(rows)] = values
            numbers = span.stop - 1 - rows
            ranks = done + 1.0 + np.arange(len(rows))
            unchanged = (numbers >= index.span.start) & (negated(rows) == values)
            unchanged &= values < np.inf
            view.set_masses(index.slots_of(numbers[unchanged]), ranks[unchanged] ** -self.alpha)
            done += len(rows)
            yield work
        self._ranking = Ranking(ordered[: ordered.searchsorted(np.inf)])


class Ranking:
    """Owns the result of the last sort, and estimates from it the ranks of new values. No lock.

    New values that fall between the same two sorted values get successive ranks, or many equal ones
    would all have one rank. The lowest, where rank matters most, are ordered by value, and the rest
    by arrival.
    """

    def __init__(self, ordered: Floats) -> None:
        self._ordered = ordered
        self._new_in_gap = np.zeros(len(ordered) + 1, np.int64)
        self._lowest: Floats = np.zeros(0)  # the distinct new values
        self._counts: Array = np.zeros(0)

    def ranks(self, values: Floats, size: int) -> Floats:
        """Ranks from 1, among `size` values that are spread as the sorted ones were."""
        order = values.argsort()
        rising = values[order]
        ordered = self._ordered
        places = ordered.searchsorted(rising)
        in_this_call = np.arange(len(places)) - places.searchsorted(places)
        behind = self._new_in_gap[places] + in_this_call
        self._new_in_gap[places] = behind + 1

        is_full = len(self._lowest) == _TRACKED_VALUES
        low = slice(int(rising.searchsorted(self._lowest[-1], "right")) if is_full else None)
        if len(rising[low]):
            floors = np.full(len(rising[low]), -np.inf)
            floors[places[low] > 0] = ordered[places[low][places[low] > 0] - 1]
            ahead = self._count_up_to(rising[low]) - self._count_up_to(floors)
            behind[low] = ahead + in_this_call[low]
            self._track(rising[low])
        ranks = np.empty(len(order))
        ranks[order] = places * (size / max(len(ordered), 1)) + behind + 1
        return ranks

    def _count_up_to(self, values: Floats) -> Floats:
        running: Floats = np.append(0, self._counts.cumsum())
        return running[self._lowest.searchsorted(values, "right")]

    def _track(self, values: Floats) -> None:
        lowest, which = np.unique(np.append(self._lowest, values), return_inverse=True)
        counts = np.bincount(which, np.append(self._counts, np.ones(len(values))))
        self._lowest, self._counts = lowest[:_TRACKED_VALUES], counts[:_TRACKED_VALUES]


def sort_in_slices(
    count: int, read: Callable[[Ints], Floats]
) -> Iterator[tuple[int, Ints, Floats]]:
    """Sorts the values `read(rows)` of rows 0 to count - 1, reading each once.

    It is a stable sample sort, no slice of which handles more than some thousands of values. Runs
    are sorted one by one; regular samples of them give the edges of buckets; then each bucket is
    gathered from all the runs and sorted.

    Yields the work done, and the next rows and values in order; early slices have none.
    """
    rows, values = np.empty(count, np.int64), np.empty(count)
    starts = np.arange(0, count, RUN)
    samples = []
    for start in starts.tolist():
        own = np.arange(start, min(start + RUN, count))
        unsorted = read(own)
        run = slice(start, start + RUN)
        order = unsorted.argsort(kind="stable")
        rows[run], values[run] = own[order], unsorted[order]
        # Runs are sampled at different offsets, or like runs would all give the same few values.
        step = RUN // _SAMPLES_PER_RUN
        samples.append(values[run][start // RUN * 197 % step :: step])
        yield len(own), rows[:0], values[:0]
    if len(starts) <= 1:
        yield count, rows, values
        return

    # Values equal to an edge are a bucket of their own, which may be huge but needs no sorting.
    edges = np.unique(np.sort(np.concatenate(samples))[::_SAMPLES_PER_RUN])
    bounds = np.zeros((2 * len(edges) + 2, len(starts)), np.uint16)
    for index, start in enumerate(starts.tolist()):
        run_values = values[start : start + RUN]
        bounds[1:-1:2, index] = run_values.searchsorted(edges, "left")
        bounds[2:-1:2, index] = run_values.searchsorted(edges, "right")
        bounds[-1, index] = len(run_values)
        yield len(edges), rows[:0], values[:0]
    for bucket in range(len(bounds) - 1):
        firsts = starts + bounds[bucket]
        lengths = starts + bounds[bucket + 1] - firsts
        is_huge_tie = bucket % 2 and lengths.sum() > RUN
        for runs in np.arange(len(starts))[:, None] if is_huge_tie else [slice(None)]:
            at = _ranges(firsts[runs], lengths[runs])
            at = at[values[at].argsort(kind="stable")]
            yield len(at), rows[at], values[at]


def _ranges(firsts: Ints, lengths: Ints) -> Ints:
    """The ranges of these lengths from these starts, joined."""
    ends = lengths.cumsum()
    joined: Ints = np.arange(ends[-1]) + (firsts - ends + lengths).repeat(lengths)
    return joined

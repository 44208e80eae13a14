"""Ranks of values, lowest first: exactly, by a sort that can be paused, and roughly in between."""

from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core.arrays import Array, Floats, Ints

RUN = 1 << 14
_SAMPLES_PER_RUN = 32
_TRACKED_VALUES = 4096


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
        rising, ordered = values[order], self._ordered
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


def in_slices(count: int, read: Callable[[Ints], Floats]) -> Iterator[tuple[int, Ints, Floats]]:
    """Sorts the values `read(rows)` of rows 0 to count - 1, reading each once.

    It is a stable sample sort, no slice of which handles more than some thousands of values. Runs
    are sorted one by one; regular samples of them give the edges of buckets; then each bucket is
    gathered from all the runs and sorted.

    Yields the work done, and the next rows and values in order; early slices have none.
    """
    rows, values = np.empty(count, np.int64), np.empty(count)
    starts, samples = np.arange(0, count, RUN), []
    for start in starts.tolist():
        own = np.arange(start, min(start + RUN, count))
        unsorted, run = read(own), slice(start, start + RUN)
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

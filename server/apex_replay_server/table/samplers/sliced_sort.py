"""A stable sample sort, no slice of which handles more than some thousands of values.

Runs are read and sorted one by one. Regular samples of them give the edges of buckets. Then each
bucket is gathered from all the runs, and sorted.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Floats, Ints

RUN = 1 << 14  # the values that one slice sorts
_SAMPLES_PER_RUN = 32


class Slice(NamedTuple):
    """The work that a slice took, and the next rows and values in order. Early slices have none."""

    work: int
    rows: Ints
    values: Floats


class SlicedSort:
    """Sorts the values of rows 0 to count - 1, and reads each of them once. It has no lock."""

    def __init__(self, count: int) -> None:
        self.slices_done = 0
        self._rows = np.empty(count, np.int64)
        self._values = np.empty(count)
        self._merging = _merge_runs(self._rows, self._values)

    def next_slice(self, read: Callable[[Ints], Floats]) -> Slice | None:
        """`read` gives the values of some rows. Returns None once all are sorted."""
        start = self.slices_done * RUN
        self.slices_done += 1
        if start >= len(self._rows):
            return next(self._merging, None)
        rows = np.arange(start, min(start + RUN, len(self._rows)))
        unsorted = read(rows)
        order = unsorted.argsort(kind="stable")
        self._rows[start : start + RUN] = rows[order]
        self._values[start : start + RUN] = unsorted[order]
        return Slice(len(rows), rows[:0], unsorted[:0])

    def values_read(self) -> Floats:
        """Those of the first rows, in order of row."""
        read = slice(self.slices_done * RUN)
        values = np.empty_like(self._values[read])
        values[self._rows[read]] = self._values[read]
        return values


def _merge_runs(rows: Ints, values: Floats) -> Iterator[Slice]:
    """Each run of the values is sorted by the time that this is first advanced."""
    starts = np.arange(0, len(rows), RUN)
    if len(starts) <= 1:
        yield Slice(len(rows), rows, values)
        return
    runs = np.split(values, starts[1:])
    # Runs are sampled at different offsets, or like runs would all give the same few values.
    step = RUN // _SAMPLES_PER_RUN
    samples = np.concatenate([run[index * 197 % step :: step] for index, run in enumerate(runs)])
    # Values equal to an edge are a bucket of their own, which may be huge but needs no sorting.
    edges = np.unique(np.sort(samples)[::_SAMPLES_PER_RUN])
    bounds = np.zeros((2 * len(edges) + 2, len(starts)), np.uint16)
    for index, run in enumerate(runs):
        bounds[1:-1:2, index] = run.searchsorted(edges, "left")
        bounds[2:-1:2, index] = run.searchsorted(edges, "right")
        bounds[-1, index] = len(run)
        yield Slice(len(edges), rows[:0], values[:0])
    for bucket in range(len(bounds) - 1):
        firsts = starts + bounds[bucket]
        lengths = starts + bounds[bucket + 1] - firsts
        is_huge_tie = bucket % 2 and lengths.sum() > RUN
        for some in np.arange(len(starts))[:, None] if is_huge_tie else [slice(None)]:
            at = _ranges(firsts[some], lengths[some])
            at = at[values[at].argsort(kind="stable")]
            yield Slice(len(at), rows[at], values[at])


def _ranges(firsts: Ints, lengths: Ints) -> Ints:
    """The ranges of these lengths from these starts, joined."""
    ends = lengths.cumsum()
    joined: Ints = np.arange(ends[-1]) + (firsts - ends + lengths).repeat(lengths)
    return joined

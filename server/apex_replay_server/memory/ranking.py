"""A stable sort that can be paused: no slice of it handles more than some thousands of values.

It is a sample sort. Runs are sorted one by one; regular samples of them give the edges of buckets;
then each bucket is gathered from all the runs and sorted.
"""

from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_proto.arrays import Floats, Ints

RUN = 1 << 14
_SAMPLES_A_RUN = 32


def in_slices(count: int, read: Callable[[Ints], Floats]) -> Iterator[tuple[int, Ints, Floats]]:
    """Sorts the values `read(rows)` of rows 0 to count - 1, reading each once.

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
        step = RUN // _SAMPLES_A_RUN
        samples.append(values[run][start // RUN * 197 % step :: step])
        yield len(own), rows[:0], values[:0]
    if len(starts) <= 1:
        yield count, rows, values
        return

    # Values equal to an edge are a bucket of their own, which may be huge but needs no sorting.
    edges = np.unique(np.sort(np.concatenate(samples))[::_SAMPLES_A_RUN])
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

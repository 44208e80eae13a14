"""Counts a table's priorities and masses exactly, a slice at a time between other calls.

After a pass it rests in proportion to the time that the pass took. So however large the table, and
however many watch, surveys take a fixed small fraction of the shard's time.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.health import bins
from apex_replay_core.keys import STEP, era_of
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_server.table.table import Table

SLICE_ITEMS = 1 << 15
_BETWEEN_SLICES_S = 0.002

# Calls a function on the table's thread after so many seconds.
CallLater = Callable[[float, Callable[[], None]], object]


class _Slice(NamedTuple):
    """The counts of the live items whose keys are in a range."""

    keys: range
    items: Ints  # for each bin of priority
    masses: Floats  # likewise
    squared_mass: float


def in_slices(table: Table) -> Iterator[monitor_pb2.Survey | None]:
    """Yields None after each slice but the last, and then the result.

    The result leaves out the items that have come, or been trimmed, since the first slice.
    """
    stop_key = table.next_key
    slices = [_count(table, range(table.first_key, stop_key))]
    while slices[-1].keys.stop < stop_key:
        yield None
        slices.append(_count(table, range(slices[-1].keys.stop, stop_key)))
    slices = [each for each in slices if each.keys.stop > table.first_key]
    if slices and slices[0].keys.start < table.first_key:  # a trim has taken some of this slice
        slices[0] = _count(table, slices[0].keys)
    yield monitor_pb2.Survey(
        item_bins=bins.sparse(sum((each.items for each in slices), np.zeros(bins.COUNT, np.int64))),
        mass_bins=bins.sparse(sum((each.masses for each in slices), np.zeros(bins.COUNT))),
        squared_mass=sum(each.squared_mass for each in slices),
    )


def _count(table: Table, among: range) -> _Slice:
    """Counts up to SLICE_ITEMS of the oldest items whose keys are in this range."""
    keys, priorities, masses = table.priorities_from(among.start, SLICE_ITEMS)
    count = int(keys.searchsorted(among.stop))
    if count == SLICE_ITEMS:
        among = range(among.start, keys.item(-1) + STEP)
    places = bins.places(priorities[:count])
    masses = masses[:count]
    with np.errstate(over="ignore"):
        squared_mass = float(masses @ masses)
    items = np.bincount(places, minlength=bins.COUNT)
    mass_bins = np.asarray(np.bincount(places, masses, bins.COUNT), np.float64)
    return _Slice(among, items, mass_bins, squared_mass)


class Surveyor:
    """Owns a table's last survey, and the one under way. Only the table's thread uses it."""

    def __init__(self, table: Table, time_fraction: float, call_later: CallLater) -> None:
        self._call_later = call_later
        self._table = table
        self._time_fraction = time_fraction
        self._latest: monitor_pb2.Survey | None = None
        self._pass: Iterator[monitor_pb2.Survey | None] | None = None
        self._era = 0
        self._due_at = 0.0

    def latest(self) -> monitor_pb2.Survey | None:
        """The last result. It starts a pass if one is due, which for a small table ends at once."""
        if (era := era_of(self._table.stats())) != self._era:
            self._era = era
            self._latest = None
            self._pass = None
            self._due_at = 0.0
        if self._pass is None and time.monotonic() >= self._due_at:
            self._pass = in_slices(self._table)
            self._due_at = time.monotonic()
            self._step(self._pass)
        return self._latest

    def _step(self, current: Iterator[monitor_pb2.Survey | None]) -> None:
        if current is not self._pass:
            return
        started_s = time.thread_time()
        result = next(current)
        self._due_at += (time.thread_time() - started_s) / self._time_fraction
        if result is None:
            self._call_later(_BETWEEN_SLICES_S, lambda: self._step(current))
        else:
            self._latest = result
            self._pass = None

"""Counts a table's priorities and masses exactly, a slice at a time between other calls.

After a pass it rests in proportion to the time that the pass took. So however large the table, and
however many watch, surveys take a fixed small fraction of the shard's time.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core.health import bins
from apex_replay_core.keys import STEP, era_of
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_server.table.table import Table

SLICE_ITEMS = 1 << 15
_BETWEEN_SLICES_S = 0.002

# Calls a function on the table's thread after so many seconds.
CallLater = Callable[[float, Callable[[], None]], object]


def in_slices(table: Table) -> Iterator[monitor_pb2.Survey | None]:
    """Yields None after each slice but the last, and then the result."""
    items, masses, squared = np.zeros(bins.COUNT, np.int64), np.zeros(bins.COUNT), 0.0
    key = 0
    stop_key = table.next_key
    while key < stop_key:
        keys, priority, mass = table.priorities_from(key, SLICE_ITEMS)
        places = bins.places(priority)
        items += np.bincount(places, minlength=bins.COUNT)
        masses += np.bincount(places, mass, bins.COUNT)
        with np.errstate(over="ignore"):
            squared += float(mass @ mass)
        key = keys.item(-1) + STEP if len(keys) == SLICE_ITEMS else stop_key
        if key < stop_key:
            yield None
    yield monitor_pb2.Survey(
        item_bins=bins.sparse(items), mass_bins=bins.sparse(masses), squared_mass=squared
    )


class Surveyor:
    """Owns a table's last survey, and the one under way. Only the table's thread uses it."""

    def __init__(self, table: Table, time_fraction: float, call_later: CallLater) -> None:
        self._call_later = call_later
        self._table, self._time_fraction = table, time_fraction
        self._latest: monitor_pb2.Survey | None = None
        self._pass: Iterator[monitor_pb2.Survey | None] | None = None
        self._era = 0
        self._due_at = 0.0

    def latest(self) -> monitor_pb2.Survey | None:
        """The last result. It starts a pass if one is due, which for a small table ends at once."""
        if (era := era_of(self._table.stats())) != self._era:
            self._era, self._latest, self._pass, self._due_at = era, None, None, 0.0
        if self._pass is None and time.monotonic() >= self._due_at:
            self._pass, self._due_at = in_slices(self._table), time.monotonic()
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
            self._latest, self._pass = result, None

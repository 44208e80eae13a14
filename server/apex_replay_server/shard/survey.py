"""Counts a table's priorities and masses exactly, a slice at a time between other calls.

After a pass it rests in proportion to the time that the pass took. So however large the table, and
however many watch, surveys take a fixed small share of the shard's time.
"""

import asyncio
import time
from collections.abc import Iterator

import numpy as np

from apex_replay_proto.keys import era_of
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_server.measures import bins
from apex_replay_server.memory.table import Table

SLICE_ITEMS = 1 << 15
_BETWEEN_SLICES_S = 0.002


def in_slices(table: Table) -> Iterator[monitor_pb2.Survey | None]:
    """Yields None after each slice but the last, and then the result."""
    items, masses, squared = np.zeros(bins.COUNT, np.int64), np.zeros(bins.COUNT), 0.0
    # Newest first, since trims take the oldest.
    stop = table.live.stop
    while stop - 1 in table.live:
        priority, mass = table.leaves_before(stop, SLICE_ITEMS)
        places = bins.places(priority)
        items += np.bincount(places, minlength=bins.COUNT)
        masses += np.bincount(places, mass, bins.COUNT)
        with np.errstate(over="ignore"):
            squared += float(mass @ mass)
        stop -= len(mass)
        if stop - 1 in table.live:
            yield None
    yield monitor_pb2.Survey(
        item_bins=bins.sparse(items), mass_bins=bins.sparse(masses), squared_mass=squared
    )


class Surveyor:
    def __init__(self, table: Table, share_of_time: float) -> None:
        self._table, self._share_of_time = table, share_of_time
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
        self._due_at += (time.thread_time() - started_s) / self._share_of_time
        if result is None:
            asyncio.get_running_loop().call_later(_BETWEEN_SLICES_S, self._step, current)
        else:
            self._latest, self._pass = result, None

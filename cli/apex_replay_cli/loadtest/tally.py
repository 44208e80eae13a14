"""What the load test's processes count, in memory that they share with their parent."""

import ctypes
import multiprocessing

import numpy as np
from numpy.typing import ArrayLike

from apex_replay_proto.arrays import Ints

# Waits are counted in bins 2% wide, from 0.1 us to 1000 s.
_BIN_EDGES_S = np.geomspace(1e-7, 1e3, 1164)
_ITEMS, _WRONG, _IS_READY, _BINS = range(4)


class Tally:
    """A row of counters for each process, which only that process writes."""

    def __init__(self, processes: int) -> None:
        self._shape = (processes, _BINS + len(_BIN_EDGES_S) + 1)
        self._memory = multiprocessing.RawArray(ctypes.c_int64, processes * self._shape[1])

    @property
    def _rows(self) -> Ints:
        return np.frombuffer(memoryview(self._memory), np.int64).reshape(self._shape)

    @property
    def items(self) -> int:
        return int(self._rows[:, _ITEMS].sum())

    @property
    def wrong_items(self) -> int:
        return int(self._rows[:, _WRONG].sum())

    @property
    def is_ready(self) -> bool:
        return bool(self._rows[:, _IS_READY].all())

    def set_ready(self, process: int) -> None:
        self._rows[process, _IS_READY] = 1

    def add(self, process: int, items: int, waits_s: ArrayLike, wrong_items: int = 0) -> None:
        row = self._rows[process]
        row[_ITEMS] += items
        row[_WRONG] += wrong_items
        row[_BINS:] += np.bincount(_BIN_EDGES_S.searchsorted(waits_s), minlength=len(row) - _BINS)

    def wait_percentiles_s(self) -> dict[str, float] | None:
        """The upper edges of the bins that they fall in."""
        running = self._rows[:, _BINS:].sum(axis=0).cumsum()
        if not running[-1]:
            return None
        shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
        bins = running.searchsorted([share * running[-1] for share in shares.values()])
        return dict(zip(shares, _BIN_EDGES_S.take(bins, mode="clip").tolist(), strict=True))

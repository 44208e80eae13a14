"""What the load test's processes share, in files that all of them map."""

import time
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Waits are counted in bins 2% wide, from 0.1 us to 1000 s.
_BIN_EDGES_S = np.geomspace(1e-7, 1e3, 1164)
_ITEMS, _WRONG, _PHASE, _BINS = range(4)
_STARTING, _READY, _RUNNING, _OVER = range(4)


class Tally:
    """A row for each process of one role: its counts, and its phase, by which it is steered.

    It owns a mapped file that the processes share with no lock.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = str(path)
        self._rows: NDArray[np.int64] = np.asarray(np.load(path, mmap_mode="r+"))

    @classmethod
    def create(cls, path: Path, processes: int) -> "Tally":
        np.save(path, np.zeros((processes, _BINS + len(_BIN_EDGES_S) + 1), np.int64))
        return cls(path)

    @property
    def items(self) -> int:
        return int(self._rows[:, _ITEMS].sum())

    @property
    def wrong_items(self) -> int:
        return int(self._rows[:, _WRONG].sum())

    @property
    def is_ready(self) -> bool:
        return bool((self._rows[:, _PHASE] == _READY).all())

    def start(self) -> None:
        self._rows[:, _PHASE] = _RUNNING

    def stop(self) -> None:
        self._rows[:, _PHASE] = _OVER

    def wait_for_start(self, process: int) -> None:
        self._rows[process, _PHASE] = _READY
        while self._rows[process, _PHASE] == _READY:
            time.sleep(0.005)

    def is_running(self, process: int) -> bool:
        return bool(self._rows[process, _PHASE] == _RUNNING)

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

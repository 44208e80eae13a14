"""The cases in which items leave by priority or by use. An item is 48 bytes, and has its number."""

import time

import numpy as np

from .case import BATCH_SIZE, Case

ROW_BYTES = 48
# Of the table: what is drawn, and then put back, in one go.
_DRAINED = 0.1


class Rows:
    """Priorities rise by their own spread in a turnover, so the lowest lie all over the table."""

    def __init__(self, table_items: int) -> None:
        self.made = 0
        self._table_items = table_items
        self._rng = np.random.default_rng(0)

    def next(self, count: int, is_rising: bool) -> tuple[np.ndarray, np.ndarray]:
        """Their numbers and priorities."""
        numbers = np.arange(self.made, self.made + count)
        self.made += count
        return numbers, 0.01 + self._rng.random(count) + is_rising * numbers / self._table_items


class Drained(Case):
    """Draws are timed while they drain the table a little. Filling it again is not."""

    def refill(self) -> None:
        raise NotImplementedError

    def drain(self) -> tuple[int, float]:
        started_at = time.perf_counter()
        batches = int(min(self.job.items, 1_000_000) * _DRAINED) // BATCH_SIZE
        for _ in range(batches):
            self.step()
        self.settle()
        took_s = time.perf_counter() - started_at
        self.refill()
        return batches, took_s

    def wear_in(self) -> None:
        """Draws as many items as the table has, so that they have their usual counts of uses."""
        drawn = 0
        while drawn < self.job.items:
            drawn += self.drain()[0] * BATCH_SIZE

    def run(self, seconds: float) -> tuple[int, float]:
        ends_at, turns = time.perf_counter() + seconds, [self.drain()]
        while time.perf_counter() < ends_at:
            turns.append(self.drain())
        return sum(batches for batches, _ in turns), sum(took_s for _, took_s in turns)

"""Items a second, for items that arrive in bursts.

An actor with images sends a block every second or two. A window with fixed ends would hold now one
block more and now one fewer, so the rate is measured from one arrival to another.
"""

import itertools
from collections import deque

WINDOW_S = 10.0
_SLOTS_PER_S = 4


class Rate:
    """Owns the recent arrivals of inserts or of draws. Only the table's thread uses it.

    Times are seconds on one monotonic clock.
    """

    def __init__(self, now_s: float) -> None:
        self._started_at = now_s
        self._total = 0
        # The time and the running total at the last arrival of each slot that had one. There is
        # room for the window, and for the arrival before it.
        self._arrivals = deque[tuple[float, int]](maxlen=int(WINDOW_S * _SLOTS_PER_S) + 2)

    def note(self, items: int, now_s: float) -> None:
        arrivals = self._arrivals
        self._total += items
        if arrivals and int(arrivals[-1][0] * _SLOTS_PER_S) == int(now_s * _SLOTS_PER_S):
            arrivals.pop()
        arrivals.append((now_s, self._total))

    def since_s(self, now_s: float) -> float | None:
        """The time since the last arrival, if there was one."""
        return now_s - self._arrivals[-1][0] if self._arrivals else None

    def per_s(self, now_s: float) -> float:
        """The mean over about WINDOW_S. It is 0 exactly if nothing arrived in that time."""
        times = [at for at, _ in self._arrivals if at > now_s - WINDOW_S]
        if not times:
            return 0.0
        if len(times) == len(self._arrivals):
            return self._total / min(max(now_s - self._started_at, 1.0), WINDOW_S)
        start, before = self._arrivals[-len(times) - 1]
        items = self._total - before
        longest_gap_s = max(b - a for a, b in itertools.pairwise([start, *times]))
        if longest_gap_s > WINDOW_S:  # the first arrival ended a pause
            return items / WINDOW_S
        # The time since the last arrival counts only as far as the next one is overdue.
        return items / (max(times[-1], now_s - longest_gap_s) - start)

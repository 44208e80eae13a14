"""Which of the writers that the ratio holds has waited longest. No I/O.

A held writer asks ever more rarely. Left at that, one that had just got on would take all the room
that learners make, for as long as it liked.
"""

import math

# Held writers ask at least twice a second, so one that is silent for this long has gone.
_FORGOTTEN_S = 1.0


class WriterFairness:
    def __init__(self) -> None:
        self._first, self._since_s, self._heard_s = 0, math.inf, -math.inf

    def must_yield(self, writer: int, waited_s: float, now_s: float) -> bool:
        """Hears a writer ask, and says whether another has waited longer."""
        has_gone, since_s = now_s > self._heard_s + _FORGOTTEN_S, now_s - waited_s
        if writer != self._first and not has_gone and not since_s < self._since_s:
            return True
        self._first, self._since_s = writer, since_s
        self._heard_s = now_s if waited_s > 0 else -math.inf
        return False

    def got_on(self, writer: int) -> None:
        if writer == self._first:
            self._heard_s = -math.inf

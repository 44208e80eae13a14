"""Which of the writers that the ratio holds has waited longest. No I/O.

A writer that is held asks less and less often. So without this, a writer that had just inserted,
and asks often, would take all the room that learners make.
"""

import math

# Held writers ask at least twice a second, so one that is silent for this long has gone.
_FORGOTTEN_S = 1.0


class WriterFairness:
    """Owns the id of the writer that has waited longest. Only the table's thread uses it."""

    def __init__(self) -> None:
        self._first = 0
        self._since_s = math.inf
        self._heard_s = -math.inf

    def must_yield(self, writer: int, waited_s: float, now_s: float) -> bool:
        """Notes that a writer has asked. Returns True if another has waited longer."""
        has_gone = now_s > self._heard_s + _FORGOTTEN_S
        since_s = now_s - waited_s
        if writer != self._first and not has_gone and not since_s < self._since_s:
            return True
        self._first = writer
        self._since_s = since_s
        self._heard_s = now_s if waited_s > 0 else -math.inf
        return False

    def got_on(self, writer: int) -> None:
        self.note_insert(writer)

    def note_insert(self, writer: int) -> None:
        """A writer that has sent an insert is no longer held."""
        if writer == self._first:
            self._heard_s = -math.inf

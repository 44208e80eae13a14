"""Lets one thread add an actor's steps with no lock, which would take a third of each `add`.

The fast path in C holds the GIL from its look at the permit until the step is in the log. So it is
enough to withdraw the permit before any other use of the log.
"""

import numpy as np

_THREAD, _SEAL_AT = range(2)


class Permit:
    """Owns the cells that the fast path reads. Any thread may withdraw it, with no lock."""

    def __init__(self) -> None:
        # The thread that may add, or 0; and the number of fresh steps at which it must stop.
        self.cells = np.zeros(2, np.uint64).data

    def grant(self, thread: int, seal_at: int) -> None:
        self.cells[_SEAL_AT] = seal_at
        self.cells[_THREAD] = thread

    def withdraw(self) -> None:
        self.cells[_THREAD] = 0

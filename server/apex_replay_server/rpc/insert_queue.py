"""Lets inserts through one at a time, with a turn for every other call between each two.

The event loop runs all that is ready before it looks for more. Without this, each step of a
learner's call would wait for an insert from every actor.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

WAITING_BYTES = 64 << 20


class InsertQueue:
    """Owns the order of waiting inserts, and their bytes. Only the event loop uses it."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        # By table, since the inserts of a full queue wait for long.
        self._bytes: Counter[object] = Counter()

    def is_full(self, table: object) -> bool:
        return self._bytes[table] > WAITING_BYTES

    @contextlib.contextmanager
    def counting(self, table: object, size_bytes: int) -> Iterator[None]:
        """Counts an insert's bytes as waiting until the `with` block ends."""
        self._bytes[table] += size_bytes
        try:
            yield
        finally:
            self._bytes[table] -= size_bytes

    async def wait_for_turn(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)

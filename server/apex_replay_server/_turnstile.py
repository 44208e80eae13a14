"""Lets inserts through one at a time, with a turn for every other call between each two.

The event loop runs all that is ready before it looks for more. Without this, each step of a
learner's call would wait for an insert from every actor.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

WAITING_BYTES = 64 << 20


class Turnstile:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._bytes = 0

    @property
    def is_crowded(self) -> bool:
        return self._bytes > WAITING_BYTES

    @contextlib.asynccontextmanager
    async def passing(self, size_bytes: int) -> AsyncIterator[None]:
        """The bytes count until the end of the block."""
        self._bytes += size_bytes
        try:
            async with self._turn:
                await asyncio.sleep(0)
            yield
        finally:
            self._bytes -= size_bytes

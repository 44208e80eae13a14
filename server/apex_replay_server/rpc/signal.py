"""Waiting, on the event loop, for something to become true."""

import asyncio
import contextlib
from collections.abc import Callable


class Signal:
    """Owns the event that waiters sleep on. Only the event loop uses it."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[], bool], timeout_s: float) -> bool:
        """Checks `holds` after each announcement. Returns False if the time runs out."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not holds():
                    await self._changed.wait()
        return holds()

"""Waiting, on the shard's one thread, for something to become true."""

import asyncio
import contextlib
from collections.abc import Callable


class Signal:
    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[], bool], timeout_s: float) -> bool:
        """Whether it holds on return. It is looked at again after each announcement."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not holds():
                    await self._changed.wait()
        return holds()

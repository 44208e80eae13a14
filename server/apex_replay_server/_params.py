"""A table's latest params, and the wait for newer ones."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from apex_replay_proto.v1 import replay_pb2 as pb


class Params(NamedTuple):
    version: int
    nest: pb.Node
    chunks: list[bytes]


class ParamsBoard:
    def __init__(self) -> None:
        self.latest = Params(0, pb.Node(), [])
        self._changed = asyncio.Event()

    def publish(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        version = max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)
        self.latest = Params(version, nest, chunks)
        self._changed.set()
        self._changed = asyncio.Event()
        return version

    async def newer_than(self, version: int, wait_s: float) -> Params | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while self.latest.version <= version:
                    await self._changed.wait()
        return self.latest if self.latest.version > version else None

"""A table's latest params, and the wait for newer ones."""

import time
from typing import NamedTuple

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.storage.signal import Signal


class Params(NamedTuple):
    version: int
    nest: pb.Node
    chunks: list[bytes]

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.chunks))


class ParamsBoard:
    def __init__(self) -> None:
        self.latest = Params(0, pb.Node(), [])
        self._published = Signal()

    def publish(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        version = max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)
        self.latest = Params(version, nest, chunks)
        self._published.announce()
        return version

    async def newer_than(self, version: int, wait_s: float) -> Params | None:
        is_newer = await self._published.until(lambda: self.latest.version > version, wait_s)
        return self.latest if is_newer else None

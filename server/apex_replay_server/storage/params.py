"""A table's latest params."""

import time
from typing import NamedTuple

from apex_replay_proto.v1 import replay_pb2 as pb


class Params(NamedTuple):
    version: int
    nest: pb.Node
    chunks: list[bytes]

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.chunks))


class ParamsStore:
    """Owns the latest params, which are replaced and never changed. The table's thread uses it."""

    def __init__(self) -> None:
        self.latest = Params(0, pb.Node(), [])

    def publish(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        version = max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)
        self.latest = Params(version, nest, chunks)
        return version

"""A table's latest params."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from apex_replay_proto.v1 import replay_pb2 as pb


class Params(NamedTuple):
    version: int
    nest: pb.Node
    chunks: list[bytes]

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.chunks))

    def responses(self) -> Iterator[pb.FetchParamsResponse]:
        """One for each chunk. The first has the version and the nest."""
        for index, chunk in enumerate(self.chunks):
            head: dict[str, Any] = {} if index else {"version": self.version, "nest": self.nest}
            yield pb.FetchParamsResponse(chunk=chunk, **head)


class ParamsStore:
    """Owns the latest params, which are replaced and never changed. The table's thread uses it."""

    def __init__(self) -> None:
        self.latest = Params(0, pb.Node(), [])

    def publish(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        version = max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)
        self.latest = Params(version, nest, chunks)
        return version

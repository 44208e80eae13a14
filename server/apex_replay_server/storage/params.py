"""A table's latest params."""

import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from apex_replay_proto.v1 import replay_pb2 as pb


@dataclass(frozen=True, eq=False)
class Params:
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
        self.arriving_bytes = 0
        self._latest_bytes = 0
        # The sizes of earlier versions, for as long as a fetch or a save still reads them.
        self._earlier = weakref.WeakKeyDictionary[Params, int]()

    @property
    def held_bytes(self) -> int:
        """Their memory, always with room for the next version to arrive."""
        others = self.arriving_bytes + (sum(self._earlier.values()) if self._earlier else 0)
        return self._latest_bytes + max(others, self._latest_bytes)

    def publish(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        version = max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)
        self.replace(Params(version, nest, chunks))
        return version

    def replace(self, params: Params) -> None:
        self._earlier[self.latest] = self._latest_bytes
        self.latest, self._latest_bytes = params, params.size_bytes

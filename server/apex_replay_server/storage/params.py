"""A table's params as a shard keeps them: one buffer for each version, which never changes."""

import itertools
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from apex_replay_core import limits
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


def size_of(nest: pb.Node) -> int:
    """The bytes of the arrays of params with this nest, which it checks."""
    size_bytes = sum(array.size_bytes for array in params_nest(nest).fields())
    if size_bytes > limits.PARAMS_BYTES:
        raise InvalidInput(
            f"params have {size_bytes:,} bytes; the limit is {limits.PARAMS_BYTES:,}"
        )
    return size_bytes


@dataclass(frozen=True, eq=False)
class StoredParams:
    """One version of a table's params, or the mark that a clear has left in their place.

    The mark has a version too, by which a learner sees that its params were not merely lost.
    """

    version: int
    nest: pb.Node
    data: memoryview  # the bytes of the arrays, back to back
    step: int | None = None
    is_cleared: bool = False
    shared: pb.ShareResponse | None = None  # where clients on this machine can read `data`

    @classmethod
    def cleared(cls, version: int) -> "StoredParams":
        return cls(version, pb.Node(kind=pb.Node.NONE), memoryview(b""), is_cleared=True)

    @classmethod
    def from_responses(
        cls, first: pb.FetchParamsResponse, rest: Iterable[pb.FetchParamsResponse]
    ) -> "StoredParams":
        """The inverse of `responses`. It holds one of them at a time."""
        if not 0 < first.version < 2**63:
            raise InvalidInput("its version is out of range")
        data = np.empty(size_of(first.nest), np.uint8).data
        filled = 0
        for chunk in itertools.chain([first.chunk], (part.chunk for part in rest)):
            start, filled = filled, filled + len(chunk)
            if filled <= len(data):
                data[start:filled] = chunk
        if filled != len(data):
            raise InvalidInput("it lacks some of its arrays' bytes")
        step = first.step if first.HasField("step") else None
        return cls(first.version, first.nest, data, step, first.is_cleared)

    @property
    def size_bytes(self) -> int:
        return len(self.data)

    def head(self) -> pb.FetchParamsResponse:
        """All but the bytes."""
        return pb.FetchParamsResponse(
            version=self.version, nest=self.nest, step=self.step, is_cleared=self.is_cleared
        )

    def parts(self) -> Iterator[tuple[memoryview, pb.FetchParamsResponse]]:
        """Each response's chunk, and the rest of it. Before any publish, there are none."""
        size = limits.CHUNK_BYTES
        if self.version:
            yield self.data[:size], self.head()
        for start in range(size, len(self.data), size):
            yield self.data[start : start + size], pb.FetchParamsResponse()

    def responses(self) -> Iterator[pb.FetchParamsResponse]:
        for chunk, response in self.parts():
            response.chunk = bytes(chunk)
            yield response


def latest_of(stored: Iterable[StoredParams | None]) -> StoredParams | None:
    """Of each shard's params, the ones that an actor would fetch."""
    found = [params for params in stored if params]
    return max(found, key=lambda params: (not params.is_cleared, params.version), default=None)


def restored(params: StoredParams | None, began_at: float) -> StoredParams:
    """A snapshot's params, as if they had been published when its restore began.

    Actors that are still running then take them in place of any from after the snapshot, and a
    learner that is still running does not publish those again.
    """
    version = int(began_at * 1e6)
    if params is None:
        return StoredParams.cleared(version)
    return replace(params, version=max(version, params.version + 1))


class ParamsStore:
    """Owns the latest params, which are replaced and never changed. The table's thread uses it."""

    def __init__(self) -> None:
        self.latest = StoredParams(0, pb.Node(), memoryview(b""))
        # As in Stats: one is the version of `latest`, and the other is 0.
        self.version = 0
        self.cleared_version = 0
        self.arriving_bytes = 0
        self._latest_bytes = 0
        # The sizes of earlier versions, for as long as a fetch or a save still reads them.
        self._earlier = weakref.WeakKeyDictionary[StoredParams, int]()
        self._saved = weakref.ref(self.latest)

    @property
    def held_bytes(self) -> int:
        """The memory of the params, always with room for the next version to arrive."""
        others = self.arriving_bytes + (sum(self._earlier.values()) if self._earlier else 0)
        return self._latest_bytes + max(others, self._latest_bytes)

    @property
    def is_saving_earlier(self) -> bool:
        """Whether the version that a save took has been replaced, but is still in memory."""
        return self._saved() not in (None, self.latest)

    def for_saving(self) -> StoredParams:
        self._saved = weakref.ref(self.latest)
        return self.latest

    def next_version(self, above_version: int) -> int:
        # The clock makes versions rise across restarts, with nothing stored.
        return max(time.time_ns() // 1000, self.latest.version + 1, above_version + 1)

    def replace(self, params: StoredParams) -> None:
        self._earlier[self.latest] = self._latest_bytes
        self.latest = params
        self._latest_bytes = params.size_bytes
        self.version = 0 if params.is_cleared else params.version
        self.cleared_version = params.version if params.is_cleared else 0

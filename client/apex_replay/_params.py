"""Params, which a learner publishes and actors fetch, and how they are packed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._guard import Holder
from apex_replay._values.convert import whole_option
from apex_replay._values.nests import flatten
from apex_replay._values.tensors import map_arrays, torch_mover
from apex_replay_core import limits
from apex_replay_core.arrays import Array, Buffer, Bytes
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

MAX_NUMBER = 2**63 - 1  # of a version or a step


@dataclass(frozen=True, eq=False)
class Params:
    """Published params.

    Attributes:
        version: higher for later params, also across restarts. Versions are not consecutive.
            Params that a snapshot restores get a new one.
        data: the nest as it was published, with NumPy arrays in place of tensors and numbers.
        step: the number that their publisher gave them, if any.
    """

    version: int
    data: Any = field(repr=False)
    step: int | None = None

    def to(self, device: Any) -> "Params":
        """These params as PyTorch tensors: `network.load_state_dict(params.to("cpu").data)`."""
        return replace(self, data=map_arrays(torch_mover(device, False), self.data))


class PackedParams(NamedTuple):
    """A user's params, checked. Until they are `copied`, their bytes may be the user's memory."""

    nest: pb.Node
    pieces: list[Bytes]  # joined, they are the bytes of the arrays
    step: int | None

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.pieces))

    def copied(self) -> "PackedParams":
        """With one piece, which nothing else refers to."""
        return self._replace(pieces=[np.concatenate([np.empty(0, np.uint8), *self.pieces])])


class ParamsChannel(Holder, Protocol):
    """Carries params to and from a backend's table. Any thread may use it."""

    def publish_now(self, packed: PackedParams, deadline: Deadline) -> int:
        """Waits until they are stored, and returns their version. It keeps none of the pieces."""

    def publish(self, packed: PackedParams) -> None:
        """Copies them, and never waits for a service. They replace any that are still unsent."""

    def flush(self, deadline: Deadline) -> None:
        """Waits until the params of the last `publish` are stored."""

    def forget(self, cleared_version: int) -> None:
        """Drops the params that it keeps, if a clear has removed them from the table."""

    def fetch(self, newer_than: int, deadline: Deadline) -> Params | None:
        """The latest params, if their version is above that."""

    def poll(self) -> Params | None:
        """The latest params, unless an earlier poll has returned them. It never waits."""

    def wait_for_news(self, deadline: Deadline) -> None:
        """Waits until `poll` has something to return, or the guard has a failure."""


def pack(params: Any, step: Any) -> PackedParams:
    if step is not None:
        step = whole_option("step", step, 0, MAX_NUMBER)
    nest, arrays = flatten(params, ("params",), "params")
    size = sum(array.nbytes for array in arrays)
    if size > limits.PARAMS_BYTES:
        raise InvalidInput(f"params have {size:,} bytes; the limit is {limits.PARAMS_BYTES:,}")
    node = nest.to_proto()
    params_nest(node)  # the shard's check, but at once
    return PackedParams(node, [_bytes_of(np.ascontiguousarray(each)) for each in arrays], step)


def unpack(head: pb.FetchParamsResponse, fill: Callable[[Bytes], object]) -> Params:
    """Params in new arrays. `fill` is given the memory of each in turn, and writes its bytes."""
    nest = params_nest(head.nest)
    arrays = [np.empty(field.shape, field.dtype) for field in nest.fields()]
    for array in arrays:
        fill(_bytes_of(array))
    step = head.step if head.HasField("step") else None
    return Params(head.version, nest.build(iter(arrays)), step)


def _bytes_of(array: Array) -> Bytes:
    return array.reshape(-1).view(np.uint8)


class ChunkReader:
    """Owns a position in some chunks of bytes. One thread uses it."""

    def __init__(self, chunks: Iterable[Buffer | Bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = np.empty(0, np.uint8)

    def fill(self, space: Bytes) -> None:
        while len(space):
            if not len(self._rest):
                if (chunk := next(self._chunks, None)) is None:
                    raise Unavailable("the shard ended its answer before the last chunk")
                self._rest = np.frombuffer(chunk, np.uint8)
            size = min(len(space), len(self._rest))
            space[:size] = self._rest[:size]  # NumPy copies with the GIL released
            space = space[size:]
            self._rest = self._rest[size:]


def latest_version(stats: Iterable[pb.Stats]) -> int:
    """Of these shards' params, or of a clear that has removed them."""
    return max(max(each.params_version, each.params_cleared_version) for each in stats)


def no_params_yet(table: str, known_version: int) -> ReplayTimeout:
    what = "newer params" if known_version else "params"
    return ReplayTimeout(f"waiting for a learner to publish {what} to table {table!r}")

"""Params, which a learner publishes and actors fetch, and how they are packed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._guard import Holder
from apex_replay._values.nests import flatten
from apex_replay._values.tensors import map_arrays, torch_mover
from apex_replay_core import limits
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


@dataclass(frozen=True, eq=False)
class Params:
    """Published params.

    Attributes:
        version: higher for later params, also across restarts. Versions are not consecutive.
        data: the nest as it was published, with NumPy arrays in place of tensors and numbers.
    """

    version: int
    data: Any = field(repr=False)

    def to(self, device: Any) -> "Params":
        """These params as PyTorch tensors: `network.load_state_dict(params.to("cpu").data)`."""
        return Params(self.version, map_arrays(torch_mover(device, False), self.data))


class PackedParams(NamedTuple):
    """A checked copy of a user's params."""

    nest: pb.Node
    data: bytes


class ParamsChannel(Holder, Protocol):
    """Carries params to and from a backend's table. Any thread may use it."""

    def publish_now(self, packed: PackedParams, deadline: Deadline) -> int:
        """Waits until they are stored, and returns their version."""

    def publish(self, packed: PackedParams) -> None:
        """Never waits for a service. If earlier params are still unsent, these replace them."""

    def flush(self, deadline: Deadline) -> None:
        """Waits until the params of the last `publish` are stored."""

    def fetch(self, deadline: Deadline) -> Params | None:
        """The latest params, if there are any."""

    def poll(self) -> Params | None:
        """The latest params, unless an earlier poll has returned them. It never waits."""

    def wait_for_news(self, deadline: Deadline) -> None:
        """Waits until `poll` has something to return, or the guard has a failure."""


def pack(params: Any) -> PackedParams:
    nest, arrays = flatten(params, ("params",), "params")
    size = sum(array.nbytes for array in arrays)
    if size > limits.PARAMS_BYTES:
        raise InvalidInput(f"params have {size:,} bytes; the limit is {limits.PARAMS_BYTES:,}")
    node = nest.to_proto()
    params_nest(node)  # the shard's check, but at once
    data = b"".join(np.ascontiguousarray(array).reshape(-1).data for array in arrays)
    return PackedParams(node, data)


def unpack(responses: Iterator[pb.FetchParamsResponse]) -> Params | None:
    """None if the shard had no newer params to send."""
    if (first := next(responses, None)) is None:
        return None
    nest = params_nest(first.nest)
    arrays = [np.empty(field.shape, field.dtype) for field in nest.fields()]
    chunk = memoryview(first.chunk)
    for array in arrays:
        space = array.reshape(-1).view(np.uint8).data
        while len(space):
            if not chunk:
                if (response := next(responses, None)) is None:
                    raise Unavailable("the shard ended its answer before the last chunk")
                chunk = memoryview(response.chunk)
            size = min(len(space), len(chunk))
            space[:size] = chunk[:size]
            space = space[size:]
            chunk = chunk[size:]
    return Params(first.version, nest.build(iter(arrays)))


def no_params_yet(table: str, known_version: int) -> ReplayTimeout:
    what = "newer params" if known_version else "params"
    return ReplayTimeout(f"waiting for a learner to publish {what} to table {table!r}")

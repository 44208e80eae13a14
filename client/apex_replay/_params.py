"""Params: a learner's nest of arrays, on its way to the actors."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Link
from apex_replay._flow.deadlines import Condition, Deadline, start_thread
from apex_replay._inputs.nests import flatten
from apex_replay._inputs.tensors import map_arrays, torch_mover
from apex_replay_proto import limits
from apex_replay_proto.codec.schema import nest_from_proto
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# One request waits this long for news before the watcher looks at the other shards again.
_WATCH_S = 5.0
# How often a publisher looks whether its params have gone with their shard.
_KEEP_S = 0.5
_MIN_REFETCH_S, _MAX_REFETCH_S = 0.02, 10.0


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


class _Packed(NamedTuple):
    nest: pb.Node
    data: bytes


def _pack(params: Any) -> _Packed:
    nest, arrays = flatten(params, ("params",), as_params=True)
    size = sum(array.nbytes for array in arrays)
    if size > limits.PARAMS_BYTES:
        raise InvalidInput(f"params have {size:,} bytes; the limit is {limits.PARAMS_BYTES:,}")
    node = nest.to_proto()
    nest_from_proto(node, ("params",), limits.PARAMS_NODES)  # the shard's check, but at once
    return _Packed(node, b"".join(np.ascontiguousarray(array).reshape(-1).data for array in arrays))


def _fetch(
    cluster: Cluster, link: Link, newer_than: int, wait_s: float, deadline: Deadline
) -> Params | None:
    request = pb.FetchParamsRequest(table=cluster.table, newer_than=newer_than, wait_s=wait_s)
    call = link.start("FetchParams", request, deadline.for_grpc())
    try:
        if (first := next(call, None)) is None:
            return None
        nest = nest_from_proto(first.nest, ("params",), limits.PARAMS_NODES)
        arrays, chunk = [], memoryview(first.chunk)
        for _, dtype, shape in nest.fields():
            arrays.append(np.empty(shape, dtype))
            space = arrays[-1].reshape(-1).view(np.uint8).data
            while len(space):
                chunk = chunk or memoryview(next(call).chunk)
                size = min(len(space), len(chunk))
                space[:size] = chunk[:size]
                space, chunk = space[size:], chunk[size:]
        return Params(first.version, nest.build(iter(arrays)))
    except StopIteration:
        raise Unavailable("the shard ended its answer before the last chunk") from None
    finally:
        call.cancel()


def _best_shard(cluster: Cluster, deadline: Deadline) -> Link:
    """The one with the latest params; or else the lowest, where the next will be published."""
    return max(cluster.describe_live(deadline), key=lambda link: link.stats.params_version)


def fetch_latest(cluster: Cluster, deadline: Deadline) -> Params | None:
    while True:
        link = _best_shard(cluster, deadline)
        try:
            return _fetch(cluster, link, 0, 0, deadline)
        except Unavailable as error:
            cluster.mark_down(link, error)


class Publisher:
    """Sends the latest params in the background."""

    def __init__(self, cluster: Cluster, on_failure: Callable[[Exception], None]) -> None:
        self._cluster, self._on_failure = cluster, on_failure
        self._changed = Condition()
        self._unsent: _Packed | None = None
        self._sent: tuple[_Packed, Link, int] | None = None  # and to which run of which shard
        self._thread: threading.Thread | None = None

    def publish(self, params: Any) -> None:
        packed = _pack(params)
        with self._changed:
            self._unsent = packed
            self._thread = self._thread or start_thread("publish", self._run)
            self._changed.notify_all()

    def flush(self, deadline: Deadline) -> None:
        self._cluster.wait(self._changed, lambda: self._unsent is None, self._obstacle, deadline)

    def stop(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _obstacle(self) -> ReplayError:
        if self._cluster.live():
            return ReplayTimeout("waiting for the service to take the published params")
        return self._cluster.obstacle()

    def _run(self) -> None:
        while not self._cluster.is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._cluster.is_closed, _KEEP_S)
                packed = self._unsent = self._unsent or self._lost()
            if packed is None:
                continue
            try:
                if not self._send(packed):
                    continue
            except Exception as error:
                self._on_failure(error)
            with self._changed:
                if self._unsent is packed:
                    self._unsent = None
                self._changed.notify_all()

    def _send(self, packed: _Packed) -> bool:
        cluster, deadline = self._cluster, Deadline(None)
        links = cluster.describe_live(deadline)

        def requests() -> Iterator[pb.PublishParamsRequest]:
            yield pb.PublishParamsRequest(
                chunk=packed.data[: limits.CHUNK_BYTES],
                table=cluster.table,
                nest=packed.nest,
                above_version=max(link.stats.params_version for link in cluster.links),
            )
            for start in range(limits.CHUNK_BYTES, len(packed.data), limits.CHUNK_BYTES):
                chunk = packed.data[start : start + limits.CHUNK_BYTES]
                yield pb.PublishParamsRequest(chunk=chunk)

        if not cluster.call_each("PublishParams", {links[0]: requests()}, deadline):
            return False
        self._sent = (packed, links[0], links[0].stats.instance_id)
        return True

    def _lost(self) -> _Packed | None:
        """The params last sent, if their shard has gone since and another can take them."""
        if self._sent is None or not self._cluster.live():
            return None
        packed, link, instance_id = self._sent
        if link.is_up and link.stats.instance_id == instance_id:
            return None
        self._sent = None
        return packed


class Watcher:
    """Keeps the latest params at hand, from the first time that they are asked for."""

    def __init__(self, cluster: Cluster, on_failure: Callable[[Exception], None]) -> None:
        self._cluster, self._on_failure = cluster, on_failure
        self._changed = Condition()
        self._untaken: Params | None = None
        self._version = 0
        self._polled_at = 0.0
        self._is_running = False

    def poll(self) -> Params | None:
        self._polled_at = time.monotonic()
        if self._untaken is None and self._is_running:
            return None
        with self._changed:
            if not self._is_running:
                self._is_running = True
                start_thread("params", self._run)
            params, self._untaken = self._untaken, None
            if params:
                self._cluster.sender.params_version = params.version
            self._changed.notify_all()
            return params

    def has_news(self) -> bool:
        return self._untaken is not None

    def wait(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        """`is_done` is asked again whenever params have come."""
        self._cluster.wait(self._changed, is_done, self._obstacle, deadline)

    def stop(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _obstacle(self) -> ReplayError:
        if not self._cluster.live():
            return self._cluster.obstacle()
        what = "newer params" if self._version else "params"
        return ReplayTimeout(
            f"waiting for a learner to publish {what} to table {self._cluster.table!r}"
        )

    def _run(self) -> None:
        link = None
        try:
            while not self._cluster.is_closed:
                link = self._watch(link or _best_shard(self._cluster, Deadline(None)))
        except Exception as error:
            self._on_failure(error)
        finally:
            self._is_running = False

    def _watch(self, link: Link) -> Link | None:
        """Waits for news on one shard. Returns the shard if it had any."""
        try:
            params = _fetch(self._cluster, link, self._version, _WATCH_S, Deadline(None))
        except Unavailable as error:
            self._cluster.mark_down(link, error)
            return None
        if params is None:
            return None
        with self._changed:
            self._untaken, self._version = params, params.version
            self._changed.notify_all()
            # Untaken params are replaced ever more rarely, so an actor that polls seldom gets
            # fresh ones without downloading every version.
            idle_s = time.monotonic() - self._polled_at
            self._changed.wait_for(
                lambda: self._untaken is None or self._cluster.is_closed,
                min(max(idle_s / 2, _MIN_REFETCH_S), _MAX_REFETCH_S),
            )
        return link

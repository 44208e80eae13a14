"""Sends a learner's latest params in the background."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.waits import Condition, deadline_in, start_thread
from apex_replay._values.nests import flatten
from apex_replay_core import limits
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

# How often a publisher looks whether its params have gone with their shard.
_KEEP_S = 0.5


class _Packed(NamedTuple):
    nest: pb.Node
    data: bytes


def pack(params: Any) -> _Packed:
    nest, arrays = flatten(params, ("params",), "params")
    size = sum(array.nbytes for array in arrays)
    if size > limits.PARAMS_BYTES:
        raise InvalidInput(f"params have {size:,} bytes; the limit is {limits.PARAMS_BYTES:,}")
    node = nest.to_proto()
    params_nest(node)  # the shard's check, but at once
    data = b"".join(np.ascontiguousarray(array).reshape(-1).data for array in arrays)
    return _Packed(node, data)


def send(cluster: Cluster, packed: _Packed, deadline: Deadline) -> tuple[Link, int] | None:
    """The shard that has taken them, and their version; or None if that shard failed."""
    links = cluster.describe_live(deadline)

    def requests() -> Iterator[pb.PublishParamsRequest]:
        yield pb.PublishParamsRequest(
            chunk=packed.data[: limits.CHUNK_BYTES],
            table=cluster.table,
            nest=packed.nest,
            above_version=max(link.stats.params_version for link in cluster.shards),
        )
        for start in range(limits.CHUNK_BYTES, len(packed.data), limits.CHUNK_BYTES):
            yield pb.PublishParamsRequest(chunk=packed.data[start : start + limits.CHUNK_BYTES])

    links[0].note_transfer(len(packed.data))
    answers = cluster.call_each(
        links[:1], lambda link: link.transport.publish_params(requests(), deadline.remaining_s())
    )
    return (links[0], answers[links[0]].version) if answers else None


class Publisher:
    """Owns the params that are not sent yet, and one thread that sends them. Under `_changed`."""

    def __init__(self, cluster: Cluster, on_failure: Callable[[Exception], None]) -> None:
        self._cluster, self._on_failure = cluster, on_failure
        self._changed = Condition()
        self._unsent: _Packed | None = None
        self._sent: tuple[_Packed, Link, int] | None = None  # and to which run of which shard
        self._thread: threading.Thread | None = None
        cluster.listeners.append(self._changed.announce)

    def publish(self, params: Any) -> None:
        packed = pack(params)
        with self._changed:
            self._unsent = packed
            self._thread = self._thread or start_thread("publish", self._run)
            self._changed.notify_all()

    def flush(self, deadline: Deadline) -> None:
        self._cluster.wait(self._changed, lambda: self._unsent is None, self._obstacle, deadline)

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        self.flush(deadline)

    def discard_held(self, deadline: Deadline) -> None:
        """Params outlast a clear."""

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
        if sent := send(self._cluster, packed, deadline_in(None)):
            self._sent = (packed, sent[0], sent[0].stats.instance_id)
        return sent is not None

    def _lost(self) -> _Packed | None:
        """The params last sent, if their shard has gone since and another can take them."""
        if self._sent is None or not self._cluster.live():
            return None
        packed, link, instance_id = self._sent
        if link.is_up and link.stats.instance_id == instance_id:
            return None
        self._sent = None
        return packed

"""Fetches published params: once, or whenever there are newer ones."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.waits import Condition, deadline_in, start_thread
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# One request waits this long for news before the watcher looks at the other shards again.
_WATCH_S = 5.0
_MIN_REFETCH_S, _MAX_REFETCH_S = 0.02, 10.0


class Fetched(NamedTuple):
    version: int
    data: Any


def fetch(
    cluster: Cluster, link: Link, newer_than: int, wait_s: float, deadline: Deadline
) -> Fetched | None:
    request = pb.FetchParamsRequest(table=cluster.table, newer_than=newer_than, wait_s=wait_s)
    link.note_transfer()
    call = link.transport.fetch_params(request, deadline.remaining_s())
    try:
        if (first := next(call, None)) is None:
            return None
        nest = params_nest(first.nest)
        arrays, chunk = [], memoryview(first.chunk)
        for field in nest.fields():
            arrays.append(np.empty(field.shape, field.dtype))
            space = arrays[-1].reshape(-1).view(np.uint8).data
            while len(space):
                chunk = chunk or memoryview(next(call).chunk)
                size = min(len(space), len(chunk))
                space[:size] = chunk[:size]
                space, chunk = space[size:], chunk[size:]
        return Fetched(first.version, nest.build(iter(arrays)))
    except StopIteration:
        raise Unavailable("the shard ended its answer before the last chunk") from None
    finally:
        call.close()


def _best_shard(cluster: Cluster, deadline: Deadline) -> Link:
    """The one with the latest params; or else the lowest, where the next will be published."""
    return max(cluster.describe_live(deadline), key=lambda link: link.stats.params_version)


def fetch_latest(cluster: Cluster, deadline: Deadline) -> Fetched | None:
    while True:
        cluster.check_open()
        link = _best_shard(cluster, deadline)
        try:
            return fetch(cluster, link, 0, 0, deadline)
        except Unavailable as error:
            cluster.mark_down(link, error)


class Watcher:
    """Owns the latest params, and a thread that fetches them once they are first asked for.

    That thread and the actor's callers share them under `_changed`.
    """

    def __init__(self, cluster: Cluster, on_failure: Callable[[Exception], None]) -> None:
        self._cluster, self._on_failure = cluster, on_failure
        self._changed = Condition()
        self._untaken: Fetched | None = None
        self._version = 0
        self._polled_at = 0.0
        self._is_running = False
        cluster.listeners.append(self._changed.announce)

    def poll(self) -> Fetched | None:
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
                link = self._watch(link or _best_shard(self._cluster, deadline_in(None)))
        except Exception as error:
            self._on_failure(error)
        finally:
            self._is_running = False

    def _watch(self, link: Link) -> Link | None:
        """Waits for news on one shard. Returns the shard if it had any."""
        try:
            params = fetch(self._cluster, link, self._version, _WATCH_S, deadline_in(None))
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

"""Publishes params to a Local, and fetches them from it, in the caller's thread."""

import threading
from typing import TYPE_CHECKING

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Urgency
from apex_replay._params import ChunkReader, PackedParams, Params, no_params_yet, unpack

if TYPE_CHECKING:
    from apex_replay._local.backend import LocalBackend


class LocalParams:
    """A ParamsChannel that never holds unsent params. Threads that poll take turns."""

    def __init__(self, backend: "LocalBackend") -> None:
        self._backend = backend
        self._shard = backend.shard
        self._table = backend.table
        self._polling = threading.RLock()
        self._version = 0  # of the last params that `poll` returned

    def publish_now(self, packed: PackedParams, deadline: Deadline) -> int:
        nest, (data,), step = packed.copied()
        return self._shard.publish_params(self._table, nest, data.data, step)

    def publish(self, packed: PackedParams) -> None:
        self.publish_now(packed, deadline_in(None))

    def flush(self, deadline: Deadline) -> None:
        pass

    def finish(self, deadline: Deadline) -> None:
        pass

    def store_held(self, deadline: Deadline, urgency: Urgency) -> None:
        pass

    def discard_held(self, deadline: Deadline) -> None:
        pass

    def forget(self, cleared_version: int) -> None:
        pass

    def fetch(self, newer_than: int, deadline: Deadline) -> Params | None:
        return self._fetch(newer_than)

    def _fetch(self, newer_than: int) -> Params | None:
        if (found := self._shard.fetch_params(self._table, newer_than)) is None:
            return None
        head, data = found
        return unpack(head, ChunkReader([data]).fill)

    def poll(self) -> Params | None:
        with self._polling:
            params = self._fetch(self._version)
            if params:
                self._version = params.version
            return params

    def wait_for_news(self, deadline: Deadline) -> None:
        backend = self._backend

        def has_news() -> object:
            return self._shard.fetch_params(self._table, self._version) or backend.guard.failure

        backend.wait_for_change(
            has_news, lambda: no_params_yet(backend.table, self._version), deadline
        )

"""Publishes params to a Local, and fetches them from it, in the caller's thread."""

from apex_replay._remote.params.watcher import Fetched, Watcher, fetch
from apex_replay._remote.waits import deadline_in


class LocalWatcher(Watcher):
    """Its callers share the latest params under `_changed`."""

    def poll(self) -> Fetched | None:
        with self._changed:
            self.has_news()
            params, self._untaken = self._untaken, None
            return params

    def has_news(self) -> bool:
        cluster = self._cluster
        with self._changed:
            if params := fetch(cluster, cluster.shards[0], self._version, 0, deadline_in(None)):
                self._untaken, self._version = params, params.version
            return self._untaken is not None

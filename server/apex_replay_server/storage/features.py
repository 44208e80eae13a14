"""The features that a shard's manifest lists, which grow as its tables start to use them."""

import threading
from collections.abc import Collection

from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.manifest import Manifest, write
from apex_replay_server.storage.steps import Steps, on_disk


class Features:
    """Owns what a shard's manifest lists. The tables' disk calls change that under `_lock`."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.manifest, self._folder, self._lock = manifest, folder, threading.Lock()

    def add(self, features: Collection[str]) -> Steps[None]:
        """Lists any new ones, which must come before a table's first record that uses them."""
        if not set(features).issubset(self.manifest.features):
            yield from on_disk(self.write_with, features)

    def write_with(self, features: Collection[str], tables: Collection[str] = ()) -> None:
        with self._lock:
            wanted = self.manifest.with_features(features)
            wanted = wanted._replace(tables=sorted({*wanted.tables, *tables}))
            write(self._folder, wanted)
            self.manifest = wanted

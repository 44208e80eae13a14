"""Shows a snapshot as a data directory that can only be read. See core's snapshot_index.py."""

import errno
import os
from pathlib import Path
from typing import BinaryIO

from apex_replay_core import snapshot_index
from apex_replay_core.errors import InvalidInput
from apex_replay_core.snapshot_index import Index
from apex_replay_server.storage import directory
from apex_replay_server.storage.folder import Folder


class SnapshotFolder(Folder):
    """One of the folders that the index's paths imply. Below the root, `path` is not on the disk.

    The index is read once, so all that is read is of one snapshot. If that is replaced meanwhile,
    its files go missing.
    """

    def __init__(self, real: Folder, index: Index, path: Path) -> None:
        """The paths in `index` are relative to this folder."""
        super().__init__(path)
        self.real = real
        self.index = index

    def child(self, name: str) -> "SnapshotFolder":
        prefix = name + "/"
        within = {
            path.removeprefix(prefix): file
            for path, file in self.index.items()
            if path.startswith(prefix)
        }
        return SnapshotFolder(self.real, within, self.path / name)

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.index})

    def has_folder(self, name: str) -> bool:
        return bool(self.child(name).index)

    def path_of(self, name: str) -> Path:
        if name in self.index:
            return self.real.path_of(self.index[name].name)
        return self.path / name

    def open(self, name: str) -> BinaryIO:
        return self.real.open(self._real_name(name))

    def size_bytes(self, name: str) -> int:
        return self.real.size_bytes(self._real_name(name))

    def read_ahead(self, name: str) -> None:
        if name in self.index:
            self.real.read_ahead(self.index[name].name)

    def _real_name(self, name: str) -> str:
        if name not in self.index:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path / name))
        return self.index[name].name


def for_reading(path: Path) -> Folder:
    """The root of a snapshot, or else of what may be a data directory."""
    return viewed(Folder(path))


def viewed(root: Folder) -> Folder:
    names = root.names()
    if snapshot_index.INDEX in names:
        return SnapshotFolder(root, snapshot_index.read(root), root.path)
    if any(map(snapshot_index.is_snapshot_file, names)) and not directory.shards_in(root):
        raise InvalidInput(
            f"{root.path} holds a snapshot that was never finished: it has no "
            f"{snapshot_index.INDEX}"
        )
    return root


def size_bytes(root: Folder) -> int:
    """About how much a reading of all its tables reads."""
    if isinstance(root, SnapshotFolder):
        return sum(file.size_bytes for file in root.index.values())
    return sum(map(directory.size_bytes, root.path.glob("shard-*")))

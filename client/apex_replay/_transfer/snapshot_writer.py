"""Puts a snapshot into a folder, in the place of any earlier one, all or nothing.

New files get new names, and are synced before the index that lists them replaces the old index.
Only then are the files that no index lists removed. So whenever the writing stops, the index that
the folder has is that of a whole snapshot.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from apex_replay_core import file_lock, snapshot_index
from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_core.file_system import UNFINISHED_SUFFIX, BasicFolder, replace_file, sync_folder
from apex_replay_core.snapshot_index import INDEX, LOCK, DamagedIndex, Index, IndexedFile

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_PATH = re.compile(rf"{_NAME}(/{_NAME}){{0,7}}")


@contextlib.contextmanager
def locked_folder(path: Path, force: bool, wait_s: float) -> Iterator[BasicFolder]:
    """A folder that may take a snapshot, and that no other is being written to."""
    folder = BasicFolder(path)
    try:
        # Other users of the machine could otherwise read here what the token keeps from them.
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError as error:
        raise InvalidInput(
            f"{error.filename} is a file or a broken link, but a snapshot needs a folder there; "
            "name another one"
        ) from None
    _check_may_write(folder, force)  # before the lock's file is made
    advice = "Wait for that to end, or name another folder."
    with file_lock.locked(path / LOCK, wait_s, "a snapshot that is being written", advice):
        if not _check_may_write(folder, force):
            with contextlib.suppress(OSError):  # its parent need not be ours to read
                sync_folder(path.parent)
        yield folder


def _check_may_write(folder: BasicFolder, force: bool) -> bool:
    """Returns whether the folder has a snapshot."""
    names = folder.names()
    if INDEX in names:
        if not force:
            raise InvalidInput(
                f"{folder.path} is not empty: it has a snapshot. To replace that, pass force=True, "
                "or --force; or name a new folder."
            )
        return True
    for name in names:
        if name != "lost+found" and not snapshot_index.is_snapshot_file(name):
            raise InvalidInput(
                f"{folder.path} is not empty: it has {name!r}, and no {INDEX}. `force` replaces "
                "only a snapshot that has that file; name a new folder."
            )
    return False


@contextlib.contextmanager
def replacing(folder: BasicFolder) -> Iterator["SnapshotWriter"]:
    """What the block writes becomes the folder's snapshot, unless the block raises."""
    writer = SnapshotWriter(folder)
    writer.remove_unlisted()  # what a killed writer has left may be filling the disk
    try:
        yield writer
        writer.commit()
    finally:
        with contextlib.suppress(OSError):  # the next snapshot tries again
            writer.remove_unlisted()


class SnapshotWriter:
    """Owns the new index until `commit`. One thread uses it, while it holds the folder's lock."""

    def __init__(self, folder: BasicFolder) -> None:
        self.id = secrets.token_hex(8)
        self.written_bytes = 0
        self.kept_bytes = 0
        self._folder = folder
        self._new: Index = {}
        self._unsynced: list[str] = []
        self._paths_of_call: set[str] = set()
        self._old: Index = {}  # less the files that are missing or have another size
        with contextlib.suppress(FileNotFoundError, DamagedIndex):
            for path, file in snapshot_index.read(folder).items():
                with contextlib.suppress(FileNotFoundError):
                    if folder.size_bytes(file.name) == file.size_bytes:
                        self._old[path] = file

    def old_names(self, prefix: str) -> list[str]:
        """The earlier snapshot's paths that start with this, without it."""
        return [path.removeprefix(prefix) for path in self._old if path.startswith(prefix)]

    def old_bytes(self, path: str) -> bytes:
        """Empty if the earlier snapshot has no such file."""
        if path not in self._old:
            return b""
        with self._folder.open(self._old[path].name) as file:
            return file.read()

    def keep(self, path: str) -> None:
        """Takes a file of the earlier snapshot into the new one. `path` comes from the network."""
        if path not in self._old or path in self._new:
            raise _bad_path(path)
        self._new[path] = self._old[path]
        self.kept_bytes += self._old[path].size_bytes

    def append(self, path: str, *pieces: bytes) -> None:
        """`path` comes from the network. It may not be that of a kept file, or of another call."""
        if path not in self._paths_of_call:
            if path in self._new or not _PATH.fullmatch(path):
                raise _bad_path(path)
            name = snapshot_index.data_file_name(self.id, len(self._unsynced))
            self._unsynced.append(name)
            self._paths_of_call.add(path)
            self._new[path] = IndexedFile(name, 0)
            self._folder.create(name)
        name, start = self._new[path]
        end = self._folder.write(name, start, *pieces)
        self._folder.start_sync(name, start, end)
        self._new[path] = IndexedFile(name, end)
        self.written_bytes += end - start

    def end_call(self) -> None:
        self._paths_of_call.clear()

    def commit(self) -> None:
        for name in self._unsynced:
            self._folder.sync_file(name)
        self._folder.sync_names()
        replace_file(self._folder, INDEX, [snapshot_index.serialized(self._new)])

    def remove_unlisted(self) -> None:
        """It goes by the index on the disk, since Ctrl-C may have come at any point of `commit`."""
        folder = self._folder
        unlisted = set(filter(snapshot_index.is_data_file, folder.names()))
        try:
            unlisted -= {file.name for file in snapshot_index.read(folder).values()}
        except FileNotFoundError:
            pass
        except DamagedIndex:
            unlisted &= set(self._unsynced)
        if unlisted:
            folder.sync_names()  # or a loss of power could bring back an index that lists them
        for name in [*sorted(unlisted), INDEX + UNFINISHED_SUFFIX]:
            folder.remove(name)


def _bad_path(path: str) -> ReplayError:
    return ReplayError(f"a shard sent the path {path!r:.200}, which this snapshot cannot hold")

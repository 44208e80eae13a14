"""A snapshot of a buffer's own table as arrays of bytes, for a pickle or a state_dict."""

import contextlib
import mmap
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_server import Local

# The contents of a snapshot's files, by name.
Files = dict[str, NDArray[np.uint8]]

# No such name leads out of a folder.
_FILE_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_MEMORY_FOLDER = Path("/dev/shm")
_MOST_BYTES_IN_MEMORY = 256 << 20


def take(client: ar.Client, size_bytes: int) -> Files:
    """`size_bytes` is about that of the table, or more."""
    with tempfile.TemporaryDirectory(dir=_place_for(size_bytes)) as folder:
        client.snapshot(folder)
        return {path.name: _contents_of(path) for path in sorted(Path(folder).iterdir())}


def restore(snapshot: Files | Path, **options: Any) -> Local:
    """A Local with the snapshot's table. The options that are left out stay as they were."""
    with _as_folder(snapshot) as folder:
        try:
            return Local(restore=folder, **options)
        except ar.InvalidInput as error:
            raise ar.InvalidInput(f"the checkpoint's steps cannot be loaded: {error}") from error


def _place_for(size_bytes: int) -> Path | None:
    """A snapshot waits for the disk, which for a small table takes longer than all the rest."""
    if size_bytes > _MOST_BYTES_IN_MEMORY or not os.access(_MEMORY_FOLDER, os.W_OK):
        return None
    # Priorities and indexes add to the size, and other programs need room there too.
    has_room = shutil.disk_usage(_MEMORY_FOLDER).free > 4 * _MOST_BYTES_IN_MEMORY
    return _MEMORY_FOLDER if has_room else None


def _contents_of(path: Path) -> NDArray[np.uint8]:
    """On Linux, a mapping. It outlasts the file's name, and pickle writes it with no copy."""
    if sys.platform == "linux" and path.stat().st_size:
        with open(path, "rb") as file:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # which halves the time to write it
            return np.frombuffer(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ), np.uint8)
    return np.fromfile(path, np.uint8)


@contextlib.contextmanager
def _as_folder(snapshot: Files | Path) -> Iterator[Path]:
    if isinstance(snapshot, Path):
        yield snapshot
        return
    for name in snapshot:
        if not _FILE_NAME.fullmatch(name):
            raise ar.InvalidInput(
                f"the checkpoint is damaged: it has a file named {name!r:.200}, but a name has "
                "only letters, digits, dots and dashes"
            )
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in snapshot.items():
            Path(folder, name).write_bytes(contents.data)
        yield Path(folder)

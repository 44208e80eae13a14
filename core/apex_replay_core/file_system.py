"""Calls on files that differ between systems, for the data directory, snapshots and exports."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

NEW_PREFIX = "new-"  # before the name of a folder or file that is not whole yet
UNFINISHED_SUFFIX = ".new"  # after the name of a file that is to replace another
_LEAST_STARTED_BYTES = 1 << 18
_WRITE_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0)
# How file systems such as CIFS and VirtualBox's shares say that they sync only files.
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class BasicFolder:
    """The calls that read and write a folder's files. Tests put a simulated disk in its place.

    It holds only its path, so any thread may use it. No file is held open, so a write to one that
    has been deleted fails rather than vanishes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def path_of(self, name: str) -> Path:
        """Where a user finds this file."""
        return self.path / name

    def open(self, name: str) -> BinaryIO:
        return open(self.path / name, "rb")

    def size_bytes(self, name: str) -> int:
        return os.path.getsize(self.path / name)

    def create(self, name: str) -> None:
        """An empty file, in place of any of that name."""
        open(self.path / name, "wb").close()

    def write(self, name: str, offset: int, *pieces: bytes) -> int:
        """Returns the offset after the last piece."""
        # Each system call gives up the GIL and must win it back, so this makes few of them.
        descriptor = os.open(os.path.join(self.path, name), _WRITE_FLAGS)
        try:
            left = [memoryview(piece) for piece in pieces if piece]
            while left:
                written = _write_some(descriptor, offset, left)
                offset += written
                while left and written >= len(left[0]):
                    written -= len(left.pop(0))
                if written:
                    left[0] = left[0][written:]
        finally:
            os.close(descriptor)
        return offset

    def start_sync(self, name: str, start: int, stop: int) -> None:
        """Has the disk take these bytes in the background, so that `sync_file` waits less."""
        if sys.platform == "linux" and stop - start >= _LEAST_STARTED_BYTES:
            with contextlib.suppress(OSError), open(self.path / name, "rb", buffering=0) as file:
                # This begins the writing of changed pages, and drops only those already written.
                os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)

    def sync_file(self, name: str) -> None:
        sync_file(self.path / name)

    def sync_names(self) -> None:
        sync_folder(self.path)

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self.path / name, self.path / new_name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


def replace_file(folder: BasicFolder, name: str, pieces: Iterable[bytes]) -> None:
    """Writes a whole file. A crash leaves either the old file or the new one."""
    unfinished = name + UNFINISHED_SUFFIX
    size = 0
    try:
        folder.create(unfinished)
        for piece in pieces:
            size = folder.write(unfinished, size, piece)
        folder.sync_file(unfinished)
    except OSError:
        folder.remove(unfinished)
        raise
    folder.rename(unfinished, name)
    folder.sync_names()


def sync_file(path: Path) -> None:
    """Makes the file's bytes outlast a loss of power."""
    with open(path, "r+b", buffering=0) as file:
        _sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Makes the names in the folder outlast a loss of power, where the system can."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDERS:
            raise
    finally:
        os.close(descriptor)


def try_to_set_group(path: Path, group: int) -> bool:
    """False if this user is not in that group. Its rights must then not go to another group."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group


def _write_some(descriptor: int, offset: int, pieces: list[memoryview]) -> int:
    """Returns how many bytes it wrote."""
    if hasattr(os, "pwritev"):
        return int(os.pwritev(descriptor, pieces, offset))
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, pieces[0])


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # a network share
                raise
    os.fsync(descriptor)

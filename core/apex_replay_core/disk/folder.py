"""Every way in which storage touches a disk. Tests put a simulated one in its place.

No file is held open, so a write to one that has been deleted fails rather than vanishes.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil

from apex_replay_core.arrays import Bytes, Ints
from apex_replay_core.disk import kernels

# How file systems such as CIFS and VirtualBox's shares say that they sync only files.
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_ADVICE_BYTES = 1 << 20  # the kernel ignores what a larger piece has beyond about this
_WRITE_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0)


def boot_id() -> int:
    """Changes when the machine restarts, and so may have lost what it had not synced.

    Except on Linux it may also change with the clock, which only makes a reader more forgiving.
    """
    name = str(psutil.boot_time())
    with contextlib.suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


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


def _write_some(descriptor: int, offset: int, pieces: list[memoryview]) -> int:
    """Returns how many bytes it wrote."""
    if hasattr(os, "pwritev"):
        return int(os.pwritev(descriptor, pieces, offset))
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, pieces[0])


class Folder:
    """A folder on a real disk. It holds only its path, so any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def read_ahead(self, name: str) -> None:
        """Asks the kernel to start bringing a file into the page cache."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError), self.open(name) as file:
                for at in range(0, self.size_bytes(name), _ADVICE_BYTES):
                    os.posix_fadvise(file.fileno(), at, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)

    def open(self, name: str) -> BinaryIO:
        return open(self.path / name, "rb")

    def size_bytes(self, name: str) -> int:
        return os.path.getsize(self.path / name)

    def read_ranges(
        self, ranges: Sequence[tuple[str, Ints, Ints]], buffer: Bytes, progress: Ints
    ) -> None:
        """Fills the buffer from these files, at these offsets and with these sizes, in order.

        An OSError names its file, and so does the EOFError for one that is too short. progress[0]
        rises for as long as the disk responds.
        """
        paths = [os.path.join(self.path, name) for name, _, _ in ranges]
        counts = np.array([len(offsets) for _, offsets, _ in ranges], np.int64)
        offsets, sizes = (np.concatenate([each[column] for each in ranges]) for column in (1, 2))
        if (
            short := kernels.active.read_ranges(paths, counts, offsets, sizes, buffer, progress)
        ) >= 0:
            raise EOFError(ranges[short][0])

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

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def sync_file(self, name: str) -> None:
        with open(self.path / name, "r+b", buffering=0) as file:
            _sync(file.fileno())

    def sync_names(self) -> None:
        if os.name == "posix":
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _sync(descriptor)
            except OSError as error:
                if error.errno not in _CANNOT_SYNC_FOLDERS:
                    raise
            finally:
                os.close(descriptor)

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self.path / name, self.path / new_name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def make_folder(self, name: str) -> "Folder":
        """An empty folder, in place of any of that name."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path / name)
        (self.path / name).mkdir()
        return self.child(name)


def try_to_set_group(path: Path, group: int) -> bool:
    """False if this user is not in that group, whose rights must then not go to another."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group

"""Every way in which storage touches a disk. Tests put a simulated one in its place."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path

import psutil

from apex_replay_core.arrays import Bytes, Ints
from apex_replay_core.file_system import UNFINISHED_SUFFIX as UNFINISHED_SUFFIX
from apex_replay_core.file_system import BasicFolder

_ADVICE_BYTES = 1 << 20  # the kernel ignores what a larger piece has beyond about this

Ranges = Sequence[tuple[str, Ints, Ints]]  # a file's name, with offsets and sizes in it


def boot_id() -> int:
    """Changes when the machine restarts, and so may have lost what it had not synced.

    Except on Linux it may also change with the clock, which only makes a reader more forgiving.
    """
    name = str(psutil.boot_time())
    with contextlib.suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def _read_into(file: FileIO, offset: int, part: memoryview) -> bool:
    """False if the file ends before `part` is full."""
    while part:
        if hasattr(os, "preadv"):  # one system call, and each gives up the GIL
            count = os.preadv(file.fileno(), [part], offset)
        else:
            file.seek(offset)
            count = file.readinto(part) or 0
        if not count:
            return False
        part = part[count:]
        offset += count
    return True


class Folder(BasicFolder):
    """A folder on a real disk. It holds only its path, so any thread may use it."""

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name)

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

    def read_ranges(self, ranges: Ranges, buffer: Bytes, progress: Ints) -> None:
        """Fills the buffer from these files, at these offsets and with these sizes, in order.

        An OSError names its file, and so does the EOFError for one that is too short. progress[0]
        rises for as long as the disk responds.
        """
        if sys.platform == "linux":
            # Told of every range first, the disk can read them side by side.
            for name, offsets, sizes in ranges:
                with self._open_for_ranges(name) as file:
                    for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
                        progress[0] += 1
        unfilled = buffer.data
        for name, offsets, sizes in ranges:
            with self._open_for_ranges(name) as file:
                for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                    if not _read_into(file, offset, unfilled[:size]):
                        raise EOFError(name)
                    unfilled = unfilled[size:]
                    progress[0] += 1

    @contextlib.contextmanager
    def _open_for_ranges(self, name: str) -> Iterator[FileIO]:
        path = os.path.join(self.path, name)
        try:
            with FileIO(path) as file:
                if sys.platform == "linux":  # or else the kernel reads ahead of each range
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                yield file
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def make_folder(self, name: str) -> "Folder":
        """An empty folder, in place of any of that name."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path / name)
        (self.path / name).mkdir()
        return self.child(name)

"""The files of a table's log, as its cold items are read from them."""

import errno
import os
import weakref
from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Bytes, Ints
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import Unavailable
from apex_replay_server.table.store.log_view import LogFile, Unreadable

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class LogFiles:
    """Knows which files a read may still need. Any thread may read, and only the table's asks."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._progress = folder, np.zeros(1, np.int64)
        self._in_use = weakref.WeakValueDictionary[str, LogFile]()

    def named(self, name: str) -> LogFile:
        return self._in_use.setdefault(name, LogFile(name, str(self._folder.path / name)))

    def in_use(self) -> set[str]:
        return set(self._in_use)

    def progress(self) -> int:
        """It rises during a read, unless the disk has stalled."""
        return int(self._progress[0])

    def read_ranges(self, ranges: Sequence[tuple[str, Ints, Ints]], buffer: Bytes) -> None:
        try:
            self._folder.read_ranges(ranges, buffer, self._progress)
        except EOFError as error:
            raise Unreadable(self._folder.path / str(error), "is cut short") from None
        except OSError as error:
            path = self._folder.path / os.path.basename(error.filename)
            if error.errno in _PASSING:
                raise Unavailable(f"cannot read {path} just now: {error.strerror}") from None
            is_missing = isinstance(error, FileNotFoundError)
            problem = "is missing" if is_missing else f"fails to read ({error.strerror})"
            raise Unreadable(path, problem) from None

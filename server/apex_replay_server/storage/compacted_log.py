"""Writes a compacted log: a table's live items, without the dead ones that lay among them."""

import errno
from collections.abc import Iterator

from apex_replay_core.errors import ReplayError
from apex_replay_server.storage import directory
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.log import Log, Segment
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.store.piece_checksums import LoggedRecord
from apex_replay_server.table.table import Table

# A slice writes and syncs about this much, so that neither a stop nor a sync has long to wait.
_SLICE_BYTES = 16 << 20


class CompactedLog:
    """Owns the new file until the log starts from it. Only the table's thread uses it."""

    def __init__(
        self, log: Log, table: Table, entries: Iterator[Entry], last_stamp: int, needed_bytes: int
    ) -> None:
        """The log has just begun a segment. `entries` has the items of all the earlier ones.

        Their columns have no value with a stamp above `last_stamp`.
        """
        last = log.segments[-1]
        self.file = Segment(last.number, last.first_record, kind=directory.COMPACTED_LOG)
        self.is_written = False
        self.last_stamp = last_stamp
        self._log = log
        self._table = table
        self._needed_bytes = needed_bytes
        self._entries = entries
        self._next_key = table.next_key
        self._table_index = table.log_index  # kept here, since a clear gives the table another
        self._own_index = table.log_index.for_compacted() if table.log_index else None

    def write_slice(self) -> DiskWork[None]:
        """After an OSError, the file is gone."""
        folder = self._log.folder
        file = self.file
        try:
            if not file.size_bytes:
                if (yield from on_disk(folder.free_bytes)) < self._needed_bytes:
                    raise OSError(errno.ENOSPC, "the disk has no room to copy the live items")
                yield from on_disk(folder.create, file.name)
            stop = file.size_bytes + _SLICE_BYTES
            has_more = True
            while has_more and file.size_bytes < stop:
                has_more, logged = yield from on_disk(self._append_next)
                if logged and self._own_index:
                    self._own_index.add(logged)
            yield from on_disk(folder.sync_file, file.name)
            if not has_more:
                yield from on_disk(folder.sync_names)
                self.is_written = True
        except OSError:
            yield from on_disk(folder.remove, file.name)
            raise

    def put_to_use(self) -> None:
        """The log, and the reads of cold items, stop using the files that this one stands for."""
        self._log.start_from(self.file)
        if self._table_index and self._own_index:
            self._table_index.start_from(self._own_index, self._next_key)
            self._table_index.forget_before(self._table.first_key)

    def _append_next(self) -> tuple[bool, LoggedRecord | None]:
        """Whether there was another record, and where that lies if the table has cold items."""
        try:
            entry = next(self._entries, None)
        except ReplayError as error:  # cold items cannot be read
            raise OSError(errno.EIO, str(error)) from None
        if entry is None:
            return False, None
        with_pieces = self._own_index is not None
        return True, self.file.append(self._log.folder, self._log.table_id, entry, with_pieces)

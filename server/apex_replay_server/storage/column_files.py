"""A table's files of columns: the values that its items have been given since they were logged.

These may be as large as the table, so no save writes all of them. It appends what has changed to
the newest file. Once the files are twice the size that they need, it also copies what is still
current in the oldest ones, which can then go. An item's stamp says which file has its latest value.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_proto.v1.storage_pb2 import Columns, Head, Record
from apex_replay_server.storage import column_records, directory, records
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.changes import FIRST_STAMP
from apex_replay_server.table.stored_columns import FrozenRows, StoredColumns
from apex_replay_server.table.table import Table

# A file is about a sixteenth of them all, so that little is copied at a time.
_FILES = 16
MIN_FILE_BYTES = 1 << 20
# A slice writes and syncs about this much, so that no sync takes long.
SLICE_BYTES = 32 << 20


class SavedColumns(NamedTuple):
    """The files at one moment, all of them synced."""

    for_head: Head.ColumnFiles
    size_bytes: int
    mark: int  # they have every value whose stamp is below this


class _File(NamedTuple):
    number: int
    size_bytes: int
    mark: int  # it has the latest of no value whose stamp is at or above this

    @property
    def name(self) -> str:
        return directory.numbered(directory.COLUMNS, self.number)


@dataclass
class _Pass:
    """One walk over the table, which writes the values that have changed since the last."""

    mark: int
    copies_below: int  # values with lower stamps are in files that must go
    oldest_stamp: int  # of the values that stay where they are
    is_finished: bool = False


class ColumnFiles:
    """Owns the list of the files. Only the table's thread uses it, with no lock."""

    def __init__(self, folder: Folder, table: Table, head: Head) -> None:
        """The table has been restored from the files that this head names. It reads the disk."""
        self._folder = folder
        self._table = table
        self._table_id = head.table_id
        self._columns = StoredColumns(table)
        self._files = [
            _File(number, size_bytes or folder.size_bytes(name), FIRST_STAMP + place + 1)
            for place, (number, name, size_bytes) in enumerate(directory.column_files(head))
        ]
        self._next_number = head.columns.first + head.columns.count
        self._mark = FIRST_STAMP + len(self._files)
        self._columns.changes.clock = self._mark

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self._files)

    def saved(self) -> SavedColumns:
        """A head may name these only once the log has synced every removal so far.

        They lack the values of items that are gone, and a crash must not bring those back.
        """
        count = len(self._files)
        last_bytes = self._files[-1].size_bytes if count else 0
        first = self._next_number - count
        for_head = Head.ColumnFiles(first=first, count=count, last_bytes=last_bytes)
        return SavedColumns(for_head, self.size_bytes, self._mark)

    def slices(self) -> Iterator[DiskWork[None]]:
        """The work of one save. Run it in order, and stop at an OSError."""
        changes = self._columns.changes
        copies_below = self._mark_of_excess()
        if changes.last_stamp < self._mark and not copies_below:
            return
        this = _Pass(changes.mark(), copies_below, self._mark)
        groups = self._groups(this)
        while not this.is_finished:
            yield self._write_slice(this, groups)
        self._mark = this.mark
        self._files = [file for file in self._files if file.mark > this.oldest_stamp]

    def _mark_of_excess(self) -> int:
        """That of the newest of the files that must go, or 0."""
        whole_bytes = self._columns.whole_bytes
        excess_bytes = self.size_bytes - (2 * whole_bytes + MIN_FILE_BYTES if whole_bytes else 0)
        mark = 0
        for file in self._files:
            if excess_bytes <= 0:
                break
            excess_bytes -= file.size_bytes
            mark = file.mark
        return mark

    def _groups(self, this: _Pass) -> Iterator[list[FrozenRows]]:
        """The values for about one record each. After each part of the table comes an empty one."""
        columns = self._columns
        for item_keys, stamps in columns.scan(range(self._table.next_key)):
            wanted = item_keys[self._choose(this, item_keys, stamps)]
            row_bytes = sum(column.row_bytes for column in columns.changed().values())
            step = column_records.items_in_record(row_bytes)
            for start in range(0, len(wanted), step):
                yield columns.changed_since(self._mark, wanted[start : start + step])
            yield []

    def _choose(self, this: _Pass, item_keys: Ints, stamps: dict[str, Array]) -> Array:
        """Flags the items to write. The values to copy get a stamp as if they had just changed."""
        is_wanted = np.zeros(len(item_keys), bool)
        for name, own in stamps.items():
            stays = own >= max(this.copies_below, FIRST_STAMP)
            this.oldest_stamp = int(own.min(initial=this.oldest_stamp, where=stays))
            is_wanted |= own >= self._mark
            if this.copies_below:
                is_copied = (own > 0) & ~stays
                self._columns.stamp(name, item_keys[is_copied], self._mark)
                is_wanted |= is_copied
        return is_wanted

    def _write_slice(self, this: _Pass, groups: Iterator[list[FrozenRows]]) -> DiskWork[None]:
        """After an OSError, the files are as they were."""
        folder = self._folder
        is_new = self._needs_new_file(this)
        file = _File(self._next_number, 0, this.mark) if is_new else self._files[-1]
        size = file.size_bytes
        try:
            for group in groups:
                # Even an empty group is handed over, so that the shard serves other calls.
                size = yield from on_disk(self._append, file.name, size, group)
                if size - file.size_bytes >= SLICE_BYTES:
                    break
            else:
                this.is_finished = True
            if size == file.size_bytes:
                return
            yield from on_disk(folder.sync_file, file.name)
            if is_new:
                yield from on_disk(folder.sync_names)
                if self._files:
                    yield from on_disk(self._close, self._files[-1])
        except OSError:
            with contextlib.suppress(OSError):
                yield from on_disk(folder.truncate, file.name, file.size_bytes)
            raise
        if is_new:
            self._next_number += 1
        else:
            self._files.pop()
        self._files.append(_File(file.number, size, this.mark))

    def _needs_new_file(self, this: _Pass) -> bool:
        if not self._files:
            return True
        last = self._files[-1]
        is_full = last.size_bytes >= max(self.size_bytes // _FILES, MIN_FILE_BYTES)
        return is_full or last.mark <= this.copies_below

    def _append(self, name: str, size: int, group: list[FrozenRows]) -> int:
        """A disk call. Returns the file's size."""
        for entry in column_records.entries(group):
            if not size:
                self._folder.create(name)
            size = self._folder.write(name, size, *records.framed_entry(self._table_id, entry))
        return size

    def _close(self, file: _File) -> None:
        """A disk call. A head has only the last file's size, so the others mark their ends."""
        end = Entry(Record(columns=Columns(ends_file=True)))
        self._folder.write(file.name, file.size_bytes, *records.framed_entry(self._table_id, end))
        self._folder.sync_file(file.name)

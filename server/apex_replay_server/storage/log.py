"""A table's log: numbered records, in files that are added at the end and removed at the front.

Deletions leave dead items behind a live one, where no file can be removed. So the log may start
with a *compacted log*: one file of the items that were live when the first segment began.

Nothing here uses the table, and every call that touches the folder blocks.
"""

import contextlib
import errno
import os
import weakref
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from apex_replay_core.arrays import Bytes
from apex_replay_core.errors import Unavailable
from apex_replay_core.file_system import replace_file
from apex_replay_proto.v1.storage_pb2 import Head, Position
from apex_replay_server.storage import directory, records
from apex_replay_server.storage.folder import Folder, Ranges
from apex_replay_server.storage.records import Entry, Frame
from apex_replay_server.table.store.log_index import STATE_BYTES
from apex_replay_server.table.store.log_view import LogFile, Unreadable
from apex_replay_server.table.store.piece_checksums import LoggedRecord

# A segment is about a sixteenth of the log, so a few live items keep few dead ones on disk.
_SEGMENTS = 16
MIN_SEGMENT_BYTES = 1 << 20
_MAX_SEGMENT_BYTES = 256 << 20
_MIN_SEGMENTS_TO_COMPACT = 2
MIN_UNMERGED_BYTES = 64 << 20
# A queue must log its draws even when others have filled the disk, so it holds this much back. So
# does a table with max_uses.
RESERVE_BYTES = 1 << 19
_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass
class Segment:
    """One file of the log. A compacted log has the number and first record of the file after it."""

    number: int
    first_record: int
    size_bytes: int = 0
    next_key: int = 0  # above the keys of its items; 0 while it has none
    items: int = 0
    block_bytes: int = 0
    has_deletions: bool = False
    kind: str = directory.LOG

    @property
    def name(self) -> str:
        return directory.numbered(self.kind, self.number)

    def is_full(self, log_bytes: int) -> bool:
        wanted = min(max(log_bytes // _SEGMENTS, MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
        return self.size_bytes >= wanted

    def append(
        self, folder: Folder, table_id: int, entry: Entry, with_pieces: bool
    ) -> LoggedRecord | None:
        """Writes a record. If that has items and is written `with_pieces`, says where it lies."""
        start = self.size_bytes
        end = folder.write(self.name, start, *records.framed_entry(table_id, entry, with_pieces))
        self.count(entry, end)
        if entry.record.HasField("pieces"):
            return records.locate(self.name, Frame(start, end, None), entry)
        return None

    def count(self, entry: Entry, end: int) -> None:
        """Counts a record that ends at this offset."""
        record = entry.record
        self.size_bytes = end
        self.has_deletions |= record.HasField("deleted")
        if record.HasField("items"):
            items = entry.items
            self.items += items
            self.block_bytes += record.blocks_end or sum(block.size_bytes for block in entry.blocks)
            self.next_key = records.key_after(record.items, items)


class Log:
    """Owns the log's files, the head file and a queue's reserve.

    It has no lock: only the journal's exclusive work changes it, one call at a time, on whichever
    thread runs disk calls. During a call, the table's thread reads only single attributes:
    `size_bytes`, `free_bytes`, `head`, `head_is_behind` and `head_error`.
    """

    def __init__(
        self,
        folder: Folder,
        table_id: int,
        segments: list[Segment],
        next_record: int,
        compacted: Segment | None,
    ) -> None:
        self.folder = folder
        self.table_id = table_id
        self.segments = segments
        self.compacted = compacted
        self.size_bytes = sum(file.size_bytes for file in self._files())
        self.free_bytes = 0  # on the disk, before the last insert
        self.head = Head()  # as last written
        self.head_is_behind = True  # whether the head must be written even if no item has left
        self.head_error: OSError | None = None  # why the head's last write failed
        self._next_record = next_record
        self._has_reserve = False
        self._has_partial_write = False  # which failed, and is still in the last file

    @property
    def start(self) -> Position:
        return Position(segment=self.segments[0].number, record=self.segments[0].first_record)

    @property
    def end(self) -> Position:
        return Position(segment=self.segments[-1].number, record=self._next_record)

    def append_items(
        self, entry: Entry, head: Head, needed_bytes: int, with_pieces: bool, keeps_reserve: bool
    ) -> LoggedRecord | None:
        """As `append`, but it raises OSError unless the disk has `needed_bytes` free."""
        self.free_bytes = self.folder.free_bytes()
        if self.free_bytes < needed_bytes:
            raise OSError(errno.ENOSPC, "the disk is full")
        if keeps_reserve and not self._has_reserve:
            self.folder.create(directory.RESERVE)
            self.folder.write(directory.RESERVE, 0, os.urandom(RESERVE_BYTES))
            self._has_reserve = True
        return self.append(entry, head, with_pieces)

    def append_or_use_reserve(self, entry: Entry, head: Head) -> None:
        """As `append`, but on a full disk it uses the reserve."""
        try:
            self.append(entry, head)
        except OSError:
            self._has_reserve = False
            self.folder.remove(directory.RESERVE)
            self.append(entry, head)

    def append(self, entry: Entry, head: Head, with_pieces: bool = False) -> LoggedRecord | None:
        """Writes the record and then the head. If it raises, the log is as it was."""
        if self.segments[-1].is_full(self.size_bytes):
            self.begin_segment()
        self._cut_partial_write()
        entry.record.number = self._next_record
        last = self.segments[-1]
        start = last.size_bytes
        try:
            logged = last.append(self.folder, self.table_id, entry, with_pieces)
        except OSError:
            self._has_partial_write = True
            with contextlib.suppress(OSError):
                self._cut_partial_write()
            raise
        self.size_bytes += last.size_bytes - start
        self._next_record += 1
        try:
            self.write_head(head)
        except OSError as error:
            # The record is in the log, where a restart finds it even if the head is behind.
            self.head_is_behind = True
            self.head_error = OSError(error.errno, error.strerror)
        return logged

    def begin_segment(self) -> None:
        self._cut_partial_write()
        segment = Segment(self.segments[-1].number + 1, self._next_record)
        self.folder.create(segment.name)
        self.segments.append(segment)
        self.head_is_behind = True

    def add_positions(self, head: Head) -> None:
        head.start.CopyFrom(self.start)
        head.written.CopyFrom(self.end)
        head.compacted_bytes = self.compacted.size_bytes if self.compacted else 0

    def write_head(self, head: Head) -> None:
        self.add_positions(head)
        if head.settings.writable != self.head.settings.writable:
            write_writable(self.folder, head)
        self.folder.write(directory.HEAD, 0, records.head_sector(head))
        self.head = head
        self.head_is_behind = False
        self.head_error = None

    def obsolete_files(self, below_key: int, cleared_key: int) -> int:
        """How many files at the front hold no item from this key on.

        The last insert stays until a clear, since it holds the schema.
        """
        files = self._files()
        newest = max(file.next_key for file in files)
        for count, file in enumerate(files[:-1]):
            if file.next_key > below_key or file.next_key == newest > cleared_key:
                return count
        return len(files) - 1

    def files_before(self, segment: int) -> int:
        return sum(file.number < segment or file is self.compacted for file in self._files())

    def is_worth_compacting(self, obsolete: int, items: int, block_bytes: int) -> bool:
        """Whether the live items, so many and so large, are a small part of what must be kept."""
        left = self._files()[obsolete:]
        left_bytes = sum(file.size_bytes for file in left)
        if left_bytes < _MIN_SEGMENTS_TO_COMPACT * MIN_SEGMENT_BYTES:
            return False
        # Rows that were logged one at a time take far more than the blocks that they have joined.
        if left_bytes > 4 * (block_bytes + STATE_BYTES * items) + MIN_UNMERGED_BYTES:
            return True
        return any(file.has_deletions for file in left) and (
            sum(file.items for file in left) > 2 * items
            or sum(file.block_bytes for file in left) > 2 * block_bytes
        )

    def forget(self, count: int) -> None:
        """Forgets the oldest files. Remove them only once a synced head no longer names them."""
        if count:
            files = self._files()
            self.size_bytes -= sum(file.size_bytes for file in files[:count])
            self.segments = files[count:]
            self.compacted = None

    def start_from(self, compacted: Segment) -> None:
        """Forgets the files that a new compacted log stands for."""
        self.forget(self.files_before(compacted.number))
        self.compacted = compacted
        self.size_bytes += compacted.size_bytes

    def _files(self) -> list[Segment]:
        return [self.compacted, *self.segments] if self.compacted else self.segments

    def _cut_partial_write(self) -> None:
        if self._has_partial_write:
            self.folder.truncate(self.segments[-1].name, self.segments[-1].size_bytes)
            self._has_partial_write = False


def write_writable(folder: Folder, head: Head) -> None:
    """Adds the head's `writable_file`, if that is missing. Call it before the head is written."""
    if writable := records.writable_file(head):
        name = directory.numbered(directory.WRITABLE, writable[0])
        if name not in folder.names():
            replace_file(folder, name, writable[1])


def remove_obsolete_files(
    folder: Folder, head: Head, being_compacted: int | None = None, in_use: Collection[str] = ()
) -> set[str]:
    """Removes the files from before those that the head names, and returns those left `in_use`.

    `being_compacted` is the number of a compacted log that is being written.
    """
    start = head.start.segment
    keeps_compacted = head.compacted_bytes or being_compacted == start
    first_kept = {
        directory.LOG: start,
        directory.STATE: head.state_number,
        directory.COLUMNS: head.columns.first,
        directory.COMPACTED_LOG: start if keeps_compacted else start + 1,
    }
    obsolete = [
        directory.numbered(kind, number)
        for kind, first in first_kept.items()
        for number in directory.numbers_in(folder, kind)
        if number < first
    ]
    for name in obsolete:
        if name not in in_use:
            folder.remove(name)
    return set(obsolete).intersection(in_use)


class LogFiles:
    """Reads cold items from the log, and knows which files a read may still need.

    Any thread may read. Only the table's thread calls `named` and `in_use`.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._progress = np.zeros(1, np.int64)
        self._in_use = weakref.WeakValueDictionary[str, LogFile]()

    def named(self, name: str) -> LogFile:
        return self._in_use.setdefault(name, LogFile(name, str(self._folder.path / name)))

    def in_use(self) -> set[str]:
        return set(self._in_use)

    def progress(self) -> int:
        """A number that rises during a read, unless the disk has stalled."""
        return int(self._progress[0])

    def read_ranges(self, ranges: Ranges, buffer: Bytes) -> None:
        try:
            self._folder.read_ranges(ranges, buffer, self._progress)
        except EOFError as error:
            raise Unreadable(self._folder.path / str(error), "is cut short") from None
        except OSError as error:
            path = self._folder.path / os.path.basename(error.filename)
            if error.errno in _PASSING_ERRORS:
                raise Unavailable(f"cannot read {path} just now: {error.strerror}") from None
            is_missing = isinstance(error, FileNotFoundError)
            problem = "is missing" if is_missing else f"fails to read ({error.strerror})"
            raise Unreadable(path, problem) from None

"""A table's log: numbered records, in files that are added at the end and removed at the front."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.disk import files
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.v1.storage_pb2 import Position, Record

# A segment is about a sixteenth of the log, so a few live items keep few dead ones on disk.
_SEGMENTS = 16
MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 1 << 20, 256 << 20


@dataclass
class Segment:
    """One file of the log."""

    number: int
    first_record: int
    size_bytes: int = 0
    next_key: int = 0  # above the keys of its items; 0 while it has none

    @property
    def name(self) -> str:
        return files.numbered(files.LOG, self.number)


class Log:
    """Owns the list of the log's files, and the number of the next record.

    It has no lock. While a shard serves, only the journal's exclusive steps change it.
    """

    def __init__(
        self, folder: Folder, table_id: int, segments: list[Segment], next_record: int
    ) -> None:
        self.table_id, self.segments = table_id, segments
        self.size_bytes = sum(segment.size_bytes for segment in segments)
        self._folder, self._next_record = folder, next_record
        self._has_partial_write = False  # which failed, and is still in the last file

    @property
    def start(self) -> Position:
        return Position(segment=self.segments[0].number, record=self.segments[0].first_record)

    @property
    def end(self) -> Position:
        return Position(segment=self.segments[-1].number, record=self._next_record)

    def append(self, record: Record, blocks: Iterable[Block] = (), next_key: int = 0) -> None:
        """If it raises, the log is as it was."""
        wanted = min(max(self.size_bytes // _SEGMENTS, MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
        if self.segments[-1].size_bytes >= wanted:
            self.begin_segment()
        self._cut_partial_write()
        record.number, last = self._next_record, self.segments[-1]
        frame = files.framed(self.table_id, files.serialized(record, blocks))
        try:
            end = self._folder.write(last.name, last.size_bytes, *frame)
        except OSError:
            self._has_partial_write = True
            with contextlib.suppress(OSError):
                self._cut_partial_write()
            raise
        self.size_bytes += end - last.size_bytes
        last.size_bytes, last.next_key = end, max(last.next_key, next_key)
        self._next_record += 1

    def begin_segment(self) -> None:
        self._cut_partial_write()
        segment = Segment(self.segments[-1].number + 1, self._next_record)
        self._folder.create(segment.name)
        self.segments.append(segment)

    def obsolete_segments(self, below_key: int, cleared_key: int) -> int:
        """How many segments at the front hold no item from this key on.

        The last insert stays until a clear, since it holds the schema.
        """
        newest = max(segment.next_key for segment in self.segments)
        for count, segment in enumerate(self.segments[:-1]):
            if segment.next_key > below_key or segment.next_key == newest > cleared_key:
                return count
        return len(self.segments) - 1

    def forget(self, count: int) -> None:
        """The caller removes their files, once the head no longer names them."""
        self.size_bytes -= sum(segment.size_bytes for segment in self.segments[:count])
        del self.segments[:count]

    def _cut_partial_write(self) -> None:
        if self._has_partial_write:
            self._folder.truncate(self.segments[-1].name, self.segments[-1].size_bytes)
            self._has_partial_write = False

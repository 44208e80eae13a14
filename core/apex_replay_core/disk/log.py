"""A table's log: numbered records, in files that are added at the end and removed at the front.

Deletions leave dead items behind a live one, where no file can be removed. So the log may start
with a *base*: a file of the items that were live when its first segment began.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from apex_replay_core.codec.blocks import Block
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.outline import Logged
from apex_replay_core.disk.records import key_after
from apex_replay_proto.v1.storage_pb2 import Position, Record

# A segment is about a sixteenth of the log, so a few live items keep few dead ones on disk.
_SEGMENTS = 16
MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 1 << 20, 256 << 20
_MIN_BASE_SEGMENTS = 2  # a smaller log is not worth a base


@dataclass
class Segment:
    """One file of the log. A base has the number and the first record of the segment after it."""

    number: int
    first_record: int
    size_bytes: int = 0
    next_key: int = 0  # above the keys of its items; 0 while it has none
    items: int = 0
    block_bytes: int = 0
    has_deletions: bool = False
    kind: str = files.LOG

    @property
    def name(self) -> str:
        return files.numbered(self.kind, self.number)

    def append(
        self, folder: Folder, table_id: int, record: Record, blocks: Sequence[Block], outlines: bool
    ) -> Logged | None:
        """Writes a record. If it has items and the log has `outlines`, says where it lies."""
        start, is_outlined = self.size_bytes, outlines and record.HasField("items")
        if is_outlined:
            header, *body = files.framed_with_outline(table_id, record, blocks)
        else:
            header, *body = files.framed(table_id, files.serialized(record, blocks))
        self.note(record, blocks, end := folder.write(self.name, start, header, *body))
        return Logged(self.name, start + len(header), end, record.outline) if is_outlined else None

    def note(self, record: Record, blocks: Sequence[Block], end: int) -> None:
        """Counts a record that ends at this offset."""
        self.size_bytes, items = end, sum(block.items for block in blocks)
        self.has_deletions |= record.HasField("deleted")
        if items:
            self.items += items
            self.block_bytes += record.blocks_end or sum(block.size_bytes for block in blocks)
            self.next_key = key_after(record.items, items)


class Log:
    """Owns the list of the log's files, and the number of the next record.

    It has no lock. While a shard serves, only the journal's exclusive steps change it.
    """

    def __init__(
        self,
        folder: Folder,
        table_id: int,
        segments: list[Segment],
        next_record: int,
        base: Segment | None = None,
    ) -> None:
        self.table_id, self.segments, self.base = table_id, segments, base
        self.size_bytes = sum(file.size_bytes for file in self._files())
        self._folder, self._next_record = folder, next_record
        self.has_outlines = False  # whether new records of items get one
        self._has_partial_write = False  # which failed, and is still in the last file

    @property
    def start(self) -> Position:
        return Position(segment=self.segments[0].number, record=self.segments[0].first_record)

    @property
    def end(self) -> Position:
        return Position(segment=self.segments[-1].number, record=self._next_record)

    def append(self, record: Record, blocks: Sequence[Block] = ()) -> Logged | None:
        """As `Segment.append`. If it raises, the log is as it was."""
        wanted = min(max(self.size_bytes // _SEGMENTS, MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
        if self.segments[-1].size_bytes >= wanted:
            self.begin_segment()
        self._cut_partial_write()
        record.number, last = self._next_record, self.segments[-1]
        start = last.size_bytes
        try:
            logged = last.append(self._folder, self.table_id, record, blocks, self.has_outlines)
        except OSError:
            self._has_partial_write = True
            with contextlib.suppress(OSError):
                self._cut_partial_write()
            raise
        self.size_bytes += last.size_bytes - start
        self._next_record += 1
        return logged

    def begin_segment(self) -> None:
        self._cut_partial_write()
        segment = Segment(self.segments[-1].number + 1, self._next_record)
        self._folder.create(segment.name)
        self.segments.append(segment)

    def obsolete_files(self, below_key: int, cleared_key: int) -> int:
        """How many files at the front hold no item from this key on.

        The last insert stays until a clear, since it holds the schema.
        """
        *closed, _ = found = self._files()
        newest = max(file.next_key for file in found)
        for count, file in enumerate(closed):
            if file.next_key > below_key or file.next_key == newest > cleared_key:
                return count
        return len(closed)

    def files_before(self, segment: int) -> int:
        return bool(self.base) + segment - self.segments[0].number

    def is_mostly_deleted(self, obsolete: int, items: int, block_bytes: int) -> bool:
        """Whether a base with so much would halve what is left after the obsolete files."""
        left = self._files()[obsolete:]
        if sum(file.size_bytes for file in left) < _MIN_BASE_SEGMENTS * MIN_SEGMENT_BYTES:
            return False
        return any(file.has_deletions for file in left) and (
            sum(file.items for file in left) > 2 * items
            or sum(file.block_bytes for file in left) > 2 * block_bytes
        )

    def forget(self, count: int) -> None:
        """The caller removes these oldest files, once the head no longer names them."""
        if count:
            self.size_bytes -= sum(file.size_bytes for file in self._files()[:count])
            self.base, self.segments = None, self.segments[count - bool(self.base) :]

    def start_from(self, base: Segment) -> None:
        """Forgets the files that a new base stands for."""
        self.forget(self.files_before(base.number))
        self.base, self.size_bytes = base, self.size_bytes + base.size_bytes

    def _files(self) -> list[Segment]:
        return [self.base, *self.segments] if self.base else self.segments

    def _cut_partial_write(self) -> None:
        if self._has_partial_write:
            self._folder.truncate(self.segments[-1].name, self.segments[-1].size_bytes)
            self._has_partial_write = False

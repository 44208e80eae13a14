"""Reads the intact records of a table's folder, and tells a torn last write from damage.

The head says how many records the log is *sure* to hold: all that were written, if the machine has
not restarted since, and otherwise those that were synced. A fault among those is damage. A fault
after them is where the log ends. Nothing here changes a file.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from apex_replay_core import keys
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head, Position
from apex_replay_server.storage import directory, parsing, records
from apex_replay_server.storage.directory import (
    COMPACTED_LOG,
    HEAD,
    ITEMS,
    LOG,
    WRITABLE,
    Damage,
    Damaged,
)
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.log import Segment
from apex_replay_server.storage.records import HEAD_BYTES, Entry, Frame

_LOG_KINDS = ("items", "leases", "deleted", "columns")


@dataclass
class DamageReport:
    """Takes the damage that a reading finds, and its progress."""

    stops_at_damage: bool = False
    on_bytes: Callable[[int], None] = lambda _: None
    damage: list[Damage] = field(default_factory=list)

    def add(self, damage: Damage) -> None:
        if self.stops_at_damage:
            raise Damaged(damage)
        self.damage.append(damage)


class FileEntry(NamedTuple):
    """An intact record, and where it lies."""

    entry: Entry
    file: str
    frame: Frame


def stored_head(folder: Folder, shard_index: int) -> Head | None:
    return TableFiles(folder, shard_index, DamageReport()).head


class TableFiles:
    """One table's folder, whose head is read at once. One thread uses it."""

    def __init__(self, folder: Folder, shard_index: int, report: DamageReport) -> None:
        self.folder = folder
        self.report = report
        self._shard_index = shard_index
        self._table_id: int | None = None  # from the first sound frame
        self.head = self._read_head()  # None if it is damaged

    def read(
        self, name: str, kinds: Collection[str], size: int | None = None, skim_before: int = 0
    ) -> Iterator[FileEntry]:
        """The records of a file that must be whole, or must be so for its first `size` bytes."""
        end = 0
        with self.naming_errors(name), self.folder.open(name) as file:
            for frame in records.frames(file, size, skim_before):
                self.report.on_bytes(frame.end - frame.offset)
                end = frame.end
                try:
                    entry = self.parse(frame, kinds)
                except InvalidInput as error:
                    self.damaged(name, str(error))
                else:
                    yield FileEntry(entry, name, frame)
            if end < (1 if size is None else size):
                self.damaged(name, "is cut short" if end else "is empty")

    def read_columns(self, name: str, size: int | None) -> Iterator[Entry]:
        """A file of columns: its first `size` bytes, or else up to the record that ends it."""
        faults = len(self.report.damage)
        for found in self.read(name, ["columns"], size):
            if found.entry.record.columns.ends_file:
                return
            yield found.entry
        if size is None and self.head and faults == len(self.report.damage):
            self.damaged(name, "is cut short")

    def parse(self, frame: Frame, kinds: Collection[str]) -> Entry:
        """Raises InvalidInput, with words that can follow the file's name."""
        if frame.body is None:
            raise InvalidInput(f"is cut short or fails its checksum at byte {frame.offset:,}")
        if self.is_foreign(frame):
            raise InvalidInput(
                "was not written with this folder's head, but for another table or copy"
            )
        self._table_id = frame.table_id
        try:
            return parsing.parse(frame, kinds, self._shard_index)
        except InvalidInput as error:
            raise InvalidInput(f"has a bad record at byte {frame.offset:,}: {error}") from None

    def is_foreign(self, frame: Frame) -> bool:
        return bool(frame.body) and self._table_id not in (None, frame.table_id)

    def damaged(self, name: str, problem: str) -> None:
        self.report.add(Damage(self.folder.path_of(name), problem))

    @contextlib.contextmanager
    def naming_errors(self, name: str) -> Iterator[None]:
        """Reports an OSError as damage to this file."""
        try:
            yield
        except PermissionError:
            raise  # no damage, and nothing to salvage
        except FileNotFoundError:
            self.damaged(name, "is missing")
        except OSError as error:
            self.damaged(name, f"cannot be read: {error.strerror}")

    def _read_head(self) -> Head | None:
        with self.naming_errors(HEAD), self.folder.open(HEAD) as file:
            frame = next(records.frames(file), None)
            try:
                if frame is None:
                    raise InvalidInput("is empty")
                file.seek(frame.end)
                padding = bytes(max(HEAD_BYTES - frame.end, 0))  # a snapshot's may be longer
                if frame.body and file.read(HEAD_BYTES) != padding:
                    raise InvalidInput(f"does not end in zeros at {HEAD_BYTES} bytes")
                head = self.parse(frame, ["head"]).record.head
            except InvalidInput as error:
                self.damaged(HEAD, str(error))
            else:
                head.table_id = frame.table_id
                return self._with_writable(head) if head.writable_id else head
        return None

    def _with_writable(self, head: Head) -> Head | None:
        """That option has a file of its own, without which the head is of no use."""
        number = head.writable_id
        name = directory.numbered(WRITABLE, number)
        head.ClearField("writable_id")
        with self.naming_errors(name), self.folder.open(name) as file:
            data = file.read()
            frame = records.read_frame(file, 0, len(data))
            head.settings.writable.extend(parsing.writable_in(frame))
            wanted = records.writable_file(head)
            if wanted and (number, data) == (wanted[0], b"".join(wanted[1])):
                return head
            self.damaged(name, "is not the one that the head names, or fails its checksum")
        return None


class LogWalk:
    """One pass over a table's log. Afterwards, its attributes say what the log consists of."""

    def __init__(self, files: TableFiles, boot_id: int) -> None:
        self.segments: list[Segment] = []
        self.compacted: Segment | None = None
        self.torn: str | None = None  # the file in which the log ends early
        self.next_key = 0
        self._files = files
        self._folder = files.folder
        self._head = head = files.head
        self._present = directory.numbers_in(files.folder, LOG)
        if head is None:
            self._first = min(self._present, default=0)
            self._sure = Position(record=2**63)
            self._has_compacted = self._first in directory.numbers_in(files.folder, COMPACTED_LOG)
        else:
            self._first = head.start.segment
            self._sure = head.written if head.boot_id == boot_id else head.synced
            self._has_compacted = head.compacted_bytes > 0
        self.next_record = head.start.record if head else 0
        self._knows_next_record = head is not None  # False after a damaged stretch
        # Those of the last record of items.
        self._schema = b""
        self._cleared_key = 0
        self._skim_before: dict[str, int] = {}
        self._skips_items = False

    def every_record(self, whole_bytes: int | None = None) -> Iterator[FileEntry]:
        """With `whole_bytes`, it skims where it can, but for the log's last so many bytes.

        Only a sure record is skimmed, since a torn write is found by reading it.
        """
        if self._head and self._head.HasField("snapshot"):
            yield from self._read_item_files(self._head)
            return
        if whole_bytes is not None:
            self._plan_skimming(whole_bytes)
        if self._has_compacted:
            self.compacted = Segment(self._first, self.next_record, kind=COMPACTED_LOG)
            size_bytes = self._head.compacted_bytes if self._head else None
            yield from self._read_whole(self.compacted, size_bytes)
        yield from self._read_segments(self._first)

    def without_sure_items(self, only_last_files: bool) -> Iterator[FileEntry]:
        """A quick pass, which steps over the sure records of items without reading them.

        With `only_last_files`, it starts at the file in which the sure records end.
        """
        if self._head and self._head.HasField("snapshot"):
            return iter(())
        self._skips_items = True
        if not only_last_files or self._sure.segment == self._first:
            return self._read_segments(self._first)
        # That file starts with the first record that is not sure, unless it has an earlier one.
        name = directory.numbered(LOG, self._sure.segment)
        self.next_record = self._sure.record
        with self._files.naming_errors(name), self._folder.open(name) as file:
            if first := next(records.frames(file), None):
                with contextlib.suppress(InvalidInput):
                    number = self._files.parse(first, _LOG_KINDS).record.number
                    self.next_record = min(number, self._sure.record)
        return self._read_segments(self._sure.segment)

    def _plan_skimming(self, whole_bytes: int) -> None:
        names = [directory.numbered(LOG, n) for n in self._present if n >= self._first]
        if self._has_compacted:
            names.insert(0, directory.numbered(COMPACTED_LOG, self._first))
        for name in reversed(names):
            with contextlib.suppress(OSError):  # which the reading will name
                size = self._folder.size_bytes(name)
                self._skim_before[name] = size - whole_bytes
                whole_bytes = max(whole_bytes - size, 0)

    def _read_item_files(self, head: Head) -> Iterator[FileEntry]:
        """A snapshot's. It numbers their items anew, since deletions may have followed a file."""
        listed = head.snapshot.item_files
        files = [Segment(each.first_key, 0, kind=ITEMS) for each in listed]
        number = head.inserted - sum(each.items for each in listed)
        for index, (file, promised) in enumerate(zip(files, listed, strict=True)):
            for following in files[index + 1 : index + 2]:
                self._folder.read_ahead(following.name)
            faults = len(self._files.report.damage)
            for found in self._read_whole(file, promised.size_bytes):
                found.entry.record.items.inserted = number
                number += found.entry.items
                yield found
            is_as_listed = (file.items, file.next_key - keys.STEP) == (
                promised.items,
                promised.last_key,
            )
            if not is_as_listed and faults == len(self._files.report.damage):
                self._files.damaged(file.name, "has other items than the head says")

    def _read_whole(self, file: Segment, size_bytes: int | None) -> Iterator[FileEntry]:
        """A file of items that was synced before any head named it."""
        skim_before = self._skim_before.get(file.name, 0)
        for found in self._files.read(file.name, ["items"], size_bytes, skim_before):
            try:
                self._check_order(found.entry, found.frame)
            except InvalidInput as error:
                self._files.damaged(file.name, str(error))
            else:
                self._count(file, found.entry, found.frame)
                yield found

    def _read_segments(self, first: int) -> Iterator[FileEntry]:
        numbers = [number for number in self._present if number >= first]
        reads_every_byte = not (self._skim_before or self._skips_items)
        wanted = first
        for number in numbers:
            if number > wanted:
                self._report_missing(wanted, number)
            if self.torn:
                return
            if reads_every_byte and number < numbers[-1]:
                self._folder.read_ahead(directory.numbered(LOG, number + 1))
            segment = Segment(number, self.next_record)
            self.segments.append(segment)
            with self._files.naming_errors(segment.name), self._folder.open(segment.name) as file:
                yield from self._read_segment(segment, file)
            if self.torn:
                return
            wanted = number + 1
        if self._head is None:
            return
        if wanted <= self._sure.segment:
            self._report_missing(wanted, self._sure.segment + 1)
        elif self._knows_next_record and self._is_next_sure():
            self._files.damaged(self.segments[-1].name, "is cut short")

    def _read_segment(self, segment: Segment, file: BinaryIO) -> Iterator[FileEntry]:
        size = file.seek(0, os.SEEK_END)
        offset = 0
        while offset < size and not self.torn:
            is_sure = self._knows_next_record and self._is_next_sure()
            if is_sure and self._skips_items and (end := records.end_of_items(file, offset, size)):
                self.next_record += 1
                offset = end
                continue
            skim_before = self._skim_before.get(segment.name, 0) if is_sure else 0
            frame = records.read_frame(file, offset, size, skim_before)
            self._files.report.on_bytes(frame.end - offset)
            offset = frame.end
            if entry := self._take(segment, frame):
                yield FileEntry(entry, segment.name, frame)

    def _take(self, segment: Segment, frame: Frame) -> Entry | None:
        """The frame's record; or None, if the frame is damaged or the log ends before it."""
        try:
            entry = self._files.parse(frame, _LOG_KINDS)
            self._check_order(entry, frame)
        except InvalidInput as error:
            if self._is_next_sure() or self._files.is_foreign(frame):
                self._files.damaged(segment.name, str(error))
                self._knows_next_record = False
            else:
                self.torn = segment.name
            return None
        if self._knows_next_record and entry.record.number != self.next_record:
            if not self._is_next_sure():
                self.torn = segment.name
                return None
            self._report_gap(segment, frame)
        self.next_record = entry.record.number + 1
        self._knows_next_record = True
        self._count(segment, entry, frame)
        return entry

    def _is_next_sure(self) -> bool:
        return self.next_record < self._sure.record

    def _check_order(self, entry: Entry, frame: Frame) -> None:
        """Keys rise through the log, and the schema changes only with a clear."""
        if entry.kind != "items":
            return
        items = entry.record.items
        if items.cleared_key == self._cleared_key:
            follows = self._schema in (b"", items.schema)
        else:
            follows = items.cleared_key > self._cleared_key
        if not follows or items.first_key < self.next_key:
            raise InvalidInput(out_of_place(frame))

    def _count(self, file: Segment, entry: Entry, frame: Frame) -> None:
        file.count(entry, frame.end)
        if entry.kind == "items":
            items = entry.record.items
            self.next_key = file.next_key
            self._schema = items.schema
            self._cleared_key = items.cleared_key

    def _report_gap(self, segment: Segment, frame: Frame) -> None:
        """Some records are missing before this frame."""
        if frame.offset or len(self.segments) == 1:
            self._files.damaged(segment.name, f"lacks records before byte {frame.offset:,}")
        else:
            before = self.segments[-2]
            self._files.damaged(before.name, "is cut short" if before.size_bytes else "is empty")

    def _report_missing(self, first: int, stop: int) -> None:
        """The files with these numbers are missing."""
        if self._head and first > self._sure.segment:
            self.torn = directory.numbered(LOG, stop)
            return
        more = f", and so are the {stop - first - 1} after it" if stop > first + 1 else ""
        self._files.damaged(directory.numbered(LOG, first), f"is missing{more}")
        self._knows_next_record = False


def out_of_place(frame: Frame) -> str:
    return f"has a record at byte {frame.offset:,} that is out of place"

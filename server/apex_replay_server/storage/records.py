"""Records, and the checksummed frames that hold them in a table's files.

A frame's checksum shows that a record is as it was written. `parse` checks that it makes sense.
"""

import functools
import io
import itertools
import os
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from zlib_ng.zlib_ng import crc32  # zlib's own takes 20 times as long

from apex_replay_core import end_marks, keys, limits
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import (
    Columns,
    Head,
    Items,
    LeasedItems,
    PieceChecksums,
    Priorities,
    Record,
)
from apex_replay_server.table.store import piece_checksums
from apex_replay_server.table.store.piece_checksums import LoggedRecord

# The magic, the body's length, a CRC-32 of the rest, and the table_id.
HEADER = struct.Struct("<4sIIQ")
HEAD_BYTES = 512  # one sector, so that a disk replaces the head whole or not at all
MIN_SKIMMED_BYTES = 1 << 16  # a smaller frame is read faster whole

_MAGIC = b"ARec"
_SEARCH_BYTES = 1 << 20
_BLOCKS_TAG = Record(blocks=[pb.Block()]).SerializeToString()[:1]
_BLOCKS_END_TAG = Record(blocks_end=1).SerializeToString()[0]
_BLOCKS_END = struct.Struct("<BI")  # the last field of a record that has piece checksums
_MAX_NUMBER = 2**63 - 2**56  # leaves room to add to any counter or key within an int64
_MAX_COLUMN_FILES = 1 << 20
_MAX_TIME_S = 2.0**40
_MAX_PRIORITY_BITS = np.float64(2 * limits.PRIORITY).view(np.uint64)


class Entry(NamedTuple):
    """A record and its blocks, which are kept outside the message so that they are not copied."""

    record: Record
    blocks: Sequence[Block] = ()  # with no records or pools, if their frame was skimmed

    @property
    def kind(self) -> str:
        return self.record.WhichOneof("kind") or ""

    @property
    def items(self) -> int:
        return sum(block.items for block in self.blocks)

    def serialized(self) -> bytes:
        return framing.write(self.blocks, self.record.SerializeToString())


class Frame(NamedTuple):
    """A stretch of a file: one record, or all that lies between two sound frames."""

    offset: int
    end: int
    body: bytes | None  # None if the stretch is not a sound frame
    table_id: int = 0
    is_skimmed: bool = False  # the body lacks its blocks, which were not read


# Writing frames


def framed(table_id: int, body: bytes) -> list[bytes]:
    return [HEADER.pack(_MAGIC, len(body), _checksum(table_id, body), table_id), body]


def framed_entry(table_id: int, entry: Entry, with_pieces: bool = False) -> list[bytes]:
    """With `with_pieces`, it first adds the piece checksums to a record of items."""
    record = entry.record
    if not (with_pieces and entry.kind == "items"):
        return framed(table_id, entry.serialized())
    front = framing.write(entry.blocks)
    views = framing.read(front, Record)[0]
    record.pieces.CopyFrom(_pieces_of(record.items, table_id, front, views, len(front)))
    rest = record.SerializeToString() + _BLOCKS_END.pack(_BLOCKS_END_TAG, len(front))
    checksum = crc32(rest, piece_checksums.pieces_of(record.pieces)[1].item(-1))
    return [HEADER.pack(_MAGIC, len(front) + len(rest), checksum, table_id), front, rest]


def head_sector(head: Head) -> bytes:
    """If the head has a `writable_file`, that must be on the disk first."""
    record = Record(head=head)
    if writable := writable_file(head):
        record.head.writable_id = writable[0]
        record.head.settings.ClearField("writable")
    return b"".join(framed_entry(head.table_id, Entry(record))).ljust(HEAD_BYTES, b"\0")


def writable_file(head: Head) -> tuple[int, list[bytes]] | None:
    """The number and bytes of the file that holds the option `writable`, if the head needs one."""
    if not head.settings.writable or head.HasField("snapshot"):
        return None
    body = Record(head=Head(settings={"writable": head.settings.writable})).SerializeToString()
    return crc32(body) or 1, framed(head.table_id, body)


# Reading frames


def frames(file: BinaryIO, at_most: int | None = None, skim_before: int = 0) -> Iterator[Frame]:
    """Covers the file, or its first `at_most` bytes, without gaps."""
    size = file.seek(0, os.SEEK_END)
    if at_most is not None:
        size = min(size, at_most)
    offset = 0
    while offset < size:
        frame = read_frame(file, offset, size, skim_before)
        yield frame
        offset = frame.end


def read_frame(file: BinaryIO, offset: int, size: int, skim_before: int = 0) -> Frame:
    """Skims a frame that ends by the offset `skim_before`, if it has piece checksums."""
    if frame := _sound_frame(file, offset, size, skim_before):
        return frame
    end = _next_magic(file, offset + 1, size)
    while end < size and not _sound_frame(file, end, size, skim_before):
        end = _next_magic(file, end + 1, size)
    return Frame(offset, end, None)


def end_of_items(file: BinaryIO, offset: int, size: int) -> int | None:
    """Where this frame ends, if it seems to hold blocks. It reads and checks only the header."""
    end = _read_header(file, offset, size)[0]
    return end if end and file.read(1) == _BLOCKS_TAG else None


def _read_header(file: BinaryIO, offset: int, size: int) -> tuple[int, int, int]:
    """The frame's end, checksum and table_id. The end is 0 if no frame starts here."""
    file.seek(offset)
    header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
    magic, length, checksum, table_id = HEADER.unpack(header)
    end = offset + HEADER.size + length
    is_frame = magic == _MAGIC and length and end <= size
    return (end if is_frame else 0), checksum, table_id


def _sound_frame(file: BinaryIO, offset: int, size: int, skim_before: int) -> Frame | None:
    end, checksum, table_id = _read_header(file, offset, size)
    if not end:
        return None
    length = end - offset - HEADER.size
    if end <= skim_before and length >= MIN_SKIMMED_BYTES:
        if rest := _after_blocks(file, end, length, table_id, checksum):
            return Frame(offset, end, rest, table_id, is_skimmed=True)
        file.seek(end - length)
    body = file.read(length)
    return Frame(offset, end, body, table_id) if _checksum(table_id, body) == checksum else None


def _after_blocks(
    file: BinaryIO, end: int, length: int, table_id: int, checksum: int
) -> bytes | None:
    """What follows the blocks in a frame's body, if its piece checksums lead to the frame's."""
    file.seek(end - _BLOCKS_END.size)
    tag, blocks_end = _BLOCKS_END.unpack(file.read(_BLOCKS_END.size).ljust(_BLOCKS_END.size, b"\0"))
    if tag != _BLOCKS_END_TAG or blocks_end >= length:
        return None
    file.seek(end - length + blocks_end)
    rest = file.read(length - blocks_end)
    try:
        edges, checksums = piece_checksums.pieces_of(Record.FromString(rest).pieces)
    except (DecodeError, UnicodeDecodeError, InvalidInput):
        return None
    if not len(edges) or edges[-1] != blocks_end or checksums[0] != _checksum(table_id, b""):
        return None
    return rest if crc32(rest, checksums.item(-1)) == checksum else None


def _next_magic(file: BinaryIO, offset: int, size: int) -> int:
    for start in range(offset, size, _SEARCH_BYTES):
        file.seek(start)
        if (found := file.read(_SEARCH_BYTES + len(_MAGIC) - 1).find(_MAGIC)) >= 0:
            return min(start + found, size)
    return size


def _checksum(table_id: int, body: bytes) -> int:
    return crc32(body, crc32(table_id.to_bytes(8, "little")))


# What a record holds


def parse(frame: Frame, kinds: Collection[str], shard_index: int) -> Entry:
    """Raises InvalidInput unless the frame holds a sensible record of one of these kinds."""
    try:
        found, record = framing.read(frame.body or b"", Record)
        if frame.is_skimmed:
            _require(record.HasField("items") and not found, "it is of the wrong kind")
            found = piece_checksums.bare_blocks(schema_of(record.items), record.pieces)
        entry = Entry(record, found)
        _require(entry.kind in kinds, "it is of the wrong kind")
        _check(entry, range(shard_index, shard_index + 1))
        if entry.kind in ("items", "leased_items") and not frame.is_skimmed:
            blocks.check(schema_of(getattr(record, entry.kind)), *found)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput("it does not parse") from None
    return entry


def writable_in(frame: Frame) -> list[str]:
    """For the frame of a `writable_file`."""
    try:
        return list(Record.FromString(frame.body or b"").head.settings.writable)
    except (DecodeError, UnicodeDecodeError):
        return []


def head_in(data: bytes, shard_index: int) -> Head | None:
    """For the bytes of a head's file. None if they are not sound."""
    try:
        return parse(read_frame(io.BytesIO(data), 0, len(data)), ["head"], shard_index).record.head
    except InvalidInput:
        return None


def locate(file: str, frame: Frame, entry: Entry) -> LoggedRecord:
    """For a record of items. If the frame has its blocks, the piece checksums come from those."""
    record = entry.record
    pieces = record.pieces
    if frame.body and not frame.is_skimmed:
        end = record.blocks_end or len(frame.body)
        pieces = _pieces_of(record.items, frame.table_id, frame.body, entry.blocks, end)
    return LoggedRecord(
        file=file,
        body_at=frame.offset + HEADER.size,
        end=frame.end,
        pieces=pieces,
        schema=schema_of(record.items),
        keys=item_keys(record.items, entry.items),
        born_s=record.items.born_s,
    )


def _pieces_of(
    items: Items, table_id: int, body: bytes, views: Sequence[Block], end: int
) -> PieceChecksums:
    return piece_checksums.compute(schema_of(items), body, views, end, _checksum(table_id, b""))


def new_items(
    schema: Schema, first_key: int, inserted: int, priorities: Floats, born_s: float
) -> Items:
    return Items(
        schema=schema.serialized,
        key_order=schema.key_order,
        first_key=first_key,
        inserted=inserted,
        priorities=priorities.tobytes(),
        born_s=born_s,
    )


def schema_of(record: Items | LeasedItems) -> Schema:
    return _schema(record.schema, tuple(record.key_order))


@functools.lru_cache(maxsize=4)
def _schema(data: bytes, key_order: tuple[int, ...]) -> Schema:
    return Schema.from_proto(pb.Node.FromString(data), key_order)


def keys_of(data: bytes, count: int | None = None) -> Ints:
    return from_bytes("keys", data, np.int64, count)


def item_keys(items: Items, count: int) -> Ints:
    if listed := items.keys:
        return keys_of(listed, count)
    return np.arange(items.first_key, items.first_key + keys.STEP * count, keys.STEP)


def key_after(items: Items, count: int) -> int:
    """The next key after those of a record's `count` items."""
    if listed := items.keys:
        return int(keys_of(listed)[-1]) + keys.STEP
    return items.first_key + keys.STEP * count


def are_consecutive(rising_keys: Ints) -> bool:
    """Whether there are any, and each is the next after the one before it."""
    count = len(rising_keys)
    return count > 0 and rising_keys.item(-1) - rising_keys.item(0) == keys.STEP * (count - 1)


def priorities_entry(rising_keys: Ints, priorities: Floats) -> Entry:
    record = Record()
    record.priorities.priorities = priorities.tobytes()
    if are_consecutive(rising_keys):
        record.priorities.first_key = rising_keys.item(0)
    else:
        record.priorities.keys = rising_keys.tobytes()
    return Entry(record)


def priority_keys(record: Priorities) -> Ints:
    if listed := record.keys:
        return keys_of(listed)
    return record.first_key + keys.STEP * np.arange(len(record.priorities) // 8)


def block_times(record: Items | LeasedItems, count: int) -> list[float]:
    """The time of insertion of each of a record's `count` blocks."""
    if isinstance(record, Items) and (listed := record.block_born_s):
        times: list[float] = from_bytes("block_born_s", listed, np.float64, count).tolist()
        return times
    return [record.born_s] * count


def check_unstored(entry: Entry) -> None:
    """Raises InvalidInput unless these items could be inserted into a table of their schema."""
    unstored = entry.record.unstored
    if end_marks.are_in(entry.blocks):
        end_marks.checked_runs(entry.blocks[0])
        return
    _require(0 < entry.items <= limits.REQUEST_ITEMS, "its number of items is out of range")
    blocks.check(Schema.from_proto(unstored.schema, tuple(unstored.key_order)), *entry.blocks)
    given = priorities_of(unstored.priorities, entry.items)
    _require(not (np.abs(given) > 2 * limits.PRIORITY).any(), "a priority is out of range")


def priorities_of(data: bytes, count: int) -> Floats:
    return from_bytes("priorities", data, np.float64, count)


def _check(entry: Entry, shard: range) -> None:
    record = entry.record
    match entry.kind:
        case "head":
            _check_head(record.head, shard)
        case "items":
            items = record.items
            _check_items(entry, items)
            _check_keys(np.array([items.first_key]), shard)
            _require(0 <= items.cleared_key <= items.first_key, "it comes before its clear")
            _require(items.inserted < _MAX_NUMBER, "its counter is out of range")
            _check_times(items.block_born_s, len(entry.blocks))
            _check_times(items.item_born_s, entry.items)
            if items.keys:
                _check_keys(listed := keys_of(items.keys, entry.items), shard)
                are_rising = listed[0] == items.first_key and (np.diff(listed) > 0).all()
                _require(are_rising, "its keys do not rise from its first")
        case "deleted":
            _check_keys(keys_of(record.deleted.keys), shard)
            deleted = record.deleted
            counters = (deleted.deleted, deleted.used_up, deleted.reservoir_seen)
            _require(max(counters) < _MAX_NUMBER, "its counter is out of range")
        case "columns":
            _require(len(record.columns.columns) == len(entry.blocks), "it lacks some values")
            for column, block in zip(record.columns.columns, entry.blocks, strict=True):
                _check_column(column, block, shard)
        case "leased_items":
            _check_items(entry, record.leased_items)
            _check_keys(keys_of(record.leased_items.keys, entry.items), shard)
        case "priorities":
            _check_keys(found := priority_keys(record.priorities), shard)
            _check_priorities(record.priorities.priorities, len(found))
        case "unstored":
            check_unstored(entry)
        case "writers":
            _require(len(record.writers.progress) % 24 == 0, "it has part of a writer")
            _check_keys(keys_of(record.writers.progress)[2::3], shard)
        case "leases":
            spans = [record.leases.returned_spans, *(each.spans for each in record.leases.leases)]
            _require(all(len(each) % 16 == 0 for each in spans), "it has part of a span")


def _check_head(head: Head, shard: range) -> None:
    _check_keys(np.array([head.first_key, head.next_key]), shard)
    counters = (head.inserted, head.sampled, head.stale_updates, head.refusals, head.batches)
    item_files = head.snapshot.item_files
    places = (head.start, head.synced, head.written)
    segments = [place.segment for place in places]
    records = [place.record for place in places]
    _require(
        0 <= head.cleared_key <= head.first_key <= head.next_key
        and max(*counters, head.deleted, head.used_up, head.reservoir_seen, *records) < _MAX_NUMBER
        and max(*segments, head.state_number, head.columns.first) < 10**17
        and head.columns.count < _MAX_COLUMN_FILES
        and sum(file.items for file in item_files) <= head.inserted
        and all(file.first_key <= file.last_key for file in item_files)
        and all(one.last_key < after.first_key for one, after in itertools.pairwise(item_files))
        and np.isfinite([head.total_sample_age_s, head.lead_offset]).all()
        and (segments, records) == (sorted(segments), sorted(records)),
        "its numbers contradict each other",
    )


def _check_column(column: Columns.Column, block: Block, shard: range) -> None:
    _check_keys(found := keys_of(column.keys, block.items), shard)
    _require(len(found) and (np.diff(found) > 0).all(), "its keys do not rise")
    row_bytes, rest = divmod(len(block.records), len(found))
    _require(not rest, "it has part of a value")
    if column.is_variable:
        sizes = from_bytes("sizes", block.records, np.uint32)
        is_whole = row_bytes % sizes.itemsize == 0 and sizes.sum(dtype=np.int64) == len(block.pool)
        _require(is_whole, "it has part of a value")


def _check_items(entry: Entry, record: Items | LeasedItems) -> None:
    _require(0 < entry.items <= limits.REQUEST_ITEMS, "its number of items is out of range")
    _require(0 <= record.born_s < _MAX_TIME_S, "its time is out of range")
    _check_priorities(record.priorities, entry.items)


def _check_times(data: bytes, count: int) -> None:
    if data:
        times = from_bytes("times", data, np.float64, count)
        _require(0 <= times.min() <= times.max() < _MAX_TIME_S, "a time is out of range")


def _check_keys(found: Ints, shard: range) -> None:
    try:
        keys.check(found, shard)
    except InvalidInput:
        raise InvalidInput("it has keys that are not this shard's") from None
    _require(found.max(initial=0) < _MAX_NUMBER, "a key is out of range")


def _check_priorities(data: bytes, count: int) -> None:
    # As unsigned integers, floats from 0 on keep their order, and negatives and NaN come last.
    highest = from_bytes("priorities", data, np.uint64, count).max(initial=0)
    _require(highest <= _MAX_PRIORITY_BITS, "a priority is out of range")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidInput(problem)

"""Records, and the checksummed frames that hold them in a table's files.

A frame's checksum shows that a record is as it was written, and parsing.py that it makes sense.
"""

import functools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from zlib_ng.zlib_ng import crc32  # zlib's own takes 20 times as long

from apex_replay_core import keys
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import (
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
        are_ends_exact=schema.has_episodes,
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


def priorities_of(data: bytes, count: int) -> Floats:
    return from_bytes("priorities", data, np.float64, count)

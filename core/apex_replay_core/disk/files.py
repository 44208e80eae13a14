"""The files of a table's folder: their names, and the checksummed frames that they hold."""

import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from zlib_ng.zlib_ng import crc32  # zlib's own takes 20 times as long

from apex_replay_core.codec.blocks import Block
from apex_replay_core.disk import outline, records
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import InvalidInput
from apex_replay_core.net import framing
from apex_replay_proto.v1.storage_pb2 import Head, Record

HEAD, PARAMS, LOG, STATE, BASE = "head", "params", "log", "state", "base"
RESERVE = "reserve"
UNFINISHED = ".new"
# One sector, so that a disk replaces it whole or not at all.
HEAD_BYTES = 512

_MAGIC = b"ARec"
_FRAME = struct.Struct("<4sIIQ")  # the magic, the body's length, a CRC-32 of the rest, a table_id
_SEARCH_BYTES = 1 << 20
_BLOCKS_END = struct.Struct("<BI")  # the last field of a record that has an outline
_BLOCKS_END_TAG = Record(blocks_end=1).SerializeToString()[0]
MIN_SKIMMED_BYTES = 1 << 16  # a smaller frame is read faster whole


class Damage(NamedTuple):
    path: Path
    problem: str

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


class Damaged(Exception):
    """Stops a reading at its first Damage."""

    def __init__(self, damage: Damage) -> None:
        super().__init__(
            f"{damage}. Damaged data is neither served nor changed. `apex-replay verify` lists all "
            "that is wrong; put a copy back, or add --salvage to keep what is intact."
        )


class Frame(NamedTuple):
    offset: int
    end: int
    body: bytes | None  # None for a stretch of the file that is no sound frame
    table_id: int = 0
    is_skimmed: bool = False  # the body lacks its blocks, which were not read

    @property
    def body_at(self) -> int:
        return self.offset + _FRAME.size


def numbered(kind: str, number: int) -> str:
    return f"{kind}-{number:08}"


def numbers_in(folder: Folder, kind: str) -> list[int]:
    names = folder.names()
    found = (int(m[1]) for name in names if (m := re.fullmatch(rf"{kind}-([0-9]{{8,18}})", name)))
    return sorted({number for number in found if numbered(kind, number) in names})


def serialized(record: Record, blocks: Iterable[Block] = ()) -> bytes:
    return framing.write(blocks, record.SerializeToString())


def framed(table_id: int, body: bytes) -> tuple[bytes, bytes]:
    return _FRAME.pack(_MAGIC, len(body), _checksum(table_id, body), table_id), body


def framed_with_outline(
    table_id: int, record: Record, blocks: Iterable[Block]
) -> tuple[bytes, bytes, bytes]:
    """As `framed`, for a record of items, to which it adds its outline."""
    front, schema = framing.write(blocks), records.schema_of(record.items)
    views, first = framing.read(front, Record)[0], _checksum(table_id, b"")
    record.outline.CopyFrom(outline.outline_of(schema, front, views, len(front), first))
    rest = record.SerializeToString() + _BLOCKS_END.pack(_BLOCKS_END_TAG, len(front))
    checksum = crc32(rest, outline.pieces_of(record.outline)[1].item(-1))
    return _FRAME.pack(_MAGIC, len(front) + len(rest), checksum, table_id), front, rest


def logged_as(name: str, frame: Frame, parsed: records.Parsed) -> outline.Logged:
    """For a record of items that was read. It need not have been written with an outline."""
    found, schema = parsed.record.outline, records.schema_of(parsed.record.items)
    if frame.body and not frame.is_skimmed:
        end, first = parsed.record.blocks_end or len(frame.body), _checksum(frame.table_id, b"")
        found = outline.outline_of(schema, frame.body, parsed.blocks, end, first)
    return outline.Logged(name, frame.body_at, frame.end, found)


def head_sector(head: Head) -> bytes:
    return b"".join(framed(head.table_id, Record(head=head).SerializeToString())).ljust(
        HEAD_BYTES, b"\0"
    )


def write_head(folder: Folder, head: Head) -> None:
    folder.write(HEAD, 0, head_sector(head))


def replace(folder: Folder, name: str, pieces: Iterable[bytes]) -> int:
    """Writes a whole file, which a crash leaves as it was or as it is to be. Returns its size."""
    size, unfinished = 0, name + UNFINISHED
    try:
        folder.create(unfinished)
        for piece in pieces:
            size = folder.write(unfinished, size, piece)
        folder.sync_file(unfinished)
    except OSError:
        folder.remove(unfinished)
        raise
    folder.rename(unfinished, name)
    folder.sync_names()
    return size


def frames(
    file: BinaryIO, at_most: int | None = None, may_skim: Callable[[int], bool] = lambda _: False
) -> Iterator[Frame]:
    """Covers the file, or so many bytes of it, without gaps. `may_skim` is given a frame's end."""
    offset, size = 0, file.seek(0, os.SEEK_END)
    size = size if at_most is None else min(size, at_most)
    while offset < size:
        frame = _frame_at(file, offset, size, may_skim)
        frame = frame or Frame(offset, _next_magic(file, offset + 1, size), None)
        yield frame
        offset = frame.end


def _checksum(table_id: int, body: bytes) -> int:
    return crc32(body, crc32(table_id.to_bytes(8, "little")))


def _frame_at(
    file: BinaryIO, offset: int, size: int, may_skim: Callable[[int], bool]
) -> Frame | None:
    file.seek(offset)
    if len(header := file.read(_FRAME.size)) < _FRAME.size:
        return None
    magic, length, checksum, table_id = _FRAME.unpack(header)
    end = offset + _FRAME.size + length
    if magic != _MAGIC or not length or end > size:
        return None
    if length >= MIN_SKIMMED_BYTES and may_skim(end):
        if rest := _after_blocks(file, end, length, _checksum(table_id, b""), checksum):
            return Frame(offset, end, rest, table_id, is_skimmed=True)
        file.seek(end - length)
    body = file.read(length)
    return Frame(offset, end, body, table_id) if _checksum(table_id, body) == checksum else None


def _after_blocks(file: BinaryIO, end: int, length: int, first: int, checksum: int) -> bytes | None:
    """The rest of a frame's body, if it has an outline that leads from `first` to its checksum."""
    file.seek(end - _BLOCKS_END.size)
    tag, blocks_end = _BLOCKS_END.unpack(file.read(_BLOCKS_END.size).ljust(_BLOCKS_END.size, b"\0"))
    if tag != _BLOCKS_END_TAG or blocks_end >= length:
        return None
    file.seek(end - length + blocks_end)
    try:
        edges, checksums = outline.pieces_of(
            Record.FromString(rest := file.read(length - blocks_end)).outline
        )
    except (DecodeError, UnicodeDecodeError, InvalidInput):
        return None
    is_sound = len(edges) and (edges[-1], checksums[0]) == (blocks_end, first)
    return rest if is_sound and crc32(rest, checksums.item(-1)) == checksum else None


def _next_magic(file: BinaryIO, offset: int, size: int) -> int:
    for start in range(offset, size, _SEARCH_BYTES):
        file.seek(start)
        if (found := file.read(_SEARCH_BYTES + len(_MAGIC) - 1).find(_MAGIC)) >= 0:
            return min(start + found, size)
    return size

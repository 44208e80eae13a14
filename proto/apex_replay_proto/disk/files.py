"""The files of a table's folder: their names, and the checksummed frames that they hold."""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32  # zlib's own takes 20 times as long

from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.net import framing
from apex_replay_proto.v1.storage_pb2 import Head, Record

HEAD, PARAMS, LOG, STATE, BASE = "head", "params", "log", "state", "base"
RESERVE = "reserve"
UNFINISHED = ".new"
# One sector, so that a disk replaces it whole or not at all.
HEAD_BYTES = 512

_MAGIC = b"ARec"
_FRAME = struct.Struct("<4sIIQ")  # the magic, the body's length, a CRC-32 of the rest, a table_id
_SEARCH_BYTES = 1 << 20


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


def frames(file: BinaryIO, at_most: int | None = None) -> Iterator[Frame]:
    """Covers the file, or so many bytes of it, without gaps."""
    offset, size = 0, file.seek(0, os.SEEK_END)
    size = size if at_most is None else min(size, at_most)
    while offset < size:
        frame = _frame_at(file, offset, size)
        frame = frame or Frame(offset, _next_magic(file, offset + 1, size), None)
        yield frame
        offset = frame.end


def _checksum(table_id: int, body: bytes) -> int:
    return crc32(body, crc32(table_id.to_bytes(8, "little")))


def _frame_at(file: BinaryIO, offset: int, size: int) -> Frame | None:
    file.seek(offset)
    if len(header := file.read(_FRAME.size)) < _FRAME.size:
        return None
    magic, length, checksum, table_id = _FRAME.unpack(header)
    end = offset + _FRAME.size + length
    if magic != _MAGIC or not length or end > size:
        return None
    body = file.read(length)
    return Frame(offset, end, body, table_id) if _checksum(table_id, body) == checksum else None


def _next_magic(file: BinaryIO, offset: int, size: int) -> int:
    for start in range(offset, size, _SEARCH_BYTES):
        file.seek(start)
        if (found := file.read(_SEARCH_BYTES + len(_MAGIC) - 1).find(_MAGIC)) >= 0:
            return min(start + found, size)
    return size

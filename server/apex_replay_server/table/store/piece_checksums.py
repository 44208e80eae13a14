"""Checksums with which a part of a logged record's blocks can be read and checked alone.

The blocks are cut into *pieces* of about a page, such that no item's record and no chain of frames
is cut. The log keeps the record's running CRC-32 at each edge between pieces.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from apex_replay_core.arrays import Array, Buffer, Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block, Layout
from apex_replay_core.codec.kernels.twin import HEADER, KIND_SHIFT
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import PieceChecksums

PIECE_BYTES = 4096
CHECKSUM_BYTES = 4  # no piece is shorter


class LoggedRecord(NamedTuple):
    """Where a record of items lies in the log, and which items it has."""

    file: str
    body_at: int
    end: int
    pieces: PieceChecksums
    schema: Schema
    keys: Ints
    born_s: float


def compute(
    schema: Schema, body: bytes, views: Sequence[Block], end: int, crc: int
) -> PieceChecksums:
    """`views` are checked blocks within body[:end]. `crc` is the checksum before the body."""
    pieces = PieceChecksums()
    cuts = []
    for block in views:
        layout = blocks.layout_of(schema, block.splits)
        records_at = _offset_in(body, block.records)
        pool_at = _offset_in(body, block.pool) if len(block.pool) else records_at
        bare = block._replace(records=b"", pool=b"").to_proto()
        pieces.places.add(
            block=bare, pool_at=pool_at, pool_bytes=len(block.pool), records_at=records_at
        )
        rows = np.arange(0, block.items, max(PIECE_BYTES // layout.record_bytes, 1))
        cuts += [pool_at + _chain_starts(layout, block), records_at + layout.record_bytes * rows]
    edges = _edges(np.sort(np.concatenate(cuts)), end)
    data = memoryview(body)
    checksums = [crc]
    for start, stop in itertools.pairwise(edges.tolist()):
        checksums.append(crc32(data[start:stop], checksums[-1]))
    pieces.edges = edges.astype(np.uint32).tobytes()
    pieces.checksums = np.array(checksums, np.uint32).tobytes()
    return pieces


def pieces_of(pieces: PieceChecksums) -> tuple[Array, Array]:
    """The edges, and the checksum at each."""
    edges = from_bytes("edges", pieces.edges, np.uint32)
    return edges, from_bytes("checksums", pieces.checksums, np.uint32, len(edges))


def bare_blocks(schema: Schema, pieces: PieceChecksums) -> list[Block]:
    """The blocks without their records and pools. Raises InvalidInput if `pieces` is unsound."""
    edges = pieces_of(pieces)[0].astype(np.int64)
    if len(edges) < 2 or edges[0] or np.diff(edges).min() < CHECKSUM_BYTES:
        raise InvalidInput("its pieces do not follow each other")
    found = []
    done = 0
    for place in pieces.places:
        block = Block.from_proto(place.block)._replace(records=b"", pool=b"")
        blocks.check_runs(schema, block)
        is_in_order = done <= place.pool_at <= place.records_at - place.pool_bytes
        done = place.records_at + block.items * blocks.layout_of(schema, block.splits).record_bytes
        if not (block.items and is_in_order and done <= edges[-1]):
            raise InvalidInput("its blocks do not follow each other")
        found.append(block)
    return found


def _offset_in(body: bytes, part: Buffer) -> int:
    start, own = (np.frombuffer(each, np.uint8).ctypes.data for each in (body, part))
    if not start <= own < start + len(body):
        raise InvalidInput("its blocks are not at its front")
    return int(own - start)


def _chain_starts(layout: Layout, block: Block) -> Ints:
    """The offsets in the pool at which a cut harms no frame that an item needs."""
    frames = np.unique(blocks.references_of(layout, block)).astype(np.int64)
    headers = np.frombuffer(block.pool, np.uint8)[frames[:, None] + np.arange(HEADER.size)]
    words, _, backs = headers.view(np.uint32).T
    order = (frames - backs).argsort(kind="stable")
    starts, ends = (frames - backs)[order], (frames + HEADER.size + words % 2**KIND_SHIFT)[order]
    found: Ints = starts[starts >= np.append(0, np.maximum.accumulate(ends))[:-1]]
    return found


def _edges(cuts: Ints, end: int) -> Ints:
    """The first of the rising cuts in each page, between 0 and `end`."""
    cuts = cuts[np.diff(cuts // PIECE_BYTES, prepend=0) > 0]
    is_apart = (np.diff(cuts, prepend=0) >= CHECKSUM_BYTES) & (cuts <= end - CHECKSUM_BYTES)
    return np.concatenate([[0], cuts[is_apart], [end]])

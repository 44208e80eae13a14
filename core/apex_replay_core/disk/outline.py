"""A record's outline, with which a part of its blocks can be read and checked without the rest.

The blocks are cut into *pieces* of about a page, such that no item's record and no chain of frames
is cut. The outline has the frame's running CRC-32 at each edge between pieces.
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
from apex_replay_proto.v1.storage_pb2 import Outline

PIECE_BYTES = 4096
CHECKSUM_BYTES = 4  # no piece is shorter


class Logged(NamedTuple):
    """Where a record of items lies in the log."""

    file: str
    body_at: int
    end: int
    outline: Outline


def outline_of(schema: Schema, body: bytes, found: Sequence[Block], end: int, crc: int) -> Outline:
    """For checked blocks that are views of body[:end]. `crc` is the checksum before the body."""
    outline, cuts = Outline(), []
    for block in found:
        layout, records_at = blocks.layout_of(schema, block.splits), _offset_in(body, block.records)
        pool_at = _offset_in(body, block.pool) if len(block.pool) else records_at
        bare = block._replace(records=b"", pool=b"").to_proto()
        outline.places.add(
            block=bare, pool_at=pool_at, pool_bytes=len(block.pool), records_at=records_at
        )
        rows = np.arange(0, block.items, max(PIECE_BYTES // layout.record_bytes, 1))
        cuts += [pool_at + _chain_starts(layout, block), records_at + layout.record_bytes * rows]
    edges, data = _edges(np.sort(np.concatenate(cuts)), end), memoryview(body)
    pieces = (data[start:stop] for start, stop in itertools.pairwise(edges.tolist()))
    checksums = itertools.accumulate(
        pieces, lambda before, piece: crc32(piece, before), initial=crc
    )
    outline.edges = edges.astype(np.uint32).tobytes()
    outline.checksums = np.fromiter(checksums, np.uint32).tobytes()
    return outline


def pieces_of(outline: Outline) -> tuple[Array, Array]:
    """The edges, and the checksum at each."""
    edges = from_bytes("edges", outline.edges, np.uint32)
    return edges, from_bytes("checksums", outline.checksums, np.uint32, len(edges))


def bare_blocks(schema: Schema, outline: Outline) -> list[Block]:
    """The blocks without their records and pools. Raises InvalidInput if the outline is unsound."""
    edges, found = pieces_of(outline)[0].astype(np.int64), []
    if len(edges) < 2 or edges[0] or np.diff(edges).min() < CHECKSUM_BYTES:
        raise InvalidInput("its pieces do not follow each other")
    done = 0
    for place in outline.places:
        found.append(block := Block.from_proto(place.block)._replace(records=b"", pool=b""))
        blocks.check_runs(schema, block)
        is_in_order = done <= place.pool_at <= place.records_at - place.pool_bytes
        done = place.records_at + block.items * blocks.layout_of(schema, block.splits).record_bytes
        if not (block.items and is_in_order and done <= edges[-1]):
            raise InvalidInput("its blocks do not follow each other")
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

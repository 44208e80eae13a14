"""Blocks: self-contained runs of items, as they travel and as they are stored.

replay.proto defines the format. Nothing here trusts a block: `Layout` checks its shape, and
`check` its contents.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Buffer, Bytes, Ints, from_bytes, typed_rows
from apex_replay_proto.codec import kernels
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

REFERENCE_BYTES = 4
# A row of `Block.runs`.
NAME, POSITION, COUNT, ENDS, RUN_COLUMNS = range(5)
_MAX_POSITION = 2**62


class Split(NamedTuple):
    """A pooled field, seen as bytes [rows][outer][parts][inner]: rows * parts frames."""

    field: int
    rows: int = 1
    outer: int = 1
    parts: int = 1


Splits = tuple[Split, ...]


class Block(NamedTuple):
    """Some items: a record for each, and a pool of the frames that the records refer to."""

    items: int
    records: Buffer
    pool: Buffer = b""
    splits: Splits = ()
    positions: Buffer = b""
    runs: bytes = b""  # of steps that follow each other in an episode

    @property
    def size_bytes(self) -> int:
        return len(self.records) + len(self.pool)

    def to_proto(self) -> pb.Block:
        return pb.Block(
            pool=bytes(self.pool),
            records=bytes(self.records),
            count=self.items,
            splits=[pb.Split(**split._asdict()) for split in self.splits],
            positions=bytes(self.positions),
            runs=self.runs,
        )

    @classmethod
    def from_proto(cls, block: pb.Block) -> Block:
        splits = tuple(Split(s.field, s.rows, s.outer, s.parts) for s in block.splits)
        return cls(block.count, block.records, block.pool, splits, block.positions, block.runs)


class Layout:
    """Where each field of a schema lies in the records of a block with these splits."""

    def __init__(self, schema: Schema, splits: Splits) -> None:
        self.splits = splits
        self.pooled = [split.field for split in splits]
        if self.pooled != sorted(set(self.pooled) & set(range(len(schema.fields)))):
            raise InvalidInput(
                f"splits name the fields {self.pooled[:20]}, but must name each at most once, in "
                f"order, of the schema's {len(schema.fields)}"
            )
        self.offsets: dict[int, int] = {}
        self.references_at = 0
        for field, size in enumerate(schema.field_bytes):
            if field not in self.pooled:
                self.offsets[field] = self.references_at
                self.references_at += size
        self.references = sum(split.rows * split.parts for split in splits)
        if self.references > limits.FRAMES_PER_ITEM:
            raise InvalidInput(
                f"splits cut an item into {self.references} frames; "
                f"the limit is {limits.FRAMES_PER_ITEM}"
            )
        self.record_bytes = self.references_at + self.references * REFERENCE_BYTES
        # One row a field: its offset in a record, or -1 if it is pooled; and its size.
        self.fields: Ints = np.array(
            [(self.offsets.get(field, -1), size) for field, size in enumerate(schema.field_bytes)],
            np.int64,
        )
        # One row a split: rows, outer, parts, inner.
        self.shapes: Ints = np.array(
            [(*split[1:], _inner(schema, split)) for split in splits], np.int64
        ).reshape(-1, 4)


def _inner(schema: Schema, split: Split) -> int:
    size, pieces = schema.field_bytes[split.field], split.rows * split.outer * split.parts
    if not size or not pieces or size % pieces:
        raise InvalidInput(
            f"{split} does not divide the {size} bytes of {schema.fields[split.field].name}"
        )
    return size // pieces


@functools.lru_cache(maxsize=256)
def layout_of(schema: Schema, splits: Splits) -> Layout:
    return Layout(schema, splits)


def _checked_layout(schema: Schema, block: Block) -> Layout:
    layout = layout_of(schema, block.splits)
    if block.items < 1 or len(block.records) != block.items * layout.record_bytes:
        raise InvalidInput(
            f"a block has count {block.items} and {len(block.records)} bytes of records, but "
            f"needs at least one record, of {layout.record_bytes} bytes each"
        )
    return layout


def check(schema: Schema, *blocks: Block) -> None:
    """Refuses blocks unless each of their items decodes, and to no more than the limit."""
    budget = limits.DECODED_BYTES
    for block in blocks:
        layout = _checked_layout(schema, block)
        _check_runs(schema, block)
        if block.items * schema.item_bytes > limits.DECODED_BYTES:
            raise InvalidInput(
                f"a block decodes to {block.items * schema.item_bytes:,} bytes; the limit is "
                f"{limits.DECODED_BYTES:,}, so put fewer items in it"
            )
        try:
            budget = kernels.active.check_frames(
                block.pool, block.records, layout.record_bytes, layout.shapes, budget
            )
        except ValueError as error:
            raise InvalidInput(f"a block's pool is malformed: {error}") from None


def runs_of(block: Block) -> Ints:
    return np.frombuffer(block.runs, np.int64).reshape(-1, RUN_COLUMNS)


def _check_runs(schema: Schema, block: Block) -> None:
    if not schema.has_episodes:
        if block.runs:
            raise InvalidInput("a block has runs, but the table's schema is not of the kind STEPS")
        return
    runs = runs_of(block) if len(block.runs) % (8 * RUN_COLUMNS) == 0 else runs_of(Block(0, b""))
    lowest, highest = (0, 1, 0), (_MAX_POSITION, block.items, 1)
    are_in_range = ((runs[:, POSITION:] >= lowest) & (runs[:, POSITION:] <= highest)).all()
    if not are_in_range or runs[:, COUNT].sum() != block.items:
        raise InvalidInput(
            f"the table holds episodes, so a block's runs must cover its {block.items} items: each "
            "with a name, a position from 0, a count from 1, and 0 or 1 for whether it ends"
        )


def decode(schema: Schema, block: Block, columns: Sequence[Bytes], rows: Ints) -> None:
    """Writes item i of the block to row rows[i] of each field's column of bytes."""
    layout = _checked_layout(schema, block)
    try:
        kernels.active.spread(
            block.records,
            layout.record_bytes,
            [(offset, columns[field]) for field, offset in layout.offsets.items()],
            rows,
        )
        if layout.pooled:
            pooled = [columns[field] for field in layout.pooled]
            kernels.active.decode_frames(
                block.pool, block.records, layout.record_bytes, layout.shapes, pooled, rows
            )
    except ValueError as error:
        raise InvalidInput(f"a block is malformed: {error}") from None


def field_of(schema: Schema, block: Block, field: int) -> Array:
    """One field of a checked block's items."""
    if field in layout_of(schema, block.splits).pooled:
        block = to_plain(schema, [block], block.items)
    start = layout_of(schema, block.splits).offsets[field]
    records = np.frombuffer(block.records, np.uint8).reshape(block.items, -1)
    column = records[:, start : start + schema.field_bytes[field]].copy()
    return typed_rows(column, *schema.fields[field][1:])


class Placer:
    """Says where the items of a call's blocks belong among its `items` items.

    It owns the count of items placed. One thread uses it, with no lock.
    """

    def __init__(self, items: int) -> None:
        self._items = items
        self._done = 0

    @property
    def is_complete(self) -> bool:
        return self._done == self._items

    def place(self, block: Block) -> Ints:
        start, self._done = self._done, self._done + block.items
        if self._done <= self._items:
            if not block.positions:
                return np.arange(start, self._done)
            positions = from_bytes("positions", block.positions, np.uint32, block.items)
            if positions.max() < self._items:
                return positions.astype(np.int64)
        raise InvalidInput(f"a block reaches past the {self._items} items that were asked for")


def to_plain(schema: Schema, blocks: Iterable[Block], items: int) -> Block:
    """The `items` items of these blocks, as one plain block."""
    columns = [np.empty((items, size), np.uint8) for size in schema.field_bytes]
    placer = Placer(items)
    for block in blocks:
        decode(schema, block, columns, placer.place(block))
    return Block(items, np.concatenate(columns, axis=1).tobytes())

"""Blocks: self-contained runs of items, as they travel and as they are stored.

replay.proto defines the format. Nothing here trusts a block: `Layout` checks its shape, and
`check` its contents.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import copying, limits
from apex_replay_core.arrays import Array, Buffer, Bytes, Ints, from_bytes, typed_rows
from apex_replay_core.codec import frame_decoding, kernels, scaled_frames, values
from apex_replay_core.codec.frame_decoding import FloatCut
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import ValueColumn
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

REFERENCE_BYTES = 4
# A row of `Block.runs`.
NAME, POSITION, COUNT, ENDS, RUN_COLUMNS = range(5)
_MAX_POSITION = 2**62
# Smaller items come fast enough to keep a shard and a learner's own threads busy. On 2 cores, more
# threads for their blocks cost a tenth of the rate.
_THREADED_ITEM_BYTES = 128 << 10


class Split(NamedTuple):
    """A pooled field, seen as bytes [rows][outer][parts][inner]: rows * parts frames."""

    field: int
    rows: int = 1
    outer: int = 1
    parts: int = 1
    scaled: bool = False  # its frames are bytes that stand for floats; see scaled_frames.py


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
        splits = tuple(Split(s.field, s.rows, s.outer, s.parts, s.scaled) for s in block.splits)
        return cls(block.count, block.records, block.pool, splits, block.positions, block.runs)


class Layout:
    """Where each field of a schema lies in the records of a block with these splits.

    A record has the fixed fields that are not `pooled`, and then its `references`: those of the
    `variable` fields, and from `references_at` on, those of the splits.
    """

    def __init__(self, schema: Schema, splits: Splits) -> None:
        self.schema = schema
        self.splits = splits
        self.pooled = [split.field for split in splits]
        self.variable = list(schema.variable)
        fixed = [field for field in range(len(schema.fields)) if field not in schema.variable]
        if self.pooled != sorted(set(self.pooled).intersection(fixed)):
            raise InvalidInput(
                f"splits name the fields {self.pooled[:20]}, but must name each at most once, in "
                f"order, of the schema's {len(fixed)} fixed ones"
            )
        self.offsets: dict[int, int] = {}
        self.references_at = 0
        for field in fixed + self.variable:
            if field not in self.pooled:
                self.offsets[field] = self.references_at
                self.references_at += schema.field_bytes[field]
        self.values = sum(schema.field_bytes[field] for field in self.variable) // REFERENCE_BYTES
        self.references = self.values + sum(split.rows * split.parts for split in splits)
        if self.references > limits.FRAMES_PER_ITEM:
            raise InvalidInput(
                f"splits cut an item into {self.references} frames; "
                f"the limit is {limits.FRAMES_PER_ITEM}"
            )
        self.record_bytes = self.references_at + (self.references - self.values) * REFERENCE_BYTES
        # One row a field: its offset in a record, or -1 if it is pooled; and its size.
        self.fields: Ints = np.array(
            [(self.offsets.get(field, -1), size) for field, size in enumerate(schema.field_bytes)],
            np.int64,
        )
        # As `fields`, but for a pooled field the offset and size of its references.
        self.in_record = self.fields.copy()
        offset = self.references_at
        for field, rows, _, parts, _ in splits:
            self.in_record[field] = offset, REFERENCE_BYTES * rows * parts
            offset += REFERENCE_BYTES * rows * parts
        # One row a split, for the kernels: rows, outer, parts, inner.
        self.shapes: Ints = np.array([_shape(schema, s) for s in splits], np.int64).reshape(-1, 4)
        self.float_cuts = [
            FloatCut(schema.fields[s.field].dtype, s.outer, s.parts) if s.scaled else None
            for s in splits
        ]
        self.has_scaled = any(self.float_cuts)
        # An item's size once the kernels have decoded it, when scaled frames are still bytes.
        self.decoded_bytes = schema.item_bytes + int(self.shapes.prod(axis=1).sum())
        self.decoded_bytes -= sum(schema.field_bytes[field] for field in self.pooled)


def _shape(schema: Schema, split: Split) -> tuple[int, int, int, int]:
    field = schema.fields[split.field]
    _, rows, outer, parts, scaled = split
    if scaled and field.dtype not in scaled_frames.FLOATS:
        raise InvalidInput(
            f"{split} is scaled, but {field.name} is {field}, not float16, float32 or float64"
        )
    size = schema.field_bytes[split.field]
    unit = field.dtype.itemsize if scaled else 1
    pieces = rows * outer * parts
    if not size or not pieces or size % (pieces * unit):
        raise InvalidInput(f"{split} does not divide the {size} bytes of {field.name}")
    if scaled:  # whose frames the kernels do not weave
        return rows, 1, parts, size // (rows * parts * unit) + 1
    return rows, outer, parts, size // pieces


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
        check_runs(schema, block)
        if block.items * schema.item_bytes > limits.DECODED_BYTES:
            raise InvalidInput(
                f"a block decodes to {block.items * schema.item_bytes:,} bytes; the limit is "
                f"{limits.DECODED_BYTES:,}, so put fewer items in it"
            )
        try:
            budget = kernels.active.check_frames(
                block.pool, block.records, layout.record_bytes, layout.values, layout.shapes, budget
            )
            if layout.has_scaled:
                _check_scales(layout, block)
        except ValueError as error:
            raise InvalidInput(f"a block's pool is malformed: {error}") from None
        if layout.variable:
            sizes = [
                values.check(schema.fields[field], block.pool, _references(layout, block, field))
                for field in layout.variable
            ]
            values.check_item_bytes("an item", schema.item_bytes + int(np.sum(sizes, 0).max()))


def _check_scales(layout: Layout, block: Block) -> None:
    by_size: dict[int, list[Array]] = {}  # since fields share frames
    for split, size in zip(layout.splits, layout.shapes[:, 3].tolist(), strict=True):
        if split.scaled:
            by_size.setdefault(size, []).append(_references(layout, block, split.field))
    for size, references in by_size.items():
        frame_decoding.check_scales(block.pool, np.concatenate(references, axis=1), size)


def _references(layout: Layout, block: Block, field: int) -> Array:
    """The references of a pooled or variable field, with a row for each item."""
    return in_records(layout, block, field).copy().view(np.uint32)


def in_records(layout: Layout, block: Block, field: int) -> Bytes:
    """A view of what each record holds of a field: its bytes, or its references."""
    at, size = layout.in_record[field].tolist()
    return _table(block)[:, at : at + size]


def references_of(layout: Layout, block: Block) -> Array:
    """All the references, with a row for each item."""
    at = layout.record_bytes - REFERENCE_BYTES * layout.references
    return _table(block)[:, at:].copy().view(np.uint32)


def _table(block: Block) -> Bytes:
    return np.frombuffer(block.records, np.uint8).reshape(block.items, -1)


def runs_of(block: Block) -> Ints:
    return np.frombuffer(block.runs, np.int64).reshape(-1, RUN_COLUMNS)


def check_runs(schema: Schema, block: Block) -> None:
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


def byte_columns(schema: Schema, items: int) -> list[Any]:
    """Empty columns for so many items, as `decode` takes them."""
    return [
        ValueColumn(field, items) if field.variable else np.empty((items, size), np.uint8)
        for field, size in zip(schema.fields, schema.field_bytes, strict=True)
    ]


def decode(schema: Schema, block: Block, columns: Sequence[Any], rows: Ints) -> None:
    """Writes item i of the block to row rows[i] of each field's column of bytes, or ValueColumn."""
    layout = _checked_layout(schema, block)
    fixed = [(at, columns[f]) for f, at in layout.offsets.items() if f not in schema.variable]
    try:
        kernels.active.spread(block.records, layout.record_bytes, fixed, rows)
        if layout.pooled:
            _decode_frames(layout, block, [columns[field] for field in layout.pooled], rows)
    except ValueError as error:
        raise InvalidInput(f"a block is malformed: {error}") from None
    for field in layout.variable:
        columns[field].put(rows, [block.pool], _references(layout, block, field))


def _decode_frames(layout: Layout, block: Block, columns: list[Array], rows: Ints) -> None:
    item_bytes = layout.schema.item_bytes
    is_large = item_bytes >= _THREADED_ITEM_BYTES
    if layout.has_scaled or (is_large and copying.is_worth_threads(block.items * item_bytes)):
        frames = references_of(layout, block)[:, layout.values :].astype(np.int64)
        frame_decoding.into_columns(
            [block.pool], frames, layout.shapes, layout.float_cuts, columns, rows
        )
    else:
        kernels.active.decode_frames(
            block.pool, block.records, layout.record_bytes, layout.shapes, columns, rows
        )


def select(layout: Layout, block: Block, rows: Ints) -> Block:
    """These rising rows of a checked block, which share their frames as they did. No runs."""
    if len(rows) == block.items:
        return block._replace(runs=b"")
    return with_own_frames(layout, _table(block)[rows], block.pool)


def with_own_frames(layout: Layout, records: Bytes, source_pool: Buffer) -> Block:
    """A block of these rows of records, which it changes, and of the frames that they refer to."""
    pool = np.empty(len(source_pool) if layout.references else 0, np.uint8)
    if layout.references:
        # Gathered as one record that has all of their references, each frame is copied once.
        references = records[:, -REFERENCE_BYTES * layout.references :]
        size = references.size
        moved = np.empty(references.shape, np.uint8)
        place = np.array([[0, 0, size, len(pool)]], np.int64)
        source = [references.tobytes() + source_pool]
        count = size // REFERENCE_BYTES
        pool = pool[: kernels.active.gather(source, place, size, count, moved.reshape(-1), pool)[1]]
        references[:] = moved
    return Block(len(records), records.reshape(-1).data, pool.data, layout.splits)


def field_of(schema: Schema, block: Block, field: int) -> Array:
    """One fixed field of a checked block's items."""
    if field in layout_of(schema, block.splits).pooled:
        block = to_plain(schema, [block], block.items)
    start = layout_of(schema, block.splits).offsets[field]
    column = _table(block)[:, start : start + schema.field_bytes[field]].copy()
    return typed_rows(column, schema.fields[field].dtype, schema.fields[field].shape)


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
        start = self._done
        self._done = self._done + block.items
        if self._done <= self._items:
            if not block.positions:
                return np.arange(start, self._done)
            positions = from_bytes("positions", block.positions, np.uint32, block.items)
            if positions.max() < self._items:
                return positions.astype(np.int64)
        raise InvalidInput(f"a block reaches past the {self._items} items that were asked for")


def to_plain(schema: Schema, blocks: Iterable[Block], items: int) -> Block:
    """The `items` items of these blocks, as one plain block."""
    return plain_block(schema, decoded_columns(schema, blocks, items), items)


def decoded_columns(schema: Schema, blocks: Iterable[Block], items: int) -> list[Array]:
    """For each field of the `items` items of these blocks, rows of bytes or else cells."""
    columns = byte_columns(schema, items)
    placer = Placer(items)
    for block in blocks:
        if schema.variable:  # whose values are read at the end, when its memory may be in use again
            block = block._replace(pool=bytes(block.pool))
        decode(schema, block, columns, placer.place(block))
    return [column.cells() if isinstance(column, ValueColumn) else column for column in columns]


def plain_block(schema: Schema, columns: Sequence[Array], items: int) -> Block:
    """Takes the columns as `decoded_columns` gives them."""
    references, pool = values.frames_of([columns[field] for field in schema.variable], 0)
    fixed = [column for field, column in enumerate(columns) if field not in schema.variable]
    records = np.concatenate([*fixed, *(own.view(np.uint8) for own in references)], axis=1)
    return Block(items, records.tobytes(), b"".join(pool))

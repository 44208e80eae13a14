"""A store's writable fields, which lie in columns by slot and not in its blocks.

Blocks come and go with every field: on the wire, in the log and in snapshots. The store takes the
writable ones out as a block is appended, and puts their current values back for a copy. In the
schema of the blocks in memory those fields are empty, so the other fields keep their indices.
"""

import functools
from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Array, Ints, interleave, typed_rows
from apex_replay_core.codec import blocks, values
from apex_replay_core.codec.blocks import Block, Layout
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.kernels.twin import SEGMENT_SHIFT
from apex_replay_core.codec.nest import ARRAY, Nest, Path
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import Segment, ValueColumn
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.field_columns import LargeColumn, column_for
from apex_replay_server.table.store.groups import NO_POSITIONS, Group
from apex_replay_server.table.store.located import places_in
from apex_replay_server.table.store.parted import PartedBlock
from apex_replay_server.table.store.written import Written

# A copy of the table goes in about so many stretches, if each then has at least this size.
_STRETCHES = 16
_STRETCH_BYTES = 64 << 20


class WritableFields:
    """Owns a column for each writable field that is not empty. It has no lock."""

    def __init__(self, schema: Schema, fields: Sequence[int], index: Index) -> None:
        self.schema = schema
        self.fields = tuple(field for field in fields if schema.field_bytes[field])
        self.stored_schema = _stored_schema(schema, self.fields)
        self.has_variable = any(field in schema.variable for field in self.fields)
        self._index = index
        self._columns = {field: column_for(schema.fields[field], index) for field in self.fields}
        self._large = {
            field: column
            for field, column in self._columns.items()
            if isinstance(column, LargeColumn)
        }

    # Reading

    def at(self, slots: Ints) -> Written:
        """The values that the live items in these slots have now."""
        arrays = {}
        segments: tuple[Segment, ...] = ()
        for field, column in self._columns.items():
            arrays[field], own = column.read(slots)
            if own and segments:
                arrays[field] = arrays[field] + (len(segments) << SEGMENT_SHIFT)
            segments += own
        return Written(self.schema, arrays, segments)

    def in_stretches(self, ranges: Sequence[range]) -> list[range]:
        """Cuts ranges of numbers for a slow copy, which calls `at` for each of the results.

        A write to a pinned value takes new memory, so the copy unpins each stretch that it passes.
        """
        item_bytes = sum(column.heap.cell_bytes for column in self._large.values())
        length = max(len(self._index.span) // _STRETCHES, _STRETCH_BYTES // max(item_bytes, 1), 1)
        return [own[at : at + length] for own in ranges for at in range(0, len(own), length)]

    def values(self, field: int, slots: Ints) -> Array:
        """A copy of one field. For a small one, such as a scalar, that is a single `take`."""
        array, segments = self._columns[field].read(slots)
        return Written(self.schema, {field: array}, segments).of(field) if segments else array

    @property
    def size_bytes(self) -> int:
        return sum(column.size_bytes for column in self._columns.values())

    @property
    def free_bytes(self) -> int:
        """The memory that is held for later items."""
        return sum(column.heap.free_bytes for column in self._large.values())

    def count_retired_bytes(self) -> int:
        """Of the replaced values that a snapshot, or another slow reader, has yet to copy."""
        return sum(column.heap.count_retired_bytes() for column in self._large.values())

    @property
    def segments_freed(self) -> int:
        return sum(column.heap.freed_count for column in self._large.values())

    # Changing

    def take_out(self, block: Block) -> tuple[Block, FieldValues]:
        """Parts a checked block into one of `stored_schema`, and the values that `add` takes.

        It also gets the memory for those, so that nothing has changed if the system refuses it.
        """
        for column in self._large.values():
            column.heap.reserve(block.items)
        if isinstance(block, PartedBlock):
            return Block(*block), block.writable
        layout = blocks.layout_of(self.schema, block.splits)
        new = {field: _values_in(self.schema, layout, block, field) for field in self.fields}
        return _without(self.stored_schema, self.fields, layout, block), new

    def add(self, slots: Ints, new: FieldValues, skipped: int) -> None:
        for field, column in self._columns.items() if len(slots) else ():
            column.add(slots, new[field][skipped:])

    def write(self, slots: Ints, new: FieldValues, rows: Ints) -> None:
        """The item in slots[i] gets row rows[i] of these checked values. Slots must be distinct."""
        for field in new.keys() & self._large.keys():
            self._large[field].reserve_for_write(slots)  # which may fail, so it comes first
        for field in new.keys() & self._columns.keys():
            self._columns[field].write(slots, new[field], rows)
        self.shrink()  # of what earlier writes took while a slow reader had pinned the cells

    def drop(self, slots: Ints) -> None:
        """These items are leaving. Call `shrink` only once the index has lost them."""
        for column in self._columns.values():
            column.drop(slots)

    def shrink(self, keeps_spares: bool = True) -> None:
        for column in self._large.values():
            column.shrink(keeps_spares)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        for column in self._columns.values():
            column.by_slot.move(slots, new_slots)

    def resize(self, old_slots: Sequence[range]) -> None:
        for column in self._columns.values():
            column.by_slot.resize(old_slots)

    def release_memory(self) -> None:
        for column in self._columns.values():
            column.by_slot.release_memory()


@functools.lru_cache(maxsize=64)
def _stored_schema(schema: Schema, fields: tuple[int, ...]) -> Schema:
    sizes = {schema.fields[field].path: 0 for field in fields}
    if schema.item_bytes == sum(schema.field_bytes[field] for field in fields):
        sizes[schema.fields[fields[0]].path] = 1  # a record cannot be empty

    def emptied(path: Path, array: Nest) -> Nest:
        return Nest(ARRAY, dtype="uint8", shape=(sizes[path],)) if path in sizes else array

    return Schema(schema.nest.map(emptied), schema.has_episodes)


def _values_in(schema: Schema, layout: Layout, block: Block, field: int) -> Array:
    """A view of the block's records, unless its writer has put the field in the pool."""
    described = schema.fields[field]
    if field in layout.pooled:
        segment = b"".join([block.records, block.pool])
        rows = Group((segment,), layout, places_in(block, 0), NO_POSITIONS).field_bytes(field)
    else:
        rows = blocks.in_records(layout, block, field)
    if not described.variable:
        return typed_rows(rows, described.dtype, described.shape)
    column = ValueColumn(described, block.items)
    column.put(slice(None), [block.pool], rows.copy().view(np.uint32))
    return column.cells()


def _without(stored: Schema, fields: tuple[int, ...], layout: Layout, block: Block) -> Block:
    """The block with `stored` for its schema. Nothing is decoded."""
    splits = tuple(split for split in block.splits if split.field not in fields)
    new = blocks.layout_of(stored, splits)
    records = np.zeros((block.items, new.record_bytes), np.uint8)
    for field, (at, size) in enumerate(new.in_record.tolist()):
        if field not in fields:
            records[:, at : at + size] = blocks.in_records(layout, block, field)
    if new.references == layout.references:
        return block._replace(records=records.reshape(-1).data, splits=splits)
    return blocks.with_own_frames(new, records, block.pool)._replace(runs=block.runs)


def put_back(written: Written, layout: Layout, block: Block) -> Block:
    """A block of the table's schema with these values. It was in memory or in the log."""
    schema = written.schema
    fields = tuple(written.arrays)
    stored = _stored_schema(schema, fields)
    if layout is not blocks.layout_of(stored, block.splits):
        block = _without(stored, fields, layout, block)
        layout = blocks.layout_of(stored, block.splits)
    whole = blocks.layout_of(schema, block.splits)
    columns = {field: written.of(field) for field in fields}
    variable = [field for field in fields if field in schema.variable]
    references, pieces = values.frames_of([columns[field] for field in variable], len(block.pool))
    columns.update(zip(variable, references, strict=True))
    in_order = [
        columns[field] if field in columns else blocks.in_records(layout, block, field)
        for field in [*whole.offsets, *whole.pooled]
    ]
    records = interleave([np.ascontiguousarray(column) for column in in_order], block.items)
    return block._replace(records=records.data, pool=b"".join([block.pool, *pieces]))

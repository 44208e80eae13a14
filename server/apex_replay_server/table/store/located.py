"""Items whose bytes have been found, and how to gather them into new blocks."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bools, Bytes, Ints, interleave, typed_rows
from apex_replay_core.codec import kernels
from apex_replay_core.codec.blocks import (
    REFERENCE_BYTES,
    Block,
    Layout,
    Splits,
    layout_of,
)
from apex_replay_core.codec.kernels.twin import SEGMENT_SHIFT
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import Segment, sizes_at
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS, POOL, RECORD, SEGMENT

ON_DISK = -1  # in the place of a cold item, for its segment
NO_POSITIONS = np.zeros(0, np.uint32)
NO_SHAPES = np.zeros((0, 4), np.int64)


class Scratch:
    """Owns the buffers in which items are gathered into blocks. One thread uses it at a time."""

    def __init__(self) -> None:
        self.records = np.empty(limits.CHUNK_BYTES, np.uint8)
        self.pool = np.empty(limits.CHUNK_BYTES, np.uint8)


class _Log(Protocol):
    def read(self, items: "Located", with_frames: Bools | bool) -> "Located": ...


class Located(NamedTuple):
    """Where some items lie. Their segments stay alive with this, even if the items are removed."""

    segments: tuple[Segment, ...]
    layouts: tuple[Layout, ...]
    places: Ints  # a row for each item, with the columns of kernels/twin.py
    layout_numbers: Ints
    born_us: Ints
    segments_freed: int | None = None  # `Store.segments_freed` at the time; None for a private copy
    log: _Log | None = None  # set if any items are cold, which must be `read` before use

    @classmethod
    def in_blocks(cls, blocks: Sequence[tuple[Block, Layout, float]]) -> "Located":
        """The items of blocks that are in no store. Each block comes with its time of insertion."""
        layouts = {layout.splits: layout for _, layout, _ in blocks}
        counts = [block.items for block, _, _ in blocks]
        return cls(
            tuple(b"".join([block.records, block.pool]) for block, _, _ in blocks),
            tuple(layouts.values()),
            np.concatenate([places_in(block, at) for at, (block, _, _) in enumerate(blocks)]),
            np.repeat([list(layouts).index(layout.splits) for _, layout, _ in blocks], counts),
            np.repeat([int(born_s * 1e6) for _, _, born_s in blocks], counts),
        )

    def rows(self, rows: slice | Ints) -> "Located":
        return Located(
            self.segments,
            self.layouts,
            self.places[rows],
            self.layout_numbers[rows],
            self.born_us[rows],
            self.segments_freed,
            self.log,
        )

    def read(self, with_frames: Bools | bool = True) -> "Located":
        """The same items, all in memory. Any thread may call this, and wait for the disk.

        Of the items that are not `with_frames`, only the fields in the record may then be used.
        """
        return self.log.read(self, with_frames) if self.log else self

    def copied(self) -> "Located":
        """The same items in memory of their own, which keeps no other item alive."""
        segments = list[bytes]()
        places = np.empty_like(self.places)
        done = 0
        for block in self.blocks(Scratch()):
            positions = np.frombuffer(block.positions, np.uint32)
            rows = positions if len(positions) else slice(done, done + block.items)
            places[rows] = places_in(block, len(segments))
            segments.append(b"".join([block.records, block.pool]))
            done += block.items
        return Located(
            tuple(segments), self.layouts, places, self.layout_numbers.copy(), self.born_us.copy()
        )

    def column(self, schema: Schema, field: int) -> Array:
        """One fixed field of these items."""
        described = schema.fields[field]
        return typed_rows(self.field_bytes(schema, field), described.dtype, described.shape)

    def field_bytes(self, schema: Schema, field: int, groups: Sequence["Group"] = ()) -> Bytes:
        """As `column`, with a row of bytes for each item. Pass `groups()` if it is at hand."""
        groups = groups or self.groups()
        if len(groups) == 1:
            return groups[0].field_bytes(field)
        column = np.empty((len(self.places), schema.field_bytes[field]), np.uint8)
        for group in groups:
            column[group.rows] = group.field_bytes(field)
        return column

    def fitting(self, schema: Schema, size_bytes: int, fields: Collection[int] = ()) -> int:
        """How many of the first items decode to at most so much: in these fields, or else all."""
        fixed = sum(schema.field_bytes[field] for field in fields) if fields else schema.item_bytes
        sizes = fixed + self.value_bytes(schema, fields)
        return int(sizes.cumsum().searchsorted(min(size_bytes, 2**62), "right"))

    def value_bytes(self, schema: Schema, fields: Collection[int] = ()) -> Ints:
        """For each item, the size of its variable fields' values: of these fields, or else all."""
        sizes = np.zeros(len(self.places), np.int64)
        for group in self.groups() if schema.variable else ():
            for field in schema.variable.keys() & (fields or schema.variable):
                sizes[group.rows] += sizes_at(self.segments, group.frame_places(field)).sum(axis=1)
        return sizes

    def groups(self, first_position: int = 0) -> list["Group"]:
        return groups_of(
            self.segments, self.layouts, self.places, self.layout_numbers, first_position
        )

    def blocks(self, scratch: Scratch, first_position: int = 0) -> Iterator[Block]:
        """These items as blocks of bounded size. Each is valid until `scratch` is used again."""
        return blocks_of(self.groups(first_position), scratch)


class Group(NamedTuple):
    """The located items that have one layout. `positions` is empty if all items have it."""

    segments: tuple[Segment, ...]
    layout: Layout
    places: Ints
    positions: Array

    @property
    def items(self) -> int:
        return len(self.places)

    @property
    def rows(self) -> slice | Array:
        return self.positions if len(self.positions) else slice(None)

    def field_bytes(self, field: int) -> Bytes:
        """One fixed field, decoded, with a row for each item."""
        layout = self.layout
        if field not in layout.pooled:
            return self._in_records(field)
        found = np.empty((self.items, layout.fields.item(field, 1)), np.uint8)
        frames = self.frame_places(field)
        shapes = layout.shapes[[layout.pooled.index(field)]]
        kernels.active.decode_places(self.segments, frames, shapes, [found], np.arange(self.items))
        return found

    def _in_records(self, field: int) -> Bytes:
        """What the records hold of a field: its bytes, or its references."""
        layout = self.layout
        within = self.layout.in_record[field : field + 1]
        found = np.empty((self.items, within.item(1)), np.uint8)
        kernels.active.decode_stored(
            self.segments,
            self.places,
            layout.record_bytes,
            within,
            NO_SHAPES,
            [found],
            NO_POSITIONS,
        )
        return found

    def frame_places(self, field: int) -> Ints:
        """Where each item's frames of a pooled or variable field lie."""
        found: Ints = self._in_records(field).view(np.uint32) + pools_of(self.places)
        return found

    def after(self, items: int) -> "Group":
        return self._replace(places=self.places[items:], positions=self.positions[items:])

    def decode(self, columns: Sequence[Any]) -> None:
        """Writes the items to their rows of each field's array or ValueColumn."""
        (segments, layout, places, positions) = self
        fields = self.layout.fields
        if layout.variable:
            for field in layout.variable:
                columns[field].put(self.rows, segments, self.frame_places(field))
            fixed = [field for field in range(len(columns)) if field not in layout.variable]
            fields = fields[fixed]
            columns = [columns[field] for field in fixed]
        kernels.active.decode_stored(
            segments, places, layout.record_bytes, fields, layout.shapes, columns, positions
        )

    def gathered(self, records: Bytes, pool: Bytes) -> Block:
        """A block of as many of the items as fit in these buffers."""
        layout = self.layout
        size = self.layout.record_bytes
        items, used = kernels.active.gather(
            self.segments, self.places, size, layout.references, records, pool
        )
        positions = self.positions[:items].tobytes()
        return Block(
            items, records[: items * size].data, pool[:used].data, layout.splits, positions
        )


class Windows(NamedTuple):
    """Like a Group, but each item is made from several steps. The frames stay in the store."""

    segments: tuple[Segment, ...]
    schema: Schema
    splits: Splits
    columns: list[Array]  # a column for each fixed field that is not pooled
    frames: Ints  # as `gather_frames` takes them
    positions: Array

    @property
    def layout(self) -> Layout:
        return layout_of(self.schema, self.splits)

    @property
    def items(self) -> int:
        return len(self.frames)

    def after(self, items: int) -> "Windows":
        columns = [column[items:] for column in self.columns]
        positions = self.positions[items:]
        return self._replace(columns=columns, frames=self.frames[items:], positions=positions)

    def decode(self, columns: Sequence[Any]) -> None:
        layout = self.layout
        has_positions = len(self.positions) > 0
        rows = self.positions.astype(np.int64) if has_positions else np.arange(self.items)
        for field, own in zip(layout.offsets, self.columns, strict=False):
            columns[field][rows if has_positions else slice(None)] = own
        frames = self.frames
        for field in layout.variable:
            places, frames = np.hsplit(frames, [self.schema.field_bytes[field] // REFERENCE_BYTES])
            columns[field].put(rows, self.segments, places)
        if self.splits:
            pooled = [columns[field] for field in layout.pooled]
            frames = np.ascontiguousarray(frames)
            kernels.active.decode_places(self.segments, frames, layout.shapes, pooled, rows)

    def gathered(self, records: Bytes, pool: Bytes) -> Block:
        size = self.layout.record_bytes
        used = 0
        if not (items := min(self.items, len(records) // size)):
            return Block(0, b"")
        columns = [column[:items] for column in self.columns]
        columns.append(np.empty((items, self.frames.shape[1]), np.uint32))
        records = records[: items * size]
        records[:] = interleave(columns, items)
        if self.layout.references:
            items, used = kernels.active.gather_frames(
                self.segments, self.frames[:items], size, records, pool
            )
        positions = self.positions[:items].tobytes()
        return Block(items, records[: items * size].data, pool[:used].data, self.splits, positions)


def blocks_of(groups: Sequence[Group | Windows], scratch: Scratch) -> Iterator[Block]:
    """The items as blocks of bounded size. Each is valid until `scratch` is used again."""
    for group in groups:
        records = scratch.records
        pool = scratch.pool
        most = group.items
        while group.items:
            if (block := group.gathered(records[: most * group.layout.record_bytes], pool)).items:
                # Records are copied before it is known how many of their frames fit, so the next
                # block tries only a few more than this one has.
                group = group.after(block.items)
                most = block.items + block.items // 4 + 16
                yield block
            elif len(records) < group.layout.record_bytes:
                records = np.empty(group.layout.record_bytes, np.uint8)
            else:
                pool = np.empty(2 * len(pool), np.uint8)


def gathered_into(group: Group | Windows, space: Bytes) -> Block | None:
    """A block of all the items, records first, or None if they do not fit."""
    pool_at = group.items * group.layout.record_bytes
    block = group.gathered(space[:pool_at], space[pool_at:])
    return block if block.items == group.items else None


def groups_of(
    segments: tuple[Segment, ...],
    layouts: tuple[Layout, ...],
    places: Ints,
    layout_numbers: Ints,
    first_position: int = 0,
) -> list[Group]:
    if not len(places):
        return []
    # bincount rather than unique, which takes longer than to decode a small batch
    counts = np.bincount(layout_numbers).tolist() if len(layouts) > 1 else [len(places)]
    if counts[-1] == len(places):
        return [Group(segments, layouts[len(counts) - 1], places, NO_POSITIONS)]
    groups = []
    for number, count in enumerate(counts):
        if count:
            (rows,) = (layout_numbers == number).nonzero()
            positions = (first_position + rows).astype(np.uint32)
            groups.append(Group(segments, layouts[number], places.take(rows, axis=0), positions))
    return groups


def pools_of(places: Ints) -> Ints:
    """A column of what to add to these items' references, to get the places of their frames."""
    pools: Ints = (places[:, SEGMENT] << SEGMENT_SHIFT | places[:, POOL])[:, None]
    return pools


def places_in(block: Block, segment: int) -> Ints:
    """The places of a block's items, in a segment that holds just its records and then its pool."""
    places = np.empty((block.items, PLACE_COLUMNS), np.int64)
    places[:] = segment, 0, len(block.records), len(block.pool)
    places[:, RECORD] = np.arange(block.items) * (len(block.records) // block.items)
    return places

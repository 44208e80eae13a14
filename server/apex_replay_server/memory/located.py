"""Items whose bytes have been found, and how to gather them into new blocks."""

from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Bytes, Ints
from apex_replay_proto.codec import kernels
from apex_replay_proto.codec.blocks import Block, Layout, Splits, layout_of
from apex_replay_proto.codec.schema import Schema
from apex_replay_server.memory.kernels.twin import PLACE_COLUMNS, RECORD

NO_POSITIONS = np.zeros(0, np.uint32)


class Scratch:
    """Owns the buffers in which items are gathered into blocks. One thread uses it at a time."""

    def __init__(self) -> None:
        self.records = np.empty(limits.CHUNK_BYTES, np.uint8)
        self.pool = np.empty(limits.CHUNK_BYTES, np.uint8)


class Located(NamedTuple):
    """Where some items lie. It keeps their segments alive, even after the items are removed."""

    segments: tuple[mmap | bytes, ...]
    layouts: tuple[Layout, ...]
    places: Ints  # a row for each item, with the columns of kernels/twin.py
    layout_numbers: Ints
    born_us: Ints
    first_segment: int | None = None  # the store's number of segments[0]; None for a private copy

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
            self.first_segment,
        )

    def copied(self) -> "Located":
        """The same items in memory of their own, which keeps no other item alive."""
        segments, places, done = list[bytes](), np.empty_like(self.places), 0
        for block in self.blocks(Scratch()):
            positions = np.frombuffer(block.positions, np.uint32)
            rows = positions if len(positions) else slice(done, done + block.items)
            places[rows] = places_in(block, len(segments))
            segments.append(b"".join([block.records, block.pool]))
            done += block.items
        return Located(
            tuple(segments), self.layouts, places, self.layout_numbers.copy(), self.born_us.copy()
        )

    def groups(self, first_position: int = 0) -> list["Group"]:
        return groups_of(
            self.segments, self.layouts, self.places, self.layout_numbers, first_position
        )

    def blocks(self, scratch: Scratch, first_position: int = 0) -> Iterator[Block]:
        """These items as blocks of bounded size. Each is valid until `scratch` is used again."""
        return blocks_of(self.groups(first_position), scratch)


class Group(NamedTuple):
    """The located items that have one layout. `positions` is empty if all items have it."""

    segments: tuple[mmap | bytes, ...]
    layout: Layout
    places: Ints
    positions: Array

    @property
    def items(self) -> int:
        return len(self.places)

    def after(self, items: int) -> "Group":
        return self._replace(places=self.places[items:], positions=self.positions[items:])

    def decode(self, columns: Sequence[Array]) -> None:
        """Writes the items to their rows of each field's column, straight from their segments."""
        segments, layout, places, positions = self
        kernels.active.decode_stored(
            segments, places, layout.record_bytes, layout.fields, layout.shapes, columns, positions
        )

    def gathered(self, records: Bytes, pool: Bytes) -> Block:
        """A block of as many of the items as fit in these buffers."""
        layout, size = self.layout, self.layout.record_bytes
        items, used = kernels.active.gather(
            self.segments, self.places, size, layout.references, records, pool
        )
        positions = self.positions[:items].tobytes()
        return Block(
            items, records[: items * size].data, pool[:used].data, layout.splits, positions
        )


class Windows(NamedTuple):
    """As a Group, for items made from several steps. Their frames are still in the store."""

    segments: tuple[mmap | bytes, ...]
    schema: Schema
    splits: Splits
    values: list[Array]  # a column for each field that is not pooled
    frames: Ints  # as `gather_frames` takes them
    positions: Array

    @property
    def layout(self) -> Layout:
        return layout_of(self.schema, self.splits)

    @property
    def items(self) -> int:
        return len(self.frames)

    def after(self, items: int) -> "Windows":
        values, positions = [column[items:] for column in self.values], self.positions[items:]
        return self._replace(values=values, frames=self.frames[items:], positions=positions)

    def decode(self, columns: Sequence[Array]) -> None:
        layout, has_positions = self.layout, len(self.positions) > 0
        rows = self.positions.astype(np.int64) if has_positions else np.arange(self.items)
        for field, values in zip(layout.offsets, self.values, strict=True):
            columns[field][rows if has_positions else slice(None)] = values
        if self.splits:
            pooled = [columns[field] for field in layout.pooled]
            kernels.active.decode_places(self.segments, self.frames, layout.shapes, pooled, rows)

    def gathered(self, records: Bytes, pool: Bytes) -> Block:
        size, used = self.layout.record_bytes, 0
        if not (items := min(self.items, len(records) // size)):
            return Block(0, b"")
        columns = [column[:items] for column in self.values]
        columns.append(np.empty((items, self.frames.shape[1]), np.uint32))
        records = records[: items * size]
        records.data[:] = kernels.active.interleave(columns, items)
        if self.splits:
            items, used = kernels.active.gather_frames(
                self.segments, self.frames[:items], size, records, pool
            )
        positions = self.positions[:items].tobytes()
        return Block(items, records[: items * size].data, pool[:used].data, self.splits, positions)


def blocks_of(groups: Sequence[Group | Windows], scratch: Scratch) -> Iterator[Block]:
    """The items as blocks of bounded size. Each is valid until `scratch` is used again."""
    for group in groups:
        records, pool = scratch.records, scratch.pool
        while group.items:
            if (block := group.gathered(records, pool)).items:
                group = group.after(block.items)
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
    segments: tuple[mmap | bytes, ...],
    layouts: tuple[Layout, ...],
    places: Ints,
    layout_numbers: Ints,
    first_position: int = 0,
) -> list[Group]:
    if not len(places):
        return []
    if len(layouts) == 1 or (layout_numbers == layout_numbers[0]).all():
        return [Group(segments, layouts[layout_numbers.item(0)], places, NO_POSITIONS)]
    groups = []
    for number in np.unique(layout_numbers).tolist():
        rows = np.flatnonzero(layout_numbers == number)
        positions = (first_position + rows).astype(np.uint32)
        groups.append(Group(segments, layouts[number], places[rows], positions))
    return groups


def places_in(block: Block, segment: int) -> Ints:
    """For a segment that holds just this block's records and then its pool."""
    places = np.empty((block.items, PLACE_COLUMNS), np.int64)
    places[:] = segment, 0, len(block.records), len(block.pool)
    places[:, RECORD] = np.arange(block.items) * (len(block.records) // block.items)
    return places

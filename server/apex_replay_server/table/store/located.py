"""Items whose bytes have been found, and how to gather them into new blocks."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bools, Bytes, Ints, typed_rows
from apex_replay_core.codec.blocks import (
    Block,
    Layout,
)
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection
from apex_replay_core.codec.values import Segment, sizes_at
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS, RECORD
from apex_replay_server.table.store.groups import Group, Windows, groups_of, with_written
from apex_replay_server.table.store.written import Written

ON_DISK = -1  # in the place of a cold item, for its segment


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
    layouts: tuple[Layout, ...]  # as stored; see `layout`
    places: Ints  # a row for each item, with the columns of kernels/twin.py
    layout_numbers: Ints
    born_us: Ints
    segments_freed: int | None = None  # `Store.segments_freed` at the time; None for a private copy
    log: _Log | None = None  # set if any items are cold, which must be `read` before use
    written: Written | None = None  # the writable fields, in place of any that the records have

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
            self.written and self.written.rows(rows),
        )

    def layout(self, number: int) -> Layout:
        """That in which a reader gets the items that have this layout number."""
        stored = self.layouts[number]
        return self.written.layout(stored) if self.written else stored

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
        layouts = tuple(map(self.layout, range(len(self.layouts))))
        return Located(
            tuple(segments), layouts, places, self.layout_numbers.copy(), self.born_us.copy()
        )

    def with_values_of(self, later: "Located") -> "Located":
        """These `copied` items, with the writable values of the same items as `later` has them."""
        return self._replace(written=later.written).copied() if later.written else self

    def column(self, schema: Schema, field: int) -> Array:
        """One fixed field of these items."""
        if self.written and field in self.written.arrays:
            return self.written.of(field)
        described = schema.fields[field]
        return typed_rows(self.field_bytes(schema, field), described.dtype, described.shape)

    def field_bytes(self, schema: Schema, field: int, groups: Sequence[Group] = ()) -> Bytes:
        """A stored field, as a row of bytes for each item. Pass `stored_groups()` if at hand."""
        groups = groups or self.stored_groups()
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
        wanted = schema.variable.keys() & (fields or schema.variable)
        if self.written:
            for field in wanted & self.written.arrays.keys():
                sizes += self.written.value_bytes(field)
                wanted.remove(field)
        for group in self.stored_groups() if wanted else ():
            for field in wanted:
                sizes[group.rows] += sizes_at(self.segments, group.frame_places(field)).sum(axis=1)
        return sizes

    def groups(
        self, first_position: int = 0, selection: Selection | None = None
    ) -> Sequence[Group | Windows]:
        """The items as a reader gets them: with all fields, or with those of the selection."""
        groups = self.stored_groups(first_position)
        if self.written:
            return with_written(groups, self.written, selection, first_position)
        return [group.only(selection) for group in groups] if selection else groups

    def stored_groups(self, first_position: int = 0) -> list[Group]:
        """They lack the writable fields."""
        return groups_of(
            self.segments, self.layouts, self.places, self.layout_numbers, first_position
        )

    def blocks(self, scratch: Scratch, first_position: int = 0) -> Iterator[Block]:
        """These items as blocks of bounded size. Each is valid until `scratch` is used again."""
        return blocks_of(self.groups(first_position), scratch)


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


def places_in(block: Block, segment: int) -> Ints:
    """The places of a block's items, in a segment that holds just its records and then its pool."""
    places = np.empty((block.items, PLACE_COLUMNS), np.int64)
    places[:] = segment, 0, len(block.records), len(block.pool)
    places[:, RECORD] = np.arange(block.items) * (len(block.records) // block.items)
    return places

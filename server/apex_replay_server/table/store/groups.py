"""Located items that have one layout: how to decode them, narrow them, and fill a block."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import copying
from apex_replay_core.arrays import Array, Bytes, Ints, interleave, typed_rows
from apex_replay_core.codec import frame_decoding, kernels
from apex_replay_core.codec.blocks import (
    REFERENCE_BYTES,
    Block,
    Layout,
    Splits,
    layout_of,
)
from apex_replay_core.codec.kernels.twin import SEGMENT_SHIFT
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection, selection_of
from apex_replay_core.codec.values import Segment
from apex_replay_server.table.kernels.twin import POOL, SEGMENT
from apex_replay_server.table.store.written import Written

NO_POSITIONS = np.zeros(0, np.uint32)
NO_SHAPES = np.zeros((0, 4), np.int64)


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
        own = slice(index := layout.pooled.index(field), index + 1)
        rows = np.arange(self.items)
        frame_decoding.into_columns(
            self.segments, frames, layout.shapes[own], layout.float_cuts[own], [found], rows
        )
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

    def only(self, selection: Selection) -> "Windows":
        """Just these fields, of which nothing is decoded yet."""
        return self.assembled(selection, self.layout, {})

    def assembled(
        self, selection: Selection, layout: Layout, written: Mapping[int, Array]
    ) -> "Windows":
        """As `only`, with the columns of a `Written` and the `layout` that those bring."""
        narrowed = _narrowed(layout, selection.fields)
        columns = []
        for field in narrowed.in_records:
            _, dtype, shape, _ = layout.schema.fields[field]
            is_stored = field not in written
            own = typed_rows(self._in_records(field), dtype, shape) if is_stored else written[field]
            columns.append(np.ascontiguousarray(own))
        places = [
            written[field] if field in written else self.frame_places(field)
            for field in narrowed.in_frames
        ]
        frames = np.concatenate([np.empty((self.items, 0), np.int64), *places], axis=1)
        return Windows(
            self.segments, selection.schema, narrowed.splits, columns, frames, self.positions
        )

    def decode(self, columns: Sequence[Any]) -> None:
        """Writes the items to their rows of each field's array or ValueColumn."""
        (segments, layout, places, positions) = self
        is_large = copying.is_worth_threads(len(places) * layout.schema.item_bytes)
        if layout.has_scaled or (is_large and layout.splits):
            self.assembled(_every_field(layout.schema), layout, {}).decode(columns)
            return
        fields = layout.fields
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
    """Like a Group, but each item is put together: from several steps, or from some fields.

    The frames stay in the store.
    """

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

    def only(self, selection: Selection) -> "Windows":
        narrowed = _narrowed(self.layout, selection.fields)
        return self._replace(
            schema=selection_of(self.schema, selection.fields).schema,
            splits=narrowed.splits,
            columns=[self.columns[index] for index in narrowed.columns],
            frames=self.frames.take(narrowed.frame_columns, axis=1),
        )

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
            frame_decoding.into_columns(
                self.segments, frames, layout.shapes, layout.float_cuts, pooled, rows
            )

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


class _Narrowed(NamedTuple):
    """Where some of a layout's fields lie, in the order in which `Windows` has them."""

    in_records: list[int]  # those that have a column
    in_frames: list[int]  # the variable ones, and then the pooled ones
    splits: Splits  # which number the fields among themselves
    columns: list[int]  # among the `columns` of Windows that have all the fields
    frame_columns: Ints  # and likewise among their `frames`


@functools.lru_cache(maxsize=256)
def _narrowed(layout: Layout, fields: tuple[int, ...]) -> _Narrowed:
    fixed = [field for field in layout.offsets if field not in layout.variable]
    framed = layout.variable + layout.pooled
    field_of_frame = np.repeat(framed, layout.in_record[framed, 1] // REFERENCE_BYTES)
    return _Narrowed(
        [field for field in fixed if field in fields],
        [field for field in framed if field in fields],
        tuple(s._replace(field=fields.index(s.field)) for s in layout.splits if s.field in fields),
        [index for index, field in enumerate(fixed) if field in fields],
        np.flatnonzero(np.isin(field_of_frame, fields)),
    )


def _every_field(schema: Schema) -> Selection:
    return Selection(tuple(range(len(schema.fields))), schema, schema)


def with_written(
    groups: Sequence[Group], written: Written, selection: Selection | None, first_position: int = 0
) -> list[Windows]:
    """The stored groups of some items, each with its part of their writable fields."""
    selection = selection or _every_field(written.schema)
    found = []
    for group in groups:
        own = written.rows(group.positions - first_position) if len(group.positions) else written
        columns, segments = own.columns(group.segments, selection.fields)
        layout = written.layout(group.layout)
        found.append(group._replace(segments=segments).assembled(selection, layout, columns))
    return found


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

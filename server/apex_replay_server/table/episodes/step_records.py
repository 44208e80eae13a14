"""The records of the steps that some windows are made from, read into columns.

A pooled or variable field is not decoded. Its column says where each frame lies, so a window takes
and moves its rows just as it does those of any other field.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks, kernels
from apex_replay_core.codec.blocks import REFERENCE_BYTES, Layout
from apex_replay_core.codec.kernels.twin import SEGMENT_SHIFT
from apex_replay_core.codec.nest import Path
from apex_replay_core.codec.pool import Pool
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import EMPTY_FRAME, Segment
from apex_replay_server.table.store.groups import NO_POSITIONS, NO_SHAPES, pools_of
from apex_replay_server.table.store.located import Located, Scratch, places_in

Columns = dict[Path, Array]


class StepRecords(NamedTuple):
    """Steps of one layout."""

    schema: Schema
    layout: Layout
    places: Ints  # as in a Located
    segments: tuple[Segment, ...]  # the store's, then an empty value, and zeros for each split
    stored: Layout  # of the records, which differs from `layout` if some fields are writable
    written: Mapping[int, Array]  # the columns of those fields

    @classmethod
    def as_stored(cls, schema: Schema, layout: Layout, steps: Located) -> "StepRecords":
        """`layout` is the one that `steps.layout` gives for them all."""
        if not (steps.written and len(steps.places)):
            segments = steps.segments + _zero_frames(layout)
            return cls(schema, layout, steps.places, segments, layout, {})
        stored = steps.layouts[steps.layout_numbers.item(0)]
        layout = steps.written.layout(stored)
        written, segments = steps.written.columns(steps.segments)
        return cls(schema, layout, steps.places, segments + _zero_frames(layout), stored, written)

    @classmethod
    def decoded(cls, schema: Schema, steps: Located) -> "StepRecords":
        """Decodes steps of any layouts into one block with no frames."""
        plain = blocks.to_plain(schema, steps.blocks(Scratch()), len(steps.places))
        layout = blocks.layout_of(schema, ())
        segments = (b"".join([plain.records, plain.pool]), EMPTY_FRAME)
        return cls(schema, layout, places_in(plain, 0), segments, layout, {})

    def columns(self, fields: tuple[int, ...], rows: Ints | None = None) -> Columns:
        """These fields as new arrays, with a row for each step, or for each of `rows`."""
        if not self.written:
            return self._stored_columns(fields, rows)
        found = self._stored_columns(tuple(f for f in fields if f not in self.written), rows)
        paths = [self.schema.fields[field].path for field in fields]
        for field, path in zip(fields, paths, strict=True):
            if (column := self.written.get(field)) is not None:
                found[path] = column.copy() if rows is None else column.take(rows, axis=0)
        return {path: found[path] for path in paths}

    def _stored_columns(self, fields: tuple[int, ...], rows: Ints | None) -> Columns:
        schema, _, places, segments, layout, _ = self
        places = places if rows is None else places.take(rows, axis=0)
        paths, within, kinds, pooled = _reading(schema, layout, fields)
        count = len(places)
        arrays = [np.empty((count, *shape), dtype) for shape, dtype in kinds]
        if count and arrays:
            kernels.active.decode_stored(
                segments, places, layout.record_bytes, within, NO_SHAPES, arrays, NO_POSITIONS
            )
        if pooled:
            pools = pools_of(places)
            for index in pooled:
                arrays[index] = arrays[index] + pools
        return dict(zip(paths, arrays, strict=True))

    def zero(self, field: int) -> int:
        """The value for an absent step in this field's column: 0, or the place of zeros."""
        pooled = self.layout.pooled
        if field not in pooled and field not in self.schema.variable:
            return 0
        at = pooled.index(field) if field in pooled else -1
        return (len(self.segments) - len(pooled) + at) << SEGMENT_SHIFT


class _Reading(NamedTuple):
    """How to read some fields. Of a pooled or variable field, the references are read."""

    paths: list[Path]
    within: Ints  # a row for each: its offset in a record, and its size
    kinds: list[tuple[tuple[int, ...], np.dtype[Any]]]  # each one's shape and dtype
    pooled: list[int]  # indices into these lists


@functools.lru_cache(maxsize=256)
def _reading(schema: Schema, layout: Layout, fields: tuple[int, ...]) -> _Reading:
    kinds = [(field.shape, field.dtype) for field in schema.fields]
    referring = layout.pooled + layout.variable
    for field in referring:
        kinds[field] = (layout.in_record.item(field, 1) // REFERENCE_BYTES,), np.dtype(np.uint32)
    return _Reading(
        [schema.fields[field].path for field in fields],
        layout.in_record[list(fields)],
        [kinds[field] for field in fields],
        [index for index, field in enumerate(fields) if field in referring],
    )


@functools.lru_cache(maxsize=16)
def _zero_frames(layout: Layout) -> tuple[bytes, ...]:
    pools = [Pool() for _ in layout.splits]
    for pool, (_, outer, _, inner) in zip(pools, layout.shapes.tolist(), strict=True):
        pool.add(np.zeros(outer * inner, np.uint8), np.zeros(1, np.int64), outer * inner, 0)
    return (EMPTY_FRAME, *(pool.tobytes() for pool in pools))

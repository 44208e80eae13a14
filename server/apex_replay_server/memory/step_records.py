"""The records of the steps that some windows are made from, read a field at a time.

A pooled field is not decoded. Its column says where each frame lies, so a window takes and moves
its rows just as it does those of any other.
"""

import functools
from mmap import mmap
from typing import NamedTuple

import numpy as np

from apex_replay_proto.arrays import Array, Bytes, Ints, typed_rows
from apex_replay_proto.codec import blocks, kernels
from apex_replay_proto.codec.blocks import REFERENCE_BYTES, Layout
from apex_replay_proto.codec.kernels.twin import SEGMENT_SHIFT
from apex_replay_proto.codec.pool import Pool
from apex_replay_proto.codec.schema import Schema
from apex_replay_server.memory.kernels.twin import POOL, SEGMENT
from apex_replay_server.memory.located import Located, Scratch


class StepRecords(NamedTuple):
    """Steps of one layout."""

    schema: Schema
    layout: Layout
    records: Bytes
    pools: Ints  # where each step's pool lies, as a frame would
    segments: tuple[mmap | bytes, ...]  # the store's, then a frame of zeros for each split

    @classmethod
    def as_stored(cls, schema: Schema, layout: Layout, steps: Located) -> "StepRecords":
        records = np.empty((len(steps.places), layout.record_bytes), np.uint8)
        flat = records.reshape(-1)
        kernels.active.gather(steps.segments, steps.places, layout.record_bytes, 0, flat, flat[:0])
        if not layout.splits:
            return cls(schema, layout, records, steps.places[:0, 0], ())
        pools = steps.places[:, SEGMENT] << SEGMENT_SHIFT | steps.places[:, POOL]
        return cls(schema, layout, records, pools, steps.segments + _zero_frames(layout))

    @classmethod
    def decoded(cls, schema: Schema, steps: Located) -> "StepRecords":
        """For steps of any layouts."""
        count = len(steps.places)
        plain = blocks.to_plain(schema, steps.blocks(Scratch()), count)
        records = np.frombuffer(plain.records, np.uint8).reshape(count, -1)
        return cls(schema, blocks.layout_of(schema, ()), records, steps.places[:0, 0], ())

    def rows(self, rows: Ints) -> "StepRecords":
        schema, layout, records, pools, segments = self
        pools = pools.take(rows) if layout.splits else pools
        return StepRecords(schema, layout, records.take(rows, axis=0), pools, segments)

    def column(self, field: int) -> Array:
        """A new array, with a row for each step."""
        layout, (_, dtype, shape) = self.layout, self.schema.fields[field]
        if field in layout.offsets:
            rows = self._bytes(layout.offsets[field], self.schema.field_bytes[field])
            return typed_rows(rows, dtype, shape)
        sizes = [REFERENCE_BYTES * split.rows * split.parts for split in layout.splits]
        own = layout.pooled.index(field)
        references = self._bytes(layout.references_at + sum(sizes[:own]), sizes[own])
        return references.view(np.uint32) + self.pools[:, None]

    def zero(self, field: int) -> int:
        """What stands for zeros in that field's column."""
        pooled = self.layout.pooled
        if field not in pooled:
            return 0
        return (len(self.segments) - len(pooled) + pooled.index(field)) << SEGMENT_SHIFT

    def _bytes(self, offset: int, size: int) -> Bytes:
        records = self.records
        return records[:, offset : offset + size].copy()


@functools.lru_cache(maxsize=16)
def _zero_frames(layout: Layout) -> tuple[bytes, ...]:
    pools = [Pool() for _ in layout.splits]
    for pool, (_, outer, _, inner) in zip(pools, layout.shapes.tolist(), strict=True):
        pool.add(np.zeros(outer * inner, np.uint8), np.zeros(1, np.int64), outer * inner, 0)
    return tuple(pool.tobytes() for pool in pools)

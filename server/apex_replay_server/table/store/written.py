"""The values that some items' writable fields had at one moment, whatever is written next."""

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints, typed_rows
from apex_replay_core.codec import kernels, values
from apex_replay_core.codec.blocks import Layout, Split, layout_of
from apex_replay_core.codec.kernels.twin import HEADER, SEGMENT_SHIFT
from apex_replay_core.codec.nest import Field
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import Segment

# A smaller value costs less to copy for each reader than to keep as a frame.
_FRAMED_FROM_BYTES = 128
# An offset in a segment has 32 bits.
_MOST_JOINED_BYTES = 1 << 30


def is_framed(field: Field) -> bool:
    """Whether a writable field is fixed and large, so that each value is a raw frame."""
    return not field.variable and field.size_bytes >= _FRAMED_FROM_BYTES


class Written(NamedTuple):
    """Any thread may use it."""

    schema: Schema  # the table's
    # By field, a row for each item: a small value, the place of a large one, or cells.
    arrays: Mapping[int, Array]
    segments: tuple[Segment, ...]  # that those places name

    def rows(self, rows: slice | Array) -> "Written":
        arrays = {field: array[rows] for field, array in self.arrays.items()}
        return Written(self.schema, arrays, self.segments)

    def of(self, field: int) -> Array:
        """One field's values, as FieldValues has them. Do not change them."""
        described = self.schema.fields[field]
        array = self.arrays[field]
        if not is_framed(described):
            return array
        found = np.empty((len(array), described.size_bytes), np.uint8)
        if len(array):
            shapes = np.array([[1, 1, 1, described.size_bytes]], np.int64)
            places = np.ascontiguousarray(array)
            rows = np.arange(len(array))
            kernels.active.decode_places(self.segments, places, shapes, [found], rows)
        return typed_rows(found, described.dtype, described.shape)

    def value_bytes(self, field: int) -> Ints:
        """For each item, the size of its values of a variable field."""
        sizes = values.cell_sizes(self.arrays[field])
        totals: Ints = sizes.sum(axis=tuple(range(1, sizes.ndim)))
        return totals

    def item_bytes(self) -> Ints:
        """For each item, the size of all these values."""
        count = len(next(iter(self.arrays.values())))
        sizes = np.full(count, sum(self.schema.field_bytes[field] for field in self.arrays))
        for field in self.arrays.keys() & self.schema.variable:
            sizes += self.value_bytes(field)
        return sizes

    def layout(self, stored: Layout) -> Layout:
        """The layout of these items for a reader, if their other fields are `stored` like this."""
        return _layout_with(self.schema, tuple(self.arrays), stored)

    def columns(
        self, segments: tuple[Segment, ...], fields: Collection[int] | None = None
    ) -> tuple[dict[int, Array], tuple[Segment, ...]]:
        """The fields as windows are made from them: small values, or else the places of frames.

        Also returns `segments`, followed by those that the frames lie in.
        """
        first = len(segments) << SEGMENT_SHIFT
        segments += self.segments
        found = {}
        for field, array in self.arrays.items():
            described = self.schema.fields[field]
            if fields is not None and field not in fields:
                continue
            if described.variable:
                found[field], joined = _as_frames(array, len(segments))
                segments += joined
            else:
                found[field] = array + first if is_framed(described) else array
        return found, segments


@functools.lru_cache(maxsize=256)
def _layout_with(schema: Schema, written: tuple[int, ...], stored: Layout) -> Layout:
    splits = [split for split in stored.splits if split.field not in written]
    splits += [Split(field) for field in written if is_framed(schema.fields[field])]
    return layout_of(schema, tuple(sorted(splits)))


def _as_frames(cells: Array, first_segment: int) -> tuple[Ints, tuple[bytes, ...]]:
    """Copies cells into new segments. Returns each one's place, with a row for each item."""
    flat = cells.reshape(-1)
    ends = (values.cell_sizes(flat) + HEADER.size).cumsum()
    edges = [0, *(np.flatnonzero(np.diff(ends // _MOST_JOINED_BYTES)) + 1).tolist(), len(flat)]
    places = np.empty(len(flat), np.int64)
    segments = list[bytes]()
    for start, stop in itertools.pairwise(edges) if len(flat) else ():
        (references,), pieces = values.frames_of([flat[start:stop]], 0)
        first = np.int64(first_segment + len(segments) << SEGMENT_SHIFT)
        places[start:stop] = first + references[:, 0]
        segments.append(b"".join(pieces))
    return places.reshape(len(cells), cells[:1].size), tuple(segments)

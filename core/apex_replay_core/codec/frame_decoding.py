"""Decodes frames where they lie: each once, or into the columns of their fields."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import copying
from apex_replay_core.arrays import Array, Bytes, Ints
from apex_replay_core.codec import kernels, scaled_frames
from apex_replay_core.codec.values import Segment

_FRAMES_AT_ONCE = 1024
# Scaled frames are decoded into a buffer of about this size, and turned into floats from there.
_SCALED_BYTES = 1 << 20


class FloatCut(NamedTuple):
    """How the frames of a field of scaled frames make up its floats, as in `blocks.Split`."""

    dtype: np.dtype[Any]
    outer: int
    parts: int


def into_columns(
    segments: Sequence[Segment],
    frames: Ints,
    shapes: Ints,
    float_cuts: Sequence[FloatCut | None],
    columns: Sequence[Array],
    rows: Ints,
) -> None:
    """As the kernel `decode_places`, but for fields of scaled frames too, and on threads.

    `shapes`, `float_cuts` and `columns` each have an entry for each field.
    """
    frames = np.ascontiguousarray(frames)

    def decode(part: slice) -> None:
        if any(float_cuts):
            _decode_with_floats(segments, frames[part], shapes, float_cuts, columns, rows[part])
        else:
            kernels.active.decode_places(segments, frames[part], shapes, columns, rows[part])

    copying.in_parts(decode, len(rows), len(rows) * sum(column[:1].nbytes for column in columns))


def each_once(segments: Sequence[Segment], places: Ints, size: int) -> Bytes:
    """The frames of `size` bytes at these rising places, one a row."""
    table = np.empty((len(places), size), np.uint8)
    for some in _slices(len(places), _FRAMES_AT_ONCE):
        # As the frames of one item, so that the kernel walks each chain only once.
        own = places[None, some]
        shapes = np.array([[own.size, 1, 1, size]], np.int64)
        out = table[some].reshape(1, -1)
        kernels.active.decode_places(segments, own, shapes, [out], np.zeros(1, np.int64))
    return table


def check_scales(pool: Segment, references: Array, size: int) -> None:
    """Raises ValueError unless each of these sound frames of `size` bytes has a known scale."""
    places = np.unique(references).astype(np.int64)
    for some in _slices(len(places), 8 * _SCALED_BYTES // size):
        scaled_frames.check(each_once([pool], places[some], size))


def _decode_with_floats(
    segments: Sequence[Segment],
    frames: Ints,
    shapes: Ints,
    float_cuts: Sequence[FloatCut | None],
    columns: Sequence[Array],
    rows: Ints,
) -> None:
    counts = shapes[:, 0] * shapes[:, 2]  # of each field's frames in an item
    is_scaled = np.array([cut is not None for cut in float_cuts])
    if not is_scaled.all():
        others = frames.compress(~is_scaled.repeat(counts), axis=1)
        own = [column for column, cut in zip(columns, float_cuts, strict=True) if not cut]
        kernels.active.decode_places(segments, others, shapes[~is_scaled], own, rows)
        frames = frames.compress(is_scaled.repeat(counts), axis=1)
        shapes = shapes[is_scaled]
        counts = counts[is_scaled]
    fields = [(column, cut) for column, cut in zip(columns, float_cuts, strict=True) if cut]
    sizes = list(zip(counts.tolist(), shapes[:, 3].tolist(), strict=True))
    item_bytes = sum(count * size for count, size in sizes)
    for some in _slices(len(rows), -(-_SCALED_BYTES // item_bytes)):
        items = len(rows[some])
        scaled = [np.empty((items * count, size), np.uint8) for count, size in sizes]
        by_item = [each.reshape(items, -1) for each in scaled]
        kernels.active.decode_places(segments, frames[some], shapes, by_item, np.arange(items))
        for each, (column, cut) in zip(scaled, fields, strict=True):
            _put_floats(each, cut, column.reshape(len(column), -1).view(cut.dtype), rows[some])


def _put_floats(scaled: Bytes, cut: FloatCut, column: Array, rows: Ints) -> None:
    """Writes the scaled frames of some items to their rows of a column of floats."""
    values = scaled.shape[1] - 1
    is_woven = cut.outer > 1 and cut.parts > 1
    first = rows.item(0)
    are_in_order = bool((rows == np.arange(first, first + len(rows))).all())
    if are_in_order and not is_woven:
        scaled_frames.to_floats(scaled, column[first : first + len(rows)].reshape(-1, values))
        return
    floats = np.empty((len(scaled), values), cut.dtype)
    scaled_frames.to_floats(scaled, floats)
    if not is_woven:
        column[rows] = floats.reshape(len(rows), -1)
        return
    # As one opaque value, the floats that stay together are copied several times faster.
    inner = np.dtype(f"V{values // cut.outer * cut.dtype.itemsize}")
    planes = floats.view(inner).reshape(len(rows), -1, cut.parts, cut.outer)
    woven = column.view(inner).reshape(len(column), -1, cut.outer, cut.parts)
    for part in range(cut.parts):
        woven[rows, :, :, part] = planes[:, :, part]


def _slices(count: int, most: int) -> Iterator[slice]:
    step = max(most, 1)
    return (slice(start, start + step) for start in range(0, count, step))

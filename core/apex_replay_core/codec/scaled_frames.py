"""Float images that are really bytes, such as `pixels / 255`, as frames of those bytes.

A *scaled frame* has a byte for each value of a frame of floats, and then one more: the number of
the scale that turns the bytes back into floats. Each frame has its own, so frames of any writers
can share a block or a window, and a frame of zeros is the padding of every scale.

A frame is stored so only after it has been turned back and has given the same bits.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from apex_replay_core.arrays import Array, Bools, Bytes, Ints

FLOATS = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))
# For smaller frames, the calls would take longer than the bytes that they save.
_MIN_VALUES = 1024
# So many values are converted at once. They stay in the cache between the passes.
_CHUNK_VALUES = 1 << 16
_SAMPLED_VALUES = 16


class _Scale(NamedTuple):
    """Byte b stands for (b - center) / divisor - shift, each step rounded to the type `work`."""

    center: float
    divisor: float
    shift: float
    work: type[np.floating[Any]]
    reciprocal: type[np.floating[Any]] | None  # if set, it multiplies by 1 / divisor of this type

    def evaluate(self, pixels: Bytes, out: Array) -> None:
        """`out` is of the type `work`."""
        work = self.work
        source: Array = pixels
        if self.center:
            source = np.subtract(source, work(self.center), out=out, dtype=work)
        if self.reciprocal:
            np.multiply(source, work(self.reciprocal(1 / self.divisor)), out=out, dtype=work)
        else:
            np.divide(source, work(self.divisor), out=out, dtype=work)
        if self.shift:
            out -= work(self.shift)


# Stored frames name their scale by its place here, which docs/protocol.md gives. Only add ways.
_RANGES = (
    (0, 1, 0),
    (0, 255, 0),
    (0, 127.5, 1),  # also b / 255 * 2 - 1, and (b / 255 - 0.5) / 0.5
    (0, 255, 0.5),
    (127.5, 127.5, 0),
    (127.5, 255, 0),
    (0, 256, 0),
    (128, 128, 0),
)
_WAYS = (
    (np.float32, None),
    (np.float32, np.float32),  # as a GPU divides by a number
    (np.float64, None),
    (np.float64, np.float64),
    (np.float64, np.float32),  # a fused multiply-add of float32, as XLA compiles it
    (np.float16, None),
    (np.float16, np.float16),
)
_SCALES = [_Scale(*numbers, *way) for way in _WAYS for numbers in _RANGES]


def is_image(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether such frames are worth a try."""
    return dtype in FLOATS and len(shape) > 1 and math.prod(shape) >= _MIN_VALUES


def may_have_scale(floats: Array) -> bool:
    """Looks at a few values of a frame, so that other floats cost next to nothing."""
    seen = _sample(_bits(floats))
    return any(seen <= levels for _, levels in _distinct_scales(floats.dtype))


def from_floats(data: Bytes, offsets: Ints, size: int, dtype: np.dtype[Any]) -> Bytes | None:
    """The frames of `size` bytes at `offsets`, as a scaled frame each; None if any has no scale."""
    frames = np.empty((len(offsets), size // dtype.itemsize + 1), np.uint8)
    number = None
    with np.errstate(all="ignore"):  # NaN and huge values give some byte, and then differ
        for start, floats in _chunks(data, offsets, size, dtype):
            own = frames[start : start + len(floats)]
            needs_search = np.ones(len(floats), np.bool_)
            if number is not None:  # most frames have the scale of the last one
                _convert(floats, number, own).any(axis=1, out=needs_search)
            for row in np.flatnonzero(needs_search).tolist():
                number = _convert_by_any(floats[row : row + 1], own[row : row + 1])
                if number is None:
                    return None
    return frames


def to_floats(frames: Bytes, out: Array) -> None:
    """Turns scaled frames, one a row, into the rows of `out`."""
    check(frames)
    numbers = frames[:, -1]
    usual = int(np.bincount(numbers).argmax())
    _evaluate(usual, frames[:, :-1], out)
    for row in np.flatnonzero(numbers != usual).tolist():
        _evaluate(numbers.item(row), frames[row, :-1], out[row])


def check(frames: Bytes) -> None:
    if (number := frames[:, -1].max()) >= len(_SCALES):
        raise ValueError(f"a frame has the scale {number}, but the last is {len(_SCALES) - 1}")


def _chunks(
    data: Bytes, offsets: Ints, size: int, dtype: np.dtype[Any]
) -> Iterator[tuple[int, Array]]:
    """Some frames at a time, with the index of the first. The very first comes by itself."""
    step = max(_CHUNK_VALUES * dtype.itemsize // size, 1)
    alone = 1 if step > 1 else len(offsets)
    for index, offset in enumerate(offsets[:alone].tolist()):
        yield index, data[None, offset : offset + size].view(dtype)
    if alone < len(offsets):
        windows = sliding_window_view(data, size)
        for start in range(alone, len(offsets), step):
            yield start, windows[offsets[start : start + step]].view(dtype)


def _convert_by_any(floats: Array, frame: Bytes) -> int | None:
    """Converts one frame by the first scale that fits, and returns its number."""
    bits = _bits(floats[0])
    seen = _sample(bits)
    for number, levels in _distinct_scales(floats.dtype):
        if seen <= levels:
            is_wrong = _convert(floats, number, frame)[0]
            if not is_wrong.any():
                return number
            seen.add(bits.item(is_wrong.argmax()))
    return None


def _convert(floats: Array, number: int, frames: Bytes) -> Bools:
    """Writes the nearest bytes, and says which values those do not give back."""
    center, divisor, shift, _, _ = _SCALES[number]
    pixels = frames[:, :-1]
    frames[:, -1] = number
    # The cast rounds down, so each value is first raised by up to a half.
    if center or shift:
        raised = np.multiply(floats, divisor, dtype=np.float32)
        np.add(raised, center + shift * divisor + 0.5, out=pixels, casting="unsafe")
    else:
        np.multiply(floats, divisor * 513 / 512, out=pixels, dtype=np.float32, casting="unsafe")
    back = np.empty(floats.shape, floats.dtype)
    _evaluate(number, pixels, back)
    is_wrong: Bools = _bits(back) != _bits(floats)
    return is_wrong


def _evaluate(number: int, pixels: Bytes, out: Array) -> None:
    scale = _SCALES[number]
    if out.dtype == scale.work == np.float32:  # three times as fast as a look-up
        scale.evaluate(pixels, out)
    else:
        _levels(number, out.dtype).take(pixels, out=out, mode="wrap")  # that mode needs no buffer


@functools.cache
def _levels(number: int, dtype: np.dtype[Any]) -> Array:
    """What each of the 256 bytes stands for."""
    scale = _SCALES[number]
    levels = np.empty(256, scale.work)
    scale.evaluate(np.arange(256, dtype=np.uint8), levels)
    return levels.astype(dtype)


@functools.cache
def _distinct_scales(dtype: np.dtype[Any]) -> list[tuple[int, frozenset[int]]]:
    """Each with the bits of its levels. Many ways give the same, and the fastest comes first."""
    numbers: dict[frozenset[int], int] = {}
    for number in range(len(_SCALES)):
        numbers.setdefault(frozenset(_bits(_levels(number, dtype)).tolist()), number)
    return [(number, levels) for levels, number in numbers.items()]


def _sample(bits: Array) -> set[int]:
    return set(bits[:: len(bits) // _SAMPLED_VALUES + 1].tolist())


def _bits(floats: Array) -> Array:
    """As floats, -0.0 would equal 0.0."""
    return floats.view(f"u{floats.itemsize}")

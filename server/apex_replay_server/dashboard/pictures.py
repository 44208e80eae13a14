"""Finds the frames in an array that looks like images, and writes them as PNG."""

import base64
import struct
import zlib
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Bytes
from apex_replay_core.dtypes import widened

_MIN_SIDE = 16
_MAX_SIDE = 128
_THUMBNAIL_SIDE = 48
_FRAMES = 4
# With these numbers of channels an array is taken for RGB frames, and otherwise for gray ones.
_RGB_CHANNELS = (3, 6, 9, 12)
_USUAL_SCALES = ((0, 1), (-1, 1), (0, 255))
# Values that take up less of a scale would look blank on it, and get a scale of their own.
_LEAST_OF_SCALE = 1 / 8
_MASK_FRACTION = 0.9


class Picture(NamedTuple):
    frames: list[Bytes]  # up to four, first to last, each of shape (height, width, 1 or 3)
    frame_count: int
    has_alpha: bool  # which is not drawn
    scale: tuple[float, float] | None  # the values of black and white; None for plain bytes
    is_finite: bool


def picture_of(array: Array) -> Picture | None:
    """None if the array does not look like an image, or like a stack of them."""
    if (height_axis := _height_axis(array)) is None:
        return None
    array = widened(array)
    # The channels are the last axis that is neither the height nor the width.
    planes = np.moveaxis(array, (height_axis, height_axis + 1), (0, 1))
    channels = planes.shape[-1] if planes.ndim > 2 else 1
    planes = _shrunk(planes, _MAX_SIDE)
    height, width = planes.shape[:2]
    has_alpha = channels % 4 == 0 and _has_alpha(planes.reshape(height, width, -1, 4))
    if has_alpha:
        frames = planes.reshape(height, width, -1, 4)[..., :3]
    else:
        frames = planes.reshape(height, width, -1, 3 if channels in _RGB_CHANNELS else 1)
    count = frames.shape[2]
    chosen = frames[:, :, np.linspace(0, count - 1, min(count, _FRAMES)).astype(int)]
    scale = _scale(chosen)
    drawn = _scaled(chosen, *scale) if scale else chosen
    is_finite = bool(np.isfinite(array).all())
    return Picture(list(np.moveaxis(drawn, 2, 0)), count, has_alpha, scale, is_finite)


def thumbnail(frame: Bytes) -> Bytes:
    return _shrunk(frame, _THUMBNAIL_SIDE)


def _height_axis(array: Array) -> int | None:
    """The width is the axis after it."""
    shape = array.shape
    axes = [axis for axis in range(array.ndim - 1) if min(shape[axis : axis + 2]) >= _MIN_SIDE]
    if not axes or not array.size or array.dtype.kind == "c":
        return None
    axis = axes[-1]
    if axis - 1 in axes and 2 * shape[axis + 1] < min(shape[axis - 1 : axis + 1]):
        return axis - 1  # as in (84, 84, 16), where the last axis has the channels
    # Numbers in two axes of very different lengths are more often a sequence of vectors.
    if array.ndim == 2 and array.dtype != np.uint8 and max(shape) > 2 * min(shape):
        return None
    return axis


def _shrunk(image: Array, longest_side: int) -> Array:
    step = -(-max(image.shape[:2]) // longest_side)
    return image[::step, ::step]


def _has_alpha(frames: Array) -> bool:
    """Tells RGBA from a stack of four gray frames, which has the same shape.

    The frames of a stack are alike. Alpha is unlike the colours: it is the same everywhere, or
    nearly all of it is fully opaque or fully clear.
    """
    colours, alpha = frames[..., :3], frames[..., 3]
    if not alpha.max() > 0:
        return False
    if alpha.min() == alpha.max():
        return bool((colours != alpha.max()).any())
    return _is_mask(alpha) and not _is_mask(colours)


def _is_mask(values: Array) -> bool:
    opaque = 1 if values.max() <= 1 else 255
    return bool(((values == 0) | (values == opaque)).mean() >= _MASK_FRACTION)


def _scale(frames: Array) -> tuple[float, float] | None:
    finite = frames[np.isfinite(frames)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if frames.dtype == np.uint8:
        return (0, high) if 0 < high < _LEAST_OF_SCALE * 256 else None
    for black, white in _USUAL_SCALES:
        is_visible = low == high or high - low >= _LEAST_OF_SCALE * (white - black)
        if black <= low and high <= white and is_visible:
            return black, white
    return low, high


def _scaled(frames: Array, black: float, white: float) -> Bytes:
    values = np.nan_to_num(frames.astype(np.float64), nan=black).clip(black, white)
    # Halves, since the distance between two floats may be too large for a float.
    fractions = (values / 2 - black / 2) / (white / 2 - black / 2 or 1)
    scaled: Bytes = np.rint(fractions * 255).astype(np.uint8)
    return scaled


def data_url(frame: Bytes) -> str:
    height, width, depth = frame.shape
    unfiltered = np.insert(frame.reshape(height, -1), 0, 0, axis=1)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2 if depth == 3 else 0, 0, 0, 0),
        b"IDAT" + zlib.compress(unfiltered.tobytes(), 1),
        b"IEND",
    ]
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"

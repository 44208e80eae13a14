"""Finds the frames in an array that looks like images, and writes them as PNG."""

import base64
import struct
import zlib

import numpy as np

from apex_replay_proto.arrays import Array, Bytes

_MIN_SIDE = 16
_MAX_SIDE = 128
_FRAMES = 4
# So many planes are taken for stacked colour frames, and any other number for grey ones.
_COLOUR_PLANES = (3, 6, 9, 12)


def frames_of(array: Array) -> list[Bytes]:
    """Up to four, first to last, each of shape (height, width, 1 or 3). None if it is no image."""
    array = np.squeeze(array)
    is_wide = [side >= _MIN_SIDE for side in array.shape]
    rows = [axis for axis in range(array.ndim - 1) if is_wide[axis] and is_wide[axis + 1]]
    # Floats of two axes are more often a sequence of vectors.
    is_pixels = array.dtype == np.uint8 or (array.dtype.kind == "f" and array.ndim > 2)
    if not (rows and is_pixels and array.size):
        return []
    array = np.moveaxis(array, (rows[-1], rows[-1] + 1), (0, 1))
    step = -(-max(array.shape[:2]) // _MAX_SIDE)
    array = array[::step, ::step]
    depth = 3 if array.ndim > 2 and array.shape[-1] in _COLOUR_PLANES else 1
    array = array.reshape(*array.shape[:2], -1, depth)
    count = array.shape[2]
    chosen = _as_bytes(array[:, :, np.linspace(0, count - 1, min(count, _FRAMES)).astype(int)])
    return list(np.moveaxis(chosen, 2, 0))


def _as_bytes(array: Array) -> Bytes:
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0).clip(-1e300, 1e300)
    low, high = min(values.min(), 0), max(values.max(), 1)
    scaled: Bytes = np.rint((values - low) / (high - low) * 255).astype(np.uint8)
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

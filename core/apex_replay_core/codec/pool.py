"""Builds a block's pool: each distinct frame once, in the smallest encoding that decodes fast.

A chain is a key frame (raw, LZ4 or packed), then frames that hold only the words that changed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import lz4.block
import numpy as np

from apex_replay_core.arrays import Array, Bytes, Ints
from apex_replay_core.codec import kernels, scaled_frames, values
from apex_replay_core.codec.kernels.twin import HEADER, KIND_SHIFT, LZ4, PACKED, RAW
from apex_replay_core.codec.stacks import first_equal

# An item is sent with its chains from their start, so these bound its size on the wire.
_CHAIN_FRAMES = 24
_CHAIN_KEY_SIZES = 4.3
MIN_COMPRESSED_BYTES = 128
# An encoding must save a tenth to be worth its time.
_WORTHWHILE = 0.9
_MIN_STRIDE = 16
_SMALL_BYTES = 1024
_SAMPLE_FRAMES = 128
# In a camera's noise, LZ4 and deltas find nothing, and to try them doubles the time. So while that
# lasts, they are tried on only a few of every so many frames.
_NOISY_FROM_BYTES = 8 << 10
_NOISY_TRIES = 2
_NOISY_TRIED_EVERY = 12


@functools.lru_cache(maxsize=64)
def image_stride(frame_shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> int:
    """The bytes from a pixel to the one below it, or 0 if the frame is no 8-bit image."""
    size = math.prod(frame_shape)
    strides = (math.prod(frame_shape[axis:]) for axis in reversed(range(len(frame_shape))))
    return next((s for s in strides if _MIN_STRIDE <= s < size and dtype == np.uint8), 0)


class Pool:
    """Owns the frames of one block while it is encoded. One thread uses it, with no lock."""

    def __init__(self, is_final: bool = True) -> None:
        """A pool that is not final will soon be encoded again, so it is compressed with haste."""
        self._is_final = is_final
        self._pieces: list[bytes] = []
        self._size = 0

    def add(
        self, data: Bytes, offsets: Ints, size: int, stride: int, repeats_are_near: bool = False
    ) -> Ints:
        """Takes the frames of `size` bytes at `offsets` in `data`, and returns their references.

        If `repeats_are_near`, many small frames are searched for repeats only if a sample has some.
        """
        is_worth_sampling = size < _SMALL_BYTES and len(offsets) > 4 * _SAMPLE_FRAMES
        if repeats_are_near and is_worth_sampling and _is_noise(data, offsets, size, stride):
            return self._add_raw(data, offsets, size)
        distinct, which = _distinct(data, offsets, size)
        references = self.add_distinct(data, distinct, size, stride)
        return references if which is None else references.take(which)

    def add_scaled(
        self, data: Bytes, offsets: Ints, shape: tuple[int, ...], dtype: np.dtype[Any], repeat: bool
    ) -> Ints | None:
        """As `add`, for frames of floats. It takes them as scaled frames, or else returns None.

        If many of them may `repeat`, only the distinct ones are converted.
        """
        size = math.prod(shape) * dtype.itemsize
        if not (
            scaled_frames.is_image(shape, dtype)
            and scaled_frames.may_have_scale(data[offsets[0] :][:size].view(dtype))
        ):
            return None
        offsets, which = _distinct(data, offsets, size) if repeat else (offsets, None)
        if (frames := scaled_frames.from_floats(data, offsets, size, dtype)) is None:
            return None
        size = frames.shape[1]
        stride = image_stride(shape, np.dtype(np.uint8))
        references = self.add(frames.reshape(-1), np.arange(0, frames.size, size), size, stride)
        return references if which is None else references.take(which)

    def add_distinct(self, data: Bytes, offsets: Ints, size: int, stride: int) -> Ints:
        """As `add`, for frames that are known to differ. Neighbours should be alike."""
        # To try a few frames of an image would take as long as to encode all of a small block's.
        is_short_image = stride and size >= _SMALL_BYTES and len(offsets) <= _CHAIN_FRAMES
        if is_short_image or _compresses(data, offsets, size, stride):
            return self._add_chains(data, offsets, size, stride)
        return self._add_raw(data, offsets, size)

    def add_values(self, columns: Sequence[Array]) -> list[Array]:
        """Takes the cells of variable fields, and returns their references."""
        references, pieces = values.frames_of(columns, self._size)
        self._pieces += pieces
        self._size += sum(map(len, pieces))
        return references

    def tobytes(self) -> bytes:
        return b"".join(self._pieces)

    def _append(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)

    def _add_raw(self, data: Bytes, offsets: Ints, size: int) -> Ints:
        start = self._size
        self._append(kernels.active.raw_frames(data, offsets, size))
        return np.arange(start, self._size, HEADER.size + size)

    def _add_chains(self, data: Bytes, offsets: Ints, size: int, stride: int) -> Ints:
        # For each frame: where its chain starts, and how far from there the frame ends.
        starts, ends = np.empty((2, len(offsets)), np.int64)
        index = 0
        is_flat = False
        noisy = 0  # the last so many frames were packed, and were their whole chains
        while index < len(offsets):
            frame = data[offsets[index] :][:size]
            is_tried = noisy % _NOISY_TRIED_EVERY < _NOISY_TRIES or size < _NOISY_FROM_BYTES
            if is_tried:
                key = _key_frame(frame, stride, self._is_final, is_flat)
            else:
                key = _framed(frame, PACKED, kernels.active.pack(frame, stride))
            is_flat = len(key) < size // 3
            most_bytes = int(_CHAIN_KEY_SIZES * len(key))
            chain = slice(index, index + (_CHAIN_FRAMES if is_tried else 1))
            deltas, count = kernels.active.encode_deltas(
                data, offsets[chain], size, len(key), most_bytes, ends[index + 1 :]
            )
            ends[index] = len(key)
            starts[chain] = self._size
            self._append(key + deltas)
            index += 1 + count
            is_packed = HEADER.unpack_from(key)[0] >> KIND_SHIFT == PACKED
            noisy = noisy + 1 if is_packed and not count else 0
        # A frame starts where the one before it ends.
        return np.concatenate([starts[:1], (starts + ends)[:-1]])


def _distinct(data: Bytes, offsets: Ints, size: int) -> tuple[Ints, Ints | None]:
    """The offsets of the distinct frames, and which of those each frame is, unless all differ."""
    first = first_equal(data, offsets, size)
    is_new = first == np.arange(len(first))
    if np.count_nonzero(is_new) == len(first):
        return offsets, None
    return offsets[is_new], (is_new.cumsum() - 1).take(first)


def _key_frame(frame: Bytes, stride: int, is_final: bool, is_flat: bool = False) -> bytes:
    """`is_flat` says that the last key frame compressed well, so the first try can be skipped."""
    kind, body = LZ4, b""
    is_thorough = is_final and stride > 0
    if not (is_thorough and is_flat):
        body = lz4.block.compress(frame, store_size=False)
    if is_thorough and len(body) <= len(frame) // 2:
        # A frame is decoded hundreds of times, and longer matches decode in two thirds of the time.
        body = lz4.block.compress(frame, "high_compression", compression=3, store_size=False)
    if stride and len(body) > len(frame) // 2:
        # LZ4 finds repeats, which a camera's noise destroys; neighbouring pixels are still alike.
        packed = kernels.active.pack(frame, stride)
        if len(packed) < len(body):
            kind, body = PACKED, packed
    return _framed(frame, kind, body)


def _framed(frame: Bytes, kind: int, body: bytes) -> bytes:
    if len(body) > _WORTHWHILE * len(frame):
        kind, body = RAW, frame.tobytes()
    return HEADER.pack(kind << KIND_SHIFT | len(body), len(frame), 0) + bytes(body)


def _is_noise(data: Bytes, offsets: Ints, size: int, stride: int) -> bool:
    """Whether a sample of neighbouring frames neither repeats nor compresses."""
    sample = offsets[len(offsets) // 2 :][:_SAMPLE_FRAMES]
    has_repeats = (first_equal(data, sample, size) != np.arange(len(sample))).any()
    return not has_repeats and not _compresses(data, offsets, size, stride)


def _compresses(data: Bytes, offsets: Ints, size: int, stride: int) -> bool:
    """Tries a few frames, so that noise costs no work per frame."""
    if size < MIN_COMPRESSED_BYTES:
        return False
    limit = int(_WORTHWHILE * size)
    ends = np.empty(1, np.int64)
    for index in {0, len(offsets) // 3, 2 * len(offsets) // 3}:
        if len(_key_frame(data[offsets[index] :][:size], stride, is_final=False)) < limit:
            return True
        pair = offsets[index : index + 2]
        if kernels.active.encode_deltas(data, pair, size, limit, 2 * limit, ends)[1]:
            return True
    return False

"""Recognises frame stacks by their bytes, whatever their axis, depth, order and padding.

Any cut of an array into frames is lossless, so a wrong guess costs space, never data.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Bytes, Ints
from apex_replay_core.codec import kernels

_MAX_PARTS = 32
# A smaller frame saves less than its references cost.
_MIN_FRAME_BYTES = 16
_ROWS_LOOKED_AT = 8
# Where streams are interleaved, an array's predecessor lies further back. So many rows take too
# long for every cut, so they are only for cuts along an axis that is short enough to be a stack.
_INTERLEAVED_ROWS_LOOKED_AT = 256
_MIN_SHARE_MOVED = 0.1
_MAX_BLOCKS_BETWEEN_LOOKS = 64
# A look takes far longer than a small block does. After the first looks, a block with fewer rows
# than this counts only in proportion.
_ROWS_OF_BLOCK = 64
# To try every cut of larger arrays would take tens of milliseconds, so a sample rules most out.
_SAMPLED_FROM_BYTES = 64 << 10
_SAMPLED_BYTES = 24
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Cut(NamedTuple):
    """An array's bytes as [outer][parts][inner], which is `parts` frames of this shape."""

    outer: int
    parts: int
    inner: int
    frame_shape: tuple[int, ...]

    @property
    def frame_bytes(self) -> int:
        return self.outer * self.inner

    def frames(self, data: Bytes, offsets: Ints) -> tuple[Bytes, Ints]:
        """Where the frames of the arrays at `offsets` lie: in `data`, or else in a copy."""
        if self.outer > 1:
            planes = np.empty(len(offsets) * self.parts * self.frame_bytes, np.uint8)
            kernels.active.unweave(data, offsets, self.outer, self.parts, self.inner, planes)
            return planes, np.arange(0, len(planes), self.frame_bytes)
        if self.parts == 1:
            return data, offsets
        return data, (offsets[:, None] + np.arange(self.parts) * self.inner).reshape(-1)


def first_equal(data: Bytes, offsets: Ints, size: int) -> Ints:
    """For each frame, the index of the first one with the same bytes."""
    first = np.empty_like(offsets)
    kernels.active.first_equal(data, offsets, size, first)
    return first


class StackFinder:
    """Picks the cut for one kind of array, block after block, searching less and less often.

    It owns the `current` cut. One thread uses it at a time, with no lock.
    """

    def __init__(
        self, shape: tuple[int, ...], itemsize: int, max_parts: int, is_interleaved: bool = False
    ) -> None:
        self._shape = shape
        self._is_interleaved = is_interleaved
        self.current = Cut(1, 1, math.prod(shape) * itemsize, shape)
        self._candidates = sorted(
            _cuts(shape, itemsize, min(max_parts, _MAX_PARTS)), key=lambda cut: cut.parts
        )
        self._blocks = self._next_look = 0.0
        self._most_rows_seen = 0
        self._share_to_beat = _MIN_SHARE_MOVED

    def suggest(self, outer: int, parts: int) -> None:
        """Takes the cut that someone else has found, unless the finder has one of its own."""
        if self.current.parts == 1:
            same = (cut for cut in self._candidates if (cut.outer, cut.parts) == (outer, parts))
            self.current = next(same, self.current)

    def would_learn_from(self, rows: int) -> bool:
        """With many streams, only a longer stretch than any before may show one of them twice."""
        rows = min(rows, _INTERLEAVED_ROWS_LOOKED_AT)
        return self._is_interleaved and rows >= 2 * self._most_rows_seen

    def cut(self, data: Bytes, offsets: Ints) -> Cut:
        """`offsets` lead to arrays in `data`, in order of time."""
        if self.is_due(len(offsets)):
            self._next_look += min(self._blocks // 2 + 1, _MAX_BLOCKS_BETWEEN_LOOKS)
            self._look(data, offsets)
        self.count_block(len(offsets))
        return self.current

    def is_due(self, rows: int) -> bool:
        """Whether `cut` would look at so many arrays. If not, `count_block` may stand for it."""
        return rows > 1 and (self._blocks >= self._next_look or self.would_learn_from(rows))

    def count_block(self, rows: int) -> None:
        is_early = self._blocks < _MAX_BLOCKS_BETWEEN_LOOKS
        self._blocks += 1 if is_early else min(rows / _ROWS_OF_BLOCK, 1)

    def _look(self, data: Bytes, offsets: Ints) -> None:
        """A still screen is no evidence either way, so it leaves the cut as it was."""
        array_bytes = self.current.parts * self.current.frame_bytes
        cuts = self._candidates
        if array_bytes >= _SAMPLED_FROM_BYTES:
            cuts = [cut for cut in cuts if _may_have_moved(cut, data, offsets, self._rows_for(cut))]
        distinct = offsets[np.unique(first_equal(data, offsets, array_bytes))] if cuts else offsets
        best = _MIN_SHARE_MOVED if self.would_learn_from(len(offsets)) else self._share_to_beat
        for cut in cuts:
            if (share := _fraction_moved(cut, data, distinct[-self._rows_for(cut) :])) > best:
                self.current = cut
                best = share
        if self._is_interleaved:  # so that a stretch with no stream twice in it undoes nothing
            self._share_to_beat = best
            self._most_rows_seen = max(self._most_rows_seen, len(offsets))

    def _rows_for(self, cut: Cut) -> int:
        sides = zip(self._shape, cut.frame_shape, strict=True)
        if self._is_interleaved and all(side == own or side <= _MAX_PARTS for side, own in sides):
            return _INTERLEAVED_ROWS_LOOKED_AT
        return _ROWS_LOOKED_AT


def _cuts(shape: tuple[int, ...], itemsize: int, max_parts: int) -> Iterator[Cut]:
    size = math.prod(shape) * itemsize
    for axis, side in enumerate(shape):
        outer = math.prod(shape[:axis])
        for parts in range(2, min(side, max_parts) + 1):
            if side % parts == 0 and size // parts >= _MIN_FRAME_BYTES:
                frame_shape = (*shape[:axis], side // parts, *shape[axis + 1 :])
                yield Cut(outer, parts, size // parts // outer, frame_shape)


def _may_have_moved(cut: Cut, data: Bytes, offsets: Ints, rows: int) -> bool:
    """False if, going by a few bytes of each, no frame of the last rows is in two places."""
    samples = np.ascontiguousarray(data[offsets[-rows:, None] + _sampled_places(cut)]).reshape(-1)
    first = first_equal(samples, np.arange(0, len(samples), _SAMPLED_BYTES), _SAMPLED_BYTES)
    first = first.reshape(-1, cut.parts)
    are_all_new = (first == np.arange(first.size).reshape(first.shape)).any(axis=1).all()
    # Equal arrays are left out of a look, which then reaches further back than this sample.
    return not are_all_new or bool((first % cut.parts != np.arange(cut.parts)).any())


@functools.lru_cache(maxsize=256)
def _sampled_places(cut: Cut) -> Ints:
    """In an array: those of the same few bytes of each frame, which are spread evenly."""
    within = (np.arange(1, _SAMPLED_BYTES + 1) * _GOLDEN_RATIO % 1 * cut.frame_bytes).astype(int)
    outer, inner = np.divmod(within, cut.inner)
    places: Ints = (outer * cut.parts + np.arange(cut.parts)[:, None]) * cut.inner + inner
    return places.reshape(-1)


def _fraction_moved(cut: Cut, data: Bytes, offsets: Ints) -> float:
    """The fraction of frames that an earlier array had, but only at another place in its stack."""
    ids = first_equal(*cut.frames(data, offsets), cut.frame_bytes).reshape(-1, cut.parts)
    moved = 0
    for row in range(1, len(ids)):
        seen = ids[row] < row * cut.parts
        moved += int((seen & (ids[:row] != ids[row]).all(axis=0)).sum())
    return moved / max(ids[1:].size, 1)

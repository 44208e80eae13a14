"""A table's block store: keeps blocks in order of arrival, and finds an item's bytes in its block.

Blocks are copied into large segments of memory, and a segment is freed when its last block is
dropped, or kept for new blocks. A segment never changes while anything else refers to it, so items
that have been located stay readable after they are dropped.
"""

import sys
from collections.abc import Iterator
from mmap import mmap

import numpy as np

from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.codec import kernels as block_kernels
from apex_replay_proto.codec.blocks import Block, Layout
from apex_replay_server.memory import kernels, pages
from apex_replay_server.memory.kernels.twin import (
    BLOCK_COLUMNS,
    FIRST,
    PLACE_COLUMNS,
    POOL,
    POOL_BYTES,
    RECORD,
    SEGMENT,
)
from apex_replay_server.memory.located import Located

_MIN_SEGMENT_BYTES = 8 << 20
_MAX_SEGMENT_BYTES = 512 << 20
# A store's first segment is too small for a huge page, so a nearly empty table takes little memory.
_FIRST_SEGMENT_BYTES = 256 << 10
# At most one block's worth is wasted at the end of a segment.
_BLOCKS_PER_SEGMENT = 32
# The oldest segment stays until all its blocks are dropped, so it must be a small part of the
# whole.
_SEGMENTS_IN_MAX_BYTES = 8
_BLOCK_NUMBERS = 2**32


class BlockStore:
    """Owns the segments, and a row that describes each block. It has no lock.

    Blocks are numbered in order of arrival, modulo 2**32.
    """

    def __init__(self, max_bytes: int = 2**62) -> None:
        """`max_bytes` is about the most that it will be given. It only sets the segments' size."""
        self.size_bytes = 0
        self.layouts: tuple[Layout, ...] = ()
        self.first_segment = 0  # the number of segments[0], and so how many have been freed
        self.segments: tuple[mmap, ...] = ()
        self._segment_used = 0
        self._spares: list[mmap] = []
        self._max_segment_bytes = min(max_bytes // _SEGMENTS_IN_MAX_BYTES, _MAX_SEGMENT_BYTES)
        # The blocks are the rows _head <= row < _tail; row 0 is block number _row_base.
        self._rows = np.zeros((256, BLOCK_COLUMNS), np.int64)
        self._head = self._tail = self._row_base = 0

    def append(self, block: Block, layout: Layout, first_number: int, now_s: float) -> int:
        """Takes a checked block, whose first item has this number. Returns the block's number."""
        start = self._write(block)
        if all(known.splits != layout.splits for known in self.layouts):
            self.layouts += (layout,)
        if self._tail == len(self._rows):
            kept = self._rows[self._head :]
            self._rows = np.zeros((max(2 * len(kept), 256), BLOCK_COLUMNS), np.int64)
            self._rows[: len(kept)] = kept
            self._head, self._tail, self._row_base = 0, len(kept), self._row_base + self._head
        self._rows[self._tail] = (
            self.first_segment + len(self.segments) - 1,
            start,
            start + len(block.records),
            len(block.pool),
            first_number,
            layout.record_bytes,
            [known.splits for known in self.layouts].index(layout.splits),
            int(now_s * 1e6),
        )
        self.size_bytes += block.size_bytes
        self._tail += 1
        return (self._row_base + self._tail - 1) % _BLOCK_NUMBERS

    def drop_before(self, block: int | None, will_refill: bool = False) -> None:
        """Drops the blocks that are older than this one, or all of them if it is None.

        With `will_refill`, it keeps their segments for new blocks, as fresh memory costs more
        in page faults than writing to it does.
        """
        head = self._tail if block is None else (block - self._row_base) % _BLOCK_NUMBERS
        if head == self._head:
            return
        self.size_bytes -= _size_bytes(self._rows[self._head : head])
        self._head = head
        if head < self._tail:
            freed = int(self._rows[head, SEGMENT]) - self.first_segment
        else:
            freed = len(self.segments) - 1  # the last one still has room for new blocks
        self._spares = (list(self.segments[:freed]) or self._spares) if will_refill else []
        self.segments, self.first_segment = self.segments[freed:], self.first_segment + freed

    def first_within(self, size_bytes: int, live: range, extra_item_bytes: int) -> int:
        """The item from which the newest blocks fit this size. The last block always fits."""
        row, first, size = self._head, live.start, self.size_bytes
        while size + (live.stop - first) * extra_item_bytes > size_bytes and row + 1 < self._tail:
            size -= _size_bytes(self._rows[row : row + 1])
            row += 1
            first = int(self._rows[row, FIRST])
        return first

    def for_kernels(self) -> tuple[Ints, int, int]:
        return self._rows, self._row_base % _BLOCK_NUMBERS, self.first_segment

    def locate(self, blocks: Array, numbers: Ints) -> Located:
        """Finds the item numbers[i] in the block blocks[i], which must not have been dropped."""
        count = len(numbers)
        places = np.empty((count, PLACE_COLUMNS), np.int64)
        layouts, born_us = np.empty(count, np.int64), np.empty(count, np.int64)
        kernels.active.locate(*self.for_kernels(), blocks, numbers, places, layouts, born_us)
        return Located(self.segments, self.layouts, places, layouts, born_us, self.first_segment)

    def blocks_now(self) -> Iterator[tuple[int, Block, float]]:
        """The blocks that it has at this call, each with its first number and time of insertion."""
        rows, layouts = self._rows[self._head : self._tail], self.layouts
        segments = dict(enumerate(self.segments, self.first_segment))

        def read() -> Iterator[tuple[int, Block, float]]:
            for row in rows:
                segment, records, pool, pool_bytes, first, size, layout, born_us = row.tolist()
                segments.pop(segment - 1, None)  # so that it can be freed, if it was dropped
                data = memoryview(segments[segment])
                block = Block(
                    (pool - records) // size,
                    data[records:pool],
                    data[pool : pool + pool_bytes],
                    layouts[layout].splits,
                )
                yield first, block, born_us / 1e6

        return read()

    def _write(self, block: Block) -> int:
        """Returns the block's offset in the last segment."""
        size = block.size_bytes
        if not self.segments or self._segment_used + size > len(self.segments[-1]):
            self.segments += (self._new_segment(size),)
            self._segment_used = 0
        start, segment = self._segment_used, self.segments[-1]
        self._segment_used += size
        block_kernels.active.store_bytes(segment, start, block.records)
        block_kernels.active.store_bytes(segment, start + len(block.records), block.pool)
        return start

    def _new_segment(self, block_bytes: int) -> mmap:
        wanted = min(_BLOCKS_PER_SEGMENT * block_bytes, self._max_segment_bytes)
        wanted = max(wanted, _MIN_SEGMENT_BYTES, block_bytes)
        while self._spares:
            spare, unshared = self._spares.pop(), object()
            is_unshared = sys.getrefcount(spare) == sys.getrefcount(unshared)
            if is_unshared and len(spare) >= wanted // 2 >= block_bytes:
                return spare
        if not self.segments and block_bytes <= _FIRST_SEGMENT_BYTES:
            return pages.allocate(min(wanted, _FIRST_SEGMENT_BYTES), huge_pages=False)
        return pages.allocate(wanted, huge_pages=True)


def _size_bytes(rows: Ints) -> int:
    """A block's pool follows its records."""
    return int((rows[:, POOL] + rows[:, POOL_BYTES] - rows[:, RECORD]).sum())

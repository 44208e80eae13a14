"""A table's block store: keeps blocks in order of arrival, and finds an item's bytes in its block.

Blocks are copied into large segments of memory, and a segment is freed when its last block is
dropped or written anew, or it is kept for new blocks. A segment never changes while anything else
refers to it, so items that have been located stay readable after they are dropped.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import kernels as block_kernels
from apex_replay_core.codec.blocks import Block, Layout
from apex_replay_server.table import kernels
from apex_replay_server.table.kernels.twin import (
    BLOCK_COLUMNS,
    FIRST,
    PLACE_COLUMNS,
    POOL,
    POOL_BYTES,
    RECORD,
    RECORD_BYTES,
    SEGMENT,
)
from apex_replay_server.table.store import pages
from apex_replay_server.table.store.located import Located

_MIN_SEGMENT_BYTES = 8 << 20
_MAX_SEGMENT_BYTES = 512 << 20
# A store's first segment is too small for a huge page, so a nearly empty table takes little memory.
_FIRST_SEGMENT_BYTES = 256 << 10
# At most one block's worth is wasted at the end of a segment.
_BLOCKS_PER_SEGMENT, _LEAST_BLOCKS_PER_SEGMENT = 32, 4
# The oldest segment stays until all its blocks are dropped, so it must be a small part of the
# whole.
_SEGMENTS_IN_MAX_BYTES = 8
# Against a shard's budget whole segments count, so there they must be smaller still.
_SEGMENTS_IN_BUDGET = 16
# A block's row, with the room that is kept for more rows.
ROW_BYTES = 2 * 8 * BLOCK_COLUMNS
_BLOCK_NUMBERS = 2**32
_NO_SEGMENT = -1  # in the row of a block that has been given a higher number


class Kept(NamedTuple):
    """A block as the store has it."""

    block: Block
    layout: Layout
    first_number: int
    born_us: int


class BlockStore:
    """Owns the segments, and a row that describes each block. It has no lock.

    Blocks are numbered in order of arrival, modulo 2**32.
    """

    def __init__(self) -> None:
        self.size_bytes = 0
        self.layouts: tuple[Layout, ...] = ()
        self.first_segment = 0  # the number of segments[0]
        self.segments: tuple[mmap | bytes, ...] = ()  # one that has been freed is empty
        self._blocks_in = Counter[int]()  # by segment
        self._segment_used = 0
        self._spares: list[mmap | bytes] = []
        self._mapped_bytes = 0  # of the segments and the spares
        self._max_bytes = self._budget_bytes = 2**62
        # The blocks are the rows _head <= row < _tail; row 0 is block number _row_base.
        self._rows = np.zeros((256, BLOCK_COLUMNS), np.int64)
        self._head = self._tail = self._row_base = 0

    def expect(self, max_bytes: int, budget_bytes: int) -> None:
        """Says about how much it will be given. That only sets the size of new segments."""
        self._max_bytes, self._budget_bytes = max_bytes, budget_bytes

    @property
    def list_bytes(self) -> int:
        return ROW_BYTES * (self._tail - self._head)

    @property
    def slack_bytes(self) -> int:
        """The part of its segments that no live block uses."""
        return self._mapped_bytes - self.size_bytes

    def drop_spares(self) -> None:
        if self._spares:
            self._spares = []
            self._count_mapped()

    def append(self, block: Block, layout: Layout, first_number: int, now_s: float) -> int:
        """Takes a checked block, whose first item has this number. Returns the block's number."""
        if self._tail == len(self._rows):
            kept = self._rows[self._head :]
            self._rows = np.zeros((max(2 * len(kept), 256), BLOCK_COLUMNS), np.int64)
            self._rows[: len(kept)] = kept
            self._head, self._tail, self._row_base = 0, len(kept), self._row_base + self._head
        self._put(self._tail, Kept(block, layout, first_number, int(now_s * 1e6)))
        self._tail += 1
        return (self._row_base + self._tail - 1) % _BLOCK_NUMBERS

    def layout_number(self, layout: Layout) -> int:
        """Its place in `layouts`, to which a new one is added."""
        known = [each.splits for each in self.layouts]
        if layout.splits not in known:
            self.layouts += (layout,)
        return [*known, layout.splits].index(layout.splits)

    def first_number(self) -> int | None:
        """Of the oldest block's first item, or None if there is no block."""
        while self._head < self._tail and self._rows.item(self._head, SEGMENT) == _NO_SEGMENT:
            self._head += 1
        return self._rows.item(self._head, FIRST) if self._head < self._tail else None

    @property
    def next_block(self) -> int:
        """Unlike the numbers that the index keeps, this does not wrap."""
        return self._row_base + self._tail

    def newest_before(self, stop: int) -> Iterator[Kept]:
        """The blocks before this one, newest first. The store must not change meanwhile."""
        for row in reversed(range(self._head, stop - self._row_base)):
            if (segment := self._rows.item(row, SEGMENT)) != _NO_SEGMENT:
                data = self.segments[segment - self.first_segment]
                yield _kept(self._rows[row], data, self.layouts)

    def replace(self, old: range, stop: int, new: Sequence[Kept]) -> Array:
        """Drops some blocks, and writes others under the last numbers below `stop`. Returns those.

        All numbers from old.stop to `stop` must be unused.
        """
        rows = slice(old.start - self._row_base, old.stop - self._row_base)
        dropped = self._rows[rows].copy()
        self._rows[rows] = 0
        self._rows[rows, SEGMENT] = _NO_SEGMENT
        for number, kept in enumerate(new, stop - len(new)):
            self._put(number - self._row_base, kept)
        self._release(dropped, will_refill=False)
        return np.arange(stop - len(new), stop).astype(np.uint32)

    def drop_before(self, block: int | None, will_refill: bool = False) -> None:
        """Drops the blocks that are older than this one, or all of them if it is None.

        With `will_refill`, it keeps their segments for new blocks, as fresh memory costs more
        in page faults than writing to it does.
        """
        head = self._tail if block is None else (block - self._row_base) % _BLOCK_NUMBERS
        if head != self._head:
            dropped, self._head = self._rows[self._head : head], head
            self._release(dropped, will_refill)

    def keep_within(self, size_bytes: int) -> None:
        """Drops the oldest blocks until the others fit this size."""
        head, size = self._head, self.size_bytes
        while size > max(size_bytes, 0):
            size, head = size - _size_bytes(self._rows[head : head + 1]), head + 1
        self.drop_before((self._row_base + head) % _BLOCK_NUMBERS)

    def first_within(self, size_bytes: int, span: range, all_bytes: int) -> int:
        """The item from which the newest blocks fit this size. The last block always fits.

        The span takes `all_bytes` now, and what is not in blocks is spread evenly over its items.
        """
        first, size, oldest = span.start, self.size_bytes, self._head
        extra_item_bytes = (all_bytes - size) / max(len(span), 1)
        for row in range(self._head + 1, self._tail):
            if size + (span.stop - first) * extra_item_bytes <= size_bytes:
                break
            if self._rows[row, SEGMENT] != _NO_SEGMENT:
                size -= _size_bytes(self._rows[oldest : oldest + 1])
                first, oldest = int(self._rows[row, FIRST]), row
        return first

    def mean_item_bytes(self, blocks: Array) -> Array:
        """In each of these blocks."""
        rows = self._rows[blocks - np.uint32(self._row_base % _BLOCK_NUMBERS)]
        records = rows[:, POOL] - rows[:, RECORD]
        means: Array = (records + rows[:, POOL_BYTES]) * (rows[:, RECORD_BYTES] / records)
        return means

    def for_kernels(self) -> tuple[Ints, int, int]:
        return self._rows, self._row_base % _BLOCK_NUMBERS, self.first_segment

    def locate(self, blocks: Array, numbers: Ints) -> Located:
        """Finds the item numbers[i] in the block blocks[i], which must not have been dropped."""
        count = len(numbers)
        places = np.empty((count, PLACE_COLUMNS), np.int64)
        layouts, born_us = np.empty(count, np.int64), np.empty(count, np.int64)
        kernels.active.locate(*self.for_kernels(), blocks, numbers, places, layouts, born_us)
        return Located(self.segments, self.layouts, places, layouts, born_us, self.first_segment)

    def blocks_now(self) -> Iterator[Kept]:
        """The blocks that it has at this call, oldest first."""
        rows, layouts = self._rows[self._head : self._tail], self.layouts
        rows, left = rows[rows[:, SEGMENT] != _NO_SEGMENT], self._blocks_in.copy()
        segments = dict(enumerate(self.segments, self.first_segment))

        def read() -> Iterator[Kept]:
            for row in rows:
                left[segment := row.item(SEGMENT)] -= 1
                # With its last block it is let go of, so that it can be freed if it was dropped.
                yield _kept(
                    row, segments[segment] if left[segment] else segments.pop(segment), layouts
                )

        return read()

    def _put(self, row: int, kept: Kept) -> None:
        block, layout, first_number, born_us = kept
        size = block.size_bytes
        if not self.segments or self._segment_used + size > len(self.segments[-1]):
            self.segments += (self._new_segment(size),)
            self._segment_used = 0
            self._count_mapped()
        start, segment = self._segment_used, self.segments[-1]
        assert isinstance(segment, mmap)
        block_kernels.active.store_bytes(segment, start, block.records)
        block_kernels.active.store_bytes(segment, start + len(block.records), block.pool)
        number = self.first_segment + len(self.segments) - 1
        self._rows[row] = (
            *(number, start, start + len(block.records), len(block.pool)),
            *(first_number, layout.record_bytes),
            *(self.layout_number(layout), born_us),
        )
        self._segment_used += size
        self._blocks_in[number] += 1
        self.size_bytes += size

    def _release(self, rows: Ints, will_refill: bool) -> None:
        """Frees the segments that these blocks leave empty. The last still has room for more."""
        self.size_bytes -= _size_bytes(rows)
        self._blocks_in.subtract(rows[rows[:, SEGMENT] != _NO_SEGMENT, SEGMENT].tolist())
        last, freed = self.first_segment + len(self.segments) - 1, []
        if empty := [n for n, count in self._blocks_in.items() if not count and n != last]:
            segments = list(self.segments)
            for number in empty:
                del self._blocks_in[number]
                freed.append(segments[number - self.first_segment])
                segments[number - self.first_segment] = b""
            first = min(self._blocks_in)
            self.segments, self.first_segment = tuple(segments[first - self.first_segment :]), first
            self._spares = freed
            self._count_mapped()
        if not will_refill:
            self.drop_spares()

    def _count_mapped(self) -> None:
        self._mapped_bytes = sum(map(len, self.segments)) + sum(map(len, self._spares))

    def _new_segment(self, block_bytes: int) -> mmap | bytes:
        most = min(self._max_bytes // _SEGMENTS_IN_MAX_BYTES, _MAX_SEGMENT_BYTES)
        # One live block keeps a whole segment, so a segment is not much larger than the store.
        most = min(most, max(self.size_bytes // 2, _LEAST_BLOCKS_PER_SEGMENT * block_bytes))
        wanted = max(min(_BLOCKS_PER_SEGMENT * block_bytes, most), _MIN_SEGMENT_BYTES)
        in_budget = max(self._budget_bytes // _SEGMENTS_IN_BUDGET, _FIRST_SEGMENT_BYTES)
        if wanted > in_budget:
            # Its end would be wasted, in a last huge page or where no whole block fits.
            unit = pages.HUGE_PAGE_BYTES if in_budget > pages.HUGE_PAGE_BYTES else block_bytes
            wanted = in_budget - in_budget % max(unit, 1)
        wanted = max(wanted, block_bytes)
        while self._spares:
            spare, unshared = self._spares.pop(), object()
            is_unshared = sys.getrefcount(spare) == sys.getrefcount(unshared)
            if is_unshared and len(spare) >= wanted // 2 >= block_bytes:
                return spare
        if not self.segments and block_bytes <= _FIRST_SEGMENT_BYTES:
            return pages.allocate(min(wanted, _FIRST_SEGMENT_BYTES), huge_pages=False)
        return pages.allocate(wanted, huge_pages=wanted >= pages.HUGE_PAGE_BYTES)


def _kept(row: Ints, segment: mmap | bytes, layouts: Sequence[Layout]) -> Kept:
    _, records, pool, pool_bytes, first, size, layout, born_us = row.tolist()
    data, splits = memoryview(segment), layouts[layout].splits
    block = Block((pool - records) // size, data[records:pool], data[pool:][:pool_bytes], splits)
    return Kept(block, layouts[layout], first, born_us)


def _size_bytes(rows: Ints) -> int:
    """A block's pool follows its records."""
    return int((rows[:, POOL] + rows[:, POOL_BYTES] - rows[:, RECORD]).sum())

"""The blocks that a store has in memory, oldest first, and where an item's bytes lie in them.

Each block has a row, with the columns of kernels/twin.py. A block's number is that of its row since
the list began. The index keeps those numbers modulo 2**32.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec.blocks import Block, Layout, Splits
from apex_replay_core.codec.values import Segment
from apex_replay_server.table import kernels
from apex_replay_server.table.kernels.twin import (
    BLOCK_COLUMNS,
    BORN_US,
    FIRST,
    LAYOUT,
    PLACE_COLUMNS,
    POOL,
    POOL_BYTES,
    RECORD,
    RECORD_BYTES,
    SEGMENT,
)
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.segments import Segments

# A block's row, with the room that is kept for more rows.
ROW_BYTES = 2 * 8 * BLOCK_COLUMNS
_MIN_ROWS = 256
_BLOCK_NUMBERS = 2**32
_VACANT = -1  # as the segment of a row whose block a compaction has moved to a later row


class ListedBlock(NamedTuple):
    block: Block
    layout: Layout
    first_number: int  # of its first item
    born_us: int
    place: tuple[int, int] | None = None  # its segment and offset, if it has been written


class FrozenBlocks:
    """Some blocks as they were at one moment, oldest first. Any one thread may use it."""

    def __init__(self, rows: Ints, segments: Sequence[Segment], layouts: Sequence[Layout]) -> None:
        used = (layouts[number] for number in np.unique(rows[:, LAYOUT]).tolist())
        self.layouts_by_splits = {layout.splits: layout for layout in used}
        self._layouts = layouts
        self.firsts = rows[:, FIRST]
        self.born_us = rows[:, BORN_US]
        self.counts = _counts(rows)
        self.sizes = _sizes(rows)
        self._rows = rows
        self._last_rows = dict(zip(rows[:, SEGMENT].tolist(), itertools.count()))
        self._segments = {number: memoryview(segments[number]) for number in self._last_rows}

    def take(self, start: int, stop: int) -> list[Block]:
        """Take them in order. A segment is let go after its last block, so that it can be freed."""
        rows = self._rows[start:stop].tolist()
        found = [_block_of(row, self._segments[row[SEGMENT]], self._layouts) for row in rows]
        for number in {row[SEGMENT] for row in rows}:
            if self._last_rows[number] < stop:
                del self._segments[number]
        return found


class BlockList:
    """Owns the rows, the layouts that they name, and the segments. It has no lock."""

    def __init__(self) -> None:
        self.segments = Segments()
        self.layouts: tuple[Layout, ...] = ()
        self._layout_numbers: dict[tuple[int, Splits], int] = {}
        self._rows = np.zeros((_MIN_ROWS, BLOCK_COLUMNS), np.int64)
        self._head = self._tail = 0  # the blocks are _rows[_head:_tail]
        self._number_of_row_0 = 0

    def __len__(self) -> int:
        return self._tail - self._head

    @property
    def next_block(self) -> int:
        return self._number_of_row_0 + self._tail

    def first_number(self) -> int | None:
        """The number of the oldest block's first item, or None if there is no block."""
        while len(self) and self._rows.item(self._head, SEGMENT) == _VACANT:
            self._head += 1
        return self._rows.item(self._head, FIRST) if len(self) else None

    def layout_number(self, layout: Layout) -> int:
        """The layout's index in `layouts`, to which a new one is added."""
        # The log's blocks have another schema than those in memory, if some fields are writable.
        name = layout.schema.id, layout.splits
        if name not in self._layout_numbers:
            self._layout_numbers[name] = len(self.layouts)
            self.layouts += (layout,)
        return self._layout_numbers[name]

    # Reading

    def for_kernels(self) -> tuple[Ints, int]:
        return self._rows, self._number_of_row_0 % _BLOCK_NUMBERS

    def locate(self, in_blocks: Array, numbers: Ints) -> Located:
        """Finds the item numbers[i] in the block in_blocks[i], which must not have been dropped."""
        count = len(numbers)
        segments = self.segments
        places = np.empty((count, PLACE_COLUMNS), np.int64)
        layouts = np.empty(count, np.int64)
        born_us = np.empty(count, np.int64)
        kernels.active.locate(*self.for_kernels(), in_blocks, numbers, places, layouts, born_us)
        return Located(
            segments.buffers, self.layouts, places, layouts, born_us, segments.freed_count
        )

    def mean_item_bytes(self, in_blocks: Array) -> Array:
        rows = self._rows[in_blocks - np.uint32(self._number_of_row_0 % _BLOCK_NUMBERS)]
        means: Array = _sizes(rows) / _counts(rows)
        return means

    def oldest(self) -> ListedBlock:
        self.first_number()  # which passes any vacant rows
        return self._at(self._head)

    def newest_before(self, stop: int) -> Iterator[ListedBlock]:
        """The blocks before this one, newest first. The list must not change meanwhile."""
        for row in reversed(range(self._head, stop - self._number_of_row_0)):
            if self._rows.item(row, SEGMENT) != _VACANT:
                yield self._at(row)

    def frozen(self, numbers: range) -> FrozenBlocks:
        """The blocks that have these items."""
        rows = self._rows[self._head : self._tail]
        rows = rows[(rows[:, SEGMENT] != _VACANT) & (rows[:, FIRST] < numbers.stop)]
        rows = rows[max(rows[:, FIRST].searchsorted(numbers.start, "right") - 1, 0) :]
        return FrozenBlocks(rows, self.segments.buffers, self.layouts)

    def first_within(self, size_bytes: int, span: range, all_bytes: int, cuts_blocks: bool) -> int:
        """The item from which the newest blocks fit this size. The last block always fits.

        The span takes `all_bytes` now, and what is not in blocks is spread evenly over its items.
        If it `cuts_blocks`, a block may lose just some items, and only the last item always fits.
        """
        first, oldest = span.start, self._head
        size = self.segments.used_bytes
        extra_item_bytes = (all_bytes - size) / max(len(span), 1)
        for row in range(self._head + 1, self._tail):
            if size + (span.stop - first) * extra_item_bytes <= size_bytes:
                break
            if self._rows.item(row, SEGMENT) != _VACANT:
                later = self._rows.item(row, FIRST)
                if cuts_blocks and size + (span.stop - later) * extra_item_bytes <= size_bytes:
                    break
                size -= int(_sizes(self._rows[oldest]))
                first, oldest = later, row
        if cuts_blocks and extra_item_bytes > 0:
            fitting = max(int((size_bytes - size) / extra_item_bytes), 1)
            return max(first, span.stop - fitting)
        return first

    # Changing

    def append(self, new: ListedBlock, is_apart: bool = False) -> int:
        """Returns the block's number in the index. One that `is_apart` is soon to be replaced."""
        if self._tail == len(self._rows):
            kept = self._rows[self._head :]
            self._rows = np.zeros((max(2 * len(kept), _MIN_ROWS), BLOCK_COLUMNS), np.int64)
            self._rows[: len(kept)] = kept
            self._number_of_row_0 += self._head
            self._head, self._tail = 0, len(kept)
        self._rows[self._tail] = self._written(new, is_apart)
        self._tail += 1
        return (self._number_of_row_0 + self._tail - 1) % _BLOCK_NUMBERS

    def replace_newest(self, count: int, new: ListedBlock, is_apart: bool) -> int:
        """As `append`, in the place of the `count` newest blocks."""
        row = self._written(new, is_apart)
        first = self._tail - count
        self._release(self._rows[first : self._tail], will_refill=True)
        self._rows[first] = row
        self._tail = first + 1
        return (self.next_block - 1) % _BLOCK_NUMBERS

    def replace_oldest(self, new: ListedBlock) -> None:
        """It takes the number of the block that `oldest` gave."""
        number = self._number_of_row_0 + self._head
        self.replace(range(number, number + 1), number + 1, [new])

    def replace(self, old: range, stop: int, new: Sequence[ListedBlock]) -> Array:
        """Drops some blocks, and lists others under the last numbers below `stop`. Returns those.

        The rows from old.stop to `stop` must be vacant. A new block with a `place` is not copied.
        """
        written = [self._written(block) for block in new]
        rows = self._rows[old.start - self._number_of_row_0 : old.stop - self._number_of_row_0]
        self._release(rows)
        rows[:] = 0
        rows[:, SEGMENT] = _VACANT
        for number, row in enumerate(written, stop - len(new)):
            self._rows[number - self._number_of_row_0] = row
        return np.arange(stop - len(new), stop).astype(np.uint32)

    def copy_out_of(self, segment: int, most_blocks: int, most_bytes: int) -> None:
        """Copies some of a segment's blocks to the open one. The last of them frees the segment."""
        segments = self._rows[self._head : self._tail, SEGMENT]
        for row in (self._head + np.flatnonzero(segments == segment)[:most_blocks]).tolist():
            old = self._at(row)
            self._rows[row] = self._written(old._replace(place=None))
            self.segments.release([segment], [old.block.size_bytes])
            most_bytes -= old.block.size_bytes
            if most_bytes <= 0:
                return

    def drop_before(self, block: int | None, will_refill: bool = False) -> None:
        """Drops the blocks that are older than this one, or all of them if it is None."""
        head = self._tail if block is None else (block - self._number_of_row_0) % _BLOCK_NUMBERS
        if head != self._head:
            self._release(self._rows[self._head : head], will_refill)
            self._head = head

    def keep_within(self, size_bytes: int) -> None:
        """Drops the oldest blocks until the others fit this size."""
        head = self._head
        size = self.segments.used_bytes
        while size > max(size_bytes, 0):
            size -= int(_sizes(self._rows[head]))
            head += 1
        self.drop_before((self._number_of_row_0 + head) % _BLOCK_NUMBERS)

    def _at(self, row: int) -> ListedBlock:
        own = self._rows[row].tolist()
        block = _block_of(own, memoryview(self.segments.buffers[own[SEGMENT]]), self.layouts)
        place = own[SEGMENT], own[RECORD]
        return ListedBlock(block, self.layouts[own[LAYOUT]], own[FIRST], own[BORN_US], place)

    def _written(self, new: ListedBlock, is_apart: bool = False) -> tuple[int, ...]:
        """Gives the block's bytes a place if they have none, and returns its row."""
        block, layout, first_number, born_us, place = new
        if place:
            self.segments.retain(place[0], block.size_bytes)
        else:
            place = self.segments.write_apart(block) if is_apart else self.segments.write(block)
        pool_at = place[1] + len(block.records)
        described = first_number, layout.record_bytes, self.layout_number(layout), born_us
        return (*place, pool_at, len(block.pool), *described)

    def _release(self, rows: Ints, will_refill: bool = False) -> None:
        listed = [row for row in rows.tolist() if row[SEGMENT] != _VACANT]
        sizes = [row[POOL] + row[POOL_BYTES] - row[RECORD] for row in listed]
        self.segments.release([row[SEGMENT] for row in listed], sizes, will_refill)


def _block_of(row: list[int], segment: memoryview, layouts: Sequence[Layout]) -> Block:
    _, records_at, pool_at, pool_bytes, _, record_bytes, layout, _ = row
    records = segment[records_at:pool_at]
    pool = segment[pool_at : pool_at + pool_bytes]
    return Block(len(records) // record_bytes, records, pool, layouts[layout].splits)


def _counts(rows: Ints) -> Ints:
    """Of each block's items."""
    counts: Ints = (rows[:, POOL] - rows[:, RECORD]) // rows[:, RECORD_BYTES]
    return counts


def _sizes(rows: Ints) -> Ints:
    """A block's pool follows its records."""
    sizes: Ints = rows[..., POOL] + rows[..., POOL_BYTES] - rows[..., RECORD]
    return sizes

"""Keeps blocks, first in and first out, and finds an item's bytes from its number.

Items are numbered from 0 in order of arrival. Blocks are copied into large segments of memory, and
a segment is freed when its last item is dropped. What is written to a segment never changes, so
items that have been located stay readable after they are dropped.
"""

from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Bytes, Ints
from apex_replay_proto.codec import kernels
from apex_replay_proto.codec.blocks import Block, Layout
from apex_replay_server.memory import pages

_MIN_SEGMENT_BYTES = 8 << 20
_MAX_SEGMENT_BYTES = 512 << 20
# At most one block's worth is wasted at the end of a segment.
_BLOCKS_PER_SEGMENT = 32

# The columns of the table of blocks. The first four are what the gather kernel reads.
_SEGMENT, _RECORDS, _POOL, _POOL_BYTES, _FIRST, _RECORD_BYTES, _LAYOUT, _BORN_US = range(8)


class Scratch:
    """The buffers in which responses are put together; one serves all of a shard's tables."""

    def __init__(self) -> None:
        self.records = np.empty(limits.CHUNK_BYTES, np.uint8)
        self.pool = np.empty(limits.CHUNK_BYTES, np.uint8)


class Located(NamedTuple):
    """Where some items lie. It keeps their segments alive."""

    segments: tuple[mmap | bytes, ...]
    layouts: tuple[Layout, ...]
    places: Ints
    layout_numbers: Ints
    born_us: Ints

    @classmethod
    def apart(cls, blocks: Sequence[tuple[Block, Layout, float]]) -> "Located":
        """The items of blocks that are in no store. Each comes with its time of birth."""
        layouts = {layout.splits: layout for _, layout, _ in blocks}
        rows = np.zeros((sum(block.items for block, _, _ in blocks), 8), np.int64)
        done = 0
        for segment, (block, layout, born_s) in enumerate(blocks):
            own, done = rows[done : done + block.items], done + block.items
            own[:, :_FIRST] = segment, 0, len(block.records), len(block.pool)
            own[:, _RECORDS] = np.arange(block.items) * layout.record_bytes
            own[:, _LAYOUT:] = list(layouts).index(layout.splits), int(born_s * 1e6)
        return cls(
            tuple(b"".join([block.records, block.pool]) for block, _, _ in blocks),
            tuple(layouts.values()),
            np.ascontiguousarray(rows[:, :_FIRST]),
            rows[:, _LAYOUT],
            rows[:, _BORN_US],
        )

    def rows(self, rows: slice | Ints) -> "Located":
        return Located(
            self.segments,
            self.layouts,
            self.places[rows],
            self.layout_numbers[rows],
            self.born_us[rows],
        )

    def groups(self, first_position: int = 0) -> Iterator["Group"]:
        places, numbers = self.places, self.layout_numbers
        if not len(places):
            return
        if len(self.layouts) == 1 or (numbers == numbers[0]).all():
            yield Group(self.segments, self.layouts[numbers[0]], places, np.zeros(0, np.uint32))
            return
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            positions = (first_position + rows).astype(np.uint32)
            yield Group(self.segments, self.layouts[number], places[rows], positions)

    def blocks(self, scratch: Scratch, first_position: int = 0) -> Iterator[Block]:
        """These items as blocks of bounded size. Each is valid until `scratch` is used again."""
        for group in self.groups(first_position):
            records, pool = scratch.records, scratch.pool
            while len(group.places):
                if (block := group.gathered(records, pool)).items:
                    rest = slice(block.items, None)
                    group = group._replace(
                        places=group.places[rest], positions=group.positions[rest]
                    )
                    yield block
                elif len(records) < group.layout.record_bytes:
                    records = np.empty(group.layout.record_bytes, np.uint8)
                else:
                    pool = np.empty(2 * len(pool), np.uint8)


class Group(NamedTuple):
    """Located items of one layout. With no positions, they are all of them, in order."""

    segments: tuple[mmap | bytes, ...]
    layout: Layout
    places: Ints
    positions: Array

    def gathered(self, records: Bytes, pool: Bytes) -> Block:
        """As many as fit."""
        layout, size = self.layout, self.layout.record_bytes
        items, used = kernels.active.gather(
            self.segments, self.places, size, layout.references, records, pool
        )
        positions = self.positions[:items].tobytes()
        return Block(
            items, records[: items * size].data, pool[:used].data, layout.splits, positions
        )

    def gathered_into(self, space: Bytes) -> Block | None:
        """All of them, records first, if they fit."""
        pool_at = len(self.places) * self.layout.record_bytes
        block = self.gathered(space[:pool_at], space[pool_at:])
        return block if block.items == len(self.places) else None


class Store:
    def __init__(self, slots: int, first: int = 0) -> None:
        """At most `slots` items may be live at once."""
        self.first = self.end = first  # the live items are first <= number < end
        self.size_bytes = 0
        self.layouts: tuple[Layout, ...] = ()
        self._segments: tuple[mmap, ...] = ()
        self._first_segment = self._segment_used = 0
        # Live blocks are the rows _head <= row < _tail; row 0 is block number _row_base.
        self._blocks = np.zeros((256, 8), np.int64)
        self._head = self._tail = self._row_base = 0
        # Block numbers, modulo 2**32, by slot.
        self._block_of = pages.zeros(slots, np.uint32)

    def __len__(self) -> int:
        return self.end - self.first

    def slots_of(self, numbers: Ints) -> Ints:
        """The places of live items in a ring. This is numbers % slots, without the division."""
        count = len(self._block_of)
        slots = numbers - self.first // count * count
        slots -= (slots >= count) * count
        return slots

    def numbers_of(self, slots: Ints) -> Ints:
        count = len(self._block_of)
        numbers = slots + self.first // count * count
        numbers += (numbers < self.first) * count
        return numbers

    def append(self, block: Block, layout: Layout, now_s: float) -> None:
        """Takes a checked block. The caller first drops enough items to make room for it."""
        start = self._write(block)
        if all(known.splits != layout.splits for known in self.layouts):
            self.layouts += (layout,)
        if self._tail == len(self._blocks):
            live = self._blocks[self._head :]
            self._blocks = np.zeros((max(2 * len(live), 256), 8), np.int64)
            self._blocks[: len(live)] = live
            self._head, self._tail, self._row_base = 0, len(live), self._row_base + self._head
        self._blocks[self._tail] = (
            self._first_segment + len(self._segments) - 1,
            start,
            start + len(block.records),
            len(block.pool),
            self.end,
            layout.record_bytes,
            [known.splits for known in self.layouts].index(layout.splits),
            int(now_s * 1e6),
        )
        self.end += block.items
        self.size_bytes += block.size_bytes
        numbers = np.arange(max(self.end - block.items, self.first), self.end)
        self._block_of[self.slots_of(numbers)] = (self._row_base + self._tail) % 2**32
        self._tail += 1
        self.drop_before(self.first)

    def drop_before(self, number: int) -> None:
        """Drops the items below `number`, which may reach into the block to be appended next."""
        self.first = number
        live = self._blocks[self._head : self._tail]
        if number >= self.end:
            gone = len(live)
        elif len(live) > 1 and live[1, _FIRST] <= number:
            gone = int(self._rows_of(np.array([number]))[0]) - self._head
        else:
            return
        self.size_bytes -= _size_bytes(live[:gone])
        self._head += gone
        freed = len(self._segments)
        if gone < len(live):
            freed = int(live[gone, _SEGMENT]) - self._first_segment
        elif len(self._segments):
            freed -= 1  # the last one has room to be used
        self._segments, self._first_segment = self._segments[freed:], self._first_segment + freed

    def first_within(self, size_bytes: int, extra_bytes_an_item: int) -> int:
        """The number from which the newest blocks fit this size. The last block always does."""
        row, first, size = self._head, self.first, self.size_bytes
        while size + (self.end - first) * extra_bytes_an_item > size_bytes and row + 1 < self._tail:
            size -= _size_bytes(self._blocks[row : row + 1])
            row += 1
            first = int(self._blocks[row, _FIRST])
        return first

    def locate(self, numbers: Ints) -> Located:
        """`numbers` must be live."""
        rows = self._blocks.take(self._rows_of(numbers), axis=0)
        places = np.ascontiguousarray(rows[:, :_FIRST])
        places[:, _SEGMENT] -= self._first_segment
        places[:, _RECORDS] += (numbers - rows[:, _FIRST]) * rows[:, _RECORD_BYTES]
        return Located(self._segments, self.layouts, places, rows[:, _LAYOUT], rows[:, _BORN_US])

    def blocks_now(self) -> Iterator[tuple[int, Block, float]]:
        """The blocks that are live at this call, each with its first number and time of birth."""
        rows, layouts = self._blocks[self._head : self._tail], self.layouts
        segments = dict(enumerate(self._segments, self._first_segment))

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

    def _rows_of(self, numbers: Ints) -> Ints:
        blocks = self._block_of.take(self.slots_of(numbers))
        return np.subtract(blocks, self._row_base % 2**32, dtype=np.uint32).astype(np.int64)

    def _write(self, block: Block) -> int:
        size = block.size_bytes
        if not self._segments or self._segment_used + size > len(self._segments[-1]):
            wanted = min(max(_BLOCKS_PER_SEGMENT * size, _MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
            self._segments += (pages.allocate(max(wanted, size)),)
            self._segment_used = 0
        start, segment = self._segment_used, self._segments[-1]
        self._segment_used += size
        segment[start : start + len(block.records)] = block.records
        segment[start + len(block.records) : start + size] = block.pool
        return start


def _size_bytes(blocks: Ints) -> int:
    """A block's pool follows its records."""
    return int((blocks[:, _POOL] + blocks[:, _POOL_BYTES] - blocks[:, _RECORDS]).sum())

"""The memory that holds a store's blocks.

Most blocks are copied into large mapped *segments*, one after another. A segment is freed when its
last block is released, or kept as a spare for new blocks. The written part of a segment never
changes while anything refers to it, so located items stay readable after they are removed.
"""

import sys
from mmap import mmap

from apex_replay_core.codec import kernels
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.values import Segment
from apex_replay_server.table.store import pages

_MIN_SEGMENT_BYTES = 8 << 20
_MAX_SEGMENT_BYTES = 512 << 20
# A store's first segment is too small for a huge page, so a nearly empty table takes little memory.
_FIRST_SEGMENT_BYTES = 256 << 10
# At most one block's worth is wasted at the end of a segment.
_BLOCKS_PER_SEGMENT = 32
_LEAST_BLOCKS_PER_SEGMENT = 4
# The oldest segment stays until its last block is dropped, so it must be a small part of the whole.
_SEGMENTS_IN_MAX_BYTES = 8
# Against a shard's budget whole segments count, so there they must be smaller still.
_SEGMENTS_IN_BUDGET = 16
# A segment is sparse once less than this fraction of what was written to it is still in use.
_SPARSE_BELOW = 7 / 8


class Segments:
    """Owns the segments, and counts the bytes in use in each. It has no lock.

    A segment's number is its index in `buffers`. A freed number is given to a later segment.
    """

    def __init__(self) -> None:
        self.buffers: tuple[Segment, ...] = ()  # a new tuple at each change; b"" if freed
        self.used_bytes = 0  # by blocks
        self.freed_count = 0  # of mapped segments
        self.max_bytes = 2**62  # this and `budget_bytes` only set the size of new segments
        self.budget_bytes = 2**62
        self._used: dict[int, int] = {}  # by number
        self._written: dict[int, int] = {}  # by number, for the mapped segments
        self._open: int | None = None  # the mapped segment that takes new blocks
        self._free_numbers: list[int] = []
        self._spares: list[mmap] = []
        self._held_bytes = 0  # the length of all segments and spares

    @property
    def slack_bytes(self) -> int:
        """The memory that is held, but used by no block."""
        return self._held_bytes - self.used_bytes

    def write(self, block: Block) -> tuple[int, int]:
        """Copies the block's records and then its pool. Returns their segment and offset."""
        size = block.size_bytes
        number = self._open
        if number is None or self._written[number] + size > len(self.buffers[number]):
            number = self._open_new(size)
        segment = self.buffers[number]
        offset = self._written[number]
        assert isinstance(segment, mmap)
        kernels.active.store_bytes(segment, offset, block.records)
        kernels.active.store_bytes(segment, offset + len(block.records), block.pool)
        self._written[number] += size
        self.retain(number, size)
        return number, offset

    def write_apart(self, block: Block) -> tuple[int, int]:
        """As `write`, in a segment of the block's own, which leaves no gap when it is released."""
        segment = b"".join([block.records, block.pool])
        number = self._add(segment)
        self.retain(number, len(segment))
        return number, 0

    def retain(self, number: int, size_bytes: int) -> None:
        self._used[number] += size_bytes
        self.used_bytes += size_bytes

    def release(self, numbers: list[int], sizes: list[int], will_refill: bool = False) -> None:
        """Takes the segments and sizes of dropped blocks, and frees the segments left empty.

        With `will_refill` those become spares, as the page faults of fresh memory cost more than
        the writes to it.
        """
        for number, size in zip(numbers, sizes, strict=True):
            self._used[number] -= size
        self.used_bytes -= sum(sizes)
        empty = [n for n in dict.fromkeys(numbers) if not self._used[n] and n != self._open]
        if empty:
            self._free(empty)
        if not will_refill:
            self.drop_spares()

    def drop_spares(self) -> None:
        self._held_bytes -= sum(map(len, self._spares))
        self._spares = []

    def sparse(self) -> list[int]:
        """The full segments that a copy of their blocks would free with a gain."""
        return [
            number
            for number, written in self._written.items()
            if number != self._open and self._used[number] < _SPARSE_BELOW * written
        ]

    def _open_new(self, block_bytes: int) -> int:
        full = self._open
        self._open = number = self._add(self._new_segment(block_bytes))
        self._written[number] = 0
        if full is not None and not self._used[full]:
            self._free([full])
        return number

    def _add(self, segment: Segment) -> int:
        buffers = self.buffers
        number = self._free_numbers.pop() if self._free_numbers else len(buffers)
        self.buffers = (*buffers[:number], segment, *buffers[number + 1 :])
        self._used[number] = 0
        self._held_bytes += len(segment)
        return number

    def _free(self, numbers: list[int]) -> None:
        buffers = list(self.buffers)
        mapped = []
        for number in numbers:
            segment = buffers[number]
            buffers[number] = b""
            del self._used[number]
            if isinstance(segment, mmap):
                del self._written[number]
                mapped.append(segment)
            else:
                self._held_bytes -= len(segment)
        self.buffers = tuple(buffers)
        self._free_numbers += numbers
        if mapped:
            self.drop_spares()
            self._spares = mapped
            self.freed_count += len(mapped)

    def _new_segment(self, block_bytes: int) -> mmap:
        wanted = self._segment_bytes(block_bytes)
        while self._spares:
            spare = self._spares.pop()
            self._held_bytes -= len(spare)
            unshared = object()
            is_unshared = sys.getrefcount(spare) == sys.getrefcount(unshared)
            if is_unshared and len(spare) >= wanted // 2 >= block_bytes:
                return spare
        if self._open is None and block_bytes <= _FIRST_SEGMENT_BYTES:
            return pages.allocate(min(wanted, _FIRST_SEGMENT_BYTES), huge_pages=False)
        return pages.allocate(wanted, huge_pages=wanted >= pages.HUGE_PAGE_BYTES)

    def _segment_bytes(self, block_bytes: int) -> int:
        most = min(self.max_bytes // _SEGMENTS_IN_MAX_BYTES, _MAX_SEGMENT_BYTES)
        # One live block keeps a whole segment, so a segment is not much larger than the store.
        most = min(most, max(self.used_bytes // 2, _LEAST_BLOCKS_PER_SEGMENT * block_bytes))
        wanted = max(min(_BLOCKS_PER_SEGMENT * block_bytes, most), _MIN_SEGMENT_BYTES)
        in_budget = max(self.budget_bytes // _SEGMENTS_IN_BUDGET, _FIRST_SEGMENT_BYTES)
        if wanted > in_budget:
            # The segment's end would be wasted, in a last huge page or where no whole block fits.
            unit = pages.HUGE_PAGE_BYTES if in_budget > pages.HUGE_PAGE_BYTES else block_bytes
            wanted = in_budget - in_budget % max(unit, 1)
        return max(wanted, block_bytes)

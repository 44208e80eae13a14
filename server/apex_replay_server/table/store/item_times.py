"""When each item of a merged block was inserted.

A block has one time of insertion, which is the mean if it is made of several. A reshard needs more,
since it orders the items of all shards by age. So those items keep their own times here,
unless the table has only one shard, whose keys give that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_server.table.index import Index
from apex_replay_server.table.slot_columns import SlotColumn

# A time is kept as 1 + its microseconds modulo this, which is 71 minutes. The time of the item's
# block is close enough to give the rest. 0 stands for the block's own time.
_PERIOD_US = 2**32 - 1
_ITEM_BYTES = 4


class FrozenTimes(NamedTuple):
    """The times as they were at one moment. Any thread may use them."""

    first_number: int
    codes: Array | None

    def of(self, numbers: Ints, block_born_s: float) -> Floats | None:
        """For items of one block. None if the block's time is that of them all."""
        if self.codes is None or not (codes := self.codes[numbers - self.first_number]).any():
            return None
        return _times_us(codes, round(block_born_s * 1e6)) / 1e6


class ItemTimes:
    """Owns a column of times, which exists only while a live item has one. It has no lock."""

    def __init__(self, index: Index, are_needed: bool) -> None:
        self._index = index
        self._are_needed = are_needed
        self._column: SlotColumn | None = None
        self._count = 0

    @property
    def size_bytes(self) -> int:
        return _ITEM_BYTES * self._count

    def keep(self, numbers: Ints, born_us: Ints) -> None:
        """Gives these times to those of the items that are live and have none yet."""
        if not self._are_needed:
            return
        column = self._column or SlotColumn(self._index, np.uint32)
        slots = self._index.slots_of(numbers)
        is_new = (column.get(slots) == 0) & ~self._index.are_holes(slots)
        column.set(slots[is_new], born_us[is_new] % _PERIOD_US + 1)
        self._column = column
        self._count += int(np.count_nonzero(is_new))

    def born_us(self, slots: Ints, of_blocks_us: Ints) -> Ints:
        """When these live items were inserted, given the times of their blocks."""
        return _times_us(self._column.get(slots), of_blocks_us) if self._column else of_blocks_us

    def remove(self, oldest: range) -> None:
        if self._column:
            self.delete(self._index.slots_of(np.arange(oldest.start, oldest.stop)))

    def delete(self, slots: Ints) -> None:
        if self._column:
            slots = slots[self._column.get(slots) > 0]
            self._column.set(slots, 0)
            self._count -= len(slots)
            if not self._count:
                self._column = None

    def move(self, slots: Ints, new_slots: Ints) -> None:
        if self._column:
            codes = self._column.get(slots)
            has_time = codes > 0
            self._column.set(slots[has_time], 0)
            self._column.set(new_slots[has_time], codes[has_time])

    def resize(self, old_slots: Sequence[range]) -> None:
        if self._column:
            self._column.resize(old_slots)

    def release_memory(self) -> None:
        if self._column:
            self._column.release_memory()

    def frozen(self) -> FrozenTimes:
        span = self._index.span
        if self._column is None:
            return FrozenTimes(span.start, None)
        slots = self._index.slots_of(np.arange(span.start, span.stop))
        return FrozenTimes(span.start, self._column.get(slots))


def _times_us(codes: Array, block_us: Ints | int) -> Ints:
    half = _PERIOD_US // 2
    later_us = (codes.astype(np.int64) - 1 - block_us + half) % _PERIOD_US - half
    times_us: Ints = block_us + np.where(codes, later_us, 0)
    return times_us

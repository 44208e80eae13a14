"""A table's index: which items are live, their order of age, and the block that holds each.

Items are numbered in order of arrival, and item n has the slot n % slot_count. Only the oldest
items are ever removed, so the live ones are a range of numbers. This module alone decides what is
live.
"""

import numpy as np

from apex_replay_proto.arrays import Array, Bools, Ints
from apex_replay_server.memory import kernels
from apex_replay_server.memory.numbering import Numbering
from apex_replay_server.memory.pages import SparseArray


class Index:
    """Owns the live range, the keys, and each slot's block number. It has no lock."""

    def __init__(self, slot_count: int, first_key: int) -> None:
        """At most `slot_count` items may be live at once."""
        self.slot_count = slot_count
        self.live = range(0)
        self.numbering = Numbering(0, first_key)
        self._blocks = SparseArray(slot_count, np.uint32)

    def __len__(self) -> int:
        return len(self.live)

    @property
    def first_key(self) -> int:
        return self.numbering.key(self.live.start)

    @property
    def next_key(self) -> int:
        return self.numbering.key(self.live.stop)

    @property
    def oldest_block(self) -> int | None:
        """The block of the oldest live item."""
        return int(self._blocks.values[self.live.start % self.slot_count]) if self.live else None

    def restart_at(self, number: int, key: int) -> None:
        """Gives the next item this number and key. The index must be empty."""
        assert not self.live
        self.live, self.numbering = range(number, number), Numbering(number, key)

    def add(self, count: int, block: int) -> Ints:
        """Adds the newest items, which lie in this block. Returns their slots."""
        start, stop = self.live.stop, self.live.stop + count
        assert stop - self.live.start <= self.slot_count
        self.live = range(self.live.start, stop)
        runs = self.slot_runs(range(start, stop))
        for run in runs:
            self._blocks.values[run.start : run.stop] = block
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])

    def remove(self, numbers: range) -> None:
        """They must be the oldest live items."""
        assert numbers == self.live[: len(numbers)]
        self.live = range(numbers.stop, self.live.stop)
        self.numbering.forget_before(numbers.stop)

    def for_kernels(self) -> tuple[int, Ints, Array]:
        return self.live.start, self.numbering.jumps, self._blocks.values

    def live_for_kernels(self) -> tuple[Ints, int, int, int]:
        return self.numbering.jumps, self.live.start, self.live.stop, self.slot_count

    def live_slots(self, keys: Ints) -> tuple[Ints, int]:
        """The slot of each key, or -1 if its item is not live; and the number that are."""
        slots = np.empty(len(keys), np.int64)
        return slots, kernels.active.live_slots(keys, *self.live_for_kernels(), slots)

    def slots_of(self, numbers: Ints) -> Ints:
        """For live items. This is numbers % slot_count, without the division."""
        count = self.slot_count
        first = self.live.start // count * count
        slots = numbers - first
        if self.live.stop > first + count:
            slots -= (slots >= count) * count
        return slots

    def items_at(self, slots: Ints) -> tuple[Ints, Ints, Array]:
        """The numbers, keys and blocks of the live items in these slots."""
        count = len(slots)
        found = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.uint32)
        kernels.active.items_at(slots, *self.for_kernels(), *found)
        return found

    def numbers_of(self, keys: Ints) -> Ints:
        """For live items."""
        return self.items_at(self.live_slots(keys)[0])[0]

    def blocks_of(self, numbers: Ints) -> Array:
        """For live items."""
        return self._blocks.values.take(self.slots_of(numbers))

    def slot_runs(self, numbers: range) -> list[range]:
        """The slots of these live items: one run, or two where the ring wraps."""
        start = numbers.start % self.slot_count
        stop = start + len(numbers)
        if stop <= self.slot_count:
            return [range(start, stop)]
        return [range(start, self.slot_count), range(stop - self.slot_count)]

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        self._blocks.keep_only(self.slot_runs(self.live))


class Subset:
    """Some of an index's live items. It owns a flag for each slot, and has no lock."""

    def __init__(self, index: Index) -> None:
        self.size, self._index = 0, index
        self._flags = SparseArray(index.slot_count, np.bool_)

    def has(self, slots: Ints) -> Bools:
        return self._flags.values.take(slots)

    def set(self, slots: Ints, is_in: bool) -> None:
        """`slots` are distinct."""
        self.size += len(slots) * is_in - int(np.count_nonzero(self.has(slots)))
        self._flags.values[slots] = is_in

    def slots(self) -> Ints:
        """All of them, oldest first. It takes time in proportion to the index."""
        runs, flags = self._index.slot_runs(self._index.live), self._flags.values
        return np.concatenate([r.start + np.flatnonzero(flags[r.start : r.stop]) for r in runs])

    def release_memory(self) -> None:
        self._flags.keep_only(self._index.slot_runs(self._index.live))

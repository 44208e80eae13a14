"""A table's index: which items are live, their order of age, and the block that holds each.

Items are numbered in order of arrival, and item n has the slot n % slot_count. The *span* is the
range of numbers from the oldest live item on. A deleted item leaves a *hole* in it, until the older
items are removed, or a compaction gives them higher numbers. This module alone decides what is
live.
"""

from collections.abc import Iterator

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_server.table import kernels
from apex_replay_server.table.key_column import KEY_ITEM_BYTES, KeyColumn
from apex_replay_server.table.numbering import Numbering
from apex_replay_server.table.store.pages import SparseArray

_MAX_CHUNK = 1 << 16
# With so many jumps, and one for every so many slots, each slot's key is kept too.
_MANY_JUMPS = 1 << 14
_SLOTS_PER_JUMP = 32


class Index:
    """Owns the span and its holes, the keys, and each slot's block number. It has no lock."""

    def __init__(self, slot_count: int, first_key: int) -> None:
        """The span may be at most `slot_count` long."""
        self.slot_count = slot_count
        self.span = range(0)
        self.holes = 0
        self.numbering = Numbering(0, first_key)
        self._blocks = SparseArray(slot_count, np.uint32)
        self._is_hole = SparseArray(slot_count, np.bool_)
        self.key_column: KeyColumn | None = None

    def __len__(self) -> int:
        return len(self.span) - self.holes

    @property
    def size_bytes(self) -> int:
        """The memory that the index holds beyond the fixed bytes of each slot in the span."""
        key_bytes = KEY_ITEM_BYTES * len(self.span) if self.key_column else 0
        return self.numbering.size_bytes + key_bytes

    @property
    def first_key(self) -> int:
        return self.numbering.key(self.span.start)

    @property
    def next_key(self) -> int:
        return self.numbering.key(self.span.stop)

    @property
    def oldest_block(self) -> int | None:
        """The block of the oldest live item."""
        return int(self._blocks.values[self.span.start % self.slot_count]) if self.span else None

    def restart_at(self, number: int, key: int) -> None:
        """Gives the next item this number and key. The index must be empty."""
        assert not self.span
        self.span = range(number, number)
        self.numbering = Numbering(number, key)
        self.key_column = None

    def resize(self, slot_count: int) -> list[range]:
        """Grows the ring, which gives the items other slots. Returns those that the span had."""
        old = self.slot_runs(self.span)
        self.slot_count = slot_count
        for array in (self._blocks, self._is_hole):
            array.resize(slot_count, old, self.slot_runs(self.span))
        if self.key_column:
            self.key_column.resize(slot_count, old, self.slot_runs(self.span))
        self._fit_key_column()
        return old

    def add(self, count: int, block: int) -> Ints:
        """Adds the newest items, which lie in this block. Returns their slots."""
        start, stop = self.span.stop, self.span.stop + count
        assert stop - self.span.start <= self.slot_count
        self.span = range(self.span.start, stop)
        runs = self.slot_runs(range(start, stop))
        for run in runs:
            self._blocks.values[run.start : run.stop] = block
        if self.key_column or len(self.numbering.jumps) >= _MANY_JUMPS:
            self._write_keys(range(start, stop))
            self._fit_key_column()
        if len(runs) == 1:
            return np.arange(runs[0].start, runs[0].stop)
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])

    def prepare_next_slots(self, count: int) -> Ints:
        """The slots that `add` will give next. Until then, kernels find the newest block there."""
        end = self.span.stop % self.slot_count
        slots = np.arange(end, end + count)
        if end + count > self.slot_count:
            slots %= self.slot_count
        blocks = self._blocks.values
        blocks[slots] = blocks[end - 1]
        return slots

    def remove(self, numbers: range) -> None:
        """The numbers must be the start of the span, as `oldest` gives it."""
        assert numbers == self.span[: len(numbers)]
        for run in self.slot_runs(numbers) if self.holes else ():
            flags = self._is_hole.values[run.start : run.stop]
            self.holes -= int(np.count_nonzero(flags))
            flags[:] = False
        self._erase_keys(numbers)
        self.span = range(numbers.stop, self.span.stop)
        self.numbering.forget_before(numbers.stop)
        if self.key_column:
            self._fit_key_column()

    def delete(self, slots: Ints) -> None:
        """Leaves holes for these distinct live items. Follow it with `remove(oldest(0))`."""
        self._is_hole.values[slots] = True
        self.holes += len(slots)

    def set_block(self, numbers: range, blocks: Array | int) -> None:
        """These items of the span now lie in this block, or each in its own one of these."""
        self._blocks.values[self.slots_of(np.arange(numbers.start, numbers.stop))] = blocks

    def move(self, numbers: range, live: Ints, blocks: Array) -> None:
        """Gives the `live` ones of these numbers the last of them, and these blocks.

        They keep their keys. The numbers before them become holes.
        """
        slots = self.slots_of(np.arange(numbers.stop - len(live), numbers.stop))
        for run in self.slot_runs(numbers):
            self._is_hole.values[run.start : run.stop] = True
        self._is_hole.values[slots] = False
        self._blocks.values[slots] = blocks
        if column := self.key_column:
            keys = column.at(self.slots_of(live))
            self._erase_keys(numbers)
            column.set(slots, keys)
        else:
            keys = self.numbering.keys(live)
        self.numbering.move(numbers, keys)
        self._fit_key_column()

    def are_holes(self, slots: Ints) -> Bools:
        return self._is_hole.values.take(slots)

    def numbers_at(self, slots: Ints) -> Ints:
        """For slots of the span."""
        first_slot = self.span.start % self.slot_count
        numbers = slots + (self.span.start - first_slot)
        if first_slot + len(self.span) > self.slot_count:
            numbers += self.slot_count * (slots < first_slot)
        return numbers

    def by_age(self, rising_slots: Ints) -> Ints:
        """These slots of the span, oldest first."""
        cut = rising_slots.searchsorted(self.span.start % self.slot_count)
        return np.concatenate([rising_slots[cut:], rising_slots[:cut]]) if cut else rising_slots

    def are_in_span(self, slots: Ints) -> Bools:
        runs = self.slot_runs(self.span)
        if len(runs) == 1:
            return (slots >= runs[0].start) & (slots < runs[0].stop)
        return (slots >= runs[0].start) | (slots < runs[1].stop)

    def holes_among(self, numbers: range) -> Bools:
        """A flag for each of these numbers of the span."""
        runs = self.slot_runs(numbers)
        return np.concatenate([self._is_hole.values[run.start : run.stop] for run in runs])

    def live_among(self, numbers: range) -> Ints:
        """The live ones among these numbers of the span."""
        if not self.holes:
            return np.arange(numbers.start, numbers.stop)
        return numbers.start + np.flatnonzero(~self.holes_among(numbers))

    def oldest(self, count: int, start: int | None = None) -> range:
        """The numbers that hold the `count` oldest live items from `start`, and the holes after."""
        rest = self.span if start is None else range(start, self.span.stop)
        if not self.holes:
            return rest[:count]
        if not count and rest and not self._is_hole.values.item(rest.start % self.slot_count):
            return rest[:0]  # as after most deletions
        for chunk in _chunks(rest, count):
            if len(live := self.live_among(chunk)) > count:
                return range(rest.start, live.item(count))
            count -= len(live)
        return rest

    def live_from(self, key: int, count: int) -> Ints:
        """The numbers of the `count` oldest live items whose keys are at least this."""
        start = min(max(self.numbering.first_from(key), self.span.start), self.span.stop)
        return self.live_among(self.oldest(count, start))

    def start_of_newest(self, count: int) -> int:
        """The number of the oldest of the `count` newest live items. There must be that many."""
        for chunk in _chunks(self.span[::-1], count) if self.holes and count else ():
            if len(live := self.live_among(chunk[::-1])) >= count:
                return live.item(-count)
            count -= len(live)
        return self.span.stop - count

    def for_kernels(self) -> tuple[int, Ints, Array]:
        return self.span.start, self.numbering.jumps, self._blocks.values

    def live_for_kernels(self) -> tuple[Ints, int, int, int]:
        span = self.span
        return self.numbering.jumps, span.start, span.stop, self.slot_count

    def live_slots(self, keys: Ints) -> tuple[Ints, int]:
        """The slot of each key, or -1 if its item is not live; and the number that are."""
        if self.key_column:
            slots, is_wrong = self.key_column.guess_slots(keys)
            (wrong,) = is_wrong.nonzero()
            slots[wrong], count = self._search_slots(keys.take(wrong))
            count += len(keys) - len(wrong)
        else:
            slots, count = self._search_slots(keys)
        if self.holes:
            slots |= -self.are_holes(slots).view(np.int8)  # far faster than a mask that sets -1
            count = int(np.count_nonzero(slots >= 0))
        return slots, count

    def slots_of(self, numbers: Ints) -> Ints:
        """The slots of numbers in the span. This is numbers % slot_count, without the division."""
        count = self.slot_count
        first = self.span.start // count * count
        slots = numbers - first
        if self.span.stop > first + count:
            slots -= (slots >= count) * count  # faster than a mask, as half may wrap
        return slots

    def items_at(self, slots: Ints) -> tuple[Ints, Ints, Array]:
        """The numbers, keys and blocks of the live items in these slots."""
        if column := self.key_column:
            keys = column.at(slots)
            column.note_read(slots, keys)
            return self.numbers_at(slots), keys, self._blocks.values.take(slots)
        count = len(slots)
        found = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.uint32)
        kernels.active.items_at(slots, *self.for_kernels(), *found)
        return found

    def numbers_of(self, keys: Ints) -> Ints:
        """The numbers of live items."""
        return self.numbers_at(self.live_slots(keys)[0])

    def blocks_of(self, numbers: Ints) -> Array:
        """The block of each of these numbers of the span."""
        return self._blocks.values.take(self.slots_of(numbers))

    def slot_runs(self, numbers: range) -> list[range]:
        """The slots of these numbers of the span: one run, or two where the ring wraps."""
        start = numbers.start % self.slot_count
        stop = start + len(numbers)
        if stop <= self.slot_count:
            return [range(start, stop)]
        return [range(start, self.slot_count), range(stop - self.slot_count)]

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        for array in (self._blocks, self._is_hole):
            array.keep_only(self.slot_runs(self.span))
        if self.key_column:
            self.key_column.release_memory(self.slot_runs(self.span))

    def _search_slots(self, keys: Ints) -> tuple[Ints, int]:
        """As `live_slots`, but holes count as live."""
        slots = np.empty(len(keys), np.int64)
        return slots, kernels.active.live_slots(keys, *self.live_for_kernels(), slots)

    def _fit_key_column(self) -> None:
        """Makes it or drops it, by the number of jumps."""
        if len(self.numbering.jumps) < max(_MANY_JUMPS, self.slot_count // _SLOTS_PER_JUMP):
            self.key_column = None
        elif not self.key_column:
            self.key_column = KeyColumn(self.slot_count)
            self._write_keys(self.span)
            # In the gap of a compaction, numbers have the keys of items that lie elsewhere.
            holes = self.span.start + np.flatnonzero(self.holes_among(self.span))
            self.key_column.set(self.slots_of(holes), 0)
            self.key_column.release_memory(self.slot_runs(self.span))  # which gives it huge pages

    def _write_keys(self, numbers: range) -> None:
        if self.key_column:
            slots = self.slots_of(np.arange(numbers.start, numbers.stop))
            self.key_column.set(slots, self.numbering.keys_of_run(numbers))

    def _erase_keys(self, numbers: range) -> None:
        if self.key_column:
            for run in self.slot_runs(numbers):
                self.key_column.set(slice(run.start, run.stop), 0)


def distinct(values: Ints) -> Ints:
    """As np.unique, which takes several times as long for a batch."""
    ordered = np.sort(values)
    is_first = np.ones(len(ordered), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered.take(is_first.nonzero()[0])


def _chunks(numbers: range, wanted: int) -> Iterator[range]:
    """Ever larger chunks, so that the search for `wanted` live items reads little past them."""
    size = min(wanted + 64, _MAX_CHUNK)
    while numbers:
        yield numbers[:size]
        numbers = numbers[size:]
        size = min(2 * size, _MAX_CHUNK)

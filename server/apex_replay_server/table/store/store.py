"""A table's store: which items are live, and the way from an item's number to its bytes.

It knows nothing of priorities or limits. Its parts are:

    index.py, episodes/     which items are live, with their keys; which step follows which
    readable_store.py       finds live items, and measures the store
    block_list.py           the blocks in memory, which lie in segments.py
    tail.py                 the newest small blocks, until merging.py makes one of them
    item_times.py           when each item of a merged block was inserted
    compaction.py           closes the holes that deleted items leave
    live_blocks.py          the live items at one moment, for a copy
    writable.py             the writable fields, which are kept out of the blocks
    log_index.py            where the log has each item, if the table may be larger than memory

With a log, only the newest blocks stay in memory. The items before those are *cold*. They are live
like any others, and differ only in that a `Located` must be read before their bytes are used.
Their writable fields stay in memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import BlockList, ListedBlock
from apex_replay_server.table.store.compaction import Compaction, Moved
from apex_replay_server.table.store.item_times import ItemTimes
from apex_replay_server.table.store.log_index import LogIndex
from apex_replay_server.table.store.log_view import (
    LogFile,
    ReadRanges,
)
from apex_replay_server.table.store.parted import step_order_of
from apex_replay_server.table.store.readable_store import ReadableStore
from apex_replay_server.table.store.tail import Tail
from apex_replay_server.table.store.writable import WritableFields

# A compaction is due once holes are this fraction of the live items, in number or by the size of
# their values. Neither depends on how blocks are encoded, since a compaction changes later draws.
MOST_HOLES = 0.25
# It is also due once they take this fraction of max_bytes, which is the room of live items.
_MOST_WASTE = 1 / 16
_SAMPLED_ITEMS = 256
_SMALL_ITEM_BYTES = 256
# Of the memory of a table with a log, the rest is for the open segment and for items being read.
KEPT_FRACTION = 0.75
_NO_NUMBERS = np.zeros(0, np.int64)


class Waste(NamedTuple):
    """Estimates, for the holes that have appeared since the last compaction began."""

    stored_bytes: float = 0.0
    value_bytes: float = 0.0  # of variable fields


def has_small_items(schema: Schema) -> bool:
    """Whether the work for each item outweighs that for its bytes."""
    return not schema.variable and schema.item_bytes <= _SMALL_ITEM_BYTES


class Store(ReadableStore):
    """Owns its parts, and has no lock.

    Others may read `index` and `episodes`, add to `log`, and read and write values in `writable`.
    """

    def __init__(self, slot_count: int, first_key: int, has_other_shards: bool = False) -> None:
        self.index = Index(slot_count, first_key)
        self.episodes = Episodes()
        self.times = ItemTimes(self.index, are_needed=has_other_shards)
        self._log_files: tuple[Callable[[str], LogFile], ReadRanges] | None = None
        self._limits = 2**62, 2**62
        self._start_empty()

    def use_log(self, file_named: Callable[[str], LogFile], read_ranges: ReadRanges) -> None:
        """Lets an empty store outgrow memory. Add each record to `log` before its blocks."""
        self._log_files = file_named, read_ranges
        self._start_empty()

    def expect(self, max_bytes: int, budget_bytes: int) -> None:
        """Says about how much memory it will get. The store itself never drops an item for that."""
        self._limits = max_bytes, budget_bytes
        self._blocks.segments.max_bytes = max_bytes
        self._blocks.segments.budget_bytes = budget_bytes

    def _start_empty(self) -> None:
        self._blocks = BlockList()
        self.expect(*self._limits)
        self.log = None
        if self._log_files:
            self.log = LogIndex(*self._log_files, self._blocks.layout_number)
        self._tail: Tail | None = None  # from the first block on
        self._compaction: Compaction | None = None
        self.waste = Waste()
        self.writable = None

    def use_writable(self, schema: Schema, fields: Sequence[int]) -> None:
        """Names the writable fields, before the first block. A clear forgets them."""
        assert self._tail is None
        has_any = any(schema.field_bytes[field] for field in fields)
        self.writable = WritableFields(schema, fields, self.index) if has_any else None

    # Adding and removing

    def resize(self, slot_count: int) -> list[range]:
        """Gives the items other slots, among more. Returns the slots that the span had."""
        old_slots = self.index.resize(slot_count)
        self.times.resize(old_slots)
        if self.writable:
            self.writable.resize(old_slots)
        return old_slots

    def continue_at(self, number: int, key: int) -> None:
        """Gives the next item this key, and this number too if it is the store's first."""
        if not self.index.span.stop:
            self.index.restart_at(number, key)
        self.index.numbering.jump(self.index.span.stop, key)

    def append(
        self,
        schema: Schema,
        block: Block,
        now_s: float,
        skipped: int = 0,
        item_keys: Ints | None = None,
    ) -> Ints:
        """Stores a checked block, less its first `skipped` items, and returns their slots.

        The index must have slots for them, and be empty if any are skipped. A block with no
        records is in the log alone, and all older ones become cold too.
        """
        index = self.index
        first = self.index.span.stop
        step_order = step_order_of(block)
        if writable := self.writable:
            schema = writable.stored_schema
            block, new_values = writable.take_out(block)
        if self._tail is None:
            self._tail = Tail(schema, self._blocks, index, self.episodes, self.times)
        if len(block.records):
            layout = blocks.layout_of(schema, block.splits)
            number = self._tail.append(ListedBlock(block, layout, first, int(now_s * 1e6)))
        else:
            number = 0
            self._blocks.drop_before(None)
            self._tail.note_drop()
        if skipped:
            index.restart_at(first + skipped, index.numbering.key(first + skipped))
        if item_keys is not None:
            index.numbering.jump_to_each(first + skipped, item_keys[skipped:])
        slots = index.add(block.items - skipped, number)
        if writable:
            writable.add(slots, new_values, skipped)
        if block.runs:
            self.episodes.add(first, blocks.runs_of(block), step_order)
            if skipped:
                self.episodes.forget_before(index.span.start)
        return slots

    def remove(self, numbers: range, will_refill: bool = False) -> None:
        """Removes the start of the span, as `index.oldest` gives it.

        With `will_refill`, freed memory is kept for the blocks that are about to come.
        """
        if not numbers:
            return
        index = self.index
        holes = self.index.holes
        self.episodes.forget_before(numbers.stop)
        self.times.remove(numbers)
        if self.writable:
            self.writable.drop(index.slots_of(index.live_among(numbers)))
        index.remove(numbers)
        if self.writable and not will_refill:
            self.writable.shrink()
        if self.log:
            self.log.forget_before(index.first_key)
        if not (self.log and self._cold()):
            self._blocks.drop_before(index.oldest_block, will_refill)
            self._used_tail.note_drop()
        if holes:
            self.waste = Waste(*(size * (index.holes / holes) for size in self.waste))

    def delete(self, slots: Ints) -> tuple[Ints, Ints]:
        """Leaves holes for distinct live items, oldest first. Follow it with `remove(oldest(0))`.

        Returns the numbers of the steps that now end an episode, and of those that now start one.
        """
        if not len(slots):
            return _NO_NUMBERS, _NO_NUMBERS
        schema = self._used_tail.merger.schema
        self._count_waste(schema, slots)
        self.times.delete(slots)
        edges = _NO_NUMBERS, _NO_NUMBERS
        if schema.has_episodes:
            edges = self.episodes.delete(self.index.numbers_at(slots))
        self.index.delete(slots)
        if self.writable:
            self.writable.drop(slots)
            self.writable.shrink()
        return edges

    def clear(self) -> None:
        """Removes every item. Numbers start from 0 again, and keys go on."""
        self.times.remove(self.index.span)
        self.index.remove(self.index.span)
        self.index.restart_at(0, self.index.next_key)
        self.episodes.clear()
        self._start_empty()

    # Upkeep

    @property
    def is_compacting(self) -> bool:
        return self._compaction is not None

    def is_compaction_due(self, most_holes: float = MOST_HOLES) -> bool:
        if self._compaction or self.index.holes > most_holes * len(self.index):
            return True
        if self.log:
            return False  # the bytes of holes push out no item, and leave as their blocks go cold
        if self.waste.stored_bytes > _MOST_WASTE * self._blocks.segments.max_bytes:
            return True
        value_bytes = self.waste.value_bytes
        return value_bytes > 0 and value_bytes > MOST_HOLES * self._estimate_decoded_bytes()

    def compact(self) -> Moved:
        """Does one slice of a compaction. Follow it with `remove(oldest(0))`."""
        if self._compaction is None:
            self.merge_tail()  # since a pass moves the blocks that the tail would replace
            self.waste = Waste()
            parts = self.index, self._blocks, self.episodes, self.times, self._used_tail.merger
            self._compaction = Compaction(*parts)
        moved = self._compaction.step()
        if self.writable:
            self.writable.move(*moved)
        if self._compaction.is_over:
            self._compaction = None
        return moved

    def merge_tail(self) -> None:
        """Merges the newest small blocks now, rather than when enough have gathered."""
        if self._tail:
            self._tail.close()

    def keep_in_memory(self, memory_bytes: int, index_bytes: int) -> None:
        """With a log, makes the oldest blocks cold until the others fit beside the index."""
        if self.log and self._tail:
            self._blocks.keep_within(int(KEPT_FRACTION * memory_bytes) - index_bytes)
            self._tail.note_drop()

    def drop_spares(self) -> None:
        self._blocks.segments.drop_spares()
        if self.writable:
            self.writable.shrink(keeps_spares=False)

    def release_memory(self) -> None:
        self.index.release_memory()
        self.times.release_memory()
        if self.writable:
            self.writable.release_memory()

    @property
    def _used_tail(self) -> Tail:
        assert self._tail is not None, "the store has had no block"
        return self._tail

    def _count_waste(self, schema: Schema, slots: Ints) -> None:
        """For items that are being deleted."""
        stored_bytes, value_bytes = self.waste
        if has_small_items(schema):  # whose blocks are alike, so that a mean will do
            mean_bytes = self._blocks.segments.used_bytes / len(self.index.span)
            self.waste = Waste(stored_bytes + mean_bytes * len(slots), value_bytes)
            return
        numbers = self.index.numbers_at(slots)
        numbers = numbers[numbers >= self._cold().stop]
        in_blocks = self.index.blocks_of(numbers)
        sizes = self._blocks.mean_item_bytes(in_blocks)
        if schema.variable:
            value_sizes = self._blocks.locate(in_blocks, numbers).value_bytes(schema)
            sizes = np.maximum(sizes, value_sizes)
            value_bytes += value_sizes.sum().item()
        self.waste = Waste(stored_bytes + sizes.sum().item(), value_bytes)

    def _estimate_decoded_bytes(self) -> float:
        """Of the live items, from evenly spaced ones."""
        schema = self._used_tail.merger.schema
        step = max(len(self.index.span) // _SAMPLED_ITEMS, 1)
        numbers = np.arange(self.index.span.start, self.index.span.stop, step)
        numbers = numbers[~self.index.are_holes(self.index.slots_of(numbers))]
        return step * float((schema.item_bytes + self.locate(numbers).value_bytes(schema)).sum())

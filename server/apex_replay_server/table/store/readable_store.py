"""Finds the bytes of a store's live items, and says how much memory and disk they take."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec.blocks import Layout
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS
from apex_replay_server.table.store.block_list import ROW_BYTES, BlockList
from apex_replay_server.table.store.groups import Group, Windows, groups_of, with_written
from apex_replay_server.table.store.item_times import ItemTimes
from apex_replay_server.table.store.live_blocks import (
    FrozenIndex,
    LiveBlocks,
    cold_groups,
    hot_groups,
    with_written_fields,
)
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.log_index import LogIndex
from apex_replay_server.table.store.log_view import (
    LogView,
)
from apex_replay_server.table.store.writable import WritableFields


class StoreBytes(NamedTuple):
    blocks: int
    lists: int  # of blocks, runs, keys and the log's pieces
    slack: int  # of the segments, what no block or writable field uses
    writable: int


class ReadableStore:
    """The part of `Store` that changes nothing."""

    index: Index
    episodes: Episodes
    times: ItemTimes
    log: LogIndex | None
    writable: WritableFields | None
    _blocks: BlockList

    # Reading

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self._blocks.layouts

    @property
    def segments_freed(self) -> int:
        """How many segments have been freed. A Located with a lower count keeps some alive."""
        count = self._blocks.segments.freed_count
        return count + self.writable.segments_freed if self.writable else count

    def locate(self, numbers: Ints, in_blocks: Array | None = None) -> Located:
        """Finds live items. Pass their blocks if `index.items_at` has given them already."""
        if in_blocks is None:
            in_blocks = self.index.blocks_of(numbers)
        if self.log and (is_cold := numbers < self._cold().stop).any():
            found = self._locate_with_cold(numbers, in_blocks, is_cold, self.log.view())
        else:
            found = self._blocks.locate(in_blocks, numbers)
        if self.writable:
            written = self.writable.at(self.index.slots_of(numbers))
            return found._replace(written=written, segments_freed=self.segments_freed)
        return found

    def for_kernels(self) -> tuple[Ints, int]:
        """For `draw_batch`, which cannot find cold items."""
        return self._blocks.for_kernels()

    def groups(
        self, places: Ints, layout_numbers: Ints, item_keys: Ints
    ) -> Sequence[Group | Windows]:
        """The live items that `draw_batch` has just found."""
        listed = self._blocks
        groups = groups_of(listed.segments.buffers, listed.layouts, places, layout_numbers)
        if not self.writable:
            return groups
        return with_written(groups, self.writable.at(self.index.live_slots(item_keys)[0]), None)

    def live_blocks(self, ranges: Sequence[range], joins: bool = False) -> Iterator[LiveBlocks]:
        """The items that are live at this call, in these ranges of the span. No group spans two.

        With `joins`, small blocks come as large ones, with the mean of their times. Any thread may
        iterate, which reads the disk if some are cold.
        """
        live = FrozenIndex(self.index)
        runs = self.episodes.frozen() if self.episodes.count else None
        first_hot = self._cold().stop if self.log else 0
        writable = self.writable
        groups = []

        def add(found: Iterator[LiveBlocks], numbers: range, is_cold: bool) -> None:
            if writable:
                written = writable.at(self.index.slots_of(self.index.live_among(numbers)))
                schema = writable.schema if is_cold else writable.stored_schema
                found = with_written_fields(found, schema, runs, written)
            groups.append(found)

        for wanted in writable.in_stretches(ranges) if writable else ranges:
            if self.log and (cold := range(wanted.start, min(wanted.stop, first_hot))):
                add(cold_groups(live, runs, cold, self.log.view(), self.layouts), cold, True)
            if hot := range(max(wanted.start, first_hot), wanted.stop):
                add(hot_groups(live, runs, hot, self._blocks.frozen(hot), joins), hot, False)
        return itertools.chain(*groups)

    # Sizes

    @property
    def size_bytes(self) -> int:
        """Of the blocks, in memory or cold, and of the writable fields."""
        return self._hot_bytes + self.cold_bytes

    @property
    def _hot_bytes(self) -> int:
        block_bytes = self._blocks.segments.used_bytes
        return block_bytes + self.writable.size_bytes if self.writable else block_bytes

    @property
    def cold_bytes(self) -> int:
        """An estimate, as the log does not say which of its items are deleted."""
        if not (self.log and self._cold()):
            return 0
        all_bytes = int(self.log.mean_item_bytes * len(self.index))
        return max(all_bytes - self._hot_bytes, 1)

    def memory(self) -> StoreBytes:
        lists = ROW_BYTES * len(self._blocks) + self.episodes.size_bytes + self.index.size_bytes
        lists += self.times.size_bytes
        if self.log:
            lists += self.log.size_bytes
        segments = self._blocks.segments
        if writable := self.writable:
            slack_bytes = segments.slack_bytes + writable.free_bytes
            return StoreBytes(segments.used_bytes, lists, slack_bytes, writable.size_bytes)
        return StoreBytes(segments.used_bytes, lists, segments.slack_bytes, 0)

    def disk_bytes(self) -> int:
        """What counts against max_disk_bytes."""
        return self.log.disk_bytes if self.log and self.index.span else 0

    def first_within(self, size_bytes: int, all_bytes: int) -> int:
        """The oldest item that fits this much memory, if all of them now take `all_bytes`."""
        cuts_blocks = self.writable is not None  # whose memory is freed item by item
        return self._blocks.first_within(size_bytes, self.index.span, all_bytes, cuts_blocks)

    def first_within_disk(self, disk_bytes: int) -> int:
        """The oldest item that fits this much of the log. The newest block always fits."""
        assert self.log is not None
        number = self.index.numbering.first_from(self.log.first_key_within(disk_bytes))
        return min(max(number, self.index.span.start), self.index.span.stop)

    def _cold(self) -> range:
        """The start of the span, up to the first item in memory."""
        span = self.index.span
        first = self._blocks.first_number()
        return span if first is None else range(span.start, max(first, span.start))

    def _locate_with_cold(
        self, numbers: Ints, in_blocks: Array, is_cold: Bools, log: LogView
    ) -> Located:
        is_hot = ~is_cold
        hot = self._blocks.locate(in_blocks[is_hot], numbers[is_hot])
        places = np.empty((len(numbers), PLACE_COLUMNS), np.int64)
        layouts, born_us = np.empty((2, len(numbers)), np.int64)
        places[is_hot] = hot.places
        layouts[is_hot] = hot.layout_numbers
        born_us[is_hot] = hot.born_us
        cold_keys = self.index.numbering.keys(numbers[is_cold])
        places[is_cold], layouts[is_cold], born_us[is_cold] = log.locate(cold_keys)
        return hot._replace(places=places, layout_numbers=layouts, born_us=born_us, log=log)

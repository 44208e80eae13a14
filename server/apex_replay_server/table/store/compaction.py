"""Closes the holes that deleted items leave, and frees their bytes, a slice at a time.

A pass goes from the newest block to the oldest, and gives their items the highest numbers that are
free. So the holes gather in one *gap*, which moves to the start of the span and is removed there.
Keys and the order of age stay as they are, and between two slices the store may be used in any way.

Only a block that has lost items is written anew, and nothing is decoded for that. Neighbours that
have lost some are joined, or a table that evicts from anywhere would come to have a block for every
few items. If that leaves a segment sparse, the other blocks in it are copied out, so that it can be
freed.

A pass closes every hole. So the slots that items end in, and with them all later draws, do not
depend on how the items lie in blocks.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import ROW_BYTES, BlockList, ListedBlock
from apex_replay_server.table.store.item_times import ItemTimes
from apex_replay_server.table.store.live_blocks import one_block
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.merging import MAX_SPREAD_US, Merger

# A slice ends with the block that takes it to any of these.
SLICE_ITEMS = 1 << 15
SLICE_BYTES = 8 << 20
SLICE_BLOCKS = 256
# Neighbours that have shrunk below this size are merged, since their rows would outweigh them.
_SMALL_BLOCK_BYTES = 8 * ROW_BYTES
# A limit on bytes drops a block whole, and small items take several times their bytes beside it.
_MERGED_BLOCKS_IN_LIMIT = 128
# Blocks are joined up to this size. One is dropped whole, so it must be a small part of a table.
_JOINED_BYTES = 256 << 10
_JOINED_BLOCKS_IN_TABLE = 64
_JOINED_DECODED_BYTES = 16 << 20
# Each slice copies the table's jumps of keys, so slices grow once there are more than this.
_JUMPS_PER_SLICE = 16 * SLICE_ITEMS


class Moved(NamedTuple):
    """The live items that a slice has given other slots. The two sets of slots may overlap."""

    old_slots: Ints
    new_slots: Ints


_NOTHING_MOVED = Moved(np.zeros(0, np.int64), np.zeros(0, np.int64))


class Compaction:
    """Owns the gap of one pass: its numbers, and its vacant rows. It has no lock."""

    def __init__(
        self, index: Index, listed: BlockList, episodes: Episodes, times: ItemTimes, merger: Merger
    ) -> None:
        self._index = index
        self._listed = listed
        self._episodes = episodes
        self._times = times
        self._merger = merger
        self._gap = range(index.span.stop, index.span.stop)
        self._row_gap = range(listed.next_block, listed.next_block)

    @property
    def is_over(self) -> bool:
        return self._gap.start <= self._index.span.start and not self._listed.segments.sparse()

    def step(self) -> Moved:
        """After each slice, the caller removes any holes from the start of the span."""
        has_more = self._gap.start > self._index.span.start
        old = self._next_blocks() if has_more else []
        # The segment of the next block is about to lose more blocks, so it can wait.
        waiting = old[-1].place[0] if old and old[-1].place else None
        if sparse := [number for number in self._listed.segments.sparse() if number != waiting]:
            self._listed.copy_out_of(sparse[0], SLICE_BLOCKS, SLICE_BYTES)
            return _NOTHING_MOVED
        return self._move(old) if has_more else _NOTHING_MOVED

    def _next_blocks(self) -> list[ListedBlock]:
        """Oldest first. There are none once the pass has reached the cold items."""
        found = []
        items = 0
        size_bytes = 0
        scale = max(len(self._index.numbering.jumps) / _JUMPS_PER_SLICE, 1)
        for listed in self._listed.newest_before(self._row_gap.start):
            found.append(listed)
            items += listed.block.items
            size_bytes += listed.block.size_bytes
            if (
                max(items / SLICE_ITEMS, size_bytes / SLICE_BYTES, len(found) / SLICE_BLOCKS)
                >= scale
            ):
                break
        return found[::-1]

    def _move(self, old: list[ListedBlock]) -> Moved:
        """Moves these blocks' items, or else some cold ones, to the far side of the gap."""
        index = self._index
        top = self._gap.stop
        if old:
            start = old[0].first_number
        else:
            start = self._episodes.edge_before(self._gap.start - SLICE_ITEMS)
        start = max(start, index.span.start)
        live = index.live_among(range(start, self._gap.start))
        in_blocks = self._rewrite(old, live) if old else np.zeros(len(live), np.uint32)
        first = top - len(live)
        self._gap = range(start, first)
        if first == start:  # no hole has been closed yet, so the numbers stay
            index.set_block(range(start, top), in_blocks)
            return _NOTHING_MOVED
        moved = Moved(index.slots_of(live), index.slots_of(np.arange(first, top)))
        if self._merger.schema.has_episodes:
            self._episodes.move(range(start, top))
        self._times.move(*moved)
        index.move(range(start, top), live, in_blocks)
        return moved

    def _rewrite(self, old: list[ListedBlock], live: Ints) -> Array:
        """Lists the blocks anew, with only their `live` items. Returns each item's new block."""
        edges = [0, *live.searchsorted([each.first_number for each in old[1:]]).tolist(), len(live)]
        new = []
        for group in self._groups(old, edges):
            own = live[edges[group.start] : edges[group.stop]]
            if len(group) == 1 and len(own) == old[group.start].block.items:
                new.append(old[group.start])
            elif len(own):
                new.append(self._joined(old[group.start : group.stop], own))
        new = self._with_small_ones_merged(new, live)
        counts = [listed.block.items for listed in new]
        first = self._gap.stop - sum(counts)
        for at, count in enumerate(counts):
            new[at] = new[at]._replace(first_number=first)
            first += count
        vacant = self._row_gap.start
        top = self._row_gap.stop
        numbers = self._listed.replace(range(vacant - len(old), vacant), top, new)
        self._row_gap = range(vacant - len(old), top - len(new))
        return numbers.repeat(np.array(counts, np.int64))

    def _groups(self, old: list[ListedBlock], edges: list[int]) -> list[range]:
        """Divides the blocks into those to join. old[i] has edges[i + 1] - edges[i] live items."""
        most_bytes = min(self._listed.segments.used_bytes // _JOINED_BLOCKS_IN_TABLE, _JOINED_BYTES)
        most_items = _JOINED_DECODED_BYTES // max(self._merger.schema.item_bytes, 1)
        starts: list[int] = []
        is_open = False  # the last group may still grow
        size_bytes = 0.0
        for at, listed in enumerate(old):
            kept = (edges[at + 1] - edges[at]) / listed.block.items
            size_bytes += kept * listed.block.size_bytes
            if is_open and kept < 1 and _are_alike(old[starts[-1]], listed):
                items = edges[at + 1] - edges[starts[-1]]
                if size_bytes <= most_bytes and items <= most_items:
                    continue
            starts.append(at)
            is_open = kept < 1
            size_bytes = kept * listed.block.size_bytes
        return list(map(range, starts, [*starts[1:], len(old)]))

    def _joined(self, group: list[ListedBlock], live: Ints) -> ListedBlock:
        """One block of the `live` items of these neighbours. It has their mean time."""
        first = group[0]
        counts = np.diff(live.searchsorted([each.first_number for each in group]), append=len(live))
        holders = [each for each, count in zip(group, counts.tolist(), strict=True) if count]
        counts = counts[counts > 0]
        starts = np.cumsum([0, *(each.block.items for each in holders[:-1])])
        rows = live + (starts - [each.first_number for each in holders]).repeat(counts)
        whole = one_block(first.layout, [each.block for each in holders])
        born_us = holders[0].born_us
        if len(holders) > 1:
            times_us = np.array([each.born_us for each in holders]).repeat(counts)
            self._times.keep(live, times_us)
            born_us += int((times_us - born_us).mean())
        return ListedBlock(blocks.select(first.layout, whole, rows), first.layout, 0, born_us)

    def _with_small_ones_merged(self, found: list[ListedBlock], numbers: Ints) -> list[ListedBlock]:
        groups: list[list[ListedBlock]] = []
        most_bytes = self._listed.segments.max_bytes // _MERGED_BLOCKS_IN_LIMIT
        size_bytes = 0
        for listed in found:
            size_bytes += listed.block.size_bytes
            if groups and size_bytes <= most_bytes and _may_be_merged(groups[-1][0], listed):
                groups[-1].append(listed)
            else:
                groups.append([listed])
                size_bytes = listed.block.size_bytes
        stops = np.cumsum([sum(each.block.items for each in group) for group in groups], dtype=int)
        return list(map(self._merged, groups, np.split(numbers, stops[:-1])))

    def _merged(self, group: list[ListedBlock], numbers: Ints) -> ListedBlock:
        if len(group) == 1:
            return group[0]
        items = Located.in_blocks([(each.block, each.layout, each.born_us / 1e6) for each in group])
        merged = self._merger.merge(items)
        self._times.keep(numbers, items.born_us)
        return ListedBlock(merged.block, merged.layout, group[0].first_number, merged.born_us)


def _are_alike(first: ListedBlock, later: ListedBlock) -> bool:
    is_near = abs(later.born_us - first.born_us) <= MAX_SPREAD_US
    return is_near and later.block.splits == first.block.splits


def _may_be_merged(first: ListedBlock, later: ListedBlock) -> bool:
    are_small = max(first.block.size_bytes, later.block.size_bytes) < _SMALL_BLOCK_BYTES
    return are_small and abs(later.born_us - first.born_us) <= MAX_SPREAD_US

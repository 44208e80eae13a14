"""A store's live items as they were at one moment, for a copy that any thread makes afterwards.

A store may have thousands of small blocks. So they come in groups, and all that takes NumPy is done
once for a group.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, REFERENCE_BYTES, Block, Layout, Splits
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.episodes.readable_episodes import FrozenRuns
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import FrozenBlocks
from apex_replay_server.table.store.log_view import BORN_US, FIRST_KEY, LAYOUT, LogView
from apex_replay_server.table.store.merging import MAX_SPREAD_US
from apex_replay_server.table.store.writable import put_back
from apex_replay_server.table.store.written import Written

# A limit on bytes evicts whole blocks, so a joined one is at most about this part of its table.
JOINED_FRACTION = 1 / 32
# A group takes about this much, unless it is one larger block. Its items and blocks count too,
# which bounds the time that it takes to make.
GROUP_BYTES = 1 << 20
_ITEM_BYTES = 8
_BLOCK_BYTES = 1 << 10
# A group, and if need be a block, is cut where its writable fields take this much.
_WRITTEN_GROUP_BYTES = 4 << 20
_MOST_DECODED_BYTES = limits.DECODED_BYTES // 2  # of a block that is joined


class LiveBlocks(NamedTuple):
    """Neighbouring blocks of only live items, with their runs if they are steps."""

    blocks: list[Block]
    born_s: Floats  # of each block
    numbers: Ints
    keys: Ints


class FrozenIndex:
    """Which items were live at one moment, and their keys. Any thread may use it."""

    def __init__(self, index: Index) -> None:
        self.numbering = index.numbering.copy()
        self._start = index.span.start
        self._is_hole = index.holes_among(index.span) if index.holes else None

    def live_among(self, numbers: range) -> Ints:
        """The numbers must be of the span."""
        every = np.arange(numbers.start, numbers.stop)
        if self._is_hole is None:
            return every
        return every[~self._is_hole[every - self._start]]


def hot_groups(
    index: FrozenIndex, runs: FrozenRuns | None, wanted: range, listed: FrozenBlocks, joins: bool
) -> Iterator[LiveBlocks]:
    """`listed` has all the blocks with items of `wanted`."""
    ends = (listed.sizes + _ITEM_BYTES * listed.counts + _BLOCK_BYTES).cumsum()
    layouts = listed.layouts_by_splits
    joined_bytes = int(JOINED_FRACTION * listed.sizes.sum()) if joins else 0
    stop = 0
    while stop < len(ends):
        start = stop
        room = GROUP_BYTES + (ends.item(start - 1) if start else 0)
        stop = max(int(ends.searchsorted(room, "right")), start + 1)
        found = listed.take(start, stop)
        firsts = listed.firsts[start:stop]
        born_us = listed.born_us[start:stop]
        counts = listed.counts[start:stop]
        end = min(firsts.item(-1) + counts.item(-1), wanted.stop)
        live = index.live_among(range(max(firsts.item(0), wanted.start), end))
        if len(live) < counts.sum():
            own = np.split(live, live.searchsorted(firsts[1:]))
            kept = [row for row, numbers in enumerate(own) if len(numbers)]
            found = [
                blocks.select(layouts[found[row].splits], found[row], own[row] - firsts[row])
                for row in kept
            ]
            born_us = born_us[kept]
        if found and joined_bytes:
            found, born_us = _joined(found, born_us, layouts, joined_bytes)
        if found:
            keys = index.numbering.keys(live)
            yield LiveBlocks(_with_runs(found, live, runs), born_us / 1e6, live, keys)


def cold_groups(
    index: FrozenIndex,
    runs: FrozenRuns | None,
    wanted: range,
    log: LogView,
    layouts: tuple[Layout, ...],
) -> Iterator[LiveBlocks]:
    """A block at a time, which it reads from the disk. All of `wanted` must be cold."""
    start = min(index.live_among(wanted)[:1].tolist(), default=wanted.stop)
    first_keys = log.blocks[:, FIRST_KEY]
    row = max(int(first_keys.searchsorted(index.numbering.key(start), "right")) - 1, 0)
    while start < wanted.stop:
        stop = wanted.stop
        if row + 1 < len(first_keys):
            later = index.numbering.first_from(first_keys.item(row + 1))
            stop = max(min(later, stop), start)
        if len(live := index.live_among(range(start, stop))):
            layout = layouts[log.blocks.item(row, LAYOUT)]
            keys = index.numbering.keys(live)
            block = blocks.select(layout, *log.whole_block(row, layout, keys))
            born_s = log.blocks[row : row + 1, BORN_US] / 1e6
            yield LiveBlocks(_with_runs([block], live, runs), born_s, live, keys)
        start = stop
        row += 1


def with_written_fields(
    groups: Iterable[LiveBlocks], stored: Schema, runs: FrozenRuns | None, written: Written
) -> Iterator[LiveBlocks]:
    """Gives blocks of the schema `stored` the values that `written` has for their items in turn."""
    done = 0
    for group in groups:
        own = written.rows(slice(done, done + len(group.keys)))
        done += len(group.keys)
        block_edges = np.cumsum([0, *(block.items for block in group.blocks)])
        cuts = np.flatnonzero(np.diff(own.item_bytes().cumsum() // _WRITTEN_GROUP_BYTES)) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(group.keys)]):
            edges = np.unique(block_edges.clip(start, stop))
            sources = block_edges.searchsorted(edges[:-1], "right") - 1
            found = []
            for source, (first, end) in zip(sources, itertools.pairwise(edges), strict=True):
                layout = blocks.layout_of(stored, group.blocks[source].splits)
                rows = np.arange(first, end)
                block = blocks.select(layout, group.blocks[source], rows - block_edges[source])
                found.append(put_back(own.rows(rows), layout, block))
            numbers = group.numbers[start:stop]
            found = _with_runs(found, numbers, runs)
            yield LiveBlocks(found, group.born_s[sources], numbers, group.keys[start:stop])


def _joined(
    found: list[Block], born_us: Ints, layouts: Mapping[Splits, Layout], joined_bytes: int
) -> tuple[list[Block], Ints]:
    """Makes one block of neighbours that have one layout and were inserted at about one time."""
    periods = (born_us - born_us[0]) // MAX_SPREAD_US
    shares = np.cumsum([block.size_bytes for block in found]) // joined_bytes
    kinds = zip([block.splits for block in found], periods.tolist(), shares.tolist(), strict=True)
    joined = []
    times = []
    start = 0
    for (splits, *_), alike in itertools.groupby(kinds):
        layout = layouts[splits]
        stop = start + len(list(alike))
        # A block that is small only since it compresses well may be close to the limit by itself.
        items = sum(block.items for block in found[start:stop])
        step = stop - start if items * _decoded_item_bytes(layout) <= _MOST_DECODED_BYTES else 1
        for first in range(start, stop, step):
            joined.append(one_block(layout, found[first : first + step]))
            times.append(born_us[first] + (born_us[first : first + step] - born_us[first]).mean())
        start = stop
    return joined, np.array(times, np.int64)


def _decoded_item_bytes(layout: Layout) -> int:
    return int(layout.fields[:, 1].sum())


def one_block(layout: Layout, found: list[Block]) -> Block:
    """A frame holds no offsets, so only the records' references change."""
    if len(found) == 1:
        return found[0]
    counts = [block.items for block in found]
    records = bytearray().join([block.records for block in found])
    pools = [block.pool for block in found]
    if layout.references:
        table = np.frombuffer(records, np.uint8).reshape(-1, layout.record_bytes)
        references = table[:, -REFERENCE_BYTES * layout.references :].view(np.uint32)
        offsets = np.cumsum([0, *map(len, pools[:-1])], dtype=np.uint32)
        references += offsets.repeat(counts)[:, None]
    return Block(sum(counts), memoryview(records), b"".join(pools), layout.splits)


def _with_runs(found: list[Block], numbers: Ints, runs: FrozenRuns | None) -> list[Block]:
    if runs is None:
        return found
    edges = np.cumsum([0, *(block.items for block in found)])
    rows = runs.of(numbers, edges[:-1])
    data = rows.tobytes()
    offsets = np.append(0, rows[:, COUNT].cumsum()).searchsorted(edges) * rows[0].nbytes
    return [
        Block(block.items, block.records, block.pool, block.splits, b"", data[start:stop])
        for block, (start, stop) in zip(found, itertools.pairwise(offsets.tolist()), strict=True)
    ]

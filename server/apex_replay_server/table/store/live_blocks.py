"""A store's live items as they were at one moment, for a copy that any thread makes afterwards.

A store may have thousands of small blocks. So they come in groups, and all that takes NumPy is done
once for a group.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, Block, Layout
from apex_replay_server.table.episodes.links import FrozenRuns
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import ListedBlock
from apex_replay_server.table.store.log_view import BORN_US, FIRST_KEY, LAYOUT, LogView

# A group takes about this much, unless it is one larger block. Its items and blocks count too,
# which bounds the time that it takes to make.
GROUP_BYTES = 1 << 20
_ITEM_BYTES = 8
_BLOCK_BYTES = 1 << 10


class LiveBlocks(NamedTuple):
    """Neighbouring blocks of only live items, with their runs if they are steps."""

    blocks: list[Block]
    born_s: Floats  # of each block
    numbers: Ints
    keys: Ints


class LivePart(NamedTuple):
    """The live items of one block, which lie among these numbers."""

    block: Block
    numbers: range
    born_us: int


class FrozenIndex:
    """Which items were live at one moment, and their keys. Any thread may use it."""

    def __init__(self, index: Index) -> None:
        self.numbering = index.numbering.copy()
        self._start = index.span.start
        self._is_hole = None
        if index.holes:
            runs = index.slot_runs(index.span)
            self._is_hole = np.concatenate([index.are_holes(slice(r.start, r.stop)) for r in runs])

    def live_among(self, numbers: range) -> Ints:
        """The numbers must be of the span."""
        every = np.arange(numbers.start, numbers.stop)
        if self._is_hole is None:
            return every
        return every[~self._is_hole[every - self._start]]

    def are_all_live(self, numbers: range) -> bool:
        if self._is_hole is None:
            return True
        return not self._is_hole[numbers.start - self._start : numbers.stop - self._start].any()


def hot_parts(
    index: FrozenIndex, wanted: range, found: Iterable[ListedBlock]
) -> Iterator[LivePart]:
    for block, layout, first, born_us, _ in found:
        numbers = range(max(first, wanted.start), min(first + block.items, wanted.stop))
        if len(numbers) == block.items and index.are_all_live(numbers):
            yield LivePart(block, numbers, born_us)
        elif len(live := index.live_among(numbers)):
            yield LivePart(blocks.select(layout, block, live - first), numbers, born_us)


def cold_parts(
    index: FrozenIndex, wanted: range, log: LogView, layouts: tuple[Layout, ...]
) -> Iterator[LivePart]:
    """It reads the disk. All of `wanted` must be cold."""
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
            whole = log.whole_block(row, layout, index.numbering.keys(live))
            block = blocks.select(layout, *whole)
            yield LivePart(block, range(start, stop), log.blocks.item(row, BORN_US))
        start = stop
        row += 1


def grouped(
    index: FrozenIndex, runs: FrozenRuns | None, parts: Iterable[LivePart]
) -> Iterator[LiveBlocks]:
    """The parts must be those of one range of numbers, in order."""
    group: list[LivePart] = []
    group_bytes = 0
    for part in parts:
        size = part.block.size_bytes + _ITEM_BYTES * part.block.items + _BLOCK_BYTES
        if group and group_bytes + size > GROUP_BYTES:
            yield _joined(index, runs, group)
            group = []
            group_bytes = 0
        group.append(part)
        group_bytes += size
    if group:
        yield _joined(index, runs, group)


def _joined(index: FrozenIndex, runs: FrozenRuns | None, parts: list[LivePart]) -> LiveBlocks:
    numbers = index.live_among(range(parts[0].numbers.start, parts[-1].numbers.stop))
    found = [part.block for part in parts]
    if runs:
        edges = np.cumsum([0, *(block.items for block in found)])
        rows = runs.of(numbers, edges[:-1])
        row_edges = np.append(0, rows[:, COUNT].cumsum()).searchsorted(edges).tolist()
        found = [
            Block(block.items, block.records, block.pool, block.splits, runs=rows[a:b].tobytes())
            for block, (a, b) in zip(found, itertools.pairwise(row_edges), strict=True)
        ]
    born_s = np.array([part.born_us for part in parts]) / 1e6
    return LiveBlocks(found, born_s, numbers, index.numbering.keys(numbers))

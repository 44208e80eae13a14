"""Closes the holes that deleted items leave, and frees their bytes, a slice at a time.

It goes from the newest block to the oldest. Each block is written anew with only its live items,
which get the highest numbers that are free. So the holes gather in one gap, which moves towards the
start of the span and is then removed. Keys and the order of age stay as they are, and between two
slices the table may be used in any way.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.samplers.selectors import Selector
from apex_replay_server.table.store.block_store import BlockStore, Kept

# A slice ends with the block that takes it to any of these.
SLICE_ITEMS, SLICE_BYTES, SLICE_BLOCKS = 1 << 15, 8 << 20, 256


class Compaction:
    """Owns the gap of one pass: its numbers, and those of its blocks. It has no lock."""

    def __init__(self, index: Index, store: BlockStore, episodes: Episodes) -> None:
        self._index, self._store, self._episodes = index, store, episodes
        self._gap = range(index.span.stop, index.span.stop)
        self._block_gap = range(store.next_block, store.next_block)

    @property
    def is_over(self) -> bool:
        return self._gap.start <= self._index.span.start

    def step(self, selectors: Sequence[Selector]) -> None:
        """After the last slice, the caller removes the gap from the start of the span."""
        index, old, top = self._index, self._next_blocks(), self._gap.stop
        start = max(old[0].first_number if old else self._next_cold(), index.span.start)
        live = index.live_among(range(start, self._gap.start))
        first = top - len(live)
        in_blocks = self._rewrite(old, live, first) if old else np.zeros(len(live), np.uint32)
        slots, new_slots = index.slots_of(live), index.slots_of(np.arange(first, top))
        for selector in selectors:
            selector.move(slots, new_slots)
        if self._episodes.count:
            self._episodes.move(range(start, top))
        index.move(range(start, top), live, in_blocks)
        self._gap = range(start, first)

    def _rewrite(self, old: list[Kept], live: Ints, first: int) -> Array:
        """Gives the blocks' live items the numbers from `first`. Returns the new block of each."""
        edges = live.searchsorted([kept.first_number for kept in old]).tolist()
        bounds = zip(old, edges, [*edges[1:], len(live)], strict=True)
        new = [
            kept._replace(
                block=blocks.select(kept.layout, kept.block, live[a:b] - kept.first_number),
                first_number=first + a,
            )
            for kept, a, b in bounds
            if a < b
        ]
        unmoved, top = self._block_gap.start - len(old), self._block_gap.stop
        numbers = self._store.replace(range(unmoved, self._block_gap.start), top, new)
        self._block_gap = range(unmoved, top - len(new))
        return numbers.repeat([kept.block.items for kept in new]) if new else numbers

    def _next_cold(self) -> int:
        """The first number of the next slice of cold items, which have no block to write anew."""
        start = max(self._gap.start - SLICE_ITEMS, self._index.span.start)
        return self._episodes.run_start(start) if self._episodes.count else start

    def _next_blocks(self) -> list[Kept]:
        """Oldest first."""
        found, items, size_bytes = [], 0, 0
        for kept in self._store.newest_before(self._block_gap.start):
            found.append(kept)
            items, size_bytes = items + kept.block.items, size_bytes + kept.block.size_bytes
            if items >= SLICE_ITEMS or size_bytes >= SLICE_BYTES or len(found) >= SLICE_BLOCKS:
                break
        return found[::-1]

"""The older items of a table that is larger than memory.

The log has every block. The store keeps the newest ones too, and the items before those are *cold*.
They stay in the index and the selector, so a draw does not know the difference until it needs
their bytes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_server.table.index import Index
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS
from apex_replay_server.table.store.block_store import BlockStore, Kept
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.log_index import LogIndex
from apex_replay_server.table.store.log_view import BORN_US, FIRST_KEY, LAYOUT, LogFile, ReadRanges

# Of max_bytes, the rest is for the store's last segment, and for the items that are being read.
KEPT_FRACTION = 0.75


class ColdItems:
    """Owns the index of the log, and decides which blocks the store keeps. It has no lock."""

    def __init__(
        self,
        index: Index,
        store: BlockStore,
        file_named: Callable[[str], LogFile],
        read_ranges: ReadRanges,
    ) -> None:
        self.log = LogIndex(file_named, read_ranges, store.layout_number)
        self._index, self._store = index, store

    @property
    def numbers(self) -> range:
        """The start of the span, up to the store's first item."""
        span, first = self._index.span, self._store.first_number()
        return span if first is None else range(span.start, max(first, span.start))

    @property
    def size_bytes(self) -> int:
        """An estimate, as the log does not say which of its items are deleted."""
        whole = int(self.log.mean_item_bytes * len(self._index))
        return max(whole - self._store.size_bytes, 1) if self.numbers else 0

    def keep_within(self, memory_bytes: int, index_bytes: int) -> None:
        """Makes the oldest blocks cold, until the others fit beside the table's index."""
        self._store.keep_within(int(KEPT_FRACTION * memory_bytes) - index_bytes)

    def first_within(self, disk_bytes: int, span: range) -> int:
        """As `BlockStore.first_within`, for their size on the disk."""
        key = self.log.first_key_within(disk_bytes)
        return min(max(self._index.numbering.first_from(key), span.start), span.stop)

    def locate(self, in_blocks: Array, numbers: Ints) -> Located:
        """As `BlockStore.locate`, for any live items."""
        is_cold = numbers < self.numbers.stop
        if not is_cold.any():
            return self._store.locate(in_blocks, numbers)
        hot, log = self._store.locate(in_blocks[~is_cold], numbers[~is_cold]), self.log.view()
        cold = log.locate(self._index.numbering.keys(numbers[is_cold]))
        places = np.empty((len(numbers), PLACE_COLUMNS), np.int64)
        layouts, born_us = np.empty((2, len(numbers)), np.int64)
        places[is_cold], layouts[is_cold], born_us[is_cold] = cold
        places[~is_cold], layouts[~is_cold] = hot.places, hot.layout_numbers
        born_us[~is_cold] = hot.born_us
        return hot._replace(places=places, layout_numbers=layouts, born_us=born_us, log=log)

    def blocks_now(self, live_among: Callable[[range], Ints]) -> Iterator[tuple[Kept, Ints]]:
        """The blocks of the items that are cold now, each with only these and their numbers.

        To iterate reads the disk, and any thread may do it.
        """
        log, numbering, layouts = self.log.view(), self._index.numbering.copy(), self._store.layouts
        cold = self.numbers

        def read() -> Iterator[tuple[Kept, Ints]]:
            start = cold.start
            for row in range(len(log.blocks) if cold else 0):
                later = log.blocks[row + 1 : row + 2, FIRST_KEY].tolist()
                stop = max(min([*map(numbering.first_from, later), cold.stop]), start)
                if len(live := live_among(range(start, stop))):
                    layout = layouts[log.blocks.item(row, LAYOUT)]
                    block = blocks.select(
                        layout, *log.whole_block(row, layout, numbering.keys(live))
                    )
                    yield Kept(block, layout, start, log.blocks.item(row, BORN_US)), live
                start = stop

        return read()

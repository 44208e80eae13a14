"""Where the log has the items of a table that may be larger than memory.

Items are found by key, so a compaction in memory, which changes only their numbers, needs no
change here.
"""

import bisect
from collections.abc import Callable

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block, Layout
from apex_replay_server.table.store.log_view import (
    BLOCK_COLUMNS,
    BYTES,
    FIRST_KEY,
    ITEMS,
    POOL,
    RECORDS,
    LogFile,
    LogView,
    ReadRanges,
)
from apex_replay_server.table.store.piece_checksums import LoggedRecord, pieces_of

# What the state file may take for an item.
STATE_BYTES = 52


class _Rows:
    """Rows that are added at the end and dropped at the front. `values` never changes in place."""

    def __init__(self, values: Array) -> None:
        self.values = self._room = values
        self._head = 0

    @property
    def size_bytes(self) -> int:
        return self._room.nbytes

    def extend(self, new: Array) -> None:
        count = len(self.values) + len(new)
        if self._head + count > len(self._room):
            self._room = np.empty((count * 5 // 4, *new.shape[1:]), self.values.dtype)
            self._room[: len(self.values)] = self.values
            self._head = 0
        self._room[self._head + len(self.values) : self._head + count] = new
        self.values = self._room[self._head : self._head + count]

    def drop(self, count: int) -> None:
        self.values = self.values[count:]
        self._head = self._head + count


class LogIndex:
    """Owns a row for each logged block from the oldest with a live item on, and their pieces.

    It has no lock.
    """

    def __init__(
        self,
        file_named: Callable[[str], LogFile],
        read_ranges: ReadRanges,
        layout_number: Callable[[Layout], int],
    ) -> None:
        self._file_named = file_named
        self._read_ranges = read_ranges
        self._layout_number = layout_number
        self._blocks = _Rows(np.zeros((0, BLOCK_COLUMNS), np.int64))
        self._listed = _Rows(np.zeros(0, np.int64))
        self._edges = _Rows(np.zeros(0, np.int64))
        self._checksums = _Rows(np.zeros(0, np.uint32))
        self._files: tuple[LogFile, ...] = ()
        self._file_starts: Ints = np.zeros(0, np.int64)
        self._end = self._items = self._bytes = 0  # as a next row would have them

    @property
    def size_bytes(self) -> int:
        """The memory of the index itself."""
        parts = (self._blocks, self._listed, self._edges, self._checksums)
        return sum(part.size_bytes for part in parts)

    @property
    def mean_item_bytes(self) -> float:
        first = self._blocks.values[:1]
        return (
            (self._bytes - first.item(BYTES)) / (self._items - first.item(ITEMS))
            if len(first)
            else 0
        )

    @property
    def disk_bytes(self) -> int:
        """What counts against max_disk_bytes."""
        return self._disk_bytes_from(0) if len(self._blocks.values) else 0

    def view(self) -> LogView:
        arrays = (self._blocks, self._listed, self._edges, self._checksums)
        found, listed, edges, checksums = (each.values for each in arrays)
        return LogView(
            found, listed, edges, checksums, self._files, self._file_starts, self._read_ranges
        )

    def add(self, logged: LoggedRecord) -> None:
        """Takes the next record of items."""
        if not self._files or self._files[-1].name != logged.file:
            self._files += (self._file_named(logged.file),)
            self._file_starts = np.append(self._file_starts, self._end)
        body = self._file_starts.item(-1) + logged.body_at
        is_listed = logged.keys[-1] - logged.keys[0] != keys.STEP * (len(logged.keys) - 1)
        born_us = int(logged.born_s * 1e6)
        rows = []
        done = 0
        for place in logged.pieces.places:
            block = Block.from_proto(place.block)
            layout = blocks.layout_of(logged.schema, block.splits)
            rows.append(
                [
                    *(logged.keys[done], block.items, is_listed),
                    *(body + place.records_at, layout.record_bytes),
                    *(body + place.pool_at, place.pool_bytes),
                    *(self._layout_number(layout), born_us, self._items + done, self._bytes),
                ]
            )
            done += block.items
            self._bytes += place.pool_bytes + block.items * layout.record_bytes
        edges, checksums = pieces_of(logged.pieces)
        self._blocks.extend(np.array(rows, np.int64))
        if is_listed:
            self._listed.extend(logged.keys)
        self._edges.extend(body + edges.astype(np.int64))
        self._checksums.extend(checksums)
        self._items += done
        self._end = self._file_starts.item(-1) + logged.end

    def forget_before(self, key: int) -> None:
        """The items below this key are gone."""
        self._drop(int(self._blocks.values[1:, FIRST_KEY].searchsorted(key, "right")))

    def first_key_within(self, disk_bytes: int) -> int:
        """The key from which the newest blocks fit this size. The last block always fits."""
        found = self._blocks.values
        if self.disk_bytes <= disk_bytes:
            return 0
        rows = range(len(found) - 1)
        row = bisect.bisect_left(rows, -disk_bytes, key=lambda row: -self._disk_bytes_from(row))
        return int(found[row, FIRST_KEY])

    def for_compacted(self) -> "LogIndex":
        """An empty one, for the records of a new compacted log."""
        return LogIndex(self._file_named, self._read_ranges, self._layout_number)

    def start_from(self, compacted: "LogIndex", key: int) -> None:
        """Puts what `for_compacted` gave in the place of all the records below this key."""
        self._drop(int(self._blocks.values[:, FIRST_KEY].searchsorted(key)))
        old = compacted.view()
        own = self.view()
        # The compacted log gets the addresses and counts just below those that are left.
        address = (own.file_starts.item(0) if own.files else self._end) - compacted._end
        shift = np.zeros(BLOCK_COLUMNS, np.int64)
        shift[[RECORDS, POOL]] = address
        counts = own.blocks[0, [ITEMS, BYTES]] if own.files else [self._items, self._bytes]
        shift[[ITEMS, BYTES]] = np.subtract(counts, [compacted._items, compacted._bytes])
        self._blocks = _Rows(np.concatenate([old.blocks + shift, own.blocks]))
        self._listed = _Rows(np.concatenate([old.listed_keys, own.listed_keys]))
        self._edges = _Rows(np.concatenate([old.edges + address, own.edges]))
        self._checksums = _Rows(np.concatenate([old.checksums, own.checksums]))
        self._files = old.files + own.files
        self._file_starts = np.concatenate([old.file_starts + address, own.file_starts])

    def _disk_bytes_from(self, row: int) -> int:
        found = self._blocks.values
        items = self._items - found.item(row, ITEMS)
        return int(self._end - found.item(row, POOL) + STATE_BYTES * items)

    def _drop(self, count: int) -> None:
        if not count:
            return
        self._blocks.drop(count)
        listed = len(self._listed.values)
        pieces = len(self._edges.values)
        files = len(self._files)
        if len(first := self._blocks.values[:1]):
            listed = int(self._listed.values.searchsorted(first.item(FIRST_KEY)))
            pieces = int(self._edges.values.searchsorted(first.item(POOL), "right")) - 1
            files = int(self._file_starts.searchsorted(first.item(POOL), "right")) - 1
        self._listed.drop(listed)
        self._edges.drop(pieces)
        self._checksums.drop(pieces)
        self._files = self._files[files:]
        self._file_starts = self._file_starts[files:]

"""Reads cold items from the log, by what a LogIndex knew of it at one moment.

An *address* is an offset into the log's files, as if they were joined.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from apex_replay_core import keys
from apex_replay_core.arrays import Array, Bools, Bytes, Ints
from apex_replay_core.codec import kernels
from apex_replay_core.codec.blocks import REFERENCE_BYTES, Block, Layout
from apex_replay_core.errors import InvalidInput
from apex_replay_server.table.kernels import twin
from apex_replay_server.table.store.located import ON_DISK, Located
from apex_replay_server.table.store.piece_checksums import CHECKSUM_BYTES

# A row for each block. ITEMS and BYTES count those of all earlier blocks.
FIRST_KEY, COUNT, IS_LISTED, RECORDS, RECORD_BYTES, POOL, POOL_BYTES, LAYOUT, BORN_US = range(9)
ITEMS, BYTES, BLOCK_COLUMNS = range(9, 12)
# Each item's record takes a page to read, so only so many are read at once.
_RECORDS_AT_ONCE = 1 << 13
# References have 32 bits.
_MAX_POOL_BYTES = 1 << 30


class Unreadable(InvalidInput):
    """Items that were asked for are damaged or missing in the data directory."""

    def __init__(self, path: object, problem: str) -> None:
        super().__init__(
            f"{path} {problem}, so some items cannot be read. Stop the service; `apex-replay "
            "verify` lists all that is wrong, and --salvage keeps what is intact."
        )


@dataclass(frozen=True, eq=False)
class LogFile:
    """A file that may not be removed while anything refers to this."""

    name: str
    path: str  # for errors


# Fills a buffer from some files: for each, the offsets and sizes to read. Raises Unreadable.
ReadRanges = Callable[[Sequence[tuple[str, Ints, Ints]], Bytes], None]


class LogView(NamedTuple):
    """A view never changes, so any thread may use it."""

    blocks: Ints
    listed_keys: Ints  # of the items of all the blocks whose keys have gaps
    edges: Ints  # the addresses at which pieces begin or end
    checksums: Array  # at each edge
    files: tuple[LogFile, ...]
    file_starts: Ints
    read_ranges: ReadRanges

    def locate(self, item_keys: Ints) -> tuple[Ints, Ints, Ints]:
        """Live items' places (as addresses), layout numbers and times of insertion."""
        found = self.blocks[self.blocks[:, FIRST_KEY].searchsorted(item_keys, "right") - 1]
        places = np.empty((len(found), twin.PLACE_COLUMNS), np.int64)
        places[:, twin.SEGMENT] = ON_DISK
        places[:, twin.RECORD] = (
            found[:, RECORDS] + self._rows(found, item_keys) * found[:, RECORD_BYTES]
        )
        places[:, twin.POOL] = found[:, POOL]
        places[:, twin.POOL_BYTES] = found[:, POOL_BYTES]
        return places, found[:, LAYOUT], found[:, BORN_US]

    def read(self, items: Located, with_frames: Bools | bool) -> Located:
        """See `Located.read`."""
        segments = list(items.segments)
        places = items.places.copy()
        is_cold = places[:, twin.SEGMENT] == ON_DISK
        has_frames = np.ones(len(places), bool)
        has_frames &= with_frames
        for number in np.unique(items.layout_numbers[is_cold]).tolist():
            own = np.flatnonzero(is_cold & (items.layout_numbers == number))
            for rows in np.split(own, range(_RECORDS_AT_ONCE, len(own), _RECORDS_AT_ONCE)):
                layout = items.layouts[number]
                pools = places[rows, twin.POOL]
                records = self._records(places[rows, twin.RECORD], layout.record_bytes)
                for count, data in self._with_frames(layout, records, pools, has_frames[rows]):
                    some = rows[:count]
                    rows = rows[count:]
                    places[some] = len(segments), 0, 0, len(data)
                    places[some, twin.RECORD] = np.arange(count) * layout.record_bytes
                    segments.append(data.data)
        return items._replace(segments=tuple(segments), places=places, log=None)

    def whole_block(self, number: int, layout: Layout, item_keys: Ints) -> tuple[Block, Ints]:
        """The block in this row of `blocks`, and the rows that these of its items have in it."""
        found = self.blocks[number : number + 1]
        pool_at, records_at, count = (found.item(column) for column in (POOL, RECORDS, COUNT))
        end = records_at + count * layout.record_bytes
        first, last = self._pieces_at(np.array([pool_at, end - 1])).tolist()
        data = self._read_pieces(np.arange(first, last + 1))[0].data
        start = self.edges[first]
        pool = data[pool_at - start :][: found.item(POOL_BYTES)]
        block = Block(count, data[records_at - start : end - start], pool, layout.splits)
        return block, self._rows(found, item_keys)

    def _rows(self, found: Ints, item_keys: Ints) -> Ints:
        rows: Ints = (item_keys - found[:, FIRST_KEY]) // keys.STEP
        if found[:, IS_LISTED].any():
            place = self.listed_keys.searchsorted
            rows = np.where(
                found[:, IS_LISTED], place(item_keys) - place(found[:, FIRST_KEY]), rows
            )
        return rows

    def _records(self, addresses: Ints, size: int) -> Bytes:
        pieces, which = np.unique(self._pieces_at(addresses), return_inverse=True)
        data, shifts = self._read_pieces(pieces)
        places = np.zeros((len(addresses), twin.PLACE_COLUMNS), np.int64)
        places[:, twin.RECORD] = addresses + shifts[which]
        records = np.empty((len(addresses), size), np.uint8)
        kernels.active.gather([data.data], places, size, 0, records.reshape(-1), data[:0])
        return records

    def _with_frames(
        self, layout: Layout, records: Bytes, pools: Ints, has_frames: Bools
    ) -> Iterator[tuple[int, Bytes]]:
        """Segments that each start with some of the records, and hold the frames they refer to."""
        if not layout.references or not has_frames.any():
            yield len(records), records.reshape(-1)
            return
        at = layout.record_bytes - REFERENCE_BYTES * layout.references
        references = np.ascontiguousarray(records[has_frames, at:]).view(np.uint32)
        addresses = (pools[has_frames, None] + references).reshape(-1)
        pieces, which = np.unique(self._pieces_at(addresses), return_inverse=True)
        size = records.size + (self.edges[pieces + 1] - self.edges[pieces]).sum()
        if size > _MAX_POOL_BYTES and (half := len(records) // 2):
            for some in slice(half), slice(half, None):
                yield from self._with_frames(layout, records[some], pools[some], has_frames[some])
            return
        data, shifts = self._read_pieces(pieces, before=records.size)
        moved = (addresses + shifts[which]).astype(np.uint32).reshape(references.shape)
        records[has_frames, at:] = moved.view(np.uint8)
        data[: records.size] = records.reshape(-1)
        yield len(records), data

    def _pieces_at(self, addresses: Ints) -> Ints:
        return self.edges[1:-1].searchsorted(addresses, "right")

    def _read_pieces(self, pieces: Ints, before: int = 0) -> tuple[Bytes, Ints]:
        """Reads and checks rising pieces, into a new buffer that has so many bytes before them.

        Also gives what to add to an address in each piece, to get its offset in the buffer.
        """
        starts, stops = self.edges[pieces], self.edges[pieces + 1]
        offsets = np.append(0, (stops - starts).cumsum())
        data = np.empty(before + offsets[-1], np.uint8)
        # Neighbours are read as one. The pieces of two records are never neighbours.
        firsts = np.flatnonzero(np.diff(pieces, prepend=-2) > 1)
        sizes = np.diff(offsets[firsts], append=offsets[-1])
        self.read_ranges(self._by_file(starts[firsts], sizes), data[before:])
        self._check(pieces, data[before:], offsets)
        return data, before + offsets[:-1] - starts

    def _by_file(self, addresses: Ints, sizes: Ints) -> list[tuple[str, Ints, Ints]]:
        bounds = np.append(addresses.searchsorted(self.file_starts), len(addresses))
        return [
            (self.files[file].name, addresses[own] - self.file_starts[file], sizes[own])
            for file in np.flatnonzero(np.diff(bounds)).tolist()
            for own in [slice(bounds[file], bounds[file + 1])]
        ]

    def _check(self, pieces: Ints, data: Bytes, offsets: Ints) -> None:
        """Checks all the pieces with one call of crc32, since each call must win the GIL back.

        To flip bits of a running CRC is the same as to flip them in the next four bytes. So that
        leads from the checksum at the end of each piece to the one at the start of the next.
        """
        before, after = self.checksums[pieces], self.checksums[pieces + 1]
        at = (offsets[1:-1, None] + np.arange(CHECKSUM_BYTES)).reshape(-1)
        flips = (after[:-1] ^ before[1:]).view(np.uint8)
        data[at] ^= flips
        is_sound = crc32(data.data, before.item(0)) == after[-1]
        data[at] ^= flips
        for row, (start, stop) in enumerate(() if is_sound else itertools.pairwise(offsets)):
            if crc32(data.data[start:stop], before.item(row)) != after[row]:
                address = self.edges[pieces[row]]
                file = int(self.file_starts.searchsorted(address, "right")) - 1
                problem = f"fails its checksum at byte {address - self.file_starts[file]:,}"
                raise Unreadable(self.files[file].path, problem)

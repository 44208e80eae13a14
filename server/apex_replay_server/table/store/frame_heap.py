"""The memory of a large writable field: a cell for each item, which holds its value as a raw frame.

A cell is named by its frame's place: its segment << SEGMENT_SHIFT | its offset. So the kernels that
gather and decode a block's frames read cells too, and a value is copied once on its way out.

Readers copy values after the table has gone on, perhaps in another thread. So a reader gets a `Pin`
with its places, and a cell that a living pin has is neither overwritten nor given to another item.
"""

import itertools
import weakref
from collections.abc import Iterator
from mmap import mmap

import numpy as np

from apex_replay_core import copying
from apex_replay_core.arrays import Bools, Bytes, Ints
from apex_replay_core.codec.kernels.twin import HEADER, KIND_SHIFT, RAW, SEGMENT_SHIFT
from apex_replay_server.table.store import pages

_CACHE_LINE_BYTES = 64
# From this size, a value starts on a cache line, and is worth a call of its own to copy it.
_LARGE_BYTES = 2048
# A new segment is this part of the heap, within these sizes. Its free cells count against the
# budget, and to give it back takes a copy of the others.
_SEGMENTS_IN_HEAP = 16
_MIN_SEGMENT_BYTES = 128 << 10
_MAX_SEGMENT_BYTES = 64 << 20
_ROWS_AT_ONCE = 32  # so that two threads get about equal work
_OFFSET_MASK = (1 << SEGMENT_SHIFT) - 1


class Pin(bytearray):
    """Keeps some cells as they are for as long as it lives.

    It is an empty buffer, so it travels among a reader's segments, and lives as long as they do.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, places: Ints) -> None:
        super().__init__()
        self._places = places
        self._is_sorted = False

    def holds(self, places: Ints) -> Bools:
        """Only the table's thread calls it."""
        if not self._is_sorted:
            self._places = np.sort(self._places)
            self._is_sorted = True
        found: Bools = self._places.take(self._places.searchsorted(places), mode="clip") == places
        return found


class FreeList:
    """A stack of numbers, so that the memory which was used last is used next."""

    def __init__(self) -> None:
        self._room = np.zeros(0, np.int64)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def push(self, numbers: Ints) -> None:
        stop = self._count + len(numbers)
        if stop > len(self._room):
            self._room = np.concatenate([self._room[: self._count], np.empty(stop, np.int64)])
        self._room[self._count : stop] = numbers[::-1]
        self._count = stop

    def pop(self, count: int) -> Ints:
        assert count <= self._count
        self._count -= count
        return self._room[self._count : self._count + count][::-1].copy()

    def keep_below(self, stop: int) -> None:
        free = self._room[: self._count]
        self._room = free[free < stop]
        self._count = len(self._room)


class FrameHeap:
    """Owns the segments, and knows which of their cells are free. It has no lock.

    A pin may die in any thread.
    """

    def __init__(self, value_bytes: int) -> None:
        self.segments: tuple[mmap, ...] = ()
        self.freed_count = 0  # of segments
        self._value_bytes = value_bytes
        alignment = _CACHE_LINE_BYTES if value_bytes >= _LARGE_BYTES else 4
        self.cell_bytes = -(-(HEADER.size + value_bytes) // alignment) * alignment
        self._header = np.frombuffer(
            HEADER.pack(RAW << KIND_SHIFT | value_bytes, value_bytes, 0), np.uint8
        )
        self._headers: list[Bytes] = []  # for each segment, a row for each cell
        self._values: list[Bytes] = []  # likewise
        self._free = FreeList()
        self._pins: set[weakref.ref[Pin]] = set()
        self._retired: dict[weakref.ref[Pin], list[Ints]] = {}  # cells that only a reader has

    @property
    def free_bytes(self) -> int:
        return len(self._free) * self.cell_bytes

    def count_retired_bytes(self) -> int:
        """Of the old values that only readers still have."""
        self._reclaim()
        return sum(len(own) for each in self._retired.values() for own in each) * self.cell_bytes

    def pin(self, places: Ints) -> Pin:
        """`places` must not change afterwards."""
        pin = Pin(places)
        if len(places):
            # The callback runs no Python code, in which Ctrl-C would be lost.
            self._pins.add(weakref.ref(pin, self._pins.discard))
        return pin

    def are_pinned(self, places: Ints) -> Bools:
        found = np.zeros(len(places), np.bool_)
        for pin in self._living_pins():
            found |= pin.holds(places)
        return found

    def reserve(self, count: int) -> None:
        """Sees to it that `take` will need no more memory for so many cells."""
        self._reclaim()
        while len(self._free) < count:
            self._add_segment()

    def take(self, count: int) -> Ints:
        self.reserve(count)
        return self._labelled(self._free.pop(count))

    def release(self, places: Ints) -> None:
        """No item has these cells any longer. Each becomes free once no pin has it."""
        for pin in self._living_pins():
            if (is_pinned := pin.holds(places)).any():
                self._retired.setdefault(weakref.ref(pin), []).append(places[is_pinned])
                places = places[~is_pinned]
                if not len(places):
                    break
        self._free.push(places)

    def write(self, places: Ints, values: Bytes, rows: Ints) -> None:
        """Copies values[rows[i]] to the cell at places[i]. No pin may have those."""
        if self._value_bytes < _LARGE_BYTES or not len(rows):
            for segment, own, cells in self._by_segment(places):
                self._values[segment][cells] = values[rows[own]]
            return
        # A slice of `values` is a view, whereas an array of rows would be a second copy.
        segments = places >> SEGMENT_SHIFT
        cells = (places & _OFFSET_MASK) // self.cell_bytes
        is_edge = (rows[1:] != rows[:-1] + 1) | (segments[1:] != segments[:-1])
        is_edge[_ROWS_AT_ONCE - 1 :: _ROWS_AT_ONCE] = True
        starts = [0, *(is_edge.nonzero()[0] + 1).tolist()]
        copies = [
            (self._values[segments.item(start)], cells[start:stop], rows.item(start))
            for start, stop in itertools.pairwise([*starts, len(rows)])
        ]

        def copy(part: slice) -> None:
            for target, own, first in copies[part]:
                target[own] = values[first : first + len(own)]

        copying.in_parts(copy, len(copies), len(rows) * self._value_bytes)

    def first_spare(self, kept_bytes: int) -> int | None:
        """The place from which the last segments could go, leaving so many bytes of free cells."""
        self._reclaim()
        # Retired cells in those segments need no new ones, so this errs on the side of keeping.
        spare = (self.free_bytes - kept_bytes) // self.cell_bytes
        count = len(self.segments)
        while count and len(self._values[count - 1]) <= spare:
            count -= 1
            spare -= len(self._values[count])
        return count << SEGMENT_SHIFT if count < len(self.segments) else None

    def drop_from(self, first_spare: int, places: Ints) -> Ints:
        """Gives back those segments. `places` are their cells in use; it returns their new ones."""
        self._free.keep_below(first_spare)
        for retired in self._retired.values():
            retired[:] = [own[own < first_spare] for own in retired]
        new_places = self._labelled(self._free.pop(len(places)))
        for segment, own, cells in self._by_segment(places):
            self.write(new_places[own], self._values[segment], cells)
        count = first_spare >> SEGMENT_SHIFT
        self.freed_count += len(self.segments) - count
        self.segments = self.segments[:count]
        del self._headers[count:]
        del self._values[count:]
        return new_places

    def _labelled(self, places: Ints) -> Ints:
        """Cells get their headers only when they are taken, so that unused ones take no memory."""
        for segment, _, cells in self._by_segment(places):
            self._headers[segment][cells] = self._header
        return places

    def _by_segment(self, places: Ints) -> Iterator[tuple[int, Bools, Ints]]:
        """Each segment that has some of these places, which those are, and their rows there."""
        segments = places >> SEGMENT_SHIFT
        cells = (places & _OFFSET_MASK) // self.cell_bytes
        for segment in set(segments.tolist()):
            is_here = segments == segment
            yield segment, is_here, cells[is_here]

    def _living_pins(self) -> list[Pin]:
        return [pin for reference in self._pins.copy() if (pin := reference()) is not None]

    def _reclaim(self) -> None:
        """Releases again the retired cells whose pin has died, since another may have them too."""
        for dead in [pin for pin in self._retired if pin() is None]:
            self.release(np.concatenate(self._retired.pop(dead)))

    def _add_segment(self) -> None:
        wanted = sum(map(len, self.segments)) // _SEGMENTS_IN_HEAP
        size = max(min(wanted, _MAX_SEGMENT_BYTES), _MIN_SEGMENT_BYTES)
        size = max(size, _CACHE_LINE_BYTES + self.cell_bytes)
        segment = pages.allocate(size, huge_pages=size >= pages.HUGE_PAGE_BYTES)
        first = _CACHE_LINE_BYTES - HEADER.size  # which is less than a cell
        count = (len(segment) - first) // self.cell_bytes
        cells = np.frombuffer(segment, np.uint8, count * self.cell_bytes, first).reshape(count, -1)
        start = len(self.segments) << SEGMENT_SHIFT | first
        self.segments += (segment,)
        self._headers.append(cells[:, : HEADER.size])
        self._values.append(cells[:, HEADER.size : HEADER.size + self._value_bytes])
        self._free.push(start + self.cell_bytes * np.arange(count))

"""The three ways to hold a writable field by slot: small values, large ones, and variable ones.

Each column's `read` gives what a `Written` needs to keep the values of that moment. Small values
are copied, large ones are pinned, and variable ones are `bytes`, which never change.
"""

import sys
from typing import Protocol

import numpy as np

from apex_replay_core.arrays import Array, Ints, typed_rows
from apex_replay_core.codec.field_values import as_byte_rows
from apex_replay_core.codec.nest import Field
from apex_replay_core.codec.values import Segment, cell_sizes
from apex_replay_server.table.index import Index
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.store.frame_heap import FrameHeap, FreeList
from apex_replay_server.table.store.written import is_framed

_NUMBER_BYTES = 8  # of a place or a handle
# What a variable value takes beside its bytes: its object, malloc's part, and a pointer to it.
_CELL_BYTES = sys.getsizeof(b"") + 24
# Free cells are kept for later inserts, up to this part of the others or else this size.
_MOST_FREE = 1 / 4
_ALWAYS_KEPT_BYTES = 8 << 20


class FieldColumn(Protocol):
    """Slots must be distinct, but for `read`. No column has a lock."""

    by_slot: SlotColumn  # its owner keeps this in step with the index

    @property
    def size_bytes(self) -> int:
        """What counts against max_bytes."""

    def read(self, slots: Ints) -> tuple[Array, tuple[Segment, ...]]: ...

    def add(self, slots: Ints, values: Array) -> None:
        """For new items."""

    def write(self, slots: Ints, values: Array, rows: Ints) -> None:
        """Slot slots[i] gets values[rows[i]]."""

    def drop(self, slots: Ints) -> None: ...


def column_for(field: Field, index: Index) -> FieldColumn:
    if field.variable:
        return VariableColumn(field, index)
    return LargeColumn(field, index) if is_framed(field) else SmallColumn(field, index)


class SmallColumn:
    """The values lie in their slots."""

    def __init__(self, field: Field, index: Index) -> None:
        self._field = field
        self._index = index
        self._opaque = np.dtype((np.void, field.size_bytes))
        self.by_slot = SlotColumn(index, self._opaque)

    @property
    def size_bytes(self) -> int:
        return len(self._index.span) * self._opaque.itemsize

    def read(self, slots: Ints) -> tuple[Array, tuple[Segment, ...]]:
        values = self.by_slot.get(slots)[:, None]
        return typed_rows(values, self._field.dtype, self._field.shape), ()

    def add(self, slots: Ints, values: Array) -> None:
        self.by_slot.set(slots, as_byte_rows(values).view(self._opaque)[:, 0])

    def write(self, slots: Ints, values: Array, rows: Ints) -> None:
        self.add(slots, values[rows])

    def drop(self, slots: Ints) -> None:
        pass


class LargeColumn:
    """A slot has the place of its value in a heap, so no value moves when its item does."""

    def __init__(self, field: Field, index: Index) -> None:
        self.heap = FrameHeap(field.size_bytes)
        self.by_slot = SlotColumn(index, np.int64)
        self._index = index

    @property
    def size_bytes(self) -> int:
        index = self._index
        return len(index) * self.heap.cell_bytes + len(index.span) * _NUMBER_BYTES

    def read(self, slots: Ints) -> tuple[Array, tuple[Segment, ...]]:
        places = self.by_slot.get(slots)
        return places[:, None], (*self.heap.segments, self.heap.pin(places))

    def add(self, slots: Ints, values: Array) -> None:
        places = self.heap.take(len(slots))
        self.heap.write(places, as_byte_rows(values), np.arange(len(slots)))
        self.by_slot.set(slots, places)

    def reserve_for_write(self, slots: Ints) -> None:
        is_pinned = self.heap.are_pinned(self.by_slot.get(slots))
        self.heap.reserve(int(np.count_nonzero(is_pinned)))

    def write(self, slots: Ints, values: Array, rows: Ints) -> None:
        """In place, but for the cells that a reader has pinned."""
        places = self.by_slot.get(slots)
        is_pinned = self.heap.are_pinned(places)
        if len(pinned := places[is_pinned]):
            places[is_pinned] = self.heap.take(len(pinned))
            self.by_slot.set(slots, places)
            self.heap.release(pinned)
        self.heap.write(places, as_byte_rows(values), rows)

    def drop(self, slots: Ints) -> None:
        self.heap.release(self.by_slot.get(slots))

    def shrink(self, keeps_spares: bool) -> None:
        """Gives back memory if much of it is free. That takes a look at every slot."""
        most_bytes = 0
        if keeps_spares:
            most_bytes = max(int(_MOST_FREE * self.size_bytes), _ALWAYS_KEPT_BYTES)
        if self.heap.first_spare(most_bytes) is None:
            return
        first_spare = self.heap.first_spare(most_bytes // 2)
        assert first_spare is not None
        slots = self._index.slots_of(self._index.live_among(self._index.span))
        slots = slots[self.by_slot.get(slots) >= first_spare]
        self.by_slot.set(slots, self.heap.drop_from(first_spare, self.by_slot.get(slots)))


class VariableColumn:
    """A slot has the number of a row of cells, since mapped memory cannot hold Python objects."""

    def __init__(self, field: Field, index: Index) -> None:
        self.by_slot = SlotColumn(index, np.int64)
        self._index = index
        self._cells = np.empty((0, *field.shape), object)
        self._free = FreeList()
        self._value_bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._value_bytes + len(self._index.span) * _NUMBER_BYTES

    def read(self, slots: Ints) -> tuple[Array, tuple[Segment, ...]]:
        return self._cells[self.by_slot.get(slots)], ()

    def add(self, slots: Ints, values: Array) -> None:
        if len(self._free) < len(slots):
            count = len(self._cells)
            more = np.empty((count // 2 + len(slots), *self._cells.shape[1:]), object)
            self._cells = np.concatenate([self._cells, more])
            self._free.push(np.arange(count, len(self._cells)))
        handles = self._free.pop(len(slots))
        self._cells[handles] = values
        self._value_bytes += _memory_of(values)
        self.by_slot.set(slots, handles)

    def write(self, slots: Ints, values: Array, rows: Ints) -> None:
        self.drop(slots)
        self.add(slots, values[rows])

    def drop(self, slots: Ints) -> None:
        handles = self.by_slot.get(slots)
        self._value_bytes -= _memory_of(self._cells[handles])
        self._cells[handles] = None
        self._free.push(handles)


def _memory_of(cells: Array) -> int:
    return int(cell_sizes(cells).sum()) + _CELL_BYTES * cells.size

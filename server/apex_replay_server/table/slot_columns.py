"""Columns: a value for each slot, which may change while the item stays.

A table's `Parts` keeps each of its columns in step with the index, so a new column needs no code
for compaction or growth. Priorities are the one column that is kept elsewhere: they are leaves of
each view's tree, where one kernel sets them with the masses, and the root has their maximum.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from apex_replay_core.arrays import Array, Ints
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.pages import SparseArray


class SlotColumn:
    """It takes memory only for the slots in use. A slot's value is undefined until it is set."""

    def __init__(self, index: Index, dtype: DTypeLike) -> None:
        self._index = index
        self._array = SparseArray(index.slot_count, dtype)

    def get(self, slots: Ints) -> Array:
        return self._array.values.take(slots)

    def set(self, slots: Ints, values: Array | float) -> None:
        self._array.values[slots] = values

    def count_up(self, slots: Ints) -> None:
        """Adds 1 for each time that a slot is given."""
        values = self._array.values
        np.add.at(values, slots, values.dtype.type(1))

    def count_down(self, slots: Ints) -> None:
        values = self._array.values
        np.subtract.at(values, slots, values.dtype.type(1))

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap their old ones."""
        self.set(new_slots, self.get(slots))

    def resize(self, old_slots: Sequence[range]) -> None:
        """The index has grown. `old_slots` are those that its span had."""
        index = self._index
        self._array.resize(index.slot_count, old_slots, index.slot_runs(index.span))

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        self._array.keep_only(self._index.slot_runs(self._index.span))

"""Each slot's key, for a table whose keys jump so often that a search among the jumps is slow.

That happens where items leave from anywhere: after a compaction, nearly every item starts a jump.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.keys import STEP
from apex_replay_server.table.store.pages import SparseArray

KEY_ITEM_BYTES = 8
_MOST_HINTS = 1 << 19  # many times the items that learners have drawn and not yet updated
_STEP_BITS = STEP.bit_length() - 1


class KeyColumn:
    """Owns the keys by slot, and hints of where the keys that were last read lie. It has no lock.

    A deleted item's slot keeps its key. Any other slot with no item has 0.
    """

    def __init__(self, slot_count: int) -> None:
        self._keys = SparseArray(slot_count, np.int64)
        self._hints = np.zeros(min(_MOST_HINTS, 1 << (slot_count // 4).bit_length()), np.uint32)

    def at(self, slots: Ints) -> Ints:
        return self._keys.values.take(slots)

    def note_read(self, slots: Ints, keys: Ints) -> None:
        """These keys are likely to come back, in an update."""
        self._hints[self._hint_of(keys)] = slots

    def guess_slots(self, keys: Ints) -> tuple[Ints, Bools]:
        """A slot for each key, and whether that is wrong."""
        slots = self._hints.take(self._hint_of(keys)).astype(np.int64)
        return slots, (self.at(slots) != keys) | (keys == 0)

    def set(self, slots: Ints | slice, keys: Ints | int) -> None:
        self._keys.values[slots] = keys

    def resize(self, slot_count: int, old: Sequence[range], new: Sequence[range]) -> None:
        self._keys.resize(slot_count, old, new)

    def release_memory(self, used: Sequence[range]) -> None:
        self._keys.keep_only(used)

    def _hint_of(self, keys: Ints) -> Ints:
        return (keys >> _STEP_BITS) & (len(self._hints) - 1)

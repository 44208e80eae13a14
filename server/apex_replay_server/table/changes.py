"""What has happened to a table's items since they were inserted, for whatever stores the table.

A *stored column* has a value for each item that may change: a writable field, the count of uses, or
whether a step ends its episode (stored_columns.py). Each change gives its item a *stamp* for that
column, which is the present time of a clock. A save or a snapshot takes a *mark*, and so moves the
clock on. The next one then needs only the values whose stamps are at or above that mark.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Ints
from apex_replay_server.table.index import Index
from apex_replay_server.table.late_ends import LateEnds
from apex_replay_server.table.slot_columns import SlotColumn

USES = "uses"
ENDS = "ends"
FIRST_STAMP = 1  # an item whose value has never changed has the stamp 0
STAMP_BYTES = 4
# Changes to these columns are in the log before their call is answered. Others wait for a save.
_LOGGED = (USES, ENDS)


def field_column(field: int) -> str:
    """The name of the column of a writable field, by its number in the schema."""
    return f"field {field}"


class Unlogged(NamedTuple):
    """Keys that the log must be told of. They may repeat."""

    removed: list[Ints]
    changed: dict[str, list[Ints]]  # by column


class Changes:
    """Owns the stamps, and the changes that wait for the log. The table's thread uses it."""

    def __init__(self, index: Index, slot_columns: dict[str, SlotColumn]) -> None:
        """It puts the stamps among `slot_columns`, so that they follow their items."""
        self.has_log = False  # set by the journal. Without one, nothing waits for a log.
        self.clock = FIRST_STAMP
        self.last_stamp = 0
        self.stamps: dict[str, SlotColumn] = {}  # of the columns that have ever changed
        self.late_ends = LateEnds()
        self._index = index
        self._slot_columns = slot_columns
        self._unlogged = Unlogged([], {})

    def note(self, column: str, slots: Ints) -> None:
        """Call it after these live items' values have changed, but not for an insert's values."""
        self.stamp(column, slots, self.clock)
        if self.has_log and column in _LOGGED and len(slots):
            self._unlogged.changed.setdefault(column, []).append(self._index.items_at(slots)[1])

    def note_written(self, slots: Ints, fields: tuple[int, ...]) -> None:
        for field in fields:
            self.note(field_column(field), slots)

    def note_ended(self, item_keys: Ints) -> None:
        """These live steps have just become the last of their episodes."""
        index = self._index
        self.late_ends.add(item_keys, index.next_key - keys.STEP, index.first_key)
        self.note(ENDS, index.live_slots(item_keys)[0])

    def note_removed(self, item_keys: Ints) -> None:
        """These items leave from anywhere in the table, and no call of Delete has logged that."""
        if self.has_log and len(item_keys):
            self._unlogged.removed.append(item_keys)

    def note_new(self, slots: Ints) -> None:
        for stamps in self.stamps.values():
            stamps.set(slots, 0)

    def stamp(self, column: str, slots: Ints, stamp: int) -> None:
        if column not in self.stamps:
            self.stamps[column] = SlotColumn(self._index, np.uint32)
            self._slot_columns[_stamps_name(column)] = self.stamps[column]
        self.stamps[column].set(slots, stamp)
        self.last_stamp = max(self.last_stamp, stamp)

    def mark(self) -> int:
        """Returns a time that is above every stamp so far, and at or below every later one."""
        self.clock += 1
        return self.clock

    def forget(self, column: str) -> None:
        """The table no longer has this column."""
        self.stamps.pop(column, None)
        self._slot_columns.pop(_stamps_name(column), None)
        self._unlogged.changed.pop(column, None)

    def clear(self) -> None:
        """The clock goes on, since earlier marks are still compared with it."""
        for column in list(self.stamps):
            self.forget(column)
        self.late_ends = LateEnds()
        self._unlogged = Unlogged([], {})

    @property
    def has_unlogged(self) -> bool:
        return bool(self._unlogged.removed or self._unlogged.changed)

    def take_unlogged(self) -> Unlogged:
        taken = self._unlogged
        self._unlogged = Unlogged([], {})
        return taken

    def put_back(self, taken: Unlogged) -> None:
        """For what the log could not take. Repeats are dropped, so a full disk piles none up."""
        unlogged = self._unlogged
        if taken.removed:
            unlogged.removed.append(distinct_keys(taken.removed))
        for column, item_keys in taken.changed.items():
            unlogged.changed.setdefault(column, []).append(distinct_keys(item_keys))


def distinct_keys(item_keys: list[Ints]) -> Ints:
    return np.unique(np.concatenate(item_keys))


def _stamps_name(column: str) -> str:
    return f"stamps of {column}"

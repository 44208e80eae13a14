"""How far a reader has got, for the draws whose order matters: fresh_first and max_uses. No I/O.

Each batch carries the Place after it. A reader keeps two: that of the last batch that its user has
had, and that of the last one that is ready. To give those up, it goes back to the first.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from apex_replay._table_view import ShardView, TableView
from apex_replay._values.convert import shown
from apex_replay_core.errors import InvalidInput

Mark = tuple[int, ...]  # see Arrivals in replay.proto
MARK_LENGTH = 3


class ShardName(NamedTuple):
    """It outlasts a restart, as keys do, and not a reshard, which gives every item a new key."""

    table: str
    shards: int
    position: int

    @classmethod
    def of(cls, view: TableView[Any], shard: ShardView) -> "ShardName":
        return cls(view.table, len(view.shards), shard.index)


class Served(NamedTuple):
    """How far one shard's arrivals have been served."""

    mark: Mark  # empty until the shard has said which mark it has for the time
    time_us: int  # by the shards' clocks, for a shard that cannot use the mark


NOT_BEGUN = Served((), 0)
Marks = Mapping[ShardName, Served]


def start_us(marks: Marks, name: ShardName) -> int | None:
    """From when a shard is served if it cannot use its mark. None stands for now.

    After a reshard, that is the latest time that any of the old shards had reached. A lone shard
    keeps only the mean time of items that it merges, so by its times some could come twice.
    """
    if name.shards == 1:
        return None
    if name in marks and not marks[name].mark:
        return marks[name].time_us
    others = (other for other in marks if other.table == name.table and other.shards > 1)
    return max((marks[other].time_us for other in others), default=None)


class Place(NamedTuple):
    """It never changes, so a thread may read it with no lock."""

    rows: Mapping[ShardView, int]  # that each shard has given, in requests that held uses
    marks: Marks

    def with_marks(self, new: Marks) -> "Place":
        """It forgets the marks from before a reshard."""
        counts = {name.table: name.shards for name in new}
        marks = {
            name: served
            for name, served in self.marks.items()
            if name.shards == counts.get(name.table, name.shards)
        }
        return Place(self.rows, {**marks, **new})

    def with_more_rows(self, rows: Iterable[tuple[ShardView, int]]) -> "Place":
        sums = {shard: self.rows.get(shard, 0) + count for shard, count in rows}
        return Place({**self.rows, **sums}, self.marks)


START = Place({}, {})


def marks_state(marks: Marks) -> list[list[Any]]:
    return [[*name, served.time_us, *served.mark] for name, served in sorted(marks.items())]


def marks_from(state: Any) -> Marks:
    if not (isinstance(state, (list, tuple)) and all(map(_is_stored_mark, state))):
        raise InvalidInput(
            f"state['fresh'] is {shown(state)}, which is not as state_dict() made it"
        )
    return {
        ShardName(table, shards, index): Served(tuple(mark), time_us)
        for table, shards, index, time_us, *mark in state
    }


def _is_stored_mark(entry: Any) -> bool:
    before_mark = len(ShardName._fields) + 1
    if not isinstance(entry, (list, tuple)) or len(entry) - before_mark not in (0, MARK_LENGTH):
        return False
    table, *numbers = entry
    return isinstance(table, str) and all(type(n) is int and 0 <= n < 2**63 for n in numbers)

"""Evictors: the rules for which items leave a table that has too many.

The capacity, max_bytes and the shard's budget each say only how many items must go. They all end in
`Parts.evict`, which asks the table's evictor which ones. A new rule is a class in this file, which
`Table._new_evictor` picks.

The log records the first live key, which covers victims at the old end. Any others leave holes, as
deleted items do. Their keys must be logged as a deletion, or a restart would bring them back; and
their bytes stay until the shard calls `Table.compact`.
"""

from typing import Protocol

from apex_replay_core.arrays import Ints
from apex_replay_server.table.views import View


class Evictor(Protocol):
    def victims(self, items: View, count: int) -> range | Ints:
        """The numbers of the `count` items that leave next. The table has at least so many.

        A range must begin at the oldest item, and costs the least to remove. An array must rise,
        and may name any live items.
        """


class Oldest:
    def victims(self, items: View, count: int) -> range:
        return items.index.oldest(count)

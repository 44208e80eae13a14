"""What a reader's tables can give, as their shards last said, and what they lack. No I/O."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from apex_replay._table_view import ShardView, TableView
from apex_replay_core import filters, limits, windows
from apex_replay_core.arrays import Ints
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._sampling.reader import Spec

_REMEMBERED_COUNTS = 4096
# Under max_uses, draws change the masses. These are heard again once such a part of the items may
# have left, so one round takes no more, unless one batch does.
_SMALL_PART = 0.01
_NOTHING = pb.Stats()


class TableShards(NamedTuple):
    """A table, and those of its shards that a round asks."""

    view: TableView[Any]
    shards: Sequence[ShardView]


class Memory(NamedTuple):
    """Tables whose items are drawn by one distribution."""

    tables: list[TableShards]
    columns: slice  # where their shards are among a round's
    share: float  # of each batch

    @property
    def min_size(self) -> int:
        return max(table.view.settings.min_size for table in self.tables)

    @property
    def shards(self) -> list[ShardView]:
        return [shard for table in self.tables for shard in table.shards]

    @property
    def has_use_limit(self) -> bool:
        return any(table.view.settings.max_uses for table in self.tables)

    def most_rows(self, spec: "Spec") -> int:
        """The most items that one batch takes from this memory."""
        return math.ceil(self.share * spec.batch_size - 1e-9)

    def is_distinct(self, spec: "Spec") -> bool:
        """Whether no item may be in a batch twice."""
        return not spec.replace or all(_never_repeats(*table) for table in self.tables)


class Supply:
    """Owns what the shards last said of the items that pass a filter, or have a window.

    Threads use it with no lock, since each change is atomic.
    """

    def __init__(self) -> None:
        self._eligible: dict[tuple[ShardView, Hashable], pb.Stats] = {}

    def note(self, shard: ShardView, spec: "Spec", head: pb.SampleResponse) -> None:
        """Takes an answer that has `eligible`."""
        if (subset := _subset(spec)) is None:
            return
        if len(self._eligible) >= _REMEMBERED_COUNTS:
            self._eligible = {}
        stats = head.eligible
        if len(head.uses) // 8 > _SMALL_PART * stats.size:  # and those totals are from before
            self._eligible.pop((shard, subset), None)
        else:  # a copy, since a part of a message keeps all of it in memory
            copy = pb.Stats(size=stats.size, mass=stats.mass, uses_left=stats.uses_left)
            self._eligible[shard, subset] = copy

    def has_heard(self, shards: Sequence[ShardView], spec: "Spec") -> bool:
        subset = _subset(spec)
        return subset is None or all(
            (shard, subset) in self._eligible or shard.stats.is_read_stalled for shard in shards
        )

    def drawable(self, shard: ShardView, spec: "Spec") -> pb.Stats:
        """The size and masses of the items that this shard would draw among."""
        if shard.stats.is_read_stalled:
            return _NOTHING
        if (subset := _subset(spec)) is None:
            return shard.stats
        return self._eligible.get((shard, subset), _NOTHING)

    def room(self, memory: Memory, spec: "Spec") -> Ints:
        """The most rows of one batch that each of the memory's shards can give."""
        is_distinct = memory.is_distinct(spec)
        found = []
        for view, shards in memory.tables:
            for shard in shards:
                stats = self.drawable(shard, spec)
                if is_distinct or not stats.size:
                    found.append(stats.size)
                elif view.settings.max_uses:
                    found.append(max(stats.uses_left, stats.size))
                else:
                    found.append(limits.REQUEST_ITEMS)
        return np.array(found, np.int64)

    def is_short(self, memory: Memory, spec: "Spec") -> bool:
        """Whether the memory has too few of the right items for its part of a batch."""
        if memory.has_use_limit:
            return int(self.room(memory, spec).sum()) < memory.most_rows(spec)
        needed = memory.most_rows(spec) if memory.is_distinct(spec) else 1
        return self._drawable_items(memory, spec) < needed

    def batches_under_use_limit(self, memory: Memory, spec: "Spec") -> int:
        """The most that one round should take."""
        return max(int(_SMALL_PART * self._drawable_items(memory, spec)) // spec.batch_size, 1)

    def is_drained_fast(self, memory: Memory, spec: "Spec") -> bool:
        """Whether one batch may use up so many items that the shards' shares change within it."""
        are_all_limited = all(table.view.settings.max_uses for table in memory.tables)
        small_part = _SMALL_PART * self._drawable_items(memory, spec)
        return are_all_limited and memory.most_rows(spec) > small_part

    def shortage(self, memory: Memory, spec: "Spec") -> str:
        """What this memory must do before it can give its part of a batch; or "" if it can now."""
        views = [table.view for table in memory.tables]
        shards = memory.shards
        distinct = memory.most_rows(spec) if memory.is_distinct(spec) else 1
        min_size = max(memory.min_size, 1)
        size = sum(shard.stats.size for shard in shards)
        if size < max(min_size, distinct):
            limit = "its min_size" if min_size >= distinct else "the batch_size"
            need = f"reach {limit} of {max(min_size, distinct):,} items; it has {size:,}"
        elif any(view.waits_for_same_options() for view in views):
            need = "have the same options on all its shards"
        elif not self.is_short(memory, spec):
            return ""
        elif stalled := next((shard for shard in shards if shard.stats.is_read_stalled), None):
            need = f"be readable; shard {stalled.index} {stalled.stats.disk_problem}"
        else:
            need = self._lack(memory, spec, distinct, size)
        down = 0 if views[0].is_queue else len(views[0].shards) - len(memory.tables[0].shards)
        absent = f", not counting {down} shards that are down" if down else ""
        return f"table {' with '.join(repr(view.table) for view in views)} to {need}{absent}"

    def _lack(self, memory: Memory, spec: "Spec", distinct: int, size: int) -> str:
        found = self._drawable_items(memory, spec)
        kind = _kind_of_item(spec, distinct if found < distinct else 0)
        if found >= distinct:
            return (
                f"allow {memory.most_rows(spec):,} more draws under its max_uses; its {found:,} "
                f"{kind} allow {self.room(memory, spec).sum():,}"
            )
        among = "steps" if spec.window else "items"
        return f"hold {kind}; it has {found:,} among its {size:,} {among}"

    def _drawable_items(self, memory: Memory, spec: "Spec") -> int:
        return sum(self.drawable(shard, spec).size for shard in memory.shards)


def _never_repeats(view: TableView[Any], shards: Sequence[ShardView]) -> bool:
    is_ordered = bool(shards) and shards[0].stats.is_ordered
    return is_ordered or view.is_queue or view.settings.max_uses == 1


def _subset(spec: "Spec") -> Hashable | None:
    """None if every item may be drawn. It is equal for Specs that draw among the same ones."""
    if spec.window is None:
        return spec.where
    selection = windows.selection(spec.window)
    return spec.where if selection is None else (selection, spec.where)


def _kind_of_item(spec: "Spec", count: int) -> str:
    """As in "4 items where task == 3". A count of 0 leaves the number out."""
    window = spec.window
    if isinstance(window, windows.Episode):
        noun = "whole, finished episode"
        detail = f" of at most {window.max_length:,} steps"
    elif shape := windows.whole_shape(window):
        noun = "whole window"
        detail = f" of {sum(shape) + 1:,} steps of one episode (whole=False would pad shorter ones)"
    else:
        noun = "step" if window else "item"
        detail = ""
    if spec.where:
        detail += f" where {filters.describe(spec.where)}"
    if count == 1:
        return f"{'an' if noun == 'item' else 'a'} {noun}{detail}"
    return f"{count:,} {noun}s{detail}" if count else f"{noun}s{detail}"

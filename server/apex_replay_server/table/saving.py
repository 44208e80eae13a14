"""A table's contents on their way to a disk, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import names
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table.budget import TOLERANCE
from apex_replay_server.table.draw_state import Resuming
from apex_replay_server.table.index import Index
from apex_replay_server.table.items import Stored
from apex_replay_server.table.lineage import Lineage
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.item_times import FrozenTimes
from apex_replay_server.table.store.live_blocks import FrozenIndex, LiveBlocks
from apex_replay_server.table.stored_columns import ColumnRows, StoredColumns
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import clip_of

_COUNTERS = (
    *("sampled", "stale_updates", "refusals", "total_sample_age_s", "batches", "lead_offset"),
    *("used_up", "reservoir_seen", "reservoir_key", "resharded_key"),
)
_PRIORITIES_AT_ONCE = 1 << 17


class StoredGroup(NamedTuple):
    """Neighbouring blocks, with all else that is known of their items."""

    blocks: list[Block]
    born_s: Floats  # of each block
    keys: Ints
    priorities: Floats
    first_number: int
    item_born_s: Floats | None  # if a block has items of several inserts


class Removals(NamedTuple):
    """The fields of a Head that must agree with the log's records of which items are gone."""

    first_key: int
    used_up: int
    reservoir_seen: int
    reservoir_key: int


def head_of(table: Table) -> Head:
    """All that a restart needs, beside the items."""
    parts = table._parts
    return Head(
        first_key=table.first_key,
        next_key=table.next_key,
        inserted=parts.index.span.stop,
        deleted=parts.counters.deleted,
        settings=table.settings,
        max_bytes=table._bytes.limit_bytes,
        chosen=table.options.chosen,
        allowance_bytes=table._bytes.allowance_bytes,
        **{name: getattr(parts.counters, name) for name in _COUNTERS},
    )


def removals_of(table: Table) -> Removals:
    counters = table._parts.counters
    return Removals(
        table.first_key, counters.used_up, counters.reservoir_seen, counters.reservoir_key
    )


def salvaged_head(table: Table, stored: Head | None) -> Head:
    """It keeps the stored options, since the user has yet to consent to what new ones cost."""
    head = head_of(table)
    if stored is None:
        # The stored options are lost, so it gets ones that fit the items.
        head.max_bytes = 0
        head.settings.ClearField("priority_clip")
        head.chosen.Clear()
        if table._parts.capacity.past_hard_capacity(table.settings, table.size):
            head.settings.capacity = table.size * table.shard.count
            head.settings.hard_capacity = max(head.settings.hard_capacity, head.settings.capacity)
        return head
    head.settings.CopyFrom(stored.settings)
    head.max_bytes = stored.max_bytes
    head.allowance_bytes = stored.allowance_bytes
    if stored.HasField("chosen"):
        head.chosen.CopyFrom(stored.chosen)
    else:
        head.ClearField("chosen")
    return head


def lineage_of(table: Table) -> Lineage:
    return table._parts.lineage


def count_live(table: Table, key_range: range) -> int:
    index = table._parts.index
    numbers = _numbers_in(index, key_range)
    holes = int(np.count_nonzero(index.holes_among(numbers))) if index.holes else 0
    return len(numbers) - holes


def count_hidden(table: Table, item_keys: Ints) -> int:
    """How many of these live items are used up, and stay only as a reader may give them back."""
    items = table._parts.views.of_all
    if items.size == table.size:
        return 0
    slots, _ = table._look_up(item_keys)
    return len(slots) - int(np.count_nonzero(items.contains(slots)))


def stored_now(table: Table, key_ranges: Sequence[range] | None = None) -> Iterator[StoredGroup]:
    """The items that are live at this call: all, or those in these rising ranges of keys.

    All of them are numbered as if there had been no holes. Any thread may iterate, which reads the
    disk if some are cold.
    """
    parts = table._parts
    index = parts.index
    ranges = [index.span] if key_ranges is None else [_numbers_in(index, r) for r in key_ranges]
    # Last first, so that each can be let go of after its items.
    priorities = [(numbers, _copy_priorities(table, numbers)) for numbers in reversed(ranges)]
    # Large blocks are read back far faster. But several shards need each insert's time, for the
    # order of their items, and a limit on bytes evicts whole blocks.
    joins = table.shard.count == 1 and not table._bytes.has_own_limit
    groups = parts.store.live_blocks(ranges, joins)
    times = parts.store.times.frozen()

    def read(number: int) -> Iterator[StoredGroup]:
        for group in groups:
            while group.numbers.item(0) not in priorities[-1][0]:
                priorities.pop()
            numbers, copied = priorities[-1]
            own = copied[group.numbers - numbers.start]
            item_born_s = _item_times(times, group)
            yield StoredGroup(group.blocks, group.born_s, group.keys, own, number, item_born_s)
            number += len(own)

    return read(index.span.stop - table.size)


def priorities_now(table: Table, key_ranges: Sequence[range]) -> Iterator[tuple[Ints, Floats]]:
    """The keys and priorities of what `stored_now` would give, some at a time."""
    index = table._parts.index
    frozen = FrozenIndex(index)
    ranges = [_numbers_in(index, key_range) for key_range in key_ranges]
    priorities = [_copy_priorities(table, numbers) for numbers in ranges]

    def read() -> Iterator[tuple[Ints, Floats]]:
        for numbers, copied in zip(ranges, priorities, strict=True):
            for start in range(0, len(numbers), _PRIORITIES_AT_ONCE):
                live = frozen.live_among(numbers[start : start + _PRIORITIES_AT_ONCE])
                if len(live):
                    yield frozen.numbering.keys(live), copied[live - numbers.start]

    return read()


def _numbers_in(index: Index, key_range: range) -> range:
    first_from = index.numbering.first_from
    start = min(max(first_from(key_range.start), index.span.start), index.span.stop)
    return range(start, min(max(first_from(key_range.stop), start), index.span.stop))


def _copy_priorities(table: Table, numbers: range) -> Floats:
    parts = table._parts
    tree = parts.views.of_all.tree
    return np.concatenate([tree.leaves(run)[0] for run in parts.index.slot_runs(numbers)])


def _item_times(times: FrozenTimes, group: LiveBlocks) -> Floats | None:
    if times.of(group.numbers, group.born_s.item(0)) is None:
        return None
    counts = [block.items for block in group.blocks]
    found = group.born_s.repeat(counts)
    start = 0
    for count, born_s in zip(counts, group.born_s.tolist(), strict=True):
        rows = slice(start, start + count)
        if (own := times.of(group.numbers[rows], born_s)) is not None:
            found[rows] = own
        start += count
    return found


class Restoring:
    """Fills an empty table with the live items of a stored one. Follow it with an OptionChange.

    It applies none of the table's limits, since the user may have yet to consent to new ones.
    """

    def __init__(self, table: Table, head: Head, drawn: bytes | None = None) -> None:
        """`drawn` is what `draw_state.capture` gave, if the table is to get just those items."""
        was_queue = head.settings.sampler == names.QUEUE
        if head.inserted and was_queue != isinstance(table, Queue):
            raise InvalidInput(
                f"it was stored with the sampler {head.settings.sampler!r}, and cannot be opened "
                f"with {table.settings.sampler!r}. Start it as it was, and then `export` or "
                "clear() it."
            )
        self._table = table
        self._parts = table._parts
        self._bytes = table._bytes
        self._has_tighter_limit = self._bytes.is_tighter_than(head, table.options)
        self._parts.views.clip = clip_of(head.settings)
        # As with the clip, OptionChange goes on from the stored limit. If there was none, any
        # counts on the disk are from long before, and the table has no column to take them.
        self._parts.limit_uses(0)
        self._parts.limit_uses(head.settings.max_uses)
        self._resuming = Resuming(table, drawn)
        self._columns = StoredColumns(table)

    def add(self, schema: Schema, stored: Stored) -> None:
        """Takes checked blocks, oldest first. One with no records is in the log alone."""
        self._table.register(schema)
        self._resuming.append(stored)
        self._bytes.keep_newest_in_memory(self._table.options.max_bytes)

    def keep_within_max_bytes(self) -> None:
        """Leaves out the oldest items if they are far from fitting a lower max_bytes.

        They are counted in the table's `dropped_for_bytes`.
        """
        if not self._has_tighter_limit or self._table.has_log:
            return
        if self._bytes.counted_bytes() > TOLERANCE * self._table.options.max_bytes:
            self._bytes.keep_within_own_limit()

    def set_priorities(self, item_keys: Ints, priorities: Floats) -> None:
        """It skips keys that are not live."""
        slots, _ = self._table._look_up(item_keys)
        is_live = slots >= 0
        self._parts.set_priorities(slots[is_live], priorities[is_live])

    def set_columns(self, columns: list[ColumnRows], stamp: int) -> None:
        """It skips keys that are not live. Stamps must not fall from one call to the next."""
        for rows in columns:
            self._columns.restore(rows, stamp)

    def finish(self, head: Head, next_key: int) -> None:
        """Takes the counters from `head`. New items get keys from `next_key`."""
        parts = self._parts
        parts.store.continue_at(head.inserted, next_key)
        for name in _COUNTERS:
            setattr(parts.counters, name, getattr(head, name))
        # After a loss of power, the head may count deletions that the log has lost.
        gone = parts.index.span.stop - len(parts.index)
        parts.counters.deleted = min(head.deleted, gone)
        parts.counters.used_up = min(head.used_up, gone - parts.counters.deleted)
        if head.HasField("snapshot"):
            parts.lineage.restored_from = head.snapshot.id
        if head.batches:
            parts.counters.charge()
        self._resuming.finish()
        self._set_allowance(head)

    def _set_allowance(self, stored: Head) -> None:
        """Items that fitted max_bytes when they were stored still fit, however they count now."""
        if self._has_tighter_limit or not self._table.options.chosen.max_bytes:
            return
        if stored.HasField("chosen"):
            room_bytes = stored.max_bytes + stored.allowance_bytes
        else:
            room_bytes = self._bytes.counted_bytes()
        self._bytes.allowance_bytes = max(room_bytes - self._bytes.limit_bytes, 0)

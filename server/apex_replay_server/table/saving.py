"""A table's contents on their way to a disk, and back."""

from collections.abc import Iterator

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table.budget import TOLERANCE
from apex_replay_server.table.items import Stored
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import clip_of

_COUNTERS = ("sampled", "stale_updates", "refusals", "total_sample_age_s", "batches", "lead_offset")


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


def stored_now(table: Table) -> Iterator[Stored]:
    """The items that are live at this call, numbered as if there had been no holes.

    Any thread may iterate, which reads the disk if some are cold.
    """
    parts = table._parts
    span = parts.index.span
    tree = parts.views.of_all.tree
    priorities = np.concatenate([tree.leaves(run)[0] for run in parts.index.slot_runs(span)])
    live_blocks = parts.store.live_blocks()

    def read(number: int) -> Iterator[Stored]:
        for block, numbers, item_keys, born_s in live_blocks:
            has_gaps = (np.diff(item_keys) != keys.STEP).any()
            own = priorities[numbers - span.start]
            listed = item_keys if has_gaps else None
            yield Stored(block, own, item_keys.item(0), number, born_s, listed)
            number += len(numbers)

    return read(span.stop - table.size)


class Restoring:
    """Fills an empty table with the live items of a stored one. Follow it with an OptionChange.

    It applies none of the table's limits, since the user may have yet to consent to new ones.
    """

    def __init__(self, table: Table, head: Head) -> None:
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

    def add(self, schema: Schema, stored: Stored) -> None:
        """Takes checked blocks, oldest first. One with no records is in the log alone."""
        parts = self._parts
        self._table.register(schema)
        parts.store.continue_at(stored.first_number, stored.first_key)
        parts.append(stored.block, stored.priorities, stored.born_s, item_keys=stored.keys)
        parts.maintain(inserted=stored.block.items)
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

    def finish(self, head: Head, next_key: int) -> None:
        """Takes the counters from `head`. New items get keys from `next_key`."""
        parts = self._parts
        parts.store.merge_tail()
        self._set_allowance(head)
        parts.store.continue_at(head.inserted, next_key)
        for name in _COUNTERS:
            setattr(parts.counters, name, getattr(head, name))
        # After a loss of power, the head may count deletions that the log has lost.
        parts.counters.deleted = min(head.deleted, parts.index.span.stop - len(parts.index))
        if head.batches:
            parts.counters.charge()
        parts.views.of_all.refresh_masses()

    def _set_allowance(self, stored: Head) -> None:
        """Items that fitted max_bytes when they were stored still fit, however they count now."""
        if self._has_tighter_limit or not self._table.options.chosen.max_bytes:
            return
        if stored.HasField("chosen"):
            room_bytes = stored.max_bytes + stored.allowance_bytes
        else:
            room_bytes = self._bytes.counted_bytes()
        self._bytes.allowance_bytes = max(room_bytes - self._bytes.limit_bytes, 0)

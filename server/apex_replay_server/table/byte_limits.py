"""How many bytes a table takes, and how many items must go for it to take fewer.

A table has two limits. Its own is max_bytes, or max_disk_bytes if it may outgrow memory. The other
is whatever the shard's budget leaves it (budget.py).
"""

from collections.abc import Callable
from typing import NamedTuple

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table import evictors
from apex_replay_server.table.changes import STAMP_BYTES
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.samplers import SAMPLERS
from apex_replay_server.table.store.store import KEPT_FRACTION
from apex_replay_server.table.table_options import INDEX_BYTES, TableOptions
from apex_replay_server.table.uses import USES_ITEM_BYTES

# What a filtered view takes for an item: two leaves, their part of the nodes above, and a flag.
_FILTERED_ITEM_BYTES = 21
_TESTED_ITEM_BYTES = 8  # for each field that a filter has tested
# A view's arrays have a partly used huge page at each end, once they are large.
_PAGE_SLACK_BYTES = 10 << 20
# While writable values of any length are evicted, each step takes this part of the estimate.
_STEPS_TO_FIT = 4
_MOST_HOLES_AT_LIMIT = 1 / 16  # of the live items
# The files of columns have a key with each value, and grow to twice the size that they need.
_STORED_KEY_BYTES = 8
_STORED_USES_BYTES = _STORED_KEY_BYTES + 2
_STORED_COPIES = 2


class Footprint(NamedTuple):
    """What a table takes of its shard's memory."""

    block_bytes: int
    view_bytes: int
    views: int
    list_bytes: int  # of the store's lists of blocks, runs and keys
    segment_slack_bytes: int  # the part of the store's segments that no live item uses
    writable_bytes: int

    @property
    def counted_bytes(self) -> int:
        """What counts against max_bytes."""
        return self.block_bytes + self.view_bytes + self.list_bytes + self.writable_bytes

    @property
    def held_bytes(self) -> int:
        """What counts against the shard's budget."""
        page_slack_bytes = min(2 * self.view_bytes, self.views * _PAGE_SLACK_BYTES)
        return self._working_bytes + page_slack_bytes + self.segment_slack_bytes

    def of_index(self) -> "Footprint":
        """What stays in memory if every block is cold."""
        return self._replace(block_bytes=0, segment_slack_bytes=0)

    def fraction_within(self, memory_bytes: int) -> float:
        """The largest part of the items whose `held_bytes` would fit this size."""
        room = memory_bytes - self.segment_slack_bytes
        working = max(self._working_bytes, 1)
        if_small = room / (working + 2 * self.view_bytes)
        if_large = (room - self.views * _PAGE_SLACK_BYTES) / working
        return max(if_small, if_large, 0)

    @property
    def _working_bytes(self) -> int:
        """With room to copy the views or the lists, as new options and growth do."""
        return self.counted_bytes + max(self.view_bytes, self.list_bytes)


class ByteLimits:
    """Methods that take `options` answer for the table as it would be under those."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.share_bytes = 2**62  # an equal part of the shard's budget
        self.reset()

    def reset(self) -> None:
        self.allowance_bytes = 0  # see Head in storage.proto
        self.dropped_items = 0
        self.dropped_bytes = 0  # what those items counted for
        self.note_limits(self.share_bytes)

    def note_limits(self, share_bytes: int) -> None:
        """Call it when the table's options or its part of the budget have changed."""
        self.share_bytes = share_bytes
        self._parts.store.expect(self._parts.options.max_bytes, share_bytes)

    @property
    def has_own_limit(self) -> bool:
        """If not, only the shard's budget limits the table."""
        parts = self._parts
        return parts.store.log is not None or parts.options.chosen.max_bytes > 0

    @property
    def limit_bytes(self) -> int:
        return self._parts.options.limit_bytes(self._parts.shard)

    @property
    def free_bytes(self) -> int:
        """Under its own limit. It is negative while that is passed."""
        return self.limit_bytes + self.allowance_bytes - self.counted_bytes()

    def footprint(self, options: TableOptions | None = None) -> Footprint:
        parts = self._parts
        if options:
            extra_bytes = sampler_item_bytes(options.settings)
        else:
            extra_bytes = parts.views.of_all.sampler.extra_item_bytes
        filtered = len(parts.views.filtered)
        item_bytes = INDEX_BYTES + extra_bytes + filtered * (_FILTERED_ITEM_BYTES + extra_bytes)
        item_bytes += _TESTED_ITEM_BYTES * parts.tested_fields
        for tracker in parts.views.filters.values():
            item_bytes += tracker.item_bytes
        if options or parts.followers:
            item_bytes += follower_item_bytes((options or parts.options).settings)
        if parts.store.writable:
            item_bytes += STAMP_BYTES * len(parts.store.writable.fields)
        block_bytes, list_bytes, slack_bytes, writable_bytes = parts.store.memory()
        view_bytes = len(parts.index.span) * item_bytes
        return Footprint(
            block_bytes, view_bytes, 1 + filtered, list_bytes, slack_bytes, writable_bytes
        )

    def counted_bytes(self, options: TableOptions | None = None) -> int:
        """What counts against the table's own limit."""
        store = self._parts.store
        if store.log is not None:
            return store.disk_bytes() + self._column_file_bytes(options or self._parts.options)
        return self.footprint(options).counted_bytes

    def _column_file_bytes(self, options: TableOptions) -> int:
        """What the files of columns take, once every item has been written or used."""
        parts = self._parts
        item_bytes = _STORED_USES_BYTES if options.settings.max_uses else 0
        value_bytes = 0
        if writable := parts.store.writable:
            item_bytes += _STORED_KEY_BYTES * len(writable.fields)
            value_bytes = writable.size_bytes
        return _STORED_COPIES * (value_bytes + item_bytes * len(parts.index))

    def is_tighter_than(self, before: Head, options: TableOptions) -> bool:
        """Whether items that fitted the table's own limit `before` might not fit it now."""
        was = before.settings
        now = options.settings
        if not (options.chosen.max_bytes or now.max_disk_bytes):
            return False
        # Writable fields never go cold, so with them max_bytes limits a table with a log too.
        is_limited_in_memory = now.writable and now.max_disk_bytes and options.chosen.max_bytes
        if is_limited_in_memory and not 0 < before.chosen.max_bytes <= options.chosen.max_bytes:
            return True
        if not before.max_bytes or bool(was.max_disk_bytes) != bool(now.max_disk_bytes):
            return True  # max_bytes and max_disk_bytes do not count the same things
        if options.limit_bytes(self._parts.shard) < before.max_bytes:
            return True
        return not now.max_disk_bytes and extra_item_bytes(now) > extra_item_bytes(was)

    def past_own_limit(self, options: TableOptions, allowance_bytes: int = 0) -> int:
        """How many items max_bytes, or max_disk_bytes, has no room for."""
        parts = self._parts
        limit = options.limit_bytes(parts.shard) + allowance_bytes
        counted = self.counted_bytes(options)
        if parts.store.log is not None:
            for_disk = 0
            if counted > limit:
                log_limit = limit * parts.store.disk_bytes() // counted
                for_disk = self._items_before(parts.store.first_within_disk(log_limit))
            return max(for_disk, self._past_room_for_writable(options))
        if counted <= limit:
            return 0
        return self._to_evict(parts.store.first_within(limit, counted))

    def _past_room_for_writable(self, options: TableOptions) -> int:
        """Writable fields never go cold, so max_bytes must hold those of all the items."""
        if not (self._parts.store.writable and options.chosen.max_bytes):
            return 0
        if (fullness := self.memory_when_cold(options) / options.max_bytes) <= 1:
            return 0
        span = self._parts.index.span
        return self._items_before(span.stop - max(int(len(span) / fullness), 1))

    def memory_when_cold(self, options: TableOptions) -> int:
        """The max_bytes that a table with a log needs for what never leaves memory."""
        return int(self.footprint(options).of_index().counted_bytes / KEPT_FRACTION)

    def past_memory(self, memory_bytes: int, options: TableOptions) -> int:
        """How many items this much of the shard's budget has no room for."""
        store = self._parts.store
        footprint = self.footprint(options)
        if store.log is not None:
            span = store.index.span
            kept = int(footprint.of_index().fraction_within(memory_bytes) * len(span))
            return self._to_evict(span.stop - max(kept, 1))
        counted = footprint.counted_bytes
        limit = int(footprint.fraction_within(memory_bytes) * counted)
        return self._to_evict(store.first_within(limit, counted))

    def keep_within_own_limit(self) -> None:
        if self.has_own_limit:
            options = self._parts.options
            has_log = self._parts.store.log is not None
            self._drop_excess(lambda: self.past_own_limit(options, self.allowance_bytes), has_log)
            self.keep_newest_in_memory(options.max_bytes)

    def keep_within_memory(self, memory_bytes: int, options: TableOptions) -> None:
        store = self._parts.store

        def count_excess() -> int:
            if store.writable:
                store.writable.shrink(keeps_spares=False)
            return self.past_memory(memory_bytes, options)

        self._drop_excess(count_excess)

    def keep_newest_in_memory(self, memory_bytes: int) -> None:
        """Makes the oldest blocks cold, if the table may be larger than memory."""
        store = self._parts.store
        if store.log is not None:
            store.keep_in_memory(memory_bytes, self.footprint().of_index().counted_bytes)

    def _items_before(self, first_kept: int) -> int:
        """The live items with lower numbers; or 0, if the table never evicts."""
        index = self._parts.index
        if self._parts.evictor is None:
            return 0
        numbers = range(index.span.start, max(first_kept, index.span.start))
        return len(index.live_among(numbers) if index.holes else numbers)

    def _to_evict(self, first_kept: int) -> int:
        """How many items the evictor takes, to free about the bytes of those with lower numbers."""
        parts = self._parts
        if not (parts.evictor and (count := self._items_before(first_kept))):
            return 0
        return parts.evictor.count_for_bytes(parts.views.of_all, count)

    def _drop_excess(self, count_excess: Callable[[], int], is_for_disk: bool = False) -> None:
        """A count takes all items to be alike. If their writable values vary, it goes by steps."""
        parts = self._parts
        has_many_holes = parts.index.holes > _MOST_HOLES_AT_LIMIT * len(parts.index)
        if parts.followers and has_many_holes and not is_for_disk and count_excess():
            parts.close_holes()  # so that no item leaves for the room of those that have left
        if not (parts.store.writable and parts.store.writable.has_variable):
            self._drop(count_excess(), is_for_disk)
            return
        size = None
        while size != len(parts.index):
            size = len(parts.index)
            self._drop(-(-count_excess() // _STEPS_TO_FIT), is_for_disk)

    def _drop(self, count: int, is_for_disk: bool = False) -> None:
        if count:
            counted_bytes = self.counted_bytes()
            if is_for_disk:  # the log's files go oldest first, hidden items and all
                self._parts.remove(self._parts.index.oldest(count))
            else:
                self._parts.evict_for_bytes(count)
            self.dropped_bytes += counted_bytes - self.counted_bytes()
            self.dropped_items += count
            self._parts.maintain()


def extra_item_bytes(settings: pb.TableSettings) -> int:
    """What these options make each item take, beyond INDEX_BYTES."""
    return sampler_item_bytes(settings) + follower_item_bytes(settings)


def follower_item_bytes(settings: pb.TableSettings) -> int:
    return evictors.item_bytes(settings) + (USES_ITEM_BYTES if settings.max_uses else 0)


def sampler_item_bytes(settings: pb.TableSettings) -> int:
    """0 for a queue, and for stored settings whose sampler this program lacks."""
    sampler = SAMPLERS.get(settings.sampler)
    return sampler.extra_item_bytes if sampler else 0

"""Takes a table from the options that it has, or was stored with, to new ones.

A change goes through `cost`, `reserve`, `prepare` and `apply`, and until the last it can be
abandoned. The table stays in use all the while.
"""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core import names, settings_ids
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table import evictors
from apex_replay_server.table.byte_limits import extra_item_bytes
from apex_replay_server.table.parts import TERMINAL, are_terminal, terminated_field
from apex_replay_server.table.saving import head_of
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import TableOptions, clip_of
from apex_replay_server.table.uses import check_no_field_of_uses

SLICE_ITEMS = 1 << 15
# The size that an error suggests has this much to spare.
_SUGGESTED_ROOM = 1.1
_HARD_CAPACITY = pb.TableSettings.HARD_CAPACITY_FIELD_NUMBER

# By name, options with which nothing would be lost. None stands for an option's default.
KeepWith = dict[str, float | None]


class Cost(NamedTuple):
    """What new options would do to one table on one shard."""

    size: int
    dropped: int
    clipped: int
    keep_with: KeepWith
    are_oldest: bool  # the dropped items


class OptionChange:
    def __init__(self, table: Table, options: TableOptions, stored: Head | None = None) -> None:
        """`stored` is the head of a table that has just been restored.

        Such a table was made with the new options, but has the stored clip and all its items.
        """
        self.options = options
        self._table = table
        self._parts = table._parts
        self._bytes = table._bytes
        self._stored = stored
        if stored is not None and (uses := self._parts.uses):
            uses.change_limit(uses.limit)  # readers' leases are not stored, so their uses are final

    @property
    def needs_more_of_budget(self) -> bool:
        """Whether the same items would take more of the memory that the shard's tables share."""
        before = self._before()
        if before.chosen.max_bytes and not self.options.chosen.max_bytes:
            return True
        return extra_item_bytes(self.options.settings) > extra_item_bytes(before.settings)

    @property
    def left_out(self) -> int:
        """The oldest items that a restore has left on the disk, to stay within memory."""
        return self._bytes.dropped_items if self._stored is not None else 0

    def check(self) -> None:
        schema = self._parts.schema
        if self.options.settings.terminal_bias and schema and terminated_field(schema) is None:
            raise InvalidInput("a terminal_bias needs a field 'terminated', which its items lack")
        if schema:
            evictors.check(self.options.settings, schema)
            check_no_field_of_uses(self.options.settings, schema)
            self._check_writable()

    def _check_writable(self) -> None:
        was = list(self._before().settings.writable)
        now = list(self.options.settings.writable)
        if was != now:
            raise InvalidInput(
                f"writable is {now}, but the table got its fields with writable {was}, and that "
                "is fixed from the first insert on. Keep it, or `export` the items and import "
                "them into a new table, or clear() this one"
            )

    def cost(self, memory_bytes: int | None) -> Cost:
        """What `apply` would lose, if the shard's budget left the table so much memory."""
        before = self._before()
        size = self._parts.views.of_all.size + self.left_out
        keep_with: KeepWith = {}
        if past_capacity := self._past_lower_capacity(before):
            keep_with |= self._capacities_to_keep(before)
        elif past_capacity := self._past_first_trim(before):
            keep_with["trim_every"] = 0
        past_bytes = self._past_bytes(before, memory_bytes)
        if past_bytes or self.left_out:
            keep_with |= self._bytes_to_keep(size)
        if clipped := len(self._slots_above_new_clip()):
            clip = self._parts.views.clip
            keep_with["priority_clip"] = None if clip == math.inf else clip
        evicted = max(past_capacity, past_bytes)
        if spent := self._past_max_uses():
            keep_with["max_uses"] = before.settings.max_uses
        are_oldest = not spent and self.options.settings.evict == names.EVICT_OLDEST
        dropped = min(self.left_out + evicted + spent, size)
        return Cost(size, dropped, clipped, keep_with, are_oldest)

    def reserve(self) -> None:
        """Gets more slots and new views from the system. They take memory only once filled."""
        parts = self._parts
        settings = self.options.settings
        parts.make_slots_for(settings)
        if settings_ids.of_masses(settings) != settings_ids.of_masses(self._table.settings):
            parts.next_views = parts.new_views(settings)
            parts.next_views.add_empty_views_like(parts.views)

    def prepare(self) -> Iterator[Callable[[], None] | None]:
        """Fills the new views, a slice at a time. The table may be used between two slices.

        A function that it yields reads the disk. Call that, on any thread, before going on.
        """
        parts = self._parts
        views = parts.next_views
        if views is None:
            return
        for view in views:
            view.release_memory()  # which gives it huge pages, and is slow once it is filled
            yield None
        key = 0
        stop_key = parts.index.next_key  # the views get later items as they are inserted
        while key < stop_key and len(numbers := parts.index.live_from(key, SLICE_ITEMS)):
            key = parts.index.numbering.key(numbers.item(-1)) + 1
            if views.has_bias and not parts.views.has_bias:
                numbers = yield from self._fill_terminal_column(numbers)
            slots = parts.index.slots_of(numbers)
            views.fill(numbers, parts.views.of_all.tree.priorities(slots))
            yield None
        for view in views:
            # Twice, since the priorities that are set during the first get only rough masses.
            yield from view.sampler.refresh()
            yield from view.sampler.refresh()

    def abandon(self) -> None:
        """After `apply`, this does nothing."""
        self._parts.next_views = None
        if not self._parts.views.has_bias:
            self._parts.columns.pop(TERMINAL, None)

    def apply(self) -> int:
        """It cannot fail. Returns how many items it has dropped, or a restore has left out."""
        table = self._table
        parts = self._parts
        before = self._before()
        size = parts.views.of_all.size + self.left_out
        parts.views = parts.next_views or parts.views
        self.abandon()
        self._take_clip()
        limit = self.options.settings.max_uses
        if parts.uses and parts.uses.limit != limit:
            parts.uses.change_limit(limit or parts.uses.limit)
        parts.take_options(self.options)
        table._note_options()
        self._bytes.note_limits(self._bytes.share_bytes)
        parts.maintain()
        if self._bytes.is_tighter_than(before, self.options):
            self._bytes.allowance_bytes = 0
            self._bytes.keep_within_own_limit()
        if self._past_lower_capacity(before):
            table.trim()
        self._bytes.keep_newest_in_memory(self.options.max_bytes)
        if _ratio_options(before.settings) != _ratio_options(table.settings):
            parts.counters.restart_ratio(parts.index.span.stop)
        return size - parts.views.of_all.size

    def _before(self) -> Head:
        return head_of(self._table) if self._stored is None else self._stored

    def _past_lower_capacity(self, before: Head) -> int:
        now = self.options.settings
        if now.capacity < before.settings.capacity:
            return self._parts.past_capacity(now)
        if now.hard_capacity < before.settings.hard_capacity:
            return self._parts.past_hard_capacity(now)
        return 0

    def _past_first_trim(self, before: Head) -> int:
        """How many items the next periodic trim takes, if the new options turn those trims on."""
        was_off = before.HasField("settings") and not before.settings.trim_every
        if was_off and self.options.settings.trim_every:
            return self._parts.past_capacity(self.options.settings)
        return 0

    def _past_max_uses(self) -> int:
        """How many items have been drawn as often as a lower max_uses allows."""
        uses = self._parts.uses
        limit = self.options.settings.max_uses
        return uses.count_past(limit) if uses and 0 < limit < uses.limit else 0

    def _past_bytes(self, before: Head, memory_bytes: int | None) -> int:
        count = 0
        if self._bytes.is_tighter_than(before, self.options):
            count = self._bytes.past_own_limit(self.options)
        if memory_bytes is not None:
            count = max(count, self._bytes.past_memory(memory_bytes, self.options))
        return count

    def _capacities_to_keep(self, before: Head) -> KeepWith:
        was = before.settings
        now = self.options.settings
        keep_with: KeepWith = {}
        if now.capacity < was.capacity:
            keep_with["capacity"] = was.capacity
        # A hard capacity that nobody has set follows the capacity back up.
        is_set = _HARD_CAPACITY in [*before.chosen.settings, *self.options.chosen.settings]
        if now.hard_capacity < was.hard_capacity and (is_set or not keep_with):
            keep_with["hard_capacity"] = was.hard_capacity
        return keep_with

    def _bytes_to_keep(self, size: int) -> KeepWith:
        """The option under which every shard could hold so many items like this one's."""
        scale = _SUGGESTED_ROOM * self._table.shard.sharers
        counted_bytes = self._bytes.counted_bytes(self.options)
        if self.left_out:
            counted_bytes += self._bytes.dropped_bytes
        if not self._table.has_log:
            return {"max_bytes": math.ceil(scale * counted_bytes)}
        if self._bytes.counted_bytes(self.options) > self.options.limit_bytes(self._table.shard):
            return {"max_disk_bytes": math.ceil(scale * counted_bytes)}
        memory_bytes = self._bytes.memory_when_cold(self.options)
        return {"max_bytes": math.ceil(scale * memory_bytes / max(self._table.size, 1) * size)}

    def _slots_above_new_clip(self) -> Ints:
        clip = clip_of(self.options.settings)
        views = self._parts.views
        if clip >= views.clip:
            return np.zeros(0, np.int64)
        index = self._parts.index
        tree = views.of_all.tree
        runs = index.slot_runs(index.span)
        return np.concatenate([r.start + np.flatnonzero(tree.leaves(r)[0] > clip) for r in runs])

    def _take_clip(self) -> None:
        """Only a restored table has views whose clip is not that of their options."""
        views = self._parts.views
        slots = self._slots_above_new_clip()
        views.clip = clip_of(self.options.settings)
        if len(slots):
            views.set_priorities(slots, np.full(len(slots), views.clip))
            for view in views:
                view.refresh_masses()

    def _fill_terminal_column(self, numbers: Ints) -> Generator[Callable[[], None], None, Ints]:
        """Returns the items' numbers afterwards, less those of any that have gone meanwhile."""
        parts = self._parts
        index = parts.index
        schema = parts.schema
        assert schema is not None
        field = terminated_field(schema) or 0
        item_keys = index.numbering.keys(numbers)
        items = parts.store.locate(numbers)

        def read() -> None:
            nonlocal items
            items = items.read(any(field in layout.pooled for layout in items.layouts))

        if items.log:
            yield read
        flags = are_terminal(items.column(schema, field), len(item_keys))
        slots, _ = index.live_slots(item_keys)  # the table may have changed during the read
        is_live = slots >= 0
        parts.columns[TERMINAL].set(slots[is_live], flags[is_live])
        return index.items_at(slots[is_live])[0]


@contextlib.contextmanager
def reserving_memory(name: str, settings: pb.TableSettings) -> Iterator[None]:
    """Names the cause if the system refuses what a table's index and views need."""
    try:
        yield
    except (OSError, MemoryError):
        raise Unavailable(
            f"table {name!r}: this machine cannot reserve the memory for a hard_capacity of "
            f"{settings.hard_capacity:,}; lower the capacity"
        ) from None


def _ratio_options(settings: pb.TableSettings) -> tuple[float, int]:
    return settings.samples_per_insert, settings.min_size

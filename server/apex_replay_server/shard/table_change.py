"""Takes one table from the options that it has, or was stored with, to new ones."""

import logging
import math
from collections.abc import Iterator

import numpy as np

from apex_replay_core import settings_ids
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.config.consent import Fit
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.storage import changes
from apex_replay_server.storage.disk_work import DiskWork, at_once
from apex_replay_server.table import saving
from apex_replay_server.table.samplers.law import Law, clip_of
from apex_replay_server.table.table import TableOptions, terminated_field

log = logging.getLogger("apex_replay_server")

SLICE_ITEMS = 1 << 15
# The size that an error suggests has this much to spare.
_SUGGESTED_ROOM = 1.1
_HARD_CAPACITY = pb.TableSettings.HARD_CAPACITY_FIELD_NUMBER


class TableChange:
    """Owns one table's next law, until that is applied. Only the table's thread uses it."""

    def __init__(self, served: ServedTable, options: TableOptions, is_restored: bool) -> None:
        """A table that `is_restored` already draws by the new options, but for the clip."""
        self.served, self.options = served, options
        self._table, self._is_restored = served.table, is_restored
        self.check()

    @property
    def needs_more_of_budget(self) -> bool:
        return changes.needs_more_of_budget(self._before(), self.options)

    @property
    def left_out(self) -> int:
        """The oldest items that a restore has left on the disk, to stay within memory."""
        return self._table.dropped_for_bytes if self._is_restored else 0

    def check(self) -> None:
        name, schema = self.served.name, self._table.schema
        if self.served.disk.stall:
            raise Unavailable(f"table {name!r} {self.served.disk.stall}")
        if self.options.settings.terminal_bias and schema and terminated_field(schema) is None:
            raise InvalidInput(
                f"table {name!r}: a terminal_bias needs a field 'terminated', which its items lack"
            )

    def fit(self, memory_bytes: int | None) -> Fit:
        """What `apply` would cost, if the shard's budget left the table so much memory."""
        table, before = self._table, self._before()
        was, now = before.settings, self.options.settings
        keep_with: dict[str, float | None] = {}
        if past_capacity := changes.past_capacity(table, before, now):
            if now.capacity < was.capacity:
                keep_with["capacity"] = was.capacity
            # A hard capacity that nobody has set follows the capacity back up.
            is_set = _HARD_CAPACITY in [*before.chosen.settings, *self.options.chosen.settings]
            if now.hard_capacity < was.hard_capacity and (is_set or not keep_with):
                keep_with["hard_capacity"] = was.hard_capacity
        elif past_capacity := changes.past_first_trim(table, before, now):
            keep_with["trim_every"] = 0
        left_out = self.left_out
        past_bytes = self._past_bytes(before, memory_bytes)
        if left_out or past_bytes:
            keep_with |= self._bytes_for(len(table.index) + left_out)
        clipped = 0
        if clip_of(now) < table.clip and (clipped := len(table.laws[0].slots_above(clip_of(now)))):
            keep_with["priority_clip"] = None if table.clip == math.inf else table.clip
        dropped = left_out + max(past_capacity, past_bytes)
        return Fit(len(table.index) + left_out, dropped, clipped, keep_with)

    def reserve(self) -> None:
        """Gets the index and the next law from the system. They take memory only once filled."""
        table, settings = self._table, self.options.settings
        self.check()
        with changes.reserving_memory(self.served.name, settings):
            table.make_slots_for(settings)
            if settings_ids.of_law(settings) != settings_ids.of_law(table.settings):
                table.laws.append(table.laws[0].successor(settings, table.episodes))

    def prepare(self) -> Iterator[DiskWork[None]]:
        """Fills the next law. Each may read cold items, and the table may be used between them."""
        table = self._table
        if len(table.laws) == 1:
            return
        law = table.laws[1]
        for selector in law.selectors:
            selector.release_memory()  # which gives it huge pages, and is slow once it is filled
            yield at_once(None)
        key, stop = 0, table.next_key
        while key < stop and len(numbers := table.index.live_from(key, SLICE_ITEMS)):
            after = table.index.numbering.key(numbers.item(-1)) + 1
            yield self._fill(law, key)
            key = after
        for selector in law.selectors:
            for _ in selector.catch_up_in_slices():
                yield at_once(None)

    def abandon(self) -> None:
        del self._table.laws[1:]

    def apply(self) -> DiskWork[None]:
        """Exclusive, and it cannot fail: a head that is not written now is written later."""
        table, before = self._table, self._before()
        table.take_options(self.options)
        if changes.has_fewer_bytes(table, before, self.options):
            table.allowance_bytes = 0
            table.keep_within_bytes()
        trimmed = table.trim() if changes.past_capacity(table, before, table.settings) else 0
        table.keep_newest_in_memory(table.max_bytes)
        if self._is_restored and (dropped := trimmed + table.dropped_for_bytes):
            log.warning(
                "table %r: the oldest %s items are dropped", self.served.name, f"{dropped:,}"
            )
        changes.restart_ratio(table, before)
        self.served.capacity_warnings.start_over()
        self.served.items_changed.announce()
        if journal := self.served.disk.journal:
            yield from self.served.disk.try_to(journal.commit_settings())

    def _before(self) -> Head:
        if self._is_restored and self.served.disk.journal:
            return self.served.disk.journal.opened_head
        return saving.head_of(self._table)

    def _past_bytes(self, before: Head, memory_bytes: int | None) -> int:
        table = self._table
        first_kept = table.span.start
        if changes.has_fewer_bytes(table, before, self.options):
            first_kept = table.first_within_bytes(self.options, 0)
        if memory_bytes is not None:
            first_kept = max(first_kept, table.first_within_memory(memory_bytes, self.options))
        return len(table.index.live_among(range(table.span.start, first_kept)))

    def _bytes_for(self, items: int) -> dict[str, float | None]:
        """The option under which every shard could hold so many items like this one's."""
        table = self._table
        scale, footprint = _SUGGESTED_ROOM * table.shard.count, table.footprint(self.options)
        counted_bytes = table.counted_bytes(self.options)
        if self.left_out:
            counted_bytes += table.dropped_bytes
        if not table.cold:
            return {"max_bytes": math.ceil(scale * counted_bytes)}
        if table.first_within_bytes(self.options, 0) > table.span.start:
            return {"max_disk_bytes": math.ceil(scale * counted_bytes)}
        item_bytes = footprint.of_index().counted_bytes / max(len(table.index), 1)
        return {"max_bytes": math.ceil(scale * item_bytes * items)}

    def _fill(self, law: Law, key: int) -> DiskWork[None]:
        """For a slice of the items from this key on."""
        table, old, is_terminal = self._table, self._table.laws[0], None
        found = table.oldest(SLICE_ITEMS, key)
        if law.has_bias and not old.has_bias and table.schema and len(found.keys):
            field = terminated_field(table.schema) or 0
            flags = yield from self.served.disk.column(found.items, table.schema, field)
            is_terminal = np.asarray(flags.reshape(len(flags), -1).any(axis=1))
        slots = table.index.live_slots(found.keys)[0]  # the table may have changed during a read
        live = slots[slots >= 0]
        if is_terminal is not None:
            is_terminal = is_terminal[slots >= 0]
        elif law.has_bias:
            is_terminal = old.selector.are_terminal(live)
        law.fill(live, old.selector.tree.priorities(live), is_terminal)

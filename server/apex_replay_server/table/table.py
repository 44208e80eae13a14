"""One table on one shard: an index, a block store and a selector, under the rules of capacity.

Every method checks its whole input before it changes anything. The oldest items leave through
`Table.remove`, whether for a trim, max_bytes, a clear or a queue's draw. Others leave through
`Table.delete`, as holes that `remove` takes once they are at the start of the span.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, limits, settings_ids, windows
from apex_replay_core import priorities as priority_rule
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen
from apex_replay_server.table import kernels
from apex_replay_server.table.capacity import Capacity, Shard
from apex_replay_server.table.counters import Counters
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.episodes.windows import WindowSteps, cut, steps_for
from apex_replay_server.table.footprint import INDEX_BYTES, Footprint
from apex_replay_server.table.index import Index
from apex_replay_server.table.items import Found, Incoming, Wanted
from apex_replay_server.table.samplers.law import Law
from apex_replay_server.table.samplers.selectors import SELECTORS, Selector
from apex_replay_server.table.samplers.tree import Tree
from apex_replay_server.table.store.block_store import BlockStore
from apex_replay_server.table.store.cold import ColdItems
from apex_replay_server.table.store.compaction import Compaction
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.log_view import LogFile, ReadRanges

# A compaction is due once holes are this fraction of the live items, in number or in bytes. There
# are slots for twice as many, so that inserts need not wait for it.
_MOST_HOLES = 0.25
# Or this fraction of max_bytes, since they take the room of live items.
_MOST_WASTE = 1 / 16
_MAX_LAYOUTS = 1024
# Unused pages go back to the system each time that a quarter of the items have come or gone, within
# these bounds.
_RELEASE_AFTER_ITEMS, _RELEASE_BEFORE_ITEMS = 1 << 13, 1 << 16


class TableOptions(NamedTuple):
    settings: pb.TableSettings
    max_bytes: int  # this shard's own, unlike the capacities in `settings`
    chosen: Chosen


class Table:
    """Owns its parts, the schema and the counters. It has no lock.

    Other code may read the parts, but only the table changes them.
    """

    def __init__(
        self, options: TableOptions, shard: Shard, first_serial: int, rng: np.random.Generator
    ) -> None:
        self.shard, self._own_shard = shard, range(shard.index, shard.index + 1)
        self.capacity = Capacity(shard)
        self.allowance_bytes = 0  # see Head in storage.proto
        self._expected_bytes = 2**62
        self._take_limits(options)
        self.index = Index(self._slots_for(self.settings), keys.make(first_serial, shard.index))
        self._log: tuple[Callable[[str], LogFile], ReadRanges] | None = None
        self._reset()
        # `laws[0]` is in use. `laws[1]` exists only while new options are being prepared.
        self.laws = [Law(self.settings, self.index, self.episodes, rng)]
        self.selector = self.laws[0].selector

    def _take_limits(self, options: TableOptions) -> None:
        self.options = options
        self.settings = settings = options.settings
        self.max_bytes = options.max_bytes
        self.size_limit = self.shard.size_limit(settings, options.max_bytes)
        self.extra_item_bytes = INDEX_BYTES + SELECTORS[settings.sampler].extra_item_bytes
        self._epsilon = settings.epsilon
        self._settings_id, self._law_id = settings_ids.of(settings), settings_ids.of_law(settings)

    def _reset(self) -> None:
        self.schema: Schema | None = None
        self.counters = Counters(self.settings, self.shard.portion(self.settings.min_size))
        self.store, self.episodes = BlockStore(), Episodes()
        self.store.expect(self.max_bytes, self._expected_bytes)
        self.cold = ColdItems(self.index, self.store, *self._log) if self._log else None
        self.dropped_for_bytes = self._turnover = 0
        self.dropped_bytes = 0  # what those items counted for
        self._hole_bytes = 0.0  # an estimate, of those in the store
        self._compaction: Compaction | None = None

    def use_log(self, file_named: Callable[[str], LogFile], read_ranges: ReadRanges) -> None:
        """Lets an empty table outgrow memory. Add each record to `cold.log` before its insert."""
        self._log = file_named, read_ranges
        self._reset()
        self.laws[0].reset(self.episodes)

    def expect_memory(self, size_bytes: int) -> None:
        """Tells it its equal part of the shard's budget."""
        self._expected_bytes = size_bytes
        self.store.expect(self.max_bytes, size_bytes)

    def make_slots_for(self, settings: pb.TableSettings) -> None:
        """If the index has too few, this takes time in proportion to the table."""
        self._grow_index(self._slots_for(settings))

    def _slots_for(self, settings: pb.TableSettings) -> int:
        return int((1 + 2 * _MOST_HOLES) * self.shard.portion(settings.hard_capacity))

    def _grow_index(self, slot_count: int) -> None:
        if slot_count > self.index.slot_count:
            Tree(slot_count)  # so that nothing has changed if the system refuses so much
            old = self.index.resize(slot_count)
            for selector in self._selectors():
                selector.resize(old)

    def take_options(self, options: TableOptions) -> None:
        """Applies new options, and removes no item.

        Call `make_slots_for` first, and fill a second law if the masses are to change.
        """
        self._take_limits(options)
        settings = options.settings
        self.store.expect(self.max_bytes, self._expected_bytes)
        self.counters.take_settings(settings, self.shard.portion(settings.min_size))
        self.laws = self.laws[-1:]
        self.selector = self.laws[0].selector
        self.laws[0].take_settings(settings)
        self._maintain(0, 0)

    @property
    def clip(self) -> float:
        return self.laws[0].clip

    @property
    def span(self) -> range:
        return self.index.span

    @property
    def first_key(self) -> int:
        return self.index.first_key

    @property
    def next_key(self) -> int:
        return self.index.next_key

    @property
    def size_bytes(self) -> int:
        return self.store.size_bytes + (self.cold.size_bytes if self.cold else 0)

    @property
    def key_order(self) -> list[int]:
        return self.schema.key_order if self.schema else []

    def stats(self) -> pb.Stats:
        tree, index, counters = self.selector.tree, self.index, self.counters
        cold_bytes = self.cold.size_bytes if self.cold else 0
        stats = pb.Stats(
            shard_index=self.shard.index,
            size=len(index),
            episodes=self.episodes.count,
            mass=tree.mass,
            min_mass=tree.min_mass,
            max_priority=tree.max_priority,
            size_bytes=self.store.size_bytes + cold_bytes,
            cold_bytes=cold_bytes,
            settings_id=self._settings_id,
            law_id=self._law_id,
            inserted=index.span.stop,
            next_key=self.index.next_key,
            sampled=counters.sampled,
            trimmed=max(index.span.stop - len(index) - counters.deleted, 0),
            deleted=counters.deleted,
            stale_updates=counters.stale_updates,
            refusals=counters.refusals,
            total_sample_age_s=counters.total_sample_age_s,
            lead_offset=counters.lead_offset,
            min_size_share=counters.min_size_share,
            can_lengthen_warm_up=counters.can_lengthen_warm_up,
            schema_id=self.schema.id if self.schema else 0,
        )
        self.selector.adjust_stats(stats)
        return stats

    # Inserts and updates

    def register(self, schema: Schema) -> None:
        if any(law.has_bias for law in self.laws) and terminated_field(schema) is None:
            raise InvalidInput("the table has a terminal_bias, so items need a field 'terminated'")
        if schema.has_episodes and self.selector.consumes:
            raise InvalidInput(
                "the table is a queue, whose draws remove their items, so it cannot hold episodes; "
                "use another sampler, or a SequenceActor"
            )
        self.schema = self.schema or schema
        self.schema.check_same(schema)

    def has_room(self) -> bool:
        """Whether it may take another insert now. Only a queue ever says no."""
        if not self.selector.consumes:
            return True
        if self.cold or self.options.chosen.max_bytes:
            return self.selector.has_room(self.counted_bytes(), self.size_limit)
        # A queue gives no memory back when other tables need it, so it takes only its equal part.
        limit = min(self.size_limit, self._expected_bytes)
        return self.selector.has_room(self.footprint().held_bytes, limit)

    def insert(self, new: Incoming, now_s: float) -> int:
        """Stores the items, and returns the first key."""
        self.check_insert(new)
        return self.insert_checked(new, now_s)

    def check_insert(self, new: Incoming) -> None:
        assert self.schema is not None
        priority_rule.check("priorities", new.priorities)
        if not new.are_blocks_trusted:
            blocks.check(self.schema, *new.blocks)
        splits = {known.splits for known in self.store.layouts} | {b.splits for b in new.blocks}
        if len(splits) > _MAX_LAYOUTS:
            raise InvalidInput(f"a table takes at most {_MAX_LAYOUTS} different sets of splits")
        elsewhere = new.max_priority_elsewhere
        if elsewhere is not None and not 0 <= elsewhere <= 2 * limits.PRIORITY:
            raise InvalidInput(f"max_priority_elsewhere is {elsewhere}, which is no priority")

    def insert_checked(self, new: Incoming, now_s: float) -> int:
        """As `insert`, for items that have passed `check_insert` since the last insert or clear."""
        assert self.schema is not None
        # Block by block, so that the result does not depend on which blocks are in one request.
        first_key, done = self.index.next_key, 0
        for block in new.blocks:
            rows, done = slice(done, done + block.items), done + block.items
            priorities = self.priorities_for(new, rows)
            excess = self._past_hard_capacity(block.items)
            skipped = max(excess - len(self.index), 0)
            self.remove(self.index.oldest(excess), will_refill=excess > 0)
            self.append(self.schema, block, priorities, now_s, skipped)
            self.keep_within_bytes()
            self._maintain(0, block.items)
        return first_key

    def priorities_for(self, new: Incoming, rows: slice = slice(None)) -> Floats:
        """The priorities that these items would get if they were stored now."""
        has_priority = new.has_priority[rows]
        if not has_priority.any():
            return np.full(len(has_priority), self.default_priority(new))
        given = self._priorities(new.priorities[rows], new.priorities_are_final)
        if has_priority.all():
            return given
        return np.where(has_priority, given, self.default_priority(new))

    def default_priority(self, new: Incoming) -> float:
        """For items that come with none: the highest live priority on any shard."""
        known = [self.selector.tree.max_priority] if self.index.span else []
        if new.max_priority_elsewhere is not None:
            known.append(abs(new.max_priority_elsewhere))
        return min(max(known, default=1.0), self.clip)

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Sets priorities, and says which of the keys were live."""
        priority_rule.check("td_errors", td_errors)
        slots, live_count = self.look_up(item_keys)
        live = slots >= 0
        if live_count < len(slots):
            self.counters.stale_updates += len(np.unique(item_keys[~live]))
            slots, td_errors = slots[live], td_errors[live]
        priorities = self._priorities(td_errors, are_final=False)
        for law in self.laws:
            law.set_priorities(slots, priorities)
        self._maintain(0, 0)
        return live

    # Draws and reads

    def check_draw(self, wanted: Wanted) -> None:
        """Refuses draws that it could never make."""
        self.selector.check(wanted)
        if (window := wanted.window) and self.selector.consumes:
            raise InvalidInput("the table is a queue, which holds no episodes to cut a window from")
        if window and self.schema:
            windows.schema_of(self.schema, window)
            if (draws := sum(wanted.counts)) > (most := windows.most_draws(self.schema, window)):
                raise InvalidInput(
                    f"{draws:,} windows of {windows.steps_read(window):,} steps are too much for "
                    f"one draw, which takes {most:,} of them; use a smaller batch or window"
                )

    def selector_for(self, window: windows.Window | None) -> Selector:
        return self.laws[0].selector_for(window)

    def draw(self, wanted: Wanted, now_s: float, oldest: Found | None = None) -> list[Found] | None:
        """The items, in one or more parts; or None if the table cannot give them just now.

        A queue takes out only items that are in memory, so it must be given any `oldest` cold ones.
        """
        selector = self.selector_for(wanted.window)
        if selector.consumes and wanted.reader:
            returned = selector.leases.settle(wanted.reader)
            self.counters.sampled = max(self.counters.sampled - returned, 0)
        if not any(wanted.counts):
            return []
        if (slots := selector.select(wanted, self.shard.count == 1)) is None:
            return None
        if selector.consumes:
            parts = self._consume(slots, wanted, oldest)
        else:
            parts = [self._drawn(slots, wanted, selector)]
        for part in parts:
            self.counters.count_drawn(
                len(part.keys), kernels.active.total_age(part.items.born_us, now_s * 1e6)
            )
        return parts

    def steps_for(self, numbers: Ints, window: windows.Window) -> WindowSteps:
        assert self.schema is not None
        keys_of = self.index.numbering.keys
        return steps_for(
            window, numbers, self.schema, self.episodes, self.locate, keys_of, self.selector.rng
        )

    def count_batches(self, batches: int) -> None:
        """Counts sampled batches, and trims if a multiple of trim_every is passed."""
        is_due = self.counters.is_trim_due(batches)
        self.counters.batches += batches
        if is_due:
            self.trim()
        self._maintain(batches, 0)

    def get(self, item_keys: Ints) -> Found:
        slots, live_count = self.look_up(item_keys)
        if live_count < len(slots):
            raise InvalidInput(
                f"the item with key {item_keys[slots.argmin()]} is gone: it was trimmed, "
                "deleted or cleared, or it belongs to another table or to the time before a restart"
            )
        return self._found(slots)

    def scan(self, from_key: int, max_items: int) -> Found:
        """The oldest items whose keys are at least `from_key`."""
        for part in self.selector.leases.returned:
            if part.keys[-1] >= from_key:
                start = int(part.keys.searchsorted(from_key))
                return part.rows(slice(start, start + max_items))
        return self.oldest(max_items, from_key)

    def oldest(self, count: int, from_key: int = 0) -> Found:
        """As `scan`, but never those that were returned to a queue."""
        return self._found(self.index.slots_of(self.index.live_from(from_key, count)))

    def locate(self, numbers: Ints, in_blocks: Array | None = None) -> Located:
        in_blocks = self.index.blocks_of(numbers) if in_blocks is None else in_blocks
        return (self.cold or self.store).locate(in_blocks, numbers)

    def live_keys(self, item_keys: Ints) -> Ints:
        """Those of these that are in the index, each once and rising."""
        return np.unique(item_keys[self.look_up(item_keys)[0] >= 0])

    def labels(self, item_keys: Ints) -> Ints:
        """For live steps, the name of each one's episode and its position there."""
        return self.episodes.labels(self.index.numbers_of(item_keys))

    def highest(self, count: int) -> Found:
        """Up to `count` items of the highest priorities above 0, highest first."""
        return self._found(self.selector.tree.highest(count))

    # Removal

    def remove(self, numbers: range, will_refill: bool = False) -> None:
        """Takes the start of the span out of all the parts, with any holes that follow it."""
        if holes := self.index.holes:
            numbers = range(numbers.start, self.index.oldest(0, numbers.stop).stop)
        if numbers:
            for law in self.laws:
                law.remove(numbers)
            self.episodes.forget_before(numbers.stop)
            self.index.remove(numbers)
            if self.cold:
                self.cold.log.forget_before(self.first_key)
            if not (self.cold and self.cold.numbers):
                self.store.drop_before(self.index.oldest_block, will_refill)
            self._hole_bytes *= self.index.holes / max(holes, 1)
            self._count_turnover(len(numbers))

    def trim(self) -> int:
        """Removes the oldest items down to the capacity, and returns how many."""
        if self.selector.consumes:
            return 0
        excess = self.capacity.past_capacity(self.settings, len(self.index))
        self.remove(self.index.oldest(excess))
        self._maintain(0, 0)
        return excess

    def keep_within_hard_capacity(self) -> None:
        """An insert does this by itself. Call it when the other shards have grown."""
        if self._past_hard_capacity(0):
            self.trim()

    def _past_hard_capacity(self, new_items: int) -> int:
        if self.selector.consumes:
            return 0
        return self.capacity.past_hard_capacity(self.settings, len(self.index) + new_items)

    def delete(self, item_keys: Ints) -> int:
        """Returns how many were live. Follow it with `compact`, for as long as that is due."""
        index, slots = self.index, self.index.live_slots(self.live_keys(item_keys))[0]
        if len(slots):
            assert self.schema is not None
            numbers, _, in_blocks = index.items_at(slots)
            hot = numbers >= (self.cold.numbers.stop if self.cold else 0)
            value_bytes = self.store.locate(in_blocks[hot], numbers[hot]).value_bytes(self.schema)
            mean_bytes = self.store.mean_item_bytes(in_blocks[hot])
            self._hole_bytes += np.maximum(mean_bytes, value_bytes).sum()
            for selector in self._selectors():
                selector.delete(slots)
            if self.schema.has_episodes:
                edges = self.episodes.delete(numbers)
                for law in self.laws:
                    law.whole.cut(*edges)
            index.delete(slots)
            self.remove(index.oldest(0))
            self._maintain(0, len(slots))
        deleted = len(slots) + self.selector.leases.delete_returned(item_keys)
        self.counters.count_deleted(deleted, len(index))
        return deleted

    def is_compaction_due(self) -> bool:
        if self._compaction and not self._compaction.is_over:
            return True
        live_bytes = self.size_bytes - self._hole_bytes
        most_bytes = min(_MOST_HOLES * max(live_bytes, 0), _MOST_WASTE * self.max_bytes)
        return self.index.holes > _MOST_HOLES * len(self.index) or self._hole_bytes > most_bytes

    def compact(self) -> None:
        """Does one slice of a compaction. There must be holes."""
        if not self._compaction or self._compaction.is_over:
            self._compaction = Compaction(self.index, self.store, self.episodes)
        self._compaction.step(self._selectors())
        self.remove(self.index.oldest(0))
        if self._compaction.is_over:
            self._maintain(0, 0)

    def clear(self) -> None:
        for law in self.laws:
            law.whole.selectors = {}
        self.remove(self.index.span)
        self.index.restart_at(0, self.index.next_key)
        self._reset()
        self.capacity, self.allowance_bytes = Capacity(self.shard), 0
        for law in self.laws:
            law.reset(self.episodes)
        self._release_memory()

    def append(
        self,
        schema: Schema,
        block: Block,
        priorities: Floats,
        now_s: float,
        skipped: int = 0,
        item_keys: Ints | None = None,
    ) -> None:
        """Stores a block, whatever the limits are, less its first `skipped` items.

        If any are skipped, the table must be empty. A block with no records is in the log alone,
        and all older ones become cold too.
        """
        index, first, added = self.index, self.index.span.stop, block.items - skipped
        if (1 + _MOST_HOLES) * (len(index) + added) > index.slot_count:
            self._grow_index(2 * (len(index) + added))
        while len(index.span) + added > index.slot_count:
            self.compact()
        if skipped:
            index.restart_at(first + skipped, index.numbering.key(first + skipped))
        if item_keys is not None:
            index.numbering.jump_to_each(first + skipped, item_keys[skipped:])
        is_terminal = None
        if any(law.has_bias for law in self.laws):
            flags = blocks.field_of(schema, block, terminated_field(schema) or 0)
            is_terminal = np.asarray(flags.reshape(block.items, -1)[skipped:].any(1))
        if len(block.records):
            number = self.store.append(block, blocks.layout_of(schema, block.splits), first, now_s)
        else:
            number = 0
            self.store.drop_before(None)
        slots = index.add(added, number)
        if block.runs:
            self.episodes.add(first, blocks.runs_of(block))
            self.episodes.forget_before(index.span.start)
        for law in self.laws:
            law.add(slots, priorities[skipped:], is_terminal)
        self._count_turnover(len(slots))

    # Limits on bytes

    def footprint(self, options: TableOptions | None = None) -> Footprint:
        """Its memory now, or what that would be under other options."""
        sampler = SELECTORS[options.settings.sampler] if options else type(self.selector)
        slots, whole = len(self.index.span), self.laws[0].whole
        selectors = 1 + len(whole.selectors)
        selector_bytes = slots * self.extra_item_bytes + whole.size_bytes
        more_item_bytes = sampler.extra_item_bytes - self.selector.extra_item_bytes
        list_bytes = self.store.list_bytes + self.episodes.size_bytes + self.index.size_bytes
        return Footprint(
            block_bytes=self.store.size_bytes,
            selector_bytes=selector_bytes + selectors * slots * more_item_bytes,
            selectors=selectors,
            list_bytes=list_bytes + (self.cold.log.size_bytes if self.cold else 0),
            segment_slack_bytes=self.store.slack_bytes,
        )

    def counted_bytes(self, options: TableOptions | None = None) -> int:
        """What counts against `size_limit`."""
        if self.cold:
            return self.cold.log.disk_bytes if self.index.span else 0
        return self.footprint(options).counted_bytes

    def first_within_bytes(self, options: TableOptions, allowance_bytes: int) -> int:
        """The number of the oldest item that max_bytes, or max_disk_bytes, leaves room for."""
        span = self.index.span
        limit = self.shard.size_limit(options.settings, options.max_bytes) + allowance_bytes
        if self.selector.consumes or (counted := self.counted_bytes(options)) <= limit:
            return span.start
        if self.cold:
            return self.cold.first_within(limit, span)
        return self.store.first_within(limit, span, counted)

    def first_within_memory(self, memory_bytes: int, options: TableOptions) -> int:
        """The number of the oldest item that this much of the shard's budget leaves room for."""
        span, footprint = self.index.span, self.footprint(options)
        if self.cold:
            kept = int(footprint.of_index().fraction_within(memory_bytes) * len(span))
            return max(span.stop - max(kept, 1), span.start)
        counted = footprint.counted_bytes
        limit = int(footprint.fraction_within(memory_bytes) * counted)
        return self.store.first_within(limit, span, counted)

    def keep_within_bytes(self) -> None:
        if not (self.cold or self.options.chosen.max_bytes):
            return  # its only limit is the shard's budget
        self._drop_for_bytes(self.first_within_bytes(self.options, self.allowance_bytes))
        self.keep_newest_in_memory(self.max_bytes)

    def keep_within_memory(self, memory_bytes: int, options: TableOptions) -> None:
        self._drop_for_bytes(self.first_within_memory(memory_bytes, options))

    def keep_newest_in_memory(self, memory_bytes: int) -> None:
        """Makes the oldest blocks cold, if the table may be larger than memory."""
        if self.cold:
            self.cold.keep_within(memory_bytes, self.footprint().of_index().counted_bytes)

    def _drop_for_bytes(self, first_kept: int) -> None:
        if first_kept > self.span.start:
            size, counted_bytes = len(self.index), self.counted_bytes()
            self.remove(range(self.span.start, first_kept))
            self.dropped_bytes += counted_bytes - self.counted_bytes()
            self.dropped_for_bytes += size - len(self.index)
            self._maintain(0, 0)

    def _consume(self, slots: Ints, wanted: Wanted, oldest: Found | None) -> list[Found]:
        """Takes returned items and then these oldest ones, and leases them all to the reader."""
        leases = self.selector.leases
        # A reader that keeps up is at most one segment behind, and its items are never copied.
        leases.copy_out(self.store.first_segment - 1)
        parts = leases.take_returned(sum(wanted.counts) - len(slots))
        if len(slots):
            parts.append(oldest.rows(slice(len(slots))) if oldest else self._found(slots))
            self.remove(self.index.oldest(len(slots)))
        if wanted.reader:
            leases.grant(wanted.reader.id, parts)
        return parts

    def _count_turnover(self, items: int) -> None:
        self._turnover += items
        due = min(max(len(self.index) // 4, _RELEASE_AFTER_ITEMS), _RELEASE_BEFORE_ITEMS)
        if self._turnover >= due:
            self._release_memory()

    def _release_memory(self) -> None:
        self._turnover = 0
        self.index.release_memory()
        for selector in self._selectors():
            selector.release_memory()

    def _selectors(self) -> list[Selector]:
        return [selector for law in self.laws for selector in law.selectors]

    def _maintain(self, batches: int, inserted: int) -> None:
        self.laws[0].maintain(batches, inserted)

    def _priorities(self, values: Floats, are_final: bool) -> Floats:
        priorities = np.abs(values)
        if not are_final:
            priorities += self._epsilon
        return priorities if self.clip == np.inf else np.minimum(priorities, self.clip)

    def _found(self, slots: Ints) -> Found:
        tree, (numbers, item_keys, in_blocks) = self.selector.tree, self.index.items_at(slots)
        located = self.locate(numbers, in_blocks)
        return Found.of(item_keys, tree.priorities(slots), tree.masses(slots), located)

    def _drawn(self, slots: Ints, wanted: Wanted, selector: Selector) -> Found:
        tree, (numbers, item_keys, in_blocks) = selector.tree, self.index.items_at(slots)
        parts = (
            item_keys,
            tree.priorities(slots),
            tree.masses(slots),
            self.locate(numbers, in_blocks),
        )
        if not wanted.window:
            return Found.of(*parts)
        steps = self.steps_for(numbers, wanted.window)

        def with_windows() -> Found:
            return Found(*parts, cut(steps, wanted.plain), step_keys=steps.keys)

        if steps.located.log:
            return Found(*parts, read=with_windows, step_keys=steps.keys)
        return with_windows()

    def look_up(self, item_keys: Ints) -> tuple[Ints, int]:
        item_keys = np.ascontiguousarray(item_keys)
        self.check_keys(item_keys)
        return self.index.live_slots(item_keys)

    def check_keys(self, item_keys: Ints) -> None:
        keys.check(item_keys, self._own_shard)


def terminated_field(schema: Schema) -> int | None:
    paths = [None if field.variable else field.path for field in schema.fields]
    return paths.index(("terminated",)) if ("terminated",) in paths else None

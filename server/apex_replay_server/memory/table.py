"""One table on one shard: an index, a block store and a selector, under the rules of capacity.

Every method checks its whole input before it changes anything. Whatever makes an item leave (a
trim, max_bytes, a clear or a queue's draw), it leaves through `Table.remove`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from apex_replay_proto import keys, limits, pace, windows
from apex_replay_proto import priorities as priority_rule
from apex_replay_proto.arrays import Bools, Floats, Ints
from apex_replay_proto.codec import blocks
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.memory import kernels
from apex_replay_server.memory.episodes import Episodes
from apex_replay_server.memory.index import Index
from apex_replay_server.memory.items import Found, Incoming, Stored, Wanted
from apex_replay_server.memory.located import Located, Windows
from apex_replay_server.memory.selectors import SELECTORS, Selector
from apex_replay_server.memory.store import BlockStore
from apex_replay_server.memory.whole import WholeWindows
from apex_replay_server.memory.windows import cut

# What an item takes beside its block: its leaves, its part of the tree above, and its block number.
_INDEX_BYTES = 24
_MAX_LAYOUTS = 1024
# Unused pages go back to the system each time that this many items have come or gone.
_RELEASE_EVERY_ITEMS = 1 << 16


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    def portion(self, total: int) -> int:
        """This shard's part of a total that all shards divide evenly."""
        return total // self.count + (self.index < total % self.count)


class Table:
    """Owns its parts, the schema and the counters. It has no lock.

    Other code may read the parts, but only the table changes them.
    """

    def __init__(
        self,
        settings: pb.TableSettings,
        shard: Shard,
        max_bytes: int,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        """`max_bytes` is this shard's own, unlike the capacities in `settings`."""
        self.settings, self.shard, self.max_bytes = settings, shard, max_bytes
        self.capacity = shard.portion(settings.capacity)
        kind = SELECTORS[settings.sampler]
        slot_count = kind.slots_needed(self.capacity, shard.portion(settings.hard_capacity))
        self.index = Index(slot_count, keys.make(first_serial, shard.index))
        self.selector = kind(settings, self.index, rng)
        self.extra_item_bytes = _INDEX_BYTES + kind.extra_item_bytes
        self.clip = settings.priority_clip if settings.HasField("priority_clip") else np.inf
        self._own_shard = range(shard.index, shard.index + 1)
        self._trim_every, self._epsilon = settings.trim_every, settings.epsilon
        self._reset()

    def _reset(self) -> None:
        self.schema: Schema | None = None
        self.refusals = self.dropped_for_bytes = 0
        self.store, self.episodes = BlockStore(self.max_bytes), Episodes()
        self.whole = WholeWindows(self.index, self.episodes, self.selector)
        self._sampled = self._stale_updates = self._batches = self._turnover = 0
        self._total_sample_age_s = self.lead_offset = 0.0
        self._min_size_portion: int | None = None

    @property
    def live(self) -> range:
        return self.index.live

    @property
    def first_key(self) -> int:
        return self.index.first_key

    @property
    def next_key(self) -> int:
        return self.index.next_key

    @property
    def size_bytes(self) -> int:
        return self.store.size_bytes

    @property
    def key_order(self) -> list[int]:
        return self.schema.key_order if self.schema else []

    def stats(self) -> pb.Stats:
        tree, live = self.selector.tree, self.index.live
        stats = pb.Stats(
            shard_index=self.shard.index,
            size=len(live),
            episodes=self.episodes.count,
            mass=tree.mass,
            min_mass=tree.min_mass,
            max_priority=tree.max_priority,
            size_bytes=self.store.size_bytes,
            inserted=live.stop,
            next_key=self.index.next_key,
            sampled=self._sampled,
            trimmed=live.start,
            stale_updates=self._stale_updates,
            refusals=self.refusals,
            total_sample_age_s=self._total_sample_age_s,
            lead_offset=self.lead_offset,
            min_size_share=self._min_size_portion,
            schema_id=self.schema.id if self.schema else 0,
        )
        self.selector.adjust_stats(stats)
        return stats

    # Inserts and updates

    def register(self, schema: Schema) -> None:
        if self.settings.terminal_bias and _terminated_field(schema) is None:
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
        size_bytes = self.store.size_bytes + self.extra_item_bytes * len(self.index)
        return self.selector.has_room(size_bytes, self.max_bytes)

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
            self._append(self.schema, block, self.priorities_for(new, rows), now_s)
            self._keep_within_bytes(self.extra_item_bytes)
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
        known = [self.selector.tree.max_priority] if self.index.live else []
        if new.max_priority_elsewhere is not None:
            known.append(abs(new.max_priority_elsewhere))
        return min(max(known, default=1.0), self.clip)

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Sets priorities, and says which of the keys were live."""
        priority_rule.check("td_errors", td_errors)
        slots, live_count = self._look_up(item_keys)
        live = slots >= 0
        if live_count < len(slots):
            self._stale_updates += len(np.unique(item_keys[~live]))
            slots, td_errors = slots[live], td_errors[live]
        priorities = self._priorities(td_errors, are_final=False)
        for selector in self._selectors():
            selector.set_priorities(slots, priorities)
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
        shape = windows.whole_shape(window)
        return self.whole.selector(shape) if shape else self.selector

    def draw(self, wanted: Wanted, now_s: float) -> list[Found] | None:
        """The items, in one or more parts; or None if the table cannot give them just now."""
        selector = self.selector_for(wanted.window)
        if selector.consumes and wanted.reader:
            self._sampled = max(self._sampled - selector.leases.settle(wanted.reader), 0)
        if not any(wanted.counts):
            return []
        if (slots := selector.select(wanted, self.shard.count == 1)) is None:
            return None
        if selector.consumes:
            parts = self._consume(slots, wanted)
        else:
            parts = [self._found(slots, wanted, selector)]
        for part in parts:
            self.count_drawn(
                len(part.keys), kernels.active.total_age(part.items.born_us, now_s * 1e6)
            )
        return parts

    def windows_of(
        self, numbers: Ints, window: windows.Window, plain: bool = False
    ) -> list[Windows]:
        assert self.schema is not None
        parts = (self.schema, self.episodes, self._locate, self.selector.rng)
        return cut(window, numbers, *parts, plain)

    def count_drawn(self, items: int, total_age_us: float) -> None:
        self._sampled += items
        self._total_sample_age_s += total_age_us / 1e6

    def charge(self, moved: int, warm_up: int | None) -> None:
        """Notes a draw under a ratio, of which `moved` items are charged to other shards.

        See RATIO in replay.proto.
        """
        if ratio := self.settings.samples_per_insert:
            self.lead_offset += moved
            if self._min_size_portion is None:
                self._min_size_portion = portion = self.shard.portion(self.settings.min_size)
                self.lead_offset += 0 if warm_up is None else ratio * (portion - warm_up)

    def lengthen_warm_up(self, lead_offset: float) -> None:
        """Once draws have begun, the ratio holds whatever one reader lacks."""
        if self.settings.samples_per_insert and self._min_size_portion is None:
            self.lead_offset = min(self.lead_offset, lead_offset)

    def lead(self) -> float:
        """How many samples the inserts are ahead, if this is the only shard."""
        return pace.lead(self.settings, self.index.live.stop, self._sampled) + self.lead_offset

    def is_trim_due(self, batches: int) -> bool:
        """Whether so many more batches would pass a multiple of trim_every."""
        return 0 < self._trim_every <= self._batches % (self._trim_every or 1) + batches

    def count_batches(self, batches: int) -> None:
        """Counts sampled batches, and trims if a multiple of trim_every is passed."""
        is_due = self.is_trim_due(batches)
        self._batches += batches
        if is_due:
            self.trim()
        self._maintain(batches, 0)

    def get(self, item_keys: Ints) -> Found:
        slots, live_count = self._look_up(item_keys)
        if live_count < len(slots):
            raise InvalidInput(
                f"the item with key {item_keys[slots.argmin()]} is gone: it was trimmed or "
                "cleared, or it belongs to another table or to the time before a restart"
            )
        return self._found(slots)

    def scan(self, from_key: int, max_items: int) -> Found:
        """The oldest items whose keys are at least `from_key`."""
        for part in self.selector.leases.returned:
            if part.keys[-1] >= from_key:
                start = int(part.keys.searchsorted(from_key))
                return part.rows(slice(start, start + max_items))
        live = self.index.live
        start = min(max(self.index.numbering.first_from(from_key), live.start), live.stop)
        return self._found(self.index.slots_of(np.arange(start, min(start + max_items, live.stop))))

    def labels(self, item_keys: Ints) -> Ints:
        """For live steps, the name of each one's episode and its position there."""
        return self.episodes.labels(self.index.numbers_of(item_keys))

    def highest(self, count: int) -> Found:
        """Up to `count` items of the highest priorities above 0, highest first."""
        return self._found(self.selector.tree.highest(count))

    # Removal

    def remove(self, numbers: range, will_refill: bool = False) -> None:
        """Takes the oldest live items out of all the parts."""
        if numbers:
            self.whole.remove(numbers)
            self.selector.remove(numbers)
            self.episodes.forget_before(numbers.stop)
            self.index.remove(numbers)
            self.store.drop_before(self.index.oldest_block, will_refill)
            self._count_turnover(len(numbers))

    def trim(self) -> int:
        """Removes the oldest items down to the capacity, and returns how many."""
        excess = range(0) if self.selector.consumes else self.index.live[: -self.capacity]
        self.remove(excess)
        self._maintain(0, 0)
        return len(excess)

    def clear(self) -> None:
        self.whole.selectors = {}
        self.remove(self.index.live)
        self.index.restart_at(0, self.index.next_key)
        self.selector.reset()
        self._reset()
        self._release_memory()

    # Saving and restoring

    def head(self) -> Head:
        """All that a restart needs, beside the items."""
        return Head(
            first_key=self.index.first_key,
            next_key=self.index.next_key,
            inserted=self.index.live.stop,
            sampled=self._sampled,
            stale_updates=self._stale_updates,
            refusals=self.refusals,
            total_sample_age_s=self._total_sample_age_s,
            batches=self._batches,
            lead_offset=self.lead_offset,
            settings=self.settings,
            max_bytes=self.max_bytes,
        )

    def stored_now(self) -> Iterator[Stored]:
        """The blocks that are live at this call. The first may begin with items that are gone."""
        numbering, live = self.index.numbering.copy(), self.index.live
        runs, first = self.index.slot_runs(live), live.start
        priorities = np.concatenate([self.selector.tree.leaves(run)[0] for run in runs])
        runs_of = self.episodes.runs_now() if self.episodes.count else None

        def stored(number: int, block: Block, born_s: float) -> Stored:
            if runs_of:
                block = block._replace(runs=runs_of(number, block.items).tobytes())
            own = priorities[max(number - first, 0) : number + block.items - first]
            own = np.concatenate([np.zeros(block.items - len(own)), own])
            return Stored(block, own, numbering.key(number), number, born_s)

        return (stored(*each) for each in self.store.blocks_now())

    def restore(self, schema: Schema, stored: Stored, from_key: int) -> None:
        """Takes back a checked block, oldest first, less its items below `from_key`."""
        self._continue_at(stored.first_number, stored.first_key)
        keep_from = self.index.numbering.first_from(from_key) if stored.first_key < from_key else 0
        priorities = np.minimum(stored.priorities, self.clip)
        self._append(schema, stored.block, priorities, stored.born_s, keep_from)
        # The table may have been filled under a selector that needed less, or by release 0.1.0,
        # which did not count the selector. It opens whole, and the next insert makes the room.
        self._keep_within_bytes(_INDEX_BYTES)
        self.selector.maintain(0, stored.block.items)

    def restore_priorities(self, item_keys: Ints, priorities: Floats) -> None:
        slots = self._look_up(item_keys)[0]
        live = slots >= 0
        self.selector.set_priorities(slots[live], np.minimum(priorities[live], self.clip))

    def resume(self, head: Head, next_key: int) -> None:
        """Ends a restore. New items get keys from `next_key`."""
        self._continue_at(head.inserted, next_key)
        self._sampled, self._stale_updates = head.sampled, head.stale_updates
        self.refusals, self._batches = head.refusals, head.batches
        self._total_sample_age_s = head.total_sample_age_s
        if head.batches:
            self.charge(0, None)
        self.selector.catch_up()

    def _continue_at(self, number: int, key: int) -> None:
        """Gives the next item this key, and this number too if it is the table's first."""
        if not self.index.live.stop:
            self.index.restart_at(number, key)
        self.index.numbering.jump(self.index.live.stop, key)

    def _append(
        self, schema: Schema, block: Block, priorities: Floats, now_s: float, keep_from: int = 0
    ) -> None:
        """Stores a block, and removes all items, old or new, with numbers below `keep_from`."""
        index, live = self.index, self.index.live
        stop, keep_from = live.stop + block.items, max(keep_from, live.start)
        if is_past_hard_capacity := stop - keep_from > index.slot_count:
            keep_from = stop - self.capacity
        self.remove(live[: keep_from - live.start], will_refill=is_past_hard_capacity)
        if skipped := max(keep_from - live.stop, 0):
            index.restart_at(keep_from, index.numbering.key(keep_from))
        is_terminal = None
        if self.settings.terminal_bias:
            flags = blocks.field_of(schema, block, _terminated_field(schema) or 0)
            is_terminal = np.asarray(flags.reshape(block.items, -1)[skipped:].any(1))
        number = self.store.append(block, blocks.layout_of(schema, block.splits), live.stop, now_s)
        slots = index.add(block.items - skipped, number)
        self.selector.add(slots, priorities[skipped:], is_terminal)
        if block.runs:
            self.episodes.add(live.stop, blocks.runs_of(block))
            self.episodes.forget_before(index.live.start)
            self.whole.add(slots, priorities[skipped:])
        self._count_turnover(len(slots))

    def _keep_within_bytes(self, extra_item_bytes: int) -> None:
        if not self.selector.consumes:
            live = self.index.live
            first = self.store.first_within(self.max_bytes, live, extra_item_bytes)
            self.dropped_for_bytes += first - live.start
            self.remove(range(live.start, first))

    def _consume(self, slots: Ints, wanted: Wanted) -> list[Found]:
        """Takes returned items and then these oldest ones, and leases them all to the reader."""
        leases = self.selector.leases
        # A reader that keeps up is at most one segment behind, and its items are never copied.
        leases.copy_out(self.store.first_segment - 1)
        parts = leases.take_returned(sum(wanted.counts) - len(slots))
        if len(slots):
            parts.append(self._found(slots))
            self.remove(self.index.live[: len(slots)])
        if wanted.reader:
            leases.grant(wanted.reader.id, parts)
        return parts

    def _count_turnover(self, items: int) -> None:
        self._turnover += items
        if self._turnover >= _RELEASE_EVERY_ITEMS:
            self._release_memory()

    def _release_memory(self) -> None:
        self._turnover = 0
        self.index.release_memory()
        for selector in self._selectors():
            selector.release_memory()

    def _selectors(self) -> list[Selector]:
        return [self.selector, *self.whole.selectors.values()]

    def _maintain(self, batches: int, inserted: int) -> None:
        if self.selector.needs_upkeep:
            for selector in self._selectors():
                selector.maintain(batches, inserted)

    def _priorities(self, values: Floats, are_final: bool) -> Floats:
        priorities = np.abs(values)
        if not are_final:
            priorities += self._epsilon
        return priorities if self.clip == np.inf else np.minimum(priorities, self.clip)

    def _found(
        self, slots: Ints, wanted: Wanted | None = None, selector: Selector | None = None
    ) -> Found:
        tree = (selector or self.selector).tree
        numbers, item_keys, in_blocks = self.index.items_at(slots)
        located, cuts = self.store.locate(in_blocks, numbers), None
        if wanted and wanted.window:
            cuts = self.windows_of(numbers, wanted.window, wanted.plain)
        return Found(item_keys, tree.priorities(slots), tree.masses(slots), located, cuts)

    def _locate(self, numbers: Ints) -> Located:
        return self.store.locate(self.index.blocks_of(numbers), numbers)

    def _look_up(self, item_keys: Ints) -> tuple[Ints, int]:
        item_keys = np.ascontiguousarray(item_keys)
        keys.check(item_keys, self._own_shard)
        return self.index.live_slots(item_keys)


def _terminated_field(schema: Schema) -> int | None:
    paths = [field.path for field in schema.fields]
    return paths.index(("terminated",)) if ("terminated",) in paths else None

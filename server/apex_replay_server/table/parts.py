"""A table's parts, and the few changes that must reach all of them.

Items come in through `append`. They leave through `remove`, at the old end, or through `delete`,
which leaves holes for `compact` to close. Nothing here checks its input or applies a limit.
"""

from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import writable_fields
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import evictors
from apex_replay_server.table.capacity import Capacity
from apex_replay_server.table.changes import Changes
from apex_replay_server.table.counters import Counters
from apex_replay_server.table.followers import Follower
from apex_replay_server.table.items import Found
from apex_replay_server.table.lineage import Lineage
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.store.store import MOST_HOLES, Store, has_small_items
from apex_replay_server.table.table_options import ShardPosition, TableOptions
from apex_replay_server.table.tree import Tree
from apex_replay_server.table.uses import Uses
from apex_replay_server.table.views import View, Views

TERMINAL = "terminal"  # the column of flags that a terminal_bias needs

# The store compacts once holes are a quarter of the items. There are slots for twice as many holes,
# so that inserts need not wait for that.
_SLOTS_PER_ITEM = 1.5
_LEAST_SLOTS_PER_ITEM = 1.25
# Unused pages go back to the system each time that a quarter of the items have come or gone, but
# at least and at most so many.
_RELEASE_AFTER_ITEMS = 1 << 13
_RELEASE_BEFORE_ITEMS = 1 << 16
# Items pay for a compaction as they come or go, so that no call waits for a whole one.
_ITEMS_PER_SLICE = 1024
_MOST_SLICES_AT_ONCE = 4
# Draws need no more room, so they leave the holes of spent items to the next insert, up to this.
_MOST_HOLES_IN_DRAWS = 2.0
# A compaction moves every item, so a table that removes items all the time allows more holes, if
# its items are so small that moving them costs more than their memory.
_MOST_SMALL_HOLES = 0.6


class Parts:
    """Owns all of a table's state. Only the modules of this package see it."""

    def __init__(
        self,
        options: TableOptions,
        shard: ShardPosition,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        settings = options.settings
        self.shard = shard
        self.rng = rng
        # A generator that has a seed was made from a list. A restored one keeps its first seed.
        entropy = getattr(rng.bit_generator.seed_seq, "entropy", None)
        self.seed: list[int] | None = entropy if isinstance(entropy, list) else None
        self.lineage = Lineage()
        self.schema: Schema | None = None
        self.counters = Counters(settings, shard)
        self.capacity = Capacity(shard)
        first_key = keys.make(first_serial, shard.index)
        self.store = Store(self._slots_for(settings), first_key, has_other_shards=shard.count > 1)
        self.index = self.store.index
        self.columns: dict[str, SlotColumn] = {}
        self.tested_fields = 0  # how many of those are for filters; see where/tested_fields.py
        self.changes = Changes(self.index, self.columns)
        # Each is called after a write, with the slots and the fields.
        self.write_listeners: list[Callable[[Ints, tuple[int, ...]], None]] = [
            self.changes.note_written
        ]
        self.views = self.new_views(settings)
        # While new sampling options are being prepared, every change reaches their views too.
        self.next_views: Views | None = None
        self._turnover = 0  # items that have come or gone since memory was last released
        self.uses: Uses | None = None  # under max_uses
        self.take_options(options)

    def take_options(self, options: TableOptions) -> None:
        settings = options.settings
        self.options = options
        self.evictor = evictors.evictor_for(settings, self)
        self.limit_uses(settings.max_uses)
        self.counters.take_settings(settings)
        # Reading a message's field takes longer than some whole steps of a small draw.
        self.min_size = settings.min_size
        self.epsilon = settings.epsilon

    def limit_uses(self, limit: int) -> None:
        """Starts or stops counting uses; 0 is no limit. `Uses.change_limit` changes one."""
        if self.uses and not limit:
            self.uses.close()
            self.uses = None
        elif limit and not self.uses:
            self.uses = Uses(self, limit)
        followers = (self.evictor, self.uses)
        self.followers: list[Follower] = [
            each for each in followers if each and not isinstance(each, evictors.Oldest)
        ]

    def register(self, schema: Schema) -> None:
        """The first schema becomes the table's, and later ones must equal it."""
        if self.schema is None:
            self.store.use_writable(schema, writable_fields(schema, self.options.settings.writable))
            self.schema = schema
        self.schema.check_same(schema)

    def new_views(self, settings: pb.TableSettings) -> Views:
        """Empty ones. It adds any column that they need."""
        is_terminal = None
        if settings.terminal_bias:
            is_terminal = self.columns.setdefault(TERMINAL, SlotColumn(self.index, np.bool_))
        return Views(settings, self.index, self.store.episodes, self.rng, is_terminal)

    def make_slots_for(self, settings: pb.TableSettings) -> None:
        """If the index has too few, this takes time in proportion to the table."""
        self.grow(self._slots_for(settings))

    def grow(self, slot_count: int) -> None:
        if slot_count > self.index.slot_count:
            Tree(slot_count)  # so that nothing has changed if the system refuses so much memory
            old_slots = self.store.resize(slot_count)
            for part in self._per_slot():
                part.resize(old_slots)

    def final_priorities(self, td_errors: Floats) -> Floats:
        priorities = np.abs(td_errors)
        priorities += self.epsilon
        return self.views.clipped(priorities)

    def default_priority(self, max_elsewhere: float | None = None) -> float:
        """For items that come with none: the highest live priority on any shard."""
        known = [self.views.of_all.tree.max_priority] if self.index.span else []
        if max_elsewhere is not None:
            known.append(abs(max_elsewhere))
        return min(max(known, default=1.0), self.views.clip)

    def past_capacity(self, settings: pb.TableSettings) -> int:
        """How many items a trim evicts."""
        if self.evictor is None:
            return 0
        return self.capacity.past_capacity(settings, self.views.of_all.size)

    def past_hard_capacity(self, settings: pb.TableSettings, new_items: int = 0) -> int:
        """How many items must go at once, if so many more are to be stored."""
        if self.evictor is None:
            return 0
        return self.capacity.past_hard_capacity(settings, self.views.of_all.size + new_items)

    def found_at(self, slots: Ints, view: View | None = None) -> Found:
        """The live items in these slots, with their masses in this view."""
        view = view or self.views.of_all
        numbers, item_keys, in_blocks = self.index.items_at(slots)
        located = self.store.locate(numbers, in_blocks)
        priorities = view.tree.priorities(slots)
        return Found.of(item_keys, priorities, view.reported_masses(slots), located)

    def append(
        self,
        block: Block,
        priorities: Floats,
        now_s: float,
        skipped: int = 0,
        item_keys: Ints | None = None,
    ) -> None:
        """Stores a block, less its first `skipped` items. To skip any, the table must be empty."""
        index = self.index
        added = block.items - skipped
        if _LEAST_SLOTS_PER_ITEM * (len(index) + added) > index.slot_count:
            self.grow(2 * (len(index) + added))
        while len(index.span) + added > index.slot_count:
            self.compact()
        self.append_in_free_slots(block, priorities, now_s, skipped, item_keys)

    def append_in_free_slots(
        self,
        block: Block,
        priorities: Floats,
        now_s: float,
        skipped: int = 0,
        item_keys: Ints | None = None,
    ) -> Ints:
        """As `append`, if the span has room to grow so much. Returns the items' slots."""
        assert self.schema is not None
        slots = self.store.append(self.schema, block, now_s, skipped, item_keys)
        self.changes.note_new(slots)
        if TERMINAL in self.columns:
            flags = blocks.field_of(self.schema, block, terminated_field(self.schema) or 0)
            self.columns[TERMINAL].set(slots, are_terminal(flags, block.items)[skipped:])
        for views in self._view_sets():
            views.add(slots, priorities[skipped:])
        for follower in self.followers:
            follower.add(slots)
        self._count_turnover(len(slots))
        return slots

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        for views in self._view_sets():
            views.set_priorities(slots, priorities)
        for follower in self.followers:
            follower.note_priorities(slots)

    def set_hidden(self, slots: Ints, are_hidden: bool) -> None:
        """A hidden item stays live, but no view counts or draws it. `slots` are distinct."""
        for view in self._each_view() if len(slots) else ():
            view.set_hidden(slots, are_hidden)
        if len(slots) and not are_hidden:
            self.maintain()  # or they would keep the ranks that were estimated for them

    def evict(self, count: int, will_refill: bool = False) -> None:
        """Removes the items that the evictor names. There must be so many."""
        assert self.evictor is not None
        victims = self.evictor.victims(self.views.of_all, count)
        if isinstance(victims, range):
            self.remove(victims, will_refill)
        else:
            self.discard(self.index.slots_of(victims))

    def evict_for_bytes(self, count: int) -> None:
        """As `evict`, and it frees the items' bytes at once."""
        items = self.views.of_all
        self.evict(min(count, items.size))
        if not isinstance(self.evictor, evictors.Oldest):
            self.close_holes()

    def close_holes(self) -> None:
        """It takes time in proportion to the table."""
        while self.index.holes or self.store.is_compacting:
            self.compact()

    def discard(self, slots: Ints, is_for_draw: bool = False) -> None:
        """Deletes live items that the log has yet to hear of, and does any compaction that is due.

        The items must be distinct, and in order of key.
        """
        if self.changes.has_log:
            self.changes.note_removed(self.index.items_at(slots)[1])
        self.delete(slots)
        self.compact_for(len(slots), _MOST_HOLES_IN_DRAWS if is_for_draw else None)

    def compact_for(self, items: int, most_holes: float | None = None) -> None:
        """Does the part of any compaction that falls to so many items that come or go."""
        slices = min(1 + items // _ITEMS_PER_SLICE, _MOST_SLICES_AT_ONCE)
        # Where a slice ends depends on the clock, so seeded draws must not fall between two.
        while self.store.is_compaction_due(most_holes or self._most_holes()) and (
            slices > 0 or self.seed is not None
        ):
            self.compact()
            slices -= 1

    def remove(self, oldest: range, will_refill: bool = False) -> None:
        """Removes the start of the span, as `Index.oldest` gives it."""
        if oldest:
            for follower in self.followers:
                follower.remove(oldest)
            for view in self._each_view():
                view.remove(oldest)
            self.store.remove(oldest, will_refill)
            self._count_turnover(len(oldest))

    def delete(self, slots: Ints) -> None:
        """Removes live items from anywhere. They must be distinct, and in order of key."""
        for follower in self.followers:
            follower.delete(slots)
        for view in self._each_view():
            view.delete(slots)
        lasts, firsts = self.store.delete(slots)
        for views in self._view_sets():
            for filtered in views.filtered.values():
                filtered.cut(lasts, firsts)
        self._remove_leading_holes()

    def compact(self) -> None:
        """Does one slice of a compaction, which gives items other slots."""
        slots, new_slots = self.store.compact()
        if len(slots):
            for part in self._per_slot():
                part.move(slots, new_slots)
        self._remove_leading_holes()
        if not self.store.is_compacting:
            self.maintain()

    def clear(self) -> None:
        for views in self._view_sets():
            views.clear()
        self.store.clear()
        self.changes.clear()
        self.schema = None
        self.counters = Counters(self.options.settings, self.shard)
        self.capacity = Capacity(self.shard)
        self.limit_uses(0)
        self.take_options(self.options)
        self._release_memory()

    def maintain(self, batches: int = 0, inserted: int = 0) -> None:
        """Call it after each draw and each change, so that samplers can do their upkeep."""
        if self.views.of_all.sampler.needs_upkeep:
            for view in self.views:
                view.sampler.maintain(batches, inserted)

    def _most_holes(self) -> float:
        """As a fraction of the live items. Inserts must find free slots during a compaction."""
        if not (self.schema and has_small_items(self.schema)):
            return MOST_HOLES
        spare_slots = self.index.slot_count / max(len(self.index), 1) - 1
        return max(min(0.75 * spare_slots, _MOST_SMALL_HOLES), MOST_HOLES)

    def _view_sets(self) -> tuple[Views, ...]:
        return (self.views, self.next_views) if self.next_views else (self.views,)

    def _each_view(self) -> Iterator[View]:
        for views in self._view_sets():
            yield from views

    def _per_slot(self) -> list[View | SlotColumn | Follower]:
        """Everything beside the store that has an entry for each slot."""
        return [*self._each_view(), *self.columns.values(), *self.followers]

    def _remove_leading_holes(self) -> None:
        if self.index.holes:
            self.remove(self.index.oldest(0))

    def _slots_for(self, settings: pb.TableSettings) -> int:
        return int(_SLOTS_PER_ITEM * self.shard.portion(settings.hard_capacity))

    def _count_turnover(self, items: int) -> None:
        self._turnover += items
        if self._turnover < _RELEASE_AFTER_ITEMS:
            return
        if self._turnover >= min(len(self.index) // 4, _RELEASE_BEFORE_ITEMS):
            self._release_memory()

    def _release_memory(self) -> None:
        self._turnover = 0
        self.store.release_memory()
        for part in self._per_slot():
            part.release_memory()


def terminated_field(schema: Schema) -> int | None:
    paths = [None if field.variable else field.path for field in schema.fields]
    return paths.index(("terminated",)) if ("terminated",) in paths else None


def are_terminal(terminated: Array, items: int) -> Bools:
    """An item that holds several steps is terminal if any of them is."""
    return np.asarray(terminated.reshape(items, -1).any(axis=1))

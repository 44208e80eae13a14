"""One table on one shard: its items, their priorities, and the rules of capacity.

Every method checks its whole input before it changes anything.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from apex_replay_proto import keys, limits
from apex_replay_proto import priorities as priority_rule
from apex_replay_proto.arrays import Bools, Floats, Ints
from apex_replay_proto.codec import blocks
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.memory import pages
from apex_replay_server.memory.items import Found, Incoming, Stored, Wanted
from apex_replay_server.memory.numbering import Numbering
from apex_replay_server.memory.samplers import SAMPLERS
from apex_replay_server.memory.store import Store
from apex_replay_server.memory.tree import Tree

# What an item takes beside its block: its leaves and their share of the tree, and its block number.
INDEX_BYTES = 24
_MAX_LAYOUTS = 1024
_LARGE_TRIM_ITEMS = 1 << 13


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    def share(self, total: int) -> int:
        return total // self.count + (self.index < total % self.count)


class Table:
    def __init__(
        self,
        settings: pb.TableSettings,
        shard: Shard,
        max_bytes: int,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        """`max_bytes` is this shard's own, unlike the capacities in `settings`."""
        self.settings = settings
        self.max_bytes = max_bytes
        self.capacity = shard.share(settings.capacity)
        self.shard = shard
        self._hard_capacity = self._slots()
        self._clip = settings.priority_clip if settings.HasField("priority_clip") else np.inf
        self._rng = rng
        self._start(keys.make(first_serial, shard.index))

    def _slots(self) -> int:
        return self.shard.share(self.settings.hard_capacity)

    def _start(self, first_key: int) -> None:
        self.schema: Schema | None = None
        self.refusals = self.dropped_for_bytes = 0
        self._numbering = Numbering(0, first_key)
        self._store = Store(self._hard_capacity)
        self._tree = Tree(self._hard_capacity)
        self._is_terminal = pages.zeros(self._hard_capacity, np.bool_)
        self._sampler = SAMPLERS[self.settings.sampler](self.settings, self)
        self._sampled = self._stale_updates = self._batches = 0
        self._total_sample_age_s = self.lead_offset = 0.0
        self._min_size_share: int | None = None

    def clear(self) -> None:
        self._start(self.next_key)

    @property
    def live(self) -> range:
        return range(self._store.first, self._store.end)

    @property
    def first_key(self) -> int:
        return self._numbering.key(self._store.first)

    @property
    def next_key(self) -> int:
        return self._numbering.key(self._store.end)

    @property
    def size_bytes(self) -> int:
        return self._store.size_bytes

    @property
    def key_order(self) -> list[int]:
        return self.schema.key_order if self.schema else []

    def keys_of(self, numbers: Ints) -> Ints:
        return self._numbering.keys(numbers)

    def live_among(self, item_keys: Ints) -> Ints:
        """The numbers of those that are live."""
        numbers, live = self._numbers(item_keys)
        return numbers[live]

    def priorities_of(self, numbers: Ints) -> Floats:
        return self._tree.priorities(self._store.slots_of(numbers))

    def set_masses(self, numbers: Ints, masses: Floats) -> None:
        self._set(numbers, self.priorities_of(numbers), masses)

    def stats(self) -> pb.Stats:
        return pb.Stats(
            shard_index=self.shard.index,
            size=len(self._store),
            mass=self._tree.mass,
            min_mass=self._tree.min_mass,
            max_priority=self._tree.max_priority,
            size_bytes=self._store.size_bytes,
            inserted=self._store.end,
            next_key=self.next_key,
            sampled=self._sampled,
            trimmed=self._store.first,
            stale_updates=self._stale_updates,
            refusals=self.refusals,
            total_sample_age_s=self._total_sample_age_s,
            lead_offset=self.lead_offset,
            min_size_share=self._min_size_share,
            schema_id=self.schema.id if self.schema else 0,
        )

    def register(self, schema: Schema) -> None:
        if self.settings.terminal_bias and _terminated_field(schema) is None:
            raise InvalidInput("the table has a terminal_bias, so items need a field 'terminated'")
        self.schema = self.schema or schema
        self.schema.check_same(schema)

    def has_room_after(self, key: int | None) -> bool:
        """Whether the item with this key is within the capacity; with None, whether a new one is.

        Only a queue ever says no.
        """
        return True

    def insert(
        self, new: Incoming, now_s: float, keep: Callable[[Floats], None] | None = None
    ) -> int:
        """Stores the items, and returns the first key.

        `keep` is given their priorities once all is checked. If it raises, nothing is stored.
        """
        assert self.schema is not None
        priority_rule.check("priorities", new.priorities)
        blocks.check(self.schema, *new.blocks)
        splits = {known.splits for known in self._store.layouts} | {b.splits for b in new.blocks}
        if len(splits) > _MAX_LAYOUTS:
            raise InvalidInput(f"a table takes at most {_MAX_LAYOUTS} different sets of splits")
        elsewhere = new.max_priority_elsewhere
        if elsewhere is not None and not 0 <= elsewhere <= 2 * limits.PRIORITY:
            raise InvalidInput(f"max_priority_elsewhere is {elsewhere}, which is no priority")
        given = self._priorities(new.priorities, new.priorities_are_final)
        if keep:
            keep(np.where(new.has_priority, given, self._default(elsewhere)))
        # Block by block, so that the result does not depend on which blocks share a request.
        first_key, done = self.next_key, 0
        for block in new.blocks:
            rows, done = slice(done, done + block.items), done + block.items
            priorities = np.where(new.has_priority[rows], given[rows], self._default(elsewhere))
            self._append(self.schema, block, priorities, now_s)
        return first_key

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Sets priorities, and says which of the keys were live."""
        priority_rule.check("td_errors", td_errors)
        numbers, live = self._numbers(item_keys)
        if not live.all():
            self._stale_updates += len(np.unique(item_keys[~live]))
            numbers, td_errors = numbers[live], td_errors[live]
        self._set(numbers, self._priorities(td_errors, are_final=False))
        self._sampler.maintain(0, 0)
        return live

    def check_wanted(self, wanted: Wanted) -> None:
        """Refuses draws that this table could never make."""
        settings = self.settings
        if wanted.distinct and (settings.sampler != "uniform" or settings.terminal_bias):
            raise InvalidInput(
                "replace=False needs equal masses: the sampler 'uniform' and no terminal_bias. "
                f"This table has {settings.sampler!r} and {settings.terminal_bias:g}."
            )

    def draw(self, wanted: Wanted, now_s: float) -> list[Found] | None:
        """The items, in one or more parts; or None if the table cannot give them just now."""
        store, tree = self._store, self._tree
        if not wanted.counts.any():
            return []
        is_alone = self.shard.count == 1
        needed = max(is_alone * self.settings.min_size, wanted.distinct * wanted.counts.max(), 1)
        if len(store) < needed or not (tree.mass or wanted.allow_massless or is_alone):
            return None
        if tree.mass and not wanted.distinct:
            slots = tree.find(self._points(wanted) * tree.mass)
            numbers = store.numbers_of(slots)
        else:
            numbers = store.first + self._uniform(wanted)
            slots = store.slots_of(numbers)
        return [self._count(self._found(numbers, slots), now_s)]

    def charge(self, moved: int, warm_up: int | None) -> None:
        """Notes a draw under a ratio, of which `moved` items are charged to other shards.

        See RATIO in replay.proto.
        """
        if ratio := self.settings.samples_per_insert:
            self.lead_offset += moved
            if self._min_size_share is None:
                self._min_size_share = share = self.shard.share(self.settings.min_size)
                self.lead_offset += 0 if warm_up is None else ratio * (share - warm_up)

    def count_batches(self, batches: int) -> None:
        """Counts sampled batches, and trims if a multiple of trim_every is passed."""
        every, before = self.settings.trim_every, self._batches
        self._batches += batches
        if every and self._batches // every > before // every:
            self.trim()
        self._sampler.maintain(batches, 0)

    def get(self, item_keys: Ints) -> Found:
        numbers, live = self._numbers(item_keys)
        if not live.all():
            raise InvalidInput(
                f"the item with key {item_keys[live.argmin()]} is gone: it was trimmed or cleared, "
                "or it belongs to another table or to the time before a restart"
            )
        return self._found(numbers, self._store.slots_of(numbers))

    def scan(self, from_key: int, max_items: int) -> Found:
        """The oldest items whose keys are at least `from_key`."""
        start = min(max(self._numbering.first_from(from_key), self._store.first), self._store.end)
        numbers = np.arange(start, min(start + max_items, self._store.end))
        return self._found(numbers, self._store.slots_of(numbers))

    def highest(self, count: int) -> Found:
        """Up to `count` items of the highest priorities above 0, highest first."""
        slots = self._tree.highest(count)
        return self._found(self._store.numbers_of(slots), slots)

    def leaves_before(self, stop: int, most: int) -> tuple[Floats, Floats]:
        """Views of the priorities and masses of 1 to `most` live items, ending with stop - 1."""
        end = int(self._store.slots_of(np.array([stop - 1]))[0]) + 1
        return self._tree.leaves(slice(end - min(most, end, stop - self._store.first), end))

    def trim(self) -> int:
        removed = max(len(self._store) - self.capacity, 0)
        self._drop_before(self._store.first + removed)
        self._sampler.maintain(0, 0)
        return removed

    def head(self) -> Head:
        """All that a restart needs, beside the items."""
        return Head(
            first_key=self.first_key,
            next_key=self.next_key,
            inserted=self._store.end,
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
        store, numbering, first = self._store, self._numbering.copy(), self._store.first
        runs = self._oldest_slots(len(store))
        priorities = np.concatenate([self._tree.leaves(run)[0] for run in runs])

        def stored(number: int, block: Block, born_s: float) -> Stored:
            own = priorities[max(number - first, 0) : number + block.items - first]
            own = np.concatenate([np.zeros(block.items - len(own)), own])
            return Stored(block, own, numbering.key(number), number, born_s)

        return (stored(*each) for each in store.blocks_now())

    def restore(self, schema: Schema, stored: Stored, from_key: int) -> None:
        """Takes back a checked block, oldest first, less its items below `from_key`."""
        if not self._store.end:
            self._start_at(stored.first_number, stored.first_key)
        self._numbering.jump(self._store.end, stored.first_key)
        if stored.first_key < from_key:
            self._drop_before(self._numbering.first_from(from_key))
        priorities = np.minimum(stored.priorities, self._clip)
        self._append(schema, stored.block, priorities, stored.born_s)

    def restore_priorities(self, item_keys: Ints, priorities: Floats) -> None:
        numbers, live = self._numbers(item_keys)
        self._set(numbers[live], np.minimum(priorities[live], self._clip))

    def resume(self, head: Head, next_key: int) -> None:
        """Ends a restore. New items get keys from `next_key`."""
        if not self._store.end:
            self._start_at(head.inserted, next_key)
        self._numbering.jump(self._store.end, next_key)
        self._sampled, self._stale_updates = head.sampled, head.stale_updates
        self.refusals, self._batches = head.refusals, head.batches
        self._total_sample_age_s = head.total_sample_age_s
        if head.batches:
            self.charge(0, None)
        self._sampler.catch_up()

    def _start_at(self, number: int, key: int) -> None:
        self._store, self._numbering = Store(self._hard_capacity, number), Numbering(number, key)

    def _append(self, schema: Schema, block: Block, priorities: Floats, now_s: float) -> None:
        store, end = self._store, self._store.end + block.items
        if end - store.first > self._hard_capacity:
            self._drop_before(end - self.capacity)
        numbers = np.arange(max(store.end, store.first), end)
        kept = slice(block.items - len(numbers), None)
        store.append(block, blocks.layout_of(schema, block.splits), now_s)
        if self.settings.terminal_bias:
            flags = blocks.field_of(schema, block, _terminated_field(schema) or 0)
            self._is_terminal[store.slots_of(numbers)] = flags.reshape(block.items, -1)[kept].any(1)
        self._set(numbers, priorities[kept])
        self._keep_within_bytes()
        self._sampler.maintain(0, block.items)

    def _drop_before(self, number: int) -> None:
        stop = min(number, self._store.end)
        count = stop - self._store.first
        if count > _LARGE_TRIM_ITEMS:
            for run in self._oldest_slots(count):
                self._tree.clear(run.start, run.stop)
        elif count > 0:
            slots = self._store.slots_of(np.arange(self._store.first, stop))
            self._tree.set(slots, np.zeros(count), np.zeros(count))
        self._store.drop_before(number)
        self._numbering.forget_before(stop)

    def _oldest_slots(self, count: int) -> list[slice]:
        """Those of the `count` oldest items: one run, or two where the ring wraps."""
        start, slots = self._store.first % self._hard_capacity, self._hard_capacity
        if start + count <= slots:
            return [slice(start, start + count)]
        return [slice(start, slots), slice(0, start + count - slots)]

    def _keep_within_bytes(self) -> None:
        first = self._store.first_within(self.max_bytes, INDEX_BYTES)
        if first > self._store.first:
            self.dropped_for_bytes += first - self._store.first
            self._drop_before(first)

    def _set(self, numbers: Ints, priorities: Floats, masses: Floats | None = None) -> None:
        slots = self._store.slots_of(numbers)
        masses = self._sampler.masses(priorities) if masses is None else masses
        if bias := self.settings.terminal_bias:
            masses = masses * (1 + bias * self._is_terminal.take(slots))
        self._tree.set(slots, masses, priorities)

    def _priorities(self, values: Floats, are_final: bool) -> Floats:
        epsilon = 0.0 if are_final else self.settings.epsilon
        priorities: Floats = np.minimum(np.abs(values) + epsilon, self._clip)
        return priorities

    def _default(self, elsewhere: float | None) -> float:
        known = [self._tree.max_priority] if len(self._store) else []
        if elsewhere is not None:
            known.append(abs(elsewhere))
        return min(max(known, default=1.0), self._clip)

    def _points(self, wanted: Wanted) -> Floats:
        """Points in [0, 1]: independent, or one in each of a batch's equal strata, shuffled."""
        points, start = self._rng.random(int(wanted.counts.sum())), 0
        for count in () if wanted.independent else wanted.counts[wanted.counts > 0].tolist():
            batch = points[start : start + count]
            batch += self._rng.permutation(count)
            batch /= count
            start += count
        return points

    def _uniform(self, wanted: Wanted) -> Ints:
        size = len(self._store)
        if wanted.distinct:
            return np.concatenate([self._rng.choice(size, n, replace=False) for n in wanted.counts])
        return np.minimum((self._points(wanted) * size).astype(np.int64), size - 1)

    def _count(self, drawn: Found, now_s: float) -> Found:
        self._sampled += len(drawn.keys)
        self._total_sample_age_s += float((now_s * 1e6 - drawn.items.born_us).sum()) / 1e6
        return drawn

    def _found(self, numbers: Ints, slots: Ints) -> Found:
        return Found(
            self._numbering.keys(numbers),
            self._tree.priorities(slots),
            self._tree.masses(slots),
            self._store.locate(numbers),
        )

    def _numbers(self, item_keys: Ints) -> tuple[Ints, Bools]:
        keys.check(item_keys, range(self.shard.index, self.shard.index + 1))
        numbers = self._numbering.numbers(item_keys)
        return numbers, (numbers >= self._store.first) & (numbers < self._store.end)


def _terminated_field(schema: Schema) -> int | None:
    paths = [field.path for field in schema.fields]
    return paths.index(("terminated",)) if ("terminated",) in paths else None

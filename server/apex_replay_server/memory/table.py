"""One table on one shard: its items, their priorities, and the rules of capacity.

Every method checks its whole input before it changes anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_proto import blocks, keys, limits
from apex_replay_proto import priorities as priority_rule
from apex_replay_proto.arrays import Bools, Floats, Ints
from apex_replay_proto.blocks import Block
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory.samplers import SAMPLERS
from apex_replay_server.memory.store import Located, Store
from apex_replay_server.memory.tree import Tree

_MAX_LAYOUTS = 1024
_TRIM_CHUNK_ITEMS = 1 << 15


class Shard(NamedTuple):
    number: int
    of: int

    def share(self, total: int) -> int:
        return total // self.of + (self.number < total % self.of)


class Found(NamedTuple):
    keys: Ints
    priorities: Floats
    masses: Floats
    items: Located


class Table:
    def __init__(
        self, settings: pb.TableSettings, shard: Shard, first_serial: int, rng: np.random.Generator
    ) -> None:
        self.settings = settings
        self._shard = shard
        self._capacity = shard.share(settings.capacity)
        self._hard_capacity = shard.share(settings.hard_capacity)
        self._clip = settings.priority_clip if settings.HasField("priority_clip") else np.inf
        self._rng = rng
        self._start(first_serial)

    def _start(self, first_serial: int) -> None:
        self.schema: Schema | None = None
        self.refusals = 0
        self._first_serial = first_serial
        self._sampler = SAMPLERS[self.settings.sampler](self.settings)
        self._store = Store(self._hard_capacity)
        self._tree = Tree(self._hard_capacity)
        self._sampled = self._stale_updates = self._batches = 0
        self._sampled_age_s = 0.0

    def clear(self) -> None:
        self._start(self._first_serial + self._store.end)

    def stats(self) -> pb.Stats:
        return pb.Stats(
            shard_index=self._shard.number,
            size=len(self._store),
            mass=self._tree.mass,
            min_mass=self._tree.min_mass,
            max_priority=self._tree.max_priority,
            size_bytes=self._store.size_bytes,
            inserted=self._store.end,
            sampled=self._sampled,
            trimmed=self._store.first,
            stale_updates=self._stale_updates,
            refusals=self.refusals,
            sampled_age_s=self._sampled_age_s,
            schema_id=self.schema.id if self.schema else 0,
        )

    def register(self, schema: Schema) -> None:
        self.schema = self.schema or schema
        self.schema.check_same(schema)

    def insert(
        self,
        new: Sequence[Block],
        given: Floats,
        is_given: Bools,
        max_priority_elsewhere: float | None,
        now_s: float,
    ) -> int:
        """Stores the blocks and returns the first key. Both arrays have one entry an item."""
        assert self.schema is not None
        priority_rule.check("priorities", given)
        for block in new:
            blocks.check(self.schema, block)
        splits = {layout.splits for layout in self._store.layouts} | {b.splits for b in new}
        if len(splits) > _MAX_LAYOUTS:
            raise InvalidInput(f"a table takes at most {_MAX_LAYOUTS} different sets of splits")
        default = self._default_priority(max_priority_elsewhere)
        priorities = np.where(is_given, self._priorities(given), default)

        store, first_number = self._store, self._store.end
        for block in new:
            end = store.end + block.items
            if end - store.first > self._hard_capacity:
                self._drop_before(end - self._capacity)
            numbers = np.arange(max(store.end, store.first), end)
            store.append(block, blocks.layout_of(self.schema, block.splits), now_s)
            self._set(numbers, priorities[numbers - first_number])
        return self._key(first_number)

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Sets priorities, and says which of the keys were live."""
        priority_rule.check("td_errors", td_errors)
        numbers, live = self._numbers(item_keys)
        if not live.all():
            self._stale_updates += len(np.unique(item_keys[~live]))
            numbers, td_errors = numbers[live], td_errors[live]
        self._set(numbers, self._priorities(td_errors))
        return live

    def can_draw(self, allow_massless: bool) -> bool:
        if self._shard.of == 1:
            return len(self._store) >= max(self.settings.min_size, 1)
        return self._tree.mass > 0 or (allow_massless and len(self._store) > 0)

    def draw(self, counts: Ints, independent: bool, now_s: float) -> Found:
        """Draws counts[i] items for batch i. Unless they are all 0, `can_draw` must hold."""
        store, tree = self._store, self._tree
        points = self._points(counts, independent)
        if tree.mass > 0:
            slots = tree.find(points * tree.mass)
            numbers = store.numbers_of(slots)
        else:
            numbers = np.minimum((points * len(store)).astype(np.int64), len(store) - 1)
            numbers += store.first
            slots = store.slots_of(numbers)
        found = self._found(numbers, slots)
        self._sampled += len(numbers)
        self._sampled_age_s += (
            float((int(now_s * 1e6) - found.items.born_us).sum(dtype=np.float64)) / 1e6
        )
        return found

    def count_batches(self, batches: int) -> None:
        """Counts sampled batches, and trims if a multiple of trim_every is passed."""
        every, before = self.settings.trim_every, self._batches
        self._batches += batches
        if every and self._batches // every > before // every:
            self.trim()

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
        skipped = -((self._key(0) - from_key) // keys.STEP)
        start = min(max(skipped, self._store.first), self._store.end)
        numbers = np.arange(start, min(start + max_items, self._store.end))
        return self._found(numbers, self._store.slots_of(numbers))

    def trim(self) -> int:
        removed = max(len(self._store) - self._capacity, 0)
        self._drop_before(self._store.first + removed)
        return removed

    def _drop_before(self, number: int) -> None:
        stop = min(number, self._store.end)
        for start in range(self._store.first, stop, _TRIM_CHUNK_ITEMS):
            slots = self._store.slots_of(np.arange(start, min(start + _TRIM_CHUNK_ITEMS, stop)))
            nothing = np.zeros(len(slots))
            self._tree.set(slots, nothing, nothing)
        self._store.drop_before(number)

    def _set(self, numbers: Ints, priorities: Floats) -> None:
        self._tree.set(self._store.slots_of(numbers), self._sampler.masses(priorities), priorities)

    def _priorities(self, values: Floats) -> Floats:
        priorities: Floats = np.minimum(np.abs(values) + self.settings.epsilon, self._clip)
        return priorities

    def _default_priority(self, elsewhere: float | None) -> float:
        known = [self._tree.max_priority] if len(self._store) else []
        if elsewhere is not None:
            if not 0 <= elsewhere <= 2 * limits.PRIORITY:
                raise InvalidInput(f"max_priority_elsewhere is {elsewhere}, which is no priority")
            known.append(abs(elsewhere))
        return min(max(known, default=1.0), self._clip)

    def _points(self, counts: Ints, independent: bool) -> Floats:
        """Points in [0, 1]: independent, or one in each of a batch's equal strata, shuffled."""
        points = self._rng.random(int(counts.sum()))
        if not independent:
            start = 0
            for count in counts[counts > 0].tolist():
                batch = points[start : start + count]
                batch += self._rng.permutation(count)
                batch /= count
                start += count
        return points

    def _key(self, number: int) -> int:
        return keys.make(self._first_serial + number, self._shard.number)

    def _found(self, numbers: Ints, slots: Ints) -> Found:
        return Found(
            self._key(0) + keys.STEP * numbers,
            self._tree.priorities(slots),
            self._tree.masses(slots),
            self._store.locate(numbers),
        )

    def _numbers(self, item_keys: Ints) -> tuple[Ints, Bools]:
        keys.check(item_keys, range(self._shard.number, self._shard.number + 1))
        numbers = keys.serials_of(item_keys) - self._first_serial
        return numbers, (numbers >= self._store.first) & (numbers < self._store.end)

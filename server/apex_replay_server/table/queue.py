"""A queue: a table whose items are each drawn once, oldest first, and never evicted.

Inserts wait at the capacity instead. One that finds any room is stored whole. Its items beyond the
capacity are *hidden*: they are not counted, and the insert is not acknowledged, until draws have
made room for them. So no size of block or batch can leave both sides waiting.

Drawn items are leased to their reader, and may be returned (leases.py). Returned items are older
than all others, and are drawn first.

A queue lives on shard 0, with all of its capacity. On other shards it stays empty, and holds only
the schema and the params.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.filters import Where
from apex_replay_core.in_process import BatchSpec
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import LeaseRecord
from apex_replay_server.table import writing
from apex_replay_server.table.items import Found, Incoming, Stored, Wanted
from apex_replay_server.table.leases import Leases, LeaseSnapshot
from apex_replay_server.table.population import Population
from apex_replay_server.table.store.located import Located, Scratch
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import ShardPosition, TableOptions


def new_table(
    options: TableOptions, shard: ShardPosition, first_serial: int, rng: np.random.Generator
) -> Table:
    """The options say whether it is a `Queue`."""
    kind = Queue if options.settings.sampler == names.QUEUE else Table
    return kind(options, shard, first_serial, rng)


class Queue(Table):
    def __init__(
        self,
        options: TableOptions,
        shard: ShardPosition,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        shard = ShardPosition.of(shard.index, shard.count, options.settings)
        super().__init__(options, shard, first_serial, rng)
        self._leases = Leases()
        self._needed = 0  # the items that the last draw needed

    def stats(self) -> pb.Stats:
        """They count what a reader can draw."""
        stats = super().stats()
        hidden = self._hidden()
        stats.size += self._leases.returned_count - hidden
        stats.inserted -= hidden
        stats.next_key -= keys.STEP * hidden
        stats.mass = stats.size
        stats.min_mass = min(stats.size, 1)
        stats.trimmed = 0
        return stats

    def register(self, schema: Schema) -> None:
        if schema.has_episodes:
            raise InvalidInput(
                "the table is a queue, whose draws remove their items, so it cannot hold episodes; "
                "use another sampler, or a SequenceActor"
            )
        super().register(schema)

    def has_room(self) -> bool:
        if self.size >= self.settings.capacity:
            return False
        if self.size < self._needed:
            return True  # a batch must be able to fill, whatever its bytes
        own = self._bytes
        if own.has_own_limit:
            size_bytes = own.counted_bytes()
            limit_bytes = own.limit_bytes
        else:
            # A queue gives no memory back when other tables need it, so it takes only its share.
            size_bytes = own.footprint().held_bytes
            limit_bytes = min(own.limit_bytes, own.share_bytes)
        # The leases of readers that never come back must not choke the queue, so they leave it at
        # least half of the limit.
        if size_bytes <= limit_bytes // 2:
            return True
        return size_bytes + self._leases.copied_bytes() <= limit_bytes

    def check_insert(self, new: Incoming) -> None:
        if self.shard.index:
            raise InvalidInput(
                f"this is shard {self.shard.index}, but the table is a queue, which is on shard 0"
            )
        super().check_insert(new)

    def is_visible(self, key: int) -> bool:
        index = self._parts.index
        return key < index.numbering.key(index.start_of_newest(self._hidden()))

    def check_draw(self, wanted: Wanted) -> None:
        if sum(wanted.counts) > self.settings.capacity:
            raise InvalidInput(
                f"batch_size is {sum(wanted.counts)}, but the queue holds only "
                f"{self.settings.capacity} items, so the batch could never be filled"
            )
        if wanted.reader and wanted.reader.used > wanted.reader.kept:
            raise InvalidInput("reader.used is above reader.kept")
        if wanted.window:
            raise InvalidInput("the table is a queue, which holds no episodes to cut a window from")
        if wanted.where:
            raise InvalidInput(
                "the table is a queue, which never evicts, so the items that `where` left out "
                "would fill it for ever; use another sampler with max_uses=1, or filter the batch"
            )
        super().check_draw(wanted)

    def draw_batch(self, spec: BatchSpec, now_s: float, may_evict: bool) -> None:
        """A queue has no fast draw, since its readers need leases."""
        return

    def _take(self, items: Population, wanted: Wanted) -> list[Found] | None:
        parts = self._parts
        leases = self._leases
        if wanted.reader:
            parts.counters.count_returned(leases.settle(wanted.reader))
        count = sum(wanted.counts)
        if not count:
            return []
        self._needed = max(count, parts.min_size)
        if leases.returned_count + self.size < self._needed:
            return None
        # A reader that keeps up is at most one segment behind, and its items are never copied.
        leases.copy_out(parts.store.segments_freed - 1)
        rest = max(count - leases.returned_count, 0)
        found = leases.take_returned(count - rest)
        if rest:
            found.append(wanted.oldest.rows(slice(rest)) if wanted.oldest else self.oldest(rest))
            parts.remove(parts.index.oldest(rest))
        if wanted.reader:
            leases.grant(wanted.reader.id, found)
        return found

    def oldest(self, count: int) -> Found:
        """The next items after any returned ones. Read cold ones, and pass `Wanted.oldest`."""
        index = self._parts.index
        return self._parts.found_at(index.slots_of(index.live_among(index.oldest(count))))

    def scan(self, from_key: int, max_items: int, where: Where | None = None) -> Found:
        for returned in self._leases.returned:
            part = self._filtering.matching_rows(returned, where) if where else returned
            if len(part.keys) and part.keys[-1] >= from_key:
                start = int(part.keys.searchsorted(from_key))
                return part.rows(slice(start, start + max_items))
        return super().scan(from_key, max_items, where)

    def get(self, item_keys: Ints) -> Found:
        is_returned = np.isin(item_keys, self._returned_keys())
        stored = super().get(item_keys[~is_returned])
        if self.schema is None or not is_returned.any():
            return stored
        schema = self.schema
        returned = [
            part.rows(np.flatnonzero(np.isin(part.keys, item_keys)))
            for part in self._leases.returned
        ]
        if read := stored.read:
            parts = [*returned, stored]
            priorities = np.concatenate([part.priorities for part in parts])
            return stored._replace(
                keys=item_keys,
                priorities=priorities[_rows_with(parts, item_keys)],
                read=lambda: _joined(schema, [*returned, read()], item_keys),
            )
        return _joined(schema, [*returned, stored], item_keys)

    def drawable_keys(
        self, from_key: int, max_items: int, window: Window | None, where: Where | None
    ) -> Ints:
        returned = self._returned_keys(where)
        stored = super().drawable_keys(from_key, max_items, window, where)
        return np.append(returned[returned >= from_key], stored)[:max_items]

    def is_drawable(self, item_keys: Ints, window: Window | None, where: Where | None) -> Bools:
        is_stored = super().is_drawable(item_keys, window, where)
        return is_stored | np.isin(item_keys, self._returned_keys(where))

    def stored_from(self, from_key: int, max_items: int) -> Found:
        return self.scan(from_key, max_items)

    def delete(self, item_keys: Ints) -> int:
        deleted = super().delete(item_keys)
        of_returned = self._leases.delete_returned(item_keys)
        self._parts.counters.count_deleted(of_returned, self.size)
        return deleted + of_returned

    def write(self, item_keys: Ints, new: FieldValues) -> Ints:
        """Returned items are live, as for `delete`. Those that a reader holds have left."""
        live = super().write(item_keys, new)
        if self.schema is None:
            return live
        for at, part in enumerate(self._leases.returned):
            part, written = writing.rewritten(part, self.schema, item_keys, new)
            if len(written):
                self._leases.replace_returned(at, part)
                live = np.union1d(live, written)
        return live

    def clear(self) -> None:
        super().clear()
        self._leases.clear()
        self._needed = 0

    @property
    def lease_version(self) -> int:
        """Rises at every change of the leases. It is 0 if there has never been one."""
        return self._leases.version

    def lease_snapshot(self) -> LeaseSnapshot:
        return self._leases.snapshot()

    def lapse_leases(self, elapsed_s: float) -> int:
        """Lets time pass, and takes back the items of silent readers. Returns how many."""
        returned = self._leases.lapse(elapsed_s)
        self._parts.counters.count_returned(returned)
        return returned

    def restore_leases(self, record: LeaseRecord, leased: Sequence[Stored]) -> None:
        """`leased` has the items that the record names, with their `keys`, in any order."""
        self._leases.restore(record, _in_order_of_key(self.schema, leased))

    def _returned_keys(self, where: Where | None = None) -> Ints:
        """Rising."""
        parts = self._leases.returned
        if where:
            parts = [self._filtering.matching_rows(part, where) for part in parts]
        return np.sort(np.concatenate([np.zeros(0, np.int64), *(part.keys for part in parts)]))

    def _hidden(self) -> int:
        return max(self.size - self.settings.capacity, 0)


def _rows_with(parts: Sequence[Found], item_keys: Ints) -> Ints:
    """For each key, a row that has it, counting through all the parts."""
    all_keys = np.concatenate([part.keys for part in parts])
    order = all_keys.argsort()
    return order[all_keys.searchsorted(item_keys, sorter=order)]


def _joined(schema: Schema, parts: Sequence[Found], item_keys: Ints) -> Found:
    """The items with these keys, out of parts that are in memory."""
    parts = [part for part in parts if len(part.keys)]
    layout = blocks.layout_of(schema, ())
    plain = [blocks.to_plain(schema, p.items.blocks(Scratch()), len(p.keys)) for p in parts]
    items = Located.in_blocks([(block, layout, 0.0) for block in plain])
    rows = _rows_with(parts, item_keys)
    priorities = np.concatenate([part.priorities for part in parts])
    return Found(item_keys, priorities[rows], np.ones(len(rows)), items.rows(rows))


def _in_order_of_key(schema: Schema | None, stored: Sequence[Stored]) -> Found | None:
    if not (schema and stored):
        return None
    item_keys = np.concatenate([each.keys for each in stored if each.keys is not None])
    priorities = np.concatenate([each.priorities for each in stored])
    located = Located.in_blocks(
        [(each.block, blocks.layout_of(schema, each.block.splits), each.born_s) for each in stored]
    )
    return Found(item_keys, priorities, np.ones(len(item_keys)), located).rows(item_keys.argsort())

"""The half of `Table` that says what it holds, and reads items. No read counts as sampling."""

from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core import keys, settings_ids, windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.filters import Where
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import (
    episode_calls,
)
from apex_replay_server.table.byte_limits import ByteLimits
from apex_replay_server.table.items import Found, Priorities
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.store.log_index import LogIndex
from apex_replay_server.table.table_options import ShardPosition, TableOptions
from apex_replay_server.table.where.filtering import Filtering


class ReadableTable:
    """Owns the table's parts. It has no lock."""

    def __init__(
        self,
        options: TableOptions,
        shard: ShardPosition,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        self.shard = shard
        self._own_shard = range(shard.index, shard.index + 1)
        self._parts = Parts(options, shard, first_serial, rng)
        self._bytes = ByteLimits(self._parts)
        self._filtering = Filtering(self._parts)
        self._note_options()

    def _note_options(self) -> None:
        """Works out again what follows from the options."""
        parts = self._parts
        sampler = parts.views.of_all.sampler
        self.options = parts.options
        self.settings = parts.options.settings
        self._fixed_stats = pb.Stats(
            shard_index=self.shard.index,
            settings_id=settings_ids.of(self.settings),
            law_id=settings_ids.of_masses(self.settings),
            uses_alpha=sampler.uses_alpha,
            has_fixed_masses=sampler.has_fixed_masses,
            has_unit_masses=parts.views.of_all.has_unit_masses,
            is_ordered=sampler.is_ordered,
        )

    # What it holds

    @property
    def schema(self) -> Schema | None:
        return self._parts.schema

    @property
    def key_order(self) -> list[int]:
        return self.schema.key_order if self.schema else []

    @property
    def size(self) -> int:
        return len(self._parts.index)

    @property
    def size_bytes(self) -> int:
        return self._parts.store.size_bytes

    @property
    def first_key(self) -> int:
        return self._parts.index.first_key

    @property
    def next_key(self) -> int:
        return self._parts.index.next_key

    @property
    def dropped_for_bytes(self) -> int:
        return self._bytes.dropped_items

    @property
    def has_log(self) -> bool:
        """Whether it may outgrow memory, so that some of its items may be cold."""
        return self._parts.store.log is not None

    @property
    def log_index(self) -> LogIndex | None:
        """Where the log has each item, if it `has_log`. A clear makes a new one."""
        return self._parts.store.log

    def stats(self) -> pb.Stats:
        parts = self._parts
        counters = parts.counters
        view = parts.views.of_all
        inserted = parts.index.span.stop
        size = view.size
        used_up = counters.used_up + len(parts.index) - size  # hidden items have left, for clients
        mass, min_mass = view.reported_totals()
        stats = pb.Stats(
            size=size,
            mass=mass,
            min_mass=min_mass,
            max_priority=view.tree.max_priority,
            episodes=parts.store.episodes.count,
            size_bytes=parts.store.size_bytes,
            cold_bytes=parts.store.cold_bytes,
            inserted=inserted,
            next_key=parts.index.next_key,
            sampled=counters.sampled,
            trimmed=max(inserted - size - counters.deleted - used_up, 0),
            deleted=counters.deleted,
            stale_updates=counters.stale_updates,
            refusals=counters.refusals,
            total_sample_age_s=counters.total_sample_age_s,
            lead_offset=counters.lead_offset,
            min_size_share=counters.min_size_share,
            can_lengthen_warm_up=counters.can_lengthen_warm_up,
            schema_id=parts.schema.id if parts.schema else 0,
        )
        if used_up or parts.uses:
            stats.used_up = used_up
            stats.uses_left = parts.uses.left if parts.uses else 0
        if self._bytes.dropped_items:
            stats.trimmed_for_bytes = self._bytes.dropped_items
        stats.MergeFrom(self._fixed_stats)
        return stats

    # Reads

    def prepare_filter(self, where: Where) -> Iterator[Callable[[], None] | None]:
        """Reads the values that a filter needs, in slices. Else a draw or scan does so at once.

        A function that it yields reads the disk. Call that, on any thread, before going on.
        """
        return self._filtering.prepare(where)

    def get(self, item_keys: Ints) -> Found:
        slots, live_count = self._look_up(item_keys)
        if self._parts.uses:
            slots[~self._parts.views.of_all.contains(slots)] = -1
            live_count = int(np.count_nonzero(slots >= 0))
        if live_count < len(slots):
            raise InvalidInput(
                f"the item with key {item_keys[slots.argmin()]} is gone: it was trimmed, "
                "deleted, used up or cleared, or it belongs to another table or to the time before "
                "a restart"
            )
        return self._parts.found_at(slots)

    def scan(self, from_key: int, max_items: int, where: Where | None = None) -> Found:
        """The oldest items whose keys are at least `from_key`, of those that match any filter."""
        return self._parts.found_at(self._filtering.matching_from(from_key, max_items, where))

    def stored_from(self, from_key: int, max_items: int) -> Found:
        """As `scan`, with the hidden items too."""
        index = self._parts.index
        return self._parts.found_at(index.slots_of(index.live_from(from_key, max_items)))

    def drawable_keys(
        self, from_key: int, max_items: int, window: windows.Window | None, where: Where | None
    ) -> Ints:
        """Those that a draw with this window and filter chooses among, rising from `from_key`."""
        slots = self._filtering.matching_from(from_key, max_items, where, window)
        return self._parts.index.items_at(slots)[1]

    def is_drawable(
        self, item_keys: Ints, window: windows.Window | None, where: Where | None
    ) -> Bools:
        """Whether each key is one of `drawable_keys`."""
        slots, _ = self._look_up(item_keys)
        is_drawable = slots >= 0
        is_drawable[is_drawable] = self._filtering.are_drawable(slots[slots >= 0], window, where)
        return is_drawable

    def highest(self, count: int) -> Found:
        """Up to `count` items of the highest priorities above 0, highest first."""
        return self._parts.found_at(self._parts.views.of_all.tree.highest(count))

    def labels(self, item_keys: Ints) -> Ints:
        """For live steps, each one's episode and its position there. Empty for other items."""
        store = self._parts.store
        if not store.episodes.count:
            return np.zeros((0, 2), np.int64)
        return store.episodes.labels(store.index.numbers_of(item_keys))

    def episode_ends(self, item_keys: Ints) -> Bools:
        """For live steps, whether each has ended its episode. Empty for other items."""
        return episode_calls.ends(self._parts, item_keys)

    def episode_keys(self, item_keys: Ints) -> Ints:
        """Of all the steps of these steps' episodes, in the order in which to delete them."""
        return episode_calls.keys_to_delete(self._parts, self.priorities_of(item_keys).keys)

    def windows_around(self, found: Found, window: windows.Window, plain: bool) -> Found:
        """For steps that `get` has just found."""
        return episode_calls.read_windows(self._parts, found, window, plain)

    def priorities_of(self, item_keys: Ints) -> Priorities:
        """Of those of these items that are live, each once."""
        return self._priorities_at(self._live_slots(item_keys))

    def priorities_from(self, from_key: int, max_items: int) -> Priorities:
        """As `scan`, without finding the items' bytes. It has hidden items too."""
        index = self._parts.index
        return self._priorities_at(index.slots_of(index.live_from(from_key, max_items)))

    def _priorities_at(self, slots: Ints) -> Priorities:
        view = self._parts.views.of_all
        item_keys = view.index.items_at(slots)[1]
        return Priorities(item_keys, view.tree.priorities(slots), view.reported_masses(slots))

    def _live_slots(self, item_keys: Ints) -> Ints:
        """Each once, in order of key."""
        slots, _ = self._look_up(np.unique(item_keys))
        return slots[slots >= 0]

    def _look_up(self, item_keys: Ints) -> tuple[Ints, int]:
        """Each key's slot, or -1 if its item is not live; and how many are."""
        item_keys = np.ascontiguousarray(item_keys)
        keys.check(item_keys, self._own_shard)
        return self._parts.index.live_slots(item_keys)

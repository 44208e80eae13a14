"""The fast path of a Local's draws and updates: no messages, and one kernel for most of each.

`TableService.sample` and `TableService.update` are its specification. With one seed, both give the
same batches.
"""

import time

import numpy as np

from apex_replay_proto import limits, pace
from apex_replay_proto.arrays import Array
from apex_replay_proto.in_process import BatchSpec, DirectDraw
from apex_replay_server.memory import kernels
from apex_replay_server.memory.items import Wanted
from apex_replay_server.memory.kernels.twin import PLACE_COLUMNS
from apex_replay_server.memory.located import groups_of
from apex_replay_server.shard.table_service import TableService


class DirectTable:
    """Owns nothing but copies of the table's settings. It is used under the ShardLock."""

    def __init__(self, service: TableService) -> None:
        self._service, self._table = service, service.table
        table, settings = service.table, service.table.settings
        # Then a draw that needs no trim only counts, and an update changes the tree in one call.
        self.is_safe_to_interrupt = kernels.IN_USE == "c" and not (
            service.journal or table.selector.needs_upkeep
        )
        self._min_size, self._has_ratio = max(settings.min_size, 1), settings.samples_per_insert > 0
        self._rule = (settings.epsilon, table.clip, limits.PRIORITY)

    def draw(self, spec: BatchSpec, may_trim: bool) -> DirectDraw | None:
        """None, with nothing changed, if the batch must wait, or a trim is due that may not run."""
        table = self._table
        size, normalize, stratified, replace = spec
        selector, table_size = table.selector, len(table.index.live)
        if not replace:
            selector.check(Wanted((size,), distinct=True))
        if table_size < self._min_size or (not may_trim and table.is_trim_due(1)):
            return None
        if self._has_ratio and not pace.batches_allowed(table.settings, table.lead(), size):
            return None
        drawn: DirectDraw | None
        if replace and (mass := selector.tree.mass):
            least = -1.0
            if normalize != "batch":
                least = selector.tree.min_mass / mass if normalize == "memory" else 1 / table_size
            drawn = self._draw_by_mass(size, stratified, least)
        elif not (drawn := self._draw_evenly(Wanted((size,), not stratified, not replace))):
            return None
        self._service.note_drawn()
        if self._has_ratio:
            table.charge(0, None)
        table.count_batches(1)
        return drawn

    def update(self, keys: Array, td_errors: Array) -> bool:
        """False, with nothing changed, unless they are ordinary arrays and every key is live."""
        table, count = self._table, keys.size
        slots, priorities = np.empty(count, np.int64), np.empty(count)
        live = table.index.live_for_kernels()
        if not kernels.active.read_updates(keys, td_errors, live, self._rule, slots, priorities):
            return False
        table.selector.set_priorities(slots, priorities)
        return True

    def _draw_by_mass(self, size: int, stratified: bool, least: float) -> DirectDraw:
        table = self._table
        selector, store = table.selector, table.store
        keys, layouts = np.empty(size, np.int64), np.empty(size, np.int64)
        values, places = np.empty((3, size)), np.empty((size, PLACE_COLUMNS), np.int64)
        age_us = kernels.active.draw_batch(
            selector.tree.for_kernels,
            table.index.for_kernels(),
            store.for_kernels(),
            selector.rng.random(2 * size if stratified else size),
            least,
            time.time() * 1e6,
            (keys, values, places, layouts),
        )
        table.count_drawn(size, age_us)
        assert table.schema is not None
        return keys, values, groups_of(store.segments, store.layouts, places, layouts), table.schema

    def _draw_evenly(self, wanted: Wanted) -> DirectDraw | None:
        """Without replacement, or with no mass at all: every item is as likely as any other."""
        table = self._table
        if not (parts := table.draw(wanted, time.time())):
            return None
        keys, priorities, _, items = parts[0]
        values = np.ones((3, len(keys)))
        values[0], values[1] = priorities, 1 / len(table.live)
        assert table.schema is not None
        return keys, values, items.groups(), table.schema

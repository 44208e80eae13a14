"""The fast path of a Local's draws and updates: no messages, and one kernel for most of each.

`ServedTable.sample` and `ServedTable.update` are its specification. With one seed, both give the
same batches.
"""

import time

import numpy as np

from apex_replay_core import limits, pace, windows
from apex_replay_core.arrays import Array
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_server.shard import draws
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.storage.disk_work import run_now
from apex_replay_server.table import kernels
from apex_replay_server.table.episodes.windows import cut
from apex_replay_server.table.items import Wanted
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS
from apex_replay_server.table.samplers.selectors import Selector
from apex_replay_server.table.store.located import groups_of


class DirectTable:
    """Owns nothing but copies of the table's settings. It is used under the ShardLock."""

    def __init__(self, service: ServedTable) -> None:
        self._service, self._table = service, service.table
        table, settings = service.table, service.table.settings
        # Then a draw that needs no trim only counts, and an update changes the tree in one call.
        self.is_safe_to_interrupt = kernels.IN_USE == "c" and not (
            service.disk.journal or table.selector.needs_upkeep
        )
        self._min_size, self._has_ratio = max(settings.min_size, 1), settings.samples_per_insert > 0
        self._rule = (settings.epsilon, table.clip, limits.PRIORITY)

    def draw(self, spec: BatchSpec, may_trim: bool) -> DirectDraw | None:
        """None, with nothing changed, if the batch must wait, or a trim is due that may not run."""
        table = self._table
        size, normalize, stratified, replace, window = spec
        wanted = None
        if window or not replace or not table.selector.tree.mass or table.cold:
            wanted = Wanted((size,), not stratified, not replace, window=window)
            draws.check_draw(self._service, wanted)
        if window and draws.lacks_view(self._service, window):
            if not may_trim:
                return None
            draws.add_view(self._service, window)
        if len(table.index) < self._min_size or (not may_trim and table.counters.is_trim_due(1)):
            return None
        if self._has_ratio and not pace.batches_allowed(
            table.settings, table.counters.lead(table.span.stop), size
        ):
            return None
        drawn: DirectDraw | None
        selector = table.selector_for(window) if window else table.selector
        if wanted is None or (replace and selector.tree.mass and not table.cold):
            drawn = self._draw_by_mass(selector, spec)
        elif not (drawn := self._draw_any(wanted, normalize)):
            return None
        self._service.reader_waited_at = -np.inf
        if self._has_ratio:
            table.counters.charge(0, None)
        table.count_batches(1)
        return drawn

    def update(self, keys: Array, td_errors: Array) -> bool:
        """False, with nothing changed, unless they are ordinary arrays and every key is live."""
        table, count = self._table, keys.size
        if len(table.laws) > 1 or table.laws[0].whole.selectors:  # Ctrl-C could leave them unequal
            return False
        slots, priorities = np.empty(count, np.int64), np.empty(count)
        live = table.index.live_for_kernels()
        if not kernels.active.read_updates(keys, td_errors, live, self._rule, slots, priorities):
            return False
        if table.index.holes and table.index.are_holes(slots).any():
            return False
        table.selector.set_priorities(slots, priorities)
        return True

    def _draw_by_mass(self, selector: Selector, spec: BatchSpec) -> DirectDraw:
        table, store, tree, least = self._table, self._table.store, selector.tree, -1.0
        size, normalize, stratified, _, window = spec
        if normalize != "batch":
            least = tree.min_mass / tree.mass if normalize == "memory" else 1 / selector.size
        keys, layouts = np.empty(size, np.int64), np.empty(size, np.int64)
        values, places = np.empty((3, size)), np.empty((size, PLACE_COLUMNS), np.int64)
        age_us = kernels.active.draw_batch(
            tree.for_kernels,
            table.index.for_kernels(),
            store.for_kernels(),
            selector.rng.random(2 * size if stratified else size),
            least,
            time.time() * 1e6,
            (keys, values, places, layouts),
        )
        table.counters.count_drawn(size, age_us)
        assert table.schema is not None
        if window:
            steps = table.steps_for(table.index.numbers_of(keys), window)
            cuts = cut(steps, plain=False)
            return keys, values, cuts, windows.schema_of(table.schema, window), steps.keys
        groups = groups_of(store.segments, store.layouts, places, layouts)
        return keys, values, groups, table.schema, None

    def _draw_any(self, wanted: Wanted, normalize: str) -> DirectDraw | None:
        table = self._table
        if not (parts := table.draw(wanted, time.time())):
            return None
        found, selector = (
            run_now(self._service.disk.load(parts[0])),
            table.selector_for(wanted.window),
        )
        values, mass = np.ones((3, len(found.keys))), selector.tree.mass
        values[0], values[1] = found.priorities, found.masses / mass if mass else 1 / selector.size
        if mass:
            least = 1 / selector.size if normalize == "none" else selector.tree.min_mass / mass
            with np.errstate(over="ignore", divide="ignore"):
                values[2] = values[1] / (values[1].min() if normalize == "batch" else least)
        assert table.schema is not None
        schema = windows.schema_of(table.schema, wanted.window) if wanted.window else table.schema
        return found.keys, values, found.groups(), schema, found.step_keys

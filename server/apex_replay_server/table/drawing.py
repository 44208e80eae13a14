"""Turns a view's choice of slots into a batch: the general way, and a Local's one-kernel way.

With one seed, both ways give the same batches.
"""

from typing import Any

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_server.table import kernels
from apex_replay_server.table.episodes.cutting import WindowSteps, cut, steps_for
from apex_replay_server.table.items import Found, Wanted
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.views import View

_LOWEST_IN_BATCH = -1.0  # as the kernel's `least`
# NumPy's sum would add a third to the time of a small draw.
_MOST_ADDED_IN_PYTHON = 256

# The tree, the index and the store, as the kernel `draw_batch` takes them.
KernelTables = tuple[Any, Any, Any]


def check(parts: Parts, wanted: Wanted) -> None:
    """Refuses what the table's sampler, or its items, could never give."""
    views = parts.views
    if wanted.distinct and (views.has_bias or not views.of_all.sampler.has_unit_masses):
        settings = parts.options.settings
        raise InvalidInput(
            "replace=False needs equal masses: the sampler 'uniform' and no terminal_bias. "
            f"This table has {settings.sampler!r} and {settings.terminal_bias:g}."
        )
    window = wanted.window
    if window and parts.schema:
        windows.schema_of(parts.schema, window)
        draws = sum(wanted.counts)
        most = windows.most_draws(parts.schema, window)
        if draws > most:
            raise InvalidInput(
                f"{draws:,} windows of {windows.steps_read(window):,} steps are too much for "
                f"one draw, which takes {most:,} of them; use a smaller batch or window"
            )


def draw_from(parts: Parts, view: View, wanted: Wanted) -> Found | None:
    """None if the view cannot give the items now.

    With several shards, clients see to min_size, and say when to draw although there is no mass.
    """
    if parts.shard.count == 1:
        if len(parts.index) < parts.min_size and not wanted.ignores_min_size:
            return None
    elif not (view.tree.mass or wanted.allow_massless):
        return None
    if view.size < (max(wanted.counts) if wanted.distinct else 1):
        return None
    slots = view.select(wanted.counts, wanted.independent, wanted.distinct)
    found = parts.found_at(slots, view)
    if not wanted.window:
        return found
    steps = _window_steps(parts, parts.index.items_at(slots)[0], wanted.window)

    def cut_windows() -> Found:
        return Found(*found[:4], cut(steps, wanted.plain), step_keys=steps.keys)

    if steps.located.log:
        return Found(*found[:4], read=cut_windows, step_keys=steps.keys)
    return cut_windows()


def count_items(parts: Parts, found: Found, now_s: float) -> None:
    """Counts drawn items and their ages. `draw_by_kernel` does that by itself."""
    born_us = found.items.born_us
    now_us = int(now_s * 1e6)
    if len(born_us) <= _MOST_ADDED_IN_PYTHON:
        total_age_us = len(born_us) * now_us - sum(born_us.tolist())
    else:
        total_age_us = (now_us - born_us).sum(dtype=np.float64).item()
    parts.counters.count_drawn(len(born_us), total_age_us)


def as_batch(parts: Parts, view: View, found: Found, spec: BatchSpec) -> DirectDraw:
    """Adds the probabilities that a service's client would compute. It reads any cold items."""
    assert parts.schema is not None
    _, normalize, _, _, window = spec
    if found.read:
        found = found.read()
    values = np.ones((3, len(found.keys)))
    values[0] = found.priorities
    if view.tree.mass:
        values[1] = found.masses / view.sampler.shard_mass()
        least = values[1].min() if normalize == "batch" else _least_probability(view, normalize)
        with np.errstate(over="ignore", divide="ignore"):
            values[2] = values[1] / least
    else:
        values[1] = 1 / view.size
    schema = windows.schema_of(parts.schema, window) if window else parts.schema
    return found.keys, values, found.groups(), schema, found.step_keys


def draw_by_kernel(parts: Parts, view: View, spec: BatchSpec, now_s: float) -> DirectDraw:
    """`draw_from` and `as_batch` in one, for a draw by mass, with replacement, from memory."""
    assert parts.schema is not None
    tables = kernel_tables(parts, view)
    keys, values, places, layouts, age_us = run_kernel(tables, view, spec, now_s)
    parts.counters.count_drawn(len(keys), age_us)
    if window := spec[4]:
        return with_windows(parts, keys, values, parts.index.numbers_of(keys), window)
    return keys, values, parts.store.groups(places, layouts), parts.schema, None


def with_windows(
    parts: Parts, keys: Ints, values: Floats, numbers: Ints, window: windows.Window
) -> DirectDraw:
    """The batch of the windows around the steps that `run_kernel` has drawn."""
    assert parts.schema is not None
    steps = _window_steps(parts, numbers, window)
    schema = windows.schema_of(parts.schema, window)
    return keys, values, cut(steps, plain=False), schema, steps.keys


def kernel_tables(parts: Parts, view: View) -> KernelTables:
    """They hold until items come or go."""
    return view.tree.for_kernels, parts.index.for_kernels(), parts.store.for_kernels()


def run_kernel(
    tables: KernelTables, view: View, spec: BatchSpec, now_s: float, pending_items: int = 0
) -> tuple[Ints, Floats, Ints, Ints, float]:
    """Draws a batch, and gives the `out` of the kernel `draw_batch` and the items' total age."""
    size, normalize, stratified, _, _ = spec
    least = _LOWEST_IN_BATCH
    if normalize != "batch":
        least = _least_probability(view, normalize, pending_items)
    keys = np.empty(size, np.int64)
    values = np.empty((3, size))
    places = np.empty((size, PLACE_COLUMNS), np.int64)
    layouts = np.empty(size, np.int64)
    tree, index, store = tables
    randoms = view.sampler.rng.random(2 * size if stratified else size)
    out = (keys, values, places, layouts)
    age_us = kernels.active.draw_batch(tree, index, store, randoms, least, now_s * 1e6, out)
    return keys, values, places, layouts, age_us


def _least_probability(view: View, normalize: str, pending_items: int = 0) -> float:
    """The probability whose weight is 1, under "memory" and "none"."""
    if normalize == "memory":
        return view.tree.min_mass / view.tree.mass
    return 1 / (view.size + pending_items)


def _window_steps(parts: Parts, numbers: Ints, window: windows.Window) -> WindowSteps:
    assert parts.schema is not None
    store = parts.store
    keys_of = store.index.numbering.keys
    return steps_for(
        window, numbers, parts.schema, store.episodes, store.locate, keys_of, parts.rng
    )

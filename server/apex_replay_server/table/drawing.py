"""Turns a view's choice of slots into a batch: the general way, and a Local's one-kernel way.

With one seed, both ways give the same batches.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import episode_calls, fresh, kernels
from apex_replay_server.table.episodes.cutting import check_draws, cut
from apex_replay_server.table.items import Found, Wanted
from apex_replay_server.table.kernels.twin import PLACE_COLUMNS
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.population import Population
from apex_replay_server.table.view import View

_LOWEST_IN_BATCH = -1.0  # as the kernel's `least`
# NumPy's sum would add a third to the time of a small draw.
_MOST_ADDED_IN_PYTHON = 256

# The tree, the index and the store, as the kernel `draw_batch` takes them.
KernelTables = tuple[Any, Any, Any]


class Totals(NamedTuple):
    """Of a population before a draw, which under max_uses changes it."""

    size: int
    mass: float
    min_mass: float
    reported_mass: float
    is_ordered: bool

    @classmethod
    def of(cls, items: Population) -> Self:
        is_ordered = items.sampler.is_ordered
        return cls(items.size, items.mass, items.min_mass, items.reported_mass, is_ordered)


def check(parts: Parts, wanted: Wanted) -> None:
    """Refuses windows that the table's items could never give."""
    if wanted.window and parts.schema:
        check_draws(parts.schema, wanted.window, sum(wanted.counts), parts.store.episodes)


def draw_from(parts: Parts, items: Population, wanted: Wanted) -> Found | None:
    """None if there are too few items now."""
    if is_warming_up(parts, wanted) or (chosen := choose(parts, items, wanted)) is None:
        return None
    slots, offer = chosen
    return found_for(parts, slots, items.reported_masses(slots), wanted, offer)


def is_warming_up(parts: Parts, wanted: Wanted) -> bool:
    """With several shards, clients see to min_size."""
    is_short = parts.views.of_all.size < parts.min_size and not wanted.ignores_min_size
    return is_short and parts.shard.count == 1


def found_for(
    parts: Parts,
    slots: Ints,
    masses: Floats,
    wanted: Wanted,
    offer: pb.Offer | None,
    uses: Ints | None = None,
) -> Found:
    """The items in the slots that have been chosen, or their windows."""
    numbers, item_keys, in_blocks = parts.index.items_at(slots)
    priorities = parts.views.of_all.tree.priorities(slots)
    located = parts.store.locate(numbers, in_blocks)
    if offer:
        born_us = parts.store.times.born_us(slots, located.born_us)
        offer.born_us = born_us[fresh.offered_rows(wanted, offer)].tobytes()
    found = Found(item_keys, priorities, masses, located, offer=offer, uses=uses).readable()
    if not (wanted.window and len(slots)):
        return found
    steps = episode_calls.window_steps(parts, numbers, wanted.window, parts.rng)
    return episode_calls.with_windows(found, steps, wanted.plain)


def choose(parts: Parts, items: Population, wanted: Wanted) -> tuple[Ints, pb.Offer | None] | None:
    """The slots of each batch in turn, and any offer less its times; or None if there are too few.

    With several shards, clients say when to draw although there is no mass.
    """
    may_draw = items.mass > 0 or wanted.allow_massless or parts.shard.count == 1
    if wanted.fresh is not None:
        return fresh.choose(items, wanted, may_draw)
    if wanted.wants_offer:
        batches, turns = zip(*(items.offer(may_draw * n) for n in wanted.counts), strict=True)
        offer = pb.Offer(counts=map(len, batches), turns=np.concatenate(turns).tobytes())
        return np.concatenate(batches), offer
    is_distinct = wanted.distinct or items.sampler.is_ordered
    if not may_draw or items.size < (max(wanted.counts) if is_distinct else 1):
        return None
    slots = items.select(wanted.counts, wanted.independent, wanted.distinct)
    if len(slots) < sum(wanted.counts):  # too few of the items have any mass
        return None
    return slots, None


def count_request(parts: Parts, found: list[Found], wanted: Wanted, now_s: float) -> None:
    """Counts a request's items as sampled, and charges them to the ratio."""
    counters = parts.counters
    sampled = counters.sampled
    # Under max_uses all that is offered counts, until the reader gives back the rest.
    charged = None if parts.uses and wanted.wants_offer else wanted.charged
    for part in found:
        if not part.offer or charged is None:
            count_items(parts, part, now_s)
        elif len(part.keys):
            mean_age_us = now_s * 1e6 - part.items.born_us.mean().item()
            counters.count_drawn(charged, charged * mean_age_us)
    counters.charge(0 if charged is None else counters.sampled - sampled - charged, wanted.warm_up)


def count_items(parts: Parts, found: Found, now_s: float) -> None:
    """Counts drawn items and their ages. `draw_by_mass` does that by itself."""
    born_us = found.items.born_us
    now_us = int(now_s * 1e6)
    if len(born_us) <= _MOST_ADDED_IN_PYTHON:
        total_age_us = len(born_us) * now_us - sum(born_us.tolist())
    else:
        total_age_us = (now_us - born_us).sum(dtype=np.float64).item()
    parts.counters.count_drawn(len(born_us), total_age_us)


def as_batch(parts: Parts, items: Totals, found: Found, spec: BatchSpec) -> DirectDraw:
    """Adds the probabilities that a service's client would compute. It reads any cold items."""
    assert parts.schema is not None
    normalize = spec[1]
    window = spec[4]
    if found.read:
        found = found.read()
    values = np.ones((3 if found.uses is None else 4, len(found.keys)))
    values[0] = found.priorities
    if found.uses is not None:
        values[3] = found.uses
    if not items.mass:
        values[1] = 1 / items.size
    elif not items.is_ordered:  # which leaves nothing to chance
        values[1] = found.masses / items.reported_mass
        least = values[1].min() if normalize == "batch" else _least_probability(items, normalize)
        with np.errstate(over="ignore", divide="ignore"):
            values[2] = values[1] / least
    schema = windows.schema_of(parts.schema, window) if window else parts.schema
    return found.keys, values, found.groups(), schema, found.step_keys


def draw_by_mass(parts: Parts, items: Population, spec: BatchSpec, now_s: float) -> DirectDraw:
    """`draw_from` and `as_batch` in one, for a draw by mass, with replacement, from memory."""
    assert parts.schema is not None
    if isinstance(items, View) and not parts.index.key_column:
        drawn = run_kernel(kernel_tables(parts, items), items, spec, now_s)
    else:
        drawn = _run_in_steps(parts, items, spec, now_s)
    keys, values, places, layouts, age_us = drawn
    parts.counters.count_drawn(len(keys), age_us)
    if window := spec[4]:
        return with_windows(parts, keys, values, parts.index.numbers_of(keys), window)
    return keys, values, parts.store.groups(places, layouts, keys), parts.schema, None


def with_windows(
    parts: Parts, keys: Ints, values: Floats, numbers: Ints, window: windows.Window
) -> DirectDraw:
    """The batch of the windows around the steps that `run_kernel` has drawn."""
    assert parts.schema is not None
    steps = episode_calls.window_steps(parts, numbers, window, parts.rng)
    schema = windows.schema_of(parts.schema, window)
    return keys, values, cut(steps, plain=False), schema, steps.keys


def kernel_tables(parts: Parts, view: View) -> KernelTables:
    """They hold until items come or go."""
    return view.tree.for_kernels, parts.index.for_kernels(), parts.store.for_kernels()


def run_kernel(
    tables: KernelTables, view: View, spec: BatchSpec, now_s: float, pending_items: int = 0
) -> tuple[Ints, Floats, Ints, Ints, float]:
    """Draws a batch, and gives the `out` of the kernel `draw_batch` and the items' total age."""
    size, normalize, stratified = spec[:3]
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


def _run_in_steps(
    parts: Parts, items: Population, spec: BatchSpec, now_s: float
) -> tuple[Ints, Floats, Ints, Ints, float]:
    """As `run_kernel`, for a tree that is not in order of slot, or keys that are in a column."""
    size, normalize, stratified = spec[:3]
    slots = items.select_by_sampler((size,), not stratified)
    numbers, keys, in_blocks = parts.index.items_at(slots)
    places = np.empty((size, PLACE_COLUMNS), np.int64)
    layouts = np.empty(size, np.int64)
    born_us = np.empty(size, np.int64)
    kernels.active.locate(*parts.store.for_kernels(), in_blocks, numbers, places, layouts, born_us)
    tree = items.view.tree
    values = np.empty((3, size))
    values[0] = tree.priorities(slots)
    chances = np.divide(tree.masses(slots), items.mass, out=values[1])
    if normalize == "batch":
        least = chances.item(chances.argmin())
    else:
        least = _least_probability(items, normalize)
    with np.errstate(over="ignore", divide="ignore"):
        np.divide(chances, least, out=values[2])
    return keys, values, places, layouts, np.add.reduce(now_s * 1e6 - born_us).item()


def _least_probability(items: Totals | Population, normalize: str, pending_items: int = 0) -> float:
    """The probability whose weight is 1, under "memory" and "none"."""
    if normalize == "memory":
        return items.min_mass / items.mass
    return 1 / (items.size + pending_items)

"""What a draw chooses among, and the ways to choose: with replacement, without, or in order.

A draw without replacement takes one item after another from those left. It is run as a race: each
item arrives after an exponential time whose rate is its mass, and the batch is the first to arrive.
Races on different shards are independent, so the first arrivals of all shards are exactly such a
draw from the whole table.
"""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_server.table.samplers.sampler import Sampler, random_points

if TYPE_CHECKING:
    from apex_replay_server.table.view import View

_NO_SLOTS = np.zeros(0, np.int64)
_SPARE_ARRIVALS = 16


class Population:
    """Some live items, with their masses: a view's, or those of a view that match a filter."""

    sampler: Sampler

    # What a subclass defines

    @property
    def view(self) -> "View":
        """The view whose tree has these items' priorities and masses."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def mass(self) -> float:
        raise NotImplementedError

    @property
    def min_mass(self) -> float:
        """The smallest mass above 0, or 0 if there is none."""
        raise NotImplementedError

    def contains(self, slots: Ints) -> Bools:
        """For slots of the index's span."""
        raise NotImplementedError

    def members(self) -> Ints:
        """The slots of all of its items, oldest first."""
        raise NotImplementedError

    def find(self, points: Floats) -> Ints:
        """The slots at these points of the running sum of masses; never one of mass 0."""
        raise NotImplementedError

    def select_by_sampler(self, counts: Sequence[int], independent: bool) -> Ints:
        """As `Sampler.select`."""
        raise NotImplementedError

    def without(self, slots: Ints) -> AbstractContextManager[None]:
        """Meanwhile `mass` and `find` leave out these distinct items. Do not change any."""
        raise NotImplementedError

    # What follows from that

    def slots_at(self, positions: Ints) -> Ints:
        """The slots of the items at these positions, 0 being the oldest."""
        return self.members()[positions]

    def select(self, counts: Sequence[int], independent: bool, distinct: bool) -> Ints:
        """The slots of counts[i] items for each batch i in turn. It must have some item.

        If they must be distinct, or the sampler is ordered, a batch is short if too few are left.
        """
        if distinct and not self.sampler.is_ordered:
            return np.concatenate([self._race(count, with_times=False)[0] for count in counts])
        if self.mass:
            return self.select_by_sampler(counts, independent)
        points = random_points(self.sampler.rng, counts, independent, self.size)
        return self.slots_at(np.minimum(points.astype(np.int64), self.size - 1))

    def offer(self, count: int) -> tuple[Ints, Floats]:
        """Up to `count` distinct items for a merge of shards: their slots, and rising turns."""
        if not (count and self.size):
            return _NO_SLOTS, np.zeros(0)
        if self.sampler.is_ordered:
            slots = self.select_by_sampler((count,), independent=False)
            return slots, -self.view.tree.priorities(slots)
        slots, times = self._race(count, with_times=True)
        return slots, times / self._scale()

    @property
    def reported_mass(self) -> float:
        return self.sampler.shard_mass() if self.sampler.scales_masses else self.mass

    def reported_masses(self, slots: Ints) -> Floats:
        """As clients are told them: scaled so that all add up to the sampler's `shard_mass`."""
        masses = self.view.tree.masses(slots)
        return masses * self._scale() if self.sampler.scales_masses else masses

    def reported_totals(self) -> tuple[float, float]:
        """The sum of the reported masses, and the least of them above 0."""
        scale = self._scale() if self.sampler.scales_masses else 1.0
        return self.mass * scale, self.min_mass * scale

    def _scale(self) -> float:
        mass = self.mass
        return self.reported_mass / mass if mass else 1.0

    def _race(self, count: int, with_times: bool) -> tuple[Ints, Floats]:
        """The first items to arrive, and when. One of mass 0 takes part only if all are so."""
        if self.mass and not self.view.has_unit_masses:
            return self._race_by_mass(count)
        rng = self.sampler.rng
        size = self.size
        count = min(count, size)
        positions = rng.choice(size, count, replace=False)
        times = np.zeros(0)
        if with_times:
            times = (rng.standard_exponential(count) / (size - np.arange(count))).cumsum()
        if self.mass and size < len(self.view.index.span):
            return self.find(np.add(positions, 0.5)), times  # which needs no scan
        return self.slots_at(positions), times

    def _race_by_mass(self, count: int) -> tuple[Ints, Floats]:
        """Draws with replacement are the arrivals of a Poisson process, whose repeats are ignored.

        If a few items hold most of the mass, nearly all are repeats. So each further round leaves
        out those that have arrived, which changes nothing for the others.
        """
        rng = self.sampler.rng
        slots = _NO_SLOTS
        times = np.zeros(0)
        now = 0.0
        while (missing := count - len(slots)) > 0:
            with self.without(slots) if len(slots) else contextlib.nullcontext():
                if not (mass := self.mass):
                    break
                tries = missing + missing // 8 + _SPARE_ARRIVALS
                arrivals = self.find(rng.random(tries) * mass)
            with np.errstate(over="ignore"):
                arrived_at = now + rng.standard_exponential(tries).cumsum() / mass
            now = arrived_at.item(-1)
            firsts = np.sort(np.unique(arrivals, return_index=True)[1])[:missing]
            slots = np.append(slots, arrivals[firsts])
            times = np.append(times, arrived_at[firsts])
        return slots, times

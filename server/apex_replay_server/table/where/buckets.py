"""Draws from the items that lie within any bounds, with no scan. See bucket_layout.py first.

For given bounds, a bucket is inside, outside, or at the edge, and only the items of those at the
edge are tested. The others' masses are then taken out of the second tree, by their leaves at the
edge and by their nodes outside it, and an ordinary draw from that tree is exact. When too many
buckets are at the edge, they are sorted among themselves.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.filters import HIGHEST_CODE, LOWEST_CODE, Ranges
from apex_replay_server.table.population import Population
from apex_replay_server.table.samplers.sampler import random_points
from apex_replay_server.table.view import View
from apex_replay_server.table.where.bucket_layout import BucketLayout
from apex_replay_server.table.where.tested_fields import TestedFields, in_ranges

# To sort a bucket takes about as long as to test it in so many draws. Sorting waits until the tests
# have cost as much, so it at most doubles their time even where it does not help.
_TESTS_PER_SORT = 12
_MANY_MATCHES = 1 << 15


class Buckets(BucketLayout, Population):
    """For one view and some fields. As a Population it has the items that `narrow` last chose.

    It suits a sampler under which an item's mass depends on no other item.
    """

    def __init__(self, view: View, tested: TestedFields, ranges: Ranges) -> None:
        super().__init__(view, tested, ranges)
        self.sampler = view.sampler
        self._is_chosen = False  # the tree is masked for `ranges`

    def narrow(self, ranges: Ranges, batches: int) -> Population:
        was_chosen = self._is_chosen and ranges == self.ranges
        self._is_chosen = False
        self.ranges = ranges
        self._finish_build()
        if self.catch_up() or not was_chosen:
            self._finish_build()
            self._is_stale = True  # if Ctrl-C stops this
            self._choose()
            self._is_stale = False
        self._is_chosen = True
        return self

    # As a Population

    @property
    def view(self) -> View:
        return self.tracked

    @property
    def size(self) -> int:
        positions = self._positions_in(self._edge)
        is_left_out = (self._slots.take(positions) >= 0) & ~self._matches
        touched = self._counts[: self._used].dot(self._is_touched)
        return int(touched) - int(np.count_nonzero(is_left_out))

    @property
    def mass(self) -> float:
        return self._tree.mass

    @property
    def min_mass(self) -> float:
        least = self._node_mins[: self._used][self._chosen_masses > 0]
        return least.item(least.argmin()) if len(least) else 0.0

    def contains(self, slots: Ints) -> Bools:
        return self.view.contains(slots) & self._tested.match(self.ranges, slots)

    def members(self) -> Ints:
        slots = self._rows(self._slots)[self._is_touched.nonzero()[0]].reshape(-1)
        slots = slots[slots >= 0]
        slots = slots[self._tested.match(self.ranges, slots)]
        return slots[self.view.index.numbers_at(slots).argsort()]

    def find(self, points: Floats) -> Ints:
        return self._slots.take(self._tree.find(points))

    def select_by_sampler(self, counts: Sequence[int], independent: bool) -> Ints:
        if not self.sampler.is_ordered:
            return self.find(random_points(self.sampler.rng, counts, independent, self.mass))
        slots = self._highest(max(counts))
        return np.concatenate([slots[:count] for count in counts])

    @contextlib.contextmanager
    def without(self, slots: Ints) -> Iterator[None]:
        positions = self._position_of.get(slots) - 1
        self._is_stale = True  # if Ctrl-C stops this
        self._set_leaves(positions)
        self._mask_buckets(positions // self._width)
        yield
        self._set_leaves(positions, slots)
        self._mask_buckets(positions // self._width)
        self._is_stale = False

    def _highest(self, count: int) -> Ints:
        """The first items in an ordered sampler's order."""
        # The tree here knows nothing of age, so a search reads every item that ties. If many items
        # match, they are mostly found sooner among the first of the whole view.
        if (size := self.size) > _MANY_MATCHES:
            slots = self.sampler.select((2 * count * self.view.size // size,), independent=False)
            if len(slots := slots[self._tested.match(self.ranges, slots)]) >= count:
                return slots
        buckets = self._chosen_masses.nonzero()[0]
        positions = self._tree.highest_with_ties(self._level, buckets, count)
        slots = self._slots.take(positions)
        numbers = self.view.index.numbers_at(slots)
        return slots[np.lexsort((numbers, self._tree.priorities(positions)))[::-1]]

    # As a Tracker

    def state(self) -> dict[str, Array]:
        if self._unplaced or not (state := super().state()):
            return {}
        stop = self._used * self._width
        progress = [self._level, len(self._counts), self._next_position, self._wasted_tests]
        return state | {
            "progress": np.array(progress),
            "slots": self._slots[:stop].copy(),
            "codes": np.array([codes[:stop] for codes in self._codes]),
            "boxes": np.array([self._lows[:, : self._used], self._highs[:, : self._used]]),
        }

    def take_state(self, state: dict[str, Array]) -> None:
        level, buckets, next_position, wasted_tests = state["progress"].tolist()
        self._allocate(level, buckets)
        self._used = len(state["slots"]) // self._width
        self._slots[: len(state["slots"])] = state["slots"]
        positions = np.flatnonzero(state["slots"] >= 0)
        self._put(positions, state["slots"][positions], state["codes"][:, positions])
        self._lows[:, : self._used], self._highs[:, : self._used] = state["boxes"]
        self._next_position = next_position
        self._wasted_tests = wasted_tests
        self._mask(*self._classified())
        self._is_chosen = True
        super().take_state(state)

    def _take_priorities(self, slots: Ints) -> bool:
        self._unmask()
        return super()._take_priorities(slots)

    def _take(self, slots: Ints, is_member: Bools) -> None:
        self._unmask()
        super()._take(slots, is_member)

    def _allocate(self, level: int, buckets: int) -> None:
        super()._allocate(level, buckets)
        self._wasted_tests = 0
        self._is_chosen = False
        # The rest is of the chosen items.
        self._is_touched = np.zeros(0, np.bool_)  # the buckets that are not outside
        self._chosen_masses = np.zeros(0)  # of each bucket
        self._edge = np.zeros(0, np.int64)
        self._matches = np.zeros(0, np.bool_)  # for each position at the edge
        self._masked: tuple[Ints, Floats, Floats] | None = None  # those, and their true leaves

    # Which items match

    def _choose(self) -> None:
        self._unmask()
        is_touched, edge = self._classified()
        # Sorted items leave one bucket at the edge for each bound.
        self._wasted_tests += max(len(edge) - 2 * len(self.ranges), 0)
        if self._wasted_tests > _TESTS_PER_SORT * len(edge) > 0:
            self._wasted_tests = 0
            is_cut = self._are_cut(edge)
            field = int(np.sum(is_cut, axis=1).argmax())  # whose bounds cut the most buckets
            self._sort(edge[is_cut[field]], field)
            is_touched, edge = self._classified()
        self._mask(is_touched, edge)

    def _classified(self) -> tuple[Bools, Ints]:
        """Whether each bucket is not outside the bounds, and those that are at their edge."""
        used = self._used
        is_touched = self._counts[:used] > 0
        for row, (_, low, high) in enumerate(self.ranges):
            if low > LOWEST_CODE:
                is_touched &= self._highs[row, :used] >= low
            if high < HIGHEST_CODE:
                is_touched &= self._lows[row, :used] <= high
        is_cut, *by_others = self._are_cut(slice(used))
        for by_other in by_others:
            is_cut |= by_other
        is_cut &= is_touched
        return is_touched, is_cut.nonzero()[0]

    def _are_cut(self, buckets: Ints | slice) -> list[Bools]:
        """For each condition, whether these buckets' boxes reach beyond its range."""
        return [
            (self._lows[row, buckets] < low) | (self._highs[row, buckets] > high)
            for row, (_, low, high) in enumerate(self.ranges)
        ]

    def _mask(self, is_touched: Bools, edge: Ints) -> None:
        """Leaves mass in the tree only for the items that match."""
        positions = self._positions_in(edge)
        matches = in_ranges(self.ranges, [codes.take(positions) for codes in self._codes])
        masses = self._tree.masses(positions)
        priorities = self._tree.priorities(positions)
        self._masked = (positions, masses, priorities)
        self._edge = edge
        self._matches = matches
        self._is_touched = is_touched
        self._chosen_masses = self._masses[: self._used] * is_touched
        if self.sampler.is_ordered:
            priorities = priorities * matches
        self._tree.set(positions, masses * matches, priorities)
        self._mask_buckets(edge)

    def _mask_buckets(self, with_masked_leaves: Ints) -> None:
        """Call it after setting any leaves, which gives the nodes above them their true sums."""
        sums = self._node_sums[: self._used]
        self._chosen_masses[with_masked_leaves] = sums.take(with_masked_leaves)
        (buckets,) = (self._chosen_masses != sums).nonzero()
        if len(buckets):
            self._tree.set_nodes(self._level, buckets, self._chosen_masses.take(buckets))

    def _unmask(self) -> None:
        if self._masked:
            self._tree.set(*self._masked)
            self._masked = None

"""A view's items in buckets of similar values, so that any bounds can be drawn from with no scan.

Each item has a *position* in a second tree, and a bucket is the positions under one of its nodes.
A bucket's *box* has the least and the greatest value of each tested field in it. For given bounds,
a bucket is inside, outside, or at the edge, and only the items of those at the edge are tested.
The others' masses are then taken out of the tree, by their leaves at the edge and by their nodes
outside it, and an ordinary draw from the tree is exact.

Where an item lies matters only for speed. New items fill new buckets, which is all that a field
needs if it rises with age. When too many buckets are at the edge, they are sorted among themselves.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.filters import HIGHEST_CODE, LOWEST_CODE, CodeRange, Ranges
from apex_replay_server.table.kernels.twin import FAN_OUT
from apex_replay_server.table.population import Population
from apex_replay_server.table.samplers.sampler import random_points
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.store.pages import SparseArray
from apex_replay_server.table.tree import Tree
from apex_replay_server.table.view import View
from apex_replay_server.table.where.filter_tracker import FilterTracker
from apex_replay_server.table.where.tested_fields import TestedFields, in_ranges

# A draw reads every bucket's box, and every item of a few buckets. So large tables have large ones.
_LEVEL = 3
_LEVEL_IF_LARGE = 4
_LARGE_ITEMS = 3_000_000
_SPARE_BUCKETS = 16
# To sort a bucket takes about as long as to test it in so many draws. Sorting waits until the tests
# have cost as much, so it at most doubles their time even where it does not help.
_TESTS_PER_SORT = 12
_MANY_MATCHES = 1 << 15
_TREE_BYTES = 20


class Buckets(FilterTracker, Population):
    """For one view and some fields. As a Population it has the items that `narrow` last chose.

    It suits a sampler under which an item's mass depends on no other item.
    """

    def __init__(self, view: View, tested: TestedFields, ranges: Ranges) -> None:
        super().__init__(view, ranges)
        self.sampler = view.sampler
        self._tested = tested
        self._is_chosen = False  # the tree is masked for `ranges`
        self._allocate(_LEVEL, _SPARE_BUCKETS)

    @property
    def item_bytes(self) -> int:
        """Two positions, the number of its own, and the backlog."""
        return 2 * (_TREE_BYTES + 8 + 8 * len(self.fields)) + 8 + 8

    def narrow(self, ranges: Ranges, batches: int) -> Population:
        was_chosen = self._is_chosen and ranges == self.ranges
        self._is_chosen = False
        self.ranges = ranges
        if self.catch_up() or not was_chosen:
            self._is_stale = True  # if Ctrl-C stops this
            self._choose()
            self._is_stale = False
        self._is_chosen = True
        return self

    def note_all(self) -> None:
        super().note_all()
        self._allocate(_LEVEL, _SPARE_BUCKETS)  # which frees its memory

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
        if not (state := super().state()):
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

    def _build(self) -> None:
        slots = self.view.members()
        level = _LEVEL_IF_LARGE if len(slots) > _LARGE_ITEMS else _LEVEL
        self._allocate(level, 2 * len(slots) // FAN_OUT**level + _SPARE_BUCKETS)
        self._add(slots, np.array(self._tested.codes(self.ranges, slots)))

    def _take_priorities(self, slots: Ints) -> bool:
        positions = self._position_of.get(slots) - 1
        if positions.item(positions.argmin()) < 0:
            return False
        self._unmask()
        self._set_masses(positions, slots)
        return True

    def _take(self, slots: Ints, is_member: Bools) -> None:
        self._unmask()
        positions = self._position_of.get(slots) - 1
        codes = self._tested.codes(self.ranges, slots)
        stays = is_member & (positions >= 0)
        for held, now in zip(self._codes, codes, strict=True):
            stays &= held.take(positions) == now
        self._set_masses(positions[stays], slots[stays])
        self._remove(np.unique(positions[~stays & (positions >= 0)]))
        (new,) = (is_member & ~stays).nonzero()
        new = new[np.unique(slots[new], return_index=True)[1]]
        is_oversized = len(self._counts) > 8 * (self.view.size // self._width + _SPARE_BUCKETS)
        if is_oversized or not self._add(slots[new], np.array(codes)[:, new]):
            self._build()

    def _release_memory(self) -> None:
        self._position_of.release_memory()

    # Where items lie

    def _allocate(self, level: int, buckets: int) -> None:
        """Starts with so many empty buckets, which take memory only once they are used."""
        self._level = level
        self._width: int = FAN_OUT**level
        self._offsets: Ints = np.arange(self._width)
        positions = buckets * self._width
        self._tree = Tree(positions)
        self._node_sums, self._node_mins = self._tree.nodes(level)
        self._position_of = SlotColumn(self.view.index, np.int64)  # plus 1, and 0 for none
        self._slots = SparseArray(positions, np.int64).values  # -1 for none, in used buckets
        self._codes = [SparseArray(positions, np.int64).values for _ in self.fields]
        self._used = 0  # no later bucket has ever had an item
        self._next_position = 0  # in the bucket that is being filled, if it is not at its start
        self._counts = np.zeros(buckets, np.int64)
        self._masses = np.zeros(buckets)  # whatever is masked
        # A box may be larger than its items need.
        self._lows: Ints = np.full((len(self.fields), buckets), HIGHEST_CODE)
        self._highs: Ints = np.full((len(self.fields), buckets), LOWEST_CODE)
        self._wasted_tests = 0
        # The rest is of the chosen items.
        self._is_touched = np.zeros(0, np.bool_)  # the buckets that are not outside
        self._chosen_masses = np.zeros(0)  # of each bucket
        self._edge = np.zeros(0, np.int64)
        self._matches = np.zeros(0, np.bool_)  # for each position at the edge
        self._masked: tuple[Ints, Floats, Floats] | None = None  # those, and their true leaves

    def _rows(self, array: Array) -> Array:
        """A row for each bucket."""
        return array.reshape(-1, self._width)

    def _add(self, slots: Ints, codes: Ints) -> bool:
        """Puts items in the next free positions. Returns False if there are too few."""
        if not len(slots):
            return True
        width = self._width
        start = self._next_position
        positions = np.arange(start, start + min(-start % width, len(slots)))
        if missing := len(slots) - len(positions):
            is_free = self._counts == 0
            is_free[positions[:1] // width] = False
            buckets = is_free.nonzero()[0][: -(-missing // width)]
            if len(buckets) * width < missing:
                return False
            self._empty(buckets)
            positions = np.append(positions, self._positions_in(buckets)[:missing])
        if len(slots) > width:
            # Fields that must equal a value come first, so that a range of another stays together.
            order = sorted(range(len(codes)), key=lambda row: _is_point(self.ranges[row]))
            rows = np.lexsort(codes[order]) if len(order) > 1 else codes[0].argsort(kind="stable")
            slots = slots[rows]
            codes = codes[:, rows]
        self._put(positions, slots, codes)
        self._next_position = positions.item(-1) + 1
        return True

    def _positions_in(self, buckets: Ints) -> Ints:
        return (buckets[:, None] * self._width + self._offsets).reshape(-1)

    def _empty(self, buckets: Ints) -> None:
        """For rising buckets whose leaves are 0."""
        self._rows(self._slots)[buckets] = -1
        self._counts[buckets] = 0
        self._lows[:, buckets] = HIGHEST_CODE
        self._highs[:, buckets] = LOWEST_CODE
        self._used = max(self._used, buckets.item(-1) + 1)

    def _put(self, positions: Ints, slots: Ints, codes: Ints) -> None:
        """The positions are free, and those of one bucket are next to each other in the array."""
        if not len(slots):
            return
        self._slots[positions] = slots
        self._position_of.set(slots, positions + 1)
        of_each = positions // self._width
        starts = np.flatnonzero(np.diff(of_each, prepend=-1))
        buckets = of_each[starts]
        self._counts[buckets] += np.diff(starts, append=len(slots))
        for held, new, lows, highs in zip(self._codes, codes, self._lows, self._highs, strict=True):
            held[positions] = new
            lows[buckets] = np.minimum(lows[buckets], np.minimum.reduceat(new, starts))
            highs[buckets] = np.maximum(highs[buckets], np.maximum.reduceat(new, starts))
        self._set_masses(positions, slots)

    def _remove(self, positions: Ints) -> None:
        """For distinct positions that have items."""
        if len(positions):
            self._position_of.set(self._slots.take(positions), 0)
            self._slots[positions] = -1
            np.subtract.at(self._counts, positions // self._width, 1)
            self._set_masses(positions)

    def _set_masses(self, positions: Ints, slots: Ints | None = None) -> None:
        """As `_set_leaves`, for good. No leaf may be masked."""
        self._set_leaves(positions, slots)
        buckets = positions // self._width
        self._masses[buckets] = self._node_sums.take(buckets)

    def _set_leaves(self, positions: Ints, slots: Ints | None = None) -> None:
        """To the values of these items, or else to 0."""
        if slots is None:
            zeros = np.zeros(len(positions))
            self._tree.set(positions, zeros, zeros)
        else:
            tree = self.view.tree
            self._tree.set(positions, tree.masses(slots), tree.priorities(slots))

    def _sort(self, edge: Ints) -> None:
        """Sorts the buckets that a bound cuts, by the field whose bounds cut the most."""
        is_cut = self._are_cut(edge)
        field = int(np.sum(is_cut, axis=1).argmax())
        buckets = edge[is_cut[field]]
        if self._next_position // self._width in buckets:
            self._next_position = 0
        positions = self._positions_in(buckets)
        held = positions[self._slots.take(positions) >= 0]
        held = held[self._codes[field].take(held).argsort(kind="stable")]
        slots = self._slots.take(held)
        codes = np.array([codes.take(held) for codes in self._codes])
        self._set_masses(positions[len(held) :])
        self._empty(buckets)
        self._put(positions[: len(held)], slots, codes)

    # Which items match

    def _choose(self) -> None:
        self._unmask()
        is_touched, edge = self._classified()
        # Sorted items leave one bucket at the edge for each bound.
        self._wasted_tests += max(len(edge) - 2 * len(self.ranges), 0)
        if self._wasted_tests > _TESTS_PER_SORT * len(edge) > 0:
            self._wasted_tests = 0
            self._sort(edge)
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


def _is_point(condition: CodeRange) -> bool:
    return condition.low == condition.high

"""Keeps a view's items in buckets of similar values, for buckets.py to draw from.

Each item has a *position* in a second tree, and a bucket is the positions under one of its nodes.
A bucket's *box* has the least and the greatest value of each tested field in it.

Where an item lies matters only for speed. New items fill new buckets, which is all that a field
needs if it rises with age.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.filters import HIGHEST_CODE, LOWEST_CODE, CodeRange, Ranges
from apex_replay_server.table.kernels.twin import FAN_OUT
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.store.pages import SparseArray
from apex_replay_server.table.tree import Tree
from apex_replay_server.table.view import View
from apex_replay_server.table.where.filter_tracker import FilterTracker
from apex_replay_server.table.where.tested_fields import TestedFields

# A draw reads every bucket's box, and every item of a few buckets. So large tables have large ones.
_LEVEL = 3
_LEVEL_IF_LARGE = 4
_LARGE_ITEMS = 3_000_000
_SPARE_BUCKETS = 16
_TREE_BYTES = 20
_PLACED_AT_ONCE = 1 << 16


class _Unplaced(NamedTuple):
    """All the items of a build that is under way, as they were at its start."""

    slots: Ints
    codes: Ints
    rows: Ints | None = None  # the order in which they take their positions, once it is known


class BucketLayout(FilterTracker):
    """Owns the second tree, the positions and the boxes, for one view and some fields."""

    def __init__(self, view: View, tested: TestedFields, ranges: Ranges) -> None:
        super().__init__(view, ranges)
        self._tested = tested
        self._unplaced: _Unplaced | None = None
        self._allocate(_LEVEL, _SPARE_BUCKETS)

    @property
    def item_bytes(self) -> int:
        """Two positions, the number of its own, and the backlog."""
        return 2 * (_TREE_BYTES + 8 + 8 * len(self.fields)) + 8 + 8

    @property
    def is_built(self) -> bool:
        return super().is_built and not self._unplaced

    def build(self) -> Iterator[None]:
        if self._is_stale:
            self.catch_up()
        while unplaced := self._unplaced:
            if len(unplaced.slots) > _PLACED_AT_ONCE:
                yield
            if self._unplaced:
                self._place_some()

    def note_all(self) -> None:
        super().note_all()
        self._allocate(_LEVEL, _SPARE_BUCKETS)  # which frees its memory

    def _finish_build(self) -> None:
        while self._unplaced:
            self._place_some()

    # As a Tracker

    def _build(self) -> None:
        slots = self.tracked.members()
        level = _LEVEL_IF_LARGE if len(slots) > _LARGE_ITEMS else _LEVEL
        self._allocate(level, 2 * len(slots) // FAN_OUT**level + _SPARE_BUCKETS)
        if len(slots):
            self._empty(np.arange(-(-len(slots) // self._width)))
            self._unplaced = _Unplaced(slots, np.array(self._tested.codes(self.ranges, slots)))

    def _place_some(self) -> None:
        """One step of a build. Items that have changed since it began are in the backlog."""
        assert self._unplaced is not None
        slots, codes, rows = self._unplaced
        if self._is_stale:
            self._unplaced = None
            return
        self._is_stale = True  # if Ctrl-C stops this
        if rows is None:
            self._unplaced = _Unplaced(slots, codes, self._order_of(codes))
        else:
            start = self._next_position
            rows_now = rows[start : start + _PLACED_AT_ONCE]
            self._next_position += len(rows_now)
            positions = np.arange(start, self._next_position)
            self._put(positions, slots.take(rows_now), codes.take(rows_now, axis=1))
            if self._next_position == len(slots):
                self._unplaced = None
        self._is_stale = False

    def _take_priorities(self, slots: Ints) -> bool:
        positions = self._position_of.get(slots) - 1
        if positions.item(positions.argmin()) < 0:
            return False
        self._set_masses(positions, slots)
        return True

    def _take(self, slots: Ints, is_member: Bools) -> None:
        positions = self._position_of.get(slots) - 1
        codes = self._tested.codes(self.ranges, slots)
        stays = is_member & (positions >= 0)
        for held, now in zip(self._codes, codes, strict=True):
            stays &= held.take(positions) == now
        self._set_masses(positions[stays], slots[stays])
        self._remove(np.unique(positions[~stays & (positions >= 0)]))
        (new,) = (is_member & ~stays).nonzero()
        new = new[np.unique(slots[new], return_index=True)[1]]
        is_oversized = len(self._counts) > 8 * (self.tracked.size // self._width + _SPARE_BUCKETS)
        if is_oversized or not self._add(slots[new], np.array(codes)[:, new]):
            self._build()

    def _release_memory(self) -> None:
        """Large arrays get huge pages too, without which nearly every read misses the TLB."""
        self._position_of.release_memory()
        used = [range(self._used * self._width)]
        self._tree.release_memory(used)
        self._slot_array.keep_only(used)

    # Where items lie

    def _allocate(self, level: int, buckets: int) -> None:
        """Starts with so many empty buckets, which take memory only once they are used."""
        self._level = level
        self._width: int = FAN_OUT**level
        self._offsets: Ints = np.arange(self._width)
        positions = buckets * self._width
        self._tree = Tree(positions)
        self._node_sums, self._node_mins = self._tree.nodes(level)
        self._position_of = SlotColumn(self.tracked.index, np.int64)  # plus 1, and 0 for none
        self._slot_array = SparseArray(positions, np.int64)
        self._slots = self._slot_array.values  # -1 for none, in used buckets
        self._codes = [SparseArray(positions, np.int64).values for _ in self.fields]
        self._used = 0  # no later bucket has ever had an item
        self._next_position = 0  # in the bucket that is being filled, if it is not at its start
        self._counts = np.zeros(buckets, np.int64)
        self._masses = np.zeros(buckets)  # whatever is masked
        # A box may be larger than its items need.
        self._lows: Ints = np.full((len(self.fields), buckets), HIGHEST_CODE)
        self._highs: Ints = np.full((len(self.fields), buckets), LOWEST_CODE)
        self._unplaced = None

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
        rows = self._order_of(codes)
        self._put(positions, slots.take(rows), codes.take(rows, axis=1))
        self._next_position = positions.item(-1) + 1
        return True

    def _order_of(self, codes: Ints) -> Ints:
        """In which new items fill their buckets."""
        rows = np.arange(codes.shape[1])
        if len(rows) > self._width:
            # Fields that must equal a value come first, so that a range of another stays together.
            for field in sorted(range(len(codes)), key=lambda row: _is_point(self.ranges[row])):
                rows = rows.take(_rough_order(codes[field].take(rows)))
        return rows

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
            tree = self.tracked.tree
            self._tree.set(positions, tree.masses(slots), tree.priorities(slots))

    def _sort(self, buckets: Ints, field: int) -> None:
        """Sorts the items of these buckets among themselves. No leaf may be masked."""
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


def _rough_order(codes: Ints) -> Ints:
    """As a stable argsort in a tenth of its time. Over a vast range, it ignores the lowest bits."""
    row_bits = len(codes).bit_length()
    distances = (codes - codes.min()).view(np.uint64)
    distances >>= max(int(distances.max()).bit_length() + row_bits - 63, 0)
    packed = distances.view(np.int64) << row_bits | np.arange(len(codes))
    packed.sort()
    rows: Ints = packed & ((1 << row_bits) - 1)
    return rows


def _is_point(condition: CodeRange) -> bool:
    return condition.low == condition.high

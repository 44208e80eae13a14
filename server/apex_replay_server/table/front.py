"""The first items of a view by priority, and of equals the newest, sorted ahead of their draws.

One search and one sort find the first items for many batches. The last of those is the *bound*.
An item that changes leaves the sorted list. If it is then at or above the bound, it joins a short
list of *late* items, which each draw merges in. So the two lists have all the view's items from the
bound up, and a new search is needed only when they run out, or too many are late.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Bools, Ints
from apex_replay_server.table.index import distinct
from apex_replay_server.table.ranking import are_best, near_best_slots
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.trackers import Tracker

if TYPE_CHECKING:
    from apex_replay_server.table.view import View

FRONT_ITEM_BYTES = 1 + 8  # a mark, and a tracker's backlog
# A search reads a number for every 8 items, so it takes a fixed part of them, within these bounds.
_SORTED_PART = 1 / 128
_LEAST_SORTED = 1024
_MOST_SORTED = 1 << 15
_MOST_FOR_LARGE_DRAWS = 1 << 17
_SPARE_LATE = 1024  # beyond two draws' worth
_SPARSE = 1 / 8  # a view with under this part of the items is faster to read than to search
_UNLISTED, _SORTED, _LATE = range(3)
_NO_SLOTS = np.zeros(0, np.int64)
_NO_BOUND = (-1.0, 0)  # all of the view's items are listed
_NONE_LISTED = (math.inf, 0)


class Front(Tracker):
    """Owns the two lists, and a mark for each slot that says which of them has its item."""

    def __init__(self, view: "View") -> None:
        super().__init__(view)
        self._build()

    def first(self, count: int) -> Ints:
        """The slots of up to `count` items, in order."""
        self.catch_up()
        self._is_stale = True  # if Ctrl-C stops this
        slots = self._first_sorted(count)
        has_enough = len(slots) + len(self._late) >= count or self._bound == _NO_BOUND
        if not has_enough or len(self._late) > 2 * count + _SPARE_LATE:
            self._search(count)
            slots = self._sorted[:count].copy()
        elif len(self._late):
            slots = self._in_order(np.concatenate([slots, self._late]))[:count]
        self._is_stale = False
        return slots

    # As a Tracker

    def _build(self) -> None:
        """The lists stay empty until a draw says how many items it needs."""
        self._marks = SlotColumn(self.tracked.index, np.uint8)
        self._sorted = _NO_SLOTS
        self._late = _NO_SLOTS
        self._bound = _NONE_LISTED  # a priority, and an item's number
        self._moves = self.tracked.moves

    def _take(self, slots: Ints, is_member: Bools) -> None:
        view = self.tracked
        if view.moves != self._moves:  # so the bound's number is another item's
            self._unlist_all()
            return
        self._marks.set(slots, _UNLISTED)
        if len(self._late):
            self._late = self._late[self._marks.get(self._late) == _LATE]
        if len(slots := slots[is_member]):
            least, first_number = self._bound
            priorities = view.tree.priorities(slots)
            is_tied = (priorities == least) & (view.index.numbers_at(slots) >= first_number)
            slots = distinct(slots[(priorities > least) | is_tied])
            self._marks.set(slots, _LATE)
            self._late = np.concatenate([self._late, slots])

    def _release_memory(self) -> None:
        self._marks.release_memory()

    # The lists

    def _first_sorted(self, count: int) -> Ints:
        """Up to so many of the sorted items that have not changed. It drops the others it meets."""
        read = 2 * count
        while True:
            head = self._sorted[:read]
            kept: Ints = head[self._marks.get(head) == _SORTED]
            self._sorted = self._sorted[len(head) - len(kept) :]
            self._sorted[: len(kept)] = kept
            if len(kept) >= min(count, len(self._sorted)):
                return kept[:count]
            read *= 2

    def _search(self, count: int) -> None:
        """Lists at least `count` items anew, if the view has so many."""
        view = self.tracked
        self._unlist_all()
        wanted = min(max(int(_SORTED_PART * view.size), _LEAST_SORTED), _MOST_SORTED)
        wanted = max(wanted, min(8 * count, _MOST_FOR_LARGE_DRAWS), count)
        slots = self._in_order(self._best(wanted, count))
        self._marks.set(slots, _SORTED)
        self._sorted = slots
        self._bound = _NO_BOUND
        if len(slots) < view.size:
            last = slots[-1:]
            self._bound = (view.tree.priorities(last).item(), view.index.numbers_at(last).item())

    def _best(self, wanted: int, needed: int) -> Ints:
        """The first items, in any order: about `wanted`, and all or at least `needed`."""
        view = self.tracked
        index = view.index
        if view.size > max(wanted, _SPARSE * len(index)):
            # The tree has the priorities of hidden items too, and of those that the view lacks.
            others = len(index) - view.size
            rough = max(wanted, 4 * needed) + min(others, 8 * wanted)
            slots = near_best_slots(view.tree, index, rough)
            if others:
                slots = slots[view.contains(slots)]
            if len(slots) >= max(needed, 1):
                return slots
        slots = view.members()[::-1]
        # A score must be above 0, and floats from 0 up have the order of their bits.
        scores = np.abs(view.tree.priorities(slots)).view(np.int64) + 1
        return slots[are_best(scores, wanted)]

    def _in_order(self, slots: Ints) -> Ints:
        view = self.tracked
        priorities = view.tree.priorities(slots)
        order = priorities.argsort()  # many times faster than a sort that minds ties
        rising = priorities.take(order)
        if (rising[1:] == rising[:-1]).any():
            order = np.lexsort((view.index.numbers_at(slots), priorities))
        return slots.take(order[::-1])

    def _unlist_all(self) -> None:
        self._marks.set(self._sorted, _UNLISTED)
        self._marks.set(self._late, _UNLISTED)
        self._sorted = _NO_SLOTS
        self._late = _NO_SLOTS
        self._bound = _NONE_LISTED
        self._moves = self.tracked.moves

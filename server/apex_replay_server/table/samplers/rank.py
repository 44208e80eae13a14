"""The sampler "rank": ranks come from a sort that can be paused, and from estimates in between."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_server.table.samplers.sampler import Sampler
from apex_replay_server.table.samplers.sliced_sort import Slice, SlicedSort

if TYPE_CHECKING:
    from apex_replay_server.table.views import View

_ALWAYS_EXACT_ITEMS = 8192
# A sort takes two units of work for each item.
_WORK_PER_BATCH = 4096
_WORK_PER_INSERT = 4

_TRACKED_VALUES = 4096


class Rank(Sampler, name="rank"):
    """mass = rank ** -alpha, rank 1 being the highest priority, and of equal ones the newest.

    A small table is sorted after every change. A large one is sorted a slice at a time, a fixed
    amount for each batch and insert, so that no call waits long and the same calls give the same
    masses. In between, a new priority is ranked against the result of the last sort.
    """

    # Two arrays of 8 bytes for the last sort, and three for the one that is under way.
    extra_item_bytes = 40
    uses_alpha = True
    has_fixed_masses = True

    def __init__(self, view: "View", alpha: float, rng: np.random.Generator) -> None:
        super().__init__(view, alpha, rng)
        self._ranking = Ranking(np.zeros(0))  # of the priorities negated, so that they rise
        # The span and size at the start of the last sort; None once a priority has changed.
        self._sorted_for: tuple[range, int] | None = None
        self._sort: _Sort | None = None  # the one that is under way
        self._work_due = 0

    def masses(self, priorities: Floats) -> Floats:
        if not len(priorities):
            return priorities
        self._sorted_for = None
        return self._ranking.ranks(-priorities, self.view.size) ** -self.alpha

    def maintain(self, batches: int, inserted: int) -> None:
        view = self.view
        if self._sort is None and self._sorted_for == (view.index.span, view.size):
            return
        if view.size <= _ALWAYS_EXACT_ITEMS:
            for _ in self.refresh():
                pass
            return
        self._work_due += batches * _WORK_PER_BATCH + inserted * _WORK_PER_INSERT
        while self._work_due > 0:
            if self._sort is None or self._sort.is_stale:
                self._sort = self._new_sort()
            work = self._advance(self._sort)
            if work is None:
                return
            self._work_due -= work

    def refresh(self) -> Iterator[None]:
        if self.view.size <= _ALWAYS_EXACT_ITEMS < len(self.view.index):
            self._sort_few()
            return
        sort = self._new_sort()
        while self._advance(sort) is not None:
            yield
            if sort.is_stale:
                sort = self._new_sort()

    def state(self) -> dict[str, Array]:
        view = self.view
        is_sorted = self._sort is None and self._sorted_for == (view.index.span, view.size)
        state = self._ranking.state()
        if self._sort and not self._sort.is_stale:
            is_sorted = self._sorted_for == (view.index.span, view.size)
            state |= self._sort.state()
        return state | {"progress": np.array([is_sorted, self._work_due], np.int64)}

    def take_state(self, state: dict[str, Array]) -> None:
        view = self.view
        is_sorted, self._work_due = state["progress"].tolist()
        self._sorted_for = (view.index.span, view.size) if is_sorted else None
        self._ranking = Ranking.from_state(state)
        self._sort = _Sort.from_state(view, state) if "sort" in state else None

    def _sort_few(self) -> None:
        """For a small view of a large table, whose span a `_Sort` would have to read."""
        view = self.view
        slots = view.members()[::-1]
        negated = -view.tree.priorities(slots)
        order = negated.argsort(kind="stable")
        view.set_masses(slots[order], np.arange(1.0, len(slots) + 1) ** -self.alpha)
        self._ranking = Ranking(negated[order])
        self._sorted_for = (view.index.span, view.size)
        self._sort = None
        self._work_due = 0

    def _new_sort(self) -> "_Sort":
        self._sorted_for = (self.view.index.span, self.view.size)
        return _Sort(self.view, self.view.index.span)

    def _advance(self, sort: "_Sort") -> int | None:
        """Does one slice, and returns its work; or else ends the sort, and returns None."""
        first_rank = sort.done + 1.0
        if (result := sort.next_slice()) is None:
            self._ranking = Ranking(sort.ordered[: sort.ordered.searchsorted(np.inf)])
            self._sort = None
            self._work_due = 0
            return None
        work, rows, values = result
        index = self.view.index
        numbers = sort.span.stop - 1 - rows
        unchanged = (numbers >= index.span.start) & (sort.negated(rows) == values)
        unchanged &= values < np.inf
        ranks = first_rank + np.flatnonzero(unchanged)
        self.view.set_masses(index.slots_of(numbers[unchanged]), ranks**-self.alpha)
        return work


class _Sort:
    """One sort of a view's negated priorities. Row 0 is the newest item of its `span`."""

    def __init__(self, view: "View", span: range) -> None:
        self.span = span
        self.ordered = np.empty(len(span))
        self.done = 0  # how much of `ordered` is filled
        self._view = view
        self._moves = view.moves
        self._sliced = SlicedSort(len(span))

    @classmethod
    def from_state(cls, view: "View", state: dict[str, Array]) -> "_Sort":
        """It does the slices again, with the values that they read the first time."""
        start, stop, slices = state["sort"].tolist()
        sort = cls(view, range(start, stop))
        for _ in range(slices):
            sort.next_slice(state["sort_values"].__getitem__)
        return sort

    def state(self) -> dict[str, Array]:
        progress = np.array([self.span.start, self.span.stop, self._sliced.slices_done])
        return {"sort": progress, "sort_values": self._sliced.values_read()}

    @property
    def is_stale(self) -> bool:
        """Whether items have moved to other slots, so that the sort must start again."""
        return self._moves != self._view.moves

    def negated(self, rows: Ints) -> Floats:
        """Slots outside the view get infinity, and so come last."""
        view = self._view
        # An item that was removed meanwhile reads as the oldest one, and gets no mass.
        slots = view.index.slots_of(np.maximum(self.span.stop - 1 - rows, view.index.span.start))
        return np.where(view.contains(slots), -view.tree.priorities(slots), np.inf)

    def next_slice(self, read: Callable[[Ints], Floats] | None = None) -> Slice | None:
        if result := self._sliced.next_slice(read or self.negated):
            self.ordered[self.done : self.done + len(result.values)] = result.values
            self.done += len(result.values)
        return result


class Ranking:
    """Owns the result of the last sort, and estimates from it the ranks of new values. No lock.

    New values that fall between the same two sorted values get successive ranks, or many equal ones
    would all have one rank. The lowest, where rank matters most, are ordered by value, and the rest
    by arrival.
    """

    def __init__(self, ordered: Floats) -> None:
        self._ordered = ordered
        self._new_in_gap = np.zeros(len(ordered) + 1, np.int64)
        self._lowest: Floats = np.zeros(0)  # the distinct new values
        self._counts: Array = np.zeros(0)

    @classmethod
    def from_state(cls, state: dict[str, Array]) -> "Ranking":
        ranking = cls(state["ordered"])
        ranking._new_in_gap = state["new_in_gap"]
        ranking._lowest = state["lowest"]
        ranking._counts = state["counts"]
        return ranking

    def state(self) -> dict[str, Array]:
        return {
            "ordered": self._ordered,
            "new_in_gap": self._new_in_gap.copy(),
            "lowest": self._lowest,
            "counts": self._counts,
        }

    def ranks(self, values: Floats, size: int) -> Floats:
        """Ranks from 1, among `size` values that are spread as the sorted ones were."""
        order = values.argsort()
        rising = values[order]
        ordered = self._ordered
        places = ordered.searchsorted(rising)
        in_this_call = np.arange(len(places)) - places.searchsorted(places)
        behind = self._new_in_gap[places] + in_this_call
        self._new_in_gap[places] = behind + 1

        is_full = len(self._lowest) == _TRACKED_VALUES
        low = slice(int(rising.searchsorted(self._lowest[-1], "right")) if is_full else None)
        if len(rising[low]):
            floors = np.full(len(rising[low]), -np.inf)
            floors[places[low] > 0] = ordered[places[low][places[low] > 0] - 1]
            ahead = self._count_up_to(rising[low]) - self._count_up_to(floors)
            behind[low] = ahead + in_this_call[low]
            self._track(rising[low])
        ranks = np.empty(len(order))
        ranks[order] = places * (size / max(len(ordered), 1)) + behind + 1
        return ranks

    def _count_up_to(self, values: Floats) -> Floats:
        running: Floats = np.append(0, self._counts.cumsum())
        return running[self._lowest.searchsorted(values, "right")]

    def _track(self, values: Floats) -> None:
        lowest, which = np.unique(np.append(self._lowest, values), return_inverse=True)
        counts = np.bincount(which, np.append(self._counts, np.ones(len(values))))
        self._lowest, self._counts = lowest[:_TRACKED_VALUES], counts[:_TRACKED_VALUES]

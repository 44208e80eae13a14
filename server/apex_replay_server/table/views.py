"""A table's views: the sets of items that a draw may choose among.

Every table has the `View` of all its items. A `FilteredView` has those that pass a `Predicate`, and
draws as from a table that held no others. To add a kind of view, write its predicate, and return
that from `Views.predicate_of`. A `where` narrows any view further, for one draw (where/).
"""

import math
from collections.abc import Hashable, Iterator
from typing import Protocol

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.table_options import clip_of
from apex_replay_server.table.view import PartialView, View
from apex_replay_server.table.where.filter_tracker import FilterTracker
from apex_replay_server.table.whole_windows import predicate_for

__all__ = ["FilteredView", "Predicate", "View", "Views"]

MAX_FILTERS = 8
MAX_FILTERED_VIEWS = 8
_ITEMS_AT_ONCE = 1 << 16


class Predicate(Protocol):
    """Says which items a view has. Equal predicates share a view. Arrays hold items' numbers."""

    def window(self) -> windows.Window:
        """A window for which `Views.predicate_of` gives it."""

    def passes(self, numbers: Ints) -> Bools: ...

    def joining(self, newest: range) -> Ints:
        """The items, new or not, that pass now that these have been added."""

    def leaving(self, oldest: Ints) -> Iterator[Ints]:
        """The other items that stop passing once these live ones are removed."""

    def cut_off(self, lasts: Ints, firsts: Ints) -> Iterator[Ints]:
        """The items that stop passing as a deletion makes these steps end and start episodes."""


class FilteredView(PartialView):
    """The items that pass a predicate."""

    def __init__(
        self,
        predicate: Predicate,
        settings: pb.TableSettings,
        index: Index,
        rng: np.random.Generator,
        is_terminal: SlotColumn | None = None,
    ) -> None:
        """It starts empty: `fill` it with the live items."""
        self._predicate = predicate
        super().__init__(settings, index, rng, is_terminal)

    def fill(self, numbers: Ints, priorities: Floats) -> None:
        """For live items that were there before this view."""
        slots = self.index.slots_of(numbers)
        self.set_members(slots[self._predicate.passes(numbers)], True)
        self.set_priorities(slots, priorities)

    def add(self, slots: Ints, priorities: Floats) -> None:
        """For the newest items."""
        self.set_priorities(slots, priorities)
        stop = self.index.span.stop
        self._change_members(self._predicate.joining(range(stop - len(slots), stop)), True)

    def remove(self, oldest: range) -> None:
        for numbers in self._predicate.leaving(self.index.live_among(oldest)):
            self._change_members(numbers, False)
        super().remove(oldest)

    def cut(self, lasts: Ints, firsts: Ints) -> None:
        """After a deletion, these steps end their episodes, and those start one."""
        for numbers in self._predicate.cut_off(lasts, firsts):
            self._change_members(numbers, False)

    def recheck(self, numbers: Ints) -> None:
        """Asks the predicate again about these distinct live items."""
        self._change_members(numbers, self._predicate.passes(numbers))

    def _change_members(self, numbers: Ints, are_members: Bools | bool) -> None:
        slots = self.index.slots_of(numbers)
        self.set_members(slots, are_members)
        self.set_priorities(slots, self.tree.priorities(slots))


class Views:
    """A table's views under one set of sampling options. It makes filtered ones on demand."""

    def __init__(
        self,
        settings: pb.TableSettings,
        index: Index,
        episodes: Episodes,
        rng: np.random.Generator,
        is_terminal: SlotColumn | None = None,
    ) -> None:
        self._arguments = (settings, index, rng, is_terminal)  # of each view
        self._episodes = episodes
        self.has_bias = bool(settings.terminal_bias)
        self.clip = clip_of(settings)
        self.of_all = View(*self._arguments)
        self.filtered: dict[Predicate, FilteredView] = {}  # the longest unused first
        self.filters: dict[Hashable, FilterTracker] = {}  # likewise

    def __iter__(self) -> Iterator[View]:
        return iter((self.of_all, *self.filtered.values()))

    def predicate_of(self, window: windows.Window | None) -> Predicate | None:
        """What an item must pass to be drawn with this window, if anything."""
        return predicate_for(self._episodes, window)

    def lacks_view_for(self, window: windows.Window | None) -> bool:
        predicate = self.predicate_of(window)
        return predicate is not None and predicate not in self.filtered

    def view_for(self, window: windows.Window | None) -> View:
        """Making a new one takes time in proportion to the table."""
        predicate = self.predicate_of(window) if window else None
        if predicate is None:
            return self.of_all
        view = self.filtered.get(predicate) or self._filled_view(predicate)
        # One assignment, so that Ctrl-C cannot lose a view.
        others = [pair for pair in self.filtered.items() if pair[1] is not view]
        self.filtered = dict([*others, (predicate, view)][-MAX_FILTERED_VIEWS:])
        if len(others) == MAX_FILTERED_VIEWS:
            dropped = others[0][1]
            filters = self.filters.items()
            self.filters = {key: each for key, each in filters if each.tracked is not dropped}
        return view

    def keep_filter(self, key: Hashable, tracker: FilterTracker) -> None:
        """Notes its use. If it is new and there are too many, the longest unused is forgotten."""
        if key not in self.filters:
            tracker.tracked.trackers.append(tracker)
        others = [pair for pair in self.filters.items() if pair[1] is not tracker]
        self.filters = dict([*others, (key, tracker)][-MAX_FILTERS:])
        if len(others) == MAX_FILTERS:
            dropped = others[0][1]
            dropped.tracked.trackers.remove(dropped)

    def new_partial_view(self) -> PartialView:
        return PartialView(*self._arguments)

    def add_empty_views_like(self, other: "Views") -> None:
        for predicate in other.filtered:
            self.filtered[predicate] = FilteredView(predicate, *self._arguments)
        if len(hidden := other.of_all.hidden_slots()):
            for view in self:
                view.set_hidden(hidden, True)

    def add(self, slots: Ints, priorities: Floats) -> None:
        """For the newest items, once the index and the episodes have them."""
        priorities = self.clipped(priorities)
        self.of_all.set_priorities(slots, priorities)
        for view in self.filtered.values():
            view.add(slots, priorities)

    def fill(self, numbers: Ints, priorities: Floats) -> None:
        """For live items that were there before these views."""
        priorities = self.clipped(priorities)
        self.of_all.set_priorities(self.of_all.index.slots_of(numbers), priorities)
        for view in self.filtered.values():
            view.fill(numbers, priorities)

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        priorities = self.clipped(priorities)
        self.of_all.set_priorities(slots, priorities)
        for view in self.filtered.values():
            view.set_priorities(slots, priorities)

    def recheck(self, numbers: Ints) -> None:
        """For distinct live items that may have come to pass a predicate, or ceased to."""
        for view in self.filtered.values() if len(numbers) else ():
            view.recheck(numbers)

    def clipped(self, priorities: Floats) -> Floats:
        return priorities if self.clip == math.inf else np.minimum(priorities, self.clip)

    def clear(self) -> None:
        self.filtered = {}
        self.filters = {}
        self.of_all.trackers = []
        self.of_all.remove(self.of_all.index.span)
        old = self.of_all.sampler
        self.of_all.sampler = type(old)(self.of_all, old.alpha, old.rng)

    def _filled_view(self, predicate: Predicate) -> FilteredView:
        view = FilteredView(predicate, *self._arguments)
        if len(hidden := self.of_all.hidden_slots()):
            view.set_hidden(hidden, True)
        index = view.index
        for start in index.span[::_ITEMS_AT_ONCE]:
            numbers = index.live_among(range(start, min(start + _ITEMS_AT_ONCE, index.span.stop)))
            view.fill(numbers, self.of_all.tree.priorities(index.slots_of(numbers)))
        view.refresh_masses()
        view.release_memory()
        return view

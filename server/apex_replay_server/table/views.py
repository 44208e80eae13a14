"""Views: the sets of items that a draw may choose among, each with its own tree and sampler.

Every table has the `View` of all its items. A `FilteredView` has those that pass a `Predicate`, and
draws as from a table that held no others. To add a kind of view, write its predicate, and return
that from `Views.predicate_of`.

Views read the index and never change it. Items enter the index before the views, and leave it
after them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.samplers.sampler import random_points, sampler_named
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.table_options import clip_of
from apex_replay_server.table.tree import Tree
from apex_replay_server.table.whole_windows import HasWholeWindow

MAX_FILTERED_VIEWS = 8
_ITEMS_AT_ONCE = 1 << 16
_LARGE_REMOVAL_ITEMS = 1 << 13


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


class View:
    """All live items. It owns the tree of their priorities and masses, and the sampler."""

    def __init__(
        self,
        settings: pb.TableSettings,
        index: Index,
        rng: np.random.Generator,
        is_terminal: SlotColumn | None = None,
    ) -> None:
        """`is_terminal` is for settings that have a terminal_bias."""
        self.index = index
        self.tree = Tree(index.slot_count)
        self.moves = 0  # rises whenever items get other slots
        self._bias = settings.terminal_bias
        self._is_terminal = is_terminal
        self.sampler = sampler_named(settings.sampler)(self, settings.alpha, rng)

    # What samplers and evictors use

    @property
    def size(self) -> int:
        return len(self.index)

    def contains(self, slots: Ints) -> Bools:
        """For slots of the index's span."""
        return ~self.index.are_holes(slots)

    def slots_at(self, positions: Ints) -> Ints:
        """The slots of the items at these positions, 0 being the oldest."""
        index = self.index
        if not index.holes:
            return index.slots_of(index.span.start + positions)
        return index.slots_of(index.live_among(index.span)[positions])

    def set_masses(self, slots: Ints, masses: Floats) -> None:
        self._set(slots, self.tree.priorities(slots), masses)

    # Draws

    def select(self, counts: Sequence[int], independent: bool, distinct: bool) -> Ints:
        """The slots for some batches. The view must have enough items."""
        rng = self.sampler.rng
        if distinct:
            size = self.size
            positions = np.concatenate([rng.choice(size, n, replace=False) for n in counts])
            if size == len(self.index.span):
                return self.slots_at(positions)
            return self.tree.find(np.add(positions, 0.5))  # every mass is 1, and this needs no scan
        if self.tree.mass:
            return self.sampler.select(counts, independent)
        points = random_points(rng, counts, independent, self.size)
        return self.slots_at(np.minimum(points.astype(np.int64), self.size - 1))

    def reported_masses(self, slots: Ints) -> Floats:
        """As clients are told them: scaled so that all add up to the sampler's `shard_mass`."""
        masses = self.tree.masses(slots)
        return masses * self._scale() if self.sampler.scales_masses else masses

    def reported_totals(self) -> tuple[float, float]:
        """The sum of the reported masses, and the least of them above 0."""
        scale = self._scale() if self.sampler.scales_masses else 1.0
        return self.tree.mass * scale, self.tree.min_mass * scale

    # Changes

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        self._set(slots, priorities, self.sampler.masses(priorities))

    def remove(self, oldest: range) -> None:
        """For the numbers at the start of the span."""
        if len(oldest) <= _LARGE_REMOVAL_ITEMS:
            self._erase(self.index.slots_of(np.arange(oldest.start, oldest.stop)))
            return
        for run in self.index.slot_runs(oldest):
            self.tree.clear(run.start, run.stop)

    def delete(self, slots: Ints) -> None:
        self._erase(slots)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap their old ones."""
        masses = self.tree.masses(slots)
        priorities = self.tree.priorities(slots)
        self._erase(slots)
        self.tree.set(new_slots, masses, priorities)
        self.moves += 1

    def resize(self, old_slots: Sequence[range]) -> None:
        """The index has grown. `old_slots` are those that its span had."""
        index = self.index
        self.tree = self.tree.resized(index.slot_count, old_slots, index.slot_runs(index.span))
        self.moves += 1

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        self.tree.release_memory(self.index.slot_runs(self.index.span))

    def refresh_masses(self) -> None:
        for _ in self.sampler.refresh():
            pass

    def state(self) -> dict[str, Array]:
        """What does not follow from the items' priorities. See draw_state.py."""
        if not (state := self.sampler.state()):
            return {}
        runs = self.index.slot_runs(self.index.span)
        return {"masses": np.concatenate([self.tree.leaves(run)[1] for run in runs]), **state}

    def take_state(self, state: dict[str, Array]) -> None:
        """The items must have the numbers and the priorities that they had at `state`."""
        if state:
            span = self.index.span
            slots = self.index.slots_of(np.arange(span.start, span.stop))
            self.tree.set(slots, state["masses"], self.tree.priorities(slots))
            self.sampler.take_state(state)

    def _set(self, slots: Ints, priorities: Floats, masses: Floats) -> None:
        if self._is_terminal:
            masses = masses * (1 + self._bias * self._is_terminal.get(slots))
        self.tree.set(slots, masses, priorities)

    def _erase(self, slots: Ints) -> None:
        zeros = np.zeros(len(slots))
        self.tree.set(slots, zeros, zeros)

    def _scale(self) -> float:
        mass = self.tree.mass
        return self.sampler.shard_mass() / mass if mass else 1.0


class FilteredView(View):
    """The items that pass a predicate. Its tree has the others' priorities too, with no mass."""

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
        self._is_member = SlotColumn(index, np.bool_)  # False in every slot that has no item
        self._size = 0
        super().__init__(settings, index, rng, is_terminal)

    @property
    def size(self) -> int:
        return self._size

    def contains(self, slots: Ints) -> Bools:
        return self._is_member.get(slots)

    def slots_at(self, positions: Ints) -> Ints:
        slots = self.index.slots_of(self.index.live_among(self.index.span))
        members: Ints = slots[self.contains(slots)][positions]
        return members

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        is_member = self.contains(slots)
        masses = np.zeros(len(slots))
        masses[is_member] = self.sampler.masses(priorities[is_member])
        self._set(slots, priorities, masses)

    def fill(self, numbers: Ints, priorities: Floats) -> None:
        """For live items that were there before this view."""
        slots = self.index.slots_of(numbers)
        self._set_members(slots[self._predicate.passes(numbers)], True)
        self.set_priorities(slots, priorities)

    def add(self, slots: Ints, priorities: Floats) -> None:
        """For the newest items."""
        self.set_priorities(slots, priorities)
        stop = self.index.span.stop
        self._change_members(self._predicate.joining(range(stop - len(slots), stop)), True)

    def remove(self, oldest: range) -> None:
        for numbers in self._predicate.leaving(self.index.live_among(oldest)):
            self._change_members(numbers, False)
        self._set_members(self.index.slots_of(np.arange(oldest.start, oldest.stop)), False)
        super().remove(oldest)

    def delete(self, slots: Ints) -> None:
        self._set_members(slots, False)
        super().delete(slots)

    def cut(self, lasts: Ints, firsts: Ints) -> None:
        """After a deletion, these steps end their episodes, and those start one."""
        for numbers in self._predicate.cut_off(lasts, firsts):
            self._change_members(numbers, False)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        members = new_slots[self.contains(slots)]
        self._set_members(slots, False)
        self._set_members(members, True)
        super().move(slots, new_slots)

    def resize(self, old_slots: Sequence[range]) -> None:
        super().resize(old_slots)
        self._is_member.resize(old_slots)

    def release_memory(self) -> None:
        super().release_memory()
        self._is_member.release_memory()

    def _change_members(self, numbers: Ints, are_members: bool) -> None:
        slots = self.index.slots_of(numbers)
        self._set_members(slots, are_members)
        self.set_priorities(slots, self.tree.priorities(slots))

    def _set_members(self, slots: Ints, are_members: bool) -> None:
        """`slots` are distinct."""
        self._size -= int(np.count_nonzero(self.contains(slots)))
        if are_members:
            self._size += len(slots)
        self._is_member.set(slots, are_members)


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

    def __iter__(self) -> Iterator[View]:
        return iter((self.of_all, *self.filtered.values()))

    def predicate_of(self, window: windows.Window | None) -> Predicate | None:
        """What an item must pass to be drawn with this window, if anything."""
        shape = windows.whole_shape(window)
        return HasWholeWindow(self._episodes, *shape) if shape else None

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
        return view

    def add_empty_views_like(self, other: "Views") -> None:
        for predicate in other.filtered:
            self.filtered[predicate] = FilteredView(predicate, *self._arguments)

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

    def clipped(self, priorities: Floats) -> Floats:
        return priorities if self.clip == math.inf else np.minimum(priorities, self.clip)

    def clear(self) -> None:
        self.filtered = {}
        self.of_all.remove(self.of_all.index.span)
        old = self.of_all.sampler
        self.of_all.sampler = type(old)(self.of_all, old.alpha, old.rng)

    def _filled_view(self, predicate: Predicate) -> FilteredView:
        view = FilteredView(predicate, *self._arguments)
        index = view.index
        for start in index.span[::_ITEMS_AT_ONCE]:
            numbers = index.live_among(range(start, min(start + _ITEMS_AT_ONCE, index.span.stop)))
            view.fill(numbers, self.of_all.tree.priorities(index.slots_of(numbers)))
        view.refresh_masses()
        view.release_memory()
        return view

"""A view: a set of items that a draw may choose among, with its own tree and sampler.

Views read the index and never change it. Items enter the index before the views, and leave it
after them. A *hidden* item stays live and keeps its priority, but no view counts or draws it.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.index import Index
from apex_replay_server.table.population import Population
from apex_replay_server.table.samplers.sampler import sampler_named
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.trackers import Tracker
from apex_replay_server.table.tree import Tree

_LARGE_REMOVAL_ITEMS = 1 << 13
# The items of a view that has under this part of the span are found faster in its tree.
_SPARSE = 1 / 32


class View(Population):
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
        self.trackers: list[Tracker] = []
        self._bias = settings.terminal_bias
        self._is_terminal = is_terminal
        self._is_hidden: SlotColumn | None = None  # False in every slot that has no item
        self._hidden_count = 0
        self.sampler = sampler_named(settings.sampler)(self, settings.alpha, rng)
        self.has_unit_masses = self.sampler.has_unit_masses and not self._bias

    # As a Population

    @property
    def view(self) -> "View":
        return self

    @property
    def size(self) -> int:
        return len(self.index) - self._hidden_count

    @property
    def mass(self) -> float:
        return self.tree.mass

    @property
    def min_mass(self) -> float:
        return self.tree.min_mass

    def contains(self, slots: Ints) -> Bools:
        return self._unless_hidden(slots, ~self.index.are_holes(slots))

    def members(self) -> Ints:
        index = self.index
        if self.size < _SPARSE * len(index.span):
            slots = self.tree.with_mass()
            if len(slots) == self.size:
                return index.by_age(slots)
        slots = index.slots_of(np.arange(index.span.start, index.span.stop))
        return slots if self.size == len(slots) else slots[self.contains(slots)]

    def slots_at(self, positions: Ints) -> Ints:
        index = self.index
        if self.size == len(index.span):
            return index.slots_of(index.span.start + positions)
        return super().slots_at(positions)

    def find(self, points: Floats) -> Ints:
        return self.tree.find(points)

    def select_by_sampler(self, counts: Sequence[int], independent: bool) -> Ints:
        return self.sampler.select(counts, independent)

    @contextlib.contextmanager
    def without(self, slots: Ints) -> Iterator[None]:
        tree = self.tree
        masses = tree.masses(slots)
        priorities = tree.priorities(slots)
        try:
            tree.set(slots, np.zeros(len(slots)), priorities)
            yield
        finally:
            tree.set(slots, masses, priorities)

    # Changes

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        if self._hidden_count:
            self._set_for_members(slots, priorities)
        else:
            self._set(slots, priorities, self.sampler.masses(priorities))

    def set_masses(self, slots: Ints, masses: Floats) -> None:
        """For a sampler's upkeep, which trackers need not hear of."""
        self.tree.set(slots, self._biased(slots, masses), self.tree.priorities(slots))

    def set_hidden(self, slots: Ints, are_hidden: bool) -> None:
        """For distinct live items."""
        self._tell_trackers(slots)
        self._set_hidden_flags(slots, are_hidden)
        priorities = self.tree.priorities(slots)
        if are_hidden:
            self.tree.set(slots, np.zeros(len(slots)), priorities)
        else:
            self._set_for_members(slots, priorities)

    def hidden_slots(self) -> Ints:
        if not (self._is_hidden and self._hidden_count):
            return np.zeros(0, np.int64)
        slots = self.index.slots_of(self.index.live_among(self.index.span))
        hidden: Ints = slots[self._is_hidden.get(slots)]
        return hidden

    def remove(self, oldest: range) -> None:
        """For the numbers at the start of the span."""
        is_large = len(oldest) > _LARGE_REMOVAL_ITEMS
        if not is_large or self.trackers or self._hidden_count:
            self._erase(self.index.slots_of(np.arange(oldest.start, oldest.stop)), not is_large)
        for run in self.index.slot_runs(oldest) if is_large else ():
            self.tree.clear(run.start, run.stop)

    def delete(self, slots: Ints) -> None:
        self._erase(slots)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap their old ones."""
        masses = self.tree.masses(slots)
        priorities = self.tree.priorities(slots)
        hidden = new_slots[self._is_hidden.get(slots)] if self._is_hidden else None
        self._erase(slots)
        self._tell_trackers(new_slots)
        self.tree.set(new_slots, masses, priorities)
        if hidden is not None:
            self._set_hidden_flags(hidden, True)
        self.moves += 1

    def resize(self, old_slots: Sequence[range]) -> None:
        """The index has grown. `old_slots` are those that its span had."""
        index = self.index
        self.tree = self.tree.resized(index.slot_count, old_slots, index.slot_runs(index.span))
        if self._is_hidden:
            self._is_hidden.resize(old_slots)
        for tracker in self.trackers:
            tracker.note_all()
        self.moves += 1

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        self.tree.release_memory(self.index.slot_runs(self.index.span))
        if self._is_hidden:
            self._is_hidden.release_memory()
        for tracker in self.trackers:
            tracker.note_turnover()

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
        # Trackers hear first, so that Ctrl-C cannot keep a change from them.
        for tracker in self.trackers:
            tracker.note_priorities(slots)
        if self._is_terminal:
            masses = self._biased(slots, masses)
        self.tree.set(slots, masses, priorities)

    def _set_for_members(self, slots: Ints, priorities: Floats) -> None:
        """The others get their priorities, but no mass."""
        (members,) = self.contains(slots).nonzero()
        masses = np.zeros(len(slots))
        masses[members] = self.sampler.masses(priorities.take(members))
        self._set(slots, priorities, masses)

    def _biased(self, slots: Ints, masses: Floats) -> Floats:
        if self._is_terminal:
            return masses * (1 + self._bias * self._is_terminal.get(slots))
        return masses

    def _erase(self, slots: Ints, in_tree: bool = True) -> None:
        self._tell_trackers(slots)
        if self._hidden_count:
            self._set_hidden_flags(slots, False)
        if in_tree:
            zeros = np.zeros(len(slots))
            self.tree.set(slots, zeros, zeros)

    def _tell_trackers(self, slots: Ints) -> None:
        for tracker in self.trackers:
            tracker.note(slots)

    def _unless_hidden(self, slots: Ints, flags: Bools) -> Bools:
        if self._is_hidden and self._hidden_count:
            return flags & ~self._is_hidden.get(slots)
        return flags

    def _set_hidden_flags(self, slots: Ints, are_hidden: bool) -> None:
        self._is_hidden = self._is_hidden or SlotColumn(self.index, np.bool_)
        self._hidden_count -= int(np.count_nonzero(self._is_hidden.get(slots)))
        if are_hidden:
            self._hidden_count += len(slots)
        self._is_hidden.set(slots, are_hidden)


class PartialView(View):
    """Some of the live items. Its tree may have the others' priorities too, with no mass."""

    def __init__(
        self,
        settings: pb.TableSettings,
        index: Index,
        rng: np.random.Generator,
        is_terminal: SlotColumn | None = None,
    ) -> None:
        """It starts empty."""
        self._is_member = SlotColumn(index, np.bool_)  # False in every slot that has no item
        self._size = 0
        super().__init__(settings, index, rng, is_terminal)

    @property
    def size(self) -> int:
        return self._size

    def contains(self, slots: Ints) -> Bools:
        return self._unless_hidden(slots, self._is_member.get(slots))

    def set_members(self, slots: Ints, are_members: Bools | bool) -> None:
        """For distinct slots. Follow it with `set_priorities`, which sets their masses."""
        self._tell_trackers(slots)
        self._size -= int(np.count_nonzero(self.contains(slots)))
        self._is_member.set(slots, are_members)
        self._size += int(np.count_nonzero(self.contains(slots)))

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        self._set_for_members(slots, priorities)

    def remove(self, oldest: range) -> None:
        self.set_members(self.index.slots_of(np.arange(oldest.start, oldest.stop)), False)
        super().remove(oldest)

    def delete(self, slots: Ints) -> None:
        self.set_members(slots, False)
        super().delete(slots)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        members = new_slots[self._is_member.get(slots)]
        self.set_members(slots, False)
        super().move(slots, new_slots)
        self.set_members(members, True)

    def resize(self, old_slots: Sequence[range]) -> None:
        super().resize(old_slots)
        self._is_member.resize(old_slots)

    def release_memory(self) -> None:
        super().release_memory()
        self._is_member.release_memory()

    def _set_hidden_flags(self, slots: Ints, are_hidden: bool) -> None:
        self._size -= int(np.count_nonzero(self.contains(slots)))
        super()._set_hidden_flags(slots, are_hidden)
        self._size += int(np.count_nonzero(self.contains(slots)))

"""The items of a view that match one filter, with a sampler of their own.

It is for samplers such as "rank", under which an item's mass depends on the other items. New bounds
give every item another mass, so each set of bounds needs one of these.
"""

from collections.abc import Callable

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.filters import Ranges
from apex_replay_server.table.population import Population
from apex_replay_server.table.trackers import state_under
from apex_replay_server.table.view import PartialView, View
from apex_replay_server.table.where.filter_tracker import FilterTracker
from apex_replay_server.table.where.tested_fields import TestedFields

# Two leaves, their part of the nodes above, a flag, and the backlog.
_ITEM_BYTES = 21 + 8


class MatchingView(FilterTracker):
    def __init__(
        self, view: View, tested: TestedFields, ranges: Ranges, new_view: Callable[[], PartialView]
    ) -> None:
        super().__init__(view, ranges)
        self._tested = tested
        self._new_view = new_view
        self._own = new_view()
        self._batches = 0  # the table's count, at the last upkeep

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES + self._own.sampler.extra_item_bytes

    def narrow(self, ranges: Ranges, batches: int) -> Population:
        self.catch_up()
        self._own.sampler.maintain(max(batches - self._batches, 0), 0)
        self._batches = batches
        return self._own

    def state(self) -> dict[str, Array]:
        if not (state := super().state()):
            return {}
        # Until it catches up, it may have items in slots that are no longer in the span.
        own = self._own
        slots = own.tree.with_mass()
        leaves = np.array([own.tree.masses(slots), own.tree.priorities(slots)])
        own.moves = self.tracked.moves
        of_sampler = {f"sampler/{name}": array for name, array in own.sampler.state().items()}
        batches = np.array(self._batches)
        return state | {"slots": slots, "leaves": leaves, "batches": batches} | of_sampler

    def take_state(self, state: dict[str, Array]) -> None:
        own = self._own
        own.set_members(state["slots"], True)
        own.tree.set(state["slots"], *state["leaves"])
        own.moves = self.tracked.moves
        own.sampler.take_state(state_under("sampler/", state))
        self._batches = state["batches"].item()
        super().take_state(state)

    def _build(self) -> None:
        slots = self.tracked.members()
        own = self._own = self._new_view()
        own.moves = self.tracked.moves
        slots = slots[self._tested.match(self.ranges, slots)]
        own.set_members(slots, True)
        own.set_priorities(slots, self.tracked.tree.priorities(slots))
        own.refresh_masses()

    def _take(self, slots: Ints, is_member: Bools) -> None:
        own = self._own
        own.moves = self.tracked.moves
        slots, rows = np.unique(slots, return_index=True)
        matches = is_member[rows] & self._tested.match(self.ranges, slots)
        was_member = own.contains(slots)
        own.delete(slots[was_member & ~matches])
        priorities = self.tracked.tree.priorities(slots)
        is_new = matches & (~was_member | (own.tree.priorities(slots) != priorities))
        own.set_members(slots[is_new], True)
        own.set_priorities(slots[is_new], priorities[is_new])
        own.sampler.maintain(0, int(np.count_nonzero(matches != was_member)))

    def _release_memory(self) -> None:
        self._own.release_memory()

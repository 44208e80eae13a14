"""Items that have their keys and priorities in a table, but whose bytes are still with their actor.

A Local uses them so that a draw can see an actor's newest items without the cost of storing them;
see open_tail.py in the client. They are the next items to be inserted, and have leaves in the tree
at the slots that they will get.

Only `add`, `draw` and `Table.try_update` expect those leaves. Call `set_aside` before anything
else, and insert nothing but the pending items until they have been taken.
"""

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Floats
from apex_replay_core.in_process import BatchSpec, DirectDraw, PendingRows
from apex_replay_server.table import drawing, kernels
from apex_replay_server.table.items import Incoming
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.samplers.sampler import Proportional, Uniform

# Another sampler may keep state when it gives out masses, so it must be asked once for each item.
_STATELESS_SAMPLERS = (Proportional, Uniform)
_NONE = np.zeros(0)


class PendingItems:
    """Owns the priorities of a table's pending items. Ctrl-C cannot leave a draw half done."""

    def __init__(self, parts: Parts) -> None:
        self.in_tree = 0  # all of them, or else none
        self._aside = _NONE  # their priorities, while they are not in the tree
        self._parts = parts
        self.note_options()

    def __len__(self) -> int:
        return self.in_tree + len(self._aside)

    def note_options(self) -> None:
        parts = self._parts
        self._hard_capacity = parts.options.settings.hard_capacity
        self._is_possible = (
            kernels.IN_USE == "c"  # Ctrl-C could stop the NumPy kernels half way
            and parts.evictor is not None
            and type(parts.views.of_all.sampler) in _STATELESS_SAMPLERS
            and not (parts.views.has_bias or parts.counters.ratio)
        )

    def add(self, count: int, given: Floats | None) -> bool:
        """Makes it `count` items, in the tree. Returns False if they have to be stored instead.

        `given` has each item's own priority or NaN. Those that are pending already keep theirs.
        """
        if count == self.in_tree and count:
            return True
        if not self._has_room_for(count):
            return False
        if len(self._aside):
            self._add_leaves(self._parts.views.clipped(self._aside))
        if count > self.in_tree:
            parts = self._parts
            default = parts.default_priority()  # as for an insert, since the tree has the others
            if given is None:
                self._add_leaves(np.array([default] * (count - self.in_tree)))
            else:
                own = parts.final_priorities(given[self.in_tree :])
                self._add_leaves(np.where(np.isnan(own), default, own))
        return True

    def draw(self, spec: BatchSpec, now_s: float) -> tuple[DirectDraw, PendingRows | None] | None:
        """`Table.draw_batch`. The rows of pending items hold the bytes of another item.

        Returns None, with nothing changed, if the draw needs them to be stored.
        """
        parts = self._parts
        view = parts.views.of_all
        _, _, _, replace, window = spec
        if window or not replace or parts.counters.is_trim_due(1):
            return None
        if not ((self.in_tree or self.add(len(self._aside), None)) and view.tree.mass):
            return None
        item_keys, values, places, layouts = drawing.run_kernel(
            parts, view, spec, now_s, self.in_tree
        )
        parts.counters.batches += 1
        landed = None
        next_key = parts.index.next_key
        if item_keys.item(item_keys.argmax()) >= next_key:
            (rows,) = (item_keys >= next_key).nonzero()
            landed = (rows, (item_keys[rows] - next_key) // keys.STEP)
            places[rows] = parts.store.locate(np.array([parts.index.span.stop - 1])).places
        assert parts.schema is not None
        return (item_keys, values, parts.store.groups(places, layouts), parts.schema, None), landed

    def set_aside(self) -> None:
        """Takes the leaves out of the tree, until the next `add`."""
        if self.in_tree:
            tree = self._parts.views.of_all.tree
            slots = self._parts.index.prepare_next_slots(0, self.in_tree)
            self._aside = tree.priorities(slots)
            self.in_tree = 0
            tree.set(slots, np.zeros(len(slots)), np.zeros(len(slots)))

    def take(self, new: Incoming) -> Incoming:
        """For an insert that starts with the oldest of them: gives it their priorities."""
        if not len(self._aside):
            return new
        parts = self._parts
        default = parts.default_priority(self._aside.max())
        priorities = np.where(new.has_priority, parts.final_priorities(new.priorities), default)
        priorities[: len(self._aside)] = self._aside[: len(priorities)]
        self._aside = self._aside[len(priorities) :]
        has_priority = np.ones(len(priorities), np.bool_)
        return new._replace(
            priorities=priorities, has_priority=has_priority, priorities_are_final=True
        )

    def drop(self) -> None:
        self.set_aside()
        self._aside = _NONE

    def _add_leaves(self, priorities: Floats) -> None:
        view = self._parts.views.of_all
        count = self.in_tree + len(priorities)
        slots = self._parts.index.prepare_next_slots(self.in_tree, count)
        set_leaves = view.tree.prepared_set(slots, view.sampler.masses(priorities), priorities)
        # No Python code runs between these three, so Ctrl-C cannot part them.
        self.in_tree = count
        self._aside = _NONE
        set_leaves()

    def _has_room_for(self, count: int) -> bool:
        """Whether the table can be drawn from, and so many inserts would evict and move nothing."""
        parts = self._parts
        index = parts.index
        span = len(index.span)
        size = span - index.holes
        if not (self._is_possible and size) or size < parts.min_size or parts.store.log:
            return False
        # The newest item lends its bytes to the rows of pending ones, so it must be live.
        if index.holes and index.are_holes(index.slots_of(np.array([index.span.stop - 1])))[0]:
            return False
        return size + count <= self._hard_capacity and span + count <= index.slot_count

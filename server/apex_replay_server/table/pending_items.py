"""Items that have their keys and priorities in a table, but whose bytes are still with their actor.

A Local uses them so that a draw can see an actor's newest items without the cost of storing them;
see open_tail.py in the client. They are the next items to be inserted, and have leaves in the tree
at the slots that they will get.

Only `add`, `draw` and `Table.try_update` expect those leaves. Call `set_aside` before anything
else, and insert nothing but the pending items until they have been taken.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.in_process import BatchSpec, DirectDraw, PendingRows
from apex_replay_server.table import drawing, kernels
from apex_replay_server.table.items import Incoming
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.samplers.sampler import Proportional, Uniform

# Another sampler may keep state when it gives out masses, so it must be asked once for each item.
_STATELESS_SAMPLERS = (Proportional, Uniform)
_MAX_ITEMS = 512
_NONE = np.zeros(0)


class _Room(NamedTuple):
    """Where pending items go. It holds until the table changes."""

    slots: Ints  # of the next inserts, as far as those would evict and move nothing
    first_key: int
    place: Ints  # of the newest stored item, which stands in for them in a batch


class PendingItems:
    """Owns the priorities of a table's pending items. Ctrl-C cannot leave a draw half done."""

    def __init__(self, parts: Parts) -> None:
        self.in_tree = 0  # all of them, or else none
        self._aside = _NONE  # their priorities, while they are not in the tree
        self._parts = parts
        self._room: _Room | None = None
        self._defaults = (_NONE, _NONE)  # the last priorities and masses of items that had none

    def __len__(self) -> int:
        return self.in_tree + len(self._aside)

    def add(self, count: int, given: Floats | None) -> bool:
        """Makes it `count` items, in the tree. Returns False if they have to be stored instead.

        `given` has each item's own priority or NaN. Those that are pending already keep theirs.
        """
        room = self._room = self._room or self._find_room()
        if room is None or count > len(room.slots):
            return False
        parts = self._parts
        if len(self._aside):
            self._add_leaves(room, *self._with_masses(parts.views.clipped(self._aside)))
        if (new := count - self.in_tree) <= 0:
            return True
        default = parts.views.of_all.tree.max_priority  # the tree has the other pending ones too
        if given is not None:
            own = parts.final_priorities(given[self.in_tree :])
            priorities, masses = self._with_masses(np.where(np.isnan(own), default, own))
        else:
            priorities, masses = self._defaults
            if len(priorities) != new or priorities.item(0) != default:
                priorities, masses = self._defaults = self._with_masses(np.full(new, default))
        self._add_leaves(room, priorities, masses)
        return True

    def draw(
        self, spec: BatchSpec, count: int, given: Floats | None, now_s: float
    ) -> tuple[DirectDraw, PendingRows | None] | None:
        """`add` and `Table.draw_batch`. The rows of pending items hold the bytes of another item.

        Returns None, with nothing drawn, if they have to be stored first.
        """
        parts = self._parts
        view = parts.views.of_all
        _, _, _, replace, window = spec
        if window or not replace or parts.counters.is_trim_due(1):
            return None
        if not (self.add(count, given) and view.tree.mass):
            return None
        item_keys, values, places, layouts = drawing.run_kernel(parts, view, spec, now_s, count)
        parts.counters.batches += 1
        assert self._room is not None
        assert parts.schema is not None
        _, first_key, place = self._room
        landed = None
        if item_keys.item(item_keys.argmax()) >= first_key:
            (rows,) = (item_keys >= first_key).nonzero()
            landed = (rows, (item_keys.take(rows) - first_key) // keys.STEP)
            places[rows] = place
        return (item_keys, values, parts.store.groups(places, layouts), parts.schema, None), landed

    def set_aside(self) -> None:
        """Takes the leaves out of the tree, until the next `add`."""
        if self._room is None:
            return
        if self.in_tree:
            tree = self._parts.views.of_all.tree
            slots = self._room.slots[: self.in_tree]
            self._aside = tree.priorities(slots)
            self.in_tree = 0
            tree.set(slots, np.zeros(len(slots)), np.zeros(len(slots)))
        self._room = None
        self._defaults = (_NONE, _NONE)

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

    def _with_masses(self, priorities: Floats) -> tuple[Floats, Floats]:
        return priorities, self._parts.views.of_all.sampler.masses(priorities)

    def _add_leaves(self, room: _Room, priorities: Floats, masses: Floats) -> None:
        count = self.in_tree + len(priorities)
        slots = room.slots[self.in_tree : count]
        set_leaves = self._parts.views.of_all.tree.prepared_set(slots, masses, priorities)
        # No Python code runs between these three, so Ctrl-C cannot part them.
        self.in_tree = count
        self._aside = _NONE
        set_leaves()

    def _find_room(self) -> _Room | None:
        """None unless the table's draws go by one kernel, and need nothing but masses."""
        parts = self._parts
        index = parts.index
        if (
            kernels.IN_USE != "c"  # Ctrl-C could stop the NumPy kernels half way
            or type(parts.views.of_all.sampler) not in _STATELESS_SAMPLERS
            or parts.evictor is None  # a queue
            or parts.views.has_bias
            or parts.counters.ratio
            or parts.store.log
            or len(index) < max(parts.min_size, 1)
        ):
            return None
        newest = np.array([index.span.stop - 1])
        if index.holes and index.are_holes(index.slots_of(newest)).any():
            return None
        below_capacity = parts.options.settings.hard_capacity - len(index)
        count = min(below_capacity, index.slot_count - len(index.span), _MAX_ITEMS)
        place = parts.store.locate(newest).places
        return _Room(index.prepare_next_slots(count), index.next_key, place)

"""Items that have their keys and priorities in a table, but whose bytes are still with their actor.

A Local uses them so that a draw can see an actor's newest items without the cost of storing them;
see open_tail.py in the client. They are the next items to be inserted, and have leaves in the tree
at the slots that they will get. In a full ring, where each new item pushes out the oldest, the
leaves of those oldest items are 0 meanwhile.

Only `add`, `draw` and `Table.try_update` expect those leaves. Call `set_aside` before anything
else, and insert nothing but the pending items until they have been taken.

A Client's rows are promised the next keys in the same way (`hold`); see held_rows.py in the client.
They become pending items when a draw or an update needs them to.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, pace, windows
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection
from apex_replay_core.in_process import (
    BatchSpec,
    DirectDraw,
    PendingSource,
    RowHolder,
    RowRoom,
    SealedRows,
)
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import drawing, kernels
from apex_replay_server.table.evictors import Oldest
from apex_replay_server.table.items import Incoming
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.samplers.sampler import Proportional, Uniform
from apex_replay_server.table.store.parted import parted

# Another sampler may keep state when it gives out masses, so it must be asked once for each item.
_STATELESS_SAMPLERS = (Proportional, Uniform)
_MAX_ITEMS = 512
# Far below the number at which a table refuses a block with another layout.
_MOST_LAYOUTS = 512
_NONE = np.zeros(0)


class _Room(NamedTuple):
    """Where pending items go. It holds until the table changes."""

    items: int
    is_ring: bool  # each new item pushes out the oldest
    # Those of the next inserts. In a ring, each is followed by that of the item that it pushes out.
    slots: Ints
    first_key: int
    place: Ints  # of the newest stored item, which stands in for them in a batch
    live: tuple[Ints, int, int, int]  # the index's `live_for_kernels`
    for_kernels: drawing.KernelTables


class _Leaves(NamedTuple):
    """The values for some of a room's slots."""

    items: int
    priorities: Floats
    masses: Floats


class _RowsOfBatch(NamedTuple):
    """Pending items, as StoredItems that replace some rows of a batch."""

    rows: Ints | slice
    fields: list[Array]

    def decode(self, columns: Sequence[Array]) -> None:
        rows, fields = self
        for column, values in zip(columns, fields, strict=True):
            column[rows] = values

    def only(self, selection: Selection) -> "_RowsOfBatch":
        return _RowsOfBatch(self.rows, [self.fields[field] for field in selection.fields])


class PendingItems:
    """Owns the priorities of a table's pending items. Ctrl-C cannot leave a draw half done."""

    def __init__(self, parts: Parts) -> None:
        self.in_tree = 0  # all of them, or else none
        self.source: PendingSource | None = None  # while there are any
        self.holder: RowHolder | None = None  # whose rows are the next to be inserted
        self._aside = _NONE  # their priorities, while they are not in the tree
        self._parts = parts
        self._room: _Room | None = None
        self._defaults: _Leaves | None = None  # of the last items that had no priority

    def __len__(self) -> int:
        return self.in_tree + len(self._aside)

    def live_for_kernels(self) -> tuple[Ints, int, int, int]:
        """As the index's, once they have been stored."""
        if (room := self._room) is None:
            return self._parts.index.live_for_kernels()
        jumps, start, stop, slot_count = room.live
        if room.is_ring:
            start += self.in_tree
        return jumps, start, stop + self.in_tree, slot_count

    def hold(self, schema: Schema, holder: RowHolder, most_bytes: int) -> None:
        """Opens the holder for as many rows as have the same effect together as one by one."""
        parts = self._parts
        known = parts.schema
        if not known or (known.id, known.named_id) != (schema.id, schema.named_id):
            return
        if self.holder or len(self) or not self._inserts_only_append():
            return
        writable = parts.store.writable
        if (
            parts.options.chosen.max_bytes  # which evicts by how the rows were encoded
            or parts.views.filters
            or parts.next_views
            or len(parts.store.layouts) >= _MOST_LAYOUTS
            or (writable and parts.views.has_bias)  # which reads its flags from a whole block
        ):
            return
        rows = min(self._room_in_items(), most_bytes // known.item_bytes)
        if parts.counters.ratio:
            rows = min(rows, self._room_in_ratio())
        if rows > 0:
            fields = writable.fields if writable else ()
            stored_schema = writable.stored_schema if writable else known
            self.holder = holder
            holder.open(RowRoom(parts.index.next_key, rows, fields, stored_schema))

    def block_of(self, rows: SealedRows) -> Block:
        """For the insert of a holder's rows."""
        return parted(rows)

    def add(self, source: PendingSource, most: int = _MAX_ITEMS) -> bool:
        """Puts all of its complete items in the tree. Returns False if they have to be stored."""
        if self.holder and self.holder is not source:
            return False
        room = self._room = self._room or self._find_room()
        if room is None or (count := source.make_pending(min(room.items, most))) is None:
            return False
        parts = self._parts
        if len(self._aside):
            self._set(room, self._leaves(room, parts.views.clipped(self._aside)))
        if (new := count - self.in_tree) <= 0:
            return True
        self.source = source
        default = parts.views.of_all.tree.max_priority  # the tree has the other pending ones too
        if (given := source.priorities) is not None:
            own = parts.final_priorities(given[self.in_tree :])
            leaves = self._leaves(room, np.where(np.isnan(own), default, own))
        else:
            known = self._defaults
            if not (known and known.items == new and known.priorities.item(0) == default):
                known = self._defaults = self._leaves(room, np.full(new, default))
            leaves = known
        self._set(room, leaves)
        return True

    def draw(self, spec: BatchSpec, source: PendingSource, now_s: float) -> DirectDraw | None:
        """`add` and `Table.draw_batch`. It draws nothing if they must be stored first."""
        parts = self._parts
        view = parts.views.of_all
        replace, window = spec[3:5]
        if not replace or parts.counters.is_trim_due(1):
            return None
        if window:
            return self._draw_windows(spec, window, source, now_s)
        if not (self.add(source) and view.tree.mass):
            return None
        room = self._room
        assert room is not None
        assert parts.schema is not None
        added = 0 if room.is_ring else self.in_tree
        item_keys, values, places, layouts, age_us = drawing.run_kernel(
            room.for_kernels, view, spec, now_s, added
        )
        parts.counters.count_drawn(len(item_keys), age_us)
        parts.counters.batches += 1
        if item_keys.item(item_keys.argmax()) < room.first_key:
            groups = parts.store.groups(places, layouts, item_keys)
            return item_keys, values, groups, parts.schema, None
        landed = _pending_rows(item_keys, room.first_key, source)
        places[landed.rows] = room.place
        stored_keys = item_keys
        if parts.store.writable:
            stored_keys = np.where(item_keys < room.first_key, item_keys, parts.index.first_key)
        groups = parts.store.groups(places, layouts, stored_keys)
        return item_keys, values, [*groups, landed], parts.schema, None

    def set_aside(self) -> None:
        """Takes their leaves out of the tree until the next `add`. Ctrl-C must not stop this."""
        if (room := self._room) is None:
            return
        self._room = self._defaults = None
        if count := self.in_tree:
            tree = self._parts.views.of_all.tree
            slots = (room.slots[::2] if room.is_ring else room.slots)[:count].copy()
            self._aside = tree.priorities(slots)
            self.in_tree = 0
            tree.set(slots, np.zeros(count), np.zeros(count))
            if room.is_ring:
                self._parts.evict(count, will_refill=True)

    def take(self, new: Incoming) -> Incoming:
        """For an insert that starts with the oldest of them: gives it their priorities."""
        if not len(self._aside):
            return new
        parts = self._parts
        count = len(new.priorities)
        priorities = self._aside[:count]
        if len(priorities) < count:
            later = slice(len(priorities), count)
            default = parts.default_priority(self._aside.max())
            given = parts.final_priorities(new.priorities[later])
            own = np.where(new.has_priority[later], given, default)
            priorities = np.concatenate([priorities, own])
        self._aside = self._aside[count:]
        if not len(self._aside):
            self.source = None
        has_priority = np.ones(count, np.bool_)
        return new._replace(
            priorities=priorities, has_priority=has_priority, priorities_are_final=True
        )

    def drop(self) -> None:
        self.set_aside()
        self._aside = _NONE
        self.source = None

    def _draw_windows(
        self, spec: BatchSpec, window: windows.Window, source: PendingSource, now_s: float
    ) -> DirectDraw | None:
        """Windows are cut from stored steps alone, so it takes back a draw that needs others.

        Once those are stored, the same random numbers draw the same steps.
        """
        parts = self._parts
        view = parts.views.of_all
        if not isinstance(window, windows.NStep | windows.Sequence) or windows.whole_shape(window):
            return None
        # With more pending steps than this, most draws would be taken back.
        if not (self.add(source, len(parts.index) // spec[0]) and view.tree.mass):
            return None
        room = self._room
        assert room is not None
        steps = window.n if isinstance(window, windows.NStep) else window.length
        if room.is_ring and steps < windows.steps_read(window):
            return None  # its burn-in could have steps that have been pushed out
        random_state = parts.rng.bit_generator.state
        added = 0 if room.is_ring else self.in_tree
        drawn = drawing.run_kernel(room.for_kernels, view, spec, now_s, added)
        item_keys, values, _, _, age_us = drawn
        if item_keys.item(item_keys.argmax()) < room.first_key:
            numbers = parts.index.numbers_of(item_keys)
            if not parts.store.episodes.may_grow(numbers, steps):
                parts.counters.count_drawn(len(item_keys), age_us)
                parts.counters.batches += 1
                return drawing.with_windows(parts, item_keys, values, numbers, window)
        parts.rng.bit_generator.state = random_state
        return None

    def _leaves(self, room: _Room, priorities: Floats) -> _Leaves:
        masses = self._parts.views.of_all.sampler.masses(priorities)
        if not room.is_ring:
            return _Leaves(len(priorities), priorities, masses)
        with_zeros = np.zeros((2, 2 * len(priorities)))
        with_zeros[0, ::2] = priorities
        with_zeros[1, ::2] = masses
        return _Leaves(len(priorities), *with_zeros)

    def _set(self, room: _Room, leaves: _Leaves) -> None:
        """For the items that follow those in the tree."""
        items, priorities, masses = leaves
        start = 2 * self.in_tree if room.is_ring else self.in_tree
        slots = room.slots[start : start + len(masses)]
        set_leaves = self._parts.views.of_all.tree.prepared_set(slots, masses, priorities)
        # No Python code runs between these three, so Ctrl-C cannot part them.
        self.in_tree += items
        self._aside = _NONE
        set_leaves()

    def _inserts_only_append(self) -> bool:
        """Whether no part of the table could tell one insert of many items from many inserts."""
        parts = self._parts
        return (
            type(parts.views.of_all.sampler) in _STATELESS_SAMPLERS
            and isinstance(parts.evictor, Oldest)
            and not (parts.followers or parts.store.log)
        )

    def _is_ring(self) -> bool:
        index = self._parts.index
        settings = self._parts.options.settings
        return len(index) == settings.capacity == settings.hard_capacity and not index.holes

    def _room_in_items(self) -> int:
        """So many new items cause no trim, but for that of a ring, and need no other slots."""
        index = self._parts.index
        hard_capacity = self._parts.options.settings.hard_capacity
        fitting = len(index) - 1 if self._is_ring() else hard_capacity - len(index)
        return max(min(fitting, index.slot_count - len(index.span)), 0)

    def _room_in_ratio(self) -> int:
        """So many new items would not wait for the readers, less one for the sake of rounding."""
        counters = self._parts.counters
        settings = self._parts.options.settings
        stats = pb.Stats(
            inserted=self._parts.index.span.stop,
            sampled=counters.sampled,
            lead_offset=counters.lead_offset,
            min_size_share=counters.min_size_share,
        )
        lead = pace.total_lead(settings, [stats])
        assert lead is not None
        return int(min((settings.ratio_tolerance - lead) / counters.ratio, 2**62)) - 1

    def _find_room(self) -> _Room | None:
        """None unless the table's draws go by one kernel, and need nothing but masses."""
        parts = self._parts
        index = parts.index
        if (
            kernels.IN_USE != "c"  # Ctrl-C could stop the NumPy kernels half way
            or not self._inserts_only_append()
            or parts.counters.ratio
            or parts.views.has_bias
            or parts.views.filtered
            or len(index) < max(parts.min_size, 1)
        ):
            return None
        newest = np.array([index.span.stop - 1])
        if index.holes and index.are_holes(index.slots_of(newest)).any():
            return None
        is_ring = self._is_ring()
        count = min(self._room_in_items(), _MAX_ITEMS)
        slots = index.prepare_next_slots(count)
        if is_ring:
            oldest = index.slots_of(np.arange(index.span.start, index.span.start + count))
            slots = np.column_stack([slots, oldest]).reshape(-1)
        place = parts.store.locate(newest).places
        tables = drawing.kernel_tables(parts, parts.views.of_all)
        return _Room(count, is_ring, slots, index.next_key, place, index.live_for_kernels(), tables)


def _pending_rows(item_keys: Ints, first_key: int, source: PendingSource) -> _RowsOfBatch:
    (rows,) = (item_keys >= first_key).nonzero()
    if len(rows) > 1:
        return _RowsOfBatch(rows, source.fields((item_keys.take(rows) - first_key) // keys.STEP))
    # There is mostly just one, and NumPy takes a slice several times faster than an array of rows.
    row = rows.item()
    position = (item_keys.item(row) - first_key) // keys.STEP
    return _RowsOfBatch(slice(row, row + 1), source.fields(slice(position, position + 1)))

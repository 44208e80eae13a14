"""max_uses: counts each item's draws, and removes an item after its last.

A use counts from the moment of the draw, so no two readers can get the same one. A reader that
fetches ahead holds it on a lease, and may give it back (use_leases.py). An item with no use left is
*spent*. While any of its uses is leased it stays in the store, *hidden* from every draw and read,
and then it is deleted. In a table of steps, an episode's first step has the count of the episode.
"""

from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.changes import STAMP_BYTES, USES
from apex_replay_server.table.followers import Follower
from apex_replay_server.table.index import distinct
from apex_replay_server.table.slot_columns import SlotColumn
from apex_replay_server.table.use_leases import UseLeases

if TYPE_CHECKING:
    from apex_replay_server.table.parts import Parts

# Two counts, the stamp of one, and the flag of a hidden item.
USES_ITEM_BYTES = 2 + 2 + STAMP_BYTES + 1
_LEASED = "leased uses"
_NONE = np.zeros(0, np.int64)


def check_no_field_of_uses(settings: pb.TableSettings, schema: Schema) -> None:
    if settings.max_uses and "uses" in schema.nest.names:
        raise InvalidInput(
            "max_uses adds a field 'uses' to each batch, but the items have one of that name; "
            "store yours under another, or leave max_uses off"
        )


class Uses(Follower):
    """Owns the counts and the leases. It has no lock.

    A draw calls `take` for what it has picked, and then either `hand_out` or `put_back`.
    """

    def __init__(self, parts: "Parts", limit: int) -> None:
        self.limit = limit
        self._parts = parts
        self._index = parts.index
        self._counts = parts.columns[USES] = SlotColumn(parts.index, np.uint16)
        self._leased = parts.columns[_LEASED] = SlotColumn(parts.index, np.uint16)
        self._leases = UseLeases()
        self._partly_used = 0  # the sum of the counts of the items that are not spent
        self._newly_spent: list[Ints] = []  # slots that `take` has yet to hide
        self._is_deleting_spent = False  # which needs no look at the counts
        self._hidden_episodes: dict[int, Ints] = {}  # the keys of each one's steps, by its first

    @property
    def left(self) -> int:
        """How many more draws the table's items allow."""
        return self.limit * self._parts.views.of_all.size - self._partly_used

    def left_of(self, slots: Ints) -> int:
        return self.limit * len(slots) - int(self._counts.get(slots).sum(dtype=np.int64))

    # A draw

    def take(self, slots: Ints, are_distinct: bool) -> Ints:
        """Counts these draws in turn. Returns each one's use, or 0 if its item had none left.

        Call `hide_spent` before picking more.
        """
        limit = self.limit
        if limit == 1 and are_distinct:  # so each is its item's first use, and its last
            self._counts.set(slots, 1)
            self._newly_spent.append(slots)
            return np.ones(len(slots), np.int64)
        uses = np.add(self._counts.get(slots), 1, dtype=np.int64)
        has_repeats = not are_distinct and _add_repeats(slots, uses)
        spent = slots.take((uses == limit).nonzero()[0])
        if has_repeats:
            self._counts.set(slots, np.minimum(uses, limit))  # an item's last entry is its highest
            uses[uses > limit] = 0
        else:
            self._counts.set(slots, uses)
        self._partly_used += int(np.count_nonzero(uses)) - limit * len(spent)
        self._newly_spent.append(spent)
        return uses

    def hide_spent(self) -> None:
        if not len(slots := self._take_newly_spent()):
            return
        if self._has_episodes():
            slots = self._note_hidden_episodes(slots)
        self._parts.set_hidden(slots, True)

    def put_back(self, slots: Ints) -> None:
        """Undoes these uses, which `take` has counted."""
        self.hide_spent()
        self._uncount(slots)

    def hand_out(self, slots: Ints, item_keys: Ints, reader: pb.Reader | None) -> None:
        """Ends a draw. Unless the reader holds them on a lease, the uses are final."""
        self._parts.changes.note(USES, slots)
        if reader and reader.holds_uses:
            self.hide_spent()
            self._leased.count_up(slots)
            self._leases.grant(reader.id, item_keys)
            return
        has_hidden = self._parts.views.of_all.size < len(self._index)
        is_leased = self._leases.has_readers and self._leased.get(slots).any()
        if self._has_episodes() or has_hidden or is_leased:
            self.hide_spent()
            self._remove_spent(slots)
        elif len(spent := self._take_newly_spent()):
            # This is the usual case on a Local, where hiding them first would be wasted work.
            self._delete_rising(spent)

    def settle(self, reader: pb.Reader) -> None:
        """Takes a reader's report of what it has handed out, and of what it gives back."""
        final, returned = self._leases.settle(reader)
        if len(returned):
            slots = self._end_lease(returned)
            self._uncount(slots)
            self._parts.changes.note(USES, slots)
            self._parts.counters.count_returned(len(returned))
            self._parts.set_hidden(self._rest_of_lost_episodes(returned), False)
        if len(final):
            self._remove_spent(self._end_lease(final))
            self._delete(self._rest_of_lost_episodes(final))

    # New options, and a restore

    def count_past(self, limit: int) -> int:
        """How many items, of those that are not hidden, a lower limit would remove."""
        slots = self._with_steps(self._slots_with(limit))
        return int(np.count_nonzero(self._parts.views.of_all.contains(slots)))

    def change_limit(self, limit: int) -> None:
        """Removes what is spent under either limit, leased or not. Call it after a restore too."""
        self._delete(self._with_steps(self._slots_with(min(limit, self.limit))))
        if held := list(self._hidden_episodes.values()):
            self._hidden_episodes = {}
            self._delete(self._live_slots(np.concatenate(held)))
        self.limit = limit
        self._partly_used = int(self._counts.get(self._all_slots()).sum(dtype=np.int64))

    def close(self) -> None:
        """Call `change_limit` first, unless the table is empty."""
        del self._parts.columns[USES]
        del self._parts.columns[_LEASED]
        self._parts.changes.forget(USES)

    # As a follower

    def add(self, slots: Ints) -> None:
        self._counts.set(slots, 0)
        self._leased.set(slots, 0)

    def remove(self, oldest: range) -> None:
        self.delete(self._index.slots_of(self._index.live_among(oldest)))

    def delete(self, slots: Ints) -> None:
        if self._is_deleting_spent:
            return
        parts = self._parts
        counts = self._counts.get(slots)
        self._partly_used -= int(counts[counts < self.limit].sum(dtype=np.int64))
        # A hidden item has left already, for all who look, whatever takes it out of the store.
        items = parts.views.of_all
        if items.size < len(self._index):
            parts.counters.used_up += len(slots) - int(np.count_nonzero(items.contains(slots)))

    def _take_newly_spent(self) -> Ints:
        """Rising, since a tree changes faster for slots in order."""
        slots = np.concatenate([_NONE, *self._newly_spent])
        slots.sort()
        self._newly_spent = []
        return slots

    def _end_lease(self, item_keys: Ints) -> Ints:
        """Returns a slot for each of these uses whose item is still stored."""
        slots = np.sort(self._live_slots(item_keys))  # so that memory is read in order
        self._leased.count_down(slots)
        return slots

    def _uncount(self, slots: Ints) -> None:
        spent = distinct(slots[self._counts.get(slots) == self.limit])
        self._counts.count_down(slots)
        self._partly_used += self.limit * len(spent) - len(slots)
        if len(spent):
            self._parts.set_hidden(self._release_episodes(spent), False)

    def _remove_spent(self, slots: Ints) -> None:
        """Removes those of these items that are spent, and that nobody can give back."""
        is_gone = (self._counts.get(slots) == self.limit) & (self._leased.get(slots) == 0)
        self._delete(self._release_episodes(slots.take(is_gone.nonzero()[0])))

    def _delete(self, slots: Ints) -> None:
        """For spent items and their steps, which may be repeated."""
        if len(slots):
            self._delete_rising(distinct(slots))

    def _delete_rising(self, slots: Ints) -> None:
        parts = self._parts
        self._is_deleting_spent = True
        parts.discard(self._index.by_age(slots), is_for_draw=True)
        self._is_deleting_spent = False
        parts.counters.used_up += len(slots)
        parts.maintain(inserted=len(slots))  # which takes as much upkeep

    def _has_episodes(self) -> bool:
        return bool(self._parts.schema and self._parts.schema.has_episodes)

    def _note_hidden_episodes(self, firsts: Ints) -> Ints:
        """Returns the slots of all the steps. A trim or a deletion may cut them apart later."""
        index = self._index
        numbers = np.sort(index.numbers_at(firsts))
        steps = [self._parts.store.episodes.steps_of(first) for first in numbers[:, None]]
        for own in steps:
            item_keys = index.numbering.keys(own)
            self._hidden_episodes[item_keys.item(0)] = item_keys
        return index.slots_of(np.concatenate(steps))

    def _release_episodes(self, slots: Ints) -> Ints:
        """The slots that were hidden for these spent items."""
        if not self._hidden_episodes:
            return slots
        return self._release(self._index.items_at(slots)[1])

    def _rest_of_lost_episodes(self, item_keys: Ints) -> Ints:
        """The steps that are still hidden for those of these first steps that have gone."""
        if not self._hidden_episodes:
            return _NONE
        return self._release(item_keys[self._index.live_slots(item_keys)[0] < 0])

    def _release(self, first_keys: Ints) -> Ints:
        steps = [self._hidden_episodes.pop(key, _NONE) for key in first_keys.tolist()]
        return self._live_slots(np.concatenate([_NONE, *steps]))

    def _with_steps(self, slots: Ints) -> Ints:
        if not (len(slots) and self._has_episodes()):
            return slots
        index = self._index
        return index.slots_of(self._parts.store.episodes.steps_of(index.numbers_at(slots)))

    def _slots_with(self, uses: int) -> Ints:
        slots = self._all_slots()
        found: Ints = slots[self._counts.get(slots) >= uses]
        return found

    def _all_slots(self) -> Ints:
        return self._index.slots_of(self._index.live_among(self._index.span))

    def _live_slots(self, item_keys: Ints) -> Ints:
        slots, count = self._index.live_slots(item_keys)
        return slots if count == len(slots) else slots[slots >= 0]


def _add_repeats(slots: Ints, uses: Ints) -> bool:
    """Adds how often each slot has come before: 0, 0, 1 for [7, 3, 7]. Returns whether any has."""
    ordered = np.sort(slots)
    (repeats,) = (ordered[1:] == ordered[:-1]).nonzero()
    if not len(repeats):
        return False
    repeats += 1
    # A plain sort of each slot with its row in the low bits is far faster than a stable argsort.
    bits = len(slots).bit_length()
    rows = np.sort(slots << bits | np.arange(len(slots))).take(repeats) & ((1 << bits) - 1)
    uses[rows] += repeats - ordered.searchsorted(ordered.take(repeats))
    return True

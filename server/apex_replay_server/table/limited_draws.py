"""Draws from a table with max_uses: one item after another, each from those with uses left."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import drawing, use_leases
from apex_replay_server.table.items import Found, Wanted
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.population import Population
from apex_replay_server.table.uses import Uses

# Counting the uses of some items takes a look at each. So many are enough for any batch anyway.
_MOST_COUNTED = 1 << 17

# Gives the items to choose among. Its answer holds only until some are hidden.
FindItems = Callable[[], Population]


class _Picked(NamedTuple):
    slots: Ints
    masses: Floats
    uses: Ints


def check(parts: Parts, wanted: Wanted) -> None:
    if wanted.reader and wanted.reader.holds_uses:
        use_leases.check(wanted.reader)
    if _offers_repeats(parts, wanted) and len(wanted.counts) > 1:
        raise InvalidInput("under max_uses, an offer that is not distinct is of one batch at most")
    has_steps = parts.schema is not None and parts.schema.has_episodes
    if has_steps and any(wanted.counts) and not isinstance(wanted.window, windows.Episode):
        raise InvalidInput(
            "the table has max_uses and holds steps, so a draw needs window=Episode(): other "
            "windows overlap, and a step that left would cut those of its neighbours"
        )


def uses_left(parts: Parts, items: Population) -> int:
    """How many more draws these items allow; or if they are very many, at least so many."""
    assert parts.uses is not None
    if items is parts.views.of_all:
        return parts.uses.left
    return parts.uses.left_of(items.members()) if items.size < _MOST_COUNTED else items.size


def draw(parts: Parts, find_items: FindItems, wanted: Wanted) -> Found | None:
    """As `drawing.draw_from`. Items whose last use this is are hidden or gone afterwards."""
    uses = parts.uses
    assert uses is not None
    reader = wanted.reader
    if drawing.is_warming_up(parts, wanted):
        return None
    if wanted.wants_offer and not (reader and reader.holds_uses):
        return None  # it could not give back what the merge leaves over
    picking = _Picking(parts, uses, find_items, wanted)
    if not picking.pick_all():
        uses.put_back(picking.joined().slots)
        return None
    slots, masses, own_uses = picking.joined()
    try:
        found = drawing.found_for(parts, slots, masses, wanted, picking.offer, own_uses)
    except BaseException:
        uses.put_back(slots)
        raise
    uses.hand_out(slots, found.keys, reader)
    return found


def _offers_repeats(parts: Parts, wanted: Wanted) -> bool:
    assert parts.uses is not None
    may_repeat = parts.uses.limit > 1 and not parts.views.of_all.sampler.is_ordered
    return wanted.wants_offer and may_repeat and not wanted.distinct


class _Picking:
    """Owns the items that one request has taken so far."""

    def __init__(self, parts: Parts, uses: Uses, find_items: FindItems, wanted: Wanted) -> None:
        self.offer = pb.Offer() if wanted.wants_offer else None
        self._parts = parts
        self._uses = uses
        self._find_items = find_items
        self._wanted = wanted
        self._items = items = find_items()
        # All masses are reported on the scale that they had before the first item was taken.
        self._has_mass = items.mass > 0
        self._scale = items.reported_mass / items.mass if self._has_mass else 1.0
        self._picked: list[_Picked] = []
        self._first_masses: tuple[Ints, Floats] | None = None  # by rising slot

    def pick_all(self) -> bool:
        """Returns False if too few items or uses are left."""
        wanted = self._wanted
        counts = wanted.counts
        if _offers_repeats(self._parts, wanted):
            return self._offer_with_replacement()
        if not (wanted.distinct or wanted.wants_offer or self._items.sampler.is_ordered):
            return self._pick_with_replacement()
        if self._uses.limit == 1 and not wanted.wants_offer:
            counts = [sum(counts)]  # since no batch can have an item of another
        return all(self._pick(wanted._replace(counts=[count])) is not None for count in counts)

    def joined(self) -> _Picked:
        if len(self._picked) == 1:
            return self._picked[0]
        nothing = _Picked(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64))
        return _Picked(*map(np.concatenate, zip(nothing, *self._picked, strict=True)))

    def _pick_with_replacement(self) -> bool:
        """A draw of an item that is spent by then is passed over, and made again at the end."""
        wanted = self._wanted
        missing = sum(wanted.counts)
        items = self._items
        if items.size < missing and self._uses.left_of(items.members()) < missing:
            return False
        while missing:
            if (taken := self._pick(wanted)) is None:
                return False
            if missing := missing - taken:
                wanted = wanted._replace(counts=[missing], fresh=None)
        return True

    def _offer_with_replacement(self) -> bool:
        """As many draws as there are uses for, each with the time at which a race would give it.

        See population.py. Here an item arrives again and again, until it is spent.
        """
        wanted = self._wanted._replace(wants_offer=False, independent=True)
        (count,) = wanted.counts
        fresh_count = len(wanted.fresh[0]) if wanted.fresh else 0
        taken = self._pick(wanted._replace(counts=[fresh_count])) if wanted.fresh else 0
        if taken is None:
            return False
        while taken < count:
            if not (more := self._pick(wanted._replace(counts=[count - taken], fresh=None))):
                break
            taken += more
        self._uses.hide_spent()
        left = self._find_items()
        _, masses, uses = self.joined()
        mass_left = left.mass * self._scale
        if not self._has_mass:  # so all items are equally likely
            masses = np.ones(taken)
            mass_left = left.size
        # Added up from the end, since a subtraction would lose small masses beside large ones.
        rates = mass_left + (masses * (uses == self._uses.limit))[::-1].cumsum()[::-1]
        with np.errstate(over="ignore"):
            waits = self._parts.rng.standard_exponential(taken - fresh_count) / rates[fresh_count:]
        self.offer = pb.Offer(counts=[len(waits)], turns=waits.cumsum().tobytes())
        return True

    def _pick(self, wanted: Wanted) -> int | None:
        """Takes what a draw from the items that are left gives. Returns how many had a use left."""
        if self._picked:
            self._keep_first_masses()
            self._uses.hide_spent()
            self._items = self._find_items()
        items = self._items
        if self._has_mass and not items.mass:  # the rest would have a probability of 0
            if not wanted.wants_offer:
                return None
            wanted = wanted._replace(counts=[0])
        if (chosen := drawing.choose(self._parts, items, wanted)) is None:
            return None
        slots, offer = chosen
        if self.offer is not None and offer is not None:
            self.offer.counts.extend(offer.counts)
            self.offer.turns += offer.turns
        is_distinct = wanted.distinct or wanted.wants_offer or items.sampler.is_ordered
        uses = self._uses.take(slots, is_distinct and wanted.fresh is None)
        if np.count_nonzero(uses) < len(uses):
            slots = slots[uses > 0]
            uses = uses[uses > 0]
        self._picked.append(_Picked(slots, self._masses(slots) * self._scale, uses))
        return len(slots)

    def _keep_first_masses(self) -> None:
        """A filter ranks anew once items are hidden, but a probability is that of a first draw."""
        items = self._items
        is_ranked_anew = self._wanted.where and not items.sampler.has_independent_masses
        if is_ranked_anew and self._first_masses is None:
            slots = np.sort(items.members())
            self._first_masses = slots, items.view.tree.masses(slots)

    def _masses(self, slots: Ints) -> Floats:
        if self._first_masses is None:
            return self._items.view.tree.masses(slots)
        all_slots, masses = self._first_masses
        return masses[all_slots.searchsorted(slots)]

"""The sampler "top": the highest priorities, and of equal ones the newest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_server.table.ranking import RANKING_ITEM_BYTES, Ranking
from apex_replay_server.table.samplers.sampler import Sampler
from apex_replay_server.table.trackers import Tracker

if TYPE_CHECKING:
    from apex_replay_server.table.view import View


class Top(Sampler, name="top"):
    """Every mass is 1, so that every weight is."""

    extra_item_bytes = RANKING_ITEM_BYTES + 8  # and a tracker's backlog
    has_fixed_masses = True
    has_unit_masses = True
    is_ordered = True

    def __init__(self, view: "View", alpha: float, rng: np.random.Generator) -> None:
        super().__init__(view, alpha, rng)
        self._order = _Order(view)
        view.trackers.append(self._order)

    def masses(self, priorities: Floats) -> Floats:
        return np.ones(len(priorities))

    def select(self, counts: Sequence[int], independent: bool) -> Ints:
        slots = self._order.first(max(counts))
        return np.concatenate([slots[:count] for count in counts])


class _Order(Tracker):
    """A ranking of just the view's items. The view's own tree has others' priorities too."""

    def first(self, count: int) -> Ints:
        self.catch_up()
        return self._ranking.first(count)

    def _build(self, slots: Ints) -> None:
        self._ranking = Ranking(self.tracked.index, lowest=False)
        self._ranking.set(slots, self.tracked.tree.priorities(slots))

    def _take(self, slots: Ints, is_member: Bools) -> None:
        self._ranking.delete(slots[~is_member])
        slots = slots[is_member]
        self._ranking.set(slots, self.tracked.tree.priorities(slots))

    def _release_memory(self) -> None:
        self._ranking.release_memory()

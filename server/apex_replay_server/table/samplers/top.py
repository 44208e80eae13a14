"""The sampler "top": the highest priorities, and of equal ones the newest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_server.table.front import FRONT_ITEM_BYTES, Front
from apex_replay_server.table.samplers.sampler import Sampler

if TYPE_CHECKING:
    from apex_replay_server.table.view import View


class Top(Sampler, name="top"):
    """Every mass is 1, so that every weight is."""

    extra_item_bytes = FRONT_ITEM_BYTES
    has_fixed_masses = True
    has_unit_masses = True
    is_ordered = True

    def __init__(self, view: "View", alpha: float, rng: np.random.Generator) -> None:
        super().__init__(view, alpha, rng)
        self._front = Front(view)
        view.trackers.append(self._front)

    def masses(self, priorities: Floats) -> Floats:
        return np.ones(len(priorities))

    def select(self, counts: Sequence[int], independent: bool) -> Ints:
        slots = self._front.first(max(counts))
        return np.concatenate([slots[:count] for count in counts])

"""What a sampler is, and the two simplest: proportional and uniform.

An item's *mass* is in proportion to its share of the draws. Every probability and weight that a
reader gets is computed from masses, on a Local and by the clients of a service. So a sampler may
pick items in any way that agrees with the masses it has given them.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from apex_replay_core import names
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_server.table import kernels

if TYPE_CHECKING:
    from apex_replay_server.table.views import View

SAMPLERS: dict[str, type["Sampler"]] = {}


class Sampler:
    """Picks among the items of one view. A subclass must define `masses`, and may define the rest.

    `class Mine(Sampler, name="mine")` makes it the sampler "mine". A table makes new samplers when
    it is cleared, and when an option changes that the masses depend on.
    """

    extra_item_bytes: ClassVar[int] = 0  # the memory that it holds for each item
    uses_alpha: ClassVar[bool] = False
    # The set of masses is the same whatever the priorities are, so `status` warns of no skew.
    has_fixed_masses: ClassVar[bool] = False
    has_unit_masses: ClassVar[bool] = False  # every mass is 1, which makes replace=False faster
    # `select` gives the highest priorities, and of equals the newest. Clients merge the shards'.
    # For any other sampler, replace=False goes by the masses, and does not call `select`.
    is_ordered: ClassVar[bool] = False

    # These follow from the methods that a subclass defines, so it cannot forget to set them.
    draws_by_mass: ClassVar[bool]  # a Local may then draw with one kernel, and skip `select`
    needs_upkeep: ClassVar[bool]
    scales_masses: ClassVar[bool]
    # It would give an item the same mass among any others, so filters need no sampler of their own.
    has_independent_masses: ClassVar[bool]

    def __init_subclass__(cls, name: str) -> None:
        cls.draws_by_mass = cls.select is Sampler.select
        cls.needs_upkeep = cls.maintain is not Sampler.maintain
        cls.scales_masses = cls.shard_mass is not Sampler.shard_mass
        cls.has_independent_masses = (cls.draws_by_mass or cls.is_ordered) and not (
            cls.needs_upkeep or cls.scales_masses or cls.state is not Sampler.state
        )
        SAMPLERS[name] = cls

    def __init__(self, view: "View", alpha: float, rng: np.random.Generator) -> None:
        self.view = view
        self.alpha = alpha
        self.rng = rng

    def masses(self, priorities: Floats) -> Floats:
        """The masses of items that have just been given these priorities."""
        raise NotImplementedError

    def select(self, counts: Sequence[int], independent: bool) -> Ints:
        """The slots of counts[i] items for each batch i in turn. Some item has a mass above 0."""
        tree = self.view.tree
        return tree.find(random_points(self.rng, counts, independent, tree.mass))

    def shard_mass(self) -> float:
        """Says how shards combine: clients split each batch among them in proportion to this."""
        return self.view.tree.mass

    def maintain(self, batches: int, inserted: int) -> None:
        """Follows every change and every draw. It may call the view's `set_masses`."""

    def refresh(self) -> Iterator[None]:
        """Makes every mass exact, a slice at a time. The table may be used between two slices."""
        return iter(())

    def state(self) -> dict[str, Array]:
        """What it remembers, for a snapshot: arrays that it will not change afterwards.

        If there are any, the view's masses are saved with them.
        """
        return {}

    def take_state(self, state: dict[str, Array]) -> None:
        """Goes on from `state`. The view is again as it was then."""


class Proportional(Sampler, name="proportional"):
    """mass = priority ** alpha."""

    uses_alpha = True

    def masses(self, priorities: Floats) -> Floats:
        # 0 ** 0 is 1, but a priority of 0 has no mass under any alpha.
        alpha = self.alpha
        return priorities**alpha if alpha else np.sign(priorities)


class Uniform(Sampler, name="uniform"):
    """mass = 1."""

    has_unit_masses = True

    def masses(self, priorities: Floats) -> Floats:
        return np.ones(len(priorities))


def sampler_named(name: str) -> type[Sampler]:
    """A queue draws by age and not through its sampler, but gives each item a mass of 1."""
    return Uniform if name == names.QUEUE else SAMPLERS[name]


def random_points(
    rng: np.random.Generator, counts: Sequence[int], independent: bool, end: float
) -> Floats:
    """Points in [0, end]: independent, or one in each of a batch's equal strata, shuffled."""
    if independent:
        return rng.random(sum(counts)) * end
    points = np.empty(sum(counts))
    start = 0
    for count in filter(None, counts):
        kernels.active.stratify(rng.random(2 * count), end, points[start : start + count])
        start += count
    return points

"""A table's law: the selectors by which it draws under one set of settings."""

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.samplers.selectors import SELECTORS, Selector
from apex_replay_server.table.samplers.whole import WholeWindows


def clip_of(settings: pb.TableSettings) -> float:
    return settings.priority_clip if settings.HasField("priority_clip") else np.inf


class Law:
    """Owns the selector of all items, and those of whole windows. It has no lock.

    The table tells it of every change to the index, in the order that Selector asks for.
    """

    def __init__(
        self, settings: pb.TableSettings, index: Index, episodes: Episodes, rng: np.random.Generator
    ) -> None:
        self.selector = SELECTORS[settings.sampler](settings, index, rng)
        self.whole = WholeWindows(index, episodes, self.selector)
        self.clip = clip_of(settings)
        self.has_bias = bool(settings.terminal_bias)
        self._index = index

    @property
    def selectors(self) -> list[Selector]:
        return [self.selector, *self.whole.selectors.values()]

    def selector_for(self, window: windows.Window | None) -> Selector:
        shape = windows.whole_shape(window)
        return self.whole.selector(shape) if shape else self.selector

    def successor(self, settings: pb.TableSettings, episodes: Episodes) -> "Law":
        """One for other settings, with the same leases and windows. `fill` it with the items."""
        law = Law(settings, self._index, episodes, self.selector.rng)
        law.selector.leases = self.selector.leases
        law.whole.selectors = {shape: law.selector.for_subset() for shape in self.whole.selectors}
        return law

    def take_settings(self, settings: pb.TableSettings) -> None:
        """They must give the same masses, but may have another clip."""
        for selector in self.selectors:
            selector.take_settings(settings)
        was, self.clip = self.clip, clip_of(settings)
        if self.clip < was:
            slots = self.slots_above(self.clip)
            self.set_priorities(slots, np.full(len(slots), self.clip))
            for selector in self.selectors:
                selector.catch_up()

    def slots_above(self, priority: float) -> Ints:
        """Those of the live items with a higher priority."""
        tree, runs = self.selector.tree, self._index.slot_runs(self._index.span)
        return np.concatenate(
            [r.start + np.flatnonzero(tree.leaves(r)[0] > priority) for r in runs]
        )

    def reset(self, episodes: Episodes) -> None:
        """Every item must have been removed."""
        self.selector.reset()
        self.whole = WholeWindows(self._index, episodes, self.selector)

    def add(self, slots: Ints, priorities: Floats, is_terminal: Bools | None) -> None:
        """For the newest items, once the index and the episodes have them."""
        self.selector.add(slots, priorities := self._clipped(priorities), is_terminal)
        self.whole.add(slots, priorities)

    def fill(self, slots: Ints, priorities: Floats, is_terminal: Bools | None) -> None:
        """For items that the table had before this law was made."""
        self.selector.add(slots, self._clipped(priorities), is_terminal)
        self.whole.fill(self._index.items_at(slots)[0])

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        priorities = self._clipped(priorities)
        for selector in self.selectors:
            selector.set_priorities(slots, priorities)

    def remove(self, numbers: range) -> None:
        self.whole.remove(numbers)
        self.selector.remove(numbers)

    def maintain(self, batches: int, inserted: int) -> None:
        for selector in self.selectors if self.selector.needs_upkeep else ():
            selector.maintain(batches, inserted)

    def _clipped(self, priorities: Floats) -> Floats:
        return priorities if self.clip == np.inf else np.minimum(priorities, self.clip)

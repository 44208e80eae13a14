"""The selectors for whole windows: one for each shape in use, over the steps that have one.

To draw among all steps and reject the others would stall. They are never drawn, so never updated,
and with their high first priorities they come to hold most of the mass.
"""

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.samplers.selectors import Selector

# The steps that a step must have before it in its episode, and after it.
Shape = tuple[int, int]

MAX_SHAPES = 8
_STEPS_AT_ONCE = 1 << 16
# What each shape takes for a step: two leaves, their part of the tree above, and a flag.
_STEP_BYTES = 21


class WholeWindows:
    """Owns those selectors. The table tells it of every change to its own. It has no lock."""

    def __init__(self, index: Index, episodes: Episodes, selector: Selector) -> None:
        self.selectors: dict[Shape, Selector] = {}  # the longest unused first
        self._index, self._episodes, self._of_all = index, episodes, selector

    @property
    def bytes_per_shape(self) -> int:
        """The memory that one selector holds, and so what a new shape would add."""
        return len(self._index.span) * (_STEP_BYTES + self._of_all.extra_item_bytes)

    @property
    def size_bytes(self) -> int:
        return len(self.selectors) * self.bytes_per_shape

    def selector(self, shape: Shape) -> Selector:
        """Making a new one takes time in proportion to the table."""
        selector = self.selectors.get(shape) or self._new_selector(shape)
        others = [(own, each) for own, each in self.selectors.items() if own != shape]
        self.selectors = dict([*others, (shape, selector)][-MAX_SHAPES:])
        return selector

    def add(self, slots: Ints, priorities: Floats) -> None:
        """For the newest steps, once the index and the episodes have them."""
        stop = self._index.span.stop
        for (before, after), selector in self.selectors.items():
            selector.set_priorities(slots, priorities)
            # Each new step is the last of one window.
            starts = self._episodes.follow(np.arange(stop - len(slots), stop), -after, 1)
            starts = starts[starts >= 0]
            if before:
                starts = starts[self._episodes.extent(starts, before, 0)[0] == before]
            self._move(selector, starts, is_in=True)

    def remove(self, numbers: range) -> None:
        """For the oldest steps, while the index and the episodes still have them."""
        for (before, _), selector in self.selectors.items():
            if before:  # each is the first of one window
                starts = self._episodes.follow(np.arange(numbers.start, numbers.stop), before, 1)
                self._move(selector, starts[starts >= numbers.stop], is_in=False)
            selector.remove(numbers)

    def cut(self, lasts: Ints, firsts: Ints) -> None:
        """For the steps that now end an episode, and those that start one, after a deletion."""
        for (before, after), selector in self.selectors.items():
            for edges, offset, length in ((lasts, 1 - after, after), (firsts, 0, before)):
                step = max(_STEPS_AT_ONCE // max(length, 1), 1)
                for start in range(0, len(edges) if length else 0, step):
                    near = self._episodes.follow(edges[start : start + step], offset, length)
                    self._move(selector, near[near >= 0], is_in=False)

    def fill(self, numbers: Ints) -> None:
        """Tells its selectors of live steps that were there before them."""
        for shape, selector in self.selectors.items():
            self._fill(shape, selector, numbers)

    def _new_selector(self, shape: Shape) -> Selector:
        selector, span = self._of_all.for_subset(), self._index.span
        for start in span[::_STEPS_AT_ONCE]:
            numbers = self._index.live_among(range(start, min(start + _STEPS_AT_ONCE, span.stop)))
            self._fill(shape, selector, numbers)
        selector.catch_up()
        selector.release_memory()
        return selector

    def _fill(self, shape: Shape, selector: Selector, numbers: Ints) -> None:
        assert selector.subset
        (before, after), slots = (
            self._episodes.extent(numbers, *shape),
            self._index.slots_of(numbers),
        )
        selector.subset.set(slots[(before == shape[0]) & (after == shape[1])], True)
        selector.set_priorities(slots, self._of_all.tree.priorities(slots))

    def _move(self, selector: Selector, numbers: Ints, is_in: bool) -> None:
        assert selector.subset
        slots = self._index.slots_of(numbers)
        selector.subset.set(slots, is_in)
        selector.set_priorities(slots, selector.tree.priorities(slots))

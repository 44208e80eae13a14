"""A tree over slots that knows the sum and minimum of their masses, and their highest priority.

Its sums cannot drift: a parent is always recomputed from its children, never adjusted.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_server.table import kernels
from apex_replay_server.table.kernels.twin import FAN_OUT
from apex_replay_server.table.store.pages import SparseArray, matching


class Tree:
    """Owns the three arrays of nodes that kernels/twin.py describes. It has no lock."""

    def __init__(self, slots: int) -> None:
        starts = [0]
        nodes = max(slots, 2)
        while nodes > 1:
            nodes = -(-nodes // FAN_OUT)
            starts.append(starts[-1] + nodes * FAN_OUT)
        self._starts = np.array(starts, np.int64)
        self._root = starts[-1]
        self._arrays = [SparseArray(self._root + FAN_OUT, np.float64) for _ in range(3)]
        self._sums: Floats = self._arrays[0].values
        self._mins: Floats = self._arrays[1].values
        self._maxs: Floats = self._arrays[2].values
        self.for_kernels = (self._sums, self._maxs, self._starts)

    @property
    def mass(self) -> float:
        return self._sums.item(self._root)

    @property
    def min_mass(self) -> float:
        """The smallest mass above 0, or 0 if there is none."""
        return self._mins.item(self._root)

    @property
    def max_priority(self) -> float:
        return self._maxs.item(self._root)

    def masses(self, slots: Ints) -> Floats:
        return self._sums.take(slots)

    def priorities(self, slots: Ints) -> Floats:
        return self._maxs.take(slots)

    def leaves(self, slots: range) -> tuple[Floats, Floats]:
        """Views of the priorities and the masses."""
        return self._maxs[slots.start : slots.stop], self._sums[slots.start : slots.stop]

    def highest(self, count: int) -> Ints:
        """The slots of up to `count` highest priorities above 0, highest first."""
        nodes = np.zeros(1, np.int64)
        # They lie under the `count` highest nodes of each level.
        for start in self._starts[-2::-1].tolist():
            nodes = _children_of(nodes)
            nodes = nodes[self._maxs[start + nodes] > 0]
            nodes = nodes[(-self._maxs[start + nodes]).argsort(kind="stable")[:count]]
        return nodes

    def highest_with_ties(self, level: int, nodes: Ints, count: int) -> Ints:
        """Slots with mass under these nodes: those of the `count` highest priorities, and more."""
        for start in self._starts[level::-1].tolist():
            nodes = nodes[self._sums.take(start + nodes) > 0]
            if len(nodes) > count > 0:
                highest = self._maxs.take(start + nodes)
                nodes = nodes[highest >= np.sort(highest)[-count]]
            if start:
                nodes = _children_of(nodes)
        return nodes

    def with_mass(self) -> Ints:
        """The slots whose masses are above 0, rising. The time goes by how many those are."""
        nodes = np.zeros(1, np.int64)
        for start in self._starts[-2::-1].tolist():
            nodes = _children_of(nodes)
            nodes = nodes[self._sums.take(start + nodes) > 0]
        return nodes

    def nodes(self, level: int) -> tuple[Floats, Floats]:
        """Views of the sums and the least masses of a level above the leaves."""
        own = slice(self._starts.item(level), self._starts.item(level + 1))
        return self._sums[own], self._mins[own]

    def set_nodes(self, level: int, nodes: Ints, sums: Floats) -> None:
        """Gives nodes other sums than their children's, until `set` recomputes them.

        With a sum of 0, `find` passes over a node. `min_mass` means nothing afterwards.
        """
        start = self._starts.item(level)
        maxs = self._maxs[start:]
        upper = (self._sums[start:], self._mins[start:], maxs, self._starts[level:] - start)
        kernels.active.tree_set(*upper, nodes, sums, maxs.take(nodes))

    def set(self, slots: Ints, masses: Floats, priorities: Floats) -> None:
        """If a slot is given more than once, its last values are kept."""
        kernels.active.tree_set(
            self._sums, self._mins, self._maxs, self._starts, slots, masses, priorities
        )

    def prepared_set(self, slots: Ints, masses: Floats, priorities: Floats) -> Callable[[], None]:
        """`set`, for later. With the C kernels, calling the result runs no Python code."""
        arrays = (self._sums, self._mins, self._maxs, self._starts)
        return functools.partial(kernels.active.tree_set, *arrays, slots, masses, priorities)

    def resized(self, slots: int, old: Sequence[range], new: Sequence[range]) -> "Tree":
        """A tree with so many slots, whose `new` ones have the values of these `old` ones."""
        tree = Tree(slots)
        tree.release_memory(new)  # which gives it huge pages
        for source, target in matching(old, new):
            tree.set(np.arange(target.start, target.stop), self._sums[source], self._maxs[source])
        return tree

    def clear(self, start: int, stop: int) -> None:
        """Sets these slots' masses and priorities to 0, at the speed of writing memory."""
        first, last = start, stop - 1  # the nodes at each level that have any of the slots
        self._sums[start:stop] = self._maxs[start:stop] = 0
        for below, above in pairwise(self._starts.tolist()):
            first, last = first // FAN_OUT, last // FAN_OUT
            inner = slice(above + first + 1, above + last)
            self._sums[inner] = self._mins[inner] = self._maxs[inner] = 0
            for node in {first, last}:
                children = slice(below + node * FAN_OUT, below + (node + 1) * FAN_OUT)
                smallest = (self._mins if below else self._sums)[children].tolist()
                self._sums[above + node] = self._sums[children].cumsum()[-1]  # the kernels' order
                self._mins[above + node] = min(filter(None, smallest), default=0)
                self._maxs[above + node] = self._maxs[children].max()

    def release_memory(self, used: Sequence[range]) -> None:
        """Returns to the system the pages that no used slot needs. All other slots must be 0."""
        for start, stop in pairwise(self._starts.tolist()):
            for array in self._arrays:
                array.keep_only(used, range(start, stop))
            used = [range(run.start // FAN_OUT, -(-run.stop // FAN_OUT)) for run in used]

    def find(self, targets: Floats) -> Ints:
        """The slots at these points of the running sum of masses; never one of mass 0."""
        slots = np.empty(len(targets), np.int64)
        kernels.active.tree_find(self._sums, self._starts, targets, slots)
        return slots


def _children_of(nodes: Ints) -> Ints:
    return (nodes[:, None] * FAN_OUT + np.arange(FAN_OUT)).reshape(-1)

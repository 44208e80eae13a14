"""A tree over slots that knows the sum and minimum of their masses, and their highest priority.

It cannot drift: a parent is always recomputed from its children, never adjusted.
"""

from itertools import pairwise

import numpy as np

from apex_replay_proto.arrays import Floats, Ints
from apex_replay_server.memory import kernels, pages
from apex_replay_server.memory.kernels.twin import FAN_OUT


class Tree:
    def __init__(self, slots: int) -> None:
        starts, nodes = [0], max(slots, 2)
        while nodes > 1:
            nodes = -(-nodes // FAN_OUT)
            starts.append(starts[-1] + nodes * FAN_OUT)
        self._starts = np.array(starts, np.int64)
        self._root = starts[-1]
        self._sums: Floats = pages.zeros(self._root + FAN_OUT, np.float64)
        self._mins: Floats = pages.zeros(self._root + FAN_OUT, np.float64)
        self._maxs: Floats = pages.zeros(self._root + FAN_OUT, np.float64)

    @property
    def mass(self) -> float:
        return float(self._sums[self._root])

    @property
    def min_mass(self) -> float:
        """The smallest mass above 0, or 0 if there is none."""
        return float(self._mins[self._root])

    @property
    def max_priority(self) -> float:
        return float(self._maxs[self._root])

    def masses(self, slots: Ints) -> Floats:
        return self._sums.take(slots)

    def priorities(self, slots: Ints) -> Floats:
        return self._maxs.take(slots)

    def leaves(self, slots: slice) -> tuple[Floats, Floats]:
        """Views of the priorities and the masses."""
        return self._maxs[slots], self._sums[slots]

    def highest(self, count: int) -> Ints:
        """The slots of up to `count` highest priorities above 0, highest first."""
        nodes = np.zeros(1, np.int64)
        # They lie under the `count` highest nodes of each level.
        for start in self._starts[-2::-1].tolist():
            nodes = (nodes[:, None] * FAN_OUT + np.arange(FAN_OUT)).reshape(-1)
            nodes = nodes[self._maxs[start + nodes] > 0]
            nodes = nodes[(-self._maxs[start + nodes]).argsort(kind="stable")[:count]]
        return nodes

    def set(self, slots: Ints, masses: Floats, priorities: Floats) -> None:
        """Of equal slots, the last wins."""
        kernels.active.tree_set(
            self._sums, self._mins, self._maxs, self._starts, slots, masses, priorities
        )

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

    def find(self, targets: Floats) -> Ints:
        """The slots at these points of the running sum of masses; never one of mass 0."""
        slots = np.empty(len(targets), np.int64)
        kernels.active.tree_find(self._sums, self._starts, targets, slots)
        return slots

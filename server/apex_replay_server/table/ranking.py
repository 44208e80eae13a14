"""Items in order of priority, from either end, with ties broken by age.

The sampler "top" takes the highest, and of equals the newest. Eviction by priority takes the
lowest, and of equals the oldest.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_server.table.index import Index
from apex_replay_server.table.kernels.twin import FAN_OUT
from apex_replay_server.table.tree import Tree

# What a Ranking takes for an item: two leaves, and their part of the nodes above.
RANKING_ITEM_BYTES = 20
_LARGE_REMOVAL_ITEMS = 1 << 13
# Floats from 0 up have the order of their bits. Counting from or down from these gives each
# priority a score above 0 that is exact, whereas -priority or 1 / priority would not be both.
_SMALLEST_BITS = np.float64(np.finfo(np.float64).smallest_normal).view(np.int64)
_LARGEST_BITS = np.float64(np.finfo(np.float64).max).view(np.int64)
_CHILDREN = np.arange(FAN_OUT)
# A search starts at the lowest level that has no more nodes than this, or than it would visit.
_LEAST_NODES = 4096


class Ranking:
    """Owns a tree of scores over the index's slots, in which 0 stands for no item. No lock."""

    def __init__(self, index: Index, lowest: bool) -> None:
        self._index = index
        self._is_lowest_first = lowest
        self._tree = Tree(index.slot_count)

    def first(self, count: int) -> Ints:
        """The slots of up to `count` items, in the ranking's order."""
        return best_slots(self._tree, self._index, count, newest_first=not self._is_lowest_first)

    def set(self, slots: Ints, priorities: Floats) -> None:
        bits = np.abs(priorities).view(np.int64)
        scores = _LARGEST_BITS - bits if self._is_lowest_first else _SMALLEST_BITS + bits
        self._tree.set(slots, np.zeros(len(slots)), scores.view(np.float64))

    def delete(self, slots: Ints) -> None:
        zeros = np.zeros(len(slots))
        self._tree.set(slots, zeros, zeros)

    def remove(self, oldest: range) -> None:
        """For the numbers at the start of the span."""
        if len(oldest) <= _LARGE_REMOVAL_ITEMS:
            self.delete(self._index.slots_of(np.arange(oldest.start, oldest.stop)))
            return
        for run in self._index.slot_runs(oldest):
            self._tree.clear(run.start, run.stop)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap their old ones."""
        scores = self._tree.priorities(slots)
        self.delete(slots)
        self._tree.set(new_slots, np.zeros(len(slots)), scores)

    def resize(self, old_slots: Sequence[range]) -> None:
        index = self._index
        self._tree = self._tree.resized(index.slot_count, old_slots, index.slot_runs(index.span))

    def release_memory(self) -> None:
        self._tree.release_memory(self._index.slot_runs(self._index.span))


def best_slots(tree: Tree, index: Index, count: int, newest_first: bool) -> Ints:
    """The slots of up to `count` highest priorities above 0 in this tree, highest first.

    They lie under the `count` best nodes of each level. Nodes are in order of age, starting from
    the one over the oldest item. That one may also be over the newest, so it is always searched.
    """
    _, maxs, starts = tree.for_kernels
    starts = starts.tolist()
    level = 0
    while starts[level + 1] - starts[level] > max(FAN_OUT * count, _LEAST_NODES):
        level += 1
    nodes = np.arange(starts[level + 1] - starts[level])
    oldest_slot = index.span.start % index.slot_count
    while True:
        oldest_node = oldest_slot // FAN_OUT**level
        cut = nodes.searchsorted(oldest_node)
        by_age = np.concatenate([nodes[cut:], nodes[:cut]])
        if not level:
            break
        others = by_age[1:]
        best = _best(others, maxs.take(starts[level] + others), count, newest_first)
        nodes = (np.sort(np.append(best, oldest_node))[:, None] * FAN_OUT + _CHILDREN).reshape(-1)
        level -= 1
    best = _best(by_age, maxs.take(by_age), count, newest_first)
    return best[(-maxs.take(best)).argsort(kind="stable")]


def _best(by_age: Ints, scores: Floats, count: int, newest_first: bool) -> Ints:
    """Up to `count` of these nodes, with the highest scores above 0, in the order of ties."""
    if newest_first:
        by_age = by_age[::-1]
        scores = scores[::-1]
    if not count:
        return by_age[:0]
    # Sorting is faster than a partition here, which slows down on many equal scores.
    least = np.sort(scores)[-count] if count < len(scores) else 0.0
    is_best = scores > least
    if least:
        missing = count - np.count_nonzero(is_best)
        is_best[(scores == least).nonzero()[0][:missing]] = True
    return by_age[is_best]

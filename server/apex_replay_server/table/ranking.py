"""Searches for the items with the highest or lowest priorities, with ties broken by age.

The sampler "top" takes the highest, and of equals the newest (front.py). Eviction by priority takes
the lowest, and of equals the oldest.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_server.table.index import Index
from apex_replay_server.table.kernels.twin import FAN_OUT
from apex_replay_server.table.tree import Tree

# What a Ranking takes for an item: two leaves, and their part of the nodes above.
RANKING_ITEM_BYTES = 20
_LARGE_REMOVAL_ITEMS = 1 << 13
# Floats from 0 up have the order of their bits. Counting down from this gives each priority a score
# above 0 that is exact, whereas -priority or 1 / priority would not be both.
_LARGEST_BITS = np.float64(np.finfo(np.float64).max).view(np.int64)
_LEAST_SCORE = np.finfo(np.float64).smallest_subnormal
# A search starts at the lowest level that has no more nodes than this, or than it would visit.
_LEAST_NODES = 1024
_SCANNED_FROM = 32  # to find one item in so many, a look at them all is faster
_SAMPLED_NODES = 32  # of those that a rough search is to keep


class Ranking:
    """Items from the lowest priority up. It owns a tree of scores, in which 0 is no item."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._tree = Tree(index.slot_count)

    def first(self, count: int) -> Ints:
        """The slots of up to `count` items, in the ranking's order."""
        return best_slots(self._tree, self._index, count, newest_first=False)

    def first_numbers(self, count: int) -> Ints:
        """The numbers of those items, rising. It is faster than `first` for a large count."""
        index = self._index
        if _SCANNED_FROM * count < len(index.span):
            return np.sort(index.numbers_at(self.first(count)))
        scores = np.concatenate([self._tree.leaves(run)[0] for run in index.slot_runs(index.span)])
        return index.span.start + are_best(scores, count).nonzero()[0]

    def set(self, slots: Ints, priorities: Floats) -> None:
        scores = _LARGEST_BITS - np.abs(priorities).view(np.int64)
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

    They lie under the `count` best nodes of each level, and the worst of those bounds them from
    below. That bound alone mostly leaves few enough nodes at the next levels, with no sorting.
    """
    _, maxs, level_starts = tree.for_kernels
    starts = level_starts.tolist()
    level = 0
    while starts[level + 1] - starts[level] > max(FAN_OUT * count, _LEAST_NODES):
        level += 1
    scores = maxs[starts[level] : starts[level + 1]]
    nodes = scores.nonzero()[0]
    scores = scores.take(nodes)
    least = _LEAST_SCORE
    oldest_slot = index.span.start % index.slot_count
    while level:
        if len(nodes) > 2 * count + 1:
            # The node over the oldest item may be over the newest too, so it has no place by age.
            oldest_node = oldest_slot // FAN_OUT**level
            by_age = _by_age(nodes, oldest_node, newest_first)
            is_kept = nodes == oldest_node
            best = by_age[are_best(scores.take(by_age), count + 1)]
            is_kept[best] = True
            least = scores.take(best).min()
            nodes = nodes[is_kept]
        level -= 1
        children = maxs[starts[level] : starts[level + 1]].reshape(-1, FAN_OUT).take(nodes, axis=0)
        (found,) = (children.reshape(-1) >= least).nonzero()
        parents = found // FAN_OUT
        nodes = found + FAN_OUT * (nodes.take(parents) - parents)
        scores = children.take(found)
    by_age = _by_age(nodes, oldest_slot, newest_first)
    if len(nodes) > 2 * count:
        by_age = by_age[are_best(scores.take(by_age), count)]
    return nodes.take(by_age.take((-scores.take(by_age)).argsort(kind="stable")[:count]))


def near_best_slots(tree: Tree, index: Index, count: int) -> Ints:
    """As `best_slots` with the newest first, but in no order, and only about `count` of them.

    It takes every item above a priority that a sample suggests, which is several times as fast.
    """
    _, maxs, level_starts = tree.for_kernels
    leaves = maxs[: level_starts[1]].reshape(-1, FAN_OUT)
    highest = maxs[level_starts[1] :][: len(leaves)]  # of each row of leaves
    stride = max(count // _SAMPLED_NODES, 1)
    least = max(np.sort(highest[::stride])[-(count // stride) :].item(0), _LEAST_SCORE)
    (nodes,) = (highest >= least).nonzero()
    if len(nodes) > 4 * count:  # as when most priorities are equal
        return best_slots(tree, index, count, newest_first=True)
    (found,) = (leaves.take(nodes, axis=0).reshape(-1) >= least).nonzero()
    parents = found // FAN_OUT
    slots: Ints = found + FAN_OUT * (nodes.take(parents) - parents)
    return slots


def _by_age(nodes: Ints, oldest_node: int, newest_first: bool) -> Ints:
    """The positions of these rising nodes of one level, in the order in which ties go."""
    cut = nodes.searchsorted(oldest_node)
    positions = np.concatenate([np.arange(cut, len(nodes)), np.arange(cut)])
    return positions[::-1] if newest_first else positions


def are_best(scores: Array, count: int) -> Bools:
    """Marks up to `count` highest scores above 0, and of equals the first."""
    if not count:
        return np.zeros(len(scores), np.bool_)
    # Sorting is faster than a partition here, which slows down on many equal scores.
    least = np.sort(scores)[-count] if count < len(scores) else 0
    is_best: Bools = scores > least
    if least:
        missing = count - np.count_nonzero(is_best)
        is_best[(scores == least).nonzero()[0][:missing]] = True
    return is_best

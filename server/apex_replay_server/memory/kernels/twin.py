"""The tree kernels in NumPy: the specification of the C ones, their oracle, and their fallback.

Both add in the same order, so they agree to the last bit.

A tree is three arrays of nodes, level after level from the leaves to the root. Level i starts at
starts[i], and is padded with zeros to whole groups of FAN_OUT.

    sums   leaves: masses      above: the sum of the children
    mins   leaves: unused      above: the smallest mass above 0 below the node, or 0
    maxs   leaves: priorities  above: the largest of the children
"""

from itertools import pairwise

import numpy as np

from apex_replay_proto.arrays import Floats, Ints

NAME = "numpy"
FAN_OUT = 8


def tree_set(
    sums: Floats,
    mins: Floats,
    maxs: Floats,
    starts: Ints,
    slots: Ints,
    masses: Floats,
    priorities: Floats,
) -> None:
    """Sets leaves, the last of equal slots winning, and recomputes what is above them."""
    if ((slots < 0) | (slots >= starts[1])).any():
        raise ValueError("a slot is out of range")
    nodes, from_end = np.unique(slots[::-1], return_index=True)
    sums[nodes], maxs[nodes] = masses[::-1][from_end], priorities[::-1][from_end]
    for below, above in pairwise(starts.tolist()):
        nodes = nodes // FAN_OUT
        nodes = nodes[np.diff(nodes, prepend=-1) > 0]
        children = _children(sums, below, nodes)
        smallest = _children(mins, below, nodes) if below else children
        smallest = np.where(smallest > 0, smallest, np.inf).min(axis=1)
        sums[above + nodes] = children.cumsum(axis=1)[:, -1]
        mins[above + nodes] = np.where(smallest < np.inf, smallest, 0)
        maxs[above + nodes] = _children(maxs, below, nodes).max(axis=1)


def tree_find(sums: Floats, starts: Ints, targets: Floats, slots: Ints) -> None:
    """slots[i] is the leaf whose stretch of the running sum of masses holds targets[i].

    Rounding can leave a target past the end of its node. It then takes the node's last child that
    has mass, so a leaf of mass 0 is never found while any leaf has mass.
    """
    rows = np.arange(len(targets))
    slots[:] = 0
    for start in starts[-2::-1].tolist():
        children = _children(sums, start, slots)
        running = children.cumsum(axis=1)
        last_with_mass = ((children > 0) * np.arange(FAN_OUT)).max(axis=1)
        child = np.minimum((running <= targets[:, None]).sum(axis=1), last_with_mass)
        targets = targets - np.where(child > 0, running[rows, child - 1], 0)
        slots[:] = slots * FAN_OUT + child


def _children(values: Floats, start: int, nodes: Ints) -> Floats:
    return values[start:].reshape(-1, FAN_OUT).take(nodes, axis=0)

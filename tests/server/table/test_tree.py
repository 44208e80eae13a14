import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_replay_server.table import kernels
from apex_replay_server.table.kernels import twin
from apex_replay_server.table.tree import Tree
from support import native


def wild_masses(rng, count):
    return 10.0 ** rng.uniform(-12, 12, count) * (rng.random(count) < 0.7)


@pytest.mark.core
def test_a_target_finds_the_slot_whose_stretch_holds_it():
    tree = Tree(20)
    tree.set(np.array([2, 9, 19]), np.array([1.0, 2.0, 4.0]), np.array([5.0, 7.0, 6.0]))
    assert (tree.mass, tree.min_mass, tree.max_priority) == (7, 1, 7)
    found = tree.find(np.array([0, 0.999, 1, 2.999, 3, 6.999, 7, 1e9]))
    assert found.tolist() == [2, 2, 9, 9, 19, 19, 19, 19]


@pytest.mark.core
@given(st.integers(1, 700), st.integers(0, 2**32))
def test_the_tree_follows_a_plain_array(slots, seed):
    rng = np.random.default_rng(seed)
    tree, masses, priorities = Tree(slots), np.zeros(slots), np.zeros(slots)
    for _ in range(20):
        where = rng.integers(slots, size=rng.choice([1, 5, 200]))
        new = wild_masses(rng, len(where)), wild_masses(rng, len(where))
        tree.set(where, *new)
        for slot, mass, priority in zip(where, *new, strict=True):
            masses[slot], priorities[slot] = mass, priority
        assert tree.mass == pytest.approx(math.fsum(masses), rel=1e-14, abs=0)
        assert tree.min_mass == min(masses[masses > 0], default=0)
        assert tree.max_priority == priorities.max()
        if tree.mass:
            targets = np.append(rng.random(50), [0, 1]) * tree.mass
            found, edges = tree.find(targets), np.cumsum(masses)
            assert (masses[found] > 0).all()
            assert (edges[found] - masses[found] <= targets + 1e-13 * tree.mass).all()
            assert (targets <= edges[found] + 1e-13 * tree.mass).all()


@pytest.mark.core
def test_huge_masses_leave_no_trace():
    tree, slots = Tree(1000), np.arange(1000)
    for mass in (1e12, 0.1, 1e12, 0.0):
        tree.set(slots, np.full(1000, mass), np.full(1000, mass))
    tree.set(slots[:1], np.array([1e-30]), np.array([1e-30]))
    assert tree.mass == tree.min_mass == tree.max_priority == 1e-30


@pytest.mark.core
@pytest.mark.parametrize("slot", [-1, 16, 2**62])
def test_a_slot_out_of_range_changes_nothing(slot):
    tree = Tree(16)
    with pytest.raises(ValueError, match="out of range"):
        tree.set(np.array([0, slot]), np.ones(2), np.ones(2))
    assert tree.masses(np.arange(16)).sum() == 0


@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_c_and_numpy_agree_to_the_bit(slots, seed):
    results = []
    for module in (native(kernels), twin):
        rng, tree = np.random.default_rng(seed), Tree(slots)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels, "active", module)
            for _ in range(6):
                where = rng.integers(slots, size=rng.choice([1, 30, 900]))
                tree.set(where, wild_masses(rng, len(where)), wild_masses(rng, len(where)))
            found = tree.find(rng.uniform(0, 1.01, 300) * tree.mass)
        results.append([a.tobytes() for a in (found, tree._sums, tree._mins, tree._maxs)])
    assert results[0] == results[1]


@pytest.mark.parametrize("slots", [1, 7, 8, 64, 65, 5000])
def test_clearing_a_range_is_setting_each_of_its_slots_to_0(slots):
    rng, (cleared, plain) = np.random.default_rng(slots), (Tree(slots), Tree(slots))
    for _ in range(50):
        some = rng.integers(slots, size=slots)
        values = rng.random((2, slots)) * (rng.random(slots) < 0.8)
        start, last = sorted(rng.integers(slots, size=2).tolist())
        for tree in (cleared, plain):
            tree.set(some, *values)
        cleared.clear(start, last + 1)
        plain.set(np.arange(start, last + 1), *np.zeros((2, last + 1 - start)))
        for name in ("_sums", "_mins", "_maxs"):
            assert getattr(cleared, name).tobytes() == getattr(plain, name).tobytes()

"""One shard's table against an obvious model, with no gRPC."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_replay_core.codec import blocks
from apex_replay_core.errors import InvalidInput
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.store import compaction, segments, tail
from apex_replay_server.table.table_options import ShardPosition
from table_driver import Driver

pytestmark = pytest.mark.core


class Model:
    def __init__(self, settings):
        self.settings, self.items, self.batches = settings, {}, 0  # key: [id, priority]
        self.clip = settings.priority_clip or math.inf

    def priority(self, value):
        return min(abs(value) + self.settings.epsilon, self.clip)

    def mass(self, priority):
        return priority**self.settings.alpha if priority else 0.0

    def insert(self, new_keys, ids, values):
        default = max((p for _, p in self.items.values()), default=min(1, self.clip))
        for key, id_, value in zip(new_keys.tolist(), ids.tolist(), values.tolist(), strict=True):
            self.items[key] = [id_, default if math.isnan(value) else self.priority(value)]
        if len(self.items) > self.settings.hard_capacity:
            self.trim()

    def update(self, some_keys, values):
        for key, value in zip(some_keys.tolist(), values.tolist(), strict=True):
            if key in self.items:
                self.items[key][1] = self.priority(value)

    def delete(self, some_keys):
        return sum(self.items.pop(key, None) is not None for key in some_keys.tolist())

    def count_batch(self):
        self.batches += 1
        if self.settings.trim_every and self.batches % self.settings.trim_every == 0:
            self.trim()

    def trim(self):
        doomed = list(self.items)[: max(len(self.items) - self.settings.capacity, 0)]
        for key in doomed:
            del self.items[key]
        return len(doomed)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(compaction, "SLICE_BLOCKS", 2)


@pytest.mark.usefixtures("small_slices")
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    capacity=st.integers(1, 120),
    slack=st.sampled_from([0, 1, 40]),
    alpha=st.sampled_from([0, 0.6, 1, 2]),
    epsilon=st.sampled_from([0, 1e-6]),
    clip=st.sampled_from([None, 0.5, 1e6]),
    trim_every=st.sampled_from([0, 3]),
    width=st.sampled_from([3, 600]),
)
def test_the_table_agrees_with_the_model(
    seed, capacity, slack, alpha, epsilon, clip, trim_every, width
):
    rng = np.random.default_rng(seed)
    real = Driver(
        width,
        capacity=capacity,
        hard_capacity=capacity + slack,
        alpha=alpha,
        epsilon=epsilon,
        priority_clip=clip,
        trim_every=trim_every,
    )
    table, model, given_out = real.table, Model(real.settings), []

    def values(count):
        zeros = rng.choice([0, 0.3, 1])
        return (
            10.0 ** rng.uniform(-12, 12, count) * rng.choice([-1, 1]) * (rng.random(count) >= zeros)
        )

    for operation in rng.choice(7, 60, p=[0.3, 0.2, 0.2, 0.06, 0.01, 0.13, 0.1]):
        if operation == 0:
            ids = len(given_out) + np.arange(rng.choice([1, 7, 50, 200]))
            new = np.where(rng.random(len(ids)) < 0.2, np.nan, values(len(ids)))
            new_keys = real.insert(ids, new)
            assert new_keys[0] > max(given_out, default=0)
            given_out += new_keys.tolist()
            model.insert(new_keys, ids, new)
        elif operation == 1 and given_out:
            some, new, before = rng.choice(given_out[-300:], 40), values(40), table.stats()
            assert table.update(some, new).tolist() == [key in model.items for key in some]
            stale = table.stats().stale_updates - before.stale_updates
            assert stale == len(set(some.tolist()) - model.items.keys())
            model.update(some, new)
        elif operation == 2 and model.items:
            drawn = real.draw(33, independent=rng.random() < 0.5)
            wanted = [model.items[key] for key in drawn.keys.tolist()]
            assert drawn.priorities.tolist() == [priority for _, priority in wanted]
            assert drawn.masses == pytest.approx([model.mass(p) for _, p in wanted], 1e-14, 0)
            assert drawn.masses.all() or not any(p for _, p in model.items.values())
            model.count_batch()
            assert real.ids(drawn) == [id_ for id_, _ in wanted]  # also if that trimmed them
        elif operation == 3:
            assert table.trim() == model.trim()
        elif operation == 4:
            table.clear()
            model = Model(real.settings)
        elif operation == 5 and given_out:
            some = rng.choice(given_out[-2 * capacity :], rng.choice([1, 5, capacity]))
            assert table.delete(some) == model.delete(some)
        elif operation == 6 and table._parts.index.holes:
            table._parts.compact()  # one slice, due or not, which may leave a pass half done

        stats, everything = table.stats(), table.scan(0, 1000)
        priorities = [priority for _, priority in model.items.values()]
        masses = [model.mass(priority) for priority in priorities]
        assert everything.keys.tolist() == list(model.items)
        assert real.ids(everything) == [id_ for id_, _ in model.items.values()]
        assert everything.priorities.tolist() == priorities
        assert stats.size == len(masses) == stats.inserted - stats.trimmed - stats.deleted
        assert stats.mass == pytest.approx(math.fsum(masses), 1e-13, 0)
        assert stats.min_mass == pytest.approx(min(filter(None, masses), default=0), 1e-14, 0)
        assert stats.max_priority == max(priorities, default=0)


@pytest.mark.slow
def test_memory_is_returned_over_many_turnovers(monkeypatch):
    monkeypatch.setattr(segments, "_MIN_SEGMENT_BYTES", 4096)
    monkeypatch.setattr(tail, "_TOLERANCE", math.inf)  # so that no blocks are merged
    real, held = Driver(capacity=3000, hard_capacity=3000), []
    for start in range(0, 90_000, 10):
        real.insert(np.arange(start, start + 10), np.ones(10))
        held.append(sum(map(len, real.table.scan(0, 1).items.segments)))
    assert real.table.stats().size_bytes == 3000 * 11
    assert max(held) <= 3000 * 11 + 3 * 4096
    assert real.ids(real.table.scan(0, 3000)) == list(range(87_000, 90_000))


def test_block_numbers_may_wrap():
    real = Driver(capacity=50)
    real.table._parts.store._blocks._row_base = 2**32 - 3
    for start in range(0, 40, 5):
        real.insert(np.arange(start, start + 5), np.ones(5))
    assert real.ids(real.table.scan(0, 50)) == list(range(40))


def test_a_scan_goes_on_from_any_key():
    real = Driver()
    given_out = real.insert(np.arange(10), np.ones(10)).tolist()
    assert real.ids(real.table.scan(given_out[3], 2)) == [3, 4]
    assert real.ids(real.table.scan(given_out[3] + 1, 2)) == [4, 5]
    assert real.ids(real.table.scan(2**63 - 1, 2)) == []


def test_a_bad_block_after_a_good_one_stores_neither():
    real = Driver()
    real.insert(np.arange(3), np.ones(3))
    before = real.table.stats()
    new = [blocks.Block(1, bytes(11)), blocks.Block(1, bytes(10))]
    with pytest.raises(InvalidInput, match="10 bytes of records"):
        real.table.check_insert(Incoming(new, np.ones(2), np.ones(2, bool)))
    assert real.table.stats() == before


def test_portions_of_capacity_add_up():
    assert [ShardPosition(index, 3).portion(101) for index in range(3)] == [34, 34, 33]


def test_large_trims_leave_exactly_the_live_mass_around_the_ring():
    real = Driver(capacity=20_000, hard_capacity=33_000, alpha=1, epsilon=0)
    for start in range(0, 130_000, 13_000):
        real.insert(np.arange(start, start + 13_000), np.arange(start, start + 13_000) + 1.0)
        real.table.trim()
        stats = real.table.stats()
        live = range(stats.inserted - stats.size, stats.inserted)
        assert (stats.mass, stats.min_mass) == (sum(live) + len(live), live.start + 1)


@pytest.mark.parametrize("size", [3, 1000])
def test_the_ages_of_small_and_large_draws_add_up(size):
    real = Driver()
    real.insert(np.arange(5), np.ones(5))  # at the time 0
    stats = real.table.draw(Wanted([size]), now_s=2.5).stats
    assert (stats.sampled, stats.total_sample_age_s) == (size, 2.5 * size)

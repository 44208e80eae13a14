"""The distributions of the uniform and rank samplers, and of the terminal bias."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apex_replay as ar
from apex_replay_server.table.samplers import sliced_sort
from support import assert_distribution, shard_of
from table_driver import Driver
from waiting import assert_times_out

pytestmark = [pytest.mark.core, pytest.mark.both]


def drawn(address, batches, **options):
    with ar.Learner(address, prefetch=256, **options) as learner:
        return list(itertools.islice(learner, batches))


def assert_drawn_by(address, masses, **options):
    batches = drawn(address, 600, batch_size=20, **options)
    wanted = masses / masses.sum()
    ids = np.concatenate([batch.id for batch in batches])
    assert_distribution(np.bincount(ids, minlength=len(wanted)), wanted)
    np.testing.assert_allclose(np.concatenate([b.probability for b in batches]), wanted[ids], 1e-12)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("bias", [0, 2.5])
@pytest.mark.parametrize("sampler", ["uniform", "proportional", "rank"])
def test_each_distribution_over_three_shards(serve, sampler, bias):
    address = serve(shards=3, sampler=sampler, alpha=0.7, epsilon=0, terminal_bias=bias).address
    ids, priorities = np.arange(40), np.random.default_rng(0).permutation(40) + 1.0
    with ar.Client(address) as client:
        keys = client.insert({"id": ids, "terminated": ids % 3 == 0}, np.ones(40))
        client.update(keys, priorities)
    is_above = (priorities[:, None] <= priorities) & (shard_of(keys)[:, None] == shard_of(keys))
    masses = {
        "uniform": np.ones(40),
        "proportional": priorities**0.7,
        "rank": is_above.sum(1) ** -0.7,
    }
    assert_drawn_by(address, masses[sampler] * (1 + bias * (ids % 3 == 0)), stratified=False)


def test_a_sequence_is_terminal_if_any_of_its_steps_is(serve):
    address = serve(sampler="uniform", terminal_bias=1, capacity=3, hard_capacity=3).address
    with ar.Client(address) as client:
        with pytest.raises(ar.InvalidInput, match="need a field 'terminated'"):
            client.insert({"id": [0]})
        client.insert(
            {
                "id": np.arange(-2, 3),
                "terminated": np.eye(600, dtype=bool)[:5] * [[1], [0], [0], [1], [0]] > 0,
            }
        )
    assert_drawn_by(address, np.array([1.0, 2, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_draws_without_replacement(serve, shards, stratified):
    address = serve(shards=shards, sampler="uniform").address
    with ar.Client(address) as client:
        client.insert({"id": np.arange(6)}, 0)
        assert_times_out(
            client, lambda: client.sample(7, replace=False), "the batch_size of 7 items; it has 6"
        )
        client.insert({"id": [6]})
        batch = client.sample(7, replace=False, stratified=stratified, normalize="none")
    assert sorted(batch.id) == list(range(7))
    np.testing.assert_allclose([batch.probability * 7, batch.weight], 1, rtol=1e-6)
    options = {"batch_size": 2, "replace": False, "stratified": stratified}
    pairs = np.array([batch.id for batch in drawn(address, 3000, **options)])
    assert_distribution(np.bincount(pairs[:, 0]), np.full(7, 1 / 7))
    assert (pairs[:, 0] != pairs[:, 1]).all()
    if not stratified:
        assert_distribution(np.bincount(pairs @ [7, 1], minlength=49), (1 - np.eye(7)).ravel() / 42)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "uniform", "capacity": 3}, "by its capacity.*reach 3"),
        ({"sampler": "uniform", "samples_per_insert": 4, "ratio_tolerance": 8}, "reach 2"),
    ],
)
def test_no_replacement_is_refused_where_it_cannot_be_had(serve, options, message):
    with ar.Learner(serve(**options).address, batch_size=4, replace=False) as learner:
        with pytest.raises(ar.InvalidInput, match=message):
            next(learner)


@settings(max_examples=25)
@given(
    st.integers(0, 2**32),
    st.integers(0, 90_000),
    st.sampled_from([1, 3, 500, 2**50]),
    st.booleans(),
)
def test_the_sliced_sort_is_a_stable_sort_in_small_slices(seed, count, kinds, is_sorted):
    values = np.random.default_rng(seed).integers(kinds, size=count).astype(float)
    values = np.sort(values) if is_sorted else values
    sort = sliced_sort.SlicedSort(count)
    slices = list(iter(lambda: sort.next_slice(values.__getitem__), None))
    assert (np.concatenate([rows for _, rows, _ in slices]) == values.argsort(kind="stable")).all()
    assert max(work for work, _, _ in slices) <= 2 * sliced_sort.RUN


def true_masses(priorities):
    ranks = np.empty(len(priorities))
    ranks[np.lexsort((-np.arange(len(ranks)), -priorities))] = np.arange(1, len(ranks) + 1)
    return ranks**-0.7


@pytest.mark.slow
def test_a_large_table_is_reranked_within_the_stated_batches_while_it_changes():
    real, rng = (
        Driver(sampler="rank", alpha=0.7, capacity=60_000, trim_every=7),
        np.random.default_rng(0),
    )
    table = real.table
    for start in range(0, 150_000, 1500):
        real.insert(
            np.arange(start, start + 1500), np.where(start % 9000, rng.random(1500), np.nan)
        )
        table.update(real.draw(512).keys, rng.random(512).round(2))
        live, stats = table.scan(0, 10**6), table.stats()
        assert stats.mass == pytest.approx(live.masses.sum(), rel=1e-12)
        assert live.masses.all()
        # Between refreshes, the distribution stays near the true one.
        assert stats.mass == pytest.approx(true_masses(live.priorities).sum(), rel=0.5)
    table.trim()
    for _ in range(2 * (60_000 // 2048 + 2)):  # the refresh under way, then a whole one
        real.count_batches(1)
    live = table.scan(0, 10**6)
    np.testing.assert_allclose(live.masses, true_masses(live.priorities), rtol=1e-12)


def test_between_refreshes_a_new_top_priority_goes_ahead_of_a_flood_of_equal_ones():
    real = Driver(sampler="rank", alpha=0.7, epsilon=0)
    keys = real.insert(np.arange(50_000), np.random.default_rng(0).random(50_000))
    real.table.update(keys[:1], np.array([9000.0]))
    real.count_batches(200)
    real.table.update(keys[:1], np.zeros(1))
    flood = real.insert(np.arange(2000), np.ones(2000))
    real.table.update(keys[1:3], np.array([500.0, 1000.0]))
    assert (real.table.get(keys[1:3]).masses ** (-1 / 0.7) < 3.1).all()
    assert real.table.get(flood).masses.sum() < (np.arange(1, 2001) ** -0.7).sum()


@pytest.mark.slow
def test_the_same_seed_gives_the_same_batches_under_every_sampler(serve):
    tables = {name: {"sampler": name} for name in ("uniform", "rank", "proportional")}

    def run(seed):
        address, seen = serve(seed=seed, capacity=15_000, trim_every=5, tables=tables).address, []
        for table in tables:
            with ar.Client(address, table=table) as client:
                client.insert({"id": np.arange(60_000)}, np.arange(60_000) % 89)
                for start in range(0, 24_000, 2000):
                    client.insert({"id": np.arange(start, start + 2000)}, np.arange(2000) % 97)
                    batch = client.sample(32, replace=table != "uniform")
                    client.update(batch, batch.id % 17)
                    seen.append((batch.id.tolist(), batch.weight.tolist()))
        return seen

    assert run(0) == run(0) != run(1)

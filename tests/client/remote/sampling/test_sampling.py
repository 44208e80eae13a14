"""The law of the draws, and the probabilities and weights that are reported for them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import apex_replay as ar
from apex_replay._sampling import splitting
from apex_replay_proto.v1 import replay_pb2 as pb
from support import assert_distribution, shard_of

pytestmark = [pytest.mark.core, pytest.mark.both]
ITEMS = 30


def fill_unequally(client, shares=(0.89, 0.1, 0.01), alpha=1.0):
    """Gives three shards these shares of the mass. Returns the keys and each one's probability."""
    keys = client.insert({"id": np.arange(ITEMS)})
    masses = 1.0 + np.arange(ITEMS) % 3
    masses[::7] = 0
    for shard, share in enumerate(shares):
        masses[shard_of(keys) == shard] *= share / masses[shard_of(keys) == shard].sum()
    client.update(keys, (40 * masses) ** (1 / alpha))
    return keys, masses


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_draws_over_unequal_shards_follow_one_law(
    sharded_client, sharded_address, batch_size, stratified
):
    keys, law = fill_unequally(sharded_client)
    options = {"batch_size": batch_size, "stratified": stratified, "prefetch": 1024}
    with ar.Learner(sharded_address, **options) as learner:
        batches = list(itertools.islice(learner, 20_000 // batch_size))
    ids = np.concatenate([batch.id for batch in batches])
    assert_distribution(np.bincount(ids, minlength=ITEMS), law)
    assert (np.concatenate([batch.key for batch in batches]) == keys[ids]).all()
    np.testing.assert_allclose(np.concatenate([b.probability for b in batches]), law[ids], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_every_row_of_a_batch_follows_the_law(serve, shards):
    address = serve(shards=shards, alpha=1, epsilon=0).address
    with ar.Client(address) as client, ar.Learner(address, batch_size=4, prefetch=512) as learner:
        client.insert({"id": np.arange(6)}, np.arange(1, 7))
        ids = np.array([learner.sample().id for _ in range(3000)])
    for row in ids.T:
        assert_distribution(np.bincount(row), np.arange(1, 7) / 21)


def test_strata_bound_each_count_and_independent_draws_do_not(client):
    client.insert({"id": np.arange(4)}, [1, 2, 3, 4])
    for _ in range(20):
        assert np.bincount(client.sample(10).id).tolist() == [1, 2, 3, 4]
    assert len({tuple(np.sort(client.sample(10, stratified=False).id)) for _ in range(20)}) > 1


def test_independent_draws_are_independent_across_shards(sharded_client, sharded_address):
    keys = sharded_client.insert({"id": np.arange(3)}, [1, 2, 3])
    assert sorted(shard_of(keys)) == [0, 1, 2]
    with ar.Learner(sharded_address, batch_size=2, stratified=False, prefetch=512) as learner:
        pairs = np.array([learner.sample().id for _ in range(4000)])
    assert_distribution(np.bincount(pairs @ [3, 1]), np.outer([1, 2, 3], [1, 2, 3]).ravel() / 36)


@pytest.mark.parametrize("shards", [1, 3])
def test_priorities_probabilities_and_weights_match_the_formulas(serve, shards):
    server = serve(shards=shards, alpha=0.6, epsilon=0.01, priority_clip=50)
    errors = np.random.default_rng(0).normal(0, 40, 200)
    priority = np.minimum(np.abs(errors) + 0.01, 50)
    probability = priority**0.6 / (priority**0.6).sum()
    with ar.Client(server.address) as client, ar.Client(server.address) as other:
        keys = other.insert({"id": np.arange(200)}, np.append(errors[:100], np.ones(100)))
        client.sample(1)  # what it hears now is out of date by the next draw
        other.update(keys[100:], errors[100:])
        for normalize, beta in itertools.product(["batch", "memory", "none"], [0, 0.4, 1]):
            batch = client.sample(16, beta=beta, normalize=normalize)
            raw = (200 * probability) ** -beta
            scale = {"batch": raw[batch.id].max(), "memory": raw.max(), "none": 1}[normalize]
            assert batch.priority.tolist() == priority[batch.id].tolist()
            np.testing.assert_allclose(batch.probability, probability[batch.id], rtol=1e-12)
            np.testing.assert_allclose(batch.weight, raw[batch.id] / scale, rtol=2e-7)
    dtypes = [getattr(batch, name).dtype for name in ("key", "weight", "probability", "priority")]
    assert dtypes == [np.int64, np.float32, np.float64, np.float64]


def test_items_of_no_mass_are_drawn_only_if_all_are(sharded_client):
    keys = sharded_client.insert({"id": np.arange(7)}, np.zeros(7))
    batch = sharded_client.sample(7000, stratified=False, normalize="memory")
    assert_distribution(np.bincount(batch.id), np.full(7, 1 / 7))
    np.testing.assert_allclose(batch.probability, 1 / 7)
    np.testing.assert_allclose(batch.weight, 1, rtol=1e-6)
    sharded_client.update(keys[3:4], [1e-200])
    batch = sharded_client.sample(100, normalize="memory")
    assert (set(batch.id), set(batch.probability), set(batch.weight)) == ({3}, {1}, {1})


def test_a_plan_that_has_gone_stale_draws_no_item_of_zero_mass(sharded_client, sharded_address):
    keys = sharded_client.insert({"id": np.arange(3)}, np.zeros(3))
    with ar.Learner(sharded_address, batch_size=9, prefetch=1) as learner:
        learner.sample()
        for turn in range(30):
            learner.update(keys, np.arange(3) == turn % 3)
            learner.flush()
            for batch in (learner.sample(), learner.sample()):
                assert batch.priority.all() or turn == 0
            assert set(batch.id) == {turn % 3}


@pytest.mark.slow
def test_while_masses_move_the_reported_probability_is_the_true_one(
    sharded_client, sharded_address
):
    """If so, 1 / probability counts each item once a draw on average, however stale the plan."""
    keys, rng = sharded_client.insert({"id": np.arange(6)}), np.random.default_rng(0)
    terms = []
    with ar.Learner(sharded_address, batch_size=50, stratified=False, prefetch=1) as learner:
        for batch in itertools.islice(learner, 400):
            terms.append((batch.id[:, None] == np.arange(6)) / batch.probability[:, None])
            learner.update(keys, rng.choice([1.0, 8.0], 3)[shard_of(keys)])
    terms = np.concatenate(terms)
    assert (np.abs(terms.mean(axis=0) - 1) < 5.5 * terms.std(axis=0) / len(terms) ** 0.5).all()


@given(
    st.lists(st.sampled_from([0, 1e-300, 0.1, 1, 3, 1e12]), min_size=2, max_size=8).filter(any),
    st.integers(1, 100),
    st.booleans(),
)
def test_a_plan_keeps_each_shards_expectation(masses, batch_size, stratified):
    stats = [pb.Stats(mass=mass, size=1) for mass in masses]
    counts = splitting.split(
        stats, np.full(4000, batch_size), stratified, True, np.random.default_rng(0)
    ).counts
    wanted = np.array(masses) / sum(masses) * batch_size
    assert (counts.sum(axis=1) == batch_size).all()
    assert not counts[:, wanted == 0].any()
    spread = 0.5 if stratified else batch_size**0.5 / 2  # the largest standard deviation
    assert (np.abs(counts.mean(axis=0) - wanted) < 5.5 * spread / 4000**0.5).all()
    assert not stratified or (np.abs(counts - wanted) < 1 + 1e-9).all()

"""With whole=True, draws follow the law of a table that held only the steps with a whole window."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_distribution, shard_of

pytestmark = pytest.mark.both
LENGTHS = [9, 8, 10, 2, 3, 7]
TIME = np.concatenate([np.arange(length) for length in LENGTHS])
LEFT = np.repeat(LENGTHS, LENGTHS) - TIME
WINDOW, IS_ELIGIBLE = ar.Sequence(3, 1, whole=True), (TIME >= 1) & (LEFT >= 3)


def fill(client):
    data = {"id": np.arange(len(TIME)), "terminated": LEFT == 1}
    return client.insert(data, episode=np.repeat(range(len(LENGTHS)), LENGTHS))


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_the_law_and_the_weights_over_unequal_shards(serve, shards, stratified):
    address = serve(shards=shards, alpha=0.5, epsilon=0).address
    with ar.Client(address) as client:
        keys = fill(client)
        client.sample(1, window=WINDOW)  # so that the update has to reach its selector
        masses = (1 + TIME % 3) * np.array([30, 3, 1])[shard_of(keys)]
        client.update(keys, np.where(IS_ELIGIBLE, masses**2, 1e30))
        law = masses * IS_ELIGIBLE / masses[IS_ELIGIBLE].sum()
        for normalize, least in ("none", 1 / IS_ELIGIBLE.sum()), ("memory", law[IS_ELIGIBLE].min()):
            batch = client.sample(50, window=WINDOW, normalize=normalize, beta=0.7)
            ids = batch.id[:, 1]
            np.testing.assert_allclose(batch.weight, (law[ids] / least) ** -0.7, 1e-6)
            assert (batch.key == keys[ids]).all()
            assert (batch.priority == masses[ids] ** 2).all()
    options = {"batch_size": 32, "stratified": stratified, "prefetch": 256}
    with ar.Learner(address, window=WINDOW, **options) as learner:
        batches = list(itertools.islice(learner, 600))
    ids = np.concatenate([batch.id[:, 1] for batch in batches])
    assert_distribution(np.bincount(ids, minlength=len(law)), law)
    np.testing.assert_allclose(np.concatenate([b.probability for b in batches]), law[ids], 1e-12)


def test_ranks_count_only_the_eligible_steps(serve):
    with ar.Client(serve(sampler="rank", alpha=1).address) as client:
        keys, rng = fill(client), np.random.default_rng(0)
        for _ in range(3):
            client.update(keys, priorities := rng.random(len(keys)))
            ranks = 1 + (priorities[IS_ELIGIBLE] > priorities[:, None]).sum(axis=1)
            batch = client.sample(100, window=WINDOW)
            law = 1 / ranks / (1 / ranks[IS_ELIGIBLE]).sum()
            np.testing.assert_allclose(batch.probability, law[batch.id[:, 1]])


def test_the_terminal_bias_holds(serve):
    with ar.Client(serve(sampler="uniform", terminal_bias=3).address) as client:
        fill(client)
        batch = client.sample(100, window=ar.Sequence(1, 2, whole=True))
    masses = (TIME >= 2) * np.where(LEFT == 1, 4, 1)
    np.testing.assert_allclose(batch.probability, (masses / masses.sum())[batch.id[:, 2]])


@pytest.mark.parametrize("shards", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_without_replacement_each_comes_once(serve, shards):
    with ar.Client(serve(shards=shards, sampler="uniform").address) as client:
        fill(client)
        batch = client.sample(int(IS_ELIGIBLE.sum()), window=WINDOW, replace=False)
    assert sorted(batch.id[:, 1]) == np.flatnonzero(IS_ELIGIBLE).tolist()


@pytest.mark.parametrize("shards", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_eligible_steps_with_no_mass_are_drawn_evenly(serve, shards):
    with ar.Client(serve(shards=shards, epsilon=0).address) as client:
        client.update(fill(client), ~IS_ELIGIBLE)
        batch = client.sample(4000, window=WINDOW, stratified=False)
    assert_distribution(
        np.bincount(batch.id[:, 1], minlength=len(TIME)), IS_ELIGIBLE / IS_ELIGIBLE.sum()
    )
    np.testing.assert_allclose(batch.probability, 1 / IS_ELIGIBLE.sum())


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_it_waits_for_a_whole_window_and_says_so(serve, shards):
    address, window = serve(shards=shards).address, ar.Sequence(11, whole=True)
    with (
        ar.Client(address, timeout=0.3) as client,
        ar.Learner(address, window=window, timeout=0.5) as learner,
    ):
        fill(client)
        for draw in (learner.sample, lambda: client.sample(1, window=window)):
            with pytest.raises(
                ar.ReplayTimeout, match=r"whole window of 11 steps.* 0 among its 39"
            ):
                draw()
        with ar.Client(address) as patient:
            patient.insert({"id": np.arange(11), "terminated": np.zeros(11, bool)}, episode="long")
            assert (patient.sample(3, window=window).id == np.arange(11)).all()


@pytest.mark.service_only
def test_more_shapes_than_a_table_keeps_stay_right():
    with Local(capacity=30, hard_capacity=30) as replay, ar.Client(replay) as client:
        for turn in range(3):
            client.insert({"id": np.arange(20) + 20 * turn}, episode=0)
            for length in range(1, 13):
                batch = client.sample(9, window=ar.Sequence(length, 2, whole=True))
                assert batch.mask.all()
                np.testing.assert_allclose(1 / batch.probability, client.info().size - length - 1)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("shards", [1, 3])
def test_the_ratio_holds_from_the_first_whole_window_on(serve, shards):
    """The tolerance alone would stop the actor after 20 steps, of the 125 before a whole window."""
    address = serve(shards=shards, samples_per_insert=4, ratio_tolerance=80).address

    def act():
        with ar.StepActor(address, num_envs=4, autoreset="disabled", timeout=20) as actor:
            for t in range(200):
                obs = np.full(4, t)
                actor.add(obs, obs, np.ones(4), obs + 1, np.zeros(4, bool))

    options = {"batch_size": 16, "window": ar.Sequence(32, whole=True), "prefetch": 0}
    with ThreadPoolExecutor(1) as pool, ar.Learner(address, timeout=20, **options) as learner:
        acting = pool.submit(act)
        try:
            newest = [learner.sample().action.max() for _ in range(160)]  # each earns a step of all
        finally:
            with ar.Client(address, timeout=0.1) as client:
                while not acting.done():  # its last steps need more draws
                    with contextlib.suppress(TimeoutError):
                        client.sample(16)
        acting.result()
    assert all(step < count + 75 for count, step in enumerate(newest))

"""Every window is what a plain reconstruction from the live steps of its episode gives."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apex_replay as ar
from apex_replay_core import limits
from apex_replay_server import Local
from histories import assert_windows, insert_steps, make_episodes
from reference import episodes_of, transitions
from support import (
    add_counting,
    assert_same,
    contents,
    key_order,
    rows,
    sealing_every,
    shard_of,
    stacked,
)
from taping import ENVS, MODES, play, vector_env

pytestmark = [pytest.mark.core, pytest.mark.both]
KINDS = ["number", "vector", "stack", "woven", "nest"]
WINDOWS = [None, ar.NStep(3, 0.9), ar.Sequence(5, 2), ar.Sequence(4, 3, whole=True)]
windows = st.one_of(
    st.builds(ar.NStep, st.integers(1, 12), st.sampled_from([0, 0.9, 1])),
    st.builds(ar.Sequence, st.integers(1, 9), st.integers(0, 5), st.booleans()),
)


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.sampled_from([1, 2, 3, 7, 40]), min_size=1, max_size=5), min_size=1, max_size=3
    ),
    st.sampled_from(KINDS),
    st.lists(windows, min_size=2, max_size=2),
    st.sampled_from([1, 3, 16, 1000]),
    st.sampled_from([5, 30, 1000]),
    st.randoms(use_true_random=False),
)
def test_generated_histories(lengths, kind, drawn, seal_steps, capacity, random):
    """Interleaved writers, flushes, trims and draws, at any step."""
    by_writer = [make_episodes(own, kind, 1000 * index) for index, own in enumerate(lengths)]
    episodes = [episode for own in by_writer for episode in own]
    left = [[step for episode in own for step in episode] for own in by_writer]
    with Local(capacity=capacity, hard_capacity=capacity + 7) as replay, sealing_every(seal_steps):
        client, actors = ar.Client(replay), [ar.StepActor(replay) for _ in left[1:]]
        while any(left):
            writer = random.choice([index for index, steps in enumerate(left) if steps])
            count = random.choice([1, 2, 25])
            steps, left[writer] = left[writer][:count], left[writer][count:]
            if writer:
                for step in steps:
                    step.add_to(actors[writer - 1])
                if random.random() < 0.3:
                    actors[writer - 1].flush()
            else:
                insert_steps(client, steps, "mine")
            if random.random() < 0.15 and client.info().size:
                client.trim()
                assert_windows(replay, episodes, drawn, 8)
        for actor in actors:
            actor.close()
        assert_windows(replay, episodes, [None, *drawn], 24)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shards", [1, 3])
def test_episodes_of_one_step_and_far_longer_than_a_block(serve, transport, kind, shards):
    if transport == "local" and shards > 1:
        shards = 1
    address, episodes = (
        serve(shards=shards, capacity=600).address,
        make_episodes([1, 300, 1, 2, 400, 9], kind),
    )
    with sealing_every(17), ar.StepActor(address) as actor:
        for step in itertools.chain(*episodes):
            step.add_to(actor)
    stored = contents(address)
    shard_by_step = dict(zip(stored.data["action"], shard_of(stored.keys), strict=True))
    for episode in episodes:
        assert len({shard_by_step[s.action] for s in episode if s.action in shard_by_step}) <= 1
    ar.Client(address).trim()
    assert_windows(address, episodes, [*WINDOWS, ar.Sequence(70, 40), ar.NStep(50, 0.99)], 24)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ENVS)
def test_n_steps_of_finished_episodes_are_an_actors_items(serve, name, mode):
    address = serve(sampler="uniform", tables={"steps": {}, "items": {}}).address
    for table, kind, options in ("steps", ar.StepActor, {}), ("items", ar.Actor, {"gamma": 0.9}):
        env = vector_env(name, mode)
        with sealing_every(30), kind.for_env(address, env, table=table, **options) as actor:
            play(env, actor, 60, is_disabled=mode == "disabled")
    with ar.Client(address, table="steps") as steps, ar.Client(address, table="items") as items:
        size = items.info().size
        assert steps.info().size == size
        cut = steps.sample(size, replace=False, window=ar.NStep(3, 0.9)).data
        made = items.sample(size, replace=False).data
    assert key_order(cut) == key_order(made)
    np.testing.assert_allclose(np.sort(cut["reward"]), np.sort(made["reward"]), 1e-6, 1e-6)
    assert _sorted_items(cut | {"reward": cut["discount"]}) == _sorted_items(
        made | {"reward": made["discount"]}
    )


def _sorted_items(data):
    def flat(nest):
        if isinstance(nest, dict | tuple):
            return [flat(part) for part in (nest.values() if isinstance(nest, dict) else nest)]
        return (nest.dtype.str, nest.shape, nest.tobytes())

    return sorted(flat(rows(data, row)) for row in range(len(data["reward"])))


def test_the_newest_steps_of_a_running_episode_give_shorter_windows(address, client):
    with ar.StepActor(address) as actor:
        add_counting(actor, 4)
        actor.flush()
        batch = client.sample(4, window=ar.NStep(3, 0.5))
        order = batch.obs.argsort()
        assert batch.next_obs[order].tolist() == [3, 4, 4, 4]
        assert batch.reward[order].tolist() == [1.75, 1.75, 1.5, 1]
        assert batch.discount[order].tolist() == [0.125, 0.125, 0.25, 0.5]
        assert not (batch.terminated | batch.truncated).any()
        add_counting(actor, 1, start=4)
    batch = client.sample(5, window=ar.NStep(3, 0.5))
    assert batch.truncated[batch.obs.argsort()].tolist() == [False, False, True, True, True]


def test_an_unflagged_reset_after_a_flush_links_no_episodes(address, client):
    with ar.StepActor(address) as actor:
        for start in (0, 100, 200):
            add_counting(actor, 3, start)
            actor.flush()
    batch = client.sample(9, window=ar.NStep(5, 1))
    assert (batch.next_obs == batch.obs // 100 * 100 + 3).all()


def test_array_rewards_are_summed_by_element(address, client):
    (episode,) = make_episodes([6])
    for step in episode:
        step.reward = np.float32(step.reward) * np.ones((2, 100), np.float32).cumsum(axis=1)
    with ar.StepActor(address, reward_shape=(2, 100)) as actor:
        for step in episode:
            step.add_to(actor)
    batch = client.sample(6, window=ar.NStep(4, 0.9))
    wanted = stacked([item for item, _ in transitions(episodes_of(episode)[0], 4, 0.9)])
    assert_same(rows(batch.data, batch.action.argsort()), wanted)


def test_any_data_makes_endless_streams(client):
    for t in range(0, 12, 2):
        time = np.repeat([t, t + 1], 3)
        data = {
            "image": np.full((6, 600), 1) * time[:, None],
            "time": time,
            "env": np.tile([0, 1, 2], 2),
        }
        keys = client.insert(data, episode=["a", 7, "7"] * 2)
        assert_same(client.get(keys), data)
    batch = client.sample(64, window=ar.Sequence(4, 1, whole=True))
    assert list(batch.data) == ["image", "time", "env", "mask"]
    assert (np.diff(batch.time) == 1).all()
    assert (batch.image == batch.time[..., None]).all()
    assert (batch.env == batch.env[:, :1]).all()
    assert set(batch.time[:, 0]) == set(range(8))


@pytest.mark.parametrize(
    "names",
    [
        5,
        np.int32(5),
        "x",
        np.array(5),
        [5] * 4,
        ("x",) * 4,
        np.full(4, 5, np.uint8),
        np.full((4, 1), "x"),
        np.full(4, 5, object),
    ],
)
def test_one_name_in_any_spelling_goes_on_across_calls_until_a_flag(client, names):
    first = 5 if np.asarray(names).reshape(-1)[0] == 5 else "x"
    client.insert({"t": [0], "truncated": [False]}, episode=first)
    client.insert({"t": [1, 2, 3, 4], "truncated": [0, 1, 0, 0]}, episode=names)
    batch = client.sample(5, window=ar.Sequence(9))
    assert batch.mask.sum(axis=1)[batch.t[:, 0].argsort()].tolist() == [3, 2, 1, 2, 1]


def test_two_clients_never_share_an_episode(address, client):
    with ar.Client(address) as other:
        for t in range(3):
            client.insert({"t": [t]}, episode=0)
            other.insert({"t": [100 + t]}, episode=0)
    batch = client.sample(8, window=ar.Sequence(3, whole=True))
    assert {tuple(row) for row in batch.t} == {(0, 1, 2), (100, 101, 102)}


@pytest.mark.service_only
@pytest.mark.parametrize("limit", ["OPEN_EPISODES", "OPEN_EPISODES_OF_CLIENT"])
def test_the_longest_unused_open_episode_is_forgotten_at_the_bound(limit):
    with mock.patch.object(limits, limit, 2), Local() as replay, ar.Client(replay) as client:
        for t, name in enumerate("abacab"):
            client.insert({"t": [t]}, episode=name)
            client.info()  # rows that are held, and then stored together, forget no episode
        batch = client.sample(6, window=ar.Sequence(3))
    assert batch.mask.sum(axis=1)[batch.t[:, 0].argsort()].tolist() == [3, 1, 2, 1, 1, 1]


def test_a_learner_follows_its_schedules_batch_by_batch(address):
    with ar.StepActor(address) as actor:
        add_counting(actor, 200, priority=lambda t: float(t < 100))
    n, gamma = ar.Linear(10, 3, 10), ar.Linear(0.5, 1, 10)
    with ar.Learner(address, batch_size=4, window=ar.NStep(n, gamma), prefetch=8) as learner:
        for count, batch in zip(range(14), learner, strict=False):
            assert (batch.next_obs - batch.obs == round(n(count))).all()
            np.testing.assert_allclose(batch.discount, gamma(count) ** round(n(count)), 1e-6)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_learner_draws_many_batches_of_windows_at_once(address, shared_memory):
    episodes, window = make_episodes([50, 3, 80], "stack"), ar.Sequence(6, 2, whole=True)
    with sealing_every(16), ar.StepActor(address) as actor:
        for step in itertools.chain(*episodes):
            step.add_to(actor)
    obs = {int(step.action): step.obs for step in itertools.chain(*episodes)}
    options = {"batch_size": 4, "prefetch": 16, "shared_memory": shared_memory}
    with ar.Learner(address, window=window, **options) as learner:
        for batch in itertools.islice(learner, 40):
            assert_same(
                batch.obs[:, :-1], np.array([[obs[n] for n in row] for row in batch.action])
            )
            learner.update(batch, batch.action[:, 2] + 1)
    stored = contents(address)
    updated = stored.priorities != 1
    assert updated.any()
    assert (stored.priorities[updated] == stored.data["action"][updated] + 1).all()


STEP = {name: [0] for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")}


@pytest.mark.parametrize(
    ("data", "window", "message"),
    [
        ({"x": [1]}, ar.NStep(2), "has no obs, action"),
        (STEP | {"next_obs": [[0, 1]]}, ar.NStep(2), "next_obs is int64 of shape"),
        (STEP | {"reward": {"a": [0]}}, ar.NStep(2), "reward is not an array"),
        (STEP | {"discount": [1]}, ar.NStep(2), "adds a field 'discount'"),
        ({"mask": [1]}, ar.Sequence(2), "adds a field 'mask'"),
        ({"x": np.zeros((1, 1 << 16))}, ar.Sequence(10_000), "Sequence of 10,000 steps"),
        (STEP, ar.Hindsight(print), "it is not a dict"),
        (
            STEP | {name: {"achieved_goal": [0]} for name in ("obs", "next_obs")},
            ar.Hindsight(print),
            "desired=",
        ),
        (STEP, "n_step", "must be an NStep"),
        (STEP, ar.NStep(abs), "only a Learner counts"),
    ],
)
def test_a_window_that_does_not_fit_is_refused(client, data, window, message):
    client.insert(data, episode=0)
    with pytest.raises(ar.InvalidInput, match=message):
        client.sample(1, window=window)
    assert client.info().sampled == 0


def test_the_first_insert_fixes_whether_a_table_holds_episodes(address, client):
    client.insert(STEP)
    with pytest.raises(ar.InvalidInput, match="needs a table that holds episodes"):
        client.sample(1, window=ar.Sequence(2))
    with ar.Learner(address, window=ar.NStep(2)) as learner:
        with pytest.raises(ar.InvalidInput, match="needs a table that holds episodes"):
            learner.sample()
    with pytest.raises(ar.InvalidInput, match="not in episodes"):
        client.insert(STEP, episode=0)
    with ar.StepActor(address) as actor, pytest.raises(ar.InvalidInput, match="not in episodes"):
        add_counting(actor, 1)
    client.clear()
    client.insert(STEP, episode=0)
    with pytest.raises(ar.InvalidInput, match="holds steps of episodes"):
        client.insert(STEP)
    with pytest.raises(ar.InvalidInput, match="too much for one draw"):
        client.sample(1000, window=ar.NStep(10_000))
    assert client.info().size == 1


def test_a_queue_refuses_episodes(serve):
    with ar.Client(serve(sampler="fifo").address) as client:
        with pytest.raises(ar.InvalidInput, match="queue"):
            client.insert(STEP, episode=0)
        with pytest.raises(ar.InvalidInput, match="queue"):
            client.sample(1, window=ar.NStep(1))


@pytest.mark.parametrize(
    ("data", "episode", "message"),
    [
        ({"x": [1, 2]}, [1], "has 1 names"),
        ({"x": [1]}, 1.5, "an int or a str"),
        ({"x": [1]}, True, "an int or a str"),
        ({"x": [1]}, np.ones(1), "an int or a str"),
        ({"terminated": [[0, 1]]}, 0, "one flag for each row"),
        ({"truncated": [0.5]}, 0, "true or false"),
    ],
)
def test_bad_episodes_are_refused(client, data, episode, message):
    with pytest.raises(ar.InvalidInput, match=message):
        client.insert(data, episode=episode)
    assert client.info().size == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: ar.NStep(0),
        lambda: ar.NStep(2.5),
        lambda: ar.NStep(3, 1.1),
        lambda: ar.Sequence(0),
        lambda: ar.Sequence(3, -1),
        lambda: ar.Sequence(3, whole="yes"),
        lambda: ar.Hindsight(None),
        lambda: ar.Hindsight(print, strategy="past"),
        lambda: ar.Hindsight(print, share=2),
        lambda: ar.Hindsight(print, compute_terminated=True),
        lambda: ar.Hindsight(print, achieved=0),
    ],
)
def test_bad_windows_are_refused_when_they_are_made(make):
    with pytest.raises(ar.InvalidInput):
        make()

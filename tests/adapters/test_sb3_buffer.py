"""Stable-Baselines3's own buffers are the oracle."""

from contextlib import closing

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import apex_replay as ar
from apex_replay_adapters.sb3 import PrioritizedDQN, ReplayBuffer
from sb3_tasks import (
    BOX,
    OBSERVATIONS,
    TORQUE,
    Noise,
    assert_same_rows,
    distinct_rows,
    model_of,
    noise,
    weights_of,
)
from support import assert_distribution

pytestmark = pytest.mark.slow
OURS = {"replay_buffer_class": ReplayBuffer}


def held(env, steps=120, **keywords):
    model = model_of(env, **keywords).learn(steps)
    if isinstance(model.replay_buffer, ReplayBuffer):
        assert model.replay_buffer.client.info().size == min(steps, model.buffer_size)
    return distinct_rows(model.replay_buffer, model.get_vec_normalize_env(), 20 * steps)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_it_holds_what_their_buffer_holds(observations, envs):
    theirs = held(noise(observations, envs=envs))
    assert_same_rows(held(noise(observations, envs=envs), **OURS), theirs)
    assert len(theirs["dones."]) == 120
    assert 0 < theirs["dones."].sum() < 120 / 5


def test_environments_in_forked_processes():
    def forked():
        return SubprocVecEnv([lambda: Noise(BOX, spaces.Discrete(3))] * 2, "fork")

    with closing(forked()) as first, closing(forked()) as second:
        assert_same_rows(held(first, **OURS), held(second))


@pytest.mark.parametrize("algorithm", [sb3.SAC, sb3.TD3])
@pytest.mark.parametrize("handle", [True, False])
def test_continuous_actions_and_time_limits(algorithm, handle):
    own = {"algorithm": algorithm, "replay_buffer_kwargs": {"handle_timeout_termination": handle}}
    ours, theirs = (held(noise(actions=TORQUE, envs=2), **own, **each) for each in (OURS, {}))
    assert_same_rows(ours, theirs)


@pytest.mark.parametrize("n_steps", [1, 4])
@pytest.mark.parametrize("normalizes", [False, True])
def test_n_steps_and_vec_normalize(n_steps, normalizes):
    def run(**keywords):
        env = VecNormalize(noise(envs=3), clip_reward=0.9) if normalizes else noise(envs=3)
        model = model_of(env, gamma=0.9, **keywords).learn(120)
        return distinct_rows(model.replay_buffer, model.get_vec_normalize_env(), by="observations.")

    ours = run(replay_buffer_kwargs={"n_steps": n_steps, "gamma": 0.9}, **OURS)
    assert_same_rows(ours, run(n_steps=n_steps))
    assert ("discounts." in ours) == (n_steps > 1)


def test_n_steps_of_dict_observations_are_those_of_each_part():
    space = spaces.Dict({"a": BOX})
    ours = ReplayBuffer(300, space, spaces.Discrete(3), "cpu", 2, n_steps=3, gamma=0.99)
    theirs = NStepReplayBuffer(300, BOX, spaces.Discrete(3), "cpu", 2, n_steps=3)
    env = noise(envs=2)
    env.seed(0)
    obs = env.reset()
    for step in range(50):
        following, reward, done, infos = env.step(action := np.array([step % 3, 1]))
        last = np.array(
            [i.get("terminal_observation", o) for i, o in zip(infos, following, strict=True)]
        )
        theirs.add(obs, last, action, reward, done, infos)
        ours.add({"a": obs}, {"a": last}, action, reward, done, infos)
        obs = following
    rows = {name.removesuffix("a"): column for name, column in distinct_rows(ours).items()}
    assert_same_rows(rows, distinct_rows(theirs))


@pytest.mark.parametrize("envs", [1, 2])
def test_buffer_size_is_the_capacity(envs):
    ours = model_of(noise(envs=envs), buffer_size=64, **OURS).learn(400).replay_buffer
    theirs = model_of(noise(envs=envs), buffer_size=64).learn(400).replay_buffer
    assert ours.client.info().size == 64
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    in_both = torch.isin(*(distinct_rows(each)["rewards."] for each in (ours, theirs))).sum()
    assert in_both >= (64 if envs == 1 else 56)  # with several, a trim is within an eighth
    ours.reset()
    assert ours.size() == ours.client.info().size == 0


def test_draws_are_uniform():
    buffer = ReplayBuffer(100, spaces.Discrete(50), spaces.Discrete(2), "cpu")
    np.random.seed(0)  # noqa: NPY002
    for step in range(20):
        buffer.add([step], [step + 1], [0], [0], [False], [{}])
        drawn = buffer.sample(2000).observations[:, 0]
        assert drawn.max() == step
    assert_distribution(np.bincount(drawn), np.full(20, 1 / 20))


@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3.SAC, sb3.TD3, PrioritizedDQN])
def test_the_models_seed_makes_a_run_repeat(algorithm):
    def run(seed):
        env = noise("dict", None if issubclass(algorithm, sb3.DQN) else TORQUE)
        model = model_of(env, algorithm, learning_starts=50, seed=seed, **OURS)
        before = weights_of(model)
        after = weights_of(model.learn(100))
        assert not torch.equal(after, before)
        return after

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


def test_trainers_share_a_service(serve, caplog):
    address = serve(shards=2, capacity=2000).address
    own = {"replay_buffer_kwargs": {"address": address, "n_steps": 2}, "learning_starts": 20}
    models = [model_of(noise(), seed=seed, **own, **OURS).learn(60) for seed in (1, 2)]
    assert [model.replay_buffer.size() for model in models[::-1]][-1] == 120
    rewards = [model_of(noise(), seed=s).learn(20).replay_buffer.rewards[:20] for s in (1, 2)]
    stored = np.concatenate([page.data["reward"] for page in models[0].replay_buffer.client.scan()])
    assert np.isin(rewards, stored).all()
    with pytest.raises(ar.InvalidInput, match="would empty a shared table"):
        models[0].replay_buffer.reset()
    assert not caplog.records


def test_a_shared_table_that_differs_from_what_was_asked_is_named(serve, caplog):
    own = {"replay_buffer_kwargs": {"address": serve(capacity=500).address}, "learning_starts": 20}
    with pytest.raises(
        ar.InvalidInput, match=r"alpha is 0\.9, but the shared table draws with 0\.6"
    ):
        model_of(noise(), PrioritizedDQN, alpha=0.9, **own).learn(1)
    model_of(noise(), PrioritizedDQN, **own).learn(200).replay_buffer.close()
    assert "the shared table's own capacity of 500 applies" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimize_memory_usage": True}, "optimize_memory_usage is True"),
        ({"replay_buffer_kwargs": {"n_step": 3}}, "no option 'n_step'"),
        ({"replay_buffer_kwargs": {"n_steps": 0}}, "n_steps is 0"),
        ({"algorithm": PrioritizedDQN, "beta": -1}, "beta is -1"),
        (
            {"algorithm": PrioritizedDQN, "replay_buffer_class": NStepReplayBuffer},
            "replay_buffer_class",
        ),
        ({"algorithm": PrioritizedDQN, "replay_buffer_kwargs": {"alpha": 1}}, "has alpha=0.6"),
        ({"replay_buffer_kwargs": {"alpha": 0.6}}, "alpha=0.6, but DQN sets no priorities"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(keywords, message):
    with pytest.raises(ar.InvalidInput, match=message):
        model_of(noise(), **OURS | keywords)


@pytest.mark.filterwarnings("error")
def test_prioritized_dqn_weights_its_loss_and_stores_its_errors(monkeypatch):
    model = model_of(noise(), PrioritizedDQN, n_steps=3, gamma=0.9, beta=lambda left: 0.7, alpha=1)
    buffer = model.learn(60).replay_buffer
    keys = next(buffer.client.scan()).key
    buffer.client.update(keys, priorities := np.arange(1.0, 61))
    drawn, draw = [], buffer._draw
    monkeypatch.setattr(buffer, "_draw", lambda size: drawn.append(draw(size)) or drawn[-1])
    monkeypatch.setattr(model.policy.optimizer, "step", lambda: None)
    model.train(1, 32)

    (batch,) = drawn
    expected = []
    for obs, action, reward, mask, terminated in zip(
        *(batch[name] for name in ("obs", "action", "reward", "mask", "terminated")), strict=True
    ):
        k, obs = mask.sum(), torch.tensor(obs)
        value = 0 if terminated.any() else model.q_net_target(obs[k, None]).max().item()
        target = sum(0.9**i * reward[i] for i in range(k)) + 0.9**k * value
        expected.append(abs(model.q_net(obs[:1])[0, action[0]].item() - target))
    errors, rows = np.array(expected), keys.searchsorted(batch.key)
    np.testing.assert_allclose(next(buffer.client.scan()).priority[rows], errors, rtol=1e-3)
    weights = (priorities[rows].min() / priorities[rows]) ** 0.7
    huber = np.where(errors < 1, errors**2 / 2, errors - 0.5)
    assert model.logger.name_to_value["train/loss"] == pytest.approx((weights * huber).mean(), 1e-3)

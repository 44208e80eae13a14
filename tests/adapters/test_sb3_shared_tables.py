"""What other writers and trainers leave in a table is trained on rightly, or refused."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

import apex_replay as ar
from apex_replay_adapters import _table, torchrl
from apex_replay_adapters.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from apex_replay_server import Local
from sb3_tasks import BOX, distinct_rows, model_of, noise

pytestmark = pytest.mark.slow


def sharing(replay, env=None, algorithm=sb3.DQN, kind=ReplayBuffer, **options):
    own = {"replay_buffer_class": kind, "replay_buffer_kwargs": {"address": replay}}
    return model_of(env or noise(), algorithm, **own, **options)


def write(replay, actions, shape=(3,), kind=ar.StepActor, discounts=None):
    """Step t goes from t to t + 1, with a reward of t + 1."""
    with kind(replay) as actor:
        for t, action in enumerate(actions):
            obs = np.full(shape, t, np.float32)
            actor.add(obs, action, t + 1, obs + 1, False, discount=discounts[t] if discounts else 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"sampler": "rank"}, "the sampler 'rank'"), ({"terminal_bias": 0.1}, "terminal_bias=0.1")],
)
def test_a_table_that_is_skewed_by_its_options(options, reason):
    with pytest.raises(ar.InvalidInput, match=f"since it has {reason}.*no importance weights"):
        sharing(Local(capacity=2000, **options), learning_starts=20).learn(40)


def test_both_adapters_refuse_a_sampler_that_they_do_not_know(monkeypatch):
    """Its alpha of 0 need not mean that it draws uniformly."""
    monkeypatch.setattr(_table, "_KNOWN_SAMPLERS", ("uniform", "proportional"))
    replay = Local(capacity=2000, sampler="uniform")
    drawing = sharing(replay).learn(8).replay_buffer
    replay.configure(sampler="rank", alpha=0)
    for buffer in (
        drawing,
        sharing(replay).replay_buffer,
        torchrl.ReplayBuffer(replay, None, 4, 0),
    ):
        with pytest.raises(ar.InvalidInput, match="the sampler 'rank', but this buffer needs"):
            buffer.sample(4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"sampler": "top"}, "the sampler 'top'"),
        ({"max_uses": 2}, "max_uses=2"),
        ({"evict": "reservoir"}, "evict='reservoir'"),
    ],
)
def test_both_adapters_refuse_a_table_that_is_no_plain_buffer(options, reason):
    with Local(capacity=2000, **options) as replay:
        with pytest.raises(ar.InvalidInput, match=f"{reason}, but this buffer"):
            sharing(replay, learning_starts=4).learn(8)
        with pytest.raises(ar.InvalidInput, match=f"{reason}, but this buffer"):
            torchrl.ReplayBuffer(replay, None, 4, 0).sample(4)


@pytest.mark.parametrize("has_drawn", [False, True])
@pytest.mark.parametrize("priority", [1.1, 1e30])
def test_a_table_is_refused_as_soon_as_its_priorities_differ(has_drawn, priority):
    buffer = sharing(Local(capacity=2000)).learn(8).replay_buffer
    if has_drawn:
        assert len(buffer.sample(200).rewards) == 200
    buffer.client.update(next(buffer.client.scan()).key[:1], [priority])
    with pytest.raises(ar.InvalidInput, match="its steps differ in priority"):
        buffer.sample(200)


def test_priorities_do_no_harm_to_a_uniform_table_or_to_prioritized_dqn():
    for replay, algorithm in [(Local(sampler="uniform"), sb3.DQN), (Local(), PrioritizedDQN)]:
        model = sharing(replay, algorithm=algorithm, learning_starts=8).learn(8)
        client = model.replay_buffer.client
        client.update(next(client.scan()).key, np.arange(8.0))
        assert model.learn(20)._n_updates == 3


@pytest.mark.parametrize(
    ("n_steps", "rewards", "discounts"),
    [
        (1, [1, 2, 3], [0.5, 0.25, 0.125]),
        (2, [1 + 0.5 * 2, 2 + 0.25 * 3, 3], [0.5 * 0.25, 0.25 * 0.125, 0.125]),
    ],
)
def test_a_steps_own_discount_multiplies_gamma(n_steps, rewards, discounts):
    write(replay := Local(capacity=2000), [0, 1, 2], discounts=[1, 0.5, 0.25])
    buffer = sharing(replay, n_steps=n_steps, gamma=0.5).replay_buffer
    rows = distinct_rows(buffer, by="observations.")
    assert rows["rewards."][:, 0].tolist() == rewards
    assert rows["discounts."][:, 0].tolist() == discounts


def test_a_steps_own_discount_needs_a_gamma():
    write(replay := Local(capacity=2000), [0], discounts=[0.5])
    with pytest.raises(ar.InvalidInput, match="give it gamma"):
        ReplayBuffer(2000, BOX, spaces.Discrete(3), address=replay).sample(4)


def test_a_steps_own_discount_in_hindsight():
    env, replay = BitFlippingEnv(3), Local(capacity=2000)
    with ar.StepActor(replay) as actor:
        actor.add(env.reset(seed=0)[0], 0, -1, env.step(0)[0], False, discount=0.5)
    buffer = sharing(replay, env, kind=HerReplayBuffer, gamma=0.5).replay_buffer
    assert buffer.sample(10).discounts.flatten().tolist() == [0.25] * 10


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-0.4, 0.4), (0, 1)])
def test_actions_must_be_scaled_whatever_the_bounds(low, high):
    space = spaces.Box(low, high, (2,), seed=0)
    actions = [space.sample() for _ in range(100)]
    write(replay := Local(capacity=2000), actions)
    model = sharing(replay, noise(actions=space), sb3.SAC, learning_starts=0)
    with pytest.raises(ar.InvalidInput, match=r"scaled from the environment's bounds to \[-1, 1\]"):
        model.learn(1)
    model.replay_buffer.client.clear()
    write(replay, model.policy.scale_action(np.array(actions)))
    assert (
        sharing(replay, noise(actions=space), sb3.SAC, learning_starts=0).learn(2)._n_updates == 2
    )


def test_steps_of_another_form_are_named():
    write(replay := Local(capacity=2000), [0] * 4, kind=ar.Actor)
    with pytest.raises(ar.InvalidInput, match="an Actor's n-step transitions"):
        sharing(replay).replay_buffer.sample(4)
    write(replay := Local(capacity=2000), [0] * 4, shape=(36, 36, 3))
    with pytest.raises(ar.InvalidInput, match=r"\(36, 36, 3\) in the table, but \(3, 36, 36\)"):
        sharing(replay, noise("image")).replay_buffer.sample(4)

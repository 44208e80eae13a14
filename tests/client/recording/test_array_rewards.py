"""A reward for each objective or agent."""

import gymnasium as gym
import numpy as np
import pytest

import apex_replay as ar
from reference import Step, assert_stored, sequences, transitions
from support import contents, sealing_every
from taping import Tape

pytestmark = [pytest.mark.core, pytest.mark.both]


def test_sums_go_by_element_on_paper(address):
    with ar.Actor(address, n_step=2, gamma=0.5, reward_shape=(2,)) as actor:
        actor.add(0, 0, [1, 10], 1, False)
        actor.add(1, 0, (2.0, 20.0), 2, False, discount=0.5)
        actor.add(2, 0, np.array([4, 40], np.float32), 3, True)
    data = contents(address).data
    assert (data["reward"].dtype, data["reward"].tolist()) == (
        "float32",
        [[2, 20], [3, 30], [4, 40]],
    )
    assert data["discount"].tolist() == [0.125, 0, 0]


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2)])
@pytest.mark.parametrize("is_sequence", [False, True])
def test_items_are_those_of_a_plain_reconstruction(address, shape, is_sequence):
    rng, envs = np.random.default_rng(0), np.arange(3)
    options = {"num_envs": 3, "autoreset": "same_step", "reward_shape": shape}
    if is_sequence:
        actor = ar.SequenceActor(address, length=4, period=3, burn_in=2, **options)
    else:
        actor = ar.Actor(address, n_step=4, gamma=0.9, **options)
    tapes, obs = [[], [], []], rng.random(3)
    with sealing_every(20), actor:
        for _ in range(60):
            reward, next_obs, (ended, cut) = (
                rng.normal(size=(3, *shape)),
                rng.random(3),
                rng.random((2, 3)) < 0.08,
            )
            actor.add(
                obs,
                envs,
                reward,
                next_obs,
                ended,
                cut,
                extras={"env": envs},
                info={"final_obs": -next_obs},
            )
            last = np.where(ended | cut, -next_obs, next_obs)
            for env in envs:
                step = (obs[env], env, reward[env], last[env], ended[env], cut[env])
                tapes[env].append(Step(*step, extras={"env": env}))
            obs = next_obs
    assert_stored(address, tapes, *((sequences, 4, 3, 2) if is_sequence else (transitions, 4, 0.9)))


def test_a_step_that_only_resets_may_have_a_plain_0(address):
    tape = Tape(
        gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: np.array([r, -2 * r]))
    )
    env = gym.wrappers.Autoreset(tape)
    obs, _ = env.reset(seed=0)
    with ar.Actor(address, gamma=0.9, autoreset="next_step", reward_shape=2) as actor:
        for _ in range(60):
            next_obs, reward, terminated, truncated, _ = env.step(0)
            actor.add(obs, 0, reward, next_obs, terminated, truncated)
            obs = next_obs
    assert_stored(address, [tape.steps], transitions, 3, 0.9)


def test_a_reward_on_a_step_that_only_resets_shows_a_wrong_mode(address):
    with ar.Actor(address, autoreset="next_step", reward_shape=2) as actor:
        actor.add(0, 0, [0, 1], 1, True)
        with pytest.raises(ar.InvalidInput, match="can only reset it"):
            actor.add(1, 0, [1, -1], 2, False)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"reward": 1.0}, r"reward has shape \(\), but must have \(2,\)"),
        ({"reward": [1, 2, 3]}, r"reward has shape \(3,\)"),
        ({"reward": [1, np.nan]}, r"reward\[1\] is nan"),
        ({"reward": [1, 1e39]}, r"reward\[1\] is 1e\+39"),
        ({"reward": [1j, 0]}, "must be real"),
        ({"q_values": 1.0}, "^q_values cannot be used with a reward_shape"),
        ({"next_q_values": 1.0}, "^next_q_values cannot be used"),
    ],
)
def test_a_wrong_step_is_refused_and_not_taken(address, wrong, message, is_first):
    def step(t):
        return {"obs": t, "action": 0, "reward": [1, 2], "next_obs": t + 1, "terminated": False}

    with ar.Actor(address, n_step=1, reward_shape=(2,)) as actor:
        for t in range(2):
            if is_first != bool(t):
                with pytest.raises(ar.InvalidInput, match=message):
                    actor.add(**step(t) | wrong)
            actor.add(**step(t))
    assert contents(address).data["reward"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(
    "options",
    [{"reward_shape": shape} for shape in [(0,), (2.5,), "2", (1,) * 16, (2048, 2048)]]
    + [{"reward_shape": 2, "keep_q_values": True}],
    ids=str,
)
def test_wrong_options_are_named(options):
    with pytest.raises(ar.InvalidInput, match="reward_shape"):
        ar.Actor("localhost", **options)


def test_a_table_of_plain_rewards_names_the_difference(address):
    with ar.Actor(address) as actor:
        actor.add(0, 0, 1.0, 1, True)
    with ar.Actor(address, reward_shape=2) as actor:
        with pytest.raises(
            ar.InvalidInput, match=r"reward is float32 of shape \(2,\), but the table"
        ):
            actor.add(0, 0, [1, 2], 1, True)

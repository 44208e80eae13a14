"""Vector environments give the items that single ones would, in every autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import apex_replay as ar
from reference import Step, assert_stored, transitions
from support import contents, emptied, rows, sealing_every
from taping import ENVS, MODES, assert_as_taped, play, vector_env

pytestmark = [pytest.mark.core, pytest.mark.both]


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ENVS)
def test_gymnasium_environments(address, name, mode):
    env = vector_env(name, mode, copy=False)  # so it also reuses its buffer
    with sealing_every(30), ar.Actor.for_env(address, env, gamma=0.9) as actor:
        play(env, actor, 100, is_disabled=mode == "disabled")
    assert_as_taped(address, env)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_environments_in_other_processes(address, mode):
    env = vector_env("nested", mode, gym.vector.AsyncVectorEnv, context="spawn")
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        play(env, actor, 100, is_disabled=mode == "disabled", says_so=False)
    assert_as_taped(address, env)
    env.close()


@pytest.mark.parametrize("says_so", [True, False])
def test_resetting_all_environments_links_no_episodes(address, says_so):
    env = vector_env("cartpole", "next_step")
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        for seed in range(40):
            play(env, actor, 11 + seed % 4, seed=4 * seed)
            if says_so:
                actor.end_episode()
    assert_as_taped(address, env)


def test_cartpoles_own_vector_class(address):
    env = gym.make_vec("CartPole-v1", 5)
    with ar.Actor.for_env(address, env, n_step=1) as actor:
        play(env, actor, 200)
    data = contents(address).data
    assert (data["reward"] == 1).all()  # a row that resets has 0
    np.testing.assert_allclose(data["next_obs"][:, 0], data["obs"][:, :2] @ [1, 0.02], atol=1e-6)
    assert 995 <= len(data["obs"]) + data["terminated"].sum() - 1 <= 1004


def test_for_env_takes_a_single_environment_too(address):
    env = gym.make("CartPole-v1")
    with ar.Actor.for_env(address, env) as actor:
        obs = env.reset(seed=0)[0]
        next_obs, reward, terminated, truncated, info = env.step(0)
        actor.add(obs, 0, reward, next_obs, terminated, truncated, info=info)
    assert contents(address).data["obs"].tolist() == [obs.tolist()]


@pytest.mark.parametrize(
    ("real", "declared", "with_info", "message"),
    [
        ("same_step", "next_step", True, "only a same-step environment"),
        ("same_step", "next_step", False, "can only reset it"),
        ("same_step", "disabled", True, "only a same-step environment"),
        ("same_step", "disabled", False, "goes on from its last observation"),
        ("same_step", "same_step", False, "Pass the step's info"),
        ("next_step", "same_step", True, "there is no info"),
        ("next_step", "disabled", True, "goes on from its last observation"),
        ("disabled", "next_step", True, "can only reset it"),
        ("disabled", "same_step", True, "there is no info"),
    ],
)
def test_a_mode_that_contradicts_the_data_is_an_error(address, real, declared, with_info, message):
    env = vector_env("cartpole", real)
    with ar.Actor(address, num_envs=4, autoreset=declared) as actor:
        with pytest.raises(ar.InvalidInput, match=message):
            play(env, actor, 20, real == "disabled", says_so=False, with_info=with_info)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((3, 2))}, r"obs has shape \(3, 2\), but must have 2 rows"),
        ({"reward": [1, 2, 3]}, "reward has shape"),
        ({"reward": [1, np.nan]}, r"reward\[1\] is nan"),
        ({"q_values": np.zeros((3, 2))}, "q_values has shape.*2 rows"),
        ({"q_values": np.zeros((2, 2)), "action": [0, 2]}, "action is 2"),
        ({"info": [{}, {}, {}]}, "must be the step's dict, or a list of 2 dicts"),
        ({"info": [{}, None]}, "must be the step's dict"),
        ({"info": {"env_id": [0, 0]}}, "each at most once"),
        ({"info": {"env_id": [0, 2]}}, "from 0 to 1"),
    ],
)
def test_a_refused_step_is_not_taken(address, changes, message):
    def step(time):
        obs = np.full((2, 2), time, float)
        return {"obs": obs, "action": 1, "reward": 1, "next_obs": obs + 1, "terminated": False}

    with ar.Actor(address, num_envs=2, autoreset="Next-Step", gamma=0.5) as actor:
        for time in range(2):
            with pytest.raises(ar.InvalidInput, match=message):
                actor.add(**step(7) | changes)
            actor.add(**step(time))
    assert contents(address).data["reward"].tolist() == [1.5, 1, 1.5, 1]


@given(
    seed=st.integers(0, 2**32),
    mode=st.sampled_from(list(MODES)),
    n_step=st.integers(1, 4),
    envs=st.integers(1, 5),
    seal_every=st.integers(1, 30),
    is_partial=st.booleans(),
)
def test_random_steps_equal_a_reconstruction(
    shared_either, seed, mode, n_step, envs, seal_every, is_partial
):
    rng, address = np.random.default_rng(seed), emptied(shared_either)
    obs, has_ended, tapes = rng.random((envs, 6)), np.zeros(envs, bool), [[] for _ in range(envs)]
    options = {"n_step": n_step, "gamma": 0.9, "num_envs": envs, "autoreset": mode}
    with sealing_every(seal_every), ar.Actor(address, **options) as actor:
        for _ in range(40):
            ids = (
                rng.permutation(envs)[: rng.integers(1, envs + 1)]
                if is_partial
                else np.arange(envs)
            )
            is_real, size = ~has_ended[ids], len(ids)
            step = {
                "obs": obs[ids],
                "action": rng.integers(3, size=size),
                "reward": rng.normal(size=size) * is_real,
                "next_obs": rng.random((size, 6)),
                "terminated": (rng.random(size) < 0.15) & is_real,
                "truncated": (rng.random(size) < 0.1) & is_real,
                "q_values": rng.normal(size=(size, 3)),
                "discount": rng.choice([1, 0.5], size),
                "extras": {"env": ids},
            }
            if rng.random() < 0.3:
                step["next_q_values"] = rng.normal(size=(size, 3))
            ended, info = step["terminated"] | step["truncated"], {"env_id": ids}
            for row in np.flatnonzero(is_real):
                tapes[ids[row]].append(Step(**rows(step, row)))
                if mode == "same_step" and ended[row]:  # that would be the next episode's
                    tapes[ids[row]][-1].next_q_values = None
            obs[ids] = step["next_obs"]
            if mode == "next_step":
                has_ended[ids] = ended
            else:
                obs[ids[ended]] = rng.random((ended.sum(), 6))
            if mode == "same_step":
                info["final_obs"], step["next_obs"] = step["next_obs"], obs[ids]
            actor.add(**step, info=info)
    assert_stored(address, tapes, transitions, n_step, 0.9)

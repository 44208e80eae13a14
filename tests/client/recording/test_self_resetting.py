"""Environments that reset themselves in other ways than Gymnasium's plain vector classes."""

import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import apex_replay as ar
from reference import assert_stored, sequences, transitions
from support import contents, sealing_every
from taping import Tape, assert_as_taped, play, vector_env

pytestmark = [pytest.mark.core, pytest.mark.both]


def play_single(env, actor, resets_by_hand=False):
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    for _ in range(150):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        actor.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = env.reset()[0] if resets_by_hand and (terminated or truncated) else next_obs


class AutoResetWrapper(gym.Wrapper):
    """Resets in the same step, as Gymnasium's wrapper of this name did before 1.0."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = self.env.reset()[0], {"final_observation": obs}
        return obs, reward, terminated, truncated, info


def taped_cartpole():
    return Tape(gym.make("CartPole-v1", max_episode_steps=15))


@pytest.mark.parametrize("says_mode", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "mode"), [(gym.wrappers.Autoreset, "next_step"), (AutoResetWrapper, "same_step")]
)
def test_a_single_environment_gives_the_items_of_the_plain_one(address, wrapper, mode, says_mode):
    env = gym.wrappers.RecordEpisodeStatistics(wrapper(tape := taped_cartpole()))
    if says_mode:
        actor = ar.Actor(address, gamma=0.9, autoreset=mode)
    else:
        actor = ar.Actor.for_env(address, env, gamma=0.9)
        if isinstance(address, str):
            actor = pickle.loads(pickle.dumps(actor))
    with sealing_every(20), actor:
        play_single(env, actor)
    assert_stored(address, [tape.steps], transitions, 3, 0.9)


def test_a_single_environment_gives_the_sequences_of_the_plain_one(address):
    env = gym.wrappers.Autoreset(tape := taped_cartpole())
    with ar.SequenceActor.for_env(address, env, length=6, period=3) as actor:
        play_single(env, actor)
    assert_stored(address, [tape.steps], sequences, 6, 3, 0)


def test_a_single_environment_that_resets_itself_may_also_be_reset_by_hand(address):
    env = gym.wrappers.Autoreset(tape := taped_cartpole())
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        play_single(env, actor, resets_by_hand=True)
    assert_stored(address, [tape.steps], transitions, 3, 0.9)


class Simulator:
    """Four environments that reset in the same step, with dense arrays and no rewards."""

    num_envs = 4

    def __init__(self, final_name, declares=False, as_list=False):
        self._env = vector_env("frozen lake", "same_step")
        self._final_name, self._as_list = final_name, as_list
        self.action_space, self.reset = self._env.action_space, self._env.reset
        self.get_attr = self._env.get_attr
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if declares else {}

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        ended, last = terminated | truncated, obs.copy()
        last[ended] = info["final_obs"][ended] if ended.any() else []
        info = {self._final_name: last} if self._final_name and ended.any() else {}
        if self._as_list:
            info = tuple({self._final_name: last[i]} if ended[i] else {} for i in range(4))
            for row, timed_out in zip(info, truncated & ~terminated, strict=True):
                row["TimeLimit.truncated"] = timed_out
        return obs, reward, terminated, truncated, info


STYLES = {
    "ManiSkill": {"final_name": "final_observation"},
    "Isaac Lab": {"final_name": "final_obs", "declares": True},
    "Stable-Baselines3": {"final_name": "terminal_observation", "as_list": True},
}


@pytest.mark.parametrize("style", STYLES)
def test_the_last_observation_is_taken_under_each_name(address, style):
    env = Simulator(**STYLES[style])
    with ar.Actor.for_env(address, env, gamma=0.9, autoreset="same_step") as actor:
        play(env, actor, 60)
    assert_as_taped(address, env)


@pytest.mark.parametrize("mode", ["next_step", "disabled"])
@pytest.mark.parametrize("style", STYLES)
def test_in_another_mode_it_is_refused_before_any_wrong_item(address, style, mode):
    env = Simulator(**STYLES[style])
    with ar.Actor(address, n_step=1, num_envs=4, autoreset=mode) as actor:
        with pytest.raises(ar.InvalidInput, match="Pass autoreset='same_step'"):
            play(env, actor, 60)
    true = {(step.obs, step.next_obs) for steps in env.get_attr("steps") for step in steps}
    data = contents(address).data
    assert set(zip(data["obs"].tolist(), data["next_obs"].tolist(), strict=True)) <= true


def test_a_next_step_environment_may_have_a_copy_of_its_last_observation_in_info(address):
    with ar.Actor(address, num_envs=1, autoreset="next_step") as actor:
        actor.add([1], [0], [1], [2], [True], info={"terminal_observation": [2]})
        actor.add([2], [0], [0], [7], [False])
    assert contents(address).data["next_obs"].tolist() == [2]


def test_a_simulator_with_no_last_observation_is_told_what_to_turn_on(address):
    env = Simulator(None, declares=True)
    with ar.Actor.for_env(address, env) as actor:
        with pytest.raises(ar.InvalidInput, match="compute_final_obs=True") as refusal:
            play(env, actor, 60)
    assert "next_step" not in str(refusal.value)
    assert "end_episode" not in str(refusal.value)


def test_stable_baselines_dones_are_refused_as_terminated_at_a_time_limit(address):
    infos = [{"terminal_observation": 5, "TimeLimit.truncated": True}]
    with ar.Actor.for_env(address, SimpleNamespace(num_envs=1, env_method=None)) as actor:
        with pytest.raises(ar.InvalidInput, match=r"terminated\[0\] is true.*dones that are not"):
            actor.add([4], [0], [1], [0], [True], info=infos)
        actor.add([4], [0], [1], [0], [False], [True], info=infos)
    data = contents(address).data
    assert (data["next_obs"].tolist(), data["discount"].tolist()) == ([5], [np.float32(0.99)])


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_info_as_a_list_of_dicts(address, mode):
    env = gym.wrappers.vector.DictInfoToList(vector_env("nested", mode))
    with ar.Actor.for_env(address, env, gamma=0.9) as actor:
        play(env, actor, 100, is_disabled=mode == "disabled")
    assert_as_taped(address, env.unwrapped)


@pytest.mark.parametrize("extras", [None, 0])  # with extras, a step takes the Python path
def test_a_declared_reset_row_is_skipped_whatever_its_reward(address, extras):
    env = gym.wrappers.vector.TransformReward(gym.make_vec("CartPole-v1", 4), lambda r: r - 3)
    obs, ends = env.reset(seed=0)[0], 0
    with ar.Actor.for_env(address, env, n_step=1) as actor:
        for time in range(100):
            action = np.ones(4, int)
            next_obs, reward, terminated, truncated, info = env.step(action)
            actor.add(obs, action, reward, next_obs, terminated, extras=extras, info=info)
            obs, ends = next_obs, ends + (terminated | truncated).sum() * (time < 99)
    assert ends > 20
    assert contents(address).data["reward"].tolist() == [-2] * (400 - ends)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium's own, about the dtype
def test_a_last_observation_that_gymnasium_left_uncast_is_cast_like_the_rest(address, caplog):
    def in_float64():
        env = taped_cartpole()
        return gym.wrappers.TransformObservation(
            env, lambda obs: np.float64(obs) * (1 + 1e-12), None
        )

    env = gym.vector.SyncVectorEnv([in_float64] * 4, autoreset_mode=AutoresetMode.SAME_STEP)
    with ar.Actor(address, gamma=0.9, num_envs=4, autoreset="same_step") as actor:
        play(env, actor, 100)
    assert_as_taped(address, env)
    assert not caplog.text

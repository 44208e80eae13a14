"""Real environments whose true steps are noted, to compare with what an actor stores."""

import functools

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from reference import Step, assert_stored, transitions
from support import map_nest

MODES = {"next_step": "NextStep", "same_step": "SameStep", "disabled": "Disabled"}


class Tape(gym.Wrapper):
    """Notes an environment's true steps, below any autoreset."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        if self.steps and not self.steps[-1].terminated:
            self.steps[-1].truncated = True
        self._obs, info = self.env.reset(**options)
        return self._obs, info

    def step(self, action):
        result = self.env.step(action)
        self.steps.append(Step(self._obs, action, result[1], result[0], *result[2:4]))
        self._obs = result[0]
        return result


def nested_cartpole():
    env, box = gym.make("CartPole-v1", max_episode_steps=15), gym.spaces.Box(-9, 9, (2,))
    space = gym.spaces.Dict(pole=box, cart=gym.spaces.Tuple([box, gym.spaces.Discrete(2)]))
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"pole": obs[2:], "cart": (obs[:2], int(obs[0] > 0))}, space
    )


def stacked_pendulum():
    env = gym.make("Pendulum-v1", max_episode_steps=7)
    return gym.wrappers.FrameStackObservation(env, 4)


ENVS = {
    "cartpole": functools.partial(gym.make, "CartPole-v1", max_episode_steps=15),
    "nested": nested_cartpole,
    "stacked pendulum": stacked_pendulum,
    "blackjack": functools.partial(gym.make, "Blackjack-v1"),
    "frozen lake": functools.partial(gym.make, "FrozenLake-v1", max_episode_steps=4),
}


def vector_env(name, mode, kind=gym.vector.SyncVectorEnv, **options):
    makers = [lambda: Tape(ENVS[name]())] * 4
    env = kind(makers, autoreset_mode=AutoresetMode(MODES[mode]), **options)
    env.action_space.seed(0)
    return env


def play(env, actor, steps, is_disabled=False, says_so=True, with_info=True, seed=0):
    obs = env.reset(seed=seed)[0]
    for _ in range(steps):
        obs, action = map_nest(np.copy, obs), env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        extras, info = {"env": np.arange(env.num_envs)}, info if with_info else None
        actor.add(obs, action, reward, next_obs, terminated, truncated, extras=extras, info=info)
        obs, ended = next_obs, terminated | truncated
        if is_disabled and ended.any():
            if says_so:
                actor.end_episode(ended)
            obs = env.reset(options={"reset_mask": ended})[0]


def assert_as_taped(address, env):
    tapes = env.get_attr("steps")
    for number, steps in enumerate(tapes):
        for step in steps:
            step.extras = {"env": number}
    assert sum(step.terminated or step.truncated for steps in tapes for step in steps) > 8
    assert_stored(address, tapes, transitions, 3, 0.9)

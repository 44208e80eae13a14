"""Small environments and models, and what a buffer holds as rows that can be compared."""

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

BOX = spaces.Box(-1e6, 1e6, (3,), np.float32)
OBSERVATIONS = {
    "box": BOX,
    "float64": spaces.Box(-1e6, 1e6, (2, 2), np.float64),
    "discrete": spaces.Discrete(2),  # so an episode often starts from the last one's end
    "multi": spaces.MultiDiscrete([3, 4]),
    "image": spaces.Box(0, 255, (36, 36, 3), np.uint8),
    "dict": spaces.Dict({"a": BOX, "b": spaces.Discrete(5), "c": spaces.MultiBinary(3)}),
}
TORQUE = spaces.Box(-2, 2, (2,), np.float64)


class Noise(gym.Env):
    """Random observations and rewards. An episode terminates by chance, or is cut at 7 steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        reward, luck = self.np_random.normal(0, 5), self.np_random.random()
        return self._observe(), reward, luck < 0.12, self._steps == 7, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def noise(observations="box", actions=None, envs=1):
    actions = spaces.Discrete(3) if actions is None else actions
    return DummyVecEnv([lambda: Noise(OBSERVATIONS[observations], actions)] * envs)


def model_of(env, algorithm=sb3.DQN, **keywords):
    """It only collects, at random, unless `learning_starts` is given."""
    is_dict = isinstance(env.observation_space, spaces.Dict)
    keywords = {"learning_starts": 10**9, "buffer_size": 2000, "seed": 0} | keywords
    keywords |= {"policy_kwargs": {"net_arch": [8]}, "device": "cpu"}
    return algorithm("MultiInputPolicy" if is_dict else "MlpPolicy", env, **keywords)


def fields_of(samples):
    found = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {"": value}
        found |= {f"{name}.{key}": part for key, part in parts.items() if part is not None}
    return found


def distinct_rows(buffer, env=None, draws=6000, by="rewards."):
    """Each transition once, in order of a field in which all of them differ."""
    fields = fields_of(buffer.sample(draws, env))
    _, first = np.unique(fields[by].numpy(), axis=0, return_index=True)
    return {name: column[first] for name, column in fields.items()}


def assert_same_rows(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-6, atol=1e-6, msg=name)


def weights_of(model):
    return torch.cat([each.detach().reshape(-1) for each in model.policy.parameters()])


def discounts_of(buffer):
    """The distinct ones in its samples, or None if the model's gamma applies."""
    discounts = buffer.sample(500).discounts
    return None if discounts is None else np.unique(discounts.double().numpy().round(5)).tolist()

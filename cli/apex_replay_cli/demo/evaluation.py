"""Measures the greedy policy."""

import gymnasium as gym
import numpy as np

from apex_replay_cli.demo import network, settings


def greedy_returns(params: network.Params, episodes: int, seed: int) -> network.Array:
    """The return of each episode.

    Each has an environment to itself: taking the first ones to finish would favour short ones.
    """
    envs = gym.make_vec(settings.ENV_ID, episodes)
    obs, _ = envs.reset(seed=seed)
    returns, is_playing = np.zeros(episodes), np.ones(episodes, bool)
    while is_playing.any():
        actions = network.q_values(params, obs).argmax(axis=1)
        obs, reward, terminated, truncated, _ = envs.step(actions)
        returns += reward * is_playing
        is_playing &= ~(terminated | truncated)
    envs.close()
    return returns

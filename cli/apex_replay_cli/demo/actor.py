"""An actor process: plays epsilon-greedily with the latest params, and stores what happens."""

import itertools
import statistics
from collections import deque

import gymnasium as gym
import numpy as np

import apex_replay as ar
from apex_replay_cli import workers
from apex_replay_cli.demo import network, settings
from apex_replay_cli.demo.settings import Stream

_RECENT_EPISODES = 10


def act(address: str, seed: int, index: int) -> None:
    rng = np.random.default_rng(Stream.EXPLORATION.seed(seed, index))
    exploration_rate = settings.exploration_rate(index)
    env = gym.make(settings.ENV_ID)
    obs, _ = env.reset(seed=Stream.TRAINING_EPISODES.seed(seed, index))
    episode_return, returns = 0.0, deque[float](maxlen=_RECENT_EPISODES)
    allowed_steps = 0

    with ar.Actor(address, n_step=settings.N_STEP, gamma=settings.GAMMA) as actor:
        for step in itertools.count(1):
            # CartPole is so cheap that actors running freely would take the learner's processor.
            while published := (
                actor.wait_for_params() if step > allowed_steps else actor.poll_params()
            ):
                params, updates = published.data["network"], int(published.data["updates"])
                allowed_steps = settings.FIRST_STEPS + settings.STEPS_PER_UPDATE * updates

            q = network.q_values(params, obs)
            explores = rng.random() < exploration_rate
            action = int(rng.integers(settings.ACTIONS) if explores else q.argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            actor.add(obs, action, reward, next_obs, terminated, truncated, q_values=q)

            obs, episode_return = next_obs, episode_return + float(reward)
            if terminated or truncated:
                returns.append(episode_return)
                workers.report(steps=step, recent_return=statistics.fmean(returns))
                obs, episode_return = env.reset()[0], 0.0


if __name__ == "__main__":
    workers.work(act)

"""Stable-Baselines3 on its buffers and on ours: adapters.py CASE.

The cases are `speed [cpu]`, `memory`, `checkpoints [vectors|atari] [cpu]` and `returns [PLOT]`.
`cpu` counts processor time, for a busy machine.
Run it in the environment that `make test-adapters` sets up. PyTorch gets one thread.
"""

import copy
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import stable_baselines3 as sb3
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack

from apex_replay_adapters import sb3 as ours

gym.register_envs(ale_py)
torch.set_num_threads(1)

SEEDS, EVALUATIONS, ATARI_STEPS, TURNS = range(5), 10, 200_000, 101
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Each case's steps and turns. SB3's own Atari buffer takes 56 kB a step, in memory and on the disk.
CHECKPOINTS = {"vectors": (200_000, 11), "atari": (20_000, 3)}
BUFFERS = {"theirs": None, "ours": ours.ReplayBuffer}
HER_BUFFERS = {"theirs": sb3.HerReplayBuffer, "ours": ours.HerReplayBuffer}
# Those of RL Baselines3 Zoo for CartPole.
CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
# Each task's steps, and the ways in which it is learnt.
TASKS = {
    "DQN, CartPole": (40_000, ("theirs", "ours", "PrioritizedDQN")),
    "SAC, Pendulum": (5_000, ("theirs", "ours")),
    "DQN with HER, 10 bits": (10_000, ("theirs", "ours")),
}


def pool(processes):
    return ProcessPoolExecutor(
        processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    )


def speed(clock="wall"):
    """Default settings. The two take turns in one process, and go on from where they were."""
    now = CLOCKS[clock]
    for algorithm, env, steps in ((sb3.SAC, "Pendulum-v1", 20), (sb3.DQN, "CartPole-v1", 400)):
        models = {
            name: algorithm("MlpPolicy", env, replay_buffer_class=kind, seed=0).learn(15 * steps)
            for name, kind in BUFFERS.items()
        }
        rates = {name: [] for name in models}
        for turn in range(TURNS):
            for name in sorted(models, reverse=turn % 2):
                started = now()
                models[name].learn(steps, reset_num_timesteps=False)
                rates[name].append(steps / (now() - started))
        ratios = np.divide(rates["ours"], rates["theirs"])
        print(
            f"{algorithm.__name__}, {env}: {np.median(rates['ours']):,.0f} steps/s against "
            f"{np.median(rates['theirs']):,.0f}; ratio {np.median(ratios):.3f} "
            f"(quartiles {np.percentile(ratios, [25, 75]).round(2)})"
        )


def growth_bytes(name):
    """Of the whole process, from before its first step to after some updates on a full buffer."""
    env = VecFrameStack(make_atari_env("MsPacmanNoFrameskip-v4", seed=0), 4)
    options = {"buffer_size": ATARI_STEPS, "learning_starts": ATARI_STEPS - 400, "seed": 0}
    # The same network, on a buffer that is then dropped, makes PyTorch take its working memory.
    sb3.DQN("CnnPolicy", env, buffer_size=200).learn(200)
    model = sb3.DQN("CnnPolicy", env, replay_buffer_class=BUFFERS[name], **options)
    before = psutil.Process().memory_info().rss
    model.learn(ATARI_STEPS)
    return psutil.Process().memory_info().rss - before


def memory():
    with pool(2) as processes:
        theirs, own = processes.map(growth_bytes, BUFFERS)
    print(f"{own / 1e6:,.0f} MB against {theirs / 1e6:,.0f} MB: 1/{theirs / own:.0f}")


class Vectors(gym.Env):
    """Random values in the shapes of MuJoCo's HalfCheetah, with episodes of 1000 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (17,))
    action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self.np_random.standard_normal(17, np.float32), {}

    def step(self, action):
        self._steps += 1
        obs = self.np_random.standard_normal(17, np.float32)
        return obs, float(obs[0]), False, self._steps == 1000, {}


def filled_models(case, steps):
    """One for each buffer, which is full of the same steps."""
    if case == "atari":
        algorithm, policy = sb3.DQN, "CnnPolicy"
        env = VecFrameStack(make_atari_env("MsPacmanNoFrameskip-v4", seed=0), 4)
    else:
        algorithm, policy, env = sb3.SAC, "MlpPolicy", Vectors()
    models = {
        name: algorithm(policy, env, buffer_size=steps, replay_buffer_class=kind, seed=0)
        for name, kind in BUFFERS.items()
    }
    env, space = models["ours"].env, models["ours"].action_space
    obs = env.reset()
    for _ in range(steps):
        action = np.array([space.sample()])
        next_obs, reward, done, infos = env.step(action)
        last = infos[0]["terminal_observation"][None] if done[0] else next_obs
        for model in models.values():
            model.replay_buffer.add(obs, last, action, reward, done, infos)
        obs = next_obs
    return models


def checkpoints(*words):
    """A load counts until the first batch is drawn. The file is in the page cache."""
    now = CLOCKS["cpu" if "cpu" in words else "wall"]
    for case in [word for word in words if word != "cpu"] or CHECKPOINTS:
        steps, turns = CHECKPOINTS[case]
        models = filled_models(case, steps)
        times = {(call, name): [] for call in ("save", "load") for name in models}
        for turn in range(turns):
            for name in sorted(models, reverse=turn % 2):
                with tempfile.TemporaryDirectory() as folder:
                    model, path = models[name], Path(folder, "buffer.pkl")
                    started = now()
                    model.save_replay_buffer(path)
                    times["save", name].append(now() - started)
                    # Another model loads, so that each turn saves a buffer that `add` has filled.
                    loader = copy.copy(model)
                    started = now()
                    loader.load_replay_buffer(path)
                    loader.replay_buffer.sample(32)
                    times["load", name].append(now() - started)
                    del loader
        for call in ("save", "load"):
            own, theirs = (np.median(times[call, name]) for name in ("ours", "theirs"))
            print(
                f"{case}, {steps:,} steps, {call}: {own * 1e3:,.1f} ms against "
                f"{theirs * 1e3:,.1f} ms; ratio {own / theirs:.3f}"
            )


def model_for(task, way, seed):
    """With an environment to evaluate it in."""
    if "HER" in task:
        env, other = (Monitor(BitFlippingEnv(10, max_steps=10)) for _ in range(2))
        options = {"learning_rate": 1e-3, "train_freq": 2, "target_update_interval": 500}
        kind = HER_BUFFERS[way]
        return sb3.DQN(
            "MultiInputPolicy", env, replay_buffer_class=kind, seed=seed, **options
        ), other
    name = "Pendulum-v1" if "SAC" in task else "CartPole-v1"
    common = {"replay_buffer_class": BUFFERS.get(way), "seed": seed}
    if "SAC" in task:
        model = sb3.SAC("MlpPolicy", name, 1e-3, policy_kwargs={"net_arch": [64, 64]}, **common)
    else:
        algorithm = ours.PrioritizedDQN if way == "PrioritizedDQN" else sb3.DQN
        model = algorithm("MlpPolicy", name, **CARTPOLE, **common)
    return model, Monitor(gym.make(name))


def curve(task, way, seed):
    (model, env), steps, found = model_for(task, way, seed), TASKS[task][0], []
    env.reset(seed=1000 + seed)

    def evaluate(*_):
        if model.num_timesteps % (steps // EVALUATIONS) == 0:
            found.append(evaluate_policy(model, env, 50 if "HER" in task else 10)[0])
        return True

    model.learn(steps, evaluate)
    return found[:EVALUATIONS]


def returns(plot="adapters.png"):
    figure = Figure((12, 3.6), layout="constrained")
    with pool(os.cpu_count()) as processes:
        for axes, (task, (steps, ways)) in zip(figure.subplots(1, 3), TASKS.items(), strict=True):
            runs = {way: [processes.submit(curve, task, way, s) for s in SEEDS] for way in ways}
            for way, futures in runs.items():
                curves = np.array([future.result() for future in futures])
                at = np.arange(1, EVALUATIONS + 1) * steps / EVALUATIONS
                axes.plot(at, np.median(curves, 0), label=way)
                axes.fill_between(at, curves.min(0), curves.max(0), alpha=0.15)
                last = np.sort(curves[:, -3:].mean(1))
                print(f"{task}, {way}: {last[2]:.1f} ({last[0]:.1f} to {last[-1]:.1f})", flush=True)
            axes.set(title=task, xlabel="Steps", ylabel="Return")
            axes.legend()
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    cases = {"speed": speed, "memory": memory, "checkpoints": checkpoints, "returns": returns}
    cases[sys.argv[1]](*sys.argv[2:])

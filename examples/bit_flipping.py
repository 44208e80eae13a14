"""Bit flipping (Andrychowicz et al. 2017, "Hindsight Experience Replay"), in one process.

The state and the goal are n random bits each, and an action flips one bit of the state. A step pays
0 and ends the episode if it reaches the goal. Any other pays -1, and an episode has at most n. With
20 bits, random play almost never reaches a goal, so DQN has nothing to learn from. Hindsight gives
most rows of each batch a goal that their episode did reach. We train with it and without, and
measure the success rate: the fraction of new episodes that the greedy policy solves.

    python examples/bit_flipping.py --plot docs/bit_flipping.png    # needs ".[examples]"
"""

import os

# BLAS reads these when NumPy is imported. One thread is enough for matrices this small.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import copy

import numpy as np

import apex_replay as ar
from apex_replay_server import Local

SHARES = (0.8, 0.0)  # the chance that a row is relabelled
NUM_ENVS = 32  # each takes one step for each update
BATCH_SIZE = 256
HIDDEN_UNITS = 256
LEARNING_RATE = 3e-3
GAMMA = 0.9
EPSILON = 0.1
TARGET_EVERY = 50
EVALUATE_EVERY = 250
EVALUATION_EPISODES = 500

Observation = dict[str, np.ndarray]  # "achieved_goal" (the state) and "desired_goal": (rows, bits)


def is_reached(achieved: np.ndarray, desired: np.ndarray, info: object = None) -> np.ndarray:
    return (achieved == desired).all(axis=1)


def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: object = None) -> np.ndarray:
    return is_reached(achieved, desired) - 1.0


def reset(rows: int, bits: int, rng: np.random.Generator) -> Observation:
    return {name: rng.random((rows, bits)) < 0.5 for name in ("achieved_goal", "desired_goal")}


def flip(obs: Observation, action: np.ndarray) -> Observation:
    state = obs["achieved_goal"].copy()
    state[np.arange(len(state)), action] ^= True
    return {**obs, "achieved_goal": state}


class Network:
    """Q-values from the state and the goal, by one hidden ReLU layer, and Adam's state for it."""

    def __init__(self, bits: int, rng: np.random.Generator) -> None:
        self.params = []
        for inputs, outputs in (2 * bits, HIDDEN_UNITS), (HIDDEN_UNITS, bits):
            weights = rng.normal(0, 0.3 * inputs**-0.5, (inputs, outputs))
            self.params += [weights.astype(np.float32), np.zeros(outputs, np.float32)]
        self.moments = [np.zeros((2, *param.shape), np.float32) for param in self.params]
        self.updates = 0

    def layers(self, obs: Observation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        w1, b1, w2, b2 = self.params
        x = np.hstack([obs["achieved_goal"], obs["desired_goal"]], dtype=np.float32) * 2 - 1
        hidden = np.maximum(x @ w1 + b1, 0)
        return x, hidden, hidden @ w2 + b2

    def q(self, obs: Observation) -> np.ndarray:
        return self.layers(obs)[-1]

    def fit(self, obs: Observation, action: np.ndarray, target: np.ndarray) -> None:
        """One step of Adam on half the mean of (Q(obs, action) - target) ** 2."""
        x, hidden, q = self.layers(obs)
        rows, d_q = np.arange(len(q)), np.zeros_like(q)
        d_q[rows, action] = (q[rows, action] - target) / len(q)
        d_hidden = (d_q @ self.params[2].T) * (hidden > 0)
        gradients = x.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_q, d_q.sum(axis=0)
        self.updates += 1
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        for param, grad, (mean, square) in zip(self.params, gradients, self.moments, strict=True):
            mean += 0.1 * (grad - mean)
            square += 0.001 * (grad**2 - square)
            param -= rate * mean / (np.sqrt(square) + 1e-8)


def success_rate(network: Network, bits: int, rng: np.random.Generator) -> float:
    obs, solved = reset(EVALUATION_EPISODES, bits, rng), np.zeros(EVALUATION_EPISODES, bool)
    for _ in range(bits):
        obs = flip(obs, network.q(obs).argmax(axis=1))
        solved |= is_reached(obs["achieved_goal"], obs["desired_goal"])
    return solved.mean()


def train(bits: int, share: float, updates: int, seed: int) -> list[float]:
    """Returns the success rate after every EVALUATE_EVERY updates."""
    rng = np.random.default_rng(seed)
    network, curve = Network(bits, rng), []
    obs, steps = reset(NUM_ENVS, bits, rng), np.zeros(NUM_ENVS, int)
    window = ar.Hindsight(compute_reward, GAMMA, share=share, compute_terminated=is_reached)
    with (
        Local(sampler="uniform", capacity="100k", seed=seed) as replay,
        ar.StepActor(replay, num_envs=NUM_ENVS, autoreset="disabled") as actor,
        ar.Learner(replay, batch_size=BATCH_SIZE, window=window) as learner,
    ):
        for update in range(updates):
            greedy, random = network.q(obs).argmax(axis=1), rng.integers(bits, size=NUM_ENVS)
            action = np.where(rng.random(NUM_ENVS) < EPSILON, random, greedy)
            next_obs, steps = flip(obs, action), steps + 1
            goals = next_obs["achieved_goal"], next_obs["desired_goal"]
            terminated, truncated = is_reached(*goals), steps == bits
            actor.add(obs, action, compute_reward(*goals), next_obs, terminated, truncated)
            ended, fresh = terminated | truncated, reset(NUM_ENVS, bits, rng)
            obs = {name: np.where(ended[:, None], fresh[name], next_obs[name]) for name in fresh}
            steps[ended] = 0

            if update % TARGET_EVERY == 0:
                target_network = copy.deepcopy(network)
            batch = learner.sample()
            # No return is above 0, so a value that is can only be an error.
            value = np.minimum(target_network.q(batch.next_obs).max(axis=1), 0)
            network.fit(batch.obs, batch.action, batch.reward + batch.discount * value)
            if (update + 1) % EVALUATE_EVERY == 0:
                curve.append(success_rate(network, bits, rng))
    return curve


def experiment(bits: int, updates: int, seeds: int) -> dict[float, list[list[float]]]:
    """For each share, a curve for each seed."""
    results = {share: [] for share in SHARES}
    print(f"share seed  success rate, every {EVALUATE_EVERY} updates")
    for share, curves in results.items():
        for seed in range(seeds):
            curves.append(train(bits, share, updates, seed))
            print(f"{share:5} {seed:4} ", *(f"{rate:.3f}" for rate in curves[-1]), flush=True)
    return results


def plot(bits: int, results: dict[float, list[list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (share, curves), style in zip(results.items(), ("C0-", "C1--"), strict=True):
        updates = EVALUATE_EVERY * np.arange(1, len(curves[0]) + 1)
        lines = axes.plot(updates, np.transpose(curves), style)
        lines[0].set_label(f"share={share:g}")
    axes.set(xlabel=f"updates, with {NUM_ENVS} new steps each", ylabel="success rate")
    axes.set_title(f"Flipping {bits} bits: a line for each of {len(curves)} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--updates", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="where to save a plot")
    arguments = parser.parse_args()
    found = experiment(arguments.bits, arguments.updates, arguments.seeds)
    if arguments.plot:
        plot(arguments.bits, found, arguments.plot)

"""A small MuZero (Schrittwieser et al. 2020), with reanalyse and without, in one process.

A lock has a secret code of 24 digits. An episode starts at a random place in the code, and the
agent enters the digits from there on. A wrong digit ends the episode, and only the last digit pays
a reward. MuZero learns a model, searches in it, and stores each search's policy and value with the
step, as targets for training. Those targets go out of date as the model improves. Reanalyse
searches the stored steps again, and writes the results over the old ones. We measure how many of
the code's digits, counted from its end, the greedy policy knows.

To stay small, the search tries every pair of actions, where MuZero has a Monte Carlo tree search,
and the value target is the search's value alone, with no n-step return.

    python examples/muzero_reanalyse.py --plot docs/muzero_reanalyse.png    # needs ".[examples]"
"""

import os

# BLAS reads these when NumPy is imported. One thread is enough for matrices this small.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
from typing import NamedTuple

import numpy as np

import apex_replay as ar
from apex_replay_server import Local

DIGITS = 24
ACTIONS = 3
NUM_ENVS = 12
STEPS_PER_ROUND = 4  # of each environment
UPDATES_PER_ROUND = 30
BATCH_SIZE = 64
STATE_UNITS = 32
LEARNING_RATE = 5e-3
GAMMA = 0.95
UNROLL = 3  # the steps of the model that each row trains
SEARCH_DEPTH = 2
PRIOR = 0.5  # how much of the model's own policy the search keeps
TEMPERATURE = 0.2
EVALUATE_EVERY = 4  # rounds


class Variant(NamedTuple):
    label: str
    reanalyse: bool
    capacity: int


VARIANTS = (
    Variant("reanalyse", reanalyse=True, capacity=100_000),
    Variant("none", reanalyse=False, capacity=100_000),
    # The other way to have fresh targets is to forget old steps.
    Variant("none, small table", reanalyse=False, capacity=500),
)


def one_hot(values: np.ndarray, size: int) -> np.ndarray:
    return np.eye(size, dtype=np.float32)[values]


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class Locks:
    """NUM_ENVS locks with one code. An observation is the place in the code, one-hot."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.code = rng.integers(ACTIONS, size=DIGITS)
        self.place = rng.integers(DIGITS, size=NUM_ENVS)

    def observe(self) -> np.ndarray:
        return one_hot(self.place, DIGITS + 1)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the reward, next_obs and terminated, and then resets the locks that ended."""
        is_right = action == self.code[self.place]
        self.place = self.place + is_right
        is_open = self.place == DIGITS
        terminated = is_open | ~is_right
        next_obs = self.observe()
        self.place[terminated] = self.rng.integers(DIGITS, size=terminated.sum())
        return is_open.astype(np.float32), next_obs, terminated


class Layer:
    """A linear layer, which adds up its gradients and then takes a step of Adam."""

    def __init__(self, inputs: int, outputs: int, scale: float, rng: np.random.Generator) -> None:
        weights = rng.normal(0, scale * inputs**-0.5, (inputs + 1, outputs))  # the last is a bias
        self.weights = weights.astype(np.float32)
        self.gradient, self.mean, self.square = np.zeros((3, *weights.shape), np.float32)
        self.updates = 0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[:-1] + self.weights[-1]

    def backward(self, x: np.ndarray, d_output: np.ndarray) -> np.ndarray:
        self.gradient[:-1] += x.T @ d_output
        self.gradient[-1] += d_output.sum(axis=0)
        return d_output @ self.weights[:-1].T

    def descend(self) -> None:
        self.updates += 1
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        self.mean += 0.1 * (self.gradient - self.mean)
        self.square += 0.001 * (self.gradient**2 - self.square)
        self.weights -= rate * self.mean / (np.sqrt(self.square) + 1e-8)
        self.gradient[:] = 0


class Model:
    """MuZero's three functions, of one layer each."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.representation = Layer(DIGITS + 1, STATE_UNITS, 2.0, rng)
        self.dynamics = Layer(STATE_UNITS, ACTIONS * STATE_UNITS, 1.0, rng)  # a state per action
        # The reward that led to a state, the state's value, and the logits of its policy.
        self.prediction = Layer(STATE_UNITS, 2 + ACTIONS, 0.1, rng)

    def search(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        """A policy and a value that are better than the model's own, from looking ahead."""
        policy, value = self._look_ahead(np.maximum(self.representation(obs), 0), SEARCH_DEPTH)
        return {"policy": policy, "value": value}

    def _look_ahead(self, state: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        children = np.maximum(self.dynamics(state), 0).reshape(-1, STATE_UNITS)
        reward, value = self.prediction(children).T[:2]
        if depth > 1:
            _, value = self._look_ahead(children, depth - 1)
        q = (reward + GAMMA * value).reshape(-1, ACTIONS)
        policy = softmax(PRIOR * self.prediction(state)[:, 2:] + q / TEMPERATURE)
        return policy, q.max(axis=1)

    def fit(self, batch: ar.Batch, rng: np.random.Generator) -> None:
        """Unrolls the model from each row's first observation, and fits it to the targets."""
        value = batch.extras["value"]
        policy = batch.extras["policy"]
        # Past an episode's end, the padding's zeros are the right rewards and values for any
        # action. Past the newest step of an episode that goes on, nothing is known.
        is_known = batch.mask | batch.terminated.any(axis=1, keepdims=True)
        action = np.where(batch.mask, batch.action, rng.integers(ACTIONS, size=batch.mask.shape))
        states = [np.maximum(self.representation(batch.obs[:, 0]), 0)]
        for k in range(UNROLL):
            children = np.maximum(self.dynamics(states[k]), 0).reshape(BATCH_SIZE, ACTIONS, -1)
            states.append(children[np.arange(BATCH_SIZE), action[:, k]])
        d_state = 0.0
        for k in reversed(range(UNROLL + 1)):
            predicted = self.prediction(states[k])
            errors = np.zeros_like(predicted)
            if k:
                errors[:, 0] = (predicted[:, 0] - batch.reward[:, k - 1]) * is_known[:, k - 1]
            errors[:, 1] = (predicted[:, 1] - value[:, k]) * is_known[:, k]
            errors[:, 2:] = (softmax(predicted[:, 2:]) - policy[:, k]) * batch.mask[:, k, None]
            d_state = d_state + self.prediction.backward(states[k], errors / BATCH_SIZE)
            d_state *= states[k] > 0
            if k:
                d_children = one_hot(action[:, k - 1], ACTIONS)[:, :, None] * d_state[:, None]
                d_state = self.dynamics.backward(states[k - 1], d_children.reshape(BATCH_SIZE, -1))
        self.representation.backward(batch.obs[:, 0], d_state)
        for layer in self.representation, self.dynamics, self.prediction:
            layer.descend()


def play(model: Model, locks: Locks, actor: ar.StepActor, rng: np.random.Generator) -> None:
    for _ in range(STEPS_PER_ROUND):
        obs = locks.observe()
        targets = model.search(obs)
        action = rng.multinomial(1, targets["policy"] * (1 - 1e-6)).argmax(axis=1)
        reward, next_obs, terminated = locks.step(action)
        actor.add(obs, action, reward, next_obs, terminated, extras=targets)
        actor.end_episode(terminated)  # a reset may give the same observation again


def reanalyse(model: Model, client: ar.Client) -> None:
    """Replaces every step's targets. With a service, other processes could do this all the time."""
    for steps in client.scan(page=256, fields=["obs"]):
        client.write(steps.key, {"extras": model.search(steps.data["obs"])})


def known_digits(model: Model, code: np.ndarray) -> int:
    greedy = model.search(one_hot(np.arange(DIGITS), DIGITS + 1))["policy"].argmax(axis=1)
    return int(np.cumprod((greedy == code)[::-1]).sum())


def train(variant: Variant, rounds: int, seed: int) -> list[float]:
    """Returns the known digits after every EVALUATE_EVERY rounds."""
    rng = np.random.default_rng(seed)
    model = Model(rng)
    locks = Locks(rng)
    curve = []
    size = {"capacity": variant.capacity, "hard_capacity": variant.capacity}
    window = ar.Sequence(UNROLL + 1, at={"obs": [0]})  # the model needs no later frame
    with (
        Local(sampler="uniform", writable=["extras"], seed=seed, **size) as replay,
        ar.StepActor(replay, num_envs=NUM_ENVS, autoreset="disabled") as actor,
        ar.Learner(replay, batch_size=BATCH_SIZE, window=window) as learner,
        ar.Client(replay) as client,
    ):
        for number in range(1, rounds + 1):
            play(model, locks, actor, rng)
            if variant.reanalyse:
                reanalyse(model, client)
            for _ in range(UPDATES_PER_ROUND):
                model.fit(learner.sample(), rng)
            if number % EVALUATE_EVERY == 0:
                curve.append(known_digits(model, locks.code))
    return curve


def experiment(rounds: int, seeds: range) -> dict[str, list[list[float]]]:
    """For each variant, a curve for each seed."""
    results = {variant.label: [] for variant in VARIANTS}
    print(f"{'variant':18} seed  digits known, every {EVALUATE_EVERY} rounds")
    for variant in VARIANTS:
        for seed in seeds:
            curve = train(variant, rounds, seed)
            results[variant.label].append(curve)
            print(f"{variant.label:18} {seed:4} ", *(f"{known:2}" for known in curve), flush=True)
    return results


def plot(results: dict[str, list[list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (label, curves), style in zip(results.items(), ("C0-", "C1--", "C2:"), strict=True):
        steps = EVALUATE_EVERY * STEPS_PER_ROUND * NUM_ENVS * np.arange(1, len(curves[0]) + 1)
        axes.plot(steps, np.transpose(curves), style)[0].set_label(label)
    axes.set(xlabel="environment steps", ylabel=f"digits known, of {DIGITS}")
    axes.set_title(f"MuZero on a lock: a line for each of {len(curves)} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="where to save a plot")
    arguments = parser.parse_args()
    found = experiment(arguments.rounds, range(arguments.seeds))
    if arguments.plot:
        plot(found, arguments.plot)

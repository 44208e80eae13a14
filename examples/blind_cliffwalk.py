"""Blind Cliffwalk (Schaul et al. 2016, "Prioritized Experience Replay"), through the service.

A chain of n states has two actions in each. The wrong one ends the episode with no reward, the
right one advances, and the last right one pays 1. The memory holds all 2^n action sequences played
out, so one of its 2^(n+1) - 2 transitions has a reward. Tabular Q-learning replays one transition
at a time, and we count updates until the mean squared error of Q is under 1e-3.

    python examples/blind_cliffwalk.py --plot docs/blind_cliffwalk.png    # needs ".[examples]"
"""

import argparse
import itertools

import numpy as np

import apex_replay as ar
from apex_replay_server import Server

SAMPLERS = ("uniform", "proportional", "rank")
STEP_SIZE = 1 / 4
GOAL_ERROR = 1e-3


def fill(address: str, table: str, n: int, rng: np.random.Generator) -> None:
    """Plays every action sequence, in random order. The right action in state s is s % 2."""
    with ar.Actor(address, table=table, n_step=1, gamma=1 - 1 / n) as actor:
        for sequence in rng.permutation(2**n).tolist():
            for state in range(n):
                action = sequence >> state & 1
                is_right, is_last = action == state % 2, state == n - 1
                has_ended = is_last or not is_right
                actor.add(state, action, is_right and is_last, (state + 1) % n, has_ended)
                if has_ended:
                    break


def updates_to_learn(address: str, table: str, n: int, rng: np.random.Generator) -> int:
    states = np.arange(n)
    true_q = np.zeros((n, 2))
    true_q[states, states % 2] = (1 - 1 / n) ** (n - 1 - states)
    q, updates = rng.normal(0, 0.1, (n, 2)), 0
    # Uniform draws do not depend on the errors, so they can come many at a time.
    batch_size = 1024 if table == "uniform" else 1
    options = {"batch_size": batch_size, "stratified": False, "prefetch": 0}
    with ar.Learner(address, table=table, **options) as learner:
        while True:
            batch = learner.sample()
            columns = (batch.obs, batch.action, batch.reward, batch.discount, batch.next_obs)
            errors = []
            for state, action, reward, discount, next_state in zip(*columns, strict=True):
                errors.append(reward + discount * q[next_state].max() - q[state, action])
                q[state, action] += STEP_SIZE * errors[-1]
                updates += 1
                if np.mean((q - true_q) ** 2) < GOAL_ERROR:
                    return updates
            learner.update(batch, errors)


def experiment(lengths: list[int], seeds: int) -> dict[str, np.ndarray]:
    """For each sampler, the updates needed: (lengths, seeds)."""
    tables = {name: {"sampler": name} for name in SAMPLERS}
    results = {name: np.zeros((len(lengths), seeds), int) for name in SAMPLERS}
    print(f"{'n':>3}{'transitions':>13}" + "".join(f"{name:>14}" for name in SAMPLERS))
    with Server(port=0, seed=0, alpha=1, epsilon=1e-4, tables=tables) as server:
        for row, n in enumerate(lengths):
            for name, seed in itertools.product(SAMPLERS, range(seeds)):
                rng = np.random.default_rng(seed)
                with ar.Client(server.address, table=name) as client:
                    client.clear()
                    fill(server.address, name, n, rng)
                    size = client.info().size
                results[name][row, seed] = updates_to_learn(server.address, name, n, rng)
            medians = "".join(f"{np.median(results[name][row]):14,.0f}" for name in SAMPLERS)
            print(f"{n:3}{size:13,}{medians}", flush=True)
    return results


def plot(lengths: list[int], results: dict[str, np.ndarray], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes, sizes = figure.subplots(), [2 ** (n + 1) - 2 for n in lengths]
    for (name, updates), marker in zip(results.items(), "os^", strict=True):
        axes.loglog(sizes, np.median(updates, axis=1), marker=marker, label=name)
        axes.fill_between(sizes, updates.min(axis=1), updates.max(axis=1), alpha=0.15)
    axes.set(xlabel="transitions in the memory", ylabel="updates to learn the values")
    axes.set_title(f"Blind Cliffwalk: median and range of {updates.shape[1]} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=int, nargs="+", default=[2, 4, 6, 8, 10])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", metavar="FILE", help="where to save a plot")
    arguments = parser.parse_args()
    found = experiment(arguments.states, arguments.seeds)
    if arguments.plot:
        plot(arguments.states, found, arguments.plot)

"""How deleting steps and drawing windows depend on the size of the table and of an episode.

The figures are processor time on a Local, which holds streams that never end.
"""

import time

import numpy as np

import apex_replay as ar
from apex_replay_server import Local

STREAMS, BATCH_SIZE = 100, 256
WINDOWS = {
    "NStep(3)": ar.NStep(3),
    "Sequence(16), whole": ar.Sequence(16, whole=True),
    **{
        f"Hindsight, {strategy}": ar.Hindsight(lambda goal, *_: goal[:, 0], strategy=strategy)
        for strategy in ("future", "episode")
    },
}


def fill(client, steps, run_steps):
    """Each insert has so many steps of every stream. Returns the keys."""
    rng, count = np.random.default_rng(0), STREAMS * run_steps
    obs = {name: np.zeros((count, 2), np.float32) for name in ("achieved_goal", "desired_goal")}
    data = {name: np.zeros(count, bool) for name in ("terminated", "truncated")}
    data |= {"obs": obs, "next_obs": obs, "action": np.zeros(count), "reward": np.zeros(count)}
    streams = np.arange(STREAMS).repeat(run_steps)
    return np.concatenate(
        [
            client.insert(data | {"version": rng.integers(10, size=count)}, episode=streams)
            for _ in range(steps // count)
        ]
    )


def costs_ms(call, arguments):
    costs = []
    for argument in arguments:
        started = time.process_time()
        call(argument)
        costs.append(1e3 * (time.process_time() - started))
    return costs


def measure(steps, run_steps):
    with Local(capacity=steps, seed=0) as replay, ar.Client(replay) as client:
        keys = np.random.default_rng(0).permutation(fill(client, steps, run_steps))
        for name, window in WINDOWS.items():
            costs = costs_ms(lambda own: client.sample(BATCH_SIZE, window=own), [window] * 51)
            yield f"{name}: the first batch", costs[0]
            yield f"{name}: a later one", np.median(costs)
        costs = costs_ms(client.delete, keys[:200, None])
        yield "delete 1 step: mean", np.mean(costs)
        yield "delete 1 step: longest", max(costs)
        yield "delete 100 steps", np.mean(costs_ms(client.delete, keys[200:1200].reshape(-1, 100)))
        # The second passes the share of holes at which the table is compacted.
        tenth, more = costs_ms(lambda below: client.expire("version", below), [1, 3])
        yield "expire a tenth, for each 100k steps", tenth / steps * 1e5
        yield "expire and compact, for each 100k steps", more / steps * 1e5


if __name__ == "__main__":
    for run_steps in (1, 100):
        print(f"{f'Runs of {run_steps}, in ms':<42}{'200k steps':>12}{'2M steps':>12}")
        small, large = (dict(measure(steps, run_steps)) for steps in (200_000, 2_000_000))
        for name in small:
            print(f"  {name:<40}{small[name]:12.2f}{large[name]:12.2f}")

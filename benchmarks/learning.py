"""Learning curves of examples/apex_dqn.py on Acrobot: learning.py [SEEDS] [PLOT.png].

Each seed runs with priorities, without them, and with priorities while one of the two shards is
killed three times. It needs PyTorch, and the extras `demo` and `examples`.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from matplotlib.figure import Figure

EXAMPLE = Path(__file__).parent.parent / "examples/apex_dqn.py"
KILLS_AT, GOOD_RETURN, LAST = (500, 1000, 1500), -100, 4
FIRST_SEED = 100  # the example's settings were chosen on lower ones
WAYS = {
    "prioritized": ("proportional", ()),
    "uniform": ("uniform", ()),
    "prioritized, with kills": ("proportional", KILLS_AT),
}


def shards_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "apex_replay_server.rpc.main" in child.cmdline()[-1]]


def run(sampler, kills_at, seed):
    """A row for each evaluation: updates, steps, return, seconds."""
    rows, started = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        flags = f"--sampler {sampler} --seed {seed} --shards 2".split()
        command = [sys.executable, EXAMPLE, *flags, "--run-dir", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            for line in process.stdout:
                rows.append([*map(float, line.split()[1::2]), time.monotonic() - started])
                if rows[-1][0] in kills_at:
                    # The oldest, so that each shard has its turn.
                    min(shards_of(process), key=psutil.Process.create_time).kill()
        log.seek(0)
        restarts = len(re.findall("restarting it", logged := log.read()))
        if process.returncode or restarts != len(kills_at):
            sys.exit(f"status {process.returncode}, {restarts} restarts:\n{logged}")
    return np.array(rows)


def report(name, runs):
    updates, returns = runs[0, :, 0], runs[..., 2]
    first = [min(updates[own >= GOOD_RETURN], default=np.inf) for own in returns]
    print(f"{name}: first at {GOOD_RETURN} after {np.sort(first)} updates;", end=" ")
    print(f"mean of the last {LAST} evaluations {np.sort(returns[:, -LAST:].mean(1)).round()};")
    print(f"  median {np.median(runs[:, -1, 1]):,.0f} steps, {np.median(runs[:, -1, 3]):.0f} s")


def plot(results, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, runs) in zip(panels, results.items(), strict=True):
        updates, returns = runs[0, :, 0], runs[..., 2]
        axes.plot(updates, returns.T, color="C0", alpha=0.3, linewidth=1)
        axes.plot(updates, np.median(returns, axis=0), color="C0", linewidth=2.5)
        for at in WAYS[name][1]:
            axes.axvline(at, color="C3", linestyle=":")
        axes.set(title=name, xlabel="updates")
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("greedy return, mean of 10 episodes")
    figure.suptitle(f"Acrobot: {len(returns)} seeds and their median. Dotted: a shard is killed.")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    seeds, results = int(sys.argv[1]) if sys.argv[1:] else 5, {}
    for name, way in WAYS.items():
        results[name] = np.array(
            [run(*way, seed) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]
        )
        report(name, results[name])
    if sys.argv[2:]:
        plot(results, sys.argv[2])

"""The bytes and the time that rows take on a Local, inserted one at a time and together."""

import tempfile
import time

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import record
from apex_replay_server import Local

ROWS = 4000


def rows_of(tape, streams, are_steps):
    """From several places in the tape in turn, as environments that step together give them."""
    steps = [step for episode in tape.episodes() for step in episode]
    names = np.arange(ROWS) % streams
    chosen = [steps[at] for at in names * (len(steps) // streams) + np.arange(ROWS) // streams]
    obs, action, reward, next_obs, *_ = map(np.array, zip(*chosen, strict=True))
    data = {"obs": obs, "action": action, "reward": reward}
    return data if are_steps else data | {"next_obs": next_obs}, names


def measure(data, names, parts, are_steps):
    """For each row: its bytes in memory and in the log, and microseconds. And the longest call."""
    times_s = []
    with tempfile.TemporaryDirectory() as folder, Local(data_dir=folder) as replay:
        client = ar.Client(replay)
        for part in parts:
            own, started = {name: rows[part] for name, rows in data.items()}, time.thread_time()
            client.insert(own, episode=names[part] if are_steps else None)
            times_s.append(time.thread_time() - started)
        info = client.info()
        client.close()
    return info.size_bytes / ROWS, info.disk_bytes / ROWS, 1e6 * sum(times_s) / ROWS, max(times_s)


def main():
    print("| Rows | Streams | Together | Singly | Ratio | Log, singly | An insert | The longest |")
    print("|---|---|---|---|---|---|---|---|")
    for workload in ("tiny", "vector", "atari"):
        tape = record(workload)
        for are_steps, streams in (False, 1), (False, 8), (True, 1), (True, 8):
            data, names = rows_of(tape, streams, are_steps)
            by_stream = [np.flatnonzero(names == name) for name in range(streams)]
            together = measure(data, names, by_stream, are_steps)[0]
            singly, logged, us, most_s = measure(data, names, np.arange(ROWS)[:, None], are_steps)
            print(
                f"| {workload} {'steps' if are_steps else 'transitions'} | {streams} "
                f"| {together:,.0f} B | {singly:,.0f} B | {singly / together:.2f} "
                f"| {logged:,.0f} B | {us:.0f} µs | {1e3 * most_s:.1f} ms |"
            )


if __name__ == "__main__":
    main()

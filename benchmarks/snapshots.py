"""How long snapshots take beside the disk's own speed, and how long a learner waits for one."""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import WORKLOADS, record
from apex_replay_server import Local, Server, parse_count

CHUNK = os.urandom(1 << 20)
# In a process of its own, so that the learner does not wait for this one's interpreter.
TAKE_SNAPSHOTS = """
import sys, apex_replay as ar
with ar.Client(sys.argv[1]) as client:
    client.tables()
    print(flush=True)
    sys.stdin.readline()
    for _ in range(2):
        client.snapshot(sys.argv[2], force=True)
"""


def timed(call, *arguments, **keywords):
    started = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - started


def add(replay, steps, count):
    with ar.StepActor(replay) as actor:
        for step in itertools.islice(steps, count):
            actor.add(*step)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def write(path, size_bytes):
    with open(path, "wb", buffering=0) as file:
        for _ in range(0, size_bytes, len(CHUNK)):
            file.write(CHUNK)
        os.fsync(file.fileno())


def read(folder):
    """Into memory that holds it all, as a restore must."""
    return [path.read_bytes() for path in folder.iterdir()]


def forget(folder):
    """Takes the files out of the page cache, as they would be on another node."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_turn(replay, steps, count, root):
    """The seconds that each thing took."""
    folder = root / "snapshot"
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    with ar.Client(replay) as client:
        took = {"first": timed(client.snapshot, folder)}
        took["write"] = timed(write, root / "plain", size_of(folder))
        (root / "plain").unlink()
        add(replay, steps, count // 100)
        for keys in np.array_split(client.sample(1024).key, 4):
            client.update(keys, np.random.default_rng(0).random(len(keys)))
        os.sync()
        took["second"] = timed(client.snapshot, folder, force=True)
    forget(folder)
    took["read"] = timed(read, folder)
    forget(folder)
    started = time.perf_counter()
    with Local(restore=folder):
        took["restore"] = time.perf_counter() - started
    return took


def longest_waits(root):
    """Of a learner that draws nothing ahead: during two snapshots, and for as long without one."""
    with Server(port=0, restore=root / "snapshot") as server:
        command = [sys.executable, "-c", TAKE_SNAPSHOTS, server.address, root / "of-service"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with ar.Client(server.address) as client, subprocess.Popen(command, **pipes) as other:
            client.sample(32)
            other.stdout.readline()
            other.stdin.close()
            during = []
            while other.poll() is None:
                during.append(timed(client.sample, 32))
            if other.returncode:
                raise SystemExit("the snapshots of the service failed")
            return max(during), max(timed(client.sample, 32) for _ in during)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=parse_count, default="1M")
    parser.add_argument("--workload", choices=WORKLOADS, default="atari")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    options = parser.parse_args()

    episodes = record(options.workload).episodes()
    steps = itertools.cycle(itertools.chain.from_iterable(episodes))
    count = options.steps
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        root = Path(name)
        with Local(capacity=count, hard_capacity=count) as replay:
            add(replay, steps, count)
            turns = [one_turn(replay, steps, count, root) for _ in range(options.turns)]
        size_bytes = size_of(root / "snapshot")
        during_s, without_s = longest_waits(root)

    print(f"{count:,} {options.workload} steps, {size_bytes / 1e6:,.0f} MB\n")
    print("| Case | Takes | Beside | Which takes | Ratio | Goal |")
    print("|---|---|---|---|---|---|")
    for case, own, beside, other, goal in [
        ("A snapshot", "first", "writing and syncing its bytes", "write", 1.5),
        ("A second one, after 1% more steps", "second", "the first", "first", 0.1),
        ("A restore", "restore", "reading its bytes", "read", 2),
    ]:
        own_s, other_s = (statistics.median(turn[key] for turn in turns) for key in (own, other))
        print(
            f"| {case} | {own_s:.3f} s | {beside} | {other_s:.3f} s "
            f"| {own_s / other_s:.2f} | {goal} |"
        )
    print(
        f"| A learner's longest wait | {1e3 * during_s:.0f} ms | with no snapshot "
        f"| {1e3 * without_s:.0f} ms | | 50 ms |"
    )


if __name__ == "__main__":
    main()

"""What a data directory costs: inserts, waits during saves, and a restart: data_dir.py [FOLDER]."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import apex_replay as ar
from apex_replay_cli.loadtest import workloads
from apex_replay_server import Server
from common import play, spread_ms

ITEMS = 2_000_000


def scratch():
    return tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None)


def insert_rate(workload, data_dir):
    with Server(port=0, capacity="100k", data_dir=data_dir) as server:
        command = [sys.executable, "-m", "apex_replay_cli", "loadtest", server.address, "--json"]
        command += f"--workload {workload} --actors 2 --learners 0 --seconds 5 --items 10k".split()
        output = subprocess.run(command, capture_output=True, check=True).stdout
    return json.loads(output)["inserted_per_s"]


def bulk_rate(_, data_dir):
    """A client that sends faster than any actor can."""
    data = {"obs": np.random.default_rng(0).standard_normal((20_000, 376), np.float32)}
    server = Server(port=0, capacity="100k", data_dir=data_dir)
    with server, ar.Client(server.address) as client:
        started = time.perf_counter()
        while (seconds := time.perf_counter() - started) < 5:
            client.insert(data)
        return client.info().inserted / seconds


def inserts():
    for name, rate in [*((each, insert_rate) for each in workloads.WORKLOADS), ("bulk", bulk_rate)]:
        pairs = []
        for _ in range(3):
            with scratch() as folder:
                pairs.append((rate(name, None), rate(name, folder)))
        ratios = sorted(on_disk / in_memory for in_memory, on_disk in pairs)
        on_disk = statistics.median(pair[1] for pair in pairs)
        print(f"{name}: {on_disk:,.0f} inserts/s, {ratios[1]:.0%} of memory only", end=" ")
        print(f"({ratios[0]:.0%} to {ratios[2]:.0%})")


def waits(address, seconds=20):
    """Of calls that insert, sample and update in turn, and so give every save work to do."""
    rng, found = np.random.default_rng(0), []
    with ar.Client(address) as client:
        keys, started = client.sample(4096).key, time.perf_counter()
        item, all_keys = client.get(keys[:4]), keys.min() + 256 * np.arange(ITEMS * 9 // 10)
        calls = (
            lambda: client.insert(item),
            lambda: client.sample(8),
            lambda: client.update(rng.choice(all_keys, 4096), rng.random(4096)),
        )
        while time.perf_counter() < started + seconds:
            for call in calls:
                called_at = time.perf_counter()
                call()
                found.append(time.perf_counter() - called_at)
    return f"{len(found):,} calls, {spread_ms(found)}"


def peak_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def uncached(folder):
    """The tables' files, which are taken out of the page cache."""
    paths = list(Path(folder).rglob("*-*/*-*/*"))
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return paths


def saves_and_restart():
    # No trims, whose own pauses are measured elsewhere.
    options = {"port": 0, "capacity": ITEMS, "trim_every": 0}
    with scratch() as folder:
        with Server(data_dir=folder, **options) as server:
            play(server.address, workloads.record("atari"), ITEMS)
            print("waits while saving:", waits(server.address))
            (shard,) = psutil.Process().children()
            resident = shard.memory_info().rss
            shard.send_signal(signal.SIGKILL)
        paths = uncached(folder)
        started = time.perf_counter()
        size_bytes = sum(len(path.read_bytes()) for path in paths)
        print(
            f"reading the files, {size_bytes / 1e6:,.0f} MB: {time.perf_counter() - started:.1f} s"
        )
        uncached(folder)
        started = time.perf_counter()
        with Server(data_dir=folder, **options) as server, ar.Client(server.address) as client:
            client.sample(512)
            seconds, info = time.perf_counter() - started, client.info()
            peak = peak_bytes(psutil.Process().children()[0].pid)
        print(f"restart: {info.size:,} items served after {seconds:.1f} s", end=", ")
        print(f"peak memory {peak / 1e6:,.0f} MB, {resident / 1e6:,.0f} MB before")


if __name__ == "__main__":
    saves_and_restart()
    inserts()

"""Memory, disk and latency of a service under steady load, by the minute: soak.py [MINUTES].

Two shards hold 200k Atari items in a data directory. Two actors add 6,000 steps a second between
them, and a learner asks for 20 batches of 512 a second, checks every byte, and updates.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import Checker, Tape, record
from apex_replay_server import Server
from apex_replay_server.storage.directory import size_bytes
from common import paced


def act(address, folder):
    steps = itertools.cycle(itertools.chain(*Tape.load(folder).episodes()))
    with ar.Actor(address) as actor:
        for step, _ in zip(steps, paced(3000), strict=False):
            actor.add(*step, priority=1.0)
            actor.poll_params()


def watch(address, folder, minutes):
    checker, rng, ticks = Checker(Tape.load(folder)), np.random.default_rng(0), paced(20)
    print("minute  inserted  memory MB    disk MB  p50 ms  p99 ms  wrong")
    with ar.Learner(address, prefetch=0) as learner, ar.Client(address) as client:
        for minute in range(1, minutes + 1):
            waits_ms, memory, disk, wrong = [], [], [], 0
            for count in range(1200):
                next(ticks)
                asked_at = time.perf_counter()
                batch = learner.sample()
                waits_ms.append(1e3 * (time.perf_counter() - asked_at))
                wrong += checker.wrong_items(batch)
                learner.update(batch, rng.standard_normal(512))
                if count % 20 == 0:
                    learner.publish(rng.random(500_000))
                    memory.append(sum(shard.resident_bytes for shard in client.info().shards))
                    disk.append(sum(map(size_bytes, folder.glob("data/shard-*"))))
            spans = "".join(f"{min(v) / 1e6:6.0f}-{max(v) / 1e6:<4.0f}" for v in (memory, disk))
            p50, p99 = np.percentile(waits_ms, [50, 99])
            print(f"{minute:6} {client.info().inserted:9,}{spans}{p50:7.1f} {p99:7.1f} {wrong:6}")


def main(minutes):
    with tempfile.TemporaryDirectory() as name:
        record("atari").save(folder := Path(name))
        with Server(port=0, shards=2, capacity="200k", data_dir=folder / "data") as server:
            spawn = multiprocessing.get_context("spawn")
            actors = [spawn.Process(target=act, args=(server.address, folder)) for _ in range(2)]
            try:
                for actor in actors:
                    actor.start()
                watch(server.address, folder, minutes)
            finally:
                for actor in actors:
                    actor.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)

"""The Ape-X paper's whole load on one shard, with its generators: paper_load.py [MINUTES].

360 Actors, each with a connection, add 12,500 Atari steps a second to a full table of 2M.
A learner asks for 19 batches of 512 a second, updates each, and checks every fiftieth.
"""

import contextlib
import itertools
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import apex_replay as ar
from apex_replay_cli.loadtest.workloads import Checker, Tape, record
from apex_replay_server import Server
from common import paced, play, spread_ms

ITEMS, ACTORS, STEPS_PER_S, BATCHES_PER_S, PROCESSES = 2_000_000, 360, 12_500, 19, 2


def act(address, folder, ready, added):
    tape, rng = Tape.load(folder), np.random.default_rng()
    play(address, tape, ITEMS // PROCESSES)
    steps, count = list(itertools.chain(*tape.episodes())), ACTORS // PROCESSES
    actors, places = [ar.Actor(address) for _ in range(count)], [0] * count
    for number, actor in enumerate(actors):  # each is somewhere else on the tape, and in its block
        first = int(rng.integers(len(steps) - 128))
        places[number] = first + int(rng.integers(1, 128))
        for step in steps[first : places[number]]:
            actor.add(*step, q_values=1.0)
    ready.wait()
    for number, _ in zip(itertools.cycle(range(count)), paced(STEPS_PER_S / PROCESSES)):
        actors[number].add(*steps[places[number] % len(steps)], q_values=1.0)
        places[number] += 1
        added.value += 1


def learn(address, checker, seconds, added):
    rng, waits_s, resident, wrong = np.random.default_rng(0), [], [], 0
    with ar.Learner(address) as learner, ar.Client(address) as client:
        learner.sample()
        before, started, _ = client.info(), time.monotonic(), psutil.cpu_percent()
        steps = -sum(own.value for own in added)
        for count, _ in zip(range(seconds * BATCHES_PER_S), paced(BATCHES_PER_S), strict=False):
            asked_at = time.perf_counter()
            batch = learner.sample()
            waits_s.append(time.perf_counter() - asked_at)
            learner.update(batch, rng.standard_normal(512))
            if count % 50 == 0:
                wrong += checker.wrong_items(batch)
                resident.append(client.info().shards[0].resident_bytes / 1e6)
        steps += sum(own.value for own in added)
        after, took_s, busy = client.info(), time.monotonic() - started, psutil.cpu_percent()
    cores = (after.shards[0].cpu_s - before.shards[0].cpu_s) / took_s
    print(f"{steps / took_s:,.0f} steps/s added", end=", ")
    print(f"{(after.inserted - before.inserted) / took_s:,.0f} inserts/s", end=", ")
    print(f"{len(waits_s) / took_s:.1f} batches/s, {after.trimmed:,} trimmed, {wrong} wrong")
    print(f"wait for a batch: {spread_ms(waits_s)}")
    print(f"shard: {cores:.2f} cores, {min(resident):,.0f} to {max(resident):,.0f} MB", end=", ")
    print(f"{after.size_bytes / after.size:.0f} B of data an item; machine {busy:.0f}% busy")


def main(minutes):
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (tape := record("atari")).save(folder)
        address = stack.enter_context(Server(port=0, capacity=ITEMS)).address
        ready = spawn.Barrier(PROCESSES + 1)
        added = [spawn.RawValue("q") for _ in range(PROCESSES)]
        for own in added:
            (process := spawn.Process(target=act, args=(address, folder, ready, own))).start()
            stack.callback(process.kill)
        ready.wait(600)
        learn(address, Checker(tape), round(60 * minutes), added)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 5)

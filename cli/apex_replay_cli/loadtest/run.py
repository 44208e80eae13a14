"""The phases of a load test: fill the table, then measure actors and learners on it."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import apex_replay as ar
from apex_replay_cli.loadtest import roles
from apex_replay_cli.loadtest.roles import Clock, Job
from apex_replay_cli.loadtest.tally import Tally
from apex_replay_cli.workers import Workers

Report = dict[str, Any]
# Takes the phase, the share of it that is done, and a few figures.
Progress = Callable[[str, float, str], None]

_LOOK_S = 0.02
_MEMORY_LOOK_S = 1.0
_MAX_FILLERS = 4


class Load(NamedTuple):
    actors: int
    learners: int
    seconds: float
    items: int
    batch_size: int
    check: bool


class LoadTest:
    def __init__(
        self, client: ar.Client, address: str, table: str, tape: Path, progress: Progress
    ) -> None:
        self._client, self._progress = client, progress
        self._where = (address, table, tape)

    def run(self, load: Load) -> Report:
        empty = self._client.info()
        self._fill(min(max(load.items, empty.min_size), empty.capacity))
        full = self._client.info()
        self._client.trim()
        return {
            "shards": len(full.shards),
            "kernels": sorted({shard.kernels for shard in full.shards if shard.up}),
            "filled_items": full.size,
            "resident_bytes_per_item": (_resident(full) - _resident(empty)) / full.size,
            "stored_bytes_per_item": full.size_bytes / full.size,
            **self._measure(load),
        }

    def _fill(self, items: int) -> None:
        fillers = min(max((os.cpu_count() or 1) // 2, 2), _MAX_FILLERS)
        job = Job(*self._where, Clock(), Tally(fillers))
        job.clock.start()
        with Workers() as workers:
            for number in range(fillers):
                workers.start(f"actor {number}", roles.act, job, number, items / fillers)
            while workers.any_running():
                self._progress("filling", job.tally.items / items, f"{job.tally.items:,} items")
                time.sleep(_LOOK_S)

    def _measure(self, load: Load) -> Report:
        clock = Clock()
        acting = Job(*self._where, clock, Tally(load.actors))
        learning = Job(*self._where, clock, Tally(load.learners))
        with Workers() as workers:
            for number in range(load.actors):
                workers.start(f"actor {number}", roles.act, acting, number, math.inf)
            for number in range(load.learners):
                arguments = (learning, number, load.batch_size, load.check)
                workers.start(f"learner {number}", roles.learn, *arguments)
            while workers.any_running() and not (acting.tally.is_ready and learning.tally.is_ready):
                self._progress("starting", 0, f"{load.actors} actors, {load.learners} learners")
                time.sleep(_LOOK_S)
            before, started = self._client.info(), time.monotonic()
            resident = [_resident(before)]
            clock.start()
            while workers.any_running() and (seconds := time.monotonic() - started) < load.seconds:
                rates = [
                    f"{job.tally.items / max(seconds, 1e-3):,.0f}" for job in (acting, learning)
                ]
                self._progress(
                    "running", seconds / load.seconds, "{} in/s, {} out/s".format(*rates)
                )
                if seconds >= len(resident) * _MEMORY_LOOK_S:
                    resident.append(_resident(self._client.info()))
                time.sleep(min(5 * _LOOK_S, load.seconds - seconds))
            # Only what was acknowledged or delivered by now counts.
            after, sampled = self._client.info(), learning.tally.items
            seconds = time.monotonic() - started
            clock.stop()
            while workers.any_running():
                time.sleep(_LOOK_S)
        return {
            "seconds": seconds,
            "inserted_per_s": (after.inserted - before.inserted) / seconds,
            "sampled_per_s": sampled / seconds,
            "add_wait_s": acting.tally.wait_percentiles_s(),
            "sample_wait_s": learning.tally.wait_percentiles_s(),
            "checked_items": learning.tally.items if load.check else 0,
            "wrong_items": learning.tally.wrong_items,
            "unaccounted_items": acting.tally.items
            - self._client.info().inserted
            + before.inserted,
            "server_cores": (_cpu_s(after) - _cpu_s(before)) / seconds,
            "resident_bytes": [*resident, _resident(after)],
        }


def _resident(info: ar.TableInfo) -> int:
    return sum(shard.resident_bytes for shard in info.shards)


def _cpu_s(info: ar.TableInfo) -> float:
    return sum(shard.cpu_s for shard in info.shards)

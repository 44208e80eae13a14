"""The phases of a load test: fill the table, then measure actors and learners on it."""

import itertools
import math
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import apex_replay as ar
from apex_replay_cli.connection import Connection
from apex_replay_cli.loadtest import scratch
from apex_replay_cli.loadtest.tally import Tally
from apex_replay_cli.progress import Progress
from apex_replay_cli.workers import Worker

Report = dict[str, Any]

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


class _Crew(NamedTuple):
    tally: Tally
    workers: list[Worker]

    def is_running(self) -> bool:
        """Whether any is. Every one is asked, so that a failure of any is raised."""
        return sum(worker.is_running() for worker in self.workers) > 0


class LoadTest:
    """Owns the worker processes of one load test. Only the command's thread uses it."""

    def __init__(
        self,
        client: ar.Client,
        address: str,
        connection: Connection,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._client, self._progress = client, progress
        self._where = {"address": address, "connection": connection}
        self._folder, self._crews = folder, itertools.count()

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

    def _crew(self, stack: ExitStack, role: str, size: int, **options: Any) -> _Crew:
        with scratch.writing(self._folder):
            tally = Tally.create(self._folder / f"tally-{next(self._crews)}.npy", size)
        options |= {"role": role, "tally": tally.path, "folder": str(self._folder), **self._where}
        workers = (
            Worker(f"{role} {n}", "loadtest.roles", number=n, **options) for n in range(size)
        )
        crew = _Crew(tally, [stack.enter_context(worker) for worker in workers])
        while crew.is_running() and not tally.is_ready:
            self._progress("starting", 0, f"{size} {role} processes")
            time.sleep(_LOOK_S)
        return crew

    def _fill(self, items: int) -> None:
        size = min(max((os.cpu_count() or 1) // 2, 2), _MAX_FILLERS)
        with ExitStack() as stack:
            actors = self._crew(stack, "actor", size, at_least=items / size)
            actors.tally.start()
            while actors.is_running():
                written = actors.tally.items
                self._progress("filling", written / items, f"{written:,} items")
                time.sleep(_LOOK_S)

    def _measure(self, load: Load) -> Report:
        with ExitStack() as stack:
            actors = self._crew(stack, "actor", load.actors, at_least=math.inf)
            options = {"batch_size": load.batch_size, "check": load.check}
            learners = self._crew(stack, "learner", load.learners, **options)
            crews = (actors, learners)
            before, started = self._client.info(), time.monotonic()
            resident = [_resident(before)]
            for crew in crews:
                crew.tally.start()

            def has_rates() -> bool:
                """A run that ended before the first insert or batch would report a rate of 0."""
                if load.learners and not learners.tally.items:
                    return False
                return not load.actors or self._client.info().inserted != before.inserted

            while (seconds := time.monotonic() - started) < load.seconds or not has_rates():
                rates = [crew.is_running() and crew.tally.items / max(seconds, 1) for crew in crews]
                figures = "{:,.0f} items/s in, {:,.0f} out".format(*rates)
                self._progress("running", min(seconds / load.seconds, 1), figures)
                if seconds >= len(resident) * _MEMORY_LOOK_S:
                    resident.append(_resident(self._client.info()))
                time.sleep(min(5 * _LOOK_S, max(load.seconds - seconds, _LOOK_S)))
            # Only what was acknowledged or delivered by now counts.
            after, sampled = self._client.info(), learners.tally.items
            seconds = time.monotonic() - started
            for crew in crews:
                crew.tally.stop()
            while actors.is_running() or learners.is_running():
                time.sleep(_LOOK_S)
        stored = self._client.info().inserted - before.inserted
        return {
            "seconds": seconds,
            "inserted_per_s": (after.inserted - before.inserted) / seconds,
            "sampled_per_s": sampled / seconds,
            "add_wait_s": actors.tally.wait_percentiles_s(),
            "sample_wait_s": learners.tally.wait_percentiles_s(),
            "checked_items": learners.tally.items if load.check else 0,
            "wrong_items": learners.tally.wrong_items,
            "lost_items": actors.tally.items - stored,
            "server_cores": (_cpu_s(after) - _cpu_s(before)) / seconds,
            "resident_bytes": [*resident, _resident(after)],
        }


def _resident(info: ar.TableInfo) -> int:
    return sum(shard.resident_bytes for shard in info.shards)


def _cpu_s(info: ar.TableInfo) -> float:
    return sum(shard.cpu_s for shard in info.shards)

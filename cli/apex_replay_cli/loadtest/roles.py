"""What the load test's processes do. They use the public API as any program would."""

import ctypes
import itertools
import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import apex_replay as ar
from apex_replay_cli.loadtest.tally import Tally
from apex_replay_cli.loadtest.workloads import GAMMA, N_STEP, Checker, Tape

_BATCHES_A_REPORT = 16
_WAITING, _RUNNING, _OVER = range(3)


class Clock:
    """Tells all processes when to start and when to stop."""

    def __init__(self) -> None:
        self._phase = multiprocessing.RawValue(ctypes.c_int, _WAITING)

    def start(self) -> None:
        self._phase.value = _RUNNING

    def stop(self) -> None:
        self._phase.value = _OVER

    def wait_for_start(self) -> None:
        while self._phase.value == _WAITING:
            time.sleep(0.005)

    def is_running(self) -> bool:
        return self._phase.value == _RUNNING


class Job(NamedTuple):
    address: str
    table: str
    tape: Path
    clock: Clock
    tally: Tally


def act(job: Job, number: int, at_least: float) -> None:
    """Plays whole episodes until the clock stops, or until it has written `at_least` steps."""
    rng = np.random.default_rng(number)
    episodes = Tape.load(job.tape).episodes()
    q_values = rng.standard_normal(sum(map(len, episodes))).tolist()
    first, written, now = int(rng.integers(len(episodes))), 0, time.perf_counter
    with ar.Actor(job.address, table=job.table, n_step=N_STEP, gamma=GAMMA) as actor:
        job.tally.set_ready(number)
        job.clock.wait_for_start()
        for episode in itertools.cycle(episodes[first:] + episodes[:first]):
            if written >= at_least or not job.clock.is_running():
                break
            times = [now()]
            for step in episode:
                actor.add(*step, q_values=q_values[step[1]])
                times.append(now())
            written += len(episode)
            job.tally.add(number, len(episode), np.diff(times))


def learn(job: Job, number: int, batch_size: int, check: bool) -> None:
    """Samples, checks and updates until the clock stops."""
    checker = Checker(Tape.load(job.tape)) if check else None
    td_errors = np.random.default_rng(number).standard_normal((61, batch_size), np.float32)
    next_errors, now = itertools.cycle(td_errors), time.perf_counter
    with ar.Learner(job.address, table=job.table, batch_size=batch_size) as learner:
        job.tally.set_ready(number)
        job.clock.wait_for_start()
        while job.clock.is_running():
            waits_s, wrong_items = list[float](), 0
            while len(waits_s) < _BATCHES_A_REPORT and job.clock.is_running():
                asked_at = now()
                batch = learner.sample()
                waits_s.append(now() - asked_at)
                wrong_items += checker.wrong_items(batch) if checker else 0
                learner.update(batch, next(next_errors))
            job.tally.add(number, len(waits_s) * batch_size, waits_s, wrong_items)

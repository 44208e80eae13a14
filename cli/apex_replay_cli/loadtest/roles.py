"""What the load test's processes do. They use the public API as any program would."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

import apex_replay as ar
from apex_replay_cli import workers
from apex_replay_cli.connection import Connection
from apex_replay_cli.loadtest.tally import Tally
from apex_replay_cli.loadtest.workloads import GAMMA, N_STEP, Checker, Tape

_BATCHES_A_REPORT = 16
_now = time.perf_counter


def act(tape: Tape, tally: Tally, number: int, at_least: float, **where: Any) -> None:
    """Plays whole episodes until it is stopped, or until it has written `at_least` steps."""
    rng, episodes, written = np.random.default_rng(number), tape.episodes(), 0
    q_values = rng.standard_normal(len(tape.at)).tolist()
    first = int(rng.integers(len(episodes)))
    with ar.Actor(n_step=N_STEP, gamma=GAMMA, **where) as actor:
        tally.wait_for_start(number)
        for episode in itertools.cycle(episodes[first:] + episodes[:first]):
            if written >= at_least or not tally.is_running(number):
                break
            times = [_now()]
            for step in episode:
                actor.add(*step, q_values=q_values[step[1]])
                times.append(_now())
            written += len(episode)
            tally.add(number, len(episode), np.diff(times))


def learn(
    tape: Tape, tally: Tally, number: int, batch_size: int, check: bool, **where: Any
) -> None:
    """Samples, checks and updates until it is stopped."""
    checker = Checker(tape) if check else None
    td_errors = itertools.cycle(
        np.random.default_rng(number).standard_normal((61, batch_size), "f")
    )
    with ar.Learner(batch_size=batch_size, **where) as learner:
        tally.wait_for_start(number)
        while tally.is_running(number):
            waits_s, wrong_items = list[float](), 0
            while len(waits_s) < _BATCHES_A_REPORT and tally.is_running(number):
                asked_at = _now()
                batch = learner.sample()
                waits_s.append(_now() - asked_at)
                wrong_items += checker.wrong_items(batch) if checker else 0
                learner.update(batch, next(td_errors))
            tally.add(number, len(waits_s) * batch_size, waits_s, wrong_items)


def _play(role: str, folder: str, tally: str, connection: list[Any], **options: Any) -> None:
    options |= Connection(*connection).keywords()
    (act if role == "actor" else learn)(Tape.load(Path(folder)), Tally(tally), **options)


if __name__ == "__main__":
    workers.work(_play)

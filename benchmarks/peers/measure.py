"""Runs one case on one workload. The systems fill their tables once, and then take turns."""

import contextlib
import json
import os
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from apex_replay_cli.loadtest.workloads import Checker, Tape

from . import plan
from .case import BATCH_SIZE, Job
from .children import child

_ROOT = Path(__file__).parents[2]
_LOG_TAIL = 3000


class _Contestant(contextlib.ExitStack):
    def start(self, name: str, job: Job, venvs: Path) -> None:
        self.name, self.system, self.rates = name, plan.system(name), []
        self._evidence = Path(job.tape_folder) / "evidence.npz"
        self._log = Path(job.tape_folder) / f"{id(self)}.log"
        venv = self.system.venv
        worker = child(
            "worker",
            self.system.module,
            json.dumps(job._replace(options=self.system.options)),
            self._evidence,
            python=venvs.absolute() / f".venv-{venv}/bin/python" if venv else sys.executable,
            cwd=_ROOT,
            env=os.environ | self.system.environment,
            stderr=self.enter_context(self._log.open("w")),
        )
        self._process = self.enter_context(worker)

    def wait_until_filled(self, tape: Tape) -> None:
        self.facts = self._answer()
        self._checker = Checker(tape, **self.facts.get("check", {}))

    def take_turn(self, seconds: float) -> None:
        print(seconds, file=self._process.stdin, flush=True)
        self.rates.append(self._answer())
        if self.system.kind == "floor" or self.facts.get("checks_itself"):
            return
        with np.load(self._evidence) as file:
            data = dict(file)
        items, wrong = len(data["action"]), self._checker.wrong_items(SimpleNamespace(data=data))
        if wrong or len(np.unique(data["action"])) < BATCH_SIZE / 2:
            raise SystemExit(f"{self.name}: {wrong} of {items} items are wrong, or too few differ")

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._log.read_text()[-_LOG_TAIL:]}\n{self.name} failed")
        return json.loads(line)


def measure(case: str, workload: str, tape_folder: Path, flags: Namespace) -> list[dict[str, Any]]:
    job = Job(workload, case, str(tape_folder), flags.items or plan.CASES[case][workload], {})
    tape, contestants = Tape.load(tape_folder), []
    with contextlib.ExitStack() as stack:
        for name in flags.systems:
            if case in plan.system(name).cases:
                contestants.append(stack.enter_context(_Contestant()))
                contestants[-1].start(name, job, flags.venvs)
        for contestant in contestants:
            contestant.wait_until_filled(tape)
        for repeat in range(flags.repeats):
            for contestant in contestants[repeat:] + contestants[:repeat]:
                contestant.take_turn(flags.seconds)
    return [
        {
            "case": case,
            "workload": workload,
            "system": each.name,
            "kind": each.system.kind,
            "items": job.items,
            "median": statistics.median(each.rates),
            "items_per_s": each.rates,
            "environment": each.system.environment,
            **each.facts,
        }
        for each in contestants
    ]

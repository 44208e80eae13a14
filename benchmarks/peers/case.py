"""What every system's cases have in common. This runs in the peers' environments too."""

import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BATCH_SIZE = 512
ALPHA, BETA = 0.6, 0.4
N_STEP, GAMMA = 3, 0.99
VECTOR_ENVS = 64
# Of the loop that adds one step, draws one batch and updates it.
LOOP_BATCH_SIZES = {"tiny": 32, "small": 256, "vector": 256, "atari": 32}
SLICES, SLICE_STEPS = 16, 64
HINDSIGHT_BATCH_SIZE = 256


class Job(NamedTuple):
    workload: str
    case: str
    tape_folder: str
    items: int
    options: dict[str, Any]


class Case(contextlib.ExitStack):
    """A table that is filled once, and a loop that is timed on it several times."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.facts: dict[str, Any] = {}

    def prepare(self) -> None:
        raise NotImplementedError

    def step(self) -> int:
        """Does a little work, and returns its items, or in the cases of plan.TIMED, its steps."""
        raise NotImplementedError

    def settle(self) -> None:
        """Waits until all work so far is acknowledged. This is timed."""

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        """Sampled items, to be compared with the tape. Raises if work was left undone.

        `items` is the sum of all steps so far.
        """
        return {}

    def run(self, seconds: float) -> tuple[int, float]:
        started_at = time.perf_counter()
        items = self.step()
        while time.perf_counter() - started_at < seconds:
            items += self.step()
        self.settle()
        return items, time.perf_counter() - started_at

    def note_fill(self, size: int, grown_bytes: int) -> None:
        require(size == self.job.items, f"the table holds {size} items, not {self.job.items}")
        self.facts["bytes_per_item"] = grown_bytes / size


def require(is_true: bool, problem: str) -> None:
    if not is_true:
        raise RuntimeError(problem)


def require_updates(priorities: Any) -> None:
    """A learner's table starts with equal priorities, so only updates make these differ."""
    require(np.ptp(np.asarray(priorities)) > 0, "no priority update has reached the table")


def td_errors(batch_size: int = BATCH_SIZE) -> Any:
    """Endless, and positive, so that no peer has to take their size."""
    errors = np.random.default_rng(0).standard_normal((61, batch_size), np.float32)
    return itertools.cycle(np.abs(errors) + 1e-6)


def resident_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

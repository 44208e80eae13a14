"""Dreamer's work: rows with a frame and a large latent, and windows whose latents are written back.

A row's `time` says which frame it has. Its latent starts with that time, plus 0.5 once rewritten.
"""

import itertools
import time
from pathlib import Path

import numpy as np

from .case import Case, require

WINDOWS, STEPS = 16, 65
LATENT = 10_240
TRAINING_S = 0.1
_EPISODE_STEPS = 500
_ADDS_PER_BATCH = 2  # of 16 streams, which is DreamerV3's default train_ratio of 32


class DreamerCase(Case):
    """The job's case says what is timed. A subclass has the buffer, and makes Dreamer's calls."""

    def open(self) -> None:
        raise NotImplementedError

    def add(self, rows: dict[str, np.ndarray]) -> None:
        """Each array has a row for every stream."""
        raise NotImplementedError

    def draw(self) -> tuple[object, dict[str, np.ndarray]]:
        """What names the steps of a batch, and the batch."""
        raise NotImplementedError

    def write(self, steps: object, latents: np.ndarray) -> None:
        raise NotImplementedError

    def write_output(self, steps: object, outputs: list[np.ndarray]) -> None:
        """Takes the latents out of the list, so that a buffer may see that nothing keeps them."""
        self.write(steps, outputs.pop())

    def prepare(self) -> None:
        rng = np.random.default_rng(0)
        self.is_adding = self.job.case in ("row", "rows")
        self.streams = 1 if self.job.case == "row" else 16
        self._frames = np.load(Path(self.job.tape_folder) / "frames.npy")
        self._offsets = np.arange(self.streams) * len(self._frames) // self.streams
        self._times = itertools.count()
        self._row_latents = rng.standard_normal((31, self.streams, LATENT), np.float32)
        self._new_latents = rng.standard_normal((WINDOWS, STEPS, LATENT), np.float32)
        self.facts["checks_itself"] = True
        self.open()
        # Rows are timed once a buffer reuses its memory, which takes a few turnovers.
        turnovers = 3 if self.is_adding or self.job.case == "dreamer_loop" else 1
        for _ in range(turnovers * self.job.items // self.streams + STEPS):
            self.add(self._next_rows())

    def run(self, seconds: float) -> tuple[int, float]:
        """Only the buffer's own calls are timed."""
        turn = self._add_rows if self.is_adding else self._train
        if self.job.case == "dreamer_loop":
            turn = self._add_and_train
        ends_at, steps, took_s = time.perf_counter() + seconds, 0, 0.0
        while time.perf_counter() < ends_at:
            count, own_s = turn()
            steps += count
            took_s += own_s
        started_at = time.perf_counter()
        if self.job.case != "write_wait":  # where the work is meant to be done in the background
            self.settle()
        return steps, took_s + time.perf_counter() - started_at

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self.settle()
        batches = [self.draw()[1] for _ in range(8)]
        for data in batches:
            require((np.diff(data["time"]) == 1).all(), "a window is not of consecutive steps")
            frames = self._frames[data["time"] % len(self._frames)]
            require((data["image"] == frames).all(), "a frame is wrong")
        added = np.concatenate([data["latent"][..., 0] - data["time"] for data in batches])
        require(np.isin(added, (0, 0.5)).all(), "a latent is another step's")
        require(added.any() != self.is_adding, "no latent was written")
        return {}

    def _next_rows(self) -> dict[str, np.ndarray]:
        now = next(self._times)
        times = self._offsets + now
        latents = self._row_latents[now % len(self._row_latents)]
        latents[:, 0] = times
        is_last = (times + 1) % _EPISODE_STEPS == 0
        return {
            "image": self._frames[times % len(self._frames)],
            "time": times,
            "action": (times % 18).astype(np.int32),
            "reward": np.zeros(self.streams, np.float32),
            "is_first": times % _EPISODE_STEPS == 0,
            "is_last": is_last,
            "is_terminal": is_last,
            "latent": latents,
        }

    def _add_rows(self) -> tuple[int, float]:
        rows = self._next_rows()
        started_at = time.perf_counter()
        self.add(rows)
        return self.streams, time.perf_counter() - started_at

    def _add_and_train(self) -> tuple[int, float]:
        add_s = sum(self._add_rows()[1] for _ in range(_ADDS_PER_BATCH))
        return 1, add_s + self._train()[1]

    def _train(self) -> tuple[int, float]:
        started_at = time.perf_counter()
        steps, data = self.draw()
        draw_s = time.perf_counter() - started_at
        latents = self._new_latents
        if self.job.case == "write_wait":
            latents = latents.copy()  # as a model's output is new
            time.sleep(max(started_at + draw_s + TRAINING_S - time.perf_counter(), 0))
        latents[..., 0] = data["time"] + 0.5
        outputs = [latents]
        if not self.job.options.get("kept"):  # a caller that keeps its array makes us copy it
            del latents
        started_at = time.perf_counter()
        self.write_output(steps, outputs)
        return 1, draw_s + time.perf_counter() - started_at


CASE_NAMES = ("row", "rows", "write_back", "write_wait", "dreamer_loop")

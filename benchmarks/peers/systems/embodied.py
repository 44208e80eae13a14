"""DreamerV3's own buffer, with its timers off."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import elements
import numpy as np
from embodied.replay import Replay

from .. import dreamer
from ..case import resident_bytes


class Buffer(dreamer.DreamerCase):
    def open(self) -> None:
        elements.timer.global_timer.enabled = False
        self._replay = Replay(dreamer.STEPS, self.job.items)
        self._batches = self._replay.dataset(dreamer.WINDOWS)
        self._ahead = None

    def prepare(self) -> None:
        empty_bytes = resident_bytes()
        super().prepare()
        self.note_fill(len(self._replay), resident_bytes() - empty_bytes)
        self.facts["versions"] = {"embodied": version("embodied")}
        if self.job.case == "write_wait":  # DreamerV3 draws on a thread, and writes in its loop
            self._thread = self.enter_context(ThreadPoolExecutor(1))
            self._ahead = self._thread.submit(next, self._batches)

    def add(self, rows: dict[str, np.ndarray]) -> None:
        for stream in range(self.streams):
            self._replay.add({name: column[stream] for name, column in rows.items()}, stream)

    def draw(self) -> tuple[object, dict[str, np.ndarray]]:
        if self._ahead is None:
            data = next(self._batches)
        else:
            data = self._ahead.result()
            self._ahead = self._thread.submit(next, self._batches)
        return data["stepid"], data

    def write(self, steps: object, latents: np.ndarray) -> None:
        self._replay.update({"stepid": steps, "latent": latents})


CASES = dict.fromkeys(dreamer.CASE_NAMES, Buffer)

"""Raw arrays, from which NumPy gathers only what a batch needs, into memory that it reuses."""

import numpy as np

from .. import chunks
from ..case import Case, resident_bytes


class Chunks(Case):
    def prepare(self) -> None:
        self._steps = chunks.Steps(self.job.tape_folder)
        self._rng = np.random.default_rng(0)
        empty_bytes, times = resident_bytes(), np.arange(self.job.items)
        self._obs, self._actions = self._steps.obs(times), self._steps.actions(times)
        self.note_fill(len(times), resident_bytes() - empty_bytes)
        self._starts = times[times % chunks.EPISODE_STEPS < chunks.EPISODE_STEPS - chunks.LENGTH]
        self._drawn_obs = self._steps.obs(np.zeros((chunks.BATCH_SIZE, 2), np.int64))
        self.facts["checks_itself"] = True

    def step(self) -> int:
        firsts = self._rng.choice(self._starts, (chunks.BATCH_SIZE, 1))
        self._drawn_actions = self._actions.take(firsts + np.arange(chunks.LENGTH), axis=0)
        ends = firsts + np.array([0, chunks.LENGTH])
        for name, frames in self._obs.items():
            # In its default mode, `take` would go through a buffer.
            frames.take(ends, axis=0, out=self._drawn_obs[name], mode="clip")
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self._steps.check(self._drawn_actions, self._drawn_obs)
        return {}


CASES = {"chunks": Chunks}

"""A camera's raw frames in one array, each once."""

import numpy as np

from .. import cameras
from ..case import Case


class Frames(Case):
    def prepare(self) -> None:
        self._camera = cameras.Camera()
        self._frames = self._camera.at(np.arange(self.job.items + 1))
        self.note_fill(self.job.items, self._frames.nbytes)
        self.facts["checks_itself"] = True


class Pairs(Frames):
    def prepare(self) -> None:
        super().prepare()
        self._rng = np.random.default_rng(0)
        self._pair = self._camera.at(np.zeros((2, cameras.BATCH_SIZE), np.int64))

    def step(self) -> int:
        self._times = self._rng.integers(self.job.items, size=cameras.BATCH_SIZE)
        # In its default mode, `take` would go through a buffer.
        self._frames.take(self._times + np.array([[0], [1]]), axis=0, out=self._pair, mode="clip")
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self._camera.check(self._times, *self._pair)
        return {}


class LongestAdd(Frames, cameras.LongestAdd):
    _time = 0

    def step(self) -> int:
        self._time += 1
        self._frames[self._time % len(self._frames)] = self._camera.at(self._time)
        return 1


CASES = {"pairs": Pairs, "longest_add": LongestAdd}

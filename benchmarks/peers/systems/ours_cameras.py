"""apex-replay with a robot's camera. With the option `floats`, the frames are pixels / 255."""

import numpy as np

import apex_replay as ar

from .. import cameras
from .ours_opened import Opened


class Adding(Opened):
    def prepare(self) -> None:
        self._camera = cameras.Camera(self.job.options.get("floats", False))
        self._time = 0
        self.open_table(min_size=1)
        self._actor = self.enter_context(ar.Actor(self.replay, n_step=1))
        for _ in range(self.job.items):
            Adding.step(self)
        self._actor.flush()
        self.note_full()
        self.facts["bytes_per_item"] = self.client.info().size_bytes / self.job.items

    def step(self) -> int:
        time = self._time
        self._actor.add(self._camera.at(time), time, 0.0, self._camera.at(time + 1), False)
        self._time += 1
        return 1

    def settle(self) -> None:
        self._actor.flush()

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        batch = self.client.sample(32)
        self._camera.check(batch.action, batch.obs, batch.next_obs)
        return {}


class LongestAdd(Adding, cameras.LongestAdd):
    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self._actor.flush()  # outside the turn, so that no old steps are sealed in the next
        return super().evidence(items)


class Pairs(Adding):
    def prepare(self) -> None:
        super().prepare()
        self._learner = self.enter_context(ar.Learner(self.replay, batch_size=cameras.BATCH_SIZE))

    def step(self) -> int:
        self._batch = self._learner.sample()
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self._camera.check(self._batch.action, self._batch.obs, self._batch.next_obs)
        return {}


CASES = {"floats": Adding, "pairs": Pairs, "longest_add": LongestAdd}

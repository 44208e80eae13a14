"""apex-replay in Dreamer's cases, and on action chunks."""

import numpy as np

import apex_replay as ar

from .. import chunks, dreamer
from .ours_opened import Opened


class Dreamer(dreamer.DreamerCase, Opened):
    """It follows the manual's recipe."""

    def open(self) -> None:
        self.open_table(sampler="uniform", writable=["latent"])
        self._names = list(range(self.streams))

    def prepare(self) -> None:
        super().prepare()
        self.note_full()
        window = ar.Sequence(dreamer.STEPS, whole=True)
        self._learner = self.enter_context(
            ar.Learner(self.replay, batch_size=dreamer.WINDOWS, window=window)
        )

    def add(self, rows: dict[str, np.ndarray]) -> None:
        self.client.insert(rows, episode=self._names)

    def draw(self) -> tuple[object, dict[str, np.ndarray]]:
        batch = self._learner.sample()
        return batch.step_key, batch.data

    def write_output(self, steps: object, outputs: list[np.ndarray]) -> None:
        self._learner.write(steps, {"latent": outputs.pop()})

    def settle(self) -> None:
        self._learner.flush()
        self.client.info()  # which stores the rows that a Local still holds raw


class Chunks(Opened):
    def prepare(self) -> None:
        self._steps = steps = chunks.Steps(self.job.tape_folder)
        self.open_table(sampler="uniform")
        with ar.StepActor(self.replay) as actor:
            for time in range(self.job.items):
                is_last = (time + 1) % chunks.EPISODE_STEPS == 0
                actor.add(steps.obs(time), steps.actions(time), 0.0, steps.obs(time + 1), is_last)
                if is_last:
                    actor.end_episode()  # the next starts from this very observation
        self.note_full()
        window = ar.Sequence(chunks.LENGTH, whole=True, at={"obs": [0, -1]})
        self._learner = self.enter_context(
            ar.Learner(
                self.replay, batch_size=chunks.BATCH_SIZE, window=window, fields=["obs", "action"]
            )
        )

    def step(self) -> int:
        self._batch = self._learner.sample()
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        self._steps.check(self._batch.action, self._batch.obs)
        return {}


CASES = dict.fromkeys(dreamer.CASE_NAMES, Dreamer) | {"chunks": Chunks}

"""Stable-Baselines3's own buffer, in the actor's process. It has no n steps or priorities."""

import itertools
from importlib.metadata import version

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

from ..case import BATCH_SIZE, Case, resident_bytes
from ..steps import ROBOTS, robot_steps


class Robots(Case):
    def prepare(self) -> None:
        steps = robot_steps(self.job.tape_folder)
        spaces = (Box(-np.inf, np.inf, rows.shape[1:]) for rows in (steps[0].obs, steps[0].action))
        infos = {flag: {"TimeLimit.truncated": flag} for flag in (False, True)}
        arguments = [
            (
                *(step.obs, step.true_next_obs, step.action, step.reward),
                step.terminated | step.truncated,
                [infos[flag] for flag in step.truncated.tolist()],
            )
            for step in steps
        ]
        self._steps, empty_bytes = itertools.cycle(arguments), resident_bytes()
        self._buffer = ReplayBuffer(self.job.items, *spaces, "cpu", n_envs=ROBOTS)
        while not self._buffer.full:
            self.step()
        self.note_fill(self._buffer.size() * ROBOTS, resident_bytes() - empty_bytes)
        self.facts["versions"] = {"stable-baselines3": version("stable-baselines3")}
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount", "truncated"]}

    def step(self) -> int:
        self._buffer.add(*next(self._steps))
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        batch = self._buffer.sample(BATCH_SIZE)
        return {
            "obs": batch.observations.numpy(),
            "action": batch.actions.numpy()[:, 0].astype(np.int64),
            "reward": batch.rewards.numpy()[:, 0],
            "next_obs": batch.next_observations.numpy(),
            "terminated": batch.dones.numpy()[:, 0] > 0,
        }


CASES = {"robots": Robots}

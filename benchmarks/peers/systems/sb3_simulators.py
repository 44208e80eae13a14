"""Stable-Baselines3's buffer taking a rollout, which it can only do step by step."""

from importlib.metadata import version

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

from .. import simulators
from ..case import resident_bytes
from .sb3 import Robots


class Extend(Robots):
    def prepare(self) -> None:
        rollout = simulators.rollout(self.job.tape_folder)
        spaces = (Box(-np.inf, np.inf, rows.shape[2:]) for rows in (rollout.obs, rollout.action))
        infos = {flag: {"TimeLimit.truncated": flag} for flag in (False, True)}
        self._arguments = (
            *(rollout.obs, rollout.true_next_obs, rollout.action, rollout.reward),
            rollout.terminated | rollout.truncated,
            [[infos[flag] for flag in flags] for flags in rollout.truncated.tolist()],
        )
        empty_bytes = resident_bytes()
        self._buffer = ReplayBuffer(self.job.items, *spaces, "cpu", n_envs=simulators.ENVS)
        while not self._buffer.full:
            self.step()
        self.note_fill(self._buffer.size() * simulators.ENVS, resident_bytes() - empty_bytes)
        self.facts["versions"] = {"stable-baselines3": version("stable-baselines3")}
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount", "truncated"]}

    def step(self) -> int:
        for step in zip(*self._arguments, strict=True):
            self._buffer.add(*step)
        return 1


CASES = {"extend": Extend}

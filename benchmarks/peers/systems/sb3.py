"""Stable-Baselines3's own buffers, in the actor's process. They have no n steps or priorities."""

import itertools
from importlib.metadata import version

import numpy as np
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from ..case import BATCH_SIZE, HINDSIGHT_BATCH_SIZE, Case, resident_bytes
from ..steps import ROBOTS, goal_reward, goal_steps, robot_steps, unrelabelled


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


class _Rewards:
    """Stands in for the vector environment, with none of its overhead."""

    def env_method(self, name: str, *arguments: np.ndarray, indices: object) -> list[np.ndarray]:
        return [goal_reward(*arguments)]


class Hindsight(Case):
    def prepare(self) -> None:
        steps, items = goal_steps(self.job.tape_folder), self.job.items
        space = Dict({name: Box(-np.inf, np.inf, part.shape) for name, part in steps[0][0].items()})
        empty_bytes, first = resident_bytes(), -items % len(steps)
        self._buffer = HerReplayBuffer(items, space, Box(0, np.inf), _Rewards(), "cpu")
        for step in itertools.islice(itertools.cycle(steps), first, first + items):
            obs, action, reward, next_obs, terminated, truncated = step
            numbers = (np.array([value]) for value in (action, reward, terminated or truncated))
            self._buffer.add(obs, next_obs, *numbers, [{"TimeLimit.truncated": truncated}])
        self.note_fill(self._buffer.size(), resident_bytes() - empty_bytes)
        self.facts["versions"] = {"stable-baselines3": version("stable-baselines3")}
        self.facts["check"] = {"n_step": 1, "unchecked": ["discount", "truncated"]}

    def step(self) -> int:
        self._buffer.sample(HINDSIGHT_BATCH_SIZE)
        return 1

    def evidence(self, items: int) -> dict[str, np.ndarray]:
        batches = [
            {
                "obs": {name: part.numpy() for name, part in batch.observations.items()},
                "action": batch.actions.numpy()[:, 0].astype(np.int64),
                "reward": batch.rewards.numpy()[:, 0],
                "next_obs": {name: part.numpy() for name, part in batch.next_observations.items()},
                "terminated": batch.dones.numpy()[:, 0] > 0,
            }
            for batch in map(self._buffer.sample, [HINDSIGHT_BATCH_SIZE] * 12)
        ]
        return unrelabelled(batches, self.job.tape_folder)


CASES = {"robots": Robots, "hindsight": Hindsight}

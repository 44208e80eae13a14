"""A simulator's rollout: 128 steps of 1,024 of the robots, with a leading axis of time."""

from types import SimpleNamespace

import numpy as np

from .steps import ROBOT_EPISODE_STEPS, robot_steps

ENVS = 1024
STEPS = 2 * ROBOT_EPISODE_STEPS  # whole cycles, so that each rollout follows the one before


def rollout(tape_folder: str) -> SimpleNamespace:
    steps = 2 * robot_steps(tape_folder)
    return SimpleNamespace(
        **{name: np.stack([vars(step)[name][:ENVS] for step in steps]) for name in vars(steps[0])}
    )

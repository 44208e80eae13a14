"""Rewards that are arrays: one for each objective, or for each agent."""

import math
from typing import Any

import numpy as np

from apex_replay._values.convert import real_array, whole_option
from apex_replay_core import limits, priorities
from apex_replay_core.arrays import Floats
from apex_replay_core.errors import InvalidInput

_MAX_VALUES = 1 << 20


def checked_shape(value: Any) -> tuple[int, ...]:
    """The option `reward_shape`. One number stands for one axis, as in NumPy."""
    sides = value if isinstance(value, tuple | list) else () if value is None else (value,)
    shape = tuple(whole_option("a side of reward_shape", side, 1, _MAX_VALUES) for side in sides)
    # A sequence adds an axis.
    if len(shape) >= limits.DIMENSIONS or math.prod(shape) > _MAX_VALUES:
        raise InvalidInput(
            f"reward_shape is {shape}, but may have at most {limits.DIMENSIONS - 1} axes and "
            f"{_MAX_VALUES:,} values"
        )
    return shape


def reward_rows(value: Any, shape: tuple[int, ...], rows: int | None, limit: float) -> Floats:
    """A new array with a row of finite values for each environment. `rows` is None for one.

    A single 0 stands for all zeros, as wrappers give it on a step that only resets.
    """
    array, wanted = real_array("reward", value), shape if rows is None else (rows, *shape)
    if not array.ndim and array == 0:
        array = np.zeros(wanted)
    if array.shape != wanted:
        raise InvalidInput(
            f"reward has shape {array.shape}, but must have {wanted}, as reward_shape is {shape}"
        )
    rewards = array.astype(np.float64, order="C")
    priorities.check("reward", rewards, limit)
    return rewards.reshape(rows or 1, -1)

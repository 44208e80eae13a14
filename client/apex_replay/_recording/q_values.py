"""The two numbers that an initial priority needs from a step's Q-values: the chosen and the best.

Q-values are one for each action, where -inf may rule an action out, or a single number: the value
of the action chosen.
"""

import math
from typing import Any

import numpy as np

from apex_replay._values.convert import is_dict, real_array, to_array
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay_core import priorities
from apex_replay_core.arrays import Array, Floats
from apex_replay_core.errors import InvalidInput

_LIMIT = float(np.finfo(np.float32).max)


def q_of_one(name: str, q_values: Any, action: Any) -> tuple[float, float]:
    """For one environment. With an action of None, the best is the chosen."""
    if (
        isinstance(q_values, (float, np.float32))
        and -_LIMIT <= (value := float(q_values)) <= _LIMIT
    ):
        return value, value
    if type(q_values) is np.ndarray and q_values.ndim == 1 and q_values.dtype.kind == "f":
        values = q_values.tolist()
        is_index = isinstance(action, (int, np.integer)) and 0 <= action < len(values)
        if is_index and not math.isnan(sum(values)):
            chosen, best = values[action], max(values)
            if chosen >= -_LIMIT and best <= _LIMIT:
                return chosen, best
    array = real_array(name, q_values)
    is_batch_of_one = array.ndim == 2 and len(array) == 1  # as from network(obs[None])
    chosen, best = _of_rows(
        name, array if is_batch_of_one else array[None], action, "one environment"
    )
    return float(chosen[0]), float(best[0])


def q_of_many(name: str, q_values: Any, action: Any, envs: int) -> tuple[Floats, Floats]:
    values = real_array(name, q_values)
    values = values if values.ndim else np.full(envs, values)
    if len(values) != envs:
        raise InvalidInput(f"{name} has shape {values.shape}, but must have {envs} rows")
    return _of_rows(name, values, action, "each environment")


def _of_rows(name: str, values: Array, action: Any, whose: str) -> tuple[Floats, Floats]:
    if values.ndim > 2 or not values.size:
        raise InvalidInput(
            f"{name} has shape {values.shape[1:]} for {whose}, but must be one value for each "
            "action, or the one value of the action chosen"
        )
    values = values.reshape(len(values), -1)
    # NumPy is slow along a short last axis.
    best = np.ascontiguousarray(values.T, np.float64).max(axis=0)
    priorities.check(f"the best of {name}", best, _LIMIT)
    if values.shape[1] == 1 or action is None:
        return best, best
    chosen = values[np.arange(len(values)), _indices(name, action, values)].astype(np.float64)
    priorities.check(f"the chosen of {name}", chosen, _LIMIT)
    return chosen, best


def _is_nest(action: Any) -> bool:
    return is_dict(action) or isinstance(action, tuple | str | bytes | Ragged | Objects)


def _indices(name: str, action: Any, values: Array) -> Array:
    envs, actions = values.shape
    index = np.zeros(0) if _is_nest(action) else to_array("action", action)
    if index.dtype.kind not in "iub" or index.size not in (1, envs):
        raise InvalidInput(
            f"{name} has {actions} values, one for each action, so action must be one integer. For "
            "other actions, give only the value of the action chosen."
        )
    index = index.reshape(-1).astype(np.int64, copy=False)
    outside = index.view(np.uint64) >= actions
    if outside.any():
        raise InvalidInput(
            f"action is {index[outside.argmax()]}, but {name} has values for 0 to {actions - 1}"
        )
    return index

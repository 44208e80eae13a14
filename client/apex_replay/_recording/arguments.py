"""Reads the arguments of an actor's `add`, for the steps that take the Python path. No I/O.

Q-values are one for each action, where -inf may rule an action out, or a single number: the value
of the action chosen. An initial priority needs only two of them, the chosen and the best.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.step_info import StepInfo
from apex_replay._values.convert import finite_column, is_dict, real_array, to_array, whole_option
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay_core import limits, priorities
from apex_replay_core.arrays import Array, Floats
from apex_replay_core.dtypes import is_float
from apex_replay_core.errors import InvalidInput

# The arguments of any actor's `add`, in the order of fast_path.ARGUMENTS.
Arguments = tuple[Any, ...]

NO_Q_VALUES = (
    "cannot be used with a reward_shape, as an array of rewards gives no one TD error; give "
    "priority= or a priority_fn, and store Q-values in extras"
)
_MAX_Q = float(np.finfo(np.float32).max)
_MAX_REWARD_VALUES = 1 << 20


class Step(NamedTuple):
    """A step whose `numbers` and `info` have been checked. The rest is as the caller gave it."""

    obs: Any
    next_obs: Any
    carried: dict[str, Any]  # the other nests that items store, such as the action
    reward: Any
    terminated: Any
    truncated: Any
    priority: Any
    numbers: tuple[Any, ...]  # the discount, chosen Q, best Q and next best Q; NaN if not given
    # The caller's own objects, even if some rows have been left out of those above.
    given_obs: Any
    given_next_obs: Any
    given_info: Any
    info: StepInfo | None  # None for a single environment that its caller resets
    rows: int | None  # None for a single environment


def read_step(
    arguments: Arguments,
    given: Arguments,
    autoreset: Autoreset,
    keeps_q_values: bool,
    has_array_rewards: bool,
) -> Step:
    """`arguments` have the rows to store, of those that were `given`."""
    (
        obs, action, reward, next_obs, terminated, truncated,
        q_values, next_q_values, priority, discount, extras, state, own_info,
    ) = arguments  # fmt: skip
    if has_array_rewards and (q_values is not None or next_q_values is not None):
        name = "next_q_values" if q_values is None else "q_values"
        raise InvalidInput(f"{name} {NO_Q_VALUES}")
    info = None if autoreset.is_plain else autoreset.read(own_info)
    rows = len(info.envs) if info and autoreset.is_vector else None
    carried = {"action": action}
    if extras is not None:
        carried["extras"] = extras
    if state is not None:
        carried["state"] = state
    if keeps_q_values:
        carried |= _kept_q_values(q_values, next_q_values)
    chosen: Floats | float = math.nan
    best: Floats | float = math.nan
    next_best: Floats | float = math.nan
    if q_values is not None:
        chosen, best = _chosen_and_best("q_values", q_values, action, rows)
    if next_q_values is not None:
        next_best = _chosen_and_best("next_q_values", next_q_values, None, rows)[1]
    numbers = (_discounts(discount, rows), chosen, best, next_best)
    return Step(
        obs, next_obs, carried, reward, terminated, truncated,
        priority, numbers, given[0], given[3], given[-1], info, rows,
    )  # fmt: skip


def _discounts(discount: Any, rows: int | None) -> Floats | float:
    if type(discount) is float and 0 <= discount <= 1:
        return discount
    column = finite_column("discount", discount, rows or 1, broadcast=True)
    outside = (column < 0) | (column > 1)
    if outside.any():
        raise InvalidInput(f"discount is {column[outside.argmax()]}, but must be from 0 to 1")
    return column if rows else float(column[0])


# Rewards that are arrays: one for each objective, or for each agent


def checked_reward_shape(value: Any) -> tuple[int, ...]:
    """The option `reward_shape`. One number stands for one axis, as in NumPy."""
    sides = value if isinstance(value, tuple | list) else () if value is None else (value,)
    shape = tuple(
        whole_option("a side of reward_shape", side, 1, _MAX_REWARD_VALUES) for side in sides
    )
    # A sequence adds an axis.
    if len(shape) >= limits.DIMENSIONS or math.prod(shape) > _MAX_REWARD_VALUES:
        raise InvalidInput(
            f"reward_shape is {shape}, but may have at most {limits.DIMENSIONS - 1} axes and "
            f"{_MAX_REWARD_VALUES:,} values"
        )
    return shape


def reward_rows(value: Any, shape: tuple[int, ...], rows: int | None, limit: float) -> Floats:
    """A new array with a row of finite values for each environment. `rows` is None for one.

    A single 0 stands for all zeros, as wrappers give it on a step that only resets.
    """
    array = real_array("reward", value)
    wanted = shape if rows is None else (rows, *shape)
    if not array.ndim and array == 0:
        array = np.zeros(wanted)
    if array.shape != wanted:
        raise InvalidInput(
            f"reward has shape {array.shape}, but must have {wanted}, as reward_shape is {shape}"
        )
    rewards = array.astype(np.float64, order="C")
    priorities.check("reward", rewards, limit)
    return rewards.reshape(rows or 1, -1)


# Q-values


def _kept_q_values(q_values: Any, next_q_values: Any) -> dict[str, Any]:
    if q_values is None:
        raise InvalidInput("q_values is missing, but keep_q_values stores it with every step")
    values = real_array("q_values", q_values)
    if not is_float(values.dtype):  # a first Q of integer 0 must not fix an integer dtype
        values = values.astype(np.float64)
    # A step without next_q_values is marked as such in the log, so any value can stand in.
    return {"q_values": values, "next_q_values": values if next_q_values is None else next_q_values}


def _chosen_and_best(
    name: str, q_values: Any, action: Any, rows: int | None
) -> tuple[Floats, Floats] | tuple[float, float]:
    """With an action of None, the chosen is the best."""
    if rows is None:
        return _of_one_environment(name, q_values, action)
    values = real_array(name, q_values)
    if not values.ndim:
        values = np.full(rows, values)
    if len(values) != rows:
        raise InvalidInput(f"{name} has shape {values.shape}, but must have {rows} rows")
    return _of_rows(name, values, action, "each environment")


def _of_one_environment(name: str, q_values: Any, action: Any) -> tuple[float, float]:
    """The usual forms are read in plain Python, which is several times faster for one row."""
    if (
        isinstance(q_values, (float, np.float32))
        and -_MAX_Q <= (value := float(q_values)) <= _MAX_Q
    ):
        return value, value
    if type(q_values) is np.ndarray and q_values.ndim == 1 and q_values.dtype.kind == "f":
        values = q_values.tolist()
        is_index = isinstance(action, (int, np.integer)) and 0 <= action < len(values)
        if is_index and not math.isnan(sum(values)):
            chosen = values[action]
            best = max(values)
            if chosen >= -_MAX_Q and best <= _MAX_Q:
                return chosen, best
    array = real_array(name, q_values)
    is_batch_of_one = array.ndim == 2 and len(array) == 1  # as from network(obs[None])
    chosen, best = _of_rows(
        name, array if is_batch_of_one else array[None], action, "one environment"
    )
    return float(chosen[0]), float(best[0])


def _of_rows(name: str, values: Array, action: Any, whose: str) -> tuple[Floats, Floats]:
    if values.ndim > 2 or not values.size:
        raise InvalidInput(
            f"{name} has shape {values.shape[1:]} for {whose}, but must be one value for each "
            "action, or the one value of the action chosen"
        )
    values = values.reshape(len(values), -1)
    # NumPy is slow along a short last axis.
    best = np.ascontiguousarray(values.T, np.float64).max(axis=0)
    priorities.check(f"the best of {name}", best, _MAX_Q)
    if values.shape[1] == 1 or action is None:
        return best, best
    chosen = values[np.arange(len(values)), _indices(name, action, values)].astype(np.float64)
    priorities.check(f"the chosen of {name}", chosen, _MAX_Q)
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

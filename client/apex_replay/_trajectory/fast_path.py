"""The fast path of `Actor.add`, in C. The Python path is its specification.

It takes a step if its observation and action are each one NumPy array in C order (or a whole
number), of the first step's dtype; its other arguments are valid numbers or arrays; it has no
extras; and it neither breaks off an episode nor needs `info`.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._inputs.autoreset import MODES, Autoreset
from apex_replay._trajectory.steplog import StepLog
from apex_replay_proto import limits
from apex_replay_proto.codec import kernels
from apex_replay_proto.codec.schema import ARRAY

# Takes the number of fresh steps at which the log is full, and the arguments of `Actor.add` up to
# `discount`. It returns False, with nothing changed, if the step needs the Python path.
FastPath = Callable[[int, tuple[Any, ...]], bool]


def never(*_: Any) -> bool:
    return False


def adder(*_: Any) -> FastPath:
    """With no C, every step takes the Python path."""
    return never


def fast_path_into(log: StepLog, autoreset: Autoreset | None, reward_limit: float) -> FastPath:
    if list(log.carried) != ["action"]:
        return never
    nests = (log.obs.nest, log.carried["action"].nest)
    if any(nest.kind != ARRAY or nest.dtype.startswith("complex") for nest in nests):
        return never
    flags = autoreset.flags if autoreset else (np.zeros(1, np.bool_), np.zeros(1, np.bool_))
    add: FastPath = kernels.choose("apex_replay._trajectory", sys.modules[__name__]).adder(
        (*log.tables(), *flags),
        *(np.empty(nest.shape, nest.dtype) for nest in nests),
        *(np.ndarray, np.generic),
        1 + MODES.index(autoreset.mode) if autoreset else 0,
        *((autoreset.is_vector, autoreset.is_declared) if autoreset else (False, False)),
        *(reward_limit, limits.PRIORITY),
    )
    return add

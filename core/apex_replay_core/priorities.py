"""The rule for TD errors and given priorities, which clients and servers both check."""

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Floats
from apex_replay_core.codec import kernels
from apex_replay_core.errors import InvalidInput


def check(name: str, values: Floats, limit: float = limits.PRIORITY) -> None:
    """Refuses NaN, infinity and anything larger than `limit` in size."""
    first = kernels.active.first_outside(np.ascontiguousarray(values, np.float64), limit)
    if first >= 0:
        index = np.unravel_index(first, values.shape)
        where = f"[{', '.join(map(str, index))}]" if values.size > 1 else ""
        raise InvalidInput(
            f"{name}{where} is {values[index]}, but must be finite and at most {limit:g} in size"
        )

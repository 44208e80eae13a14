"""The rule for TD errors and given priorities, which clients and servers both check."""

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import Floats
from apex_replay_proto.errors import InvalidInput


def check(name: str, values: Floats, limit: float = limits.PRIORITY) -> None:
    """Refuses NaN, infinity and anything larger than `limit` in size."""
    fine = np.abs(values) <= limit
    if not fine.all():
        index = np.unravel_index(fine.argmin(), fine.shape)
        where = f"[{', '.join(map(str, index))}]" if values.size > 1 else ""
        raise InvalidInput(
            f"{name}{where} is {values[index]}, but must be finite and at most {limit:g} in size"
        )

"""Steps whose obs is not the last next_obs: mostly a reset, but also the sign of two mistakes."""

from typing import Any

from apex_replay._nests import flatten
from apex_replay._waiting import log
from apex_replay_proto.errors import InvalidInput

_SUSPICIOUS_BREAKS = 100


class Breaks:
    def __init__(self) -> None:
        self._count = 0
        self._has_warned = False

    def check(self, obs: Any, next_obs: Any, last_next_obs: Any, steps: int, breaks: int) -> None:
        """For a step that breaks off some open episodes. `steps` is the number before it."""
        values = (("obs", obs), ("next_obs", next_obs), ("next_obs", last_next_obs))
        nests = (flatten(value, (name,))[1] for name, value in values)
        for arrays in zip(*nests, strict=False):
            if arrays[0].size and len({array.ctypes.data for array in arrays}) == 1:
                raise InvalidInput(
                    "obs and next_obs are one array, which the environment overwrites at every "
                    "step, so obs is lost before add() sees it; copy obs before calling step()"
                )
        self._count += breaks
        if self._count > max(_SUSPICIOUS_BREAKS, steps / 2) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "on most steps obs differs from the previous next_obs, so each is stored as an "
                "episode of its own; give both in the same form, and each environment its own actor"
            )

"""Steps whose obs is not the last next_obs: mostly a reset, but also the sign of two mistakes."""

from typing import Any

import numpy as np

from apex_replay._inputs.nests import leaves
from apex_replay._inputs.packer import Packer
from apex_replay._inputs.warn_once import Warn
from apex_replay_proto.arrays import Bools
from apex_replay_proto.errors import InvalidInput

_SUSPICIOUS_BREAKS = 100


class Breaks:
    """Counts one actor's breaks. It is used under the actor's lock."""

    def __init__(self, packer: Packer, warn: Warn) -> None:
        self._packer, self._warn = packer, warn
        self._count = 0

    def check(self, values: tuple[Any, Any, Any], differs: Bools, steps: int) -> None:
        """For a step that breaks off some open episodes.

        Args:
            values: obs, next_obs and the last next_obs, as the caller gave them.
            differs: (broken episodes, bytes of an observation): where obs differs from the copy
                that was made of the last next_obs.
            steps: the number of steps before this one.
        """
        self._check_not_overwritten(values, differs)
        self._count += len(differs)
        if self._count > max(_SUSPICIOUS_BREAKS, steps / 2):
            self._warn(
                "breaks",
                "on most steps obs differs from the previous next_obs, so each is stored as an "
                "episode of its own; give both in the same form, and each environment its own "
                "actor",
            )

    def _check_not_overwritten(self, values: tuple[Any, Any, Any], differs: Bools) -> None:
        """Refuses a step if only arrays that all three values share have changed.

        After a real reset, an array that they do not share has changed too. One that they share
        may then be a goal that stays the same for a whole episode.
        """
        starts, overwritten = self._packer.starts, ""
        is_reset = np.zeros(len(differs), np.bool_)
        try:
            found = [leaves(self._packer.nest, value) for value in values]
        except (InvalidInput, LookupError, TypeError):  # not the nest of obs, so none of its arrays
            return
        for index, parts in enumerate(zip(*found, strict=True)):
            has_changed = differs[:, starts[index] : starts[index + 1]].any(axis=1)
            if len(set(map(_memory_of, parts))) > 1:
                is_reset |= has_changed
            elif has_changed.any():
                overwritten = self._packer.fields[index].name
        if overwritten and not is_reset.all():
            raise InvalidInput(
                f"{overwritten} and next_{overwritten} are one array, which the environment "
                "overwrites at every step, so obs is lost before add() sees it; copy obs (each of "
                "its arrays, if it is a dict or tuple) before calling step()"
            )


def _memory_of(array: Any) -> object:
    """Equal for two arrays that start at the same memory, on whatever device."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if hasattr(array, "data_ptr"):  # PyTorch
        return array.data_ptr()
    return id(array)

"""Cuts the arguments of an actor's `extend` into those of `add`. No I/O.

Each tensor leaves its device once, and a step's arrays are views. So a rollout takes the same paths
into the log as its steps would, and gives the same items.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from apex_replay._recording.arguments import Arguments
from apex_replay._recording.autoreset import Autoreset
from apex_replay._recording.fast_path import ARGUMENTS, INFO_KEYS, unless_unreadable
from apex_replay._recording.given_parts import check_numbers, map_parts
from apex_replay._recording.selection import can_be_stored
from apex_replay._recording.step_info import FIRST_ROW_NAMES
from apex_replay._values.convert import flag_column, to_array, to_dict
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay._values.variable import is_text_rows
from apex_replay_core.arrays import Array, Bools
from apex_replay_core.errors import InvalidInput

_TERMINATED, _TRUNCATED = map(ARGUMENTS.index, ("terminated", "truncated"))
_NESTS = ("obs", "action", "next_obs")  # that every step has
_BY_STEP = (np.ndarray, list, Ragged, Objects)


class Rollout:
    """Owns the arguments of one `extend`. It refuses what it can before any step is taken."""

    def __init__(self, given: Arguments, valid: Any, autoreset: Autoreset) -> None:
        self._autoreset = autoreset
        self._first_name = ""  # of the first part that has steps
        self._steps = 0
        _check_not_zipped(given)
        named = zip(ARGUMENTS, (*given[:-1], _used_part(given[-1])), strict=True)
        self._arguments = tuple(map_parts(self._with_steps, *pair) for pair in named)
        self._valid = map_parts(self._with_steps, "valid", valid)
        if not self._first_name:
            raise InvalidInput(
                "no argument of extend() has a leading axis of steps; give one step to add()"
            )
        if (is_kept := self._kept_rows()) is not None:
            check_numbers(self._arguments, is_kept)

    def __iter__(self) -> Iterator[tuple[Arguments, Any]]:
        """Each step's arguments and `valid`."""
        steps = zip(*map(self._by_step, ARGUMENTS, self._arguments), strict=True)
        return zip(steps, self._by_step("valid", self._valid), strict=True)

    def _with_steps(self, name: str, part: Any) -> Any:
        """One of _BY_STEP, or else a single value, which stands for every step."""
        if isinstance(part, str | bytes | int | float | np.generic):
            return part
        if isinstance(part, tuple):  # of numbers or of texts
            part = list(part)
        if isinstance(part, Ragged | Objects) and self._autoreset.is_vector:
            kind = type(part).__name__
            raise InvalidInput(f"{name} is one {kind}, but must be a list with one for each step")
        is_text = isinstance(part, np.ndarray) and part.dtype.kind in "OSUT"
        if not (is_text or isinstance(part, list | Ragged | Objects)):
            part = to_array(name, part)
        if isinstance(part, np.ndarray) and not part.ndim:
            return part[()]
        if not self._first_name:
            self._first_name = name
            self._steps = len(part)
        if len(part) != self._steps:
            raise InvalidInput(
                f"{name} has {len(part):,} steps, but {self._first_name} has {self._steps:,}. Each "
                "array needs a leading axis of time. A list has a value for each step, but a tuple "
                "is a nest."
            )
        return part

    def _kept_rows(self) -> Bools | None:
        """By step, and by row if the flags are. None if they differ in shape, as `add` may say."""
        flags = [True if self._valid is None else self._valid]
        if not self._autoreset.has_final_obs:
            flags += [self._arguments[_TERMINATED], self._arguments[_TRUNCATED]]
        rows = [unless_unreadable(_as_rows, self._steps, each) for each in flags]
        if any(each is None for each in rows) or len({each.shape[1] for each in rows} - {1}) > 1:
            return None
        valid, *ends = np.broadcast_arrays(*rows)
        is_kept: Bools = flag_column("valid", valid.reshape(-1), valid.size).reshape(valid.shape)
        if ends:
            is_kept = is_kept & can_be_stored(ends[0] == 1, ends[1] == 1)
        return is_kept[:, 0] if is_kept.shape[1] == 1 else is_kept

    def _by_step(self, name: str, value: Any) -> Iterable[Any]:
        if isinstance(value, np.ndarray | list):
            return value
        if not isinstance(value, (dict, tuple, *_BY_STEP)):
            return itertools.repeat(value, self._steps)
        return (_of_step(name, value, step) for step in range(self._steps))


def _as_rows(steps: int, flags: Any) -> Array:
    """(T, num_envs), or (T, 1) if each step has one flag."""
    array = to_array("flags", flags)
    return array.reshape(steps, -1) if array.ndim else np.full((steps, 1), array)


def _check_not_zipped(given: Arguments) -> None:
    """`zip(*steps)` gives tuples, which would pass for nests with a part for each step."""
    named = dict(zip(ARGUMENTS, given, strict=True))
    zipped = [named[name] for name in ("reward", "terminated") if type(named[name]) is tuple]
    for name in (*_NESTS, "extras", "state"):
        if type(value := named[name]) is not tuple or not value or is_text_rows(value):
            continue
        is_constant = name in _NESTS and all(map(np.isscalar, value))
        if is_constant or any(len(other) == len(value) for other in zipped):
            raise InvalidInput(
                f"{name} is a tuple of {len(value):,} values, which would be read as a nest of as "
                "many parts. If they are steps, as from zip(*steps), give lists: "
                "map(list, zip(*steps)). If they are parts, each needs an axis of time, and "
                "reward and terminated must be lists or arrays."
            )


def _used_part(info: Any) -> Any:
    """A simulator's info may hold its whole state, which need not leave the device."""
    if not isinstance(info, Mapping):
        return list(info) if isinstance(info, tuple) else info
    entries = to_dict("info", info)
    return {name: entries[name] for name in (*INFO_KEYS, *FIRST_ROW_NAMES) if name in entries}


def _of_step(name: str, value: Any, step: int) -> Any:
    def pick(_: str, part: Any) -> Any:
        if isinstance(part, Ragged):
            return part[step : step + 1]
        if isinstance(part, Objects):
            return Objects(part._values[step : step + 1])
        return part[step] if isinstance(part, np.ndarray | list) else part

    return map_parts(pick, name, value)

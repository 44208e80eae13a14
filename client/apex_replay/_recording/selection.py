"""Leaves out the rows of a step that are not to be stored, before anything checks them. No I/O.

Those are the rows for which `valid` is false, and with final_obs=False, the truncated ones. What is
left has the form of a partial batch, whose info names its environments, so both paths can take it.
"""

import functools
from typing import Any, NamedTuple, Self

import numpy as np

from apex_replay._recording.arguments import Arguments
from apex_replay._recording.autoreset import Autoreset, check_not_timed_out
from apex_replay._recording.fast_path import ARGUMENTS
from apex_replay._recording.given_parts import check_numbers, map_parts
from apex_replay._recording.step_info import FIRST_ROW_NAMES, StepInfo
from apex_replay._values.convert import flag_column, real_column, to_array
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.errors import InvalidInput

_NEXT_OBS, _TERMINATED, _TRUNCATED = map(ARGUMENTS.index, ("next_obs", "terminated", "truncated"))
_NO_ENVS = np.empty(0, np.int64)
_NO_FLAGS = np.empty(0, np.bool_)


class Selection(NamedTuple):
    arguments: Arguments  # of the rows to store; empty if there are none
    given: Arguments  # as the caller gave them
    left_out: Ints = _NO_ENVS  # the environments of the other rows
    ended: Bools = _NO_FLAGS  # for each of those, whether its flags say that its episode ended
    is_kept: Bools = _NO_FLAGS  # for each given row, if any is left out

    @classmethod
    def of(cls, given: Arguments, valid: Any, autoreset: Autoreset) -> Self:
        """`valid` is None if all rows are."""
        if valid is None and autoreset.has_final_obs:
            return cls(given, given)
        info = autoreset.read(None if autoreset.is_plain else given[-1])
        rows = len(info.envs)
        is_kept = flag_column("valid", True if valid is None else valid, rows)
        terminated = real_column("terminated", given[_TERMINATED], rows, broadcast=True) == 1
        truncated = real_column("truncated", given[_TRUNCATED], rows, broadcast=True) == 1
        check_not_timed_out(terminated & is_kept, info)
        ended = terminated | truncated
        if not autoreset.has_final_obs:
            is_kept = is_kept & can_be_stored(terminated, truncated)
        (left_out,) = (~is_kept).nonzero()
        arguments = given
        has_ends = bool((ended & is_kept).any())
        if len(left_out) == rows:
            arguments = ()
        elif len(left_out):
            arguments = _kept_rows(given, is_kept, info, has_ends and autoreset.has_final_obs)
        elif has_ends and not autoreset.has_final_obs:
            arguments = (*given[:-1], dict(info.entries))
        if has_ends and not autoreset.has_final_obs:
            # A terminated step has a discount of 0, so the next episode's first obs can stand in.
            arguments[-1]["final_obs"] = arguments[_NEXT_OBS]
        return cls(arguments, given, info.envs[left_out], ended[left_out], is_kept)

    def check_numbers(self) -> None:
        """Names a bad number by its place among the given rows, rather than among those kept."""
        if len(self.left_out):
            check_numbers(self.given, self.is_kept)


def can_be_stored(terminated: Bools, truncated: Bools) -> Bools:
    """With final_obs=False, the rows whose next_obs is either the true one or not needed."""
    return terminated | ~truncated


def _kept_rows(given: Arguments, is_kept: Bools, info: StepInfo, needs_final: bool) -> Arguments:
    (kept,) = is_kept.nonzero()
    take = functools.partial(_take, kept, len(is_kept))
    entries = {"env_id": info.envs.take(kept)}
    for name in (*FIRST_ROW_NAMES, info.final_obs_name() if needs_final else None):
        if name and name in info.entries:
            entries[name] = map_parts(take, f'info["{name}"]', info.entries[name])
    values = (map_parts(take, *pair) for pair in zip(ARGUMENTS, given[:-1], strict=False))
    return (*values, entries)


def _take(kept: Ints, rows: int, name: str, value: Any) -> Any:
    """A single value stands for every row, so it stays."""
    if isinstance(value, str | bytes | int | float):
        return value
    if not isinstance(value, np.ndarray | list | tuple | Ragged | Objects):
        value = to_array(name, value)
    if isinstance(value, np.ndarray) and not value.ndim:
        return value
    if len(value) != rows:
        raise InvalidInput(
            f"{name} has {len(value)} rows, but must have {rows}, one for each environment"
        )
    if isinstance(value, np.ndarray):
        return value.take(kept, axis=0)
    if isinstance(value, Ragged):
        return value[kept]
    if isinstance(value, Objects):
        return Objects(value._values[kept])
    return [value[row] for row in kept.tolist()]

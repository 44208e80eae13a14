"""Steps whose obs is not the last next_obs: mostly a reset, but also the sign of two mistakes."""

from typing import Any

import numpy as np

from apex_replay._recording.steplog import StepLog
from apex_replay._values.nests import leaves
from apex_replay_core.arrays import Bytes, Ints
from apex_replay_core.errors import InvalidInput

# Steps, of any number of environments.
_REFUSED_AT_BREAKS = 20


class Breaks:
    """Counts one actor's breaks. It is used under the actor's lock."""

    def __init__(self, log: StepLog, links_steps: bool) -> None:
        """`links_steps`: an item, or a window that is cut later, may cover several steps."""
        self._log = log
        self._packer = log.obs
        self._links_steps = links_steps
        self._suspect_rows = 0  # of the first step, if its obs and next_obs share an array
        self._lone_steps = 0  # those that a break made an episode of their own
        self._calls = 0  # that had such a break

    def holds_steps(self) -> bool:
        """Whether the log may hold a false step, which later steps would show.

        That is so if most steps have been cut off from both of their neighbours, and for a first
        step whose obs the environment may have overwritten.
        """
        total = self._log.total
        # The newest step does not count, as only the next one shows whether it is cut off.
        return total <= self._suspect_rows or self._lone_steps > (total - 1) / 2

    def note_first_step(self, obs: Any, next_obs: Any, rows: int) -> None:
        for array, next_array in self._arrays_of(obs, next_obs):
            if getattr(array, "shape", ()) and _memory_of(array) == _memory_of(next_array):
                self._suspect_rows = rows

    def check(self, values: tuple[Any, Any, Any], obs_rows: Bytes, envs: Ints) -> None:
        """For a step that breaks off the open episodes of `envs`, whose rows are `obs_rows`.

        `values` are obs, next_obs and the last next_obs, as the caller gave them.
        """
        log = self._log
        self._check_not_overwritten(values, obs_rows, envs)
        if not (self._links_steps and (lone := int(log.has_one_step(envs).sum()))):
            return
        self._lone_steps += lone
        self._calls += 1
        if self._calls >= _REFUSED_AT_BREAKS and self._lone_steps > log.total / 2:
            log.cut(envs)
            log.discard_from_first_ends()
            raise InvalidInput(
                "on most steps obs differs from the previous next_obs, so each would be an episode "
                "of one step, and no item could cover more. Give both in the same form, and each "
                "environment its own actor or row. Only if such a step is a whole episode, pass "
                "truncated=True with it, or call end_episode() after it. The unsent steps are "
                "left out."
            )

    def state(self) -> list[int]:
        return [self._suspect_rows, self._lone_steps, self._calls]

    def load(self, state: list[int]) -> None:
        self._suspect_rows, self._lone_steps, self._calls = state

    def _check_not_overwritten(
        self, values: tuple[Any, Any, Any], obs_rows: Bytes, envs: Ints
    ) -> None:
        """Refuses a step if only arrays that all three values share have changed.

        After a real reset, an array that they do not share has changed too. One that they share
        may then be a goal that stays the same for a whole episode.
        """
        starts = self._packer.starts
        overwritten = None
        differs = obs_rows != self._log.last_next_obs(envs)
        is_reset = np.zeros(len(differs), np.bool_)
        for index, parts in enumerate(self._arrays_of(*values)):
            has_changed = differs[:, starts[index] : starts[index + 1]].any(axis=1)
            if len(set(map(_memory_of, parts))) > 1:
                is_reset |= has_changed
            elif has_changed.any():
                overwritten = index
        if overwritten is not None and not is_reset.all():
            self._discard_overwritten(envs, slice(starts[overwritten], starts[overwritten + 1]))
            name = self._packer.fields[overwritten].name
            raise InvalidInput(
                f"{name} and next_{name} are one array, which the environment "
                "overwrites at every step, so obs is lost before add() sees it; copy obs (each of "
                "its arrays, if it is a dict or tuple) before calling step()"
            )

    def _arrays_of(self, *observations: Any) -> list[tuple[Any, ...]]:
        """For each field, its array in each of these, as the caller gave them."""
        try:
            found = [leaves(self._packer.nest, obs) for obs in observations]
        except (InvalidInput, LookupError, TypeError):  # not the nest of obs, so none of its arrays
            return []
        return list(zip(*found, strict=True))

    def _discard_overwritten(self, envs: Ints, field: slice) -> None:
        """The step before may have lost its obs in the same way, with nothing to show it yet."""
        log = self._log
        lone = envs[log.has_one_step(envs)]
        obs = log.last_obs(lone[0]) if len(lone) else None
        if obs is not None and (obs[field] == log.last_next_obs(lone[:1])[0, field]).all():
            log.discard_lone_steps(lone)


def _memory_of(array: Any) -> object:
    """Equal for two arrays that start at the same memory, on whatever device."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if hasattr(array, "data_ptr"):  # PyTorch
        return array.data_ptr()
    return id(array)

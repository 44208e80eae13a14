"""An actor's `add` in Python: it checks a step, and copies it into the log. No I/O.

It takes the steps that the fast path leaves, is that path's specification, and alone raises errors.
It checks all of a step before it logs any of it.
"""

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from apex_replay._recording.arguments import Step, reward_rows
from apex_replay._recording.autoreset import Autoreset, check_not_timed_out
from apex_replay._recording.breaks import Breaks
from apex_replay._recording.packer import Packer
from apex_replay._recording.reset_check import ResetCheck
from apex_replay._recording.step_info import StepInfo
from apex_replay._recording.steplog import StepLog
from apex_replay._recording.value_table import ValueTable
from apex_replay._values.convert import finite_column, finite_number, flag, flag_column
from apex_replay._values.warn_once import never_warn
from apex_replay_core import limits
from apex_replay_core.arrays import Bytes, Floats, byte_rows
from apex_replay_core.errors import InvalidInput


class PythonPath:
    """Owns the checks of an actor's breaks and resets. It is used under the actor's lock."""

    def __init__(
        self,
        log: StepLog,
        values: ValueTable,
        autoreset: Autoreset,
        carried_names: Set[str],
        reward_shape: tuple[int, ...],
        has_episodes: bool,
    ) -> None:
        """With `has_episodes`, the items are steps, from which draws cut windows of any length."""
        self.breaks = Breaks(log, has_episodes or log.window.length > 1)
        self.resets = ResetCheck(log, values, autoreset)
        self.last_next_obs: list[Any] = [None]  # as the caller gave it, to either path
        self.is_resuming = False  # a state has been loaded, and no step has come since
        # No sum of a window's rewards may overflow a float32.
        longest = limits.WINDOW if has_episodes else log.window.length
        self.reward_limit = float(np.finfo(np.float32).max) / longest
        self._log = log
        self._autoreset = autoreset
        self._carried_names = carried_names
        self._reward_shape = reward_shape
        # Gymnasium casts every observation to the dtype of its space, except an episode's last.
        self._final_obs = Packer(log.obs.nest, "obs", values, never_warn)

    def add(self, step: Step) -> None:
        if step.carried.keys() != self._carried_names:
            self._refuse_names(step.carried)
        if step.info and self._needs_autoreset(step):
            self._add_rows(step, step.info)
        else:
            self._add_one(step)
        self.last_next_obs[0] = step.given_next_obs
        self.is_resuming = False

    def _needs_autoreset(self, step: Step) -> bool:
        """Within an episode, a single environment's steps are the same in every mode."""
        if self._autoreset.is_vector or self._autoreset.has_ended[0]:
            return True
        return flag("terminated", step.terminated) or flag("truncated", step.truncated)

    def _add_one(self, step: Step) -> None:
        obs, next_obs, carried, reward, terminated, truncated, priority, numbers = step[:8]
        log = self._log
        obs_bytes = log.obs.one("obs", obs)
        follows = is_same, is_open = log.follows_one(obs_bytes)
        next_bytes = log.obs.one("next_obs", next_obs)
        packed = {name: log.carried[name].one(name, value) for name, value in carried.items()}
        if self._reward_shape:
            rewards, has_any = self._array_rewards(step)
            packed["reward"] = rewards.tobytes()
            reward = has_any.item()
        reward = finite_number("reward", reward, self.reward_limit)
        priority = math.nan if priority is None else finite_number("priority", priority)
        terminated = terminated is not False and flag("terminated", terminated)
        truncated = truncated is not False and flag("truncated", truncated)
        ended = terminated or truncated
        if ended:
            self._autoreset.check_single_info(_as_row(next_bytes), step.given_info, self._final_obs)
        if is_open and not is_same:
            given = (step.given_obs, step.given_next_obs, self.last_next_obs[0])
            self.breaks.check(given, _as_row(obs_bytes), np.zeros(1, np.int64))
        if not log.total:
            self._note_first_step(step, _as_row(obs_bytes), reward)
        elif not self.resets.is_trusted and self._autoreset.has_ended[0]:
            may_be_reset = not (reward or ended)
            next_row = _as_row(next_bytes)[0]
            self.resets.check_single(obs, self.last_next_obs[0], is_same, next_row, may_be_reset)
        numbers = (reward, priority, *numbers)
        log.add_one(follows, obs_bytes, next_bytes, packed, numbers, terminated, truncated)
        self._autoreset.has_ended[0] = ended

    def _add_rows(self, step: Step, info: StepInfo) -> None:
        """As `_add_one`, with a row for each of `info.envs`, read as the autoreset mode says."""
        log = self._log
        autoreset = self._autoreset
        envs = info.envs
        count = len(envs)

        def packed(packer: Packer, name: str, value: Any) -> Bytes:
            if autoreset.is_vector:
                return packer.many(name, value, count)
            return _as_row(packer.one(name, value))

        obs = packed(log.obs, "obs", step.obs)
        next_obs = packed(log.obs, "next_obs", step.next_obs)
        carried = {name: packed(log.carried[name], name, v) for name, v in step.carried.items()}
        reward = step.reward
        if self._reward_shape:
            carried["reward"], reward = self._array_rewards(step)
        reward = finite_column("reward", reward, count, self.reward_limit, broadcast=True)
        priority: Floats | float = math.nan
        if step.priority is not None:
            priority = finite_column("priority", step.priority, count, broadcast=True)
        terminated = flag_column("terminated", step.terminated, count)
        truncated = flag_column("truncated", step.truncated, count)
        ended = terminated | truncated
        follows = is_same, is_open = log.follows(envs, obs)
        if (is_break := is_open & ~is_same).any():
            given = (step.given_obs, step.given_next_obs, self.last_next_obs[0])
            self.breaks.check(given, obs[is_break], envs[is_break])
        check_not_timed_out(terminated, info)
        next_obs = autoreset.last_observations(next_obs, ended, info, self._final_obs)
        if not log.total:
            self._note_first_step(step, obs, reward)
        seems_to_follow = follows
        if autoreset.mode == "next_step":  # a reset has nothing to follow if the end was left out
            seems_to_follow = (is_same | log.was_left_out(envs), is_open)
        if self.is_resuming and autoreset.has_restarted(envs, seems_to_follow, reward, ended):
            autoreset.note_reset_by_caller(np.arange(autoreset.envs))
        has_info = step.given_info is not None
        is_reset = self.resets.resets(envs, seems_to_follow, reward, ended, next_obs, has_info)
        is_reset |= autoreset.first_resets(info, obs, step.next_obs)
        *others, next_best = step.numbers
        if autoreset.mode == "same_step":
            # In an ending row, the caller's next_obs and its Q-values are the next episode's.
            next_best = np.where(ended, np.nan, next_best)
        numbers = (reward, priority, *others, next_best)
        log.add_many(
            envs, follows, is_reset, obs, next_obs, carried, numbers, terminated, truncated
        )
        # No call comes before these, so Ctrl-C cannot part them from the step.
        autoreset.has_ended[envs] = ended
        autoreset.has_row[envs] = autoreset.is_vector  # only partial batches need it

    def _note_first_step(self, step: Step, obs_rows: Bytes, reward: Floats | float) -> None:
        self.resets.note_first_step(step.given_obs, obs_rows, reward)
        self.breaks.note_first_step(step.given_obs, step.given_next_obs, len(obs_rows))

    def _array_rewards(self, step: Step) -> tuple[Bytes, Floats]:
        """Their rows, and for the log's one number, 1 where any of a row is not 0."""
        rewards = reward_rows(step.reward, self._reward_shape, step.rows, self.reward_limit)
        return byte_rows(rewards), np.sign(np.abs(rewards).max(axis=1))

    def _refuse_names(self, carried: Mapping[str, Any]) -> None:
        name = min(carried.keys() ^ self._carried_names)
        first, now = ("no", "is given") if name in carried else ("some", "is missing")
        raise InvalidInput(
            f"{name} {now}, but this actor's first step had {first} {name}; every item of a table "
            "has the same fields, so give it with every step or with none"
        )


def _as_row(packed: bytes) -> Bytes:
    return np.frombuffer(packed, np.uint8)[None]

"""Checks an actor's first episodes for resets that its autoreset mode would misread. No I/O.

Two mistakes break no rule in any one step, since right data can look the same by chance:

- A single environment resets itself, but the actor expects its caller to. Every episode then goes
  on from the last observation of the one before, as one that times out on its start cell may too.
- A same-step environment is called "next_step", and no info is passed. Each episode's first step is
  then taken for the row that only resets, which it is like if its reward is 0.

So each row that follows an episode's end is weighed, until the mode is trusted or refused. While
there is doubt, the actor keeps its steps back, so that a refusal can leave out the false ones.
"""

import math
from typing import Any, NoReturn

import numpy as np

from apex_replay._inputs.autoreset import WHICH_MODE, Autoreset
from apex_replay._inputs.value_table import ValueTable
from apex_replay._trajectory.steplog import StepLog
from apex_replay_proto.arrays import Bools, Bytes, Floats, Ints
from apex_replay_proto.errors import InvalidInput

# A single environment is refused once chance would explain its resets one time in 2**20. A flush
# cannot wait for more episodes, and takes less.
_REFUSED_AT_BITS, _REFUSED_AT_FLUSH_BITS = 20, 8
# For "next_step": the lead of the rows that speak for the mode, or against it, that decides.
_TRUSTED_AT_VOTES, _REFUSED_AT_VOTES, _REFUSED_AT_FLUSH_VOTES = 3, 6, 4
# Ends that show nothing, as with constant observations: the first few keep their steps back all the
# same, and after many the mode is trusted.
_HELD_ENDS, _MAX_ENDS = 3, 1000
# Of a step's rows, or of the log's observations, only so many are looked at, or measured against.
_MAX_ROWS, _MAX_COMPARED = 256, 8

_SINGLE_RESETS_ITSELF = (
    "obs is the last observation of the episode that has just ended, so the environment was not "
    "reset, or resets itself; items would lead from one episode into the next. If it resets "
    f"itself, make the actor with for_env(), or pass autoreset=. {WHICH_MODE} Only if you did "
    "reset it, and got that same observation, call end_episode() before each reset."
)
_LOOKS_LIKE_SAME_STEP = (
    "autoreset is 'next_step', but the steps that end episodes seem to return the next episode's "
    "first observation, as a same-step environment does. Pass the step's info, by which the actor "
    f"can tell, or make the actor with for_env(). {WHICH_MODE}"
)


class ResetCheck:
    """Owns what an actor's resets have shown so far. It is used under the actor's lock."""

    def __init__(self, log: StepLog, values: ValueTable, autoreset: Autoreset) -> None:
        self._log, self._values, self._autoreset = log, values, autoreset
        self._has_ended = autoreset.flags[0]
        # A same-step mode cannot be wrong unnoticed, as it needs the last observation in info.
        self.is_trusted = autoreset.is_declared or autoreset.mode == "same_step"
        self._refusal = ""
        self._ends = 0
        self._doubt = 0.0  # bits, or votes
        # Fingerprints of observations: first ones, last ones that were weighed, and any at all.
        self._starts, self._lasts, self._seen = set[int](), set[int](), set[int]()
        self._first_obs: Any = None  # as the caller gave it
        self._first_rows: Bytes = np.empty((0, 0), np.uint8)
        self._starts_with_reward = False

    def holds_steps(self) -> bool:
        """Whether the log may hold a false step, which later steps would show."""
        if self.is_trusted:
            return False
        if self._doubt > 0 or 0 < self._ends < _HELD_ENDS:
            return True
        return self.awaits_first_reset()

    def awaits_first_reset(self) -> bool:
        """Whether the first episode has ended, and the step after it is still to come."""
        return not (self.is_trusted or self._ends) and bool(self._has_ended.any())

    def note_first_step(self, obs: Any, obs_rows: Bytes, reward: Floats | float) -> None:
        self._starts = set(map(self._fingerprint, obs_rows[:_MAX_ROWS]))
        self._first_obs, self._first_rows = obs, obs_rows[:_MAX_COMPARED].copy()
        self._starts_with_reward = bool(np.all(reward))

    def note_reset_by_caller(self, envs: Ints) -> None:
        """For `end_episode`, which is the caller's word that it resets these environments."""
        # A close ends the episodes too, which must not answer the doubt that its flush raises.
        if self._has_ended[envs].any() and not self._reason_at_flush():
            self._refusal = ""
            self.is_trusted |= self._autoreset.mode == "disabled"

    def check_flush(self) -> None:
        if why := self._reason_at_flush():
            self._refuse(why)

    def check_single(
        self, obs: Any, last_next_obs: Any, goes_on: bool, next_row: Bytes, may_be_reset: bool
    ) -> None:
        """For the step after an end, of a single environment that its caller is taken to reset.

        Args:
            obs, last_next_obs: as the caller gave them.
            goes_on: they are equal.
            may_be_reset: the step has reward 0 and ends nothing, like a row that only resets.
        """
        self._check_not_refused()
        if not goes_on:
            self.is_trusted = True
            return
        before, last = self._log.last_obs(0), self._log.last_next_obs(np.zeros(1, np.int64))[0]
        # A caller may flag an end and not reset at all, so a step must also look like a reset.
        is_next_step = may_be_reset and self._vote_for_next_step(before, last, next_row) > 0
        is_same_step = before is not None and self._vote_for_reset(before, last, next_row) > 0
        # reset() gives a new array, unless it gives the same one every time.
        is_array = not (np.isscalar(obs) or isinstance(obs, tuple))
        is_passed_on = is_array and obs is last_next_obs and obs is not self._first_obs
        if is_passed_on and (may_be_reset or is_same_step):
            self._refuse(_SINGLE_RESETS_ITSELF)
        # An end on a first observation shows nothing. Nor does one on an earlier end's, which may
        # be another start, unless the step after it leads back to the first.
        is_news = self._fingerprint(last) not in self._lasts
        is_news |= is_next_step and self._is_start(next_row)
        if (is_next_step or is_same_step) and is_news and not self._is_start(last):
            self._lasts.add(self._fingerprint(last))
            self._seen |= {hash(bytes(row)) for row in self._log.newest_observations(_MAX_ROWS)}
            self._doubt += math.log2(max(len(self._seen), 2))
        if self._doubt >= _REFUSED_AT_BITS:
            self._refuse(_SINGLE_RESETS_ITSELF)
        self._count_end()

    def resets(
        self,
        envs: Ints,
        follows: tuple[Bools, Bools],
        reward: Floats,
        ended: Bools,
        next_rows: Bytes,
        has_info: bool,
    ) -> Bools:
        """`Autoreset.resets`, with the checks that need more than one row."""
        if self.is_trusted or not self._has_ended[envs].any():
            return self._autoreset.resets(envs, follows, reward, ended)
        self._check_not_refused()
        try:
            is_reset = self._autoreset.resets(envs, follows, reward, ended)
        except InvalidInput as error:
            if (self._has_ended[envs] & follows[0]).any():  # so the end may be a same-step one
                self._refuse(str(error))
            raise
        # A same-step environment's info would have shown its last observation.
        self.is_trusted = has_info or self._autoreset.mode == "disabled"
        for row in np.flatnonzero(is_reset)[:_MAX_ROWS].tolist():
            if self.is_trusted:
                break
            before, last = self._log.last_obs(envs[row]), self._log.last_next_obs(envs[[row]])[0]
            self._doubt -= self._vote_for_next_step(before, last, next_rows[row])
            if self._doubt >= _REFUSED_AT_VOTES:
                self._refuse(_LOOKS_LIKE_SAME_STEP)
            self.is_trusted = self._doubt <= -_TRUSTED_AT_VOTES
            self._count_end()
        return is_reset

    def _reason_at_flush(self) -> str:
        if self.is_trusted:
            return ""
        if self._autoreset.mode == "next_step":
            return _LOOKS_LIKE_SAME_STEP if self._doubt >= _REFUSED_AT_FLUSH_VOTES else ""
        return _SINGLE_RESETS_ITSELF if self._doubt >= _REFUSED_AT_FLUSH_BITS else ""

    def _refuse(self, why: str) -> NoReturn:
        self._log.discard_from_first_ends()
        self._refusal = f"{why} The unsent steps since the first end are left out."
        self._doubt = 0
        raise InvalidInput(self._refusal) from None

    def _check_not_refused(self) -> None:
        """A caller that goes on after the error skips a step, which would look like a reset."""
        if self._refusal:
            raise InvalidInput(self._refusal)

    def _count_end(self) -> None:
        self._ends += 1
        self.is_trusted |= self._ends >= _MAX_ENDS

    def _vote_for_next_step(self, before: Bytes | None, last: Bytes, after: Bytes) -> int:
        """1 if the row after an end, from `last` to `after`, seems to be a reset; -1 if not."""
        if self._starts_with_reward:  # so this row, whose reward is 0, is no first step
            return 1
        if self._is_start(last) and self._is_start(after):
            return 0
        return self._vote_for_reset(last, after, before)

    def _vote_for_reset(self, obs: Bytes, next_obs: Bytes, neighbour: Bytes | None) -> int:
        """1 if this step is more like a reset than the one from or to `neighbour`; -1 if less."""
        if self._is_start(obs) != self._is_start(next_obs):
            return 1 if self._is_start(next_obs) else -1
        # A reset leads back towards the first observations, and changes more than a step does.
        vote = _compare(*(self._distance(row, self._first_rows) for row in (obs, next_obs)))
        if neighbour is not None:
            change = self._distance(obs, next_obs[None])
            usual = self._distance(neighbour, np.stack([obs, next_obs]))
            vote += _compare(change, usual) + (change > 4 * usual > 0)
        return int(np.sign(vote))

    def _is_start(self, obs: Bytes) -> bool:
        return self._fingerprint(obs) in self._starts

    def _fingerprint(self, obs: Bytes) -> int:
        """The handles of variable values may change, so the values themselves count."""
        packer = self._log.obs
        parts = (
            tuple(self._values.cells(array).flat) if field.variable else array.tobytes()
            for field, array in zip(packer.fields, packer.arrays(obs[None]), strict=True)
        )
        return hash(tuple(parts))

    def _distance(self, obs: Bytes, others: Bytes) -> float:
        """To the nearest of the others."""
        packer, totals = self._log.obs, np.zeros(len(others))
        for field, rows in zip(packer.fields, packer.arrays(np.vstack([obs, others])), strict=True):
            if not field.variable:
                with np.errstate(all="ignore"):
                    numbers = rows.real.astype(np.float32).reshape(len(rows), -1)
                    totals += np.abs(numbers[1:] - numbers[0]).sum(axis=1)
        return float(totals.min())


def _compare(distance: float, other: float) -> int:
    """1 if it is clearly the larger, and -1 if it is the smaller."""
    return (distance > 1.5 * other) - (distance < other)

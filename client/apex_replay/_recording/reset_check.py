"""Checks an actor's first episodes for resets that its autoreset mode would misread. No I/O.

Two mistakes break no rule in any one step, since right data can look the same by chance:

- A single environment resets itself, but the actor expects its caller to. Every episode then goes
  on from the last observation of the one before, as one that times out on its start cell may too.
  So does each episode of a caller that flags an end and carries on, as at a lost life in Atari. A
  refusal therefore needs both: that chance cannot explain it, and that the steps there are resets.
- A same-step environment is called "next_step", and no info is passed. Each episode's first step is
  then taken for the row that only resets, which it is like if its reward is 0.

So each row that follows an episode's end is weighed, until the mode is trusted or refused. While
there is doubt, the actor keeps its steps back, so that a refusal can leave out the false ones.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from apex_replay._recording.autoreset import WHICH_MODE, Autoreset
from apex_replay._recording.steplog import StepLog
from apex_replay._recording.value_table import ValueTable
from apex_replay_core.arrays import Array, Bools, Bytes, Floats, Ints
from apex_replay_core.codec.nest import Path
from apex_replay_core.errors import InvalidInput

# A single environment is refused once chance would explain its resets one time in 2**20. A flush
# cannot wait for more episodes, and takes less.
_REFUSED_AT_BITS = 20
_REFUSED_AT_FLUSH_BITS = 8
# A refusal also needs the signs of a reset to outnumber the signs against one by this much.
_REFUSED_AT_SIGNS = 6
_REFUSED_AT_FLUSH_SIGNS = 4
# If the signs against lead by this much, the caller simply carries on after its ends.
_TRUSTED_AT_SIGNS = 20
# For "next_step": the lead of the rows that speak for the mode, or against it, that decides.
_TRUSTED_AT_VOTES = 3
_REFUSED_AT_VOTES = 6
_REFUSED_AT_FLUSH_VOTES = 4
# Ends that show nothing, as with constant observations: the first few keep their steps back all the
# same, and after many the mode is trusted.
_HELD_ENDS = 3
_MAX_ENDS = 1000
_MAX_ROWS = 256  # of a step or of the log, that are looked at
_MAX_COMPARED = 8  # first observations, from which distances are measured
_MAX_MEASURED = 32  # recent steps, which show how much an ordinary step changes
# A large image takes so long to compare that more of them would hold up a control loop.
_MAX_MEASURED_LARGE = 4
_LARGE_OBS_BYTES = 64 << 10
_SCREEN_BYTES = 128  # or more; Atari's RAM has so many
# The attributes that a saved state holds as they are, and those that are sets.
_SAVED = (
    *("_refusal", "_ends", "_doubt", "_starts_with_reward", "_has_sealed_ends", "_same_step_signs"),
    *("_next_step_signs", "_largest_change", "_ordinary_steps", "_eventful_steps"),
)
_SAVED_SETS = ("_starts", "_lasts", "_seen")

_SINGLE_RESETS_ITSELF = (
    "obs is the last observation of the episode that has just ended, and the steps there look like "
    "resets, as if the environment resets itself; items would lead from one episode into the "
    f"next. Only if it does, make the actor with for_env(), or pass autoreset=. {WHICH_MODE} If "
    "it does not, as when you flag an end and carry on, or your own reset() gives that same "
    "observation, give no mode, and call end_episode() after each step that ends an episode."
)
_LOOKS_LIKE_SAME_STEP = (
    "autoreset is 'next_step', but the steps that end episodes seem to return the next episode's "
    "first observation, as a same-step environment does. Pass the step's info, by which the actor "
    f"can tell, or make the actor with for_env(). {WHICH_MODE}"
)


class ResetCheck:
    """Owns what an actor's resets have shown so far. It is used under the actor's lock."""

    def __init__(self, log: StepLog, values: ValueTable, autoreset: Autoreset) -> None:
        self._log = log
        self._values = values
        self._autoreset = autoreset
        self._has_ended = autoreset.has_ended
        # A same-step mode cannot be wrong unnoticed, as it needs the last observation in info,
        # or else the caller's word that there is none.
        self.is_trusted = autoreset.is_declared or autoreset.mode == "same_step"
        is_large = log.obs.row_bytes >= _LARGE_OBS_BYTES
        self._most_measured = _MAX_MEASURED_LARGE if is_large else _MAX_MEASURED
        self._refusal = ""
        self._ends = 0
        self._doubt = 0.0  # bits, or votes
        # Fingerprints of observations: first ones, last ones that were weighed, and any at all.
        self._starts = set[int]()
        self._lasts = set[int]()
        self._seen = set[int]()
        self._first_obs: Any = None  # as the caller gave it; None after `load`
        self._first_rows: Bytes = np.empty((0, 0), np.uint8)
        self._starts_with_reward = False
        self._has_sealed_ends = False
        # For a single environment: the signs that its ending steps are resets, and that the steps
        # after them are; and what its ordinary steps are like.
        self._same_step_signs = self._next_step_signs = 0.0
        self._largest_change = 0.0
        self._ordinary_steps = self._eventful_steps = 0
        self._before_end: Bytes | None = None

    def holds_steps(self) -> bool:
        """Whether the log may hold a false step, which later steps would show."""
        if self.is_trusted:
            return False
        may_be_resets = self._signs() > -_REFUSED_AT_FLUSH_SIGNS
        if (self._doubt > 0 and may_be_resets) or 0 < self._ends < _HELD_ENDS:
            return True
        return self.awaits_first_reset()

    def awaits_first_reset(self) -> bool:
        """Whether the first episode has ended, and the step after it is still to come."""
        return not (self.is_trusted or self._ends) and bool(self._has_ended.any())

    def note_first_step(self, obs: Any, obs_rows: Bytes, reward: Floats | float) -> None:
        self._starts = set(map(self._fingerprint, obs_rows[:_MAX_ROWS]))
        self._first_obs = obs
        self._first_rows = obs_rows[:_MAX_COMPARED].copy()
        self._starts_with_reward = bool(np.all(reward))

    def note_reset_by_caller(self, envs: Ints) -> None:
        """For `end_episode`, which is the caller's word that it resets these environments."""
        # A close ends the episodes too, which must not answer the doubt that its flush raises.
        if self._has_ended[envs].any() and not self._reason_at_flush():
            self._refusal = ""
            self.is_trusted |= self._autoreset.mode == "disabled"

    def check_flush(self) -> None:
        """A flush cannot wait for more episodes, so it refuses on less evidence."""
        if why := self._reason_at_flush():
            self._refuse(why)

    def note_seal(self) -> None:
        """The log's finished items are about to leave it."""
        if self.is_trusted:
            return
        has_ends = bool(self._ends or self._has_ended.any())
        self._has_sealed_ends |= has_ends
        if not self._autoreset.is_plain:
            return
        # A Local that is read at every step leaves no steps in the log to compare an end with.
        if 0 < self._log.fresh < self._most_measured and self._ordinary_steps < _MAX_ROWS:
            self._measure_steps(self._log.fresh)
            self._note_observations()
        elif has_ends:
            self._measure_steps(self._most_measured)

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
        self._measure_steps(self._most_measured)
        before = self._before_end
        last = self._log.last_next_obs(np.zeros(1, np.int64))[0]
        self._before_end = None
        is_next_step = may_be_reset and self._vote_for_next_step(before, last, next_row) > 0
        is_same_step = before is not None and self._vote_for_reset(before, last, next_row) > 0
        self._weigh_signs(before, last, next_row, may_be_reset)
        # reset() gives a new array, unless it gives the same one every time.
        is_array = not (np.isscalar(obs) or isinstance(obs, tuple))
        is_first = self._is_start(last) if self._first_obs is None else obs is self._first_obs
        if is_array and obs is last_next_obs and not is_first:
            self._doubt = max(self._doubt, _REFUSED_AT_BITS)
        # An end on a first observation shows nothing. Nor does one on an earlier end's, which may
        # be another start, unless the step after it leads back to the first.
        is_news = self._fingerprint(last) not in self._lasts
        is_news |= is_next_step and self._is_start(next_row)
        if (is_next_step or is_same_step) and is_news and not self._is_start(last):
            self._lasts.add(self._fingerprint(last))
            self._note_observations()
            self._doubt += math.log2(max(len(self._seen), 2))
        if self._doubt >= _REFUSED_AT_BITS and self._signs() >= _REFUSED_AT_SIGNS:
            self._refuse(_SINGLE_RESETS_ITSELF)
        self.is_trusted = self._signs() <= -_TRUSTED_AT_SIGNS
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
            before = self._log.last_obs(envs[row])
            last = self._log.last_next_obs(envs[[row]])[0]
            self._doubt -= self._vote_for_next_step(before, last, next_rows[row])
            if self._doubt >= _REFUSED_AT_VOTES:
                self._refuse(_LOOKS_LIKE_SAME_STEP)
            self.is_trusted = self._doubt <= -_TRUSTED_AT_VOTES
            self._count_end()
        return is_reset

    def handles(self) -> list[tuple[Path, Array]]:
        """Those of each variable field that it may still look up, after the log has let them go."""
        if self.is_trusted or self._before_end is None:
            return []
        return self._log.obs.handles_in(self._before_end[None])

    def state(self) -> dict[str, Any] | None:
        """None once the mode is trusted, as nothing else matters then."""
        if self.is_trusted:
            return None
        return {
            **{name: getattr(self, name) for name in _SAVED},
            **{name: sorted(getattr(self, name)) for name in _SAVED_SETS},
            "first_rows": [row.tobytes() for row in self._first_rows],
            "before_end": None if self._before_end is None else self._before_end.tobytes(),
        }

    def load(self, state: Mapping[str, Any] | None) -> None:
        if state is None:
            self.is_trusted = True
            return
        for name in _SAVED:
            setattr(self, name, state[name])
        for name in _SAVED_SETS:
            setattr(self, name, set(state[name]))
        self._first_rows = np.stack([np.frombuffer(row, np.uint8) for row in state["first_rows"]])
        if state["before_end"] is not None:
            self._before_end = np.frombuffer(state["before_end"], np.uint8)

    def _reason_at_flush(self) -> str:
        if self.is_trusted:
            return ""
        if self._autoreset.mode == "next_step":
            return _LOOKS_LIKE_SAME_STEP if self._doubt >= _REFUSED_AT_FLUSH_VOTES else ""
        is_sure = self._doubt >= _REFUSED_AT_FLUSH_BITS and self._signs() >= _REFUSED_AT_FLUSH_SIGNS
        return _SINGLE_RESETS_ITSELF if is_sure else ""

    def _refuse(self, why: str) -> NoReturn:
        self._log.discard_from_first_ends(self._has_sealed_ends)
        self._refusal = f"{why} The unsent steps since the first end are left out."
        if self._has_sealed_ends:
            self._refusal += (
                " Earlier steps were stored, at a flush or after a wait. If the mode was wrong, "
                "they include false items, so clear the table."
            )
        self._doubt = 0
        raise InvalidInput(self._refusal) from None

    def _check_not_refused(self) -> None:
        """A caller that goes on after the error skips a step, which would look like a reset."""
        if self._refusal:
            raise InvalidInput(self._refusal)

    def _count_end(self) -> None:
        self._ends += 1
        self.is_trusted |= self._ends >= _MAX_ENDS

    def _signs(self) -> float:
        return max(self._same_step_signs, self._next_step_signs)

    def _note_observations(self) -> None:
        self._seen |= set(map(zlib.crc32, self._log.newest_observations(_MAX_ROWS)))

    def _measure_steps(self, count: int) -> None:
        """Notes what a single environment's latest steps are like, while the log has them."""
        steps, obs, next_obs = self._log.newest_steps(count)
        if not len(steps):
            return
        self._before_end = obs[-1]
        has_ended = steps["terminated"] | steps["truncated"]
        has_reward = steps["reward"] != 0
        is_inside = ~has_ended & (steps["time"] > 0)
        for row in np.flatnonzero(is_inside).tolist():
            change = self._distance(obs[row], next_obs[row][None])
            self._largest_change = max(self._largest_change, change)
        # An eventful step is one that a row that only resets cannot be.
        is_quick_end = steps["terminated"] & (steps["time"] < 3)
        self._ordinary_steps += int((is_inside | is_quick_end).sum())
        self._eventful_steps += int(((is_inside & has_reward) | is_quick_end).sum())

    def _weigh_signs(
        self, before: Bytes | None, last: Bytes, after: Bytes, may_be_reset: bool
    ) -> None:
        """For a single environment's steps from `before` to `last`, which ends, and to `after`."""
        if before is not None:
            self._same_step_signs += self._signs_of_reset(before, last, after)
        if not may_be_reset:
            self._next_step_signs = -math.inf
            return
        signs = self._signs_of_reset(last, after, before)
        if 2 * self._eventful_steps > self._ordinary_steps:  # so a reward of 0 is a sign too
            signs = _REFUSED_AT_FLUSH_SIGNS if signs > 0 else 1
        self._next_step_signs += signs

    def _signs_of_reset(self, obs: Bytes, next_obs: Bytes, neighbour: Bytes | None) -> float:
        """Above 0 if an ordinary step is seldom like this one, and below 0 if a reset is."""
        if self._is_start(next_obs):
            return int(not self._is_start(obs))
        margin = 1 + 4 / max(self._ordinary_steps, 4)  # the fewer it has seen, the less they say
        is_jump = self._distance(obs, next_obs[None]) > margin * self._largest_change > 0
        was, now = (self._distance(row, self._first_rows) for row in (obs, next_obs))
        if is_jump or 2 * now < was:
            # A game may go back to almost its first screen at each of a few lost lives.
            return 0.5 if len(obs) >= _SCREEN_BYTES else 1
        if 2 * now < self._largest_change:  # it ends beside a start, as a reset would
            return 0
        return -2 if self._vote_for_reset(obs, next_obs, neighbour) < 0 else -0.25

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
        """The same in every process. Handles may change, so variable values themselves count."""
        packer = self._log.obs
        checksum = 0
        for field, array in zip(packer.fields, packer.arrays(obs[None]), strict=True):
            for part in self._values.cells(array).flat if field.variable else [array.tobytes()]:
                checksum = zlib.crc32(part, checksum ^ len(part))
        return checksum

    def _distance(self, obs: Bytes, others: Bytes) -> float:
        """To the nearest of the others."""
        packer = self._log.obs
        totals = np.zeros(len(others))
        for field, rows in zip(packer.fields, packer.arrays(np.vstack([obs, others])), strict=True):
            if not field.variable:
                with np.errstate(all="ignore"):
                    numbers = rows.real.astype(np.float32).reshape(len(rows), -1)
                    totals += np.abs(numbers[1:] - numbers[0]).sum(axis=1)
        return float(totals.min())


def _compare(distance: float, other: float) -> int:
    """1 if it is clearly the larger, and -1 if it is the smaller."""
    return (distance > 1.5 * other) - (distance < other)

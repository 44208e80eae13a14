"""Questions about the rows of a step log, as they lie there, in order of time. No I/O."""

import math
import struct

import numpy as np

from apex_replay._recording.steps import Window
from apex_replay_core.arrays import Array, Ints

NO_STEP = -1
# Of a row of STEP, only the priority, the best Q, the time, the environment and the two ends.
_COUNTED = struct.Struct("<8xd16xd8xqi8x??2x")


class PlainItems:
    """A quick way to the length of `Steps.finished`, which reads each row only once.

    It owns its count so far, and is used under the actor's lock.
    """

    def __init__(self, step_bytes: memoryview, window: Window) -> None:
        # Rows and their items; None once a row has a priority. Reset it when earlier rows change.
        self.counted: tuple[int, int] | None = (0, 0)
        self._step_bytes = step_bytes
        self._window = window

    def count(self, rows: int, kept_rows: int) -> int | None:
        """The items that the first `rows` complete, less the `kept_rows` from before a seal."""
        if self.counted is None:
            return None
        start, items = self.counted
        length, period, _ = self._window
        for at in range(start, rows):
            row = _COUNTED.unpack_from(self._step_bytes, at * _COUNTED.size)
            priority, q_best, time, env, terminated, truncated = row
            if not (math.isnan(priority) and math.isnan(q_best)):
                self.counted = None
                return None
            if at < kept_rows or env < 0:
                continue
            # A step completes the item that ends on it, and an episode's last also any later ones.
            first = time + 1 - length
            if terminated or truncated:
                items += time // period - (max(first, 0) - 1) // period
            elif first >= 0 and not first % period:
                items += 1
        self.counted = (rows, items)
        return items


def from_first_ends(logged: Array, env_count: int, have_left: bool) -> tuple[Ints, Ints, Ints]:
    """The rows from each environment's first end on; those environments; and the row before each.

    If the ends may `have_left` the log, every row counts.
    """
    places = np.flatnonzero(logged["env"] >= 0)
    envs = logged["env"][places]
    ends = (logged["terminated"] | logged["truncated"])[places] | have_left
    first_end = np.full(env_count, len(logged))
    np.minimum.at(first_end, envs[ends], places[ends])
    is_before = places < first_end[envs]
    last_before = np.full(env_count, NO_STEP)
    np.maximum.at(last_before, envs[is_before], places[is_before])
    ended = np.flatnonzero(first_end < len(logged))
    return places[~is_before], ended, last_before[ended]


def last_rows_at(logged: Array, times: Ints) -> Ints:
    """The last row of each environment, if it has that environment's entry of `times`."""
    places = np.flatnonzero(logged["env"] >= 0)
    last = np.full(len(times), NO_STEP)
    np.maximum.at(last, logged["env"][places], places)
    last = last[last != NO_STEP]
    rows: Ints = last[logged["time"][last] == times[logged["env"][last]]]
    return rows

"""Deadlines. Every wait goes through one, so that it ends in time or says why it goes on."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from apex_replay_core.errors import ReplayError

log = logging.getLogger("apex_replay")

_FIRST_NOTICE_S = 3.0
_MAX_NOTICE_GAP_S = 300.0
_QUIET_S = 60.0
# Waits wake this often: for Ctrl-C on Windows, and for changes that nobody announces.
WAKE_S = 0.1

# Reads a monotonic time, in seconds.
Clock = Callable[[], float]
# Makes the error to raise if time runs out. Its text is also what a long wait logs.
Obstacle = Callable[[], ReplayError]


@dataclass
class Notices:
    """Keeps a client that waits again and again from flooding the log. Any thread may write it."""

    quiet_until: float = 0.0


class Deadline:
    """Owns the time that is left for one call. Only the thread that makes the call uses it."""

    def __init__(
        self, timeout_s: float | None, clock: Clock, notices: Notices | None = None
    ) -> None:
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._clock = clock
        self._started = self._renewed = clock()
        self._notices = notices or Notices()
        self._notice_after_s = max(_FIRST_NOTICE_S, self._notices.quiet_until - self._started)

    def renew(self, at: float | None = None) -> None:
        """Counts the timeout from now, or from `at` if that is later than its last start."""
        self._renewed = max(self._renewed, self._clock() if at is None else at)

    def waited_s(self) -> float:
        return self._clock() - self._started

    def remaining_s(self, at_most: float = math.inf) -> float:
        return max(min(self._renewed + self._timeout_s - self._clock(), at_most), 0.0)

    def at_least(self, seconds: float) -> "Deadline":
        """For a wait's last request, whose answer explains more than a timeout would."""
        return Deadline(max(self.remaining_s(), min(seconds, self._timeout_s)), self._clock)

    def check(self, obstacle: Obstacle) -> None:
        """Raises if the time is up. A long wait logs its reason, ever more rarely."""
        if not self.remaining_s():
            error = obstacle()
            raise type(error)(f"gave up after {self._timeout_s:g} s {error}")
        if (waited_s := self.waited_s()) >= self._notice_after_s:
            self._notice_after_s = waited_s + min(2 * waited_s, _MAX_NOTICE_GAP_S)
            self._notices.quiet_until = self._clock() + _QUIET_S
            log.warning("%.0f s so far %s", waited_s, obstacle())


def deadline_in(timeout_s: float | None, notices: Notices | None = None) -> Deadline:
    """On the real clock. None waits for ever."""
    return Deadline(timeout_s, time.monotonic, notices)


def pause(deadline: Deadline, seconds: float, obstacle: Obstacle) -> None:
    deadline.check(obstacle)
    time.sleep(deadline.remaining_s(seconds))


def poll_pause_s(waited_s: float, longest_s: float) -> float:
    """The pause before asking again: short at first, and longer as the wait goes on."""
    return min(max(waited_s / 4, 0.001), longest_s)

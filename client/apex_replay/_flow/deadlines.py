"""Deadlines. Every wait goes through one, so that it ends in time or says why it goes on."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from apex_replay_proto.errors import ReplayError

log = logging.getLogger("apex_replay")

_FIRST_NOTICE_S = 3.0
_MAX_NOTICE_GAP_S = 300.0
_QUIET_S = 60.0

Obstacle = Callable[[], ReplayError]


class Condition(threading.Condition):
    """Ctrl-C can end `wait` just after it has let go of the lock, and before it would take it back.

    The standard class then puts a RuntimeError in the place of the KeyboardInterrupt.
    """

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.release()
        except RuntimeError:
            if kind is None:
                raise


@dataclass
class Notices:
    """Shared by a client's waits, so that one that waits again and again does not flood the log."""

    quiet_until: float = 0.0


class Deadline:
    """`obstacle` arguments make the error to raise if time runs out; its text is what is logged."""

    def __init__(self, timeout_s: float | None, notices: Notices | None = None) -> None:
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._started = self._renewed = time.monotonic()
        self._notices = notices or Notices()
        self._notice_after_s = max(_FIRST_NOTICE_S, self._notices.quiet_until - self._started)

    def renew(self, at: float) -> None:
        """Counts the timeout from this reading of the monotonic clock, if it is later."""
        self._renewed = max(self._renewed, at)

    def remaining_s(self, at_most: float = math.inf) -> float:
        return max(min(self._renewed + self._timeout_s - time.monotonic(), at_most), 0.0)

    def at_least(self, seconds: float) -> "Deadline":
        """For the last look of a wait, whose answer says better than a timeout what is wrong."""
        return Deadline(max(self.remaining_s(), min(seconds, self._timeout_s)))

    def for_grpc(self) -> float | None:
        # gRPC counts in milliseconds of an int64, and takes a longer time for one long past.
        return remaining if (remaining := self.remaining_s()) < 1e8 else None

    def check(self, obstacle: Obstacle) -> None:
        """Raises if the time is up. A long wait logs its reason, ever more rarely."""
        if not self.remaining_s():
            error = obstacle()
            raise type(error)(f"gave up after {self._timeout_s:g} s {error}")
        waited_s = time.monotonic() - self._started
        if waited_s >= self._notice_after_s:
            self._notice_after_s = waited_s + min(2 * waited_s, _MAX_NOTICE_GAP_S)
            self._notices.quiet_until = time.monotonic() + _QUIET_S
            log.warning("%.0f s so far %s", waited_s, obstacle())

    def pause(self, seconds: float, obstacle: Obstacle) -> None:
        self.check(obstacle)
        time.sleep(self.remaining_s(seconds))


def poll_pause_s(waited_s: float, longest_s: float) -> float:
    """Short while the other side is likely to be just about done, and longer as it is not."""
    return min(max(waited_s / 4, 0.001), longest_s)


def start_thread(name: str, target: Callable[..., None], *args: object) -> threading.Thread:
    """A daemon, so that a script that forgets close() still exits."""
    thread = threading.Thread(target=target, args=args, name=f"apex-replay {name}", daemon=True)
    thread.start()
    return thread

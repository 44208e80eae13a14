"""How long a connection waits for the answer to a ping. No I/O.

A short wait notices a frozen shard soon. But the answer queues behind the data, so on a slow link
every large transfer would be cut off. That shows as a second timeout straight after the first, each
during a large transfer, though the shard has answered in between. The wait is then made longer.
"""

import math

from apex_replay_core.net import grpc_options

_GROWTH, _LONGEST_S = 4, 48.0
# Time to send the transfer again, and for the next ping to be due.
_RETRY_S = 3.0


class PingTimeout:
    """Owns one link's timeout. Only the thread that marks it down, and then its probe, use it."""

    def __init__(self) -> None:
        self.seconds = grpc_options.PING_TIMEOUT_S
        self._was_timeout = self._is_repeat = False
        self._returned_at = -math.inf  # after the last failure

    def note_failure(self, is_timeout: bool, now: float) -> None:
        is_soon = now < self._returned_at + self.seconds + _RETRY_S
        self._is_repeat = is_timeout and self._was_timeout and is_soon
        self._was_timeout = is_timeout

    def note_return(self, now: float) -> bool:
        """The shard answers again. Returns True if that has made the timeout longer."""
        self._returned_at = now
        if grows := self._is_repeat and self.seconds < _LONGEST_S:
            self.seconds *= _GROWTH
        return grows

"""A learner's claim on the batches that it has fetched from a queue and not handed out. No I/O.

The shard takes the batches back once it has not heard from the learner for the length of the lease,
so a learner that is killed loses none. A learner that was only cut off or suspended counts the same
time from a little earlier, and then hands out none of them, so that no item goes to two readers.
"""

import math

from apex_replay_proto.v1 import replay_pb2 as pb

_FIRST_LENGTH_S, _LONGEST_S = 5, 320
_RENEW_EVERY_S = 1.0
# The shard counts time in steps, and so may end a lease up to this much early.
_MARGIN_S = 1.0


class QueueLease:
    """Owns the times of one reader's lease. It is used under the Prefetcher's lock.

    Until it has noted a request, as on any other table, it is never due and never lapses.
    """

    def __init__(self) -> None:
        self.lapses_at = math.inf
        self._length_s = _FIRST_LENGTH_S
        self._asked_at = math.inf
        self._sent_used = 0  # the `used` of the last request
        self._confirmed_used = 0  # and of the last one that was answered

    def due_at(self, progress: pb.Reader) -> float:
        """When to send a request, though no batch is wanted."""
        if self._asked_at == math.inf or progress.kept == self._confirmed_used:
            return math.inf
        # Until the shard hears of a batch that was handed out, a kill would deliver it again.
        return 0.0 if progress.used > self._sent_used else self._asked_at + _RENEW_EVERY_S

    def has_reported(self, used: int) -> bool:
        """Whether the shard knows that the user has had this many items."""
        return self._asked_at == math.inf or self._confirmed_used >= used

    def begin_request(self, progress: pb.Reader, now: float) -> None:
        """One at a time. If the lease has lapsed, first give up the batches that were kept."""
        if progress.kept == progress.used:  # a new lease begins
            self.lapses_at = now + self._length_s - _MARGIN_S
        progress.lease_s = self._length_s
        self._asked_at = now
        self._sent_used = progress.used

    def note_answer(self, now: float) -> None:
        """An answer that comes after the lease has lapsed cannot renew it."""
        self._confirmed_used = self._sent_used
        renewed_until = self._asked_at + self._length_s - _MARGIN_S
        if now <= self.lapses_at:
            self.lapses_at = renewed_until
        if now - self._asked_at > self._length_s / 4:  # a slow link must get batches through too
            self._length_s = min(2 * self._length_s, _LONGEST_S)

    def note_no_answer(self) -> None:
        """The shard may not have heard of the batches handed out, so tell it again at once."""
        self._sent_used = self._confirmed_used

"""What one turn of delivery asks of its driver. No I/O."""

import math
from dataclasses import dataclass, field

from apex_replay._recording.pending_block import PendingBlock
from apex_replay._remote.writing.calls import Call


@dataclass
class Actions:
    """The parts of a Delivery fill it in during one `advance`, and the driver then reads it."""

    now: float
    calls: list[Call] = field(default_factory=list)  # to start
    settled: list[PendingBlock] = field(default_factory=list)  # stored, failed or abandoned
    wake_at: float = math.inf  # when to advance again, if nothing happens before

    def start(self, call: Call) -> Call:
        self.calls.append(call)
        return call

    def fail(self, blocks: list[PendingBlock], error: Exception) -> None:
        for block in blocks:
            block.error = error
        self.settled += blocks

    def is_time(self, at: float) -> bool:
        """Whether `at` has come. If not, the driver is asked to advance again then."""
        if at > self.now:
            self.wake_at = min(self.wake_at, at)
        return at <= self.now

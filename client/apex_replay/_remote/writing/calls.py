"""What a Delivery asks of its driver: calls to make, and when to advance again. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from apex_replay._recording.backlog import PendingBlock
from apex_replay._table_view import ShardView
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class NotSent(Unavailable):
    """The request never left the client, so the shard cannot have applied it."""


@dataclass(eq=False)
class Call:
    """One request to one shard. The driver sets `response` or `error`, sooner or later.

    Before it does, it brings the TableView up to date: the shard's stats after a response, and
    `is_up` after Unavailable.
    """

    shard: ShardView
    request: pb.DescribeRequest | pb.RegisterRequest | pb.InsertRequest | pb.SampleRequest
    blocks: Sequence[Block] = ()
    response: Any = None
    error: Exception | None = None

    def is_done(self) -> bool:
        return self.response is not None or self.error is not None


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

"""The calls that delivery asks its driver to make. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apex_replay._remote.table_view import ShardView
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

"""What a Prefetcher keeps of the batches that are wanted, and of each request for them. No I/O."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from apex_replay._deadlines import poll_pause_s
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Drawn, Round
from apex_replay._table_view import ShardView
from apex_replay_proto.v1 import replay_pb2 as pb

_POLL_S = 0.02  # the longest pause between looks at a table that cannot be drawn from


@dataclass(eq=False)
class Demand:
    """The batches that are drawn ahead, or those that one caller waits for."""

    spec: Spec  # of the next batch to draw
    specs: Sequence[Spec] = ()  # of each batch, if its caller waits for several
    ready: list[Drawn] = field(default_factory=list)
    heard_at: float = -math.inf  # when a request for it was last answered
    held_since: float = math.inf  # since when the shards have had nothing to give
    ask_at: float = -math.inf  # not before this, so that a table that is held is not flooded

    def lacking(self) -> int:
        """For one caller's: how many batches of `spec` come next."""
        specs = (self.specs or [self.spec])[len(self.ready) :]
        return len([*itertools.takewhile(self.spec.__eq__, specs)])

    def note_ready(self) -> None:
        if len(self.ready) < len(self.specs):
            self.spec = self.specs[len(self.ready)]

    def note_held(self, is_held: bool, now: float) -> None:
        if is_held:
            self.held_since = min(self.held_since, now)
            self.ask_at = now + poll_pause_s(now - self.held_since, _POLL_S)
        else:
            self.held_since = math.inf
            self.ask_at = -math.inf


@dataclass(eq=False)
class Request:
    """A round to make. With no `shards`, the driver waits for the service instead, for a while."""

    demand: Demand
    spec: Spec
    shards: list[ShardView]
    maker: int | None = None  # the caller who makes it in their own thread, if one does
    batches: int = 0  # with 0, it only carries updates and brings stats
    is_awaited: bool = False  # a caller waits for a batch, which `status` then shows
    held_s: float = 0.0  # for how long the shards have had nothing to give
    is_merged: bool = False  # the shards send more rows than its batches keep
    updates: dict[ShardView, pb.Updates] = field(default_factory=dict)
    sequence: int = 0  # with it, a shard refuses the request if it arrives after a later one
    gives_back: bool = False  # it tells the shards of every use that has been given up
    is_answered: bool = False
    is_complete: bool = False  # every shard has answered
    is_stale: bool = False  # its batches must not be handed out
    is_wasted: bool = False  # nor may a ratio count them
    follows_failure: bool = False  # another request has failed since it began

    def plan(self, reader: Reader) -> tuple[Round, list[pb.SampleRequest]]:
        """The round, and a message for each shard. This needs no lock."""
        round_ = Round(reader, self.shards, self.spec, self.batches, self.is_awaited, self.held_s)
        self.is_merged = round_.is_merged
        messages = round_.requests()
        for shard, message in zip(self.shards, messages, strict=True):
            if shard in self.updates:
                message.updates.CopyFrom(self.updates[shard])
            if shard in self.updates or message.HasField("reader"):
                message.reader.id = reader.progress.id
                message.reader.sequence = self.sequence
            if message.reader.holds_uses:
                message.reader.draws_ahead = self.maker is None
        return round_, messages

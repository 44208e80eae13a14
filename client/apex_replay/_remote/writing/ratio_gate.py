"""Holds a writer's blocks back while the table's samples_per_insert says so. No I/O."""

import math
from collections.abc import Iterable
from typing import Any

from apex_replay._deadlines import poll_pause_s
from apex_replay._recording.backlog import PendingBlock
from apex_replay._remote.writing.calls import Actions, Call
from apex_replay._sampling import pacing
from apex_replay._table_view import TableView
from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# Hundreds of actors may be asking at once whether the ratio lets them go on.
_LONGEST_POLL_S = 0.5


class RatioGate:
    """Owns the calls that ask the shards for their counters. Its Delivery's thread uses it."""

    def __init__(self, view: TableView[Any]) -> None:
        self.held_since: float | None = None
        self._view = view
        self._calls: list[Call] = []
        self._opened_at = self._ask_at = -math.inf

    def reset(self) -> None:
        """For when no block waits at the gate. Answers that are under way would go stale."""
        self.held_since = None
        self._calls = []
        self._ask_at = -math.inf

    def allowed(self, blocks: Iterable[PendingBlock], actions: Actions) -> int:
        """How many of these blocks may go now. Raises an error of a shard that is up."""
        if not self._calls or not all(call.is_done() for call in self._calls):
            return 0
        calls = self._calls
        self._calls = []
        now = actions.now
        for call in calls:
            if call.error and not isinstance(call.error, Unavailable):
                raise call.error
        if not (responses := [call.response for call in calls if not call.error]):
            return 0
        if count := self._count(blocks, responses):
            self.held_since = None
            self._opened_at = now
        else:
            self.held_since = now if self.held_since is None else self.held_since
            self._ask_at = now + poll_pause_s(now - self.held_since, _LONGEST_POLL_S)
        return count

    def ask(self, is_sending: bool, actions: Actions) -> None:
        """Asks for the counters, if it is time to. `is_sending`: they would miss earlier blocks."""
        # A request that is stuck must not hold up the rest for long.
        ask_at = max(self._ask_at, self._opened_at + _LONGEST_POLL_S if is_sending else -math.inf)
        if self._calls or not actions.is_time(ask_at):
            return
        view = self._view
        request = pb.SampleRequest(table=view.table, sender=view.sender)
        request.known_schema_id = view.schema.id if view.schema else 0
        if self.held_since is not None:
            request.writer_waits = True
            request.writer_waited_s = actions.now - self.held_since
        self._calls = [actions.start(Call(shard, request)) for shard in view.live()]

    def _count(self, blocks: Iterable[PendingBlock], responses: list[pb.SampleResponse]) -> int:
        settings = self._view.settings
        totals = pacing.Totals.of(settings, [response.stats for response in responses])
        yields = all(response.writer_yields for response in responses)
        count = before = 0
        for block in blocks:
            if not (block.is_abandoned or block.skips_ratio):
                if not pacing.may_insert(settings, totals, block.items, before, yields):
                    break
                before += block.items
            count += 1
        return count

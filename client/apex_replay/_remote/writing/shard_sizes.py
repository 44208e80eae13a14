"""Keeps a writer's idea of every shard's size fresh. No I/O.

Each insert tells its shard the sizes of the others, by which that shard trims (see CAPACITY in
replay.proto). A writer may send to one shard only, or seldom, so it also asks the others.
"""

import math
from typing import Any

from apex_replay._remote.writing.calls import Actions, Call
from apex_replay._table_view import ShardView, TableView
from apex_replay_proto.v1 import replay_pb2 as pb

# A size is asked for again at the first age. From the second on, inserts wait for the answer.
_ASK_AFTER_S = 1.0
_STALE_AFTER_S = 1.5
# A shard that is slower than this to answer counts with its last known size, as one that is down.
_ANSWER_S = 0.25


class SizeRefresher:
    """Owns the calls that ask the shards for their sizes. Its Delivery's thread uses it."""

    def __init__(self, view: TableView[Any]) -> None:
        self._view = view
        self._heard_at: dict[ShardView, float] = {}
        self._asked: dict[ShardView, tuple[Call, float]] = {}  # with the time of asking

    def note_heard(self, shard: ShardView, now: float) -> None:
        self._heard_at[shard] = now

    def read_outcomes(self, now: float) -> None:
        """A call that failed is not repeated at once. The inserts report what is wrong."""
        for shard, (call, _) in list(self._asked.items()):
            if call.is_done():
                del self._asked[shard]
                self.note_heard(shard, now)

    def refresh(self, actions: Actions) -> bool:
        """For when an insert is ready. Asks for the sizes that are old, and says if it may go."""
        may_go = True
        for shard in self._view.live():
            age_s = actions.now - self._heard_at.get(shard, -math.inf)
            if age_s > _ASK_AFTER_S and shard not in self._asked:
                self._asked[shard] = actions.start(Call(shard, self._request())), actions.now
            if age_s > _STALE_AFTER_S and not actions.is_time(self._asked[shard][1] + _ANSWER_S):
                may_go = False
        return may_go

    def _request(self) -> pb.SampleRequest:
        view = self._view
        schema_id = view.schema.id if view.schema else 0
        return pb.SampleRequest(table=view.table, known_schema_id=schema_id)

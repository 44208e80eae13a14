"""Fixes a table's schema on all of its shards, as Register in replay.proto says. No I/O."""

from collections.abc import Generator
from typing import Any

from apex_replay._remote.writing.calls import Actions, Call
from apex_replay._table_view import ShardView, TableView
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# A shard that has just gone down may hold another schema, so it is waited for this long. That is
# less than a client has at exit.
SHARD_RETURN_S = 1.5


class _ClaimLost(Unavailable):
    pass


class Registration:
    """Owns one attempt to register a schema. Its Delivery's thread uses it.

    Once it `is_over`, an `error` is final. With none, the insert that needed it is sent again,
    and the shard's answer shows whether another attempt is needed.
    """

    def __init__(self, view: TableView[Any], schema: Schema, timeout_s: float) -> None:
        self.schema = schema
        self.is_over = self.has_succeeded = False
        self.error: Exception | None = None
        self._view = view
        self._steps = self._run()
        self._calls: list[Call] = []
        self._return_s = min(SHARD_RETURN_S, timeout_s / 2)

    def advance(self, actions: Actions) -> None:
        if self.is_over or not all(call.is_done() for call in self._calls):
            return
        if not self._calls:  # it has not begun
            down = [shard.down_since for shard in self._view.shards if not shard.is_up]
            if not self._view.live() or (down and not actions.is_time(max(down) + self._return_s)):
                return
        try:
            if error := next((call.error for call in self._calls if call.error), None):
                raise error
            self._calls = [actions.start(call) for call in next(self._steps)]
        except StopIteration:
            self.is_over = self.has_succeeded = True
        except Unavailable:
            self.is_over = True
        except Exception as error:
            self.is_over = True
            self.error = error

    def _run(self) -> Generator[list[Call], None, None]:
        """Yields the calls of each step, and goes on once all of them have been answered."""
        view = self._view
        schema = self.schema
        request = pb.DescribeRequest(table=view.table, claim_for=schema.id)
        claims = [Call(shard, request) for shard in view.live()]
        yield from filter(None, (claims[:1], claims[1:]))
        fixed = [call.response for call in claims if call.response.HasField("schema")]
        if fixed:  # an actor that is refused starts again with this schema
            view.note_schema(fixed)
        for description in fixed:
            Schema.from_proto(description.schema).check_same(schema)
        key_order = fixed[0].key_order if fixed else schema.key_order
        for group in filter(None, (claims[:1], claims[1:])):
            calls = [self._register(call.shard, call.response.claim, key_order) for call in group]
            yield calls
            if any(call.response.is_claim_lost for call in calls):
                raise _ClaimLost
            if group[0] is claims[0]:
                key_order = calls[0].response.key_order
        view.schema = schema.with_key_order(key_order)

    def _register(self, shard: ShardView, claim: int, key_order: Any) -> Call:
        request = pb.RegisterRequest(
            table=self._view.table, schema=self.schema.proto, key_order=key_order, claim=claim
        )
        return Call(shard, request)

"""The operation that gives stored items new values: Write."""

from typing import NamedTuple

import numpy as np

from apex_replay_core import keys as key_rules
from apex_replay_core import priorities, write_format
from apex_replay_core.arrays import Buffer, Ints
from apex_replay_core.codec import field_values
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws
from apex_replay_server.shard.operation import Operation, Signal, Wait
from apex_replay_server.shard.reads import keys_in
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard

_LOOK_EVERY_S = 0.02
_LONGEST_HOLD_S = 1.0  # so that a snapshot which has stalled makes no learner time out


class IncomingWrite(NamedTuple):
    """A request, and its values where they lie: in its message, or in a shared buffer."""

    request: pb.WriteRequest
    values: Buffer

    @property
    def table(self) -> str:
        return self.request.table


def write(shard: Shard, incoming: IncomingWrite) -> Operation[pb.WriteResponse]:
    """It is done with the values before it first yields."""
    request = incoming.request
    served = shard.table(request.table)
    keys = keys_in(request.keys)
    update_keys, td_errors = draws.updates_in(request.updates)
    if len(update_keys):  # so that no bad update follows a write that is applied
        priorities.check("td_errors", td_errors)
        index = served.stats().shard_index
        key_rules.check(update_keys, range(index, index + 1))
    if request.reader.sequence:
        served.reader_order.check(request.reader)
    live = 0
    if len(keys):
        live = _apply(served, request.schema_id, keys, _values_in(served, incoming, len(keys)))
    if len(update_keys):
        draws.set_priorities(served, update_keys, td_errors)
    yield from shard.commit_removals()
    yield from _wait_for_slow_readers(served)
    return pb.WriteResponse(live=live, stats=served.stats())


def write_arrays(
    shard: Shard, table: str, schema_id: int, keys: Ints, values: FieldValues
) -> Operation[int]:
    """A Local's write, with no messages. Returns how many distinct keys were live."""
    live = _apply(shard.table(table), schema_id, keys, values)
    yield from shard.commit_removals()
    return live


def _wait_for_slow_readers(served: ServedTable) -> Operation[None]:
    """Holds back the answer, and so the next write, while a snapshot keeps too many old values."""
    for _ in range(round(_LONGEST_HOLD_S / _LOOK_EVERY_S)):
        if not served.contents.budget.is_passed_by_old_values():
            return
        yield Wait(Signal(), lambda: False, _LOOK_EVERY_S)


def _values_in(served: ServedTable, incoming: IncomingWrite, items: int) -> FieldValues:
    """Empty if they are of another schema than the table's, and so cannot be read."""
    schema = served.table.schema
    if schema is None or schema.id != incoming.request.schema_id:
        return {}
    fields = list(incoming.request.fields)
    if fields != sorted(set(fields)):
        raise InvalidInput(f"fields is {fields[:20]}, but must rise")
    field_values.check_writable(schema, served.table.settings.writable, fields)
    return write_format.unpack(schema, fields, items, incoming.values)


def _apply(served: ServedTable, schema_id: int, keys: Ints, values: FieldValues) -> int:
    table = served.table
    distinct = np.unique(keys[keys != key_rules.NONE])
    live = 0
    if table.schema and table.schema.id == schema_id:
        live = len(table.write(keys, values))
        served.keep_within_budget()  # variable values may have grown
    elif not _are_from_before_clear(served, distinct):
        raise InvalidInput(
            f"the write is for another schema than table {served.name!r} has, since that was "
            "cleared and filled anew; make it again, with the fields that the table has now"
        )
    served.written += live
    served.stale_writes += len(distinct) - live
    return live


def _are_from_before_clear(served: ServedTable, keys: Ints) -> bool:
    """Such keys are below that of the oldest item."""
    oldest = served.table.scan(0, 1).keys
    return not len(oldest) or bool((keys < oldest[0]).all())

"""The operations that take items out of a table: Trim, Clear, Delete and Expire.

Delete and Expire work a slice at a time, so that other calls need not wait for all of the keys.
"""

import math

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.dtypes import is_float, nearest
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import publishing
from apex_replay_server.shard.operation import Operation, Pause
from apex_replay_server.shard.reads import keys_in
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard
from apex_replay_server.storage.disk_work import DiskWork
from apex_replay_server.table.queue import Queue

SLICE_ITEMS = 1 << 14


def trim(shard: Shard, request: pb.TrimRequest) -> Operation[pb.TrimResponse]:
    served = shard.table(request.table)
    return (yield from served.disk.write(_trim(served, request)))


def clear(shard: Shard, request: pb.ClearRequest) -> Operation[pb.ClearResponse]:
    served = shard.table(request.table)
    publishing.check_above_version(request.above_version)
    if request.params:
        yield from publishing.clear_params(served, request.above_version)
    shard.losses.note_clear(served.name)
    return (yield from served.disk.write(_clear(served)))


def delete(
    shard: Shard, request: pb.DeleteRequest | pb.ExpireRequest
) -> Operation[pb.DeleteResponse]:
    served = shard.table(request.table)
    if isinstance(request, pb.DeleteRequest):
        deleted = yield from _delete_keys(served, request)
    else:
        deleted = yield from _expire(served, request)
    while served.table.compact():
        yield Pause()
    return pb.DeleteResponse(deleted=deleted, stats=served.stats())


def _delete_keys(served: ServedTable, request: pb.DeleteRequest) -> Operation[int]:
    item_keys = keys_in(request.keys)
    own_shard = served.table.shard.index
    keys.check(item_keys, range(own_shard, own_shard + 1))
    # In order, so that a slice is of neighbours.
    item_keys = served.table.episode_keys(item_keys) if request.episodes else np.sort(item_keys)
    deleted = 0
    for start in range(0, len(item_keys), SLICE_ITEMS):
        some = item_keys[start : start + SLICE_ITEMS]
        deleted += yield from served.disk.write(_delete(served, some))
        yield Pause()
    return deleted


def _expire(served: ServedTable, request: pb.ExpireRequest) -> Operation[int]:
    """Deletes the items whose field is below a bound, among those that are there at the start."""
    table = served.table
    below = getattr(request, request.WhichOneof("below") or "", math.nan)
    if math.isnan(below):
        raise InvalidInput("below is missing or NaN, but must be a number")
    if (schema := table.schema) is None:
        return 0
    field = _scalar_field(schema, request.field)
    stop_key = table.next_key
    from_key = deleted = 0
    while len((found := table.stored_from(from_key, SLICE_ITEMS)).keys):
        if found.keys[0] >= stop_key:
            break
        values = yield from served.disk.read(served.disk.column(found.items, schema, field))
        expired = found.keys[_are_below(values.reshape(-1), below) & (found.keys < stop_key)]
        # Unless earlier trims are written too, a kill could bring back items below the bound.
        if len(expired) or served.disk.needs_commit:
            deleted += yield from served.disk.write(_delete(served, expired))
        from_key = found.keys.item(-1) + 1
        yield Pause()
    return deleted


def _trim(served: ServedTable, request: pb.TrimRequest) -> DiskWork[pb.TrimResponse]:
    served.table.note_shard_sizes(request.shard_sizes)
    removed = served.table.trim()
    yield from served.disk.commit()
    return pb.TrimResponse(removed=removed, stats=served.stats())


def _clear(served: ServedTable) -> DiskWork[pb.ClearResponse]:
    served.note_clear()
    served.table.clear()
    served.schema_claim.cancel()
    served.fill_claim.cancel()
    served.items_changed.announce()
    if journal := served.disk.journal:
        yield from journal.commit_clear()
    return pb.ClearResponse(stats=served.stats())


def _delete(served: ServedTable, item_keys: Ints) -> DiskWork[int]:
    """Returns how many of the keys were live."""
    table = served.table
    disk = served.disk
    if disk.journal and len(live_keys := table.priorities_of(item_keys).keys):
        yield from disk.journal.append_deletion(live_keys)
    deleted = table.delete(item_keys)
    served.items_changed.announce()
    # Only the leases say which of the items that went back to a queue are gone.
    yield from disk.commit() if isinstance(table, Queue) else disk.try_to(disk.commit())
    return deleted


def _scalar_field(schema: Schema, name: str) -> int:
    scalars = {
        index: field.name
        for index, field in enumerate(schema.fields)
        if math.prod(field.shape) == 1 and field.dtype.kind != "c" and not field.variable
    }
    found = [index for index, field in enumerate(schema.fields) if field.name == name]
    if len(found) == 1 and found[0] in scalars:
        return found[0]
    if not found:
        why = "is no field of the table"
    elif len(found) > 1:
        why = "names two fields"
    else:
        why = f"is {schema.fields[found[0]]}"
    raise InvalidInput(
        f"{name[:100]!r} {why}, but expire needs one with a single real number for each item; "
        f"the table has {listed(scalars.values()) or 'none'}"
    )


def _are_below(values: Array, below: float) -> Bools:
    """Integers of any size are compared exactly, and a float as the field would store it."""
    if is_float(values.dtype):
        return values.astype(np.float64) < nearest(below, values.dtype)
    values = values.astype(np.uint64 if values.dtype == np.uint64 else np.int64)
    bounds = np.iinfo(values.dtype)
    if not bounds.min < below <= bounds.max:
        return np.full(len(values), below > bounds.max)
    found: Bools = values < values.dtype.type(math.ceil(below))
    return found

"""Checks a Delete or an Expire, and gives the keys to delete a slice at a time.

The table may change between two slices, so that other calls need not wait for them all.
"""

import math
from collections.abc import Iterator

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.requests import keys_in
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage.steps import Steps, at_once
from apex_replay_server.table.items import Found

SLICE_ITEMS = 1 << 14

Request = pb.DeleteRequest | pb.ExpireRequest


def slices(service: TableService, request: Request) -> Iterator[Steps[Ints]]:
    """It refuses a bad request at once. Steps that give a slice may read cold items."""
    table = service.table
    if isinstance(request, pb.DeleteRequest):
        table.check_keys(keys := keys_in(request.keys))
        keys = np.sort(keys)  # so that a slice is of neighbours
        return (
            at_once(keys[start : start + SLICE_ITEMS]) for start in range(0, len(keys), SLICE_ITEMS)
        )
    below = getattr(request, request.WhichOneof("below") or "", math.nan)
    if math.isnan(below):
        raise InvalidInput("below is missing or NaN, but must be a number")
    if (schema := table.schema) is None:
        return iter(())
    return _expired(service, schema, _scalar_field(schema, request.field), below, table.next_key)


def _expired(
    service: TableService, schema: Schema, field: int, below: float, stop: int
) -> Iterator[Steps[Ints]]:
    def among(found: Found) -> Steps[Ints]:
        values = yield from service.column(found.items, schema, field)
        return found.keys[_are_below(values.reshape(-1), below) & (found.keys < stop)]

    key = 0
    while len((found := service.table.scan(key, SLICE_ITEMS)).keys) and found.keys[0] < stop:
        yield among(found)
        key = found.keys.item(-1) + 1


def _scalar_field(schema: Schema, name: str) -> int:
    scalars = {
        index: field.name
        for index, field in enumerate(schema.fields)
        if math.prod(field.shape) == 1 and field.dtype.kind != "c" and not field.variable
    }
    found = [index for index, field in enumerate(schema.fields) if field.name == name]
    if len(found) == 1 and found[0] in scalars:
        return found[0]
    why = "is no field of the table" if not found else f"is {schema.fields[found[0]]}"
    why = "names two fields" if len(found) > 1 else why
    raise InvalidInput(
        f"{name[:100]!r} {why}, but expire needs one with a single real number for each item; "
        f"the table has {listed(scalars.values()) or 'none'}"
    )


def _are_below(values: Array, below: float) -> Bools:
    """Exactly, for integers of any size. A float is compared as the field would store it."""
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(np.float64(below).astype(values.dtype))
        return values.astype(np.float64) < (rounded if math.isfinite(rounded) else below)
    values = values.astype(np.uint64 if values.dtype == np.uint64 else np.int64)
    bounds = np.iinfo(values.dtype)
    if not bounds.min < below <= bounds.max:
        return np.full(len(values), below > bounds.max)
    found: Bools = values < values.dtype.type(math.ceil(below))
    return found

"""The operations that read items and change nothing: Get, Scan and Snapshot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection, checked_names, select
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Operation
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.snapshots import snapshot_responses
from apex_replay_server.table.episodes.cutting import only
from apex_replay_server.table.items import Found

_COLD_PAGE_BYTES = 16 << 20  # about the most that one scan reads from the disk
_LABEL_BYTES = 16  # for each item, in GetResponse.episodes


class ReadAnswer(NamedTuple):
    """The answer to a get or a scan. `head` lacks only the items."""

    head: pb.GetResponse
    found: Found
    schema: Schema | None


def keys_in(data: bytes) -> Ints:
    keys = from_bytes("keys", data, np.int64)
    check_count("keys", len(keys), "keys")
    return keys


def selection_for(
    served: ServedTable, window: windows.Window | None, names: Sequence[str]
) -> Selection | None:
    """What a request's `fields` leave of its items or windows. None if it is to have them whole."""
    if not names or (schema := served.table.schema) is None:
        return None
    if window:
        schema = windows.schema_of(schema, window)
    return select(schema, checked_names("fields", list(names)))


def get(shard: Shard, request: pb.GetRequest) -> Operation[ReadAnswer]:
    served = shard.table(request.table)
    return (yield from served.disk.read(_get(served, keys_in(request.keys))))


def scan(shard: Shard, request: pb.ScanRequest) -> Operation[ReadAnswer]:
    served = shard.table(request.table)
    check_count("max_items", request.max_items, "items")
    return (yield from served.disk.read(_scan(served, request)))


class Snapshot:
    """A table as it was when this was made, however slowly the responses are then read."""

    def __init__(self, shard: Shard, request: pb.SnapshotRequest) -> None:
        served = shard.table(request.table)
        self._disk = served.disk
        self._responses = snapshot_responses(served.contents, request, shard.job.origin)
        served.snapshot_began_at = served.clock.monotonic()

    def next_response(self) -> Operation[pb.SnapshotResponse | None]:
        """None after the last. It uses no table."""
        return self._disk.read(on_disk(lambda: next(self._responses, None)))


def _get(served: ServedTable, keys: Ints) -> DiskWork[ReadAnswer]:
    # The table may change during the read, so all else is taken from it before.
    found = served.table.get(keys)
    schema = served.table.schema
    head = _head_of(served, found)
    return ReadAnswer(head, (yield from served.disk.load(found)), schema)


def _scan(served: ServedTable, request: pb.ScanRequest) -> DiskWork[ReadAnswer]:
    table = served.table
    schema = table.schema
    fields = tuple(request.fields)
    found = table.scan(request.from_key, request.max_items)
    if schema is None or not len(found.keys):
        return ReadAnswer(_head_of(served, found), found, schema)
    if list(fields) != sorted(set(fields).intersection(range(len(schema.fields)))):
        raise InvalidInput(
            f"fields is {list(fields[:20])}, but must rise, below {len(schema.fields)}"
        )
    if found.read:
        page_items = _COLD_PAGE_BYTES * table.size // max(table.size_bytes, 1) + 1
        found = found.rows(slice(page_items))
    head = _head_of(served, found)
    found = yield from served.disk.load(found)
    if request.max_bytes:
        count = max(found.items.fitting(schema, request.max_bytes, fields), 1)
        found = found.rows(slice(count))
        head.keys = found.keys.tobytes()
        head.priorities = found.priorities.tobytes()
        head.episodes = head.episodes[: _LABEL_BYTES * count]
    if fields:
        found = found._replace(windows=only(schema, found.items, fields, request.plain))
    return ReadAnswer(head, found, schema)


def _head_of(served: ServedTable, found: Found) -> pb.GetResponse:
    table = served.table
    return pb.GetResponse(
        schema=table.schema.proto if table.schema else None,
        key_order=table.key_order,
        stats=served.stats(),
        keys=found.keys.tobytes(),
        priorities=found.priorities.tobytes(),
        episodes=table.labels(found.keys).tobytes(),
    )

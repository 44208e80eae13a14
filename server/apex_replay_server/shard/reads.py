"""The operations that read items and change nothing: Get, Scan and Snapshot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import filters, limits, windows
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection, checked_names, select, selection_of
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import DirectGet
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Operation
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.snapshots import snapshot_responses
from apex_replay_server.table import selecting
from apex_replay_server.table.items import Found
from apex_replay_server.table.table import Table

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


def prepare_filter(served: ServedTable, where: filters.Where | None) -> Operation[None]:
    """Reads the cold items' values that a filter tests, so that the shard waits for no disk."""
    if where and served.table.has_log:
        for read in served.table.prepare_filter(where):
            if read:
                yield from served.disk.read(served.disk.cold_read(read))


def add_view(
    served: ServedTable, window: windows.Window | None, where: filters.Where | None = None
) -> None:
    """A new view takes memory, and may push items out."""
    if served.table.add_view(window, where):
        served.keep_within_budget()


def window_in(request: pb.SampleRequest | pb.GetRequest | pb.ScanRequest) -> windows.Window | None:
    return windows.from_proto(request.window) if request.HasField("window") else None


def get(shard: Shard, request: pb.GetRequest) -> Operation[ReadAnswer]:
    served = shard.table(request.table)
    keys = keys_in(request.keys)
    if request.skips_gone:
        where = filters.from_proto(request.where)
        yield from _prepare_to_choose(shard, served, window_in(request), where)
    elif request.where:
        raise InvalidInput("a Get takes a `where` only with skips_gone")
    return (yield from served.disk.read(_get(served, keys, request)))


def get_directly(
    shard: Shard,
    table: str,
    keys: Ints,
    window: windows.Window | None,
    where: filters.Where | None,
    skips_gone: bool,
) -> Operation[DirectGet | None]:
    """A Local's `get`, with no messages. None if it finds no item, or they are too many."""
    served = shard.table(table)
    if skips_gone:
        yield from _prepare_to_choose(shard, served, window, where)
        keys = keys[served.table.is_drawable(keys, window, where)]
    if not (finding := _find(served.table, keys, window)):
        return None
    found, schema = finding
    found = yield from served.disk.read(served.disk.load(found))
    return found.keys, found.priorities, found.groups(), schema, found.step_keys


def get_if_all_there(
    served: ServedTable, keys: Ints, window: windows.Window | None
) -> DirectGet | None:
    """`get_directly` for a table in memory, or None in place of a refusal. It changes nothing."""
    try:
        finding = _find(served.table, keys, window)
    except InvalidInput:
        return None
    if not finding:
        return None
    found, schema = finding
    return found.keys, found.priorities, found.groups(), schema, found.step_keys


def scan(shard: Shard, request: pb.ScanRequest) -> Operation[ReadAnswer]:
    served = shard.table(request.table)
    check_count("max_items", request.max_items, "items")
    if request.HasField("window") and not request.keys_only:
        raise InvalidInput("a Scan takes a `window` only with keys_only")
    where = filters.from_proto(request.where)
    yield from _prepare_to_choose(shard, served, window_in(request), where)
    if request.keys_only:
        return _list_keys(served, request)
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


def _prepare_to_choose(
    shard: Shard, served: ServedTable, window: windows.Window | None, where: filters.Where | None
) -> Operation[None]:
    """Makes what it takes to tell which items have the window and meet the filter."""
    yield from prepare_filter(served, where)
    if window and served.table.schema:
        windows.schema_of(served.table.schema, window)  # which refuses one that does not fit
        add_view(served, window)
        yield from shard.commit_removals()


def _find(table: Table, keys: Ints, window: windows.Window | None) -> tuple[Found, Schema] | None:
    """The items or their windows, and the schema of those."""
    schema = table.schema
    if schema is None or not 0 < len(keys) <= limits.REQUEST_ITEMS:
        return None
    if window is None:
        return table.get(keys), schema
    if len(keys) > windows.most_draws(schema, window):
        return None
    found = table.windows_around(table.get(keys), window, plain=False)
    return found, windows.schema_of(schema, window)


def _get(served: ServedTable, keys: Ints, request: pb.GetRequest) -> DiskWork[ReadAnswer]:
    # The table may change during the read, so all else is taken from it before.
    table = served.table
    schema = table.schema
    window = window_in(request)
    selection = selection_for(served, window, request.fields)
    if request.skips_gone:
        keys = keys[table.is_drawable(keys, window, filters.from_proto(request.where))]
    found = table.get(keys)
    head = _head_of(served, found)
    if window:
        found = table.windows_around(found, window, request.plain)
        if found.step_keys is not None:
            head.step_keys = found.step_keys.tobytes()
    if selection and len(keys):
        found = selecting.only(found, selection, request.plain)
    return ReadAnswer(head, (yield from served.disk.load(found)), schema)


def _list_keys(served: ServedTable, request: pb.ScanRequest) -> ReadAnswer:
    table = served.table
    where = filters.from_proto(request.where)
    keys = table.drawable_keys(request.from_key, request.max_items, window_in(request), where)
    no_items = table.get(keys[:0])
    head = _head_of(served, no_items)
    head.keys = keys.tobytes()
    return ReadAnswer(head, no_items, table.schema)


def _scan(served: ServedTable, request: pb.ScanRequest) -> DiskWork[ReadAnswer]:
    table = served.table
    schema = table.schema
    fields = tuple(request.fields)
    found = table.scan(request.from_key, request.max_items, filters.from_proto(request.where))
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
        head.episode_ends = head.episode_ends[:count]
    if fields:
        found = selecting.only(found, selection_of(schema, fields), request.plain)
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
        episode_ends=table.episode_ends(found.keys).tobytes(),
    )

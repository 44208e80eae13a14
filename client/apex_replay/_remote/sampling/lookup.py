"""Reading items by key, or all of them in order, rather than by chance."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.sampling.columns import Columns, Recycler
from apex_replay_core import keys as key_rules
from apex_replay_core import limits
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.transport import Items
from apex_replay_proto.v1 import replay_pb2 as pb


class Page(NamedTuple):
    keys: Ints
    priorities: Floats
    columns: Columns
    episodes: Ints | None  # of steps: a row for each, with its episode's name and its position


def get(cluster: Cluster, keys: Ints, recycler: Recycler, deadline: Deadline) -> dict[str, Any]:
    cluster.describe_live(deadline)
    key_rules.check(keys, range(len(cluster.shards)))
    if cluster.schema is None:
        raise InvalidInput(f"table {cluster.table!r} is empty, so every key is gone")
    columns, shards = Columns(cluster.schema, len(keys), recycler), key_rules.shards_of(keys)

    def read(link: Link, rows: Ints) -> None:
        request = pb.GetRequest(table=cluster.table, keys=keys[rows].tobytes())
        link.note_transfer()
        with contextlib.closing(link.transport.get(request, deadline.remaining_s())) as call:
            _checked_head(call, columns.schema)
            columns.fill(call.blocks(), len(rows), rows)

    for link in cluster.shards:
        own = np.flatnonzero(shards == link.index)
        for start in range(0, len(own), limits.REQUEST_ITEMS):
            rows = own[start : start + limits.REQUEST_ITEMS]
            cluster.persist(link, functools.partial(read, link, rows), deadline)
    return columns.data()


def scan(
    cluster: Cluster, link: Link, schema: Schema, request: pb.ScanRequest, deadline: Deadline
) -> Page:
    """`schema` is the table's."""
    asked = schema.only(request.fields) if request.fields else schema

    def read() -> Page:
        link.note_transfer()
        with contextlib.closing(link.transport.scan(request, deadline.remaining_s())) as call:
            head = _checked_head(call, schema)
            cluster.note_stats(link, head.stats)
            keys = from_bytes("keys", head.keys, np.int64)
            columns = Columns(asked, len(keys), Recycler())
            columns.fill(call.blocks(), len(keys), None)
        priorities = from_bytes("priorities", head.priorities, np.float64, len(keys))
        episodes = None
        if schema.has_episodes:
            episodes = from_bytes("episodes", head.episodes, np.int64, 2 * len(keys)).reshape(-1, 2)
        return Page(keys, priorities, columns, episodes)

    return cluster.persist(link, read, deadline)


def _checked_head(call: Items[pb.GetResponse], schema: Schema) -> pb.GetResponse:
    head = call.head()
    if head.HasField("schema"):
        Schema.from_proto(head.schema).check_same(schema)
    return head

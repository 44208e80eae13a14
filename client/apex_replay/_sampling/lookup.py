"""Reading items by key, or all of them in order, rather than by chance."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Call, Link
from apex_replay._flow.deadlines import Deadline
from apex_replay._sampling.columns import Columns, Recycler
from apex_replay_proto import keys as key_rules
from apex_replay_proto import limits
from apex_replay_proto.arrays import Floats, Ints, from_bytes
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb


class Page(NamedTuple):
    keys: Ints
    priorities: Floats
    data: dict[str, Any]


def blocks_of(call: Call, kind: type[framing.Response], first: list[Block]) -> Iterator[Block]:
    """The blocks of a call's first response, which has been read, and of all the others."""
    yield from first
    for message in call:
        yield from framing.read(message, kind)[0]


def get(cluster: Cluster, keys: Ints, recycler: Recycler, deadline: Deadline) -> dict[str, Any]:
    cluster.describe_live(deadline)
    key_rules.check(keys, range(len(cluster.links)))
    if cluster.schema is None:
        raise InvalidInput(f"table {cluster.table!r} is empty, so every key is gone")
    columns, shards = Columns(cluster.schema, len(keys), recycler), key_rules.shards_of(keys)

    def read(link: Link, rows: Ints) -> None:
        request = pb.GetRequest(table=cluster.table, keys=keys[rows].tobytes())
        with link.start("Get", request, deadline.for_grpc()) as call:
            columns.fill(_opened(call, columns.schema)[1], len(rows), rows)

    for link in cluster.links:
        own = np.flatnonzero(shards == link.index)
        for start in range(0, len(own), limits.REQUEST_ITEMS):
            rows = own[start : start + limits.REQUEST_ITEMS]
            cluster.persist(link, functools.partial(read, link, rows), deadline)
    return columns.data()


def scan(
    cluster: Cluster, link: Link, schema: Schema, from_key: int, items: int, deadline: Deadline
) -> Page:
    """Up to so many of a shard's oldest items whose keys are at least `from_key`."""

    def read() -> Page:
        request = pb.ScanRequest(table=cluster.table, from_key=from_key, max_items=items)
        with link.start("Scan", request, deadline.for_grpc()) as call:
            head, blocks = _opened(call, schema)
            cluster.heard(link, head.stats)
            keys = from_bytes("keys", head.keys, np.int64)
            columns = Columns(schema, len(keys), Recycler())
            columns.fill(blocks, len(keys), None)
        priorities = from_bytes("priorities", head.priorities, np.float64, len(keys))
        return Page(keys, priorities, columns.data())

    return cluster.persist(link, read, deadline)


def _opened(call: Call, schema: Schema) -> tuple[pb.GetResponse, Iterator[Block]]:
    if (message := next(call, None)) is None:
        raise Unavailable("the shard gave no answer")
    first, head = framing.read(message, pb.GetResponse)
    if head.HasField("schema"):
        Schema.from_proto(head.schema).check_same(schema)
    return head, blocks_of(call, pb.GetResponse, first)

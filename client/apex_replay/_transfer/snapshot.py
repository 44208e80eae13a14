"""Reads all of a service's tables, as records for a data directory."""

import contextlib
from collections.abc import Iterator

from apex_replay._client import Client
from apex_replay._connection.cluster import Cluster
from apex_replay._flow.deadlines import Deadline
from apex_replay_proto.v1 import replay_pb2 as pb


class Snapshot:
    """Owns the list of tables as it was at the start. It needs every shard. One thread uses it."""

    def __init__(self, client: Client) -> None:
        self._client, cluster, deadline = client, client._cluster, client._core.deadline()
        cluster.find(deadline)
        cluster.wait_for_all(cluster.shards, deadline)
        self.shards = len(cluster.shards)
        self.tables = sorted(cluster.shards[0].description.tables)
        self.size_bytes = sum(_size_bytes(cluster, table, deadline) for table in self.tables)

    def records(self, shard_index: int, table: str) -> Iterator[bytes]:
        transport = self._client._cluster.shards[shard_index].transport
        with contextlib.closing(transport.snapshot(pb.SnapshotRequest(table=table))) as call:
            for response in call:
                yield from response.records


def _size_bytes(cluster: Cluster, table: str, deadline: Deadline) -> int:
    request = pb.DescribeRequest(table=table)
    answers = cluster.call_all(
        cluster.shards,
        lambda link: link.transport.describe(request, deadline.remaining_s()),
        deadline,
    )
    return sum(answer.stats.size_bytes + 8 * answer.stats.size for answer in answers)

"""Copies every table of a service into a new data directory."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Link
from apex_replay._flow.deadlines import Deadline
from apex_replay._transfer.progress import Progress
from apex_replay_proto.disk import directory, manifest
from apex_replay_proto.disk.copying import write_table
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.errors import InvalidInput, ReplayError
from apex_replay_proto.names import is_table_name
from apex_replay_proto.v1 import replay_pb2 as pb


def snapshot(cluster: Cluster, path: Path, deadline: Deadline, progress: Progress) -> int:
    """It needs every shard. Returns the bytes that it has copied."""
    cluster.find(deadline)
    cluster.wait_for_all(cluster.shards, deadline)
    tables, done = sorted(cluster.shards[0].description.tables), 0
    if not all(map(is_table_name, tables)):
        raise ReplayError(f"the service's tables {tables} cannot name folders")
    total = max(sum(_size_bytes(cluster, table, deadline) for table in tables), 1)

    def records(link: Link, table: str) -> Iterator[bytes]:
        nonlocal done
        with contextlib.closing(link.transport.snapshot(pb.SnapshotRequest(table=table))) as call:
            for record in (record for response in call for record in response.records):
                done += len(record)
                progress("copying", min(done / total, 1), f"{done / 1e6:,.1f} MB")
                yield record

    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    root, service = Folder(path), directory.new_service()
    if set(root.names()) - {"lost+found"}:
        raise InvalidInput(f"{path} is not empty; name a new folder")
    names = [directory.shard_name(link.index, len(cluster.shards)) for link in cluster.shards]
    with contextlib.ExitStack() as undo:
        for link, name in zip(cluster.shards, names, strict=True):
            shard = root.make_folder(directory.NEW_PREFIX + name)
            undo.callback(shutil.rmtree, shard.path, ignore_errors=True)
            listed = manifest.Manifest(service, tables)
            for table in tables:
                own = shard.make_folder(directory.TABLE_PREFIX + table)
                listed = listed.with_features(write_table(own, records(link, table)))
            manifest.write(shard, listed)
        undo.pop_all()
    directory.put_in_place(root, names)
    return done


def _size_bytes(cluster: Cluster, table: str, deadline: Deadline) -> int:
    request = pb.DescribeRequest(table=table)
    answers = cluster.call_all(
        cluster.shards,
        lambda link: link.transport.describe(request, deadline.remaining_s()),
        deadline,
    )
    return sum(answer.stats.size_bytes + 8 * answer.stats.size for answer in answers)

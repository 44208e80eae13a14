"""Copies every table of a service into a new data directory."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from apex_replay._deadlines import Deadline, log
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._transfer.progress import Progress
from apex_replay_core.disk import directory, manifest
from apex_replay_core.disk.copying import write_table
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_core.names import is_table_name
from apex_replay_proto.v1 import replay_pb2 as pb

_LOSSES_NAMED = 8


def snapshot(cluster: Cluster, path: Path, deadline: Deadline, progress: Progress) -> int:
    """It needs every shard. Returns the bytes that it has copied."""
    cluster.find(deadline)
    cluster.wait_for_all(cluster.shards, deadline)
    tables, done = sorted(cluster.shards[0].description.tables), 0
    if not all(map(is_table_name, tables)):
        raise ReplayError(f"the service's tables {tables} cannot name folders")
    described = {table: _describe(cluster, table, deadline) for table in tables}
    _check_losses(cluster, described, deadline)
    sizes = (said.stats for own in described.values() for said in own)
    total = max(sum(stats.size_bytes + 8 * stats.size for stats in sizes), 1)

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
            listed = manifest.Manifest(service, tables, origin=link.description.origin)
            for table in tables:
                own = shard.make_folder(directory.TABLE_PREFIX + table)
                listed = listed.with_features(write_table(own, records(link, table)))
            manifest.write(shard, listed)
        deadline.renew()
        cluster.describe_all(deadline)
        _check_no_restart(cluster, described[tables[0]])
        undo.pop_all()
    directory.put_in_place(root, names)
    return done


def note_import(cluster: Cluster, kept: int, deadline: Deadline) -> None:
    """A table that holds just what an import has `kept` is restored, and has no loss to report."""
    links = cluster.describe(cluster.live(), deadline)
    if kept and len(links) == len(cluster.shards) and kept == sum(s.stats.size for s in links):
        request = pb.DescribeRequest(table=cluster.table, is_restored=True)
        cluster.call_each(
            links, lambda link: link.transport.describe(request, deadline.remaining_s())
        )


def _describe(
    cluster: Cluster, table: str, deadline: Deadline, reports_loss: bool = False
) -> list[pb.DescribeResponse]:
    """By shard."""
    request = pb.DescribeRequest(table=table, reports_loss=reports_loss)
    answers = cluster.call_all(
        cluster.shards,
        lambda link: link.transport.describe(request, deadline.remaining_s()),
        deadline,
    )
    return sorted(answers, key=lambda answer: answer.shard_index)


def _check_losses(
    cluster: Cluster, described: dict[str, list[pb.DescribeResponse]], deadline: Deadline
) -> None:
    """Refuses the first snapshot after a shard has lost its items. See LOSSES in replay.proto."""
    lost = [
        (table, said) for table, own in described.items() for said in own if _has_lost(said, own)
    ]
    if not lost:
        return
    what = "; ".join(
        f"shard {said.shard_index} restarted {said.losses.started_empty_s_ago:,.0f} s ago without "
        f"the items that it had of table {table!r}"
        for table, said in lost[:_LOSSES_NAMED]
    )
    if all(said.losses.was_reported for _, said in lost):
        log.warning("the snapshot lacks some items: %s", what)
        return
    for table in {table for table, _ in lost}:
        _describe(cluster, table, deadline, reports_loss=True)
    raise ReplayError(
        f"no snapshot was taken, since {what}. Keep any earlier snapshot. To copy the items that "
        "are left, take the snapshot again; to keep items through a restart, give the service a "
        "data directory."
    )


def _has_lost(said: pb.DescribeResponse, every: list[pb.DescribeResponse]) -> bool:
    losses = said.losses
    if not losses.HasField("started_empty_s_ago"):
        return False
    had_items_s_ago = max(other.losses.had_items_s_ago.get(said.shard_index, 0) for other in every)
    return losses.is_restart or had_items_s_ago > losses.started_empty_s_ago


def _check_no_restart(cluster: Cluster, before: list[pb.DescribeResponse]) -> None:
    """A shard may have restarted after it was asked about its losses, and before its turn."""
    for said, now in zip(before, cluster.instance_ids(), strict=True):
        if not said.has_data_dir and now != said.stats.instance_id:
            raise Unavailable(f"shard {said.shard_index} lost its items during the snapshot")

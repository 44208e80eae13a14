"""Copies every table of a service into a snapshot's folder.

The shards send named files, and say which of the earlier snapshot's to keep. So the client knows
nothing of what is in them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from apex_replay._backend import Backend
from apex_replay._deadlines import Deadline, log
from apex_replay._transfer.import_options import Progress
from apex_replay._transfer.snapshot_writer import SnapshotWriter, locked_folder, replacing
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

_LOSSES_NAMED = 8


def snapshot(
    backend: Backend, path: Path, deadline: Deadline, progress: Progress, force: bool
) -> int:
    """Returns the bytes that it has written. It needs every shard."""
    backend.describe_all(deadline)
    shards = backend.view.shards
    tables = sorted(shards[0].description.tables)
    described = {
        name: backend.ask_each(pb.DescribeRequest(table=name), deadline) for name in tables
    }
    _check_losses(backend, described, deadline)
    sizes = (said.stats for own in described.values() for said in own)
    total = max(sum(stats.size_bytes + 8 * stats.size for stats in sizes), 1)

    def show_progress() -> None:
        done = (writer.written_bytes + writer.kept_bytes) / total
        progress("copying", min(done, 1), f"{writer.written_bytes / 1e6:,.1f} MB")

    with locked_folder(path, force, deadline.remaining_s()) as folder, replacing(folder) as writer:
        for shard, table in itertools.product(shards, tables):
            request = request_for(writer, shard.index, len(shards), table, tables)
            with contextlib.closing(backend.snapshot(shard.index, request)) as responses:
                write_files(writer, responses, show_progress)
        deadline.renew()
        backend.describe_all(deadline)
        if backend.view.shards is not shards:
            raise Unavailable("the service was resharded during the snapshot; take it again")
        _check_no_restart(backend, described[tables[0]])
    return writer.written_bytes


def request_for(
    writer: SnapshotWriter, shard: int, shard_count: int, table: str, tables: list[str]
) -> pb.SnapshotRequest:
    prefix = f"shard-{shard}-of-{shard_count}/table-{table}/"
    wanted = pb.SnapshotRequest.Directory(
        id=writer.id,
        tables=tables,
        old_files=writer.old_names(prefix),
        old_head=writer.old_bytes(prefix + "head"),
    )
    return pb.SnapshotRequest(table=table, directory=wanted)


def write_files(
    writer: SnapshotWriter,
    responses: Iterable[pb.SnapshotResponse],
    on_response: Callable[[], object],
) -> None:
    """Takes the answer to one call."""
    for response in responses:
        by_file = itertools.groupby(response.files, lambda part: (part.path, part.is_kept))
        for (path, is_kept), parts in by_file:
            if is_kept:
                writer.keep(path)
            else:
                writer.append(path, *(part.data for part in parts))
        on_response()
    writer.end_call()


def _check_losses(
    backend: Backend, described: dict[str, list[pb.DescribeResponse]], deadline: Deadline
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
        backend.ask_each(pb.DescribeRequest(table=table, reports_loss=True), deadline)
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


def _check_no_restart(backend: Backend, before: list[pb.DescribeResponse]) -> None:
    """A shard may have restarted after it was asked about its losses, and before its turn."""
    for said, now in zip(before, backend.view.instance_ids(), strict=True):
        if not said.has_data_dir and now != said.stats.instance_id:
            raise Unavailable(f"shard {said.shard_index} lost its items during the snapshot")

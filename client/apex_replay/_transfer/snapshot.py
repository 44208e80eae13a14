"""Copies every table of a service into a new data directory.

The shards send the directory as named files, so the client knows nothing of its format.
"""

import contextlib
import itertools
import re
import secrets
import shutil
from pathlib import Path

from apex_replay._backend import Backend
from apex_replay._deadlines import Deadline, log
from apex_replay._transfer.import_options import Progress
from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_core.file_system import NEW_PREFIX, sync_file, sync_folder
from apex_replay_proto.v1 import replay_pb2 as pb

_LOSSES_NAMED = 8
# No name is empty or starts with a dot, so a path cannot lead out of the directory.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_PATH = re.compile(rf"{_NAME}(/{_NAME}){{0,7}}")


def snapshot(backend: Backend, path: Path, deadline: Deadline, progress: Progress) -> int:
    """Returns the bytes that it has copied. It needs every shard."""
    backend.describe_all(deadline)
    shards = backend.view.shards
    tables = sorted(shards[0].description.tables)
    described = {
        name: backend.ask_each(pb.DescribeRequest(table=name), deadline) for name in tables
    }
    _check_losses(backend, described, deadline)
    sizes = (said.stats for own in described.values() for said in own)
    total = max(sum(stats.size_bytes + 8 * stats.size for stats in sizes), 1)
    wanted = pb.SnapshotRequest.Directory(id=secrets.token_hex(8), tables=tables)
    new = NewDirectory(path)
    try:
        for shard, table in itertools.product(shards, tables):
            request = pb.SnapshotRequest(table=table, directory=wanted)
            with contextlib.closing(backend.snapshot(shard.index, request)) as responses:
                for response in responses:
                    for part in response.files:
                        new.append(part.path, part.data)
                    done = new.size_bytes
                    progress("copying", min(done / total, 1), f"{done / 1e6:,.1f} MB")
            new.sync_files()
        deadline.renew()
        backend.describe_all(deadline)
        _check_no_restart(backend, described[tables[0]])
    except BaseException:
        new.discard()
        raise
    new.put_in_place()
    return new.size_bytes


class NewDirectory:
    """Takes the files that shards send. They get their real names only once all are whole."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {each.name for each in path.iterdir()} - {"lost+found"}:
            raise InvalidInput(f"{path} is not empty; name a new folder")
        self.size_bytes = 0
        self._root = path
        self._open_files: set[Path] = set()  # those that the call under way has begun
        self._folders: set[Path] = set()
        self._top_names: set[str] = set()

    def append(self, name: str, data: bytes) -> None:
        """`name` comes from the network. It may not be that of a file which is already synced."""
        if not _PATH.fullmatch(name):
            raise ReplayError(f"a shard sent the path {name!r:.200}, which a snapshot cannot hold")
        path = self._root / (NEW_PREFIX + name)
        is_new = path not in self._open_files
        if is_new:
            self._top_names.add(name.partition("/")[0])
            path.parent.mkdir(parents=True, exist_ok=True)
            self._folders.update(path.parents[: name.count("/")])
        with open(path, "xb" if is_new else "ab") as file:
            file.write(data)
        self._open_files.add(path)
        self.size_bytes += len(data)

    def sync_files(self) -> None:
        """Ends the files of one call."""
        while self._open_files:
            sync_file(self._open_files.pop())

    def put_in_place(self) -> None:
        root = self._root
        for folder in [*self._folders, root]:
            sync_folder(folder)
        unfinished = [root / (NEW_PREFIX + name) for name in sorted(self._top_names)]
        for path in sorted(unfinished, key=Path.is_file):  # the folders first
            path.rename(root / path.name.removeprefix(NEW_PREFIX))
            sync_folder(root)

    def discard(self) -> None:
        for name in self._top_names:
            path = self._root / (NEW_PREFIX + name)
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()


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

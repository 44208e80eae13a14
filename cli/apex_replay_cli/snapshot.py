"""apex-replay snapshot."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import click

import apex_replay as ar
from apex_replay._transfer.snapshot import Snapshot
from apex_replay_cli import exits, units
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import ByteCounter, showing
from apex_replay_proto.disk import directory, manifest
from apex_replay_proto.disk.copying import write_table
from apex_replay_proto.disk.folder import Folder
from apex_replay_proto.names import is_table_name


@click.command("snapshot")
@click.argument("address")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@connection_flags(timeout_s=20.0, has_table=False)
def command(address: str, folder: Path, connection: Connection) -> None:
    """Copies every table of a running service to DIR on this machine, for use as a --data-dir.

    The service needs no data directory of its own, and goes on serving. Each shard's part of a
    table is copied as it was at one moment.
    """
    exits.unwind_on_signals()
    folder = Path(os.path.expanduser(folder))
    with ar.Client(address, **connection.keywords()) as client, showing() as progress:
        snapshot = Snapshot(client)
        copied = ByteCounter(progress, "copying", snapshot.size_bytes)
        with exits.on_disk_error("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            if set(Folder(folder).names()) - {"lost+found"}:
                raise ar.InvalidInput(f"{folder} is not empty; name a new folder")
            _write(Folder(folder), snapshot, copied)
    tables = ", ".join(snapshot.tables)
    click.echo(f"copied {tables} to {folder} ({units.size(copied.done_bytes)})")
    flags = f"--shards {snapshot.shards} --data-dir {shlex.quote(str(folder))}"
    click.echo(f"to use it: apex-replay serve {flags}, and the table options that it had")


def _write(root: Folder, snapshot: Snapshot, on_bytes: Callable[[int], None]) -> None:
    def records(index: int, table: str) -> Iterator[bytes]:
        for record in snapshot.records(index, table):
            on_bytes(len(record))
            yield record

    if not all(map(is_table_name, snapshot.tables)):
        raise ar.ReplayError(f"the service's tables {snapshot.tables} cannot name folders")
    names = [directory.shard_name(index, snapshot.shards) for index in range(snapshot.shards)]
    service = directory.new_service()
    with contextlib.ExitStack() as undo:
        for index, name in enumerate(names):
            shard = root.make_folder(directory.NEW_PREFIX + name)
            undo.callback(shutil.rmtree, shard.path, ignore_errors=True)
            listed = manifest.Manifest(service, snapshot.tables)
            for table in snapshot.tables:
                own = shard.make_folder(directory.TABLE_PREFIX + table)
                listed = listed.with_features(write_table(own, records(index, table)))
            manifest.write(shard, listed)
        undo.pop_all()
    directory.put_in_place(root, names)

"""apex-replay snapshot."""

import shlex
from pathlib import Path

import click

import apex_replay as ar
from apex_replay_cli import exits, units
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import showing


@click.command("snapshot")
@click.argument("address")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--force",
    is_flag=True,
    help="Replaces the snapshot in DIR, all or nothing. Writes only what is new.",
)
@connection_flags(timeout_s=20.0, has_table=False)
def command(address: str, folder: Path, force: bool, connection: Connection) -> None:
    """Copies every table of a running service to DIR on this machine, for `serve --restore`.

    The service needs no data directory of its own, and goes on serving. Each shard's part of a
    table is copied as it was at one moment.
    """
    exits.unwind_on_signals()
    with ar.Client(address, **connection.keywords()) as client, showing() as progress:
        tables = client.tables()
        with exits.on_disk_error("write to", folder):
            size_bytes = client.snapshot(folder, force=force, progress=progress)
    with ar.Client(address, **connection.keywords(tables[0])) as client:
        shards = len(client.info().shards)
    folder = folder.expanduser()
    click.echo(f"copied {', '.join(tables)} to {folder} ({units.size(size_bytes)} written)")
    flags = f"--shards {shards} --restore {shlex.quote(str(folder))}"
    click.echo(f"to use it: apex-replay serve {flags}")

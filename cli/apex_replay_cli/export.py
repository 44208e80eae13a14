"""apex-replay export."""

from pathlib import Path

import click

import apex_replay as ar
from apex_replay_cli import exits, units
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import showing


@click.command("export")
@click.argument("address")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@connection_flags(timeout_s=20.0)
def command(address: str, file: Path, connection: Connection, force: bool) -> None:
    """Writes a table's items, priorities and episodes, oldest first, to an .npz file.

    The table is not changed, and may be in use: items that are trimmed meanwhile are left out.
    """
    exits.unwind_on_signals()
    with (
        ar.Client(address, **connection.keywords()) as client,
        showing() as progress,
        exits.on_disk_error("write", file),
    ):
        items = client.export_to(file, force=force, progress=progress)
    click.echo(
        f"exported {items:,} items to {file} ({units.size(file.expanduser().stat().st_size)})"
    )

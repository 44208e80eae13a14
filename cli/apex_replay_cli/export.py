"""apex-replay export."""

import os
from pathlib import Path

import click

import apex_replay as ar
from apex_replay._transfer.export import Export
from apex_replay._transfer.npz import writer
from apex_replay._transfer.npz.layout import FileLayout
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
    if os.path.exists(file) and not force:
        raise ar.InvalidInput(f"{file} exists; add --force to replace it")
    exits.unwind_on_signals()
    with ar.Client(address, **connection.keywords()) as client, showing() as progress:
        export = Export(client)
        layout = FileLayout.for_export(export.schema)
        pages = export.pages(lambda n: progress("reading", n / export.size, f"{n:,} items"))
        with exits.on_disk_error("write", file):
            items = writer.write(file, layout, pages, lambda share: progress("writing", share, ""))
    click.echo(f"exported {items:,} items to {file} ({units.size(file.stat().st_size)})")

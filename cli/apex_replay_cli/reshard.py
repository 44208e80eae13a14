"""apex-replay reshard."""

from pathlib import Path

import click

from apex_replay_cli import exits
from apex_replay_cli.progress import showing
from apex_replay_server import reshard


@click.command("reshard")
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.argument("new_folder", metavar="NEW_DIR", type=click.Path(path_type=Path))
@click.option("--shards", type=int, required=True, metavar="N", help="How many NEW_DIR is for.")
def command(folder: Path, new_folder: Path, shards: int) -> None:
    """Writes a stopped data directory or a snapshot anew, for another number of shards.

    Every table keeps its items, priorities, order, episodes, params and counters, under new keys.
    DIR is left as it is.
    """
    exits.unwind_on_signals()
    with exits.on_disk_error("write", new_folder), showing() as progress:
        findings = reshard(folder, new_folder, shards, progress=progress)
    for note in findings.notes:
        click.echo(f"note: {note}")
    for table, items in findings.items.items():
        click.echo(f"table {table!r}: {items:,} items")
    click.echo(f"{new_folder} is ready for `serve --shards {shards}`")

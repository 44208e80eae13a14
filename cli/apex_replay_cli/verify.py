"""apex-replay verify."""

from pathlib import Path

import click

from apex_replay_cli import exits
from apex_replay_cli.progress import showing
from apex_replay_server import verify

_DAMAGE_SHOWN = 100


@click.command("verify")
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
def command(folder: Path) -> None:
    """Checks every byte of a data directory or a snapshot, and changes none.

    The exit status is 1 if anything is damaged; each such file is named.
    """
    with exits.on_disk_error("read"), showing() as progress:
        findings = verify(folder, progress=progress)
    for damage in findings.damage[:_DAMAGE_SHOWN]:
        click.echo(f"DAMAGE: {damage}")
    for note in findings.notes:
        click.echo(f"note: {note}")
    for table, items in findings.items.items():
        click.echo(f"table {table!r}: {items:,} items" + (" intact" if findings.damage else ""))
    if findings.damage:
        click.echo(f"{folder} is damaged. `serve --salvage` keeps what is intact.")
        raise SystemExit(1)
    click.echo(f"{folder} is sound")

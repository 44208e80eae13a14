"""apex-replay verify."""

from pathlib import Path

import click

import apex_replay as ar
from apex_replay_cli import units
from apex_replay_cli.progress import showing
from apex_replay_server.storage import directory
from apex_replay_server.storage.folder import Folder, boot_id
from apex_replay_server.storage.verifying import verify

_DAMAGE_SHOWN = 100


@click.command("verify")
@click.argument("folder", metavar="DIR", type=click.Path(True, False, path_type=Path))
def command(folder: Path) -> None:
    """Checks every byte of a data directory or a snapshot, and changes none.

    The exit status is 1 if anything is damaged; each such file is named.
    """
    done = 0
    try:
        total = max(sum(map(directory.size_bytes, folder.glob("shard-*"))), 1)
        with showing() as progress:

            def advance(size_bytes: int) -> None:
                nonlocal done
                done += size_bytes
                progress("checking", done / total, units.size(done))

            findings = verify(Folder(folder), boot_id(), advance)
    except ar.ReplayError:
        raise
    except OSError as error:
        raise click.ClickException(f"cannot read {error.filename}: {error.strerror}") from None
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

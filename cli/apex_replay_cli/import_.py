"""apex-replay import."""

from pathlib import Path

import click

import apex_replay as ar
from apex_replay._transfer import Import, page_items
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.npz.reader import reading
from apex_replay_cli.progress import showing


@click.command("import")
@click.argument("address")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--priority", metavar="NAME", help="The array of priorities.  [default: priority]")
@click.option("--skip", metavar="NAME", multiple=True, help="An array to leave out; repeatable.")
@connection_flags(timeout_s=20.0)
def command(
    address: str,
    file: Path,
    connection: Connection,
    priority: str | None,
    skip: tuple[str, ...],
) -> None:
    """Adds the items of an .npz file to a table: an export, or any arrays with a row for each item.

    An array named obs/camera becomes the field obs.camera. The whole file is checked first, so a
    bad one changes nothing.
    """
    with ar.Client(address, **connection.keywords()) as client, showing() as progress:
        target, before = Import(client), client.info()
        for phase, take in (("checking", target.check), ("inserting", target.insert)):
            with reading(file, priority, skip) as reader:
                layout, done = reader.layout, 0
                for items, data, priorities in reader.pages(page_items(layout.schema)):
                    try:
                        take(data, priorities, layout.is_exported)
                    except ar.InvalidInput as error:
                        where = f"counting from row {done:,}, " if done else ""
                        raise ar.InvalidInput(f"{where}{error}") from None
                    except (ar.ReplayTimeout, ar.Unavailable) as error:
                        raise type(error)(
                            f"{error}. The first {done:,} items are imported, and perhaps some of "
                            f"the next {items:,}."
                        ) from None
                    done += items
                    progress(phase, done / reader.items, f"{done:,} items")
    source = f"the priorities in {layout.priority!r}" if layout.priority else "the highest priority"
    click.echo(f"imported {done:,} items, with {source}")
    if before.size + done > before.capacity:
        click.echo(
            f"Warning: trims keep only the newest {before.capacity:,}, the capacity", err=True
        )

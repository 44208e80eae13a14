"""apex-replay import."""

from pathlib import Path
from typing import Literal

import click

import apex_replay as ar
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import Progress, notes_to_terminal, showing


@click.command("import")
@click.argument("address")
@click.argument("file", nargs=-1, type=click.Path(path_type=Path))
@click.option("--minari", metavar="ID", help="A Minari dataset on this machine, in place of files.")
@click.option("--priority", metavar="NAME", help="The array of priorities.  [default: priority]")
@click.option(
    "--skip",
    metavar="NAME",
    multiple=True,
    help="Leave out this array, or else all whose names start with NAME; repeatable.",
)
@click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    help="Give an array, or the group OLD/..., another name; repeatable.",
)
@click.option(
    "--episodes",
    is_flag=True,
    help="The rows are steps. An episode ends at terminated or truncated, and with its file.",
)
@click.option(
    "--autoreset",
    type=click.Choice(["next_step", "disabled"]),
    help="With --episodes: whether the row after each end is a reset, which is left out.",
)
@click.option(
    "--keep-newest",
    is_flag=True,
    help="Let the import push out the oldest items, its own included, if it does not fit.",
)
@connection_flags(timeout_s=20.0)
def command(
    address: str,
    file: tuple[Path, ...],
    connection: Connection,
    minari: str | None,
    priority: str | None,
    skip: tuple[str, ...],
    rename: tuple[str, ...],
    episodes: bool,
    autoreset: Literal["next_step", "disabled"] | None,
    keep_newest: bool,
) -> None:
    """Adds the items of .npz files to a table: exports, or any arrays with a row for each item.

    A FILE may be a folder, whose .npz files go in by name: episode_2 before episode_10. An array
    named obs/camera becomes the field obs.camera. Entries with no rows, such as gamma=0.99, are
    left out. All files are checked first, so a bad one changes nothing.
    """
    if minari is None and not file:
        raise click.UsageError("Missing argument 'FILE...', or --minari ID.")
    if minari is not None and (file or priority or skip or rename or episodes or autoreset):
        raise click.UsageError(
            "--minari takes no FILE, --priority, --skip, --rename, --episodes or --autoreset."
        )
    summary = []
    with notes_to_terminal(), showing() as show:

        def progress(phase: str, fraction: float, figures: str) -> None:
            if phase == "imported":
                summary.append(figures)
            else:
                show(phase, fraction, figures)

        if minari is not None:
            _import_minari(address, minari, connection, progress)
        else:
            with ar.Client(address, **connection.keywords()) as client:
                client.import_from(
                    file,
                    priority=priority,
                    skip=skip,
                    rename=[
                        (old, new) for old, _, new in (pair.rpartition("=") for pair in rename)
                    ],
                    episodes=episodes,
                    autoreset=autoreset,
                    keep_newest=keep_newest,
                    progress=progress,
                )
    click.echo(f"imported {summary[0]}")


def _import_minari(address: str, dataset: str, connection: Connection, progress: Progress) -> None:
    try:
        from apex_replay_adapters.minari import import_dataset
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    import_dataset(address, dataset, progress=progress, **connection.keywords())

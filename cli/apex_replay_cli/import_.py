"""apex-replay import."""

from pathlib import Path
from typing import Literal

import click

import apex_replay as ar
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import notes_to_terminal, showing


@click.command("import")
@click.argument("address")
@click.argument("file", nargs=-1, required=True, type=click.Path(path_type=Path))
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
@connection_flags(timeout_s=20.0)
def command(
    address: str,
    file: tuple[Path, ...],
    connection: Connection,
    priority: str | None,
    skip: tuple[str, ...],
    rename: tuple[str, ...],
    episodes: bool,
    autoreset: Literal["next_step", "disabled"] | None,
) -> None:
    """Adds the items of .npz files to a table: exports, or any arrays with a row for each item.

    A FILE may be a folder, whose .npz files go in by name: episode_2 before episode_10. An array
    named obs/camera becomes the field obs.camera. Entries with no rows, such as gamma=0.99, are
    left out. All files are checked first, so a bad one changes nothing.
    """
    summary = []
    with (
        notes_to_terminal(),
        ar.Client(address, **connection.keywords()) as client,
        showing() as show,
    ):

        def progress(phase: str, fraction: float, figures: str) -> None:
            if phase == "imported":
                summary.append(figures)
            else:
                show(phase, fraction, figures)

        client.import_from(
            file,
            priority=priority,
            skip=skip,
            rename=[(old, new) for old, _, new in (pair.rpartition("=") for pair in rename)],
            episodes=episodes,
            autoreset=autoreset,
            progress=progress,
        )
    click.echo(f"imported {summary[0]}")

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
    "--episodes/--no-episodes",
    default=None,
    help="Whether the rows are steps of episodes.  [default: if the files are laid out so]",
)
@click.option(
    "--autoreset",
    type=click.Choice(["next_step", "disabled"]),
    help="For steps: whether the row after each end is a reset, which is left out.",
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
    episodes: bool | None,
    autoreset: Literal["next_step", "disabled"] | None,
    keep_newest: bool,
) -> None:
    """Adds the items of .npz, HDF5 or Parquet files to a table, or those of exports.

    Files of D4RL, robomimic, LeRobot, Dreamer and the like are read as steps of episodes. Any other
    arrays need a row for each item; one named obs/camera becomes the field obs.camera. A FILE may
    be a folder, whose files go in by name: episode_2 before episode_10. All files are checked
    first, so a bad one changes nothing.
    """
    if minari is None and not file:
        raise click.UsageError("Missing argument 'FILE...', or --minari ID.")
    is_for_files = file or priority or skip or rename or autoreset or episodes is not None
    if minari is not None and is_for_files:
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
            _import_minari(address, minari, connection, keep_newest, progress)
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


def _import_minari(
    address: str, dataset: str, connection: Connection, keep_newest: bool, progress: Progress
) -> None:
    try:
        from apex_replay_adapters.minari import import_dataset
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    import_dataset(
        address, dataset, keep_newest=keep_newest, progress=progress, **connection.keywords()
    )

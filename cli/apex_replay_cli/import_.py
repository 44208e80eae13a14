"""apex-replay import."""

from collections.abc import Callable
from pathlib import Path

import click

import apex_replay as ar
from apex_replay._transfer.import_ import Import, Page
from apex_replay._transfer.npz.dataset import Dataset
from apex_replay._transfer.npz.selection import listed
from apex_replay_cli.connection import Connection, connection_flags
from apex_replay_cli.progress import Progress, showing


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
    autoreset: str | None,
) -> None:
    """Adds the items of .npz files to a table: exports, or any arrays with a row for each item.

    A FILE may be a folder, whose .npz files go in by name: episode_2 before episode_10. An array
    named obs/camera becomes the field obs.camera. Entries with no rows, such as gamma=0.99, are
    left out. All files are checked first, so a bad one changes nothing.
    """
    if autoreset and not episodes:
        raise ar.InvalidInput("--autoreset is for steps; add --episodes")
    dataset = Dataset(file, priority, skip, rename, episodes, autoreset)
    if dataset.without_rows:
        click.echo(f"left out, having no rows: {listed(dataset.without_rows)}", err=True)
    if not set(skip).issuperset(dataset.skipped):
        click.echo(f"left out by --skip: {listed(dataset.skipped)}", err=True)
    with ar.Client(address, **connection.keywords()) as client, showing() as progress:
        target, before = Import(client), client.info()
        dataset.read(_Phase("checking", target.check, dataset.items, progress))
        inserting = _Phase("inserting", target.insert, dataset.items, progress)
        try:
            dataset.read(inserting)
        except (ar.InvalidInput, ar.ReplayTimeout, ar.Unavailable) as error:
            raise type(error)(f"{str(error).removesuffix('.')}. {inserting.outcome()}") from None
    sources = " or ".join(
        f"the priorities in {name!r}" if name else "the highest priority"
        for name in dataset.priorities or [None]
    )
    files = f" from {len(dataset.files):,} files" if len(dataset.files) > 1 else ""
    what = f"steps of {dataset.episodes:,} episodes" if dataset.episodes else "items"
    click.echo(f"imported {inserting.done:,} {what}{files}, with {sources}")
    if dataset.breaks:
        click.echo(
            f"Warning: {dataset.breaks:,} episodes end with no flag, where obs is not the "
            "next_obs of the row before",
            err=True,
        )
    if before.size + inserting.done > before.capacity:
        click.echo(
            f"Warning: trims keep only the newest {before.capacity:,}, the capacity", err=True
        )


class _Phase:
    """One pass over the files. Call it with each page, which it gives to `take` and counts.

    It owns that count, and one thread uses it.
    """

    def __init__(
        self,
        name: str,
        take: Callable[[Page], None],
        total: int,
        progress: Progress,
    ) -> None:
        self._name, self._take, self._total, self._progress = name, take, total, progress
        self.done = self._in_flight = 0

    def __call__(self, page: Page) -> None:
        self._in_flight = page.items
        self._take(page)
        self.done, self._in_flight = self.done + page.items, 0
        self._progress(self._name, self.done / self._total, f"{self.done:,} items")

    def outcome(self) -> str:
        doubtful = f", and perhaps some of the next {self._in_flight:,}" if self._in_flight else ""
        return f"The first {self.done:,} items are imported{doubtful}."

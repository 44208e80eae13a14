"""Shows how training goes: a live view on a terminal, and otherwise a line now and then."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

import apex_replay as ar
from apex_replay_cli.demo import settings

_LINE_EVERY_S = 1.0
_BEST_RETURN = 500  # CartPole-v1 truncates there
_BAR_WIDTH = 24


class Progress(NamedTuple):
    elapsed_s: float
    has_finished: bool
    table: ar.TableInfo
    learner: Mapping[str, float]
    actors: Sequence[Mapping[str, float]]


@contextlib.contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
    """Gives a function to call with each new Progress."""
    console = Console()
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda progress: live.update(_view(progress), refresh=True)
        return

    due_s = 0.0

    def print_if_due(progress: Progress) -> None:
        nonlocal due_s
        if progress.elapsed_s >= due_s or progress.has_finished:
            due_s = progress.elapsed_s + _LINE_EVERY_S
            click.echo(_line(progress))

    yield print_if_due


def _line(progress: Progress) -> str:
    actors = " ".join(f"{_whole(actor.get('recent_return')):>3}" for actor in progress.actors)
    return (
        f"{progress.elapsed_s:3.0f} s  items {progress.table.size:7,}  "
        f"updates {progress.learner.get('updates', 0):6,}  actors' returns {actors}  "
        f"greedy {_whole(progress.learner.get('check_return')):>3}"
    )


def _view(progress: Progress) -> Group:
    grid = Table("", box=None, pad_edge=False)
    for heading in ("epsilon", "steps", "recent return"):
        grid.add_column(heading, justify="right", min_width=7)
    grid.add_column()
    for index, actor in enumerate(progress.actors):
        epsilon, steps = f"{settings.exploration_rate(index):.2g}", _whole(actor.get("steps"))
        grid.add_row(f"actor {index}", epsilon, steps, *_return(actor.get("recent_return")))
    grid.add_row("greedy", "0", "", *_return(progress.learner.get("check_return")), style="bold")

    table, updates = progress.table, progress.learner.get("updates", 0)
    sizes = " + ".join(f"{shard.size:,}" if shard.up else "down" for shard in table.shards)
    learning = f"{updates:,} updates" if table.ready else f"waiting for {table.min_size:,} items"
    return Group(
        Text(),
        grid,
        Text(),
        Text(f"replay   {table.size:,} items ({sizes}), {table.sampled:,} sampled"),
        Text(f"learner  {learning}"),
        Text(f"time     {progress.elapsed_s:.0f} s"),
        Text(),
    )


def _return(mean: float | None) -> tuple[str, ProgressBar]:
    style = "green" if mean and mean >= settings.GOAL_RETURN else "yellow"
    bar = ProgressBar(
        _BEST_RETURN, mean or 0, _BAR_WIDTH, complete_style=style, finished_style=style
    )
    return _whole(mean), bar


def _whole(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"

"""Progress of a long command."""

import contextlib
import time
from collections.abc import Callable, Iterator

import click
from rich import progress as bars
from rich.console import Console

from apex_replay_cli import units

# Takes the phase, the share of it that is done, and a few figures.
Progress = Callable[[str, float, str], None]

_LINE_EVERY_S = 2.0


class ByteCounter:
    """Call it with the size of each piece of a phase that is done.

    It owns the count so far, and one thread uses it.
    """

    def __init__(self, progress: Progress, phase: str, total_bytes: int) -> None:
        self.done_bytes = 0
        self._progress, self._phase, self._total_bytes = progress, phase, max(total_bytes, 1)

    def __call__(self, size_bytes: int) -> None:
        self.done_bytes = done = self.done_bytes + size_bytes
        self._progress(self._phase, done / self._total_bytes, units.size(done))


@contextlib.contextmanager
def showing() -> Iterator[Progress]:
    """A bar on a terminal, and a line now and then elsewhere; both on standard error."""
    console, shown_at = Console(stderr=True), dict[str, float]()
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[figures]}"),
    )
    bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task("", total=1, figures="")

    def show(phase: str, share: float, figures: str) -> None:
        if console.is_terminal:
            bar.update(task, description=phase, completed=share, figures=figures)
        elif phase not in shown_at or time.monotonic() > shown_at[phase] + _LINE_EVERY_S:
            shown_at[phase] = time.monotonic()
            click.echo(f"{phase} {min(share, 1):4.0%}  {figures}", err=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show

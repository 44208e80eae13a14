"""Progress of a long command."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import click
from rich import progress as bars
from rich.console import Console

# Takes the phase, the share of it that is done, and a few figures.
Progress = Callable[[str, float, str], None]

_LINE_EVERY_S = 2.0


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


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"Warning: {record.getMessage()}", err=True)


_ECHO = _Echo()


@contextlib.contextmanager
def notes_to_terminal() -> Iterator[None]:
    """Shows the client's warnings as a command's own, with no time before them."""
    log = logging.getLogger("apex_replay")
    log.addHandler(_ECHO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(_ECHO)
        log.propagate = True

"""The arguments of an import, an export and a snapshot."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# How a long call says how far it has got. It takes the phase, the fraction of that which is done,
# and a few figures for a person to read.
Progress = Callable[[str, float, str], object]


def no_progress(phase: str, fraction: float, figures: str) -> None:
    pass


class ImportRequest(NamedTuple):
    """What a user asks an import to read, and how. `Client.import_from` describes each."""

    paths: Sequence[Path]
    priority: str | None
    skip: Sequence[str]
    rename: Sequence[tuple[str, str]]
    episodes: bool | None  # whether the rows are steps; None leaves that to the files
    autoreset: str | None

"""What a user asks an import to read, and how."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    paths: Sequence[Path]
    priority: str | None
    skip: Sequence[str]
    rename: Sequence[tuple[str, str]]
    episodes: bool | None  # whether the rows are steps; None leaves that to the files
    autoreset: str | None

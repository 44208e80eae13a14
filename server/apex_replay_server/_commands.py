"""What the commands `serve`, `verify` and `reshard` do, for a program of the user's own."""

import logging
import numbers
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Unpack

from apex_replay_core import limits
from apex_replay_core import text_files as files
from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_server._server import Server
from apex_replay_server.config import logs, spelling
from apex_replay_server.config.keywords import ServeKeywords
from apex_replay_server.config.options import load
from apex_replay_server.config.settings import ServiceSettings, TableSettings
from apex_replay_server.storage import resharding, snapshot_folder, verifying
from apex_replay_server.storage.folder import Folder, boot_id
from apex_replay_server.storage.table_files import DamageReport

log = logging.getLogger("apex_replay_server")


@dataclass(frozen=True, kw_only=True)
class Option:
    """One option of the service or of a table, from which a launcher can make its own flags."""

    name: str
    default: Any
    help: str


OPTIONS = tuple(
    Option(name=name, default=field.default, help=field.description or "")
    for name, field in (ServiceSettings.model_fields | TableSettings.model_fields).items()
)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What `verify` or `reshard` has found.

    Attributes:
        items: by table, how many are live and intact.
        damage: each fault, with the name of its file. It is empty if all is sound.
        notes: what is no fault, such as a torn last write.
    """

    items: dict[str, int]
    damage: list[str]
    notes: list[str]


def parse_count(text: str) -> int:
    """A count as the options take it: "2M", "50k", "2e6" or "2,000,000"."""
    try:
        return spelling.count(text)
    except ValueError as error:
        raise InvalidInput(f"{text!r} {error}") from None


def serve(**serve_options: Unpack[ServeKeywords]) -> NoReturn:
    """Runs a Server as this process's main program, until an exception such as Ctrl-C's ends it.

    It sets up the process's logging, and prints `listening on HOST:PORT`. With the log_format
    "json", a failure to start is logged, and ends the process with the command's exit status.
    """
    options = load(serve_options, os.environ)
    logs.configure(options.service.log_format)
    log.setLevel(logging.INFO)
    try:
        with Server._of(options) as server:
            print(f"listening on {server._listening}", flush=True)
            while True:
                time.sleep(1)
    except ReplayError as error:
        if options.service.log_format == "text":
            raise
        log.error("%s", error)
        raise SystemExit(2 if isinstance(error, InvalidInput) else 1) from None


def verify(
    data_dir: str | os.PathLike[str], *, progress: Callable[[str, float, str], object] | None = None
) -> Findings:
    """Checks every byte of a data directory or a snapshot that is not in use, and changes none.

    `progress` is as for `Client.export_to`.
    """
    root = _root(data_dir)
    report = DamageReport(on_bytes=_counting(root, "checking", 1, progress))
    found = verifying.verify(root, boot_id(), report)
    return Findings(items=found.items, damage=list(map(str, report.damage)), notes=found.notes)


def reshard(
    data_dir: str | os.PathLike[str],
    new_dir: str | os.PathLike[str],
    shards: int,
    *,
    progress: Callable[[str, float, str], object] | None = None,
) -> Findings:
    """Writes a snapshot, or a data directory that is not in use, as one for this many shards.

    It changes no file. `new_dir` must be empty or absent, and is so again after an error. Damage
    is InvalidInput. `progress` is as for `Client.export_to`.
    """
    root = _root(data_dir)
    new_path = _path("new_dir", new_dir)
    if not isinstance(shards, numbers.Integral) or not 1 <= shards <= limits.SHARDS:
        raise InvalidInput(f"shards is {shards!r:.60}, but must be from 1 to {limits.SHARDS}")
    on_bytes = _counting(root, "resharding", 2, progress)
    found = resharding.reshard(root, new_path, int(shards), boot_id(), time.time(), on_bytes)
    return Findings(items=found.items, damage=[], notes=found.notes)


def _path(name: str, value: str | os.PathLike[str]) -> Path:
    if mistake := files.escape_in(value):
        raise InvalidInput(f"{name} {mistake}")
    return Path(os.path.expanduser(value))


def _root(data_dir: str | os.PathLike[str]) -> Folder:
    if not (path := _path("data_dir", data_dir)).is_dir():
        raise InvalidInput(f"{path} is no folder")
    return snapshot_folder.for_reading(path)


def _counting(
    root: Folder, phase: str, passes: int, progress: Callable[[str, float, str], object] | None
) -> Callable[[int], None]:
    """A function that is told of the bytes read, in so many passes over the directory."""
    total = max(snapshot_folder.size_bytes(root), 1)
    done = 0.0

    def on_bytes(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes / passes
        if progress:
            progress(phase, min(done / total, 1), f"{done / 1e6:,.1f} MB")

    return on_bytes

"""The layout of a data directory: a folder for each shard, and in it a manifest and the tables.

A folder is made under another name and renamed once it is whole, so one that is found is complete.
"""

import contextlib
import json
import logging
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from apex_replay_core import VERSION, snapshot_index
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.file_system import NEW_PREFIX, replace_file
from apex_replay_core.snapshot_index import checksummed_json, json_checksum
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.storage.folder import Folder

log = logging.getLogger("apex_replay_server")

FORMAT = 3  # the one that is written. Every earlier one is read.
MANIFEST = "manifest.json"
TABLE_PREFIX = "table-"
MARK_PREFIX = "has-"  # an empty file beside a shard's folder, which shows when the folder has gone

# The files of a table's folder. Those of the last six kinds are `numbered`.
HEAD = "head"
PARAMS = "params"
RESERVE = "reserve"
LOG = "log"
STATE = "state"
COMPACTED_LOG = "base"
COLUMNS = "columns"
WRITABLE = "writable"
ITEMS = "items"  # only in a snapshot, where they stand for the log

_SHARD = re.compile(r"shard-(0|[1-9][0-9]{0,2})-of-([1-9][0-9]{0,2})")
_MAX_MANIFEST_BYTES = 1 << 20


class Damage(NamedTuple):
    path: Path
    problem: str

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


class Damaged(Exception):
    """Stops a reading at its first Damage."""

    def __init__(self, damage: Damage) -> None:
        super().__init__(
            f"{damage}. Damaged data is neither served nor changed. `apex-replay verify` lists all "
            "that is wrong; put a copy back, or add --salvage to keep what is intact."
        )
        self.damage = damage


# A table's folder


def numbered(kind: str, number: int) -> str:
    return f"{kind}-{number:08}"


def numbers_in(table: Folder, kind: str) -> list[int]:
    names = table.names()
    found = (int(m[1]) for name in names if (m := re.fullmatch(rf"{kind}-([0-9]{{8,18}})", name)))
    return sorted({number for number in found if numbered(kind, number) in names})


def column_files(head: Head) -> list[tuple[int, str, int | None]]:
    """The number and name of each, oldest first; and for the last, how many of its bytes count."""
    listed = head.columns
    numbers = range(listed.first, listed.first + listed.count)
    return [
        (number, numbered(COLUMNS, number), listed.last_bytes if number == numbers[-1] else None)
        for number in numbers
    ]


# A shard's folder


class Manifest(NamedTuple):
    """The format of a shard's folder, whose it is, and the tables in it."""

    service: str  # alike in the shards that were made together; empty for one made alone
    tables: list[str]
    # Names the job whose data this is, where `service` does not. A snapshot or a reshard keeps it.
    origin: str = ""
    format: int = FORMAT

    @property
    def job(self) -> str:
        return self.origin or self.service

    def serialized(self) -> bytes:
        return checksummed_json(self._asdict())


def write_manifest(shard: Folder, manifest: Manifest) -> None:
    replace_file(shard, MANIFEST, [manifest.serialized()])


def read_manifest(shard: Folder) -> Manifest | Damage:
    """A newer format raises InvalidInput, since nothing can be salvaged from it."""
    path = shard.path_of(MANIFEST)
    try:
        with shard.open(MANIFEST) as file:
            data = file.read(_MAX_MANIFEST_BYTES)
        content = json.loads(data)
    except FileNotFoundError:
        return Damage(path, "is missing")
    except (ValueError, RecursionError):
        return Damage(path, "is not JSON" if data else "is empty")
    if not isinstance(content, dict):
        content = {}
    version = content.get("format")
    is_known = version in range(1, FORMAT + 1)
    if content.pop("checksum", None) != json_checksum(content):
        claim = "" if is_known else f", and says format {version!r:.20} for {FORMAT}"
        return Damage(path, f"fails its checksum{claim}")
    if not is_known:
        raise InvalidInput(
            f"{path} has format {version!r:.20}, but apex-replay {VERSION} reads only up to "
            f"format {FORMAT}; upgrade it"
        )
    service = content.get("service")
    tables = content.get("tables")
    if not isinstance(service, str) or not isinstance(tables, list):
        return Damage(path, "lacks its service or its tables")
    origin = str(content.get("origin", ""))
    return Manifest(service, list(map(str, tables)), origin, content["format"])


def table_names(shard: Folder) -> list[str]:
    names = (n for n in shard.names() if n.startswith(TABLE_PREFIX) and shard.has_folder(n))
    return [name.removeprefix(TABLE_PREFIX) for name in names]


def table_folder(shard: Folder, table: str) -> str | None:
    """The name of the table's folder, which has NEW_PREFIX if a crash came before its renaming."""
    names = shard.names()
    name = TABLE_PREFIX + table
    if name in names:
        return name
    is_whole = NEW_PREFIX + name in names and HEAD in shard.child(NEW_PREFIX + name).names()
    return NEW_PREFIX + name if is_whole else None


def size_bytes(shard: Path) -> int:
    size = 0
    for file in shard.glob(f"{TABLE_PREFIX}*/*"):
        with contextlib.suppress(FileNotFoundError):  # a running shard has just removed it
            size += file.lstat().st_size
    return size


# The directory itself


def shard_name(index: int, count: int) -> str:
    return f"shard-{index}-of-{count}"


def new_service() -> str:
    return secrets.token_hex(8)


def shards_in(root: Folder) -> list[tuple[int, int]]:
    """The index and the count of each shard whose folder is there, or should be."""
    matches = (_SHARD.fullmatch(name.removeprefix(MARK_PREFIX)) for name in root.names())
    return sorted({(int(match[1]), int(match[2])) for match in matches if match})


def stored_shards(root: Folder) -> list[tuple[int, int]]:
    """As `shards_in`, for a folder that must be a finished data directory."""
    _check_finished(root)
    if not (shards := shards_in(root)):
        raise InvalidInput(f"{root.path} is no data directory: it has no folder shard-I-of-N")
    return shards


def foreign_shards(root: Folder, names: Sequence[str]) -> list[Damage]:
    """Those of these shards' folders that come from another service than the first."""
    found = {name: read_manifest(root.child(name)) for name in names if root.has_folder(name)}
    services = {n: m.service for n, m in found.items() if isinstance(m, Manifest) and m.service}
    first = next(iter(services), "")
    others = (name for name, service in services.items() if service != services[first])
    return [Damage(root.path / name, f"is of another service than {first}") for name in others]


def prepare_path(path: Path, indices: Sequence[int], count: int, salvage: bool) -> None:
    """Makes a data directory ready for this machine's shards, before any of them starts."""
    try:
        # Other users of the machine could otherwise read here what the token keeps from them.
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # its parent need not be ours to read
            Folder(path.parent).sync_names()
        prepare(Folder(path), indices, count, salvage)
    except Damaged as error:
        raise InvalidInput(str(error)) from None
    except OSError as error:
        cause = "it is a file" if os.path.isfile(path) else error.strerror
        raise Unavailable(f"cannot use {path} as the data_dir: {cause}") from None


def prepare(root: Folder, indices: Sequence[int], count: int, salvage: bool) -> None:
    """Makes any of these shards' folders that are missing. Refuses another service's directory."""
    names = root.names()
    if any(map(snapshot_index.is_snapshot_file, names)):
        raise InvalidInput(
            f"{root.path} is a snapshot's folder, so it cannot be a data_dir. Start from it with "
            "--restore, or restore=..., which only reads it; a data_dir beside that gets a copy."
        )
    _check_finished(root)
    known = shards_in(root)
    if MANIFEST in names and table_names(root):
        raise InvalidInput(f"{root.path} is one shard's folder; give its parent as the data_dir")
    if other := next((found for _, found in known if found != count), None):
        raise InvalidInput(
            f"{root.path} holds the data of {other} shards, not {count}. Start with {other}, or "
            f"with another data_dir; `apex-replay reshard DIR NEW_DIR --shards {count}` makes one."
        )
    own = [shard_name(index, count) for index in indices]
    absent = [name for name in own if name not in names]
    damages = foreign_shards(root, own)
    for name in absent:
        # Peers may share a directory, and each makes its own folder when it first starts.
        is_expected = MARK_PREFIX + name in names or (known and len(own) == count)
        if is_expected and NEW_PREFIX + name not in names:
            damages.append(Damage(root.path / name, "is missing"))
    for damage in damages:
        if not salvage:
            raise Damaged(damage)
        log.warning("salvaging: %s", damage)
    if len(absent) == count:
        manifest = Manifest(new_service(), [])
    else:
        manifest = Manifest("", [], origin=new_service())
    for name in absent:
        new = NEW_PREFIX + name
        # Folders are renamed only once all are whole, so a crash among the renamings is finished.
        is_whole = known and new in names and MANIFEST in root.child(new).names()
        if not is_whole:
            write_manifest(root.make_folder(new), manifest)
    put_in_place(root, own)


def put_in_place(root: Folder, shards: Sequence[str]) -> None:
    """Gives these shards' folders their names and marks, if they lack them."""
    names = set(root.names())
    if all({name, MARK_PREFIX + name} <= names for name in shards):
        return
    root.sync_names()
    for name in sorted(set(shards) - names):
        root.rename(NEW_PREFIX + name, name)
        root.sync_names()
    for name in shards:
        root.create(MARK_PREFIX + name)
    root.sync_names()


def _check_finished(root: Folder) -> None:
    if shards_in(root):
        return
    for name in root.names():
        if name.startswith(f"{NEW_PREFIX}shard-") and table_names(root.child(name)):
            raise InvalidInput(f"{root.path} holds a snapshot or a reshard that was never finished")

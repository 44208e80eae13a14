"""The layout of a data directory: a folder for each shard, and in it one for each table.

A folder is made under another name and renamed once it is whole, so one that is found is complete.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from apex_replay_core.disk import files, manifest
from apex_replay_core.disk.files import Damage, Damaged
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.manifest import Manifest
from apex_replay_core.errors import InvalidInput

log = logging.getLogger("apex_replay_server")

TABLE_PREFIX, NEW_PREFIX = "table-", "new-"
# An empty file beside a shard's folder shows when that has gone.
_MARK_PREFIX = "has-"
_SHARD = re.compile(r"shard-(0|[1-9][0-9]{0,2})-of-([1-9][0-9]{0,2})")


def shard_name(index: int, count: int) -> str:
    return f"shard-{index}-of-{count}"


def shards_in(root: Folder) -> list[tuple[int, int]]:
    """The index and the count of each that is there, or that should be."""
    matches = (_SHARD.fullmatch(name.removeprefix(_MARK_PREFIX)) for name in root.names())
    return sorted({(int(match[1]), int(match[2])) for match in matches if match})


def size_bytes(shard: Path) -> int:
    size = 0
    for file in shard.glob(f"{TABLE_PREFIX}*/*"):
        with contextlib.suppress(FileNotFoundError):  # a running shard has just removed it
            size += file.lstat().st_size
    return size


def table_names(shard: Folder) -> list[str]:
    names = (n for n in shard.names() if n.startswith(TABLE_PREFIX) and shard.has_folder(n))
    return [name.removeprefix(TABLE_PREFIX) for name in names]


def table_folder(shard: Folder, table: str) -> str | None:
    """Its name, which is another than usual if a crash came just before its renaming."""
    name, names = TABLE_PREFIX + table, shard.names()
    if name in names:
        return name
    is_whole = NEW_PREFIX + name in names and files.HEAD in shard.child(NEW_PREFIX + name).names()
    return NEW_PREFIX + name if is_whole else None


def check_finished(root: Folder) -> None:
    for name in () if shards_in(root) else root.names():
        if name.startswith(f"{NEW_PREFIX}shard-") and table_names(root.child(name)):
            raise InvalidInput(f"{root.path} holds a snapshot or a reshard that was never finished")


def stored_shards(root: Folder) -> list[tuple[int, int]]:
    """As `shards_in`, for a folder that must be a finished data directory."""
    check_finished(root)
    if not (shards := shards_in(root)):
        raise InvalidInput(f"{root.path} is no data directory: it has no folder shard-I-of-N")
    return shards


def foreign_shards(root: Folder, names: Sequence[str]) -> list[Damage]:
    """Those of these shards' folders that come from another service than the first."""
    found = {name: manifest.read(root.child(name)) for name in names if root.has_folder(name)}
    services = {n: m.service for n, m in found.items() if isinstance(m, Manifest) and m.service}
    first = next(iter(services), "")
    others = (name for name, service in services.items() if service != services[first])
    return [Damage(root.path / name, f"is of another service than {first}") for name in others]


def prepare(root: Folder, indices: Sequence[int], count: int, salvage: bool) -> None:
    """Makes any of these shards' folders that are missing. Refuses another service's directory."""
    check_finished(root)
    known, names = shards_in(root), root.names()
    if manifest.NAME in names and table_names(root):
        raise InvalidInput(f"{root.path} is one shard's folder; give its parent as the data_dir")
    if other := next((found for _, found in known if found != count), None):
        raise InvalidInput(
            f"{root.path} holds the data of {other} shards, not {count}. Start with {other}, or "
            f"with another data_dir; `apex-replay reshard DIR NEW_DIR --shards {count}` makes one."
        )
    own = [shard_name(index, count) for index in indices]
    absent, damages = [name for name in own if name not in names], foreign_shards(root, own)
    for name in absent:
        # Peers may share a directory, and each makes its own folder when it first starts.
        is_expected = _MARK_PREFIX + name in names or (known and len(own) == count)
        if is_expected and NEW_PREFIX + name not in names:
            damages.append(Damage(root.path / name, "is missing"))
    for damage in damages:
        if not salvage:
            raise Damaged(damage)
        log.warning("salvaging: %s", damage)
    service = new_service() if len(absent) == count else ""
    for name in absent:
        new = NEW_PREFIX + name
        if new not in names or manifest.NAME not in root.child(new).names() or not known:
            manifest.write(root.make_folder(new), Manifest(service, []))
    put_in_place(root, own)


def new_service() -> str:
    return secrets.token_hex(8)


def put_in_place(root: Folder, shards: Sequence[str]) -> None:
    """Gives these shards' folders their names and marks, if they lack them."""
    names = root.names()
    if not all({name, _MARK_PREFIX + name} <= set(names) for name in shards):
        root.sync_names()
        for name in sorted(set(shards) - set(names)):
            root.rename(NEW_PREFIX + name, name)
            root.sync_names()
        for name in shards:
            root.create(_MARK_PREFIX + name)
        root.sync_names()

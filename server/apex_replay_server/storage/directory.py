"""The layout of a data directory: a folder for each shard, and in it one for each table.

A folder is made under another name and renamed once it is whole, so one that is found is complete.
"""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_server.storage import files, manifest
from apex_replay_server.storage.files import Damage, Damaged
from apex_replay_server.storage.folder import Folder

log = logging.getLogger("apex_replay_server")

TABLE_PREFIX, NEW_PREFIX = "table-", "new-"
_SHARD = re.compile(r"shard-(0|[1-9][0-9]{0,2})-of-([1-9][0-9]{0,2})")
_LOCK = "lock"
# A shard whose parent was killed takes a moment to notice, and to save.
_LOCK_WAIT_S = 3.0


def shard_name(index: int, count: int) -> str:
    return f"shard-{index}-of-{count}"


def shards_in(root: Folder) -> list[tuple[int, int]]:
    """The index and the count of each."""
    matches = (_SHARD.fullmatch(name) for name in root.names())
    return sorted((int(match[1]), int(match[2])) for match in matches if match)


def size_bytes(shard: Path) -> int:
    return sum(file.lstat().st_size for file in shard.glob(f"{TABLE_PREFIX}*/*"))


def table_names(shard: Folder) -> list[str]:
    return [n.removeprefix(TABLE_PREFIX) for n in shard.names() if n.startswith(TABLE_PREFIX)]


def table_folder(shard: Folder, table: str) -> str | None:
    """Its name, which is another than usual if a crash came just before its renaming."""
    name, names = TABLE_PREFIX + table, shard.names()
    if name in names:
        return name
    is_whole = NEW_PREFIX + name in names and files.HEAD in shard.child(NEW_PREFIX + name).names()
    return NEW_PREFIX + name if is_whole else None


def prepare(root: Folder, indices: Sequence[int], count: int, salvage: bool) -> None:
    """Sees that these shards have folders, unless the directory is another service's."""
    present, names = shards_in(root), root.names()
    if manifest.NAME in names and table_names(root):
        raise InvalidInput(f"{root.path} is one shard's folder; give its parent as the data_dir")
    if other := next((found for _, found in present if found != count), None):
        raise InvalidInput(
            f"{root.path} holds the data of {other} shards, not {count}. Start with {other}, or "
            "with another data_dir. To change the number, `export` the tables and `import` them."
        )
    absent = [name for index in indices if (name := shard_name(index, count)) not in names]
    for name in absent:
        if NEW_PREFIX + name in names or not present:
            continue
        damage = Damage(root.path / name, "is missing")
        if len(indices) == count and not salvage:
            raise Damaged(damage)
        # Peers may share a directory, or each have its own.
        log.warning("%s, though other shards' data is there; starting it empty", damage)
    for name in absent:
        new = NEW_PREFIX + name
        if new not in names or not table_names(root.child(new)):  # else it is a snapshot's
            manifest.write(root.make_folder(new), [])
        elif not present:
            raise InvalidInput(f"{root.path} holds a snapshot that was never finished")
    root.sync_names()
    for name in absent:
        root.rename(NEW_PREFIX + name, name)
        root.sync_names()


@contextlib.contextmanager
def locked(shard: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    lock = filelock.FileLock(shard / _LOCK)
    try:
        lock.acquire(timeout=_LOCK_WAIT_S)
    except filelock.Timeout:
        raise Unavailable(
            f"{shard} is in use by a running service. Stop that one, or use another directory; "
            "`apex-replay snapshot` copies a running service's data."
        ) from None
    try:
        yield
    finally:
        lock.release()

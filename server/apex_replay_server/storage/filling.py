"""Fills a data directory from a snapshot, before any of this machine's shards starts.

The new shards' folders are written aside, and take the old ones' place only once all are whole. A
crash leaves the old folders, or the new ones, or a directory that a start refuses since it lacks a
shard. In each case the same command can be run again.
"""

import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from apex_replay_core import snapshot_index
from apex_replay_core.errors import InvalidInput
from apex_replay_server.storage import directory, locking, restore_source
from apex_replay_server.storage.directory import MARK_PREFIX, TABLE_PREFIX, Manifest
from apex_replay_server.storage.folder import Folder, boot_id
from apex_replay_server.storage.restore_source import RestoreSource, naming_errors
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.storage.verifying import table_folders

# An empty file in a shard's folder, until a start accepts that. Such a folder is only a copy, so a
# start that was refused or killed needs no allow_drop to be tried again.
UNSERVED = "unserved"

_WORK_PREFIX = "restoring-"
_OLD_PREFIX = "old-"
# What a shard puts into its folder, and the hidden files that file systems add.
_OF_A_SHARD = re.compile(
    rf"(new-|damaged-[0-9]+-)?({TABLE_PREFIX}|{re.escape(directory.MANIFEST)}).*"
    rf"|{locking.LOCK}|{UNSERVED}|\..*"
)


def fill(
    root: Folder,
    source: RestoreSource,
    indices: Sequence[int],
    count: int,
    *,
    allow_drop: bool,
    salvage: bool,
) -> None:
    """Replaces the folders of these shards, of `count`. A refusal leaves the old ones unchanged."""
    own = {index: directory.shard_name(index, count) for index in indices}
    work = root.child(_WORK_PREFIX + own[indices[0]])
    with naming_errors(root.path):
        _check_place(root, source)
        root.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        work.path.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(locking.locked(work.path))
            stack.callback(shutil.rmtree, work.path, ignore_errors=True)
            old = _to_replace(root, indices, count)
            with contextlib.ExitStack() as old_locks:
                for name in filter(root.has_folder, old):
                    _check_only_of_a_shard(root.child(name))
                    old_locks.enter_context(locking.locked(root.path / name))
                if not allow_drop:
                    _check_no_items(root, old, source)
                new = {index: work.make_folder(name) for index, name in own.items()}
                _write_shards(new, count, source, salvage)
            _swap(root, work, list(old), list(own.values()))


def _check_place(root: Folder, source: RestoreSource) -> None:
    if root.path.resolve().is_relative_to(Path(source.path).resolve()):
        raise InvalidInput(
            f"data_dir is {root.path}, which would change {source.path}, and restore only reads. "
            "Give a data_dir outside it."
        )
    names = root.names() if root.path.is_dir() else []
    if directory.MANIFEST in names or any(map(snapshot_index.is_snapshot_file, names)):
        raise InvalidInput(
            f"data_dir is {root.path}, which is the folder of a snapshot or of one shard. Give "
            "--restore another data_dir to fill."
        )


def _to_replace(root: Folder, indices: Sequence[int], count: int) -> dict[str, int]:
    """The shards' folders that must go, each with its index. Those of peers are theirs to fill."""
    found = directory.shards_in(root)
    if len(indices) < count:
        if other := next((own for _, own in found if own != count), None):
            raise InvalidInput(
                f"{root.path} holds the data of {other} shards, not {count}, and one of several "
                "peers cannot replace that. Empty it, or give another data_dir."
            )
        found = [shard for shard in found if shard[0] in indices]
    return {directory.shard_name(*shard): shard[0] for shard in found}


def _check_only_of_a_shard(shard: Folder) -> None:
    """allow_drop is consent to lose items, and not the user's files or the snapshot itself."""
    for name in shard.names():
        if not _OF_A_SHARD.fullmatch(name):
            raise InvalidInput(
                f"a restore would replace {shard.path}, but {name!r} in it is no part of a data "
                "directory. Move that elsewhere, or give another data_dir."
            )


def _check_no_items(root: Folder, shards: dict[str, int], source: RestoreSource) -> None:
    for name, index in shards.items():
        shard = root.child(name)
        if root.has_folder(name) and UNSERVED not in shard.names() and _has_items(shard, index):
            raise InvalidInput(
                f"data_dir is {root.path}, which has items that a restore of {source.path} would "
                "drop. To go on with those items, leave restore out. To lose them for good, add "
                "--allow-drop, or allow_drop=True."
            )


def _has_items(shard: Folder, index: int) -> bool:
    """Damage counts as items, since it may hide some."""
    report = DamageReport()
    for folder in filter(None, table_folders(shard, report).values()):
        stored = StoredTable(folder, index, boot_id(), report)
        if any(stored.live_blocks()):
            return True
        for _ in stored.later_priorities():  # which reads a queue's leases
            pass
        if stored.leases and stored.leases.ByteSize():
            return True
    return bool(report.damage)


def _write_shards(new: dict[int, Folder], count: int, source: RestoreSource, salvage: bool) -> None:
    with restore_source.opened(source, salvage) as found:
        for table in found.tables:
            name = TABLE_PREFIX + table
            own = found.shards_with(table, new, count)
            found.copy(table, count, {index: new[index].make_folder(name) for index in own})
    # A peer cannot agree on a name with the others, and gets none, as when it makes its own folder.
    service = directory.new_service() if len(new) == count else ""
    for index, shard in new.items():
        shard.create(UNSERVED)
        tables = directory.table_names(shard)
        directory.write_manifest(shard, Manifest(service, tables, source.job_of(index)))


def _swap(root: Folder, work: Folder, old: list[str], new: list[str]) -> None:
    """All the old folders go before any new one comes, so that no start can serve some of each."""
    for name in new:
        root.create(MARK_PREFIX + name)
    root.sync_names()
    for name in filter(root.has_folder, old):
        shutil.rmtree(work.path / (_OLD_PREFIX + name), ignore_errors=True)
        root.rename(name, f"{work.path.name}/{_OLD_PREFIX}{name}")
    root.sync_names()
    for name in set(old) - set(new):
        root.remove(MARK_PREFIX + name)
    for name in new:
        root.rename(f"{work.path.name}/{name}", name)
    root.sync_names()
    work.sync_names()

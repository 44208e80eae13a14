"""Checks a data directory as a start would, but to the end, and without changing it."""

from dataclasses import dataclass, field

from apex_replay_server.storage import directory, locking
from apex_replay_server.storage.directory import Damage, Manifest
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport


@dataclass
class Census:
    """What `verify` or `reshard` has found so far."""

    items: dict[str, int] = field(default_factory=dict)  # that are live and intact, by table
    notes: list[str] = field(default_factory=list)


def verify(root: Folder, boot_id: int, report: DamageReport) -> Census:
    shards = directory.stored_shards(root)
    count = shards[0][1]
    names = [directory.shard_name(*shard) for shard in shards]
    census = Census()
    for damage in directory.foreign_shards(root, names):
        report.add(damage)
    if len(shards) < count:
        census.notes.append(f"this has only {len(shards)} of {count} shards, as for --peers")
    for (index, own_count), name in zip(shards, names, strict=True):
        shard = root.child(name)
        if own_count != count:
            report.add(Damage(shard.path, f"does not belong with {count} shards"))
        if not root.has_folder(name):
            report.add(Damage(shard.path, "is missing"))
            continue
        with locking.locked_for_reading(shard.path):
            verify_shard(shard, index, boot_id, report, census)
    return census


def verify_shard(
    shard: Folder, index: int, boot_id: int, report: DamageReport, census: Census
) -> None:
    for table, folder in table_folders(shard, report).items():
        census.items.setdefault(table, 0)
        if folder is None:
            continue
        stored = StoredTable(folder, index, boot_id, report)
        census.items[table] += sum(len(each.keys) for each in stored.live_blocks())
        for _ in stored.later_priorities():
            pass
        for _ in stored.later_columns():
            pass
        if stored.leases:
            returned = stored.leased_blocks(stored.leases.returned_spans)
            census.items[table] += sum(len(each.keys) for each in returned)
        census.items[table] += sum(entry.items for entry in stored.unstored)
        stored.params()
        if torn := stored.log.torn:
            path = folder.path / torn
            census.notes.append(f"{path} ends in a torn write, which a start will cut off")


def table_folders(shard: Folder, report: DamageReport) -> dict[str, Folder | None]:
    """The folder of each table that the shard has or lists, even if it was last left out."""
    manifest = directory.read_manifest(shard)
    if isinstance(manifest, Damage):
        report.add(manifest)
    listed = manifest.tables if isinstance(manifest, Manifest) else []
    folders = {}
    for table in sorted({*listed, *directory.table_names(shard)}):
        name = directory.table_folder(shard, table)
        if name is None:
            report.add(Damage(shard.path / (directory.TABLE_PREFIX + table), "is missing"))
        folders[table] = shard.child(name) if name else None
    return folders

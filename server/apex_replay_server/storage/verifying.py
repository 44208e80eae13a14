"""Checks a data directory as a start would, but to the end, and without changing it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from apex_replay_core.disk import directory, manifest, records
from apex_replay_core.disk.files import Damage
from apex_replay_core.disk.folder import Folder
from apex_replay_server.storage import locking
from apex_replay_server.storage.reader import Reader


@dataclass
class Findings:
    items: dict[str, int] = field(default_factory=dict)  # that are live and intact, by table
    damage: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(root: Folder, boot_id: int, on_bytes: Callable[[int], None]) -> Findings:
    shards, findings = directory.stored_shards(root), Findings()
    count, names = shards[0][1], [directory.shard_name(*shard) for shard in shards]
    findings.damage += directory.foreign_shards(root, names)
    if len(shards) < count:
        findings.notes.append(f"this has only {len(shards)} of {count} shards, as for --peers")
    for (index, own_count), name in zip(shards, names, strict=True):
        shard = root.child(name)
        if own_count != count:
            findings.damage.append(Damage(shard.path, f"does not belong with {count} shards"))
        if not root.has_folder(name):
            findings.damage.append(Damage(shard.path, "is missing"))
            continue
        with locking.locked_for_reading(shard.path):
            verify_shard(shard, index, boot_id, on_bytes, findings)
    return findings


def verify_shard(
    shard: Folder, index: int, boot_id: int, on_bytes: Callable[[int], None], findings: Findings
) -> None:
    if isinstance(found := manifest.read(shard), Damage):
        findings.damage.append(found)
    listed = [] if isinstance(found, Damage) else found.tables
    for table in sorted({*listed, *directory.table_names(shard)}):
        findings.items.setdefault(table, 0)
        if (name := directory.table_folder(shard, table)) is None:
            path = shard.path / (directory.TABLE_PREFIX + table)
            findings.damage.append(Damage(path, "is missing"))
            continue
        reader = Reader(shard.child(name), index, boot_id, findings.damage.append, on_bytes)
        findings.items[table] += _live_items(reader)
        reader.params()
        if reader.torn:
            path = shard.path / name / reader.torn
            findings.notes.append(f"{path} ends in a torn write, which a start will cut off")


def _live_items(reader: Reader) -> int:
    count, cleared_key, returned = 0, reader.head.cleared_key, list[int]()
    for parsed in reader.log():
        if parsed.kind == "loans":
            returned = [parsed.record.loans.returned]
        elif parsed.kind == "deleted":
            gone = records.keys_of(parsed.record.deleted.keys)
            count -= int((gone >= reader.head.first_key).sum())
        else:
            items = parsed.record.items
            if items.cleared_key > cleared_key:
                count, cleared_key = 0, items.cleared_key
            count += int((records.item_keys(items, parsed.items) >= reader.head.first_key).sum())
    saved = [parsed.record.loans.returned for parsed in reader.state() if parsed.kind == "loans"]
    return max(count, 0) + sum(returned or saved[-1:])

"""Checks a data directory as a start would, but to the end, and without changing it."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import dataclass, field

from apex_replay_proto import keys
from apex_replay_proto.errors import InvalidInput
from apex_replay_server.storage import directory, manifest
from apex_replay_server.storage.files import Damage
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.reader import Reader


@dataclass
class Findings:
    items: dict[str, int] = field(default_factory=dict)  # that are live and intact, by table
    damage: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(root: Folder, boot_id: int, on_bytes: Callable[[int], None]) -> Findings:
    shards, findings = directory.shards_in(root), Findings()
    if not shards:
        raise InvalidInput(f"{root.path} is no data directory: it has no folder shard-I-of-N")
    count = shards[0][1]
    for index in range(count):
        if (index, count) not in shards:
            path = root.path / directory.shard_name(index, count)
            if len(shards) > 1:
                findings.damage.append(Damage(path, "is missing"))
            else:
                findings.notes.append(f"{path} is not here, which is right for one of --peers")
    for index, own_count in shards:
        shard = root.child(directory.shard_name(index, own_count))
        if own_count != count:
            findings.damage.append(Damage(shard.path, f"does not belong with {count} shards"))
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(directory.locked(shard.path))
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EACCES):
                    raise
            verify_shard(shard, index, boot_id, on_bytes, findings)
    return findings


def verify_shard(
    shard: Folder, index: int, boot_id: int, on_bytes: Callable[[int], None], findings: Findings
) -> None:
    listed = manifest.read(shard)
    if isinstance(listed, Damage):
        findings.damage.append(listed)
        listed = []
    for table in sorted({*listed, *directory.table_names(shard)}):
        findings.items.setdefault(table, 0)
        if (name := directory.table_folder(shard, table)) is None:
            path = shard.path / (directory.TABLE_PREFIX + table)
            findings.damage.append(Damage(path, "is missing"))
            continue
        reader = Reader(shard.child(name), index, boot_id, findings.damage.append, on_bytes)
        findings.items[table] += _live_items(reader)
        for _ in reader.state():
            pass
        reader.params()
        if reader.torn:
            path = shard.path / name / reader.torn
            findings.notes.append(f"{path} ends in a torn write, which a start will cut off")


def _live_items(reader: Reader) -> int:
    count, cleared_key = 0, reader.head.cleared_key
    for parsed in reader.log():
        if parsed.kind == "items":
            items = parsed.record.items
            if items.cleared_key > cleared_key:
                count, cleared_key = 0, items.cleared_key
            gone = max((reader.head.first_key - items.first_key) // keys.STEP, 0)
            count += max(parsed.items - gone, 0)
    return count

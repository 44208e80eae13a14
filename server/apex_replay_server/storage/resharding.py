"""Writes a data directory anew for another number of shards, a table at a time.

The new shards' folders get their names only once all of them are whole.
"""

import contextlib
import functools
import heapq
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from apex_replay_core import keys, names
from apex_replay_core.codec import blocks
from apex_replay_core.disk import directory, manifest
from apex_replay_core.disk.copying import TableWriter
from apex_replay_core.disk.files import Damage, serialized
from apex_replay_core.disk.folder import Folder
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head, Items, Record
from apex_replay_server.storage import locking, modes, placement
from apex_replay_server.storage.contents import params_records
from apex_replay_server.storage.live_items import LiveItems, Part
from apex_replay_server.storage.reader import Reader
from apex_replay_server.storage.verifying import Findings
from apex_replay_server.table.capacity import Shard
from apex_replay_server.table.footprint import INDEX_BYTES
from apex_replay_server.table.store.log_index import STATE_BYTES

_SUMMED = ("sampled", "stale_updates", "refusals", "deleted")
# Episodes fill a shard to this fraction of its bytes, as items differ in size.
_MOST_FILLED = 0.9


def reshard(
    root: Folder,
    new_path: Path,
    count: int,
    boot_id: int,
    now_s: float,
    on_bytes: Callable[[int], None],
) -> Findings:
    old, findings = _old_shards(root), Findings()
    with contextlib.ExitStack() as stack:
        for shard in old:
            stack.enter_context(locking.locked_for_reading(shard.path))
        tables = _tables(old)
        with _new_shards(root, new_path, count) as new:
            # First, since that is how a start tells an unfinished directory from an empty one.
            for shard, table in itertools.product(new, tables):
                shard.make_folder(directory.TABLE_PREFIX + table)
            service = directory.new_service()
            listed = [
                manifest.Manifest(service, sorted(tables), origin=_job(old, index))
                for index in range(count)
            ]
            for table, folders in tables.items():
                sources = [
                    LiveItems(functools.partial(Reader, folder, index, boot_id, _refuse, on_bytes))
                    for index, folder in folders.items()
                ]
                writers = [
                    TableWriter(shard.child(directory.TABLE_PREFIX + table)) for shard in new
                ]
                _write_table(table, sources, writers, now_s, findings)
                listed = [a.with_features(b.finish()) for a, b in zip(listed, writers, strict=True)]
                del sources
            for shard, own in zip(new, listed, strict=True):
                manifest.write(shard, own)
    return findings


def _refuse(damage: Damage) -> NoReturn:
    raise InvalidInput(f"{damage}. `serve --salvage` keeps what is intact; reshard after that.")


def _job(old: list[Folder], index: int) -> str:
    """That of the old shard with this index, or else of the first."""
    found = manifest.read(old[index if index < len(old) else 0])
    return _refuse(found) if isinstance(found, Damage) else found.job


def _old_shards(root: Folder) -> list[Folder]:
    shards = directory.stored_shards(root)
    count = shards[0][1]
    folders = [directory.shard_name(index, count) for index in range(count)]
    if any(own != count for _, own in shards):
        raise InvalidInput(f"{root.path} has folders for different numbers of shards")
    for name in itertools.filterfalse(root.has_folder, folders):
        raise InvalidInput(
            f"{root.path} lacks {name}; if peers have a directory each, copy all their shard "
            "folders into one"
        )
    for damage in directory.foreign_shards(root, folders):
        _refuse(damage)
    return list(map(root.child, folders))


def _tables(shards: list[Folder]) -> dict[str, dict[int, Folder]]:
    """Each table's folders, by shard. That includes tables which were last left out."""
    found: dict[str, dict[int, Folder]] = {}
    for index, shard in enumerate(shards):
        if isinstance(listed := manifest.read(shard), Damage):
            _refuse(listed)
        for table in sorted({*listed.tables, *directory.table_names(shard)}):
            if (name := directory.table_folder(shard, table)) is None:
                _refuse(Damage(shard.path / (directory.TABLE_PREFIX + table), "is missing"))
            found.setdefault(table, {})[index] = shard.child(name)
    return found


@contextlib.contextmanager
def _new_shards(old: Folder, path: Path, count: int) -> Iterator[list[Folder]]:
    if path.resolve().is_relative_to(old.path.resolve()):
        raise InvalidInput(f"{path} is within {old.path}, which must stay as it is")
    root, shards = Folder(path), [directory.shard_name(index, count) for index in range(count)]
    with contextlib.ExitStack() as undo:
        if not path.exists():
            path.mkdir(mode=0o700, parents=True)
            undo.callback(shutil.rmtree, path, ignore_errors=True)
        elif not path.is_dir() or set(root.names()) - {"lost+found"}:
            raise InvalidInput(f"{path} is not an empty folder; name a new one")
        for name in shards:
            undo.callback(shutil.rmtree, path / (directory.NEW_PREFIX + name), ignore_errors=True)
        folders = [root.make_folder(directory.NEW_PREFIX + name) for name in shards]
        with modes.kept(old.path, path, [folder.path for folder in folders]):
            yield folders
            undo.pop_all()
            directory.put_in_place(root, shards)


def _write_table(
    table: str,
    sources: list[LiveItems],
    writers: list[TableWriter],
    now_s: float,
    findings: Findings,
) -> None:
    if len({source.schema.id for source in sources if source.size and source.schema}) > 1:
        raise InvalidInput(f"table {table!r} has other fields on some shards than on others")
    size = findings.items[table] = sum(source.size for source in sources)
    # Above every old key, so that none of those names a new item.
    serial = max(keys.first_serial(table, now_s), *(s.next_key // keys.STEP + 1 for s in sources))
    heads = [
        _first_head(sources, Shard(index, len(writers)), serial) for index in range(len(writers))
    ]
    for writer, head in zip(writers, heads, strict=True):
        writer.add(serialized(Record(head=head)))  # for its settings; the last one counts
    # A queue stays on the first shard, since to divide it would lose its order.
    is_queue = heads[0].settings.sampler == names.QUEUE
    placing = placement.Placement(
        1 if is_queue else len(writers), size, _room(sources, len(writers))
    )
    numbered = (
        zip(itertools.repeat(index), source.parts()) for index, source in enumerate(sources)
    )
    for index, part in heapq.merge(*numbered, key=lambda each: each[1].born_s):
        if part.schema.has_episodes:
            steps = part.steps()
            for shard, rows in placing.of_steps(index, steps, sources[index].episode_steps):
                runs = placement.joined(steps[rows]).tobytes()
                writers[shard].add(_items_record(part.only(rows), runs, heads[shard]))
        else:
            for shard, rows in placing.of_items(len(part.rows)):
                writers[shard].add(_items_record(part.only(rows), b"", heads[shard]))
    if is_queue and len(writers) > 1:
        findings.notes.append(
            f"table {table!r} is a queue, which needs 1 shard, so serve without it. Its items are "
            "kept in order, for a later reshard to 1."
        )
    published = [source.params for source in sources if source.params]
    params = max(published, key=lambda each: each.version, default=None)
    for writer, head in zip(writers, heads, strict=True):
        writer.add(serialized(Record(head=head)))
        for record in params_records(params) if params else ():
            writer.add(record)
    if placing.cuts:
        findings.notes.append(
            f"table {table!r}: {placing.cuts:,} episodes are cut, as their shard was full"
        )
    if leased := sum(source.leased for source in sources):
        findings.notes.append(f"table {table!r}: {leased:,} items that readers held are left out")


def _room(sources: list[LiveItems], shards: int) -> int:
    """About how many items the table's limit on bytes allows, over so many shards."""
    head, size = sources[0].head, sum(source.size for source in sources)
    if not (size and (limit := sum(source.head.max_bytes for source in sources))):
        return size * shards
    item_bytes = sum(source.size_bytes for source in sources) / size
    item_bytes += STATE_BYTES if head.settings.max_disk_bytes else INDEX_BYTES
    return int(_MOST_FILLED * limit / item_bytes)


def _first_head(sources: list[LiveItems], shard: Shard, serial: int) -> Head:
    """Of a new shard with no items yet. It has its portion of each count of what is gone.

    It has no max_bytes, so the first start checks that the shard's items fit.
    """
    old, key = [source.head for source in sources], keys.make(serial, shard.index)
    gone = max(sum(source.head.inserted - source.size for source in sources), 0)
    head = Head(first_key=key, next_key=key, inserted=shard.portion(gone), settings=old[0].settings)
    for name in _SUMMED:
        setattr(head, name, shard.portion(sum(getattr(each, name) for each in old)))
    head.batches = max(each.batches for each in old)
    head.total_sample_age_s = sum(each.total_sample_age_s for each in old) / shard.count
    head.lead_offset = sum(each.lead_offset for each in old) / shard.count
    if old[0].HasField("chosen"):
        head.chosen.CopyFrom(old[0].chosen)
    return head


def _items_record(part: Part, runs: bytes, head: Head) -> bytes:
    """It counts the items in the head."""
    layout = blocks.layout_of(part.schema, part.block.splits)
    block = blocks.select(layout, part.block, part.rows)._replace(runs=runs)
    items = Items(
        schema=part.schema.serialized,
        key_order=part.schema.key_order,
        first_key=head.next_key,
        inserted=head.inserted,
        priorities=part.priorities.tobytes(),
        born_s=part.born_s,
    )
    head.inserted += block.items
    head.next_key += keys.STEP * block.items
    return serialized(Record(items=items), [block])

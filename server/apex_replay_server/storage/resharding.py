"""Divides stored tables among another number of shards, for `reshard` and for a restore.

The division depends only on what is stored. So shards that each read all of a snapshot, and keep
their own part, get each item once between them.
"""

import contextlib
import heapq
import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, NAME
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.file_system import NEW_PREFIX
from apex_replay_proto.v1.storage_pb2 import Head, LeaseRecord
from apex_replay_server.storage import directory, locking, modes
from apex_replay_server.storage.contents import Writers
from apex_replay_server.storage.directory import TABLE_PREFIX, Damage, Damaged, Manifest
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.loading import next_key
from apex_replay_server.storage.new_folder import NewTableFolder
from apex_replay_server.storage.params import StoredParams, latest_of
from apex_replay_server.storage.placement import Placement
from apex_replay_server.storage.records import Entry
from apex_replay_server.storage.stored_block import StoredBlock, joined_runs, single_steps
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.storage.verifying import Census, table_folders
from apex_replay_server.table.changes import FIRST_STAMP
from apex_replay_server.table.store.log_index import STATE_BYTES
from apex_replay_server.table.stored_columns import ColumnRows
from apex_replay_server.table.table_options import INDEX_BYTES, ShardPosition

_SUMMED = ("sampled", "stale_updates", "refusals", "deleted", "used_up")
# Episodes fill a shard to this fraction of its bytes, as items differ in size.
_MOST_FILLED = 0.9
_PIECE_GAP_S = 2e-6  # a table keeps whole microseconds


def reshard(
    root: Folder,
    new_path: Path,
    count: int,
    boot_id: int,
    now_s: float,
    on_bytes: Callable[[int], None],
) -> Census:
    """Writes a data directory anew. The new shards' folders get their names once all are whole."""
    report = DamageReport(stops_at_damage=True, on_bytes=on_bytes)
    census = Census()
    with _refusing_damage(), contextlib.ExitStack() as stack:
        old = all_shards(root)
        for shard in old:
            stack.enter_context(locking.locked_for_reading(shard.path))
        old_tables = [table_folders(shard, report) for shard in old]
        tables = sorted({table for folders in old_tables for table in folders})
        new = stack.enter_context(_new_shards(root, new_path, count))
        # First, since that is how a start tells an unfinished directory from an empty one.
        for shard, table in itertools.product(new, tables):
            shard.make_folder(TABLE_PREFIX + table)
        for table in tables:
            stored = [
                StoredTable(folder, index, boot_id, report)
                for index, folders in enumerate(old_tables)
                if (folder := folders.get(table))
            ]
            resharded = Resharded(table, stored, count, now_s)
            empty = [shard.child(TABLE_PREFIX + table) for shard in new]
            resharded.write(dict(enumerate(empty)), latest_of(each.params() for each in stored))
            census.items[table] = resharded.size + sum(
                entry.items for entry in resharded.parts[0].unstored
            )
            census.notes += resharded.notes()
            del stored, resharded
        service = directory.new_service()
        for index, shard in enumerate(new):
            job = job_of(old[index if index < len(old) else 0])
            directory.write_manifest(shard, Manifest(service, tables, job))
    return census


class _OldPart:
    """One old shard's part of a table. It is read once to count, and again to copy."""

    def __init__(self, stored: StoredTable) -> None:
        self._stored = stored
        self.episode_steps = Counter[int]()  # by the episode's name
        self.size_bytes = 0
        live_keys = [np.zeros(0, np.int64)]
        priorities = [np.zeros(0)]
        for each in stored.live_blocks():
            live_keys.append(each.keys)
            priorities.append(each.priorities)
            self.size_bytes += each.block.size_bytes
            for name, count in blocks.runs_of(each.block)[:, [NAME, COUNT]].tolist():
                self.episode_steps[name] += count
        all_keys = np.concatenate(live_keys)
        self._priorities = np.concatenate(priorities)
        for changed, values in stored.later_priorities():
            places = all_keys.searchsorted(changed)
            is_live = places < all_keys.searchsorted(changed, "right")
            self._priorities[places[is_live]] = values[is_live]
        # Items whose lease would lapse were never handed to a user. The others may have been.
        leases = stored.leases or LeaseRecord()
        unused = b"".join(lease.spans for lease in leases.leases if lease.lease_s)
        held = b"".join(lease.spans for lease in leases.leases if not lease.lease_s)
        self._returned = stored.leased_blocks(leases.returned_spans + unused)
        self.held = sum(len(each.keys) for each in stored.leased_blocks(held))
        self.size = len(all_keys) + sum(len(each.keys) for each in self._returned)
        self.head = stored.head
        self.schema = stored.schema
        self._old_keys = all_keys
        self._new_keys = np.full(len(all_keys), -1)  # of those that have been placed
        # The items that a reservoir has yet to choose among.
        self.unchosen = len(all_keys) - int(all_keys.searchsorted(self.head.reservoir_key))

    def blocks(self) -> Iterator[StoredBlock]:
        """Oldest first, with their latest priorities."""
        yield from self._returned
        done = 0
        for each in self._stored.live_blocks():
            latest = self._priorities[done : done + len(each.keys)]
            yield from each._replace(priorities=latest).by_time()
            done += len(each.keys)

    def note_placed(self, old_keys: Ints, new_keys: Ints) -> None:
        if old_keys.item(0) >= self.head.first_key:  # a queue's returned items have their values
            self._new_keys[self._old_keys.searchsorted(old_keys)] = new_keys

    def later_columns(self, shard: int) -> Iterator[list[ColumnRows]]:
        """Those of the items that were placed on this new shard, with their new keys."""
        for _, columns in self._stored.later_columns() if len(self._old_keys) else ():
            own = (self._placed_on(shard, rows) for rows in columns)
            yield [rows for rows in own if len(rows.keys)]

    def _placed_on(self, shard: int, rows: ColumnRows) -> ColumnRows:
        places = np.minimum(self._old_keys.searchsorted(rows.keys), len(self._old_keys) - 1)
        new_keys = np.where(self._old_keys[places] == rows.keys, self._new_keys[places], -1)
        return rows._replace(keys=new_keys).only(
            (new_keys >= 0) & (keys.shards_of(new_keys) == shard)
        )


class Resharded:
    """One table, divided among `count` new shards. Use `write` or one of the `parts`, once."""

    def __init__(self, table: str, stored: list[StoredTable], count: int, now_s: float) -> None:
        self._table = table
        self._sources = sources = list(map(_OldPart, stored))
        if len({source.schema.id for source in sources if source.size and source.schema}) > 1:
            raise InvalidInput(f"table {table!r} has other fields on some shards than on others")
        self.size = sum(source.size for source in sources)
        # Above every old key, so that none of those names a new item.
        highest = max(source.head.next_key // keys.STEP + 1 for source in sources)
        by_clock = keys.first_serial(table, now_s)
        serial = next_key(keys.STEP * by_clock, keys.STEP * highest) // keys.STEP
        self.parts = [
            NewPart(self, index, _first_head(sources, index, count, serial))
            for index in range(count)
        ]
        self.parts[0].unstored = [entry for old in stored for entry in old.unstored]
        # A writer may send a request again to any new shard, so each must know all the writers.
        # The keys that it then answers with are from before the clock's start, and name no item.
        for old in stored:
            progress = np.frombuffer(old.writers.progress(), np.uint64).reshape(-1, 3).tolist()
            for index, part in enumerate(self.parts):
                no_key = keys.make(keys.first_serial(table, 0), index)
                for writer_id, sequence, _ in progress:
                    part.writers.note(writer_id, sequence, no_key)
        # A queue stays on the first shard, since to divide it would lose its order.
        self._is_queue = sources[0].head.settings.sampler == names.QUEUE
        self._placement = Placement(
            1 if self._is_queue else count, self.size, _room(sources, count)
        )

    def write(self, empty: dict[int, Folder], params: StoredParams | None) -> None:
        """Fills the table's folder of each of these new shards."""
        new = {index: NewTableFolder(folder, self.parts[index]) for index, folder in empty.items()}
        for index, each in self.blocks(new):
            new[index].add(each)
        for folder in new.values():
            folder.finish(params)

    def blocks(self, shards: Container[int]) -> Iterator[tuple[int, StoredBlock]]:
        """The blocks of these new shards in order of age, each with its shard and its new keys."""
        sources = self._sources
        numbered = (zip(itertools.repeat(i), source.blocks()) for i, source in enumerate(sources))
        last_s = 0.0
        for index, each in heapq.merge(*numbered, key=lambda pair: pair[1].born_s):
            steps = single_steps(each.block) if each.schema.has_episodes else None
            if steps is None:
                placed = self._placement.of_items(len(each.keys))
            else:
                placed = self._placement.of_steps(index, steps, sources[index].episode_steps)
            # Only times order the items of several shards, so each piece of a block gets its own.
            pieces = np.cumsum(np.diff(placed, prepend=placed[0]) != 0)
            times = max(each.born_s, last_s + _PIECE_GAP_S) + _PIECE_GAP_S * pieces
            last_s = times.item(-1)
            for shard in np.unique(placed).tolist():
                if shard in shards:
                    rows = np.flatnonzero(placed == shard)
                    own = _piece(each, rows, times[rows], steps)
                    numbered_anew = self.parts[shard].numbered(own)
                    sources[index].note_placed(own.keys, numbered_anew.keys)
                    yield shard, numbered_anew

    def later_columns(self, shard: int) -> Iterator[list[ColumnRows]]:
        """Use it once the new shard's blocks have been read."""
        for source in self._sources:
            yield from source.later_columns(shard)

    def notes(self) -> list[str]:
        """What the user should know, once the blocks have been read."""
        notes = []
        table = f"table {self._table!r}"
        if cuts := self._placement.cuts:
            notes.append(f"{table}: {cuts:,} episodes are cut, as their shard was full")
        if held := sum(source.held for source in self._sources):
            notes.append(f"{table}: {held:,} items that readers held are left out")
        return notes


class NewPart:
    """One new shard's part of a table, as a TableReader."""

    has_head = True
    is_unserved = True
    draw_state = None

    def __init__(self, table: Resharded, index: int, head: Head) -> None:
        self.head = head
        self.schema: Schema | None = None
        self.writers = Writers()
        self.leases: LeaseRecord | None = None
        self.unstored: list[Entry] = []
        self._table = table
        self._index = index

    def numbered(self, each: StoredBlock) -> StoredBlock:
        """Gives the part's next block its keys."""
        head = self.head
        first_key = head.next_key
        first_number = head.inserted
        head.inserted += each.block.items
        head.next_key += keys.STEP * each.block.items
        new_keys = np.arange(first_key, head.next_key, keys.STEP)
        return each._replace(keys=new_keys, first_number=first_number)

    def live_blocks(
        self, locates: bool = False, whole_bytes: int | None = None, joins: bool = False
    ) -> Iterator[StoredBlock]:
        return (each for _, each in self._table.blocks([self._index]))

    def later_priorities(self) -> Iterator[tuple[Ints, Floats]]:
        return iter(())

    def later_columns(self) -> Iterator[tuple[int, list[ColumnRows]]]:
        return zip(itertools.repeat(FIRST_STAMP), self._table.later_columns(self._index))

    def leased_blocks(self, spans: bytes) -> list[StoredBlock]:
        return []


def _piece(each: StoredBlock, rows: Ints, times: Floats, steps: Ints | None) -> StoredBlock:
    """These rows, with these times. If they are steps, `steps` has their episodes' new names."""
    own = each.only(rows)
    if steps is not None:
        own = own._replace(block=own.block._replace(runs=joined_runs(steps[rows])))
    return own._replace(born_s=times.item(0), item_born_s=times if times[0] < times[-1] else None)


def _room(sources: list[_OldPart], shards: int) -> int:
    """About how many items the table's limit on bytes allows, over so many shards."""
    size = sum(source.size for source in sources)
    limit = sum(source.head.max_bytes for source in sources)
    if not (size and limit):
        return size * shards
    item_bytes = sum(source.size_bytes for source in sources) / size
    item_bytes += STATE_BYTES if sources[0].head.settings.max_disk_bytes else INDEX_BYTES
    return int(_MOST_FILLED * limit / item_bytes)


def _first_head(sources: list[_OldPart], index: int, count: int, serial: int) -> Head:
    """The head of a new shard with no items yet. It has its portion of each count of what is gone.

    It has no max_bytes, so the first start checks that the shard's items fit.
    """
    old = [source.head for source in sources]
    key = keys.make(serial, index)
    head = Head(first_key=key, next_key=key, resharded_key=key, settings=old[0].settings)
    if old[0].HasField("chosen"):
        head.chosen.CopyFrom(old[0].chosen)
    shard = ShardPosition.of(index, count, head.settings)
    if index >= shard.sharers:
        return head
    head.inserted = shard.portion(max(sum(each.head.inserted - each.size for each in sources), 0))
    for name in _SUMMED:
        setattr(head, name, shard.portion(sum(getattr(each, name) for each in old)))
    head.batches = max(each.batches for each in old)
    head.total_sample_age_s = sum(each.total_sample_age_s for each in old) / shard.sharers
    head.lead_offset = sum(each.lead_offset for each in old) / shard.sharers
    if seen := sum(each.reservoir_seen for each in old):
        # Each new shard's items stand for as many of those that were seen, so all stay as likely.
        size = sum(source.size for source in sources)
        unchosen = sum(source.unchosen for source in sources)
        chosen = shard.portion(size) - shard.portion(unchosen)
        head.reservoir_key = key + keys.STEP * chosen
        head.reservoir_seen = seen * chosen // (size - unchosen) if chosen else 0
    return head


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise InvalidInput(
            f"{error.damage}. `serve --salvage` keeps what is intact; reshard after that."
        ) from None


def job_of(shard: Folder) -> str:
    if isinstance(manifest := directory.read_manifest(shard), Damage):
        raise Damaged(manifest)
    return manifest.job


def all_shards(root: Folder) -> list[Folder]:
    shards = directory.stored_shards(root)
    count = shards[0][1]
    folders = [directory.shard_name(index, count) for index in range(count)]
    if any(own != count for _, own in shards):
        raise InvalidInput(f"{root.path} has folders for different numbers of shards")
    if absent := [name for name in folders if not root.has_folder(name)]:
        raise InvalidInput(
            f"{root.path} lacks {absent[0]}; if peers have a directory each, copy all their shard "
            "folders into one"
        )
    if foreign := directory.foreign_shards(root, folders):
        raise Damaged(foreign[0])
    return list(map(root.child, folders))


@contextlib.contextmanager
def _new_shards(old: Folder, path: Path, count: int) -> Iterator[list[Folder]]:
    """Empty folders, which get their names after the block, or are removed if it fails."""
    if path.resolve().is_relative_to(old.path.resolve()):
        raise InvalidInput(f"{path} is within {old.path}, which must stay as it is")
    root = Folder(path)
    shards = [directory.shard_name(index, count) for index in range(count)]
    with contextlib.ExitStack() as undo:
        if not path.exists():
            path.mkdir(mode=0o700, parents=True)
            undo.callback(shutil.rmtree, path, ignore_errors=True)
        elif not path.is_dir() or set(root.names()) - {"lost+found"}:
            raise InvalidInput(f"{path} is not an empty folder; name a new one")
        for name in shards:
            undo.callback(shutil.rmtree, path / (NEW_PREFIX + name), ignore_errors=True)
        folders = [root.make_folder(NEW_PREFIX + name) for name in shards]
        with modes.kept(old.path, path, [folder.path for folder in folders]):
            yield folders
            undo.pop_all()
            directory.put_in_place(root, shards)

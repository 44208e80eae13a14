"""Copies a table: as records, or as the files of a new folder."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.file_system import replace_file
from apex_replay_proto.v1.storage_pb2 import Head, LeasedItems, Position, Record, Writers
from apex_replay_server.storage import column_records, directory, records
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.log import Segment
from apex_replay_server.storage.params import StoredParams
from apex_replay_server.storage.records import Entry
from apex_replay_server.table import saving
from apex_replay_server.table.changes import FIRST_STAMP
from apex_replay_server.table.leases import LeaseSnapshot
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.located import Scratch
from apex_replay_server.table.stored_columns import FrozenRows, StoredColumns
from apex_replay_server.table.table import Table

# The state file of a new folder, and its file of columns.
STATE_NUMBER = 1
STATE_NAME = directory.numbered(directory.STATE, STATE_NUMBER)
COLUMNS_NAME = directory.numbered(directory.COLUMNS, 0)


# A table as records. Each of these functions fixes its result when it is called. Any thread may
# then iterate, however slowly, which reads the disk if some items are cold.


def table_entries(contents: Contents, head: Head) -> Iterator[Entry]:
    """The whole table, starting with this head."""
    return itertools.chain(
        [Entry(Record(head=head))],
        item_entries(contents.table),
        column_records.entries(columns_beside_blocks(contents.table)),
        state_entries(contents),
        params_entries(contents.params.latest),
    )


def item_entries(
    table: Table, cleared_key: int = 0, key_ranges: Sequence[range] | None = None
) -> Iterator[Entry]:
    """The live items: all, or those in these ranges of keys. No record spans two ranges."""
    if (schema := table.schema) is None:
        return iter(())
    groups = saving.stored_now(table, key_ranges)
    return (_items_entry(schema, group, cleared_key) for group in groups)


def columns_beside_blocks(table: Table) -> list[FrozenRows]:
    """The values that `item_entries` lacks."""
    columns = StoredColumns(table)
    found = []
    for name, column in columns.changed().items():
        if not column.is_in_blocks:
            found += columns.frozen(
                name, columns.keys_since(FIRST_STAMP, range(table.next_key))[name]
            )
    return found


def state_entries(contents: Contents) -> Iterator[Entry]:
    """The writers' progress, and a queue's leases."""
    table = contents.table
    leases = table.lease_snapshot() if isinstance(table, Queue) else None
    return itertools.chain([writers_entry(contents)], lease_entries(table.schema, leases))


def writers_entry(contents: Contents, only: set[int] | None = None) -> Entry:
    return Entry(Record(writers=Writers(progress=contents.writers.progress(only))))


def lease_entries(schema: Schema | None, leases: LeaseSnapshot | None) -> Iterator[Entry]:
    """The items that may come back to a queue, and then who has them."""
    if schema is None or leases is None:
        return
    scratch = Scratch()
    for part in leases.parts:
        done = 0
        for block in part.items.blocks(scratch):
            rows = from_bytes("positions", block.positions, np.uint32).astype(np.int64)
            own = part.rows(rows if len(rows) else slice(done, done + block.items))
            done += block.items
            leased = LeasedItems(
                schema=schema.serialized,
                key_order=schema.key_order,
                keys=own.keys.tobytes(),
                priorities=own.priorities.tobytes(),
                born_s=float(own.items.born_us.mean()) / 1e6,
            )
            yield Entry(Record(leased_items=leased), [block._replace(positions=b"")])
    yield Entry(Record(leases=leases.record))


def params_entries(params: StoredParams) -> Iterator[Entry]:
    return (Entry(Record(params=part)) for part in params.responses())


def _items_entry(schema: Schema, group: saving.StoredGroup, cleared_key: int) -> Entry:
    items = records.new_items(
        schema, group.keys.item(0), group.first_number, group.priorities, group.born_s.mean()
    )
    items.cleared_key = cleared_key
    if not records.are_consecutive(group.keys):
        items.keys = group.keys.tobytes()
    if len(group.blocks) > 1:
        items.block_born_s = group.born_s.tobytes()
    if group.item_born_s is not None:
        items.item_born_s = group.item_born_s.tobytes()
    return Entry(Record(items=items), group.blocks)


# Records as files


class FilePart(NamedTuple):
    """Bytes to append to a file."""

    name: str
    pieces: list[bytes]


class TableEncoder:
    """Lays records out as the files of a new table's folder. It has no I/O."""

    def __init__(self, head: Head) -> None:
        """`head` may change until `finish`."""
        self._head = head
        self._table_id = secrets.randbits(64)
        self._segment = Segment(0, 0)
        self._log_bytes = 0
        self._next_record = 0
        self._state_bytes = 0
        self._column_bytes = 0
        self._has_params = False

    def add(self, entry: Entry) -> FilePart:
        if entry.kind == "items":
            return self._add_to_log(entry)
        pieces = records.framed_entry(self._table_id, entry)
        if entry.kind == "params":
            self._has_params = True
            return FilePart(directory.PARAMS, pieces)
        if entry.kind == "columns":
            self._column_bytes += sum(map(len, pieces))
            return FilePart(COLUMNS_NAME, pieces)
        self._state_bytes += sum(map(len, pieces))
        return FilePart(STATE_NAME, pieces)

    def finish(self) -> list[FilePart]:
        """The files that must exist even if they are empty, and last of all the head."""
        end = Position(segment=self._segment.number, record=self._next_record)
        head = Head(
            table_id=self._table_id,
            start=Position(),
            written=end,
            synced=end,
            state_number=STATE_NUMBER,
            state_bytes=self._state_bytes,
            has_params=self._has_params,
        )
        head.MergeFrom(self._head)
        head.ClearField("snapshot")
        if self._column_bytes:
            head.columns.count = 1
            head.columns.last_bytes = self._column_bytes
        parts = [FilePart(self._segment.name, []), FilePart(STATE_NAME, [])]
        if writable := records.writable_file(head):
            parts.append(FilePart(directory.numbered(directory.WRITABLE, writable[0]), writable[1]))
        return [*parts, FilePart(directory.HEAD, [records.head_sector(head)])]

    def _add_to_log(self, entry: Entry) -> FilePart:
        if self._segment.is_full(self._log_bytes):
            self._segment = Segment(self._segment.number + 1, self._next_record)
        entry.record.number = self._next_record
        self._next_record += 1
        with_pieces = self._head.settings.max_disk_bytes > 0
        pieces = records.framed_entry(self._table_id, entry, with_pieces)
        size = sum(map(len, pieces))
        self._segment.size_bytes += size
        self._log_bytes += size
        return FilePart(self._segment.name, pieces)


def table_files(entries: Iterator[Entry]) -> Iterator[FilePart]:
    """The files for what `table_entries` gave."""
    encoder = TableEncoder(next(entries).record.head)
    yield from map(encoder.add, entries)
    yield from encoder.finish()


class FolderWriter:
    """Fills a table's empty folder. The head appears only once all else is synced."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}

    def write(self, part: FilePart) -> None:
        folder = self._folder
        if part.name == directory.HEAD:
            for name in self._sizes:
                folder.sync_file(name)
            folder.sync_names()
            replace_file(folder, part.name, part.pieces)
            return
        if part.name not in self._sizes:
            folder.create(part.name)
            self._sizes[part.name] = 0
        if part.pieces:
            self._sizes[part.name] = folder.write(part.name, self._sizes[part.name], *part.pieces)

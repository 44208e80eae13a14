"""Answers the Snapshot call: a table as records, or as the files that a snapshot lacks.

A snapshot has a table's items in several files, each for a range of keys. A later snapshot keeps
each file whose items are still live. All that has changed about those is written anew: priorities
to the state file, and later values to a file of columns. Once those have cost half as much as a
file of items, that file is written again.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, limits, names
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Record, TableCopy
from apex_replay_server.storage import column_records, copying, directory, parsing, records
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.copying import FilePart
from apex_replay_server.storage.records import Entry
from apex_replay_server.table import draw_state, saving
from apex_replay_server.table.changes import FIRST_STAMP
from apex_replay_server.table.stored_columns import KEY_BYTES, FrozenRows, StoredColumns
from apex_replay_server.table.table import Table

ItemFile = TableCopy.ItemFile

# A file is about a sixteenth of the table, so a few live items keep few dead ones on the disk.
_FILES = 16
MIN_FILE_BYTES = 8 << 20
_MAX_FILE_BYTES = 256 << 20
# A file that is too small a part of the table is written again, with its neighbours. Otherwise
# frequent snapshots would leave a file each.
_MOST_FILES = 256
MIN_KEPT_BYTES = 64 << 10
_ALWAYS_KEPT_BYTES = 16 << 20
_RESPONSE_BYTES = 1 << 19
_PARTS_IN_RESPONSE = 64


def snapshot_responses(
    contents: Contents, request: pb.SnapshotRequest, job: str
) -> Iterator[pb.SnapshotResponse]:
    """The table as it is at this call. Any thread may iterate, which may read the disk."""
    if not request.HasField("directory"):
        return _record_responses(copying.table_entries(contents, saving.head_of(contents.table)))
    table = request.table or names.DEFAULT_TABLE
    wanted = request.directory
    _check_directory(wanted, table)
    copy = _Copy(contents, wanted, [_unstored_entry(each) for each in request.unstored])
    shard = directory.shard_name(contents.table.shard.index, contents.table.shard.count)
    prefix = f"{shard}/{directory.TABLE_PREFIX}{table}/"
    parts: Iterator[FilePart] = (part._replace(name=prefix + part.name) for part in copy.files())
    if table == wanted.tables[0]:  # the shard's manifest comes with one of its tables
        manifest = directory.Manifest(wanted.id, sorted(wanted.tables), job).serialized()
        parts = itertools.chain(parts, [FilePart(f"{shard}/{directory.MANIFEST}", [manifest])])
    return _file_responses([prefix + name for name in copy.kept_names], parts)


class _Earlier(NamedTuple):
    """What a snapshot keeps of the one that it replaces."""

    table_id: int
    item_files: Sequence[ItemFile] = ()
    has_params: bool = False
    later_values: Sequence[FrozenRows] = ()  # all that its files of items lack


class _Copy:
    """Owns all of a table that a snapshot needs, as it was when this was made."""

    def __init__(
        self, contents: Contents, wanted: pb.SnapshotRequest.Directory, unstored: list[Entry]
    ) -> None:
        table = contents.table
        params = contents.params.latest
        earlier = _keepable(contents, wanted)
        self.kept_names = [_name_of(file) for file in earlier.item_files]
        if earlier.has_params:
            self.kept_names.append(directory.PARAMS)
        self._kept = earlier.item_files
        self._file_bytes = min(max(table.size_bytes // _FILES, MIN_FILE_BYTES), _MAX_FILE_BYTES)

        self._head = head = saving.head_of(table)
        head.table_id = earlier.table_id
        head.has_params = bool(params.version)
        head.state_number = copying.STATE_NUMBER
        head.snapshot.id = secrets.randbits(64)
        head.snapshot.table_run = saving.lineage_of(table).run
        head.snapshot.params_version = params.version
        head.snapshot.item_files.extend(self._kept)

        kept_keys = [range(file.first_key, file.last_key + 1) for file in self._kept]
        self._items = copying.item_entries(table, key_ranges=_gaps(kept_keys, table))
        self._mark = StoredColumns(table).changes.mark()
        self._columns = [*earlier.later_values, *copying.columns_beside_blocks(table)]
        self._params = () if earlier.has_params else copying.params_entries(params)
        self._state = itertools.chain(
            copying.state_entries(contents),
            contents.unstored.copy(),
            unstored,
            _draw_state_entries(draw_state.capture(table)),
            itertools.starmap(records.priorities_entry, saving.priorities_now(table, kept_keys)),
        )

    def files(self) -> Iterator[FilePart]:
        """Those that are not kept. The head is last."""
        head = self._head
        yield from self._item_files()
        for entry in column_records.entries(self._columns):
            pieces = records.framed_entry(head.table_id, entry)
            head.columns.count = 1
            head.columns.last_bytes += sum(map(len, pieces))
            yield FilePart(copying.COLUMNS_NAME, pieces)
        for entry in self._params:
            yield FilePart(directory.PARAMS, records.framed_entry(head.table_id, entry))
        for entry in self._state:
            pieces = records.framed_entry(head.table_id, entry)
            head.state_bytes += sum(map(len, pieces))
            yield FilePart(copying.STATE_NAME, pieces)
        head.snapshot.item_files.sort(key=lambda file: file.first_key)
        yield FilePart(directory.HEAD, [records.head_sector(head)])

    def _item_files(self) -> Iterator[FilePart]:
        kept_keys = [file.first_key for file in reversed(self._kept)]  # of those still ahead
        file = None
        for entry in self._items:
            items = entry.record.items
            while kept_keys and kept_keys[-1] < items.first_key:
                kept_keys.pop()
                file = None
            if file is None or file.size_bytes >= self._file_bytes:
                file = self._head.snapshot.item_files.add(
                    first_key=items.first_key, mark=self._mark
                )
            pieces = records.framed_entry(self._head.table_id, entry)
            count = entry.items
            file.last_key = records.key_after(items, count) - keys.STEP
            file.items += count
            file.size_bytes += sum(map(len, pieces))
            yield FilePart(_name_of(file), pieces)


def _keepable(contents: Contents, wanted: pb.SnapshotRequest.Directory) -> _Earlier:
    table = contents.table
    head = parsing.head_in(wanted.old_head, table.shard.index)
    if head is None or not saving.lineage_of(table).includes(head.snapshot):
        return _Earlier(secrets.randbits(64))
    present = set(wanted.old_files)
    least_bytes = min(max(table.size_bytes // _MOST_FILES, MIN_KEPT_BYTES), _ALWAYS_KEPT_BYTES)
    files = [
        file
        for file in head.snapshot.item_files
        if _name_of(file) in present and file.size_bytes >= least_bytes and _is_current(file, table)
    ]
    if head.snapshot.table_run != saving.lineage_of(table).run:
        for file in files:  # the table was restored from these, and has stamped all that they lack
            file.mark = FIRST_STAMP
    files, later_values = _with_later_values(files, StoredColumns(table))
    has_same_params = head.snapshot.params_version == contents.params.latest.version
    has_params = has_same_params and directory.PARAMS in present
    return _Earlier(head.table_id, files, has_params, later_values)


def _with_later_values(
    files: list[ItemFile], columns: StoredColumns
) -> tuple[list[ItemFile], list[FrozenRows]]:
    """The files that are cheaper to keep than to write again, and the values that those lack."""
    row_bytes = {
        name: KEY_BYTES + column.row_bytes
        for name, column in columns.changed().items()
        if column.is_in_blocks
    }
    if not row_bytes:
        return files, []
    kept = []
    later_keys: dict[str, list[Ints]] = {name: [np.zeros(0, np.int64)] for name in row_bytes}
    for file in files:
        changed = columns.keys_since(file.mark, range(file.first_key, file.last_key + 1))
        file.later_bytes += sum(len(changed[name]) * size for name, size in row_bytes.items())
        if file.later_bytes <= file.size_bytes // 2:
            kept.append(file)
            for name, parts in later_keys.items():
                parts.append(changed[name])
    frozen = (columns.frozen(name, np.concatenate(parts)) for name, parts in later_keys.items())
    return kept, list(itertools.chain.from_iterable(frozen))


def _is_current(file: ItemFile, table: Table) -> bool:
    """Whether it has live items, and has lost none but those below the table's first key."""
    live = saving.count_live(table, range(file.first_key, file.last_key + 1))
    if file.first_key >= table.first_key:
        return live == file.items
    # The head does not say how many of its items are from that key on, unless every key is live.
    return live > 0 and live == (file.last_key - table.first_key) // keys.STEP + 1


def _gaps(kept: list[range], table: Table) -> list[range]:
    """The ranges of the table's keys that lie between these."""
    starts = [table.first_key, *(each.stop for each in kept)]
    stops = [*(each.start for each in kept), table.next_key]
    return list(map(range, starts, stops))


def _name_of(file: ItemFile) -> str:
    return directory.numbered(directory.ITEMS, file.first_key)


def _draw_state_entries(serialize: Callable[[], bytes]) -> Iterator[Entry]:
    data = serialize()
    for start in range(0, len(data), limits.CHUNK_BYTES):
        yield Entry(Record(draw_state=data[start : start + limits.CHUNK_BYTES]))


def _unstored_entry(unstored: pb.UnstoredItems) -> Entry:
    entry = Entry(Record(unstored=unstored), [Block.from_proto(each) for each in unstored.blocks])
    entry.record.unstored.ClearField("blocks")
    try:
        parsing.check_unstored(entry)
    except InvalidInput as error:
        raise InvalidInput(f"an entry of `unstored` is no insert: {error}") from None
    return entry


def _check_directory(wanted: pb.SnapshotRequest.Directory, table: str) -> None:
    if not re.fullmatch("[A-Za-z0-9]{1,64}", wanted.id):
        raise InvalidInput(
            f"directory.id is {wanted.id!r:.80}, but must be 1 to 64 letters or digits"
        )
    if table not in wanted.tables or not all(map(names.is_table_name, wanted.tables)):
        raise InvalidInput(
            f"directory.tables is {list(wanted.tables)!r:.200}, but must be the names of tables, "
            f"with {table!r} among them"
        )


def _record_responses(entries: Iterator[Entry]) -> Iterator[pb.SnapshotResponse]:
    parts = (FilePart("", [entry.serialized()]) for entry in entries)
    for group in _groups(parts):
        yield pb.SnapshotResponse(records=[part.pieces[0] for part in group])


def _file_responses(kept: list[str], parts: Iterable[FilePart]) -> Iterator[pb.SnapshotResponse]:
    response = pb.SnapshotResponse()
    for path in kept:
        response.files.add(path=path, is_kept=True)
    for group in _groups(parts):
        for path, pieces in group:
            for piece in pieces:
                response.files.add(path=path, data=piece)
        yield response
        response = pb.SnapshotResponse()


def _groups(parts: Iterable[FilePart]) -> Iterator[list[FilePart]]:
    """The parts for each response, which is bounded in size and in the time taken to make it."""
    group = []
    size = 0
    for part in parts:
        group.append(part)
        size += sum(map(len, part.pieces))
        if size >= _RESPONSE_BYTES or len(group) == _PARTS_IN_RESPONSE:
            yield group
            group = []
            size = 0
    if group:
        yield group

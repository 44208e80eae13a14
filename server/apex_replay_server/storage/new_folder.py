"""Writes what a reader yields as a new table's folder, with little of it in memory at a time."""

from apex_replay_core import limits
from apex_replay_proto.v1.storage_pb2 import Head, LeasedItems, Priorities, Record, Writers
from apex_replay_server.storage import column_records, copying, loading, records
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.loading import TableReader
from apex_replay_server.storage.params import StoredParams
from apex_replay_server.storage.records import Entry
from apex_replay_server.storage.stored_block import StoredBlock

# The fields of a Head that describe its folder's files, and not the table.
_OF_THE_FILES = (
    *("table_id", "start", "written", "synced", "boot_id", "cleared_key"),
    *("state_number", "state_bytes", "has_params", "compacted_bytes"),
    *("has_deletions", "columns"),
)


class NewTableFolder:
    """Give `add` each of the reader's live blocks, and then call `finish`. One thread uses it."""

    def __init__(self, empty: Folder, stored: TableReader) -> None:
        self._stored = stored
        self._head = Head(settings=stored.head.settings)
        self._encoder = copying.TableEncoder(self._head)
        self._writer = copying.FolderWriter(empty)

    def add(self, each: StoredBlock) -> None:
        items = records.new_items(
            each.schema, each.keys.item(0), each.first_number, each.priorities, each.born_s
        )
        if each.has_gaps:
            items.keys = each.keys.tobytes()
        if each.item_born_s is not None:
            items.item_born_s = each.item_born_s.tobytes()
        self._write(Entry(Record(items=items), [each.block]))

    def finish(self, params: StoredParams | None) -> None:
        stored = self._stored
        for item_keys, priorities in stored.later_priorities():
            changed = Priorities(keys=item_keys.tobytes(), priorities=priorities.tobytes())
            self._write(Entry(Record(priorities=changed)))
        for _, columns in stored.later_columns():
            if columns:
                self._write(column_records.entry_of(columns))
        self._write(Entry(Record(writers=Writers(progress=stored.writers.progress()))))
        if stored.leases:
            for each in loading.leased_blocks(stored):
                self._write(_leased_entry(each))
            self._write(Entry(Record(leases=stored.leases)))
        draw_state = stored.draw_state or b""
        for start in range(0, len(draw_state), limits.CHUNK_BYTES):
            self._write(Entry(Record(draw_state=draw_state[start : start + limits.CHUNK_BYTES])))
        for entry in stored.unstored:
            self._write(entry)
        for entry in copying.params_entries(params) if params else ():
            self._write(entry)
        self._head.CopyFrom(stored.head)
        for name in _OF_THE_FILES:
            self._head.ClearField(name)
        for part in self._encoder.finish():
            self._writer.write(part)

    def _write(self, entry: Entry) -> None:
        self._writer.write(self._encoder.add(entry))


def _leased_entry(each: StoredBlock) -> Entry:
    leased = LeasedItems(
        schema=each.schema.serialized,
        key_order=each.schema.key_order,
        keys=each.keys.tobytes(),
        priorities=each.priorities.tobytes(),
        born_s=each.born_s,
    )
    return Entry(Record(leased_items=leased), [each.block])

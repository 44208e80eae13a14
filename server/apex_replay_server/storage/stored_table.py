"""The one reader of a table's folder, for a restore, `verify` and `reshard`.

It yields what is live, reports damage, and changes no file. It decides nothing: an item is gone
only if the head or the log says so.

A record of items does not say what has happened to them since. So the reader first looks ahead for
deletions, and for a clear that the head has missed. Then it streams the log, less what is gone.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from apex_replay_core.arrays import Bools, Floats, Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Deleted, Head, LeaseRecord
from apex_replay_server.storage import column_records, cut_episodes, directory, records
from apex_replay_server.storage.contents import Writers
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.params import StoredParams
from apex_replay_server.storage.records import Entry
from apex_replay_server.storage.stored_block import StoredBlock, blocks_of, joined
from apex_replay_server.storage.table_files import (
    DamageReport,
    FileEntry,
    LogWalk,
    TableFiles,
    out_of_place,
)
from apex_replay_server.table.changes import FIRST_STAMP
from apex_replay_server.table.stored_columns import ColumnRows, with_values

# The fields of a Head that a clear sets back to 0.
_COUNTERS = (
    *("inserted", "sampled", "deleted", "stale_updates", "refusals", "batches"),
    *("total_sample_age_s", "lead_offset", "allowance_bytes"),
    *("used_up", "reservoir_seen", "reservoir_key", "resharded_key"),
)


class StoredTable:
    """Owns what has been read of one table's folder. One thread uses it.

    Use `live_blocks` and then `later_priorities`, each to its end. Only then are `head`, `schema`,
    `writers`, `leases`, `leased_blocks` and `later_columns` complete. `live_blocks` may be used
    again afterwards.
    """

    def __init__(
        self,
        folder: Folder,
        shard_index: int,
        boot_id: int,
        report: DamageReport,
        salvage: bool = False,
    ) -> None:
        """With `salvage`, it takes nothing on trust, and so reads the whole log twice."""
        self.folder = folder
        self._files = TableFiles(folder, shard_index, report)
        self._boot_id = boot_id
        self.has_head = self._files.head is not None
        self.head = Head()  # the stored one, and all that the log adds to it
        self.head.CopyFrom(self._files.head or Head())
        # True for a snapshot, and for a copy that no start has accepted yet.
        self.is_unserved = self.has_head and not self.head.boot_id
        self.schema: Schema | None = None
        self.writers = Writers()
        self.leases: LeaseRecord | None = None
        self.log = LogWalk(self._files, boot_id)  # the last pass of `live_blocks`
        self._leased_copies: list[StoredBlock] = []
        self._logged_columns: list[Entry] = []
        # For the passes that come before and after the one that reports damage.
        quiet = DamageReport(on_bytes=lambda _: report.on_bytes(0))
        self._quiet_files = TableFiles(folder, shard_index, quiet)
        self._deleted_keys = self._look_ahead(is_thorough=salvage or not self.has_head)

    @property
    def draw_state(self) -> bytes | None:
        """See table/draw_state.py. It is out of date once the table has been served."""
        entries = self._unserved_state
        return b"".join(entry.record.draw_state for entry in entries) or None

    @property
    def unstored(self) -> list[Entry]:
        """The items that a Local's actors held at a snapshot, which are still to be inserted."""
        return [entry for entry in self._unserved_state if entry.kind == "unstored"]

    @functools.cached_property
    def _unserved_state(self) -> list[Entry]:
        damage = self._files.report.damage
        faults = len(damage)
        entries = list(self._state()) if self.is_unserved else []
        if len(damage) > faults:  # the draw state may lack a chunk, and is of use only whole
            return [entry for entry in entries if entry.kind != "draw_state"]
        return entries

    def live_blocks(
        self, locates: bool = False, whole_bytes: int | None = None, joins: bool = False
    ) -> Iterator[StoredBlock]:
        """The live items, oldest first. A queue's leased and returned items are not among them.

        For a table that is larger than memory, `locates` fills in `StoredBlock.logged`, and
        `whole_bytes` lets all but the log's last so many bytes be skimmed. For another table,
        `joins` makes large blocks of small ones.
        """
        found = self._records_of_items(whole_bytes)
        if joins:
            logged = (each for in_file in found for each in _logged_blocks(in_file.entry))
            yield from filter(None, map(self._live_part, joined(logged)))
            return
        for entry, file, frame in found:
            live = filter(None, map(self._live_part, _logged_blocks(entry)))
            if locates and (first := next(live, None)):
                yield first._replace(logged=records.locate(file, frame, entry))
            yield from live

    def _records_of_items(self, whole_bytes: int | None) -> Iterator[FileEntry]:
        """Those since the last clear. It takes note of all else that the log has."""
        self.log = LogWalk(self._files, self._boot_id)
        self._logged_columns = []
        head = self.head
        for in_file in self.log.every_record(whole_bytes):
            record = in_file.entry.record
            match in_file.entry.kind:
                case "items" if record.items.cleared_key <= head.cleared_key:
                    items = record.items
                    self.writers.note(items.writer_id, items.sequence, items.first_key)
                    for receipt in items.receipts:
                        self.writers.note(receipt.id, receipt.number, items.first_key)
                    if items.first_key >= head.cleared_key:
                        self.schema = records.schema_of(items)
                        yield self._with_true_ends(in_file)
                case "deleted" if not self._are_live(records.keys_of(record.deleted.keys)).any():
                    pass
                case "leases":
                    self.leases = record.leases
                case "columns":
                    self._logged_columns.append(in_file.entry)
                case _:  # a clear or a deletion that the head should have told of
                    self._files.damaged(in_file.file, out_of_place(in_file.frame))
        head.next_key = max(head.next_key, self.log.next_key)

    def _with_true_ends(self, in_file: FileEntry) -> FileEntry:
        entry, file, frame = in_file
        if not cut_episodes.may_have_cuts(entry):
            return in_file
        if frame.is_skimmed:
            if not self.head.deleted:
                return in_file
            with self.folder.open(file) as opened:
                whole = records.read_frame(opened, frame.offset, frame.end)
            try:
                entry = self._files.parse(whole, ["items"])
            except InvalidInput as error:
                self._files.damaged(file, str(error))
                return in_file
            frame = whole
        return FileEntry(cut_episodes.with_true_ends(entry), file, frame)

    def later_priorities(self) -> Iterator[tuple[Ints, Floats]]:
        """Keys and priorities that replace the logged ones, and earlier ones of these.

        Some of the keys are no longer live. It also reads the rest of the state file.
        """
        has_logged_leases = self.leases is not None  # which are newer than the state's
        for entry in self._unserved_state if self.is_unserved else self._state():
            record = entry.record
            match entry.kind:
                case "priorities":
                    found = records.priority_keys(record.priorities)
                    yield found, records.priorities_of(record.priorities.priorities, len(found))
                case "writers":
                    progress = from_bytes("progress", record.writers.progress, np.uint64)
                    for row in progress.reshape(-1, 3).tolist():
                        self.writers.note(*row)
                case "leased_items":
                    found = records.keys_of(record.leased_items.keys)
                    self._leased_copies += blocks_of(entry, record.leased_items, found)
                case "leases" if not has_logged_leases:
                    self.leases = record.leases

    def later_columns(self) -> Iterator[tuple[int, list[ColumnRows]]]:
        """Values that replace those in the blocks, and earlier ones of these, a record at a time.

        Each comes with a stamp that tells its file. Some of the keys are no longer live.
        """
        return self._columns_in(self._files)

    def _columns_in(self, table_files: TableFiles) -> Iterator[tuple[int, list[ColumnRows]]]:
        if self.has_head:
            files = [(name, size) for _, name, size in directory.column_files(self.head)]
        else:
            numbers = directory.numbers_in(self.folder, directory.COLUMNS)
            files = [(directory.numbered(directory.COLUMNS, number), None) for number in numbers]
        sources = [*itertools.starmap(table_files.read_columns, files), iter(self._logged_columns)]
        for stamp, entries in enumerate(sources, FIRST_STAMP):
            for entry in entries:
                yield stamp, column_records.rows_in(entry)

    def leased_blocks(self, spans: bytes) -> list[StoredBlock]:
        """The items that have left a queue and lie in these spans of `leases`, each once.

        Each is in the state file, or at the front of the log, or both.
        """
        edges = records.keys_of(spans).reshape(-1, 2)
        if not len(edges):
            return []
        firsts = np.sort(edges[:, 0])
        lasts = np.sort(edges[:, 1])
        seen = set[int]()

        def wanted_of(stored: Iterable[StoredBlock]) -> list[StoredBlock]:
            found = []
            for each in stored:
                own = each.keys
                is_wanted = firsts.searchsorted(own, "right") > lasts.searchsorted(own)
                is_wanted &= (self.head.cleared_key <= own) & (own < self.head.first_key)
                if rows := [row for row in np.flatnonzero(is_wanted) if own.item(row) not in seen]:
                    found.append(each.only(np.array(rows)))
                    seen.update(found[-1].keys.tolist())
            return found

        # A copy was made after its item had left the table, so it has the latest values.
        copied = wanted_of(self._leased_copies)
        logged = self._with_later_values(wanted_of(self._front_of_log()))
        return sorted(copied + logged, key=lambda each: each.keys.item(0))

    def _with_later_values(self, found: list[StoredBlock]) -> list[StoredBlock]:
        if not (found and self.head.settings.writable):
            return found
        item_keys = np.concatenate([each.keys for each in found])
        later = [
            rows.only(is_theirs)
            for _, columns in self._columns_in(self._quiet_files)
            for rows in columns
            if (is_theirs := np.isin(rows.keys, item_keys)).any()
        ]
        return [b._replace(block=with_values(b.schema, b.block, b.keys, later)) for b in found]

    def params(self) -> StoredParams | None:
        if not self.head.has_params and directory.PARAMS not in self.folder.names():
            return None
        parts = (
            each.entry.record.params for each in self._files.read(directory.PARAMS, ["params"])
        )
        if (first := next(parts, None)) is None:
            return None
        try:
            return StoredParams.from_responses(first, parts)
        except InvalidInput as error:
            self._files.damaged(directory.PARAMS, f"is damaged: {error}")
            return None

    def _look_ahead(self, is_thorough: bool) -> Ints:
        """Brings the head up to date with the log, and returns the deleted keys, rising."""
        head = self.head
        walk = LogWalk(self._quiet_files, self._boot_id)
        if is_thorough:
            found = walk.every_record()
        else:
            # If the head knows of no deletions, there can be some only in the records it missed.
            found = walk.without_sure_items(not (head.deleted or head.has_deletions))
        deleted = []
        for entry, _, _ in found:
            record = entry.record
            if entry.kind == "items":
                if record.items.cleared_key > head.cleared_key:
                    head.first_key = head.cleared_key = record.items.cleared_key
                    for name in _COUNTERS:
                        head.ClearField(name)
                if record.items.first_key >= head.cleared_key:
                    head.inserted = max(head.inserted, record.items.inserted + entry.items)
            elif entry.kind == "deleted":
                deleted.append(record.deleted.keys)
                if (records.keys_of(record.deleted.keys) >= head.cleared_key).any():
                    _take_counters(head, record.deleted)
                head.has_deletions = True
        return np.unique(records.keys_of(b"".join(deleted)))

    def _live_part(self, each: StoredBlock) -> StoredBlock | None:
        deleted = self._deleted_keys
        if not len(deleted) and each.keys.item(0) >= self.head.first_key:
            return each
        (rows,) = self._are_live(each.keys).nonzero()
        if not len(rows):
            return None
        deleted_later = len(deleted) - deleted.searchsorted(each.keys[rows[0]])
        number = each.first_number + int(rows[0] + deleted_later)
        return each.only(rows)._replace(first_number=number)

    def _are_live(self, item_keys: Ints) -> Bools:
        is_live = item_keys >= self.head.first_key
        if len(deleted := self._deleted_keys):
            is_live &= deleted.take(deleted.searchsorted(item_keys), mode="clip") != item_keys
        return is_live

    def _state(self) -> Iterator[Entry]:
        if self.has_head:
            number = self.head.state_number
        else:
            number = max(directory.numbers_in(self.folder, directory.STATE), default=0)
        if number:
            name = directory.numbered(directory.STATE, number)
            size = self.head.state_bytes if self.has_head else None
            kinds = ["priorities", "writers", "leased_items", "leases", "draw_state", "unstored"]
            yield from (each.entry for each in self._files.read(name, kinds, size))

    def _front_of_log(self) -> Iterator[StoredBlock]:
        """The blocks of the records that start below the head's first key."""
        for entry, _, _ in LogWalk(self._quiet_files, self._boot_id).every_record():
            if entry.kind == "items":
                if entry.record.items.first_key >= self.head.first_key:
                    return
                yield from _logged_blocks(entry)


def _take_counters(head: Head, deleted: Deleted) -> None:
    """The head may have been written before this record, or after it."""
    head.deleted = max(head.deleted, deleted.deleted)
    head.used_up = max(head.used_up, deleted.used_up)
    if deleted.reservoir_key > head.reservoir_key:
        head.reservoir_key = deleted.reservoir_key
        head.reservoir_seen = deleted.reservoir_seen


def _logged_blocks(entry: Entry) -> Iterator[StoredBlock]:
    items = entry.record.items
    return blocks_of(entry, items, records.item_keys(items, entry.items), items.inserted)

"""Keeps a table's folder in step with the table.

Before a call is answered, what it changed is written to the log and the head, where it outlasts the
process. A save makes it outlast the machine, adds the priorities, and removes obsolete files. The
head never names anything as synced before it is, and nothing is removed that a synced head names.

Work that writes the log or the head is *exclusive*: the caller runs one piece of it at a time, each
to its end. Draws, updates and the other phases of a save may run while it waits for the disk.
"""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Ints
from apex_replay_core.file_system import replace_file
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head, Position, Record
from apex_replay_server.storage import copying, directory, records
from apex_replay_server.storage.column_files import ColumnFiles, SavedColumns
from apex_replay_server.storage.commits import Commits
from apex_replay_server.storage.compacted_log import CompactedLog
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.log import Log, LogFiles, remove_obsolete_files
from apex_replay_server.storage.records import Entry
from apex_replay_server.storage.state_file import StateChanges, StateFile
from apex_replay_server.table import saving
from apex_replay_server.table.changes import USES
from apex_replay_server.table.items import Incoming
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.stored_columns import StoredColumns

# Inserts leave this much of the disk free, beside room for the state, the columns and the params.
SPARE_BYTES = 1 << 20


class Phase(NamedTuple):
    """One part of a save, or of a compaction of the log."""

    work: DiskWork[None]
    is_exclusive: bool


@dataclass
class _Save:
    """What the phases of one save hand on to each other."""

    log_end: Position = field(default_factory=Position)
    changes: StateChanges | None = None
    # How many of the log's oldest files can go: if the changes are saved, and if they are not.
    obsolete: int = 0
    obsolete_anyway: int = 0
    compacted: CompactedLog | None = None  # to be put to use, if the changes are saved
    columns: SavedColumns | None = None  # likewise
    state: tuple[int, int] | None = None  # the file that has the changes, and its size
    head: Head | None = None  # written, and still to be synced
    failure: OSError | None = None


class Journal:
    """Owns the record of what the folder holds so far.

    Only the table's thread uses it, with no lock. Its disk calls use only the folder and the Log.
    """

    def __init__(self, contents: Contents, log: Log, head: Head, log_files: LogFiles) -> None:
        """`head` has this run's boot_id, and names a state file and params that exist."""
        self.folder = log.folder
        self.log_files = log_files
        self.opened_head = head  # which has the options that the table was stored with
        self._contents = contents
        self._table = table = contents.table
        self._log = log
        self._state = StateFile(log.folder, contents, head)
        self._columns = StoredColumns(table)
        self._column_files = ColumnFiles(log.folder, table, head)
        self._saved_columns = self._column_files.saved()  # those that the head names
        self._commits = Commits(table, log, head, self._whole_head)
        self._counts_uses = head.settings.max_uses > 0
        self._compacting: CompactedLog | None = None
        self._copied_lease_version = 0
        self._params_version = contents.params.latest.version
        self._params_bytes = contents.params.latest.size_bytes
        self._synced: Position = head.synced
        self._synced_head = Head()
        self._failed_sync: OSError | None = None
        self._still_read: set[str] = set()  # obsolete files that a read of cold items needs

    @property
    def size_bytes(self) -> int:
        later_bytes = self._state.size_bytes + self._column_files.size_bytes
        return self._log.size_bytes + later_bytes + self._params_bytes

    @property
    def free_bytes(self) -> int:
        """On the disk, as the last insert found it."""
        return self._log.free_bytes

    @property
    def head_error(self) -> OSError | None:
        """Why the head is behind the log, if a write of it has failed since."""
        return self._log.head_error

    @property
    def needs_commit(self) -> bool:
        return self._commits.is_due

    # What a call writes before it is answered

    def append(
        self,
        new: Incoming,
        writer_id: int,
        sequence: int,
        now_s: float,
        receipts: Sequence[pb.Receipt] = (),
    ) -> DiskWork[None]:
        """Exclusive. Logs a checked insert, or raises OSError with nothing logged.

        The caller stores the items as soon as this ends. If that trims the table, it must `commit`
        before it answers, since a restore removes only what the head and the log say is gone.
        """
        table = self._table
        assert table.schema is not None
        self._check_synced()
        needed_bytes = sum(block.size_bytes for block in new.blocks) + 2 * self._state.whole_bytes
        needed_bytes += self._contents.params.latest.size_bytes + SPARE_BYTES
        needed_bytes += self._columns.whole_bytes
        self._commits.note_removals()
        head = self._commits.head()
        priorities = table.priorities_for(new)
        items = records.new_items(table.schema, head.next_key, head.inserted, priorities, now_s)
        items.cleared_key = self._commits.cleared_key
        items.writer_id = writer_id
        items.sequence = sequence
        items.receipts.extend(receipts)
        head.inserted += len(priorities)
        head.next_key += keys.STEP * len(priorities)
        logged = yield from on_disk(
            self._log.append_items,
            Entry(Record(items=items), new.blocks),
            head,
            needed_bytes,
            with_pieces=table.has_log,
            keeps_reserve=isinstance(table, Queue) or self._counts_uses,
        )
        if logged and table.log_index:
            table.log_index.add(logged)
        if writer_id:
            self._state.note_writer(writer_id)
        for receipt in receipts:
            self._state.note_writer(receipt.id)
        # An item with no priority gets the highest, which may have changed during the write, and
        # may change between blocks.
        if not new.has_priority.all() and (
            len(new.blocks) > 1 or (table.priorities_for(new) != priorities).any()
        ):
            self.note_priorities(np.arange(items.first_key, head.next_key, keys.STEP))

    def append_deletion(self, item_keys: Ints) -> DiskWork[None]:
        """Exclusive. As `append`, for live items that the caller then deletes."""
        self._check_synced()
        self._commits.note_removals()
        head = self._commits.head()
        used_up = saving.count_hidden(self._table, item_keys)
        head.used_up += used_up
        head.deleted += len(item_keys) - used_up
        yield from self._commits.log_deletion(item_keys, head, self._log.append)

    def note_priorities(self, item_keys: Ints) -> None:
        """The next save writes these items' priorities."""
        self._state.note_priorities(item_keys)

    def commit_clear(self) -> DiskWork[None]:
        """Exclusive. Records that the table has just been cleared."""
        self._commits.note_clear()
        self._state.needs_rewrite = True
        yield from self.commit()

    def commit_settings(self) -> DiskWork[None]:
        """Exclusive. Records that the table has just taken other settings."""
        self._state.note_clip()
        self._log.head_is_behind = True
        counted_uses = self._counts_uses
        self._counts_uses = self._table.settings.max_uses > 0
        if self._counts_uses and not counted_uses:  # the files may have counts from long before
            self._columns.note_all(USES)
        yield from self.commit()

    def commit(self) -> DiskWork[None]:
        """Exclusive. Writes which items are live, leased and used, if that has changed."""
        return self._commits.commit()

    # What is written in the background

    def save(self) -> list[Phase]:
        """The phases of a save. Run them in order, and never two saves at once.

        Stop at a phase that raises OSError.
        """
        save = _Save()
        return [
            Phase(self._plan_save(save), is_exclusive=True),
            Phase(self._sync_and_write_state(save), is_exclusive=False),
            Phase(self._commit_removals(save), is_exclusive=True),
            Phase(self._sync_removals(save), is_exclusive=False),
            Phase(self._write_saved_head(save), is_exclusive=True),
            Phase(self._sync_head(save), is_exclusive=False),
        ]

    def compact_log(self) -> Iterator[Phase]:
        """Yields the phases that compact the log, if that is due. Run them as those of `save`.

        The caller may stop between them. The next save puts a finished compacted log to use.
        """
        table = self._table
        if (
            self._failed_sync
            or not table.size
            or (self._compacting and self._compacting.is_written)
        ):
            return
        obsolete = self._log.obsolete_files(self._commits.first_key, self._commits.cleared_key)
        if self._log.is_worth_compacting(obsolete, table.size, table.size_bytes):
            yield Phase(self._begin_compacting(), is_exclusive=True)
            while self._compacting and not self._compacting.is_written:
                yield Phase(self._compact_slice(self._compacting), is_exclusive=False)

    def save_columns(self) -> Iterator[Phase]:
        """Yields the phases that write the columns' changed values. Run them as those of `save`.

        The next save puts them to use.
        """
        for work in self._column_files.slices():
            yield Phase(work, is_exclusive=False)

    def save_params(self) -> DiskWork[None]:
        """Writes the params if they are new. Never run two of these at once."""
        store = self._contents.params
        version = store.latest.version
        size_bytes = store.latest.size_bytes
        if version != self._params_version:
            # Only this holds the params, so replaced ones are freed before the file is synced.
            pieces = (
                piece
                for entry in copying.params_entries(store.for_saving())
                for piece in records.framed_entry(self._log.table_id, entry)
            )
            yield from on_disk(replace_file, self.folder, directory.PARAMS, pieces)
            self._params_version = version
            self._params_bytes = size_bytes

    def _begin_compacting(self) -> DiskWork[None]:
        table = self._table
        self._compacting = None
        if not table.size:  # the compacted log would lack the schema
            return
        entries = copying.item_entries(table, self._commits.cleared_key)
        last_stamp = self._columns.changes.last_stamp
        needed_bytes = table.size_bytes + 4 * self._state.whole_bytes + SPARE_BYTES
        # The reader counts on finding every item that a later record removes.
        yield from self.commit()
        yield from on_disk(self._log.begin_segment)
        self._compacting = CompactedLog(self._log, table, entries, last_stamp, needed_bytes)

    def _compact_slice(self, compacting: CompactedLog) -> DiskWork[None]:
        try:
            yield from compacting.write_slice()
        except OSError:
            self._compacting = None
            raise

    def _plan_save(self, save: _Save) -> DiskWork[None]:
        if self._failed_sync:
            raise self._failed_sync
        log = self._log
        # These two lack the items that have left, so a commit must follow them.
        save.columns = self._column_files.saved()
        compacting = self._compacting
        # A compacted log lacks the counts of uses, and older values would replace its fields'.
        if compacting and compacting.is_written and compacting.last_stamp < save.columns.mark:
            save.compacted = compacting
        try:
            yield from self.commit()
        except OSError as error:
            save.failure = error  # the rest of the save may free some space
            save.compacted = save.columns = None
        if 0 < log.segments[-1].next_key <= self._commits.cleared_key:
            with contextlib.suppress(OSError):
                yield from on_disk(log.begin_segment)
        leases = self._commits.logged_leases
        leased_keys = [int(part.keys[0]) for part in leases.parts] if leases else []
        save.log_end = log.end
        save.obsolete = log.obsolete_files(self._commits.first_key, self._commits.cleared_key)
        save.obsolete_anyway = log.obsolete_files(
            min([self._commits.first_key, *leased_keys]), self._commits.cleared_key
        )
        if leases and (save.obsolete or save.compacted):
            # A new state file has the leases and their items, so their part of the log can go.
            self._state.needs_rewrite = True
        if (
            leases
            and self._table.settings.writable
            and leases.version != self._copied_lease_version
        ):
            # Only a copy has what was written to an item that has left the table.
            self._state.needs_rewrite = True
            self._copied_lease_version = leases.version
        # The state may name only requests and leases that are synced, so this precedes the sync.
        save.changes = self._state.take_changes(leases)

    def _sync_and_write_state(self, save: _Save) -> DiskWork[None]:
        try:
            yield from self._sync_log(save.log_end)
        except OSError:
            self._state.needs_rewrite = True
            raise
        try:
            if save.changes:
                save.state = yield from self._state.write(save.changes)
        except OSError as error:
            self._give_up_state(save, error)

    def _commit_removals(self, save: _Save) -> DiskWork[None]:
        """The state lacks the priorities of items that were removed while it was written."""
        self._commits.note_removals()
        if save.state and self._columns.changes.has_unlogged:
            try:
                yield from self.commit()
            except OSError as error:
                self._give_up_state(save, error)

    def _sync_removals(self, save: _Save) -> DiskWork[None]:
        if save.state and self._commits.deletions_end.record > self._synced.record:
            try:
                yield from self._sync_log(self._commits.deletions_end)
            except OSError as error:
                self._give_up_state(save, error)

    def _give_up_state(self, save: _Save, error: OSError) -> None:
        save.failure = error
        save.obsolete = save.obsolete_anyway
        save.state = save.compacted = save.columns = None
        self._state.needs_rewrite = True

    def _write_saved_head(self, save: _Save) -> DiskWork[None]:
        log = self._log
        if save.state:
            self._state.number, self._state.size_bytes = save.state
        self._saved_columns = save.columns or self._saved_columns
        if save.compacted:
            save.compacted.put_to_use()
            self._compacting = None
        elif self._compacting:  # the segment that it will precede must stay
            log.forget(min(save.obsolete, log.files_before(self._compacting.file.number)))
        else:
            log.forget(save.obsolete)
        self._commits.note_removals()
        head = self._commits.head()
        log.add_positions(head)
        if head != self._synced_head:
            yield from on_disk(log.write_head, head)
            save.head = head

    def _sync_head(self, save: _Save) -> DiskWork[None]:
        if save.head is not None:
            yield from on_disk(self.folder.sync_file, directory.HEAD)
            self._synced_head = save.head
        in_use = self.log_files.in_use()
        if save.head is not None or self._still_read - in_use:
            being_compacted = self._compacting.file.number if self._compacting else None
            self._still_read = yield from on_disk(
                remove_obsolete_files, self.folder, self._synced_head, being_compacted, in_use
            )
        if save.failure:
            raise save.failure

    def _sync_log(self, end: Position) -> DiskWork[None]:
        if end == self._synced:
            return
        try:
            for number in range(self._synced.segment, end.segment + 1):
                yield from on_disk(self.folder.sync_file, directory.numbered(directory.LOG, number))
            if end.segment > self._synced.segment:
                yield from on_disk(self.folder.sync_names)
        except OSError as error:
            # The kernel may have dropped what it could not write, and a second sync would not say.
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                self._failed_sync = error
            raise
        self._synced = end

    def _check_synced(self) -> None:
        if self._failed_sync:
            raise OSError(self._failed_sync.errno, f"{self._failed_sync.strerror} in a sync")

    def _whole_head(self) -> Head:
        head = saving.head_of(self._table)
        if self._saved_columns.for_head.ByteSize():
            head.columns.CopyFrom(self._saved_columns.for_head)
        head.boot_id = self.opened_head.boot_id
        head.table_id = self._log.table_id
        head.state_number = self._state.number
        head.state_bytes = self._state.size_bytes
        head.has_params = bool(self._params_version)
        head.synced.CopyFrom(self._synced)
        return head

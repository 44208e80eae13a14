"""Keeps a table's folder in step with the table.

Before a call is answered, what it changed is written to the log and the head, where it outlasts the
process. A save makes it outlast the machine, adds the priorities, and removes obsolete files. The
head never names anything as synced before it is, and nothing is removed that a synced head names.

Steps that write the log or the head are *exclusive*: the caller runs them one after another, each
to its end. Draws, updates and the other parts of a save may run while one waits for the disk.
"""

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.arrays import Ints
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_core.disk.log import Log, Segment
from apex_replay_core.disk.records import features_of_params
from apex_replay_proto.v1.storage_pb2 import Deleted, Head, Items, Loans, Position
from apex_replay_server.storage.base import NewBase
from apex_replay_server.storage.contents import Contents, params_records
from apex_replay_server.storage.features import Features
from apex_replay_server.storage.log_files import LogFiles
from apex_replay_server.storage.log_writer import LogWriter, remove_obsolete_files
from apex_replay_server.storage.state import Changes, State
from apex_replay_server.storage.steps import Steps, on_disk
from apex_replay_server.table import saving
from apex_replay_server.table.items import Incoming

# Inserts leave this much of the disk free, beside room for the state and the params.
SPARE_BYTES = 1 << 20


class Phase(NamedTuple):
    """One part of a save."""

    steps: Steps[None]
    is_exclusive: bool


@dataclass
class _Save:
    """What the phases of one save hand on to each other."""

    log_end: Position = field(default_factory=Position)
    changes: Changes | None = None
    # How many of the log's oldest files can go: if the changes are saved, and if they are not.
    obsolete: int = 0
    obsolete_anyway: int = 0
    base: Segment | None = None  # to take the place of those before it, if the changes are saved
    head: Head | None = None  # written, and still to be synced
    failure: OSError | None = None


class Journal:
    """Owns the record of what the folder holds so far, and the state file.

    Only the table's thread uses it, with no lock. Its disk calls use only the folder and the
    LogWriter.
    """

    def __init__(
        self,
        folder: Folder,
        contents: Contents,
        log: Log,
        head: Head,
        features: Features,
        log_files: LogFiles,
    ) -> None:
        """`head` has this run's boot_id, and names a state file and params that exist."""
        self.folder, self._features = folder, features
        self.opened_head = head  # which has the options that the table was stored with
        self._contents, self._table, self._log = contents, contents.table, log
        self._leases = contents.table.selector.leases
        self._writer = LogWriter(folder, log, keeps_reserve=contents.table.selector.consumes)
        self._state = State(folder, contents, head)
        self._boot_id, self._cleared_key = head.boot_id, head.cleared_key
        self._synced: Position = head.synced
        self._synced_head, self._deletions_end = Head(), Position()
        # Restored leases are logged again, since the log's last ones may name items that never
        # left.
        self._logged_leases = self._leases.snapshot()._replace(version=0)
        # The head may call an item gone only once the log says which reader has it.
        self._first_key = self._table.first_key
        latest = contents.params.latest
        self._params_version, self._params_bytes = latest.version, latest.size_bytes
        self._failed_sync: OSError | None = None
        self._new_base: NewBase | None = None
        self.log_files, self._still_read = log_files, set[str]()  # obsolete files

    @property
    def size_bytes(self) -> int:
        return self._log.size_bytes + self._state.size_bytes + self._params_bytes

    @property
    def free_bytes(self) -> int:
        """On the disk, as the last insert found it."""
        return self._writer.free_bytes

    @property
    def head_error(self) -> OSError | None:
        """Why the head is behind the log, if a write of it has failed since."""
        return self._writer.head_error

    @property
    def needs_commit(self) -> bool:
        return self._has_unlogged_leases() or self._head_lags(self._table.first_key)

    def append(self, new: Incoming, writer_id: int, sequence: int, now_s: float) -> Steps[None]:
        """Exclusive. Logs a checked insert, or raises OSError with nothing logged.

        The caller stores the items as soon as this ends. If that trims the table, it must `commit`
        before it answers, since a restore removes only what the head and the log say is gone.
        """
        table, count = self._table, len(new.priorities)
        assert table.schema is not None
        self._check_synced()
        if table.schema.stored_features:
            yield from self._features.add(table.schema.stored_features)
        needed = sum(block.size_bytes for block in new.blocks) + 2 * self._state.whole_bytes
        needed += self._contents.params.latest.size_bytes + SPARE_BYTES
        self._note_removals()
        head, default = self._head(), table.default_priority(new)
        items = Items(
            schema=table.schema.serialized,
            key_order=table.schema.key_order,
            cleared_key=self._cleared_key,
            first_key=head.next_key,
            inserted=head.inserted,
            priorities=table.priorities_for(new).tobytes(),
            born_s=now_s,
            writer_id=writer_id,
            sequence=sequence,
        )
        head.inserted += count
        head.next_key += keys.STEP * count
        logged = yield from on_disk(self._writer.append_items, items, new.blocks, needed, head)
        if logged and table.cold:
            table.cold.log.add(items, logged)
        if writer_id:
            self._state.note_writer(writer_id)
        # The highest priority may have changed during the write, and may change between blocks.
        default_may_differ = len(new.blocks) > 1 or table.default_priority(new) != default
        if default_may_differ and not new.has_priority.all():
            self.note_priorities(np.arange(items.first_key, head.next_key, keys.STEP))

    def append_deletion(self, item_keys: Ints) -> Steps[None]:
        """Exclusive. As `append`, for live items that the caller then deletes."""
        self._check_synced()
        yield from self._features.add([names.DELETIONS])
        self._note_removals()
        head = self._head()
        head.deleted += len(item_keys)
        deleted = Deleted(keys=item_keys.tobytes(), deleted=head.deleted)
        yield from on_disk(self._writer.append_deletion, deleted, head)
        self._deletions_end = self._log.end

    def note_priorities(self, item_keys: Ints) -> None:
        self._state.note_priorities(item_keys)

    def commit_clear(self) -> Steps[None]:
        """Exclusive. Records that the table has just been cleared."""
        self._cleared_key = self._first_key = self._table.next_key
        self._logged_leases = self._logged_leases._replace(record=Loans(), parts=[])
        self._state.needs_rewrite = True
        yield from self.commit()

    def commit_settings(self) -> Steps[None]:
        """Exclusive. Records that the table has just taken other settings."""
        self._state.note_clip()
        self._writer.head_is_behind = True
        yield from self.commit()

    def commit(self) -> Steps[None]:
        """Exclusive. Writes which items are live and which are leased, if that has changed."""
        first_key = self._table.first_key
        try:
            if self._has_unlogged_leases():
                leases, head = self._leases.snapshot(), self._head()
                head.first_key = first_key
                yield from on_disk(self._writer.append_leases, leases.record, head)
                self._logged_leases = leases
            self._first_key = first_key
        except OSError:
            yield from self._update_head()  # which takes no free space, so a clear still counts
            raise
        yield from self._update_head()

    def save(self) -> list[Phase]:
        """One save at a time. Run its phases in order, and stop at one that raises OSError."""
        save = _Save()
        return [
            Phase(self._plan_save(save), is_exclusive=True),
            Phase(self._sync_and_write_state(save), is_exclusive=False),
            Phase(self._write_saved_head(save), is_exclusive=True),
            Phase(self._sync_head(save), is_exclusive=False),
        ]

    def write_base(self) -> Iterator[Phase]:
        """One at a time, and as `save`. It has phases only if the log is mostly deleted items.

        The caller may stop between them. The next save puts a whole base to use.
        """
        table, log = self._table, self._log
        obsolete = log.obsolete_files(self._first_key, self._cleared_key)
        is_due = table.span and log.is_mostly_deleted(obsolete, len(table.index), table.size_bytes)
        if is_due and not (self._failed_sync or (self._new_base and self._new_base.is_written)):
            yield Phase(self._begin_base(), is_exclusive=True)
            while self._new_base and not self._new_base.is_written:
                yield Phase(self._go_on_with(self._new_base), is_exclusive=False)

    def save_params(self) -> Steps[None]:
        """One at a time."""
        params, table_id = self._contents.params.latest, self._log.table_id
        if params.version != self._params_version:
            pieces: Iterator[bytes] = (
                piece
                for record in params_records(params)
                for piece in files.framed(table_id, record)
            )
            yield from self._features.add(features_of_params(params.nest))
            yield from on_disk(files.replace, self.folder, files.PARAMS, pieces)
            self._params_version, self._params_bytes = params.version, params.size_bytes

    def _check_synced(self) -> None:
        if self._failed_sync:
            raise OSError(self._failed_sync.errno, f"{self._failed_sync.strerror} in a sync")

    def _begin_base(self) -> Steps[None]:
        self._new_base, table, log = None, self._table, self._log
        yield from on_disk(self._writer.begin_segment)
        if table.span:  # or else it would lack the schema
            needed = table.size_bytes + 4 * self._state.whole_bytes + SPARE_BYTES
            records = self._contents.item_records(self._cleared_key)
            self._new_base = NewBase(
                self.folder, log.table_id, log.segments[-1], records, needed, table
            )

    def _go_on_with(self, base: NewBase) -> Steps[None]:
        try:
            yield from base.write_some()
        except OSError:
            self._new_base = None
            raise

    def _plan_save(self, save: _Save) -> Steps[None]:
        if self._failed_sync:
            raise self._failed_sync
        log, base = self._log, self._new_base
        # It lacks the items that a queue had given out, whose leases must be logged after it.
        save.base = base.file if base and base.is_written else None
        try:
            yield from self.commit()
        except OSError as error:
            save.failure, save.base = error, None  # the rest of the save may free some space
        if 0 < log.segments[-1].next_key <= self._cleared_key:
            with contextlib.suppress(OSError):
                yield from on_disk(self._writer.begin_segment)
        leases = self._logged_leases
        oldest_key = min([self._first_key, *(int(part.keys[0]) for part in leases.parts)])
        save.log_end = log.end
        save.obsolete = log.obsolete_files(self._first_key, self._cleared_key)
        save.obsolete_anyway = log.obsolete_files(oldest_key, self._cleared_key)
        # A new state file has the leases and their items, so their segments of the log can go.
        self._state.needs_rewrite |= bool(save.obsolete or save.base) and self._leases.version > 0
        # The state may name only requests and leases that are synced, so it is taken before the
        # sync.
        save.changes = self._state.take_changes(leases)

    def _sync_and_write_state(self, save: _Save) -> Steps[None]:
        try:
            yield from self._sync_log(save.log_end)
        except OSError:
            self._state.needs_rewrite = True
            raise
        try:
            if save.changes:
                yield from self._state.write(save.changes, self._sync_deletions())
        except OSError as error:
            save.failure, save.obsolete, save.base = error, save.obsolete_anyway, None
            self._state.needs_rewrite = True

    def _write_saved_head(self, save: _Save) -> Steps[None]:
        log, new = self._log, self._new_base
        if save.base and new:
            log.start_from(save.base)
            new.put_to_use()
            self._new_base = None
        else:
            log.forget(
                min(save.obsolete, log.files_before(new.file.number)) if new else save.obsolete
            )
        self._note_removals()  # the state lacks the priorities of items that went during the save
        if (head := self._writer.with_log_positions(self._head())) != self._synced_head:
            yield from on_disk(self._writer.write_head, head)
            save.head = head

    def _sync_head(self, save: _Save) -> Steps[None]:
        if save.head is not None:
            yield from on_disk(self.folder.sync_file, files.HEAD)
            self._synced_head = save.head
        in_use = self.log_files.in_use()
        if save.head is not None or self._still_read - in_use:
            new_base = self._new_base.file.number if self._new_base else None
            self._still_read = yield from on_disk(
                remove_obsolete_files, self.folder, self._synced_head, new_base, in_use
            )
        if save.failure:
            raise save.failure

    def _sync_deletions(self) -> Steps[None]:
        """The state lacks the priorities of items that were deleted while it was written."""
        if self._deletions_end.record > self._synced.record:
            yield from self._sync_log(self._deletions_end)

    def _sync_log(self, end: Position) -> Steps[None]:
        if end == self._synced:
            return
        try:
            for number in range(self._synced.segment, end.segment + 1):
                yield from on_disk(self.folder.sync_file, files.numbered(files.LOG, number))
            if end.segment > self._synced.segment:
                yield from on_disk(self.folder.sync_names)
        except OSError as error:
            # The kernel may have dropped what it could not write, and a second sync would not say.
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                self._failed_sync = error
            raise
        self._synced = end

    def _note_removals(self) -> None:
        """Lets the next head name the items that are gone, unless their leases must come first."""
        if not self._has_unlogged_leases():
            self._first_key = self._table.first_key

    def _has_unlogged_leases(self) -> bool:
        return self._leases.version != self._logged_leases.version

    def _head_lags(self, first_key: int) -> bool:
        written = self._writer.head
        is_same = (written.first_key, written.cleared_key) == (first_key, self._cleared_key)
        return self._writer.head_is_behind or not is_same

    def _update_head(self) -> Steps[None]:
        if self._head_lags(self._first_key):
            yield from on_disk(self._writer.write_head, self._head())

    def _head(self) -> Head:
        """All of it but the log's start and end, which the LogWriter adds."""
        head = saving.head_of(self._table)
        head.first_key, head.cleared_key = self._first_key, self._cleared_key
        head.boot_id, head.table_id = self._boot_id, self._log.table_id
        head.state_number, head.state_bytes = self._state.number, self._state.size_bytes
        head.has_params = bool(self._params_version)
        head.synced.CopyFrom(self._synced)
        return head

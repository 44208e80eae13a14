"""Tells the log and the head what has happened to items in memory: which left, and which were used.

A trim, an eviction or a draw changes the table first. A *commit* then writes that: a queue's
leases, the counts of uses and the late ends of episodes, the keys that left from within the table,
and last the head. The head calls an item gone only once the log has all that went with it.

All of its work is exclusive (journal.py).
"""

from collections.abc import Callable

from apex_replay_core.arrays import Ints
from apex_replay_proto.v1.storage_pb2 import Deleted, Head, Position, Record
from apex_replay_server.storage import column_records
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.log import Log
from apex_replay_server.storage.records import Entry
from apex_replay_server.table import saving
from apex_replay_server.table.changes import distinct_keys
from apex_replay_server.table.leases import LeaseSnapshot
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.stored_columns import StoredColumns
from apex_replay_server.table.table import Table


class Commits:
    """Owns what the next head may say is gone. Only the table's thread uses it, with no lock."""

    def __init__(
        self, table: Table, log: Log, opened: Head, whole_head: Callable[[], Head]
    ) -> None:
        """`whole_head` gives the head of the table as it is in memory."""
        self.cleared_key = opened.cleared_key
        self.logged_leases: LeaseSnapshot | None = None
        self.deletions_end = Position()  # of the last record of a deletion
        self._table = table
        self._queue = table if isinstance(table, Queue) else None
        self._log = log
        self._whole_head = whole_head
        self._columns = StoredColumns(table)
        self._changes = self._columns.changes
        self._changes.has_log = True
        self._is_logging_changes = False
        self._has_deletions = opened.has_deletions
        self._removals = saving.removals_of(table)
        # Restored leases are logged again, as the log's last ones may name items that never left.
        self._logged_lease_version = 0
        if self._queue and self._queue.lease_version:
            self.logged_leases = self._queue.lease_snapshot()

    @property
    def first_key(self) -> int:
        return self._removals.first_key

    @property
    def is_due(self) -> bool:
        return self._needs_record() or self._head_lags(self._table.first_key)

    def head(self, removals: saving.Removals | None = None) -> Head:
        """All of the next head, but for the positions that the Log adds."""
        head = self._whole_head()
        removals = removals or self._removals
        head.first_key, head.used_up, head.reservoir_seen, head.reservoir_key = removals
        head.cleared_key = self.cleared_key
        head.has_deletions = self._has_deletions
        return head

    def note_removals(self) -> None:
        """Lets the next head name the items that are gone, unless a record must come first."""
        if not self._needs_record():
            self._removals = saving.removals_of(self._table)

    def note_clear(self) -> None:
        self.cleared_key = self._table.next_key
        self._removals = saving.removals_of(self._table)
        self.logged_leases = None

    def commit(self) -> DiskWork[None]:
        removals = saving.removals_of(self._table)
        try:
            if self._queue and self._has_unlogged_leases():
                yield from self._log_leases(self._queue, self.head(removals))
            elif self._changes.has_unlogged:
                yield from self._log_changes(self.head(removals))
        except OSError:
            yield from self._update_head()  # which takes no free space, so a clear still counts
            raise
        self._removals = removals
        yield from self._update_head()

    def log_deletion(
        self, item_keys: Ints, head: Head, append: Callable[[Entry, Head], object]
    ) -> DiskWork[None]:
        """`head` has the counters for after it."""
        deleted = Deleted(
            keys=item_keys.tobytes(),
            deleted=head.deleted,
            used_up=head.used_up,
            reservoir_seen=head.reservoir_seen,
            reservoir_key=head.reservoir_key,
        )
        head.has_deletions = self._has_deletions = True
        yield from on_disk(append, Entry(Record(deleted=deleted)), head)
        self.deletions_end = self._log.end

    def _log_leases(self, queue: Queue, head: Head) -> DiskWork[None]:
        leases = queue.lease_snapshot()
        entry = Entry(Record(leases=leases.record))
        yield from on_disk(self._log.append_or_use_reserve, entry, head)
        self.logged_leases = leases
        self._logged_lease_version = leases.version

    def _log_changes(self, head: Head) -> DiskWork[None]:
        """`head` is that for after all of them."""
        append = self._log.append_or_use_reserve
        unlogged = self._changes.take_unlogged()
        self._is_logging_changes = True
        try:
            frozen = []
            for name, item_keys in unlogged.changed.items():
                frozen += self._columns.frozen(name, distinct_keys(item_keys))
            for entry in column_records.entries(frozen):
                yield from on_disk(append, entry, self.head() if unlogged.removed else head)
            if unlogged.removed:
                yield from self.log_deletion(distinct_keys(unlogged.removed), head, append)
        except OSError:
            self._changes.put_back(unlogged)
            raise
        finally:
            self._is_logging_changes = False

    def _needs_record(self) -> bool:
        return self._changes.has_unlogged or self._is_logging_changes or self._has_unlogged_leases()

    def _has_unlogged_leases(self) -> bool:
        return self._queue is not None and self._queue.lease_version != self._logged_lease_version

    def _head_lags(self, first_key: int) -> bool:
        written = self._log.head
        is_same = written.first_key == first_key and written.cleared_key == self.cleared_key
        return self._log.head_is_behind or not is_same

    def _update_head(self) -> DiskWork[None]:
        if self._head_lags(self.first_key):
            yield from on_disk(self._log.write_head, self.head())

"""Keeps a table's folder in step with the table.

Before a call is answered, what it changed is written to the log and the head, where it outlasts the
process. `save` makes it outlast the machine, adds the priorities, and removes what is spent. The
head never names anything as synced before it is, and nothing is removed that a synced head names.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

import numpy as np

from apex_replay_proto import keys
from apex_replay_proto.arrays import Floats, Ints
from apex_replay_proto.v1.storage_pb2 import Head, Items, Loans, Position, Record
from apex_replay_server.memory.items import Incoming
from apex_replay_server.memory.queue import Queue
from apex_replay_server.storage import files
from apex_replay_server.storage.contents import Contents, params_records
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.log import Log
from apex_replay_server.storage.state import Aside, State

# Inserts leave this much of the disk free, beside room for the state and the params.
SPARE_BYTES = 1 << 20
# A queue must log its draws even when others have filled the disk, so it holds this much back.
RESERVE_BYTES = 1 << 19


class Journal:
    def __init__(self, folder: Folder, contents: Contents, log: Log, head: Head) -> None:
        """`head` has this run's boot_id, and names a state file and params that exist."""
        self.folder = folder
        self._contents, self._table, self._log = contents, contents.table, log
        self._state = State(folder, contents, head)
        self._boot_id, self._cleared_key = head.boot_id, head.cleared_key
        self._synced: Position = head.synced
        self._written_head = self._synced_head = Head()
        self._loans: Loans | None = None  # as last logged
        self._first_key = self._table.first_key  # as far as the loans have been logged
        self._has_reserve = False
        latest = contents.params.latest
        self._params_version, self._params_bytes = latest.version, latest.size_bytes
        self._failed_sync: OSError | None = None

    @property
    def size_bytes(self) -> int:
        return self._log.size_bytes + self._state.size_bytes + self._params_bytes

    def append(
        self, new: Incoming, writer_id: int, sequence: int, now_s: float, priorities: Floats
    ) -> None:
        """Logs an insert that the table is about to store, or raises OSError."""
        table = self._table
        assert table.schema is not None
        if self._failed_sync:
            raise OSError(self._failed_sync.errno, f"{self._failed_sync.strerror} in a sync")
        needed = sum(block.size_bytes for block in new.blocks) + 2 * self._state.whole_bytes
        needed += self._contents.params.latest.size_bytes + SPARE_BYTES
        if self.folder.free_bytes() < needed:
            raise OSError(errno.ENOSPC, "the disk is full")
        if isinstance(table, Queue) and not self._has_reserve:
            self.folder.create(files.RESERVE)
            self.folder.write(files.RESERVE, 0, os.urandom(RESERVE_BYTES))
            self._has_reserve = True
        items = Items(
            schema=table.schema.serialized,
            key_order=table.schema.key_order,
            cleared_key=self._cleared_key,
            first_key=table.next_key,
            inserted=table.live.stop,
            priorities=priorities.tobytes(),
            born_s=now_s,
            writer_id=writer_id,
            sequence=sequence,
        )
        next_key = table.next_key + keys.STEP * len(priorities)
        self._log.append(Record(items=items), new.blocks, next_key)
        if writer_id:
            self._state.note_writer(writer_id)
        if len(new.blocks) > 1 and not new.has_priority.all():
            # The highest priority may change between its blocks.
            self.note_priorities(np.arange(table.next_key, next_key, keys.STEP))

    def note_priorities(self, item_keys: Ints) -> None:
        self._state.note_priorities(item_keys)

    def note_clear(self) -> None:
        self._cleared_key = self._first_key = self._table.next_key
        self._state.needs_rewrite = True

    def commit(self) -> None:
        """Writes which items are live, if that has changed."""
        table, written = self._table, self._written_head
        try:
            if isinstance(table, Queue) and (loans := table.loans()) != self._loans:
                self._log_loans(loans)
            self._first_key = table.first_key
        finally:
            now = (self._first_key, self._cleared_key, self._log.end)
            if now != (written.first_key, written.cleared_key, written.written):
                self._write_head()

    async def save(self, aside: Aside) -> None:
        """One at a time. It does all that it can, and then raises any OSError."""
        if self._failed_sync:
            raise self._failed_sync
        log, table, failure = self._log, self._table, None
        try:
            self.commit()
        except OSError as error:
            failure = error
        if 0 < log.segments[-1].next_key <= self._cleared_key:
            with contextlib.suppress(OSError):
                log.begin_segment()
        # The state may only speak of requests that are synced, so it is taken before the sync.
        end, spent = log.end, log.spent(self._first_key, self._cleared_key)
        lent = table.lent() if isinstance(table, Queue) else []
        oldest_key = min([self._first_key, *(int(part.keys[0]) for part in lent)])
        spent_anyway = log.spent(oldest_key, self._cleared_key)
        self._state.needs_rewrite |= spent > 0 and isinstance(table, Queue)
        # Nor may it speak of loans that the log does not know.
        changes, spent = (None, 0) if failure and lent else (self._state.take_changes(), spent)
        await self._sync_log(end, aside)
        try:
            if changes:
                await self._state.write(*changes, aside)
        except OSError as error:
            failure, spent, self._state.needs_rewrite = error, spent_anyway, True
        log.forget(spent)
        if (head := self._head()) != self._synced_head:
            self._write_head()
            await aside(self.folder.sync_file, files.HEAD)
            self._synced_head = head
            await aside(remove_spent, self.folder, head)
        if failure:
            raise failure

    async def save_params(self, aside: Aside) -> None:
        """One at a time."""
        params = self._contents.params.latest
        if params.version != self._params_version:
            pieces: Iterator[bytes] = (
                p for r in params_records(params) for p in files.framed(self._log.table_id, r)
            )
            await aside(files.replace, self.folder, files.PARAMS, pieces)
            self._params_version, self._params_bytes = params.version, params.size_bytes

    def _log_loans(self, loans: Loans) -> None:
        try:
            self._log.append(Record(loans=loans))
        except OSError:
            self._has_reserve = False
            self.folder.remove(files.RESERVE)
            self._log.append(Record(loans=loans))
        self._loans = loans

    async def _sync_log(self, end: Position, aside: Aside) -> None:
        if end == self._synced:
            return
        try:
            for number in range(self._synced.segment, end.segment + 1):
                await aside(self.folder.sync_file, files.numbered(files.LOG, number))
            if end.segment > self._synced.segment:
                await aside(self.folder.sync_names)
        except OSError as error:
            # The kernel may have dropped what it could not write, and a second sync would not say.
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                self._failed_sync = error
            raise
        self._synced = end

    def _head(self) -> Head:
        head = self._table.head()
        head.first_key = self._first_key
        head.MergeFrom(
            Head(
                cleared_key=self._cleared_key,
                start=self._log.start,
                written=self._log.end,
                synced=self._synced,
                boot_id=self._boot_id,
                table_id=self._log.table_id,
                state_number=self._state.number,
                state_bytes=self._state.size_bytes,
                has_params=bool(self._params_version),
            )
        )
        return head

    def _write_head(self) -> None:
        files.write_head(self.folder, head := self._head())
        self._written_head = head


def remove_spent(folder: Folder, head: Head) -> None:
    for kind, first in ((files.LOG, head.start.segment), (files.STATE, head.state_number)):
        for number in files.numbers_in(folder, kind):
            if number < first:
                folder.remove(files.numbered(kind, number))

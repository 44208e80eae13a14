"""How operations reach a table's data directory, and what has gone wrong with it."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable

from apex_replay_core.arrays import Array
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import Unavailable
from apex_replay_server.shard.operation import Clock, GivesUp, Lane, OnDisk, Operation, Stalled
from apex_replay_server.storage.disk_work import DiskWork, Result, on_disk, run_now
from apex_replay_server.storage.journal import Journal
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.log_view import Unreadable
from apex_replay_server.table.table import Table

log = logging.getLogger("apex_replay_server")

_LOG_EVERY_S = 60.0
_CANNOT_WRITE = "cannot write to the data directory"
_CANNOT_READ = "cannot read from the data directory"


class TableDisk:
    """Owns the problems of one table's disk. With no journal, all work runs at once."""

    def __init__(self, name: str, table: Table, journal: Journal | None, clock: Clock) -> None:
        self.journal = journal
        self.path = journal.folder.path if journal else None
        self.stalled_lanes: set[Lane] = set()
        self._name = name
        self._table = table
        self._clock = clock
        self._write_problem = ""  # until an insert is stored
        self._read_problem = ""  # until a restart
        self._write_logged_at = self._read_logged_at = -math.inf
        self._is_commit_queued = False

    # Problems

    @property
    def problem(self) -> str:
        """What the table's stats say is wrong with its disk, if anything."""
        if problem := self.stall or self._write_problem or self._read_problem:
            return problem
        if self.journal and (error := self.journal.head_error):
            return f"{_CANNOT_WRITE}: {error.strerror}"
        return ""

    @property
    def stall(self) -> str:
        """The message of a stall in any lane, or "" if there is none."""
        if not self.stalled_lanes:
            return ""
        return self.stall_message(Lane.READS if Lane.READS in self.stalled_lanes else Lane.LOG)

    def stall_message(self, lane: Lane) -> str:
        cannot = _CANNOT_READ if lane is Lane.READS else _CANNOT_WRITE
        return f"{cannot}: the disk of {self.path} does not respond"

    def note_stall(self, lane: Lane, is_stalled: bool) -> None:
        """The runner calls this when a disk call has taken too long, and when the call returns."""
        if is_stalled:
            if not self.stalled_lanes:
                log.error("the disk of %s does not respond; only what needs it waits", self.path)
            self.stalled_lanes.add(lane)
        else:
            self.stalled_lanes.discard(lane)
            if not self.stalled_lanes:
                log.warning("the disk of %s responds again", self.path)

    def note_write_error(self, error: OSError) -> str:
        """Returns the message for clients."""
        self._write_problem = f"{_CANNOT_WRITE}: {error.strerror}"
        now = self._clock.monotonic()
        if self.journal and now > self._write_logged_at + _LOG_EVERY_S:
            self._write_logged_at = now
            log.error("cannot write to %s: %s; inserts wait for it", self.path, error.strerror)
        return self._write_problem

    def note_read_error(self, error: Unreadable) -> None:
        self._read_problem = f"{_CANNOT_READ}: {error}"
        now = self._clock.monotonic()
        if now > self._read_logged_at + _LOG_EVERY_S:
            self._read_logged_at = now
            log.error("%s", error, extra={"table": self._name})

    def note_written(self) -> None:
        self._write_problem = ""

    # Writes

    def write(
        self, work: DiskWork[Result], gives_up: GivesUp = "always", lane: Lane = Lane.LOG
    ) -> Operation[Result]:
        """Runs work that changes the table and its log. A disk at fault raises Unavailable."""
        if self.journal is None:
            return run_now(work)
        return (yield from self._run(lane, self._reporting_errors(work), gives_up))

    @property
    def needs_commit(self) -> bool:
        """Whether items have left, or leases have changed, since that was last written."""
        return self.journal is not None and self.journal.needs_commit

    def commit(self) -> DiskWork[None]:
        """Writes which items are live and which are leased. Only the log's lane may run it."""
        if self.journal:
            yield from self.journal.commit()

    def try_to(self, work: DiskWork[None]) -> DiskWork[None]:
        """For a write that the next save makes up for, so that a disk at fault fails no call."""
        with contextlib.suppress(Unavailable):
            yield from self._reporting_errors(work)

    def commit_soon(self) -> Operation[None]:
        """Has any removals written, without waiting for that."""
        if not self._is_commit_queued and self.needs_commit:
            self._is_commit_queued = True
            yield OnDisk(self, Lane.LOG, self._queued_commit(), "never", is_awaited=False)

    def _queued_commit(self) -> DiskWork[None]:
        self._is_commit_queued = False
        yield from self.try_to(self.commit())

    def _reporting_errors(self, work: DiskWork[Result]) -> DiskWork[Result]:
        try:
            return (yield from work)
        except OSError as error:
            raise Unavailable(self.note_write_error(error)) from None

    # Reads of cold items

    def read(self, work: DiskWork[Result], gives_up: GivesUp = "always") -> Operation[Result]:
        """Runs work whose only disk calls read cold items. A stall raises Unavailable."""
        if not self._table.has_log:
            return run_now(work)
        return (yield from self._run(Lane.READS, work, gives_up))

    def load(self, found: Found) -> DiskWork[Found]:
        """The same items, with any cold ones read."""
        if found.read is None:
            return found
        return (yield from self.cold_read(found.read))

    def column(self, items: Located, schema: Schema, field: int) -> DiskWork[Array]:
        """One fixed field of these items. Of cold items, it reads only what that field needs."""
        if items.log:
            is_pooled = any(field in layout.pooled for layout in items.layouts)
            items = yield from self.cold_read(functools.partial(items.read, is_pooled))
        return items.column(schema, field)

    def cold_read(self, read: Callable[[], Result]) -> DiskWork[Result]:
        """Makes a call that reads cold items, and notes its failure."""
        try:
            return (yield from on_disk(read))
        except Unreadable as error:
            self.note_read_error(error)
            raise

    def _run(self, lane: Lane, work: DiskWork[Result], gives_up: GivesUp) -> Operation[Result]:
        try:
            result: Result = yield OnDisk(self, lane, work, gives_up)
        except Stalled:
            raise Unavailable(self.stall_message(lane)) from None
        return result

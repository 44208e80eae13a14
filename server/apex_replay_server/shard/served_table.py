"""A table in service: the table itself, and all that a shard keeps beside it."""

import math

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.arbitration import FillClaim, ReaderOrder, SchemaClaim, WriterFairness
from apex_replay_server.shard.capacity_warnings import CapacityWarnings
from apex_replay_server.shard.operation import Clock, Lane, Signal
from apex_replay_server.shard.table_disk import TableDisk
from apex_replay_server.shard.traffic import STILL_WAITING_S, Traffic
from apex_replay_server.shard.use_recall import UseRecall
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal


class ServedTable:
    """The state that the operations on one table share. They read and write its attributes."""

    def __init__(
        self,
        name: str,
        contents: Contents,
        journal: Journal | None,
        instance_id: int,
        clock: Clock,
    ) -> None:
        self.name = name
        self.contents = contents
        self.table = contents.table
        self.clock = clock
        self.disk = TableDisk(name, contents.table, journal, clock)
        self.items_changed = Signal()
        self.params_changed = Signal()
        self.traffic = Traffic(clock.monotonic)
        self.capacity_warnings = CapacityWarnings(name, contents, journal, clock)
        contents.on_drop.append(self.capacity_warnings.check)
        self.schema_claim = SchemaClaim(instance_id or 1)
        self.fill_claim = FillClaim()
        self.reader_order = ReaderOrder()
        self.use_recall = UseRecall(clock.monotonic)
        self.fairness = WriterFairness()
        self.writer_waited_at = self.reader_waited_at = -math.inf
        self.waiting_insert_bytes = 0
        self.written = 0  # as in Stats
        self.stale_writes = 0
        # The writer's id and the sequence number of the insert that the log is taking.
        self.being_written: tuple[int, int] | None = None
        self.snapshot_began_at: float | None = None  # the last one of this table
        self._instance_id = instance_id

    def stats(self) -> pb.Stats:
        return self.completed(self.table.stats())

    def completed(self, stats: pb.Stats) -> pb.Stats:
        """Adds to the table's own stats the fields that only the shard knows."""
        since = self.clock.monotonic() - STILL_WAITING_S
        stats.instance_id = self._instance_id
        stats.params_version = self.contents.params.version
        stats.params_cleared_version = self.contents.params.cleared_version
        stats.writers_wait = self.writer_waited_at > since
        stats.readers_wait = self.reader_waited_at > since
        stats.written = self.written
        stats.stale_writes = self.stale_writes
        if journal := self.disk.journal:
            stats.disk_bytes = journal.size_bytes
            stats.disk_problem = self.disk.problem
            stats.is_read_stalled = Lane.READS in self.disk.stalled_lanes
        return stats

    def note_clear(self) -> None:
        """Call it just before the table is cleared."""
        self.traffic.note_clear(self.stats())
        self.written = 0
        self.stale_writes = 0

    def keep_within_budget(self) -> None:
        """Call it when the table has grown. It may push items out of any of the shard's tables."""
        self.contents.budget.keep_within(self.contents)
        self.capacity_warnings.check()

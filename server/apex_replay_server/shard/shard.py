"""A shard: its tables by name, and what it says of itself."""

import functools
import time
from collections.abc import Sequence

import psutil

from apex_replay_core import VERSION, limits, names
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.shard.job import Job
from apex_replay_server.shard.losses import Losses
from apex_replay_server.shard.operation import Clock, Operation
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.storage.restore import ShardFolder
from apex_replay_server.table import kernels
from apex_replay_server.table.budget import Budget
from apex_replay_server.table.queue import Queue


class NotFound(InvalidInput):
    pass


def check_count(name: str, count: int, unit: str, limit: int = limits.REQUEST_ITEMS) -> None:
    if count > limit:
        raise InvalidInput(f"{name}: {count:,} {unit} in one request; the limit is {limit:,}")


class Shard:
    """Owns the tables. Every operation takes the shard and a request; `reconfiguring` makes one."""

    def __init__(
        self, plan: ShardPlan, folder: ShardFolder | None, instance_id: int, clock: Clock
    ) -> None:
        self.plan = plan
        self.folder = folder
        self.instance_id = instance_id  # by which clients notice a restart
        self.budget = Budget(plan.budget_bytes)
        self.clock = clock
        self.tables: dict[str, ServedTable] = {}
        self.stored_tables: list[ServedTable] = []  # those with a journal
        origin = plan.restore.job_of(plan.shard_index) if plan.restore else None
        self.job = Job(plan, folder.job if folder else origin)
        # A shard that is restarted on its data directory has lost nothing.
        self.losses = Losses(plan.is_restart and plan.data_dir is None, clock.monotonic)
        self.may_change_settings = plan.reloads
        self.reload_problem = ""  # why the config file is not applied

    def add(self, served: ServedTable) -> None:
        self.tables[served.name] = served
        if served.disk.journal:
            self.stored_tables.append(served)
        if served.stats().inserted:
            self.job.note_stored_items()
        elif served.name in self.plan.tables:  # any other table is new, and so has lost nothing
            self.losses.note_empty_start(served.name)

    def table(self, name: str) -> ServedTable:
        served = self.tables.get(name or names.DEFAULT_TABLE)
        if served is None:
            raise NotFound(
                f"there is no table {name[:100] or names.DEFAULT_TABLE!r}; this service has "
                + ", ".join(map(repr, self.tables))
            )
        return served

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        served = self.table(min(self.tables) if request.table == names.ANY_TABLE else request.table)
        plan = self.plan
        table = served.table
        stats = served.stats()
        response = pb.DescribeResponse(
            shard_index=plan.shard_index,
            shard_count=plan.shard_count,
            peers=plan.peers,
            service_id=plan.service_id,
            tables=list(self.tables),
            has_data_dir=plan.data_dir is not None,
            settings=table.settings,
            schema=table.schema.proto if table.schema else None,
            key_order=table.key_order,
            claim=served.schema_claim.claim(request.claim_for, stats.schema_id),
            stats=stats,
            job_ids=self.job.ids,
            origin=self.job.origin,
            losses=self.losses.of(served.name, stats),
            max_bytes=table.options.max_bytes,
            may_change_settings=self.may_change_settings,
            reload_problem=self.reload_problem,
            version=VERSION,
            kernels=kernels.IN_USE,
            resident_bytes=self._process.memory_info().rss,
            cpu_s=time.process_time(),
            waits=served.traffic.waits(),
        )
        response.MergeFrom(self.budget.room_of(table))
        response.receipts.extend(served.contents.receipts(request.receipt_ids))
        if request.filler and not stats.size:
            response.may_fill = served.fill_claim.claim(request.filler, self.clock.monotonic())
        if request.is_restored:
            self.losses.note_restored(served.name)
        if request.reports_loss:
            self.losses.note_reported(served.name)
        return response

    def check_job(self, job_ids: list[str]) -> None:
        if self.job.check(job_ids):
            self.losses.note_restart()

    def note_sizes(self, served: ServedTable, shard_sizes: Sequence[int]) -> None:
        """Only peers need the sizes: any other shard has a parent to say that it has restarted."""
        if self.plan.is_peer and len(shard_sizes) == self.plan.shard_count:
            self.losses.note_sizes(served.name, shard_sizes)

    def commit_removals(self) -> Operation[None]:
        """Ends each operation that may push items out, of its own table or of any other."""
        for served in self.stored_tables:
            yield from served.disk.commit_soon()

    def lapse_leases(self, elapsed_s: float) -> None:
        """Gives each queue back the items of readers that have been silent for too long."""
        for served in self.tables.values():
            if isinstance(served.table, Queue):
                served.table.lapse_leases(elapsed_s)

    def count_refusal(self, table: str) -> None:
        if served := self.tables.get(table or names.DEFAULT_TABLE):
            served.table.note_refusal()

    def drop_tables(self) -> None:
        """Frees their memory at once, with no wait for the garbage collector."""
        for served in self.tables.values():
            served.contents.discard()
        self.tables = {}
        self.stored_tables = []

    @functools.cached_property
    def _process(self) -> psutil.Process:
        return psutil.Process()

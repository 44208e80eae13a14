"""A shard: its tables by name, and what it says of itself."""

import time
from collections.abc import Callable, Sequence

import psutil

from apex_replay_core import VERSION, names
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.shard.job import Job
from apex_replay_server.shard.losses import Losses
from apex_replay_server.shard.room import room_of
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.table import kernels


class NotFound(InvalidInput):
    pass


class ShardService:
    """Owns the shard's tables. Only their thread uses it, with no lock."""

    def __init__(self, plan: ShardPlan, tables: dict[str, TableService]) -> None:
        self.tables, self.plan = tables, plan
        self.may_change_settings, self.reload_problem = plan.reloads, ""
        self.listeners: list[Callable[[TableService], None]] = []  # for each table that is added
        self._process = psutil.Process()
        self._job = Job(plan)
        # A data directory that a parent restarts its shard on has all that was there.
        self.losses = Losses(plan.is_restart and plan.data_dir is None)

    def add(self, service: TableService) -> None:
        self.tables[service.name] = service
        if service.stats().inserted:
            self._job.note_stored_items()
        elif service.name in self.plan.tables:  # any other is new, and so has lost nothing
            self.losses.note_empty_start(service.name)
        for listener in self.listeners:
            listener(service)

    def table(self, name: str) -> TableService:
        service = self.tables.get(name or names.DEFAULT_TABLE)
        if service is None:
            raise NotFound(
                f"there is no table {name[:100] or names.DEFAULT_TABLE!r}; this service has "
                + ", ".join(map(repr, self.tables))
            )
        return service

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        is_any = request.table == names.ANY_TABLE
        service, plan = self.table(min(self.tables) if is_any else request.table), self.plan
        stats = service.stats()
        response = pb.DescribeResponse(
            shard_index=plan.shard_index,
            shard_count=plan.shard_count,
            peers=plan.peers,
            service_id=plan.service_id,
            tables=list(self.tables),
            has_data_dir=plan.data_dir is not None,
            settings=service.table.settings,
            schema=service.table.schema.proto if service.table.schema else None,
            key_order=service.table.key_order,
            claim=service.claim(request.claim_for),
            stats=stats,
            job_ids=self._job.ids,
            origin=self._job.origin,
            losses=self.losses.of(service.name, stats),
            max_bytes=service.table.max_bytes,
            may_change_settings=self.may_change_settings,
            reload_problem=self.reload_problem,
            version=VERSION,
            kernels=kernels.IN_USE,
            resident_bytes=self._process.memory_info().rss,
            cpu_s=time.process_time(),
        )
        response.MergeFrom(room_of(service.contents))
        if request.filler:
            response.may_fill = service.may_fill(request.filler)
        if request.is_restored:
            self.losses.note_restored(service.name)
        if request.reports_loss:
            self.losses.note_reported(service.name)
        return response

    def check_job(self, job_ids: list[str]) -> None:
        if self._job.check(job_ids):
            self.losses.note_restart()

    def note_sizes(self, table: str, shard_sizes: Sequence[int]) -> None:
        """Only peers need them: any other shard has a parent to say that it has restarted."""
        if self.plan.peers and len(shard_sizes) == self.plan.shard_count:
            self.losses.note_sizes(self.table(table).name, shard_sizes)

    def lapse_leases(self, elapsed_s: float) -> None:
        """Gives each queue back the items of readers that have been silent for too long."""
        for table in (service.table for service in self.tables.values()):
            if returned := table.selector.leases.lapse(elapsed_s):
                table.counters.sampled = max(table.counters.sampled - returned, 0)

    def count_refusal(self, table: str) -> None:
        if service := self.tables.get(table or names.DEFAULT_TABLE):
            service.table.counters.refusals += 1

"""A shard: its tables by name, and what it says of itself."""

import time
from collections.abc import Callable

import psutil

from apex_replay_proto import VERSION, names
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.memory import kernels
from apex_replay_server.shard.room import room_of
from apex_replay_server.shard.table_service import TableService


class NotFound(InvalidInput):
    pass


class ShardService:
    """Owns the shard's tables. Only their thread uses it, with no lock."""

    def __init__(self, plan: ShardPlan, tables: dict[str, TableService]) -> None:
        self.tables, self.plan = tables, plan
        self.may_change_settings, self.reload_problem = plan.reloads, ""
        self.listeners: list[Callable[[TableService], None]] = []  # for each table that is added
        self._process = psutil.Process()

    def add(self, service: TableService) -> None:
        self.tables[service.name] = service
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
            stats=service.stats(),
            max_bytes=service.table.max_bytes,
            may_change_settings=self.may_change_settings,
            reload_problem=self.reload_problem,
            version=VERSION,
            features=names.FEATURES,
            kernels=kernels.IN_USE,
            resident_bytes=self._process.memory_info().rss,
            cpu_s=time.process_time(),
        )
        response.MergeFrom(room_of(service.contents))
        if request.filler:
            response.may_fill = service.may_fill(request.filler)
        return response

    def count_refusal(self, table: str) -> None:
        if service := self.tables.get(table or names.DEFAULT_TABLE):
            service.table.counters.refusals += 1

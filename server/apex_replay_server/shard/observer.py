"""What the call of monitor.proto does on a shard."""

import time
from collections.abc import Iterator

from apex_replay_proto import names
from apex_replay_proto.keys import era_of
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.memory.store import Scratch
from apex_replay_server.memory.table import Table
from apex_replay_server.shard.service import Service
from apex_replay_server.shard.survey import Surveyor
from apex_replay_server.shard.table_service import TableService, check_count

_SURVEYS_SHARE_OF_TIME = 0.01
_MAX_TOP_ITEMS = 16
_TOP_ITEMS_BYTES = 4 << 20


class Observer:
    def __init__(self, service: Service) -> None:
        self._service = service
        share = _SURVEYS_SHARE_OF_TIME / len(service.tables)
        self._surveyors = {
            served: Surveyor(served.table, share) for served in service.tables.values()
        }
        self._at_start = {served: served.stats() for served in service.tables.values()}
        for served, restored in self._at_start.items():
            served.traffic.note_start(restored)
        self._scratch = Scratch()
        self._started_at = time.monotonic()

    def observe(self, request: monitor_pb2.ObserveRequest) -> monitor_pb2.ObserveResponse:
        check_count("top_items", request.top_items, "items", _MAX_TOP_ITEMS)
        service = self._service
        check_count("tables", len(request.tables), "tables", len(service.tables))
        tables = {name: service.served(name) for name in request.tables} or service.tables
        shard = service.describe(replay_pb2.DescribeRequest(table=next(iter(tables))))
        response = monitor_pb2.ObserveResponse(
            time_s=time.time(),
            uptime_s=time.monotonic() - self._started_at,
            version=shard.version,
            kernels=shard.kernels,
            resident_bytes=shard.resident_bytes,
            cpu_s=shard.cpu_s,
            has_data_dir=shard.has_data_dir,
        )
        for name, served in tables.items():
            self._tell(response.tables.add(table=name), served, request.top_items)
        return response

    def _tell(self, seen: monitor_pb2.Observation, served: TableService, top_items: int) -> None:
        table = served.table
        seen.stats.CopyFrom(served.stats())
        if era_of(self._at_start[served]) == era_of(seen.stats):
            seen.at_start.CopyFrom(self._at_start[served])
        seen.restored_items = self._at_start[served].size
        seen.max_bytes, seen.dropped_for_bytes = table.max_bytes, table.dropped_for_bytes
        served.traffic.tell(seen)
        if table.settings.sampler == names.QUEUE:
            return
        if (survey := self._surveyors[served].latest()) is not None:
            seen.survey.CopyFrom(survey)
        if top_items and table.schema:
            seen.schema.CopyFrom(table.schema.proto)
            with_data = _TOP_ITEMS_BYTES // table.schema.item_bytes
            seen.top_items.extend(self._top_items(table, top_items, with_data))

    def _top_items(self, table: Table, count: int, with_data: int) -> Iterator[monitor_pb2.TopItem]:
        found = table.highest(count)
        ages_s = (time.time() - found.items.born_us / 1e6).clip(0).tolist()
        for row, key in enumerate(found.keys.tolist()):
            item = monitor_pb2.TopItem(key=key, priority=found.priorities[row], age_s=ages_s[row])
            if row < with_data:
                (block,) = found.items.rows(slice(row, row + 1)).blocks(self._scratch)
                item.block.CopyFrom(block.to_proto())
            yield item

"""What the call of monitor.proto does on a shard."""

import time
from collections.abc import Iterator

import numpy as np

from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.keys import era_of
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.memory.items import Found
from apex_replay_server.memory.kernels.twin import SEGMENT
from apex_replay_server.memory.located import ON_DISK, Scratch
from apex_replay_server.shard.requests import check_count
from apex_replay_server.shard.service import ShardService
from apex_replay_server.shard.survey import CallLater, Surveyor
from apex_replay_server.shard.table_service import TableService

_SURVEY_TIME_FRACTION = 0.01
_MAX_TOP_ITEMS = 16
_TOP_ITEMS_BYTES = 4 << 20


class Observer:
    """Owns each table's surveyor, and its stats at the start. Only the tables' thread uses it."""

    def __init__(self, shard: ShardService, call_later: CallLater) -> None:
        self._shard = shard
        self._call_later = call_later
        self._surveyors: dict[TableService, Surveyor] = {}
        self._at_start: dict[TableService, replay_pb2.Stats] = {}
        shard.listeners.append(self._watch)
        for service in shard.tables.values():
            self._watch(service)
        self._scratch = Scratch()
        self._started_at = time.monotonic()

    def observe(self, request: monitor_pb2.ObserveRequest) -> monitor_pb2.ObserveResponse:
        check_count("top_items", request.top_items, "items", _MAX_TOP_ITEMS)
        shard = self._shard
        check_count("tables", len(request.tables), "tables", len(shard.tables))
        tables = {name: shard.table(name) for name in request.tables} or shard.tables
        about = shard.describe(replay_pb2.DescribeRequest(table=next(iter(tables))))
        response = monitor_pb2.ObserveResponse(
            time_s=time.time(),
            uptime_s=time.monotonic() - self._started_at,
            version=about.version,
            kernels=about.kernels,
            resident_bytes=about.resident_bytes,
            cpu_s=about.cpu_s,
            has_data_dir=about.has_data_dir,
            reload_problem=about.reload_problem,
        )
        for name, service in tables.items():
            self._fill_in(response.tables.add(table=name), service, request.top_items)
        return response

    def _watch(self, service: TableService) -> None:
        fraction = _SURVEY_TIME_FRACTION / len(self._shard.tables)
        self._surveyors[service] = Surveyor(service.table, fraction, self._call_later)
        self._at_start[service] = service.stats()
        service.traffic.note_start(self._at_start[service])

    def _fill_in(
        self, seen: monitor_pb2.Observation, service: TableService, top_items: int
    ) -> None:
        table = service.table
        seen.stats.CopyFrom(service.stats())
        seen.settings.CopyFrom(table.settings)
        if era_of(self._at_start[service]) == era_of(seen.stats):
            seen.at_start.CopyFrom(self._at_start[service])
        seen.restored_items = self._at_start[service].size
        seen.max_bytes, seen.dropped_for_bytes = table.max_bytes, table.dropped_for_bytes
        service.traffic.fill_in(seen)
        if table.selector.consumes:
            return
        if (survey := self._surveyors[service].latest()) is not None:
            seen.survey.CopyFrom(survey)
        if top_items and table.schema:
            seen.schema.CopyFrom(table.schema.proto)
            seen.top_items.extend(self._top_items(table.highest(top_items), table.schema))

    def _top_items(self, found: Found, schema: Schema) -> Iterator[monitor_pb2.TopItem]:
        # To watch a table never reads its disk.
        hot = np.flatnonzero(found.items.places[:, SEGMENT] != ON_DISK)
        with_data = hot[: found.items.rows(hot).fitting(schema, _TOP_ITEMS_BYTES)]
        ages_s = (time.time() - found.items.born_us / 1e6).clip(0).tolist()
        for row, key in enumerate(found.keys.tolist()):
            item = monitor_pb2.TopItem(key=key, priority=found.priorities[row], age_s=ages_s[row])
            if row in with_data:
                (block,) = found.items.rows(slice(row, row + 1)).blocks(self._scratch)
                item.block.CopyFrom(block.to_proto())
            yield item

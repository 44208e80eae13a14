"""What the call of monitor.proto does on a shard."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection
from apex_replay_core.health.history import RECENT_S
from apex_replay_core.keys import era_of
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.shard.survey import CallLater, Surveyor
from apex_replay_server.table.items import Found
from apex_replay_server.table.kernels.twin import SEGMENT
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.located import ON_DISK, Located, Scratch, blocks_of

_SURVEY_TIME_FRACTION = 0.01
_MAX_TOP_ITEMS = 16
_TOP_ITEMS_BYTES = 4 << 20
_SMALL_FIELD_BYTES = 1024
_MARK_INTERVAL_S = 5.0
_MARKS = int(RECENT_S / _MARK_INTERVAL_S) + 1
_RECENT = ("stale_updates", "refusals", "used_up", "written", "stale_writes")  # of Totals


class RecentCounts:
    """A table's counts at intervals over the last minute.

    The shard keeps these itself, so that a `status` which has only just started knows them too. The
    methods take an Observation with its `stats`, `totals`, `age_bins` and `dropped_for_bytes`.
    """

    def __init__(self) -> None:
        self._marks = deque[monitor_pb2.Observation](maxlen=_MARKS)

    def mark(self, seen: monitor_pb2.Observation) -> None:
        """Call it when the table opens, and then every _MARK_INTERVAL_S."""
        self._marks.append(seen)

    def until(self, seen: monitor_pb2.Observation) -> monitor_pb2.Recent:
        first = self._marks[0]
        is_a_minute_old = len(self._marks) == _MARKS
        return monitor_pb2.Recent(
            **{name: getattr(seen.totals, name) - getattr(first.totals, name) for name in _RECENT},
            # A clear sets this count to 0.
            dropped_for_bytes=max(seen.dropped_for_bytes - first.dropped_for_bytes, 0),
            age_bins=Counter(dict(seen.age_bins)) - Counter(dict(first.age_bins)),
            params_version=first.stats.params_version if is_a_minute_old else 0,
        )


class _Watch(NamedTuple):
    """What the observer keeps of one table."""

    surveyor: Surveyor
    recent: RecentCounts
    at_start: replay_pb2.Stats


class Observer:
    """Answers Observe. Owns what it keeps of each table, and only the tables' thread uses it."""

    def __init__(self, shard: Shard, call_later: CallLater) -> None:
        self._shard = shard
        self._call_later = call_later
        self._watches: dict[ServedTable, _Watch] = {}
        self.watch_new_tables()
        self._scratch = Scratch()
        self._started_at = time.monotonic()

    def observe(self, request: monitor_pb2.ObserveRequest) -> monitor_pb2.ObserveResponse:
        check_count("top_items", request.top_items, "items", _MAX_TOP_ITEMS)
        self.watch_new_tables()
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
            restarts=shard.plan.restarts,
        )
        for name, served in tables.items():
            self._fill_in(response.tables.add(table=name), served, request.top_items)
        return response

    def watch_new_tables(self) -> None:
        for served in self._shard.tables.values():
            if served not in self._watches:
                self._watch(served)

    def _watch(self, served: ServedTable) -> None:
        fraction = _SURVEY_TIME_FRACTION / len(self._shard.tables)
        surveyor = Surveyor(served.table, fraction, self._call_later)
        self._watches[served] = watch = _Watch(surveyor, RecentCounts(), served.stats())
        served.traffic.note_start(watch.at_start)
        self._keep_marking(served)

    def _keep_marking(self, served: ServedTable) -> None:
        self._watches[served].recent.mark(_counts(served))
        self._call_later(_MARK_INTERVAL_S, lambda: self._keep_marking(served))

    def _fill_in(self, seen: monitor_pb2.Observation, served: ServedTable, top_items: int) -> None:
        table = served.table
        watch = self._watches[served]
        seen.MergeFrom(_counts(served))
        seen.last_minute.CopyFrom(watch.recent.until(seen))
        seen.settings.CopyFrom(table.settings)
        if era_of(watch.at_start) == era_of(seen.stats):
            seen.at_start.CopyFrom(watch.at_start)
        seen.restored_items = watch.at_start.size
        usage = served.contents.budget.usage_of(table)
        seen.max_bytes = usage.memory_bytes
        seen.free_bytes = usage.free_bytes
        served.traffic.fill_in_activity(seen)
        if isinstance(table, Queue):
            return
        if (survey := watch.surveyor.latest()) is not None:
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
            located = found.items.rows(slice(row, row + 1))
            if row in with_data:
                (block,) = located.blocks(self._scratch)
                item.block.CopyFrom(block.to_proto())
            elif row in hot:
                self._add_small_fields(item, located, schema)
            else:
                item.is_cold = True
            yield item

    def _add_small_fields(
        self, item: monitor_pb2.TopItem, located: Located, schema: Schema
    ) -> None:
        sizes = list(schema.field_bytes)
        for field in schema.variable:
            sizes[field] += located.value_bytes(schema, [field]).item()
        item.small_fields.extend(
            field for field, size in enumerate(sizes) if 0 < size <= _SMALL_FIELD_BYTES
        )
        if item.small_fields:
            fields = tuple(item.small_fields)
            groups = located.groups(selection=Selection(fields, schema.only(fields), schema))
            (block,) = blocks_of(groups, self._scratch)
            item.small_block.CopyFrom(block.to_proto())


def _counts(served: ServedTable) -> monitor_pb2.Observation:
    seen = monitor_pb2.Observation(
        stats=served.stats(), dropped_for_bytes=served.table.dropped_for_bytes
    )
    served.traffic.fill_in_counts(seen)
    return seen

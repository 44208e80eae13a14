"""What the page shows of a table, as JSON. Its form is private to the page."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from apex_replay_core import VERSION
from apex_replay_core.health import advice, bins, verdict
from apex_replay_core.health.history import POINTS, Change, History, LastAnswer
from apex_replay_core.health.report import Report, rates_by_shard, report_of
from apex_replay_proto.v1 import monitor_pb2

_LISTED_ACTORS = 512
_SETTINGS = (
    "capacity",
    "min_size",
    "sampler",
    "alpha",
    "samples_per_insert",
    "ratio_tolerance",
    "max_disk_bytes",
)
_STATS = (
    "size",
    "episodes",
    "size_bytes",
    "cold_bytes",
    "mass",
    "uses_alpha",
    "is_ordered",
    "disk_bytes",
    "disk_problem",
)


class TableStatus(NamedTuple):
    history: History
    report: Report
    findings: list[verdict.Finding]

    @classmethod
    def of(cls, history: History) -> "TableStatus":
        report = report_of(history)
        return cls(history, report, verdict.findings(history, report))


def page_state(
    statuses: Mapping[str, TableStatus], table: str, span_s: int, needs: advice.Needs
) -> dict[str, Any]:
    history, report, findings = statuses[table]
    # One address leads a client to all the shards.
    first_steps = advice.first_steps(history.polls[0].address, table, history.settings, needs)
    report = dataclasses.replace(report, actors=report.actors[:_LISTED_ACTORS])
    points = [
        (at, change) for at, change in history.points[span_s] if at > history.polled_at - span_s
    ]
    return {
        "version": VERSION,
        "time_s": history.polled_at,
        "span_s": span_s,
        "step_s": span_s // POINTS,
        "table": table,
        "tables": [_table(name, status) for name, status in statuses.items()],
        "restart_shown_s": verdict.RESTART_SHOWN_S,
        "settings": {name: getattr(history.settings, name) for name in _SETTINGS},
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "first_steps": first_steps if verdict.is_new(history, report) else [],
        "report": dataclasses.asdict(report),
        "shards": [_shard(history, *each) for each in enumerate(rates_by_shard(history))],
        "bins": {"per_doubling": bins.PER_DOUBLING, "lowest": bins.LOWEST},
        "series": {
            "start_s": [at for at, _ in points],
            **{
                each.name: [round(getattr(change, each.name), 3) for _, change in points]
                for each in dataclasses.fields(Change)
            },
        },
    }


def _shard(history: History, index: int, rates: monitor_pb2.Rates | None) -> dict[str, Any]:
    address, shard, seen, problem = history.polls[index]
    now = sum((interval.shards[index] for interval in history.recent), Change())
    restarts = history.restarts_of(index)
    return {
        "address": address,
        "problem": problem,
        "max_bytes": seen.max_bytes,
        "memory_bytes": _memory_bytes(seen),
        "resident_bytes": shard.resident_bytes,
        "kernels": shard.kernels,
        "uptime_s": shard.uptime_s,
        "restarts": restarts.total,
        "lost_items": restarts.lost_items,
        "inserted_per_s": rates and rates.inserted_per_s,
        "sampled_per_s": rates and rates.sampled_per_s,
        "cores": now.per_s(now.cpu_s),
        **{name: getattr(seen.stats, name) for name in _STATS},
    }


def _memory_bytes(seen: monitor_pb2.Observation) -> int:
    """What counts towards max_bytes. For small items, the index is most of that."""
    if seen.settings.max_disk_bytes:  # free_bytes is then of the disk
        return seen.stats.size_bytes - seen.stats.cold_bytes
    return max(seen.max_bytes - seen.free_bytes, 0)


def _table(name: str, status: TableStatus) -> dict[str, Any]:
    """A table's tab, and what the page remembers of it in case the whole service restarts."""
    history = status.history
    parts = [history.last_answers.get(index) for index in range(len(history.polls))]
    return {
        "name": name,
        "level": status.findings[0].level,
        "parts": [part and _part(part) for part in parts],
    }


def _part(last: LastAnswer) -> dict[str, Any]:
    return {
        "process": str(last.stats.instance_id),  # a JavaScript number would round it
        "started_at": last.restarts.at,
        "has_data_dir": last.restarts.has_data_dir,
        "restored_items": last.restarts.restored_items,
        "lost_items": last.restarts.lost_items,
        "size": last.stats.size,
    }

"""What `Client.watch` gives: a table's health, rates and counters, as plain data."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from apex_replay._backend import Backend
from apex_replay._info import ShardInfo, TableInfo
from apex_replay_core.errors import ReplayTimeout, Unavailable
from apex_replay_core.health import advice, bins, verdict
from apex_replay_core.health.history import History
from apex_replay_core.health.report import rates_by_shard, report_of
from apex_replay_proto.v1.monitor_pb2 import Rates

Report = dict[str, Any]

_INTERVAL_S = 1.0


def reports(
    backend: Backend, info: Callable[[], TableInfo], needs: advice.Needs
) -> Iterator[Report]:
    before = info()
    history = History(backend.view.settings)
    _poll(backend, history)
    while True:
        time.sleep(_INTERVAL_S)
        try:
            now = info()
        except (Unavailable, ReplayTimeout) as error:
            yield {"table": backend.table, "error": str(error)}
            continue
        if len(now.shards) != len(before.shards):  # a reshard, across which nothing compares
            before = now
            history = History(backend.view.settings)
        _poll(backend, history)
        summary = _summary(before, now, [each or Rates() for each in rates_by_shard(history)])
        _add_restarts(summary, history)
        yield {"table": backend.table} | summary | _health(backend, history, needs)
        before = now


def _poll(backend: Backend, history: History) -> None:
    polls = backend.observe()
    history.settings = backend.view.settings  # which may have changed
    history.add(polls, time.time())


def _health(backend: Backend, history: History, needs: advice.Needs) -> Report:
    report = report_of(history)
    findings = verdict.findings(history, report)
    ages_s = [actor.params_age_s for actor in report.actors if actor.params_age_s is not None]
    start = advice.first_steps(backend.address, backend.table, history.settings, needs)
    return {
        "health": findings[0].level,
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "waiting_for": [wait.reason for wait in report.waits],
        "longest_wait_s": report.waits[0].waited_s if report.waits else None,
        "effective_sample_size": report.effective_sample_size,
        "sample_age_p50_s": report.age_p50_s,
        "sample_age_p99_s": report.age_p99_s,
        "actors": report.actor_count,
        "params_age_s": report.params_age_s,
        "oldest_actor_params_age_s": max(ages_s, default=None),
        "priority_histogram": _histogram(report.item_bins),
        "sample_age_histogram": _histogram(report.age_bins),
        "first_steps": start if verdict.is_new(history, report) else [],
    }


def _add_restarts(summary: Report, history: History) -> None:
    shards = summary["shards"]
    for index, (part, poll) in enumerate(zip(shards, history.polls, strict=True)):
        restarts = history.restarts_of(index)
        part["uptime_s"] = None if poll.problem else poll.shard.uptime_s
        part["restarts"] = restarts.total
        # What a shard held before this watcher first saw it is not known, which 0 would hide.
        is_unknown = restarts.total and restarts.size_before is None
        part["lost_items"] = None if is_unknown else restarts.lost_items
    summary["restarts"] = sum(part["restarts"] for part in shards)
    losses = [part["lost_items"] for part in shards]
    summary["lost_items"] = None if None in losses else sum(losses)


def _histogram(counts: dict[int, int]) -> list[dict[str, float]]:
    """The bins that are not empty. Each holds the values from 2 ** -0.25 times its edge."""
    return [
        {"up_to": bins.upper_edge(number) if number > bins.LOWEST else 0.0, "items": count}
        for number, count in sorted(counts.items())
    ]


def _summary(before: TableInfo, now: TableInfo, rates: list[Rates]) -> Report:
    """`now`, with each shard's rates, and the mean sample age since `before`."""
    changes = [
        (rate.inserted_per_s, rate.sampled_per_s, *_draws(old, new))
        for rate, old, new in zip(rates, before.shards, now.shards, strict=True)
    ]
    total = tuple(sum(column) for column in zip(*changes, strict=True))
    report = dataclasses.asdict(now)
    for part, (inserted_per_s, sampled_per_s, sampled, age_s) in zip(
        [*report["shards"], report], [*changes, total], strict=True
    ):
        part["inserted_per_s"] = inserted_per_s
        part["sampled_per_s"] = sampled_per_s
        part["recent_replay_ratio"] = sampled_per_s / inserted_per_s if inserted_per_s else None
        part["replay_ratio"] = part["sampled"] / part["inserted"] if part["inserted"] else None
        part["sample_age_s"] = age_s / sampled if sampled else None
        part["memory_bytes"] = part["size_bytes"] - part["cold_bytes"]
        del part["total_sample_age_s"]
    report["fields"] = {
        name: {"dtype": dtype.name, "shape": list(shape)}
        for name, (dtype, shape) in now.fields.items()
    }
    report["resident_bytes"] = sum(shard.resident_bytes for shard in now.shards)
    return report


def _draws(before: ShardInfo, now: ShardInfo) -> tuple[float, float]:
    """How many items were drawn in between, and the sum of their ages."""
    change = now.sampled - before.sampled, now.total_sample_age_s - before.total_sample_age_s
    # After a fault or a clear() the counters are not comparable.
    return change if before.up and min(change) >= 0 else (0, 0)

"""The Prometheus metrics of this machine's shards. Their names and labels are permanent."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from apex_replay_core.health import bins
from apex_replay_core.health.history import History
from apex_replay_core.health.report import effective_sample_size
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.dashboard.probes import Answer
from apex_replay_server.table.table_options import ShardPosition

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_AGE_DOUBLINGS = range(-4, 18)  # 62.5 ms to 36 h


class _ShardTable(NamedTuple):
    """One table on one shard."""

    shard: ShardPosition
    history: History
    answer: monitor_pb2.ObserveResponse
    seen: monitor_pb2.Observation

    @property
    def stats(self) -> replay_pb2.Stats:
        return self.seen.stats

    @property
    def settings(self) -> replay_pb2.TableSettings:
        return self.history.settings

    @property
    def labels(self) -> list[str]:
        return [self.seen.table, str(self.shard.index)]

    def portion(self, total: int) -> int:
        return self.shard.portion(total) if self.shard.index < self.shard.sharers else 0

    # Prometheus takes any fall of a counter for a fall to 0. So no counter comes from Stats,
    # whose counts fall at a clear, after a crash, and when a queue's items are given back.
    def sampled(self) -> int:
        return sum(self.seen.age_bins.values())

    def oldest_params_s(self) -> float | None:
        versions = [actor.sender.params_version for actor in self.seen.actors]
        return min(filter(None, versions), default=0) / 1e6 or None


# A name that ends in _total is a counter. A value of None is left out.
_OF_SHARDS: dict[str, tuple[str, Callable[[monitor_pb2.ObserveResponse], float]]] = {
    "shard_uptime_seconds": ("Since the shard's process started.", lambda a: a.uptime_s),
    "shard_resident_bytes": ("Memory of the shard's process.", lambda a: a.resident_bytes),
    "shard_cpu_seconds_total": ("Processor time of the shard's process.", lambda a: a.cpu_s),
    "shard_restarts_total": ("Times that the service restarted the shard.", lambda a: a.restarts),
}
_OF_TABLES: dict[str, tuple[str, Callable[[_ShardTable], float | None]]] = {
    "size_items": ("Live items.", lambda p: p.stats.size),
    "episodes": ("Episodes with a live step, in a table of steps.", lambda p: p.stats.episodes),
    "capacity_items": (
        "The shard's equal part. It may hold more while others hold less.",
        lambda p: p.portion(p.settings.capacity),
    ),
    "size_bytes": ("Stored size of the live items.", lambda p: p.stats.size_bytes),
    "max_bytes": ("Memory that the table may take on the shard now.", lambda p: p.seen.max_bytes),
    "free_bytes": ("Room left before items are dropped for bytes.", lambda p: p.seen.free_bytes),
    "cold_bytes": ("The part of size_bytes that is not in memory.", lambda p: p.stats.cold_bytes),
    "max_disk_bytes": (
        "The shard's share, or 0 unless the table may be larger than memory.",
        lambda p: p.portion(p.settings.max_disk_bytes),
    ),
    "disk_bytes": ("Size of the files in the data directory.", lambda p: p.stats.disk_bytes),
    "disk_failing": (
        "1 while the disk fails to write or read.",
        lambda p: bool(p.stats.disk_problem),
    ),
    "inserted_items_total": ("Items inserted.", lambda p: p.seen.totals.inserted),
    "sampled_items_total": ("Items drawn.", _ShardTable.sampled),
    "trimmed_items_total": ("Items removed to make room.", lambda p: p.seen.totals.trimmed),
    "deleted_items_total": ("Items deleted or expired.", lambda p: p.seen.totals.deleted),
    "used_up_items_total": (
        "Items that left after max_uses draws.",
        lambda p: p.seen.totals.used_up,
    ),
    "written_items_total": ("Writes to stored items.", lambda p: p.seen.totals.written),
    "stale_writes_total": ("Writes to items that were gone.", lambda p: p.seen.totals.stale_writes),
    "lost_items_total": (
        "Items that the shard held before a restart, and not after it.",
        lambda p: p.history.restarts_of(p.shard.index).lost_items,
    ),
    "stale_updates_total": (
        "Updates of items that were gone.",
        lambda p: p.seen.totals.stale_updates,
    ),
    "refusals_total": ("Requests refused as invalid.", lambda p: p.seen.totals.refusals),
    "actors_waiting": ("1 if a writer had to wait just now.", lambda p: p.stats.writers_wait),
    "learners_waiting": ("1 if a reader had to wait just now.", lambda p: p.stats.readers_wait),
    "longest_learner_wait_seconds": (
        "How long the reader that has waited longest for its batch has waited; 0 if none waits.",
        lambda p: max((wait.waited_s for wait in p.seen.waits), default=0.0),
    ),
    "mass": ("Sum of the live items' masses.", lambda p: p.stats.mass),
    "max_priority": ("Highest priority of a live item.", lambda p: p.stats.max_priority),
    "effective_sample_size": (
        "The square of the sum of masses, over the sum of their squares.",
        lambda p: None if p.stats.is_ordered else effective_sample_size([p.seen.survey]),
    ),
    "actors": ("Connected writers. Each writes to every shard.", lambda p: p.seen.actor_count),
    "params_timestamp_seconds": (
        "When the shard's latest params were published.",
        lambda p: p.stats.params_version / 1e6 or None,
    ),
    "oldest_actor_params_timestamp_seconds": (
        "When the oldest params that an actor uses were published.",
        _ShardTable.oldest_params_s,
    ),
}


def text(tables: Mapping[str, History], answers: Mapping[int, Answer], shards: int) -> bytes:
    up = {index: answer for index, answer in answers.items() if not isinstance(answer, str)}
    parts = [
        _ShardTable(
            ShardPosition.of(index, shards, seen.settings), tables[seen.table], answer, seen
        )
        for index, answer in up.items()
        for seen in answer.tables
    ]

    class Families(Collector):
        def collect(self) -> list[Metric]:
            return [*_of_shards(answers, up), *_of_tables(parts), _ages(parts)]

    registry = CollectorRegistry()
    registry.register(Families())
    return generate_latest(registry)


def _family(name: str, meaning: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"apex_replay_{name}", meaning, labels=labels)


def _of_shards(
    answers: Mapping[int, Answer], up: Mapping[int, monitor_pb2.ObserveResponse]
) -> Iterator[Metric]:
    family = _family("shard_up", "1 if the shard answers. If not, it has no other metric.", "shard")
    for index in answers:
        family.add_metric([str(index)], index in up)
    yield family
    family = _family("shard_info", "Always 1.", "shard", "version", "kernels")
    for index, answer in up.items():
        family.add_metric([str(index), answer.version, answer.kernels], 1)
    yield family
    for name, (meaning, read) in _OF_SHARDS.items():
        family = _family(name, meaning, "shard")
        for index, answer in up.items():
            family.add_metric([str(index)], read(answer))
        yield family


def _of_tables(parts: list[_ShardTable]) -> Iterator[Metric]:
    for name, (meaning, read) in _OF_TABLES.items():
        family = _family(name, meaning, "table", "shard")
        for part in parts:
            if (value := read(part)) is not None:
                family.add_metric(part.labels, value)
        yield family


def _ages(parts: list[_ShardTable]) -> Metric:
    family = HistogramMetricFamily(
        "apex_replay_sample_age_seconds", "From insert to draw.", labels=["table", "shard"]
    )
    for part in parts:
        counts = dict(part.seen.age_bins)
        buckets = [
            (str(2.0**power), sum(n for i, n in counts.items() if i <= power * bins.PER_DOUBLING))
            for power in _AGE_DOUBLINGS
        ]
        buckets.append(("+Inf", sum(counts.values())))
        family.add_metric(part.labels, buckets, part.seen.age_sum_s)
    return family

"""The recent history of one table: what changed from each poll of the shards to the next."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from apex_replay_proto import keys, pace
from apex_replay_proto.v1 import monitor_pb2, replay_pb2

RECENT_S = 60.0
# The charts' spans. Each is kept as the same number of points.
SPANS_S = (300, 3600, 86400)
POINTS = 150
LONGEST_GAP_S = 30.0


class Look(NamedTuple):
    """One shard's answer to one poll about the table, or why there is none."""

    address: str
    shard: monitor_pb2.ObserveResponse
    seen: monitor_pb2.Observation
    problem: str = ""

    @classmethod
    def of(cls, address: str, answer: monitor_pb2.ObserveResponse | str, table: str) -> "Look":
        if not isinstance(answer, str):
            for seen in answer.tables:
                if seen.table == table:
                    return cls(address, answer, seen)
            answer = f"it has no table {table!r}"
        return cls(address, monitor_pb2.ObserveResponse(), monitor_pb2.Observation(), answer)


class Restart(NamedTuple):
    at: float
    has_data_dir: bool
    size_before: int  # at the shard's last answer
    restored_items: int


@dataclass
class Change:
    """What happened in some seconds."""

    seconds: float = 0
    inserted: float = 0
    sampled: float = 0
    total_sample_age_s: float = 0
    stale_updates: float = 0
    refusals: float = 0
    dropped_for_bytes: float = 0
    cpu_s: float = 0
    actors_waited_s: float = 0
    learners_waited_s: float = 0
    shard_down_s: float = 0

    def __add__(self, other: "Change") -> "Change":
        return Change(*(getattr(self, name) + getattr(other, name) for name in _AMOUNTS))

    def per_s(self, amount: float) -> float | None:
        return amount / self.seconds if self.seconds else None


_AMOUNTS = [each.name for each in fields(Change)]
_COUNTERS = ("inserted", "sampled", "total_sample_age_s", "stale_updates", "refusals")


@dataclass
class Step:
    """What happened from one poll of all the shards to the next."""

    ended_at: float
    total: Change
    shards: list[Change]
    params_version: int  # the latest, at its start
    age_bins: Counter[int] = field(default_factory=Counter)


class History:
    """Owns one table's latest answers, its recent steps and the points of its charts.

    It has no lock. The status page uses it under its Poller's lock, and `status` from one thread.
    """

    def __init__(self, settings: replay_pb2.TableSettings) -> None:
        self.settings = settings
        self.looks: Sequence[Look] = ()
        self.looked_at = -math.inf
        self.recent: deque[Step] = deque()
        self.restarts: dict[int, Restart] = {}  # the latest, by shard
        self.last_stats: dict[int, replay_pb2.Stats] = {}  # by shard, from its last answer
        # By span: each point's start, and what happened from then on.
        self.points = {span: deque[tuple[float, Change]](maxlen=POINTS) for span in SPANS_S}

    def add(self, looks: Sequence[Look], now_s: float) -> None:
        for index, look in enumerate(looks):
            if not look.problem:
                self._note_answer(index, look, now_s)
        if 0 < now_s - self.looked_at <= LONGEST_GAP_S:
            self._keep(self._step(looks, now_s))
        while self.recent and self.recent[0].ended_at <= now_s - RECENT_S:
            self.recent.popleft()
        self.looks, self.looked_at = looks, now_s

    def last(self, seconds: float) -> list[Step]:
        return [step for step in self.recent if step.ended_at > self.looked_at - seconds]

    def _note_answer(self, index: int, look: Look, now_s: float) -> None:
        stats = replay_pb2.Stats()
        stats.CopyFrom(look.seen.stats)  # a part would keep the whole answer in memory
        before, self.last_stats[index] = self.last_stats.get(index, stats), stats
        if before.instance_id != stats.instance_id:
            # Shards of version 0.1.0 send neither has_data_dir nor restored_items.
            self.restarts[index] = Restart(
                now_s - look.shard.uptime_s,
                look.shard.has_data_dir or stats.disk_bytes > 0,
                before.size,
                look.seen.restored_items or look.seen.at_start.size,
            )

    def _step(self, looks: Sequence[Look], now_s: float) -> Step:
        seconds = now_s - self.looked_at
        shards = [_change(*pair, seconds) for pair in zip(self.looks, looks, strict=True)]
        waiting = pace.waiting(self.settings, [look.seen.stats for look in looks])
        total = sum(shards, Change())
        total.seconds = seconds
        total.actors_waited_s = seconds * (waiting == "actors")
        total.learners_waited_s = seconds * (waiting == "learners")
        total.shard_down_s = seconds * any(look.problem for look in looks)
        step = Step(now_s, total, shards, max(old.seen.stats.params_version for old in self.looks))
        for before, now in zip(self.looks, looks, strict=True):
            if _is_same_process(before, now):
                old, new = (Counter(dict(look.seen.age_bins)) for look in (before, now))
                step.age_bins += new - old
        return step

    def _keep(self, step: Step) -> None:
        self.recent.append(step)
        middle_s = step.ended_at - step.total.seconds / 2
        for span, points in self.points.items():
            start = middle_s // (span // POINTS) * (span // POINTS)
            so_far = points.pop()[1] if points and points[-1][0] == start else Change()
            points.append((start, so_far + step.total))


def _is_same_process(before: Look, now: Look) -> bool:
    is_up = not (before.problem or now.problem)
    return is_up and before.seen.stats.instance_id == now.seen.stats.instance_id


def _change(before: Look, now: Look, seconds: float) -> Change:
    if not _is_same_process(before, now):
        return Change(seconds)
    old, new = before.seen, now.seen
    if keys.era_of(old.stats) != keys.era_of(new.stats):  # a clear has set the counters to 0
        old = monitor_pb2.Observation()
    return Change(
        seconds,
        **{name: max(getattr(new.stats, name) - getattr(old.stats, name), 0) for name in _COUNTERS},
        dropped_for_bytes=max(new.dropped_for_bytes - old.dropped_for_bytes, 0),
        cpu_s=now.shard.cpu_s - before.shard.cpu_s,
    )

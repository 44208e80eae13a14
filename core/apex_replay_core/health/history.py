"""The recent history of one table: what changed between polls of its shards, and their restarts."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from apex_replay_core import keys, pace
from apex_replay_core.health.rates import WINDOW_S
from apex_replay_proto.v1 import monitor_pb2, replay_pb2

RECENT_S = 60.0
# The charts' spans. Each is kept as the same number of points.
SPANS_S = (300, 3600, 86400)
POINTS = 150
LONGEST_GAP_S = 30.0


class ShardPoll(NamedTuple):
    """One shard's answer to one poll about the table, or why there is none."""

    address: str
    shard: monitor_pb2.ObserveResponse
    seen: monitor_pb2.Observation
    problem: str = ""

    @classmethod
    def of(cls, address: str, answer: monitor_pb2.ObserveResponse | str, table: str) -> "ShardPoll":
        if not isinstance(answer, str):
            for seen in answer.tables:
                if seen.table == table:
                    return cls(address, answer, seen)
            answer = f"it has no table {table!r}"
        return cls(address, monitor_pb2.ObserveResponse(), monitor_pb2.Observation(), answer)


class Restarts(NamedTuple):
    """What a shard's restarts did to one table.

    The first three fields are totals, which only grow. The others describe the latest restart.
    """

    total: int = 0
    unseen: int = 0  # restarts that ended a process that never answered this watcher
    lost_items: int = 0  # in all the other restarts
    at: float = 0
    is_with_parent: bool = False  # the shard's whole service was started again
    has_data_dir: bool = False
    size_before: int | None = None  # at the shard's last answer, if there was one
    restored_items: int = 0


class LastAnswer(NamedTuple):
    """What is remembered of a shard's last answer, also while the shard is down."""

    stats: replay_pb2.Stats
    restarts_by_parent: int
    restarts: Restarts


@dataclass
class Change:
    """What happened in some seconds."""

    seconds: float = 0
    inserted: float = 0
    sampled: float = 0
    stale_updates: float = 0
    refusals: float = 0
    cpu_s: float = 0
    actors_waited_s: float = 0
    learners_waited_s: float = 0
    shard_down_s: float = 0

    def __add__(self, other: "Change") -> "Change":
        return Change(*(getattr(self, name) + getattr(other, name) for name in _AMOUNTS))

    def per_s(self, amount: float) -> float | None:
        return amount / self.seconds if self.seconds else None


_AMOUNTS = [each.name for each in fields(Change)]
_COUNTERS = ("inserted", "sampled", "stale_updates", "refusals")


@dataclass
class Interval:
    """What happened from one poll of all the shards to the next."""

    ended_at: float
    total: Change
    shards: list[Change]


class History:
    """Owns one table's latest answers, its recent intervals and the points of its charts.

    It has no lock. The status page uses it under its Poller's lock, and `status` from one thread.
    """

    def __init__(self, settings: replay_pb2.TableSettings) -> None:
        self.settings = settings
        self.polls: Sequence[ShardPoll] = ()
        self.polled_at = -math.inf
        self.recent: deque[Interval] = deque()  # of the last WINDOW_S
        self.last_answers: dict[int, LastAnswer] = {}  # by shard
        # By span: each point's start, and what happened from then on.
        self.points = {span: deque[tuple[float, Change]](maxlen=POINTS) for span in SPANS_S}

    def add(self, polls: Sequence[ShardPoll], now_s: float) -> None:
        for index, poll in enumerate(polls):
            self.note_restarts(index, poll, now_s)
        if 0 < now_s - self.polled_at <= LONGEST_GAP_S:
            interval = self._interval(polls, now_s)
            self.recent.append(interval)
            self._add_to_charts(interval)
        while self.recent and self.recent[0].ended_at <= now_s - WINDOW_S:
            self.recent.popleft()
        self.polls = polls
        self.polled_at = now_s

    def note_restarts(self, index: int, poll: ShardPoll, now_s: float) -> None:
        """Notes whether one shard has restarted. `add` does so for every shard."""
        if not poll.problem:
            before = self.last_answers.get(index)
            self.last_answers[index] = _last_answer(before, poll.shard, poll.seen, now_s)

    def restarts_of(self, index: int) -> Restarts:
        last = self.last_answers.get(index)
        return last.restarts if last else Restarts()

    def _interval(self, polls: Sequence[ShardPoll], now_s: float) -> Interval:
        seconds = now_s - self.polled_at
        shards = [_change(*pair, seconds) for pair in zip(self.polls, polls, strict=True)]
        waiting = pace.waiting(self.settings, [poll.seen.stats for poll in polls])
        total = sum(shards, Change())
        total.seconds = seconds
        if waiting == "actors":
            total.actors_waited_s = seconds
        elif waiting == "learners":
            total.learners_waited_s = seconds
        if any(poll.problem for poll in polls):
            total.shard_down_s = seconds
        return Interval(now_s, total, shards)

    def _add_to_charts(self, interval: Interval) -> None:
        middle_s = interval.ended_at - interval.total.seconds / 2
        for span, points in self.points.items():
            start = middle_s // (span // POINTS) * (span // POINTS)
            so_far = points.pop()[1] if points and points[-1][0] == start else Change()
            points.append((start, so_far + interval.total))


def _is_same_process(before: ShardPoll, now: ShardPoll) -> bool:
    is_up = not (before.problem or now.problem)
    return is_up and before.seen.stats.instance_id == now.seen.stats.instance_id


def _change(before: ShardPoll, now: ShardPoll, seconds: float) -> Change:
    if not _is_same_process(before, now):
        return Change(seconds)
    old = before.seen
    new = now.seen
    if keys.era_of(old.stats) != keys.era_of(new.stats):  # a clear has set the counters to 0
        old = monitor_pb2.Observation()
    return Change(
        seconds,
        **{name: max(getattr(new.stats, name) - getattr(old.stats, name), 0) for name in _COUNTERS},
        cpu_s=now.shard.cpu_s - before.shard.cpu_s,
    )


def _last_answer(
    before: LastAnswer | None,
    shard: monitor_pb2.ObserveResponse,
    seen: monitor_pb2.Observation,
    now_s: float,
) -> LastAnswer:
    """Compares an answer with the shard's previous one, to find restarts and their losses."""
    stats = replay_pb2.Stats()
    stats.CopyFrom(seen.stats)  # a part would keep the whole answer in memory
    if before and before.stats.instance_id == stats.instance_id:
        return before._replace(stats=stats)
    restarts = Restarts(
        total=shard.restarts,
        unseen=shard.restarts,
        at=now_s - shard.uptime_s,
        has_data_dir=shard.has_data_dir,
        restored_items=seen.restored_items,
    )
    if before:
        has_same_parent = shard.restarts > before.restarts_by_parent
        new = shard.restarts - before.restarts_by_parent if has_same_parent else shard.restarts + 1
        restarts = restarts._replace(
            total=before.restarts.total + new,
            unseen=before.restarts.unseen + new - 1,
            lost_items=before.restarts.lost_items + _lost_items(before.stats, shard, seen),
            is_with_parent=not shard.restarts,
            size_before=before.stats.size,
        )
    return LastAnswer(stats, shard.restarts, restarts)


def _lost_items(
    before: replay_pb2.Stats, shard: monitor_pb2.ObserveResponse, seen: monitor_pb2.Observation
) -> int:
    if not shard.has_data_dir:
        return before.size
    if not seen.HasField("at_start"):  # the table has been cleared since
        return 0
    # A smaller size is no loss in itself: a trim or a queue's draw may have followed the last
    # answer. The count of inserts falls only if the data directory lacks some of them.
    missing = min(before.inserted - seen.at_start.inserted, before.size - seen.restored_items)
    return max(missing, 0)

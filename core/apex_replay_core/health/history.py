"""The recent history of one table: what changed from each poll of the shards to the next."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from apex_replay_core import keys, pace
from apex_replay_core.health import restarts
from apex_replay_core.health.rates import WINDOW_S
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
class Step:
    """What happened from one poll of all the shards to the next."""

    ended_at: float
    total: Change
    shards: list[Change]


class History:
    """Owns one table's latest answers, its recent steps and the points of its charts.

    It has no lock. The status page uses it under its Poller's lock, and `status` from one thread.
    """

    def __init__(self, settings: replay_pb2.TableSettings) -> None:
        self.settings = settings
        self.looks: Sequence[Look] = ()
        self.looked_at = -math.inf
        self.recent: deque[Step] = deque()  # of the last WINDOW_S
        self.last_answers: dict[int, restarts.LastAnswer] = {}  # by shard
        # By span: each point's start, and what happened from then on.
        self.points = {span: deque[tuple[float, Change]](maxlen=POINTS) for span in SPANS_S}

    def add(self, looks: Sequence[Look], now_s: float) -> None:
        for index, look in enumerate(looks):
            self.remember(index, look, now_s)
        if 0 < now_s - self.looked_at <= LONGEST_GAP_S:
            self._keep(self._step(looks, now_s))
        while self.recent and self.recent[0].ended_at <= now_s - WINDOW_S:
            self.recent.popleft()
        self.looks, self.looked_at = looks, now_s

    def remember(self, index: int, look: Look, now_s: float) -> None:
        """Follows one shard's restarts. `add` does so for all of them."""
        if not look.problem:
            before = self.last_answers.get(index)
            self.last_answers[index] = restarts.remember(before, look.shard, look.seen, now_s)

    def restarts_of(self, index: int) -> restarts.Restarts:
        last = self.last_answers.get(index)
        return last.restarts if last else restarts.Restarts()

    def _step(self, looks: Sequence[Look], now_s: float) -> Step:
        seconds = now_s - self.looked_at
        shards = [_change(*pair, seconds) for pair in zip(self.looks, looks, strict=True)]
        waiting = pace.waiting(self.settings, [look.seen.stats for look in looks])
        total = sum(shards, Change())
        total.seconds = seconds
        total.actors_waited_s = seconds * (waiting == "actors")
        total.learners_waited_s = seconds * (waiting == "learners")
        total.shard_down_s = seconds * any(look.problem for look in looks)
        return Step(now_s, total, shards)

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
        cpu_s=now.shard.cpu_s - before.shard.cpu_s,
    )

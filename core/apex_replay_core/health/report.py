"""The figures of one table over all its shards, as the page and `status` show them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from apex_replay_core import pace
from apex_replay_core.health import bins, reasons
from apex_replay_core.health.history import RECENT_S, Change, History, ShardPoll
from apex_replay_proto.v1 import monitor_pb2


@dataclass(frozen=True)
class ActorStatus:
    name: str
    silent_s: float
    params_age_s: float | None  # since they were published; None if it has taken none
    is_behind: bool  # newer params have been there for a minute


@dataclass(frozen=True)
class LastMinute:
    """Counts of the last minute."""

    sampled: int
    stale_updates: int
    refusals: int
    dropped_for_bytes: int
    used_up: int
    written: int
    stale_writes: int


@dataclass(frozen=True)
class Report:
    """Sums are over the shards that answer. None stands for what is not known."""

    shards_up: int
    size: int
    inserted: int
    sampled: int
    inserted_per_s: float | None
    sampled_per_s: float | None
    since_insert_s: float | None
    since_sample_s: float | None
    waiting: pace.Side | None  # just now
    waits: list[reasons.Wait]  # of learners, the longest first
    leaving: str
    # The side that has waited longer recently, and for what fraction of the time.
    held: pace.Side | None
    held_share: float
    lead: float | None
    recent: LastMinute
    age_bins: dict[int, int]  # of recent draws
    age_p50_s: float | None
    age_p99_s: float | None
    item_bins: dict[int, int]
    mass_bins: dict[int, float]
    surveyed_items: int
    effective_sample_size: float | None
    params_age_s: float | None
    actor_count: int
    actors: list[ActorStatus]  # those with the oldest params first


def report_of(history: History) -> Report:
    polls = [poll for poll in history.polls if not poll.problem]
    seen = [poll.seen for poll in polls]
    stats = [each.stats for each in seen]
    recent_change = sum((interval.total for interval in history.recent), Change())
    last_minutes = [each.last_minute for each in seen]
    age_bins = dict(sum((Counter(dict(each.age_bins)) for each in last_minutes), Counter[int]()))
    surveys = [each.survey for each in seen] if all(s.HasField("survey") for s in seen) else []
    item_bins = Counter[int]()
    mass_bins: dict[int, float] = {}
    for survey in surveys:
        item_bins.update(dict(survey.item_bins))
        for number, mass in survey.mass_bins.items():
            mass_bins[number] = mass_bins.get(number, 0) + mass
    actors = _actors(polls)
    waiting = pace.waiting(history.settings, stats)
    waits = reasons.notable_waits((wait for each in seen for wait in each.waits), waiting)
    if waits and not waiting:  # other learners have their batches
        waiting = "learners"
    is_by_chance = not any(each.is_ordered for each in stats)
    held_s = max(recent_change.actors_waited_s, recent_change.learners_waited_s)
    held: pace.Side = "actors" if held_s == recent_change.actors_waited_s else "learners"
    rates = [each for each in rates_by_shard(history) if each is not None]
    return Report(
        shards_up=len(polls),
        size=sum(each.size for each in stats),
        inserted=sum(each.inserted for each in stats),
        sampled=sum(each.sampled for each in stats),
        inserted_per_s=sum(each.inserted_per_s for each in rates) if rates else None,
        sampled_per_s=sum(each.sampled_per_s for each in rates) if rates else None,
        since_insert_s=min(
            (s.since_insert_s for s in seen if s.HasField("since_insert_s")), default=None
        ),
        since_sample_s=min(
            (s.since_sample_s for s in seen if s.HasField("since_sample_s")), default=None
        ),
        waiting=waiting,
        waits=waits,
        leaving=reasons.leaving(history.settings, stats),
        held=held if held_s else waiting,
        held_share=recent_change.per_s(held_s) or float(waiting is not None),
        lead=pace.total_lead(history.settings, stats),
        recent=LastMinute(
            sampled=sum(age_bins.values()),
            stale_updates=sum(each.stale_updates for each in last_minutes),
            refusals=sum(each.refusals for each in last_minutes),
            dropped_for_bytes=sum(each.dropped_for_bytes for each in last_minutes),
            used_up=sum(each.used_up for each in last_minutes),
            written=sum(each.written for each in last_minutes),
            stale_writes=sum(each.stale_writes for each in last_minutes),
        ),
        age_bins=age_bins,
        age_p50_s=bins.quantile(age_bins, 0.5),
        age_p99_s=bins.quantile(age_bins, 0.99),
        item_bins=dict(item_bins),
        mass_bins=mass_bins,
        surveyed_items=item_bins.total(),
        effective_sample_size=effective_sample_size(surveys) if is_by_chance else None,
        params_age_s=_params_age_s(polls),
        actor_count=max([len(actors), *(each.actor_count for each in seen)]),
        actors=actors,
    )


def rates_by_shard(history: History) -> list[monitor_pb2.Rates | None]:
    """None for a shard that is down."""
    return [None if poll.problem else poll.seen.rates for poll in history.polls]


def effective_sample_size(surveys: Sequence[monitor_pb2.Survey]) -> float | None:
    """sum(mass) ** 2 / sum(mass ** 2), which is 1 / sum(probability ** 2)."""
    mass = sum(sum(survey.mass_bins.values()) for survey in surveys)
    squared = sum(survey.squared_mass for survey in surveys)
    if not mass:  # draws are then uniform
        return sum(sum(survey.item_bins.values()) for survey in surveys) or None
    return mass / squared * mass if 0 < squared < math.inf else None


def _params_age_s(polls: Sequence[ShardPoll], version: int | None = None) -> float | None:
    """The age of this version of the params, or of the latest. A version is its time of arrival."""
    if not polls:
        return None
    home = max(polls, key=lambda poll: poll.seen.stats.params_version)
    version = home.seen.stats.params_version if version is None else version
    return max(home.shard.time_s - version / 1e6, 0.0) if version else None


def _actors(polls: Sequence[ShardPoll]) -> list[ActorStatus]:
    latest: dict[int, monitor_pb2.SeenActor] = {}
    for actor in (actor for poll in polls for actor in poll.seen.actors):
        if actor.silent_s <= latest.get(actor.sender.id, actor).silent_s:
            latest[actor.sender.id] = actor
    due = _version_due(polls)
    return [
        ActorStatus(
            name=actor.sender.name,
            silent_s=actor.silent_s,
            params_age_s=_params_age_s(polls, actor.sender.params_version),
            is_behind=0 < actor.sender.params_version < due,
        )
        for actor in sorted(
            latest.values(), key=lambda a: (a.sender.params_version or math.inf, a.sender.name)
        )
    ]


def _version_due(polls: Sequence[ShardPoll]) -> int:
    """The latest version of the params that is known to have existed a minute ago."""
    if (_params_age_s(polls) or 0) >= RECENT_S:
        return max(poll.seen.stats.params_version for poll in polls)
    return max((poll.seen.last_minute.params_version for poll in polls), default=0)

"""Is the run healthy? The rules that answer it. docs/monitoring.md lists them for users."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from apex_replay_proto import transport
from apex_replay_server.monitor.history import History
from apex_replay_server.monitor.report import Report

Level = Literal["failing", "warning", "idle", "healthy"]

_QUIET_S = 30.0
_RESTART_SHOWN_S = 600.0
_STALE_SHARE = 0.1
_EFFECTIVE_SHARE = 0.01
# Below these, shares say little.
_MANY_ITEMS = 1000
_MANY_SHARD_ITEMS = 20_000


@dataclass(frozen=True)
class Finding:
    level: Level
    title: str
    detail: str


def findings(history: History, report: Report) -> list[Finding]:
    """At least one, the gravest first. The first is the verdict."""
    found = [*_faults(history)]
    if not all(look.problem for look in history.looks):
        found += [*_stalls(history, report), *_skew(history, report), *_waste(history, report)]
    return found or [_calm(history, report)]


def _faults(history: History) -> Iterator[Finding]:
    looks = list(enumerate(history.looks))
    if down := [(index, look) for index, look in looks if look.problem]:
        index, look = down[0]
        yield Finding(
            "failing",
            f"{len(down)} of {len(looks)} shards are down"
            if down[1:]
            else f"Shard {index} is down",
            f"No answer from {look.address}: {look.problem.rstrip('.')}. "
            + ("Sampling goes on over the rest." if len(down) < len(looks) else ""),
        )
    for index, look in looks:
        if problem := look.seen.stats.disk_problem:
            yield Finding(
                "failing",
                f"Shard {index} cannot write to disk",
                f"It {problem}. Inserts go to other shards, or wait.",
            )
    if history.restarted_at:
        index, at = max(history.restarted_at.items(), key=lambda pair: pair[1])
        if (ago_s := history.looked_at - at) < _RESTART_SHOWN_S:
            yield Finding(
                "warning",
                f"Shard {index} restarted {_time(ago_s)} ago",
                "Unless it has a data_dir, its items were lost. The service's log says more.",
            )


def _stalls(history: History, report: Report) -> Iterator[Finding]:
    (no_insert_s, no_sample_s), waiting = _quiet_s(report), report.waiting
    has_inserted, has_sampled = (
        t is not None for t in (report.since_insert_s, report.since_sample_s)
    )
    is_inserting, is_sampling = no_insert_s < _QUIET_S, no_sample_s < _QUIET_S
    are_actors_missed = waiting == "learners" or (is_sampling and not waiting)
    is_disk_at_fault = any(look.seen.stats.disk_problem for look in history.looks)
    if has_inserted and not is_inserting and are_actors_missed and not is_disk_at_fault:
        effect = "wait for them" if waiting else "keep drawing the same items"
        yield Finding(
            "warning",
            f"Nothing inserted for {_time(no_insert_s)}",
            f"The actors have stopped, and the learners {effect}.",
        )
    could_sample = has_sampled and is_inserting and not _is_short(history, report)
    if not is_sampling and (waiting == "actors" or could_sample):
        effect = "wait for them" if waiting == "actors" else "keep inserting"
        yield Finding(
            "warning",
            f"Nothing sampled for {_time(no_sample_s)}",
            f"No learner is drawing, and the actors {effect}.",
        )
    if behind := [actor for actor in report.actors if actor.is_behind]:
        yield Finding(
            "warning",
            f"{len(behind):,} of {_some(report.actor_count, 'actor')} on old params",
            f"Newer ones have been there for over a minute. {behind[0].name} has those of "
            f"{_time(behind[0].params_age_s or 0)} ago. Call poll_params more often.",
        )


def _waste(history: History, report: Report) -> Iterator[Finding]:
    recent = report.recent
    if recent.refusals:
        yield Finding(
            "warning",
            f"{_some(recent.refusals, 'request')} refused in the last minute",
            "The reason went to the client, as an error.",
        )
    if recent.stale_updates > _STALE_SHARE * max(recent.sampled, _MANY_ITEMS):
        yield Finding(
            "warning",
            "Many updates come too late",
            f"In the last minute {recent.stale_updates:,.0f} were for items that were gone, of "
            f"{recent.sampled:,.0f} sampled. Raise the capacity, or lower the prefetch.",
        )
    if recent.dropped_for_bytes and report.size < history.settings.capacity:
        yield Finding(
            "warning",
            "Memory is full before the capacity is reached",
            f"max_bytes holds {report.size:,} items of {history.settings.capacity:,}, so the "
            "oldest go early.",
        )


def _skew(history: History, report: Report) -> Iterator[Finding]:
    effective, items = report.effective_sample_size, report.surveyed_items
    # Ranks give the same masses whatever the priorities are.
    is_told = history.settings.sampler != "rank" and items >= _MANY_ITEMS
    if is_told and effective and effective < _EFFECTIVE_SHARE * items:
        yield Finding(
            "warning",
            "A few items get most of the draws",
            f"The effective sample size is {effective:,.0f} of {items:,} items. Look for huge TD "
            "errors, lower alpha, or set priority_clip.",
        )
    sizes = {i: look.seen.stats.size for i, look in enumerate(history.looks) if not look.problem}
    index, least, most = min(sizes, key=sizes.__getitem__), min(sizes.values()), max(sizes.values())
    if most >= _MANY_SHARD_ITEMS and least < most / 2:
        yield Finding(
            "warning",
            "The shards are uneven",
            f"Shard {index} holds {least:,} items, and the fullest {most:,}.",
        )


def _calm(history: History, report: Report) -> Finding:
    settings = history.settings
    no_insert_s, no_sample_s = _quiet_s(report)
    is_inserting = report.since_insert_s is not None and no_insert_s < _QUIET_S
    is_sampling = report.since_sample_s is not None and no_sample_s < _QUIET_S
    if not report.size and not report.inserted:
        who = "Learners are waiting" if report.waiting else "The table is empty"
        return Finding("idle", "No items yet", f"{who}. Start an actor.")
    if not (is_inserting or is_sampling):
        return Finding("idle", "Idle", "Nothing is being inserted or sampled.")
    if _is_short(history, report) and settings.sampler != transport.QUEUE:
        left, rate = settings.min_size - report.size, report.inserted_per_s
        when = f", in about {_time(left / rate)}" if rate else ""
        return Finding("idle", "Filling", f"Draws start at {settings.min_size:,} items{when}.")
    if not is_sampling:
        return Finding("idle", "No learner yet", "Items are arriving, and none has been sampled.")
    if not is_inserting:
        return Finding("healthy", "Healthy", "Learners are drawing from stored items.")
    pace = {
        "actors": "The learners set the pace.",
        "learners": "The actors set the pace.",
        None: "Neither side waits.",
    }[report.held]
    return Finding("healthy", "Healthy", f"Items are flowing in and out. {pace}")


def _quiet_s(report: Report) -> tuple[float, float]:
    """The time since the last insert and the last draw. A side that never came is as old as any."""
    no_insert_s, no_sample_s = report.since_insert_s, report.since_sample_s
    known_s = max(no_insert_s or 0, no_sample_s or 0)
    return (
        known_s if no_insert_s is None else no_insert_s,
        known_s if no_sample_s is None else no_sample_s,
    )


def _is_short(history: History, report: Report) -> bool:
    return report.size < history.settings.min_size


def _some(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"

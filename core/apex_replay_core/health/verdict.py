"""Is the run healthy? The rules that answer it. docs/monitoring.md lists them for users."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from apex_replay_core import names
from apex_replay_core.health.history import History, Restarts
from apex_replay_core.health.reasons import Wait, count_of
from apex_replay_core.health.report import Report

Level = Literal["failing", "warning", "idle", "healthy"]

RESTART_SHOWN_S = 600.0
_QUIET_S = 30.0
_NAMED_SHARDS = 8
_STALE_FRACTION = 0.1
_EFFECTIVE_FRACTION = 0.01
# Below these, fractions say little.
_MANY_ITEMS = 1000
_MANY_SHARD_ITEMS = 20_000


@dataclass(frozen=True)
class Finding:
    level: Level
    title: str
    detail: str


def findings(history: History, report: Report) -> list[Finding]:
    """At least one finding, the gravest first. The first is the verdict."""
    found = [
        *_outage(history),
        *_disk_faults(history),
        *_option_faults(history),
        *_restarts(history),
    ]
    if not all(poll.problem for poll in history.polls):
        for rule in _stalls, _skew, _late_changes, _waste:
            found += rule(history, report)
    if is_new(history, report):
        who = "Learners are waiting" if report.waiting else "The table is empty"
        found.append(Finding("idle", "No items yet", f"{who}. Start an actor."))
    return found or [_usual_state(history, report)]


def is_new(history: History, report: Report) -> bool:
    """Whether the table is known to be empty, with nothing inserted since its start or a clear."""
    return report.shards_up == len(history.polls) and not (report.size or report.inserted)


def _outage(history: History) -> Iterator[Finding]:
    polls = history.polls
    if not (down := [index for index, poll in enumerate(polls) if poll.problem]):
        return
    first = polls[down[0]]
    reason = first.problem.removeprefix(f"{first.address}: ").rstrip(".")
    sentences = [f"No answer from {first.address}: {reason}."]
    if known := [index for index in down if index in history.last_answers]:
        held = count_of(sum(history.last_answers[index].stats.size for index in known), "item")
        sentences.append(f"{_shard_list(known)} held {held} when last heard from.")
    if len(down) < len(polls):
        sentences.append("The figures are of the shards that answer.")
    title = f"{len(down)} of {len(polls)} shards are" if down[1:] else f"Shard {down[0]} is"
    yield Finding("failing", f"{title} down", " ".join(sentences))


def _disk_faults(history: History) -> Iterator[Finding]:
    for index, poll in enumerate(history.polls):
        if (problem := poll.seen.stats.disk_problem).startswith("cannot read"):
            yield Finding(
                "failing", f"Shard {index} cannot read from disk", f"It {problem.rstrip('.')}."
            )
        elif problem:
            effect = "go to other shards, or wait" if history.polls[1:] else "wait"
            yield Finding(
                "failing", f"Shard {index} cannot write to disk", f"It {problem}. Inserts {effect}."
            )


def _option_faults(history: History) -> Iterator[Finding]:
    polls = history.polls
    if refused := [index for index, poll in enumerate(polls) if poll.shard.reload_problem]:
        problem = polls[refused[0]].shard.reload_problem.rstrip(".")
        who = f"{_shard_list(refused)} kept the earlier options"
        yield Finding("warning", "The config file is not applied", f"{who}: {problem}.")
    if len({poll.seen.stats.settings_id for poll in polls} - {0}) > 1:
        yield Finding(
            "warning",
            "The shards have different options",
            "That is usual while a new config file reaches one after the other. If it lasts, give "
            "them all the same file.",
        )


def _restarts(history: History) -> Iterator[Finding]:
    """While any restart is recent, all restarts are reported, so that the totals never fall."""
    all_shards = {index: history.restarts_of(index) for index in range(len(history.polls))}
    restarted = {index: own for index, own in all_shards.items() if own.total}
    if not any(history.polled_at - own.at < RESTART_SHOWN_S for own in restarted.values()):
        return
    for has_data_dir in (False, True):
        group = {i: own for i, own in restarted.items() if own.has_data_dir == has_data_dir}
        if not group:
            continue
        counts = [own.total for own in group.values()]
        is_service = len(group) == len(all_shards) and len(set(counts)) == 1
        is_service &= all(own.is_with_parent for own in group.values())
        is_one = is_service or len(group) == 1
        times = "" if is_one else ", the last"
        if max(counts) > 1:
            times = f" {counts[0] if is_one else sum(counts):,} times, the last"
        who = "The service" if is_service else _shard_list([*group])
        ago = _duration(history.polled_at - max(own.at for own in group.values()))
        outcome = _restored if has_data_dir else _came_back_empty
        detail = outcome("It" if is_one else "They", [*group.values()])
        title = f"{who} restarted{times} {ago} ago"
        yield Finding("warning", title, f"{detail} The service's log says more.")


def _came_back_empty(subject: str, shards: Sequence[Restarts]) -> str:
    is_repeated = any(own.total > 1 for own in shards)
    empty = f"came back empty{' each time' if is_repeated else ''}, since there is no data_dir."
    lost = count_of(sum(own.lost_items for own in shards), "item")
    if all(own.size_before is None for own in shards):
        return f"{subject} {empty}"
    if any(own.unseen for own in shards):
        return f"{subject} lost at least {lost} in all, and {empty}"
    if is_repeated:
        return f"{subject} lost {lost} in all, and {empty}"
    return f"{subject} held {lost} when last seen before, and {empty}"


def _restored(subject: str, shards: Sequence[Restarts]) -> str:
    sizes = [own.size_before for own in shards if own.size_before is not None]
    count = count_of(sum(own.restored_items for own in shards), "item")
    words = f"restored {count} from the data directory."
    if len(sizes) == len(shards):
        words = f"held {count_of(sum(sizes), 'item')} when last seen before, and {words}"
    if any(own.total > 1 for own in shards):
        subject = f"The last time, {subject.lower()}"
    if lost := sum(own.lost_items for own in shards):
        return f"{subject} {words} In all, at least {count_of(lost, 'item')} did not come back."
    return f"{subject} {words}"


def _stalls(history: History, report: Report) -> Iterator[Finding]:
    no_insert_s, no_sample_s = _quiet_s(report)
    waiting = report.waiting
    has_inserted = report.since_insert_s is not None
    has_sampled = report.since_sample_s is not None
    is_inserting = bool(report.inserted_per_s)
    is_sampling = bool(report.sampled_per_s)
    are_actors_missed = waiting == "learners" or (is_sampling and not waiting)
    is_disk_at_fault = any(poll.seen.stats.disk_problem for poll in history.polls)
    if has_inserted and no_insert_s >= _QUIET_S and are_actors_missed and not is_disk_at_fault:
        effect = "keep drawing the same items"
        if waiting:
            effect = "wait for them"
        elif _is_queue(history):
            effect = "are emptying the queue"
        elif history.settings.max_uses:
            effect = "are using up the items"
        yield Finding(
            "warning",
            f"Nothing inserted for {_duration(no_insert_s)}",
            f"The actors have stopped, and the learners {effect}.",
        )
    could_sample = has_sampled and is_inserting and not _is_below_min_size(history, report)
    if wait := _long_wait(history, report):
        detail = f"It is waiting for {wait.reason}."
        if waiting == "actors":
            detail += " The actors are waiting too, for learners to draw."
        yield Finding(
            "warning", f"A learner has had no batch for {_duration(wait.waited_s)}", detail
        )
    elif no_sample_s >= _QUIET_S and (waiting == "actors" or could_sample):
        detail = {
            "actors": "No learner is drawing, and the actors wait for them.",
            "learners": "The actors keep inserting, but the learners still wait for a batch.",
            None: "No learner is drawing, and the actors keep inserting.",
        }[waiting]
        yield Finding("warning", f"Nothing sampled for {_duration(no_sample_s)}", detail)
    if behind := [actor for actor in report.actors if actor.is_behind]:
        yield Finding(
            "warning",
            f"{len(behind):,} of {count_of(report.actor_count, 'actor')} on old params",
            f"Newer ones have been there for over a minute. {behind[0].name} has those of "
            f"{_duration(behind[0].params_age_s or 0)} ago. Call poll_params more often.",
        )


def _long_wait(history: History, report: Report) -> Wait | None:
    """A learner's wait that has lasted, and is for more than a table that is filling."""
    is_filling = _is_below_min_size(history, report) and report.waiting != "actors"
    if report.waits and report.waits[0].waited_s >= _QUIET_S and not is_filling:
        return report.waits[0]
    return None


def _late_changes(history: History, report: Report) -> Iterator[Finding]:
    recent = report.recent
    max_uses = history.settings.max_uses
    many_updates = _STALE_FRACTION * max(recent.sampled, _MANY_ITEMS)
    if recent.stale_updates > many_updates and _is_queue(history):
        yield Finding(
            "warning",
            "Updates to a queue have no effect",
            f"A queue removes each item that it gives out, so {recent.stale_updates:,.0f} updates "
            "in the last minute were dropped. Leave out the call to update.",
        )
    # The update that follows an item's last use finds it gone, and so may those of the uses before.
    elif recent.stale_updates > many_updates + max_uses * recent.used_up:
        yield Finding(
            "warning",
            "Many updates come too late",
            f"In the last minute {recent.stale_updates:,.0f} were for items that were gone, of "
            f"{recent.sampled:,.0f} sampled. Raise the capacity, or lower the prefetch.",
        )
    writes = recent.written + recent.stale_writes
    if recent.stale_writes > _STALE_FRACTION * max(writes, _MANY_ITEMS) + max_uses * recent.used_up:
        yield Finding(
            "warning",
            "Many writes come too late",
            f"In the last minute {recent.stale_writes:,.0f} of {writes:,.0f} were for items that "
            "were gone. Write sooner, or keep the items for longer.",
        )


def _waste(history: History, report: Report) -> Iterator[Finding]:
    recent = report.recent
    if recent.refusals:
        yield Finding(
            "warning",
            f"{count_of(recent.refusals, 'request')} refused in the last minute",
            "The reason went to the client, as an error.",
        )
    capacity = history.settings.capacity * report.shards_up // len(history.polls)
    if recent.dropped_for_bytes and report.size < capacity:
        what = "Memory"
        limit = "its max_bytes, or else the memory that the shard's tables share"
        if history.settings.max_disk_bytes:
            what = "The data directory"
            limit = "its max_disk_bytes"
        yield Finding(
            "warning",
            f"{what} is full before the capacity is reached",
            f"The table has room for {report.size:,} items of {capacity:,}, so items leave "
            f"early. The limit is {limit}.",
        )


def _skew(history: History, report: Report) -> Iterator[Finding]:
    effective = report.effective_sample_size
    items = report.surveyed_items
    # Some samplers, such as "rank", give the same masses whatever the priorities are.
    has_fixed_masses = any(poll.seen.stats.has_fixed_masses for poll in history.polls)
    is_meaningful = not has_fixed_masses and items >= _MANY_ITEMS
    if is_meaningful and effective and effective < _EFFECTIVE_FRACTION * items:
        yield Finding(
            "warning",
            "A few items get most of the draws",
            f"The effective sample size is {effective:,.0f} of {items:,} items. Look for huge TD "
            "errors, lower alpha, or set priority_clip.",
        )
    sizes = {i: poll.seen.stats.size for i, poll in enumerate(history.polls) if not poll.problem}
    index = min(sizes, key=sizes.__getitem__)
    least = sizes[index]
    most = max(sizes.values())
    # A queue is all on shard 0.
    if most >= _MANY_SHARD_ITEMS and least < most / 2 and not _is_queue(history):
        yield Finding(
            "warning",
            "The shards are uneven",
            f"Shard {index} holds {least:,} items, and the fullest {most:,}. Draws are still "
            "exact, but the fuller shards do more of the work.",
        )


def _usual_state(history: History, report: Report) -> Finding:
    """The verdict when nothing is wrong. A side counts as active only if its rate is above 0."""
    settings = history.settings
    inserted_per_s = report.inserted_per_s
    last_insert = _time_since("insert", report.since_insert_s)
    last_draw = _time_since("draw", report.since_sample_s)
    if not (inserted_per_s or report.sampled_per_s):
        detail = f"Nothing is being inserted or sampled.{last_insert}{last_draw}"
        if report.waiting:
            detail += f" The {report.waiting} are waiting."
        if _is_below_min_size(history, report) and not _is_queue(history):
            detail += f" Draws start at {count_of(settings.min_size, 'item')}."
        return Finding("idle", "Idle", detail)
    if not inserted_per_s:
        return Finding("healthy", "Healthy", f"Learners are drawing stored items.{last_insert}")
    if _is_below_min_size(history, report) and not _is_queue(history):
        when = _duration((settings.min_size - report.size) / inserted_per_s)
        detail = f"Draws start at {settings.min_size:,} items, in about {when}."
        return Finding("idle", "Filling", detail)
    if report.since_sample_s is None and report.waiting == "learners":
        return Finding("idle", "Filling", "Learners are waiting for their first batch.")
    if report.since_sample_s is None:
        return Finding("idle", "No learner yet", "Items are arriving, and no learner draws them.")
    if not report.sampled_per_s:
        return Finding("healthy", "Healthy", f"Items are arriving.{last_draw}")
    pace = {
        "actors": "The learners set the pace.",
        "learners": "The actors set the pace.",
        None: "Neither side waits.",
    }[report.held]
    return Finding("healthy", "Healthy", f"Items are flowing in and out. {pace}")


def _time_since(event: str, since_s: float | None) -> str:
    return "" if since_s is None else f" The last {event} was {_duration(since_s)} ago."


def _quiet_s(report: Report) -> tuple[float, float]:
    """The time since the last insert and the last draw. A side that never came is as old as any."""
    no_insert_s, no_sample_s = report.since_insert_s, report.since_sample_s
    known_s = max(no_insert_s or 0, no_sample_s or 0)
    return (
        known_s if no_insert_s is None else no_insert_s,
        known_s if no_sample_s is None else no_sample_s,
    )


def _is_below_min_size(history: History, report: Report) -> bool:
    """Under max_uses, a table that is in steady use may fall below it after every batch."""
    is_being_used_up = bool(history.settings.max_uses and report.sampled_per_s)
    return report.size < history.settings.min_size and not is_being_used_up


def _is_queue(history: History) -> bool:
    return history.settings.sampler == names.QUEUE


def _shard_list(indices: Sequence[int]) -> str:
    names = [str(index) for index in indices[:_NAMED_SHARDS]]
    if more := len(indices) - len(names):
        names.append(f"{more} more")
    *others, last = names
    return f"Shards {', '.join(others)} and {last}" if others else f"Shard {last}"


def _duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"

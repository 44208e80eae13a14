"""Why items leave a table, and why its learners wait, in words for `status` and the page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from apex_replay_core import names, pace
from apex_replay_proto.v1 import replay_pb2 as pb

_LISTED_WAITS = 4
# A learner that keeps up with its actors waits for a moment before many of its batches.
_NOTABLE_WAIT_S = 1.0
_TRIMS = {
    "oldest": "the oldest",
    "priority": "the lowest priorities",
    "reservoir": "random items, so that all ever inserted are equally likely to stay",
}


@dataclass(frozen=True)
class Wait:
    reason: str  # completes "waiting for ..."; it holds users' text
    waited_s: float


def notable_waits(heard: Iterable[pb.ReaderWait], waiting: pace.Side | None) -> list[Wait]:
    """The longest of the waits that the shards have heard of, with each reason and reader once.

    Short ones count only while the learners are the side that is `waiting`.
    """
    least_s = 0.0 if waiting == "learners" else _NOTABLE_WAIT_S
    readers = set[int]()
    by_reason: dict[str, Wait] = {}
    for wait in sorted(heard, key=lambda wait: -wait.waited_s):
        if wait.waited_s >= least_s and wait.reader_id not in readers:
            by_reason.setdefault(wait.reason, Wait(wait.reason, wait.waited_s))
        readers.add(wait.reader_id)
    return [*by_reason.values()][:_LISTED_WAITS]


def leaving(settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> str:
    """The rules by which items leave, each with the number that it has removed so far."""
    used_up = sum(shard.used_up for shard in stats)
    trimmed = sum(shard.trimmed for shard in stats)
    for_bytes = min(sum(shard.trimmed_for_bytes for shard in stats), trimmed)
    deleted = sum(shard.deleted for shard in stats)
    has_steps = any(shard.episodes for shard in stats)
    sentences = []
    if settings.sampler == names.QUEUE:
        sentences.append("Each item leaves when it is drawn.")
    else:
        if uses := settings.max_uses:
            draws = "its first draw" if uses == 1 else f"{uses:,} draws"
            subject, noun = ("An episode", "step") if has_steps else ("An item", "item")
            sentences.append(f"{subject} leaves after {draws} ({count_of(used_up, noun)} so far).")
        space = "the disk" if settings.max_disk_bytes else "memory"
        early = f", {for_bytes:,} of them because {space} was full" if for_bytes else ""
        victims = _TRIMS[settings.evict or "oldest"]
        sentences.append(f"Trims remove {victims} ({trimmed:,} so far{early}).")
    if deleted:
        sentences.append(f"Clients have deleted {deleted:,}.")
    return " ".join(sentences)


def count_of(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"

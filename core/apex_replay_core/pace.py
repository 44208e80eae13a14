"""Which side of a table is ahead, and which waits, from what its shards count."""

from collections.abc import Sequence
from typing import Literal

from apex_replay_proto.v1 import replay_pb2 as pb

Side = Literal["actors", "learners"]


def lead(settings: pb.TableSettings, inserted: int, sampled: int) -> float:
    """How many samples the inserts are ahead."""
    return settings.samples_per_insert * (inserted - settings.min_size) - sampled


def batches_allowed(settings: pb.TableSettings, ahead: float, batch_size: int) -> int:
    """How many batches may be drawn at this lead. One always may, unless readers are ahead."""
    return max(int((ahead + settings.ratio_tolerance) // batch_size), int(ahead >= 0))


def total_lead(settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> float | None:
    if not settings.samples_per_insert:
        return None
    ahead = lead(settings, sum(s.inserted for s in stats), sum(s.sampled for s in stats))
    return ahead + total_offset(settings, stats)


def total_offset(settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> float:
    """What to add to the `lead` of these shards' totals.

    Once sampling has begun, a shard that is absent takes its portion of min_size with it, and one
    that has come back empty owes none.
    """
    shares = [shard.min_size_share for shard in stats if shard.HasField("min_size_share")]
    not_owed = settings.min_size - sum(shares) if shares else 0
    return sum(shard.lead_offset for shard in stats) + settings.samples_per_insert * not_owed


def waiting(settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> Side | None:
    # What a shard last saw may be over by now; under a ratio, only the side ahead can be waiting.
    ahead = total_lead(settings, stats)
    if any(shard.writers_wait for shard in stats) and (ahead is None or ahead > 0):
        return "actors"
    if any(shard.readers_wait for shard in stats) and (ahead is None or ahead < 0):
        return "learners"
    return None

"""The samples-per-insert rule, on totals over the shards. It only counts, and has no I/O.

    lead = samples_per_insert * (inserted - min_size) - sampled

Each side may go on while the lead stays within the tolerance, and in any case while it is not the
side that is ahead. So the two never both wait.

Each shard holds a part of the lead, and takes it along when it leaves. Readers keep the parts
level, so that the others' total is then about what it was.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from apex_replay_core import pace
from apex_replay_proto.v1 import replay_pb2 as pb


class Totals(NamedTuple):
    size: int
    inserted: int
    sampled: int
    lead_offset: float = 0.0

    @classmethod
    def of(cls, settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> "Totals":
        return cls(
            sum(shard.size for shard in stats),
            sum(shard.inserted for shard in stats),
            sum(shard.sampled for shard in stats),
            pace.total_offset(settings, stats) if settings.samples_per_insert else 0.0,
        )


class Charge(NamedTuple):
    """The fields of one shard's SampleRequest that keep its part of the lead level."""

    charged: int | None = None
    warm_up: int | None = None
    lead_offset: float | None = None


def lead(settings: pb.TableSettings, totals: Totals) -> float:
    return pace.lead(settings, totals.inserted, totals.sampled) + totals.lead_offset


def may_insert(
    settings: pb.TableSettings, totals: Totals, items: int, before: int = 0, yields: bool = False
) -> bool:
    """Whether `items` may go in, after `before` others that the totals do not count yet.

    A writer that `yields` leaves the room above a lead of 0 to one that has waited longer.
    """
    # After the loss of a shard, the learners may be waiting for min_size whatever the lead is.
    if totals.size + before < max(settings.min_size, 1):
        return True
    now = lead(settings, totals) + settings.samples_per_insert * before
    fits = now + settings.samples_per_insert * items <= settings.ratio_tolerance
    return now <= 0 or (fits and not yields)


def batches_allowed(settings: pb.TableSettings, totals: Totals, batch_size: int) -> int:
    return pace.batches_allowed(settings, lead(settings, totals), batch_size)


def charges(settings: pb.TableSettings, stats: Sequence[pb.Stats], items: int) -> list[Charge]:
    """For a draw of `items` in all from these shards, whichever of them it takes them from."""
    count = len(stats)
    ratio = settings.samples_per_insert
    has_begun = any(shard.HasField("min_size_share") for shard in stats)
    total = 0 if has_begun else settings.min_size
    warm_ups = [total // count + (index < total % count) for index in range(count)]
    leads = [
        ratio * (shard.inserted - shard.min_size_share - warm_up)
        - shard.sampled
        + shard.lead_offset
        for shard, warm_up in zip(stats, warm_ups, strict=True)
    ]
    return list(map(Charge, _from_the_highest(leads, items), warm_ups))


def longer_warm_up(settings: pb.TableSettings, stats: Sequence[pb.Stats]) -> list[Charge]:
    """For a reader that needs more inserts to draw at all: the inserts so far earn no samples."""
    ahead = pace.total_lead(settings, stats) or 0
    found = [Charge()] * len(stats)
    if ahead > 0:
        # Once draws have begun, only a shard with a deletion since its last one takes this.
        index = max(range(len(stats)), key=lambda index: stats[index].can_lengthen_warm_up)
        found[index] = Charge(lead_offset=min(stats[index].lead_offset - ahead, 0))
    return found


def _from_the_highest(leads: list[float], items: int) -> list[int]:
    """Whole numbers that sum to `items`, and that bring the highest leads down to one level."""
    ordered = sorted(leads, reverse=True)
    level = max((total - items) / n for n, total in enumerate(accumulate(ordered), 1))
    edges = [min(round(edge), items) for edge in accumulate(max(x - level, 0) for x in leads)]
    return [stop - start for start, stop in pairwise([0, *edges[:-1], items])]


def block_items(settings: pb.TableSettings) -> int:
    """The size of a block that takes up a quarter of the range of the lead."""
    return max(int(settings.ratio_tolerance / settings.samples_per_insert / 2), 1)


def describe(settings: pb.TableSettings, totals: Totals, live: int, shards: int) -> str:
    absent = f", not counting {shards - live} of {shards} shards, which cannot be reached"
    return (
        f"{totals.sampled:,} items are sampled and {totals.inserted:,} inserted, with "
        f"samples_per_insert {settings.samples_per_insert:g}, min_size {settings.min_size:,} and "
        f"ratio_tolerance {settings.ratio_tolerance:,}{absent if live < shards else ''}"
    )

"""The samples-per-insert rule, on totals over the shards. It only counts, and has no I/O.

    lead = samples_per_insert * (inserted - min_size) - sampled

Each side may go on while the lead stays within the tolerance, and in any case while it is not the
side that is ahead. So the two never both wait.
"""

from collections.abc import Iterable
from typing import NamedTuple

from apex_replay_proto import pace
from apex_replay_proto.v1 import replay_pb2 as pb


class Totals(NamedTuple):
    size: int
    inserted: int
    sampled: int
    lead_offset: float = 0.0

    @classmethod
    def of(cls, stats: Iterable[pb.Stats]) -> "Totals":
        rows = [(shard.size, shard.inserted, shard.sampled, shard.lead_offset) for shard in stats]
        return cls(*map(sum, zip(*rows, strict=True))) if rows else cls(0, 0, 0)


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
    now = lead(settings, totals)
    return max(int((now + settings.ratio_tolerance) // batch_size), int(now >= 0))


def block_items(settings: pb.TableSettings) -> int:
    """The size of a block that takes up a quarter of the range of the lead."""
    return max(int(settings.ratio_tolerance / settings.samples_per_insert / 2), 1)


def describe(settings: pb.TableSettings, totals: Totals) -> str:
    return (
        f"{totals.sampled:,} items are sampled and {totals.inserted:,} inserted, with "
        f"samples_per_insert {settings.samples_per_insert:g}, min_size {settings.min_size:,} and "
        f"ratio_tolerance {settings.ratio_tolerance:,}"
    )

"""What it means for a table to get other options than it had, at a start or while it runs.

The options that it had are those of a `Head`: the stored one, or `saving.head_of` a running table.
"""

import contextlib
from collections.abc import Iterator

from apex_replay_core import pace
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table.samplers.selectors import SELECTORS
from apex_replay_server.table.table import Table, TableOptions


def check_kind(table: Table, head: Head) -> None:
    was, now = head.settings.sampler, table.settings.sampler
    consumed = was in SELECTORS and SELECTORS[was].consumes
    if head.inserted and consumed != table.selector.consumes:
        raise InvalidInput(
            f"it was stored with the sampler {was!r}, and cannot be opened with {now!r}. Start it "
            "as it was, and then `export` or clear() it."
        )


@contextlib.contextmanager
def reserving_memory(name: str, settings: pb.TableSettings) -> Iterator[None]:
    """Names the cause if the system refuses what the table's index and selectors need."""
    try:
        yield
    except (OSError, MemoryError):
        raise Unavailable(
            f"table {name!r}: this machine cannot reserve the memory for a hard_capacity of "
            f"{settings.hard_capacity:,}; lower the capacity"
        ) from None


def has_fewer_bytes(table: Table, head: Head, options: TableOptions) -> bool:
    """Whether items that fitted the head's limit on bytes might not fit that of these options."""
    was, now = head.settings, options.settings
    if not (options.chosen.max_bytes or now.max_disk_bytes):
        return False  # it has no limit but the shard's budget
    if not head.max_bytes or bool(was.max_disk_bytes) != bool(now.max_disk_bytes):
        return True  # max_bytes and max_disk_bytes do not count the same
    if table.shard.size_limit(now, options.max_bytes) < head.max_bytes:
        return True
    return not now.max_disk_bytes and _extra_item_bytes(now) > _extra_item_bytes(was)


def needs_more_of_budget(head: Head, options: TableOptions) -> bool:
    """Whether the same items would take more of the memory that the shard's tables share."""
    begins_to_share = bool(head.chosen.max_bytes) and not options.chosen.max_bytes
    return begins_to_share or _extra_item_bytes(options.settings) > _extra_item_bytes(head.settings)


def past_capacity(table: Table, head: Head, now: pb.TableSettings) -> int:
    """How many items go for a lower capacity or hard capacity. A queue keeps its excess."""
    was, size = head.settings, len(table.index)
    if table.selector.consumes:
        return 0
    if now.capacity < was.capacity:
        return table.capacity.past_capacity(now, size)
    if now.hard_capacity < was.hard_capacity:
        return table.capacity.past_hard_capacity(now, size)
    return 0


def past_first_trim(table: Table, head: Head, now: pb.TableSettings) -> int:
    """How many items the next periodic trim takes, if these settings turn those trims on."""
    was_off = head.HasField("settings") and not head.settings.trim_every
    if was_off and now.trim_every and not table.selector.consumes:
        return table.capacity.past_capacity(now, len(table.index))
    return 0


def _extra_item_bytes(settings: pb.TableSettings) -> int:
    return SELECTORS[settings.sampler].extra_item_bytes if settings.sampler in SELECTORS else 0


def restart_ratio(table: Table, head: Head) -> None:
    """A new ratio holds from now on. Otherwise one side would wait until the other caught up."""
    counters, was, now = table.counters, head.settings, table.settings
    if (was.samples_per_insert, was.min_size) == (now.samples_per_insert, now.min_size):
        return
    counters.min_size_share = None
    if counters.batches:
        counters.charge(0, None)
    counters.lead_offset = 0.0
    if now.samples_per_insert and table.span.stop:
        # The lead counts min_size once for all shards, so each takes its portion of it here.
        own = table.span.stop + now.min_size - table.shard.portion(now.min_size)
        counters.lead_offset = -pace.lead(now, own, counters.sampled)

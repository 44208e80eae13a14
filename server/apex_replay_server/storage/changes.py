"""What it means for a table to get other settings than it had, at a start or while it runs."""

import contextlib
from collections.abc import Collection, Iterator

from apex_replay_proto import pace
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.memory.selectors import SELECTORS
from apex_replay_server.memory.table import INDEX_BYTES, Table


def check_kind(table: Table, head: Head) -> None:
    was, now = head.settings.sampler, table.settings.sampler
    consumed = was in SELECTORS and SELECTORS[was].consumes
    if head.inserted and consumed != table.selector.consumes:
        raise InvalidInput(
            f"it was stored with the sampler {was!r}, and cannot be opened with {now!r}. Start it "
            "as it was, and then `export` or clear() it."
        )


def check_drop(table: Table, head: Head, dropped: int, given: Collection[str]) -> None:
    """Stored items go only for options that were `given`, never for a default."""
    if table.selector.consumes:
        raise InvalidInput(
            f"a queue drops nothing, and this one needs its capacity of {head.settings.capacity:,}"
        )
    for option, was in _causes_of_drop(table, head).items():
        if option not in given:
            raise InvalidInput(
                f"the default {option} has no room for {dropped:,} of this shard's stored items. "
                f"They were stored with --{option.replace('_', '-')} {was}; give that, or a "
                "smaller one to drop the oldest for good."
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


def check_live(table: Table, now: pb.TableSettings, max_bytes: int, given: Collection[str]) -> None:
    """As `check_drop`, before a running table takes these settings."""
    was, shard, size, causes = table.settings, table.shard, len(table.index), {}
    if table.selector.consumes:
        if size > shard.most_items(now):
            raise InvalidInput(f"a queue drops nothing, and this one holds {size:,} items")
        return
    if now.capacity < was.capacity and size > shard.portion(now.capacity):
        causes["capacity"] = was.capacity
    elif size > shard.most_items(now):
        causes["hard_capacity"] = was.hard_capacity
    limit = shard.size_limit(now, max_bytes)
    if not table.cold and limit < min(table.size_limit, table.counted_bytes(INDEX_BYTES)):
        causes["max_bytes"] = table.max_bytes * shard.count
    for option in causes.keys() - set(given):
        raise InvalidInput(
            f"the default {option} would have no room for some of its items. Give the one it has, "
            f"{causes[option]}, or a smaller one to drop the oldest for good."
        )


def _causes_of_drop(table: Table, head: Head) -> dict[str, int]:
    """The options that left no room, each with the value that it had."""
    was, now = head.settings, table.settings
    causes = {}
    if table.dropped_for_bytes and was.max_disk_bytes:
        causes["max_disk_bytes"] = was.max_disk_bytes
    elif table.dropped_for_bytes:
        option = "max_disk_bytes" if now.max_disk_bytes else "max_bytes"
        causes[option] = head.max_bytes * table.shard.count
    if not causes or len(table.index) >= table.capacity:
        if now.capacity < was.capacity:
            causes["capacity"] = was.capacity
        elif now.hard_capacity < was.hard_capacity:
            causes["hard_capacity"] = was.hard_capacity
    return causes or {"capacity": was.capacity}


def has_lower_limits(table: Table, head: Head) -> bool:
    return _may_have_fewer_bytes(table, head) or has_less_room(table, head)


def _may_have_fewer_bytes(table: Table, head: Head) -> bool:
    """max_bytes and max_disk_bytes do not count the same."""
    is_other_limit = bool(head.settings.max_disk_bytes) != bool(table.settings.max_disk_bytes)
    return is_other_limit or table.size_limit < head.max_bytes


def has_less_room(table: Table, head: Head) -> bool:
    was, now = head.settings, table.settings
    has_fewer_bytes = bool(table.dropped_for_bytes) and _may_have_fewer_bytes(table, head)
    return has_fewer_bytes or now.capacity < was.capacity or now.hard_capacity < was.hard_capacity


def restart_ratio(table: Table, head: Head) -> None:
    """For a running table that had the settings of this head."""
    counters, was, now = table.counters, head.settings, table.settings
    if (was.samples_per_insert, was.min_size) != (now.samples_per_insert, now.min_size):
        counters.min_size_share = None
        if counters.batches:
            counters.charge(0, None)
        counters.lead_offset = lead_offset(table, head)


def lead_offset(table: Table, head: Head) -> float:
    """A new ratio holds from now on. Otherwise one side would wait until the other caught up."""
    was, now, inserted = head.settings, table.settings, table.span.stop
    if (was.samples_per_insert, was.min_size) == (now.samples_per_insert, now.min_size):
        return head.lead_offset
    # The lead counts min_size once for all shards, so each takes its portion of it here.
    own = inserted + now.min_size - table.shard.portion(now.min_size)
    return -pace.lead(now, own, head.sampled) if now.samples_per_insert and inserted else 0.0

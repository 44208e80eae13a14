"""What it means for a stored table to be opened with other settings than it had."""

from collections.abc import Collection

from apex_replay_proto import pace
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.memory.selectors import SELECTORS
from apex_replay_server.memory.table import Table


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


def _causes_of_drop(table: Table, head: Head) -> dict[str, int]:
    """The options that left no room, each with the value that it had."""
    was, now = head.settings, table.settings
    causes = {"max_bytes": head.max_bytes * table.shard.count} if table.dropped_for_bytes else {}
    if not causes or len(table.index) >= table.capacity:
        if now.capacity < was.capacity:
            causes["capacity"] = was.capacity
        elif now.hard_capacity < was.hard_capacity:
            causes["hard_capacity"] = was.hard_capacity
    return causes or {"capacity": was.capacity}


def has_lower_limits(table: Table, head: Head) -> bool:
    return table.max_bytes < head.max_bytes or has_less_room(table, head)


def has_less_room(table: Table, head: Head) -> bool:
    was, now = head.settings, table.settings
    has_fewer_bytes = bool(table.dropped_for_bytes) and table.max_bytes < head.max_bytes
    return has_fewer_bytes or now.capacity < was.capacity or now.hard_capacity < was.hard_capacity


def lead_offset(table: Table, head: Head) -> float:
    """A new ratio holds from now on. Otherwise one side would wait until the other caught up."""
    was, now, inserted = head.settings, table.settings, table.span.stop
    if (was.samples_per_insert, was.min_size) == (now.samples_per_insert, now.min_size):
        return head.lead_offset
    # The lead counts min_size once for all shards, so each takes its portion of it here.
    own = inserted + now.min_size - table.shard.portion(now.min_size)
    return -pace.lead(now, own, head.sampled) if now.samples_per_insert and inserted else 0.0

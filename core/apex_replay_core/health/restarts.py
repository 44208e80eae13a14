"""What a shard's restarts have done to one table, worked out from its answers before and after."""

from typing import NamedTuple

from apex_replay_proto.v1 import monitor_pb2, replay_pb2


class Restarts(NamedTuple):
    """The totals only ever grow. The other fields describe the latest restart."""

    total: int = 0
    unseen: int = 0  # how many of them ended a process that never answered this watcher
    lost_items: int = 0  # in the others
    at: float = 0
    is_with_parent: bool = False  # its whole `serve` was started again
    has_data_dir: bool = False
    size_before: int | None = None  # at the shard's last answer, if there was one
    restored_items: int = 0


class LastAnswer(NamedTuple):
    """What is remembered of a shard's last answer, also while the shard is down."""

    stats: replay_pb2.Stats
    restarts_by_parent: int
    restarts: Restarts


def remember(
    before: LastAnswer | None,
    shard: monitor_pb2.ObserveResponse,
    seen: monitor_pb2.Observation,
    now_s: float,
) -> LastAnswer:
    """Takes in an answer. `before` is what this returned for the shard's previous one."""
    stats = replay_pb2.Stats()
    stats.CopyFrom(seen.stats)  # a part would keep the whole answer in memory
    if before and before.stats.instance_id == stats.instance_id:
        return before._replace(stats=stats)
    restarts = Restarts(
        total=shard.restarts,
        unseen=shard.restarts,
        at=now_s - shard.uptime_s,
        has_data_dir=shard.has_data_dir,
        restored_items=seen.restored_items,
    )
    if before:
        has_same_parent = shard.restarts > before.restarts_by_parent
        new = shard.restarts - before.restarts_by_parent if has_same_parent else shard.restarts + 1
        restarts = restarts._replace(
            total=before.restarts.total + new,
            unseen=before.restarts.unseen + new - 1,
            lost_items=before.restarts.lost_items + _lost_items(before.stats, shard, seen),
            is_with_parent=not shard.restarts,
            size_before=before.stats.size,
        )
    return LastAnswer(stats, shard.restarts, restarts)


def _lost_items(
    before: replay_pb2.Stats, shard: monitor_pb2.ObserveResponse, seen: monitor_pb2.Observation
) -> int:
    if not shard.has_data_dir:
        return before.size
    if not seen.HasField("at_start"):  # the table has been cleared since
        return 0
    # A smaller size is no loss in itself: a trim or a queue's draw may have followed the last
    # answer. The count of inserts falls only if the data directory lacks some of them.
    missing = min(before.inserted - seen.at_start.inserted, before.size - seen.restored_items)
    return max(missing, 0)

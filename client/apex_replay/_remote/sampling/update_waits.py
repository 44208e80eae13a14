"""How a learner's callers wait for its background threads to apply their priority updates.

Callers hold the Prefetcher's lock, which each wait releases.
"""

from collections.abc import Callable

from apex_replay._deadlines import Deadline
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.sampling.updates import UpdateQueue
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable

# Has the threads send updates until the function returns true.
Wait = Callable[[Callable[[], bool], Deadline], None]


def flush(updates: UpdateQueue, wait: Wait, deadline: Deadline) -> None:
    """Raises if any update since the last flush has been dropped."""
    why = "their shard was down for too long"
    try:
        wait(updates.is_empty, deadline)
    except Unavailable as error:
        if not updates.awaited_shard():
            raise
        # Or a shard that is gone for good would hold up every later flush too.
        updates.drop_parked(lambda _: True)
        why = str(error)
    if count := updates.dropped - updates.reported_drops:
        updates.reported_drops += count
        raise Unavailable(f"{count:,} priority updates were dropped: {why}")


def apply_last(updates: UpdateQueue, wait: Wait, deadline: Deadline) -> None:
    """It does not wait for a shard that would come back empty."""

    def is_done() -> bool:
        updates.drop_parked(lambda link: not link.description.has_data_dir)
        return updates.is_empty()

    wait(is_done, deadline)


def obstacle(updates: UpdateQueue, cluster: Source) -> ReplayError:
    if link := updates.awaited_shard():
        return Unavailable(
            f"waiting to apply priority updates on shard {link.index}, which is down: "
            f"{link.problem}"
        )
    if cluster.live():
        return ReplayTimeout("waiting for the service to apply priority updates")
    return cluster.obstacle()

"""How a learner's callers wait for its background threads to apply their priority updates."""

from collections.abc import Callable

from apex_replay._connection.mix_cluster import Source
from apex_replay._connection.waits import Condition
from apex_replay._flow.deadlines import Deadline
from apex_replay._sampling.updates import UpdateQueue
from apex_replay_proto.errors import ReplayError, ReplayTimeout, Unavailable


class UpdateWaits:
    """Owns nothing. Callers hold the Prefetcher's lock, `changed`, which each wait releases."""

    def __init__(
        self, cluster: Source, updates: UpdateQueue, changed: Condition, wake: Callable[[], None]
    ) -> None:
        """`wake` has the threads look for work."""
        self._cluster = cluster
        self._updates = updates
        self._changed = changed
        self._wake = wake

    def flush(self, deadline: Deadline) -> None:
        """Raises if any update since the last flush has been dropped."""
        updates, why = self._updates, "their shard was down for too long"
        try:
            self.until_applied(deadline, waits_for_all=True)
        except Unavailable as error:
            if not updates.awaited_shard():
                raise
            # Or a shard that is gone for good would hold up every later flush too.
            updates.drop_parked(lambda _: True)
            why = str(error)
        if count := updates.dropped - updates.reported_drops:
            updates.reported_drops += count
            raise Unavailable(f"{count:,} priority updates were dropped: {why}")

    def until_applied(self, deadline: Deadline, waits_for_all: bool) -> None:
        """Unless it `waits_for_all`, it does not wait for a shard that would come back empty."""
        updates = self._updates

        def is_done() -> bool:
            if updates.resume():
                self._wake()
            if not waits_for_all:
                updates.drop_parked(lambda link: not link.description.has_data_dir)
            return updates.is_empty()

        self.until(is_done, deadline)

    def until(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        if not is_done():
            self._updates.make_due()
            self._wake()
        self._cluster.wait(self._changed, is_done, self._obstacle, deadline)

    def _obstacle(self) -> ReplayError:
        if link := self._updates.awaited_shard():
            return Unavailable(
                f"waiting to apply priority updates on shard {link.index}, which is down: "
                f"{link.problem}"
            )
        if self._cluster.live():
            return ReplayTimeout("waiting for the service to apply priority updates")
        return self._cluster.obstacle()

"""A client's connection to a Local: one shard, which is never down."""

from collections.abc import Callable

from apex_replay._deadlines import Deadline, Obstacle
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.waits import Condition, deadline_in
from apex_replay_core.errors import ReplayError
from apex_replay_core.in_process import InProcessTransport
from apex_replay_core.net.address import Address


class LocalCluster(Cluster):
    """As Cluster, but it has found its shard once it is made, and it starts no thread."""

    is_local = True

    def __init__(self, guard, transport: InProcessTransport, table: str) -> None:
        super().__init__(
            guard, [Address(f"local-{id(transport):x}", 0)], table, lambda *_: transport, {}
        )
        self.transport = transport
        self.find(deadline_in(None))

    def wait(
        self,
        changed: Condition,
        is_done: Callable[[], object],
        obstacle: Obstacle,
        deadline: Deadline,
    ) -> None:
        self.guard.backend.wait_for_change(is_done, obstacle, deadline)

    def mark_down(self, link: Link, problem: object) -> None:
        """The shard is still there, so the caller gets the error."""
        raise problem if isinstance(problem, ReplayError) else ReplayError(problem)

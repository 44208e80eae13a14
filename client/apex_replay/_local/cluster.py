"""A client's connection to a Local: one shard, which is never down."""

import contextlib
import queue
import threading
from collections.abc import Callable

from apex_replay._deadlines import Deadline, Obstacle
from apex_replay._remote.cluster import WAKE_S, Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.waits import Condition, deadline_in
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_core.in_process import InProcessTransport
from apex_replay_core.net.address import Address


class LocalCluster(Cluster):
    """As Cluster, but it has found its shard once it is made, and it starts no thread."""

    is_local = True

    def __init__(self, transport: InProcessTransport, table: str) -> None:
        # The name tells this Local's clients from those of another.
        super().__init__([Address(f"local-{id(transport):x}", 0)], table, lambda *_: transport, {})
        self.transport = transport
        self.find(deadline_in(None))

    def close_with_service(self, close: Callable[[], None]) -> None:
        def close_and_say_why() -> None:
            self.why_closed = ", as its Local is"
            close()

        self.transport.closers[self] = close_and_say_why

    def check_open(self) -> None:
        if self.is_forked:
            raise InvalidInput(
                "this client's Local is in the process that this one was forked from. To share a "
                "table between processes, start an apex_replay_server.Server, and use its address."
            )
        super().check_open()

    def wait(
        self,
        changed: Condition,
        is_done: Callable[[], object],
        obstacle: Obstacle,
        deadline: Deadline,
    ) -> None:
        self.wait_for_change(is_done, obstacle, deadline)

    def wait_for_change(
        self, is_done: Callable[[], object], obstacle: Obstacle, deadline: Deadline
    ) -> None:
        """Asks `is_done` again whenever another thread has changed the Local."""
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self.transport.waiters.add(changes)
            while True:
                is_alone = threading.active_count() == 1  # first, as another may finish and end
                if is_done():
                    return
                self.check_open()
                # Unavailable is a disk at fault, which can mend with no help from this process.
                if is_alone and isinstance(why := obstacle(), ReplayTimeout):
                    raise ReplayTimeout(
                        f"gave up after {deadline.waited_s():.0f} s {str(why).removesuffix('.')}. "
                        "This process has no other thread that could change that."
                    )
                deadline.check(obstacle)
                with contextlib.suppress(queue.Empty):
                    changes.get(timeout=deadline.remaining_s(WAKE_S))
                    for _ in range(changes.qsize()):
                        changes.get_nowait()
        finally:
            self.transport.waiters.discard(changes)

    def mark_down(self, link: Link, problem: object) -> None:
        """The shard is still there, so the caller gets the error."""
        raise problem if isinstance(problem, ReplayError) else ReplayError(problem)

    def close(self) -> None:
        self.is_closed = True
        self.transport.closers.pop(self, None)
        if not self.is_forked:
            self._announce()
            self.listeners = []  # which refer back to this

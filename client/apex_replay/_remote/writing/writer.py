"""The one thread that drives a client's Delivery, and the way in for the threads that add items.

Callers never touch the Delivery. They put functions in a queue and read a Backlog, so a runner that
is interrupted or stopped anywhere leaves nothing locked that the writer's thread needs.
"""

import contextlib
import math
import queue
import random
import threading
import time
from collections.abc import Callable

from apex_replay._deadlines import Deadline
from apex_replay._recording.pending_block import PendingBlock
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.deadlock_check import DeadlockCheck
from apex_replay._remote.pacing import Urgency
from apex_replay._remote.waits import Condition, deadline_in, start_thread
from apex_replay._remote.writing.actions import Actions
from apex_replay._remote.writing.backlog import Backlog
from apex_replay._remote.writing.call_runner import CallRunner
from apex_replay._remote.writing.delivery import Delivery
from apex_replay_core.errors import ReplayError, Unavailable

# The pause before looking again for a service that has refused this client.
_AFTER_REFUSAL_S = 1.0


class Writer:
    """Owns the writer's thread, which starts at the first use and ends when the cluster closes.

    Any thread may submit and wait. `_submitting` orders those that submit, and is never held
    across a wait. `changed` only wakes those that wait.
    """

    def __init__(
        self,
        cluster: Cluster,
        timeout_s: float | None,
        deadlock_check: DeadlockCheck,
        on_failure: Callable[[BaseException, PendingBlock | None], None],
        tick: Callable[[], float] | None = None,
    ) -> None:
        """The writer's thread calls `on_failure`, with the block that has failed if one has.

        It also calls an actor's `tick`, which returns the seconds until it is to be called again.
        """
        self.backlog = Backlog(cluster)
        self.changed = Condition()
        self.unsettled: set[PendingBlock] = set()  # whose methods are atomic
        self._cluster, self._timeout_s = cluster, math.inf if timeout_s is None else timeout_s
        self._deadlock_check, self._on_failure, self._tick = deadlock_check, on_failure, tick
        self._inbox: queue.SimpleQueue[PendingBlock | Callable[[], None] | None] = (
            queue.SimpleQueue()
        )
        self._submitting = threading.RLock()
        self._has_thread = threading.Lock()  # taken for good by the thread that runs
        self._crash: Exception | None = None
        self._find_at = 0.0
        cluster.listeners += [self.wake, self.changed.announce]

    def start(self) -> None:
        if not self._has_thread.locked():
            start_thread("writer", self._run)

    def wake(self) -> None:
        if self._has_thread.locked():
            self._inbox.put(None)

    def ignore_ratio(self) -> None:
        self.backlog.keeps_ratio = False
        self.wake()

    def submit(self, *blocks: PendingBlock) -> None:
        """Never waits: callers wait for room before they make blocks. A repeat does nothing."""
        with self._submitting:
            for block in blocks:
                items, size_bytes = self.backlog.submitted
                submitted = (items + block.items, size_bytes + block.block.size_bytes)
                if not block.is_submitted:
                    self.unsettled.add(block)
                    # Python runs signal handlers only after a call, so Ctrl-C cannot part these.
                    block.is_submitted, self.backlog.submitted = True, submitted
                    self._inbox.put(block)
        self.start()

    def wait(
        self, is_done: Callable[[], object], deadline: Deadline, waits_while_paced: bool = False
    ) -> None:
        """`Backlog.extend` says when the deadline does not run."""
        sampled = self.backlog.sampled()

        def check() -> object:
            nonlocal sampled
            if done := is_done():
                return done
            if self._crash:
                raise ReplayError(f"the writer's thread has failed: {self._crash}") from self._crash
            self.start()  # Ctrl-C may have ended a `submit` before it did that
            sampled = self.backlog.extend(deadline, sampled, waits_while_paced)
            return False

        self._cluster.wait(self.changed, check, self._obstacle, deadline)

    def wait_for_unsettled(
        self, urgency: Urgency, has_failed: Callable[[], object], deadline: Deadline
    ) -> None:
        """For another client's call. Blocks that are submitted meanwhile do not count."""
        cluster, blocks = self._cluster, self.unsettled.copy()
        if urgency is not Urgency.PACED:
            for block in blocks:
                block.skips_ratio = True
        elif blocks and cluster.is_queue:
            cluster.describe(cluster.live(), deadline)  # for its size

        def is_over() -> object:
            if has_failed() or not (left := blocks & self.unsettled):
                return True
            if urgency is Urgency.LAST:
                return False
            is_held = self.backlog.progress.is_held
            if urgency is Urgency.BACKUP:
                return is_held and cluster.is_queue
            # A shard waits a while for room before it answers that its queue is full.
            room = cluster.settings.capacity - sum(link.stats.size for link in cluster.shards)
            return is_held or (cluster.is_queue and min(block.items for block in left) > room)

        self.wait(is_over, deadline)

    def _obstacle(self) -> ReplayError:
        obstacle = self.backlog.obstacle()
        is_held = self.backlog.progress.is_held and self._cluster.live()
        return self._deadlock_check.explain(obstacle) if is_held else obstacle

    def _run(self) -> None:
        if not self._has_thread.acquire(blocking=False):
            return
        # Made here, so that each forked copy of an unused client has random ids of its own.
        delivery = Delivery(self._cluster, self._timeout_s, random.Random(), self._tick is not None)
        with contextlib.closing(CallRunner(self._cluster, self._inbox.put)) as runner:
            try:
                self._drive(delivery, runner)
            except Exception as error:
                self._crash = error
                self.changed.announce()

    def _drive(self, delivery: Delivery, runner: CallRunner) -> None:
        wake_at, tick_at = 0.0, 0.0 if self._tick else math.inf
        while True:
            self._take_events(delivery, min(wake_at, tick_at))
            if self._cluster.is_closed:
                return
            if self._tick and time.monotonic() >= tick_at:
                tick_at = self._tick() + time.monotonic()
            if not self._cluster.shards and time.monotonic() >= self._find_at:
                self._find()
            wake_at = self._advance(delivery, runner)

    def _take_events(self, delivery: Delivery, until: float) -> None:
        """Waits for the first event, and takes all that there are."""
        timeout_s = None if until == math.inf else max(until - time.monotonic(), 0)
        with contextlib.suppress(queue.Empty):
            event = self._inbox.get(timeout=timeout_s)
            while True:
                if isinstance(event, PendingBlock):
                    delivery.submit(event)
                elif event:
                    event()
                event = self._inbox.get_nowait()

    def _find(self) -> None:
        """An actor may start before its service, which is then looked for at every tick."""
        try:
            self._cluster.try_to_find(deadline_in(None))
        except Unavailable:
            pass
        except ReplayError as error:
            self._find_at = time.monotonic() + _AFTER_REFUSAL_S
            self._on_failure(error, None)
            self.changed.announce()

    def _advance(self, delivery: Delivery, runner: CallRunner) -> float:
        """Returns the time at which to do so again."""
        actions = self._settle(delivery, time.monotonic())
        for call in actions.calls:
            runner.start(call)
        return runner.close_if_idle() if self.backlog.is_empty() else actions.wake_at

    def _settle(self, delivery: Delivery, now: float) -> Actions:
        """Advances the delivery and reports its outcomes. The caller is to start its calls."""
        delivery.keeps_ratio = self.backlog.keeps_ratio
        actions = delivery.advance(now)
        for block in actions.settled:
            if block.error:
                self._on_failure(block.error, block)
            self.unsettled.discard(block)
        if (progress := delivery.progress()) != self.backlog.progress:
            self.backlog.progress = progress
            self.changed.announce()
        return actions

"""The Writer for a service: one thread, which drives a Delivery and seals an actor's old steps."""

import contextlib
import math
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._recording.backlog import PendingBlock
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.steps import Extent
from apex_replay._recording.writer import Writer
from apex_replay._remote.threads import Condition, start_thread
from apex_replay._remote.writing.call_runner import CallRunner
from apex_replay._remote.writing.delivery import Delivery
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._remote.backend import RemoteBackend

# The pause before looking again for a service that has refused this client.
_AFTER_REFUSAL_S = 1.0
_TICK_S = 0.1
# Steps that may wait for seconds are looked at seldom, as a process may have hundreds of actors.
_SLOW_TICK_S = 0.5
_STEP_TICK_S = 0.002  # while it waits for a robot's next step
# An actor keeps the blocks that are stored after a snapshot has begun, for a state that it may take
# next. It keeps the newest so many bytes, until it stores more this long after the snapshot.
_KEPT_BYTES = 64 << 20
_KEPT_S = 60.0
# Writers' threads take turns to seal, though none waits long for its turn. A hundred at once
# would spend their time passing the GIL around, while holding up the callers of `add`.
_sealing = threading.Lock()


class RemoteWriter(Writer):
    """Owns the writer's thread, which starts at the first use and ends when the client closes.

    Only that thread touches the Delivery. `_changed` only wakes the callers that wait.
    """

    seals_by_age = True
    is_copied_by_snapshots = False

    def __init__(self, backend: "RemoteBackend", sender: StepSender | None) -> None:
        super().__init__(backend, sender)
        self._cluster = backend.cluster
        self._changed = Condition()
        self._has_thread = threading.Lock()  # taken for good by the thread that runs
        self._crash: Exception | None = None
        self._find_at = 0.0
        self._kept: deque[PendingBlock] = deque()  # see _KEPT_BYTES
        self._kept_bytes = 0
        # The steps that had left the actor's log at the last tick, and since when others wait.
        self._sealed_steps = 0
        self._waiting_since = 0.0
        self._step_wait: tuple[int, float] | None = None  # the steps so far, and until when
        self._cluster.listeners += [self._wake, self._changed.announce]

    # In the callers' threads

    def note_first_step(self) -> None:
        self._waiting_since = time.monotonic()
        self.deadlock_check.send_pending = self.seal_for_own_reader
        self.start()

    def start(self) -> None:
        if not self._has_thread.locked():
            start_thread("writer", self._run)

    def seal_for_own_reader(self, is_flush: bool) -> None:
        """For when the actor's own thread waits for a batch."""
        if (sender := self._sender) and (recorder := sender.recorder):
            if is_flush:
                self._seal(sender, Extent.FLUSH)
            elif recorder.log.has_changed():
                self._seal(sender, Extent.SETTLED)

    def stored_receipts(
        self, ids: Collection[int], claim: int, deadline: Deadline
    ) -> dict[int, int]:
        self._backend.find(deadline)
        request = pb.DescribeRequest(table=self._backend.table, receipt_ids=ids)
        stored: dict[int, int] = {}
        for answer in self._backend.ask_each(request, deadline):
            for receipt in answer.receipts:
                stored[receipt.id] = max(receipt.number, stored.get(receipt.id, 0))
        return stored

    def _blocks_at_risk(self) -> dict[PendingBlock, None]:
        unsettled = self._unsettled.copy()  # first, as a block is kept before it leaves these
        return dict.fromkeys(self._kept.copy()) | unsettled

    def _wake(self) -> None:
        if self._has_thread.locked():
            self._inbox.put(lambda: None)

    def _wait_until(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        def check() -> object:
            if done := is_done():
                return done
            if self._crash:
                raise ReplayError(f"the writer's thread has failed: {self._crash}") from self._crash
            self.start()
            return False

        self._cluster.wait(self._changed, check, self._obstacle, deadline)

    # In the writer's thread

    def _run(self) -> None:
        if not self._has_thread.acquire(blocking=False):
            return
        timeout_s = self._guard.timeout_s or math.inf
        # Made here, so that each forked copy of an unused client has random ids of its own.
        delivery = Delivery(self._cluster, timeout_s, random.Random(), self._sender is not None)
        with contextlib.closing(CallRunner(self._cluster, self._inbox.put)) as runner:
            try:
                self._drive(delivery, runner)
            except Exception as error:
                self._crash = error
                self._changed.announce()

    def _drive(self, delivery: Delivery, runner: CallRunner) -> None:
        wake_at = 0.0
        tick_at = 0.0 if self._sender else math.inf
        looks_apart = self.backlog.drops
        if looks_apart and not self._cluster.shards:
            start_thread("find", self._keep_finding)
        while True:
            self._take_events(delivery, min(wake_at, tick_at))
            if self._guard.is_closed:
                return
            if self._sender and time.monotonic() >= tick_at:
                tick_at = self._tick(self._sender) + time.monotonic()
            if not (self._cluster.shards or looks_apart) and time.monotonic() >= self._find_at:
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
                else:
                    event()
                event = self._inbox.get_nowait()

    def _advance(self, delivery: Delivery, runner: CallRunner) -> float:
        """Reports the delivery's outcomes and starts its calls. Returns when to do so again."""
        delivery.keeps_ratio = self.backlog.keeps_ratio
        now = time.monotonic()
        actions = delivery.advance(now)
        for block in actions.settled:
            self._keep(block, now)
            self._note_settled(block)
        if (progress := delivery.progress()) != self.backlog.progress:
            self.backlog.progress = progress
            self._changed.announce()
        self._release_spooled()
        for call in actions.calls:
            runner.start(call)
        return runner.close_if_idle() if self.backlog.is_empty() else actions.wake_at

    def _keep(self, block: PendingBlock, now: float) -> None:
        kept = self._kept
        if block.snapshot_at is not None:
            kept.append(block)
            self._kept_bytes += block.block.size_bytes
        while kept:
            if self._kept_bytes <= _KEPT_BYTES and now - (kept[0].snapshot_at or 0) <= _KEPT_S:
                return
            self._kept_bytes -= kept.popleft().block.size_bytes

    def _find(self) -> None:
        """An actor may start before its service, which is then looked for at every tick."""
        try:
            self._cluster.try_to_find(deadline_in(None))
        except Unavailable:
            pass
        except ReplayError as error:
            self._find_at = time.monotonic() + _AFTER_REFUSAL_S
            if self._sender:
                self._guard.fail(error)
            self._changed.announce()

    def _keep_finding(self) -> None:
        """A frozen service holds up each attempt for seconds, while a robot's steps need seals."""
        try:
            while not (self._cluster.shards or self._guard.is_closed):
                self._find()
                time.sleep(max(self._find_at - time.monotonic(), _TICK_S))
        except Exception as error:
            self._guard.fail(error)

    def _tick(self, sender: StepSender) -> float:
        """Seals the steps that would go stale. Returns the seconds until the next tick."""
        if not (recorder := sender.recorder):
            return _TICK_S
        log = recorder.log
        if not log.has_changed() or log.sealed_steps != self._sealed_steps:
            self._sealed_steps = log.sealed_steps
            self._waiting_since = time.monotonic()
        if recorder.is_due(time.monotonic() - self._waiting_since) and self.backlog.has_room():
            if recorder.limits.may_be_robot and self._awaits_step(log.total):
                return _STEP_TICK_S
            # If this thread cannot seal, the next `add` does.
            sender.is_due = True
            self._guard.permit.withdraw()
            if sender.recipe.priority_fn is None:  # which runs only in the user's threads
                self._seal_in_turn(sender)
        can_wait = self._cluster.shards and recorder.limits.wait_s and not self._cluster.is_paced
        return _SLOW_TICK_S if can_wait else _TICK_S

    def _awaits_step(self, steps: int) -> bool:
        """A seal that starts right after a step is over before a control loop's next `add`."""
        now = time.monotonic()
        self._step_wait = self._step_wait or (steps, now + _TICK_S)
        earlier_steps, until = self._step_wait
        if steps == earlier_steps and now < until:
            return True
        self._step_wait = None
        return False

    def _seal_in_turn(self, sender: StepSender) -> None:
        has_turn = _sealing.acquire(timeout=_SLOW_TICK_S)
        try:
            if sender.is_due:
                self._seal(sender, Extent.SETTLED)
        finally:
            if has_turn:
                _sealing.release()

    def _seal(self, sender: StepSender, extent: Extent) -> None:
        """An error is kept for the actor's next call, unless the actor is closing."""
        if self._guard.is_closing:
            return
        try:
            sender.seal_if_free(extent)
        except Exception as error:
            if not self._guard.is_closing:
                self._guard.fail(error)

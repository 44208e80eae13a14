"""The Writer for a Local: it appends blocks to the table, in the thread that starts it or waits."""

import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from apex_replay._deadlines import Deadline, log
from apex_replay._recording.backlog import PendingBlock, Progress
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.writer import Writer
from apex_replay._sampling import pacing
from apex_replay_core import keys
from apex_replay_core.arrays import Floats
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._local.backend import LocalBackend


class LocalWriter(Writer):
    """Owns the blocks that the ratio, a full queue or the disk keep waiting.

    Any thread may use it. Those blocks change only in `shard.exclusively`.
    """

    seals_by_age = False

    def __init__(self, backend: "LocalBackend", sender: StepSender | None) -> None:
        super().__init__(backend, sender)
        self._local = backend
        self._shard = backend.shard
        self._table = backend.table
        self._waiting: deque[PendingBlock] = deque()
        self._hidden_key = 0  # of the first waiting block, if it lies past a queue's capacity

    def note_first_step(self) -> None:
        assert self._sender
        self._local.tail.add_actor(self._table, self._sender, self)

    def start(self) -> None:
        """Stores all that the table takes now."""
        if self._sender is None:  # the actors' steps came before this insert
            self._local.tail.store(self._table)
        if not self.backlog.is_empty():
            self._shard.exclusively(self.store_waiting)

    def store_waiting(self) -> list[PendingBlock]:
        """`start`, for a caller that is in `shard.exclusively`. Returns the blocks it settles."""
        settled: list[PendingBlock] = []
        if self._guard.is_closed:  # by a signal handler, which has stored these same steps
            return settled
        while not self._inbox.empty():
            block = self._inbox.get()
            assert isinstance(block, PendingBlock)
            self._waiting.append(block)
        self.backlog.view.settings = self._shard.describe(
            pb.DescribeRequest(table=self._table)
        ).settings
        disk_problem = ""
        try:
            while self._waiting and self._try_to_settle(self._waiting[0]):
                settled.append(self._remove_first())
        except Unavailable as error:
            disk_problem = f"shard 0 {error}"
            if not self.backlog.progress.disk_problem:
                log.warning("%s", disk_problem)
        is_held = bool(self._waiting) and not disk_problem
        items, size_bytes = self.backlog.progress[:2]
        self.backlog.progress = Progress(
            items, size_bytes, is_held=is_held, disk_problem=disk_problem
        )
        return settled

    def default_priority(self) -> float | None:
        """For the actor's next item, or None if the table cannot draw with pending items."""
        default = self._shard.default_priority(self._table)
        if default is None or not self.pending_priorities:
            return default
        return max(default, max(self.pending_priorities))

    def add_pending(self, given: Floats, default: float) -> None:
        """Gives the actor's next items the priorities that an insert would give them now."""
        final = self._shard.final_priorities(self._table, given)
        self.pending_priorities += np.where(np.isnan(final), default, final).tolist()

    def _wake(self) -> None:
        """There is no thread, and the next `start` sees what has changed."""

    def _wait_until(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        def store_and_check() -> object:
            self.start()
            return is_done()

        if not store_and_check():
            self._local.wait_for_change(store_and_check, self._obstacle, deadline)

    def _try_to_settle(self, block: PendingBlock) -> bool:
        """Returns False if the block must wait for the table's readers."""
        if block.is_abandoned:
            return True
        if not self._hidden_key:
            if not self._fits_ratio(block):
                return False
            try:
                self._hidden_key = self._append(block) or 0
            except InvalidInput as error:
                block.error = error
                return True
        if self.backlog.view.is_queue:
            last_key = self._hidden_key + keys.STEP * (block.items - 1)
            if not (self._hidden_key and self._shard.is_visible(self._table, last_key)):
                self._poll(writer_waits=True)
                return False
        block.first_key = self._hidden_key
        return True

    def _append(self, block: PendingBlock) -> int | None:
        """Returns the first key, or None if the table is a full queue."""
        priorities = block.priorities
        are_final = block.are_priorities_final
        if known := len(self.pending_priorities):
            if known < block.items:
                default = self.default_priority()
                self.add_pending(priorities[known:], math.nan if default is None else default)
            priorities = np.array(self.pending_priorities[: block.items])
            are_final = True
        return self._shard.append(self._table, block.schema, [block.block], priorities, are_final)

    def _remove_first(self) -> PendingBlock:
        block = self._waiting.popleft()
        self._hidden_key = 0
        del self.pending_priorities[: block.items]
        self._note_settled(block)
        items, size_bytes, *rest = self.backlog.progress
        self.backlog.progress = Progress(
            items + block.items, size_bytes + block.block.size_bytes, *rest
        )
        block.release_bytes()
        return block

    def _fits_ratio(self, block: PendingBlock) -> bool:
        view = self.backlog.view
        if block.skips_ratio or not (view.settings.samples_per_insert and self.backlog.keeps_ratio):
            return True
        self._poll(writer_waits=False)
        if pacing.may_insert(view.settings, view.totals(view.shards), block.items):
            return True
        self._poll(writer_waits=True)
        return False

    def _poll(self, writer_waits: bool) -> None:
        """Refreshes the table's counts. A writer that waits shows in `info`."""
        view = self.backlog.view
        request = pb.SampleRequest(table=self._table, sender=view.sender, writer_waits=writer_waits)
        request.known_schema_id = view.schema.id if view.schema else 0
        self._local.note_stats(view, self._shard.sample(request)[0].stats)

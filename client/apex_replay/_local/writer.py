"""The Writer for a Local: it appends blocks to the table, in the thread that starts it or waits."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from apex_replay._deadlines import Deadline, log
from apex_replay._recording.backlog import PendingBlock
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.writer import Writer, is_stored
from apex_replay._sampling import pacing
from apex_replay_core import keys
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._local.backend import LocalBackend


class LocalWriter(Writer):
    """Owns the blocks that the ratio, a full queue or the disk keep waiting.

    Any thread may use it. Those blocks change only in `shard.exclusively`.
    """

    seals_by_age = False
    is_copied_by_snapshots = True

    def __init__(self, backend: "LocalBackend", sender: StepSender | None) -> None:
        super().__init__(backend, sender)
        self._local = backend
        self._shard = backend.shard
        self._table = backend.table
        self._waiting: deque[PendingBlock] = deque()

    def note_first_step(self) -> None:
        assert self._sender
        self._local.tail.add_actor(self._table, self._sender, self)

    def start(self) -> None:
        """Stores all that the table takes now."""
        if self.backlog.is_empty():
            return
        if self._sender is None:  # the actors' steps came before this insert
            self._local.tail.store(self._table)
        elif not self.pending_items:
            self._local.tail.store_pending(self._table)
        self._shard.exclusively(self._store_waiting)

    def stored_receipts(
        self, ids: Collection[int], claim: int, deadline: Deadline
    ) -> dict[int, int]:
        self._shard.claim(self._table, claim)
        answer = self._shard.describe(pb.DescribeRequest(table=self._table, receipt_ids=ids))
        return {receipt.id: receipt.number for receipt in answer.receipts}

    def blocks_to_save(self) -> list[PendingBlock]:
        if self._shard.is_mid_call():  # a snapshot has the lock already
            return super().blocks_to_save()
        return self._shard.exclusively(super().blocks_to_save)

    def resume(self, blocks: list[PendingBlock], stored: Mapping[int, int], is_held: bool) -> None:
        """A block that a queue has stored but does not show yet still holds this writer back."""
        self.submit(*(each for each in blocks if each.appended_key and is_stored(each, stored)))
        super().resume(blocks, stored, is_held)
        self.backlog.progress = self.backlog.progress._replace(is_held=is_held)

    def _store_waiting(self) -> None:
        if self._guard.is_closed:  # by a signal handler, which has stored these same steps
            return
        self.backlog.view.settings = self._shard.settings(self._table)
        disk_problem = ""
        try:
            while self._has_waiting() and self._try_to_settle(self._waiting[0]):
                self._remove_first()
        except Unavailable as error:
            disk_problem = f"shard 0 {error}"
            if not self.backlog.progress.disk_problem:
                log.warning("%s", disk_problem)
        is_held = bool(self._waiting) and not disk_problem
        if is_held and not self.backlog.progress.is_held:
            self._poll(writer_waits=True)
        self.backlog.progress = self.backlog.progress._replace(
            is_held=is_held, disk_problem=disk_problem
        )

    def _has_waiting(self) -> bool:
        self._release_spooled()
        while not self._inbox.empty():
            block = self._inbox.get()
            assert isinstance(block, PendingBlock)
            self._waiting.append(block)
        return bool(self._waiting)

    def drop_pending(self) -> None:
        if self.pending_items:
            self._shard.drop_pending(self._table)
            self.pending_items = 0

    def _wake(self) -> None:
        """There is no thread, and the next `start` sees what has changed."""

    def _wait_until(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        def store_and_check() -> object:
            self.start()
            if self.backlog.progress.is_held and self.backlog.view.is_queue:
                self._poll(writer_waits=True)  # draws from a queue renew the deadline
            return is_done()

        if not store_and_check():
            self._local.wait_for_change(store_and_check, self._obstacle, deadline)

    def _try_to_settle(self, block: PendingBlock) -> bool:
        """Returns False if the block must wait."""
        if block.is_abandoned:
            return True
        if not block.appended_key:
            if not (self.pending_items or self._fits_ratio(block)):
                return False
            try:
                block.appended_key = self._append(block) or 0
            except InvalidInput as error:
                block.error = error
                return True
        if not (block.appended_key and self._is_visible(block)):
            return False
        block.first_key = block.appended_key
        return True

    def _append(self, block: PendingBlock) -> int | None:
        return self._shard.append(
            self._table,
            block.schema,
            [block.block],
            block.priorities,
            block.are_priorities_final,
            are_pending=self.pending_items > 0,
            receipts=block.to_note(),
        )

    def _is_visible(self, block: PendingBlock) -> bool:
        """A queue stores a whole block, but keeps its writer until all of it is within capacity."""
        last_key = block.appended_key + keys.STEP * (block.items - 1)
        return not self.backlog.view.is_queue or self._shard.is_visible(self._table, last_key)

    def _remove_first(self) -> None:
        block = self._waiting.popleft()
        if block.first_key:
            self.pending_items = max(self.pending_items - block.items, 0)
        else:
            self.drop_pending()
        self._note_settled(block)
        progress = self.backlog.progress
        self.backlog.progress = progress._replace(
            settled_items=progress.settled_items + block.items,
            settled_bytes=progress.settled_bytes + block.block.size_bytes,
        )
        block.release_bytes()

    def _fits_ratio(self, block: PendingBlock) -> bool:
        view = self.backlog.view
        if block.skips_ratio or not (view.settings.samples_per_insert and self.backlog.keeps_ratio):
            return True
        self._poll(writer_waits=self.backlog.progress.is_held)
        return pacing.may_insert(view.settings, view.totals(view.shards), block.items)

    def _poll(self, writer_waits: bool) -> None:
        """Refreshes the table's counts. A writer that waits shows in `info`."""
        view = self.backlog.view
        request = pb.SampleRequest(table=self._table, sender=view.sender, writer_waits=writer_waits)
        request.known_schema_id = view.schema.id if view.schema else 0
        self._local.note_stats(view, self._shard.sample(request)[0].stats)

"""The way from sealed blocks to a table, which each backend completes in its own Writer.

Callers put blocks in a queue and read a Backlog, so one that is interrupted anywhere leaves nothing
locked or half done.

With when_full="drop", blocks first wait in a spool, and go on a few at a time while the table takes
them. Only blocks in the spool are dropped. No shard can have seen those, so their count is exact,
and a caller can drop them however long the writer's thread is held up.
"""

import abc
import dataclasses
import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from apex_replay._deadlines import Deadline, log
from apex_replay._guard import Urgency
from apex_replay._recording.backlog import Backlog, PendingBlock
from apex_replay._recording.marks import new_own_receipt, own_receipts
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable

if TYPE_CHECKING:
    from apex_replay._backend import Backend
    from apex_replay._recording.step_sender import StepSender

# For each shard, the most that leaves the spool at once, unless one block has more.
_RELEASED_BYTES = 8 << 20


class Writer(abc.ABC):
    """Owns a client's blocks from `submit` until they are settled. Any thread may use it.

    The `sender` is that of an actor, which gets a block's error at its next call. Without one, each
    caller reads the errors of its own blocks.
    """

    # Whether it has its sender seal the steps that have grown old.
    seals_by_age: ClassVar[bool]
    # Whether a snapshot copies what its sender holds, rather than have that stored first.
    is_copied_by_snapshots: ClassVar[bool]

    def __init__(self, backend: "Backend", sender: "StepSender | None") -> None:
        self.backlog = Backlog(backend.view)
        self.deadlock_check = backend.deadlock_check("adds")
        self.refused_schema: Schema | None = None  # of an actor's steps, by the table
        # The actor's next items that the table counts before they are stored (see open_tail.py),
        # and all the steps that the actor had taken by then.
        self.pending_items = 0
        self.pending_steps = 0
        self.dropped_steps = 0
        self._backend = backend
        self._guard = backend.guard
        self._sender = sender
        self._unsettled: dict[PendingBlock, None] = {}  # in order; a dict's methods are atomic
        self._inbox: queue.SimpleQueue[PendingBlock | Callable[[], None]] = queue.SimpleQueue()
        self._submitting = threading.RLock()  # never held to wait
        # These and `dropped_steps` change under that lock.
        self._spool: deque[PendingBlock] = deque()
        self._released = (0, 0)  # the items and bytes that have left the spool for the inbox

    @abc.abstractmethod
    def note_first_step(self) -> None:
        """From now on, the sender may have steps to seal."""

    @abc.abstractmethod
    def start(self) -> None:
        """Sets the submitted blocks on their way. It waits neither for room nor for a service."""

    @abc.abstractmethod
    def stored_receipts(
        self, ids: Collection[int], claim: int, deadline: Deadline
    ) -> dict[int, int]:
        """The table's number for each of these ids that it knows. No actor's items are stored.

        A Local first drops the snapshot's copy of a state's items, if that has this `claim`.
        """

    @abc.abstractmethod
    def _wake(self) -> None:
        """Tells whatever sends the blocks that their flags have changed."""

    @abc.abstractmethod
    def _wait_until(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        """Sends blocks until `is_done()`, or raises `_obstacle()`."""

    def submit(self, *blocks: PendingBlock) -> None:
        """Call `start` or `wait` next. A block that was submitted before is left alone."""
        enqueue = self._spool.append if self.backlog.drops else self._inbox.put
        with self._submitting:
            for block in blocks:
                items, size_bytes = self.backlog.submitted
                submitted = (items + block.items, size_bytes + block.block.size_bytes)
                if not block.is_submitted:
                    self._unsettled[block] = None
                    # Python runs signal handlers only after a call, so Ctrl-C cannot part these.
                    block.is_submitted = True
                    self.backlog.submitted = submitted
                    enqueue(block)
        if self._spool:
            self._wake()

    def drop_oldest(self) -> None:
        """Makes room in the spool. Items that a Local's draws already count must be stored."""
        spool = self._spool
        backlog = self.backlog
        with self._submitting:
            while spool and not self.pending_items:
                block = spool[0]
                items, size_bytes = backlog.submitted
                spooled = (items - self._released[0], size_bytes - self._released[1])
                if not backlog.is_too_much_to_keep(*spooled, len(spool)):
                    return
                self._warn_of_dropping()
                submitted = (items - block.items, size_bytes - block.block.size_bytes)
                if spool and spool[0] is block:  # unless a signal handler has closed the actor
                    backlog.submitted = submitted
                    self.dropped_steps += block.steps
                    block.is_abandoned = True
                    del spool[0]
                    self._unsettled.pop(block, None)

    def count_dropped(self, steps: int) -> None:
        if self.backlog.drops:
            with self._submitting:
                self.dropped_steps += steps

    def blocks_to_save(self) -> list[PendingBlock]:
        """Copies of those that a snapshot may lack, in order, each with a receipt to find it by."""
        saved = []
        for block in self._blocks_at_risk():
            # A ShardQueue adds its receipt and then reads these, so one of the two is sure to be
            # both saved here and sent.
            if not own_receipts(block.receipts):
                block.receipts.append(new_own_receipt())
            copy = dataclasses.replace(block, receipts=block.receipts.copy())
            has_bytes = block.snapshot_at is not None or not block.is_settled()
            if has_bytes and not block.is_abandoned and block.schema is not self.refused_schema:
                saved.append(copy)
        return saved

    def resume(self, blocks: list[PendingBlock], stored: Mapping[int, int], is_held: bool) -> None:
        """Submits those of a state's blocks that the `stored` receipts do not show in the table.

        `is_held` if they were waiting for the table's readers.
        """
        for block in blocks:
            if not is_stored(block, stored):
                block.appended_key = 0
                block.receipts = own_receipts(block.receipts)
                self.submit(block)

    def ignore_ratio(self) -> None:
        self.backlog.keeps_ratio = False
        self._wake()

    def abandon(self, blocks: Iterable[PendingBlock]) -> None:
        """These need not be sent any more, though some may be on their way."""
        for block in blocks:
            block.is_abandoned = True
        self._wake()

    def abandon_unsettled(self, deadline: Deadline) -> None:
        blocks = self._blocks_at_risk()
        self.abandon(blocks)
        # A request that is under way must not arrive after what the caller does next.
        self.wait(lambda: blocks.keys().isdisjoint(self._unsettled.copy()), deadline)

    def wait(
        self, is_done: Callable[[], object], deadline: Deadline, waits_while_paced: bool = False
    ) -> None:
        """Waits until `is_done()`. `Backlog.extend` says when the deadline does not run."""
        sampled = self.backlog.sampled()

        def check() -> object:
            nonlocal sampled
            if done := is_done():
                return done
            sampled = self.backlog.extend(deadline, sampled, waits_while_paced)
            return False

        self._wait_until(check, deadline)

    def wait_until_stored(self, deadline: Deadline, waits_while_paced: bool = False) -> None:
        """Or until the guard has a failure."""
        self.wait(
            lambda: self.backlog.is_empty() or self._guard.failure, deadline, waits_while_paced
        )

    def wait_to_close(self, deadline: Deadline) -> None:
        """As `wait_until_stored`, but an actor whose steps are all stored may outlive its service.

        Its end marks are then lost, so its last episodes stay unfinished.
        """

        def is_over() -> object:
            if self.backlog.is_empty() or self._guard.failure:
                return True
            has_items = any(pending.block.items for pending in self._unsettled.copy())
            return not (has_items or self.backlog.view.live())

        try:
            self.wait(is_over, deadline)
        except (ReplayTimeout, Unavailable):
            if not self.backlog.drops:
                raise
            self._give_up()

    def wait_for_unsettled(self, urgency: Urgency, deadline: Deadline) -> None:
        """For another client's call. Blocks that are submitted meanwhile do not count."""
        view = self.backlog.view
        blocks = self._unsettled.copy()
        if urgency is not Urgency.PACED:
            for block in blocks:
                block.skips_ratio = True
        elif blocks and view.is_queue:
            self._backend.describe_live(deadline)  # for the queue's size

        def is_over() -> object:
            left = blocks.keys() & self._unsettled.copy()
            if self._guard.failure or not left:
                return True
            if urgency is Urgency.LAST:
                return False
            is_held = self.backlog.progress.is_held
            if urgency is not Urgency.PACED:
                return is_held and view.is_queue
            # A shard waits a while for room before it answers that its queue is full.
            room = view.settings.capacity - sum(shard.stats.size for shard in view.shards)
            return is_held or (view.is_queue and min(block.items for block in left) > room)

        self.wait(is_over, deadline)

    def _blocks_at_risk(self) -> dict[PendingBlock, None]:
        """Those that a snapshot may lack, in order."""
        return self._unsettled.copy()

    def _release_spooled(self) -> None:
        """Moves the spool's oldest blocks to the inbox, once the last ones have been settled."""
        spool = self._spool
        if not (spool and (shards := len(self.backlog.view.live()))):
            return
        progress = self.backlog.progress
        with self._submitting:
            items, size_bytes = self._released
            if items > progress.settled_items + progress.stranded_items:
                return
            most_items = items + self.backlog.max_items()
            most_bytes = size_bytes + shards * _RELEASED_BYTES
            while spool and items < most_items and size_bytes < most_bytes:
                block = spool.popleft()
                items += block.items
                size_bytes += block.block.size_bytes
                self._released = (items, size_bytes)
                self._inbox.put(block)

    def _warn_of_dropping(self) -> None:
        if not self.dropped_steps:
            self._guard.warn("dropping", f"dropping the oldest steps, {self.backlog.obstacle()}")

    def _give_up(self) -> None:
        """A block that is on its way counts as dropped too, though its shard may yet store it."""
        with self._submitting:
            for block in self._unsettled.copy():
                if not (block.is_abandoned or block.is_settled() or block.appended_key):
                    block.is_abandoned = True
                    self.dropped_steps += block.steps

    def _note_settled(self, block: PendingBlock) -> None:
        if block.error and self._sender:
            self.count_dropped(block.steps)
            self._fail_actor(block.error, block.schema)
        self._unsettled.pop(block, None)

    def _fail_actor(self, error: BaseException, schema: Schema) -> None:
        if not isinstance(error, InvalidInput):
            self._guard.fail(error)
        elif schema is not self.refused_schema:
            # The steps in the log are of the same schema, so the actor starts afresh.
            self.refused_schema = schema
            why = f"the service refused this actor's steps, which are dropped: {error}"
            known = self.backlog.view.schema
            if self.backlog.drops and known and known.id != schema.id:
                # The next step takes the table's dtypes, or raises if it cannot.
                log.warning("%s", why)
                self._guard.permit.withdraw()
            else:
                self._guard.fail(InvalidInput(why))

    def _obstacle(self) -> ReplayError:
        obstacle = self.backlog.obstacle()
        if self.backlog.progress.is_held and self.backlog.view.live():
            return self.deadlock_check.explain(obstacle)
        return obstacle


def is_stored(block: PendingBlock, stored: Mapping[int, int]) -> bool:
    """By the table's receipts. A Local appends in order, so there the seal's mark is enough."""
    receipts = block.to_note() if block.appended_key else block.receipts
    return any(stored.get(receipt_id, 0) >= number for receipt_id, number in receipts)

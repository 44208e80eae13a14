"""Lets every call to a Local see its actors' items as soon as they are complete.

The plain way is `store`: before a call looks at a table, that table's actors seal and append what
they have. For one step, that takes several times as long as a draw and an update together.

So where a table has one actor of one environment, a draw or an update only makes the new items
*pending*: they get their keys and priorities in the table (see its pending_items.py), and their
bytes stay in the actor's log. A draw that lands on one reads it from there. They are stored before
any other call, when the log is full, and before the actor could change them. Keys, priorities and
batches are the same either way, to the last bit.

Locks are taken in one order: an actor's, and then the shard's.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.steps import Extent
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.errors import ReplayError
from apex_replay_core.in_process import BatchSpec, DirectDraw, InProcessShard, PendingRows
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._local.writer import LocalWriter

# How often a reader that waits for an actor's lock checks that priority_fn has not begun.
_LOCK_WAIT_S = 0.005

# By the id of a Local's shard. A tail lasts as long as any client of that Local.
_tails: weakref.WeakValueDictionary[int, "OpenTail"] = weakref.WeakValueDictionary()
_registering = threading.RLock()


class OpenTail:
    """Owns the list of a Local's actors. Any thread may use it, while it holds no lock."""

    def __init__(self, shard: InProcessShard) -> None:
        self._shard = shard
        # By table, in the order of their first steps. Lists are replaced, so readers need no lock.
        self._actors: dict[str, list[_ActorTail]] = {}

    @classmethod
    def of(cls, shard: InProcessShard) -> "OpenTail":
        with _registering:
            return _tails.setdefault(id(shard), cls(shard))

    def add_actor(self, table: str, sender: StepSender, writer: "LocalWriter") -> None:
        with _registering:
            others = [actor for actor in self._actors.get(table, ()) if actor.sender is not sender]
            actors = [*others, _ActorTail(self._shard, table, sender, writer)]
            self._actors[table] = sorted(actors, key=lambda actor: actor.sender.turn)

    def remove_closed_actors(self, table: str) -> None:
        with _registering:
            actors = self._actors.get(table, [])
            closed = [actor for actor in actors if actor.sender.guard.is_closed]
            self._actors[table] = [actor for actor in actors if actor not in closed]
        for actor in closed:
            if not actor.sender.guard.is_forked:
                actor.writer.drop_pending()  # if its close has failed

    def store(self, table: str) -> None:
        """Stores every complete item, as far as the ratio or a queue allows."""
        self._shard.store_unstored(table)
        for actor in self._actors.get(table, ()):
            actor.store(Extent.COMPLETE)

    def store_pending(self, table: str) -> None:
        """Pending items have the next keys, so no other can be stored before them."""
        for actor in self._actors.get(table, ()):
            if actor.writer.pending_items:
                actor.sender.seal_pending_items()
                actor.writer.start()

    def snapshot(self, request: pb.SnapshotRequest) -> Iterator[pb.SnapshotResponse]:
        """Freezes the table and a copy of what its actors hold, and changes no later draw."""
        with contextlib.ExitStack() as stack:
            actors = self._actors.get(request.table, ())
            copies = [stack.enter_context(actor.sender.holding_steps()) for actor in actors]

            def freeze() -> Iterator[pb.SnapshotResponse]:
                for copy in copies:
                    request.unstored.extend(copy())
                return self._shard.snapshot(request)

            return self._shard.exclusively(freeze)

    def flush(self, table: str) -> None:
        """For a draw that would wait: also stores the items that wait for Q-values or in doubt."""
        for actor in self._actors.get(table, ()):
            actor.sender.guard.close_if_dropped()
            actor.store(Extent.FLUSH)

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        """As `InProcessShard.draw`, from all the complete items."""
        actors = self._actors.get(table, ())
        if len(actors) == 1:
            return actors[0].draw(spec)
        for actor in actors:
            actor.store(Extent.COMPLETE)
        return self._shard.draw(table, spec)

    def try_update(self, table: str, item_keys: Array, td_errors: Array) -> bool:
        """As `InProcessShard.try_set_priorities`, for stored and pending items."""
        # An item with no priority gets the table's highest, so it must come before the update.
        actors = self._actors.get(table, ())
        if not (len(actors) == 1 and actors[0].make_items_pending()):
            self._store_before_update(table)
        return self._shard.try_set_priorities(table, item_keys, td_errors)

    def update(self, table: str, item_keys: Ints, td_errors: Floats) -> None:
        if not self.try_update(table, item_keys, td_errors):
            self._store_before_update(table)
            self._shard.set_priorities(table, item_keys, td_errors)

    def _store_before_update(self, table: str) -> None:
        """The items of a priority_fn need no default priority, and an update frees no held ones."""
        for actor in self._actors.get(table, ()):
            if not (actor.sender.recipe.priority_fn or actor.writer.backlog.progress.is_held):
                actor.store(Extent.COMPLETE)


class _ActorTail:
    """One actor's complete items that are not stored yet. It changes under the actor's lock."""

    def __init__(
        self, shard: InProcessShard, table: str, sender: StepSender, writer: "LocalWriter"
    ) -> None:
        assert sender.recorder
        self.sender = sender
        self.writer = writer
        self._shard = shard
        self._table = table
        self._recorder = sender.recorder
        self._log = sender.recorder.log
        # Only one environment's items are sealed in the order in which they became complete.
        self._has_one_stream = (
            sender.recipe.autoreset.envs == 1
            and sender.recipe.priority_fn is None
            and not sender.recorder.schema.variable
        )
        self._table_has_room = False  # for pending items, after the last draw that stored some
        self._given: Floats | None = None  # their own priorities, if any may have one
        self._added_steps = 0  # the actor's steps when the table last got pending items

    def store(self, extent: Extent) -> None:
        must_seal = extent is Extent.FLUSH or self._log.may_hold_items() or self.sender.is_due
        if not must_seal and self.writer.backlog.is_empty():
            return
        if self._shard.is_mid_call():  # the shard is about to refuse this caller
            return
        try:
            self.writer.start()  # which may make room
            submitted = self.writer.backlog.submitted
            # A priority_fn may be waiting for this thread, and no item is complete before it ends.
            while must_seal and not self._recorder.is_in_priority_fn:
                if self.sender.seal_if_free(extent, _LOCK_WAIT_S):
                    break
            if self.writer.backlog.submitted != submitted:
                self.writer.start()
        except ReplayError:
            if not self.sender.guard.is_closed:  # otherwise its close() has dealt with its steps
                raise

    def make_items_pending(self) -> bool:
        """Returns False if there are complete items that have to be stored instead."""
        if self.writer.pending_items and self._added_steps == self._log.total:
            return True
        if not self._log.may_hold_items():
            return self.writer.backlog.is_empty()
        may_pend = self._table_has_room and not self._shard.is_mid_call()
        return may_pend and bool(self.sender.run_if_idle(self._add_pending))

    def draw(self, spec: BatchSpec) -> DirectDraw | None:
        _, _, _, replace, window = spec
        if self._has_one_stream and replace and not window and self._log.may_hold_items():
            may_pend = self._table_has_room and not self._shard.is_mid_call()
            if may_pend and (drawn := self.sender.run_if_idle(self._draw, spec)):
                return drawn
            self.store(Extent.COMPLETE)
            drawn = self._shard.draw(self._table, spec)
            if not self.writer.pending_items:
                self._table_has_room = self._shard.add_pending(self._table, 0, None)
            return drawn
        self.store(Extent.COMPLETE)
        return self._shard.draw(self._table, spec)

    def _add_pending(self) -> bool:
        writer = self.writer
        if not self._count():
            return False
        is_added = self._shard.add_pending(self._table, writer.pending_items, self._given)
        if self.sender.guard.is_closed:
            self._undo_after_close()
        elif is_added:
            self._added_steps = writer.pending_steps
        return is_added

    def _draw(self, spec: BatchSpec) -> DirectDraw | None:
        """Returns None if the complete items have to be stored first."""
        writer = self.writer
        drawn = None
        try:
            if self._count():
                count = writer.pending_items
                if found := self._shard.draw_with_pending(self._table, spec, count, self._given):
                    self._added_steps = writer.pending_steps
                    drawn, landed = found
                    if landed:
                        drawn = self._filled_in(drawn, landed)
        except Exception:  # after a close(), the log that was being read is empty
            if not self.sender.guard.is_closed:
                raise
        if self.sender.guard.is_closed:
            self._undo_after_close()
            return None
        return drawn

    def _undo_after_close(self) -> None:
        """A signal handler's close() has come in between, and has stored these same items."""
        self._shard.drop_pending(self._table)

    def _filled_in(self, drawn: DirectDraw, landed: PendingRows) -> DirectDraw:
        rows, positions = landed
        item_keys, values, groups, schema, step_keys = drawn
        pending = _RowsOfBatch(rows, self._recorder.complete_items(positions))
        return item_keys, values, [*groups, pending], schema, step_keys

    def _count(self) -> bool:
        """Makes every complete item a pending one of the writer, or else returns False.

        The table is told next. If it refuses them, the caller stores them at once.
        """
        writer = self.writer
        steps = self._log.total  # the actor's thread may be adding more
        if not writer.backlog.is_empty():
            return False
        if not writer.pending_items:
            # Doubt begins only in a step before which the pending items are stored.
            if self._recorder.is_in_doubt() or self._recorder is not self.sender.recorder:
                return False
        elif steps == self._added_steps:
            return True
        self._given = None
        if (count := self._log.count_plain_items(steps)) is None:
            self.sender.guard.permit.withdraw()
            steps = self._log.total
            self._given = self._recorder.complete_priorities()
            count = len(self._given)
        writer.pending_items = count
        writer.pending_steps = steps
        return True


class _RowsOfBatch(NamedTuple):
    """Pending items, as StoredItems that replace some rows of a batch."""

    rows: Ints
    fields: list[Array]

    def decode(self, columns: Sequence[Array]) -> None:
        for column, values in zip(columns, self.fields, strict=True):
            column[self.rows] = values

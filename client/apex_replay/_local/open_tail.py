"""Lets every call to a Local see its actors' items as soon as they are complete.

The plain way is `store`: before a call looks at a table, that table's actors seal and append what
they have. For a few steps, that takes several times as long as a draw and an update together.

So where a table has one actor, a draw or an update puts that seal off, and only makes the new items
*pending*: they get their keys and priorities in the table (see its pending_items.py), and their
bytes stay in the actor's log. A draw that lands on one reads it from there. They are stored before
any other call, when the log is full, and before the actor could change them. Keys, priorities and
batches are the same either way, to the last bit.

Locks are taken in one order: an actor's, and then the shard's.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.steps import Extent
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.encoder import Column, arrays_of, rows_of
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import ReplayError
from apex_replay_core.in_process import BatchSpec, DirectDraw, InProcessShard, RowHolder
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._local.writer import LocalWriter

# How often a reader that waits for an actor's lock checks that priority_fn has not begun.
_LOCK_WAIT_S = 0.005
# To count more steps than this one by one would save little beside their seal.
_MOST_COUNTED_STEPS = 128
# The items of several environments alternate, so the store must find their block small enough to
# merge and sort.
_MOST_ALTERNATING_BYTES = 8 << 20
# It is quicker to copy so many bytes of items once, than to pick a few out of the log each time.
_MOST_COPIED_BYTES = 1 << 17
# After each draw in a row that had to store the items, so many more draws store them untried.
_MOST_UNTRIED_DRAWS = 32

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

    def hold_rows(self, table: str, schema: Schema, holder: RowHolder) -> None:
        """Only in a table with no actors, whose steps would have to come between the rows."""
        if not self._actors.get(table):
            self._shard.hold_rows(table, schema, holder)

    def remove_closed_actors(self, table: str) -> None:
        closed = [actor for actor in self._actors.get(table, ()) if actor.sender.guard.is_closed]
        for actor in closed:  # first, or another actor could take its pending items for its own
            if not actor.sender.guard.is_forked:
                actor.writer.drop_pending()  # if its close has failed
        with _registering:
            actors = self._actors.get(table, [])
            self._actors[table] = [actor for actor in actors if actor not in closed]

    def store(self, table: str) -> None:
        """Stores every complete item, as far as the ratio or a queue allows."""
        self._shard.store_unstored(table)
        for actor in self._actors.get(table, ()):
            actor.store(Extent.COMPLETE)

    def store_pending(self, table: str) -> None:
        """Pending items have the next keys, so no other can be stored before them."""
        for actor in self._actors.get(table, ()):
            actor.store_pending()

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
    """The PendingSource of one actor. It changes under the actor's lock.

    The shard counts and reads the items within its own call. A close() that interrupts a call is
    postponed, so none can store them in between.
    """

    def __init__(
        self, shard: InProcessShard, table: str, sender: StepSender, writer: "LocalWriter"
    ) -> None:
        assert sender.recorder
        self.sender = sender
        self.writer = writer
        self.priorities: Floats | None = None
        self._shard = shard
        self._table = table
        self._recorder = sender.recorder
        self._log = sender.recorder.log
        self._envs = sender.recipe.autoreset.envs
        schema = sender.recorder.schema
        self._may_be_pending = sender.recipe.priority_fn is None and not schema.variable
        self._steps_in_table = -1  # the actor's steps when the table last took its pending items
        self._refusals = 0  # of draws with pending items, in a row
        self._untried_draws = 0
        self._columns: tuple[int, list[Column]] = (0, [])  # of so many of the first pending items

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
            # Unless the table holds it back, another thread may have sealed and not yet started.
            if self.writer.backlog.submitted != submitted or not self._is_held_back():
                self.writer.start()
        except ReplayError:
            if not self.sender.guard.is_closed:  # otherwise its close() has dealt with its steps
                raise

    def store_pending(self) -> None:
        if self.writer.pending_items and not self._shard.is_mid_call():
            self.sender.seal_pending_items()
            self.writer.start()

    def make_items_pending(self) -> bool:
        """Returns False if there are complete items that have to be stored instead."""
        writer = self.writer
        if writer.pending_items and self._steps_in_table == self._log.total:
            return True
        if not self._log.may_hold_items():
            return writer.backlog.is_empty() and not self.sender.is_due
        if not self._may_be_pending or self._untried_draws or self._shard.is_mid_call():
            return False
        return bool(self.sender.run_if_idle(self._add_pending))

    def draw(self, spec: BatchSpec) -> DirectDraw | None:
        if self._log.may_hold_items():
            if self._untried_draws:
                self._untried_draws -= 1
            elif self._may_be_pending and not self._shard.is_mid_call():
                if drawn := self.sender.run_if_idle(self._draw_with_pending, spec):
                    return drawn
                self._untried_draws = min(self._refusals, _MOST_UNTRIED_DRAWS)
                self._refusals += 1
        self.store(Extent.COMPLETE)
        return self._shard.draw(self._table, spec)

    def _add_pending(self) -> bool:
        if is_added := self._shard.add_pending(self._table, self):
            self._steps_in_table = self.writer.pending_steps
        return is_added

    def _draw_with_pending(self, spec: BatchSpec) -> DirectDraw | None:
        if drawn := self._shard.draw_with_pending(self._table, spec, self):
            self._steps_in_table = self.writer.pending_steps
            self._refusals = 0
        return drawn

    def _is_held_back(self) -> bool:
        progress = self.writer.backlog.progress
        return progress.is_held or bool(progress.disk_problem)

    # The shard's calls

    def make_pending(self, most: int) -> int | None:
        writer = self.writer
        log = self._log
        steps = log.total  # the actor's thread may be adding more
        if self.sender.guard.is_closing or not writer.backlog.is_empty():
            return None
        if not (writer.pending_items or self._may_begin()):
            return None
        rows = log.rows_after(steps)
        if self._envs > 1 and not self._can_count_many(steps, most):
            return None
        priorities = None
        if (count := log.count_plain_items(rows)) is None:
            if self._envs > 1:
                return None
            if writer.pending_items and steps == writer.pending_steps:
                count = writer.pending_items
                priorities = self.priorities
            else:
                self.sender.guard.permit.withdraw()
                steps = log.total
                columns, priorities = self._recorder.complete_items()
                count = len(priorities)
                self._columns = (count, columns)
        if count > most:
            return None
        if self._envs > 1 and rows not in log.reads[-1:]:
            log.reads.append(rows)
        self.priorities = priorities
        writer.pending_items = count
        writer.pending_steps = steps
        return count

    def fields(self, positions: Ints | slice) -> list[Array]:
        count, columns = self._columns
        stop = positions.stop if isinstance(positions, slice) else max(positions.tolist()) + 1
        if stop > count:
            count = self.writer.pending_items  # later items may yet change places
            columns, _ = self._recorder.complete_items()
            if count * self._recorder.schema.item_bytes <= _MOST_COPIED_BYTES:
                columns = [arrays_of(column) for column in columns]
            self._columns = (count, columns)
        return [arrays_of(rows_of(column, positions)) for column in columns]

    def _may_begin(self) -> bool:
        """For the first pending items since a seal.

        Doubt begins, and an episode is cut, only after the pending items have been stored.
        """
        recorder = self._recorder
        self._columns = (0, [])
        self._steps_in_table = -1
        if recorder is not self.sender.recorder or recorder.is_in_doubt():
            return False
        return self._log.has_only_fresh_items()

    def _can_count_many(self, steps: int, most: int) -> bool:
        """For several environments, each of which must have given a row to every `add`."""
        log = self._log
        fresh = steps - log.sealed_steps
        return (
            fresh == log.longest * self._envs
            and steps - max(self.writer.pending_steps, log.sealed_steps) <= _MOST_COUNTED_STEPS
            and fresh <= min(most, _MOST_ALTERNATING_BYTES // self._recorder.schema.item_bytes)
        )

"""Lets every call to a Local see its actors' items as soon as they are complete.

The plain way is `store`: before a call looks at a table, that table's actors seal and append what
they have. For one step, that takes several times as long as a draw and an update together.

So where a table has one actor of one environment, a draw only gives the new items their priorities,
and the table draws as if it held these *pending* items. They are stored when a draw lands on one,
before any other call, and before the actor could change them. Keys, priorities and batches are the
same either way, to the last bit.

Locks are taken in one order: an actor's, and then the shard's.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.steps import Extent
from apex_replay_core import keys
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec.blocks import byte_columns
from apex_replay_core.codec.schema import Schema
from apex_replay_core.in_process import BatchSpec, DirectDraw, InProcessShard, StoredItems

PendingRows = tuple[Ints, Ints]  # TEMP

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
            self._actors[table] = [*others, _ActorTail(self._shard, table, sender, writer)]

    def remove_closed_actors(self, table: str) -> None:
        with _registering:
            actors = self._actors.get(table, ())
            self._actors[table] = [actor for actor in actors if not actor.sender.guard.is_closed]

    def store(self, table: str) -> None:
        """Stores every complete item, as far as the ratio or a queue allows."""
        for actor in self._actors.get(table, ()):
            actor.store(Extent.COMPLETE)

    def flush(self, table: str) -> None:
        """For a draw that would wait: also stores the items that wait for Q-values or in doubt."""
        for actor in self._actors.get(table, ()):
            actor.sender.guard.close_if_dropped()
            actor.store(Extent.FLUSH)

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        """As `InProcessShard.draw`, from all the complete items."""
        actors = self._actors.get(table, ())
        if len(actors) == 1 and (drawn := actors[0].draw_with_pending(spec)):
            return drawn
        for actor in actors:
            actor.store(Extent.COMPLETE)
        return self._shard.draw(table, spec)

    def before_update(self, table: str) -> None:
        """An item with no priority gets the table's highest, which an update may change."""
        actors = self._actors.get(table, ())
        if len(actors) == 1 and actors[0].make_items_pending():
            return
        for actor in actors:
            if actor.sender.recipe.priority_fn is None:
                actor.store(Extent.COMPLETE)


class _ActorTail:
    """One actor's complete items that are not stored yet. It changes under the actor's lock."""

    def __init__(
        self, shard: InProcessShard, table: str, sender: StepSender, writer: "LocalWriter"
    ) -> None:
        assert sender.recorder
        self.sender = sender
        self._shard = shard
        self._table = table
        self._writer = writer
        self._recorder = sender.recorder
        self._log = sender.recorder.log
        # One environment's items are sealed in the order in which they became complete.
        self._may_pend = (
            hasattr(shard, "draw_with_pending")
            and sender.recipe.autoreset.envs == 1
            and sender.recipe.priority_fn is None
        )
        self._counted_steps = 0  # the log's total when items last became pending

    def store(self, extent: Extent) -> None:
        must_seal = extent is Extent.FLUSH or self._log.may_hold_items() or self.sender.is_due
        if not must_seal and self._writer.backlog.is_empty():
            return
        if self._shard.is_mid_call():  # the shard is about to refuse this caller
            return
        self._writer.start()  # which may make room
        # A priority_fn may be waiting for this thread, and its items are not complete before it is.
        while must_seal and not self._recorder.is_in_priority_fn:
            if self.sender.seal_if_free(extent, _LOCK_WAIT_S):
                break
        self._writer.start()

    def make_items_pending(self) -> bool:
        """Returns False if the complete items have to be stored instead."""
        if self._writer.pending_priorities and self._counted_steps == self._log.total:
            return True
        return self._may_have_pending() and bool(self.sender.run_if_idle(self._count_new_items))

    def draw_with_pending(self, spec: BatchSpec) -> DirectDraw | None:
        """Returns None if the complete items have to be stored first."""
        return self.sender.run_if_idle(self._draw, spec) if self._may_have_pending() else None

    def _may_have_pending(self) -> bool:
        return self._may_pend and self._log.may_hold_items() and not self._shard.is_mid_call()

    def _count_new_items(self) -> bool:
        recorder = self._recorder
        known = len(self._writer.pending_priorities)
        steps = self._log.total  # first, since the actor's thread may be adding more
        if not self._writer.backlog.is_empty() or recorder is not self.sender.recorder:
            return False
        if known and steps == self._counted_steps:
            return True
        if recorder.is_in_doubt() or (default := self._writer.default_priority()) is None:
            return False
        if (count := self._log.count_plain_items()) is not None:
            self._writer.pending_priorities += [default] * (count - known)
        else:
            self.sender.guard.permit.withdraw()
            self._writer.add_pending(recorder.complete_priorities(known), default)
        self._counted_steps = steps
        return True

    def _draw(self, spec: BatchSpec) -> DirectDraw | None:
        if not self._count_new_items():
            return None
        pending = np.array(self._writer.pending_priorities)
        found = self._shard.draw_with_pending(self._table, spec, pending)
        # A signal handler's close() has stored the items, perhaps before the draw counted them.
        if not found or self.sender.guard.is_closed:
            return None
        drawn, landed = found
        if landed is None:
            return drawn
        return self._shard.exclusively(lambda: self._store_drawn(drawn, landed))

    def _store_drawn(self, drawn: DirectDraw, landed: PendingRows) -> DirectDraw | None:
        """Stores the pending items, and gives the batch's rows for them their keys and bytes."""
        if not self._writer.pending_priorities:  # the actor has just closed
            return None
        self.sender.seal_now(Extent.COMPLETE)
        blocks = self._writer.store_waiting()
        if not (blocks and all(block.first_key for block in blocks)):
            return None
        item_keys, values, groups, schema, step_keys = drawn
        rows, positions = landed
        item_keys[rows] = new_keys = blocks[0].first_key + keys.STEP * positions
        new = _ItemsInRows(self._shard.locate(self._table, new_keys), rows, schema)
        return item_keys, values, [*groups, new], schema, step_keys


class _ItemsInRows(NamedTuple):
    """StoredItems that replace some rows of a batch."""

    groups: Sequence[StoredItems]
    rows: Ints
    schema: Schema

    def decode(self, columns: Sequence[Array]) -> None:
        own = byte_columns(self.schema, len(self.rows))
        for group in self.groups:
            group.decode(own)
        for column, values in zip(columns, own, strict=True):
            column.reshape(len(column), -1).view(np.uint8)[self.rows] = values

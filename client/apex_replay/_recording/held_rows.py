"""Makes a small insert into a Local a copy, by holding its rows raw and storing many together.

To encode and store one row takes about as long as a hundred. So the table promises a Client the
next keys, and room for some rows (`RowRoom`). An insert that fits is checked whole, copied and
given its keys. The table then sees the rows at its very next call: a plain draw or update makes
them pending items, as it does an actor's, and any other call first seals and stores them.

The table makes that promise only where rows have the same effect together as one by one. So keys,
priorities and seeded batches are those of the general way, to the last bit. That way takes every
insert that this one declines, and alone raises errors.

An insert takes no lock. It writes to free rows, and then adds them to the count if no call has
sealed the others meanwhile. So Ctrl-C leaves all of its rows in the table, or none.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from apex_replay._recording.open_episodes import Placed, SourcedSteps
from apex_replay._values.convert import finite_column
from apex_replay._values.episode_names import episode_ends, last_rows, names_in, names_in_order
from apex_replay._values.known_rows import KnownRows, row_count
from apex_replay_core import keys
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.encoder import Column, Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import RowRoom, SealedRows

if TYPE_CHECKING:
    from apex_replay._backend import Backend

# These bound the memory of the rows, and the time that the call which stores them takes.
_MOST_BYTES = 16 << 20
_MOST_ROWS = 2048
# An insert of more than this part of them would gain little from the others, and lose by its copy.
_CALLS_IN_ROOM = 4
# Rows that are stored together get one time of insertion, so they are at most this far apart.
_MOST_SPREAD_S = 2.0


class HeldRows:
    """A RowHolder, which owns the rows of one schema that its table has yet to store.

    Any thread may add rows, but only one at a time does: the others are declined. The table's calls
    come from any thread too, under the shard's lock.
    """

    def __init__(
        self, schema: Schema, backend: "Backend", place: Callable[[SourcedSteps], Placed]
    ) -> None:
        self.schema = schema
        self.priorities: Floats | None = None  # as in PendingSource
        self._backend = backend
        self._place = place
        self._known = KnownRows(schema, backend.guard.warn)
        self._most_rows = min(_MOST_BYTES // schema.item_bytes, _MOST_ROWS)
        self._is_adding = False
        self._room: RowRoom | None = None  # the last one
        self._encoder: Encoder | None = None  # for its stored_schema
        self._free_until = 0  # the rows that the room takes, or 0 once they are sealed
        self._count = 0
        self._sealed: SealedRows | None = None
        self._have_priorities = False  # all of the rows, or else none
        self._first_at = self._last_at = 0.0
        # These have a value for each row, and mean nothing from `_count` on.
        self._keys: Ints = np.zeros(0, np.int64)
        self._columns: list[Array] = []
        self._given_priorities = np.zeros(self._most_rows)
        self._are_last = np.zeros(self._most_rows, np.bool_)
        self._names: list[Hashable] = []

    @classmethod
    def of(
        cls, schema: Schema, backend: "Backend", place: Callable[[SourcedSteps], Placed]
    ) -> Self | None:
        """None for variable fields, whose size no room could be promised for."""
        return None if schema.variable else cls(schema, backend, place)

    def add(self, data: Any, priorities: Any, episode: Any, last: Any) -> Ints | None:
        """The keys, for the arguments of `Client.insert`; or None, if it has taken no row."""
        # Python switches threads and runs signal handlers only at a call or a loop.
        if self._is_adding:
            return None
        try:
            self._is_adding = True
            return self._add(data, priorities, episode, last)
        except InvalidInput as error:
            if error.__cause__:  # perhaps from a signal handler, so it would not be raised again
                raise
            return None  # the general way says what is wrong
        finally:
            self._is_adding = False

    def _add(self, data: Any, priorities: Any, episode: Any, last: Any) -> Ints | None:
        if (episode is not None) != self.schema.has_episodes:
            return None
        if (leaves := self._known.leaves(data)) is None:
            return None
        rows = row_count(leaves[0])
        now = time.monotonic()
        have_priorities = priorities is not None
        # With both kinds, a row's default priority would depend on the rows before it.
        is_like_others = have_priorities == self._have_priorities
        is_recent = now - self._first_at < _MOST_SPREAD_S
        fits = 0 < rows <= self._free_until - self._count and is_like_others and is_recent
        if not (fits or self._make_room(rows, have_priorities, now)):
            return None
        if (arrays := self._known.arrays(leaves, rows)) is None:
            return None
        start = self._count
        stop = start + rows
        own = slice(start, stop)
        if have_priorities:
            given = finite_column("priorities", priorities, rows, broadcast=True)
            self._given_priorities[own] = given
        if episode is None:
            if last is not False:
                return None
        elif (names := names_in_order(episode, rows)) is None:
            return None
        else:
            self._names[start:] = names
            self._are_last[own] = last is not False and last_rows(last, names_in(names, rows)[1])
        for column, array in zip(self._columns, arrays):  # noqa: B905, as `strict` shows here
            column[own] = array
        found = self._keys[own].copy()
        # There is no call from here to the caller, so nothing can come between these lines.
        if stop > self._free_until:
            return None
        self._count = stop
        self._last_at = now
        return found

    def _make_room(self, rows: int, have_priorities: bool, now: float) -> bool:
        """Has the rows stored, and asks for another room. Returns whether that takes so many."""
        if not 0 < rows <= self._most_rows // _CALLS_IN_ROOM:
            return False
        self._backend.store_rows()
        self._have_priorities = have_priorities
        self._first_at = now
        self._backend.hold_rows(self.schema, self)
        return rows <= self._free_until - self._count

    # The table's calls

    def open(self, room: RowRoom) -> None:
        if not self._columns:
            fields = self.schema.fields
            self._columns = [np.empty((self._most_rows, *f.shape), f.dtype) for f in fields]
        if not (self._encoder and self._encoder.schema is room.stored_schema):
            self._encoder = Encoder(room.stored_schema)
        rows = min(room.rows, self._most_rows)
        self._keys = np.arange(room.first_key, room.first_key + keys.STEP * rows, keys.STEP)
        self._room = room
        self._count = 0
        self._sealed = None
        self._free_until = rows

    def seal(self) -> SealedRows | None:
        self._free_until = 0
        if self._count and self._sealed is None:
            self._sealed = self._encode(self._count)
        return self._sealed

    def make_pending(self, most: int) -> int | None:
        count = self._count
        if count > most or not self._free_until:
            return None
        self.priorities = self._given_priorities[:count] if self._have_priorities else None
        return count

    def fields(self, positions: Ints | slice) -> list[Array]:
        """Copies, since a batch is put together after the lock, when rows may be reused."""
        return [column[positions].copy() for column in self._columns]

    def store_pending(self) -> None:
        self._backend.store_rows()

    def _encode(self, count: int) -> SealedRows:
        room = self._room
        assert room is not None
        arrays = [column[:count] for column in self._columns]
        stored = arrays.copy()
        for field in room.writable:
            stored[field] = np.zeros((count, *room.stored_schema.fields[field].shape), np.uint8)
        order = None
        if self.schema.has_episodes:
            ends = episode_ends(self.schema, arrays) | self._are_last[:count]
            block, order = self._block_of_steps(stored, ends)
        else:
            block = self._block(stored)
        priorities = np.full(count, np.nan)
        if self._have_priorities:
            priorities = self._given_priorities[:count]
        writable = {field: arrays[field] for field in room.writable}
        waited_s = time.monotonic() - (self._first_at + self._last_at) / 2
        return SealedRows(room.first_key, block, writable, order, priorities, waited_s)

    def _block(self, arrays: Sequence[Array]) -> Block:
        assert self._encoder is not None
        return self._encoder.block(list[Column](arrays), len(arrays[0]))

    def _block_of_steps(self, arrays: list[Array], ends: Bools) -> tuple[Block, Ints | None]:
        """Frames and runs go stream by stream, but the records must be in the order of keys."""
        count = len(ends)
        known: dict[Hashable, int] = {}
        sources = np.array([known.setdefault(name, len(known)) for name in self._names[:count]])
        order = None
        if len(known) > 1 and (sources[1:] < sources[:-1]).any():
            order = sources.argsort(kind="stable")
            sources = sources[order]
            ends = ends[order]
            block = self._block([array.take(order, axis=0) for array in arrays])
            records = np.frombuffer(block.records, np.uint8).reshape(count, -1)
            block = block._replace(records=records.take(order.argsort(), axis=0).tobytes())
        else:
            block = self._block(arrays)
        placed = self._place(SourcedSteps(list(known), sources, ends))
        return block._replace(runs=placed.runs.tobytes()), order

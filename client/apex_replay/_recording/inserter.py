"""Sends any data as blocks and waits for their keys, for `Client.insert`."""

import functools
import threading
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._recording.backlog import PendingBlock
from apex_replay._recording.block_parts import Part, episode_blocks, item_blocks
from apex_replay._recording.held_rows import HeldRows
from apex_replay._recording.open_episodes import OpenEpisodes, Placed, SourcedSteps
from apex_replay._values import nests
from apex_replay._values.convert import finite_column, shown, to_array
from apex_replay._values.episode_names import episode_ends, last_rows, names_in
from apex_replay._values.hidden_fields import check_not_hidden
from apex_replay._values.variable import check_typed
from apex_replay_core import keys
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec import values
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.nest import Nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

if TYPE_CHECKING:
    from apex_replay._backend import Backend

_MAX_ROUNDS = 64  # in a page of an export
# Steps up to this size gain little from their neighbours in a block. Larger ones need long runs.
_SMALL_ITEM_BYTES = 256
_LONG_RUN = 32
# To make a schema would take a tenth of a small insert's time.
_schema_of = functools.lru_cache(maxsize=16)(Schema)


class Inserter:
    """Owns a Client's Writer, its last Encoder and its open episodes. Any thread may insert.

    They use the episodes under `_placing`, which is never held to wait.
    """

    def __init__(self, backend: "Backend", keeps_ratio: bool = True) -> None:
        self._backend = backend
        self._view = backend.view
        self._writer = backend.new_writer(None)
        self._writer.backlog.keeps_ratio = keeps_ratio
        self._encoder: Encoder | None = None
        self._episodes = OpenEpisodes(backend.view)
        self._placing = threading.RLock()
        # No method, since the HeldRows would then keep this alive in a cycle.
        self._place = functools.partial(_place, self._episodes, self._placing)
        self._held: HeldRows | None = None  # for rows like those of the last insert

    def insert(
        self,
        data: Mapping[str, Any],
        priorities: Any,
        are_final: bool,
        deadline: Deadline,
        episode: Any = None,
        positions: Ints | None = None,
        last: Any = False,
    ) -> Ints:
        """Final priorities are those that a table had, to which epsilon is not added again.

        With `positions`, a row follows the last of its episode only if its position is the next.
        `last` is as for `Client.insert`.
        """
        held = self._held
        is_users = positions is None and not are_final
        if held and is_users and (found := held.add(data, priorities, episode, last)) is not None:
            return found
        nest, arrays = nests.flatten_items(data)
        schema = _schema_of(nest, episode is not None)
        items = len(arrays[0]) if arrays else 0
        given = np.full(items, np.nan)
        if priorities is not None:
            given = finite_column("priorities", priorities, items, broadcast=True)
        steps = None
        if episode is not None:
            names, sources = names_in(episode, items)
            ends = episode_ends(schema, arrays)
            if last is not False:
                ends |= last_rows(last, sources)
            steps = SourcedSteps(names, sources, ends, positions)
        elif last is not False and to_array("last", last).any():
            raise InvalidInput(
                f"last is {shown(last)}, but the rows are in no episode; name theirs with episode="
            )
        if not items:
            return np.empty(0, np.int64)
        encoder, arrays = self._fit(schema, nest, arrays, priorities is None, deadline)
        if self._view.schema is None and not are_final:  # an export may be of an older table
            check_not_hidden(nest.names)
        if steps is None:
            parts = self._items(encoder, arrays)
            return self._send(encoder.schema, parts, given, are_final, deadline)
        return self._send_steps(encoder, arrays, steps, given, are_final, deadline)

    def state(self) -> dict[str, Any]:
        """The open episodes, as plain values."""
        self._backend.store_rows()
        with self._placing:
            return self._episodes.state()

    def load(self, state: Any) -> None:
        """Replaces the open episodes. For a damaged state, it raises and changes nothing."""
        self._backend.store_rows()
        with self._placing:
            self._episodes.load(state)

    def _send_steps(
        self,
        encoder: Encoder,
        arrays: list[Array],
        steps: SourcedSteps,
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        self._backend.store_rows()  # which get their places in their episodes first
        with self._placing:
            were_open = self._episodes.open_among(steps.names)
        try:
            parts = self._steps(encoder, arrays, steps)
            return self._send(encoder.schema, parts, priorities, are_final, deadline)
        except BaseException:
            with self._placing:
                self._episodes.note_failure(steps, were_open)
            raise

    def _fit(
        self, schema: Schema, nest: Nest, arrays: list[Array], needs_stats: bool, deadline: Deadline
    ) -> tuple[Encoder, list[Array]]:
        """Casts the arrays to the table's schema, if it has one."""
        self._backend.find(deadline)
        live = self._view.live()
        known = self._view.schema
        # The id leaves out the names in tuples, so the table is asked for those.
        is_known = known and known.id == schema.id and not schema.has_tuple_names
        if not is_known or not live or (needs_stats and len(live) > 1):
            self._backend.describe_live(deadline)
            table = self._view.schema or schema
            table.check_same_kind(schema)
            schema = table
            warn = self._backend.guard.warn
            arrays = nests.conform(nest, arrays, schema.nest, (), "the table", warn)
        if schema.variable:
            _check_item_bytes(schema, arrays)
        encoder = self._encoder
        if encoder is None or (encoder.schema.id, encoder.schema.nest) != (schema.id, schema.nest):
            check_typed(schema.nest)
            encoder = self._encoder = Encoder(schema, self._view.settings.writable)
        return encoder, arrays

    def _items(self, encoder: Encoder, arrays: list[Array]) -> Iterator[Part]:
        items = len(arrays[0])
        most = self._writer.backlog.block_items(items)
        return item_blocks(encoder, arrays, items, most, len(self._view.live()))

    def _steps(self, encoder: Encoder, arrays: list[Array], steps: SourcedSteps) -> Iterator[Part]:
        """Rows of interleaved episodes are sorted, a stretch at a time, so that runs are long."""
        backlog = self._writer.backlog
        items = len(arrays[0])
        is_sorted = np.count_nonzero(np.diff(steps.sources)) < len(steps.names)
        stretch = backlog.seal_items(1 if is_sorted else len(steps.names))
        is_export = steps.positions is not None
        starts = [0]
        if is_export and not is_sorted:
            starts = _starts_of_rounds(steps.sources, encoder.schema)
        edges = [edge for part in pairwise([*starts, items]) for edge in range(*part, stretch)]
        for start, stop in pairwise([*edges, items]):
            rows = np.arange(start, stop)
            own: slice | Ints = slice(start, stop)
            if not is_sorted:
                sources = steps.sources[own]
                ranks = _first_rows(sources) if is_export else sources
                own = rows = rows[ranks.argsort(kind="stable")]
            positions = None if steps.positions is None else steps.positions[own]
            placed = self._place(
                SourcedSteps(steps.names, steps.sources[own], steps.ends[own], positions)
            )
            most = backlog.block_items(len(rows), len(rows))
            columns = [array[own] for array in arrays]
            for block, part, shard in episode_blocks(encoder, columns, placed, most):
                yield block, rows[part], shard

    def _send(
        self,
        schema: Schema,
        parts: Iterator[Part],
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        writer = self._writer
        writer.deadlock_check.note_use()
        found = np.empty(len(priorities), np.int64)
        sent: list[tuple[PendingBlock, slice | Ints]] = []
        try:
            for block, rows, shard in parts:
                writer.wait(writer.backlog.has_room, deadline)
                pending = PendingBlock(schema, block, priorities[rows], are_final, shard)
                sent.append((pending, rows))
                writer.submit(pending)
                writer.start()
            for pending, rows in sent:
                writer.wait(pending.is_settled, deadline)
                if pending.error:
                    raise pending.error
                found[rows] = pending.first_key + keys.STEP * np.arange(pending.items)
        except BaseException:
            writer.abandon(pending for pending, _ in sent)
            raise
        # Only here, so that an import's Rehearsal, which replaces this method, holds no row.
        if not (self._held and self._held.schema is schema):
            self._held = HeldRows.of(schema, self._backend, self._place)
        return found


def _place(episodes: OpenEpisodes, lock: "threading.RLock", steps: SourcedSteps) -> Placed:
    with lock:
        placed = episodes.place(steps)
        placed.remember()  # if a block is then lost, the shard sees the gap
    return placed


def _check_item_bytes(schema: Schema, arrays: list[Array]) -> None:
    cells = [arrays[field].reshape(len(arrays[0]), -1) for field in schema.variable]
    sizes = schema.item_bytes + values.cell_sizes(np.concatenate(cells, axis=1)).sum(axis=1)
    values.check_item_bytes(f"row {sizes.argmax():,}", int(sizes.max()))


def _starts_of_rounds(sources: Ints, schema: Schema) -> list[int]:
    """The rows at which to cut an export's page, from 0, to keep its steps in their order of age.

    A block holds each episode's steps side by side, so the order is exact only if a new block
    starts wherever an episode comes up again. Short blocks are slow to send and compress badly, so
    it is kept only where that is cheap.
    """
    firsts = np.flatnonzero(np.diff(sources, prepend=-1))
    is_small = schema.item_bytes <= _SMALL_ITEM_BYTES and not schema.variable
    if not is_small and len(sources) < _LONG_RUN * len(firsts):
        return [0]
    starts = [0]
    seen = set[int]()
    shortest = len(sources) // _MAX_ROUNDS
    for row, source in zip(firsts.tolist(), sources[firsts].tolist(), strict=True):
        if source in seen and row - starts[-1] >= shortest:
            starts.append(row)
            seen.clear()
        seen.add(source)
    return starts


def _first_rows(sources: Ints) -> Ints:
    """For each row, the first row of its episode."""
    _, firsts, episodes = np.unique(sources, return_index=True, return_inverse=True)
    return firsts[episodes]

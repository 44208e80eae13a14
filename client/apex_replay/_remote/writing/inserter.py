"""Sends any data as blocks and waits for their keys, for `Client.insert`."""

import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._recording.episode_blocks import episode_blocks
from apex_replay._recording.open_episodes import EpisodeRows, OpenEpisodes
from apex_replay._recording.pending_block import PendingBlock
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.deadlock_check import DeadlockCheck
from apex_replay._remote.writing import import_order
from apex_replay._remote.writing.writer import Writer
from apex_replay._values import nests
from apex_replay._values.convert import finite_column
from apex_replay._values.episode_names import episode_ends, names_in
from apex_replay._values.hidden_fields import check_not_hidden
from apex_replay._values.variable import check_typed
from apex_replay._values.warn_once import Warn
from apex_replay_core import keys
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec import values
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.nest import Nest
from apex_replay_core.codec.schema import Schema

# A block, the caller's rows that it holds, and the shard that it is for, if that matters.
_Part = tuple[Block, slice | Ints, int | None]


class Inserter:
    """Owns a Client's Writer, its last Encoder and its open episodes. Any thread may insert.

    They use the episodes under `_placing`, which is never held to wait.
    """

    def __init__(
        self,
        cluster: Cluster,
        timeout_s: float | None,
        warn: Warn,
        new_writer: Callable[..., Writer],
    ) -> None:
        self._cluster, self._warn = cluster, warn
        self._deadlock_check = DeadlockCheck(cluster, "adds")
        # Each caller reads the errors of its own blocks.
        self.writer = new_writer(cluster, timeout_s, self._deadlock_check, lambda *_: None)
        self._encoder: Encoder | None = None
        self._episodes, self._placing = OpenEpisodes(cluster), threading.RLock()

    def insert(
        self,
        data: Mapping[str, Any],
        priorities: Any,
        are_final: bool,
        deadline: Deadline,
        episode: Any = None,
        positions: Ints | None = None,
    ) -> Ints:
        """Final priorities are those that a table had, to which epsilon is not added again.

        With `positions`, a row follows the last of its episode only if its position is the next.
        """
        nest, arrays = nests.flatten_items(data)
        schema, items = Schema(nest, episode is not None), len(arrays[0]) if arrays else 0
        given = np.full(items, np.nan)
        if priorities is not None:
            given = finite_column("priorities", priorities, items, broadcast=True)
        steps = None
        if episode is not None:
            steps = EpisodeRows(*names_in(episode, items), episode_ends(schema, arrays), positions)
        if not items:
            return np.empty(0, np.int64)
        encoder, arrays = self._fit(schema, nest, arrays, priorities is None, deadline)
        if self._cluster.schema is None and not are_final:  # an export may be of an older table
            check_not_hidden(nest.names)
        parts = self._steps(encoder, arrays, steps) if steps else self._items(encoder, arrays)
        return self._send(encoder.schema, parts, given, are_final, deadline)

    def _fit(
        self, schema: Schema, nest: Nest, arrays: list[Array], needs_stats: bool, deadline: Deadline
    ) -> tuple[Encoder, list[Array]]:
        """Casts the arrays to the table's schema, if it has one."""
        links, known = self._cluster.wait_for_live(deadline), self._cluster.schema
        # The id leaves out the names in tuples, so the table is asked for those.
        is_known = known and known.id == schema.id and not schema.has_tuple_names
        if not is_known or (needs_stats and len(links) > 1):
            self._cluster.describe_live(deadline)
            (table := self._cluster.schema or schema).check_same_kind(schema)
            schema = table
            arrays = nests.conform(nest, arrays, schema.nest, (), "the table", self._warn)
        if schema.variable:
            _check_item_bytes(schema, arrays)
        encoder = self._encoder
        if encoder is None or (encoder.schema.id, encoder.schema.nest) != (schema.id, schema.nest):
            check_typed(schema.nest)
            encoder = self._encoder = Encoder(schema)
        return encoder, arrays

    def _items(self, encoder: Encoder, arrays: list[Array]) -> Iterator[_Part]:
        items, done = len(arrays[0]), 0
        most = self.writer.backlog.block_items(items)
        for block in encoder.blocks(arrays, items, most, len(self._cluster.live())):
            yield block, slice(done, done := done + block.items), None

    def _steps(self, encoder: Encoder, arrays: list[Array], steps: EpisodeRows) -> Iterator[_Part]:
        """Rows of interleaved episodes are sorted, a stretch at a time, so that runs are long."""
        backlog, items = self.writer.backlog, len(arrays[0])
        is_sorted = np.count_nonzero(np.diff(steps.sources)) < len(steps.names)
        stretch = backlog.seal_items(1 if is_sorted else len(steps.names))
        is_export = steps.positions is not None
        starts = [0]
        if is_export and not is_sorted:
            starts = import_order.starts_of_rounds(steps.sources, encoder.schema)
        edges = [edge for part in pairwise([*starts, items]) for edge in range(*part, stretch)]
        for start, stop in pairwise([*edges, items]):
            rows = np.arange(start, stop)
            own: slice | Ints = slice(start, stop)
            if not is_sorted:
                sources = steps.sources[own]
                ranks = import_order.first_rows(sources) if is_export else sources
                own = rows = rows[ranks.argsort(kind="stable")]
            positions = None if steps.positions is None else steps.positions[own]
            with self._placing:
                placed = self._episodes.place(
                    EpisodeRows(steps.names, steps.sources[own], steps.ends[own], positions)
                )
                placed.remember()  # if a block is then lost, the shard sees the gap
            most, columns = backlog.block_items(len(rows), len(rows)), [a[own] for a in arrays]
            for block, part, shard in episode_blocks(encoder, columns, placed, most):
                yield block, rows[part], shard

    def _send(
        self,
        schema: Schema,
        parts: Iterator[_Part],
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        self._deadlock_check.note_use()
        writer, found = self.writer, np.empty(len(priorities), np.int64)
        sent: list[tuple[PendingBlock, slice | Ints]] = []
        try:
            for block, rows, shard in parts:
                writer.wait(writer.backlog.has_room, deadline)
                sent.append((PendingBlock(schema, block, priorities[rows], are_final, shard), rows))
                writer.submit(sent[-1][0])
            for pending, rows in sent:
                writer.wait(pending.is_settled, deadline)
                if pending.error:
                    raise pending.error
                found[rows] = pending.first_key + keys.STEP * np.arange(pending.items)
        except BaseException:
            for pending, _ in sent:
                pending.is_abandoned = True
            writer.wake()
            raise
        return found


def _check_item_bytes(schema: Schema, arrays: list[Array]) -> None:
    cells = [arrays[field].reshape(len(arrays[0]), -1) for field in schema.variable]
    sizes = schema.item_bytes + values.cell_sizes(np.concatenate(cells, axis=1)).sum(axis=1)
    values.check_item_bytes(f"row {sizes.argmax():,}", int(sizes.max()))

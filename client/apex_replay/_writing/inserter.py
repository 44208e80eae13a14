"""Sends any data as blocks and waits for their keys, for `Client.insert`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.deadlock_check import DeadlockCheck
from apex_replay._flow.deadlines import Deadline
from apex_replay._flow.pending_block import PendingBlock
from apex_replay._inputs import nests
from apex_replay._inputs.convert import finite_column
from apex_replay._inputs.hidden_fields import warn_of_hidden_fields
from apex_replay._inputs.warn_once import Warn
from apex_replay._writing.writer import Writer
from apex_replay_proto import keys
from apex_replay_proto.arrays import Array, Floats, Ints
from apex_replay_proto.codec.encoder import Encoder
from apex_replay_proto.codec.schema import Nest, Schema


class Inserter:
    """Owns a Client's Writer and its last Encoder. Any thread may insert, with no lock here."""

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

    def insert(
        self, data: Mapping[str, Any], priorities: Any, are_final: bool, deadline: Deadline
    ) -> Ints:
        """Final priorities are those that a table had, to which epsilon is not added again."""
        nest, arrays = nests.flatten_items(data)
        schema, items = Schema(nest), len(arrays[0]) if arrays else 0
        given = np.full(items, np.nan)
        if priorities is not None:
            given = finite_column("priorities", priorities, items, broadcast=True)
        if not items:
            return np.empty(0, np.int64)
        encoder, arrays = self._fit(schema, nest, arrays, priorities is None, deadline)
        return self._send(encoder, arrays, given, are_final, deadline)

    def _fit(
        self, schema: Schema, nest: Nest, arrays: list[Array], needs_stats: bool, deadline: Deadline
    ) -> tuple[Encoder, list[Array]]:
        """Casts the arrays to the table's schema, if it has one."""
        links, known = self._cluster.wait_for_live(deadline), self._cluster.schema
        if known is None or known.id != schema.id or (needs_stats and len(links) > 1):
            self._cluster.describe_live(deadline)
            schema = self._cluster.schema or schema
            arrays = nests.conform(nest, arrays, schema.nest, (), "the table", self._warn)
        encoder = self._encoder
        if encoder is None or encoder.schema.nest != schema.nest:
            encoder = self._encoder = Encoder(schema)
            warn_of_hidden_fields(schema.nest.names, self._warn)
        return encoder, arrays

    def _send(
        self,
        encoder: Encoder,
        arrays: list[Array],
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        self._deadlock_check.note_use()
        writer, items, start = self.writer, len(priorities), 0
        most = writer.backlog.block_items(items)
        sent: list[PendingBlock] = []
        try:
            for block in encoder.blocks(arrays, items, most, len(self._cluster.live())):
                writer.wait(writer.backlog.has_room, deadline)
                own, start = priorities[start : start + block.items], start + block.items
                sent.append(PendingBlock(encoder.schema, block, own, are_final))
                writer.submit(sent[-1])
            for pending in sent:
                writer.wait(pending.is_settled, deadline)
                if pending.error:
                    raise pending.error
        except BaseException:
            for pending in sent:
                pending.is_abandoned = True
            writer.wake()
            raise
        return np.concatenate([p.first_key + keys.STEP * np.arange(p.items) for p in sent])

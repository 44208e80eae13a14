"""An import's first pass: every check of an insert, and the bytes that it needs, with none sent."""

from collections.abc import Iterator

import numpy as np

from apex_replay._backend import Backend
from apex_replay._deadlines import Deadline
from apex_replay._recording.block_parts import Part
from apex_replay._recording.inserter import Inserter
from apex_replay._transfer.room import ImportNeeds, Room
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

# Encoding cannot make fixed fields larger than this many times their size. Variable values have a
# header each, and may be cast to the table's wider dtype.
_FIXED_GROWTH = 2
_VARIABLE_GROWTH = 8


class Rehearsal(Inserter):
    """An Inserter that only counts. It owns `needs`, and one thread uses it.

    Encoding takes as long as inserting, so it encodes only if the raw items might not fit.

    Args:
        room: where the items must fit, or None if they need not.
        rows, raw_bytes: of all the files.
    """

    def __init__(self, backend: Backend, room: Room | None, rows: int, raw_bytes: int) -> None:
        super().__init__(backend, keeps_ratio=False)
        self.needs = ImportNeeds()
        self._room = room
        self._rows = rows
        self._raw_bytes = raw_bytes
        shards = len(backend.view.shards)
        self._shard_items = [0] * shards
        self._shard_bytes = [0] * shards
        self._largest_block_bytes = 0

    def _send(
        self,
        schema: Schema,
        parts: Iterator[Part],
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        if not self.needs.items:
            self._check_as_a_shard(schema)
        items = len(priorities)
        self.needs.items += items
        if self._room is not None:
            self.needs.page_bytes.append(self._page_bytes(self._room, schema, parts, items))
        return np.empty(0, np.int64)

    def _check_as_a_shard(self, schema: Schema) -> None:
        Schema.from_proto(schema.proto)
        has_terminated = any(f.path == ("terminated",) and not f.variable for f in schema.fields)
        if self._view.settings.terminal_bias and not has_terminated:
            raise InvalidInput("the table has a terminal_bias, so items need a field 'terminated'")

    def _page_bytes(
        self,
        room: Room,
        schema: Schema,
        parts: Iterator[Part],
        items: int,
    ) -> int:
        """What a page takes on all shards together, or more. It also updates `needs`."""
        most_bytes = _FIXED_GROWTH * self._rows * schema.item_bytes
        if schema.variable:
            most_bytes = _VARIABLE_GROWTH * (self._rows * schema.item_bytes + self._raw_bytes)
        # At worst, each item is a block and a run, and all go to one shard.
        if room.with_extras(most_bytes, self._rows, self._rows, self._rows) <= room.least_bytes:
            return room.with_extras(most_bytes * items // self._rows, items, 1, 0)
        page_bytes = 0
        for block, _, shard in parts:
            runs = len(blocks.runs_of(block)) if block.runs else 0
            size_bytes = room.with_extras(block.size_bytes, block.items, 1, runs)
            if shard is None:
                shard = self._shard_items.index(min(self._shard_items))
            self._shard_items[shard] += block.items
            self._shard_bytes[shard] += size_bytes
            self._largest_block_bytes = max(self._largest_block_bytes, size_bytes)
            page_bytes += size_bytes
        # The real blocks may be dealt out from another shard on, which moves up to a block.
        spare_bytes = self._largest_block_bytes if len(self._shard_bytes) > 1 else 0
        self.needs.shard_bytes = min(max(self._shard_bytes) + spare_bytes, sum(self._shard_bytes))
        return page_bytes

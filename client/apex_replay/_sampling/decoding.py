"""Decodes the items of a round's answers into the data of its batches. No I/O."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from apex_replay._sampling import batch_fields
from apex_replay._sampling.columns import Columns, Recycler, data_of
from apex_replay._sampling.episode_rows import EpisodeRows
from apex_replay._sampling.placing import Placement
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.supply import TableShards
from apex_replay._values import variable
from apex_replay._values.ragged import Ragged
from apex_replay_core import windows
from apex_replay_core.arrays import Array, Ints, check_count
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import RAGGED
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import select
from apex_replay_core.codec.values import ValueColumn
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

# A batch's `data`, `fetched` and `step_key`, as in Drawn.
BatchItems = tuple[dict[str, Any], dict[str, Any] | None, Ints | None]


class Decoder:
    """Knows which fields a round asks for, and which schemas the client had at that time."""

    def __init__(self, reader: Reader, tables: list[TableShards], spec: Spec) -> None:
        self._reader = reader
        self._tables = tables
        self._spec = spec
        self._schemas = [table.view.schema for table in tables]
        self._wanted = reader.stored_names(spec)
        self.names: batch_fields.Names | None = None  # the `fields` of the requests
        if self._wanted:
            self.names = batch_fields.to_fetch(self._wanted, spec.window, reader.schema)

    def known_id(self, table: int) -> int:
        """The id says nothing of a tuple's names, which may be others after a clear."""
        schema = self._schemas[table]
        return schema.id if schema and not schema.has_tuple_names else 0

    def decode(
        self,
        heads: Sequence[pb.SampleResponse],
        blocks: Sequence[Iterable[Block]],
        placement: Placement,
    ) -> list[BatchItems]:
        tables = self._table_schemas(heads, placement.sent)
        schema = self._batch_schema(tables)
        if isinstance(self._spec.window, windows.Episode):
            return self._episodes(schema, tables.values(), heads, blocks, placement)
        recycler = self._reader.recycler
        size = self._spec.batch_size
        sent, _, rows, total = placement
        columns = Columns(schema, sum(sent), recycler)
        for own, count, end in zip(blocks, sent, itertools.accumulate(sent), strict=True):
            columns.fill(own, count, None if rows is None else rows[end - count : end])
        self._reader.sent_item_bytes = columns.received_bytes // total
        step_keys = self._step_keys(heads, placement)
        arrays = columns.arrays
        if schema.variable and total > size:
            arrays = [_read_if_ragged(column, total, recycler) for column in arrays]
        items: list[BatchItems] = []
        for start in range(0, total, size):
            part = slice(start, start + size)
            data = data_of(schema, arrays, part, recycler)
            fetched = None
            if self._wanted and self._wanted != self.names:
                fetched = data
                wanted = select(schema, self._wanted)
                chosen = [arrays[field] for field in wanted.fields]
                data = data_of(wanted.schema, chosen, part, recycler)
            items.append((data, fetched, None if step_keys is None else step_keys[part].copy()))
        return items

    def _episodes(
        self,
        schema: Schema,
        tables: Iterable[Schema],
        heads: Sequence[pb.SampleResponse],
        blocks: Sequence[Iterable[Block]],
        placement: Placement,
    ) -> list[BatchItems]:
        _, taken, rows, total = placement
        if rows is not None:
            rows = np.where(rows < total, rows, -1)
        step_keys = [head.step_keys for head in heads]
        size = self._spec.batch_size
        padded = EpisodeRows(schema, tables, step_keys, rows, size, self._reader.recycler)
        for answer, own in enumerate(blocks):
            padded.fill(answer, own)
        self._reader.sent_item_bytes = padded.received_bytes // total
        batches = map(padded.batch, range(len(taken)))
        return [(data, None, step_key) for data, step_key in batches]

    def _step_keys(self, heads: Sequence[pb.SampleResponse], placement: Placement) -> Ints | None:
        """A row for each Sequence; or None, if the shards sent none."""
        window = self._spec.window
        if not isinstance(window, windows.Sequence) or not any(head.step_keys for head in heads):
            return None
        steps = windows.steps_read(window)
        sizes = [count * steps for count in placement.sent]
        step_keys = joined("step_keys", heads, sizes, np.int64).reshape(-1, steps)
        return step_keys if placement.rows is None else placement.in_rows(step_keys)

    def _batch_schema(self, tables: dict[str, Schema]) -> Schema:
        window = self._spec.window
        found = {}
        for name, schema in tables.items():
            whole = windows.schema_of(schema, window) if window else schema
            found[name] = select(whole, self.names).schema if self.names else whole
        if self._reader.is_mix:
            batch_fields.check_mix(found)
        return next(iter(found.values()))

    def _table_schemas(
        self, heads: Sequence[pb.SampleResponse], sent: list[int]
    ) -> dict[str, Schema]:
        """By name, for the tables that have one."""
        found = {}
        start = 0
        for index, (view, shards) in enumerate(self._tables):
            own = range(start, start + len(shards))
            start = own.stop
            drew = [heads[column] for column in own if sent[column]]
            if known := [heads[column] for column in own if heads[column].stats.schema_id]:
                found[view.table] = self._schema_of(index, drew or known[:1], known)
        return found

    def _schema_of(
        self, table: int, drew: list[pb.SampleResponse], heads: list[pb.SampleResponse]
    ) -> Schema:
        view = self._tables[table].view
        schema = self._schemas[table]
        schema_id = drew[0].stats.schema_id
        if any(head.stats.schema_id != schema_id for head in drew):
            raise InvalidInput(
                f"the shards of table {view.table!r} hold items of different schemas, as "
                "after a clear() that did not reach all of them; clear() it again"
            )
        # From the lowest shard that has the schema, whichever shards this batch is drawn from.
        lowest = next(head for head in heads if head.stats.schema_id == schema_id)
        if schema is None or (lowest.HasField("schema") and lowest.schema != schema.proto):
            schema = Schema.from_proto(lowest.schema)
        schema = schema.with_key_order(lowest.key_order)
        if schema is not self._schemas[table]:
            view.schema = schema
        return schema


class _RaggedColumn:
    """A Ragged field of all of a round's batches. A slice of its items is a view."""

    def __init__(self, whole: Ragged) -> None:
        self._values = whole.values
        self._lengths = whole.lengths.reshape(whole._shape)
        self._starts = whole._edges[:: len(whole) // len(self._lengths)].tolist()

    def __getitem__(self, items: slice) -> Ragged:
        values = self._values[self._starts[items.start] : self._starts[items.stop]]
        return Ragged._of(values, self._lengths[items])


def _read_if_ragged(column: Any, items: int, recycler: Recycler) -> Any:
    """One copy for a round is faster than one for each batch, since each empties the caches."""
    if isinstance(column, ValueColumn) and (kind := column.field.variable) and kind.kind == RAGGED:
        whole = variable.read(column, slice(items), recycler.flat)
        assert isinstance(whole, Ragged)
        return _RaggedColumn(whole)
    return column


def joined(
    name: str, heads: Sequence[pb.SampleResponse], counts: list[int], dtype: type[np.generic]
) -> Array:
    """One field of each shard's answer in turn."""
    fields = [getattr(head, name) for head in heads]
    for field, count in zip(fields, counts, strict=True):
        check_count(name, field, dtype, count)
    return np.frombuffer(b"".join(fields), dtype)

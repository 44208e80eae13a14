"""Reads a table's items by key, or the windows around them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from apex_replay._backend import Backend, GetCall
from apex_replay._deadlines import Deadline
from apex_replay._sampling.columns import Columns, Recycler, data_of
from apex_replay._sampling.episode_rows import EpisodeRows
from apex_replay._scan import check_schema
from apex_replay._table_view import Resharded
from apex_replay._values import nests
from apex_replay._values.tensors import map_leaves
from apex_replay._windows import Hindsight, Window, finish_relabelling, rows_of, window_at
from apex_replay_core import filters, limits, windows
from apex_replay_core import keys as key_rules
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import select
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import DirectGet
from apex_replay_proto.v1 import replay_pb2 as pb

# Takes the rows that one answer has, among those asked for; its first message; and its items.
_Take = Callable[[Ints, pb.GetResponse, Iterator[Block]], None]


class Got(NamedTuple):
    """The items that were found, in the order in which they were asked for."""

    keys: Ints
    priorities: Floats
    data: dict[str, Any]
    step_key: Ints | None  # for a Sequence or an Episode
    schema: Schema  # of `data`; for an Episode, of one of its rows


class _Asked(NamedTuple):
    keys: Ints
    window: windows.Window | None
    fields: tuple[str, ...]
    where: filters.Where | None
    skips_gone: bool


def get(
    backend: Backend,
    keys: Ints,
    recycler: Recycler,
    deadline: Deadline,
    window: Window | None = None,
    fields: tuple[str, ...] = (),
    where: filters.Where | None = None,
    skips_gone: bool = False,
) -> Got:
    """`fields` are checked names. GetRequest in replay.proto explains the last two arguments."""
    cut = window_at(window, None)
    # The functions of a Hindsight window need fields that may not have been asked for.
    fetched = () if isinstance(window, Hindsight) else fields
    is_direct = not isinstance(cut, windows.Episode)
    if is_direct and (found := backend.get_directly(keys, cut, where, skips_gone)):
        got = _decoded(found, fetched, recycler)
    else:
        asked = _Asked(keys, cut, fetched, where, skips_gone)
        got = _ask_shards(backend, asked, recycler, deadline)
    if not isinstance(window, Hindsight):
        return got
    finish_relabelling(window, got.data)
    if not fields:
        return got
    selection = select(got.schema, fields)
    arrays = nests.leaves(got.schema.nest, got.data)
    data = selection.schema.build([arrays[field] for field in selection.fields])
    return got._replace(data=data, schema=selection.schema)


def _decoded(found: DirectGet, fields: tuple[str, ...], recycler: Recycler) -> Got:
    keys, priorities, groups, schema, step_key = found
    if fields:
        selection = select(schema, fields)
        groups = [group.only(selection) for group in groups]
        schema = selection.schema
    columns = recycler.allocator(schema, len(keys))()
    for group in groups:
        group.decode(columns)
    return Got(keys, priorities, data_of(schema, columns, slice(None), recycler), step_key, schema)


def _ask_shards(backend: Backend, asked: _Asked, recycler: Recycler, deadline: Deadline) -> Got:
    """Goes by what is known of the table. Only if that fails does it describe the table again."""
    view = backend.view
    schema = view.schema
    shards = view.shards
    if schema and len(asked.keys):  # with no keys, no answer would show a change
        try:
            return _Reading(backend, asked, deadline, may_be_outdated=True).all(recycler)
        except _Outdated:
            backend.describe_live(deadline)
        except (InvalidInput, Resharded):
            backend.describe_live(deadline)
            if view.schema is schema and view.shards is shards:
                raise
    else:
        backend.describe_live(deadline)
    return _Reading(backend, asked, deadline, may_be_outdated=False).all(recycler)


class _Outdated(InvalidInput):
    """A shard has been cleared since it was last described."""


class _Reading:
    """Owns one call's keys, and what the shards have said of them. One thread uses it, once."""

    def __init__(
        self, backend: Backend, asked: _Asked, deadline: Deadline, may_be_outdated: bool
    ) -> None:
        keys, window, fields, where, skips_gone = asked
        view = backend.view
        key_rules.check(keys, range(view.most_shards))
        self._owners = key_rules.shards_of(keys)
        if not skips_gone and (is_gone := self._owners >= len(view.shards)).any():
            row = int(is_gone.argmax())
            raise InvalidInput(
                f"keys[{row}] is {keys[row]}, which is gone: a reshard changes all keys"
            )
        if view.schema is None:
            raise InvalidInput(f"table {view.table!r} is empty, so every key is gone")
        self._table = view.schema
        self._backend = backend
        self._shards = view.shards
        self._keys = keys
        self._deadline = deadline
        self._window = window
        self._fields = fields
        self._where = where
        self._may_be_outdated = may_be_outdated
        self._skips_gone = skips_gone
        self._is_found = np.zeros(len(keys), np.bool_)
        self._priorities = np.zeros(len(keys))

    def all(self, recycler: Recycler) -> Got:
        window = self._window
        schema = windows.schema_of(self._table, window) if window else self._table
        if self._fields:
            schema = select(schema, self._fields).schema
        read = self._episodes if isinstance(window, windows.Episode) else self._items
        return read(schema, recycler)

    def _items(self, schema: Schema, recycler: Recycler) -> Got:
        """For any window but an Episode. `schema` is that of what the shards send."""
        count = len(self._keys)
        columns = Columns(schema, count, recycler)
        step_key = None
        if isinstance(self._window, windows.Sequence):
            step_key = np.empty((count, windows.steps_read(self._window)), np.int64)

        def take(rows: Ints, head: pb.GetResponse, blocks: Iterator[Block]) -> None:
            columns.fill(blocks, len(rows), rows)
            if step_key is not None:
                steps = step_key.shape[1]
                found = from_bytes("step_keys", head.step_keys, np.int64, len(rows) * steps)
                step_key[rows] = found.reshape(-1, steps)

        self._ask(take)
        data = columns.data()
        (rows,) = self._is_found.nonzero()
        if len(rows) < count:
            data = map_leaves(lambda leaf: rows_of(leaf, rows), data)
            step_key = None if step_key is None else step_key[rows]
        return Got(self._keys[rows], self._priorities[rows], data, step_key, schema)

    def _episodes(self, schema: Schema, recycler: Recycler) -> Got:
        """No row can be decoded into its place until the longest episode is known."""
        answers: list[tuple[Ints, bytes, list[Block]]] = []

        def take(rows: Ints, head: pb.GetResponse, blocks: Iterator[Block]) -> None:
            own = [
                each._replace(records=bytes(each.records), pool=bytes(each.pool)) for each in blocks
            ]
            answers.append((rows, head.step_keys, own))

        self._ask(take)
        (found,) = self._is_found.nonzero()
        places = found.searchsorted(np.concatenate([found[:0], *(rows for rows, _, _ in answers)]))
        step_keys = [own for _, own, _ in answers]
        padded = EpisodeRows(schema, [self._table], step_keys, places, len(found), recycler)
        for index, (_, _, blocks) in enumerate(answers):
            padded.fill(index, blocks)
        return Got(self._keys[found], self._priorities[found], *padded.batch(0), schema)

    def _ask(self, take: _Take) -> None:
        window = self._window
        most = limits.REQUEST_ITEMS
        if window:
            most = min(most, max(windows.most_draws(self._table, window), 1))
        asked: list[GetCall] = []
        for shard in range(len(self._shards)):
            own_rows = np.flatnonzero(self._owners == shard)
            for start in range(0, len(own_rows), most):
                rows = own_rows[start : start + most]
                request = pb.GetRequest(
                    table=self._backend.table,
                    keys=self._keys[rows].tobytes(),
                    window=windows.to_proto(window) if window else None,
                    fields=self._fields,
                    skips_gone=self._skips_gone,
                    where=filters.to_proto(self._where),
                )
                asked.append((shard, request, functools.partial(self._decode, shard, rows, take)))
        self._backend.get_each(asked, self._deadline)

    def _decode(
        self, shard: int, rows: Ints, take: _Take, head: pb.GetResponse, blocks: Iterator[Block]
    ) -> None:
        check_schema(head, self._table)
        if self._may_be_outdated:
            known = self._shards[shard].description
            if head.key_order != known.key_order or head.schema != known.schema:
                raise _Outdated
        keys = from_bytes("keys", head.keys, np.int64)
        if self._skips_gone and len(keys) < len(rows):
            rows = rows[np.isin(self._keys[rows], keys)]
        take(rows, head, blocks)
        self._priorities[rows] = from_bytes("priorities", head.priorities, np.float64, len(rows))
        self._is_found[rows] = True

"""Pads the rows of Episode windows, which shards send back to back, into batches. No I/O.

The rows are decoded straight into their places. Each episode has a stretch of as many rows as the
longest of its batch, and one more if obs has an extra row. Only the fields that lack that row are
then copied.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from apex_replay._sampling.columns import Columns, Recycler
from apex_replay._values import variable
from apex_replay._values.ragged import Ragged
from apex_replay_core import windows
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput


class EpisodeRows:
    """Owns the arrays of some batches of episodes while one thread decodes into them."""

    def __init__(
        self,
        schema: Schema,
        tables: Iterable[Schema],
        step_keys: Sequence[bytes],
        rows: Ints | None,
        batch_size: int,
        recycler: Recycler,
    ) -> None:
        """`schema` is that of a row, and `tables` are those of the tables that the rows are from.

        `step_keys` has that field of each answer. For the episodes of each answer in turn, `rows`
        has the row among all the batches, or -1 to drop it; None keeps them in order.
        """
        table = _one_of(tables)
        self._batch_size = batch_size
        self._recycler = recycler
        self._has_extra_row = [windows.has_extra_row(table, field.path) for field in schema.fields]
        self._extra_rows = int(any(self._has_extra_row))

        answers = [from_bytes("step_keys", each, np.int64) for each in step_keys]
        keys = np.concatenate([np.zeros(0, np.int64), *answers])
        is_step = keys >= 0
        (stops,) = (~is_step).nonzero()
        lengths = np.diff(stops, prepend=-1) - 1
        rows = np.arange(len(stops)) if rows is None else rows
        if len(rows) != len(stops) or is_step[-1:].any():
            raise InvalidInput(f"step_keys has {len(stops)} episodes, but should have {len(rows)}")
        is_kept = rows >= 0
        in_rows = np.zeros(np.count_nonzero(is_kept), np.int64)
        in_rows[rows[is_kept]] = lengths[is_kept]
        self._longest = (
            in_rows.reshape(-1, batch_size).max(axis=1) if batch_size else np.zeros(1, int)
        )
        self._starts = np.append(0, (self._longest + self._extra_rows).repeat(batch_size).cumsum())

        # The place of each entry of step_keys. All that is not wanted goes to one spare place.
        spare = self._starts.item(-1)
        places = np.arange(len(keys)) + (self._starts[rows] - stops + lengths).repeat(lengths + 1)
        places[~is_kept.repeat(lengths + 1)] = spare
        if not self._extra_rows:
            places[stops] = spare
        self._keys = np.full(spare + 1, -1)
        self._keys[places] = keys
        self._places = np.split(places, np.cumsum([len(each) for each in answers[:-1]], dtype=int))
        if not windows.has_step_fields(table):  # so no item stands for an entry of -1
            self._places = [
                own[each >= 0] for own, each in zip(self._places, answers, strict=False)
            ]

        self._columns = Columns(schema, spare + 1, recycler)
        (padding,) = (self._keys < 0).nonzero()
        for field, column in zip(schema.fields, self._columns.arrays, strict=True):
            if not field.variable:  # whose values start out empty
                column[padding] = 0

    @property
    def received_bytes(self) -> int:
        return self._columns.received_bytes

    def fill(self, answer: int, blocks: Iterable[Block]) -> None:
        places = self._places[answer]
        self._columns.fill(blocks, len(places), places)

    def batch(self, index: int) -> tuple[dict[str, Any], Ints]:
        """Its data and step_key. As with `Columns.data`, the blocks must still be in memory."""
        size = self._batch_size
        length = self._longest.item(index)
        stride = length + self._extra_rows
        own = slice(self._starts.item(index * size), self._starts.item((index + 1) * size))
        schema = self._columns.schema
        arrays: list[Any] = []
        for field, column, has_extra_row in zip(
            schema.fields, self._columns.arrays, self._has_extra_row, strict=True
        ):
            values = (
                variable.read(column, own, self._recycler.flat) if field.variable else column[own]
            )
            shape = (size, stride, *field.shape)
            rows = slice(length + has_extra_row)
            if isinstance(values, Ragged):  # the rows that are cut off are empty
                arrays.append(Ragged._of(values.values, values.lengths.reshape(shape)[:, rows]))
            else:
                arrays.append(np.ascontiguousarray(values.reshape(shape)[:, rows]))
        return schema.build(arrays), self._keys[own].reshape(size, stride)[:, :length].copy()


def _one_of(tables: Iterable[Schema]) -> Schema:
    first, *others = tables
    if any(windows.has_step_fields(other) != windows.has_step_fields(first) for other in others):
        raise InvalidInput(
            "these tables' episodes cannot be mixed: only some have a next_obs, which gives obs "
            "one more row; give all of them the same fields"
        )
    return first

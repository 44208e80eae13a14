"""Makes several direct draws from a Local into one, so that they decode into the same arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core.arrays import Array
from apex_replay_core.codec.selection import Selection
from apex_replay_core.codec.values import Segment, ValueColumn
from apex_replay_core.in_process import DirectDraw, StoredItems


def can_join(one: DirectDraw, other: DirectDraw) -> bool:
    _, values, _, schema, _ = one
    _, other_values, _, other_schema, _ = other
    return values.shape == other_values.shape and schema.serialized == other_schema.serialized


def joined(draws: Sequence[DirectDraw]) -> DirectDraw:
    keys, values, groups, schemas, step_keys = zip(*draws, strict=True)
    size = len(keys[0])
    placed = [
        _PlacedItems(group, slice(batch * size, (batch + 1) * size))
        for batch, own in enumerate(groups)
        for group in own
    ]
    all_step_keys = None if step_keys[0] is None else np.concatenate(step_keys)
    return np.concatenate(keys), np.concatenate(values, axis=1), placed, schemas[0], all_step_keys


class _PlacedItems(NamedTuple):
    """StoredItems of a batch that has these rows among the joined ones."""

    items: StoredItems
    rows: slice

    def decode(self, columns: Sequence[Any]) -> None:
        rows = self.rows
        parts: list[Any] = [
            _ValueRows(column, rows) if isinstance(column, ValueColumn) else column[rows]
            for column in columns
        ]
        self.items.decode(parts)

    def only(self, selection: Selection) -> "_PlacedItems":
        return _PlacedItems(self.items.only(selection), self.rows)


class _ValueRows(NamedTuple):
    """Some rows of a ValueColumn, which cannot be sliced as an array can."""

    column: ValueColumn
    rows: slice

    def put(self, rows: slice | Array, segments: Sequence[Segment], places: Array) -> None:
        self.column.put(np.arange(self.rows.start, self.rows.stop)[rows], segments, places)

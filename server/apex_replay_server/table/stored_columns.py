"""Reads and sets the stored columns (changes.py) by name, in the one form that storage has for all.

A column's values are bytes, a row for each item; or for a variable field, a row of cells. So the
journal, snapshots and a reshard carry a column without knowing what it means. To add one, give it a
name in changes.py, and a class here.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.field_values import as_byte_rows
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_server.table import changes, writing
from apex_replay_server.table.late_ends import PLACE_LENGTH
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.store.writable import WritableFields
from apex_replay_server.table.table import Table

KEY_BYTES = 8
_USES = np.dtype(np.uint16)
_PLACE = np.dtype(np.int64)
_SCANNED_ITEMS = 1 << 17


class ColumnRows(NamedTuple):
    """Some items' values in one column."""

    column: str
    keys: Ints  # rising
    values: Array  # uint8 or object, with two axes

    def only(self, rows: slice | Array) -> "ColumnRows":
        return ColumnRows(self.column, self.keys[rows], self.values[rows])


class FrozenRows(NamedTuple):
    """Some items' values in one column, as they were at one moment."""

    column: str
    keys: Ints  # rising
    row_bytes: int  # for a variable field, a guess
    read: Callable[[slice], Array]  # any thread may call it, however much later


class _Column(Protocol):
    row_bytes: int  # for a variable field, at least the mean
    is_in_blocks: bool  # whether the blocks of `saving.stored_now` have its present values

    def frozen(self, slots: Ints) -> Callable[[slice], Array]: ...

    def set(self, slots: Ints, item_keys: Ints, values: Array) -> None:
        """Sets live items' values, and notes that in the table's Changes."""


class _Uses:
    row_bytes = _USES.itemsize
    is_in_blocks = False

    def __init__(self, parts: Parts) -> None:
        self._counts = parts.columns[changes.USES]
        self._changes = parts.changes

    def frozen(self, slots: Ints) -> Callable[[slice], Array]:
        return as_byte_rows(self._counts.get(slots).astype(_USES)).__getitem__

    def set(self, slots: Ints, item_keys: Ints, values: Array) -> None:
        self._counts.set(slots, _as_values(values, _USES, ()))
        self._changes.note(changes.USES, slots)


class _Ends:
    """Only a step whose episode was ended late has a stamp. Its value is that end's place."""

    row_bytes = PLACE_LENGTH * _PLACE.itemsize
    is_in_blocks = False

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def frozen(self, slots: Ints) -> Callable[[slice], Array]:
        parts = self._parts
        places = parts.changes.late_ends.places_of(parts.index.items_at(slots)[1])
        return as_byte_rows(places).__getitem__

    def set(self, slots: Ints, item_keys: Ints, values: Array) -> None:
        parts = self._parts
        parts.changes.late_ends.restore(item_keys, _as_values(values, _PLACE, (PLACE_LENGTH,)))
        parts.store.episodes.mark_ended(parts.index.items_at(slots)[0])
        parts.changes.note(changes.ENDS, slots)


class _WritableField:
    is_in_blocks = True

    def __init__(self, parts: Parts, writable: WritableFields, number: int) -> None:
        self._parts = parts
        self._writable = writable
        self._number = number
        self._field = writable.schema.fields[number]
        self.row_bytes = writable.schema.field_bytes[number]
        if self._field.variable:
            self.row_bytes = math.ceil(writable.size_bytes / max(len(parts.index), 1))

    def frozen(self, slots: Ints) -> Callable[[slice], Array]:
        written = self._writable.at(slots)

        def read(rows: slice) -> Array:
            values = written.rows(rows).of(self._number)
            return (
                values.reshape(len(values), -1) if values.dtype == object else as_byte_rows(values)
            )

        return read

    def set(self, slots: Ints, item_keys: Ints, values: Array) -> None:
        field = self._field
        dtype = np.dtype(object) if field.variable else field.dtype
        writing.write(
            self._parts, item_keys, {self._number: _as_values(values, dtype, field.shape)}
        )


def _as_values(rows: Array, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    is_variable = dtype.hasobject
    width = math.prod(shape) * (1 if is_variable else dtype.itemsize)
    if rows.dtype.hasobject != is_variable or rows.shape[1] != width:
        raise InvalidInput("some of its later values do not fit their column")
    return (rows if is_variable else rows.view(dtype)).reshape(len(rows), *shape)


def _columns_of(parts: Parts) -> dict[str, _Column]:
    columns: dict[str, _Column] = {}
    if changes.USES in parts.columns:
        columns[changes.USES] = _Uses(parts)
    if parts.schema and parts.schema.has_episodes:
        columns[changes.ENDS] = _Ends(parts)
    if writable := parts.store.writable:
        for number in writable.fields:
            columns[changes.field_column(number)] = _WritableField(parts, writable, number)
    return columns


def with_values(schema: Schema, block: Block, item_keys: Ints, later: list[ColumnRows]) -> Block:
    """A block of items that are in no table, after any of these values that are theirs."""
    fields = {changes.field_column(number): number for number in range(len(schema.fields))}
    columns = None
    for rows in later:
        _, targets, sources = np.intersect1d(item_keys, rows.keys, return_indices=True)
        if len(targets) and rows.column in fields:
            columns = columns or blocks.decoded_columns(schema, [block], block.items)
            column = columns[fields[rows.column]]
            column[targets] = _as_values(rows.values[sources], column.dtype, column.shape[1:])
    return blocks.plain_block(schema, columns, block.items) if columns else block


class StoredColumns:
    """One table's stored columns. It holds no state, and only the table's thread uses it."""

    def __init__(self, table: Table) -> None:
        self._parts = table._parts
        self.changes = table._parts.changes

    def changed(self) -> dict[str, _Column]:
        """The columns in which any value has ever changed."""
        if not self.changes.stamps:
            return {}
        columns = _columns_of(self._parts)
        return {name: columns[name] for name in self.changes.stamps if name in columns}

    @property
    def whole_bytes(self) -> int:
        """At least what every item's latest values would take, in the columns that have changed."""
        row_bytes = sum(KEY_BYTES + column.row_bytes for column in self.changed().values())
        return len(self._parts.index) * row_bytes

    def scan(self, key_range: range) -> Iterator[tuple[Ints, dict[str, Array]]]:
        """The keys of the live items in this range and their stamps, some at a time.

        The table may change between two of those.
        """
        index = self._parts.index
        key = key_range.start
        while self.changes.stamps and key < key_range.stop:
            numbers = index.live_from(key, _SCANNED_ITEMS)
            numbers = numbers[: numbers.searchsorted(index.numbering.first_from(key_range.stop))]
            if not len(numbers):
                return
            item_keys = index.numbering.keys(numbers)
            slots = index.slots_of(numbers)
            key = item_keys.item(-1) + 1
            yield item_keys, {name: self.changes.stamps[name].get(slots) for name in self.changed()}

    def keys_since(self, mark: int, key_range: range) -> dict[str, Ints]:
        """By column, the live keys in this range whose values have changed since the mark."""
        found = {name: [np.zeros(0, np.int64)] for name in self.changed()}
        for item_keys, stamps in self.scan(key_range):
            for name, own in stamps.items():
                found[name].append(item_keys[own >= mark])
        return {name: np.concatenate(parts) for name, parts in found.items()}

    def changed_since(self, mark: int, item_keys: Ints) -> list[FrozenRows]:
        """All that has changed of these items since the mark, as it is at this one moment."""
        slots, item_keys = self._live(item_keys)
        found = []
        for name in self.changed():
            is_changed = self.changes.stamps[name].get(slots) >= mark
            found += self.frozen(name, item_keys[is_changed])
        return found

    def frozen(self, name: str, rising_keys: Ints) -> list[FrozenRows]:
        """The values of those of these items that are live. Empty if there are none."""
        column = _columns_of(self._parts).get(name)
        slots, live_keys = self._live(rising_keys)
        if column is None or not len(slots):
            return []
        return [FrozenRows(name, live_keys, column.row_bytes, column.frozen(slots))]

    def stamp(self, name: str, live_keys: Ints, stamp: int) -> None:
        self.changes.stamp(name, self._live(live_keys)[0], stamp)

    def note_all(self, name: str) -> None:
        """Every item's value in this column must be stored again."""
        index = self._parts.index
        self.changes.note(name, index.slots_of(index.live_among(index.span)))

    def restore(self, rows: ColumnRows, stamp: int) -> None:
        """Skips items that are gone, and a column that the table lacks. Stamps must not fall."""
        column = _columns_of(self._parts).get(rows.column)
        slots, live_count = self._parts.index.live_slots(np.ascontiguousarray(rows.keys))
        if column is None or not live_count:
            return
        if live_count < len(slots):
            rows = rows.only(slots >= 0)
            slots = slots[slots >= 0]
        self.changes.clock = stamp
        column.set(slots, rows.keys, rows.values)

    def _live(self, item_keys: Ints) -> tuple[Ints, Ints]:
        slots, _ = self._parts.index.live_slots(np.ascontiguousarray(item_keys))
        return slots[slots >= 0], item_keys[slots >= 0]

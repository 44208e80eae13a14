"""The values of the fields that filters test, by slot, as the codes of apex_replay_core/filters.py.

A field's column is made at its first use, and gets new items' values only when it is next used. So
an insert does nothing for it.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.filters import Ranges, codes_of
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.slot_columns import SlotColumn

MAX_TESTED_FIELDS = 16
_SLICE_ITEMS = 1 << 15


class _Column:
    def __init__(self, parts: Parts) -> None:
        self.codes = SlotColumn(parts.index, np.int64)
        self.next_key = 0  # it has the items with lower keys


class TestedFields:
    """Owns the columns, which are also among the table's `Parts.columns`. It has no lock."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._columns: dict[int, _Column] = {}  # by field, the longest unused first

    def has(self, ranges: Ranges) -> bool:
        """Whether `fill` would make no new column."""
        return all(field in self._columns for field in self._in_blocks(ranges))

    def fill(self, ranges: Ranges) -> Iterator[Callable[[], None] | None]:
        """Reads the values that are missing, a slice at a time. The table may be used in between.

        A function that it yields reads the disk. Call that, on any thread, before going on.
        """
        columns = {field: self._used(field) for field in self._in_blocks(ranges)}
        stop_key = self._parts.index.next_key
        for field, column in columns.items():
            while column.next_key < stop_key and self._columns.get(field) is column:
                yield from self._fill_slice(field, column)
                if column.next_key < stop_key:
                    yield None

    def codes(self, ranges: Ranges, slots: Ints) -> list[Ints]:
        """An array for each condition's field. The columns must be filled."""
        writable = self._parts.store.writable
        return [
            codes_of(writable.values(field, slots))
            if writable and field in writable.fields
            else self._columns[field].codes.get(slots)
            for field, _, _ in ranges
        ]

    def match(self, ranges: Ranges, slots: Ints) -> Bools:
        return in_ranges(ranges, self.codes(ranges, slots))

    def clear(self) -> None:
        for field in list(self._columns):
            self._drop(field)
        self._parts.tested_fields = 0

    def _in_blocks(self, ranges: Ranges) -> list[int]:
        """A writable field needs no column here, since the store has its values by slot."""
        writable = self._parts.store.writable
        return [field for field, _, _ in ranges if not (writable and field in writable.fields)]

    def _used(self, field: int) -> _Column:
        column = self._columns.pop(field, None) or _Column(self._parts)
        self._parts.columns[_name_of(field)] = column.codes
        self._columns[field] = column
        if len(self._columns) > MAX_TESTED_FIELDS:
            self._drop(next(iter(self._columns)))
        self._parts.tested_fields = len(self._columns)
        return column

    def _drop(self, field: int) -> None:
        del self._columns[field]
        del self._parts.columns[_name_of(field)]

    def _fill_slice(self, field: int, column: _Column) -> Iterator[Callable[[], None]]:
        parts = self._parts
        index = parts.index
        schema = parts.schema
        assert schema is not None
        numbers = index.live_from(column.next_key, _SLICE_ITEMS)
        next_key = index.next_key
        if len(numbers) == _SLICE_ITEMS:
            next_key = index.numbering.key(numbers.item(-1)) + 1
        if len(numbers):
            slots = index.slots_of(numbers)
            items = parts.store.locate(numbers)
            if items.log:
                item_keys = index.numbering.keys(numbers)

                def read() -> None:
                    nonlocal items
                    items = items.read(any(field in layout.pooled for layout in items.layouts))

                yield read
                if self._columns.get(field) is not column:
                    return
                slots, _ = index.live_slots(item_keys)  # the table may have changed meanwhile
            is_live = slots >= 0
            column.codes.set(slots[is_live], codes_of(items.column(schema, field))[is_live])
        column.next_key = max(column.next_key, next_key)


def in_ranges(ranges: Ranges, codes: Iterable[Ints]) -> Bools:
    """Which items meet every condition. `codes` has an array for each, all of one shape."""
    first, *others = [
        (own >= low) & (own <= high) for (_, low, high), own in zip(ranges, codes, strict=True)
    ]
    for other in others:
        first &= other
    return first


def _name_of(field: int) -> str:
    return f"tested {field}"

"""Reads an export's variable fields, from their arrays of values and of lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay._transfer.files.column import Column, Cursor, flat
from apex_replay._transfer.page import PAGE_BYTES
from apex_replay._values.variable import Encoded
from apex_replay_core import limits
from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import Field
from apex_replay_core.errors import InvalidInput

_CHUNK_BYTES = 1 << 20


class Values:
    """Owns the position in the array of one field's values. One thread reads it, in order."""

    def __init__(self, field: Field, column: Column, lengths_name: str) -> None:
        self.name, self.lengths_name = column.name, lengths_name
        self._field, self._column, self._left = field, column, column.rows
        self._cursor = Cursor(column, max(_CHUNK_BYTES // column.row_bytes, 1))

    def sizes(self, lengths: Array) -> Ints:
        """The bytes of values with these lengths."""
        most = min(self._left, limits.ITEM_BYTES // self._column.row_bytes)
        if (wrong := (lengths < 0) | (lengths > most)).any():
            raise InvalidInput(
                f"{self.lengths_name!r} has the length {lengths[wrong][0]:,}, but must have 0 to "
                f"{most:,}: the elements that are left in {self.name!r}, and fit in an item"
            )
        return lengths.astype(np.int64) * self._column.row_bytes

    def read(self, lengths: Array) -> Encoded:
        assert self._field.variable
        sizes, self._left = self.sizes(lengths), self._left - int(lengths.sum())
        if self._left < 0:
            raise self._wrong_sum()
        count = int(lengths.sum())
        found = flat(self._cursor.read(count)) if count else np.empty(0, np.uint8)
        joined = np.ascontiguousarray(found, found.dtype.newbyteorder("="))
        cells = values.split(joined.view(np.uint8), sizes)
        values.check_contents(self._field, set(cells.flat))
        return Encoded(self._field.variable, cells)

    def finish(self) -> None:
        if self._left:
            raise self._wrong_sum()

    def _wrong_sum(self) -> InvalidInput:
        return InvalidInput(
            f"{self.lengths_name!r} does not add up to the {self._column.rows:,} elements of "
            f"{self.name!r}"
        )


def in_pages(readers: Sequence[Values], arrays: dict[str, Array], items: int) -> Iterator[slice]:
    """Divides some rows, whose lengths are among these arrays, by the bytes of their values."""
    sizes = np.zeros(items, np.int64)
    for reader in readers:
        sizes += reader.sizes(arrays[reader.lengths_name]).reshape(items, -1).sum(axis=1)
    values.check_item_bytes("a row", int(sizes.max()))
    starts = np.unique(sizes.cumsum() // PAGE_BYTES, return_index=True)[1].tolist()
    return map(slice, starts, [*starts[1:], items])

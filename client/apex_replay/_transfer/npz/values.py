"""Reads a file's variable fields: an export's values and lengths, or any array of strings."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay._inputs import variable
from apex_replay._inputs.variable import Encoded
from apex_replay._transfer.npz.column import Column
from apex_replay._transfer.npz.page import PAGE_BYTES
from apex_replay_proto import limits
from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.codec import values
from apex_replay_proto.codec.nest import Field
from apex_replay_proto.errors import InvalidInput


class Values:
    """Owns the position in the array of one field's values. One thread reads it, in order."""

    def __init__(self, field: Field, column: Column, lengths_name: str) -> None:
        if column.is_scalar or column.is_fortran:
            raise InvalidInput(f"{column.name!r} must have a row for each element, in C order")
        self.name, self.lengths_name = column.name, lengths_name
        self._field, self._column, self._left = field, column, column.rows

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
        found = self._column.read(int(lengths.sum()))
        joined = np.ascontiguousarray(found, found.dtype.newbyteorder("=")).reshape(-1)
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


def as_text(name: str, strings: Array) -> Encoded | None:
    """For an array of NumPy's strings."""
    strings = np.ascontiguousarray(strings, strings.dtype.newbyteorder("="))
    if strings.dtype.kind == "U" and (strings.view(np.uint32) > sys.maxunicode).any():
        raise InvalidInput(f"{name!r} has a character that is not one of Unicode's")
    return variable.encode(name, strings, has_rows=True)

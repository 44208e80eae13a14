"""The values of some fields for some items: what a write brings, and what a table saves of it."""

from collections.abc import Mapping, Sequence

import numpy as np

from apex_replay_core.arrays import Array, Bytes
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import Field
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.codec.selection import writable_fields
from apex_replay_core.errors import InvalidInput

# By a field's index in the table's schema, an array with a row for each item, of the field's dtype
# and shape. For a variable field it holds cells. The rows may be strided or read-only.
FieldValues = Mapping[int, Array]


def check_writable(schema: Schema, writable: Sequence[str], fields: Sequence[int]) -> None:
    """Refuses a write to any field that the option `writable` does not name."""
    allowed = writable_fields(schema, writable)
    for field in fields:
        if not 0 <= field < len(schema.fields):
            raise InvalidInput(
                f"a write has field {field}, but the items have {len(schema.fields)}"
            )
        if field not in allowed:
            has = f"has only {listed(writable)}" if writable else "is not set"
            raise InvalidInput(
                f"{schema.fields[field].name} cannot be written: the table's option writable "
                f"{has}. Name the field there before the table's first insert."
            )


def check(schema: Schema, writable: Sequence[str], new: FieldValues, count: int) -> None:
    """Refuses a write to `count` items unless all of its values fit the schema."""
    if not new:
        raise InvalidInput("a write has no fields, but must have one or more")
    check_writable(schema, writable, list(new))
    for index, array in new.items():
        field = schema.fields[index]
        dtype = np.dtype(object) if field.variable else field.dtype
        if array.dtype != dtype or array.shape != (count, *field.shape):
            raise InvalidInput(
                f"{field.name} is {array.dtype} of shape {array.shape}, but must have {field} for "
                f"each of the {count:,} keys"
            )
        if field.variable:
            _check_cells(field, array)


def _check_cells(field: Field, cells: Array) -> None:
    assert field.variable
    if not set(map(type, cells.flat)) <= {bytes}:
        raise InvalidInput(f"the values of {field.name} must be encoded, as bytes")
    if (values.cell_sizes(cells) % field.variable.element_bytes).any():
        raise InvalidInput(f"a value of {field.name} is no whole number of its elements")
    values.check_contents(field, set(cells.flat))


def as_byte_rows(array: Array) -> Bytes:
    """As `arrays.byte_rows`, but also a view if there are gaps between the rows."""
    if not array[:1].flags.c_contiguous:
        array = np.ascontiguousarray(array)
    return array.reshape(len(array), array[:1].size).view(np.uint8)

"""Turns text, bytes, Ragged and Objects into the cells of codec/values.py, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._values.convert import cast, check_list_size, to_array
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay._values.warn_once import Warn
from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bytes, Ints
from apex_replay_core.codec import objects
from apex_replay_core.codec.nest import (
    BYTES,
    OBJECTS,
    RAGGED,
    TEXT,
    Field,
    Nest,
    Variable,
    decode_text,
    encode_text,
)
from apex_replay_core.codec.values import ValueColumn, cell_sizes, object_array, split
from apex_replay_core.dtypes import DTYPES
from apex_replay_core.errors import InvalidInput

_DECODERS: dict[int, Callable[[bytes], Any]] = {TEXT: decode_text, OBJECTS: objects.unpack}


class Encoded:
    """A variable field's values. It may stand in a nest in the place of the user's own form."""

    def __init__(self, variable: Variable, cells: Array) -> None:
        self.variable = variable
        self.cells = cells

    def __getitem__(self, rows: Any) -> "Encoded":
        return Encoded(self.variable, self.cells[rows])


def is_text_rows(value: tuple[Any, ...]) -> bool:
    """Whether a tuple is a text for each row, as a vector environment gives them."""
    return type(value) is tuple and bool(value) and all(isinstance(v, str | bytes) for v in value)


def encode(name: str, value: Any, has_rows: bool) -> Encoded | None:
    """None if the value is an ordinary array. Unless it `has_rows`, it is one environment's."""
    if isinstance(value, Encoded):
        return value
    if not isinstance(value, Ragged | Objects):
        return _text(name, value) if _looks_like_text(value) else None
    found = _ragged(name, value) if isinstance(value, Ragged) else _objects(name, value)
    variable = found.variable
    cells = found.cells
    if not has_rows and len(cells) != 1:
        raise InvalidInput(
            f"{name} has {len(cells)} rows, but a single environment gives one: write "
            f"{type(value).__name__}([x]) for its x"
        )
    return Encoded(variable, cells if has_rows else cells.reshape(cells.shape[1:]))


def _looks_like_text(value: Any) -> bool:
    for _ in range(limits.DIMENSIONS):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, str | bytes) or kind in ("O", "S", "U", "T")


def _text(name: str, value: Any) -> Encoded:
    check_list_size(name, value)
    given = object_array([value], ()) if isinstance(value, str | bytes) else np.array(value, object)
    parts = given.reshape(-1).tolist()
    if all(isinstance(part, str) for part in parts):
        encoded = {text: encode_text(text) for text in set(parts)}
        return Encoded(Variable(TEXT), object_array(map(encoded.get, parts), given.shape))
    if all(isinstance(part, bytes) for part in parts):
        return Encoded(Variable(BYTES), object_array(map(bytes, parts), given.shape))
    kinds = " and ".join(sorted({type(part).__name__ for part in parts}))
    raise InvalidInput(
        f"{name} holds objects of the type {kinds}, but must be numbers, or all str, or all bytes. "
        "Wrap arrays that differ in length in ar.Ragged, and free-form values in ar.Objects."
    )


def _ragged(name: str, rows: Ragged) -> Encoded:
    values = np.ascontiguousarray(to_array(name, rows.values))
    if 0 in values.shape[1:]:
        raise InvalidInput(f"{name} has elements of shape {values.shape[1:]}, which hold nothing")
    if len(values) != rows._edges[-1]:
        raise InvalidInput(
            f"{name} has {len(values):,} values, not the {rows._edges[-1]:,} of its rows"
        )
    variable = Variable(RAGGED, values.dtype.name, values.shape[1:])
    sizes = np.diff(rows._edges).reshape(rows._shape) * variable.element_bytes
    cells = split(values.reshape(-1).view(np.uint8), sizes)
    return Encoded(variable if rows._is_typed else Variable(RAGGED), cells)


def _objects(name: str, given: Objects) -> Encoded:
    packed: dict[int, bytes] = {}  # by id, as many rows may have the one value
    for row, value in enumerate(given._values.flat):
        try:
            if id(value) not in packed:
                packed[id(value)] = objects.pack(value)
        except InvalidInput as error:
            raise InvalidInput(f"value {row} of {name} cannot be stored: {error}") from None
    cells = (packed[id(value)] for value in given._values.flat)
    return Encoded(Variable(OBJECTS), object_array(cells, given._values.shape))


def adopted(own: Variable, known: Variable | None, cells: Array) -> Variable:
    """A ragged field in the dtype that is known for it; and if its rows are empty, in its shape."""
    if known is None or own.kind != RAGGED or known.kind != RAGGED:
        return own
    return own._replace(dtype=known.dtype) if any(cells.flat) else known


def cast_cells(field: Field, given: Variable, cells: Array, owner: str, warn: Warn) -> Array:
    """As `cast`, to the dtype of this field's elements."""
    assert field.variable
    if given.dtype == field.variable.dtype or not any(cells.flat):
        return cells
    old = DTYPES[given.dtype]
    new = DTYPES[field.variable.dtype]
    values = cast(field.name, np.frombuffer(b"".join(cells.flat), old), new, owner, warn)
    return split(values.view(np.uint8), cell_sizes(cells) // old.itemsize * new.itemsize)


def check_typed(nest: Nest) -> None:
    """Refuses a table's first items if they leave the dtype of a field open."""
    for field in nest.fields():
        if field.variable == Variable(RAGGED):
            raise InvalidInput(
                f"every row of {field.name} is empty, so the table cannot tell what its elements "
                'are; say so, as in Ragged(rows, dtype="float32", shape=(3,))'
            )


def read(
    column: ValueColumn, rows: slice, allocate: Callable[[int], Bytes] | None = None
) -> Ragged | Array:
    """Some rows of a column, as users get them."""
    variable = column.field.variable
    assert variable
    if variable.kind == RAGGED:
        return _as_ragged(variable, *column.joined(rows, allocate))
    return decode(variable, column.cells(rows))


def decode(variable: Variable, cells: Array) -> Ragged | Array:
    """The inverse of `encode`."""
    if variable.kind == RAGGED:
        joined = np.frombuffer(bytearray().join(cells.flat), np.uint8)
        return _as_ragged(variable, joined, cell_sizes(cells))
    if variable.kind == BYTES:
        return cells
    return object_array(map(_DECODERS[variable.kind], cells.flat), cells.shape)


def _as_ragged(variable: Variable, joined: Bytes, sizes: Ints) -> Ragged:
    lengths, spare = np.divmod(sizes, variable.element_bytes)
    if spare.any():
        raise InvalidInput("a block is malformed: a row is no whole number of its elements")
    return Ragged._of(joined.view(variable.dtype).reshape(-1, *variable.shape), lengths)

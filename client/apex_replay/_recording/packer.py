"""Packs the values of an actor's steps into rows of bytes."""

import contextlib
from typing import Any

import numpy as np

from apex_replay._recording.value_table import ValueTable
from apex_replay._values.nests import conform, flatten, flatten_rows, leaves
from apex_replay._values.objects import Objects
from apex_replay._values.ragged import Ragged
from apex_replay._values.warn_once import Warn
from apex_replay_core.arrays import Array, Bytes, byte_rows, typed_rows
from apex_replay_core.codec.nest import ARRAY, NONE, OBJECTS, RAGGED, Nest, Path
from apex_replay_core.errors import InvalidInput

_WRAPPERS: dict[int, Any] = {RAGGED: Ragged, OBJECTS: Objects}


class Packer:
    """Packs values of one nest into rows of bytes: its arrays, back to back. It never changes.

    A variable field's array has the handles that its ValueTable gives.
    """

    _OWNER = "this actor's first step"

    def __init__(self, nest: Nest, root: str, table: ValueTable, warn: Warn) -> None:
        self.nest = nest
        self._table = table
        self._warn = warn
        self.fields = nest.fields((root,))
        self._variable = [index for index, field in enumerate(self.fields) if field.variable]
        self.starts = np.cumsum([0] + [field.size_bytes for field in self.fields]).tolist()
        self.row_bytes: int = self.starts[-1]
        # A lone array that needs no cast is by far the most common value, and skips the walk.
        is_lone = nest.kind == ARRAY and not nest.variable
        self._dtype = self.fields[0].dtype if is_lone else None
        self._shape = nest.shape if is_lone else None
        self._is_int64 = self._shape == () and nest.dtype == "int64"

    def one(self, name: str, value: Any) -> bytes:
        kind = type(value)
        if kind is np.ndarray and value.shape == self._shape and value.dtype == self._dtype:
            packed: bytes = value.tobytes()
            return packed
        if self._is_int64 and (kind is np.int64 or (kind is int and -(2**63) <= value < 2**63)):
            return int(value).to_bytes(8, "little", signed=True)
        arrays = self._fitted(name, *flatten(value, (name,)))
        return b"".join(array.tobytes() for array in arrays)

    def many(self, name: str, value: Any, rows: int) -> Bytes:
        """The result may share memory with `value`."""
        if (
            type(value) is np.ndarray
            and value.shape[1:] == self._shape
            and value.shape[:1] == (rows,)
            and value.dtype == self._dtype
        ):
            return byte_rows(value)
        arrays = self._fitted(name, *flatten_rows(value, (name,), rows))
        if len(arrays) == 1:
            return byte_rows(arrays[0])
        return np.concatenate([np.empty((rows, 0), np.uint8), *map(byte_rows, arrays)], axis=1)

    def arrays(self, rows: Bytes) -> list[Array]:
        """The inverse of `many`."""
        return [
            typed_rows(
                np.ascontiguousarray(rows[:, start : start + field.size_bytes]),
                field.dtype,
                field.shape,
            )
            for start, field in zip(self.starts, self.fields, strict=False)
        ]

    def handles_in(self, rows: Bytes) -> list[tuple[Path, Array]]:
        """For each variable field."""
        arrays = self.arrays(rows) if self._variable else []
        return [(self.fields[index].path, arrays[index]) for index in self._variable]

    def wrapped(self, value: Any) -> Any:
        """An environment's own value, with Ragged and Objects where the steps have them."""
        with contextlib.suppress(InvalidInput, LookupError, TypeError):  # `one` then says why
            parts = leaves(self.nest, value) if self._variable else []
            for index, field in enumerate(self.fields):
                wrapper = field.variable and _WRAPPERS.get(field.variable.kind)
                if wrapper and not isinstance(parts[index], wrapper):
                    parts[index] = wrapper([parts[index]])
            return self.nest.build(iter(parts)) if parts else value
        return value

    def _fitted(self, name: str, nest: Nest, arrays: list[Array]) -> list[Array]:
        if nest.kind == NONE:
            raise InvalidInput(f"{name} is None, but {self._OWNER} had a value")
        arrays = conform(nest, arrays, self.nest, (name,), self._OWNER, self._warn)
        for index in self._variable:
            arrays[index] = self._table.handles(self.fields[index].path, arrays[index])
        return arrays

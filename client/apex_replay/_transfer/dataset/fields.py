"""The form in which each field is stored: one that holds its values from all the files."""

from collections.abc import Collection
from typing import Any

import numpy as np

from apex_replay._transfer.files.column import Chunk
from apex_replay._values import variable
from apex_replay._values.objects import Objects
from apex_replay._values.variable import Encoded
from apex_replay_core.arrays import Array, byte_rows
from apex_replay_core.codec import values
from apex_replay_core.codec.nest import (
    OBJECTS,
    RAGGED,
    TEXT,
    Field,
    Nest,
    Path,
    Variable,
    path_name,
)
from apex_replay_core.codec.schema import RAGGED_ADVICE, Schema, difference
from apex_replay_core.dtypes import DTYPES, common_dtype, precision_bits
from apex_replay_core.errors import InvalidInput


class CommonFields:
    """Owns the fields of the files seen so far. One thread uses it.

    Args:
        schema, owner: the first file's, and its name.
        template: its fields in their containers, whose key order all the data is given.
    """

    def __init__(self, schema: Schema, owner: str, template: Any) -> None:
        self.schema = schema
        self._owner = owner
        self._template = template
        self._fields = {field.path: field for field in schema.fields}
        self._lists: set[Path] = set()

    def add(self, schema: Schema, lists: Collection[Path]) -> None:
        """`lists` are the fields that only happen to have rows of one length in this file."""
        if schema.has_episodes != self.schema.has_episodes:
            raise InvalidInput(
                f"of it and {self._owner}, only one has episodes; add --episodes if both hold "
                "steps, or import them into two tables"
            )
        self._lists.update(lists)
        fields = []
        is_alike = _containers(schema) == _containers(self.schema)
        for field in schema.fields:
            known = self._fields.get(field.path)
            if common := known and self._common(known, field):
                self._fields[field.path] = common
            fields.append(common or field)
            is_alike &= bool(common)
        if not is_alike:
            cause = difference(list(self._fields.values()), fields, self._owner)
            cause = cause.removesuffix(f". {RAGGED_ADVICE}")
            raise InvalidInput(f"{cause}. The files of one import must have the same fields.")

    def pair_observations(self) -> None:
        """Gives obs and next_obs one form, as NStep needs."""
        for path in [path for path in self._fields if path[0] == "obs"]:
            twin = self._fields.get(("next_obs", *path[1:]))
            if twin and (common := self._common(self._fields[path], twin)):
                self._fields |= {path: common, twin.path: common._replace(path=twin.path)}

    def follow(self, table: Schema) -> None:
        """Makes lists ragged, and text free-form, where the table already has them so."""
        for field in table.fields:
            known = self._fields.get(field.path)
            if known and field.variable and (common := self._common(known, field)):
                self._fields[field.path] = common

    def fitted(self, data: Any) -> Any:
        """A page's data in the common forms, and in the first file's key order."""
        return self._fitted(self._template, data, ())

    def _common(self, ours: Field, theirs: Field) -> Field | None:
        if ours.path in self._lists and (
            ours.variable or theirs.variable or ours.shape != theirs.shape
        ):
            ours = _as_ragged(ours)
            theirs = _as_ragged(theirs)
        if ours.shape != theirs.shape or bool(ours.variable) != bool(theirs.variable):
            return None
        if not (ours.variable and theirs.variable):
            # An episode whose rewards were all 0 may have been saved with integers.
            return ours._replace(dtype=common_dtype([ours.dtype, theirs.dtype]))
        if {ours.variable.kind, theirs.variable.kind} == {TEXT, OBJECTS}:
            return ours._replace(variable=Variable(OBJECTS))
        if ours.variable._replace(dtype="") != theirs.variable._replace(dtype=""):
            return None
        if ours.variable.kind != RAGGED:
            return ours
        dtype = common_dtype([DTYPES[ours.variable.dtype], DTYPES[theirs.variable.dtype]])
        return ours._replace(variable=ours.variable._replace(dtype=dtype.name))

    def _fitted(self, template: Any, data: Any, path: Path) -> Any:
        if isinstance(template, dict):
            return {key: self._fitted(template[key], data[key], (*path, key)) for key in template}
        if isinstance(template, tuple):
            parts = (self._fitted(part, data[i], (*path, i)) for i, part in enumerate(template))
            return getattr(template, "_make", tuple)(parts)
        return None if data is None else _converted(data, self._fields[path])


def _containers(schema: Schema) -> Nest:
    return schema.nest.bare().map(lambda _, array: Nest(array.kind))


def _as_ragged(field: Field) -> Field:
    if field.variable or not field.shape:
        return field
    return Field(
        field.path, DTYPES["uint32"], (), Variable(RAGGED, field.dtype.name, field.shape[1:])
    )


def _converted(chunk: Chunk, field: Field) -> Chunk:
    wanted = field.variable
    if not isinstance(chunk, Encoded):
        if wanted is None:
            return _cast(chunk, field.dtype, field.path)
        rows = byte_rows(_cast(chunk, DTYPES[wanted.dtype], field.path))
        return Encoded(wanted, values.object_array(map(bytes, rows)))
    assert wanted
    if chunk.variable == wanted:
        return chunk
    if wanted.kind == OBJECTS:
        texts = Objects(variable.decode(chunk.variable, chunk.cells))
        return variable.encode(field.name, texts, has_rows=True) or chunk
    old = DTYPES[chunk.variable.dtype]
    new = DTYPES[wanted.dtype]
    joined = _cast(np.frombuffer(b"".join(chunk.cells.flat), old), new, field.path)
    sizes = values.cell_sizes(chunk.cells) // old.itemsize * new.itemsize
    return Encoded(wanted, values.split(joined.view(np.uint8), sizes))


def _cast(array: Array, dtype: np.dtype[Any], path: Path) -> Array:
    if array.dtype.kind in "iu" and dtype.kind in "fc" and array.size:
        largest = max(int(array.max()), -int(array.min()))
        if largest > 2 ** precision_bits(dtype):
            raise InvalidInput(
                f"{path_name(path)} has integers too large for {dtype}, which the other files "
                "make it; save it with one dtype in all of them"
            )
    return array.astype(dtype, copy=False)

"""Reads the data of an insert that is like the last one, with no walk to discover its nest."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from apex_replay._values import nests
from apex_replay._values.convert import cast, to_array
from apex_replay._values.episode_names import END_FLAGS, episode_ends
from apex_replay._values.warn_once import Warn
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import ARRAY, DICT, NONE, Nest
from apex_replay_core.codec.schema import Schema

_form_of = operator.attrgetter("__class__", "dtype", "shape")
_NAME_TYPES = {int, str}
_NUMBER_TYPES = (bool, int, float)


class KnownRows:
    """For a schema with no variable field. Any thread may use it.

    Where data differs from the schema, it gives None or raises InvalidInput, and need not say why:
    the caller then goes the general way, which does.
    """

    def __init__(self, schema: Schema, warn: Warn) -> None:
        self._schema = schema
        self._warn = warn
        nest = schema.nest
        self._get_flat: Callable[[dict[str, Any]], Sequence[Any]] | None = None
        is_flat = all(child.kind == ARRAY for child in nest.children)
        if is_flat and len(nest.names) > 1 and set(map(type, nest.names)) == {str}:
            self._get_flat = operator.itemgetter(*nest.names)
        # Only bools are sure to be flags without a look at their values.
        flags = (field for field in schema.fields if field.path[0] in END_FLAGS)
        self._checks_flags = schema.has_episodes and any(field.dtype != bool for field in flags)
        self._forms: tuple[int, list[tuple[Any, ...]]] = (0, [])  # of the arrays of so many rows

    def leaves(self, data: Any) -> Sequence[Any] | None:
        """The value of each field as it was given, if the containers are the schema's."""
        if self._get_flat and type(data) is dict:
            try:
                found = self._get_flat(data)
            except KeyError:
                return None
            return found if len(found) == len(data) else None
        leaves: list[Any] = []
        return leaves if _collect(self._schema.nest, data, leaves) else None

    def arrays(self, leaves: Sequence[Any], rows: int) -> Sequence[Array] | None:
        """The leaves in the schema's dtypes, if each has so many rows of its field's shape."""
        fields = self._schema.fields
        known_rows, forms = self._forms
        if rows != known_rows:
            forms = [(np.ndarray, field.dtype, (rows, *field.shape)) for field in fields]
            self._forms = (rows, forms)
        try:
            if list(map(_form_of, leaves)) == forms and not self._checks_flags:
                return leaves
        except AttributeError:  # such as a list
            pass
        arrays = []
        for field, leaf, (_, dtype, shape) in zip(fields, leaves, forms, strict=True):
            if type(leaf) is np.ndarray and leaf.dtype == dtype:
                array = leaf
            elif type(leaf) is list and leaf and type(leaf[0]) in _NUMBER_TYPES:
                array = to_array(field.name, leaf)
            else:
                nest, found = nests.flatten(leaf, field.path, "rows")
                if nest.kind != ARRAY or nest.variable:
                    return None
                (array,) = found
            if array.shape != shape:
                return None
            arrays.append(array)
        if self._schema.has_episodes:
            episode_ends(self._schema, arrays)  # which refuses what is no flag
        return [
            cast(field.name, array, field.dtype, "the table", self._warn)
            if array.dtype != field.dtype
            else array
            for field, array in zip(fields, arrays, strict=True)
        ]


def row_count(leaf: Any) -> int:
    """0 unless it is a list or an array of rows. `len` would run any other value's own code."""
    if type(leaf) is list:
        return len(leaf)
    shape = getattr(leaf, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else 0


def _collect(nest: Nest, value: Any, leaves: list[Any]) -> bool:
    if nest.kind == ARRAY:
        leaves.append(value)
        return True
    if nest.kind == NONE:
        return value is None
    if nest.kind == DICT:
        if not (isinstance(value, dict) and _NAME_TYPES.issuperset(map(type, value))):
            return False
        children = [value[name] for name in nest.names if name in value]
    elif isinstance(value, tuple) and nests.names_of_tuple(value) in ((), nest.tuple_names):
        children = list(value)
    else:
        return False
    if not len(value) == len(children) == len(nest.children):
        return False
    pairs = zip(nest.children, children, strict=True)
    return all(_collect(child, own, leaves) for child, own in pairs)

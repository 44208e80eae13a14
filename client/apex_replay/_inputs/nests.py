"""Takes users' nests of dicts and tuples apart into arrays, and fits them to a known nest."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from apex_replay._inputs.convert import cast, to_array, to_dict
from apex_replay._inputs.warn_once import Warn
from apex_replay_proto import limits, priorities
from apex_replay_proto.arrays import Array, Bytes, byte_rows, typed_rows
from apex_replay_proto.codec.schema import (
    ARRAY,
    DICT,
    DTYPES,
    LIST,
    NONE,
    TUPLE,
    Field,
    Nest,
    Path,
    difference,
    path_name,
)
from apex_replay_proto.errors import InvalidInput

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def flatten(value: Any, path: Path, as_params: bool = False) -> tuple[Nest, list[Array]]:
    """A nest and its arrays.

    In an item, a dict's arrays are sorted by name, and a list is an array. In params, they stay in
    order, a list is a container unless it holds only numbers, and None may stand anywhere.
    """
    arrays: list[Array] = []
    return _visit(value, path, as_params, arrays), arrays


def _visit(value: Any, path: Path, as_params: bool, arrays: list[Array]) -> Nest:
    # Not a closure: one that calls itself is a cycle, and would keep the arrays until a collection.
    if len(path) > limits.NEST_DEPTH:
        raise InvalidInput(f"{path_name(path)} is nested over {limits.NEST_DEPTH} levels deep")
    if isinstance(value, Mapping):
        value = to_dict(path_name(path) or "data", value)
        given = _names(value, path, as_params)
        names = given if as_params else tuple(sorted(given))
        children = (_visit(value[name], (*path, name), as_params, arrays) for name in names)
        order = () if given == names else tuple(map(names.index, given))
        return Nest(DICT, tuple(children), names, order=order)
    if isinstance(value, tuple) or (as_params and _is_container_list(value)):
        children = (_visit(each, (*path, i), as_params, arrays) for i, each in enumerate(value))
        return Nest(TUPLE if isinstance(value, tuple) else LIST, tuple(children))
    if as_params and value is None:
        return Nest(NONE)
    arrays.append(to_array(path_name(path), value))
    return Nest(ARRAY, dtype=_DTYPE_NAMES[arrays[-1].dtype], shape=arrays[-1].shape)


def leaves(value: Any) -> list[Any]:
    """The unconverted parts of an item's value that `flatten` has accepted, in the same order."""
    if isinstance(value, Mapping):
        value = tuple(child for _, child in sorted(to_dict("obs", value).items()))
    if isinstance(value, tuple):
        return [leaf for child in value for leaf in leaves(child)]
    return [value]


def _names(mapping: dict[Any, Any], path: Path, as_params: bool) -> tuple[str | int, ...]:
    for name in mapping:
        if as_params and type(name) is int and abs(name) < 2**63:  # as in an optimizer's state
            continue
        if not isinstance(name, str) or len(name) > limits.NAME_LENGTH or not _encodes(name):
            raise InvalidInput(
                f"{path_name(path) or 'data'} has the key {name!r:.60}, but keys must be text of "
                f"at most {limits.NAME_LENGTH} characters"
            )
    return tuple(mapping)


def _encodes(name: str) -> bool:
    return name.isascii() or name.encode(errors="replace").decode() == name


def _is_container_list(value: Any) -> bool:
    return isinstance(value, list) and not (
        value and all(isinstance(element, int | float | complex) for element in value)
    )


def flatten_rows(value: Any, path: Path, rows: int | None) -> tuple[Nest, list[Array]]:
    """The nest of one row, and arrays that all have the same number of rows.

    If that number is given, a scalar stands for every row.
    """
    nest, arrays = flatten(value, path)
    fields, rule = nest.fields(path), f"{rows} rows, one for each environment"
    if rows is not None:
        arrays = [array if array.ndim else np.full(rows, array) for array in arrays]
    elif arrays and arrays[0].ndim:
        rows, rule = len(arrays[0]), f"{len(arrays[0])} rows, as {fields[0].name} has"
    else:
        rule = "one row for each item"
    for field, array in zip(fields, arrays, strict=True):
        if array.shape[:1] != (rows,):
            raise InvalidInput(f"{field.name} has shape {array.shape}, but must have {rule}")
    return nest.map(lambda _, leaf: leaf._replace(shape=leaf.shape[1:])), arrays


def flatten_items(data: Any) -> tuple[Nest, list[Array]]:
    """`flatten_rows` for the items of an insert, whose rewards must be finite."""
    if not isinstance(data, Mapping) or not to_dict("data", data):
        raise InvalidInput(f"data is {data!r:.60}, but must be a dict of arrays")
    nest, arrays = flatten_rows(data, (), None)
    for field, array in zip(nest.fields(), arrays, strict=True):
        if field.path == ("reward",) and array.dtype.kind == "f":
            priorities.check("reward", array, float(np.finfo(array.dtype).max))
    return nest, arrays


def conform(
    nest: Nest, arrays: list[Array], wanted: Nest, path: Path, owner: str, warn: Warn
) -> list[Array]:
    """Casts the arrays of `nest` to the dtypes of `wanted`, which may also differ in key order."""
    if nest == wanted:
        return arrays
    fields = wanted.fields(path)
    if with_dtypes(nest, path, fields).with_key_order(()) != wanted.with_key_order(()):
        raise InvalidInput(difference(fields, nest.fields(path), owner))
    return [
        cast(field.name, array, field.dtype, owner, warn)
        for field, array in zip(fields, arrays, strict=True)
    ]


def with_dtypes(nest: Nest, path: Path, fields: list[Field]) -> Nest:
    """`nest`, with the dtypes of those `fields` that lie at the same paths."""
    dtypes = {field.path: _DTYPE_NAMES[field.dtype] for field in fields}
    return nest.map(lambda at, leaf: leaf._replace(dtype=dtypes.get(at, leaf.dtype)), path)


class Packer:
    """Packs values of one nest into rows of bytes: its arrays, back to back. It never changes."""

    _OWNER = "this actor's first step"

    def __init__(self, nest: Nest, warn: Warn) -> None:
        self.nest, self._warn = nest, warn
        self.fields = nest.fields()
        self.starts = np.cumsum([0] + [field.size_bytes for field in self.fields]).tolist()
        self.row_bytes: int = self.starts[-1]
        # A lone array that needs no cast is by far the most common value, and skips the walk.
        self._dtype = self.fields[0].dtype if nest.kind == ARRAY else None
        self._shape = nest.shape if nest.kind == ARRAY else None
        self._is_int64 = self._shape == () and nest.dtype == "int64"

    def one(self, name: str, value: Any) -> bytes:
        kind = type(value)
        if kind is np.ndarray and value.shape == self._shape and value.dtype == self._dtype:
            packed: bytes = value.tobytes()
            return packed
        if self._is_int64 and (kind is np.int64 or (kind is int and -(2**63) <= value < 2**63)):
            return int(value).to_bytes(8, "little", signed=True)
        arrays = conform(*flatten(value, (name,)), self.nest, (name,), self._OWNER, self._warn)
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
        nest, arrays = flatten_rows(value, (name,), rows)
        arrays = conform(nest, arrays, self.nest, (name,), self._OWNER, self._warn)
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

"""Takes users' nests of dicts and tuples apart into arrays, and fits them to a known nest."""

from typing import Any, Literal

import numpy as np

from apex_replay._inputs import variable
from apex_replay._inputs.convert import cast, is_dict, to_array, to_dict
from apex_replay._inputs.warn_once import Warn
from apex_replay_proto import limits
from apex_replay_proto.arrays import Array
from apex_replay_proto.codec.nest import (
    ARRAY,
    DICT,
    DTYPES,
    LIST,
    NONE,
    STRING,
    TUPLE,
    Field,
    Nest,
    Path,
    encode_text,
    path_name,
    sorted_keys,
    variable_nest,
)
from apex_replay_proto.codec.schema import RAGGED_ADVICE, difference
from apex_replay_proto.errors import InvalidInput

Form = Literal["item", "rows", "params"]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def flatten(value: Any, path: Path, form: Form = "item") -> tuple[Nest, list[Array]]:
    """A nest and its arrays. That of a variable field is its cells.

    In an "item" or in "rows" of them, a dict's arrays are sorted by name, and a list is an array.
    In "params", they stay in order, and a list is a container unless it holds only numbers.
    """
    arrays: list[Array] = []
    return _visit(value, path, form, arrays), arrays


def _visit(value: Any, path: Path, form: Form, arrays: list[Array]) -> Nest:
    # Not a closure: one that calls itself is a cycle, and would keep the arrays until a collection.
    if len(path) > limits.NEST_DEPTH:
        raise InvalidInput(f"{path_name(path)} is nested over {limits.NEST_DEPTH} levels deep")
    if type(value) is np.ndarray and value.dtype in _DTYPE_NAMES:
        return _array(value, arrays)
    if is_dict(value):
        value = _keyed(to_dict(path_name(path) or "data", value), path)
        given = tuple(value)
        names = given if form == "params" else sorted_keys(given)
        children = (_visit(value[name], (*path, name), form, arrays) for name in names)
        order = () if given == names else tuple(map(names.index, given))
        return Nest(DICT, tuple(children), names, order=order)
    if _is_container(value, form):
        children = (_visit(each, (*path, i), form, arrays) for i, each in enumerate(value))
        kind, named = TUPLE if isinstance(value, tuple) else LIST, getattr(value, "_fields", ())
        is_named = len(named) == len(value) and all(map(_is_name, named))
        return Nest(kind, tuple(children), tuple_names=tuple(named) if is_named else ())
    if value is None:
        return Nest(NONE)
    if form == "params" and isinstance(value, str):
        return Nest(STRING, (_array(np.frombuffer(encode_text(value), np.uint8), arrays),))
    if form != "params" and (found := variable.encode(path_name(path), value, form == "rows")):
        arrays.append(found.cells)
        return variable_nest(found.variable, found.cells.shape)
    return _array(to_array(path_name(path), value), arrays)


def _array(array: Array, arrays: list[Array]) -> Nest:
    arrays.append(array)
    return Nest(ARRAY, dtype=_DTYPE_NAMES[array.dtype], shape=array.shape)


def _is_container(value: Any, form: Form) -> bool:
    if form == "params" and isinstance(value, list):
        return not (value and all(isinstance(element, int | float | complex) for element in value))
    return isinstance(value, tuple) and (form != "rows" or not variable.is_text_rows(value))


def leaves(nest: Nest, value: Any) -> list[Any]:
    """The unconverted parts of a value that has this nest, one for each of its fields."""
    if nest.kind == ARRAY:
        return [value]
    parts = to_dict("obs", value) if nest.kind == DICT else value
    keys = nest.names or range(len(nest.children))
    pairs = zip(keys, nest.children, strict=True)
    return [leaf for key, child in pairs for leaf in leaves(child, parts[key])]


def _keyed(mapping: dict[Any, Any], path: Path) -> dict[str | int, Any]:
    """With checked keys, of which the integers are plain ones."""
    if all(map(_is_name, mapping)):
        return mapping
    for key in mapping:
        is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
        if not (abs(int(key)) < 2**63 if is_integer else _is_name(key)):
            raise InvalidInput(
                f"{path_name(path) or 'data'} has the key {key!r:.60}, but keys must be text of "
                f"at most {limits.NAME_LENGTH} characters, or integers"
            )
    return {key if isinstance(key, str) else int(key): value for key, value in mapping.items()}


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and len(key) <= limits.NAME_LENGTH and _encodes(key)


def _encodes(name: str) -> bool:
    return name.isascii() or name.encode(errors="replace").decode() == name


def flatten_rows(value: Any, path: Path, rows: int | None) -> tuple[Nest, list[Array]]:
    """The nest of one row, and arrays that all have the same number of rows.

    If that number is given, a scalar stands for every row.
    """
    nest, arrays = flatten(value, path, "rows")
    fields, rule = nest.fields(path), f"{rows} rows, one for each environment"
    if rows is not None:
        arrays = [array if array.ndim else np.full(rows, array) for array in arrays]
    elif arrays and arrays[0].ndim:
        rows, rule = len(arrays[0]), f"{len(arrays[0])} rows, as {fields[0].name} has"
    else:
        rule = "one row for each item"
    for field, array in zip(fields, arrays, strict=True):
        if array.shape[:1] != (rows,):
            # A vector environment gives rows that differ in length as a tuple.
            advice = f". {RAGGED_ADVICE}" if isinstance(field.path[-1], int) else ""
            raise InvalidInput(
                f"{field.name} has shape {array.shape}, but must have {rule}" + advice
            )
    return nest.map(lambda _, leaf: leaf._replace(shape=leaf.shape[1:])), arrays


def flatten_items(data: Any) -> tuple[Nest, list[Array]]:
    """`flatten_rows` for the items of an insert."""
    if not is_dict(data) or not to_dict("data", data):
        raise InvalidInput(f"data is {data!r:.60}, but must be a dict of arrays")
    return flatten_rows(data, (), None)


def conform(
    nest: Nest, arrays: list[Array], wanted: Nest, path: Path, owner: str, warn: Warn
) -> list[Array]:
    """Casts the arrays of `nest` to the dtypes of `wanted`, which may also differ in key order."""
    if nest == wanted:
        return arrays
    fields, given = wanted.fields(path), nest.fields(path)
    if with_dtypes(nest, arrays, path, fields).bare() != wanted.bare():
        raise InvalidInput(difference(fields, given, owner))
    check_tuple_names(nest, wanted, owner, warn)
    return [
        variable.cast_cells(field, own.variable, array, owner, warn)
        if own.variable
        else cast(field.name, array, field.dtype, owner, warn)
        for field, own, array in zip(fields, given, arrays, strict=True)
    ]


def check_tuple_names(nest: Nest, wanted: Nest, owner: str, warn: Warn) -> None:
    """For nests that are alike. A tuple's values go by their positions, whatever their names."""
    for own, known in zip(nest.containers(), wanted.containers(), strict=True):
        if own.tuple_names and known.tuple_names and own.tuple_names != known.tuple_names:
            warn(
                f"names {own.tuple_names}",
                f"a named tuple has the fields {own.tuple_names}, but {owner} has "
                f"{known.tuple_names} there; its values are stored by position, under those names",
            )


def with_dtypes(nest: Nest, arrays: list[Array], path: Path, fields: list[Field]) -> Nest:
    """The nest of these arrays, with the dtypes of those `fields` that lie at the same paths."""
    known, own = {field.path: field for field in fields}, iter(arrays)

    def adopt(at: Path, leaf: Nest) -> Nest:
        array = next(own)
        if (field := known.get(at)) and leaf.variable:
            return leaf._replace(variable=variable.adopted(leaf.variable, field.variable, array))
        return leaf._replace(dtype=_DTYPE_NAMES[field.dtype]) if field else leaf

    return nest.map(adopt, path)

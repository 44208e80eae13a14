"""Takes users' nests of dicts and tuples apart into arrays, and fits them to a known nest."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from apex_replay._values import variable
from apex_replay._values.convert import cast, is_dict, shown, to_array, to_dict
from apex_replay._values.warn_once import Warn
from apex_replay_core import limits
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import (
    ARRAY,
    DICT,
    ITEM_NODES,
    LIST,
    NONE,
    STRING,
    TUPLE,
    Field,
    Nest,
    Path,
    dict_nest,
    encode_text,
    path_name,
    sorted_keys,
    variable_nest,
)
from apex_replay_core.codec.schema import RAGGED_ADVICE, difference
from apex_replay_core.dtypes import NAME_OF
from apex_replay_core.errors import InvalidInput

Form = Literal["item", "rows", "params"]


def flatten(value: Any, path: Path, form: Form = "item") -> tuple[Nest, list[Array]]:
    """Takes a value apart into a nest and its arrays. A variable field's array holds cells.

    In an "item" or in "rows" of them, a dict's arrays are sorted by name, and a list is an array.
    In "params", they stay in order, and a list is a container unless it holds only numbers.
    """
    walk = _Walk(form, path_name(path) or "data")
    return walk.visit(value, path), walk.arrays


class _Walk:
    """Owns the arrays that one `flatten` has found so far, and its count of parts."""

    def __init__(self, form: Form, name: str) -> None:
        self.arrays: list[Array] = []
        self._form = form
        self._name = name
        self._parts = 1
        self._max_parts = limits.PARAMS_NODES if form == "params" else ITEM_NODES

    def visit(self, value: Any, path: Path) -> Nest:
        form = self._form
        if len(path) > limits.NEST_DEPTH:
            raise InvalidInput(f"{path_name(path)} is nested over {limits.NEST_DEPTH} levels deep")
        if type(value) is np.ndarray and value.dtype in NAME_OF:
            return self._array(value)
        if is_dict(value):
            return self._dict(to_dict(path_name(path) or "data", value), path)
        if _is_container(value, form):
            self._count(len(value))
            children = (self.visit(each, (*path, i)) for i, each in enumerate(value))
            kind = TUPLE if isinstance(value, tuple) else LIST
            return Nest(kind, tuple(children), tuple_names=names_of_tuple(value))
        if value is None:
            return Nest(NONE)
        if form == "params" and isinstance(value, str):
            return Nest(STRING, (self._array(np.frombuffer(encode_text(value), np.uint8)),))
        if form != "params" and (found := variable.encode(path_name(path), value, form == "rows")):
            self.arrays.append(found.cells)
            return variable_nest(found.variable, found.cells.shape)
        return self._array(to_array(path_name(path), value))

    def _dict(self, mapping: dict[Any, Any], path: Path) -> Nest:
        self._count(len(mapping))
        mapping = _keyed(mapping, path)
        given = tuple(mapping)
        names = given if self._form == "params" else sorted_keys(given)
        children = tuple(self.visit(mapping[name], (*path, name)) for name in names)
        if given == names:
            return Nest(DICT, children, names)
        places = {name: index for index, name in enumerate(names)}
        return Nest(DICT, children, names, order=tuple(places[name] for name in given))

    def _array(self, array: Array) -> Nest:
        self.arrays.append(array)
        return Nest(ARRAY, dtype=NAME_OF[array.dtype], shape=array.shape)

    def _count(self, parts: int) -> None:
        """Counts parts before they are visited, since shared children can add up to billions."""
        self._parts += parts
        if self._parts > self._max_parts:
            raise InvalidInput(
                f"{self._name} has more than {self._max_parts:,} parts, which is the limit; a part "
                "counts each time that it appears. Stack values of one kind into an array."
            )


def names_of_tuple(value: Any) -> tuple[str, ...]:
    """The field names of a named tuple. Any other tuple has none."""
    names = getattr(value, "_fields", ())
    return tuple(names) if len(names) == len(value) and all(map(_is_name, names)) else ()


def _is_container(value: Any, form: Form) -> bool:
    if form == "params" and isinstance(value, list):
        return not (value and all(isinstance(element, int | float | complex) for element in value))
    return isinstance(value, tuple) and (form != "rows" or not variable.is_text_rows(value))


def leaves(nest: Nest, value: Any) -> list[Any]:
    """The unconverted parts of a value that has this nest, one for each of its fields."""
    if nest.kind == ARRAY:
        return [value]
    parts = to_dict("obs", value) if nest.kind == DICT else value
    keys: Sequence[str | int] = nest.names or range(len(nest.children))
    if nest.tuple_names and (names := names_of_tuple(value)):
        parts = dict(zip(names, value, strict=True))
        keys = nest.tuple_names
    pairs = zip(keys, nest.children, strict=True)
    return [leaf for key, child in pairs for leaf in leaves(child, parts[key])]


def _keyed(mapping: dict[Any, Any], path: Path) -> dict[str | int, Any]:
    """The dict with its keys checked, and with integer keys as plain ints."""
    if all(map(_is_name, mapping)):
        return mapping
    for key in mapping:
        is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
        if not (abs(int(key)) < 2**63 if is_integer else _is_name(key)):
            raise InvalidInput(
                f"{path_name(path) or 'data'} has the key {shown(key)}, but keys must be text of "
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
    fields = nest.fields(path)
    rule = f"{rows} rows, one for each environment"
    if rows is not None:
        arrays = [array if array.ndim else np.full(rows, array) for array in arrays]
    elif arrays and arrays[0].ndim:
        rows = len(arrays[0])
        rule = f"{len(arrays[0])} rows, as {fields[0].name} has"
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
        raise InvalidInput(f"data is {shown(data)}, but must be a dict of arrays")
    nest, arrays = flatten_rows(data, (), None)
    fields = nest.children_by_key()
    if (
        "obs" in fields
        and "next_obs" in fields
        and _differ_in_order(fields["obs"], fields["next_obs"])
    ):
        # A window puts the values of one in the place of the other, by position.
        wanted = dict_nest(fields | {"next_obs": fields["obs"]})
        return matched_by_name(nest, arrays, wanted, (), "obs")
    return nest, arrays


def _differ_in_order(one: Nest, other: Nest) -> bool:
    """Whether they have named tuples in the same place, with the same names in another order."""
    pairs = zip(one.containers(), other.containers(), strict=False)
    return any(
        a.tuple_names != b.tuple_names and sorted(a.tuple_names) == sorted(b.tuple_names)
        for a, b in pairs
    )


def conform(
    nest: Nest, arrays: list[Array], wanted: Nest, path: Path, owner: str, warn: Warn
) -> list[Array]:
    """Casts the arrays of `nest` to the dtypes of `wanted`, which may also differ in key order.

    They are returned in the order of `wanted`, whose named tuples may have another.
    """
    if nest == wanted:
        return arrays
    nest, arrays = matched_by_name(nest, arrays, wanted, path, owner)
    fields = wanted.fields(path)
    given = nest.fields(path)
    if with_dtypes(nest, arrays, path, fields).bare() != wanted.bare():
        raise InvalidInput(difference(fields, given, owner))
    return [
        variable.cast_cells(field, own.variable, array, owner, warn)
        if own.variable
        else cast(field.name, array, field.dtype, owner, warn)
        for field, own, array in zip(fields, given, arrays, strict=True)
    ]


def matched_by_name(
    nest: Nest, arrays: list[Array], wanted: Nest, path: Path, owner: str
) -> tuple[Nest, list[Array]]:
    """With each tuple named and ordered as the named tuple that `wanted` has in its place, if any.

    A plain tuple goes by position. Any other difference is left for the caller to refuse.
    """
    if not any(each.tuple_names for each in wanted.containers()):
        return nest, arrays
    moved_from: list[Path] = []
    matched = _matched(nest, wanted, path, owner, moved_from)
    by_path = {field.path: array for field, array in zip(nest.fields(path), arrays, strict=True)}
    return matched, [by_path[at] for at in moved_from]


def _matched(nest: Nest, wanted: Nest, path: Path, owner: str, moved_from: list[Path]) -> Nest:
    steps = nest.children_by_key()
    others = wanted.children_by_key()
    if nest.kind == ARRAY:
        moved_from.append(path)
    if nest.kind == TUPLE and wanted.tuple_names and len(steps) == len(others):
        names = nest.tuple_names or wanted.tuple_names
        if sorted(names) != sorted(wanted.tuple_names):
            raise InvalidInput(
                f"{path_name(path)} is a named tuple with the fields {names}, but {owner} has "
                f"{wanted.tuple_names} there. Use those names, or a plain tuple in that order."
            )
        order = [names.index(name) for name in wanted.tuple_names]
        steps = {index: steps[index] for index in order}
        others = dict(zip(order, wanted.children, strict=True))
        nest = nest._replace(tuple_names=wanted.tuple_names)
    children = (
        _matched(child, others.get(key, child), (*path, key), owner, moved_from)
        for key, child in steps.items()
    )
    return nest._replace(children=tuple(children))


def with_dtypes(nest: Nest, arrays: list[Array], path: Path, fields: list[Field]) -> Nest:
    """The nest of these arrays, with the dtypes of those `fields` that lie at the same paths."""
    known = {field.path: field for field in fields}
    own = iter(arrays)

    def adopt(at: Path, leaf: Nest) -> Nest:
        array = next(own)
        if (field := known.get(at)) and leaf.variable:
            return leaf._replace(variable=variable.adopted(leaf.variable, field.variable, array))
        return leaf._replace(dtype=NAME_OF[field.dtype]) if field else leaf

    return nest.map(adopt, path)

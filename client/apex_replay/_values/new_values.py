"""The values that a user gives to `write`: taken apart, and then fitted to a table's fields."""

import math
import sys
import weakref
from typing import Any, NamedTuple

import numpy as np

from apex_replay._values import nests, variable
from apex_replay._values.convert import cast, is_dict, shown
from apex_replay._values.warn_once import Warn
from apex_replay_core.arrays import Array
from apex_replay_core.codec.nest import ARRAY, DICT, NONE, TUPLE, Field, Nest, Path, path_name
from apex_replay_core.codec.schema import RAGGED_ADVICE, Schema, listed
from apex_replay_core.errors import InvalidInput


class FittedValues(NamedTuple):
    columns: dict[int, Array]  # by the number of their field, with a row for each key
    borrowed: frozenset[int]  # the fields whose memory the user can still change


class NewValues:
    """A nest of new values. It keeps their arrays, but none of the user's containers."""

    def __init__(self, values: Any) -> None:
        if not is_dict(values):
            raise InvalidInput(
                f'values is {shown(values)}, but must be a dict of fields, as in {{"reward": x}}'
            )
        self._nest, self._arrays = nests.flatten(values, (), "rows")
        if not self._arrays:
            raise InvalidInput("values has no array; give the new values of at least one field")
        self._are_copies = [_is_on_accelerator(leaf) for leaf in nests.leaves(self._nest, values)]

    def fit(self, schema: Schema, key_shape: tuple[int, ...], warn: Warn) -> FittedValues:
        """Casts the values as an insert would, and joins their leading axes into one."""
        # This comes first, since each later reference to an array would count as the user's.
        private = {
            id(self._arrays[index])
            for index, is_copy in enumerate(self._are_copies)
            if is_copy or _is_only_in(self._arrays, index)
        }
        nest, arrays = nests.matched_by_name(self._nest, self._arrays, schema.nest, (), "the table")
        _check_containers(nest, schema.nest, ())
        columns = {}
        borrowed = set()
        for given, array in zip(nest.fields(), arrays, strict=True):
            number = _number_of(given, schema)
            if number in columns:
                raise InvalidInput(f"values has {given.name} twice, by its name and in its branch")
            columns[number] = _fitted(schema.fields[number], given, array, key_shape, warn)
            if id(array) not in private and np.may_share_memory(columns[number], array):
                borrowed.add(number)
        return FittedValues(columns, frozenset(borrowed))


def _check_containers(given: Nest, wanted: Nest, path: Path) -> None:
    """A dict may leave fields out. A tuple has None for them, or its parts could be misplaced."""
    if given.kind == TUPLE and (wanted.kind, len(wanted.children)) != (TUPLE, len(given.children)):
        raise InvalidInput(
            f"{path_name(path)} is a tuple of {len(given.children)}, but the table has no such "
            "tuple there. Give an array or a list for an array, and None for a part to leave alone."
        )
    others = wanted.children_by_key()
    for key, child in given.children_by_key().items():
        other = others.get(key)
        if given.kind == DICT and child.kind == NONE and not (other and other.kind == NONE):
            raise InvalidInput(
                f"{path_name((*path, key))} is None; give its new values, or leave it out"
            )
        if other and child.kind != ARRAY:
            _check_containers(child, other, (*path, key))


def _number_of(given: Field, schema: Schema) -> int:
    """A field is found by its place in the nest, or else by its name, as in "extras.latent"."""
    for number, field in enumerate(schema.fields):
        if field.path == given.path:
            return number
    names = [field.name for field in schema.fields]
    if given.name not in names:
        raise InvalidInput(f"values has {given.name!r}, but the table has only {listed(names)}")
    return names.index(given.name)


def _fitted(
    field: Field, given: Field, array: Array, key_shape: tuple[int, ...], warn: Warn
) -> Array:
    shape = (*key_shape, *field.shape)
    rows = math.prod(key_shape)
    kind = given.variable and variable.adopted(given.variable, field.variable, array)
    if kind != field.variable:
        advice = f". {RAGGED_ADVICE}" if field.variable and field.variable.dtype else ""
        raise InvalidInput(
            f"{field.name} is {given.variable or given.dtype}, but the table has {field}{advice}"
        )
    # A Ragged or an Objects that the user has made has its rows in one flat list.
    is_flat = kind is not None and array.shape == (rows * math.prod(field.shape),)
    if array.shape != shape and not is_flat:
        raise InvalidInput(
            f"{field.name} has shape {array.shape}, but must have {shape}: the keys have shape "
            f"{key_shape}, and the table has {field}"
        )
    if given.variable:
        array = variable.cast_cells(field, given.variable, array, "the table", warn)
    else:
        array = cast(field.name, array, field.dtype, "the table", warn)
    return array.reshape(rows, *field.shape)


def _is_on_accelerator(leaf: Any) -> bool:
    """Whether this value is on an accelerator, so that the array read from it is a copy.

    JAX never changes an array either, but one on the CPU may lie in a NumPy array's memory.
    """
    if isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ())):
        return not getattr(leaf, "is_cpu", True)
    is_jax = isinstance(leaf, getattr(sys.modules.get("jax"), "Array", ()))
    return is_jax and all(device.platform != "cpu" for device in leaf.devices())


def _references(arrays: list[Array], index: int) -> tuple[int, int]:
    """To an array, and to its base. How many of those are this call's own depends on Python."""
    return sys.getrefcount(arrays[index]), sys.getrefcount(arrays[index].base)


_ONLY_ARRAY, _ONLY_BASE = _references([np.empty(2)[1:]], 0)


def _is_only_in(arrays: list[Array], index: int) -> bool:
    """Whether nothing but this list can reach the array's memory, as for `x + y` in a call."""
    to_array, to_base = _references(arrays, index)
    array = arrays[index]
    if to_array > _ONLY_ARRAY or weakref.getweakrefcount(array):
        return False
    if (base := array.base) is None:
        return array.flags.owndata
    return (
        to_base <= _ONLY_BASE
        and type(base) is np.ndarray
        and base.flags.owndata
        and base.nbytes == array.nbytes  # or a waiting write would hold more than it counts
        and not weakref.getweakrefcount(base)
    )

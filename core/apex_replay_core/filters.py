"""The argument `where`: its checks, its form on the wire, and the one way that it compares values.

Values are compared as *codes*: an int64 for each, which rises with the value and loses nothing of
it. So one comparison is exact for every dtype. NaN has the lowest code, which no range includes.
"""

import functools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Ints
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.dtypes import is_float, nearest, widened
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

MAX_CONDITIONS = 8
LOWEST_CODE = -(2**63)
HIGHEST_CODE = 2**63 - 1
_LARGEST_UINT = 2**64 - 1
_EXAMPLE = 'as in {"version": (8, None), "extras.task": 3}'

Number = int | float


class Condition(NamedTuple):
    """Both ends are included, and None is open."""

    field: str
    low: Number | None
    high: Number | None


Where = tuple[Condition, ...]  # in order of name


class CodeRange(NamedTuple):
    """A condition on a schema's field of this number. No code lies in it if `low` > `high`."""

    field: int
    low: int
    high: int


Ranges = tuple[CodeRange, ...]


def checked(where: object) -> Where | None:
    """A user's argument. None stands for no filter."""
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise InvalidInput(f"where is {where!r:.100}, but must be a dict of fields, {_EXAMPLE}")
    return _in_order(list(_conditions(where, "")))


def to_proto(where: Where | None) -> list[pb.Condition]:
    return [
        pb.Condition(field=field, low=_to_bound(low), high=_to_bound(high))
        for field, low, high in where or ()
    ]


def from_proto(conditions: Iterable[pb.Condition]) -> Where | None:
    return _in_order(
        [
            _condition(each.field, (_from_bound(each.low), _from_bound(each.high)))
            for each in conditions
        ]
    )


def describe(where: Where) -> str:
    """For messages: version >= 8 and extras.task == 3."""
    return " and ".join(_described(*condition) for condition in where)


def resolved(schema: Schema, where: Where) -> Ranges:
    """Refuses a field that the schema lacks, or that is not one number for each item."""
    scalars = _scalar_fields(schema)
    ranges = []
    for name, low, high in where:
        if name not in scalars:
            raise InvalidInput(_why_not_scalar(schema, name))
        field = scalars[name]
        dtype = schema.fields[field].dtype
        ends = _float_ends if is_float(dtype) else _integer_ends
        ranges.append(CodeRange(field, *ends(dtype, low, high)))
    return tuple(ranges)


def codes_of(values: Array) -> Ints:
    """The code of each value of a scalar field."""
    values = widened(values)
    if values.dtype == np.uint64:
        return values.astype(np.int64) ^ LOWEST_CODE
    if values.dtype.kind != "f":
        return values.astype(np.int64)
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        bits = np.abs(values.astype(np.float64)).view(np.int64)
        codes = np.where(values < 0, -bits, bits)
    codes[np.isnan(values)] = LOWEST_CODE
    return codes


def _conditions(where: Mapping[Any, Any], branch: str) -> Iterator[Condition]:
    for name, value in where.items():
        if not isinstance(name, str):
            raise InvalidInput(f"where has the key {name!r:.100}, but takes names, {_EXAMPLE}")
        if isinstance(value, dict) and value:
            yield from _conditions(value, f"{branch}{name}.")
        else:
            yield _condition(branch + name, value)


def _condition(name: str, value: object) -> Condition:
    if not (isinstance(value, tuple) and len(value) == 2):
        number = _number(name, value)
        return Condition(name, number, number)
    low = None if value[0] is None else _number(name, value[0])
    high = None if value[1] is None else _number(name, value[1])
    if low is not None and high is not None and low > high:
        raise InvalidInput(
            f"where[{name!r:.100}] is ({low}, {high}), in which no value lies; give the low end "
            "first"
        )
    return Condition(name, low, high)


def _number(name: str, value: Any) -> Number:
    if getattr(value, "ndim", None) == 0:  # one of NumPy's or a framework's scalars
        value = value.item()
    if isinstance(value, int):
        if LOWEST_CODE <= value <= _LARGEST_UINT:
            return int(value)
        rule = "no field holds an integer of over 64 bits; use None for an open end"
        value = "too large"
    elif isinstance(value, float):
        if not math.isnan(value):
            return value
        rule = "NaN equals nothing; (None, None) leaves out the items that have NaN there"
    else:
        rule = "it takes a number or a bool, or a range as a tuple (low, high) with None if open"
    raise InvalidInput(f"where[{name!r:.100}] has {value!r:.100}, but {rule}")


def _in_order(conditions: list[Condition]) -> Where | None:
    if len(conditions) > MAX_CONDITIONS:
        raise InvalidInput(f"where tests {len(conditions)} fields; the limit is {MAX_CONDITIONS}")
    names = [condition.field for condition in conditions]
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise InvalidInput(f"where names {twice!r:.100} twice; give it one value or one range")
    return tuple(sorted(conditions)) or None


def _to_bound(number: Number | None) -> pb.Condition.Bound | None:
    if number is None:
        return None
    if isinstance(number, float):
        return pb.Condition.Bound(real=number)
    if number > HIGHEST_CODE:
        return pb.Condition.Bound(large_integer=number)
    return pb.Condition.Bound(integer=number)


def _from_bound(bound: pb.Condition.Bound) -> Number | None:
    kind = bound.WhichOneof("kind")
    return getattr(bound, kind) if kind else None


def _described(name: str, low: Number | None, high: Number | None) -> str:
    if low is None:
        return f"{name} is not NaN" if high is None else f"{name} <= {high}"
    if high is None:
        return f"{name} >= {low}"
    return f"{name} == {low}" if low == high else f"{low} <= {name} <= {high}"


@functools.lru_cache(maxsize=64)
def _scalar_fields(schema: Schema) -> dict[str, int]:
    return {
        field.name: number
        for number, field in enumerate(schema.fields)
        if not (field.shape or field.variable) and field.dtype.kind != "c"
    }


def _why_not_scalar(schema: Schema, name: str) -> str:
    problem = "the items have no such field"
    for field in schema.fields:
        if field.name == name:
            problem = f"that is {field}, not one real number or bool for each item"
        elif field.name.startswith((f"{name}.", f"{name}[")):
            problem = "that is a branch of several fields"
    scalars = _scalar_fields(schema)
    way_out = f"It can test {listed(scalars)}." if scalars else "Store a scalar field to test."
    return f"where names {name!r:.100}, but {problem}. {way_out}"


def _integer_ends(dtype: np.dtype[Any], low: Number | None, high: Number | None) -> tuple[int, int]:
    # Python compares an int with a float exactly, and its ints do not overflow.
    shift = -LOWEST_CODE if dtype == np.uint64 else 0
    least = LOWEST_CODE + shift
    most = HIGHEST_CODE + shift
    low = least if low is None else max(low, least)
    high = most if high is None else min(high, most)
    if low > high:
        return HIGHEST_CODE, LOWEST_CODE
    return math.ceil(low) - shift, math.floor(high) - shift


def _float_ends(dtype: np.dtype[Any], low: Number | None, high: Number | None) -> tuple[int, int]:
    return (
        _float_code(dtype, -math.inf if low is None else float(low)),
        _float_code(dtype, math.inf if high is None else float(high)),
    )


def _float_code(dtype: np.dtype[Any], end: float) -> int:
    """An end is rounded as a stored value is, so that 0.1 finds the float32 that 0.1 became."""
    size = nearest(abs(end), dtype) or abs(end)
    bits: int = struct.unpack("q", struct.pack("d", size))[0]
    return -bits if end < 0 else bits

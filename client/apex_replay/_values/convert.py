"""Turns what users pass into NumPy arrays, or says what is wrong with it."""

import dataclasses
import math
import numbers
import os
import reprlib
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from apex_replay._values.warn_once import Warn
from apex_replay_core import limits, priorities
from apex_replay_core import text_files as files
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec.schema import RAGGED_ADVICE
from apex_replay_core.dtypes import DTYPES, NAME_OF, NARROW_NAMES, common_dtype, is_narrow, widened
from apex_replay_core.errors import InvalidInput

_FLOATS = (DTYPES["float32"], DTYPES["float64"])
_INT64 = DTYPES["int64"]
# Of nested lists that are read as one array.
_MAX_LIST_VALUES = 1 << 28


class _ShortRepr(reprlib.Repr):
    """`repr` would walk all of a container, and one that shares children may have no end."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = 60
        self.maxother = 60

    def repr_instance(self, x: Any, level: int) -> str:
        holds_objects = isinstance(x, np.ndarray) and x.dtype == object
        if is_dict(x) or isinstance(x, list | tuple) or holds_objects:
            return f"{type(x).__name__}(...)"
        return super().repr_instance(x, level)


def shown(value: Any) -> str:
    """A user's value, for a message."""
    return _ShortRepr().repr(value)[:60]


def check_list_size(name: str, value: Any) -> None:
    """Refuses huge nested lists before NumPy reads them. Lists may share their children."""
    count = 1
    for _ in range(limits.DIMENSIONS + 2):  # a further axis of rows, and then the values
        if not (isinstance(value, list | tuple) and value):
            return
        count *= len(value)
        value = value[0]
        if count > _MAX_LIST_VALUES:
            raise InvalidInput(
                f"{name} is nested lists of more than {_MAX_LIST_VALUES:,} values, which is the "
                "limit; give it as an array"
            )
    raise InvalidInput(f"{name} is lists nested more than {limits.DIMENSIONS} levels deep")


def to_array(name: str, value: Any) -> Array:
    """`value` as an array of a supported dtype, in native byte order. It may share its memory."""
    if type(value) is np.ndarray and value.dtype in NAME_OF:
        return value
    try:
        array = _as_array(name, value)
    except InvalidInput:
        raise
    except Exception as error:  # the value's own code has run, and may raise anything
        raise InvalidInput(f"{name} cannot be read as an array: {error}") from error
    if array.dtype in NAME_OF:  # which spares looking up its name, as that is slow
        return array
    if array.dtype.name not in DTYPES:
        what = f"of dtype {array.dtype}" if array.ndim else f"{shown(value)}"
        raise InvalidInput(f"{name} is {what}, but must hold bools or numbers of up to 64 bits")
    return array.astype(DTYPES[array.dtype.name], copy=False)


def is_dict(value: Any) -> bool:
    """Whether `to_dict` reads it."""
    return isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__")


def to_dict(name: str, value: Any) -> dict[Any, Any]:
    """Reads a mapping by `keys()`, since a TensorDict iterates over its rows."""
    try:
        if not isinstance(value, Mapping):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return value if type(value) is dict else dict(value)
    except Exception as error:
        raise InvalidInput(f"{name} cannot be read as a dict: {error}") from error


def _as_array(name: str, value: Any) -> Array:
    if is_dict(value):
        raise InvalidInput(f"{name} is {shown(value)}, but must be a number or an array")
    if hasattr(value, "detach"):  # PyTorch, which may need grad or be on a device
        return _from_torch(value)
    if not isinstance(value, list | tuple):
        return np.asarray(value)
    check_list_size(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidInput(f"{name} cannot be read as an array: {error} {RAGGED_ADVICE}") from None
    except (TypeError, RuntimeError):
        return _stacked(name, value)
    if is_narrow(array.dtype):  # NumPy may have rounded elements of other dtypes to it
        return _stacked(name, value)
    if array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        exact = np.array(value, object)
        if ((exact != array.astype(object)) & ~np.isnan(array)).any():
            raise InvalidInput(f"{name} holds large integers that share no dtype with the rest")
    return array


def _from_torch(tensor: Any) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in NARROW_NAMES:
        return np.asarray(tensor.numpy(force=True))
    # PyTorch gives NumPy none of these, so their bits cross as integers.
    dtype = DTYPES[name]
    integers = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
    return np.asarray(tensor.detach().view(integers).numpy(force=True)).view(dtype)


def _stacked(name: str, elements: Any) -> Array:
    arrays = [to_array(name, element) for element in elements]
    dtype = common_dtype(array.dtype for array in arrays)
    return np.asarray([array.astype(dtype, copy=False) for array in arrays])


def cast(name: str, array: Array, dtype: np.dtype[Any], owner: str, warn: Warn) -> Array:
    """`array` as `dtype`, which is that of `owner`.

    A float may be rounded to a narrower float, with a warning. Any other change is refused.
    """
    if array.dtype == dtype:
        return array
    if dtype in _FLOATS and is_narrow(array.dtype):
        with np.errstate(invalid="ignore"):  # for a signalling NaN
            return array.astype(dtype)
    with np.errstate(all="ignore"):
        given = widened(array)
        result = _as_type(given, dtype)
        held = widened(result)
        back = _as_type(held, given.dtype)
    # A negative integer comes back whole from an unsigned type, but is another number there.
    kept = (back == given) & ((held.real < 0) == (given.real < 0))
    # A float8 turns what it cannot hold into NaN, which may by chance come back as that number.
    kept = np.where(np.isnan(held), np.isnan(given), kept)
    if kept.all():
        return result
    if given.dtype.kind in "fc" and held.dtype.kind in "fc":
        kept |= np.isfinite(held) & ((dtype.kind == "c") | (given.imag == 0))
    if not kept.all():
        raise InvalidInput(
            f"{name} is {array.dtype}, but {owner} has {dtype}, which cannot hold its value "
            f"{array.flat[int(kept.argmin())]}. Give {name} a dtype that holds all of its values "
            "from the table's first insert on."
        )
    warn(
        f"rounding {name.removeprefix('next_')}",
        f"{name} is {array.dtype}, but {owner} has {dtype}, so its values are rounded to that",
    )
    return result


def _as_type(array: Array, dtype: np.dtype[Any]) -> Array:
    """`astype`, without NumPy's warning about an imaginary part."""
    return (array if dtype.kind == "c" else array.real).astype(dtype)


def real_array(name: str, value: Any) -> Array:
    array = to_array(name, value)
    if array.dtype.kind == "c":
        raise InvalidInput(f"{name} is {array.dtype}, but must be real")
    return array


def _column(name: str, array: Array, count: int, broadcast: bool) -> Array:
    if array.shape == (count,):
        return array
    if array.shape == (count, 1) or (count == 1 and not array.ndim):
        return array.reshape(count)
    if broadcast and not array.ndim:
        return np.full(count, array)
    wanted = (
        "be one number" if count == 1 else f"have {count} values, as ({count},) or ({count}, 1)"
    )
    raise InvalidInput(f"{name} has shape {array.shape}, but must {wanted}")


def real_column(name: str, value: Any, count: int, broadcast: bool = False) -> Array:
    return _column(name, real_array(name, value), count, broadcast)


def finite_column(
    name: str, value: Any, count: int, limit: float = limits.PRIORITY, broadcast: bool = False
) -> Floats:
    """A new float64 array of `count` finite values."""
    if not (type(value) is np.ndarray and value.shape == (count,) and value.dtype in _FLOATS):
        value = real_column(name, value, count, broadcast)
    column: Floats = value.astype(np.float64)
    priorities.check(name, column, limit)
    return column


def finite_number(name: str, value: Any, limit: float = limits.PRIORITY) -> float:
    if isinstance(value, (float, int, np.float32)) and -limit <= (number := _float(value)) <= limit:
        return number
    return float(finite_column(name, value, 1, limit)[0])


def _float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def flag_column(name: str, value: Any, count: int) -> Bools:
    column = _column(name, to_array(name, value), count, broadcast=True)
    if column.dtype != np.bool_ and not ((column == 0) | (column == 1)).all():
        raise InvalidInput(f"{name} is {shown(value)}, but must be true or false (or 1 or 0)")
    return column.astype(np.bool_, copy=False)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False or type(value) is np.bool_:
        return bool(value)
    return bool(flag_column(name, value, 1)[0])


def key_column(value: Any) -> Ints:
    """A new int64 array of keys. Whether they can be keys is for `keys.check` to say."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype == _INT64:
        return value.copy()
    array = key_array(value)
    return _column("keys", array, len(array) if array.ndim else 1, False)


def key_array(value: Any) -> Ints:
    """As `key_column`, for keys of any shape."""
    array = to_array("keys", value)
    if array.size and (array.dtype.kind not in "iu" or array.dtype.itemsize != 8):
        raise InvalidInput(
            f"keys are {array.dtype}, which cannot hold a key; pass them as they came, in int64. "
            "JAX cuts int64 to 32 bits without a warning, so keep keys off the device."
        )
    return array.astype(np.int64, order="C")


def whole_option(name: str, value: Any, low: int, high: int) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or value != int(value):
        raise InvalidInput(
            f"{name} is {shown(value)}, but must be a whole number, {low} to {high:,}"
        )
    return int(value)


def real_option(name: str, value: Any, low: float, high: float) -> float:
    number = finite_number(name, value)
    if not low <= number <= high:
        raise InvalidInput(f"{name} is {shown(value)}, but must be from {low:g} to {high:g}")
    return number


def choice_option(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, whatever the letter case, dashes and underscores; an enum's name counts."""

    def letters(text: str) -> str:
        return text.strip().lower().replace("_", "").replace("-", "")

    spelled = getattr(value, "name", value)
    for choice in choices:
        if isinstance(spelled, str) and letters(spelled) == letters(choice):
            return choice
    raise InvalidInput(
        f"{name} is {shown(value)}, but must be one of {', '.join(map(repr, choices))}"
    )


def path_option(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise InvalidInput(f"{name} is {shown(value)}, but must be a path")
    if mistake := files.escape_in(value):
        raise InvalidInput(f"{name} {mistake}")
    return Path(os.path.expanduser(value))

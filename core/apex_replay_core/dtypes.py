"""The dtypes that items and params may have: NumPy's numbers, and the narrow floats of ml_dtypes.

The narrow floats are bfloat16 and the float8 kinds. NumPy does not take them for floats: the `kind`
of most is "V", they have no buffer for `memoryview`, and `can_cast` claims that they hold integers
which they cannot. So code tests with `is_float`, computes with `widened` values, and copies bytes.
"""

import functools
import importlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from apex_replay_core.arrays import Array
from apex_replay_core.errors import InvalidInput

_NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
NARROW_NAMES = (
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e5m3fnu"),
)
# The names of the dtypes in use, since `dtype.name` is slow. `DTYPES[name]` adds a narrow float.
NAME_OF: dict[np.dtype[Any], str] = {np.dtype(name): name for name in _NUMPY_NAMES}


@functools.cache
def _named(name: str) -> np.dtype[Any]:
    if name in _NUMPY_NAMES:
        return np.dtype(name)
    if name not in NARROW_NAMES:
        raise KeyError(name)
    # It is imported only here, so that programs with no narrow float do not wait for it.
    ml_dtypes = importlib.import_module("ml_dtypes")
    if not hasattr(ml_dtypes, name):
        raise InvalidInput(f"ml_dtypes {ml_dtypes.__version__} has no {name}; upgrade that package")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    NAME_OF[dtype] = name
    return dtype


class _DtypesByName(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _named(name)

    def __contains__(self, name: object) -> bool:
        return name in _NUMPY_NAMES or name in NARROW_NAMES

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY_NAMES + NARROW_NAMES)

    def __len__(self) -> int:
        return len(_NUMPY_NAMES) + len(NARROW_NAMES)


DTYPES: Mapping[str, np.dtype[Any]] = _DtypesByName()


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in NARROW_NAMES


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_narrow(dtype)


def widened(array: Array) -> Array:
    """A narrow float's values in float32, which holds them all exactly. Other arrays stay."""
    if not is_narrow(array.dtype):
        return array
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        return array.astype(np.float32)


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """As `np.result_type`, which would put two kinds of float8, or a uint8, into one float8."""
    distinct = set(dtypes)
    if len(distinct) > 1:
        distinct = {DTYPES["float32"] if is_narrow(each) else each for each in distinct}
    return np.result_type(*distinct)


def precision_bits(dtype: np.dtype[Any]) -> int:
    """Of a float: it holds no odd integer above 2 to this power."""
    finfo = importlib.import_module("ml_dtypes").finfo if is_narrow(dtype) else np.finfo
    return int(finfo(dtype).nmant) + 1


def nearest(number: float, dtype: np.dtype[Any]) -> float:
    """The number as a float of this dtype holds it, or the number itself if it is out of range."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = float(np.float64(number).astype(dtype))
    return rounded if math.isfinite(rounded) else number

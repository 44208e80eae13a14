"""Names for the array types, and conversions between arrays and bytes fields."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apex_replay_core.errors import InvalidInput

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Buffer = bytes | memoryview

if sys.byteorder != "little":
    raise ImportError("apex-replay needs a little-endian machine: arrays travel as they are stored")


def keep_freed_memory() -> None:
    """Has glibc keep up to 60 MiB of freed memory, rather than pay page faults to get it back.

    It keeps twice the largest allocation that it has seen freed, so this makes and frees one.
    """
    np.empty(30 << 20, np.uint8)


def from_bytes(name: str, data: Buffer, dtype: type[np.generic], count: int | None = None) -> Array:
    """A read-only view of a bytes field that must hold whole values: `count` of them, if given."""
    check_count(name, data, dtype, count)
    return np.frombuffer(data, dtype)


def check_count(name: str, data: Buffer, dtype: type[np.generic], count: int | None) -> None:
    kind = np.dtype(dtype)
    if len(data) % kind.itemsize or (count is not None and len(data) != count * kind.itemsize):
        wanted = "a whole number of" if count is None else count
        raise InvalidInput(f"{name} has {len(data)} bytes, but must hold {wanted} {kind} values")


def byte_rows(array: Array) -> Bytes:
    """The array as (rows, bytes a row); a view if it is C-contiguous."""
    width = array.size // len(array) if len(array) else 0
    return np.ascontiguousarray(array).reshape(len(array), width).view(np.uint8)


def typed_rows(rows: Bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The inverse of `byte_rows`."""
    return rows.view(dtype).reshape(len(rows), *shape)


def interleave(columns: Sequence[Array], count: int) -> Bytes:
    """Records back to back, each made of one row of every column. Columns must be C-contiguous."""
    record = _record_dtype(tuple(column.nbytes // count for column in columns))
    records = np.empty(count, record)
    for name, column in zip(record.names or (), columns, strict=True):
        if column.size:
            records[name] = np.frombuffer(column, record[name])
    return records.view(np.uint8)


@functools.lru_cache(maxsize=64)
def _record_dtype(field_bytes: tuple[int, ...]) -> np.dtype[Any]:
    """Each field is one opaque value, which NumPy copies several times faster than its bytes."""
    return np.dtype([("", f"V{size}") for size in field_bytes])

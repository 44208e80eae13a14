"""The layout of WriteRequest.values: the new values of some items, a field after another."""

import math
from collections.abc import Sequence

import numpy as np

from apex_replay_core.arrays import Array, Buffer, Bytes, Ints, byte_rows, typed_rows
from apex_replay_core.codec import values
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.nest import Field
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput

_SIZE_BYTES = 8  # before the values of a variable field, for each of them


def row_bytes(columns: FieldValues, rows: Ints) -> Ints:
    """What each of these rows takes, once it is packed."""
    sizes = np.zeros(len(rows), np.int64)
    for column in columns.values():
        if column.dtype == object:
            cell_bytes = values.cell_sizes(column[rows]) + _SIZE_BYTES
            sizes += cell_bytes.sum(axis=tuple(range(1, column.ndim)))
        else:
            sizes += column.itemsize * math.prod(column.shape[1:])
    return sizes


def pack(parts: Sequence[tuple[FieldValues, Ints]], out: Bytes) -> None:
    """Fills `out` with some rows of each part. All have the same fields, in C-contiguous arrays."""
    at = 0
    for field, first in sorted(parts[0][0].items()):
        if first.dtype == object:
            cells = np.concatenate([columns[field][rows] for columns, rows in parts])
            packed = b"".join([values.cell_sizes(cells).tobytes(), *cells.flat])
            out[at : at + len(packed)] = np.frombuffer(packed, np.uint8)
            at += len(packed)
            continue
        for columns, rows in parts:
            source = byte_rows(columns[field])
            target = out[at : at + len(rows) * source.shape[1]]
            # In its default mode, `take` would first gather into a temporary array.
            source.take(rows, axis=0, out=target.reshape(len(rows), source.shape[1]), mode="clip")
            at += len(target)


def unpack(schema: Schema, fields: Sequence[int], items: int, data: Buffer) -> dict[int, Array]:
    """Checks only the sizes. The arrays of fields that are not variable are views of it."""
    left = np.frombuffer(data, np.uint8)
    columns = {}
    for number in fields:
        field = schema.fields[number]
        if field.variable:
            columns[number], left = _cells(field, items, left)
        else:
            own, left = _front(field, items * field.size_bytes, left)
            rows = own.reshape(items, field.size_bytes)
            columns[number] = typed_rows(rows, field.dtype, field.shape)
    if len(left):
        raise InvalidInput(f"values has {len(left):,} bytes more than its fields take")
    return columns


def _cells(field: Field, items: int, data: Bytes) -> tuple[Array, Bytes]:
    """A variable field's cells, and the bytes that follow them."""
    own, data = _front(field, items * math.prod(field.shape) * _SIZE_BYTES, data)
    sizes = own.copy().view(np.int64).reshape(items, *field.shape)
    if ((sizes < 0) | (sizes > len(data))).any():
        raise InvalidInput(f"values has a size that no value of {field.name} in it can have")
    own, data = _front(field, int(sizes.sum()), data)
    return values.split(own, sizes), data


def _front(field: Field, size_bytes: int, data: Bytes) -> tuple[Bytes, Bytes]:
    if size_bytes > len(data):
        raise InvalidInput(f"values ends {size_bytes - len(data):,} bytes short of {field.name}")
    return data[:size_bytes], data[size_bytes:]

"""The records that hold later values of stored columns (table/stored_columns.py).

One record has all of the given columns for its items, so no reader finds only a part of a write.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay_core.arrays import Array, Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.values import cell_sizes
from apex_replay_proto.v1.storage_pb2 import Columns, Record
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.stored_columns import KEY_BYTES, ColumnRows, FrozenRows

RECORD_BYTES = 4 << 20


def entries(columns: Sequence[FrozenRows]) -> Iterator[Entry]:
    """Records of about RECORD_BYTES, or of one larger item. Any thread may iterate."""
    if not columns:
        return
    item_keys = _all_keys([column.keys for column in columns])
    step = items_in_record(sum(column.row_bytes + KEY_BYTES for column in columns))
    for start in range(0, len(item_keys), step):
        some = item_keys[start : start + step]
        read = [
            ColumnRows(column.column, column.keys[rows], column.read(rows))
            for column in columns
            if (rows := _between(column.keys, some)).start < rows.stop
        ]
        yield from map(entry_of, _split_by_size(read, some))


def items_in_record(item_bytes: int) -> int:
    return max(RECORD_BYTES // max(item_bytes, 1), 1)


def entry_of(columns: Sequence[ColumnRows]) -> Entry:
    record = Record(columns=Columns())
    found = []
    for name, item_keys, values in columns:
        is_variable = values.dtype.hasobject
        record.columns.columns.add(name=name, keys=item_keys.tobytes(), is_variable=is_variable)
        if is_variable:
            sizes = cell_sizes(values).astype(np.uint32)
            found.append(Block(len(item_keys), sizes.tobytes(), b"".join(values.flat)))
        else:
            found.append(Block(len(item_keys), np.ascontiguousarray(values).reshape(-1).data))
    return Entry(record, found)


def rows_in(entry: Entry) -> list[ColumnRows]:
    """For a record that `parsing.parse` has checked."""
    found = []
    for column, block in zip(entry.record.columns.columns, entry.blocks, strict=True):
        item_keys = from_bytes("keys", column.keys, np.int64)
        values = _cells(block) if column.is_variable else np.frombuffer(block.records, np.uint8)
        found.append(ColumnRows(column.name, item_keys, values.reshape(len(item_keys), -1)))
    return found


def _cells(block: Block) -> Array:
    stops = np.frombuffer(block.records, np.uint32).cumsum(dtype=np.int64).tolist()
    pool = memoryview(block.pool)
    cells = (bytes(pool[start:stop]) for start, stop in itertools.pairwise([0, *stops]))
    return np.fromiter(cells, object, len(stops))


def _split_by_size(columns: list[ColumnRows], item_keys: Ints) -> Iterator[list[ColumnRows]]:
    """Variable values may be far larger than their column's mean."""
    sizes = np.zeros(len(item_keys), np.int64)
    for column in columns:
        if column.values.dtype.hasobject:
            own = cell_sizes(column.values).reshape(len(column.keys), -1).sum(axis=1)
            sizes[item_keys.searchsorted(column.keys)] += own
    edges = np.flatnonzero(np.diff(sizes.cumsum() // RECORD_BYTES)) + 1
    for some in np.split(item_keys, edges):
        parts = (column.only(_between(column.keys, some)) for column in columns)
        yield [part for part in parts if len(part.keys)]


def _all_keys(rising: list[Ints]) -> Ints:
    return rising[0] if len(rising) == 1 else np.unique(np.concatenate(rising))


def _between(rising_keys: Ints, some: Ints) -> slice:
    """The rows of the keys from the first of `some` to its last."""
    start, stop = rising_keys.searchsorted([some[0], some[-1] + 1]).tolist()
    return slice(start, stop)

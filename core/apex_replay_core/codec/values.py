"""The values of variable fields, each a frame of the kind VALUE in a block's pool.

A writer holds such a field as *cells*: an array of `bytes` objects, with one for each value. A
reader first finds where its values lie, in a ValueColumn, and then copies each once.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from mmap import mmap

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Array, Buffer, Bytes, Ints
from apex_replay_core.codec import kernels, objects
from apex_replay_core.codec.kernels.twin import HEADER, KIND_SHIFT, SEGMENT_SHIFT, VALUE
from apex_replay_core.codec.nest import OBJECTS, TEXT, Field, decode_text
from apex_replay_core.errors import InvalidInput

Segment = mmap | bytearray | Buffer
EMPTY_FRAME = HEADER.pack(VALUE << KIND_SHIFT, 0, 0)
_CONTENT_CHECKS: dict[int, Callable[[Buffer], object]] = {TEXT: decode_text, OBJECTS: objects.check}


def object_array(values: Iterable[object], shape: tuple[int, ...] = (-1,)) -> Array:
    return np.fromiter(values, object).reshape(shape)


def cell_sizes(cells: Array) -> Ints:
    return np.fromiter(map(len, cells.flat), np.int64, cells.size).reshape(cells.shape)


def split(joined: Bytes, sizes: Ints) -> Array:
    """Cells of these sizes, out of their bytes back to back."""
    data = joined.data
    edges = itertools.pairwise([0, *sizes.cumsum().tolist()])
    return object_array((bytes(data[start:stop]) for start, stop in edges), sizes.shape)


def frames_of(columns: Sequence[Array], at: int) -> tuple[list[Array], list[bytes]]:
    """The references of these cells, and the pieces of a pool from `at` with each value once."""
    offsets = dict.fromkeys(itertools.chain.from_iterable(cells.flat for cells in columns), 0)
    pieces = []
    for value in offsets:
        offsets[value] = at
        at = at + HEADER.size + len(value)
        pieces += [HEADER.pack(VALUE << KIND_SHIFT | len(value), len(value), 0), value]
    found = (np.fromiter(map(offsets.get, cells.flat), np.uint32, cells.size) for cells in columns)
    return [own.reshape(len(columns[0]), -1) for own in found], pieces


def sizes_at(segments: Sequence[Segment], places: Ints) -> Ints:
    """A place is a frame's segment << SEGMENT_SHIFT | its offset."""
    sizes = np.empty(places.shape, np.int64)
    try:
        kernels.active.value_sizes(segments, np.ascontiguousarray(places), sizes)
    except ValueError as error:
        raise InvalidInput(f"a block is malformed: {error}") from None
    return sizes


def check(field: Field, pool: Buffer, references: Array) -> Ints:
    """Refuses values that are not of their field's kind. Returns each item's bytes of them."""
    assert field.variable
    sizes = sizes_at([pool], references.astype(np.int64))
    if (sizes % field.variable.element_bytes).any():
        raise InvalidInput(f"a value of {field.name} is no whole number of its elements")
    if field.variable.kind in _CONTENT_CHECKS:
        bodies = (references + np.int64(HEADER.size)).reshape(-1).tolist()
        distinct = dict(zip(bodies, sizes.reshape(-1).tolist(), strict=True))
        check_contents(field, (memoryview(pool)[at : at + size] for at, size in distinct.items()))
    totals: Ints = sizes.sum(axis=1)
    return totals


def check_contents(field: Field, found: Iterable[Buffer]) -> None:
    if field.variable and (check_one := _CONTENT_CHECKS.get(field.variable.kind)):
        try:
            for value in found:
                check_one(value)
        except InvalidInput as error:
            raise InvalidInput(f"{field.name}: {error}") from None


def check_item_bytes(what: str, size_bytes: int) -> None:
    if size_bytes > limits.ITEM_BYTES:
        raise InvalidInput(
            f"{what} has {size_bytes:,} bytes, but the limit for an item is {limits.ITEM_BYTES:,}"
        )


class ValueColumn:
    """Where the values of some items' variable field lie. One thread uses it.

    It holds on to the memory that it is given, which must not change until the values are read.
    """

    def __init__(self, field: Field, items: int) -> None:
        self.field = field
        self._places = np.zeros((items, *field.shape), np.int64)
        self._segments: list[Segment] = [EMPTY_FRAME]

    def put(self, rows: slice | Array, segments: Sequence[Segment], places: Array) -> None:
        first = np.int64(len(self._segments) << SEGMENT_SHIFT)
        self._places[rows] = (first + places).reshape(len(places), *self.field.shape)
        self._segments += segments

    def joined(
        self, rows: slice = slice(None), allocate: Callable[[int], Bytes] | None = None
    ) -> tuple[Bytes, Ints]:
        """These rows' values back to back, and the size of each."""
        places = self._places[rows]
        sizes = sizes_at(self._segments, places)
        joined = allocate(int(sizes.sum())) if allocate else np.empty(sizes.sum(), np.uint8)
        kernels.active.join_values(self._segments, places, joined)
        return joined, sizes

    def cells(self, rows: slice = slice(None)) -> Array:
        """Values that lie in one place are one object."""
        places, which = np.unique(self._places[rows].reshape(-1), return_inverse=True)
        sizes = sizes_at(self._segments, places)
        kernels.active.join_values(
            self._segments, places, joined := np.empty(sizes.sum(), np.uint8)
        )
        return split(joined, sizes)[which].reshape(self._places[rows].shape)

"""The arrays that blocks are decoded into."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from apex_replay._values import variable
from apex_replay_core.arrays import Bytes, Ints, keep_freed_memory, typed_rows
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block, Placer
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.values import ValueColumn
from apex_replay_core.errors import Unavailable

_RECYCLED_FROM_BYTES = 256 << 10
# Enough for all that a learner has fetched ahead, or some of it would be fresh every time.
_SPARE_BYTES = 512 << 20
_SPARES = 32


class Recycler:
    """Hands out memory again once nothing refers to it.

    Fresh memory costs a page fault for every page, which takes longer than decoding into it.
    It owns the spare memory, and any thread may use it with no lock.
    """

    def __init__(self) -> None:
        self._spares: dict[int, Bytes] = {}  # by id, the longest unused first
        keep_freed_memory()  # for gRPC's buffers, which come from malloc

    def empty(self, rows: int, width: int) -> Bytes:
        size = rows * width
        if size < _RECYCLED_FROM_BYTES:
            return np.empty((rows, width), np.uint8)
        memory = self._spare(size)
        # NumPy makes `array` the base of every view of it, since its own base is no array. So it
        # lives exactly as long as any view or tensor of it does.
        array = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(array, self._keep, memory).atexit = False
        return array.reshape(rows, width)

    def flat(self, size: int) -> Bytes:
        """With room to spare, so that the memory also fits a later batch of a similar size."""
        return self.empty(1, 1 << size.bit_length() if size < _SPARE_BYTES else size)[0, :size]

    def allocator(self, schema: Schema, rows: int) -> Callable[[], list[Any]]:
        """A function that gives an array for each field, or a ValueColumn."""
        kinds = [((rows, *field.shape), field.dtype) for field in schema.fields]
        if schema.variable:
            return lambda: Columns(schema, rows, self).arrays
        if rows * max(schema.field_bytes) < _RECYCLED_FROM_BYTES:
            return lambda: list(itertools.starmap(np.empty, kinds))
        return lambda: [
            np.empty(shape, dtype)
            if rows * size < _RECYCLED_FROM_BYTES
            else typed_rows(self.empty(rows, size), dtype, shape[1:])
            for (shape, dtype), size in zip(kinds, schema.field_bytes, strict=True)
        ]

    def _spare(self, size: int) -> Bytes:
        # No lock: `_keep` may run in any thread at any time, and a dict's methods are atomic.
        for name, memory in reversed(self._spares.copy().items()):
            if size <= len(memory) < 2 * size and self._spares.pop(name, None) is not None:
                return memory
        return np.empty(size, np.uint8)

    def _keep(self, memory: Bytes) -> None:
        """Drops the longest unused spares, or sizes that nobody wants would stay for ever."""
        self._spares[id(memory)] = memory
        size = 0
        for newer, (name, spare) in enumerate(reversed(self._spares.copy().items())):
            size += len(spare)
            if newer >= _SPARES or (size > _SPARE_BYTES and newer >= 2):
                self._spares.pop(name, None)


class Columns:
    """Owns the arrays of some items while one thread decodes into them."""

    def __init__(self, schema: Schema, items: int, recycler: Recycler) -> None:
        self.schema = schema
        self.received_bytes = 0
        self._recycler = recycler
        self._bytes: list[Any] = [
            ValueColumn(field, items) if field.variable else recycler.empty(items, size)
            for field, size in zip(schema.fields, schema.field_bytes, strict=True)
        ]
        self.arrays: list[Any] = [
            column if field.variable else typed_rows(column, field.dtype, field.shape)
            for column, field in zip(self._bytes, schema.fields, strict=True)
        ]

    def fill(self, received: Iterable[Block], items: int, rows: Ints | None) -> None:
        """Decodes the `items` items of one call into these rows, or else into the first ones."""
        placer = Placer(items)
        for block in received:
            positions = placer.place(block)
            self.received_bytes += block.size_bytes
            blocks.decode(
                self.schema, block, self._bytes, positions if rows is None else rows[positions]
            )
        if not placer.is_complete:
            raise Unavailable("the shard ended its answer before the last item")

    def data(self, rows: slice = slice(None)) -> dict[str, Any]:
        """Call it before the blocks' memory is used again: variable fields still point there."""
        return data_of(self.schema, self.arrays, rows, self._recycler)


def data_of(schema: Schema, arrays: list[Any], rows: slice, recycler: Recycler) -> dict[str, Any]:
    return schema.build(
        [
            variable.read(own, rows, recycler.flat) if isinstance(own, ValueColumn) else own[rows]
            for own in arrays
        ]
    )

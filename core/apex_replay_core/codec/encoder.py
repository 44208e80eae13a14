"""Turns columns of items into blocks, deciding what stays in the records and what is pooled."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bytes, Ints, byte_rows, interleave
from apex_replay_core.codec import kernels
from apex_replay_core.codec.blocks import Block, Split, layout_of
from apex_replay_core.codec.nest import Field
from apex_replay_core.codec.pool import Pool, image_stride
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import writable_among
from apex_replay_core.codec.stacks import StackFinder

# Below these sizes, a frame's header and references would cost about what pooling saves.
_MIN_SHARED_BYTES = 33
_MIN_UNSHARED_BYTES = 512
# A block aims at the first size, if it compresses as the last did. It grows to hold enough items
# that the observations which it shares with its neighbours are a small part of it. The second size
# is its limit before compression.
_BLOCK_BYTES = 2 << 20
_MAX_BLOCK_BYTES = 32 << 20
_ENOUGH_ITEMS = 128
# Float images count as the bytes that they became in the last block, up to this factor.
_MOST_SHRINKAGE = 4
FEWEST_ITEMS_IN_FINAL_BLOCK = 64
# From this size on, an image takes so long to encode that a block of fewer items is final too.
_LARGE_IMAGE_VALUES = 1 << 16
FEWEST_LARGE_IMAGES = 16
# The most that the distinct values of variable fields take in a block, beside its first item's.
_VALUE_BYTES = 4 << 20


class Source:
    """Arrays that several items share, in order of time: array i is at table[rows[i], at:].

    One that is longer than a row goes on in the rows that follow. It never changes.
    """

    def __init__(
        self,
        table: Bytes,
        at: int,
        rows: Ints,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        is_in_episodes: bool = False,
    ) -> None:
        self.table = table
        self.at = at
        self.rows = rows
        self.dtype = dtype
        self.shape = shape
        self.is_in_episodes = is_in_episodes  # so that if any arrays are equal, some neighbours are
        self.array_bytes = dtype.itemsize * math.prod(shape)


class Pick(NamedTuple):
    """A column of a source's arrays. `which` is (items,), or (items, steps) for sequences."""

    source: Source
    which: Ints

    def arrays(self) -> Array:
        source = self.source
        table = source.table
        size = source.array_bytes
        rows = source.rows.take(self.which.reshape(-1))
        if size == table.shape[1]:
            picked = table.take(rows, axis=0)
        elif size < table.shape[1]:
            picked = table[rows, source.at : source.at + size]
        else:
            windows = sliding_window_view(table.reshape(-1), size)
            picked = windows[rows * table.shape[1] + source.at]
        return picked.view(source.dtype).reshape(self.which.shape + source.shape)


Column = Array | Pick


def rows_of(column: Column, rows: slice | Ints) -> Column:
    return Pick(column.source, column.which[rows]) if isinstance(column, Pick) else column[rows]


def arrays_of(column: Column) -> Array:
    return column.arrays() if isinstance(column, Pick) else column


class Encoder:
    """Encodes the items of one schema.

    It owns what it has learnt of them: which fields are frame stacks, and how well they compress.
    One thread uses it at a time, with no lock.
    """

    def __init__(self, schema: Schema, writable: Sequence[str] = ()) -> None:
        self.schema = schema
        self.set_writable(writable)
        self._finders: dict[tuple[int, tuple[int, ...]], StackFinder] = {}
        self._most_frames = limits.FRAMES_PER_ITEM - layout_of(schema, ()).values  # of an item
        # So few items always fit one block, and say little of how well a full one compresses.
        few_items = min(FEWEST_ITEMS_IN_FINAL_BLOCK, _BLOCK_BYTES // schema.item_bytes)
        self._few_items = 0 if schema.variable else few_items
        self._compression = 1.0  # of the last block: its size before, over its size after
        self._most_bytes = _MAX_BLOCK_BYTES  # more, while float images are stored as bytes
        self._final_items = fewest_in_final_block(schema)

    def set_writable(self, names: Sequence[str]) -> None:
        """The table keeps its writable fields raw, so they are left as they are in the records."""
        self._raw = writable_among(self.schema, names)
        groups = (
            [field for field in group if field not in self._raw]
            for group in fields_to_pool(self.schema)
        )
        self._groups = [group for group in groups if group]

    def blocks(
        self, columns: Sequence[Column], items: int, max_items: int, shards: int = 1
    ) -> Iterator[Block]:
        """Blocks of similar size, in order, out of one column for each field of the schema.

        Sent in turn to this many `shards`, they give each the same number of items, to within one,
        unless they have to be cut for their values. The column of a variable field is its cells.
        """
        if items <= min(self._few_items, max_items) and shards <= 1:
            yield self.block(list(columns), items)
            return
        sources = {column.source for column in columns if isinstance(column, Pick)}
        size = sum(len(source.rows) * source.array_bytes for source in sources)
        size += sum(column.nbytes for column in columns if not isinstance(column, Pick))
        item_bytes = max(size // items, 1)
        aim = max(int(_BLOCK_BYTES * self._compression), _ENOUGH_ITEMS * item_bytes)
        fitting = min(aim, self._most_bytes) // item_bytes
        fitting = min(fitting, limits.DECODED_BYTES // self.schema.item_bytes)
        count = -(-items // max(min(fitting, max_items), 1))
        count = min(count + -count % max(shards, 1), items)
        smallest, larger = divmod(items, count)
        for number in range(count):
            start = number * smallest + min(number, larger)
            size = smallest + (number < larger)
            for rows in self._cut_by_values(columns, start, start + size):
                block = self.block([rows_of(c, rows) for c in columns], rows.stop - rows.start)
                self._compression = max(block.items * item_bytes / block.size_bytes, 1.0)
                decoded_bytes = layout_of(self.schema, block.splits).decoded_bytes
                shrinkage = min(self.schema.item_bytes / decoded_bytes, _MOST_SHRINKAGE)
                self._most_bytes = int(_MAX_BLOCK_BYTES * shrinkage)
                yield block

    def _cut_by_values(self, columns: Sequence[Column], start: int, stop: int) -> Iterator[slice]:
        own = (arrays_of(columns[field])[start:stop] for field in self.schema.variable)
        cells = [each.reshape(stop - start, -1) for each in own]
        if cells and sum(map(len, set().union(*(each.flat for each in cells)))) > _VALUE_BYTES:
            seen = set[bytes]()
            size = 0
            for row, values in enumerate(np.concatenate(cells, axis=1).tolist(), start):
                size += sum(map(len, set(values) - seen)) if seen else 0
                if size > _VALUE_BYTES:
                    yield slice(start, row)
                    start = row
                    seen = set()
                    size = 0
                seen.update(values)
        yield slice(start, stop)

    def block(self, columns: list[Column], items: int) -> Block:
        """One block of all these items, however large. It changes the list."""
        for group in self._groups:
            _merge_sources(columns, group)
        pooled: dict[Source, dict[int, Ints]] = {}
        for field, column in enumerate(columns):
            if field in self._raw:
                continue
            if isinstance(column, Pick) and column.source.array_bytes >= _MIN_SHARED_BYTES:
                pooled.setdefault(column.source, {})[field] = column.which.reshape(items, -1)
        arrays = [index.shape[1] for picks in pooled.values() for index in picks.values()]
        max_parts = self._most_frames // max(sum(arrays), 1)
        # The store merges blocks of a few steps with their neighbours, and compresses them anew.
        has_sequences = sum(arrays) > len(arrays)
        pool = Pool(is_final=has_sequences or items >= self._final_items)
        references: dict[Split, Array] = {}
        for source, picks in pooled.items() if max_parts else ():
            references |= self._pool(pool, source, picks, max_parts)

        splits = tuple(sorted(references))
        layout = layout_of(self.schema, splits)
        if layout.variable:
            found = pool.add_values([arrays_of(columns[field]) for field in layout.variable])
            for field, own in zip(layout.variable, found, strict=True):
                columns[field] = own
        pieces = [np.ascontiguousarray(arrays_of(columns[field])) for field in layout.offsets]
        pieces += [references[split] for split in splits]
        if items == 1:
            records = b"".join([piece.tobytes() for piece in pieces])
        else:
            records = interleave(pieces, items).tobytes()
        return Block(items, records, pool.tobytes(), splits)

    def _pool(
        self, pool: Pool, source: Source, picks: dict[int, Ints], max_parts: int
    ) -> dict[Split, Array]:
        picked = np.concatenate([index.reshape(-1) for index in picks.values()], dtype=np.int64)
        used = np.empty_like(picked)
        ranks = np.empty_like(picked)
        used = used[: kernels.active.rank_distinct(picked, used, ranks)]
        data = source.table.reshape(-1)
        offsets = source.rows.take(used) * source.table.shape[1]
        offsets += source.at
        key = (min(picks), source.shape)
        if key not in self._finders:
            self._finders[key] = StackFinder(source.shape, source.dtype.itemsize, max_parts)
        cut = self._finders[key].cut(data, offsets)
        data, offsets = cut.frames(data, offsets)
        repeat = cut.parts > 1 or (len(picks) > 1 and not source.is_in_episodes)
        stacks = pool.add_scaled(data, offsets, cut.frame_shape, source.dtype, repeat)
        scaled = stacks is not None
        if stacks is None:
            stride = image_stride(cut.frame_shape, source.dtype)
            stacks = pool.add(data, offsets, cut.frame_bytes, stride, source.is_in_episodes)
        references = {}
        start = 0
        of_stacks = stacks.astype(np.uint32).reshape(-1, cut.parts)
        for field, index in picks.items():
            own = ranks[start : start + index.size]
            start = start + index.size
            split = Split(field, index.shape[1], cut.outer, cut.parts, scaled)
            references[split] = of_stacks.take(own, axis=0).reshape(len(index), -1)
        return references


def fewest_in_final_block(schema: Schema) -> int:
    """With fewer items, a block is worth merging with its neighbours."""
    if large_image_values(schema.fields[group[0]] for group in fields_to_pool(schema)):
        return FEWEST_LARGE_IMAGES
    return FEWEST_ITEMS_IN_FINAL_BLOCK


def large_image_values(fields: Iterable[Field]) -> int:
    """The values in the images among these fields, or 0 if together they are not large."""
    values = sum(math.prod(field.shape) for field in fields if len(field.shape) > 1)
    return values if values >= _LARGE_IMAGE_VALUES else 0


def fields_to_pool(schema: Schema) -> list[list[int]]:
    """The fields worth pooling, each with its "next_" twin if it has one."""
    groups: dict[object, list[int]] = {}
    for index, (path, dtype, shape, variable) in enumerate(schema.fields):
        if variable:
            continue
        stem = tuple(step.removeprefix("next_") if isinstance(step, str) else step for step in path)
        groups.setdefault((stem, dtype, shape), []).append(index)
    return [
        sorted(group, key=lambda index: len(schema.fields[index].name))
        for group in groups.values()
        if schema.field_bytes[group[0]]
        >= (_MIN_SHARED_BYTES if len(group) > 1 else _MIN_UNSHARED_BYTES)
    ]


def _merge_sources(columns: list[Column], group: list[int]) -> None:
    """Makes the group's plain columns picks from one source, where equal frames will meet."""
    arrays = [column for field in group if not isinstance(column := columns[field], Pick)]
    if len(arrays) < len(group):
        return
    joined = np.stack(arrays, axis=1) if len(group) > 1 else arrays[0]
    table = byte_rows(joined).reshape(len(joined) * len(group), -1)
    source = Source(table, 0, np.arange(len(table)), joined.dtype, arrays[0].shape[1:])
    for place, field in enumerate(group):
        columns[field] = Pick(source, source.rows[place :: len(group)])

"""Encodes the items of many blocks as one, as well as if they had been inserted together.

The items keep their order. Equal frames are kept once, and each stream's frames are put next to
each other, since a chain holds only what changed from one frame to the next. Frames are decoded
once each, not once for each item that has them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Array, Bytes, Ints
from apex_replay_core.codec import frame_decoding, scaled_frames
from apex_replay_core.codec.blocks import Block, Layout, Split, layout_of
from apex_replay_core.codec.encoder import fields_to_pool
from apex_replay_core.codec.pool import MIN_COMPRESSED_BYTES, Pool, image_stride
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.stacks import Cut, StackFinder, first_equal
from apex_replay_core.codec.values import ValueColumn
from apex_replay_server.table.store.groups import Group
from apex_replay_server.table.store.located import Located

# A block has one time of insertion, so only blocks whose times are this close may be merged.
MAX_SPREAD_US = 60_000_000
# Items that came as stacks are decoded whole to check their cut only if they take this little.
_MOST_CHECKED_BYTES = 32 << 20
_COMPARED_PAIRS = 32


class Merged(NamedTuple):
    block: Block
    layout: Layout
    born_us: int  # the mean of its items' times
    decoded_bytes: int  # of its records and its distinct frames: the work of merging it again
    streams: int  # that its items came in, as far as that shows


class _Frames(NamedTuple):
    """The decoded frames of some fields. `of_items` has a row of indices into `offsets`."""

    data: Bytes
    offsets: Ints
    of_items: Ints
    size: int
    are_scaled: bool = False  # they are still the bytes of float images


class Merger:
    """Owns what it has learnt of one schema's frame stacks. It has no lock."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._field_groups = fields_to_pool(schema)
        # So many for each field keep an item within the limit, whichever fields are pooled.
        values = layout_of(schema, ()).values
        self._most_frames = (limits.FRAMES_PER_ITEM - values) // len(schema.fields)
        self._finders: dict[tuple[int, int], StackFinder] = {}  # by field and rows

    def merge(self, items: Located, episodes: Ints | None = None, is_final: bool = True) -> Merged:
        """The items must be in memory. `episodes` names each one's episode, if they are steps."""
        schema = self.schema
        groups = items.stored_groups()
        count = len(items.places)
        model = max(groups, key=lambda group: (_has_stacks(group.layout), group.items)).layout
        pool = Pool(is_final)
        references: dict[Split, Array] = {}
        decoded_bytes = 0
        stream_counts = []
        for fields, split in self._pooled_fields(model):
            frames, cut = self._frames_of(groups, fields, split, count)
            frames = _without_repeats(frames)
            if frames.size < MIN_COMPRESSED_BYTES:  # such frames form no chains
                order = np.flatnonzero(np.bincount(frames.of_items.reshape(-1)))
            else:
                streams = _streams_of(frames.of_items, episodes)
                stream_counts.append(int(np.count_nonzero(streams == np.arange(count))))
                order = _chain_order(frames, streams)
            in_pool = np.empty(len(frames.offsets), np.uint32)
            dtype = schema.fields[split.field].dtype
            in_pool[order], scaled = _add(pool, frames, order, cut.frame_shape, dtype)
            found = in_pool[frames.of_items]
            decoded_bytes += len(order) * cut.frame_bytes // (dtype.itemsize if scaled else 1)
            for field, own in zip(fields, np.hsplit(found, len(fields)), strict=True):
                references[Split(field, split.rows, cut.outer, cut.parts, scaled)] = own

        layout = layout_of(schema, tuple(sorted(references)))
        fixed = [field for field in layout.offsets if field not in schema.variable]
        pieces = [items.field_bytes(schema, field, groups) for field in fixed]
        if layout.variable:
            pieces += pool.add_values([_cells(schema, groups, f, count) for f in layout.variable])
        pieces += [np.ascontiguousarray(references[split]) for split in layout.splits]
        records = np.concatenate([piece.view(np.uint8) for piece in pieces], axis=1)
        block = Block(count, records.reshape(-1).data, pool.tobytes(), layout.splits)
        first_us = items.born_us.item(0)
        born_us = first_us + int((items.born_us - first_us).mean())
        decoded_bytes = max(decoded_bytes + records.size, block.size_bytes)
        return Merged(block, layout, born_us, decoded_bytes, max(stream_counts, default=count))

    def _pooled_fields(self, model: Layout) -> list[tuple[list[int], Split]]:
        """The groups of fields that share frames, each with the split that the `model` suggests."""
        grouped = {field for fields in self._field_groups for field in fields}
        groups = self._field_groups + [[field] for field in model.pooled if field not in grouped]
        splits = {split.field: split for split in model.splits}
        found = []
        for fields in groups:
            split = splits.get(fields[0], Split(fields[0]))
            if split.rows > self._most_frames or self._array_shape(split) is None:
                split = Split(split.field)
            found.append((fields, split))
        return found if self._most_frames else []

    def _array_shape(self, split: Split) -> tuple[int, ...] | None:
        """That of each of a field's `rows` arrays, or None if the field's first axis has others."""
        shape = self.schema.fields[split.field].shape
        if split.rows == 1:
            return shape
        return shape[1:] if shape[:1] == (split.rows,) else None

    def _frames_of(
        self, groups: Sequence[Group], fields: list[int], split: Split, count: int
    ) -> tuple[_Frames, Cut]:
        """Decodes these fields as frames: those of their stacks, if they turn out to be stacks."""
        schema = self.schema
        key = (split.field, split.rows)
        if key not in self._finders:
            shape = self._array_shape(split) or ()
            itemsize = schema.fields[key[0]].dtype.itemsize
            max_parts = self._most_frames // split.rows
            self._finders[key] = StackFinder(shape, itemsize, max_parts, is_interleaved=True)
        finder = self._finders[key]
        finder.suggest(split.outer, split.parts)
        is_small = count * schema.item_bytes <= _MOST_CHECKED_BYTES
        cut = finder.current
        as_cut = split._replace(outer=cut.outer, parts=cut.parts)
        if split.parts > 1 and not (is_small and finder.would_learn_from(count)):
            return _decode_frames(schema, groups, fields, as_cut, count), cut
        if split.scaled and split == as_cut and not finder.is_due(count):
            finder.count_block(count)
            return _decode_frames(schema, groups, fields, split, count), cut
        arrays = _decode_frames(schema, groups, fields, Split(split.field, split.rows), count)
        cut = finder.cut(arrays.data, arrays.offsets)
        of_items = arrays.of_items[:, :, None] * cut.parts + np.arange(cut.parts)
        data, offsets = cut.frames(arrays.data, arrays.offsets)
        return _Frames(data, offsets, of_items.reshape(count, -1), cut.frame_bytes), cut


def _add(
    pool: Pool, frames: _Frames, order: Ints, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Ints, bool]:
    """Adds these distinct frames. Gives their references, and whether they are scaled frames."""
    offsets = frames.offsets[order]
    if frames.are_scaled:
        dtype = np.dtype(np.uint8)
    elif (found := pool.add_scaled(frames.data, offsets, shape, dtype, repeat=False)) is not None:
        return found, True
    stride = image_stride(shape, dtype)
    return pool.add_distinct(frames.data, offsets, frames.size, stride), frames.are_scaled


def _has_stacks(layout: Layout) -> bool:
    return any(split.rows * split.parts > 1 for split in layout.splits)


def _cells(schema: Schema, groups: Sequence[Group], field: int, count: int) -> Array:
    column = ValueColumn(schema.fields[field], count)
    for group in groups:
        column.put(group.rows, group.segments, group.frame_places(field))
    return column.cells()


def _decode_frames(
    schema: Schema, groups: Sequence[Group], fields: list[int], split: Split, count: int
) -> _Frames:
    """The frames that these fields would have with this split: scaled, only if all are so."""
    per_field = split.rows * split.parts
    size = schema.field_bytes[split.field] // per_field
    if split.scaled and all(_has_split(group, fields, split) for group in groups):
        size = size // schema.fields[split.field].dtype.itemsize + 1
    else:
        split = split._replace(scaled=False)
    of_items = np.empty((count, len(fields) * per_field), np.int64)
    tables = []
    done = 0
    for group in groups:
        if _has_split(group, fields, split):
            table, indices = _distinct_frames(group, fields, size)
        elif _has_split(group, fields, split._replace(scaled=True)):
            dtype = schema.fields[split.field].dtype
            scaled, indices = _distinct_frames(group, fields, size // dtype.itemsize + 1)
            table = np.empty((len(scaled), size), np.uint8)
            scaled_frames.to_floats(scaled, table.view(dtype))
        else:
            arrays = np.stack([group.field_bytes(field) for field in fields], axis=1)
            woven = arrays.reshape(-1, split.outer, split.parts, size // split.outer)
            table = woven.swapaxes(1, 2).reshape(-1, size)
            indices = np.arange(len(table))
        of_items[group.rows] = done + indices.reshape(group.items, -1)
        tables.append(table)
        done += len(table)
    data = (np.concatenate(tables) if len(tables) > 1 else tables[0]).reshape(-1)
    return _Frames(data, np.arange(0, len(data), size), of_items, size, split.scaled)


def _has_split(group: Group, fields: list[int], split: Split) -> bool:
    return all(split._replace(field=field) in group.layout.splits for field in fields)


def _distinct_frames(group: Group, fields: list[int], size: int) -> tuple[Bytes, Ints]:
    """Decodes each stored frame of these fields once. Also gives each reference's row."""
    places = np.concatenate([group.frame_places(field) for field in fields], axis=1)
    places, indices = np.unique(places.reshape(-1), return_inverse=True)
    return frame_decoding.each_once(group.segments, places, size), indices


def _without_repeats(frames: _Frames) -> _Frames:
    """Makes the items refer only to the first of equal frames."""
    first = first_equal(frames.data, frames.offsets, frames.size)
    return frames._replace(of_items=first[frames.of_items])


def _chain_order(frames: _Frames, streams: Ints) -> Ints:
    """The distinct frames by stream, unless neighbours are more alike in order of arrival."""
    by_arrival = _in_order_of_first_use(frames.of_items)
    if (np.diff(streams) >= 0).all():
        return by_arrival
    by_stream = _in_order_of_first_use(frames.of_items[streams.argsort(kind="stable")])
    return min(by_stream, by_arrival, key=lambda order: _changed_bytes(frames, order))


def _streams_of(of_items: Ints, episodes: Ints | None) -> Ints:
    """For each item, the first item of its stream.

    Outside episodes, an item follows the one that brought the newest of the frames that it shares
    with earlier items. Environments share some frames too, as after a reset, so an item has at most
    one follower among those that bring a new frame.
    """
    if episodes is not None:
        return _first_of_equal(episodes)
    count, width = of_items.shape
    items = np.arange(count)
    bringers = _first_of_equal(of_items.reshape(-1)).reshape(count, width) // width
    brings_any = (bringers == items[:, None]).any(axis=1)
    before = np.where(bringers < items[:, None], bringers, -1).max(axis=1)
    followers = np.flatnonzero(brings_any & (before >= 0))
    followed, first = np.unique(before[followers], return_index=True)
    streams = np.where(brings_any, items, before)
    streams[followers[first]] = followed
    while (streams[streams] != streams).any():  # each round doubles how far back an item looks
        streams = streams[streams]
    return streams


def _first_of_equal(values: Ints) -> Ints:
    """[7, 3, 7] gives [0, 1, 0]."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]


def _in_order_of_first_use(of_items: Ints) -> Ints:
    used = of_items.reshape(-1)
    return used[np.sort(np.unique(used, return_index=True)[1])]


def _changed_bytes(frames: _Frames, order: Ints) -> int:
    """Between typical neighbours in this order. A mean would be swayed by one reset."""
    offsets = frames.offsets[order]
    step = max(len(order) // _COMPARED_PAIRS, 1) | 1  # odd, as the number of streams is often even
    pairs = zip(offsets[:-1:step].tolist(), offsets[1::step].tolist(), strict=True)
    data = frames.data
    size = frames.size
    changed = [np.count_nonzero(data[a : a + size] != data[b : b + size]) for a, b in pairs]
    return int(sorted(changed)[len(changed) // 2]) if changed else 0

"""The open tail: a store's newest blocks, which wait to be merged into one.

A block of a few items is wasteful. It has a row to itself, and repeats the frames of its
neighbours, perhaps uncompressed. The store keeps such blocks as they came, so that their items can
be drawn at once, and merges them in two stages:

1. The new blocks become one *short* block, as soon as they take a noticeable part of the memory.
2. The short blocks become one that is final, once that holds many steps of each stream.

Blocks that a writer has encoded well gain nothing from that, and go past the tail. It tells most of
them by their long streams, and finds out about the others by trying.

A merge changes only where the items' bytes lie. Their numbers, slots and keys stay.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import ENDS, NAME, Layout
from apex_replay_core.codec.encoder import fewest_in_final_block, fields_to_pool
from apex_replay_core.codec.scaled_frames import is_image
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.episodes.run_list import RUN_BYTES
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import ROW_BYTES, BlockList, ListedBlock
from apex_replay_server.table.store.item_times import ItemTimes
from apex_replay_server.table.store.located import Located
from apex_replay_server.table.store.merging import MAX_SPREAD_US, Merger

# New blocks are merged when there are FEWEST_NEW and they take this fraction of the table's memory,
# or else at the other two limits.
_NEW_FRACTION = 1 / 10
FEWEST_NEW = 8
_MOST_NEW = 128
_MOST_NEW_DECODED_BYTES = 8 << 20
# Short blocks are merged early, when all but the first take this fraction, or there are this many.
_SHORT_FRACTION = 1 / 10
_MOST_SHORT = 32
# A block is final at any of these sizes. The last bounds the time that one merge takes.
_FINAL_STEPS_PER_STREAM = 96
FINAL_ITEMS = 4096
_FINAL_BYTES = 2 << 20
_FINAL_DECODED_BYTES = 16 << 20
# The oldest block stays until its last item has left. In a small table that would waste much, so it
# is encoded again once the items that it has lost are this fraction of the table's.
_MOST_GONE = 1 / 10
# The items of a final block decode to up to this multiple of its distinct frames.
_USES_OF_A_FRAME = 8
# A limit on bytes drops whole blocks, so neither a block nor the new ones may be much of it.
_BLOCKS_IN_LIMIT = 32

# A merge that leaves more than this fraction of the bytes shows that its blocks were good.
_NO_GAIN = 0.9
# Later blocks are taken to be good too, unless their items are this much larger than those were.
_TOLERANCE = 1.15
# The data may change, so that size falls by this factor with each block that goes past, until one
# is tried again. A try may raise it by the second factor.
_DECAY = 1 - 1 / 4096
_MOST_RISE = 1.25
# A block is good without a try if its streams are long: if its runs have this many steps, or else
# if its first items each bring about one new frame to each group of fields.
_LONG_RUN_STEPS = 32
_ITEMS_LOOKED_AT = 128
_FRAMES_PER_ITEM = 1.25
# What an item takes outside its block, and what a block takes here beside its row.
_SLOT_BYTES = 24
_ENTRY_BYTES = 256


class _Entry(NamedTuple):
    """A block in the tail, or the sum of several."""

    first_number: int
    first_born_us: int
    size_bytes: int  # with its runs, its row and its entry
    decoded_bytes: int
    inserted_blocks: int  # these three are of the blocks as they came
    inserted_items: int
    inserted_bytes: int  # with their runs


class Tail:
    """Owns an entry for each of the list's newest blocks. It has no lock."""

    def __init__(
        self, schema: Schema, listed: BlockList, index: Index, episodes: Episodes, times: ItemTimes
    ) -> None:
        self.merger = Merger(schema)
        self._schema = schema
        self._blocks = listed
        self._index = index
        self._episodes = episodes
        self._times = times
        self._short: list[_Entry] = []
        self._new: list[_Entry] = []
        self._new_bytes = 0
        self._new_decoded_bytes = 0
        self._streams = FINAL_ITEMS  # in the last merge
        self._field_groups = fields_to_pool(schema)
        pooled = {field for fields in self._field_groups for field in fields}
        sizes = [size for field, size in enumerate(schema.field_bytes) if field not in pooled]
        self._least_item_bytes = _SLOT_BYTES + sum(sizes)
        self._good_item_bytes: float | None = None  # in blocks that a merge would not improve
        self._final_items = fewest_in_final_block(schema)
        self._float_images = {
            index for index, field in enumerate(schema.fields) if is_image(field.shape, field.dtype)
        }
        self._unscaled: list[int] = []  # those of them that the last block has as floats

    def append(self, new: ListedBlock) -> int:
        """As `BlockList.append`. A merge that is due comes first, so its failure loses nothing."""
        block = new.block
        size = block.size_bytes
        decoded_bytes = max(block.items * new.layout.decoded_bytes, size)
        with_runs = size + RUN_BYTES * len(blocks.runs_of(block)) if block.runs else size
        is_wasteful = decoded_bytes <= _FINAL_DECODED_BYTES and self._is_wasteful(new, with_runs)
        # One float image that has no scale would make floats of all that are merged with it.
        unscaled = self._unscaled_images(new.layout) if self._float_images else self._unscaled
        if entries := self._short or self._new:
            is_far = abs(new.born_us - entries[0].first_born_us) > MAX_SPREAD_US
            if not is_wasteful or is_far or unscaled != self._unscaled:
                self.close()
            elif self._is_merge_due():
                self._merge_new()
                self._shorten_oldest()
        number = self._blocks.append(new, is_wasteful)
        self._unscaled = unscaled
        if is_wasteful:
            held = with_runs + ROW_BYTES + _ENTRY_BYTES
            inserted = 1, block.items, with_runs
            self._new.append(_Entry(new.first_number, new.born_us, held, decoded_bytes, *inserted))
            self._new_bytes += held
            self._new_decoded_bytes += decoded_bytes
        return number

    def close(self) -> None:
        """Merges all its blocks into one that is final."""
        if self._short or self._new:
            self._merge(self._short + self._new, is_final=True)

    def note_drop(self) -> None:
        """Call it when the oldest items have left memory, perhaps with blocks of the tail."""
        for _ in range(len(self._short) + len(self._new) - len(self._blocks)):
            if self._short:
                del self._short[0]
            else:
                dropped = self._new.pop(0)
                self._new_bytes -= dropped.size_bytes
                self._new_decoded_bytes -= dropped.decoded_bytes

    def _unscaled_images(self, layout: Layout) -> list[int]:
        return [s.field for s in layout.splits if s.field in self._float_images and not s.scaled]

    def _is_wasteful(self, new: ListedBlock, size_bytes: int) -> bool:
        good = self._good_item_bytes
        item_bytes = _item_bytes(size_bytes, new.block.items)
        if item_bytes <= _TOLERANCE * (good or self._least_item_bytes):
            if good:
                self._good_item_bytes = max(good * _DECAY, self._least_item_bytes)
            return False
        if self._has_long_streams(new):
            self._good_item_bytes = item_bytes  # which spares the next blocks that look
            return False
        return True

    def _has_long_streams(self, new: ListedBlock) -> bool:
        block = new.block
        layout = new.layout
        if block.items < self._final_items or not layout.splits:
            return False
        if block.runs:
            runs = blocks.runs_of(block)
            if self._final_items < _LONG_RUN_STEPS:  # then it is enough to have a single stream
                return bool(runs[:-1, ENDS].all()) or block.items >= self._final_items * len(runs)
            return block.items >= _LONG_RUN_STEPS * len(runs)
        count = min(block.items, _ITEMS_LOOKED_AT)
        first = block._replace(items=count, records=block.records[: count * layout.record_bytes])
        frames = set(blocks.references_of(layout, first)[:, layout.values :].ravel().tolist())
        return len(frames) <= _FRAMES_PER_ITEM * count * max(len(self._field_groups), 1)

    def _is_merge_due(self) -> bool:
        count = len(self._new)
        size = self._new_bytes
        if count >= _MOST_NEW or self._new_decoded_bytes >= _MOST_NEW_DECODED_BYTES:
            return True
        if size >= self._bytes_in_limit():
            return True
        return count >= FEWEST_NEW and size > _NEW_FRACTION * (self._table_bytes() - size)

    def _merge_new(self) -> None:
        """Merges the new blocks, and the short ones with them if that is due too."""
        short = self._short
        total = _sum(self._short + self._new)
        items = self._index.span.stop - total.first_number
        enough = min(_FINAL_STEPS_PER_STREAM * self._streams, FINAL_ITEMS)
        short_bytes = sum(entry.size_bytes for entry in short)
        is_final = (
            (items >= enough and total.inserted_blocks >= FEWEST_NEW)
            or total.decoded_bytes - self._new_decoded_bytes >= _FINAL_DECODED_BYTES
            or short_bytes >= min(_FINAL_BYTES, self._bytes_in_limit())
        )
        later_bytes = sum(entry.size_bytes for entry in short[1:])
        is_wasteful = later_bytes > _SHORT_FRACTION * (self._table_bytes() - self._new_bytes)
        if is_final or is_wasteful or len(short) >= _MOST_SHORT:
            self._merge(short + self._new, is_final)
        else:
            self._merge(self._new, is_final=False)

    def _shorten_oldest(self) -> None:
        index = self._index
        oldest = self._blocks.oldest()
        if len(self._blocks) == len(self._short):
            return  # it is a short block, whose next merge leaves out the items that are gone
        live = range(index.span.start, oldest.first_number + oldest.block.items)
        has_lost_many = live.start - oldest.first_number > _MOST_GONE * len(index)
        decoded_bytes = len(live) * oldest.layout.decoded_bytes
        if has_lost_many and decoded_bytes <= _USES_OF_A_FRAME * _FINAL_DECODED_BYTES:
            merged = self.merger.merge(*self._located(live))
            new = ListedBlock(merged.block, merged.layout, live.start, merged.born_us)
            self._blocks.replace_oldest(new)

    def _located(self, span: range) -> tuple[Located, Ints | None]:
        """These items, and the names of their episodes if they are steps."""
        numbers = np.arange(span.start, span.stop)
        names = self._episodes.labels(numbers)[:, NAME] if self._schema.has_episodes else None
        return self._blocks.locate(self._index.blocks_of(numbers), numbers), names

    def _merge(self, entries: list[_Entry], is_final: bool) -> None:
        """`entries` are the newest: all the new ones, and none or all of the short ones."""
        index = self._index
        total = _sum(entries)
        span = range(max(total.first_number, index.span.start), index.span.stop)
        items, names = self._located(span)
        merged = self.merger.merge(items, names, is_final)
        new = ListedBlock(merged.block, merged.layout, span.start, merged.born_us)
        if len(entries) > 1:
            self._times.keep(np.arange(span.start, span.stop), items.born_us)
        index.set_block(span, self._blocks.replace_newest(len(entries), new, not is_final))

        if len(entries) > len(self._new):
            self._short = []
        self._new = []
        self._new_bytes = self._new_decoded_bytes = 0
        size = merged.block.size_bytes
        self._streams = merged.streams
        if names is not None:
            self._episodes.sort_newest(span.start)
            size += RUN_BYTES * len(np.unique(names))
        if is_final:
            self._learn(total, _item_bytes(size, len(span)))
        else:
            held = size + ROW_BYTES + _ENTRY_BYTES
            self._short.append(total._replace(size_bytes=held, decoded_bytes=merged.decoded_bytes))

    def _learn(self, total: _Entry, merged_item_bytes: float) -> None:
        """Notes whether these blocks gained from their merge."""
        count = total.inserted_blocks
        good = self._good_item_bytes
        item_bytes = _item_bytes(total.inserted_bytes / count, total.inserted_items / count)
        if merged_item_bytes < _NO_GAIN * item_bytes:
            self._good_item_bytes = None
        elif good:
            self._good_item_bytes = max(min(item_bytes, _MOST_RISE * good), good)
        elif count > 1:  # a block by itself cannot show what its neighbours would share
            self._good_item_bytes = item_bytes

    def _table_bytes(self) -> int:
        return self._blocks.segments.used_bytes + _SLOT_BYTES * len(self._index)

    def _bytes_in_limit(self) -> int:
        segments = self._blocks.segments
        return min(segments.max_bytes, segments.budget_bytes) // _BLOCKS_IN_LIMIT


def _item_bytes(block_bytes: float, items: float) -> float:
    return (block_bytes + ROW_BYTES) / items + _SLOT_BYTES


def _sum(entries: list[_Entry]) -> _Entry:
    numbers, born_us, *sizes = zip(*entries, strict=True)
    return _Entry(numbers[0], born_us[0], *map(sum, sizes))

"""The open tail: a store's newest blocks, which wait to be merged into one.

A block of a few items is wasteful. It has a row to itself, and repeats the frames of its
neighbours, perhaps uncompressed. The store keeps such blocks as they came, so that their items can
be drawn at once, and merges them in two stages:

1. The new blocks become one *short* block, as soon as they take a noticeable part of the memory.
2. The short blocks become one that is final, once that holds many steps of each stream.

A merge changes only where the items' bytes lie. Their numbers, slots and keys stay.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core.codec.blocks import NAME, Block
from apex_replay_core.codec.encoder import fields_to_pool
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.index import Index
from apex_replay_server.table.store.block_list import ROW_BYTES, BlockList, ListedBlock
from apex_replay_server.table.store.merging import MAX_SPREAD_US, Merger

# New blocks are merged when there are FEWEST_NEW and they take this fraction of the table's memory,
# or else at the other two limits.
_NEW_FRACTION = 1 / 10
FEWEST_NEW = 8
_MOST_NEW = 128
_MOST_NEW_DECODED_BYTES = 8 << 20
# Short blocks are merged early, when all but the first take this fraction, or there are this many.
_SHORT_FRACTION = 1 / 16
_MOST_SHORT = 32
# A block is final with a quarter of the table's items, within these bounds; or at these sizes. The
# second size bounds the time that one merge takes.
FEWEST_FINAL_ITEMS = 128
_MOST_FINAL_ITEMS = 4096
_FINAL_BYTES = 2 << 20
_FINAL_DECODED_BYTES = 16 << 20
# A limit on bytes drops whole blocks, so neither a block nor the new ones may be much of it.
_BLOCKS_IN_LIMIT = 32

# A block goes to the tail if its items take this much more than those of a merged block did.
_WASTEFUL = 1.15
# The data may change, so that figure falls by this factor with each block that goes past the tail,
# until one is tried again. One merge may raise it by the second factor, if it had so many items.
_DECAY = 1 - 1 / 4096
_MOST_RISE = 1.25
_TELLING_ITEMS = 64
# A block of this many items is as good as a merged one, if its writer has compressed it at all.
_LARGE_ITEMS = 1024
_COMPRESSED = 0.9
# What an item takes outside its block, and what a block takes here beside its row.
_SLOT_BYTES = 24
_ENTRY_BYTES = 256


class _Entry(NamedTuple):
    """A block in the tail, or the sum of several."""

    first_number: int
    first_born_us: int
    size_bytes: int  # with its row and its entry
    decoded_bytes: int
    inserted_blocks: int


class Tail:
    """Owns an entry for each of the list's newest blocks. It has no lock."""

    def __init__(self, schema: Schema, blocks: BlockList, index: Index, episodes: Episodes) -> None:
        self.merger = Merger(schema)
        self._schema, self._blocks, self._index, self._episodes = schema, blocks, index, episodes
        self._short: list[_Entry] = []
        self._new: list[_Entry] = []
        self._new_bytes = 0
        self._new_decoded_bytes = 0
        pooled = {field for fields in fields_to_pool(schema) for field in fields}
        sizes = [size for field, size in enumerate(schema.field_bytes) if field not in pooled]
        self._least_item_bytes = _SLOT_BYTES + sum(sizes)
        self._merged_item_bytes: float | None = None  # the figure that _WASTEFUL is about

    def append(self, new: ListedBlock) -> int:
        """As `BlockList.append`. A merge that is due comes first, so its failure loses nothing."""
        block = new.block
        size = block.size_bytes
        decoded_bytes = max(block.items * self._schema.item_bytes, size)
        is_wasteful = self._is_wasteful(block, size, decoded_bytes)
        if entries := self._short or self._new:
            if not is_wasteful or abs(new.born_us - entries[0].first_born_us) > MAX_SPREAD_US:
                self.close()
            elif self._is_merge_due():
                self._merge_new()
        number = self._blocks.append(new, is_wasteful)
        if is_wasteful:
            size += ROW_BYTES + _ENTRY_BYTES
            self._new.append(_Entry(new.first_number, new.born_us, size, decoded_bytes, 1))
            self._new_bytes += size
            self._new_decoded_bytes += decoded_bytes
        return number

    def close(self) -> None:
        """Merges all its blocks into one that is final."""
        if self._short or self._new:
            self._merge(self._short + self._new, is_final=True)

    def note_drop(self) -> None:
        """Call it when the list has dropped its oldest blocks, which may have been the tail's."""
        for _ in range(len(self._short) + len(self._new) - len(self._blocks)):
            if self._short:
                del self._short[0]
            else:
                dropped = self._new.pop(0)
                self._new_bytes -= dropped.size_bytes
                self._new_decoded_bytes -= dropped.decoded_bytes

    def _is_wasteful(self, block: Block, size_bytes: int, decoded_bytes: int) -> bool:
        if decoded_bytes > _FINAL_DECODED_BYTES:
            return False
        if block.items >= _LARGE_ITEMS and size_bytes < _COMPRESSED * decoded_bytes:
            return False
        merged = self._merged_item_bytes
        if _item_bytes(size_bytes, block.items) > _WASTEFUL * (merged or self._least_item_bytes):
            return True
        if merged:
            self._merged_item_bytes = max(merged * _DECAY, self._least_item_bytes)
        return False

    def _is_merge_due(self) -> bool:
        count, size = len(self._new), self._new_bytes
        if count >= _MOST_NEW or self._new_decoded_bytes >= _MOST_NEW_DECODED_BYTES:
            return True
        if size >= self._bytes_in_limit():
            return True
        return count >= FEWEST_NEW and size > _NEW_FRACTION * (self._table_bytes() - size)

    def _merge_new(self) -> None:
        """Merges the new blocks, and the short ones with them if that is due too."""
        short, total = self._short, _sum(self._short + self._new)
        items = self._index.span.stop - total.first_number
        enough = min(max(len(self._index) // 4, FEWEST_FINAL_ITEMS), _MOST_FINAL_ITEMS)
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

    def _merge(self, entries: list[_Entry], is_final: bool) -> None:
        """`entries` are the newest: all the new ones, and none or all of the short ones."""
        index, total = self._index, _sum(entries)
        span = range(max(total.first_number, index.span.start), index.span.stop)
        numbers = np.arange(span.start, span.stop)
        names = self._episodes.labels(numbers)[:, NAME] if self._schema.has_episodes else None
        merged = self.merger.merge(self._blocks.locate(index.blocks_of(numbers), numbers), names)
        new = ListedBlock(merged.block, merged.layout, span.start, merged.born_us)
        index.set_block(span, self._blocks.replace_newest(len(entries), new, not is_final))

        if len(entries) > len(self._new):
            self._short = []
        self._new = []
        self._new_bytes = self._new_decoded_bytes = 0
        size = merged.block.size_bytes
        if not is_final:
            size += ROW_BYTES + _ENTRY_BYTES
            self._short.append(total._replace(size_bytes=size, decoded_bytes=merged.decoded_bytes))
        elif len(span) >= _TELLING_ITEMS or total.decoded_bytes >= _MOST_NEW_DECODED_BYTES:
            item_bytes, before = _item_bytes(size, len(span)), self._merged_item_bytes
            self._merged_item_bytes = min(item_bytes, _MOST_RISE * before) if before else item_bytes

    def _table_bytes(self) -> int:
        return self._blocks.segments.used_bytes + _SLOT_BYTES * len(self._index)

    def _bytes_in_limit(self) -> int:
        segments = self._blocks.segments
        return min(segments.max_bytes, segments.budget_bytes) // _BLOCKS_IN_LIMIT


def _item_bytes(block_bytes: int, items: int) -> float:
    return (block_bytes + ROW_BYTES) / items + _SLOT_BYTES


def _sum(entries: list[_Entry]) -> _Entry:
    numbers, born_us, sizes, decoded_sizes, inserted_blocks = zip(*entries, strict=True)
    return _Entry(numbers[0], born_us[0], sum(sizes), sum(decoded_sizes), sum(inserted_blocks))

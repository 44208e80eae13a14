"""Stored items, a block at a time, as the reader of the log yields them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, ENDS, NAME, POSITION, Block
from apex_replay_core.codec.encoder import FEWEST_ITEMS_IN_FINAL_BLOCK
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1.storage_pb2 import Items, LeasedItems
from apex_replay_server.storage import records
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.store.live_blocks import GROUP_BYTES, JOINED_FRACTION, one_block
from apex_replay_server.table.store.merging import MAX_SPREAD_US
from apex_replay_server.table.store.piece_checksums import LoggedRecord

# A join stops at these, or else at its limits on bytes.
_MOST_JOINED_ITEMS = 1 << 15
_MOST_JOINED_DECODED_BYTES = 256 << 20


class StoredBlock(NamedTuple):
    """A block whose items are all live. The arrays have an entry for each."""

    schema: Schema
    block: Block  # with no records or pool, if it was skimmed
    keys: Ints
    priorities: Floats  # as logged; see `StoredTable.later_priorities`
    born_s: float
    # How many inserts came before its first item, counting later deleted items as earlier. So the
    # numbers of the live items have no gaps, and end at the count of inserts.
    first_number: int = 0
    logged: LoggedRecord | None = None  # with a record's first live block, if it was asked for
    item_born_s: Floats | None = None  # if its items came in several inserts

    @property
    def has_gaps(self) -> bool:
        """Whether any keys between its first and its last are not its own."""
        return not records.are_consecutive(self.keys)

    def only(self, rows: Ints) -> "StoredBlock":
        """`rows` must rise."""
        block = self.block
        if len(rows) == block.items:
            return self
        if len(block.records):
            selected = blocks.select(blocks.layout_of(self.schema, block.splits), block, rows)
        else:
            selected = block._replace(items=len(rows))
        if block.runs:
            selected = selected._replace(runs=joined_runs(single_steps(block)[rows]))
        return self._replace(
            block=selected,
            keys=self.keys[rows],
            priorities=self.priorities[rows],
            item_born_s=None if self.item_born_s is None else self.item_born_s[rows],
        )

    def by_time(self) -> Iterator["StoredBlock"]:
        """A part for each insert that the block has items of."""
        if self.item_born_s is None:
            yield self
            return
        edges = np.flatnonzero(np.diff(self.item_born_s)) + 1
        for rows in np.split(np.arange(len(self.keys)), edges):
            yield self.only(rows)._replace(born_s=self.item_born_s.item(rows[0]), item_born_s=None)


def blocks_of(
    entry: Entry, record: Items | LeasedItems, item_keys: Ints, first_number: int = 0
) -> Iterator[StoredBlock]:
    schema = records.schema_of(record)
    priorities = records.priorities_of(record.priorities, len(item_keys))
    times = records.block_times(record, len(entry.blocks))
    item_times = None
    if isinstance(record, Items) and (listed := record.item_born_s):
        item_times = from_bytes("item_born_s", listed, np.float64)
    done = 0
    for block, born_s in zip(entry.blocks, times, strict=True):
        rows = slice(done, done + block.items)
        own_times = None if item_times is None else item_times[rows]
        yield StoredBlock(
            schema,
            block,
            item_keys[rows],
            priorities[rows],
            born_s,
            first_number + done,
            item_born_s=own_times,
        )
        done += block.items


def joined(found: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
    """Makes large blocks of neighbours, since a restore takes its time for each block.

    They get the mean of their times. Blocks of a few items are left for the store to encode anew.
    """
    group: list[StoredBlock] = []
    size_bytes = items = all_bytes = 0
    for each in found:
        size_bytes += each.block.size_bytes
        all_bytes += each.block.size_bytes
        items += each.block.items
        is_full = (
            size_bytes > min(GROUP_BYTES, JOINED_FRACTION * all_bytes)
            or items > _MOST_JOINED_ITEMS
            or items * each.schema.item_bytes > _MOST_JOINED_DECODED_BYTES
        )
        if group and (is_full or not _can_join(group, each)):
            yield _as_one(group)
            group = []
            size_bytes = each.block.size_bytes
            items = each.block.items
        group.append(each)
    if group:
        yield _as_one(group)


def _can_join(group: list[StoredBlock], each: StoredBlock) -> bool:
    last = group[-1]
    return (
        each.schema is last.schema
        and each.block.splits == last.block.splits
        and each.first_number == last.first_number + last.block.items
        and min(each.block.items, last.block.items) >= FEWEST_ITEMS_IN_FINAL_BLOCK
        and abs(each.born_s - group[0].born_s) * 1e6 <= MAX_SPREAD_US
    )


def _as_one(group: list[StoredBlock]) -> StoredBlock:
    first = group[0]
    if len(group) == 1:
        return first
    layout = blocks.layout_of(first.schema, first.block.splits)
    block = one_block(layout, [each.block for each in group])
    if first.block.runs:
        block = block._replace(runs=b"".join(each.block.runs for each in group))
        block = block._replace(runs=joined_runs(blocks.runs_of(block)))
    return first._replace(
        block=block,
        keys=np.concatenate([each.keys for each in group]),
        priorities=np.concatenate([each.priorities for each in group]),
        born_s=sum(each.born_s for each in group) / len(group),
        item_born_s=None,
    )


def single_steps(block: Block) -> Ints:
    """For each item of a block of steps, a run that has that step alone."""
    runs = blocks.runs_of(block)
    counts = runs[:, COUNT]
    steps: Ints = runs.repeat(counts, axis=0)
    places = np.arange(block.items) - (counts.cumsum() - counts).repeat(counts)
    steps[:, POSITION] += places
    steps[:, ENDS] &= places == steps[:, COUNT] - 1
    steps[:, COUNT] = 1
    return steps


def joined_runs(short: Ints) -> bytes:
    """These runs as `Block.runs`, each as long as it can be."""
    earlier = short[:-1]
    later = short[1:]
    is_edge = np.ones(len(short) + 1, bool)
    is_edge[1:-1] = (
        (later[:, NAME] != earlier[:, NAME])
        | (later[:, POSITION] != earlier[:, POSITION] + earlier[:, COUNT])
        | (earlier[:, ENDS] == 1)
    )
    (edges,) = is_edge.nonzero()
    runs: Ints = short[edges[:-1]]
    runs[:, COUNT] = np.add.reduceat(short[:, COUNT], edges[:-1])
    runs[:, ENDS] = short[edges[1:] - 1, ENDS]
    return runs.tobytes()

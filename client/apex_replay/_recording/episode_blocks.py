"""Encodes steps into blocks, each for one shard and with its runs. No I/O."""

from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay._recording.open_episodes import Placed
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, POSITION, Block
from apex_replay_core.codec.encoder import Column, Encoder, rows_of


def episode_blocks(
    encoder: Encoder, columns: Sequence[Column], placed: Placed, max_items: int
) -> Iterator[tuple[Block, slice | Ints, int]]:
    """Each block, the rows that it holds, and its shard."""
    counts, shards = placed.runs[:, COUNT], sorted(set(placed.shards.tolist()))
    for shard in shards:
        runs, rows, own = placed.runs, None, columns
        if len(shards) > 1:
            runs = runs[placed.shards == shard]
            rows = np.flatnonzero((placed.shards == shard).repeat(counts))
            own = [rows_of(column, rows) for column in columns]
        stops, done = runs[:, COUNT].cumsum(), 0
        for block in encoder.blocks(own, stops.item(-1), max_items):
            part, done = slice(done, done + block.items), done + block.items
            within = runs if block.items == stops[-1] else _runs_within(runs, stops, part)
            yield block._replace(runs=within.tobytes()), part if rows is None else rows[part], shard


def _runs_within(runs: Ints, stops: Ints, rows: slice) -> Ints:
    first, last = stops.searchsorted([rows.start, rows.stop - 1], "right").tolist()
    within = runs[first : last + 1].copy()
    earlier, later = rows.start - (stops[first] - runs[first, COUNT]), stops[last] - rows.stop
    within[0, POSITION] += earlier
    within[0, COUNT] -= earlier
    within[-1, COUNT] -= later
    within[-1, ENDS] &= later == 0
    return within

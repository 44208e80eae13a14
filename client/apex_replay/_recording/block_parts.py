"""Encodes columns into blocks, and says which rows each holds and which shard it is for. No I/O."""

from collections.abc import Iterator, Sequence

import numpy as np

from apex_replay._recording.open_episodes import Placed
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, POSITION, Block
from apex_replay_core.codec.encoder import Column, Encoder, rows_of

# A block, the rows that it holds, and the shard that it is for, if that matters.
Part = tuple[Block, slice | Ints, int | None]


def item_blocks(
    encoder: Encoder, columns: Sequence[Column], items: int, max_items: int, shards: int = 1
) -> Iterator[tuple[Block, slice, None]]:
    """For items that any shard can take."""
    done = 0
    for block in encoder.blocks(columns, items, max_items, shards):
        yield block, slice(done, done + block.items), None
        done += block.items


def episode_blocks(
    encoder: Encoder, columns: Sequence[Column], placed: Placed, max_items: int
) -> Iterator[Part]:
    """For steps, which go to the shards of their episodes, with their runs."""
    counts = placed.runs[:, COUNT]
    shards = sorted(set(placed.shards.tolist()))
    for shard in shards:
        runs = placed.runs
        rows = None
        own = columns
        if len(shards) > 1:
            runs = runs[placed.shards == shard]
            rows = np.flatnonzero((placed.shards == shard).repeat(counts))
            own = [rows_of(column, rows) for column in columns]
        stops = runs[:, COUNT].cumsum()
        for block, part, _ in item_blocks(encoder, own, stops.item(-1), max_items):
            within = runs if block.items == stops[-1] else _runs_within(runs, stops, part)
            yield block._replace(runs=within.tobytes()), part if rows is None else rows[part], shard


def reordered(placed: Placed, order: Ints) -> Placed:
    """For the same steps in another order, in which each episode keeps its own."""
    counts = placed.runs[:, COUNT]
    run_of_step = np.arange(len(counts)).repeat(counts)[order]
    is_first = (np.diff(order, prepend=-2) != 1) | (np.diff(run_of_step, prepend=-1) != 0)
    (firsts,) = is_first.nonzero()
    old = run_of_step[firsts]
    earlier = order[firsts] - (counts.cumsum() - counts)[old]  # steps of the old run
    runs = placed.runs[old]
    runs[:, POSITION] += earlier
    runs[:, COUNT] = np.diff(firsts, append=len(order))
    runs[:, ENDS] &= earlier + runs[:, COUNT] == counts[old]
    return placed._replace(runs=runs, shards=placed.shards[old])


def _runs_within(runs: Ints, stops: Ints, rows: slice) -> Ints:
    first, last = stops.searchsorted([rows.start, rows.stop - 1], "right").tolist()
    within = runs[first : last + 1].copy()
    earlier = rows.start - (stops[first] - runs[first, COUNT])
    later = stops[last] - rows.stop
    within[0, POSITION] += earlier
    within[0, COUNT] -= earlier
    within[-1, COUNT] -= later
    within[-1, ENDS] &= later == 0
    return within

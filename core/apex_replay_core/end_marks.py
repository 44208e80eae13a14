"""End marks, which end episodes whose last steps were sent before anyone knew that they were.

They travel as an insert of one block with no items (see Block.runs in replay.proto). So they keep
their order with a writer's steps, and are repeated, saved and resumed as those are.
"""

from collections.abc import Sequence

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, ENDS, RUN_COLUMNS, Block
from apex_replay_core.errors import InvalidInput


def block_of(episodes: Sequence[tuple[int, int]]) -> Block:
    """Takes the name of each episode, and the number of its steps."""
    runs = np.zeros((len(episodes), RUN_COLUMNS), np.int64)
    runs[:, :COUNT] = episodes
    runs[:, ENDS] = 1
    return Block(0, b"", runs=runs.tobytes())


def are_in(inserted: Sequence[Block]) -> bool:
    """Whether the blocks of an insert are end marks, rather than items."""
    return len(inserted) == 1 and not inserted[0].items and bool(inserted[0].runs)


def checked_runs(block: Block) -> Ints:
    count, spare = divmod(len(block.runs), 8 * RUN_COLUMNS)
    if not (spare or block.size_bytes or count > limits.REQUEST_ITEMS):
        runs = blocks.runs_of(block)
        if (runs[:, COUNT:] == (0, 1)).all():
            return runs
    raise InvalidInput(
        f"a block of no items can only end episodes: it must have up to {limits.REQUEST_ITEMS:,} "
        "runs, each with a count of 0 and a 1 for its end, and no records or pool"
    )

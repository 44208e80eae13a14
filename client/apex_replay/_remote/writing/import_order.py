"""Keeps an export's interleaved steps in their order of age, where that is cheap. No I/O.

A block holds each episode's steps side by side, so the order is exact only if a new block starts
wherever an episode comes up again. Short blocks are slow to send, and compress badly.
"""

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema

_MAX_ROUNDS = 64  # in a page
# Steps up to this size gain little from their neighbours. Larger ones need runs of this length.
_SMALL_ITEM_BYTES, _LONG_RUN = 256, 32


def starts_of_rounds(sources: Ints, schema: Schema) -> list[int]:
    """The rows at which to cut a page, from 0: where an episode comes up again after another."""
    firsts = np.flatnonzero(np.diff(sources, prepend=-1))
    is_small = schema.item_bytes <= _SMALL_ITEM_BYTES and not schema.variable
    if not is_small and len(sources) < _LONG_RUN * len(firsts):
        return [0]
    starts, seen = [0], set[int]()
    shortest = len(sources) // _MAX_ROUNDS
    for row, source in zip(firsts.tolist(), sources[firsts].tolist(), strict=True):
        if source in seen and row - starts[-1] >= shortest:
            starts.append(row)
            seen.clear()
        seen.add(source)
    return starts


def first_rows(sources: Ints) -> Ints:
    """For each row, the first row of its episode."""
    _, firsts, episodes = np.unique(sources, return_index=True, return_inverse=True)
    return firsts[episodes]

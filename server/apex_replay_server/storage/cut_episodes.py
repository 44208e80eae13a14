"""Tells the ends of episodes from the cuts that deletions left, in a record of format 1 or 2.

A snapshot or a compacted log of those formats marks both as ends, so an episode that has lost its
later steps would pass for a whole one. But a true end then always had one of two flags.
"""

import numpy as np

from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, ENDS, Block
from apex_replay_core.codec.schema import Schema
from apex_replay_server.storage import records
from apex_replay_server.storage.records import Entry

_FLAGS = (("terminated",), ("truncated",))


def may_have_cuts(entry: Entry) -> bool:
    """For a record of items, which may be skimmed."""
    if entry.record.items.are_ends_exact:
        return False
    return any(block.runs and blocks.runs_of(block)[:, ENDS].any() for block in entry.blocks)


def with_true_ends(entry: Entry) -> Entry:
    """The record must not be skimmed."""
    schema = records.schema_of(entry.record.items)
    return entry._replace(blocks=[_with_true_ends(schema, block) for block in entry.blocks])


def _with_true_ends(schema: Schema, block: Block) -> Block:
    runs = blocks.runs_of(block).copy()
    lasts = runs[:, COUNT].cumsum() - 1
    is_flagged = np.zeros(len(runs), np.bool_)
    for index, field in enumerate(schema.fields):
        if field.path in _FLAGS and not field.variable:
            flags = blocks.field_of(schema, block, index).reshape(block.items, -1)
            is_flagged |= (flags[lasts] == 1).any(axis=1)
    runs[:, ENDS] &= is_flagged
    return block._replace(runs=runs.tobytes())

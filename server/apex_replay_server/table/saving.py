"""A table's contents on their way to a disk, and back."""

import itertools
from collections.abc import Iterator

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.table.items import Stored
from apex_replay_server.table.store.block_store import Kept
from apex_replay_server.table.table import Table

_COUNTERS = ("sampled", "stale_updates", "refusals", "total_sample_age_s", "batches", "lead_offset")


def head_of(table: Table) -> Head:
    """All that a restart needs, beside the items."""
    counters = table.counters
    return Head(
        first_key=table.first_key,
        next_key=table.next_key,
        inserted=table.span.stop,
        deleted=counters.deleted,
        settings=table.settings,
        max_bytes=table.size_limit,
        chosen=table.options.chosen,
        allowance_bytes=table.allowance_bytes,
        **{name: getattr(counters, name) for name in _COUNTERS},
    )


def stored_now(table: Table) -> Iterator[Stored]:
    """The items that are live at this call, numbered as if there had been no holes.

    Any thread may iterate, which reads the disk if some are cold.
    """
    index, span, numbering = table.index, table.span, table.index.numbering.copy()
    runs = index.slot_runs(span)
    priorities = np.concatenate([table.selector.tree.leaves(run)[0] for run in runs])
    is_hole = np.concatenate([index.are_holes(slice(run.start, run.stop)) for run in runs])
    runs_of = table.episodes.runs_now() if table.episodes.count else None
    size = len(index)

    def live_among(numbers: range) -> Ints:
        own = np.arange(max(numbers.start, span.start), numbers.stop)
        return own[~is_hole[own - span.start]]

    def selected(found: Iterator[Kept]) -> Iterator[tuple[Kept, Ints]]:
        for kept in found:
            if len(
                live := live_among(range(kept.first_number, kept.first_number + kept.block.items))
            ):
                block = blocks.select(kept.layout, kept.block, live - kept.first_number)
                yield kept._replace(block=block), live

    cold = table.cold.blocks_now(live_among) if table.cold else iter(())
    found = itertools.chain(cold, selected(table.store.blocks_now()))

    def read() -> Iterator[Stored]:
        number = span.stop - size
        for kept, live in found:
            block = kept.block._replace(runs=runs_of(live).tobytes() if runs_of else b"")
            own_keys, own_priorities = numbering.keys(live), priorities[live - span.start]
            listed = own_keys if (np.diff(own_keys) != keys.STEP).any() else None
            yield Stored(
                block, own_priorities, own_keys.item(0), number, kept.born_us / 1e6, listed
            )
            number += len(live)

    return read()


def restore(table: Table, schema: Schema, stored: Stored, gone: int) -> None:
    """Takes back a checked block, oldest first, of which the first items are `gone`.

    It removes no item, whatever the table's limits are.
    """
    _continue_at(table, stored.first_number, stored.first_key)
    table.append(schema, stored.block, stored.priorities, stored.born_s, gone, stored.keys)
    table.keep_newest_in_memory(table.max_bytes)
    table.selector.maintain(0, stored.block.items)


def restore_priorities(table: Table, item_keys: Ints, priorities: Floats) -> None:
    slots = table.look_up(item_keys)[0]
    live = slots >= 0
    table.laws[0].set_priorities(slots[live], priorities[live])


def resume(table: Table, head: Head, next_key: int) -> None:
    """Ends a restore. New items get keys from `next_key`."""
    _continue_at(table, head.inserted, next_key)
    for name in _COUNTERS:
        setattr(table.counters, name, getattr(head, name))
    # After a loss of power, the head may count deletions that the log has lost.
    table.counters.deleted = min(head.deleted, table.span.stop - len(table.index))
    if head.batches:
        table.counters.charge(0, None)
    table.selector.catch_up()


def _continue_at(table: Table, number: int, key: int) -> None:
    """Gives the next item this key, and this number too if it is the table's first."""
    if not table.span.stop:
        table.index.restart_at(number, key)
    table.index.numbering.jump(table.span.stop, key)

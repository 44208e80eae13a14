"""Writes new values to the writable fields of stored items."""

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Ints
from apex_replay_core.codec import blocks, field_values, values
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.items import Found
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.store.located import Located, Scratch


def write(parts: Parts, item_keys: Ints, new: FieldValues) -> Ints:
    """Checks the whole write, and then makes it. Returns the distinct live keys, rising.

    Padding and stale keys are skipped. Of repeated keys, the last wins.
    """
    distinct, rows = _last_of_each(item_keys)
    keys.check(distinct, range(parts.shard.index, parts.shard.index + 1))
    schema = parts.schema
    if schema is None:  # it has been cleared or restarted, so every key is stale
        return distinct[:0]
    field_values.check(schema, parts.options.settings.writable, new, len(item_keys))
    slots, _ = parts.index.live_slots(distinct)
    is_live = slots >= 0
    writable = parts.store.writable
    if writable and is_live.any():
        # In the caller's order, so that neighbouring rows are copied together.
        order = rows[is_live].argsort()
        slots = slots[is_live][order]
        rows = rows[is_live][order]
        if new.keys() & schema.variable:
            _check_item_bytes(schema, parts.found_at(slots).items, new, rows)
        writable.write(slots, new, rows)
        for listener in parts.write_listeners:
            listener(slots, tuple(field for field in new if field in writable.fields))
    return distinct[is_live]


def _last_of_each(item_keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys but for padding, rising, and the last row that has each."""
    distinct, from_end = np.unique(item_keys[::-1], return_index=True)
    is_key = distinct != keys.NONE
    return distinct[is_key], len(item_keys) - 1 - from_end[is_key]


def rewritten(
    found: Found, schema: Schema, item_keys: Ints, new: FieldValues
) -> tuple[Found, Ints]:
    """Makes a checked write to items that have left the store, as those returned to a queue have.

    Returns the items afterwards, and the keys of those that were written.
    """
    distinct, rows = _last_of_each(item_keys)
    written, targets, sources = np.intersect1d(found.keys, distinct, return_indices=True)
    if not len(written):
        return found, written
    count = len(found.keys)
    columns = blocks.decoded_columns(schema, found.items.blocks(Scratch()), count)
    for field, array in new.items():
        own = array[rows[sources]]
        columns[field][targets] = (
            own if field in schema.variable else field_values.as_byte_rows(own)
        )
    block = blocks.plain_block(schema, columns, count)
    items = Located.in_blocks([(block, blocks.layout_of(schema, ()), 0.0)])
    items = items._replace(born_us=found.items.born_us.copy())
    return found._replace(items=items), written


def _check_item_bytes(schema: Schema, items: Located, new: FieldValues, rows: Ints) -> None:
    """Refuses values that would take an item past the limit. It reads no cold item for that."""
    sizes = np.full(len(rows), schema.item_bytes)
    for field in schema.variable:
        assert items.written is not None
        if field in new:
            sizes += values.cell_sizes(new[field][rows]).reshape(len(rows), -1).sum(axis=1)
        elif field in items.written.arrays:
            sizes += items.written.value_bytes(field)
        elif items.log is None:
            sizes += items.value_bytes(schema, [field])
    values.check_item_bytes("with this write, an item", int(sizes.max()))

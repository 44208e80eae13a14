"""Leaves only some fields of items or windows that have been found, before any is gathered."""

from collections.abc import Sequence

from apex_replay_core.codec import blocks
from apex_replay_core.codec.selection import Selection
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.groups import NO_POSITIONS, Group, Windows
from apex_replay_server.table.store.located import Located, Scratch, blocks_of, places_in


def only(found: Found, selection: Selection, plain: bool, first_position: int = 0) -> Found:
    """Sets `windows`. `first_position` counts the items that come before these in one answer."""
    if read := found.read:
        return found._replace(read=lambda: only(read(), selection, plain, first_position))
    if found.windows:  # which have been cut plain, if that was asked for
        return found._replace(windows=[group.only(selection) for group in found.windows])
    return found._replace(windows=_with_fields(found.items, selection, plain, first_position))


def only_in_parts(parts: Sequence[Found], selection: Selection, plain: bool) -> list[Found]:
    """`only`, for all the parts of one answer."""
    found = []
    done = 0
    for part in parts:
        found.append(only(part, selection, plain, done))
        done += len(part.keys)
    return found


def _with_fields(
    items: Located, selection: Selection, plain: bool, first_position: int = 0
) -> list[Windows]:
    """The items must be in memory. If `plain`, they come decoded and in order."""
    if not (plain and len(items.places)):
        groups = items.groups(first_position, selection)
        return [group for group in groups if isinstance(group, Windows)]
    schema = selection.schema
    encoded = blocks_of(items.groups(0, selection), Scratch())
    block = blocks.to_plain(schema, encoded, len(items.places))
    segments = (b"".join([block.records, block.pool]),)
    decoded = Group(segments, blocks.layout_of(schema, ()), places_in(block, 0), NO_POSITIONS)
    return [decoded.only(Selection(tuple(range(len(schema.fields))), schema, schema))]

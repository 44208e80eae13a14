"""The cards of a table's highest priorities, as JSON. Their form is private to the page.

A card has every field of its item, or says why it does not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from apex_replay_core.arrays import Array, typed_rows
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import Field, Path
from apex_replay_core.codec.schema import Schema
from apex_replay_core.health.history import ShardPoll
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.dashboard import pictures, value_text

Card = dict[str, Any]

TOP_ITEMS = 8
_DRAWN_FIELDS = 8  # further images are listed with their first values
# A card shows this many pictures and values until the user asks for all fields.
_OPEN_PICTURES = 4
_OPEN_VALUES = 10
_LEADING_OBS_FIELDS = 4
_STEP_FIELDS = ("action", "reward", "discount", "terminated", "truncated")
_COLD = "Only on disk, which this page never reads. Client.get reads it."
_TOO_LARGE = "Large fields are left out, since a shard sends at most 4 MiB for this list."


def highest(polls: Sequence[ShardPoll]) -> list[Card]:
    found = [(item, poll.seen) for poll in polls for item in poll.seen.top_items]
    found.sort(key=lambda pair: -pair[0].priority)
    return [_card(item, seen) for item, seen in found[:TOP_ITEMS]]


def _card(item: monitor_pb2.TopItem, seen: monitor_pb2.Observation) -> Card:
    card: Card = {
        "key": str(item.key),  # a JavaScript number would round it
        "shard": seen.stats.shard_index,
        "priority": value_text.number(item.priority),
        "age_s": item.age_s,
    }
    if item.is_cold:
        return card | {"reason": _COLD, "pictures": [], "values": []}
    schema = Schema.from_proto(seen.schema)
    if item.HasField("block"):
        return card | {"reason": ""} | _fields(schema, _decoded(schema, item.block))
    small = _decoded(schema.only(item.small_fields), item.small_block) if item.small_fields else {}
    return card | {"reason": _TOO_LARGE} | _fields(schema, small)


def _decoded(schema: Schema, block: replay_pb2.Block) -> dict[Path, Array]:
    """The array of each fixed field, and the cells of each variable one."""
    columns = blocks.byte_columns(schema, 1)
    blocks.decode(schema, Block.from_proto(block), columns, np.zeros(1, np.int64))
    arrays = {}
    for field, column in zip(schema.fields, columns, strict=True):
        if field.variable:
            arrays[field.path] = column.cells().reshape(-1)
        else:
            arrays[field.path] = typed_rows(column, field.dtype, field.shape)[0, ...]
    return arrays


def _fields(schema: Schema, arrays: dict[Path, Array]) -> Card:
    drawn: list[dict[str, Any]] = []
    listed = []
    for field in sorted(schema.fields, key=_rank):
        may_draw = field.path in arrays and not field.variable and len(drawn) < _DRAWN_FIELDS
        if may_draw and (picture := pictures.picture_of(arrays[field.path])):
            # next_obs mostly looks like obs.
            is_open = len(drawn) < _OPEN_PICTURES and not (drawn and field.path[0] == "next_obs")
            drawn.append(_picture(field, picture) | {"is_open": is_open})
        else:
            listed.append(field)
    # Many parts of an observation must not push the reward out of sight.
    leading = [field for field in listed if field.path[0] == "obs"][:_LEADING_OBS_FIELDS]
    listed.sort(key=lambda field: (field not in leading, field.path[0] not in _STEP_FIELDS))
    values = [
        {"name": field.name, "is_open": place < _OPEN_VALUES} | _text_of(field, arrays)._asdict()
        for place, field in enumerate(listed)
    ]
    return {"pictures": drawn, "values": values}


def _rank(field: Field) -> tuple[bool, bool]:
    """obs comes first, and next_obs last."""
    return field.path[0] != "obs", field.path[0] == "next_obs"


def _picture(field: Field, picture: pictures.Picture) -> dict[str, Any]:
    notes = [value_text.shape(field.shape)]
    if picture.has_alpha:
        notes.append("alpha left out")
    if picture.frame_count > len(picture.frames):
        notes.append(f"{len(picture.frames)} of {picture.frame_count:,} frames")
    if picture.scale:
        notes.append("scale " + " to ".join(map(value_text.number, picture.scale)))
    if not picture.is_finite:
        notes.append("has nan or inf")
    stack = picture.frames if picture.frame_count > 1 else []
    return {
        "name": field.name,
        "note": ", ".join(notes),
        "last_frame": pictures.data_url(picture.frames[-1]),
        "stack": [pictures.data_url(pictures.thumbnail(frame)) for frame in stack],
    }


def _text_of(field: Field, arrays: dict[Path, Array]) -> value_text.ValueText:
    if field.path not in arrays:
        return value_text.ValueText("", "not shown")
    if field.variable:
        return value_text.variable(field.variable, arrays[field.path])
    return value_text.array(arrays[field.path])

"""The form of an actor's `state_dict`, and of its blocks there and in a Local's snapshot. No I/O.

A state has a header that people can read, and the rest as one msgpack value with a checksum. Users
store states, so a change to any part's `state()` needs a new version here, and must still load the
earlier ones.
"""

import hashlib
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from apex_replay._recording.backlog import PendingBlock
from apex_replay._states import check_header, entry
from apex_replay._values.convert import shown
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

_VERSION = 1


class Identity(NamedTuple):
    """What the actor that loads a state must share with the one that made it."""

    kind: str
    options: dict[str, Any]  # plain values, by the names of the keywords

    def in_table(self, table: str) -> "Identity":
        """Only that table knows which of the state's items it already has."""
        return self._replace(options={**self.options, "table": table})


def pack(identity: Identity, contents: dict[str, Any] | None) -> dict[str, Any]:
    """`contents` are None for an actor that has had no step."""
    data = msgpack.packb([identity, contents])
    return {"kind": identity.kind, "version": _VERSION, "data": data, "checksum": zlib.crc32(data)}


def unpack(identity: Identity, state: Any) -> dict[str, Any] | None:
    check_header(state, identity.kind, _VERSION)
    data = entry(state, "data")
    checksum = entry(state, "checksum")
    is_whole = isinstance(data, bytes) and isinstance(checksum, int)
    if not (is_whole and zlib.crc32(data) == checksum):
        raise InvalidInput(
            "state['data'] is damaged: it does not match state['checksum']. Load the result of "
            "state_dict() unchanged, or go on without it, which loses only its unfinished items."
        )
    (kind, options), contents = msgpack.unpackb(data)
    check_header({**state, "kind": kind}, identity.kind, _VERSION)
    for name, value in identity.options.items():
        if options.get(name, value) != value:  # not every state of version 1 names its table
            raise InvalidInput(
                f"{name} is {shown(value)}, but the state is of an actor with {name}="
                f"{shown(options[name])}. Make this actor with the same options, or go on without "
                "the state, which loses only its unfinished items."
            )
    found: dict[str, Any] | None = contents
    return found


def block_state(pending: PendingBlock) -> dict[str, Any]:
    return {
        "block": pending.block.to_proto().SerializeToString(),
        "priorities": pending.priorities.astype(np.float64).tobytes(),
        "shard": pending.shard,
        "mark": pending.mark,
        "steps": pending.steps,
        "receipts": pending.receipts,
        "appended_key": pending.appended_key,
    }


def block_from(state: Mapping[str, Any], schema: Schema) -> PendingBlock:
    actor_id, mark = state["mark"]
    return PendingBlock(
        schema,
        Block.from_proto(pb.Block.FromString(state["block"])),
        np.frombuffer(state["priorities"], np.float64).copy(),
        shard=state["shard"],
        mark=(actor_id, mark),
        steps=state.get("steps", 0),
        receipts=[(receipt_id, number) for receipt_id, number in state["receipts"]],
        appended_key=state["appended_key"],
    )


def unstored_items(
    position: tuple[int, ...], in_writer: list[PendingBlock], in_log: list[PendingBlock]
) -> list[pb.UnstoredItems]:
    claim = claim_of(position, in_writer)
    return [
        pb.UnstoredItems(
            mark=claim,
            schema=pending.schema.proto,
            key_order=pending.schema.key_order,
            blocks=[pending.block.to_proto()],
            priorities=pending.priorities.astype(np.float64).tobytes(),
            receipts=[pb.Receipt(id=each, number=number) for each, number in pending.to_note()],
        )
        for pending in [*in_writer, *in_log]
        if not pending.appended_key
    ]


def claim_of(position: tuple[int, ...], blocks: list[PendingBlock]) -> int:
    """Names all that an actor holds, so that a state can tell its own copy in a snapshot."""
    waiting = sum(not block.appended_key for block in blocks)
    digest = hashlib.blake2b(msgpack.packb([position, waiting]), digest_size=8).digest()
    return int.from_bytes(digest, "little") or 1

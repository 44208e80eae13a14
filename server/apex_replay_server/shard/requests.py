"""Checks the fields of requests, and turns them into what a table takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import limits, windows
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import params_nest
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.items import Incoming, Wanted

_MAX_BLOCKS = 4096
_MAX_BATCHES = 4096


def check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidInput(f"{name}: {count:,} {unit} in one request; the limit is {limit:,}")


class Insert(NamedTuple):
    """An insert request. Its first blocks may come beside the message, which saves a copy."""

    request: pb.InsertRequest
    leading: Sequence[Block] = ()
    size_bytes: int = 0
    is_from_this_process: bool = False

    @property
    def table(self) -> str:
        return self.request.table

    @property
    def items(self) -> int:
        own = sum(block.count for block in self.request.blocks)
        return own + sum(block.items for block in self.leading)

    def check_block_count(self) -> None:
        check_count("blocks", len(self.leading) + len(self.request.blocks), "blocks", _MAX_BLOCKS)

    def incoming(self) -> Incoming:
        request, items = self.request, self.items
        if not items:
            raise InvalidInput("blocks hold no items")
        check_count("blocks", items, "items", limits.REQUEST_ITEMS)
        blocks = [*self.leading, *map(Block.from_proto, request.blocks)]
        if any(block.positions for block in blocks):
            raise InvalidInput("a block has positions, which are for responses only")
        given, is_given = np.zeros(items), np.zeros(items, bool)
        if data := request.priorities:
            given, is_given = from_bytes("priorities", data, np.float64, items), ~is_given
        if data := request.has_priority:
            is_given &= from_bytes("has_priority", data, np.uint8, items) != 0
        has_elsewhere = request.HasField("max_priority_elsewhere")
        elsewhere = request.max_priority_elsewhere if has_elsewhere else None
        are_final = request.priorities_are_final
        return Incoming(blocks, given, is_given, elsewhere, are_final, self.is_from_this_process)


def wanted_by(request: pb.SampleRequest) -> Wanted:
    check_count("counts", len(request.counts), "batches", _MAX_BATCHES)
    counts = list(request.counts)
    check_count("counts", sum(counts), "items", limits.REQUEST_ITEMS)
    reader = request.reader if request.HasField("reader") else None
    window = windows.from_proto(request.window) if request.HasField("window") else None
    how = (request.independent, request.distinct, request.allow_massless)
    return Wanted(counts, *how, reader, window, request.plain, request.ignores_min_size)


def keys_in(data: bytes) -> Ints:
    keys = from_bytes("keys", data, np.int64)
    check_count("keys", len(keys), "keys", limits.REQUEST_ITEMS)
    return keys


def updates_in(updates: pb.Updates) -> tuple[Ints, Floats]:
    """The keys, and their TD errors."""
    keys = keys_in(updates.keys)
    return keys, from_bytes("td_errors", updates.td_errors, np.float64, len(keys))


def published_nest(first: pb.PublishParamsRequest) -> tuple[pb.Node, int]:
    """The checked nest of the params that this request starts, and the bytes of their arrays."""
    if first.above_version >= 2**62:
        raise InvalidInput(f"above_version is {first.above_version}, which is no version")
    nest = params_nest(first.nest)
    size_bytes = sum(array.size_bytes for array in nest.fields())
    check_count("params", size_bytes, "bytes", limits.PARAMS_BYTES)
    return nest.to_proto(), size_bytes

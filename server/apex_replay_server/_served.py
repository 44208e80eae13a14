"""A table as it is served: with its writers' progress, its params, and who waits for it."""

import logging
import math
import time
from collections import OrderedDict

import numpy as np

from apex_replay_proto import keys, limits, transport
from apex_replay_proto.arrays import from_bytes
from apex_replay_proto.blocks import Block
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server._params import ParamsBoard
from apex_replay_server._signal import Signal
from apex_replay_server.memory.table import Incoming, Table

log = logging.getLogger("apex_replay_server")

_REMEMBERED_WRITERS = 1 << 16
_MAX_BLOCKS = 4096
_WAIT_FOR_ROOM_S = 1.0
_STILL_WAITING_S = 2.0
_WARNING_GAP_S = 600.0


def check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidInput(f"{name}: {count:,} {unit} in one request; the limit is {limit:,}")


class Served:
    def __init__(self, name: str, table: Table, instance_id: int) -> None:
        self.table = table
        self.params = ParamsBoard()
        self.room = Signal()
        self.writer_waited_at = self.reader_waited_at = -math.inf
        self._name, self._instance_id = name, instance_id
        # By writer id, the sequence number and first key of its last stored request; oldest first.
        self._writers: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._warned_at = -math.inf

    def stats(self) -> pb.Stats:
        stats, since = self.table.stats(), time.monotonic() - _STILL_WAITING_S
        stats.instance_id, stats.params_version = self._instance_id, self.params.latest.version
        stats.writers_wait = self.writer_waited_at > since
        stats.readers_wait = self.reader_waited_at > since
        return stats

    async def insert(self, request: pb.InsertRequest) -> pb.InsertResponse:
        response = pb.InsertResponse(sequence=request.sequence)
        try:
            await self._insert(request, response)
        except InvalidInput as error:
            self.table.refusals += 1
            response.refusal = str(error)
        response.stats.CopyFrom(self.stats())
        return response

    async def _insert(self, request: pb.InsertRequest, response: pb.InsertResponse) -> None:
        table = self.table
        # A repeat may arrive on a new stream while this waits, so it is looked for again after.
        if self._stored_as(request) is None and not await self._room_after(None):
            response.full = True
            return
        if (first_key := self._stored_as(request)) is None:
            if table.schema is None or request.schema_id != table.schema.id:
                response.unregistered = True
                return
            first_key = self._store(request)
        items = sum(block.count for block in request.blocks)
        if await self._room_after(first_key + keys.STEP * (items - 1)):
            response.first_key, self.writer_waited_at = first_key, -math.inf
        else:
            response.full = True

    async def _room_after(self, key: int | None) -> bool:
        if self.table.has_room_after(key):
            return True
        self.writer_waited_at = time.monotonic()
        return await self.room.until(lambda: self.table.has_room_after(key), _WAIT_FOR_ROOM_S)

    def _stored_as(self, request: pb.InsertRequest) -> int | None:
        """The first key that the request got, if it has been here before."""
        sequence, first_key = self._writers.get(request.writer_id, (-1, None))
        if request.sequence < sequence:
            raise InvalidInput(f"sequence is {request.sequence}, but {sequence} came before it")
        return first_key if request.sequence == sequence else None

    def _store(self, request: pb.InsertRequest) -> int:
        table, dropped = self.table, self.table.dropped_for_bytes
        if not request.writer_id and table.settings.sampler == transport.QUEUE:
            raise InvalidInput("writer_id is 0, but a queue must recognise a request sent again")
        first_key = table.insert(_incoming(request), time.time())
        if request.writer_id:
            self._writers[request.writer_id] = (request.sequence, first_key)
            self._writers.move_to_end(request.writer_id)
            if len(self._writers) > _REMEMBERED_WRITERS:
                self._writers.popitem(last=False)
        if (
            table.dropped_for_bytes > dropped
            and time.monotonic() > self._warned_at + _WARNING_GAP_S
        ):
            self._warned_at = time.monotonic()
            log.warning(
                "table %r: this shard's share of max_bytes, %s B, holds only %s items, so the "
                "oldest are dropped before the capacity is reached",
                *(self._name, f"{table.max_bytes:,}", f"{len(table.live):,}"),
            )
        return first_key


def _incoming(request: pb.InsertRequest) -> Incoming:
    check_count("blocks", len(request.blocks), "blocks", _MAX_BLOCKS)
    blocks = [Block.from_proto(block) for block in request.blocks]
    items = sum(block.items for block in blocks)
    if not items:
        raise InvalidInput("blocks hold no items")
    check_count("blocks", items, "items", limits.REQUEST_ITEMS)
    given, is_given = np.zeros(items), np.zeros(items, bool)
    if data := request.priorities:
        given, is_given = from_bytes("priorities", data, np.float64, items), ~is_given
    if data := request.has_priority:
        is_given &= from_bytes("has_priority", data, np.uint8, items) != 0
    has_elsewhere = request.HasField("max_priority_elsewhere")
    elsewhere = request.max_priority_elsewhere if has_elsewhere else None
    return Incoming(blocks, given, is_given, elsewhere, request.priorities_are_final)

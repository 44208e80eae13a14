"""A table as it is served: with its journal, if it has one, and who waits for it."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_proto import keys, limits, names
from apex_replay_proto.arrays import Bools, Floats, Ints, from_bytes
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory.items import Incoming
from apex_replay_server.shard.fit import FitWarnings
from apex_replay_server.shard.traffic import Traffic
from apex_replay_server.shard.writer_fairness import WriterFairness
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.signal import Signal

log = logging.getLogger("apex_replay_server")

_MAX_BLOCKS = 4096
_WAIT_FOR_ROOM_S = 1.0
_STILL_WAITING_S = 2.0
_WARNING_GAP_S = 60.0


def check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidInput(f"{name}: {count:,} {unit} in one request; the limit is {limit:,}")


class Insert(NamedTuple):
    """A request, whose first blocks were taken off it without a copy."""

    request: pb.InsertRequest
    leading: Sequence[Block] = ()
    size_bytes: int = 0

    @property
    def table(self) -> str:
        return self.request.table

    def blocks(self) -> list[Block]:
        check_count("blocks", len(self.leading) + len(self.request.blocks), "blocks", _MAX_BLOCKS)
        return [*self.leading, *map(Block.from_proto, self.request.blocks)]


class TableService:
    def __init__(
        self, name: str, contents: Contents, journal: Journal | None, instance_id: int
    ) -> None:
        self.contents, self.table, self.params = contents, contents.table, contents.params
        self.room = Signal()
        self.traffic, self.fairness = Traffic(), WriterFairness()
        self.writer_waited_at = self.reader_waited_at = -math.inf
        self._name, self._journal, self._instance_id = name, journal, instance_id
        self._fit = FitWarnings(name, self.table, journal)
        self._disk_problem, self._warned_at = "", -math.inf

    def stats(self) -> pb.Stats:
        stats, since = self.table.stats(), time.monotonic() - _STILL_WAITING_S
        stats.instance_id, stats.params_version = self._instance_id, self.params.latest.version
        stats.writers_wait = self.writer_waited_at > since
        stats.readers_wait = self.reader_waited_at > since
        if self._journal:
            stats.disk_bytes, stats.disk_problem = self._journal.size_bytes, self._disk_problem
        return stats

    async def insert(self, insert: Insert) -> pb.InsertResponse:
        request = insert.request
        response = pb.InsertResponse(sequence=request.sequence)
        self.traffic.note_actor(request.sender)
        self.fairness.got_on(request.sender.id)
        try:
            await self._insert(request, insert.blocks(), response)
        except InvalidInput as error:
            self.table.refusals += 1
            response.refusal = str(error)
        except OSError as error:
            response.unwritten = self._note_problem(error)
        response.stats.CopyFrom(self.stats())
        return response

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        live = self.table.update(item_keys, td_errors)
        if self._journal:
            self._journal.note_priorities(item_keys)
        return live

    def trim(self) -> int:
        removed = self.table.trim()
        self.commit()
        return removed

    def clear(self) -> None:
        self.traffic.note_clear(self.table.stats())
        self.table.clear()
        self.room.announce()
        if self._journal:
            self._journal.note_clear()
        self.commit()

    def try_to_commit(self) -> None:
        """For changes that follow from others, which a disk at fault must not hold up."""
        with contextlib.suppress(Unavailable):
            self.commit()

    def commit(self) -> None:
        try:
            if self._journal:
                self._journal.commit()
        except OSError as error:
            raise Unavailable(self._note_problem(error)) from None

    def _note_problem(self, error: OSError) -> str:
        self._disk_problem = f"cannot write to the data directory: {error.strerror}"
        if self._journal and time.monotonic() > self._warned_at + _WARNING_GAP_S:
            self._warned_at = time.monotonic()
            where = self._journal.folder.path
            log.error("cannot write to %s: %s; inserts wait for it", where, error.strerror)
        return self._disk_problem

    async def _insert(
        self, request: pb.InsertRequest, blocks: list[Block], response: pb.InsertResponse
    ) -> None:
        table = self.table
        # A repeat may arrive on a new stream while this waits, so it is looked for again after.
        if self._stored_as(request) is None and not await self._room_after(None):
            response.full = True
            return
        if (first_key := self._stored_as(request)) is None:
            if table.schema is None or request.schema_id != table.schema.id:
                response.unregistered = True
                return
            first_key = self._store(request, blocks)
        items = sum(block.items for block in blocks)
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
        return self.contents.writers.stored_as(request.writer_id, request.sequence)

    def _store(self, request: pb.InsertRequest, blocks: list[Block]) -> int:
        writer_id, sequence = request.writer_id, request.sequence
        if not writer_id and self.table.settings.sampler == names.QUEUE:
            raise InvalidInput("writer_id is 0, but a queue must recognise a request sent again")
        new, now_s, keep = _incoming(request, blocks), time.time(), None
        if self._journal:
            keep = functools.partial(self._journal.append, new, writer_id, sequence, now_s)
        first_key = self.table.insert(new, now_s, keep)
        self.contents.writers.note(writer_id, sequence, first_key)
        self.traffic.note_insert(len(new.priorities))
        self._disk_problem = ""
        self.try_to_commit()
        self._fit.look()
        return first_key


def _incoming(request: pb.InsertRequest, blocks: list[Block]) -> Incoming:
    items = sum(block.items for block in blocks)
    if not items:
        raise InvalidInput("blocks hold no items")
    check_count("blocks", items, "items", limits.REQUEST_ITEMS)
    if any(block.positions for block in blocks):
        raise InvalidInput("a block has positions, which are for responses only")
    given, is_given = np.zeros(items), np.zeros(items, bool)
    if data := request.priorities:
        given, is_given = from_bytes("priorities", data, np.float64, items), ~is_given
    if data := request.has_priority:
        is_given &= from_bytes("has_priority", data, np.uint8, items) != 0
    has_elsewhere = request.HasField("max_priority_elsewhere")
    elsewhere = request.max_priority_elsewhere if has_elsewhere else None
    return Incoming(blocks, given, is_given, elsewhere, request.priorities_are_final)

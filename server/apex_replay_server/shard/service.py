"""What each call of replay.proto does on a shard.

All of it runs on one thread, and no call awaits between checking its request and changing the
table. So a request is applied whole or not at all, even if its caller goes away.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import numpy as np
import psutil

from apex_replay_proto import VERSION, limits, names
from apex_replay_proto.arrays import Bools, Ints, from_bytes
from apex_replay_proto.codec import blocks
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema, nest_from_proto
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory import kernels
from apex_replay_server.memory.items import Found, Wanted
from apex_replay_server.memory.store import Located, Scratch
from apex_replay_server.memory.table import Table
from apex_replay_server.shard.insert_queue import InsertQueue
from apex_replay_server.shard.shared_buffers import Shares
from apex_replay_server.shard.table_service import Insert, TableService, check_count

_MAX_BATCHES = 4096
_SMALL_CHUNK_BYTES = 4096
_MAX_SNAPSHOTS = 2
_SNAPSHOT_RECORDS = 64  # in a response


class NotFound(InvalidInput):
    pass


class Service:
    def __init__(self, tables: dict[str, TableService], identity: pb.DescribeResponse) -> None:
        self.tables, self._identity = tables, identity
        self._insert_queue, self._shares = InsertQueue(), Shares()
        self._snapshots = self._arriving_params_bytes = 0
        self._scratch = Scratch()
        self._process = psutil.Process()

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        is_any = request.table == names.ANY_TABLE
        served = self.served(min(self.tables) if is_any else request.table)
        response = pb.DescribeResponse(
            settings=served.table.settings,
            schema=served.table.schema.proto if served.table.schema else None,
            key_order=served.table.key_order,
            stats=served.stats(),
            version=VERSION,
            kernels=kernels.IN_USE,
            resident_bytes=self._process.memory_info().rss,
            cpu_s=time.process_time(),
        )
        response.MergeFrom(self._identity)
        return response

    def register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        table = self.served(request.table).table
        schema = Schema.from_proto(request.schema, request.key_order)
        table.register(schema)
        return pb.RegisterResponse(schema_id=schema.id, key_order=table.key_order)

    async def insert(self, inserts: AsyncIterator[Insert]) -> AsyncGenerator[bytes, None]:
        served, actor = None, 0
        try:
            async for insert in inserts:
                served, actor = self.served(insert.table), insert.request.sender.id
                if self._insert_queue.is_crowded(served):
                    response = pb.InsertResponse(
                        sequence=insert.request.sequence, busy=True, stats=served.stats()
                    )
                else:
                    async with self._insert_queue.passing(served, insert.size_bytes):
                        response = await served.insert(insert)
                del insert  # an idle stream must not hold its last blocks
                yield response.SerializeToString()
        finally:
            if served:
                served.traffic.forget_actor(actor)

    def sample(self, request: pb.SampleRequest) -> Iterator[bytes]:
        served = self.served(request.table)
        table, wanted = served.table, _wanted(request)
        table.check_wanted(wanted)
        check_count("warm_up", request.warm_up, "items", table.settings.min_size)
        if request.HasField("updates"):
            _update(served, request.updates)
        now_s = time.time()
        parts = table.draw(wanted, now_s)
        if parts is not None and len(wanted.counts):
            _charge(table, request)
        for part in parts or ():
            served.traffic.note_draw(part.items.born_us, now_s)
        if request.writer_waits:
            served.traffic.note_actor(request.sender)
            served.writer_waited_at = time.monotonic()
        if request.reader_waits or parts is None:
            served.reader_waited_at = time.monotonic()
        elif len(wanted.counts):
            served.reader_waited_at = -math.inf
        head = pb.SampleResponse(
            drawn=parts is not None, stats=served.stats(), key_order=table.key_order
        )
        if writer := request.sender.id:
            waited_s = request.writer_waited_s
            head.writer_yields = served.fairness.must_yield(writer, waited_s, time.monotonic())
        if parts:
            head.keys = b"".join(part.keys.data for part in parts)
            head.priorities = b"".join(part.priorities.data for part in parts)
            head.masses = b"".join(part.masses.data for part in parts)
        if parts and not request.plain:
            self._shares.put(request.share_id, parts, head)
        served.room.announce()
        if table.schema and table.schema.id != request.known_schema_id:
            head.schema.CopyFrom(table.schema.proto)
        if head.drawn:
            table.count_batches(len(wanted.counts))
        if wanted.reader and table.settings.sampler == names.QUEUE:
            served.commit()  # if this fails, the reader keeps nothing, and the items go back
        else:
            served.try_to_commit()
        unshared = [] if head.shared else parts or []
        return self._responses(table.schema, unshared, request.plain, head.SerializeToString())

    async def share(self, _: pb.ShareRequest) -> AsyncGenerator[bytes, None]:
        with self._shares.lend() as offer:
            if offer:
                yield offer.SerializeToString()
                await asyncio.Event().wait()

    def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        served = self.served(request.table)
        keys, live = _update(served, request.updates)
        return pb.UpdateResponse(live=len(np.unique(keys[live])), stats=served.stats())

    def get(self, request: pb.GetRequest) -> Iterator[bytes]:
        served = self.served(request.table)
        return self._read(served, served.table.get(_keys(request.keys)), request.plain)

    def scan(self, request: pb.ScanRequest) -> Iterator[bytes]:
        served = self.served(request.table)
        check_count("max_items", request.max_items, "items", limits.REQUEST_ITEMS)
        return self._read(
            served, served.table.scan(request.from_key, request.max_items), request.plain
        )

    def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        served = self.served(request.table)
        return pb.TrimResponse(removed=served.trim(), stats=served.stats())

    def clear(self, request: pb.ClearRequest) -> pb.ClearResponse:
        served = self.served(request.table)
        served.clear()
        return pb.ClearResponse(stats=served.stats())

    async def publish_params(
        self, requests: AsyncIterator[pb.PublishParamsRequest]
    ) -> pb.PublishParamsResponse:
        first = await anext(requests, None)
        if first is None or not first.HasField("nest"):
            raise InvalidInput("nest is missing from the first request")
        served = self.served(first.table)
        if first.above_version >= 2**62:
            raise InvalidInput(f"above_version is {first.above_version}, which is no version")
        nest = nest_from_proto(first.nest, ("params",), limits.PARAMS_NODES)
        wanted = sum(array.size_bytes for array in nest.fields())
        check_count("params", wanted, "bytes", limits.PARAMS_BYTES)
        if self._arriving_params_bytes + wanted > limits.PARAMS_BYTES:
            raise Unavailable("too many params are arriving at once; try again")
        self._arriving_params_bytes += wanted
        try:
            chunks = await _chunks(first, requests, wanted)
        finally:
            self._arriving_params_bytes -= wanted
        version = served.params.publish(nest.to_proto(), chunks, first.above_version)
        return pb.PublishParamsResponse(version=version)

    async def fetch_params(self, request: pb.FetchParamsRequest) -> AsyncGenerator[bytes, None]:
        board = self.served(request.table).params
        if not 0 <= request.wait_s <= limits.PARAMS_WAIT_S:
            raise InvalidInput(f"wait_s is {request.wait_s}, not 0 to {limits.PARAMS_WAIT_S:g}")
        if params := await board.newer_than(request.newer_than, request.wait_s):
            first, *rest = params.chunks
            head = pb.FetchParamsResponse(chunk=first, version=params.version, nest=params.nest)
            yield head.SerializeToString()
            for chunk in rest:
                yield pb.FetchParamsResponse(chunk=chunk).SerializeToString()

    async def snapshot(self, request: pb.SnapshotRequest) -> AsyncGenerator[bytes, None]:
        served = self.served(request.table)
        if self._snapshots >= _MAX_SNAPSHOTS:
            raise Unavailable(f"{_MAX_SNAPSHOTS} snapshots are under way, which is the limit")
        self._snapshots += 1
        try:
            group, size = [], 0
            for record in served.contents.records():
                group.append(record)
                size += len(record)
                if size >= limits.CHUNK_BYTES or len(group) == _SNAPSHOT_RECORDS:
                    yield pb.SnapshotResponse(records=group).SerializeToString()
                    group, size = [], 0
            yield pb.SnapshotResponse(records=group).SerializeToString()
        finally:
            self._snapshots -= 1

    def count_refusal(self, table: str) -> None:
        if served := self.tables.get(table or names.DEFAULT_TABLE):
            served.table.refusals += 1

    def served(self, name: str) -> TableService:
        served = self.tables.get(name or names.DEFAULT_TABLE)
        if served is None:
            raise NotFound(
                f"there is no table {name[:100] or names.DEFAULT_TABLE!r}; this service has "
                + ", ".join(map(repr, self.tables))
            )
        return served

    def _read(self, served: TableService, found: Found, plain: bool) -> Iterator[bytes]:
        table = served.table
        head = pb.GetResponse(
            schema=table.schema.proto if table.schema else None,
            key_order=table.key_order,
            stats=served.stats(),
            keys=found.keys.tobytes(),
            priorities=found.priorities.tobytes(),
        )
        return self._responses(table.schema, [found], plain, head.SerializeToString())

    def _responses(
        self, schema: Schema | None, parts: list[Found], plain: bool, head: bytes
    ) -> Iterator[bytes]:
        """The items in responses of bounded size, with `head` in the first."""
        done, is_first = 0, True
        for items in (part.items for part in parts):
            encoded = items.blocks(self._scratch, done)
            for block in self._plain(schema, items) if plain and schema else encoded:
                yield framing.write([block], head if is_first else b"")
                is_first = False
            done += len(items.places)
        if is_first:
            yield head

    def _plain(self, schema: Schema, items: Located) -> Iterator[Block]:
        step = max(limits.CHUNK_BYTES // schema.item_bytes, 1)
        for start in range(0, len(items.places), step):
            some = items.rows(slice(start, start + step))
            yield blocks.to_plain(schema, some.blocks(self._scratch), len(some.places))


async def _chunks(
    first: pb.PublishParamsRequest, rest: AsyncIterator[pb.PublishParamsRequest], wanted: int
) -> list[bytes]:
    chunks = [first.chunk]
    size, started = len(chunks[0]), time.monotonic()
    try:
        while size <= wanted:
            behind_s = max(time.monotonic() - started - size / limits.SLOWEST_BYTES_PER_S, 0)
            async with asyncio.timeout(limits.PARAMS_WAIT_S - behind_s):
                if (request := await anext(rest, None)) is None:
                    break
            size += len(chunk := request.chunk)
            if len(chunks[-1]) + len(chunk) <= _SMALL_CHUNK_BYTES:
                chunks[-1] += chunk
            elif chunk:
                chunks.append(chunk)
    except TimeoutError:
        raise Unavailable("the caller stopped sending halfway through its params") from None
    if size != wanted:
        raise InvalidInput(f"the chunks hold {size} bytes, but the nest needs {wanted}")
    return chunks


def _wanted(request: pb.SampleRequest) -> Wanted:
    check_count("counts", len(request.counts), "batches", _MAX_BATCHES)
    counts = np.array(list(request.counts), np.int64)
    check_count("counts", int(counts.sum()), "items", limits.REQUEST_ITEMS)
    reader = request.reader if request.HasField("reader") else None
    return Wanted(counts, request.independent, request.distinct, request.allow_massless, reader)


def _charge(table: Table, request: pb.SampleRequest) -> None:
    moved = sum(request.counts) - request.charged if request.HasField("charged") else 0
    table.charge(moved, request.warm_up if request.HasField("warm_up") else None)


def _keys(data: bytes) -> Ints:
    keys = from_bytes("keys", data, np.int64)
    check_count("keys", len(keys), "keys", limits.REQUEST_ITEMS)
    return keys


def _update(served: TableService, updates: pb.Updates) -> tuple[Ints, Bools]:
    keys = _keys(updates.keys)
    td_errors = from_bytes("td_errors", updates.td_errors, np.float64, len(keys))
    return keys, served.update(keys, td_errors)

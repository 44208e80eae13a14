"""The calls of replay.proto as streams of messages: parts of requests in, parts of answers out."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import numpy as np

from apex_replay_core import limits
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.async_table import AsyncTable
from apex_replay_server.rpc.insert_queue import InsertQueue
from apex_replay_server.rpc.shared_buffers import SharedBuffers
from apex_replay_server.shard import deletion
from apex_replay_server.shard.requests import Insert, published_nest
from apex_replay_server.shard.service import ShardService
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage.steps import on_disk
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import Located, Scratch, blocks_of

_HAS_MORE = pb.SampleResponse(has_more=True).SerializeToString()
_SMALL_CHUNK_BYTES = 4096
# The protocol documents these fields, so a program on the stubs may read them.
_CONSTANT_DESCRIPTION = pb.DescribeResponse(
    has_draw=True,
    features=[
        *("episodes", "variable_fields", "extended_nests"),
        *("deletions", "text_params", "tuple_names"),
    ],
)
_MAX_SNAPSHOTS = 2
_LEASE_STEP_S = 0.5
_SNAPSHOT_RECORDS = 64  # in a response


class Calls:
    """Owns what all of a shard's calls have in common: buffers, the insert queue and some limits.

    Only the event loop uses it, with no lock.
    """

    def __init__(self, shard: ShardService, shared_bytes: int) -> None:
        self.shard = shard
        self.tables = {service: AsyncTable(service) for service in shard.tables.values()}
        self._insert_queue = InsertQueue()
        insert_bytes = min(shared_bytes // 4, limits.INSERT_SHARES * limits.SHARE_BYTES)
        self._insert_buffers = SharedBuffers(insert_bytes, for_inserts=True)
        self._shared_buffers = SharedBuffers(shared_bytes - insert_bytes, for_inserts=False)
        self._snapshots = self._arriving_params_bytes = 0
        self._scratch = Scratch()

    def add_table(self, service: TableService) -> AsyncTable:
        """For one that the shard has just been given."""
        self.tables[service] = AsyncTable(service)
        return self.tables[service]

    def keep_lapsing_leases(self) -> None:
        """It counts its own turns, so that no reader loses its lease while the shard is frozen."""
        asyncio.get_running_loop().call_later(_LEASE_STEP_S, self.keep_lapsing_leases)
        self.shard.lapse_leases(_LEASE_STEP_S)

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        response = self.shard.describe(request)
        response.MergeFrom(_CONSTANT_DESCRIPTION)
        return response

    async def register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        return self.shard.table(request.table).register(request)

    async def insert(self, inserts: AsyncIterator[Insert]) -> AsyncGenerator[bytes, None]:
        table, actor = None, 0
        try:
            async for insert in inserts:
                table, actor = self._table(insert.table), insert.request.sender.id
                self.shard.note_sizes(insert.table, insert.request.shard_sizes)
                if insert.request.shared:
                    # A write to a stalled disk goes on after the answer.
                    insert = self._insert_buffers.take(insert, must_copy=bool(table.disk))
                if self._insert_queue.is_full(table):
                    response = pb.InsertResponse(
                        sequence=insert.request.sequence, busy=True, stats=table.service.stats()
                    )
                else:
                    with self._insert_queue.counting(table, insert.size_bytes):
                        if not table.disk:  # whose own queue lets inserts through one at a time
                            await self._insert_queue.wait_for_turn()
                        response = await table.insert(insert)
                del insert  # an idle stream must not hold its last blocks
                yield response.SerializeToString()
        finally:
            if table:
                table.service.traffic.forget_actor(actor)

    async def sample(self, request: pb.SampleRequest, more: bytes = b"") -> Iterator[bytes]:
        self.shard.note_sizes(request.table, request.shard_sizes)
        drawn = await self._table(request.table).sample(request)
        head, parts, schema = drawn.head(), drawn.parts, drawn.schema
        head.has_cut_window = request.HasField("window")
        if parts and not request.plain:
            self._shared_buffers.put(request.share_id, parts, head)
        to_send = [] if head.shared else parts
        return self._responses(schema, to_send, request.plain, head.SerializeToString(), more)

    async def draw(self, requests: AsyncIterator[pb.SampleRequest]) -> AsyncGenerator[bytes, None]:
        async for request in requests:
            for response in await self.sample(request, _HAS_MORE):
                yield response
            del response  # an idle stream must not hold it

    async def share(self, request: pb.ShareRequest) -> AsyncGenerator[bytes, None]:
        buffers = self._insert_buffers if request.for_inserts else self._shared_buffers
        with buffers.open() as offer:
            if offer:
                yield offer.SerializeToString()
                await asyncio.Event().wait()

    async def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        return self.shard.table(request.table).update(request)

    async def get(self, request: pb.GetRequest) -> Iterator[bytes]:
        table = self._table(request.table)
        head, found, schema = await table.read(table.service.get(request))
        return self._responses(schema, [found], request.plain, head.SerializeToString())

    async def scan(self, request: pb.ScanRequest) -> Iterator[bytes]:
        table = self._table(request.table)
        head, found, schema = await table.read(table.service.scan(request))
        return self._responses(schema, [found], request.plain, head.SerializeToString())

    async def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        return await self._table(request.table).trim(request.shard_sizes)

    async def delete(self, request: deletion.Request) -> pb.DeleteResponse:
        return await self._table(request.table).delete(request)

    async def clear(self, request: pb.ClearRequest) -> pb.ClearResponse:
        table = self._table(request.table)
        self.shard.losses.note_clear(table.service.name)
        return await table.clear()

    async def publish_params(
        self, requests: AsyncIterator[pb.PublishParamsRequest]
    ) -> pb.PublishParamsResponse:
        first = await anext(requests, None)
        if first is None or not first.HasField("nest"):
            raise InvalidInput("nest is missing from the first request")
        table = self._table(first.table)
        nest, size_bytes = published_nest(first)
        if self._arriving_params_bytes + size_bytes > limits.PARAMS_BYTES:
            raise Unavailable("too many params are arriving at once; try again")
        self._arriving_params_bytes += size_bytes
        try:
            with table.service.contents.receiving_params(size_bytes):
                chunks = await _chunks(first, requests, size_bytes)
        finally:
            self._arriving_params_bytes -= size_bytes
        version = table.publish_params(nest, chunks, first.above_version)
        return pb.PublishParamsResponse(version=version)

    async def fetch_params(self, request: pb.FetchParamsRequest) -> AsyncGenerator[bytes, None]:
        table = self._table(request.table)
        if not 0 <= request.wait_s <= limits.PARAMS_WAIT_S:
            raise InvalidInput(f"wait_s is {request.wait_s}, not 0 to {limits.PARAMS_WAIT_S:g}")
        if params := await table.params_newer_than(request.newer_than, request.wait_s):
            for response in params.responses():
                yield response.SerializeToString()

    async def snapshot(self, request: pb.SnapshotRequest) -> AsyncGenerator[bytes, None]:
        table = self._table(request.table)
        service = table.service
        if self._snapshots >= _MAX_SNAPSHOTS:
            raise Unavailable(f"{_MAX_SNAPSHOTS} snapshots are under way, which is the limit")
        self._snapshots += 1
        try:
            records = service.contents.records()
            while group := await table.read(on_disk(_next_group, records)):
                yield pb.SnapshotResponse(records=group).SerializeToString()
        finally:
            self._snapshots -= 1

    def _table(self, name: str) -> AsyncTable:
        return self.tables[self.shard.table(name)]

    def _responses(
        self, schema: Schema | None, parts: list[Found], plain: bool, head: bytes, more: bytes = b""
    ) -> Iterator[bytes]:
        """The items in bounded responses: `head` in the first, and `more` in all but the last."""
        done, unsent = 0, sum(len(part.keys) for part in parts)
        if not unsent:
            yield head
            return
        for part in parts:
            found = blocks_of(part.groups(done), self._scratch)
            if plain and schema and not part.windows:  # which are cut plain
                found = self._plain(schema, part.items)
            for block in found:
                unsent -= block.items
                yield framing.write([block], head + more if unsent else head)
                head = b""
            done += len(part.keys)

    def _plain(self, schema: Schema, items: Located) -> Iterator[Block]:
        ends = (schema.item_bytes + items.value_bytes(schema)).cumsum()
        starts = np.unique((ends - 1) // limits.CHUNK_BYTES, return_index=True)[1].tolist()
        for start, stop in itertools.pairwise([*starts, len(ends)]):
            some = items.rows(slice(start, stop))
            yield blocks.to_plain(schema, some.blocks(self._scratch), len(some.places))


def _next_group(records: Iterator[bytes]) -> list[bytes]:
    """For one response of a snapshot."""
    group, size = [], 0
    for record in itertools.islice(records, _SNAPSHOT_RECORDS):
        group.append(record)
        if (size := size + len(record)) >= limits.CHUNK_BYTES:
            break
    return group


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

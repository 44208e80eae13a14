"""The calls of replay.proto behind gRPC: runs each one's operation, and frames its answer."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import numpy as np

from apex_replay_core import limits
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.params_calls import ParamsCalls
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.rpc.shared_buffers import SharedBuffers
from apex_replay_server.shard import draws, inserts, reads, removals, writes
from apex_replay_server.shard.observer import Observer
from apex_replay_server.shard.shard import Shard
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import Located, Scratch, blocks_of

_HAS_MORE = pb.SampleResponse(has_more=True).SerializeToString()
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


class ReplayService:
    """Has a method for each call but those of `params`, which runs the call's operation.

    Owns the shared buffers, and the limits on what calls may hold at once. Only the event loop uses
    it, with no lock.
    """

    def __init__(self, shard: Shard, runner: Runner) -> None:
        self.shard = shard
        self.observer = Observer(shard, asyncio.get_running_loop().call_later)
        self.params = ParamsCalls(shard, runner)
        self._runner = runner
        shared_bytes = shard.plan.shared_bytes
        insert_bytes = min(shared_bytes // 4, limits.INSERT_SHARES * limits.INSERT_SHARE_BYTES)
        self._insert_buffers = SharedBuffers(insert_bytes, for_inserts=True)
        self._draw_buffers = SharedBuffers(shared_bytes - insert_bytes, for_inserts=False)
        self._snapshots = 0
        self._scratch = Scratch()
        self._keep_lapsing_leases()

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        response = self.shard.describe(request)
        response.MergeFrom(_CONSTANT_DESCRIPTION)
        return response

    async def observe(self, request: monitor_pb2.ObserveRequest) -> monitor_pb2.ObserveResponse:
        return self.observer.observe(request)

    async def register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        return inserts.register(self.shard, request)

    async def insert(self, stream: AsyncIterator[inserts.Insert]) -> AsyncGenerator[bytes, None]:
        served = None
        actor = 0
        try:
            async for insert in stream:
                served = self.shard.table(insert.table)
                actor = insert.request.sender.id
                if insert.request.shared:
                    # A write to a stalled disk goes on after the answer, and so needs a copy.
                    insert = self._insert_buffers.take(insert, must_copy=bool(served.disk.journal))
                response = await self._runner.run(inserts.insert(self.shard, insert))
                del insert  # an idle stream must not hold its last blocks
                yield response.SerializeToString()
        finally:
            if served:
                served.traffic.forget_actor(actor)

    async def sample(self, request: pb.SampleRequest, more: bytes = b"") -> Iterator[bytes]:
        answer = await self._runner.run(draws.sample(self.shard, request))
        head = answer.head()
        head.has_cut_window = request.HasField("window")
        if answer.parts and not request.plain:
            self._draw_buffers.put(request.share_id, answer.parts, head)
        to_send = [] if head.shared else answer.parts
        return self._responses(
            answer.schema, to_send, request.plain, head.SerializeToString(), more
        )

    async def draw(self, requests: AsyncIterator[pb.SampleRequest]) -> AsyncGenerator[bytes, None]:
        async for request in requests:
            for response in await self.sample(request, _HAS_MORE):
                yield response
            del response  # an idle stream must not hold it

    async def share(self, request: pb.ShareRequest) -> AsyncGenerator[bytes, None]:
        buffers = self._insert_buffers if request.for_inserts else self._draw_buffers
        with buffers.open(request.for_writes) as offer:
            if offer:
                yield offer.SerializeToString()
                await asyncio.Event().wait()

    async def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        return draws.update(self.shard, request)

    async def write(self, write: writes.IncomingWrite) -> pb.WriteResponse:
        if write.request.share_id:
            write = write._replace(values=self._draw_buffers.values_of(write.request))
        return await self._runner.run(writes.write(self.shard, write))

    async def get(self, request: pb.GetRequest) -> Iterator[bytes]:
        head, found, schema = await self._runner.run(reads.get(self.shard, request))
        return self._responses(schema, [found], request.plain, head.SerializeToString())

    async def scan(self, request: pb.ScanRequest) -> Iterator[bytes]:
        head, found, schema = await self._runner.run(reads.scan(self.shard, request))
        return self._responses(schema, [found], request.plain, head.SerializeToString())

    async def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        return await self._runner.run(removals.trim(self.shard, request))

    async def delete(self, request: pb.DeleteRequest | pb.ExpireRequest) -> pb.DeleteResponse:
        return await self._runner.run(removals.delete(self.shard, request))

    async def clear(self, request: pb.ClearRequest) -> pb.ClearResponse:
        return await self._runner.run(removals.clear(self.shard, request))

    async def snapshot(self, request: pb.SnapshotRequest) -> AsyncGenerator[bytes, None]:
        if self._snapshots >= _MAX_SNAPSHOTS:
            raise Unavailable(f"{_MAX_SNAPSHOTS} snapshots are under way, which is the limit")
        self._snapshots += 1
        try:
            recall = self.shard.table(request.table).use_recall
            with recall.under_way():
                await self._runner.run(recall.wait())
                snapshot = reads.Snapshot(self.shard, request)
            while (response := await self._runner.run(snapshot.next_response())) is not None:
                yield response.SerializeToString()
        finally:
            self._snapshots -= 1

    def _keep_lapsing_leases(self) -> None:
        """Counts turns in place of time, so that no reader loses its lease to a frozen shard."""
        asyncio.get_running_loop().call_later(_LEASE_STEP_S, self._keep_lapsing_leases)
        self.shard.lapse_leases(_LEASE_STEP_S)

    def _responses(
        self, schema: Schema | None, parts: list[Found], plain: bool, head: bytes, more: bytes = b""
    ) -> Iterator[bytes]:
        """The items in bounded responses: `head` in the first, and `more` in all but the last."""
        done = 0
        unsent = sum(len(part.keys) for part in parts)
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

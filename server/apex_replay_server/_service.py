"""What each call of replay.proto does on a shard.

All of it runs on one thread, and no call awaits between checking its request and changing the
table. So a request is applied whole or not at all, even if its caller goes away.
"""

import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import numpy as np
import psutil

from apex_replay_proto import VERSION, blocks, kernels, limits, transport, wire
from apex_replay_proto.arrays import Bools, Ints, from_bytes
from apex_replay_proto.blocks import Block
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.schema import Schema, nest_from_proto
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server._params import ParamsBoard
from apex_replay_server.memory import kernels as tree_kernels
from apex_replay_server.memory.store import Located, Scratch
from apex_replay_server.memory.table import Found, Table

_REMEMBERED_WRITERS = 1 << 16
_MAX_BATCHES = 4096
_MAX_BLOCKS = 4096


class NotFound(InvalidInput):
    pass


@dataclass
class _Served:
    """A table, and what the service keeps beside it."""

    table: Table
    params: ParamsBoard = field(default_factory=ParamsBoard)
    # By writer id, the sequence number and first key of its last stored request; oldest first.
    writers: OrderedDict[int, tuple[int, int]] = field(default_factory=OrderedDict)


class Service:
    def __init__(self, tables: dict[str, Table], identity: pb.DescribeResponse) -> None:
        self._tables = {name: _Served(table) for name, table in tables.items()}
        self._identity = identity
        self._instance_id = secrets.randbits(64)
        self._scratch = Scratch()
        self._process = psutil.Process()

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        served = self._served(request.table)
        all_c = kernels.active.NAME == tree_kernels.active.NAME == "c"
        response = pb.DescribeResponse(
            settings=served.table.settings,
            schema=served.table.schema.proto if served.table.schema else None,
            stats=self._stats(served),
            version=VERSION,
            kernels="c" if all_c else "numpy",
            resident_bytes=self._process.memory_info().rss,
            cpu_s=time.process_time(),
        )
        response.MergeFrom(self._identity)
        return response

    def register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        table, schema = self._served(request.table).table, Schema.from_proto(request.schema)
        table.register(schema)
        return pb.RegisterResponse(schema_id=schema.id)

    async def insert(self, requests: AsyncIterator[pb.InsertRequest]) -> AsyncIterator[bytes]:
        async for request in requests:
            served = self._served(request.table)
            response = pb.InsertResponse(sequence=request.sequence)
            try:
                first_key = self._insert(served, request)
                if first_key is None:
                    response.unregistered = True
                else:
                    response.first_key = first_key
            except InvalidInput as error:
                served.table.refusals += 1
                response.refusal = str(error)
            response.stats.CopyFrom(self._stats(served))
            del request  # an idle stream must not hold its last blocks
            yield response.SerializeToString()

    def sample(self, request: pb.SampleRequest) -> Iterator[bytes]:
        served = self._served(request.table)
        table = served.table
        _check_count("counts", len(request.counts), "batches", _MAX_BATCHES)
        counts = np.array(list(request.counts), np.int64)
        _check_count("counts", wanted := int(counts.sum()), "items", limits.REQUEST_ITEMS)
        if request.HasField("updates"):
            _update(table, request.updates)
        head = pb.SampleResponse(drawn=not wanted or table.can_draw(request.allow_massless))
        draw = None
        if head.drawn and wanted:
            draw = table.draw(counts, request.independent, time.time())
            head.keys = draw.keys.tobytes()
            head.priorities, head.masses = draw.priorities.tobytes(), draw.masses.tobytes()
        head.stats.CopyFrom(self._stats(served))
        if table.schema and table.schema.id != request.known_schema_id:
            head.schema.CopyFrom(table.schema.proto)
        if head.drawn:
            table.count_batches(len(counts))
        items = draw.items if draw else None
        return self._responses(table.schema, items, request.plain, head.SerializeToString())

    def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        served = self._served(request.table)
        keys, live = _update(served.table, request.updates)
        return pb.UpdateResponse(live=len(np.unique(keys[live])), stats=self._stats(served))

    def get(self, request: pb.GetRequest) -> Iterator[bytes]:
        table = self._served(request.table).table
        return self._read(table, table.get(_keys(request.keys)), request.plain)

    def scan(self, request: pb.ScanRequest) -> Iterator[bytes]:
        table = self._served(request.table).table
        _check_count("max_items", request.max_items, "items", limits.REQUEST_ITEMS)
        return self._read(table, table.scan(request.from_key, request.max_items), request.plain)

    def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        served = self._served(request.table)
        return pb.TrimResponse(removed=served.table.trim(), stats=self._stats(served))

    def clear(self, request: pb.ClearRequest) -> pb.ClearResponse:
        served = self._served(request.table)
        served.table.clear()
        return pb.ClearResponse(stats=self._stats(served))

    async def publish_params(
        self, requests: AsyncIterator[pb.PublishParamsRequest]
    ) -> pb.PublishParamsResponse:
        first = await anext(requests, None)
        if first is None or not first.HasField("nest"):
            raise InvalidInput("nest is missing from the first request")
        served = self._served(first.table)
        if first.above_version >= 2**62:
            raise InvalidInput(f"above_version is {first.above_version}, which is no version")
        nest = nest_from_proto(first.nest, ("params",), limits.PARAMS_NODES)
        wanted = sum(array.size_bytes for array in nest.fields())
        _check_count("params", wanted, "bytes", limits.PARAMS_BYTES)
        chunks = [first.chunk]
        size = len(chunks[0])
        while size <= wanted and (request := await anext(requests, None)) is not None:
            if chunk := request.chunk:
                chunks.append(chunk)
                size += len(chunk)
        if size != wanted:
            raise InvalidInput(f"the chunks hold {size} bytes, but the nest needs {wanted}")
        version = served.params.publish(nest.to_proto(), chunks, first.above_version)
        return pb.PublishParamsResponse(version=version)

    async def fetch_params(self, request: pb.FetchParamsRequest) -> AsyncIterator[bytes]:
        board = self._served(request.table).params
        if not 0 <= request.wait_s <= limits.PARAMS_WAIT_S:
            raise InvalidInput(f"wait_s is {request.wait_s}, not 0 to {limits.PARAMS_WAIT_S:g}")
        if params := await board.newer_than(request.newer_than, request.wait_s):
            first, *rest = params.chunks
            head = pb.FetchParamsResponse(chunk=first, version=params.version, nest=params.nest)
            yield head.SerializeToString()
            for chunk in rest:
                yield pb.FetchParamsResponse(chunk=chunk).SerializeToString()

    def count_refusal(self, table: str) -> None:
        if served := self._tables.get(table or transport.DEFAULT_TABLE):
            served.table.refusals += 1

    def _served(self, name: str) -> _Served:
        served = self._tables.get(name or transport.DEFAULT_TABLE)
        if served is None:
            raise NotFound(
                f"there is no table {name[:100] or transport.DEFAULT_TABLE!r}; this service has "
                + ", ".join(map(repr, self._tables))
            )
        return served

    def _stats(self, served: _Served) -> pb.Stats:
        stats = served.table.stats()
        stats.instance_id, stats.params_version = self._instance_id, served.params.latest.version
        return stats

    def _insert(self, served: _Served, request: pb.InsertRequest) -> int | None:
        """The first key, or None if the request's schema is not registered."""
        table, writers = served.table, served.writers
        if last := writers.get(request.writer_id):
            if request.sequence == last[0]:
                return last[1]
            if request.sequence < last[0]:
                raise InvalidInput(f"sequence is {request.sequence}, but {last[0]} came before it")
        if table.schema is None or request.schema_id != table.schema.id:
            return None
        _check_count("blocks", len(request.blocks), "blocks", _MAX_BLOCKS)
        new = [Block.from_proto(block) for block in request.blocks]
        items = sum(block.items for block in new)
        if not items:
            raise InvalidInput("blocks hold no items")
        _check_count("blocks", items, "items", limits.REQUEST_ITEMS)
        given, is_given = np.zeros(items), np.zeros(items, bool)
        if data := request.priorities:
            given, is_given = from_bytes("priorities", data, np.float64, items), ~is_given
        if data := request.has_priority:
            is_given &= from_bytes("has_priority", data, np.uint8, items) != 0
        has_elsewhere = request.HasField("max_priority_elsewhere")
        elsewhere = request.max_priority_elsewhere if has_elsewhere else None
        first_key = table.insert(new, given, is_given, elsewhere, time.time())
        if request.writer_id:
            writers[request.writer_id] = (request.sequence, first_key)
            writers.move_to_end(request.writer_id)
            if len(writers) > _REMEMBERED_WRITERS:
                writers.popitem(last=False)
        return first_key

    def _read(self, table: Table, found: Found, plain: bool) -> Iterator[bytes]:
        head = pb.GetResponse(
            schema=table.schema.proto if table.schema else None,
            keys=found.keys.tobytes(),
            priorities=found.priorities.tobytes(),
        )
        return self._responses(table.schema, found.items, plain, head.SerializeToString())

    def _responses(
        self, schema: Schema | None, items: Located | None, plain: bool, head: bytes
    ) -> Iterator[bytes]:
        """The items in responses of bounded size, with `head` in the first."""
        if schema is None or items is None or not len(items.places):
            yield head
            return
        for block in self._plain(schema, items) if plain else items.blocks(self._scratch):
            yield wire.write([block], head)
            head = b""

    def _plain(self, schema: Schema, items: Located) -> Iterator[Block]:
        total, step = len(items.places), max(transport.CHUNK_BYTES // schema.item_bytes, 1)
        for start in range(0, total, step):
            encoded = items.blocks(self._scratch, slice(start, start + step))
            yield blocks.to_plain(schema, encoded, min(step, total - start))


def _check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidInput(f"{name}: {count:,} {unit} in one request; the limit is {limit:,}")


def _keys(data: bytes) -> Ints:
    keys = from_bytes("keys", data, np.int64)
    _check_count("keys", len(keys), "keys", limits.REQUEST_ITEMS)
    return keys


def _update(table: Table, updates: pb.Updates) -> tuple[Ints, Bools]:
    keys = _keys(updates.keys)
    td_errors = from_bytes("td_errors", updates.td_errors, np.float64, len(keys))
    return keys, table.update(keys, td_errors)

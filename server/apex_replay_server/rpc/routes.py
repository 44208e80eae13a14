"""Connects the service's methods to gRPC: parsing, status codes and the health check.

Requests are parsed here rather than by grpcio, which would report a malformed one as its own fault.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from apex_replay_core import limits, names
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.net import framing
from apex_replay_core.transport import JOB_HEADER
from apex_replay_proto.standard.health_pb2 import HealthCheckRequest, HealthCheckResponse
from apex_replay_proto.standard.reflection_pb2 import ServerReflectionRequest
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc import reflection
from apex_replay_server.rpc.service import ReplayService
from apex_replay_server.shard.inserts import Insert
from apex_replay_server.shard.job import OtherJob
from apex_replay_server.shard.shard import NotFound, Shard

Context = grpc.aio.ServicerContext[bytes, bytes]
Request = TypeVar("Request", bound=Message)
# gRPC replaces longer details with an error about their size.
_MAX_DETAILS = 1500
# A response that is not read holds on to items that have been trimmed, so it is given up.
_STALL_S = 10.0


class _Call:
    """Owns one gRPC call: parses its requests, sends its responses, and turns errors into statuses.

    Only the event loop uses it.
    """

    def __init__(self, shard: Shard, kind: type[Message], context: Context) -> None:
        self._shard = shard
        self._kind = kind
        self._context = context
        self._table: str | None = None

    def parse(self, data: bytes) -> Any:
        try:
            request = self._read(data)
        except (DecodeError, UnicodeDecodeError):
            raise InvalidInput(f"the message is not a valid {self._kind.__name__}") from None
        if self._table is None:
            self._table = getattr(request, "table", None)
        return request

    def _read(self, data: bytes) -> Any:
        return self._kind.FromString(data)

    def __aiter__(self) -> "_Call":
        return self

    async def __anext__(self) -> Any:
        data = await self._context.read()
        if not isinstance(data, bytes):
            raise StopAsyncIteration
        return self.parse(data)

    async def run(self, work: Callable[["_Call"], Awaitable[bytes | None]]) -> bytes | None:
        try:
            for name, value in self._context.invocation_metadata() or ():
                if name == JOB_HEADER:
                    self._shard.check_job(str(value).split())
            return await work(self)
        except OtherJob as error:
            code, details = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        except InvalidInput as error:
            if self._table is not None:
                self._shard.count_refusal(self._table)
            missing = isinstance(error, NotFound)
            code = grpc.StatusCode.NOT_FOUND if missing else grpc.StatusCode.INVALID_ARGUMENT
            details = str(error)
        except Unavailable as error:
            code, details = grpc.StatusCode.UNAVAILABLE, str(error)
        # The abort waits for the caller to read, so it comes after the error has freed its frames.
        with contextlib.suppress(grpc.aio.InternalError):
            await self._context.abort(code, details.encode()[:_MAX_DETAILS].decode(errors="ignore"))
        raise asyncio.CancelledError  # the caller has gone, and grpcio would log any other error

    async def send(self, responses: Any, timeout_s: float = _STALL_S) -> None:
        if isinstance(responses, AsyncGenerator):
            async with contextlib.aclosing(responses):
                async for response in responses:
                    await self._write(response, timeout_s)
        else:
            with contextlib.closing(responses):
                for response in responses:
                    await self._write(response, timeout_s)

    async def _write(self, response: bytes, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s + len(response) / limits.SLOWEST_BYTES_PER_S):
                await self._context.write(response)
        except TimeoutError:
            raise Unavailable("the caller stopped reading, so the shard ended its answer") from None
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None  # as in `run`


class _InsertCall(_Call):
    def _read(self, data: bytes) -> Insert:
        leading, request = framing.read_leading(data, pb.InsertRequest, framing.INSERTED_BLOCKS)
        return Insert(request, leading, len(data))


class _Handlers:
    """Makes gRPC's handler for each kind of method."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def unary(self, kind: type[Request], method: Callable[[Request], Awaitable[Message]]) -> Any:
        async def work(call: _Call, data: bytes) -> bytes:
            return (await method(call.parse(data))).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(self._handle(kind, work))

    def streaming(
        self, kind: type[Request], method: Callable[[Request], Any], timeout_s: float = _STALL_S
    ) -> Any:
        async def work(call: _Call, data: bytes) -> None:
            responses = method(call.parse(data))
            if isinstance(responses, Coroutine):
                responses = await responses
            await call.send(responses, timeout_s)

        return grpc.unary_stream_rpc_method_handler(self._handle(kind, work))

    def client_streaming(
        self, kind: type[Message], method: Callable[[_Call], Awaitable[Message]]
    ) -> Any:
        async def work(call: _Call, _: Any) -> bytes:
            return (await method(call)).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(self._handle(kind, work))

    def two_way(
        self, kind: type[Message], method: Callable[[_Call], Any], make: type[_Call] = _Call
    ) -> Any:
        async def work(call: _Call, _: Any) -> None:
            await call.send(method(call))

        return grpc.stream_stream_rpc_method_handler(self._handle(kind, work, make))

    def _handle(
        self,
        kind: type[Message],
        work: Callable[[_Call, Any], Awaitable[bytes | None]],
        make: type[_Call] = _Call,
    ) -> Any:
        async def handle(request: Any, context: Context) -> bytes | None:
            return await make(self._shard, kind, context).run(lambda call: work(call, request))

        return handle


def handlers(service: ReplayService) -> dict[str, grpc.GenericRpcHandler]:
    """By the name of their gRPC service."""
    make = _Handlers(service.shard)
    unary, streaming = make.unary, make.streaming
    replay = {
        "Describe": unary(pb.DescribeRequest, service.describe),
        "Register": unary(pb.RegisterRequest, service.register),
        "Insert": make.two_way(pb.InsertRequest, service.insert, _InsertCall),
        "Sample": streaming(pb.SampleRequest, service.sample),
        "Draw": make.two_way(pb.SampleRequest, service.draw),
        "Share": streaming(pb.ShareRequest, service.share),
        "Update": unary(pb.UpdateRequest, service.update),
        "Get": streaming(pb.GetRequest, service.get),
        "Scan": streaming(pb.ScanRequest, service.scan),
        "Trim": unary(pb.TrimRequest, service.trim),
        "Delete": unary(pb.DeleteRequest, service.delete),
        "Expire": unary(pb.ExpireRequest, service.delete),
        "Clear": unary(pb.ClearRequest, service.clear),
        "PublishParams": make.client_streaming(pb.PublishParamsRequest, service.publish_params),
        "FetchParams": streaming(pb.FetchParamsRequest, service.fetch_params, limits.PARAMS_WAIT_S),
        "Snapshot": streaming(pb.SnapshotRequest, service.snapshot),
    }
    monitor = {"Observe": unary(monitor_pb2.ObserveRequest, service.observe)}
    health = {
        "Check": unary(HealthCheckRequest, _check_health),
        "Watch": streaming(HealthCheckRequest, _watch_health),
    }
    reflect = {"ServerReflectionInfo": make.two_way(ServerReflectionRequest, reflection.reflect)}
    methods = {
        names.SERVICE: replay,
        names.MONITOR_SERVICE: monitor,
        names.HEALTH_SERVICE: health,
        **dict.fromkeys(reflection.SERVICES, reflect),
    }
    return {name: grpc.method_handlers_generic_handler(name, own) for name, own in methods.items()}


async def _check_health(request: HealthCheckRequest) -> HealthCheckResponse:
    if request.service not in ("", names.SERVICE):
        raise NotFound(f"there is no service {request.service[:100]!r}")
    return HealthCheckResponse(status=HealthCheckResponse.SERVING)


async def _watch_health(request: HealthCheckRequest) -> AsyncIterator[bytes]:
    try:
        response = await _check_health(request)
    except NotFound:
        response = HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
    yield response.SerializeToString()
    await asyncio.Event().wait()  # a shard serves for as long as it lives

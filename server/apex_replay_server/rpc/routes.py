"""Connects the service's methods to gRPC: parsing, status codes and the health check.

Requests are parsed here rather than by grpcio, which would report a malformed one as its own fault.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto, MethodDescriptorProto
from google.protobuf.message import DecodeError, Message

from apex_replay_core import limits, names
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.net import framing
from apex_replay_core.net.grpc_options import JOB_HEADER
from apex_replay_proto.standard import health_pb2, reflection_pb2
from apex_replay_proto.standard.health_pb2 import HealthCheckRequest, HealthCheckResponse
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc import reflection
from apex_replay_server.rpc.params_calls import ParamsPart
from apex_replay_server.rpc.service import ReplayService
from apex_replay_server.shard.inserts import Insert
from apex_replay_server.shard.job import OtherJob
from apex_replay_server.shard.shard import NotFound, Shard
from apex_replay_server.shard.writes import IncomingWrite

Context = grpc.aio.ServicerContext[bytes, bytes]
# Takes a request or a stream of them. Gives a message, or the serialized messages of a stream.
Method = Callable[[Any], Any]
Request = Message | Insert | IncomingWrite | ParamsPart

# gRPC replaces longer details with an error about their size.
_MAX_DETAILS = 1500
# A response that is not read holds on to items that have been trimmed, so it is given up.
_STALL_S = 10.0
# By whether the requests are a stream, and whether the responses are.
_HANDLERS: dict[tuple[bool, bool], Callable[[Any], Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def handlers(service: ReplayService) -> dict[str, grpc.GenericRpcHandler]:
    """By the name of their gRPC service."""
    replay: dict[str, Method] = {
        "Describe": service.describe,
        "Register": service.register,
        "Insert": service.insert,
        "Sample": service.sample,
        "Draw": service.draw,
        "Share": service.share,
        "Update": service.update,
        "Write": service.write,
        "Get": service.get,
        "Scan": service.scan,
        "Trim": service.trim,
        "Delete": service.delete,
        "Expire": service.delete,
        "Clear": service.clear,
        "PublishParams": service.params.publish,
        "PublishSharedParams": service.params.publish_shared,
        "FetchParams": service.params.fetch,
        "Snapshot": service.snapshot,
    }
    services: dict[str, tuple[ModuleType, dict[str, Method]]] = {
        names.SERVICE: (pb, replay),
        names.MONITOR_SERVICE: (monitor_pb2, {"Observe": service.observe}),
        names.HEALTH_SERVICE: (health_pb2, {"Check": _check_health, "Watch": _watch_health}),
    }
    for name in reflection.SERVICES:
        services[name] = (reflection_pb2, {"ServerReflectionInfo": reflection.reflect})
    return {
        name: grpc.method_handlers_generic_handler(name, _bind(service.shard, stubs, methods))
        for name, (stubs, methods) in services.items()
    }


def _bind(shard: Shard, stubs: ModuleType, methods: dict[str, Method]) -> dict[str, Any]:
    """gRPC's handler for each method that the .proto of these stubs declares."""

    def handler(declared: MethodDescriptorProto) -> Any:
        kind = getattr(stubs, declared.input_type.rpartition(".")[2])
        method = methods[declared.name]

        async def handle(data: Any, context: Context) -> bytes | None:
            return await _IncomingCall(shard, declared, kind, context).run(method, data)

        return _HANDLERS[declared.client_streaming, declared.server_streaming](handle)

    (service,) = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb).service
    return {declared.name: handler(declared) for declared in service.method}


class _IncomingCall:
    """Owns one gRPC call: parses its requests, sends its responses, and turns errors into statuses.

    Iterating over it gives the requests of a stream. Only the event loop uses it.
    """

    def __init__(
        self, shard: Shard, declared: MethodDescriptorProto, kind: type[Message], context: Context
    ) -> None:
        self._shard = shard
        self._declared = declared
        self._kind = kind
        self._context = context
        self._table: str | None = None  # which a refusal is counted against
        self._stall_s = limits.PARAMS_WAIT_S if kind is pb.FetchParamsRequest else _STALL_S

    async def run(self, method: Method, data: Any) -> bytes | None:
        try:
            return await self._answer(method, data)
        except OtherJob as error:
            code = grpc.StatusCode.FAILED_PRECONDITION
            details = str(error)
        except InvalidInput as error:
            if self._table is not None:
                self._shard.count_refusal(self._table)
            is_missing = isinstance(error, NotFound)
            code = grpc.StatusCode.NOT_FOUND if is_missing else grpc.StatusCode.INVALID_ARGUMENT
            details = str(error)
        except Unavailable as error:
            code = grpc.StatusCode.UNAVAILABLE
            details = str(error)
        # The abort waits for the caller to read, so it comes after the error has freed its frames.
        with contextlib.suppress(grpc.aio.InternalError):
            await self._context.abort(code, details.encode()[:_MAX_DETAILS].decode(errors="ignore"))
        raise asyncio.CancelledError  # the caller has gone, and grpcio would log any other error

    def __aiter__(self) -> "_IncomingCall":
        return self

    async def __anext__(self) -> Any:
        data = await self._context.read()
        if not isinstance(data, bytes):
            raise StopAsyncIteration
        return self._parse(data)

    async def _answer(self, method: Method, data: Any) -> bytes | None:
        for name, value in self._context.invocation_metadata() or ():
            if name == JOB_HEADER:
                self._shard.check_job(str(value).split())
        answer = method(self if self._declared.client_streaming else self._parse(data))
        if isinstance(answer, Coroutine):
            answer = await answer
        if not self._declared.server_streaming:
            serialized: bytes = answer.SerializeToString()
            return serialized
        if isinstance(answer, AsyncGenerator):
            async with contextlib.aclosing(answer):
                async for response in answer:
                    await self._write(response)
        else:
            with contextlib.closing(answer):
                for response in answer:
                    await self._write(response)
        return None

    def _parse(self, data: bytes) -> Request:
        request: Request
        try:
            if self._kind is pb.InsertRequest:
                blocks, rest = framing.read_leading(data, pb.InsertRequest, framing.INSERTED_BLOCKS)
                request = Insert(rest, blocks, len(data))
            elif self._kind is pb.WriteRequest:
                values, write = framing.read_bulk(data, pb.WriteRequest)
                request = IncomingWrite(write, values)
            elif self._kind is pb.PublishParamsRequest:
                request = ParamsPart(*framing.read_bulk(data, pb.PublishParamsRequest))
            else:
                request = self._kind.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise InvalidInput(f"the message is not a valid {self._kind.__name__}") from None
        if self._table is None:
            self._table = getattr(request, "table", None)
        return request

    async def _write(self, response: bytes) -> None:
        try:
            async with asyncio.timeout(self._stall_s + len(response) / limits.SLOWEST_BYTES_PER_S):
                await self._context.write(response)
        except TimeoutError:
            raise Unavailable("the caller stopped reading, so the shard ended its answer") from None
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None  # as in `run`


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

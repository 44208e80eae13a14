"""gRPC server reflection, which lets grpcurl and its like call a shard with no .proto at hand."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf import text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from apex_replay_core import names
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.standard import health_pb2
from apex_replay_proto.standard import reflection_pb2 as pb
from apex_replay_proto.v1 import monitor_pb2, replay_pb2

SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
# A request is a name or two, and its response repeats it.
_REQUEST_BYTES = 4096
# The fields of a descriptor that hold others with names of their own.
_NAMED = ("service", "method", "message_type", "nested_type", "field", "oneof_decl", "enum_type")


async def reflect(
    requests: AsyncIterator[pb.ServerReflectionRequest],
) -> AsyncGenerator[bytes, None]:
    async for request in requests:
        if (size := request.ByteSize()) > _REQUEST_BYTES:
            raise InvalidInput(f"the request has {size:,} bytes; the limit is {_REQUEST_BYTES:,}")
        response = pb.ServerReflectionResponse(
            valid_host=request.host, original_request=request, **_answer(request)
        )
        yield response.SerializeToString()


def _answer(request: pb.ServerReflectionRequest) -> dict[str, Any]:
    match request.WhichOneof("message_request"):
        case "list_services":
            services = [f"{f.package}.{each.name}" for f in _files().values() for each in f.service]
            return {"list_services_response": {"service": [{"name": name} for name in services]}}
        case "file_by_filename":
            name = request.file_by_filename
            return (
                _with_imports(_files()[name]) if name in _files() else _not_found(f"file {name!r}")
            )
        case "file_containing_symbol":
            name = request.file_containing_symbol
            return (
                _with_imports(_files_by_symbol()[name])
                if name in _files_by_symbol()
                else _not_found(f"symbol {name!r}")
            )
        case "all_extension_numbers_of_type":
            name = request.all_extension_numbers_of_type
            none = {"all_extension_numbers_response": {"base_type_name": name}}
            return none if name in _files_by_symbol() else _not_found(f"type {name!r}")
        case "file_containing_extension":
            return _not_found(f"extension of {request.file_containing_extension.containing_type!r}")
    return _error(grpc.StatusCode.INVALID_ARGUMENT, "message_request is not set; try list_services")


def _with_imports(file: FileDescriptorProto) -> dict[str, Any]:
    files = [file]
    for each in files:  # it grows on the way
        files += [_files()[name] for name in each.dependency if _files()[name] not in files]
    serialized = [each.SerializeToString() for each in files]
    return {"file_descriptor_response": {"file_descriptor_proto": serialized}}


def _not_found(what: str) -> dict[str, Any]:
    return _error(grpc.StatusCode.NOT_FOUND, f"there is no {what}")


def _error(code: grpc.StatusCode, message: str) -> dict[str, Any]:
    return {"error_response": {"error_code": code.value[0], "error_message": message}}


@functools.cache
def _files() -> dict[str, FileDescriptorProto]:
    files = [
        FileDescriptorProto.FromString(replay_pb2.DESCRIPTOR.serialized_pb),
        FileDescriptorProto.FromString(monitor_pb2.DESCRIPTOR.serialized_pb),
        _served_as(names.HEALTH_SERVICE, health_pb2.DESCRIPTOR),
        *(_served_as(service, pb.DESCRIPTOR) for service in SERVICES),
    ]
    return {file.name: file for file in files}


def _served_as(service: str, ours: FileDescriptor) -> FileDescriptorProto:
    """Our copy of a standard file, under the names that callers know."""
    package = service.rpartition(".")[0]
    text = text_format.MessageToString(FileDescriptorProto.FromString(ours.serialized_pb))
    file = text_format.Parse(text.replace(ours.package, package), FileDescriptorProto())
    file.name = f"{package.replace('.', '/')}/{ours.name.rpartition('/')[2]}"
    return file


@functools.cache
def _files_by_symbol() -> dict[str, FileDescriptorProto]:
    """The file that declares each symbol."""
    return {symbol: file for file in _files().values() for symbol in _symbols(file.package, file)}


def _symbols(scope: str, descriptor: Any) -> Iterator[str]:
    for kind in _NAMED:
        for child in getattr(descriptor, kind, ()):
            yield (name := f"{scope}.{child.name}")
            yield from _symbols(name, child)

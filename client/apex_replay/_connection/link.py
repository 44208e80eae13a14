"""The channel to one shard. No other module opens one."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc
from google.protobuf.message_factory import GetMessageClass

from apex_replay._access import Access
from apex_replay._connection.ping_timeout import PingTimeout
from apex_replay._flow.deadlines import log
from apex_replay_proto.errors import (
    AccessDenied,
    InvalidInput,
    ReplayError,
    ReplayTimeout,
    Unavailable,
)
from apex_replay_proto.net import grpc_options
from apex_replay_proto.net.address import Address
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb

_Code = grpc.StatusCode
_ERRORS: dict[grpc.StatusCode, type[ReplayError]] = {
    _Code.INVALID_ARGUMENT: InvalidInput,
    _Code.NOT_FOUND: InvalidInput,
    _Code.RESOURCE_EXHAUSTED: InvalidInput,
    _Code.UNAUTHENTICATED: AccessDenied,
    _Code.PERMISSION_DENIED: AccessDenied,
    _Code.DEADLINE_EXCEEDED: ReplayTimeout,
    _Code.UNAVAILABLE: Unavailable,
    _Code.CANCELLED: Unavailable,
    _Code.UNIMPLEMENTED: Unavailable,
}
_METHODS = {
    **pb.DESCRIPTOR.services_by_name["Replay"].methods_by_name,
    **monitor_pb2.DESCRIPTOR.services_by_name["Monitor"].methods_by_name,
}
_STREAMED_REQUESTS = ("Insert", "PublishParams")
_WITH_BLOCKS = ("Sample", "Get", "Scan")
_STREAMED_RESPONSES = (*_WITH_BLOCKS, "Insert", "FetchParams", "Snapshot", "Share")


class _PingTimedOut(Unavailable):
    pass


class Call:
    """A call in flight. Its failures are raised as ReplayErrors; Unavailable may be retried."""

    def __init__(self, link: "Link", method: str, call: Any) -> None:
        self._link, self._method, self._call = link, method, call

    def result(self) -> Any:
        try:
            return self._call.result()
        except grpc.RpcError as error:
            raise self._translate(error) from None
        except grpc.FutureCancelledError:
            raise Unavailable(f"the call to {self._link.address} was cancelled") from None
        finally:
            self.cancel()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._call)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        except ValueError:  # grpcio's word for a channel that was closed meanwhile
            raise Unavailable("the client is closed") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def is_over(self) -> bool:
        return bool(self._call.done())

    def when_over(self, callback: Callable[[], object]) -> None:
        self._call.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self._call.cancel()

    def _translate(self, error: grpc.RpcError) -> ReplayError:
        kind, where = _ERRORS.get(error.code(), ReplayError), self._link.address
        if kind in (InvalidInput, AccessDenied):
            return kind(error.details())
        if kind is ReplayTimeout:
            return kind(f"gave up waiting for the shard at {where} to answer {self._method}")
        if error.code() == _Code.UNIMPLEMENTED:
            return kind(f"{where} speaks gRPC, but has no apex-replay call {self._method}")
        details = error.details() or ""
        # gRPC has one code for all faults of a connection, so only its text tells them apart.
        if "ping timeout" in details.replace("_", " "):
            kind = _PingTimedOut
        return kind(f"{where}: {details}{self._hint(details)}")

    def _hint(self, details: str) -> str:
        """A shard hangs up alike at its limit and, if it uses TLS, on a client that does not."""
        other_causes = ("refused", "timed out", "unreachable", "No route", "CERTIFICATE")
        if "connect to all" not in details or any(cause in details for cause in other_causes):
            return ""
        is_tls_right = self._link.access.uses_tls or self._link.description.shard_count
        tls = "" if is_tls_right else "; or else it uses TLS, and this client needs tls="
        return f" (it may be at its limit of connections, which its log would say{tls})"


class Link:
    def __init__(self, address: Address, access: Access, ping: PingTimeout | None = None) -> None:
        self.address = address
        self.access = access
        self.index = 0
        self.is_up = False
        self.problem = ""
        self.description = pb.DescribeResponse()
        self.stats = pb.Stats()
        self._ping = ping or PingTimeout()
        options = grpc_options.ping_options(self._ping.seconds)
        options["grpc.enable_http_proxy"] = int(bool(os.environ.get("grpc_proxy")))  # noqa: SIM112
        self._channel = access.channel(str(address), options)
        self._stubs: dict[str, Any] = {}

    def start(self, method: str, request: Any, timeout_s: float | None, wait: bool = False) -> Call:
        """Starts a call. With `wait`, it waits for a connection rather than fail for want of one.

        Calls that carry blocks take or give those messages serialized: see `wire`.
        """
        try:
            stubs = self._stubs
            stub = stubs.get(method) or stubs.setdefault(method, self._stub(method))
            begin = stub if method in _STREAMED_RESPONSES else stub.future
            call = begin(request, timeout_s, self.access.metadata, wait_for_ready=wait)
            return Call(self, method, call)
        except ValueError:
            raise Unavailable("the client is closed") from None

    def twin(self) -> "Link":
        """A link to the same shard, with a new channel."""
        twin = Link(self.address, self.access, self._ping)
        twin.description = self.description
        return twin

    def note_failure(self, problem: object) -> None:
        self._ping.note_failure(isinstance(problem, _PingTimedOut), time.monotonic())

    def note_return(self) -> None:
        if self._ping.note_return(time.monotonic()):
            log.warning(
                "the link to shard %d is slow, so it now has %g s to answer a ping",
                *(self.index, self._ping.seconds),
            )
            self.take_channel(twin := self.twin())
            twin.close()

    def take_channel(self, other: "Link") -> None:
        """Swaps channels with another link to the same address."""
        self._channel, other._channel = other._channel, self._channel
        self._stubs, other._stubs = {}, {}

    def close(self) -> None:
        self._channel.close()

    def _stub(self, method: str) -> Any:
        sends = "stream" if method in _STREAMED_REQUESTS else "unary"
        receives = "stream" if method in _STREAMED_RESPONSES else "unary"
        response = GetMessageClass(_METHODS[method].output_type)
        return getattr(self._channel, f"{sends}_{receives}")(
            f"/{_METHODS[method].containing_service.full_name}/{method}",
            request_serializer=None if method == "Insert" else lambda r: r.SerializeToString(),
            response_deserializer=None if method in _WITH_BLOCKS else response.FromString,
        )

"""The calls that a client can make to one shard. No other module of the client opens a channel.

replay.proto says what each call does. Starting one never waits. Every failure is a ReplayError:
Unavailable if the shard may answer later, and ReplayTimeout once `timeout_s` is over.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc

from apex_replay._remote.grpc_calls import (
    GrpcInsertStream,
    GrpcItems,
    GrpcReply,
    GrpcStream,
    closed,
)
from apex_replay._remote.grpc_draws import DirectCall, GrpcDrawStream, PublicCall
from apex_replay._remote.shared_buffer import InsertBuffer
from apex_replay_core import names
from apex_replay_core.arrays import Buffer
from apex_replay_core.errors import (
    AccessDenied,
    InvalidInput,
    ReplayError,
    ReplayTimeout,
    Unavailable,
)
from apex_replay_core.net import channels, credentials, framing, grpc_options
from apex_replay_core.net.address import Address, Place
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb

FOREVER = math.inf
# By Place.name, the job_ids of each shard that a client has accepted. Its connections share one.
JobIds = dict[Address | int, str]
# Takes a shard's place and the timeout of a ping. The transport connects when it is first used.
Dial = Callable[[Place, float], "GrpcTransport"]


class PingTimedOut(Unavailable):
    """The shard is frozen or cut off, or else the link to it is slow."""


class RefusedByOtherJob(Unavailable):
    """Another job's service has the shard's address. The client's own may yet come back."""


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
    _Code.FAILED_PRECONDITION: RefusedByOtherJob,
    _Code.UNIMPLEMENTED: Unavailable,
}
# gRPC counts in milliseconds of an int64, and takes a longer time for one long past.
_LONGEST_TIMEOUT_S = 1e8


class Credentials(NamedTuple):
    """A client's token and certificates, read from their files."""

    metadata: tuple[tuple[str, str], ...] = ()
    uses_tls: bool = False
    authority: str | None = None
    identity: tuple[str, str] | None = None
    server_name: str | None = None


class GrpcTransport:
    """Owns one channel. Any thread may use it with no lock.

    grpcio has locks of its own, and each method of a set or a dict is atomic.
    """

    def __init__(
        self, own: Credentials, job_ids: JobIds, place: Place, ping_timeout_s: float
    ) -> None:
        self._place = place
        self._token_metadata = credentials.metadata_of(place.token) or own.metadata
        self._job_ids = job_ids
        self._shard_count = 0  # once the shard has answered this client
        self._uses_tls = own.uses_tls
        options: dict[str, object] = {**grpc_options.ping_options(ping_timeout_s)}
        options["grpc.enable_http_proxy"] = int(bool(os.environ.get("grpc_proxy")))  # noqa: SIM112
        if own.server_name:
            options["grpc.ssl_target_name_override"] = own.server_name
        tls = channels.tls(own.authority, own.identity) if own.uses_tls else None
        self._channel: grpc.Channel | None = channels.dial(str(place.address), tls, options)
        self._stubs: dict[tuple[str, str], Any] = {}
        # These would keep the connection open after `close`.
        self._draws: set[DirectCall | PublicCall] = set()

    def describe(
        self, request: pb.DescribeRequest, timeout_s: float, waits_to_connect: bool = False
    ) -> GrpcReply[pb.DescribeResponse]:
        return self._reply("Describe", request, pb.DescribeResponse, timeout_s, waits_to_connect)

    def note_answered(self, shard_count: int) -> None:
        """From now on, a shard of a service with another count refuses every call but Describe."""
        self._shard_count = shard_count

    def register(
        self, request: pb.RegisterRequest, timeout_s: float
    ) -> GrpcReply[pb.RegisterResponse]:
        return self._reply("Register", request, pb.RegisterResponse, timeout_s)

    def open_inserts(self) -> GrpcInsertStream:
        def start(requests: Iterator[bytes]) -> Any:
            return self._start("stream_stream", "Insert", requests, pb.InsertResponse, FOREVER)

        share = pb.ShareRequest(for_inserts=True)
        buffer = InsertBuffer(lambda: self._stream("Share", share, pb.ShareResponse, FOREVER))
        return GrpcInsertStream(start, functools.partial(self._translate, "Insert"), buffer)

    def sample(self, request: pb.SampleRequest, timeout_s: float) -> GrpcItems[pb.SampleResponse]:
        return GrpcItems(self._serialized("Sample", request, timeout_s), pb.SampleResponse)

    def open_draws(self) -> GrpcDrawStream:
        if (channel := self._channel) is None:
            raise closed()
        kind = DirectCall if DirectCall.is_usable() else PublicCall
        try:
            call = kind(channel, f"/{names.SERVICE}/Draw", self._metadata("Draw"))
        except ValueError:  # what grpcio raises once the channel is closed
            raise closed() from None
        self._draws.difference_update([old for old in self._draws.copy() if old.is_freed()])
        self._draws.add(call)
        return GrpcDrawStream(call, functools.partial(self._translate, "Draw"))

    def poll(self, request: pb.SampleRequest, timeout_s: float) -> GrpcReply[pb.SampleResponse]:
        """A Sample that asks for no items: to hear the counters, or to return a queue's items."""
        return self._reply("Sample", request, pb.SampleResponse, timeout_s)  # it has one response

    def share(self, for_writes: bool = False) -> GrpcStream[pb.ShareResponse]:
        request = pb.ShareRequest(for_writes=for_writes)
        return self._stream("Share", request, pb.ShareResponse, FOREVER)

    def update(self, request: pb.UpdateRequest, timeout_s: float) -> GrpcReply[pb.UpdateResponse]:
        return self._reply("Update", request, pb.UpdateResponse, timeout_s)

    def write(
        self, request: pb.WriteRequest, values: Buffer, timeout_s: float
    ) -> GrpcReply[pb.WriteResponse]:
        message = framing.write_bulk(values, request)
        call = self._start("unary_unary", "Write", message, pb.WriteResponse, timeout_s)
        return GrpcReply(call, functools.partial(self._translate, "Write"))

    def get(self, request: pb.GetRequest, timeout_s: float) -> GrpcItems[pb.GetResponse]:
        return GrpcItems(self._serialized("Get", request, timeout_s), pb.GetResponse)

    def scan(self, request: pb.ScanRequest, timeout_s: float) -> GrpcItems[pb.GetResponse]:
        return GrpcItems(self._serialized("Scan", request, timeout_s), pb.GetResponse)

    def trim(self, request: pb.TrimRequest, timeout_s: float) -> GrpcReply[pb.TrimResponse]:
        return self._reply("Trim", request, pb.TrimResponse, timeout_s)

    def delete(
        self, request: pb.DeleteRequest | pb.ExpireRequest, timeout_s: float
    ) -> GrpcReply[pb.DeleteResponse]:
        method = "Delete" if isinstance(request, pb.DeleteRequest) else "Expire"
        return self._reply(method, request, pb.DeleteResponse, timeout_s)

    def clear(self, request: pb.ClearRequest, timeout_s: float) -> GrpcReply[pb.ClearResponse]:
        return self._reply("Clear", request, pb.ClearResponse, timeout_s)

    def publish_params(
        self, messages: Iterator[bytes], timeout_s: float
    ) -> GrpcReply[pb.PublishParamsResponse]:
        method = "PublishParams"
        call = self._start("stream_unary", method, messages, pb.PublishParamsResponse, timeout_s)
        return GrpcReply(call, functools.partial(self._translate, method))

    def publish_shared_params(
        self, messages: Iterator[bytes], timeout_s: float
    ) -> GrpcStream[pb.PublishParamsResponse]:
        method = "PublishSharedParams"
        call = self._start("stream_stream", method, messages, pb.PublishParamsResponse, timeout_s)
        return GrpcStream(call, functools.partial(self._translate, method))

    def fetch_params(self, request: pb.FetchParamsRequest, timeout_s: float) -> GrpcStream[bytes]:
        return self._stream("FetchParams", request, None, timeout_s)

    def snapshot(self, request: pb.SnapshotRequest) -> GrpcStream[pb.SnapshotResponse]:
        return self._stream("Snapshot", request, pb.SnapshotResponse, FOREVER)

    def observe(
        self, request: monitor_pb2.ObserveRequest, timeout_s: float
    ) -> GrpcReply[monitor_pb2.ObserveResponse]:
        return self._reply("Observe", request, monitor_pb2.ObserveResponse, timeout_s)

    def close(self) -> None:
        """Ends every call that is under way with Unavailable."""
        # Drop the channel now, or the garbage collector would take grpcio's lock in some thread.
        channel = self._channel
        self._channel = None
        self._stubs = {}
        if channel:
            channel.close()
        for call in self._draws.copy():
            call.close()

    def _reply(
        self, method: str, request: Any, response: Any, timeout_s: float, waits: bool = False
    ) -> GrpcReply[Any]:
        message = request.SerializeToString()
        call = self._start("unary_unary", method, message, response, timeout_s, waits)
        return GrpcReply(call, functools.partial(self._translate, method))

    def _serialized(self, method: str, request: Any, timeout_s: float) -> GrpcStream[bytes]:
        """The fastest kind of call, as the caller's own thread reads it. Read it to its end.

        If it is closed early, grpcio never frees it, nor its connection.
        """
        call = self._start("unary_stream", method, request.SerializeToString(), None, timeout_s)
        return GrpcStream(call, functools.partial(self._translate, method))

    def _stream(
        self, method: str, request: Any, response: Any, timeout_s: float
    ) -> GrpcStream[Any]:
        """A call that may be closed early. On the wire, a stream of one request is a request."""
        messages = iter([request.SerializeToString()])
        call = self._start("stream_stream", method, messages, response, timeout_s)
        return GrpcStream(call, functools.partial(self._translate, method))

    def _start(
        self,
        kind: str,
        method: str,
        sent: Any,
        response: Any,
        timeout_s: float,
        waits: bool = False,
    ) -> Any:
        """`sent` is serialized. With no class for the `response`, that stays serialized too."""
        timeout = timeout_s if timeout_s < _LONGEST_TIMEOUT_S else None
        try:
            if (begin := self._stubs.get((kind, method))) is None:
                if (channel := self._channel) is None:
                    raise closed()
                service = names.MONITOR_SERVICE if method == "Observe" else names.SERVICE
                parse = response and response.FromString
                stub = getattr(channel, kind)(f"/{service}/{method}", None, parse)
                begin = self._stubs[kind, method] = stub.future if kind.endswith("unary") else stub
            return begin(sent, timeout, self._metadata(method), wait_for_ready=waits)
        except ValueError:  # what grpcio raises once the channel is closed
            raise closed() from None

    def _metadata(self, method: str) -> tuple[tuple[str, str], ...] | None:
        """See JOBS in replay.proto."""
        place = self._place
        ids = f"{place.announcement_id} {self._job_ids.get(place.name, '')}".strip()
        if not ids:
            return self._token_metadata or None
        if self._shard_count and method != "Describe":
            ids += f" {grpc_options.SHARD_COUNT_MARK}{self._shard_count}"
        return (*self._token_metadata, (grpc_options.JOB_HEADER, ids))

    def _translate(self, method: str, error: grpc.RpcError) -> ReplayError:
        kind = _ERRORS.get(error.code(), ReplayError)
        where = self._place.address
        if self._place.announcement_id and kind in (AccessDenied, RefusedByOtherJob):
            return RefusedByOtherJob(f"the shard that was announced at {where} has ended")
        if kind is AccessDenied and not self._token_metadata:
            return kind(
                f"{error.details()}. This client has no token. If it came from a pickle, as "
                "through Ray, it has left behind any token that was given as text; the Path of "
                "a token's file is kept."
            )
        if kind in (InvalidInput, AccessDenied):
            return kind(error.details())
        if kind is ReplayTimeout:
            return kind(f"gave up waiting for the shard at {where} to answer {method}")
        if error.code() == _Code.UNIMPLEMENTED:
            return kind(f"{where} speaks gRPC, but has no apex-replay call {method}")
        details = error.details() or ""
        # gRPC has one code for all faults of a connection, so only its text tells them apart.
        if "ping timeout" in details.replace("_", " "):
            kind = PingTimedOut
        return kind(f"{where}: {details}{self._hint(details)}")

    def _hint(self, details: str) -> str:
        """A shard hangs up alike at its limit and, if it uses TLS, on a client that does not."""
        other_causes = ("refused", "timed out", "unreachable", "No route", "CERTIFICATE")
        if "connect to all" not in details or any(cause in details for cause in other_causes):
            return ""
        may_need_tls = not (self._uses_tls or self._shard_count)
        tls = "; or else it uses TLS, and this client needs tls=" if may_need_tls else ""
        return f" (it may be at its limit of connections, which its log would say{tls})"

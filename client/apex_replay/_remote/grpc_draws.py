"""The Draw stream, on which one of a learner's threads asks a shard for batches.

grpcio's public streams pass each message through two more threads. Beneath them are "segregated"
calls, which the caller's own thread writes and reads, and which save a learner up to a third of its
CPU. That layer is private, and to misuse it crashes the process. So only DirectCall uses it, and
only with the versions of grpcio that it has been tested on.
"""

import importlib
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from apex_replay._remote.grpc_calls import Translate, translated
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb

# To add a release of grpcio, install it and run tests/client/remote/sampling with its slow tests.
TESTED_GRPCIO = ("1.80", "1.81", "1.82", "1.83", "1.84", "1.85", "1.86")
_SMALL_MESSAGE_BYTES = 64 << 10  # which protobuf copies in less time than `framing` needs
Metadata = Sequence[tuple[str, str]] | None

# Tags, by which an event names its operations.
_MESSAGE, _STATUS, _NOTHING = "message", "status", "nothing"
# No shard stops and is back within this time, so a call that was just used needs no check.
_RECENT_S = 0.05
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CLOSED = grpc.StatusCode.CANCELLED, "the call was closed"


class Ended(grpc.RpcError):
    """How a call has ended."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code = code
        self._details = details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class DirectCall:
    """Owns one call. One thread sends and receives, and any may close it, each under `_lock`.

    grpcio frees the call and its connection once the event of every operation has been taken. To
    ask for one event more would crash the process, so `_events` counts those that are to come.
    """

    def __init__(self, channel: Any, method: str, metadata: Metadata) -> None:
        """Raises ValueError if the channel is closed."""
        core = importlib.import_module("grpc._cython.cygrpc")
        operations = (
            ([core.SendInitialMetadataOperation(metadata, 0)], None),
            ([core.ReceiveInitialMetadataOperation(0)], None),
            ([core.ReceiveStatusOnClientOperation(0)], _STATUS),
        )
        self._core = core
        self._call = channel._channel.segregated_call(
            core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            method.encode(),
            *(None, None, metadata, None),  # the host and deadline; the credentials
            operations,
            *(None, None),  # for tracing; and the handle of a registered method
        )
        self._lock = threading.Lock()
        self._events = len(operations)
        self._is_receiving = False
        self._received_at = time.monotonic()
        self._end: tuple[grpc.StatusCode, str] | None = None

    @staticmethod
    def is_usable() -> bool:
        """Not under grpcio's fork support: a forked child would wait for the call for ever."""
        if ".".join(grpc.__version__.split(".")[:2]) not in TESTED_GRPCIO:
            return False
        return not importlib.import_module("grpc._cython.cygrpc").is_fork_support_enabled()

    def is_freed(self) -> bool:
        return not self._events

    def has_ended(self) -> bool:
        """Never waits. Call it only when no message is to come."""
        if time.monotonic() > self._received_at + _RECENT_S:
            with self._lock:
                # The event of no operations comes at once, behind those that were waiting.
                self._events += self._call.operate([], _NOTHING)
                while self._events and self._next_event().tag != _NOTHING:
                    pass
        return self._end is not None

    def send(self, message: bytes) -> None:
        """Never waits. Call `receive` before the next."""
        with self._lock:
            self._start(self._core.SendMessageOperation(message, 0))

    def receive(self) -> bytes:
        """Raises Ended if there is no further message."""
        with self._lock:
            if not self._is_receiving:
                self._start()
            self._is_receiving = False
            while self._events:
                event = self._next_event()
                message = event.batch_operations[0].message() if event.tag == _MESSAGE else None
                if message is not None:
                    self._received_at = time.monotonic()
                    return bytes(message)
            raise Ended(*self._end or _CLOSED)

    def close(self) -> None:
        code, details = _CLOSED
        self._call.cancel(code.value[0], details)
        with self._lock:
            while self._events:
                self._next_event()

    def _start(self, *others: Any) -> None:
        """Asks for the next message. That is refused once the call has been freed."""
        operations = [self._core.ReceiveMessageOperation(0), *others]
        self._events += self._call.operate(operations, _MESSAGE)
        self._is_receiving = True

    def _next_event(self) -> Any:
        try:
            event = self._call.next_event()
        except BaseException:  # from a signal handler, upon which grpcio frees the call
            self._events = 0
            self._end = _CLOSED
            raise
        self._events -= 1
        if event.tag == _STATUS:
            status = event.batch_operations[0]
            self._end = _CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details()
        return event


class PublicCall:
    """As DirectCall, on grpcio's public interface."""

    def __init__(self, channel: grpc.Channel, method: str, metadata: Metadata) -> None:
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        start: Any = channel.stream_stream(method)
        self._call = start(iter(self._messages.get, None), metadata=metadata)
        # Or the thread with which grpcio waits for the next message would outlive the call.
        self._call.add_done_callback(lambda _: self._messages.put(None))

    def is_freed(self) -> bool:
        return self.has_ended()

    def has_ended(self) -> bool:
        return bool(self._call.done())

    def send(self, message: bytes) -> None:
        self._messages.put(message)

    def receive(self) -> bytes:
        try:
            message: bytes = next(self._call)
        except StopIteration:
            raise Ended(grpc.StatusCode.OK, "") from None
        except ValueError:  # what grpcio raises once the channel is closed
            raise Ended(*_CLOSED) from None
        return message

    def close(self) -> None:
        self._call.cancel()


class GrpcDrawStream:
    """Owns one Draw call, and reads the answer to its latest request. One thread uses it."""

    def __init__(self, call: DirectCall | PublicCall, translate: Translate) -> None:
        self._call = call
        self._translate = translate
        self._unread: list[Block] = []
        self._has_more = False

    def send(self, request: pb.SampleRequest) -> "GrpcDrawStream":
        self._unread = []
        self._has_more = True
        self._call.send(request.SerializeToString())
        return self

    def is_open(self) -> bool:
        """False too if an answer was left unread, as it would be taken for the next one."""
        if self._has_more or self._call.has_ended():
            self.close()
            return False
        return not self._call.is_freed()

    def head(self) -> pb.SampleResponse:
        try:
            message = self._call.receive()
        except grpc.RpcError as end:
            if end.code() == grpc.StatusCode.OK:
                raise Unavailable("the shard gave no answer") from None
            raise translated(end, self._translate) from None
        if len(message) > _SMALL_MESSAGE_BYTES:
            self._unread, response = framing.read(message, pb.SampleResponse)
        else:
            response = pb.SampleResponse.FromString(message)
            self._unread = [*map(Block.from_proto, response.blocks)]
        self._has_more = response.has_more
        return response

    def blocks(self) -> Iterator[Block]:
        while self._unread or self._has_more:
            if self._unread:
                yield self._unread.pop(0)
            else:
                self.head()

    def close(self) -> None:
        self._call.close()

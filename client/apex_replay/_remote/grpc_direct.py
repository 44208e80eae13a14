"""A stream that the caller's own thread writes and reads, through grpcio's private layer.

grpcio's public streams pass each message through two more threads, which on 16 shards takes two
fifths of a learner's CPU. Beneath them are "segregated" calls, on which grpcio builds its own
blocking calls. No other module uses that layer, and a learner can do without it.
"""

import importlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc

# Tags, by which an event names its operations.
_MESSAGE, _STATUS, _NOTHING = "message", "status", "nothing"
# No shard stops and is back within this time, so a call that was just used needs no check.
_RECENT_S = 0.05
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CLOSED = grpc.StatusCode.CANCELLED, "the call was closed"


class Ended(grpc.RpcError):
    """How a call has ended."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class DirectCall:
    """Owns one call. One thread sends and receives, and any may close it, each under `_lock`.

    grpcio frees the call and its connection once the event of every operation has been taken. To
    ask for one event more would crash the process, so `_events` counts those that are to come.
    """

    def __init__(
        self, channel: Any, method: str, metadata: Sequence[tuple[str, str]] | None
    ) -> None:
        """Raises ValueError if the channel is closed, or NotImplementedError if none can be had."""
        try:
            core = importlib.import_module("grpc._cython.cygrpc")
            if core.is_fork_support_enabled():
                raise NotImplementedError("a forked child would wait for this call for ever")
            self._sending, self._receiving = core.SendMessageOperation, core.ReceiveMessageOperation
            operations = (
                ([core.SendInitialMetadataOperation(metadata, 0)], None),
                ([core.ReceiveInitialMetadataOperation(0)], None),
                ([core.ReceiveStatusOnClientOperation(0)], _STATUS),
            )
            call = channel._channel.segregated_call(
                core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
                method.encode(),
                *(None, None, metadata, None),  # the host and deadline; the credentials
                operations,
                *(None, None),  # for tracing; and the handle of a registered method
            )
            self._operate, self._take_event, self._cancel = (
                call.operate,
                call.next_event,
                call.cancel,
            )
        except (ImportError, AttributeError, TypeError) as error:
            raise NotImplementedError(error) from error
        self._lock, self._events = threading.Lock(), len(operations)
        self._is_receiving, self._received_at = False, time.monotonic()
        self._end: tuple[grpc.StatusCode, str] | None = None

    def is_freed(self) -> bool:
        return not self._events

    def has_ended(self) -> bool:
        """Never waits. Call it only when no message is to come."""
        if time.monotonic() > self._received_at + _RECENT_S:
            with self._lock:
                # The event of no operations comes at once, behind those that were waiting.
                self._events += self._operate([], _NOTHING)
                while self._events and self._next_event().tag != _NOTHING:
                    pass
        return self._end is not None

    def send(self, message: bytes) -> None:
        """Never waits. Call `receive` before the next."""
        with self._lock:
            self._start(self._sending(message, 0))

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
        self._cancel(code.value[0], details)
        with self._lock:
            while self._events:
                self._next_event()

    def _start(self, *others: Any) -> None:
        """Asks for the next message. That is refused once the call has been freed."""
        operations = [self._receiving(0), *others]
        self._events += self._operate(operations, _MESSAGE)
        self._is_receiving = True

    def _next_event(self) -> Any:
        try:
            event = self._take_event()
        except BaseException:  # from a signal handler, upon which grpcio frees the call
            self._events, self._end = 0, _CLOSED
            raise
        self._events -= 1
        if event.tag == _STATUS:
            status = event.batch_operations[0]
            self._end = _CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details()
        return event

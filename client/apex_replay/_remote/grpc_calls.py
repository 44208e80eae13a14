"""Wraps grpcio's calls, so that they raise only ReplayErrors and give items as Blocks."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Generic, TypeVar

import grpc

from apex_replay._remote.shared_buffer import InsertBuffer
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb

Result = TypeVar("Result")
Head = TypeVar("Head", pb.SampleResponse, pb.GetResponse)
Translate = Callable[[grpc.RpcError], ReplayError]


def closed() -> Unavailable:
    return Unavailable("the client is closed")


def translated(error: grpc.RpcError, translate: Translate) -> ReplayError:
    # grpcio raises the call itself, so its traceback would keep the caller's frames in a cycle.
    return translate(error.with_traceback(None))


class GrpcReply(Generic[Result]):
    """Wraps a future: one of grpcio's, or a standard one that an insert stream completes.

    Both have locks of their own, so any thread may use it.
    """

    def __init__(self, future: Any, translate: Translate) -> None:
        self._future = future
        self._translate = translate

    def result(self) -> Result:
        try:
            result: Result | None = self._future.result()
        except grpc.RpcError as error:
            raise translated(error, self._translate) from None
        except grpc.FutureCancelledError:
            raise Unavailable("the call was cancelled") from None
        finally:
            self.cancel()  # after Ctrl-C, the call would go on
        if result is None:
            raise Unavailable("the shard gave no answer")
        return result

    def is_done(self) -> bool:
        return bool(self._future.done())

    def when_done(self, callback: Callable[[], object]) -> None:
        self._future.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self._future.cancel()


class GrpcStream(Generic[Result]):
    """Wraps a call with streamed responses. One thread reads it."""

    def __init__(self, call: Any, translate: Translate) -> None:
        self._call = call
        self._translate = translate

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        try:
            response: Result = next(self._call)
        except grpc.RpcError as error:
            raise translated(error, self._translate) from None
        except ValueError:  # what grpcio raises once the channel is closed
            raise closed() from None
        return response

    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def close(self) -> None:
        self._call.cancel()


class GrpcItems(Generic[Head]):
    """Reads blocks out of serialized responses, without copying them. One thread reads it."""

    def __init__(self, responses: GrpcStream[bytes], kind: type[Head]) -> None:
        self._responses = responses
        self._kind: type[Head] = kind
        self._first: list[Block] = []

    def head(self) -> Head:
        if (message := next(self._responses, None)) is None:
            raise Unavailable("the shard gave no answer")
        self._first, head = framing.read(message, self._kind)
        return head

    def blocks(self) -> Iterator[Block]:
        yield from self._first
        for message in self._responses:
            yield from framing.read(message, self._kind)[0]

    def close(self) -> None:
        self._responses.close()


class GrpcInsertStream:
    """Owns one Insert call, and the future of the request that is in flight on it.

    grpcio has no way to read a stream without blocking. But it keeps a thread for each stream to
    take requests from an iterator, so `_exchange` has that thread read each response too. The
    writer's thread hands requests over through a queue, and there is no lock.
    """

    def __init__(
        self, start: Callable[[Iterator[bytes]], Any], translate: Translate, buffer: InsertBuffer
    ) -> None:
        self._translate = translate
        self._buffer = buffer
        self._requests: queue.SimpleQueue[tuple[bytes, Sequence[Block]] | None] = (
            queue.SimpleQueue()
        )
        self._response: Future[pb.InsertResponse] = Future()
        self._call = start(self._exchange())
        self._call.add_done_callback(self._end)

    def send(
        self, request: pb.InsertRequest, blocks: Sequence[Block]
    ) -> GrpcReply[pb.InsertResponse]:
        self._response = response = Future[pb.InsertResponse]()
        self._requests.put((request.SerializeToString(), blocks))
        if not self.is_open():
            self._end(self._call)
        return GrpcReply(response, self._translate)

    def is_open(self) -> bool:
        return not self._call.done()

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def _exchange(self) -> Iterator[bytes]:
        for message in itertools.starmap(self._message, iter(self._requests.get, None)):
            yield message
            # If the call has ended, `_end` reports that.
            with contextlib.suppress(grpc.RpcError, StopIteration, ValueError, InvalidStateError):
                self._response.set_result(next(self._call))

    def _message(self, request: bytes, blocks: Sequence[Block]) -> bytes:
        if shared := self._buffer.put(blocks):
            return request + shared.SerializeToString()  # joined messages are read as one
        return framing.write(blocks, request, framing.INSERTED_BLOCKS)

    def _end(self, call: Any) -> None:
        self._requests.put(None)
        self._buffer.close()
        is_ok = call.code() == grpc.StatusCode.OK
        error = Unavailable("the shard ended the insert stream") if is_ok else self._translate(call)
        with contextlib.suppress(InvalidStateError):  # it has been answered
            self._response.set_exception(error)

"""One publish to a shard, and one fetch: through its memory if that is in reach, or by gRPC.

The memory is read and written as a file, since to map it would cost a fault for every page.
"""

import contextlib
import functools
import io
import itertools
import queue
from collections.abc import Iterable, Iterator

import numpy as np

from apex_replay._params import ChunkReader, Params, unpack
from apex_replay._remote.grpc_transport import GrpcTransport
from apex_replay._remote.shared_buffer import MIN_SHARED_BYTES, open_file
from apex_replay_core.arrays import Bytes
from apex_replay_core.errors import Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb

_IS_WRITTEN = pb.PublishParamsRequest(is_written=True).SerializeToString()
# Twice this is no faster, and leaves a shard's heap 50 MB larger. A quarter takes twice the CPU.
_CHUNK_BYTES = 1 << 20


class OutOfReach(Exception):
    """The shard answered a fetch with memory that this process cannot open."""


def publish(
    transport: GrpcTransport,
    first: pb.PublishParamsRequest,
    pieces: list[Bytes],
    may_share: bool,
    timeout_s: float,
) -> int:
    """Returns the version. `first` has all but the bytes."""
    if not may_share or sum(map(len, pieces)) < MIN_SHARED_BYTES:
        return transport.publish_params(_messages(first, pieces), timeout_s).result().version
    # A thread of grpcio's takes the messages, and waits here to learn what follows the first.
    outbox = queue.SimpleQueue[Iterable[bytes] | None]()
    outbox.put([first.SerializeToString()])
    messages = itertools.chain.from_iterable(iter(outbox.get, None))
    with contextlib.ExitStack() as stack:
        stack.callback(outbox.put, None)
        call = transport.publish_shared_params(messages, timeout_s)
        stack.callback(call.close)
        if _write(_answer(call).shared, pieces):
            outbox.put([_IS_WRITTEN])
        else:
            outbox.put(_messages(pb.PublishParamsRequest(), pieces))
        outbox.put(None)
        return _answer(call).version


def fetch(
    transport: GrpcTransport, request: pb.FetchParamsRequest, timeout_s: float
) -> Params | None:
    """None if the shard had no newer params to send."""
    with contextlib.closing(transport.fetch_params(request, timeout_s)) as call:
        if (message := next(call, None)) is None:
            return None
        chunk, head = framing.read_bulk(message, pb.FetchParamsResponse)
        if not head.HasField("shared"):
            later = (framing.read_bulk(each, pb.FetchParamsResponse)[0] for each in call)
            return unpack(head, ChunkReader(itertools.chain([chunk], later)).fill)
        if (file := open_file(head.shared, for_writing=False)) is None:
            raise OutOfReach
    # The open file keeps this version, even if the shard replaces it or dies.
    with file:
        return unpack(head, functools.partial(_read_into, file))


def _answer(call: Iterator[pb.PublishParamsResponse]) -> pb.PublishParamsResponse:
    if (response := next(call, None)) is None:
        raise Unavailable("the shard gave no answer")
    return response


def _messages(first: pb.PublishParamsRequest, pieces: list[Bytes]) -> Iterator[bytes]:
    """Each has a whole chunk, however small the pieces are."""
    size_bytes = sum(map(len, pieces))
    reader = ChunkReader(pieces)
    room = np.empty(min(size_bytes, _CHUNK_BYTES), np.uint8)
    for start in range(0, size_bytes or 1, _CHUNK_BYTES):
        chunk = room[: size_bytes - start]
        reader.fill(chunk)
        yield framing.write_bulk(chunk.data, pb.PublishParamsRequest() if start else first)


def _write(offer: pb.ShareResponse, pieces: list[Bytes]) -> bool:
    """Returns whether all of the pieces are now in the offered memory."""
    if (file := open_file(offer, for_writing=True)) is None:
        return False
    try:
        with io.BufferedWriter(file) as buffered:
            buffered.writelines(piece.data for piece in pieces)
    except OSError:  # such as a limit on the size of this process's files
        return False
    return True


def _read_into(file: io.FileIO, space: Bytes) -> None:
    while len(space):
        if not (size := file.readinto(space.data)):
            raise Unavailable("the shard's memory ends before the last of the params")
        space = space[size:]

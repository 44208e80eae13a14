"""One buffer of memory that a shard on this machine shares. See Share in the .proto."""

import contextlib
import io
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from apex_replay_core import limits, names
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from apex_replay._remote.grpc_calls import GrpcStream

# Smaller requests gain too little to take one of a shard's few buffers.
MIN_SHARED_BYTES = 512 << 10


class SharedBuffer(NamedTuple):
    id: int
    memory: memoryview
    call: "GrpcStream[pb.ShareResponse]"  # the shard keeps the buffer until this is closed


def open_buffer(call: "GrpcStream[pb.ShareResponse]", for_inserts: bool) -> SharedBuffer | None:
    """Waits for the shard's offer. If there is none that this process can use, it ends the call."""
    try:
        offer = next(call, None)
        if offer and (file := open_file(offer, for_inserts)):
            with file:
                access = mmap.ACCESS_WRITE if for_inserts else mmap.ACCESS_READ
                memory = memoryview(mmap.mmap(file.fileno(), 0, access=access))
            return SharedBuffer(offer.id, memory, call)
    except (ReplayError, OSError, ValueError):
        pass
    call.close()
    return None


def open_file(offer: pb.ShareResponse, for_writing: bool) -> io.FileIO | None:
    """The offered memory, as a file at the end of its header. None if it is out of reach.

    On another machine, the offer's numbers lead nowhere, or to some other process's file.
    """
    path = f"/proc/{offer.pid}/fd/{offer.fd}"
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if offer.secret and os.readlink(path).startswith(f"/memfd:{names.SHARE_NAME} "):
            file = stack.enter_context(io.FileIO(path, "r+" if for_writing else "r"))
            if file.read(limits.SHARE_HEADER_BYTES).startswith(offer.secret):
                stack.pop_all()
                return file
    return None


class InsertBuffer:
    """Owns the buffer of one insert stream, which it asks for at the first large request.

    The stream's thread calls `put`. Any thread may call `close`, with no lock.
    """

    def __init__(self, share: Callable[[], "GrpcStream[pb.ShareResponse]"]) -> None:
        self._share = share
        self._may_ask = sys.platform == "linux"
        self._call: GrpcStream[pb.ShareResponse] | None = None
        self._buffer: SharedBuffer | None = None
        self._is_closed = False

    def put(self, blocks: Sequence[Block]) -> pb.InsertRequest | None:
        """Returns the fields that name these blocks, or None if they are to go over gRPC."""
        size = sum(block.size_bytes for block in blocks)
        at = limits.SHARE_HEADER_BYTES
        if size >= MIN_SHARED_BYTES and self._may_ask:
            self._ask()
        if (buffer := self._buffer) is None or at + size > len(buffer.memory):
            return None
        fields = pb.InsertRequest(share_id=buffer.id)
        memory = np.frombuffer(buffer.memory, np.uint8)
        for block in blocks:
            pool_at = at + len(block.records)
            end = at + block.size_bytes
            # NumPy copies with the GIL released.
            memory[at:pool_at] = np.frombuffer(block.records, np.uint8)
            memory[pool_at:end] = np.frombuffer(block.pool, np.uint8)
            rest = block._replace(records=b"", pool=b"").to_proto()
            fields.shared.add(block=rest, records_at=at, pool_at=pool_at, end=end)
            at = end
        return fields

    def close(self) -> None:
        self._is_closed = True
        self._buffer = None
        if call := self._call:
            call.close()

    def _ask(self) -> None:
        self._may_ask = False
        with contextlib.suppress(ReplayError):  # the client is closed
            self._call = self._share()
            self._buffer = open_buffer(self._call, for_inserts=True)
        if self._is_closed:
            self.close()

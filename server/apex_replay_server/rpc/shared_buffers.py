"""Memory that a shard shares with clients on its machine, to pass items with no copies by gRPC.

It has no name in any file system. Only a process of the same user can open it, through /proc, and
it goes when the last process that has it does.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Iterator

import numpy as np

from apex_replay_core import limits, names
from apex_replay_core.arrays import Bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.inserts import Insert
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import gathered_into

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2


def new_offer(size_bytes: int, stack: contextlib.ExitStack) -> pb.ShareResponse:
    """Makes a file in memory that starts with its secret, and which `stack` will close.

    It raises AttributeError if the C library is too old. Conda's builds of Python, among others,
    have no os.memfd_create.
    """
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    descriptor = create(names.SHARE_NAME.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    stack.callback(os.close, descriptor)
    secret = secrets.token_bytes(16)
    os.write(descriptor, secret)
    os.ftruncate(descriptor, size_bytes)
    return pb.ShareResponse(
        id=secrets.randbits(64) or 1, pid=os.getpid(), fd=descriptor, secret=secret
    )


class SharedBuffers:
    """Owns the shard's buffers of one kind, by id. Only the event loop uses it, with no lock."""

    def __init__(self, most_bytes: int, for_inserts: bool) -> None:
        """Items that would take the buffers past `most_bytes` of memory travel by gRPC."""
        self._most_bytes = most_bytes
        self._for_inserts = for_inserts
        # A writer may fill all of its buffer. A reader's takes memory only as far as `put` writes.
        self._buffer_bytes = limits.INSERT_SHARE_BYTES if for_inserts else limits.SHARE_BYTES
        self._most_buffers = most_bytes // self._buffer_bytes if for_inserts else limits.SHARES
        self._buffers: dict[int, Bytes] = {}
        self._written_bytes: dict[int, int] = {}

    @contextlib.contextmanager
    def open(self, for_writes: bool = False) -> Iterator[pb.ShareResponse | None]:
        """Makes a buffer that lasts for the `with` block. Gives None if no more can be made."""
        size = limits.WRITE_SHARE_BYTES if for_writes else self._buffer_bytes
        written = size if for_writes else 0  # since its client may fill all of it
        has_room = sum(self._written_bytes.values()) + written <= self._most_bytes
        if sys.platform != "linux" or len(self._buffers) >= self._most_buffers or not has_room:
            yield None
            return
        with contextlib.ExitStack() as stack:
            try:
                offer = new_offer(size, stack)
                memory = mmap.mmap(offer.fd, size)
            except (OSError, AttributeError):
                yield None
                return
            offer.for_inserts = self._for_inserts
            self._buffers[offer.id] = np.frombuffer(memory, np.uint8)
            stack.callback(self._buffers.pop, offer.id)
            self._written_bytes[offer.id] = written
            stack.callback(self._written_bytes.pop, offer.id)
            yield offer

    def take(self, insert: Insert, must_copy: bool) -> Insert:
        """The insert with its shared blocks, as views unless they may outlast its answer."""
        request = insert.request
        if (buffer := self._buffers.get(request.share_id)) is None:
            raise Unavailable("the shared buffer of this insert has gone; send it again")
        end = 0
        blocks = list(insert.leading)
        for each in request.shared:
            if not end <= each.records_at <= each.pool_at <= each.end <= len(buffer):
                raise InvalidInput("shared blocks must lie within their buffer, one after another")
            end = each.end
            memory = buffer.data[each.records_at : each.end]
            if must_copy:
                memory = memoryview(bytes(memory))
            pool_at = each.pool_at - each.records_at
            blocks.append(
                Block.from_proto(each.block)._replace(
                    records=memory[:pool_at], pool=memory[pool_at:]
                )
            )
        return insert._replace(leading=blocks, size_bytes=insert.size_bytes + end)

    def values_of(self, request: pb.WriteRequest) -> memoryview:
        if (buffer := self._buffers.get(request.share_id)) is None:
            raise Unavailable("the shared buffer of this write has gone; send it again")
        room = buffer.data[limits.SHARE_HEADER_BYTES :]
        if request.shared_bytes > len(room):
            raise InvalidInput(
                f"shared_bytes is {request.shared_bytes:,}, but its buffer holds {len(room):,}"
            )
        return room[: request.shared_bytes]

    def put(self, share_id: int, parts: list[Found], head: pb.SampleResponse) -> None:
        """Sets `head.shared`, if there is such a buffer and all of the items fit in it."""
        if (buffer := self._buffers.get(share_id)) is None:
            return
        written = self._written_bytes
        buffer = buffer[: self._most_bytes - sum(written.values()) + written[share_id]]
        at = limits.SHARE_HEADER_BYTES
        done = 0
        shared = []
        for part in parts:
            for group in part.groups(done):
                if (block := gathered_into(group, buffer[at:])) is None:
                    head.is_share_too_small = True
                    return
                shared.append(
                    pb.SharedBlock(
                        block=block._replace(records=b"", pool=b"").to_proto(),
                        records_at=at,
                        pool_at=at + len(block.records),
                        end=at + block.size_bytes,
                    )
                )
                at += block.size_bytes
                written[share_id] = max(written[share_id], at)
            done += len(part.keys)
        head.shared.extend(shared)

"""Buffers of shared memory in which shards on this machine leave items. See Share in the .proto."""

import mmap
import os
import sys
from typing import NamedTuple

from apex_replay._connection.link import Link
from apex_replay_proto import names
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.errors import ReplayError
from apex_replay_proto.transport import Stream
from apex_replay_proto.v1 import replay_pb2 as pb


class _Buffer(NamedTuple):
    id: int
    memory: memoryview
    call: Stream[pb.ShareResponse]  # the shard keeps the buffer until this is closed


class SharedBuffers:
    """Owns one thread's buffers, at most one for each shard.

    A buffer serves one request at a time, and is dropped after a request that went unanswered.
    """

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled and sys.platform == "linux"
        self._buffers: dict[Link, _Buffer] = {}
        self._refused_by: dict[Link, int] = {}  # the shard's instance_id

    def id_for(self, link: Link) -> int:
        """0 if the shard has no buffer for us."""
        is_untried = self._refused_by.get(link) != link.stats.instance_id
        if self._is_enabled and link not in self._buffers and is_untried:
            if buffer := _ask_for_buffer(link):
                self._buffers[link] = buffer
            else:
                self._refused_by[link] = link.stats.instance_id
        return self._buffers[link].id if link in self._buffers else 0

    def blocks(self, link: Link, head: pb.SampleResponse) -> list[Block]:
        """The blocks in the buffer. They are valid until the next request that names it."""
        if link not in self._buffers or not head.keys:
            return []
        if not head.shared:  # the shard has forgotten the buffer, or found it too small
            self.drop(link)
            if head.is_share_too_small:
                self._refused_by[link] = link.stats.instance_id
            return []
        memory = self._buffers[link].memory
        return [
            Block.from_proto(each.block)._replace(
                records=memory[each.records_at : each.pool_at], pool=memory[each.pool_at : each.end]
            )
            for each in head.shared
        ]

    def drop(self, link: Link) -> None:
        if buffer := self._buffers.pop(link, None):
            buffer.call.close()


def _ask_for_buffer(link: Link) -> _Buffer | None:
    call = link.transport.share()
    try:
        if (offer := next(call, None)) and (memory := _opened(offer)):
            return _Buffer(offer.id, memory, call)
    except (ReplayError, OSError, ValueError):
        pass
    call.close()
    return None


def _opened(offer: pb.ShareResponse) -> memoryview | None:
    """On another machine, these numbers lead nowhere, or to some other process's file."""
    path = f"/proc/{offer.pid}/fd/{offer.fd}"
    if not os.readlink(path).startswith(f"/memfd:{names.SHARE_NAME} "):
        return None
    with open(path, "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memory if offer.secret and memory[: len(offer.secret)] == offer.secret else None

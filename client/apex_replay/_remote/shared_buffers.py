"""The shared buffers in which shards on this machine leave a reader's items."""

import sys
import time

from apex_replay._remote.link import Link
from apex_replay._remote.shared_buffer import SharedBuffer, open_buffer
from apex_replay_core.codec.blocks import Block
from apex_replay_proto.v1 import replay_pb2 as pb

# After an answer that did not fit, a buffer is given up for so long. Later ones may be smaller.
_TOO_SMALL_S = 5.0


class SharedBuffers:
    """Owns one thread's buffers, at most one for each shard.

    A buffer serves one request at a time, and is dropped after a request that went unanswered.
    """

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled and sys.platform == "linux"
        self._buffers: dict[Link, SharedBuffer] = {}
        self._refused_by: dict[Link, int] = {}  # the shard's instance_id
        self._given_up_until: dict[Link, float] = {}

    def id_for(self, link: Link) -> int:
        """0 if the shard has no buffer for us."""
        if self._is_enabled and link not in self._buffers and self._may_ask(link):
            if buffer := open_buffer(link.transport.share(), for_inserts=False):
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
                self._given_up_until[link] = time.monotonic() + _TOO_SMALL_S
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

    def _may_ask(self, link: Link) -> bool:
        is_refused = self._refused_by.get(link) == link.stats.instance_id
        return not is_refused and time.monotonic() >= self._given_up_until.get(link, 0.0)

"""One thread's memory shared with those shards that are on its machine. See Share in the .proto."""

import mmap
import os
import sys
from typing import NamedTuple

from apex_replay._connection.link import Call, Link
from apex_replay_proto import names
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.errors import ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb


class _Share(NamedTuple):
    id: int
    memory: memoryview
    lease: Call


class Shares:
    """Each is used by one round at a time, and never again after a round that went unanswered."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled and sys.platform == "linux"
        self._shares: dict[Link, _Share] = {}
        self._refused_by: dict[Link, int] = {}  # the run of the shard

    def id_for(self, link: Link) -> int:
        """0 if there is none to be had."""
        is_untried = self._refused_by.get(link) != link.stats.instance_id
        if self._is_enabled and link not in self._shares and is_untried:
            if share := _borrow(link):
                self._shares[link] = share
            else:
                self._refused_by[link] = link.stats.instance_id
        return self._shares[link].id if link in self._shares else 0

    def blocks(self, link: Link, head: pb.SampleResponse) -> list[Block]:
        """Those in the share. They hold until the next request that names it."""
        if link not in self._shares or not head.keys:
            return []
        if not head.shared:  # the shard has forgotten the share, or found it too small
            self.drop(link)
            if head.is_share_too_small:
                self._refused_by[link] = link.stats.instance_id
            return []
        memory = self._shares[link].memory
        return [
            Block.from_proto(each.block)._replace(
                records=memory[each.records_at : each.pool_at], pool=memory[each.pool_at : each.end]
            )
            for each in head.shared
        ]

    def drop(self, link: Link) -> None:
        if share := self._shares.pop(link, None):
            share.lease.cancel()


def _borrow(link: Link) -> _Share | None:
    lease = link.start("Share", pb.ShareRequest(), None)
    try:
        if (offer := next(lease, None)) and (memory := _opened(offer)):
            return _Share(offer.id, memory, lease)
    except (ReplayError, OSError, ValueError):
        pass
    lease.cancel()
    return None


def _opened(offer: pb.ShareResponse) -> memoryview | None:
    """On another machine, these numbers lead nowhere, or to some other process's file."""
    path = f"/proc/{offer.pid}/fd/{offer.fd}"
    if not os.readlink(path).startswith(f"/memfd:{names.SHARE_NAME} "):
        return None
    with open(path, "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memory if offer.secret and memory[: len(offer.secret)] == offer.secret else None

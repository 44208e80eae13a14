"""Memory that a shard shares with learners on its machine, to hand them items without copies.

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

from apex_replay_proto import limits, names
from apex_replay_proto.arrays import Bytes
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory.items import Found

_ITEMS_AT = 64  # after the secret
_MFD_CLOEXEC = 1


def _memfd_create(name: str) -> int:
    """Conda's builds of Python, among others, have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


class SharedBuffers:
    """Owns the shard's shared buffers, by id. Only the event loop uses it, with no lock."""

    def __init__(self) -> None:
        self._buffers: dict[int, Bytes] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[pb.ShareResponse | None]:
        """Makes a buffer that lasts for the `with` block. Gives None if no more can be made."""
        if sys.platform != "linux" or len(self._buffers) >= limits.SHARES:
            yield None
            return
        offer = pb.ShareResponse(
            id=secrets.randbits(64) or 1, pid=os.getpid(), secret=secrets.token_bytes(16)
        )
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):  # an old C library lacks it too
                offer.fd = _memfd_create(names.SHARE_NAME)
                stack.callback(os.close, offer.fd)
                os.ftruncate(offer.fd, limits.SHARE_BYTES)
                memory = mmap.mmap(offer.fd, limits.SHARE_BYTES)
                memory[: len(offer.secret)] = offer.secret
                self._buffers[offer.id] = np.frombuffer(memory, np.uint8)
                stack.callback(self._buffers.pop, offer.id)
            yield offer if offer.id in self._buffers else None

    def put(self, share_id: int, parts: list[Found], head: pb.SampleResponse) -> None:
        """Sets `head.shared`, if there is such a buffer and all of the items fit in it."""
        if (buffer := self._buffers.get(share_id)) is None:
            return
        at, done, shared = _ITEMS_AT, 0, []
        for items in (part.items for part in parts):
            for group in items.groups(done):
                if (block := group.gathered_into(buffer[at:])) is None:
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
            done += len(items.places)
        head.shared.extend(shared)

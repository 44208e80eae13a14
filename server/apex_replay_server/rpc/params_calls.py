"""The calls that move params, and the memory into which each version arrives.

Large params lie in a file in memory, which clients on the shard's machine write and read
themselves. It is sealed before it is published, so no late write can mix two versions.
"""

import asyncio
import contextlib
import functools
import mmap
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

import numpy as np

from apex_replay_core import limits
from apex_replay_core.arrays import Buffer
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.rpc.shared_buffers import new_offer
from apex_replay_server.shard import publishing
from apex_replay_server.shard.shard import Shard
from apex_replay_server.storage.params import ParamsStore

if sys.platform == "linux":
    import fcntl

# From Linux's fcntl.h, since not every build of Python has them.
_ADD_SEALS = 1033
_SEALS_OF_SIZE = 0x2 | 0x4
_SEAL_OF_BYTES = 0x8
_MIN_SHARED_BYTES = 512 << 10  # smaller params gain too little
# Params of this size wait so long for a save to let go of an earlier version.
_LARGE_BYTES = 32 << 20
_SAVE_WAIT_S = 2.0
_SAVE_LOOK_S = 0.005


class ParamsPart(NamedTuple):
    """A request of a publish. Its chunk is apart, so that protobuf does not copy it."""

    chunk: Buffer
    request: pb.PublishParamsRequest

    @property
    def table(self) -> str:
        return self.request.table


class ParamsCalls:
    """Owns the count of the bytes that are arriving. Only the event loop uses it, with no lock."""

    def __init__(self, shard: Shard, runner: Runner) -> None:
        self._shard = shard
        self._runner = runner
        self._arriving_bytes = 0

    async def publish(self, parts: AsyncIterator[ParamsPart]) -> pb.PublishParamsResponse:
        async with self._receiving(parts) as upload:
            await upload.receive(parts)
        return await self._store(upload)

    async def publish_shared(self, parts: AsyncIterator[ParamsPart]) -> AsyncGenerator[bytes, None]:
        async with self._receiving(parts) as upload:
            yield pb.PublishParamsResponse(shared=upload.offer).SerializeToString()
            await upload.receive(parts)
        response = await self._store(upload)
        del upload  # a caller that does not read must not hold these params
        yield response.SerializeToString()

    async def fetch(self, request: pb.FetchParamsRequest) -> AsyncGenerator[bytes, None]:
        params = await self._runner.run(
            publishing.fetch_params(self._shard, request.table, request.newer_than, request.wait_s)
        )
        if params and params.shared and request.takes_shared:
            head = params.head()
            head.shared.CopyFrom(params.shared)
            yield head.SerializeToString()
            await asyncio.sleep(limits.PARAMS_WAIT_S)  # `params` keeps the file for the caller
        elif params:
            for chunk, rest in params.parts():
                yield framing.write_bulk(chunk, rest)

    @contextlib.asynccontextmanager
    async def _receiving(self, parts: AsyncIterator[ParamsPart]) -> AsyncIterator["_Upload"]:
        """Checks the first request, and holds room while the `with` block takes the others."""
        first = await anext(parts, None)
        if first is None or not first.request.HasField("nest"):
            raise InvalidInput("nest is missing from the first request")
        contents = self._shard.table(first.table).contents
        nest, size_bytes = publishing.checked_nest(first.request)
        if size_bytes >= _LARGE_BYTES:
            await _wait_for_save(contents.params)
        if self._arriving_bytes + size_bytes > limits.PARAMS_BYTES:
            raise Unavailable("too many params are arriving at once; try again")
        self._arriving_bytes += size_bytes
        try:
            with contents.receiving_params(size_bytes), contextlib.ExitStack() as stack:
                await self._runner.run(self._shard.commit_removals())
                yield _Upload(first, nest, size_bytes, stack)
        finally:
            self._arriving_bytes -= size_bytes

    async def _store(self, upload: "_Upload") -> pb.PublishParamsResponse:
        first = upload.first.request
        step = first.step if first.HasField("step") else None
        publish = publishing.publish_params(
            self._shard,
            first.table,
            upload.nest,
            upload.data,
            first.above_version,
            step,
            upload.offer,
        )
        return pb.PublishParamsResponse(version=await self._runner.run(publish))


async def _wait_for_save(params: ParamsStore) -> None:
    """Otherwise the shard would hold three versions. A slow disk holds a publish only briefly."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SAVE_WAIT_S):
            while params.is_saving_earlier:
                await asyncio.sleep(_SAVE_LOOK_S)


class _Upload:
    """Owns the memory of one version while it arrives. After `receive`, `data` has all of it.

    `stack` closes the file of an upload that fails. That of a whole one goes with its `data`.
    """

    def __init__(
        self, first: ParamsPart, nest: pb.Node, size_bytes: int, stack: contextlib.ExitStack
    ) -> None:
        self.first = first
        self.nest = nest
        self.offer: pb.ShareResponse | None = None
        self._size_bytes = size_bytes
        self._stack = stack
        if sys.platform == "linux" and size_bytes >= _MIN_SHARED_BYTES:
            with contextlib.suppress(OSError, AttributeError):
                offer = new_offer(limits.SHARE_HEADER_BYTES + size_bytes, stack)
                fcntl.fcntl(offer.fd, _ADD_SEALS, _SEALS_OF_SIZE)
                self.offer = offer
        self.data = np.empty(0 if self.offer else size_bytes, np.uint8).data
        self._filled_bytes = 0
        self._started_at = time.monotonic()
        self._append(first.chunk)

    async def receive(self, rest: AsyncIterator[ParamsPart]) -> None:
        is_written = False
        while part := await self._next(rest):
            self._append(part.chunk)
            is_written |= part.request.is_written
        if self._filled_bytes < self._size_bytes and not (is_written and self.offer):
            raise self._wrong_size()
        if self.offer:
            await self._seal(self.offer.fd)

    async def _next(self, rest: AsyncIterator[ParamsPart]) -> ParamsPart | None:
        due_at = self._started_at + self._filled_bytes / limits.SLOWEST_BYTES_PER_S
        try:
            async with asyncio.timeout(limits.PARAMS_WAIT_S - max(time.monotonic() - due_at, 0)):
                return await anext(rest, None)
        except TimeoutError:
            raise Unavailable("the caller stopped sending halfway through its params") from None

    def _append(self, chunk: Buffer) -> None:
        start = self._filled_bytes
        self._filled_bytes += len(chunk)
        if self._filled_bytes > self._size_bytes:
            raise self._wrong_size()
        if sys.platform != "linux" or self.offer is None:
            self.data[start : self._filled_bytes] = chunk
            return
        with contextlib.suppress(OSError):
            if os.pwrite(self.offer.fd, chunk, limits.SHARE_HEADER_BYTES + start) == len(chunk):
                return
        raise Unavailable("the shard has no memory for the params; try again")

    def _wrong_size(self) -> InvalidInput:
        return InvalidInput(
            f"the chunks hold {self._filled_bytes} bytes, but the nest needs {self._size_bytes}"
        )

    async def _seal(self, descriptor: int) -> None:
        if sys.platform == "linux":
            try:
                fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_OF_BYTES)
            except OSError:
                raise InvalidInput("the shared file is mapped; write it with no mapping") from None
            # Before Linux 6.7, a sealed file cannot be mapped as shared, even to read it.
            memory = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
            array = np.frombuffer(memory, np.uint8)
            weakref.finalize(array, _unwanted_files().put, (memory, self._stack.pop_all()))
            self.data = array.data[limits.SHARE_HEADER_BYTES :]
            # Pages count in the shard's resident memory, which users size it by, only once read.
            await asyncio.to_thread(array[:: mmap.PAGESIZE].max)


@functools.cache
def _unwanted_files() -> queue.SimpleQueue[tuple[mmap.mmap, contextlib.ExitStack]]:
    """A thread unmaps and closes what is put here, since freeing 300 MB takes 40 ms."""
    files = queue.SimpleQueue[tuple[mmap.mmap, contextlib.ExitStack]]()

    def keep_closing() -> None:
        while True:
            memory, closer = files.get()
            del memory
            closer.close()

    threading.Thread(target=keep_closing, name="free params", daemon=True).start()
    return files

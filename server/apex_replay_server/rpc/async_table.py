"""A table's calls that may wait: for the disk, for room in a queue, or for newer params."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.rpc.disk_queue import DiskQueue, GivesUp, Stalled
from apex_replay_server.rpc.signal import Signal
from apex_replay_server.shard import deletion
from apex_replay_server.shard.requests import Insert
from apex_replay_server.shard.table_service import Drawn, TableService
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.params import Params
from apex_replay_server.storage.steps import Result, Steps, run_now

log = logging.getLogger("apex_replay_server")

_WAIT_FOR_ROOM_S = 1.0
# With no pause at all, another call would get only one of its several steps between two slices.
_BETWEEN_SLICES_S = 0.001
# An append only has to reach the page cache. A sync may take seconds on a disk that is merely busy.
_LOG_STALL_S, _SAVE_STALL_S, _READ_STALL_S = 2.0, 10.0, 2.0


class TableDisk:
    """Owns the queues, each with its thread, that run one table's work on the disk.

    Only the event loop uses it, with no lock. While any queue is stalled, the table's stats say so.
    """

    def __init__(self, service: TableService, journal: Journal) -> None:
        self.journal, self._service = journal, service
        cause = f"the data directory: the disk of {journal.folder.path} does not respond"
        self.stall_message = f"cannot write to {cause}"
        self.read_stall_message = f"cannot read from {cause}"
        self.log = DiskQueue("apex-replay log", _LOG_STALL_S, self._report)  # exclusive steps
        self.state = DiskQueue("apex-replay state", _SAVE_STALL_S, self._report)
        self.params = DiskQueue("apex-replay params", _SAVE_STALL_S, self._report)
        self.reads = DiskQueue(
            "apex-replay reads", _READ_STALL_S, self._report, journal.log_files.progress
        )
        self.queues = (self.log, self.state, self.params, self.reads)

    def _report(self) -> None:
        is_stalled, path = any(each.is_stalled for each in self.queues), self.journal.folder.path
        if is_stalled and not self._service.disk_stall:
            log.error("the disk of %s does not respond; only what needs it waits", path)
        elif not is_stalled:
            log.warning("the disk of %s responds again", path)
        message = self.read_stall_message if self.reads.is_stalled else self.stall_message
        self._service.disk_stall = message if is_stalled else ""
        self._service.is_read_stalled = self.reads.is_stalled


class AsyncTable:
    """Owns what one table's calls wait on. Only the event loop uses it, with no lock."""

    def __init__(self, service: TableService) -> None:
        self.service = service
        self.disk = TableDisk(service, service.journal) if service.journal else None
        self._room, self._new_params = Signal(), Signal()
        self._trim_commit: asyncio.Future[None] | None = None  # no draw waits for it
        # Later, since the drop may come from within one of this table's own exclusive steps.
        service.contents.on_drop.append(
            lambda: asyncio.get_running_loop().call_soon(self._commit_trim)
        )

    async def insert(self, insert: Insert) -> pb.InsertResponse:
        response = await self._try_insert(insert)
        if response.full:
            loop = asyncio.get_running_loop()
            end = loop.time() + _WAIT_FOR_ROOM_S
            while response.full and loop.time() < end:
                await self._room.until(lambda: self.service.has_room_for(insert), end - loop.time())
                response = await self._try_insert(insert)
        return response

    async def sample(self, request: pb.SampleRequest) -> Drawn:
        service, table = self.service, self.service.table
        if self.disk and self.disk.log.is_stalled and table.selector.consumes and request.counts:
            raise Unavailable(self.disk.stall_message)
        oldest = table.span.start
        drawn = (
            await self._sample_cold(self.disk, request)
            if self.disk and table.cold
            else service.sample(request)
        )
        self._room.announce()
        if self.disk is None:
            return drawn
        if table.selector.consumes and service.needs_commit:
            # If it were answered first, a kill could make the queue deliver the items again.
            await self.disk.log.run(service.commit_draw(request.HasField("reader")), "never")
        elif table.span.start != oldest:
            self._commit_trim()
        return drawn

    async def read(self, steps: Steps[Result], gives_up: GivesUp = "always") -> Result:
        """Runs steps whose only disk calls read cold items."""
        if self.disk is None or not self.service.table.cold:
            return run_now(steps)
        try:
            return await self.disk.reads.run(steps, gives_up)
        except Stalled:
            raise Unavailable(self.disk.read_stall_message) from None

    async def run_slices(self, slices: Iterator[Steps[None]]) -> None:
        """As `read` for each, with a turn for other calls in between."""
        for steps in slices:
            await self.read(steps)
            await asyncio.sleep(_BETWEEN_SLICES_S)

    async def apply(self, steps: Steps[None]) -> None:
        """Runs the exclusive steps that give the table other settings."""
        if self.disk is None:
            run_now(steps)
        else:
            await self.disk.log.run(steps, "never")
        self._room.announce()

    async def trim(self, shard_sizes: Sequence[int] = ()) -> pb.TrimResponse:
        return await self._run(self.service.trim(shard_sizes))

    async def delete(self, request: deletion.Request) -> pb.DeleteResponse:
        service, table, deleted = self.service, self.service.table, 0
        for steps in deletion.slices(service, request):
            keys = (
                await self.read(steps) if isinstance(request, pb.ExpireRequest) else run_now(steps)
            )
            # After a kill, an item that a trim took could come back though `expire` covered it.
            if len(keys) or service.needs_commit:
                deleted += await self._run(service.delete(keys))
                self._room.announce()
            await asyncio.sleep(_BETWEEN_SLICES_S)
        while table.is_compaction_due():
            table.compact()
            await asyncio.sleep(_BETWEEN_SLICES_S)
        return pb.DeleteResponse(deleted=deleted, stats=service.stats())

    async def clear(self) -> pb.ClearResponse:
        try:
            return await self._run(self.service.clear())
        finally:
            self._room.announce()

    def publish_params(self, nest: pb.Node, chunks: list[bytes], above_version: int) -> int:
        version = self.service.params.publish(nest, chunks, above_version)
        self._new_params.announce()
        return version

    async def params_newer_than(self, version: int, wait_s: float) -> Params | None:
        params = self.service.params
        is_newer = await self._new_params.until(lambda: params.latest.version > version, wait_s)
        return params.latest if is_newer else None

    def _commit_trim(self) -> None:
        is_under_way = self._trim_commit is not None and not self._trim_commit.done()
        if self.disk and self.service.needs_commit and not is_under_way:
            steps = self.service.commit_draw(has_lease=False)
            self._trim_commit = self.disk.log.run(steps, "never")

    async def _sample_cold(self, disk: TableDisk, request: pb.SampleRequest) -> Drawn:
        service, is_queue = self.service, self.service.table.selector.consumes
        # The requests of a queue's reader must keep their order, as each may give items back.
        if not (any(request.counts) or (is_queue and request.HasField("reader"))):
            return service.sample(request)
        if is_queue:
            return await self.read(service.sample_and_read(request), "before it begins")
        try:
            return await disk.reads.run(service.sample_and_read(request), "always")
        except Stalled:
            return service.sample_during_stall(request)

    async def _try_insert(self, insert: Insert) -> pb.InsertResponse:
        if self.disk is None:
            return run_now(self.service.insert(insert))
        # With no writer_id a repeat is not recognised, so no answer is true until the write
        # returns.
        gives_up: GivesUp = "always" if insert.request.writer_id else "before it begins"
        try:
            return await self.disk.log.run(self.service.insert(insert), gives_up, is_bulk=True)
        except Stalled:
            return self.service.answer_during_stall(insert, self.disk.stall_message)

    async def _run(self, steps: Steps[Result]) -> Result:
        if self.disk is None:
            return run_now(steps)
        try:
            return await self.disk.log.run(steps, "always")
        except Stalled:
            raise Unavailable(self.disk.stall_message) from None

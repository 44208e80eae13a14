"""The Transport to a shard in this process: each call runs on its tables, under one lock."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import TypeVar

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config import consent
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.local.direct_table import DirectTable
from apex_replay_server.local.replies import Answers, Done, FoundItems, Inserts
from apex_replay_server.local.saving import Saver
from apex_replay_server.local.shard_lock import ShardLock
from apex_replay_server.shard import deletion, reconfiguring
from apex_replay_server.shard.opening import Opener
from apex_replay_server.shard.requests import Insert, published_nest
from apex_replay_server.shard.service import NotFound
from apex_replay_server.shard.table_service import Listed, TableService
from apex_replay_server.storage.steps import MustRestart, Steps, run_now

log = logging.getLogger("apex_replay_server")

Result = TypeVar("Result")


class LocalTransport:
    """Owns the shard and its data directory. Any thread may call it, and takes the ShardLock.

    Timeouts are ignored, as no call waits for anything but that lock and the disk.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.waiters: set[SimpleQueue[None]] = set()
        self.closers: dict[object, Callable[[], None]] = {}
        self._lock = ShardLock()
        self._seeds = None if plan.seed is None else random.Random(plan.seed)
        with contextlib.ExitStack() as stack:
            self._opener = Opener(plan, stack)
            start = reconfiguring.begin_start(plan, self._opener)
            if not plan.allow_drop:
                consent.check([start.fits({})])
            self._shard = start.finish_start()
            self._directory = stack.pop_all()
        tables = self._shard.tables
        self._savers: list[Saver] = []
        for service in tables.values():
            self._keep_saved(service)
        self._direct = {name: DirectTable(service) for name, service in tables.items()}

    def shut_down(self) -> None:
        """Closes the clients, saves, and frees the tables. Then it raises if anything was lost."""
        lock, errors = self._lock, list[Exception]()
        if lock.is_closed or lock.is_forked():
            return
        if lock.is_mid_call():
            lock.postpone(self.shut_down_quietly)
            return
        for close_client in list(self.closers.values()):
            try:
                close_client()
            except Exception as error:
                errors.append(error)
        is_stored = bool(self._savers)
        with contextlib.suppress(InvalidInput):  # another thread has closed it since
            if not lock.call(self._save_and_free):
                raise Unavailable(
                    "the last save failed, so the data directory may have older priorities and "
                    "params"
                ) from next(iter(errors), None)
        if errors and is_stored:  # otherwise, what they could not store would be gone anyway
            raise errors[0]

    def shut_down_quietly(self) -> None:
        """For when an error would hide the one that matters, or has nowhere to go."""
        try:
            self.shut_down()
        except Exception as error:
            log.warning("closing the Local failed: %s", error)

    def configure(self, tables: dict[str, TablePlan], on_applied: Callable[[], None]) -> None:
        """One at a time. It takes the lock for each slice, as `delete` does."""
        change = self._lock.call(reconfiguring.ShardChange, self._shard, self._opener, tables)

        def prepare_slice(slices: Iterator[Steps[None]]) -> bool:
            if steps := next(slices, None):
                run_now(steps)
            return steps is not None

        def apply() -> None:
            for each in change.changes:
                each.check()
            for service in change.add_tables():
                self._keep_saved(service)
            for each in change.changes:
                run_now(each.apply())
            self._direct = {name: DirectTable(each) for name, each in self._shard.tables.items()}
            on_applied()
            self._announce()

        try:
            self._lock.call(change.restore)
            self._lock.call(change.create)
            self._lock.call(change.make_room)
            for slices in [each.prepare() for each in change.changes]:
                while self._lock.call(prepare_slice, slices):
                    time.sleep(0)  # or no other thread might get the lock
            self._lock.call(apply)
        finally:
            with contextlib.suppress(InvalidInput):  # it has closed
                self._lock.call(change.abandon)

    # The calls of an InProcessTransport

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        direct, drawn = self._direct.get(table), None
        if direct and direct.is_safe_to_interrupt:
            drawn = self._lock.call_briefly(direct.draw, spec, False)
        drawn = drawn or self._call(table, lambda _: self._direct[table].draw(spec, True))
        if drawn and self.waiters:
            self._announce()
        return drawn

    def set_priorities(self, table: str, keys: Ints, td_errors: Floats) -> None:
        if not self.try_set_priorities(table, keys, td_errors):
            self._call(table, lambda service: service.set_priorities(keys, td_errors))

    def try_set_priorities(self, table: str, keys: Array, td_errors: Array) -> bool:
        if (direct := self._direct.get(table)) and direct.is_safe_to_interrupt:
            return self._lock.call_briefly(direct.update, keys, td_errors)
        return False

    def new_seed(self) -> int | None:
        return self._seeds.getrandbits(64) if self._seeds else None

    def exclusively(self, function: Callable[[], Result]) -> Result:
        return self._lock.exclusively(function)

    def postpone(self, function: Callable[[], None]) -> None:
        self._lock.postpone(function)

    def is_mid_call(self) -> bool:
        return self._lock.is_mid_call()

    # The calls of any Transport

    def describe(
        self, request: pb.DescribeRequest, timeout_s: float, waits_to_connect: bool = False
    ) -> Done[pb.DescribeResponse]:
        try:
            return Done(self._lock.call(self._shard.describe, request))
        except NotFound as error:  # a client makes this call first
            raise InvalidInput(str(error).replace("this service", "this Local")) from None

    def note_answered(self) -> None:
        pass

    def register(self, request: pb.RegisterRequest, timeout_s: float) -> Done[pb.RegisterResponse]:
        return Done(self._call(request.table, lambda service: service.register(request)))

    def open_inserts(self) -> Inserts:
        return Inserts(self._insert)

    def sample(self, request: pb.SampleRequest, timeout_s: float) -> FoundItems[pb.SampleResponse]:
        def sample(service: TableService) -> FoundItems[pb.SampleResponse]:
            drawn = run_now(service.sample_and_read(request))
            if service.needs_commit:
                run_now(service.commit_draw(request.HasField("reader")))
            if drawn.parts:
                self._announce()
            # Which writer has waited longest goes by the clock, and would make seeded runs differ.
            drawn.response.writer_yields = False
            return FoundItems(drawn.head(), drawn.parts)

        return self._call(request.table, sample)

    def open_draws(self) -> None:
        """There is no stream, as a call costs no more here."""

    def sample_nothing(
        self, request: pb.SampleRequest, timeout_s: float
    ) -> Done[pb.SampleResponse]:
        return Done(self.sample(request, timeout_s).head())

    def share(self) -> Answers[pb.ShareResponse]:
        return Answers(())  # no buffer is offered, as the reader has the table's own memory

    def update(self, request: pb.UpdateRequest, timeout_s: float) -> Done[pb.UpdateResponse]:
        return Done(self._call(request.table, lambda service: service.update(request)))

    def get(self, request: pb.GetRequest, timeout_s: float) -> FoundItems[pb.GetResponse]:
        return self._call(request.table, lambda service: _read(service.get(request)))

    def scan(self, request: pb.ScanRequest, timeout_s: float) -> FoundItems[pb.GetResponse]:
        return self._call(request.table, lambda service: _read(service.scan(request)))

    def trim(self, request: pb.TrimRequest, timeout_s: float) -> Done[pb.TrimResponse]:
        return Done(self._call(request.table, lambda service: run_now(service.trim())))

    def delete(self, request: deletion.Request, timeout_s: float) -> Done[pb.DeleteResponse]:
        """It takes the lock for each slice, so that other threads and Ctrl-C need not wait long."""
        slices = self._call(request.table, lambda service: deletion.slices(service, request))
        response = pb.DeleteResponse()

        def go_on(service: TableService) -> bool:
            if (steps := next(slices, None)) is not None:
                response.deleted += run_now(service.delete(run_now(steps)))
                self._announce()
            elif service.table.is_compaction_due():
                service.table.compact()
            else:
                response.stats.CopyFrom(service.stats())
            return not response.HasField("stats")

        while self._call(request.table, go_on):
            pass
        return Done(response)

    def clear(self, request: pb.ClearRequest, timeout_s: float) -> Done[pb.ClearResponse]:
        try:
            return Done(self._call(request.table, lambda service: run_now(service.clear())))
        finally:
            self._announce()

    def publish_params(
        self, requests: Iterator[pb.PublishParamsRequest], timeout_s: float
    ) -> Done[pb.PublishParamsResponse]:
        first = next(requests)
        nest, chunks = published_nest(first)[0], [first.chunk, *(each.chunk for each in requests)]

        def publish(service: TableService) -> int:
            with service.contents.receiving_params(sum(map(len, chunks))):
                return service.params.publish(nest, chunks, first.above_version)

        version = self._call(first.table, publish)
        self._announce()
        return Done(pb.PublishParamsResponse(version=version))

    def fetch_params(
        self, request: pb.FetchParamsRequest, timeout_s: float
    ) -> Answers[pb.FetchParamsResponse]:
        # A close() that interrupts a brief call is postponed, and so might never get to save.
        call = self._lock.call if self._savers else self._lock.call_briefly
        params = call(lambda: self._shard.table(request.table).params.latest)
        return Answers(params.responses() if params.version > request.newer_than else ())

    def snapshot(self, request: pb.SnapshotRequest) -> Answers[pb.SnapshotResponse]:
        records = self._call(request.table, lambda service: service.contents.records())
        return Answers(pb.SnapshotResponse(records=[record]) for record in records)

    def observe(
        self, request: monitor_pb2.ObserveRequest, timeout_s: float
    ) -> Done[monitor_pb2.ObserveResponse]:
        raise InvalidInput("a Local has no status page or metrics; use Client.info(), or a Server")

    def close(self) -> None:
        """All clients share this transport, and none has a call under way to end."""

    def _keep_saved(self, service: TableService) -> None:
        if service.journal:
            self._savers.append(Saver(service.journal))
            service.contents.on_drop.append(lambda: run_now(service.commit_draw(has_lease=False)))

    def _call(self, table: str, function: Callable[[TableService], Result]) -> Result:
        result: Result = self._lock.call(self._run, table, function)
        return result

    def _run(self, table: str, function: Callable[[TableService], Result]) -> Result:
        service = self._shard.table(table)
        try:
            result = function(service)
        except InvalidInput:
            self._shard.count_refusal(table)
            raise
        except MustRestart as error:
            self._free()
            raise Unavailable(f"the Local has closed, as it {error}; open it again") from error
        if service.needs_commit:  # a draw has trimmed the table
            run_now(service.commit_draw(has_lease=False))
        for saver in self._savers:
            saver.save_if_due()
        return result

    def _insert(self, insert: Insert) -> pb.InsertResponse:
        def store(service: TableService) -> pb.InsertResponse:
            before = service.table.next_key
            response = run_now(service.insert(insert))
            if response.first_key or service.table.next_key != before:
                self._announce()
            return response

        return self._call(insert.table, store)

    def _announce(self) -> None:
        for waiter in self.waiters.copy():
            waiter.put(None)

    def _save_and_free(self) -> bool:
        try:
            return all([saver.save() for saver in self._savers])  # noqa: C419 (each must run)
        finally:
            self._free()

    def _free(self) -> None:
        self._lock.is_closed = True
        for service in self._shard.tables.values():
            service.contents.discard()
        self._shard.tables, self._direct, self._savers = {}, {}, []
        self._directory.close()
        self._announce()


def _read(steps: Steps[Listed]) -> FoundItems[pb.GetResponse]:
    head, found, _ = run_now(steps)
    return FoundItems(head, [found])

"""The shard of a Local: runs each operation in the caller's thread, under one lock."""

import contextlib
import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import TypeVar, TypeVarTuple

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.filters import Where
from apex_replay_core.in_process import BatchSpec, DirectDraw, DirectGet, PendingSource, RowHolder
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.local.save_schedule import SaveSchedule
from apex_replay_server.local.shard_lock import ShardLock
from apex_replay_server.shard import (
    draws,
    inserts,
    publishing,
    reads,
    reconfiguring,
    removals,
    writes,
)
from apex_replay_server.shard.operation import Operation, Paused, run_at_once, run_until_pause
from apex_replay_server.shard.saves import TableSaves
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import NotFound
from apex_replay_server.storage.disk_work import MustRestart
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.located import Scratch, blocks_of

log = logging.getLogger("apex_replay_server")

# Rows that a Client holds are outside the budget, so they may be only this part of it.
_HELD_FRACTION = 1 / 32

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class LocalShard:
    """The InProcessShard of in_process.py. Owns the shard and its data directory.

    Any thread may call it, and takes the ShardLock.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.waiters: set[SimpleQueue[None]] = set()
        self.closers: dict[object, Callable[[], None]] = {}
        self._lock = ShardLock()
        with contextlib.ExitStack() as stack:
            ask = None if plan.allow_drop else reconfiguring.refuse_losses
            self._shard = reconfiguring.start(plan, stack, ask=ask)
            self._directory_lock = stack.pop_all()
        self._schedules: dict[str, SaveSchedule] = {}
        self._in_memory: dict[str, ServedTable] = {}  # the tables that have no data directory
        self._with_unstored: set[str] = set()  # the tables whose `contents.unstored` has items
        self._adopt_tables()

    # The operations, with their messages

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        try:
            return self._call(None, self._shard.describe, request)
        except NotFound as error:  # a client makes this call first
            raise InvalidInput(str(error).replace("this service", "this Local")) from None

    def sample(self, request: pb.SampleRequest) -> tuple[pb.SampleResponse, Iterator[Block]]:
        answer = self._run(request.table, draws.sample(self._shard, request))
        # Which writer has waited longest goes by the clock, and would make seeded runs differ.
        answer.response.writer_yields = False
        return answer.head(), _blocks_in(answer.parts)

    def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        return self._call(request.table, draws.update, self._shard, request)

    def get(self, request: pb.GetRequest) -> tuple[pb.GetResponse, Iterator[Block]]:
        answer = self._run(request.table, reads.get(self._shard, request))
        return answer.head, _blocks_in([answer.found])

    def scan(self, request: pb.ScanRequest) -> tuple[pb.GetResponse, Iterator[Block]]:
        answer = self._run(request.table, reads.scan(self._shard, request))
        return answer.head, _blocks_in([answer.found])

    def snapshot(self, request: pb.SnapshotRequest) -> Iterator[pb.SnapshotResponse]:
        snapshot = self._call(request.table, reads.Snapshot, self._shard, request)
        return _responses_of(snapshot)

    def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        return self._run(request.table, removals.trim(self._shard, request))

    def delete(self, request: pb.DeleteRequest | pb.ExpireRequest) -> pb.DeleteResponse:
        return self._run(request.table, removals.delete(self._shard, request))

    def clear(self, request: pb.ClearRequest) -> pb.ClearResponse:
        self._keep_unstored(request.table, lambda mark: False)
        return self._run(request.table, removals.clear(self._shard, request))

    def publish_params(self, table: str, nest: pb.Node, data: memoryview, step: int | None) -> int:
        publish = publishing.publish_params(self._shard, table, nest, data, step=step)
        return self._run(table, publish)

    def fetch_params(
        self, table: str, newer_than: int
    ) -> tuple[pb.FetchParamsResponse, memoryview] | None:
        # A close() that interrupts a brief call is postponed, and so might never get to save.
        call = self._lock.call if self._schedules else self._lock.call_briefly
        params = call(run_at_once, publishing.fetch_params(self._shard, table, newer_than))
        return (params.head(), params.data) if params else None

    # The operations of a training loop, with no messages

    def append(
        self,
        table: str,
        schema: Schema,
        blocks: Sequence[Block],
        priorities: Floats,
        are_final: bool,
        are_pending: bool,
        receipts: Sequence[tuple[int, int]] = (),
    ) -> int | None:
        self.store_unstored(table)
        new = inserts.own_items(blocks, priorities, are_final)
        operation = inserts.append(self._shard, table, schema, new, are_pending, receipts)
        return self._run(table, operation)

    def hold_rows(self, table: str, schema: Schema, holder: RowHolder) -> None:
        served = self._in_memory.get(table)
        # A held row wakes nobody, and has to come after a snapshot's copy of what actors held.
        if served and not self.waiters and table not in self._with_unstored:
            self.store_rows(table)
            most_bytes = int(_HELD_FRACTION * served.contents.budget.size_bytes)
            self._lock.call_briefly(served.table.pending_items.hold, schema, holder, most_bytes)

    def store_rows(self, table: str) -> None:
        if (served := self._in_memory.get(table)) and served.table.pending_items.holder:
            self._call(None, lambda: None)  # every such call begins by storing them

    def store_unstored(self, table: str) -> None:
        if table in self._with_unstored:
            self._run(table, inserts.store_unstored(self._shard, table))
            self._keep_unstored(table, lambda mark: True)

    def claim(self, table: str, mark: int) -> None:
        self._keep_unstored(table, lambda other: other != mark)

    def _keep_unstored(self, table: str, keeps: Callable[[int], bool]) -> None:
        def change() -> None:
            entries = self._shard.table(table).contents.unstored
            entries[:] = [entry for entry in entries if keeps(entry.record.unstored.mark)]
            if not entries:
                self._with_unstored.discard(table)

        if table in self._with_unstored:
            self._lock.call(change)

    def is_visible(self, table: str, last_key: int) -> bool:
        return self._lock.call_briefly(
            lambda: inserts.writer_may_go_on(self._shard.table(table), last_key)
        )

    def settings(self, table: str) -> pb.TableSettings:
        return self._lock.call_briefly(self._shard.table, table).table.settings

    def add_pending(self, table: str, source: PendingSource) -> bool:
        if (served := self._in_memory.get(table)) and table not in self._with_unstored:
            return self._lock.call_briefly(served.table.pending_items.add, source)
        return False

    def draw_with_pending(
        self, table: str, spec: BatchSpec, source: PendingSource
    ) -> DirectDraw | None:
        if (served := self._in_memory.get(table)) and table not in self._with_unstored:
            return self._lock.call_briefly(draws.draw_with_pending, served, spec, source)
        return None

    def drop_pending(self, table: str) -> None:
        if served := self._in_memory.get(table):
            self._lock.call(served.table.pending_items.drop)

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        if self._with_unstored:
            self.store_unstored(table)
        drawn = None
        if served := self._in_memory.get(table):
            if holder := served.table.pending_items.holder:
                drawn = self._lock.call_briefly(draws.draw_with_pending, served, spec, holder)
            elif served.table.is_safe_to_interrupt:
                drawn = self._lock.call_briefly(draws.draw_batch, served, spec, False)
        drawn = drawn or self._run(table, draws.draw_batch_and_evict(self._shard, table, spec))
        if drawn and self.waiters:
            self._wake_waiters()
        return drawn

    def get_directly(
        self, table: str, keys: Ints, window: Window | None, where: Where | None, skips_gone: bool
    ) -> DirectGet | None:
        self.store_rows(table)
        if (served := self._in_memory.get(table)) and not where:
            got = self._lock.call_briefly(reads.get_if_all_there, served, keys, window)
            if got or not skips_gone:
                return got
        operation = reads.get_directly(self._shard, table, keys, window, where, skips_gone)
        return self._run(table, operation)

    def set_priorities(self, table: str, keys: Ints, td_errors: Floats) -> None:
        if not self.try_set_priorities(table, keys, td_errors):
            self._call(
                table, lambda: draws.set_priorities(self._shard.table(table), keys, td_errors)
            )

    def try_set_priorities(self, table: str, keys: Array, td_errors: Array) -> bool:
        if self._with_unstored:
            self.store_unstored(table)
        if not (served := self._in_memory.get(table)):
            return False
        pending = served.table.pending_items
        if (holder := pending.holder) and not self._lock.call_briefly(pending.add, holder):
            return False
        return self._lock.call_briefly(served.table.try_update, keys, td_errors)

    def write(self, table: str, schema_id: int, keys: Ints, values: FieldValues) -> int:
        return self._run(table, writes.write_arrays(self._shard, table, schema_id, keys, values))

    # For its clients' own state

    def new_seed(self, table: str) -> int:
        return self._lock.call_briefly(lambda: self._shard.table(table).table.new_seed())

    def exclusively(self, function: Callable[[], Result]) -> Result:
        return self._lock.exclusively(function)

    def postpone(self, function: Callable[[], None]) -> None:
        self._lock.postpone(function)

    def is_mid_call(self) -> bool:
        return self._lock.is_mid_call()

    # For the Local

    def configure(self, tables: dict[str, TablePlan], on_applied: Callable[[], None]) -> None:
        """One at a time. No signal handler runs between the change and `on_applied`."""

        def change() -> Operation[None]:
            yield from reconfiguring.change_tables(self._shard, tables)
            self._adopt_tables()
            on_applied()
            self._wake_waiters()

        # The new options must meet the table as draws have seen it.
        for served in list(self._in_memory.values()):
            if source := served.table.pending_items.source:
                source.store_pending()
        self._run(None, change())

    def close(self) -> None:
        """Closes the clients, saves, and frees the tables. Then it raises if anything was lost."""
        lock = self._lock
        if lock.is_closed or lock.is_forked():
            return
        if lock.is_mid_call():
            lock.postpone(self.close_quietly)
            return
        errors: list[Exception] = []
        unstored: list[Callable[[], None]] = [
            functools.partial(self.store_unstored, name) for name in self._schedules
        ]
        # A Client's state_dict() needs the places of its last rows, also after this.
        held: list[Callable[[], None]] = [
            functools.partial(self.store_rows, name) for name in self._in_memory
        ]
        for finish in [*unstored, *held, *self.closers.values()]:
            try:
                finish()
            except Exception as error:
                errors.append(error)
        has_data_dir = bool(self._schedules)
        with contextlib.suppress(InvalidInput):  # another thread has closed it since
            if not lock.call(self._save_and_free):
                raise Unavailable(
                    "the last save failed, so the data directory may have older priorities and "
                    "params"
                ) from next(iter(errors), None)
        if errors and has_data_dir:  # otherwise, what the clients could not store is gone anyway
            raise errors[0]

    def close_quietly(self) -> None:
        """For when an error would hide the one that matters, or has nowhere to go."""
        try:
            self.close()
        except Exception as error:
            log.warning("closing the Local failed: %s", error)

    # The runner

    def _run(self, table: str | None, operation: Operation[Result]) -> Result:
        """It lets go of the lock at each Pause, so other threads and Ctrl-C need not wait long."""
        try:
            while isinstance(result := self._call(table, run_until_pause, operation), Paused):
                time.sleep(0)  # or no other thread might get the lock
        except BaseException:
            if inspect.getgeneratorstate(operation) == inspect.GEN_SUSPENDED:
                with contextlib.suppress(InvalidInput):  # the Local has closed
                    self._lock.call(operation.close)
            raise
        return result

    def _call(
        self, table: str | None, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Runs a function under the lock, and then any save that is due."""

        def call() -> Result:
            # Those of every table, since a change of one may evict items of another.
            for served in self._in_memory.values():
                served.table.pending_items.set_aside()
            for served in self._in_memory.values():
                if served.table.pending_items.holder:
                    self._store_held_rows(served)
            try:
                result = function(*arguments)
            except InvalidInput:
                if table is not None:
                    self._shard.count_refusal(table)
                raise
            except MustRestart as error:
                self._free()
                raise Unavailable(f"the Local has closed, as it {error}; open it again") from error
            for schedule in self._schedules.values():
                schedule.save_if_due()
            return result

        return self._lock.call(call)

    def _store_held_rows(self, served: ServedTable) -> None:
        """If the system refuses the memory, the rows keep their keys for the next call's try."""
        table = served.table
        pending = table.pending_items
        assert pending.holder is not None
        assert table.schema is not None
        if (rows := pending.holder.seal()) and table.next_key == rows.first_key:
            new = inserts.own_items([pending.block_of(rows)], rows.priorities, are_final=False)
            arguments = (self._shard, served.name, table.schema, new)
            run_at_once(inserts.append(*arguments, are_pending=True, waited_s=rows.waited_s))
        pending.holder = None

    def _adopt_tables(self) -> None:
        for name, served in self._shard.tables.items():
            served.items_changed.listeners.add(self._wake_waiters)
            served.params_changed.listeners.add(self._wake_waiters)
            if served.contents.unstored:
                self._with_unstored.add(name)
            if served.disk.journal is None:
                self._in_memory[name] = served
            elif name not in self._schedules:
                self._schedules[name] = SaveSchedule(TableSaves(served.disk, served.disk.journal))

    def _wake_waiters(self) -> None:
        for waiter in self.waiters.copy():
            waiter.put(None)

    def _save_and_free(self) -> bool:
        try:
            are_saved = [schedule.save_last() for schedule in self._schedules.values()]
        finally:
            self._free()
        return all(are_saved)

    def _free(self) -> None:
        self._lock.is_closed = True
        self._shard.drop_tables()
        self._in_memory = {}
        self._schedules = {}
        self._directory_lock.close()
        self._wake_waiters()


def _blocks_in(parts: list[Found]) -> Iterator[Block]:
    """Gathers the items as they are read, with no lock."""
    done = 0
    for part in parts:
        for group in part.groups(done):
            for block in blocks_of([group], Scratch()):
                # A reader takes a variable field's values only after the last block.
                yield block._replace(pool=bytes(block.pool)) if group.layout.variable else block
        done += len(part.keys)


def _responses_of(snapshot: reads.Snapshot) -> Iterator[pb.SnapshotResponse]:
    while (response := run_at_once(snapshot.next_response())) is not None:
        yield response

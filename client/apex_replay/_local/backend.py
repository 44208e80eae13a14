"""The backend for a Local: direct calls to one shard, which is never down, and no thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any

import numpy as np

from apex_replay import _exits
from apex_replay._backend import ALL_SHARDS, Backend, BatchSource, Decode, Feed, Removal, Result
from apex_replay._deadlines import WAKE_S, Deadline, Obstacle, deadline_in
from apex_replay._guard import Guard
from apex_replay._local.batch_source import LocalBatchSource
from apex_replay._local.open_tail import OpenTail
from apex_replay._local.params_channel import LocalParams
from apex_replay._local.writer import LocalWriter
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.writer import Writer
from apex_replay._sampling.reader import Spec
from apex_replay._sampling.writes import Write
from apex_replay._table_view import ShardView, TableView, new_sender
from apex_replay._values.mix import Mix
from apex_replay_core import names
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayTimeout
from apex_replay_core.filters import Where
from apex_replay_core.health.history import ShardPoll
from apex_replay_core.in_process import DirectGet, InProcessShard, RowHolder
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb


class LocalBackend(Backend):
    """No call waits long for the shard's lock, so few need their deadline.

    Each call on a table begins with `tail.store`, so that it sees the actors' latest items.
    """

    address = "local"
    other_user = "thread"
    fork_advice = (
        "this client's Local is in the process that this one was forked from. To share a table "
        "between processes, start an apex_replay_server.Server, and use its address."
    )

    def __init__(self, guard: Guard, table: str | Mix, shard: InProcessShard) -> None:
        super().__init__(guard, table)
        self.shard = shard
        self.tail = OpenTail.of(shard)
        self.service = id(shard)
        self.views = [TableView(name, new_sender()) for name in self.tables]
        for view in self.views:
            view.shards = [ShardView(0, self.address)]
            view.shards[0].is_up = True
            self._describe(view)
        self.params = LocalParams(self)
        shard.closers[self] = self._close_with_local

    # A client's parts

    def new_writer(self, sender: StepSender | None) -> Writer:
        return LocalWriter(self, sender)

    def new_batch_source(self) -> BatchSource:
        return LocalBatchSource(self, self.new_reader(), self.deadlock_check("samples"))

    def new_feed(self, spec: Spec, prefetch: int | None, shared_memory: bool) -> Feed:
        """Nothing is drawn ahead, since a draw takes less time than to hand it over would."""
        deadlock_check = self.deadlock_check("samples")
        deadlock_check.note_use()
        return LocalBatchSource(self, self.new_reader(), deadlock_check)

    def hold_rows(self, schema: Schema, holder: RowHolder) -> None:
        self.tail.hold_rows(self.table, schema, holder)

    def store_rows(self) -> None:
        self.shard.store_rows(self.table)

    def wait_for_change(
        self,
        is_done: Callable[[], object],
        obstacle: Obstacle,
        deadline: Deadline,
        poll_s: float = WAKE_S,
    ) -> None:
        """Waits until `is_done()`, which it asks again whenever a thread has changed the Local."""
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self.shard.waiters.add(changes)
            while True:
                is_alone = threading.active_count() == 1  # first, as another may finish and end
                if is_done():
                    return
                self.guard.check_connected()
                # Unavailable is a disk at fault, which can mend with no help from this process.
                if is_alone and isinstance(why := obstacle(), ReplayTimeout):
                    raise ReplayTimeout(
                        f"gave up after {deadline.waited_s():.0f} s {str(why).removesuffix('.')}. "
                        "This process has no other thread that could change that."
                    )
                deadline.check(obstacle)
                with contextlib.suppress(queue.Empty):
                    changes.get(timeout=deadline.remaining_s(poll_s))
                    for _ in range(changes.qsize()):
                        changes.get_nowait()
        finally:
            self.shard.waiters.discard(changes)

    # Descriptions

    def find(self, deadline: Deadline) -> None:
        """The shard was described when this was made."""

    def describe_all(self, deadline: Deadline) -> None:
        self.describe_live(deadline)

    def describe_live(self, deadline: Deadline) -> list[ShardView]:
        self.tail.store(self.table)
        self._describe(self.view)
        return self.view.shards

    describe_reachable = describe_live

    def describe_table(self, table: int, deadline: Deadline) -> None:
        self.tail.store_pending(self.tables[table])
        self._describe(self.views[table])

    def first_schema(self, deadline: Deadline) -> Schema | None:
        self._describe(self.view)
        return self.view.schema

    def ask_each(
        self, request: pb.DescribeRequest, deadline: Deadline, shards: slice = ALL_SHARDS
    ) -> list[pb.DescribeResponse]:
        if self.table != names.ANY_TABLE:  # a snapshot's, which must store nothing
            self.tail.store(request.table)
        return [self.shard.describe(request)]

    def observe(self) -> list[ShardPoll]:
        raise InvalidInput("a Local has no status page or metrics; use Client.info(), or a Server")

    def note_stats(self, view: TableView[ShardView], stats: pb.Stats) -> None:
        """Takes the stats of an answer, and the table's new options if they show a change."""
        shard = view.shards[0]
        shard.stats = stats
        if stats.settings_id != shard.description.stats.settings_id:
            self._describe(view)

    def _describe(self, view: TableView[ShardView]) -> None:
        description = self.shard.describe(pb.DescribeRequest(table=view.table))
        view.shards[0].description = description
        view.shards[0].stats = description.stats
        view.settings = description.settings
        view.note_schema([description])

    # The table's other operations

    def read(
        self,
        shard: int,
        request: pb.GetRequest | pb.ScanRequest,
        decode: Decode[Result],
        deadline: Deadline,
    ) -> Result:
        self.tail.store(self.table)
        if isinstance(request, pb.GetRequest):
            head, blocks = self.shard.get(request)
        else:
            head, blocks = self.shard.scan(request)
        if head.HasField("stats"):
            self.note_stats(self.view, head.stats)
        return decode(head, blocks)

    def get_directly(
        self, keys: Ints, window: Window | None, where: Where | None, skips_gone: bool
    ) -> DirectGet | None:
        self.tail.store(self.table)
        return self.shard.get_directly(self.table, keys, window, where, skips_gone)

    def update(self, requests: Mapping[int, pb.UpdateRequest], deadline: Deadline) -> int:
        self.tail.store(self.table)
        return sum(self.shard.update(request).live for request in requests.values())

    def try_update(self, keys: Any, td_errors: Any) -> bool:
        are_arrays = type(keys) is np.ndarray and type(td_errors) is np.ndarray
        return are_arrays and self.tail.try_update(self.table, keys, td_errors)

    def write(self, write: Write, table: int, deadline: Deadline) -> int:
        name = self.tables[table]
        self.tail.store_pending(name)  # the actors' other items have no keys yet
        return self.shard.write(name, write.schema.id, write.keys, write.columns)

    def delete(self, requests: Mapping[int, Removal], deadline: Deadline) -> int:
        self.tail.store(self.table)
        answer = self.shard.delete(requests[0])
        self.note_stats(self.view, answer.stats)
        return answer.deleted

    def trim(self, request: pb.TrimRequest, deadline: Deadline) -> int:
        self.tail.store(self.table)
        answer = self.shard.trim(request)
        self.note_stats(self.view, answer.stats)
        return answer.removed

    def clear(self, request: pb.ClearRequest, deadline: Deadline) -> None:
        self.note_stats(self.view, self.shard.clear(request).stats)

    def snapshot(
        self, shard: int, request: pb.SnapshotRequest
    ) -> Generator[pb.SnapshotResponse, None, None]:
        yield from self.tail.snapshot(request)

    # For the guard, and for the end of the program

    def has_connected(self) -> bool:
        return True

    def has_same_service(self, other: Backend, deadline: Deadline) -> bool:
        return self.service == other.service

    def note_stop_of(self, ports: Collection[int]) -> bool:
        return False

    def has_service_stopped(self) -> bool:
        """A Local closes its clients before it stops."""
        return False

    def may_outlast_process(self) -> bool:
        return self.view.may_have_data_dir()

    def postpone_if_mid_call(self, close: Callable[[], None]) -> bool:
        if is_mid_call := self.shard.is_mid_call():
            self.shard.postpone(close)
        return is_mid_call

    def close_dropped(self) -> None:
        self.shard.postpone(self.guard.close_if_dropped)

    def close(self) -> None:
        super().close()
        self.shard.closers.pop(self, None)
        self.tail.remove_closed_actors(self.table)

    def _close_with_local(self) -> None:
        self.guard.close(deadline_in(_exits.LEAVING_S), why=", as its Local is")

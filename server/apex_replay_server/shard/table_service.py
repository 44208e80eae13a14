"""What each call of replay.proto does to one table. Nothing here waits.

A call checks its whole request and then changes the table in one go, so it is applied whole or not
at all. A call that may need the disk returns steps (storage/steps.py). Those that write are
exclusive: run them one after another, each to its end. Those that read cold items, and the other
calls, may be made at any time in between.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, limits, windows
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import requests
from apex_replay_server.shard.capacity_warnings import CapacityWarnings
from apex_replay_server.shard.cold_reads import ColdReads
from apex_replay_server.shard.requests import Insert, check_count
from apex_replay_server.shard.schema_claim import SchemaClaim
from apex_replay_server.shard.traffic import Traffic
from apex_replay_server.shard.writer_fairness import WriterFairness
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.steps import MustRestart, Steps
from apex_replay_server.table.episodes.windows import only
from apex_replay_server.table.items import Found, Wanted
from apex_replay_server.table.store.located import Located

log = logging.getLogger("apex_replay_server")

_STILL_WAITING_S = 2.0
_FILLER_S = 30.0  # for a filler's first insert to arrive
_WARNING_GAP_S = 60.0


class Drawn(NamedTuple):
    """The answer to a draw. `response` lacks the items and their keys, priorities and masses."""

    response: pb.SampleResponse
    parts: list[Found]
    schema: Schema | None

    def head(self) -> pb.SampleResponse:
        """Fills in the keys, priorities and masses, and returns the response."""
        response, parts = self.response, self.parts
        if parts:
            response.keys = b"".join(part.keys.data for part in parts)
            response.priorities = b"".join(part.priorities.data for part in parts)
            response.masses = b"".join(part.masses.data for part in parts)
            step_keys = [part.step_keys.data for part in parts if part.step_keys is not None]
            response.step_keys = b"".join(step_keys)
        return response


class Listed(NamedTuple):
    """The answer to a get or a scan. `head` lacks only the items."""

    head: pb.GetResponse
    found: Found
    schema: Schema | None


class TableService:
    """Owns a table with its writers, params and journal, and the notes on who uses it.

    Only the table's thread uses it, with no lock.
    """

    def __init__(
        self, name: str, contents: Contents, journal: Journal | None, instance_id: int
    ) -> None:
        self.contents, self.table, self.params = contents, contents.table, contents.params
        self.name, self.journal = name, journal
        self.traffic = Traffic()
        self.disk_stall = ""  # set by whoever runs the disk calls, while one does not return
        self.is_read_stalled = False  # likewise
        self._instance_id, self._fairness = instance_id, WriterFairness()
        self._claim = SchemaClaim(instance_id or 1)
        self._filler, self._filler_until = 0, -math.inf
        self._writer_waited_at = self._reader_waited_at = -math.inf
        self._capacity_warnings = CapacityWarnings(name, contents, journal)
        contents.on_drop.append(lambda: self._capacity_warnings.check())
        self._disk_error, self._warned_at = "", -math.inf
        self._reads = ColdReads(name)
        self._being_written: tuple[int, int] | None = None  # a writer's id and sequence number

    def stats(self) -> pb.Stats:
        stats, since = self.table.stats(), time.monotonic() - _STILL_WAITING_S
        stats.instance_id, stats.params_version = self._instance_id, self.params.latest.version
        stats.writers_wait = self._writer_waited_at > since
        stats.readers_wait = self._reader_waited_at > since
        if self.journal:
            stats.disk_bytes = self.journal.size_bytes
            stats.disk_problem = (
                self.disk_stall or self._disk_error or self._reads.problem or self._head_problem()
            )
            stats.is_read_stalled = self.is_read_stalled
        return stats

    def claim(self, schema_id: int) -> int:
        return self._claim.claim(schema_id, self.table.schema.id if self.table.schema else 0)

    def may_fill(self, filler: int) -> bool:
        """Of the callers that would fill an empty table at the same time, lets one go on."""
        now = time.monotonic()
        if len(self.table.index) or (filler != self._filler and now < self._filler_until):
            return False
        self._filler, self._filler_until = filler, now + _FILLER_S
        return True

    def register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        schema = Schema.from_proto(request.schema, request.key_order)
        if self._claim.is_lost(request.claim):
            return pb.RegisterResponse(is_claim_lost=True)
        self.table.register(schema)
        return pb.RegisterResponse(schema_id=schema.id, key_order=self.table.key_order)

    def insert(self, insert: Insert) -> Steps[pb.InsertResponse]:
        """The items become visible only once they are written.

        After the answer `full`, call this again when `has_room_for` is true.
        """
        response = self._begin_insert(insert)
        try:
            if not self._answer_without_storing(insert, response):
                self._acknowledge(insert, (yield from self._store(insert)), response)
        except InvalidInput as error:
            self._refuse(error, response)
        except OSError as error:
            response.unwritten = self._note_disk_error(error)
        response.stats.CopyFrom(self.stats())
        return response

    def answer_during_stall(self, insert: Insert, problem: str) -> pb.InsertResponse:
        """In place of `insert`, for a request that can wait no longer for a stalled disk.

        A client sends an `unwritten` request to another shard. So the one that is being written,
        and will be stored if that succeeds, is `busy` instead, which makes the client ask here
        again.
        """
        request, response = insert.request, self._begin_insert(insert)
        try:
            if request.writer_id and self._being_written == (request.writer_id, request.sequence):
                response.busy = True
            elif not self._answer_without_storing(insert, response):
                response.unwritten = problem
        except InvalidInput as error:
            self._refuse(error, response)
        response.stats.CopyFrom(self.stats())
        return response

    def has_room_for(self, insert: Insert) -> bool:
        """Whether `insert` would now get further than when it was answered `full`."""
        try:
            first_key = self._stored_as(insert)
        except InvalidInput:
            return True  # it would be refused
        return self.table.has_room() if first_key is None else self._is_visible(insert, first_key)

    def sample_and_read(self, request: pb.SampleRequest) -> Steps[Drawn]:
        """`sample`, for a table that may have cold items."""
        oldest = None
        if self.table.selector.consumes:
            self.check_draw(requests.wanted_by(request))
            oldest = yield from self._reads.oldest(self.table, sum(request.counts))
        drawn = self.sample(request, oldest)
        for at, part in enumerate(drawn.parts):
            drawn.parts[at] = yield from self.read(part)
        return drawn

    def sample_during_stall(self, request: pb.SampleRequest) -> Drawn:
        """In place of `sample_and_read`, while cold items cannot be read. It draws nothing."""
        drawn = self.sample(
            pb.SampleRequest(
                updates=request.updates,
                window=request.window if request.HasField("window") else None,
            )
        )
        drawn.response.drawn = not any(request.counts)
        return drawn

    def read(self, found: Found) -> Steps[Found]:
        """The items, with any cold ones read."""
        return (yield from self._reads.run(found.read)) if found.read else found

    def sample(self, request: pb.SampleRequest, oldest: Found | None = None) -> Drawn:
        """Follow it with `commit_draw`, if `needs_commit`: for a queue, before answering."""
        table, wanted = self.table, requests.wanted_by(request)
        self.check_draw(wanted)
        if not -limits.PRIORITY <= request.lead_offset <= 0:
            raise InvalidInput(f"lead_offset is {request.lead_offset}, but must be at most 0")
        check_count("warm_up", request.warm_up, "items", table.settings.min_size)
        table.capacity.check_sizes(sizes := request.shard_sizes)
        if request.HasField("updates"):
            self.set_priorities(*requests.updates_in(request.updates))
        if sizes:
            table.capacity.note_sizes(list(sizes))
        self.index_whole_windows(wanted.window)
        if request.HasField("lead_offset"):
            table.counters.lengthen_warm_up(request.lead_offset)
        now_s = time.time()
        parts = table.draw(wanted, now_s, oldest)
        if parts is not None and len(wanted.counts):
            moved = sum(request.counts) - request.charged if request.HasField("charged") else 0
            table.counters.charge(moved, request.warm_up if request.HasField("warm_up") else None)
        for part in parts or ():
            self.traffic.note_draw(part.items.born_us, now_s)
        self._note_waiting(request, is_drawn=parts is not None)
        response = pb.SampleResponse(
            drawn=parts is not None, stats=self.stats(), key_order=table.key_order
        )
        if windows.whole_shape(wanted.window):
            selector = table.selector_for(wanted.window)
            tree = selector.tree
            eligible = pb.Stats(size=selector.size, mass=tree.mass, min_mass=tree.min_mass)
            response.eligible.CopyFrom(eligible)
        if writer := request.sender.id:
            waited_s = request.writer_waited_s
            response.writer_yields = self._fairness.must_yield(writer, waited_s, time.monotonic())
        if table.schema and (
            table.schema.id != request.known_schema_id or table.schema.has_tuple_names
        ):
            response.schema.CopyFrom(table.schema.proto)
        if response.drawn:
            table.count_batches(len(wanted.counts))
            if sizes:
                table.keep_within_hard_capacity()
        return Drawn(response, parts or [], table.schema)

    def check_draw(self, wanted: Wanted) -> None:
        """An error about a window names the table, since a mix has several."""
        try:
            self.table.check_draw(wanted)
        except InvalidInput as error:
            if not wanted.window:
                raise
            raise InvalidInput(f"table {self.name!r}: {error}") from None

    def lacks_index_of(self, window: windows.Window | None) -> bool:
        shape = windows.whole_shape(window)
        return shape is not None and shape not in self.table.laws[0].whole.selectors

    def index_whole_windows(self, window: windows.Window | None) -> None:
        """Makes the index that a new shape needs. In a full table, the oldest items go for it."""
        if self.lacks_index_of(window):
            self.table.selector_for(window)
            self.table.keep_within_bytes()
            self.contents.budget.keep_within(self.contents)
            self._capacity_warnings.check()

    def note_drawn(self) -> None:
        """For a draw that was made on the table itself."""
        self._reader_waited_at = -math.inf

    @property
    def needs_commit(self) -> bool:
        """Whether items have left, or leases have changed, since that was last written."""
        return self.journal is not None and self.journal.needs_commit

    def commit_draw(self, has_lease: bool) -> Steps[None]:
        """If it fails, a draw with a lease must fail too: its items then go back to the queue.

        No other draw is held up by a disk at fault.
        """
        with contextlib.nullcontext() if has_lease else contextlib.suppress(Unavailable):
            if self.journal:
                yield from self._or_unavailable(self.journal.commit())

    def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        item_keys, td_errors = requests.updates_in(request.updates)
        live = self.set_priorities(item_keys, td_errors)
        return pb.UpdateResponse(live=len(np.unique(item_keys[live])), stats=self.stats())

    def set_priorities(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Returns which of the keys were live."""
        live = self.table.update(item_keys, td_errors)
        if self.journal:
            self.journal.note_priorities(item_keys)
        return live

    def get(self, request: pb.GetRequest) -> Steps[Listed]:
        found, schema = self.table.get(requests.keys_in(request.keys)), self.table.schema
        head = self._head_of(found)
        return Listed(head, (yield from self.read(found)), schema)

    def scan(self, request: pb.ScanRequest) -> Steps[Listed]:
        check_count("max_items", request.max_items, "items", limits.REQUEST_ITEMS)
        schema, fields = self.table.schema, tuple(request.fields)
        found = self.table.scan(request.from_key, request.max_items)
        if schema is None or not len(found.keys):
            return Listed(self._head_of(found), found, schema)
        if list(fields) != sorted(set(fields).intersection(range(len(schema.fields)))):
            raise InvalidInput(
                f"fields is {list(fields[:20])}, but must rise, below {len(schema.fields)}"
            )
        if found.read:
            found = found.rows(slice(self._reads.page_items(self.table)))
        head = self._head_of(found)
        found = yield from self.read(found)
        if request.max_bytes:
            count = max(found.items.fitting(schema, request.max_bytes, fields), 1)
            found, head.episodes = found.rows(slice(count)), head.episodes[: 16 * count]
            head.keys, head.priorities = found.keys.tobytes(), found.priorities.tobytes()
        if fields:
            found = found._replace(windows=only(schema, found.items, fields, request.plain))
        return Listed(head, found, schema)

    def column(self, items: Located, schema: Schema, field: int) -> Steps[Array]:
        """One fixed field of these items. Of cold ones, it reads only what that needs."""
        if items.log:
            is_pooled = any(field in layout.pooled for layout in items.layouts)
            items = yield from self._reads.run(functools.partial(items.read, is_pooled))
        return items.column(schema, field)

    def trim(self, shard_sizes: Sequence[int] = ()) -> Steps[pb.TrimResponse]:
        self.table.capacity.check_sizes(shard_sizes)
        self.table.capacity.note_sizes(list(shard_sizes))
        removed = self.table.trim()
        if self.journal:
            yield from self._or_unavailable(self.journal.commit())
        return pb.TrimResponse(removed=removed, stats=self.stats())

    def delete(self, item_keys: Ints) -> Steps[int]:
        """For each of `deletion.slices`. After the last, compact the table while that is due."""
        if self.journal and len(live := self.table.live_keys(item_keys)):
            yield from self._or_unavailable(self.journal.append_deletion(live))
        deleted = self.table.delete(item_keys)
        # Only the leases say which of the items that were returned to a queue are gone.
        yield from self.commit_draw(has_lease=self.table.selector.consumes)
        return deleted

    def commit_settings(self) -> Steps[None]:
        """For settings that the table has just taken."""
        self._capacity_warnings = CapacityWarnings(self.name, self.contents, self.journal)
        if self.journal:
            with contextlib.suppress(Unavailable):  # the next save writes the head
                yield from self._or_unavailable(self.journal.commit_settings())

    def clear(self) -> Steps[pb.ClearResponse]:
        self.traffic.note_clear(self.table.stats())
        self.table.clear()
        self._claim.cancel()
        self._filler_until = -math.inf
        if self.journal:
            yield from self._or_unavailable(self.journal.commit_clear())
        return pb.ClearResponse(stats=self.stats())

    def _head_of(self, found: Found) -> pb.GetResponse:
        table = self.table
        return pb.GetResponse(
            schema=table.schema.proto if table.schema else None,
            key_order=table.key_order,
            stats=self.stats(),
            keys=found.keys.tobytes(),
            priorities=found.priorities.tobytes(),
            episodes=table.labels(found.keys).tobytes() if table.episodes.count else None,
        )

    def _begin_insert(self, insert: Insert) -> pb.InsertResponse:
        self.traffic.note_actor(insert.request.sender)
        self._fairness.got_on(insert.request.sender.id)
        return pb.InsertResponse(sequence=insert.request.sequence)

    def _answer_without_storing(self, insert: Insert, response: pb.InsertResponse) -> bool:
        """Answers a repeat, or a request that cannot be stored yet. Returns False for others."""
        schema, request = self.table.schema, insert.request
        insert.check_block_count()
        if (first_key := self._stored_as(insert)) is not None:
            self._acknowledge(insert, first_key, response)
        elif not self.table.has_room():
            response.full, self._writer_waited_at = True, time.monotonic()
        elif schema is None or not schema.takes(request.schema_id, request.named_schema_id):
            response.unregistered = True
        return response.WhichOneof("outcome") is not None

    def _store(self, insert: Insert) -> Steps[int]:
        """Returns the first key."""
        table, writer_id, sequence = self.table, insert.request.writer_id, insert.request.sequence
        if not writer_id and table.selector.consumes:
            raise InvalidInput("writer_id is 0, but a queue must recognise a request sent again")
        new, now_s = insert.incoming(), time.time()
        table.check_insert(new)
        table.capacity.check_sizes(insert.request.shard_sizes)
        if self.journal:
            self._being_written = (writer_id, sequence)
            try:
                if table.selector.consumes:
                    # The draws that made its room go first, or a restore could find too many items.
                    yield from self.journal.commit()
                yield from self.journal.append(new, writer_id, sequence, now_s)
            finally:
                self._being_written = None
        table.capacity.note_sizes(list(insert.request.shard_sizes))
        oldest = table.span.start
        try:
            first_key = table.insert_checked(new, now_s)
        except Exception as error:  # such as memory that the system refuses
            if self.journal:
                raise MustRestart(f"cannot store items that are in the log: {error!r}") from error
            raise
        self.contents.writers.note(writer_id, sequence, first_key)
        self.traffic.note_insert(len(new.priorities))
        self._disk_error = ""
        self.contents.budget.keep_within(self.contents)
        self._capacity_warnings.check()
        if table.span.start != oldest and self.needs_commit:  # it has pushed out older items
            yield from self.commit_draw(has_lease=False)
        return first_key

    def _acknowledge(self, insert: Insert, first_key: int, response: pb.InsertResponse) -> None:
        if self._is_visible(insert, first_key):
            response.first_key, self._writer_waited_at = first_key, -math.inf
        else:
            response.full, self._writer_waited_at = True, time.monotonic()

    def _refuse(self, error: InvalidInput, response: pb.InsertResponse) -> None:
        self.table.counters.refusals += 1
        response.refusal = str(error)

    def _stored_as(self, insert: Insert) -> int | None:
        return self.contents.writers.stored_as(insert.request.writer_id, insert.request.sequence)

    def _is_visible(self, insert: Insert, first_key: int) -> bool:
        return self.table.selector.is_visible(first_key + keys.STEP * (insert.items - 1))

    def _note_waiting(self, request: pb.SampleRequest, is_drawn: bool) -> None:
        if request.writer_waits:
            self.traffic.note_actor(request.sender)
            self._writer_waited_at = time.monotonic()
        if request.reader_waits or not is_drawn:
            self._reader_waited_at = time.monotonic()
        elif request.counts:
            self._reader_waited_at = -math.inf

    def _head_problem(self) -> str:
        error = self.journal.head_error if self.journal else None
        return f"cannot write to the data directory: {error.strerror}" if error else ""

    def _or_unavailable(self, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
        except OSError as error:
            raise Unavailable(self._note_disk_error(error)) from None

    def _note_disk_error(self, error: OSError) -> str:
        self._disk_error = f"cannot write to the data directory: {error.strerror}"
        if self.journal and time.monotonic() > self._warned_at + _WARNING_GAP_S:
            self._warned_at = time.monotonic()
            where = self.journal.folder.path
            log.error("cannot write to %s: %s; inserts wait for it", where, error.strerror)
        return self._disk_error

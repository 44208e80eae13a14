"""The operations that draw items and set their priorities: Sample and Update."""

import functools
import math
from typing import NamedTuple

import numpy as np

from apex_replay_core import limits, windows
from apex_replay_core.arrays import Bools, Floats, Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Lane, OnDisk, Operation, Stalled
from apex_replay_server.shard.reads import keys_in
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.storage.disk_work import DiskWork
from apex_replay_server.table.items import Found, Wanted

_MAX_BATCHES = 4096


class SampleAnswer(NamedTuple):
    """`response` lacks the items and their keys, priorities and masses, which are in `parts`."""

    response: pb.SampleResponse
    parts: list[Found]
    schema: Schema | None

    def head(self) -> pb.SampleResponse:
        """Fills in the keys, priorities and masses, and returns the response."""
        response, parts, _ = self
        if parts:
            response.keys = b"".join(part.keys.data for part in parts)
            response.priorities = b"".join(part.priorities.data for part in parts)
            response.masses = b"".join(part.masses.data for part in parts)
            step_keys = [part.step_keys.data for part in parts if part.step_keys is not None]
            response.step_keys = b"".join(step_keys)
        return response


def sample(shard: Shard, request: pb.SampleRequest) -> Operation[SampleAnswer]:
    served = shard.table(request.table)
    if request.reader.sequence:
        served.check_order(request.reader)
    shard.note_sizes(served, request.shard_sizes)
    if served.table.selector.consumes:
        return (yield from _take_from_queue(served, request))
    answer: SampleAnswer
    if served.table.cold and any(request.counts):
        try:
            answer = yield OnDisk(served.disk, Lane.READS, draw_and_load(served, request), "always")
        except Stalled:
            answer = _draw_nothing(served, request)
    else:
        answer = _draw(served, request)
    yield from shard.commit_removals()
    return answer


def update(shard: Shard, request: pb.UpdateRequest) -> pb.UpdateResponse:
    served = shard.table(request.table)
    keys, td_errors = _updates_in(request.updates)
    is_live = set_priorities(served, keys, td_errors)
    return pb.UpdateResponse(live=len(np.unique(keys[is_live])), stats=served.stats())


def set_priorities(served: ServedTable, keys: Ints, td_errors: Floats) -> Bools:
    """Returns which of the keys were live."""
    is_live = served.table.update(keys, td_errors)
    if journal := served.disk.journal:
        journal.note_priorities(keys)
    return is_live


def _take_from_queue(served: ServedTable, request: pb.SampleRequest) -> Operation[SampleAnswer]:
    disk = served.disk
    has_reader = request.HasField("reader")
    if request.counts and Lane.LOG in disk.stalled_lanes:
        raise Unavailable(disk.stall_message(Lane.LOG))
    # A reader's requests must keep their order, as each may give items back.
    if served.table.cold and (has_reader or any(request.counts)):
        answer = yield from disk.read(draw_and_load(served, request), "before it begins")
    else:
        answer = _draw(served, request)
    # If the draw were answered before this write, a kill could make the queue repeat its items. A
    # draw with a lease fails with the write, and its items then go back to the queue.
    if disk.needs_commit:
        yield from disk.write(disk.commit() if has_reader else disk.try_to(disk.commit()), "never")
    return answer


def draw_and_load(served: ServedTable, request: pb.SampleRequest) -> DiskWork[SampleAnswer]:
    """A draw from a table that may have cold items."""
    oldest = None
    if served.table.selector.consumes:
        check_draw(served, _wanted_by(request))
        oldest = yield from _load_oldest(served, sum(request.counts))
    answer = _draw(served, request, oldest)
    for index, part in enumerate(answer.parts):
        answer.parts[index] = yield from served.disk.load(part)
    return answer


def _load_oldest(served: ServedTable, count: int) -> DiskWork[Found | None]:
    """A queue's next items, if any are cold. It reads again if they change during the read."""
    loaded = None
    while (found := served.table.oldest(count)).read:
        if loaded and np.array_equal(loaded.keys, found.keys):
            return found._replace(items=loaded.items, read=None)
        loaded = yield from served.disk.cold_read(functools.partial(_in_own_memory, found))
    return None


def _in_own_memory(found: Found) -> Found:
    """A lease may last long, and must then keep no more memory than its items take."""
    return found._replace(items=found.items.read().copied())


def _draw_nothing(served: ServedTable, request: pb.SampleRequest) -> SampleAnswer:
    """While cold items cannot be read, a request still has its updates applied."""
    window = request.window if request.HasField("window") else None
    answer = _draw(served, pb.SampleRequest(updates=request.updates, window=window))
    answer.response.drawn = False
    return answer


def _draw(
    served: ServedTable, request: pb.SampleRequest, oldest: Found | None = None
) -> SampleAnswer:
    table = served.table
    wanted = _wanted_by(request)
    check_draw(served, wanted)
    if not -limits.PRIORITY <= request.lead_offset <= 0:
        raise InvalidInput(f"lead_offset is {request.lead_offset}, but must be at most 0")
    check_count("warm_up", request.warm_up, "items", table.settings.min_size)
    table.capacity.check_sizes(sizes := request.shard_sizes)
    if request.HasField("updates"):
        set_priorities(served, *_updates_in(request.updates))
    if sizes:
        table.capacity.note_sizes(list(sizes))
    add_view(served, wanted.window)
    if request.HasField("lead_offset"):
        table.counters.lengthen_warm_up(request.lead_offset)
    now_s = served.clock.wall()
    lease_version = table.selector.leases.version
    parts = table.draw(wanted, now_s, oldest)
    if parts is not None and len(wanted.counts):
        moved = sum(request.counts) - request.charged if request.HasField("charged") else 0
        table.counters.charge(moved, request.warm_up if request.HasField("warm_up") else None)
    for part in parts or ():
        served.traffic.note_draw(part.items.born_us, now_s)
    _note_waiting(served, request, is_drawn=parts is not None)
    response = pb.SampleResponse(
        drawn=parts is not None, stats=served.stats(), key_order=table.key_order
    )
    if windows.whole_shape(wanted.window):
        selector = table.selector_for(wanted.window)
        tree = selector.tree
        eligible = pb.Stats(size=selector.size, mass=tree.mass, min_mass=tree.min_mass)
        response.eligible.CopyFrom(eligible)
    if writer := request.sender.id:
        now = served.clock.monotonic()
        response.writer_yields = served.fairness.must_yield(writer, request.writer_waited_s, now)
    schema = table.schema
    if schema and (schema.id != request.known_schema_id or schema.has_tuple_names):
        response.schema.CopyFrom(schema.proto)
    if response.drawn:
        table.count_batches(len(wanted.counts))
        if sizes:
            table.keep_within_hard_capacity()
    if parts or table.selector.leases.version != lease_version:
        served.items_changed.announce()
    return SampleAnswer(response, parts or [], schema)


def check_draw(served: ServedTable, wanted: Wanted) -> None:
    """An error about a window names the table, since a mix has several."""
    try:
        served.table.check_draw(wanted)
    except InvalidInput as error:
        if not wanted.window:
            raise
        raise InvalidInput(f"table {served.name!r}: {error}") from None


def lacks_view(served: ServedTable, window: windows.Window | None) -> bool:
    shape = windows.whole_shape(window)
    return shape is not None and shape not in served.table.laws[0].whole.selectors


def add_view(served: ServedTable, window: windows.Window | None) -> None:
    if lacks_view(served, window):
        served.table.selector_for(window)
        served.table.keep_within_bytes()
        served.keep_within_budget()


def _note_waiting(served: ServedTable, request: pb.SampleRequest, is_drawn: bool) -> None:
    if request.writer_waits:
        served.traffic.note_actor(request.sender)
        served.writer_waited_at = served.clock.monotonic()
    if request.reader_waits or not is_drawn:
        served.reader_waited_at = served.clock.monotonic()
    elif request.counts:
        served.reader_waited_at = -math.inf


def _wanted_by(request: pb.SampleRequest) -> Wanted:
    check_count("counts", len(request.counts), "batches", _MAX_BATCHES)
    counts = list(request.counts)
    check_count("counts", sum(counts), "items")
    return Wanted(
        counts,
        independent=request.independent,
        distinct=request.distinct,
        allow_massless=request.allow_massless,
        reader=request.reader if request.HasField("reader") else None,
        window=windows.from_proto(request.window) if request.HasField("window") else None,
        plain=request.plain,
        ignores_min_size=request.ignores_min_size,
    )


def _updates_in(updates: pb.Updates) -> tuple[Ints, Floats]:
    """The keys, and their TD errors."""
    keys = keys_in(updates.keys)
    return keys, from_bytes("td_errors", updates.td_errors, np.float64, len(keys))

"""The operations that draw items and set their priorities: Sample and Update."""

import functools
import math
from typing import NamedTuple

import numpy as np

from apex_replay_core import filters, windows
from apex_replay_core.arrays import Bools, Floats, Ints, from_bytes
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.in_process import BatchSpec, DirectDraw, PendingSource
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import Lane, OnDisk, Operation, Pause, Stalled
from apex_replay_server.shard.reads import (
    add_view,
    keys_in,
    prepare_filter,
    selection_for,
    window_in,
)
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.storage.disk_work import DiskWork
from apex_replay_server.table import selecting
from apex_replay_server.table.items import Found, Wanted
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.log_view import Unreadable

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
            response.uses = b"".join(part.uses.data for part in parts if part.uses is not None)
        return response


def sample(shard: Shard, request: pb.SampleRequest) -> Operation[SampleAnswer]:
    served = shard.table(request.table)
    shard.note_sizes(served, request.shard_sizes)
    if isinstance(served.table, Queue):
        return (yield from _take_from_queue(served, request))
    if request.where:
        yield from _prepare_to_filter(served, _wanted_by(request))
    if served.table.settings.max_uses:
        _check_log(served, request)
    answer: SampleAnswer
    if served.use_recall.applies_to(request.reader):
        answer = _draw_nothing(served, request)
        answer.response.recalls_uses = True
    elif served.table.has_log and any(request.counts):
        try:
            answer = yield OnDisk(served.disk, Lane.READS, draw_and_load(served, request), "always")
        except Stalled:
            answer = _draw_nothing(served, request)
    else:
        answer = _draw(served, request)
    if answer.parts and served.disk.journal:
        yield from _commit_uses(served)
    yield from shard.commit_removals()
    return answer


def update(shard: Shard, request: pb.UpdateRequest) -> pb.UpdateResponse:
    served = shard.table(request.table)
    keys, td_errors = updates_in(request.updates)
    is_live = set_priorities(served, keys, td_errors)
    return pb.UpdateResponse(live=len(np.unique(keys[is_live])), stats=served.stats())


def set_priorities(served: ServedTable, keys: Ints, td_errors: Floats) -> Bools:
    """Returns which of the keys were live."""
    is_live = served.table.update(keys, td_errors)
    if journal := served.disk.journal:
        journal.note_priorities(keys)
    return is_live


def _prepare_to_filter(served: ServedTable, wanted: Wanted) -> Operation[None]:
    """A new filter reads and sorts the whole table, so other calls get turns meanwhile."""
    table = served.table
    assert wanted.where
    yield from prepare_filter(served, wanted.where)
    if table.is_filter_built(wanted.window, wanted.where):
        return
    _check_draw(served, wanted)
    if not table.has_log:
        for _ in table.prepare_filter(wanted.where):
            yield Pause()
    add_view(served, wanted.window, wanted.where)
    for _ in table.build_filter(wanted.window, wanted.where):
        yield Pause()


def _check_log(served: ServedTable, request: pb.SampleRequest) -> None:
    """Refuses a draw that would have to be written to a log that has stalled."""
    if request.counts and Lane.LOG in served.disk.stalled_lanes:
        raise Unavailable(served.disk.stall_message(Lane.LOG))


def _commit_uses(served: ServedTable) -> Operation[None]:
    """If a draw were answered before this write, a kill could give its uses out again.

    It does not ask `needs_commit`, since another call may have taken the uses and not written them.
    """
    if served.disk.journal and served.table.settings.max_uses:
        yield from served.disk.write(served.disk.commit(), "never")


def _take_from_queue(served: ServedTable, request: pb.SampleRequest) -> Operation[SampleAnswer]:
    disk = served.disk
    has_reader = request.HasField("reader")
    _check_log(served, request)
    # A reader's requests must keep their order, as each may give items back.
    if served.table.has_log and (has_reader or any(request.counts)):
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
    if isinstance(served.table, Queue):
        _check_draw(served, _wanted_by(request))
        oldest = yield from _load_oldest(served, served.table, sum(request.counts))
    answer = _draw(served, request, oldest)
    for index, part in enumerate(answer.parts):
        answer.parts[index] = yield from served.disk.load(part)
    return answer


def _load_oldest(served: ServedTable, queue: Queue, count: int) -> DiskWork[Found | None]:
    """A queue's next items, if any are cold. It reads again if they change during the read."""
    loaded = None
    while (found := queue.oldest(count)).read:
        if loaded and np.array_equal(loaded.keys, found.keys):
            return found._replace(items=loaded.items.with_values_of(found.items), read=None)
        loaded = yield from served.disk.cold_read(functools.partial(_in_own_memory, found))
    return None


def _in_own_memory(found: Found) -> Found:
    """A lease may last long, and must then keep no more memory than its items take."""
    return found._replace(items=found.items.read().copied())


def _draw_nothing(served: ServedTable, request: pb.SampleRequest) -> SampleAnswer:
    """A request that may not draw just now still has its updates and its report applied."""
    window = request.window if request.HasField("window") else None
    poll = pb.SampleRequest(
        updates=request.updates, window=window, where=request.where, reader=request.reader
    )
    answer = _draw(served, poll)
    answer.response.drawn = False
    return answer


def _draw(
    served: ServedTable, request: pb.SampleRequest, oldest: Found | None = None
) -> SampleAnswer:
    table = served.table
    wanted = _wanted_by(request, oldest)
    _check_draw(served, wanted)
    selection = selection_for(served, wanted.window, request.fields)
    if request.reader.sequence:
        served.reader_order.check(request.reader)
    if request.HasField("updates"):
        set_priorities(served, *updates_in(request.updates))
    add_view(served, wanted.window, wanted.where)
    now_s = served.clock.wall()
    lease_version = _lease_version(served)
    arrived = None
    if request.HasField("arrivals"):
        wanted, arrived = table.find_arrivals(wanted)
        arrived.now_us = round(now_s * 1e6)
    parts, stats, eligible = table.draw(wanted, now_s)
    if request.reader.holds_uses:
        served.use_recall.note(request.reader, has_drawn=bool(parts))
    offer = parts[0].offer if parts else None
    for part in parts or ():
        counted = _kept_of_offer(served, wanted, part) if offer else None
        served.traffic.note_draw(part.items.born_us[:counted], now_s)
    if parts and selection:
        parts = selecting.only_in_parts(parts, selection, request.plain)
    _note_waiting(served, request, is_drawn=parts is not None)
    response = pb.SampleResponse(
        drawn=parts is not None,
        stats=served.completed(stats),
        key_order=table.key_order,
        eligible=eligible,
        offer=offer,
        arrived=arrived,
    )
    if writer := request.sender.id:
        now = served.clock.monotonic()
        response.writer_yields = served.fairness.must_yield(writer, request.writer_waited_s, now)
    schema = table.schema
    if schema and (schema.id != request.known_schema_id or schema.has_tuple_names):
        response.schema.CopyFrom(schema.proto)
    if parts or _lease_version(served) != lease_version:
        served.items_changed.announce()
    return SampleAnswer(response, parts or [], schema)


def draw_batch_and_evict(shard: Shard, table: str, spec: BatchSpec) -> Operation[DirectDraw | None]:
    """`draw_batch`, with any trim that falls due and any view that its window needs."""
    served = shard.table(table)
    if batch := draw_batch(served, spec, may_evict=True):
        yield from _commit_uses(served)
    yield from shard.commit_removals()
    return batch


def draw_batch(served: ServedTable, spec: BatchSpec, may_evict: bool) -> DirectDraw | None:
    """A Local's draw of one batch, with no messages. See `Table.draw_batch`."""
    size, _, _, _, window, where = spec
    try:
        if may_evict and (window or where):
            wanted = Wanted((size,), window=window, where=where)
            served.table.check_draw(wanted)
            add_view(served, wanted.window, wanted.where)
        batch = served.table.draw_batch(spec, served.clock.wall(), may_evict)
    except Unreadable as error:
        served.disk.note_read_error(error)
        raise
    except InvalidInput as error:
        raise _naming_table(served, window, error) from None
    if batch:
        served.reader_waited_at = -math.inf
    return batch


def draw_with_pending(
    served: ServedTable, spec: BatchSpec, source: PendingSource
) -> DirectDraw | None:
    """`draw_batch`, from the stored items and the source's."""
    size, _, _, _, window, where = spec
    if where:
        return None
    if window:
        _check_draw(served, Wanted((size,), window=window))
    if batch := served.table.pending_items.draw(spec, source, served.clock.wall()):
        served.reader_waited_at = -math.inf
    return batch


def _check_draw(served: ServedTable, wanted: Wanted) -> None:
    try:
        served.table.check_draw(wanted)
    except InvalidInput as error:
        raise _naming_table(served, wanted.window, error) from None


def _naming_table(
    served: ServedTable, window: windows.Window | None, error: InvalidInput
) -> InvalidInput:
    """An error about a window names the table, since a mix has several."""
    return InvalidInput(f"table {served.name!r}: {error}") if window else error


def _kept_of_offer(served: ServedTable, wanted: Wanted, offered: Found) -> int:
    """The rows to count for those who watch, since the caller keeps only a part of all offers."""
    if wanted.charged is not None:
        return wanted.charged
    return served.table.shard.portion(len(offered.keys))


def _lease_version(served: ServedTable) -> int:
    return served.table.lease_version if isinstance(served.table, Queue) else 0


def _note_waiting(served: ServedTable, request: pb.SampleRequest, is_drawn: bool) -> None:
    if request.HasField("wait"):
        if is_drawn and any(request.counts):
            served.traffic.forget_wait(request.wait.reader_id)
        else:
            served.traffic.note_wait(request.wait)
    if request.writer_waits:
        served.traffic.note_actor(request.sender)
        served.writer_waited_at = served.clock.monotonic()
    if request.reader_waits or not is_drawn:
        served.reader_waited_at = served.clock.monotonic()
    elif request.counts:
        served.reader_waited_at = -math.inf


def _wanted_by(request: pb.SampleRequest, oldest: Found | None = None) -> Wanted:
    check_count("counts", len(request.counts), "batches", _MAX_BATCHES)
    counts = list(request.counts)
    check_count("counts", sum(counts), "items")
    return Wanted(
        counts,
        independent=request.independent,
        distinct=request.distinct,
        allow_massless=request.allow_massless,
        reader=request.reader if request.HasField("reader") else None,
        window=window_in(request),
        plain=request.plain,
        ignores_min_size=request.ignores_min_size,
        shard_sizes=request.shard_sizes,
        charged=request.charged if request.HasField("charged") else None,
        warm_up=request.warm_up if request.HasField("warm_up") else None,
        lead_offset=request.lead_offset if request.HasField("lead_offset") else None,
        oldest=oldest,
        where=filters.from_proto(request.where),
        wants_offer=request.wants_offer,
        arrivals=request.arrivals if request.HasField("arrivals") else None,
    )


def updates_in(updates: pb.Updates) -> tuple[Ints, Floats]:
    """The keys, and their TD errors."""
    keys = keys_in(updates.keys)
    return keys, from_bytes("td_errors", updates.td_errors, np.float64, len(keys))

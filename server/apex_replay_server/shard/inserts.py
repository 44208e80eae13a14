"""The operations that put items into a table: Register, Insert, and a Local's `append`.

Items are written to the log first, and become visible only once that has succeeded.
"""

import functools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay_core import end_marks, keys
from apex_replay_core.arrays import Floats, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.operation import (
    GivesUp,
    Lane,
    OnDisk,
    Operation,
    Stalled,
    TakeTurn,
    Wait,
)
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard, check_count
from apex_replay_server.storage.disk_work import DiskWork, MustRestart, run_now
from apex_replay_server.table.items import Incoming
from apex_replay_server.table.queue import Queue

log = logging.getLogger("apex_replay_server")

_MAX_BLOCKS = 4096
_MAX_RECEIPTS = 4096
# Once a table's waiting inserts hold more than this, the next ones are answered `busy`.
_MAX_WAITING_BYTES = 64 << 20
_WAIT_FOR_ROOM_S = 1.0


class Insert(NamedTuple):
    """An insert request. Its first blocks may come beside the message, which saves a copy."""

    request: pb.InsertRequest
    leading: Sequence[Block] = ()
    size_bytes: int = 0

    @property
    def table(self) -> str:
        return self.request.table

    @property
    def items(self) -> int:
        in_message = sum(block.count for block in self.request.blocks)
        return in_message + sum(block.items for block in self.leading)

    @property
    def blocks(self) -> list[Block]:
        return [*self.leading, *map(Block.from_proto, self.request.blocks)]

    @property
    def has_end_marks(self) -> bool:
        return not self.items and end_marks.are_in(self.blocks)

    def incoming(self) -> Incoming:
        """The items as a table takes them. Raises InvalidInput for a malformed request."""
        request = self.request
        items = self.items
        if not (items or self.has_end_marks):
            raise InvalidInput("blocks hold no items")
        check_count("blocks", items, "items")
        blocks = self.blocks
        if any(block.positions for block in blocks):
            raise InvalidInput("a block has positions, which are for responses only")
        if data := request.priorities:
            priorities = from_bytes("priorities", data, np.float64, items)
            has_priority = np.ones(items, bool)
        else:
            priorities = np.zeros(items)
            has_priority = np.zeros(items, bool)
        if data := request.has_priority:
            has_priority &= from_bytes("has_priority", data, np.uint8, items) != 0
        has_elsewhere = request.HasField("max_priority_elsewhere")
        return Incoming(
            blocks,
            priorities,
            has_priority,
            max_priority_elsewhere=request.max_priority_elsewhere if has_elsewhere else None,
            priorities_are_final=request.priorities_are_final,
            shard_sizes=request.shard_sizes,
        )


def register(shard: Shard, request: pb.RegisterRequest) -> pb.RegisterResponse:
    served = shard.table(request.table)
    schema = Schema.from_proto(request.schema, request.key_order)
    if served.schema_claim.is_lost(request.claim):
        return pb.RegisterResponse(is_claim_lost=True)
    served.table.register(schema)
    return pb.RegisterResponse(schema_id=schema.id, key_order=served.table.key_order)


def insert(shard: Shard, insert: Insert) -> Operation[pb.InsertResponse]:
    """Every outcome is in the response, a refusal too. It waits a while for room in a queue."""
    request = insert.request
    served = shard.table(request.table)
    shard.note_sizes(served, request.shard_sizes)
    if served.waiting_insert_bytes > _MAX_WAITING_BYTES:
        return pb.InsertResponse(sequence=request.sequence, busy=True, stats=served.stats())
    served.waiting_insert_bytes += insert.size_bytes
    try:
        if served.disk.journal is None:  # or else the log's lane lines the inserts up
            yield TakeTurn()
        response = yield from _attempt(served, insert)
        if response.full:
            response = yield from _retry_when_room(served, insert)
    finally:
        served.waiting_insert_bytes -= insert.size_bytes
    yield from shard.commit_removals()
    return response


def append(
    shard: Shard,
    table: str,
    schema: Schema,
    new: Incoming,
    are_pending: bool,
    receipts: Sequence[tuple[int, int]] = (),
    waited_s: float = 0.0,
) -> Operation[int | None]:
    """An insert with no messages, for a writer that never sends the same items again.

    Returns the first key; or None if a queue has no room, or if other items are pending.
    """
    served = shard.table(table)
    if are_pending:
        new = served.table.pending_items.take(new)
    elif len(served.table.pending_items):  # they have been promised the next keys
        return None
    if schema is not served.table.schema and not end_marks.are_in(new.blocks):
        served.table.register(schema)
    if not served.table.has_room():
        served.writer_waited_at = shard.clock.monotonic()
        return None
    noted = [pb.Receipt(id=receipt_id, number=number) for receipt_id, number in receipts]
    first_key = yield from served.disk.write(_store(served, new, noted, waited_s=waited_s))
    served.writer_waited_at = -math.inf
    yield from shard.commit_removals()
    return first_key


def own_items(blocks: Sequence[Block], priorities: Floats, are_final: bool) -> Incoming:
    """For blocks that were made in this process, or checked. A priority of NaN stands for none."""
    has_priority = ~np.isnan(priorities)
    given = np.where(has_priority, priorities, 0.0)
    return Incoming(blocks, given, has_priority, None, are_final, are_blocks_trusted=True)


def store_unstored(shard: Shard, table: str) -> Operation[None]:
    """Inserts a restored snapshot's copy of what its actors held, as far as a queue has room."""
    waiting = shard.table(table).contents.unstored
    while waiting:
        entry = waiting[0]
        unstored = entry.record.unstored
        schema = Schema.from_proto(unstored.schema, unstored.key_order)
        priorities = np.frombuffer(unstored.priorities, np.float64)
        new = own_items(entry.blocks, priorities, unstored.priorities_are_final)
        receipts = [(receipt.id, receipt.number) for receipt in unstored.receipts]
        try:
            if not (yield from append(shard, table, schema, new, False, receipts)):
                return
        except InvalidInput as error:  # as their actor would have been told
            log.warning("table %r refused %d items of an actor: %s", table, entry.items, error)
        del waiting[0]


def writer_may_go_on(served: ServedTable, last_key: int) -> bool:
    """A queue keeps the writer of stored items waiting until they are all within its capacity."""
    is_visible = served.table.is_visible(last_key)
    served.writer_waited_at = -math.inf if is_visible else served.clock.monotonic()
    return is_visible


def _retry_when_room(served: ServedTable, insert: Insert) -> Operation[pb.InsertResponse]:
    now = served.clock.monotonic
    end = now() + _WAIT_FOR_ROOM_S
    can_go_on = functools.partial(_can_go_on, served, insert)
    while True:
        has_room = yield Wait(served.items_changed, can_go_on, end - now())
        response = yield from _attempt(served, insert)
        if not (response.full and has_room and now() < end):
            return response


def _can_go_on(served: ServedTable, insert: Insert) -> bool:
    """Whether an insert that was answered `full` would now get further."""
    try:
        first_key = _stored_as(served, insert)
    except InvalidInput:
        return True  # it would be refused
    if first_key is None:
        return served.table.has_room()
    return served.table.is_visible(_last_key(insert, first_key))


def _attempt(served: ServedTable, insert: Insert) -> Operation[pb.InsertResponse]:
    if served.disk.journal is None:
        return run_now(answer(served, insert))
    # With no writer_id a repeat is not recognised, so no answer is true until the write returns.
    gives_up: GivesUp = "always" if insert.request.writer_id else "before it begins"
    response: pb.InsertResponse
    try:
        work = answer(served, insert)
        response = yield OnDisk(served.disk, Lane.LOG, work, gives_up, is_bulk=True)
    except Stalled:
        response = run_now(answer(served, insert, is_stalled=True))
    return response


def answer(
    served: ServedTable, insert: Insert, is_stalled: bool = False
) -> DiskWork[pb.InsertResponse]:
    """One try at an insert, in the log's lane. If that lane `is_stalled`, it makes no disk call."""
    request = insert.request
    table = served.table
    served.traffic.note_actor(request.sender)
    served.fairness.note_insert(request.sender.id)
    response = pb.InsertResponse(sequence=request.sequence)
    try:
        check_count("blocks", len(insert.leading) + len(request.blocks), "blocks", _MAX_BLOCKS)
        check_count("receipts", len(request.receipts), "receipts", _MAX_RECEIPTS)
        if request.writer_id and served.being_written == (request.writer_id, request.sequence):
            # The stalled write may yet succeed. `busy` makes the client ask here again, whereas it
            # would send an `unwritten` request to another shard.
            response.busy = True
        elif (first_key := _stored_as(served, insert)) is not None:
            _acknowledge(served, insert, first_key, response)
        elif not table.has_room():
            response.full = True
            served.writer_waited_at = served.clock.monotonic()
        elif not _fits_schema(served, insert):
            response.unregistered = True
        elif is_stalled:
            response.unwritten = served.disk.stall_message(Lane.LOG)
        elif not request.writer_id and isinstance(table, Queue):
            raise InvalidInput("writer_id is 0, but a queue must recognise a request sent again")
        else:
            new = insert.incoming()
            work = _store(served, new, request.receipts, request.writer_id, request.sequence)
            first_key = yield from work
            _acknowledge(served, insert, first_key, response)
    except InvalidInput as error:
        table.note_refusal()
        response.refusal = str(error)
    except OSError as error:
        response.unwritten = served.disk.note_write_error(error)
    response.stats.CopyFrom(served.stats())
    if served.snapshot_began_at is not None:
        response.snapshot_age_s = served.clock.monotonic() - served.snapshot_began_at
    return response


def _fits_schema(served: ServedTable, insert: Insert) -> bool:
    """End marks need none, so that they cannot give a cleared table its old schema again."""
    schema = served.table.schema
    request = insert.request
    if schema and schema.takes(request.schema_id, request.named_schema_id):
        return True
    return insert.has_end_marks


def _end_episodes(
    served: ServedTable, marks: Block, receipts: Sequence[pb.Receipt]
) -> DiskWork[int]:
    """It is safe to repeat, so it needs no writer's sequence. Returns the next key."""
    table = served.table
    table.end_episodes(marks)
    served.items_changed.announce()
    yield from served.disk.commit()
    for receipt in receipts:
        served.contents.writers.note(receipt.id, receipt.number, table.next_key)
    return table.next_key


def _store(
    served: ServedTable,
    new: Incoming,
    receipts: Sequence[pb.Receipt],
    writer_id: int = 0,
    sequence: int = 0,
    waited_s: float = 0.0,
) -> DiskWork[int]:
    """Checks the items, logs them and stores them. Returns the first key."""
    if end_marks.are_in(new.blocks):
        return (yield from _end_episodes(served, new.blocks[0], receipts))
    table = served.table
    journal = served.disk.journal
    now_s = served.clock.wall() - waited_s
    table.check_insert(new)
    if journal:
        served.being_written = (writer_id, sequence)
        try:
            if isinstance(table, Queue):
                # Log first the draws that made the room, or a restore could find too many items.
                yield from journal.commit()
            yield from journal.append(new, writer_id, sequence, now_s, receipts)
        finally:
            served.being_written = None
    try:
        first_key = table.insert(new, now_s)
    except Exception as error:  # such as memory that the system refuses
        if journal:
            raise MustRestart(f"cannot store items that are in the log: {error!r}") from error
        raise
    served.contents.writers.note(writer_id, sequence, first_key)
    for receipt in receipts:
        served.contents.writers.note(receipt.id, receipt.number, first_key)
    served.traffic.note_insert(len(new.priorities))
    served.keep_within_budget()
    served.items_changed.announce()
    if journal:
        served.disk.note_written()
        if journal.needs_commit:  # items were pushed out
            yield from served.disk.try_to(journal.commit())
    return first_key


def _acknowledge(
    served: ServedTable, insert: Insert, first_key: int, response: pb.InsertResponse
) -> None:
    if writer_may_go_on(served, _last_key(insert, first_key)):
        response.first_key = first_key
    else:
        response.full = True


def _stored_as(served: ServedTable, insert: Insert) -> int | None:
    return served.contents.writers.stored_as(insert.request.writer_id, insert.request.sequence)


def _last_key(insert: Insert, first_key: int) -> int:
    return first_key + keys.STEP * (insert.items - 1)

"""A writer's blocks for one shard: in order, with one request in flight. No I/O.

A request that may have been stored stays with its shard, which alone can recognise a repeat. It is
sent again unchanged, and goes to another shard only after the writer's timeout. After a reshard,
any of the new shards can recognise it.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from apex_replay._deadlines import log, poll_pause_s
from apex_replay._recording.backlog import PendingBlock
from apex_replay._recording.marks import own_receipts
from apex_replay._remote.writing.calls import Actions, Call, NotSent
from apex_replay._table_view import ShardView, TableView
from apex_replay_core import keys
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# Blocks share a request only if they have had to wait. This much takes a shard milliseconds.
_REQUEST_BLOCKS = 64
_REQUEST_BYTES = 8 << 20
_BUSY_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 0.5
# A shard that cannot write its disk is given nothing for this long, if another can.
_AVOID_S = 2.0


@dataclass
class _Request:
    blocks: list[PendingBlock]
    message: pb.InsertRequest
    began_at: float
    waits_since: float  # its first sending, or the shard's last sign that it may yet take it
    size_before: int = 0  # the shard's, when it was sent
    call: Call | None = None  # while it is in flight
    retry_at: float = -math.inf
    may_be_stored: bool = False
    unanswered_by: int | None = None  # the instance_id of a shard that a copy may yet reach
    waits_for_disk: bool = False  # which is full, failing or stalled
    is_unregistered: bool = False  # it waits for its schema to be registered

    def should_be_dropped(self) -> bool:
        """To leave out abandoned blocks. If it may be stored, the others must keep its number."""
        abandoned = [block.is_abandoned for block in self.blocks]
        return all(abandoned) if self.may_be_stored else any(abandoned)


class ShardQueue:
    """Owns the blocks that have been given to one shard. Its Delivery's thread uses it."""

    def __init__(self, view: TableView[Any], shard: ShardView, writer_id: int, load: int) -> None:
        self.shard = shard
        self.load = load  # the items that it has been given, by which the shards are kept even
        self.possible_duplicates = 0
        self.is_full = False  # the table is a queue, and has said that it has no room
        self._view = view
        self._writer_id = writer_id
        self._sequence = 0
        self._waiting: deque[PendingBlock] = deque()
        self._request: _Request | None = None
        # From retired shards, which may have stored them.
        self._inherited: deque[_Request] = deque()
        self._disk_problem = ""
        self._avoided_until = -math.inf

    def is_idle(self) -> bool:
        return not (self._request or self._waiting or self._inherited)

    def has_call(self) -> bool:
        return bool(self._request and self._request.call)

    def is_writable(self, now: float) -> bool:
        return self.shard.is_up and now >= self._avoided_until

    def stranded_items(self) -> int:
        """Those that wait for this shard while it is down or cannot write its disk."""
        if not self._request or (self.shard.is_up and not self._request.waits_for_disk):
            return 0
        return sum(block.items for block in self._request.blocks)

    def expected_size(self) -> int:
        """The shard's size as last heard, with the items that are on their way to it."""
        size = self.shard.stats.size
        request = self._request
        if not self.shard.is_up or self.stranded_items():
            return size
        if request:
            # What was last heard of the shard may have the request's items already.
            before = request.size_before if request.call or request.may_be_stored else size
            size = max(size, before + sum(block.items for block in request.blocks))
        return size + sum(block.items for block in self._waiting)

    def disk_problem(self) -> str:
        """Why items are waiting, if the shard's disk is the reason."""
        is_stuck = self._request and self._request.waits_for_disk and self.shard.is_up
        return self._disk_problem if is_stuck else ""

    def needed_schema(self) -> Schema | None:
        request = self._request
        return request.blocks[0].schema if request and request.is_unregistered else None

    def give(self, block: PendingBlock) -> None:
        self.load += block.items
        self._waiting.append(block)

    def note_registration(self, error: Exception | None, retry_at: float, actions: Actions) -> None:
        """The attempt to register `needed_schema` is over."""
        assert self._request
        self._request.is_unregistered = False
        self._request.retry_at = retry_at
        if error:
            actions.fail(self._request.blocks, error)
            self._request = None

    def read_outcome(self, actions: Actions) -> bool:
        """Takes the outcome of the call in flight, if it has one. Says if the shard answered."""
        request = self._request
        if request and (call := request.call) and call.is_done():
            request.call = None
            if isinstance(call.error, Unavailable):
                if not isinstance(call.error, NotSent):
                    request.may_be_stored = True
                    request.unanswered_by = self.shard.stats.instance_id
            elif call.error:
                actions.fail(request.blocks, call.error)
                self._request = None
            else:
                self._take_response(request, call.response, actions)
                return True
        return False

    def take_back(self, timeout_s: float, actions: Actions) -> list[PendingBlock]:
        """The blocks that should go to another shard. Call it only if one can take them."""
        request = self._request
        blocks = []
        if self.shard.is_up and not (request and request.waits_for_disk):
            return []
        if request and not request.call:
            if not request.may_be_stored or actions.is_time(request.waits_since + timeout_s):
                blocks = request.blocks
                self._request = None
            if blocks and request.may_be_stored:
                self._count_duplicates(sum(block.items for block in blocks))
        blocks = [*blocks, *self._waiting]
        self._waiting = deque()
        self.load -= sum(block.items for block in blocks)
        return blocks

    def hand_over(self, heir: "ShardQueue") -> list[PendingBlock]:
        """For a retired shard. `heir` gets what it may have stored; the rest is returned."""
        blocks = []
        for request in filter(None, (self._request, *self._inherited)):
            if request.may_be_stored:
                request.message.ClearField("shard_sizes")
                heir._inherited.append(request)
            else:
                blocks += request.blocks
        heir.possible_duplicates += self.possible_duplicates
        return [*blocks, *self._waiting]

    def send(self, actions: Actions, shard_sizes: Callable[[Actions], list[int] | None]) -> None:
        """Starts the next call, if it is time to. `shard_sizes` gives None while they are stale."""
        request = self._request
        if request and not request.call and request.should_be_dropped():
            self._waiting.extendleft(reversed(request.blocks))
            request = None
        self._request = request = request or self._next_request(actions)
        is_ready = request and self.shard.is_up and not (request.call or request.is_unregistered)
        if request and is_ready and actions.is_time(request.retry_at):
            if (sizes := shard_sizes(actions)) is None:
                return
            if sizes:
                sizes[self.shard.index] = self.shard.stats.size
                request.message.shard_sizes[:] = sizes
            if not request.may_be_stored:
                request.waits_since = actions.now
                request.size_before = self.shard.stats.size
            blocks = [pending.block for pending in request.blocks]
            request.call = actions.start(Call(self.shard, request.message, blocks))

    def _take_response(
        self, request: _Request, response: pb.InsertResponse, actions: Actions
    ) -> None:
        now = actions.now
        waited_s = actions.now - request.began_at
        disk_problem = response.unwritten or (response.stats.disk_problem if response.busy else "")
        request.waits_for_disk = bool(disk_problem)
        self.is_full = response.full
        if disk_problem:
            self._note_disk_problem(disk_problem, now)
        else:
            request.waits_since = now
        if response.unwritten:
            request.may_be_stored = request.unanswered_by == response.stats.instance_id
            request.retry_at = now + poll_pause_s(waited_s, _LONGEST_PAUSE_S)
        elif response.busy:
            spread = 0.5 + self._writer_id / 2**64  # so that writers do not all return at once
            pause_s = poll_pause_s(_BUSY_PAUSE_S + waited_s, _LONGEST_PAUSE_S)
            request.may_be_stored = True
            request.retry_at = now + spread * pause_s
        elif response.full:  # the shard has waited for room already, so there is no pause
            request.may_be_stored = True
        elif response.unregistered:
            request.is_unregistered = True
        elif response.HasField("refusal"):
            actions.fail(request.blocks, InvalidInput(response.refusal))
            self._request = None
        else:
            key = response.first_key
            self._disk_problem = ""
            self._request = None
            for block in request.blocks:
                if block.mark and response.HasField("snapshot_age_s"):
                    block.snapshot_at = now - response.snapshot_age_s
                block.first_key = key
                key = key + block.items * keys.STEP
            actions.settled += request.blocks

    def _note_disk_problem(self, problem: str, now: float) -> None:
        if not self._disk_problem:
            log.warning("shard %d %s", self.shard.index, problem)
        self._disk_problem = f"shard {self.shard.index} {problem}"
        self._avoided_until = now + _AVOID_S

    def _count_duplicates(self, items: int) -> None:
        self.possible_duplicates += items
        log.warning(
            "shard %d did not acknowledge %d items in time; they go to another shard, and are "
            "duplicates if it kept them",
            *(self.shard.index, items),
        )

    def _next_request(self, actions: Actions) -> _Request | None:
        blocks: list[PendingBlock] = []
        size_bytes = 0
        self.is_full = False
        if self._inherited:
            return self._inherited.popleft()
        while self._waiting and len(blocks) < _REQUEST_BLOCKS:
            block = self._waiting[0]
            if block.is_abandoned:
                actions.settled.append(self._waiting.popleft())
                continue
            size_bytes += block.block.size_bytes
            if blocks and (size_bytes > _REQUEST_BYTES or not blocks[0].can_share_request(block)):
                break
            blocks.append(self._waiting.popleft())
        return _Request(blocks, self._message(blocks), actions.now, actions.now) if blocks else None

    def _receipts_for(self, blocks: list[PendingBlock]) -> dict[int, int]:
        """For a new request. Its own number becomes a receipt of each of an actor's blocks."""
        receipts: dict[int, int] = {}
        for block in blocks:
            if block.mark:
                # First, so that `Writer.blocks_to_save` misses no receipt in another thread.
                block.receipts.append((self._writer_id, self._sequence))
                for receipt_id, number in [block.mark, *own_receipts(block.receipts)]:
                    receipts[receipt_id] = max(number, receipts.get(receipt_id, 0))
        return receipts

    def _message(self, blocks: list[PendingBlock]) -> pb.InsertRequest:
        self._sequence += 1
        message = pb.InsertRequest(
            table=self._view.table,
            writer_id=self._writer_id,
            sequence=self._sequence,
            sender=self._view.sender,
            schema_id=blocks[0].schema.id,
            named_schema_id=blocks[0].schema.named_id,
            priorities_are_final=blocks[0].are_priorities_final,
        )
        for receipt_id, number in self._receipts_for(blocks).items():
            message.receipts.add(id=receipt_id, number=number)
        priorities = np.concatenate([block.priorities for block in blocks])
        missing = np.isnan(priorities)
        if not missing.any():
            message.priorities = priorities.tobytes()
            return message
        if not missing.all():
            message.priorities = np.where(missing, 0.0, priorities).tobytes()
            message.has_priority = (~missing).tobytes()
        others = [shard.stats for shard in self._view.live() if shard is not self.shard]
        if highest := [stats.max_priority for stats in others if stats.size]:
            message.max_priority_elsewhere = max(highest)
        return message

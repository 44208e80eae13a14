"""A writer's lane to one shard: a thread with an insert stream and one request in flight.

A block that has been sent stays with its shard, which alone can recognise a repeat.
"""

import queue
import secrets
import time
from collections import deque
from typing import Protocol

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Call, Link
from apex_replay._flow.deadlines import Condition, Deadline, log, poll_pause_s, start_thread
from apex_replay._flow.pending_block import PendingBlock
from apex_replay_proto import keys, limits
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb

_REQUEST_BLOCKS = 64
# A lane with nothing to send ends, so that a dropped client holds no thread for ever.
_IDLE_S = 30.0
_POLL_S, _LONGEST_PAUSE_S = 0.05, 0.5
# A shard that cannot write its disk is given nothing for this long, if another can.
_AVOID_S = 2.0


class Owner(Protocol):
    """A Writer, as its lanes see it."""

    cluster: Cluster
    timeout_s: float | None
    changed: Condition
    possible_duplicates: int

    def settle(self, parcels: list[PendingBlock]) -> None: ...

    def take_back(self, parcels: list[PendingBlock]) -> None: ...

    def has_writable_lane(self) -> bool: ...

    def note_held(self) -> None: ...


class Lane:
    def __init__(self, writer: Owner, link: Link, load: int, turn: int) -> None:
        self.load = load
        self.turn = turn
        self.sending = 0  # the items of the request in hand
        self.disk_problem = ""
        self.is_stuck = False  # with blocks that the shard's disk does not take
        self._avoided_until = 0.0
        self._writer, self._cluster, self._link = writer, writer.cluster, link
        self._waiting: deque[PendingBlock] = deque()
        self._is_running = False
        self._id = secrets.randbits(64) or 1
        self._sequence = 0
        self._stream: _Stream | None = None

    def is_writable(self) -> bool:
        return self._link.is_up and time.monotonic() >= self._avoided_until

    def give(self, parcel: PendingBlock) -> None:
        self.load += parcel.block.items
        self._waiting.append(parcel)
        if not self._is_running:
            self._is_running = True
            start_thread("insert", self._run)

    def _run(self) -> None:
        while parcels := self._take():
            self.sending = sum(parcel.block.items for parcel in parcels)
            try:
                if not self._deliver(parcels):
                    self._give_up(parcels)
                    continue
            except Exception as error:
                for parcel in parcels:
                    parcel.error = error
            finally:
                self.is_stuck, self.sending = False, 0
            self._writer.settle(parcels)

    def _take(self) -> list[PendingBlock]:
        with self._writer.changed:
            self._writer.changed.wait_for(lambda: self._waiting or self._cluster.is_closed, _IDLE_S)
            if not self._waiting or self._cluster.is_closed:
                self._is_running = False
                self._hang_up()
                return []
            parcels = [self._waiting.popleft()]
            size = parcels[0].block.size_bytes
            while self._waiting and len(parcels) < _REQUEST_BLOCKS:
                size += self._waiting[0].block.size_bytes
                if size > limits.CHUNK_BYTES or not parcels[0].is_like(self._waiting[0]):
                    break
                parcels.append(self._waiting.popleft())
            return parcels

    def _give_up(self, parcels: list[PendingBlock]) -> None:
        """Hands these, and all that waits here, back to be dealt to live shards."""
        with self._writer.changed:
            parcels = [*parcels, *self._waiting]
            self._waiting.clear()
            self.load -= sum(parcel.block.items for parcel in parcels)
            self._writer.take_back(parcels)

    def _deliver(self, parcels: list[PendingBlock]) -> bool:
        """Sets the parcels' keys, unless their sender has given up. False to try another shard."""
        request: bytes | None = None
        unanswered: Deadline | None = None  # set while the shard may have stored the request
        doubted = None  # the run of the shard at which a copy may yet arrive, over a broken stream
        began_at = time.monotonic()
        while wanted := [parcel for parcel in parcels if not parcel.is_abandoned]:
            self._cluster.check_open()
            if not self._link.is_up:
                if unanswered is None or self._wait_out(unanswered, wanted):
                    return False
                continue
            try:
                if not (stream := self._open_stream()):
                    continue
                if unanswered is None:
                    request, sent = self._request(wanted), wanted
                    unanswered = Deadline(self._writer.timeout_s)
                response = stream.exchange(request)
            except Unavailable as error:
                self._hang_up()
                self._cluster.mark_down(self._link, error)
                doubted = unanswered and self._link.stats.instance_id
                continue
            self._cluster.heard(self._link, response.stats)
            if not response.unwritten:
                unanswered.renew(time.monotonic())
            if self._is_put_off(response, time.monotonic() - began_at):
                can_move = response.unwritten and self._writer.has_writable_lane()
                is_sure = doubted != response.stats.instance_id
                if can_move and (is_sure or self._wait_out(unanswered, wanted)):
                    return False
                continue
            unanswered = doubted = None
            if response.HasField("refusal"):
                raise InvalidInput(response.refusal)
            if response.unregistered:
                self._cluster.register(parcels[0].schema, Deadline(None))
                continue
            key, self.disk_problem = response.first_key, ""
            for parcel in sent:
                parcel.first_key, key = key, key + parcel.block.items * keys.STEP
            break
        return True

    def _is_put_off(self, response: pb.InsertResponse, waited_s: float) -> bool:
        """Whether the shard wants the request again later. If so, this has paused."""
        if response.unwritten:
            if not self.disk_problem:
                log.warning("shard %d %s", self._link.index, response.unwritten)
            self.disk_problem = f"shard {self._link.index} {response.unwritten}"
            self._avoided_until, self.is_stuck = time.monotonic() + _AVOID_S, True
            time.sleep(poll_pause_s(waited_s, _LONGEST_PAUSE_S))
        elif response.busy:  # the id spreads the writers out
            time.sleep(
                (0.5 + self._id / 2**64) * poll_pause_s(_POLL_S + waited_s, _LONGEST_PAUSE_S)
            )
        elif response.full:
            self._writer.note_held()
        return bool(response.unwritten or response.busy or response.full)

    def _wait_out(self, unanswered: Deadline, parcels: list[PendingBlock]) -> bool:
        """Waits a moment for the shard. True if it is time to try another, at a risk."""
        self._give_up([])
        if not unanswered.remaining_s() and self._cluster.live():
            items = sum(parcel.block.items for parcel in parcels)
            self._writer.possible_duplicates += items
            log.warning(
                "shard %d did not acknowledge %d items in time; they go to another shard, and are "
                "duplicates if it kept them",
                *(self._link.index, items),
            )
            return True
        with self._writer.changed:
            self._writer.changed.wait(_POLL_S)
        return False

    def _open_stream(self) -> "_Stream | None":
        if self._stream is None or self._stream.call.is_over():
            self._hang_up()
            # Asking first keeps a block that is only meant for a dead shard free to go elsewhere.
            if self._cluster.describe([self._link], Deadline(None)):
                self._stream = _Stream(self._link)
        return self._stream

    def _hang_up(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _request(self, parcels: list[PendingBlock]) -> bytes:
        self._sequence += 1
        request = pb.InsertRequest(
            table=self._cluster.table,
            writer_id=self._id,
            sequence=self._sequence,
            sender=self._cluster.sender,
            schema_id=parcels[0].schema.id,
            priorities_are_final=parcels[0].are_priorities_final,
        )
        priorities = np.concatenate([parcel.priorities for parcel in parcels])
        missing = np.isnan(priorities)
        request.priorities = np.where(missing, 0.0, priorities).tobytes()
        if missing.any():
            request.has_priority = (~missing).tobytes()
            others = [link.stats for link in self._cluster.live() if link is not self._link]
            if highest := [stats.max_priority for stats in others if stats.size]:
                request.max_priority_elsewhere = max(highest)
        blocks = (parcel.block for parcel in parcels)
        return framing.write(blocks, request.SerializeToString(), framing.INSERTED_BLOCKS)


class _Stream:
    def __init__(self, link: Link) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call: Call = link.start("Insert", iter(self._requests.get, None), None)

    def exchange(self, request: bytes | None) -> pb.InsertResponse:
        self._requests.put(request)
        response: pb.InsertResponse | None = next(self.call, None)
        if response is None:
            raise Unavailable("the shard ended the insert stream")
        return response

    def close(self) -> None:
        self._requests.put(None)
        self.call.cancel()

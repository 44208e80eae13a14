"""Delivers blocks to the shards: evenly, in order on each, and once.

Each shard has a lane: a thread with an insert stream and one request in flight. A block that has
been sent stays with its shard, which alone can recognise a repeat. Any other goes to a live one.
"""

import queue
import secrets
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from apex_replay._cluster import Cluster
from apex_replay._link import Call, Link
from apex_replay._waiting import Deadline, log, start_thread
from apex_replay_proto import keys, transport
from apex_replay_proto.arrays import Floats
from apex_replay_proto.blocks import Block
from apex_replay_proto.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb

QUEUE_ITEMS = 1 << 15
QUEUE_BYTES = 64 << 20
MAX_BLOCK_ITEMS = 4096
_REQUEST_BLOCKS = 64
# A lane with nothing to send ends, so that a dropped client holds no thread for ever.
_IDLE_S = 30.0
_POLL_S = 0.05


@dataclass(eq=False)
class Parcel:
    """A block on its way. A priority of NaN stands for none."""

    schema: Schema
    block: Block
    priorities: Floats
    first_key: int = 0  # until it is stored
    error: BaseException | None = None
    is_abandoned: bool = False

    def is_settled(self) -> bool:
        return bool(self.first_key or self.error)


class Writer:
    def __init__(
        self,
        cluster: Cluster,
        timeout_s: float | None,
        on_failure: Callable[[Parcel], None] = lambda _: None,
    ) -> None:
        self.cluster, self.timeout_s = cluster, timeout_s
        self.changed = threading.Condition()
        self.possible_duplicates = 0
        self._on_failure = on_failure
        self._lanes: dict[Link, _Lane] = {}
        self._undealt: deque[Parcel] = deque()
        self._items = self._bytes = 0  # submitted and not yet settled

    def block_items(self, items: int, at_least: int = 1) -> int:
        """The most items for a block, so that `items` of them spread over all the shards.

        A block is also a small part of a shard, since it is the grain of order across shards.
        """
        shards = len(self.cluster.links)
        if shards < 2:
            return MAX_BLOCK_ITEMS
        grain = max(self.cluster.settings.capacity // shards // 16, 1)
        return min(max(-(-items // shards), at_least), grain, MAX_BLOCK_ITEMS)

    def has_room(self) -> bool:
        return self._items < QUEUE_ITEMS and self._bytes < QUEUE_BYTES

    def is_empty(self) -> bool:
        return not self._items

    def submit(self, parcel: Parcel) -> None:
        """Never waits: callers wait for room before they make their parcels."""
        with self.changed:
            self._items += parcel.block.items
            self._bytes += parcel.block.size_bytes
            self._undealt.append(parcel)
            self.deal()

    def wait(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        def check() -> object:
            self.deal()
            return is_done()

        self.cluster.wait(self.changed, check, self._obstacle, deadline)

    def deal(self) -> None:
        """Gives each waiting block to the live shard that has had the fewest items."""
        with self.changed:
            if not self._undealt or not (links := self.cluster.live()):
                return
            lanes = self._lanes_of(links)
            while self._undealt:
                min(lanes, key=lambda lane: (lane.load, lane.tiebreak)).give(
                    self._undealt.popleft()
                )
            self.changed.notify_all()

    def take_back(self, parcels: list[Parcel]) -> None:
        with self.changed:
            self._undealt.extendleft(reversed(parcels))
            self.deal()

    def settle(self, parcels: list[Parcel]) -> None:
        with self.changed:
            for parcel in parcels:
                if parcel.error:
                    self._on_failure(parcel)
                self._items -= parcel.block.items
                self._bytes -= parcel.block.size_bytes
                parcel.block = parcel.block._replace(records=b"", pool=b"")
            self.changed.notify_all()

    def stop(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def _lanes_of(self, links: list[Link]) -> list["_Lane"]:
        if not self._lanes:
            # Writers that each send little would otherwise leave the shards uneven by chance.
            fewest = min(link.stats.inserted for link in links)
            grain = self.block_items(MAX_BLOCK_ITEMS * len(links))
            for link in self.cluster.links:
                ahead = min(max(link.stats.inserted - fewest, 0), grain)
                self._lanes[link] = _Lane(self, link, ahead)
        lanes = [self._lanes[link] for link in links]
        # A shard that is back from a fault gets its share from now on, not all that it missed.
        level = max(lane.load for lane in lanes) - 2 * MAX_BLOCK_ITEMS
        for lane in lanes:
            lane.load = max(lane.load, level)
        return lanes

    def _obstacle(self) -> ReplayError:
        unsent = f"{self._items:,} items not acknowledged"
        if len(self.cluster.live()) < max(len(self.cluster.links), 1):
            return Unavailable(f"with {unsent}, {self.cluster.obstacle()}")
        return ReplayTimeout(f"waiting for the service to take {unsent} so far")


class _Lane:
    def __init__(self, writer: Writer, link: Link, load: int) -> None:
        self.load = load
        self.tiebreak = secrets.randbits(32)
        self._writer, self._cluster, self._link = writer, writer.cluster, link
        self._waiting: deque[Parcel] = deque()
        self._is_running = False
        self._id = secrets.randbits(64) or 1
        self._sequence = 0
        self._stream: _Stream | None = None

    def give(self, parcel: Parcel) -> None:
        self.load += parcel.block.items
        self._waiting.append(parcel)
        if not self._is_running:
            self._is_running = True
            start_thread("insert", self._run)

    def _run(self) -> None:
        while parcels := self._take():
            try:
                if not self._deliver(parcels):
                    self._give_up(parcels)
                    continue
            except Exception as error:
                for parcel in parcels:
                    parcel.error = error
            self._writer.settle(parcels)

    def _take(self) -> list[Parcel]:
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
                if (
                    size > transport.CHUNK_BYTES
                    or self._waiting[0].schema.id != parcels[0].schema.id
                ):
                    break
                parcels.append(self._waiting.popleft())
            return parcels

    def _give_up(self, parcels: list[Parcel]) -> None:
        """Hands these, and all that waits here, back to be dealt to live shards."""
        with self._writer.changed:
            parcels = [*parcels, *self._waiting]
            self._waiting.clear()
            self.load -= sum(parcel.block.items for parcel in parcels)
            self._writer.take_back(parcels)

    def _deliver(self, parcels: list[Parcel]) -> bool:
        """Sets the parcels' keys, unless their sender has given up. False if the shard is down."""
        request: pb.InsertRequest | None = None
        unanswered: Deadline | None = None  # set while the shard may have stored the request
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
                continue
            unanswered = None
            self._cluster.heard(self._link, response.stats)
            if response.HasField("refusal"):
                raise InvalidInput(response.refusal)
            if response.unregistered:
                self._cluster.register(parcels[0].schema, Deadline(None))
                continue
            key = response.first_key
            for parcel in sent:
                parcel.first_key, key = key, key + parcel.block.items * keys.STEP
            break
        return True

    def _wait_out(self, unanswered: Deadline, parcels: list[Parcel]) -> bool:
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

    def _request(self, parcels: list[Parcel]) -> pb.InsertRequest:
        self._sequence += 1
        request = pb.InsertRequest(
            table=self._cluster.table,
            writer_id=self._id,
            sequence=self._sequence,
            schema_id=parcels[0].schema.id,
            blocks=[parcel.block.to_proto() for parcel in parcels],
        )
        priorities = np.concatenate([parcel.priorities for parcel in parcels])
        missing = np.isnan(priorities)
        request.priorities = np.where(missing, 0.0, priorities).tobytes()
        if missing.any():
            request.has_priority = (~missing).tobytes()
            others = [link.stats for link in self._cluster.live() if link is not self._link]
            if highest := [stats.max_priority for stats in others if stats.size]:
                request.max_priority_elsewhere = max(highest)
        return request


class _Stream:
    def __init__(self, link: Link) -> None:
        self._requests: queue.SimpleQueue[pb.InsertRequest | None] = queue.SimpleQueue()
        self.call: Call = link.start("Insert", iter(self._requests.get, None), None)

    def exchange(self, request: pb.InsertRequest | None) -> pb.InsertResponse:
        self._requests.put(request)
        response: pb.InsertResponse | None = next(self.call, None)
        if response is None:
            raise Unavailable("the shard ended the insert stream")
        return response

    def close(self) -> None:
        self._requests.put(None)
        self.call.cancel()

"""Delivers blocks to the shards: evenly, in order on each, once, and no faster than the ratio."""

import math
import time
from collections import deque
from collections.abc import Callable

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.deadlock_check import DeadlockCheck
from apex_replay._connection.interrupts import uninterrupted
from apex_replay._connection.link import Link
from apex_replay._flow import pacing
from apex_replay._flow.deadlines import Condition, Deadline, poll_pause_s, start_thread
from apex_replay._flow.pacing import Totals
from apex_replay._flow.pending_block import MAX_BLOCK_ITEMS, PendingBlock
from apex_replay._writing.insert_stream import Lane
from apex_replay_proto.errors import ReplayError, ReplayTimeout, Unavailable
from apex_replay_proto.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb

QUEUE_ITEMS = 1 << 15
QUEUE_BYTES = 64 << 20
# Hundreds of actors may be asking at once whether the ratio lets them go on.
_LONGEST_POLL_S = 0.5


class Writer:
    def __init__(
        self,
        cluster: Cluster,
        timeout_s: float | None,
        party: DeadlockCheck,
        first_lane: int = 0,
        on_failure: Callable[[PendingBlock], None] = lambda _: None,
    ) -> None:
        self.cluster, self.timeout_s = cluster, timeout_s
        self.changed = Condition()
        self.possible_duplicates = 0
        self.keeps_ratio = True
        self._first_lane = first_lane  # of those that have had equally many items
        self._party, self._on_failure = party, on_failure
        self._lanes: dict[Link, Lane] = {}
        self._undealt: deque[PendingBlock] = deque()
        self._items = self._bytes = 0  # submitted and not yet settled
        self._is_pacing = False
        # The first and the last time that the table said to wait, since it last took items.
        self._held_since = self._held_at = -math.inf

    @property
    def grain(self) -> int:
        """The items that a writer may have at each stage on their way.

        Where readers set the pace, it is small, so that waiting reaches back to the caller soon.
        """
        settings = self.cluster.settings
        if self.cluster.is_queue:
            return min(max(settings.capacity // 4, 1), QUEUE_ITEMS)
        if settings.samples_per_insert and self.keeps_ratio:
            return min(pacing.block_items(settings), QUEUE_ITEMS)
        return QUEUE_ITEMS

    def block_items(self, items: int, at_least: int = 1) -> int:
        """The most items for a block, so that `items` of them spread over all the shards.

        A block is also a small part of a shard, since it is the grain of order across shards.
        """
        most, shards = min(self.grain, MAX_BLOCK_ITEMS), len(self.cluster.links)
        if shards < 2:
            return most
        part = max(self.cluster.settings.capacity // shards // 16, 1)
        return min(max(-(-items // shards), at_least), part, most)

    def has_room(self) -> bool:
        return self._items - self._stranded_items() < self.grain and self._bytes < QUEUE_BYTES

    def is_empty(self) -> bool:
        return not self._items

    def is_held(self) -> bool:
        """Whether it is waiting for the table's readers."""
        return self._held_at > 0 and self._items > 0

    def has_writable_lane(self) -> bool:
        return any(lane.is_writable() for lane in self._lanes.values())

    def note_held(self) -> None:
        now = time.monotonic()
        self._held_since, self._held_at = self._held_since if self._held_at > 0 else now, now

    def submit(self, parcel: PendingBlock) -> None:
        """Never waits: callers wait for room before they make their parcels."""
        with uninterrupted(), self.changed:
            self._items += parcel.block.items
            self._bytes += parcel.block.size_bytes
            self._undealt.append(parcel)
            self.deal()

    def wait(
        self, is_done: Callable[[], object], deadline: Deadline, is_patient: bool = False
    ) -> None:
        """A patient caller's deadline does not run while a queue or a table with a ratio is up.

        Any caller's starts afresh whenever a queue is seen to be drawn from.
        """
        started_at, sampled = time.monotonic(), sum(s.stats.sampled for s in self.cluster.links)

        def check() -> object:
            nonlocal sampled
            self.deal()
            if done := is_done():
                return done
            before, sampled = sampled, sum(link.stats.sampled for link in self.cluster.links)
            is_draining = self.cluster.is_queue and sampled > before
            is_paced = self.cluster.is_paced and self.cluster.live() and not self._disk_problem()
            if is_draining or (is_patient and is_paced):
                deadline.renew(time.monotonic())
            if self.is_held():
                self._party.check_not_alone(max(started_at, self._held_since), self._obstacle)
            return False

        self.cluster.wait(self.changed, check, self._obstacle, deadline)

    def deal(self) -> None:
        """Gives waiting blocks to live shards."""
        with self.changed:
            if not self._undealt or not self.cluster.live():
                return
            if not (self.cluster.settings.samples_per_insert and self.keeps_ratio):
                with uninterrupted():
                    self._give(len(self._undealt))
            elif not self._is_pacing:
                with uninterrupted():
                    self._is_pacing = True
                    start_thread("ratio", self._pace)

    def take_back(self, parcels: list[PendingBlock]) -> None:
        with self.changed:
            self._party.count(-sum(parcel.block.items for parcel in parcels))
            self._undealt.extendleft(reversed(parcels))
            self.deal()

    def settle(self, parcels: list[PendingBlock]) -> None:
        with self.changed:
            for parcel in parcels:
                if parcel.error:
                    self._on_failure(parcel)
                if not parcel.first_key:
                    self._party.count(-parcel.block.items)
                self._items -= parcel.block.items
                self._bytes -= parcel.block.size_bytes
                parcel.block = parcel.block._replace(records=b"", pool=b"")
            self._held_at = -math.inf
            self.changed.notify_all()

    def stop(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def _stranded_items(self) -> int:
        """Those that wait for a shard that is down. They must not hold up the others."""
        links = self.cluster.links
        if all(link.is_up for link in links) or not any(link.is_up for link in links):
            return 0
        return sum(lane.sending for link, lane in list(self._lanes.items()) if not link.is_up)

    def _give(self, parcels: int) -> None:
        """Each goes to the live shard that has had the fewest items."""
        if links := self.cluster.live():
            lanes = self._lanes_of(links)
            lanes = [lane for lane in lanes if lane.is_writable()] or lanes
            for _ in range(parcels):
                self._party.count(self._undealt[0].block.items)
                lane = min(lanes, key=lambda lane: (lane.load, lane.turn))
                lane.give(self._undealt.popleft())
            self.changed.notify_all()

    def _pace(self) -> None:
        """Deals as the ratio allows, on totals that count all that was dealt before."""

        def all_dealt_is_settled() -> bool:
            undealt = sum(parcel.block.items for parcel in self._undealt)
            return self._items <= undealt + self._stranded_items()

        while True:
            with self.changed:
                # One that is stuck on a dead shard must not hold up the rest.
                self.changed.wait_for(all_dealt_is_settled, _LONGEST_POLL_S)
                if not self._undealt or self.cluster.is_closed:
                    self._is_pacing = False
                    return
            totals, yields = self._fetch_totals()
            with self.changed:
                allowed = self._parcels_allowed(totals, yields) if totals else 0
                self._give(allowed)
                if not totals:
                    self.changed.wait(_LONGEST_POLL_S)
                elif not allowed:
                    self.note_held()
                    self.changed.wait(
                        poll_pause_s(self._held_at - self._held_since, _LONGEST_POLL_S)
                    )

    def _parcels_allowed(self, totals: Totals, yields: bool) -> int:
        before = 0
        for allowed, parcel in enumerate(self._undealt):
            if not parcel.is_abandoned:
                items = parcel.block.items
                if not pacing.may_insert(self.cluster.settings, totals, items, before, yields):
                    return allowed
                before += items
        return len(self._undealt)

    def _fetch_totals(self) -> tuple[Totals | None, bool]:
        """None if no shard answered; and whether another writer has waited longer."""
        cluster, heard = self.cluster, list[pb.SampleResponse]()
        request = pb.SampleRequest(table=cluster.table, sender=cluster.sender)
        request.known_schema_id = cluster.schema.id if cluster.schema else 0
        if self.is_held():
            request.writer_waits = True
            request.writer_waited_s = time.monotonic() - self._held_since
        try:
            calls = {link: link.start("Sample", request, None) for link in cluster.live()}
        except Unavailable:
            return None, False
        for link, call in calls.items():
            try:
                (message,) = call
                heard.append(framing.read(message, pb.SampleResponse)[1])
                cluster.heard(link, heard[-1].stats)
            except ReplayError as error:
                cluster.mark_down(link, error)
        totals = (
            Totals.of(cluster.settings, [response.stats for response in heard]) if heard else None
        )
        return totals, all(response.writer_yields for response in heard)

    def _lanes_of(self, links: list[Link]) -> list[Lane]:
        if not self._lanes:
            # Writers that each send little would otherwise leave the shards uneven by chance.
            fewest = min(link.stats.inserted for link in links)
            block = self.block_items(MAX_BLOCK_ITEMS * len(links))
            for link in self.cluster.links:
                ahead = min(max(link.stats.inserted - fewest, 0), block)
                self._lanes[link] = Lane(
                    self, link, ahead, (link.index - self._first_lane) % len(self.cluster.links)
                )
        lanes = [self._lanes[link] for link in links]
        # A shard that is back from a fault gets its share from now on, not all that it missed.
        level = max(lane.load for lane in lanes) - 2 * MAX_BLOCK_ITEMS
        for lane in lanes:
            lane.load = max(lane.load, level)
        return lanes

    def _disk_problem(self) -> str:
        """Why items are waiting, if a shard's disk is the reason."""
        lanes = [lane for link, lane in self._lanes.items() if link.is_up and lane.is_stuck]
        return lanes[0].disk_problem if lanes else ""

    def _obstacle(self) -> ReplayError:
        cluster, unsent = self.cluster, f"{self._items:,} items not acknowledged"
        links = cluster.live()
        if problem := self._disk_problem():
            return Unavailable(f"with {unsent}, since {problem}")
        if links and (self.is_held() or cluster.is_queue):
            why = f"the queue is full, at {links[0].stats.size:,} items, with {unsent}"
            if not cluster.is_queue:
                totals = Totals.of(cluster.settings, [link.stats for link in links])
                why = pacing.describe(cluster.settings, totals, len(links), len(cluster.links))
            return ReplayTimeout(f"waiting for learners to sample table {cluster.table!r}: {why}")
        if len(links) < max(len(cluster.links), 1):
            return Unavailable(f"with {unsent}, {cluster.obstacle()}")
        return ReplayTimeout(f"waiting for the service to take {unsent} so far")

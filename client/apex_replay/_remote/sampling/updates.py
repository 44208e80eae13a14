"""Priority updates: checked, queued, and sorted by shard."""

import math
import time
from collections import deque
from collections.abc import Callable

from apex_replay._deadlines import Deadline, log
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._sampling.updates import Updates as Updates
from apex_replay_core import limits
from apex_replay_core.transport import Reply
from apex_replay_proto.v1 import replay_pb2 as pb

# Updates wait this long for a request for batches to take them, and then go alone.
DELAY_S = 0.02
_QUEUED_KEYS = 1 << 18
# Nothing is drawn from a shard that is down, so only a caller with keys of its own reaches these.
_PARKED_KEYS, _PARKED_PARTS = 1 << 20, 2048


def apply_now(cluster: Cluster, updates: Updates, deadline: Deadline) -> int:
    """For updates that fit one request. Returns how many distinct keys were live."""
    requests = {
        link: pb.UpdateRequest(table=cluster.table, updates=own.to_proto())
        for link, own in updates.by_shard(cluster.shards).items()
    }

    def send(link: Link) -> Reply[pb.UpdateResponse]:
        link.note_transfer(2 * updates.keys.nbytes)
        return link.transport.update(requests[link], deadline.remaining_s())

    answers = cluster.call_all(requests, send, deadline)
    return sum(answer.live for answer in answers)


class UpdateQueue:
    """Owns a learner's unapplied updates, in order. It is used under the Prefetcher's lock.

    Those for a shard that is down are parked until it is back, so that they hold up no others.
    """

    def __init__(self, tables: int) -> None:
        self.dropped, self._tables = 0, tables
        self.reported_drops = 0  # those of `dropped` that a flush has raised for
        self.due_at = math.inf  # when to send them, if no request for batches has taken them
        self._waiting: deque[tuple[int, Updates]] = deque()  # each with its table's index
        self._waiting_keys = 0
        self._in_flight: dict[Link, tuple[int, Updates]] = {}  # in the unanswered request
        self._parked: deque[tuple[Link, int, Updates]] = deque()
        self._parked_keys = 0

    def has_room(self) -> bool:
        return self._waiting_keys < _QUEUED_KEYS

    def is_empty(self) -> bool:
        return not (self._waiting or self._in_flight or self._parked)

    def awaited_shard(self) -> Link | None:
        """One that is down, and has updates parked."""
        return self._parked[0][0] if self._parked else None

    def resume(self) -> bool:
        """Makes the parked updates of shards that are back due. Returns whether there were any."""
        back = self._unpark(lambda link: link.is_up)
        if back:
            self._waiting.extendleft(reversed(back))
            self._recount()
        return bool(back)

    def drop_parked(self, is_hopeless: Callable[[Link], bool]) -> None:
        self._count_dropped(sum(len(part.keys) for _, part in self._unpark(is_hopeless)))

    def put(self, updates: Updates, table: int) -> None:
        self._waiting += [(table, part) for part in updates.in_requests()]
        self._waiting_keys += len(updates.keys)
        if self.due_at == math.inf:
            self.due_at = time.monotonic() + DELAY_S

    def make_due(self) -> None:
        self.due_at = 0.0 if self._waiting else math.inf

    def take_for_request(self, links: list[Link], live: list[Link]) -> dict[Link, pb.Updates]:
        """As many as one request holds. Those for a shard that is not live are parked.

        It gives none until the last request that took some has ended.
        """
        if self._in_flight:
            return {}
        self.resume()
        parts, count = dict[int, list[Updates]](), 0
        while self._waiting and count + len(self._waiting[0][1].keys) <= limits.REQUEST_ITEMS:
            table, part = self._waiting.popleft()
            parts.setdefault(table, []).append(part)
            count += len(part.keys)
        self._recount()
        shards, by_shard = len(links) // self._tables, dict[Link, tuple[int, Updates]]()
        for table, own in parts.items():
            split = Updates.joined(own).by_shard(links[table * shards :][:shards])
            by_shard |= {link: (table, part) for link, part in split.items()}
        # A shard may come back at any moment, and its parked updates must still go first.
        ready = set(live).difference(link for link, _, _ in self._parked)
        self._in_flight = {link: own for link, own in by_shard.items() if link in ready}
        for link in by_shard.keys() - ready:
            self._park(link, *by_shard[link])
        self.resume()
        return {link: own.to_proto() for link, (_, own) in self._in_flight.items()}

    def end_request(self, unanswered: list[Link]) -> None:
        """Those of shards that did not answer wait again, in case they are back in time."""
        again = [self._in_flight[link] for link in unanswered if link in self._in_flight]
        self._in_flight = {}
        if again:
            self._waiting.extendleft(again)
            self._recount()

    def clear(self) -> None:
        self._waiting.clear()
        self._recount()

    def _park(self, link: Link, table: int, part: Updates) -> None:
        self._parked.append((link, table, part))
        self._parked_keys += len(part.keys)
        while self._parked_keys > _PARKED_KEYS or len(self._parked) > _PARKED_PARTS:
            oldest = self._parked.popleft()[2]
            self._parked_keys -= len(oldest.keys)
            self._count_dropped(len(oldest.keys))

    def _unpark(self, is_wanted: Callable[[Link], bool]) -> list[tuple[int, Updates]]:
        """Takes out the updates of these shards, each with its table's index."""
        if not self._parked:
            return []
        links = set(filter(is_wanted, {link for link, _, _ in self._parked}))
        taken = [(table, part) for link, table, part in self._parked if link in links]
        self._parked = deque(each for each in self._parked if each[0] not in links)
        self._parked_keys -= sum(len(part.keys) for _, part in taken)
        return taken

    def _count_dropped(self, count: int) -> None:
        if count and not self.dropped:
            log.warning("dropping priority updates for a shard that is still down")
        self.dropped += count

    def _recount(self) -> None:
        self._waiting_keys = sum(len(part.keys) for _, part in self._waiting)
        self.make_due()

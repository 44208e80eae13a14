"""Priority updates: checked, queued, and sorted by shard."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Link
from apex_replay._flow.deadlines import Deadline, log
from apex_replay._inputs.convert import finite_column, key_column
from apex_replay_proto import keys, limits
from apex_replay_proto.arrays import Floats, Ints
from apex_replay_proto.transport import Reply
from apex_replay_proto.v1 import replay_pb2 as pb

# Updates wait this long for a request for batches to take them, and then go alone.
DELAY_S = 0.02
_QUEUED_KEYS = 1 << 18


class Updates(NamedTuple):
    keys: Ints
    td_errors: Floats

    @classmethod
    def checked(cls, item_keys: Any, td_errors: Any, shards: int) -> "Updates":
        """Copies of the arguments. `shards` is 0 while their number is not known."""
        given = key_column(item_keys)
        keys.check(given, range(shards or limits.SHARDS))
        return cls(given, finite_column("td_errors", td_errors, len(given)))

    @classmethod
    def joined(cls, parts: list["Updates"]) -> "Updates":
        return cls(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))

    def rows(self, rows: Any) -> "Updates":
        return Updates(self.keys[rows], self.td_errors[rows])

    def in_requests(self) -> list["Updates"]:
        """Parts that each fit one request. No key is in two of them."""
        if len(self.keys) <= limits.REQUEST_ITEMS:
            return [self]
        last = len(self.keys) - 1 - np.unique(self.keys[::-1], return_index=True)[1]
        starts = range(0, len(last), limits.REQUEST_ITEMS)
        return [self.rows(last[start : start + limits.REQUEST_ITEMS]) for start in starts]

    def by_shard(self, links: list[Link]) -> dict[Link, "Updates"]:
        """`links` are all of the service's shards."""
        if len(links) == 1:
            return {links[0]: self}
        keys.check(self.keys, range(len(links)))
        shards = keys.shards_of(self.keys).astype(np.uint16)
        own_keys, td_errors = self.rows(shards.argsort(kind="stable"))
        ends = np.bincount(shards, minlength=len(links)).cumsum().tolist()
        return {
            link: Updates(own_keys[start:end], td_errors[start:end])
            for link, start, end in zip(links, [0, *ends], ends, strict=False)
            if end > start
        }

    def to_proto(self) -> pb.Updates:
        return pb.Updates(keys=self.keys.tobytes(), td_errors=self.td_errors.tobytes())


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
    """Owns a learner's unapplied updates, in order. It is used under the Prefetcher's lock."""

    def __init__(self, tables: int) -> None:
        self.dropped, self._tables = 0, tables
        self.due_at = math.inf  # when to send them, if no request for batches has taken them
        self._waiting: deque[tuple[int, Updates]] = deque()  # each with its table's index
        self._waiting_keys = 0
        self._in_flight: dict[Link, tuple[int, Updates]] = {}  # in the unanswered request

    def has_room(self) -> bool:
        return self._waiting_keys < _QUEUED_KEYS

    def is_empty(self) -> bool:
        return not self._waiting and not self._in_flight

    def put(self, updates: Updates, table: int) -> None:
        self._waiting += [(table, part) for part in updates.in_requests()]
        self._waiting_keys += len(updates.keys)
        if self.due_at == math.inf:
            self.due_at = time.monotonic() + DELAY_S

    def make_due(self) -> None:
        self.due_at = 0.0 if self._waiting else math.inf

    def take_for_request(self, links: list[Link], live: list[Link]) -> dict[Link, pb.Updates]:
        """As many as one request holds. Those for a shard that is not live are dropped.

        It gives none until the last request that took some has ended.
        """
        if self._in_flight:
            return {}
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
        self._in_flight = {link: own for link, own in by_shard.items() if link in live}
        for link in by_shard.keys() - live:
            if not self.dropped:
                log.warning("dropping priority updates for shard %d while it is down", link.index)
            self.dropped += len(by_shard[link][1].keys)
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

    def _recount(self) -> None:
        self._waiting_keys = sum(len(part.keys) for _, part in self._waiting)
        self.make_due()

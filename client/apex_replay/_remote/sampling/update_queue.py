"""A learner's priority updates, from `update` until their shards have applied them. No I/O.

    put -> unsorted -> its shard's backlog -> in flight -> applied
                              ^                   |
                              +--- no answer -----+

Each shard gets its updates in the order given. The backlog of a shard that is down waits for it,
and holds up no other's. Anything else that must keep its place among updates belongs here too.
"""

import math
from collections import deque
from collections.abc import Sequence

from apex_replay._deadlines import log
from apex_replay._sampling.reader import Reader
from apex_replay._sampling.updates import Updates
from apex_replay._table_view import ShardView
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb

# Updates wait this long for a request for batches to take them, and then go alone.
DELAY_S = 0.02
_UNSORTED_KEYS = 1 << 18
# For all shards that are down. Nothing is drawn from those, so only a caller with keys of their own
# reaches these bounds.
_BACKLOG_KEYS, _BACKLOG_PARTS = 1 << 20, 2048


class UpdateQueue:
    """Owns the updates that are not applied yet. It is used under the Prefetcher's lock."""

    def __init__(self, reader: Reader) -> None:
        self.dropped = 0  # keys
        self._reader = reader
        self._unsorted: deque[tuple[int, Updates]] = deque()  # each with its table's index
        self._unsorted_keys = 0
        self._send_at = math.inf  # for the unsorted ones
        self._backlogs: dict[ShardView, deque[Updates]] = {}  # none is empty
        self._in_flight: dict[ShardView, Updates] = {}

    def has_room(self) -> bool:
        return self._unsorted_keys < _UNSORTED_KEYS

    def is_empty(self) -> bool:
        return not (self._unsorted or self._backlogs or self._in_flight)

    def due_at(self) -> float:
        """When to send a request, if none for batches has taken the updates by then."""
        if self._backlogs and any(shard.is_up or shard.is_retired for shard in self._backlogs):
            return -math.inf
        return self._send_at

    def put(self, updates: Updates, table: int, now: float) -> None:
        self._unsorted += [(table, part) for part in updates.in_requests()]
        self._unsorted_keys += len(updates.keys)
        self._send_at = min(self._send_at, now + DELAY_S)

    def hurry(self) -> None:
        """A caller waits for the updates."""
        self._send_at = -math.inf if self._unsorted else math.inf

    def take(self, live: Sequence[ShardView]) -> dict[ShardView, pb.Updates]:
        """As many as one round holds; or none, until the last round that took some has ended."""
        if self._in_flight or not (self._unsorted or self._backlogs):
            return {}
        for retired in [shard for shard in self._backlogs if shard.is_retired]:
            del self._backlogs[retired]  # a reshard gives every item a new key, so these are stale
        waiting = sum(_count(self._backlogs.get(shard, ())) for shard in live)
        self._sort(room=limits.REQUEST_ITEMS - waiting)
        for shard in live:
            if backlog := self._backlogs.get(shard):
                parts = [backlog.popleft()]
                room = limits.REQUEST_ITEMS - len(parts[0].keys)
                while backlog and (room := room - len(backlog[0].keys)) >= 0:
                    parts.append(backlog.popleft())
                self._in_flight[shard] = Updates.joined(parts)
                if not backlog:
                    del self._backlogs[shard]
        self._bound_backlogs([shard for shard in self._backlogs if shard not in live])
        return {shard: own.to_proto() for shard, own in self._in_flight.items()}

    def end_request(self, unanswered: Sequence[ShardView]) -> None:
        """The updates of shards that did not answer go again. To apply them twice does no harm."""
        for shard in unanswered:
            if shard in self._in_flight:
                self._backlogs.setdefault(shard, deque()).appendleft(self._in_flight[shard])
        self._in_flight = {}

    def absent_shards(self) -> list[ShardView]:
        """Those that are down and have a backlog, while the rest of the service goes on."""
        absent = [shard for shard in self._backlogs if not (shard.is_up or shard.is_retired)]
        return absent if absent and self._reader.live() else []

    def give_up_on(self, shard: ShardView) -> None:
        self._count_dropped(_count(self._backlogs.pop(shard, ())))

    def clear(self) -> None:
        """For when there turns out to be no service that the updates could be for."""
        self._unsorted.clear()
        self._unsorted_keys = 0
        self._send_at = math.inf

    def _sort(self, room: int) -> None:
        """Moves the oldest updates, up to `room` keys, to the backlogs of their shards."""
        by_table: dict[int, list[Updates]] = {}
        while self._unsorted and (room := room - len(self._unsorted[0][1].keys)) >= 0:
            table, part = self._unsorted.popleft()
            by_table.setdefault(table, []).append(part)
        self._unsorted_keys = sum(len(part.keys) for _, part in self._unsorted)
        self.hurry()
        for table, parts in by_table.items():
            view = self._reader.views[table]
            for shard, own in Updates.joined(parts).by_shard(view.shards, view.most_shards).items():
                self._backlogs.setdefault(shard, deque()).append(own)

    def _bound_backlogs(self, down: list[ShardView]) -> None:
        """Past the bounds, the longest backlog loses its oldest updates."""
        keys = sum(_count(self._backlogs[shard]) for shard in down)
        parts = sum(len(self._backlogs[shard]) for shard in down)
        while keys > _BACKLOG_KEYS or parts > _BACKLOG_PARTS:
            shard = max(down, key=lambda shard: len(self._backlogs.get(shard, ())))
            oldest = self._backlogs[shard].popleft()
            if not self._backlogs[shard]:
                del self._backlogs[shard]
            keys -= len(oldest.keys)
            parts -= 1
            self._count_dropped(len(oldest.keys))

    def _count_dropped(self, count: int) -> None:
        if count and not self.dropped:
            log.warning("dropping priority updates for a shard that is still down")
        self.dropped += count


def _count(parts: Sequence[Updates]) -> int:
    return sum(len(part.keys) for part in parts)

"""A learner's updates and writes, until their shards have applied them. No I/O.

    put -> unsorted -> its shard's backlog -> in flight -> applied
                              ^                   |
                              +--- no answer -----+

Each shard gets them in the order given. The backlog of a shard that is down waits for it, and holds
up no other's. Updates ride on a request for batches. Writes, with any updates before them, are
calls of their own, which that request's thread makes first.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from apex_replay._deadlines import log
from apex_replay._sampling.reader import Reader
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import WriteCall, WritePart, calls_for
from apex_replay._table_view import ShardView
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb

# Updates wait this long for a request for batches to take them, and then go alone.
DELAY_S = 0.02
_UNSORTED_KEYS = 1 << 18
# For all shards that are down. Nothing is drawn from those, so only a caller with keys of their own
# reaches these bounds.
_BACKLOG_KEYS, _BACKLOG_PARTS = 1 << 20, 2048
# A write waits while so many bytes of earlier ones are on their way. As many again are kept for
# shards that are down.
WRITE_BYTES = 256 << 20

_Change = Updates | WritePart


class UpdateQueue:
    """Owns the changes that are not applied yet. It is used under the Prefetcher's lock."""

    def __init__(self, reader: Reader) -> None:
        self.dropped = 0  # keys
        # What `take` has last given besides its updates. Each call is marked once it is answered.
        self.write_calls: dict[ShardView, list[WriteCall]] = {}
        self._reader = reader
        self._unsorted: deque[tuple[int, _Change]] = deque()  # each with its table's index
        self._unsorted_keys = 0  # of updates
        self._held_bytes = 0  # by all writes, wherever they are
        self._has_had_writes = False
        self._send_at = math.inf  # for the unsorted ones
        self._backlogs: dict[ShardView, deque[_Change]] = {}  # none is empty
        self._in_flight: dict[ShardView, Updates] = {}

    @property
    def contents(self) -> str:
        """For messages."""
        return "updates and writes" if self._has_had_writes else "priority updates"

    def has_room(self) -> bool:
        return self._unsorted_keys < _UNSORTED_KEYS

    def has_room_for_write(self) -> bool:
        if self._held_bytes < WRITE_BYTES:
            return True
        absent_bytes = sum(_held_bytes(self._backlogs[shard]) for shard in self.absent_shards())
        return self._held_bytes - min(absent_bytes, WRITE_BYTES) < WRITE_BYTES

    def is_empty(self) -> bool:
        return not (self._unsorted or self._backlogs or self._in_flight or self.write_calls)

    def due_at(self) -> float:
        """When to send a request, if none for batches has taken the updates by then."""
        if self._backlogs and any(shard.is_up or shard.is_retired for shard in self._backlogs):
            return -math.inf
        return self._send_at

    def put(self, updates: Updates, table: int, now: float) -> None:
        self._unsorted += [(table, part) for part in updates.in_requests()]
        self._unsorted_keys += len(updates.keys)
        self._send_at = min(self._send_at, now + DELAY_S)

    def put_write(self, parts: Sequence[WritePart], table: int, now: float) -> None:
        if parts:
            self._has_had_writes = True
            entries = [(table, part) for part in parts]
            held_bytes = _held_bytes(parts)
            self._send_at = min(self._send_at, now + DELAY_S)
            # With no call between these two, Ctrl-C cannot part them.
            self._held_bytes += held_bytes
            self._unsorted += entries

    def hurry(self) -> None:
        """A caller waits for the updates."""
        self._send_at = -math.inf if self._unsorted else math.inf

    def take(self, live: Sequence[ShardView]) -> dict[ShardView, pb.Updates]:
        """As many as one round holds; or none, until the last round that took some has ended.

        It also sets `write_calls`. A shard that has any of those has an entry in the result too.
        """
        if self._in_flight or self.write_calls or not (self._unsorted or self._backlogs):
            return {}
        for retired in [shard for shard in self._backlogs if shard.is_retired]:
            self._forget(retired)  # a reshard gives every item a new key, so these are stale
        waiting = sum(_count(_updates_in(self._backlogs.get(shard, ()))) for shard in live)
        self._sort(room=limits.REQUEST_ITEMS - waiting)
        for shard in live:
            if shard in self._backlogs:
                self._take_backlog(shard)
        self._bound_backlogs([shard for shard in self._backlogs if shard not in live])
        taken = {shard: pb.Updates() for shard in self.write_calls}
        return taken | {shard: own.to_proto() for shard, own in self._in_flight.items()}

    def end_request(self, unanswered: Sequence[ShardView]) -> None:
        """What a shard did not answer goes again. To apply it twice does no harm."""
        for shard in unanswered:
            if shard in self._in_flight:
                self._backlogs.setdefault(shard, deque()).appendleft(self._in_flight[shard])
        for shard, calls in self.write_calls.items():
            for call in reversed(calls):
                if shard in unanswered and not call.is_answered:
                    changes = call.changes()
                    self._backlogs.setdefault(shard, deque()).extendleft(reversed(changes))
        self._in_flight = {}
        if self.write_calls:
            self.write_calls = {}
            self._recount_bytes()

    def absent_shards(self) -> list[ShardView]:
        """Those that are down and have a backlog, while the rest of the service goes on."""
        absent = [shard for shard in self._backlogs if not (shard.is_up or shard.is_retired)]
        return absent if absent and self._reader.live() else []

    def give_up_on(self, shard: ShardView) -> None:
        self._count_dropped(_count(self._forget(shard)))

    def clear(self) -> None:
        """For when there turns out to be no service that the updates could be for."""
        self._unsorted.clear()
        self._unsorted_keys = 0
        self._send_at = math.inf
        self._recount_bytes()

    def _take_backlog(self, shard: ShardView) -> None:
        """All up to its last write, so that a draw sees those; and then one request's updates."""
        backlog = self._backlogs[shard]
        if self._has_had_writes:
            writes = [at for at, change in enumerate(backlog) if isinstance(change, WritePart)]
            if writes:
                changes = [backlog.popleft() for _ in range(writes[-1] + 1)]
                self.write_calls[shard] = calls_for(changes)
        parts: list[_Change] = []
        room = limits.REQUEST_ITEMS
        while backlog and (room := room - len(backlog[0].keys)) >= 0:
            parts.append(backlog.popleft())
        if parts:
            self._in_flight[shard] = Updates.joined(_updates_in(parts))
        if not backlog:
            del self._backlogs[shard]

    def _sort(self, room: int) -> None:
        """Moves the oldest changes, up to `room` keys of updates, to their shards' backlogs."""
        by_table: dict[int, list[Updates]] = {}
        while self._unsorted:
            table, change = self._unsorted[0]
            if isinstance(change, WritePart):
                self._sort_updates(table, by_table.pop(table, []))
                shards = self._reader.views[table].shards
                if change.shard < len(shards):  # or else a reshard has made its keys stale
                    self._backlogs.setdefault(shards[change.shard], deque()).append(change)
            elif (room := room - len(change.keys)) >= 0:
                by_table.setdefault(table, []).append(change)
            else:
                break
            self._unsorted.popleft()
        self._unsorted_keys = _count(_updates_in(change for _, change in self._unsorted))
        self.hurry()
        for table, parts in by_table.items():
            self._sort_updates(table, parts)

    def _sort_updates(self, table: int, parts: list[Updates]) -> None:
        view = self._reader.views[table]
        if parts:
            for shard, own in Updates.joined(parts).by_shard(view.shards, view.most_shards).items():
                self._backlogs.setdefault(shard, deque()).append(own)

    def _bound_backlogs(self, down: list[ShardView]) -> None:
        """Past the bounds, the longest backlog loses its oldest changes."""
        keys = sum(_count(self._backlogs[shard]) for shard in down)
        parts = sum(len(self._backlogs[shard]) for shard in down)
        held_bytes = sum(_held_bytes(self._backlogs[shard]) for shard in down)
        while keys > _BACKLOG_KEYS or parts > _BACKLOG_PARTS or held_bytes > WRITE_BYTES:
            shard = max(down, key=lambda shard: len(self._backlogs.get(shard, ())))
            oldest = self._backlogs[shard].popleft()
            if not self._backlogs[shard]:
                del self._backlogs[shard]
            keys -= len(oldest.keys)
            parts -= 1
            held_bytes -= _held_bytes([oldest])
            self._count_dropped(len(oldest.keys))
        if self._has_had_writes:
            for shard in self._backlogs.keys() & down:
                self._backlogs[shard] = deque(map(_alone, self._backlogs[shard]))
            self._recount_bytes()

    def _forget(self, shard: ShardView) -> Sequence[_Change]:
        forgotten = self._backlogs.pop(shard, ())
        self._recount_bytes()
        return forgotten

    def _recount_bytes(self) -> None:
        calls = [call for own in self.write_calls.values() for call in own]
        self._held_bytes = (
            _held_bytes(change for _, change in self._unsorted)
            + sum(map(_held_bytes, self._backlogs.values()))
            + sum(_held_bytes(call.parts) for call in calls)
        )

    def _count_dropped(self, count: int) -> None:
        if count and not self.dropped:
            log.warning("dropping %s for a shard that is still down", self.contents)
        self.dropped += count


def _count(changes: Iterable[_Change]) -> int:
    return sum(len(change.keys) for change in changes)


def _updates_in(changes: Iterable[_Change]) -> list[Updates]:
    return [change for change in changes if isinstance(change, Updates)]


def _held_bytes(changes: Iterable[_Change]) -> int:
    return sum(change.held_bytes for change in changes if isinstance(change, WritePart))


def _alone(change: _Change) -> _Change:
    return change.alone() if isinstance(change, WritePart) else change

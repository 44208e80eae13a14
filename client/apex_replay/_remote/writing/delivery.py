"""Decides how blocks reach the shards: evenly, in order on each, once, and within the ratio.

It has no I/O, threads or clock. Its driver submits blocks, completes the calls that it asks for,
keeps the TableView up to date, and calls `advance` after any of those or at `Actions.wake_at`.

    submit -> unassigned -> [RatioGate] -> a ShardQueue -> Insert -> settled
                  ^                             |
                  +-- its shard is down, or cannot write its disk
"""

import random
from collections import deque
from typing import Any

from apex_replay._recording.backlog import MAX_BLOCK_ITEMS, PendingBlock, Progress, block_items
from apex_replay._recording.open_episodes import next_of
from apex_replay._remote.writing.calls import Actions
from apex_replay._remote.writing.ratio_gate import RatioGate
from apex_replay._remote.writing.registration import Registration
from apex_replay._remote.writing.shard_queue import ShardQueue
from apex_replay._remote.writing.shard_sizes import SizeRefresher
from apex_replay._table_view import TableView

# Two writers that keep taking each other's claims must not try again in step.
_LONGEST_REGISTRATION_PAUSE_S = 0.05


class Delivery:
    """Owns a writer's blocks from `submit` until they are settled. One thread uses it."""

    def __init__(
        self, view: TableView[Any], timeout_s: float, rng: random.Random, starts_anywhere: bool
    ) -> None:
        """`timeout_s` is how long a block that may have been stored waits for its shard.

        With `starts_anywhere`, the first block goes to a random one of the emptiest shards, or else
        actors that start together would fill one shard first.
        """
        self.keeps_ratio = True
        self._view = view
        self._timeout_s = timeout_s
        self._rng = rng
        self._starts_anywhere = starts_anywhere
        self._unassigned: deque[PendingBlock] = deque()
        self._queues: list[ShardQueue] = []  # of equal loads, the earlier is given a block first
        self._gate = RatioGate(view)
        self._sizes = SizeRefresher(view)
        self._registration: Registration | None = None
        self._settled_items = self._settled_bytes = 0

    def submit(self, block: PendingBlock) -> None:
        self._unassigned.append(block)

    def advance(self, now: float) -> Actions:
        actions = Actions(now)
        self._sizes.read_outcomes(now)
        for queue in self._queues:
            if queue.read_outcome(actions):
                self._sizes.note_heard(queue.shard, now)
        if self._queues and self._queues[0].shard.is_retired:
            self._follow_reshard()
        self._register(actions)
        self._take_back(actions)
        self._assign(actions)
        for queue in self._queues:
            queue.send(actions, self._shard_sizes)
        for pending in actions.settled:
            self._settled_items += pending.items
            self._settled_bytes += pending.block.size_bytes
            if pending.snapshot_at is None:
                pending.release_bytes()
        return actions

    def progress(self) -> Progress:
        queues = self._queues
        can_go_on = any(q.shard.is_up and not q.stranded_items() for q in self._takers())
        return Progress(
            self._settled_items,
            self._settled_bytes,
            sum(queue.stranded_items() for queue in queues) if can_go_on else 0,
            sum(queue.possible_duplicates for queue in queues),
            self._gate.held_since is not None or any(queue.is_full for queue in queues),
            next(filter(None, (queue.disk_problem() for queue in queues)), ""),
        )

    def _follow_reshard(self) -> None:
        """Moves the blocks to the new shards, once every call to the old ones has ended."""
        old = self._queues
        if any(queue.has_call() for queue in old):
            return
        self._queues = self._new_queues()
        self._registration = None
        by_index = {queue.shard.index: queue for queue in self._takers()}
        for queue in old:
            heir = by_index[next_of(queue.shard.index, list(by_index))]
            self._unassigned.extendleft(reversed(queue.hand_over(heir)))

    def _shard_sizes(self, actions: Actions) -> list[int] | None:
        """For an insert that is ready to go: by index, or None while it must wait for them."""
        if len(self._takers()) == 1:
            return []
        if not self._sizes.refresh(actions):
            return None
        sizes = {queue.shard.index: queue.expected_size() for queue in self._queues}
        return [sizes[index] for index in range(len(sizes))]

    def _register(self, actions: Actions) -> None:
        """One schema at a time, for all the queues that need it."""
        while schema := next(filter(None, map(ShardQueue.needed_schema, self._queues)), None):
            attempt = self._registration or Registration(self._view, schema, self._timeout_s)
            self._registration = attempt
            attempt.advance(actions)
            if not attempt.is_over:
                return
            self._registration = None
            retry_at = actions.now
            if not attempt.has_succeeded:
                retry_at += self._rng.uniform(0, _LONGEST_REGISTRATION_PAUSE_S)
            for queue in self._queues:
                if (needed := queue.needed_schema()) and needed.id == attempt.schema.id:
                    queue.note_registration(attempt.error, retry_at, actions)
        self._registration = None

    def _take_back(self, actions: Actions) -> None:
        for queue in self._queues:
            if queue.is_writable(actions.now) or queue.is_idle():
                continue
            live = [other for other in self._takers() if other.shard.is_up]
            others = [other for other in live if other.is_writable(actions.now)]
            if others or (not queue.shard.is_up and live):
                self._unassigned.extendleft(reversed(queue.take_back(self._timeout_s, actions)))

    def _assign(self, actions: Actions) -> None:
        """Each block that may go is given to the live shard that has had the fewest items.

        A block of steps goes to the shard of its episodes instead.
        """
        blocks = self._unassigned
        while blocks and blocks[0].is_abandoned:
            actions.settled.append(blocks.popleft())
        is_gated = self._view.settings.samples_per_insert > 0 and self.keeps_ratio
        if blocks and (queues := self._live_queues(actions.now)):
            for _ in range(self._allowed_by_ratio(actions) if is_gated else len(blocks)):
                _queue_for(blocks[0], queues).give(blocks.popleft())
            if blocks:
                is_sending = any(
                    not (queue.is_idle() or queue.stranded_items()) for queue in self._queues
                )
                self._gate.ask(is_sending, actions)
                return
        self._gate.reset()

    def _allowed_by_ratio(self, actions: Actions) -> int:
        try:
            return self._gate.allowed(self._unassigned, actions)
        except Exception as error:  # such as AccessDenied, which an insert would meet too
            actions.fail(list(self._unassigned), error)
            self._unassigned.clear()
            return 0

    def _live_queues(self, now: float) -> list[ShardQueue]:
        """Those whose shards are up; and of them, those that can write their disks, if any can."""
        if not self._view.live():
            return []
        self._queues = self._queues or self._new_queues()
        queues = [queue for queue in self._takers() if queue.shard.is_up]
        # A shard that is back from a fault gets its part from now on, not all that it missed.
        level = max((queue.load for queue in queues), default=0) - 2 * MAX_BLOCK_ITEMS
        for queue in queues:
            queue.load = max(queue.load, level)
        return [queue for queue in queues if queue.is_writable(now)] or queues

    def _takers(self) -> list[ShardQueue]:
        """Those whose shards take the table's items. A fifo table lives on shard 0."""
        if self._view.is_queue:
            return [queue for queue in self._queues if queue.shard.index == 0]
        return self._queues

    def _new_queues(self) -> list[ShardQueue]:
        view = self._view
        shards = self._view.shards
        first = self._rng.randrange(len(shards)) if self._starts_anywhere else 0
        # Writers that each send little would otherwise leave the shards uneven by chance.
        fewest = min((shard.stats.inserted for shard in view.live()), default=0)
        block = block_items(view, self.keeps_ratio, MAX_BLOCK_ITEMS * len(shards))
        return [
            ShardQueue(
                view,
                shard,
                writer_id=self._rng.getrandbits(64) or 1,
                load=min(max(shard.stats.inserted - fewest, 0), block),
            )
            for shard in shards[first:] + shards[:first]
        ]


def _queue_for(block: PendingBlock, queues: list[ShardQueue]) -> ShardQueue:
    if block.shard is None:
        return min(queues, key=lambda queue: queue.load)
    by_shard = {queue.shard.index: queue for queue in queues}
    return by_shard[next_of(block.shard, list(by_shard))]

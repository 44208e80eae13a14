"""The real Delivery, Backlog, Reader and Round, driven as the client's threads drive them."""

import math

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._recording.pending_block import PendingBlock
from apex_replay._remote.sampling.reader import Reader, Spec
from apex_replay._remote.sampling.rounds import Round
from apex_replay._remote.writing.backlog import Backlog
from apex_replay._remote.writing.calls import Call
from apex_replay._remote.writing.delivery import Delivery
from apex_replay._values.warn_once import never_warn
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.world import Connection, Process

_WAKE_S = 1.0


class SimulatedWriter:
    """An actor, which waits while paced; or a Client, which abandons blocks at a timeout."""

    def __init__(self, world, settings, schema, items, timeout_s, waits_while_paced):
        self.blocks, self.timeouts = [], 0  # each block with its items
        self.is_closing = self.has_close_failed = False
        self._world, self._schema, self._timeout_s = world, schema, timeout_s
        self._waits_while_paced = waits_while_paced
        self._connection = Connection(world, settings, lambda: self._thread.wake())
        self.view = self._connection.view
        self.backlog = Backlog(self.view)
        self._delivery = Delivery(
            self.view, timeout_s, world.rng, starts_anywhere=waits_while_paced
        )
        self._thread, self.user = Process(world, self._drive()), Process(world, self._use(items))

    def close(self):
        """From another thread, at any moment."""
        self.is_closing = True
        self.user.wake()

    def _drive(self):
        """It sleeps for as long as it is told, so a wake-up that Delivery forgets is a hang."""
        while not self._connection.is_closed:
            self._delivery.keeps_ratio = self.backlog.keeps_ratio
            actions = self._delivery.advance(self._world.now)
            for call in actions.calls:
                self._connection.start(call)
            if (progress := self._delivery.progress()) != self.backlog.progress:
                self.backlog.progress = progress
                self.user.wake()
            assert actions.wake_at > self._world.now
            yield actions.wake_at - self._world.now + 1e-9

    def _use(self, items):
        backlog, rng = self.backlog, self._world.rng
        while items and not self.is_closing:
            yield rng.choice([0, 0, 0.02, 0.2])
            yield from self._wait(
                lambda: backlog.has_room() or self.is_closing, self._waits_while_paced
            )
            if backlog.has_room():
                size = min(rng.randint(1, 6), backlog.block_items(len(items)))
                self._submit(items[:size])
                items = items[size:]
        while not (backlog.is_empty() or self.is_closing):
            yield from self._wait(
                lambda: backlog.is_empty() or self.is_closing, self._waits_while_paced
            )
        backlog.keeps_ratio = False
        self._thread.wake()
        yield from self._wait(backlog.is_empty, waits_while_paced=False)
        self._connection.is_closed, self.has_close_failed = True, not backlog.is_empty()

    def _submit(self, items):
        block = PendingBlock(self._schema, Block(len(items), items, b"", ()), np.ones(len(items)))
        self.blocks.append((block, items))
        count, size_bytes = self.backlog.submitted
        self.backlog.submitted = (count + len(items), size_bytes + block.block.size_bytes)
        self._delivery.submit(block)
        self._thread.wake()

    def _wait(self, is_done, waits_while_paced):
        world, view = self._world, self.view
        deadline, sampled = Deadline(self._timeout_s, world.clock), self.backlog.sampled()
        # By the manual, only readers that set the pace let a wait go on past its timeout.
        may_go_on, limit = (
            view.is_queue or (waits_while_paced and view.is_paced),
            world.now + self._timeout_s,
        )
        while not is_done():
            assert world.now < limit + 1e-6, "a wait has outlived its deadline"
            if may_go_on and (view.live() or self.backlog.sampled() > sampled):
                limit = world.now + self._timeout_s
            sampled = self.backlog.extend(deadline, sampled, waits_while_paced)
            try:
                deadline.check(self.backlog.obstacle)
            except (ReplayTimeout, Unavailable):
                self.timeouts += 1
                for block, _ in self.blocks if not self._waits_while_paced else ():
                    block.is_abandoned = not block.is_settled()
                self._thread.wake()
                return
            yield deadline.remaining_s(_WAKE_S) + 1e-9


class SimulatedReader:
    """Draws batches for ever."""

    def __init__(self, world, settings, batch_size):
        self.batches = 0
        self._world, self._spec = world, Spec(batch_size, "batch", True, True)
        self._connection = Connection(world, settings, lambda: self._process.wake())
        self._reader = Reader(self._connection.view, never_warn, world.rng.getrandbits(32))
        self._process = Process(world, self._draw())

    def _draw(self):
        reader, spec, view, has_stats = self._reader, self._spec, self._connection.view, False
        while True:
            while not (shards := view.live()):
                yield math.inf
            round_ = Round(reader, shards, spec, reader.batches(shards, spec, 1, has_stats), True)
            calls = [*map(Call, shards, round_.requests())]
            yield from _make(self._connection, calls)
            if self._world.rng.random() < 0.2:  # as `info` does, which must disturb no claim
                yield from _make(self._connection, [Call(shards[0], pb.DescribeRequest())])
            heads = [call.response for call in calls if not call.error]
            if is_drawn := bool(round_.batches) and round_.was_kept(heads):
                assert sum(len(head.keys) for head in heads) == spec.batch_size
                assert sum(head.stats.size for head in heads) >= view.settings.min_size
                self.batches += 1
            has_stats = not is_drawn
            if not view.is_paced or (has_stats and reader.is_held(shards, spec)):
                yield 0.3 if view.is_paced else 2.0


def clear(world, settings):
    """As `Client.clear`: all shards at once, and again where there was no answer."""

    def steps():
        left = connection.view.shards
        while left:
            while not all(shard.is_up for shard in left):
                yield math.inf
            calls = [Call(shard, pb.ClearRequest()) for shard in left]
            yield from _make(connection, calls)
            left = [call.shard for call in calls if call.error]

    process = Process(world, steps())
    connection = Connection(world, settings, process.wake)


def _make(connection, calls):
    for call in calls:
        connection.start(call)
    while not all(call.is_done() for call in calls):
        yield math.inf

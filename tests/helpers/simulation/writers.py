"""The real Delivery and Backlog, driven as the client's threads drive them."""

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._recording.backlog import Backlog, PendingBlock
from apex_replay._remote.writing.delivery import Delivery
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.world import Connection, Process

_WAKE_S = 1.0


class SimulatedWriter:
    """An actor, which waits while paced; or a Client, which abandons blocks at a timeout."""

    def __init__(self, world, table, schema, items, timeout_s, waits_while_paced):
        self.blocks = []  # each with its items
        self.timeouts = 0
        self.is_closing = self.has_close_failed = False
        self._world = world
        self._schema = schema
        self._timeout_s = timeout_s
        self._waits_while_paced = waits_while_paced
        self._connection = Connection(world, table, lambda: self._thread.wake())
        self.view = self._connection.view
        self.backlog = Backlog(self.view)
        self._delivery = Delivery(
            self.view, timeout_s, world.rng, starts_anywhere=waits_while_paced
        )
        self._thread = Process(world, self._drive())
        self.user = Process(world, self._use(items))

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
        records = np.zeros((len(items), len(self._schema.fields)), np.int64)
        records[:, 0] = items
        block = Block(len(items), records.tobytes())
        self._submit_block(PendingBlock(self._schema, block, np.ones(len(items))), items)

    def _submit_block(self, block, items):
        self.blocks.append((block, items))
        count, size_bytes = self.backlog.submitted
        self.backlog.submitted = (count + block.items, size_bytes + block.block.size_bytes)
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


def clear(world, when_done):
    """As `Client.clear`: all shards at once, and again where there was no answer."""

    def steps():
        yield from connection.call_all(lambda: pb.ClearRequest())
        when_done()

    process = Process(world, steps())
    connection = Connection(world, "replay", process.wake)

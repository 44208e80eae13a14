"""Simulated time, and a network that delays and loses messages."""

import heapq
import itertools
import random

from apex_replay._remote.table_view import ShardView, TableView
from apex_replay._remote.writing.calls import NotSent
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class World:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.shards, self.loss = [], 0.0  # the chance that a request or its reply is lost
        self._events, self._order = [], itertools.count()

    def clock(self):
        return self.now

    def after(self, delay_s, function, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), function, arguments))

    def run_until(self, is_done, limit_s):
        while self._events and self._events[0][0] <= limit_s and not is_done():
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)


class Process:
    """Runs a generator, which yields the most seconds to sleep. `wake` ends a sleep early."""

    def __init__(self, world, steps):
        self._world, self._steps, self._turn, self.is_over = world, steps, 0, False
        self.wake()

    def wake(self):
        self._world.after(0, self._resume, self._turn)

    def _resume(self, turn):
        if turn == self._turn and not self.is_over:
            self._turn += 1
            if (delay_s := next(self._steps, None)) is None:
                self.is_over = True
            elif delay_s < float("inf"):
                self._world.after(delay_s, self._resume, self._turn)


class Connection:
    """Does for one client what a Cluster does: makes calls, and marks shards down and up."""

    def __init__(self, world, settings, on_change):
        self.view = TableView("replay", pb.Sender(id=world.rng.getrandbits(64)))
        self.view.settings = settings
        self.view.shards = [ShardView(shard.index) for shard in world.shards]
        self.is_closed = False
        self._world, self._on_change = world, on_change
        for known in self.view.shards:
            known.is_up, known.stats = True, world.shards[known.index].stats()

    def start(self, call):
        """`call` is completed as a driver must complete it."""
        world, shard = self._world, self._world.shards[call.shard.index]
        if not shard.is_up:
            world.after(shard.latency_s(), self._finish, call, NotSent("refused"))
            return
        if call.shard.stats.instance_id != (run := shard.instance_id):
            call.shard.stats = shard.stats()  # a new connection begins with a Describe
        if world.rng.random() < world.loss:
            world.after(shard.latency_s(), self._finish, call, Unavailable("broken"))
            if world.rng.random() < 0.7:  # it does arrive, maybe long after
                world.after(world.rng.choice([0.001, 0.05, 0.5]), self._arrive, call, run, False)
        else:
            world.after(shard.latency_s(), self._arrive, call, run, True)

    def _arrive(self, call, run, is_answered):
        shard = self._world.shards[call.shard.index]
        try:
            if not shard.is_up or shard.instance_id != run:
                raise Unavailable("killed")
            outcome = shard.answer(call.request, call.blocks)
        except (InvalidInput, Unavailable) as error:
            outcome = error
        if is_answered:
            is_full = getattr(outcome, "full", False)  # which a shard says only after a wait
            self._world.after(shard.latency_s() + 0.2 * is_full, self._finish, call, outcome)

    def _finish(self, call, outcome):
        known = call.shard
        if isinstance(outcome, Exception):
            call.error = outcome
        else:
            call.response, known.stats = outcome, getattr(outcome, "stats", known.stats)
        if isinstance(outcome, Unavailable) and known.is_up:
            known.is_up, known.down_since = False, self._world.now
            self._world.after(self._world.rng.uniform(0.01, 0.3), self._probe, known)
        self._on_change()

    def _probe(self, known):
        if (shard := self._world.shards[known.index]).is_up:
            known.is_up, known.stats = True, shard.stats()
            self._on_change()
        elif not self.is_closed:
            self._world.after(0.5, self._probe, known)

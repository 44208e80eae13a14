"""Simulated time, and a network that delays and loses messages."""

import heapq
import itertools
import math
import random

from apex_replay._remote.writing.calls import Call, NotSent
from apex_replay._table_view import ShardView, TableView
from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.shards = []
        self.loss = 0.0  # the chance that a request or its reply is lost
        self.has_shard_changed = False  # since the run last checked the shards
        self._events = []
        self._order = itertools.count()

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
        self.is_over = False
        self.suspended_until = 0.0
        self._world = world
        self._steps = steps
        self._turn = 0
        self._woken_turn = None
        self.wake()

    def wake(self):
        if self._woken_turn != self._turn and not self.is_over:
            self._woken_turn = self._turn
            self._world.after(0, self._resume, self._turn)

    def _resume(self, turn):
        if turn != self._turn or self.is_over:
            return
        self._turn += 1
        if self._world.now < self.suspended_until:
            delay_s = self.suspended_until - self._world.now + self._world.rng.uniform(0, 0.001)
        else:
            delay_s = next(self._steps, None)
        if delay_s is None:
            self.is_over = True
        elif delay_s < math.inf:
            self._world.after(delay_s, self._resume, self._turn)


class Connection:
    """Does for one client what a Cluster does: makes calls, and marks shards down and up."""

    def __init__(self, world, table, on_change):
        self.view = TableView(table, pb.Sender(id=world.rng.getrandbits(64)))
        self.view.settings = world.shards[0].tables[table].settings
        self.view.shards = [ShardView(shard.index) for shard in world.shards]
        self.is_closed = False
        self._world = world
        self._on_change = on_change
        for known in self.view.shards:
            known.is_up = True
            known.stats = world.shards[known.index].stats(table)

    def start(self, call):
        """`call` is completed as a driver must complete it."""
        world = self._world
        shard = world.shards[call.shard.index]
        if not shard.is_up:
            world.after(shard.latency_s(), self._finish, call, NotSent("refused"))
            return
        if call.shard.stats.instance_id != (run := shard.instance_id):
            call.shard.stats = shard.stats(self.view.table)  # a connection begins with a Describe
        if world.rng.random() < world.loss:
            world.after(shard.latency_s(), self._finish, call, Unavailable("broken"))
            if world.rng.random() < 0.7:  # it does arrive, maybe long after
                delay_s = world.rng.choice([0.001, 0.05, 0.5])
                world.after(delay_s, shard.serve, call, run, lambda _: None)
            return

        def answer(outcome):
            world.after(shard.latency_s(), self._finish, call, outcome)

        world.after(shard.latency_s(), shard.serve, call, run, answer)

    def call_all(self, make_request):
        """Steps of a Process: asks all shards at once, and again where there was no answer."""
        return self.call_each(self.view.shards, lambda _: make_request())

    def call_each(self, left, request_for):
        """As `call_all`, for these shards."""
        while left:
            while not all(shard.is_up for shard in left):
                yield math.inf
            calls = [Call(shard, request_for(shard)) for shard in left]
            for call in calls:
                self.start(call)
            while not all(call.is_done() for call in calls):
                yield math.inf
            left = [call.shard for call in calls if call.error]

    def _finish(self, call, outcome):
        known = call.shard
        if isinstance(outcome, Exception):
            call.error = outcome
        else:
            call.response = outcome
            known.stats = getattr(outcome, "stats", known.stats)
        if isinstance(outcome, Unavailable) and known.is_up:
            known.is_up = False
            known.down_since = self._world.now
            self._world.after(self._world.rng.uniform(0.01, 0.3), self._probe, known)
        self._on_change()

    def _probe(self, known):
        if (shard := self._world.shards[known.index]).is_up:
            known.is_up = True
            known.stats = shard.stats(self.view.table)
            self._on_change()
        elif not self.is_closed:
            self._world.after(0.5, self._probe, known)

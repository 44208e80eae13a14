"""The real Prefetcher, driven as driver.py drives it, and what must hold of every batch."""

import functools
import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._remote.writing.calls import Call
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.updates import Updates
from apex_replay._values.warn_once import never_warn
from apex_replay_core import keys
from apex_replay_core.errors import InvalidInput, Unavailable
from simulation.world import Connection, Process

OWN = Spec(4, "batch", True, True)
_SPECS = [OWN] * 6 + [OWN._replace(batch_size=2), OWN._replace(normalize="none")]
_THREADS = 3
_MOST_AHEAD = 64
_PATIENCE_S = 10.0  # for a call that nothing is in the way of


class Origin(NamedTuple):
    """Where a batch came from."""

    drawn: object  # which keeps its id from being used again
    spec: Spec
    number: int  # of its request, among the learner's


class SimulatedLearner:
    """A Learner; or with `has_threads=False`, a Client, whose callers make their own requests."""

    def __init__(self, world, tables, shares, prefetch, has_threads, owns, specs=_SPECS):
        """`owns(item)` says whether it is this learner that sets an item's priority.

        Its callers ask for any of the `specs`, of which the first is the learner's own.
        """
        self.items = []  # all that it has handed out, in order
        self.seen = Counter()  # what has happened, so that a test can tell what it has covered
        self.errors = []
        self.may_sample = None  # once it is to stop: whether one more batch must come
        self._world = world
        self._shares = shares
        self._prefetch = prefetch
        self._has_threads = has_threads
        self._owns = owns
        self._specs = specs
        self._connections = [Connection(world, table, self._wake) for table in tables]
        views = [connection.view for connection in self._connections]
        seed = world.rng.getrandbits(32)
        self._reader = Reader(views, never_warn, seed, is_mix=len(views) > 1, shares=shares)
        self._prefetcher = Prefetcher(self._reader, specs[0], prefetch)
        self._training_s = world.rng.choice([0.0005, 0.02, 0.1])
        self._origins = {}  # by the id of a Drawn
        self._requests = 0
        self._discarded = 0  # so many requests had begun at the last discard
        self._updated = {}  # by key: the last priority given, and when
        self._priorities = itertools.count(2)
        self._training = set()  # the callers that wait for nothing
        self._callers = [Process(world, self._use(n)) for n in range(world.rng.choice([1, 1, 2]))]
        self.closer = Process(world, self._close())
        self._processes = [*self._callers, self.closer]
        if has_threads:
            self._processes += [Process(world, self._work()) for _ in range(_THREADS)]

    def stop(self, may_sample):
        self.may_sample = may_sample
        self._wake()

    def discard(self):
        """As after a clear or a deletion by another client of the process."""
        self._prefetcher.discard()
        self._discarded = self._requests
        self._wake()

    def suspend(self, duration_s):
        """Once the queue has heard of every batch handed out, or those may go out again."""
        if self._prefetcher.requests or self._prefetcher.wake_at() <= self._world.now:
            if not self.closer.is_over:
                self._world.after(0.02, self.suspend, duration_s)
            return
        for process in self._processes:
            process.suspended_until = self._world.now + duration_s

    def _wake(self):
        for process in self._processes:
            if process not in self._training:
                process.wake()

    def _wait(self, is_done, timeout_s):
        end = self._world.now + timeout_s
        while not (done := is_done()) and self._world.now < end:
            yield end - self._world.now + 1e-9
        return done

    # The user's threads.

    def _use(self, caller):
        rng = self._world.rng
        for turn in itertools.count():
            if self.may_sample is not None:
                return
            # The shortest timeout is a Ctrl-C.
            spec = rng.choice(self._specs)
            drawn = yield from self._sample(caller, spec, rng.choice([0.004, 1, 1]))
            if drawn and self._has_threads and not self._reader.is_queue:
                self._update(drawn)
                if rng.random() < 0.05:
                    yield from self._flush(3.0)
            if rng.random() < 0.05 and not self._reader.is_paced:
                self.discard()
            is_resting = len(self.items) > 80 and not self._reader.is_paced
            pause_s = 1.0 if is_resting or turn == 15 else self._training_s
            self._training.add(self._callers[caller])
            yield from self._wait(lambda: False, pause_s)
            self._training.discard(self._callers[caller])

    def _close(self):
        world = self._world
        while not all(caller.is_over for caller in self._callers):
            yield 0.1 if self.may_sample is not None else math.inf
        if self.may_sample:
            drawn = yield from self._sample(0, self._specs[0], _PATIENCE_S)
            assert drawn, "a learner hangs"
            if self._has_threads:
                yield from self._wait(lambda: False, 0.1)  # so that no request for batches is due
                self._update(drawn)
        if all(shard.is_up for shard in world.shards):  # updates go by themselves, with no flush
            is_done = self._prefetcher.updates.is_empty
            assert (yield from self._wait(is_done, _PATIENCE_S)), "an update hangs"
        yield from self._flush(1.0)
        self._prefetcher.finish()
        while self._prefetcher.requests:
            yield math.inf
        if self._reader.is_queue or self._reader.holds_uses:
            connection = self._connections[0]
            giving_back = functools.partial(self._reader.giving_back, connection.view)
            shards = connection.view.shards[:1] if self._reader.is_queue else connection.view.live()
            yield from connection.call_each(shards, giving_back)
        for connection in self._connections:
            connection.is_closed = True

    def _sample(self, caller, spec, timeout_s):
        world = self._world
        prefetcher = self._prefetcher
        end = world.now + timeout_s
        is_on_demand = self._prefetch == 0 or spec != self._specs[0]
        updated = dict(self._updated) if is_on_demand else {}
        drawn = prefetcher.take(spec, world.now)
        while not (drawn := drawn or prefetcher.wait_for(caller, spec, world.now)):
            if world.now >= end:
                self.seen["gave up"] += 1
                break
            if self._has_threads:
                self._wake_threads()
                yield end - world.now + 1e-9
            elif request := prefetcher.begin_request(world.now, caller):
                yield from self._make(request, end)
            else:
                yield max(min(prefetcher.wake_at(caller), end) - world.now, 0) + 1e-9
        prefetcher.stop_waiting(caller)
        self._wake()
        if drawn:
            self._check_handed_out(drawn, spec, updated)
        return drawn

    def _update(self, drawn):
        priority = float(next(self._priorities))
        tables = np.zeros(len(drawn.key), int) if drawn.table is None else drawn.table
        is_own = np.array([self._owns(item) for item in _items_of(drawn)])
        for table in sorted(set(tables[is_own].tolist())):
            own = drawn.key[is_own & (tables == table)]
            self._put_update(Updates(own, np.full(len(own), priority)), table)
            self._updated |= dict.fromkeys(own.tolist(), (priority, self._world.now))
        self._wake_threads()

    def _put_update(self, updates, table):
        self._prefetcher.updates.put(updates, table, self._world.now)

    def _flush(self, timeout_s):
        updates = self._prefetcher.updates
        updated = dict(self._updated)
        updates.hurry()
        self._wake_threads()
        if not (yield from self._wait(updates.is_empty, timeout_s)):
            for shard in updates.absent_shards():
                updates.give_up_on(shard)
                self.seen["dropped updates"] += 1
            return
        for view in self._reader.views:
            for shard in self._world.shards:
                self._check_flushed(shard, view.table, updated)

    # The background threads.

    def _wake_threads(self):
        for thread in self._processes[-_THREADS:]:
            thread.wake()

    def _work(self):
        """It sleeps for as long as it is told, so a wake-up that is forgotten is a hang."""
        world = self._world
        prefetcher = self._prefetcher
        while not self.closer.is_over:
            if world.now < (wake_at := prefetcher.wake_at()):
                yield wake_at - world.now + 1e-9
            elif request := prefetcher.begin_request(world.now):
                yield from self._make(request, math.inf)

    def _make(self, request, end):
        """At the time `end`, it leaves the request to its fate."""
        world = self._world
        prefetcher = self._prefetcher
        self._check_bounds()
        if not request.shards:
            yield from self._wait(self._reader.live, min(1.0, end - world.now))
            prefetcher.note_batches(request, [], world.now)
            return
        number = self._requests = self._requests + 1
        heard_masses = [shard.stats.mass for shard in request.shards]
        round_, messages = request.plan(self._reader)
        calls = [*map(Call, request.shards, messages)]
        for call in calls:
            next(c for c in self._connections if call.shard in c.view.shards).start(call)
        self._wake_threads()
        if not (yield from self._wait(lambda: all(map(Call.is_done, calls)), end - world.now)):
            return
        assert all(isinstance(call.error, Unavailable | None) for call in calls), calls
        answers = [call.response for call in calls if not call.error]
        heads = [answer.head for answer in answers]
        for call in calls:
            if not call.error:
                round_.note_head(call.shard, call.response.head)
        was_kept = round_.was_kept(heads)
        unanswered = [call.shard for call in calls if call.error]
        prefetcher.note_heads(request, unanswered, was_kept, world.now)
        self._wake()
        batches = []
        if was_kept and request.batches:
            yield from self._wait(lambda: False, world.rng.uniform(0, 0.003))  # it decodes
            try:
                batches = round_.assemble(heads, [answer.blocks for answer in answers])
            except InvalidInput as error:
                self.errors.append(error)
                prefetcher.note_failure(request)
                self._wake()
                return
        for drawn in batches:
            self._origins[id(drawn)] = Origin(drawn, request.spec, number)
            self._check_drawn(drawn, request.spec, calls, heard_masses)
        prefetcher.note_batches(request, batches, world.now)
        self._wake()

    # What must hold.

    def _check_bounds(self):
        prefetcher = self._prefetcher
        unanswered = [each for each in prefetcher.requests if not each.is_answered]
        assert sum(bool(each.updates) for each in unanswered) <= 1, "two requests have updates"
        self.seen["overlaps"] += len(unanswered) > 1
        ahead = prefetcher._ahead
        held = len(ahead.ready) + sum(r.batches for r in prefetcher.requests if r.demand is ahead)
        most = _MOST_AHEAD if self._prefetch is None else self._prefetch
        assert held <= (most and max(most, len(self._callers))), "too many batches are drawn ahead"

    def _check_drawn(self, drawn, spec, calls, heard_masses):
        assert len(drawn.key) == spec.batch_size
        shards = self._world.shards
        found = [shards[key % keys.STEP - 1].items[key] for key in drawn.key.tolist()]
        assert found == _items_of(drawn), "an item has another's key"
        if not self._reader.is_queue:
            self._check_chances(drawn, spec, calls, heard_masses)

    def _check_chances(self, drawn, spec, calls, heard_masses):
        """Its probabilities are those that its rows had, by the shards' own priorities."""
        sizes = sum(call.response.stats.size for call in calls)
        assert sizes >= self._reader.views[0].settings.min_size, "drawn before min_size"
        if len(calls) == 1:
            heard_masses = [1.0]
        # With shares, each table is a memory of its own.
        memories = [call.request.table if self._shares else "" for call in calls]
        expected = np.zeros(spec.batch_size)
        for call, mass, memory in zip(calls, heard_masses, memories, strict=True):
            together = [i for i, other in enumerate(memories) if other == memory]
            fraction = mass / sum(heard_masses[i] for i in together)
            truth = call.response.priorities
            rows = [row for row, key in enumerate(drawn.key.tolist()) if key in truth]
            if not self._shares:
                assert abs(len(rows) - fraction * spec.batch_size) < 1, "a shard has a wrong part"
            for row in rows:
                expected[row] = fraction * truth[drawn.key[row]] / sum(truth.values())
        assert np.allclose(drawn.probability, expected, rtol=1e-9, atol=0), "wrong probabilities"
        if not self._shares:
            least = expected.min() if spec.normalize == "batch" else 1 / sizes
            assert np.allclose(drawn.relative_probability, expected / least), "wrong weights"

    def _check_handed_out(self, drawn, spec, updated):
        origin = self._origins.pop(id(drawn))
        assert origin.spec == spec, "a batch of another kind"
        assert origin.number > self._discarded, "a batch from before a discard"
        self.items += _items_of(drawn)
        self.seen["batches"] += 1
        priorities = dict(zip(drawn.key.tolist(), drawn.priority.tolist(), strict=True))
        self._check_updated(priorities, updated)

    def _check_flushed(self, shard, table, updated):
        self._check_updated(shard.priorities(table), updated)

    def _check_updated(self, priorities, updated, finding="an update is lost"):
        """A kill may take the last updates, and a flush that times out drops some and says so."""
        for key, priority in priorities.items():
            if key in updated and not self._prefetcher.updates.dropped:
                given, given_at = updated[key]
                if self._world.shards[key % keys.STEP - 1].started_at < given_at:
                    assert priority >= given, finding


def _items_of(drawn):
    return next(iter(drawn.data.values())).tolist()

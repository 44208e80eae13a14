"""The real shard, with a runner for its operations in simulated time, and a record of its items.

An item is one number, which no other item has. In some runs it has a second, its stamp.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from apex_replay_core.codec import blocks
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.shard import draws, inserts, reconfiguring, removals, writes
from apex_replay_server.shard.operation import Clock, OnDisk, Stalled, Wait
from apex_replay_server.shard.saves import TableSaves
from apex_replay_server.storage import directory
from apex_replay_server.storage.disk_work import attempt
from apex_replay_server.storage.restore import ShardFolder
from apex_replay_server.table.store.located import Scratch, blocks_of
from apex_replay_server.table.whole_windows import StartsWholeEpisode
from simulated_disk import Disk

_WALL_S = 1.8e9  # the Unix time at which a simulation starts
_LEASE_STEP_S = 0.5
_STALL_S = 2.0  # a disk call that takes this long has stalled
_SCRATCH = Scratch()


class SampleOutcome(NamedTuple):
    """A Sample's answer, with the truth to check it by."""

    head: pb.SampleResponse
    blocks: list
    priorities: dict  # of all of the table's items on this shard at the draw, by key

    @property
    def stats(self):
        return self.head.stats

    @property
    def writer_yields(self):
        return self.head.writer_yields


class SimulatedShard:
    def __init__(self, world, index, count, tables, has_data_dir):
        """`tables` has a TablePlan for each name."""
        self.index = index
        self.tables = tables
        self.is_dead = False
        self.slowness = 1
        self.items = {}  # every item that was ever stored here, by its key
        self.stored = []  # those since the shard last lost its data, in order
        self.started_at = 0.0
        self.disk = Disk() if has_data_dir else None
        self.disk_stalled_until = 0.0
        self._world = world
        self._count = count
        self.start()

    def start(self):
        world = self._world
        plan = ShardPlan(
            self.tables,
            self.index,
            self._count,
            seed=world.rng.getrandbits(32),
            data_dir=self.disk and Path("/data"),
        )
        folder = None
        if self.disk:
            directory.prepare(self.disk.folder(), [self.index], self._count, False)
            own = self.disk.folder().child(directory.shard_name(self.index, self._count))
            folder = ShardFolder(own, self.index, self.disk.boot_id)
        else:
            self.stored = []
        self.is_up = True
        self.started_at = world.now
        self.instance_id = world.rng.getrandbits(63) + 1
        clock = Clock(world.clock, lambda: _WALL_S + world.now)
        self._shard = reconfiguring.start(
            plan, contextlib.ExitStack(), clock, instance_id=self.instance_id, folder=folder
        )
        self._runner = Runner(world, self)
        self._unanswered = {}
        self._seen_keys = dict.fromkeys(self.tables, 0)  # each table's next_key when last looked at
        self._priorities = {}  # by key, as last seen
        self.note_change()
        self._runner.after(_LEASE_STEP_S, self._lapse_leases)
        for served in self._shard.tables.values():
            if served.disk.journal:
                for save in TableSaves(served.disk, served.disk.journal).repeated:
                    self._save_later(save)

    def kill(self):
        self.is_up = False
        self._runner.is_killed = True
        self.disk = self.disk and self.disk.killed()
        for answer in self._unanswered:
            answer(Unavailable("killed"))
        self._unanswered = {}

    def latency_s(self):
        return self._world.rng.uniform(0.001, 0.01) * self.slowness

    def stats(self, table="replay"):
        return self._shard.table(table).stats()

    def schema(self, table="replay"):
        return self._shard.table(table).table.schema

    def priorities(self, table):
        """Of the live items, by key."""
        found = self._shard.table(table).table.scan(0, 1000)
        return dict(zip(found.keys.tolist(), found.priorities.tolist(), strict=True))

    def stamps(self):
        """Of the live items, by key."""
        table = self._shard.table("replay").table
        if not len((found := table.scan(0, 1000)).keys):
            return {}
        return dict(zip(found.keys.tolist(), _numbers_of(table, found)[:, 1].tolist(), strict=True))

    def whole_episodes(self):
        """The items of each one that an Episode could draw."""
        parts = self._shard.table("replay").table._parts
        episodes, numbers = parts.store.episodes, parts.index.live_among(parts.index.span)
        if not len(numbers):
            return []
        firsts = numbers[StartsWholeEpisode(episodes, 1000).passes(numbers)]
        keys = [parts.index.numbering.keys(episodes.steps_of(first)) for first in firsts[:, None]]
        return [[self.items[key] for key in sorted(own.tolist())] for own in keys]

    def serve(self, call, instance_id, answer):
        """Calls `answer`, sooner or later, with the response or the error."""
        if not self.is_up or instance_id != self.instance_id:
            answer(Unavailable("killed"))
            return

        def end(outcome):
            del self._unanswered[answer]
            answer(outcome)

        self._unanswered[answer] = None
        self._runner.run(self._operation(call.request, call.blocks), end)

    def note_change(self):
        """Records any new items, before a draw can take them out of a queue."""
        self._world.has_shard_changed = True
        for name, served in self._shard.tables.items():
            table = served.table
            if table.next_key != self._seen_keys[name] and table.schema:
                found = table.scan(self._seen_keys[name], 1000)
                self._seen_keys[name] = table.next_key
                items = _numbers_of(table, found)[:, 0].tolist()
                for key, item in zip(found.keys.tolist(), items, strict=True):
                    if key not in self.items:
                        self.stored.append(item)
                    assert self.items.setdefault(key, item) == item, "a key is used twice"

    def _operation(self, request, payload):
        shard = self._shard
        match request:
            case pb.InsertRequest():
                if self._world.rng.random() < self._world.loss / 2:  # as under a flood of inserts
                    return pb.InsertResponse(busy=True, stats=self.stats(request.table))
                return (yield from inserts.insert(shard, inserts.Insert(request, payload)))
            case pb.SampleRequest():
                answer = yield from draws.sample(shard, request)
                priorities = {}
                if answer.parts or request.HasField("updates"):
                    priorities = self.priorities(request.table)
                    self._check_priorities(priorities)
                return SampleOutcome(answer.head(), _blocks_of(answer.parts), priorities)
            case pb.WriteRequest():
                return (yield from writes.write(shard, writes.IncomingWrite(request, payload)))
            case pb.DescribeRequest():
                return shard.describe(request)
            case pb.RegisterRequest():
                return inserts.register(shard, request)
            case pb.ClearRequest():
                return (yield from removals.clear(shard, request))

    def _check_priorities(self, priorities):
        """Each item has one learner, whose updates only ever raise its priority."""
        for key, priority in priorities.items():
            assert priority >= self._priorities.get(key, 0), "updates were applied out of order"
        self._priorities |= priorities

    def _lapse_leases(self):
        self._shard.lapse_leases(_LEASE_STEP_S)
        self._runner.after(_LEASE_STEP_S, self._lapse_leases)

    def _save_later(self, save):
        self._runner.after(
            save.every_s, self._runner.run, save.run(), lambda _: self._save_later(save)
        )


def _numbers_of(table, found):
    """A row for each item, with a column for each field."""
    plain = blocks.to_plain(table.schema, _blocks_of([found]), len(found.keys))
    return np.frombuffer(plain.records, np.int64).reshape(-1, len(table.schema.fields))


def _blocks_of(parts):
    found = []
    starts = itertools.accumulate((len(part.keys) for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        for block in blocks_of(part.groups(start), _SCRATCH):
            found.append(block._replace(records=bytes(block.records)))
    return found


class Runner:
    """Carries out the effects of one process's operations, as rpc/ does on an event loop."""

    def __init__(self, world, shard):
        self.is_killed = False
        self._world = world
        self._shard = shard
        self._lanes = defaultdict(deque)  # the first job of each is under way

    def after(self, delay_s, function, *arguments):
        self._world.after(delay_s, lambda: self.is_killed or function(*arguments))

    def run(self, operation, end, result=None, error=None):
        """Resumes the operation, and calls `end` with its result or its ReplayError."""
        try:
            effect = operation.throw(error) if error else operation.send(result)
        except StopIteration as stop:
            self._shard.note_change()
            end(stop.value)
            return
        except ReplayError as refusal:
            end(refusal)
            return
        self._shard.note_change()

        def resume(result=None, error=None):
            self.run(operation, end, result, error)

        if isinstance(effect, Wait):
            self._wait(effect, resume)
        elif not isinstance(effect, OnDisk):
            self.after(0, resume)
        elif effect.is_awaited:
            self._line_up(_Job(effect, resume))
        else:
            self._line_up(_Job(effect, None))
            resume()

    def _wait(self, wait, resume):
        def look(is_late=False):
            if wake in wait.signal.listeners and (is_late or wait.is_done()):
                wait.signal.listeners.discard(wake)
                resume(wait.is_done())

        # A set of listeners has no fixed order, so each wakes after a delay of its own.
        delay_s = self._world.rng.uniform(0, 1e-4)

        def wake():
            self.after(delay_s, look)

        wait.signal.listeners.add(wake)
        wake()
        self.after(max(wait.timeout_s, 0), look, True)

    def _line_up(self, job):
        effect = job.effect
        if effect.lane in effect.disk.stalled_lanes and effect.gives_up != "never":
            job.end(None, Stalled())
            return
        lane = self._lanes[effect.disk, effect.lane]
        lane.append(job)
        if len(lane) == 1:
            self._advance(lane)

    def _advance(self, lane, result=None, error=None):
        """Runs the lane's first job up to its next disk call, or to its end."""
        job = lane[0]
        work = job.effect.work
        try:
            call = work.throw(error) if error else work.send(result)
        except StopIteration as stop:
            outcome = (stop.value, None)
        except (ReplayError, OSError) as failure:
            outcome = (None, failure)
        else:
            self._shard.note_change()
            delay_s = max(self._shard.disk_stalled_until - self._world.now, 0) + 2e-4
            if delay_s > _STALL_S:
                self.after(_STALL_S, self._note_stall, lane)
            self.after(delay_s, self._make_call, lane, call)
            return
        self._shard.note_change()
        lane.popleft()
        has_next = bool(lane)
        job.end(*outcome)
        if has_next:
            self._advance(lane)

    def _make_call(self, lane, call):
        effect = lane[0].effect
        if effect.lane in effect.disk.stalled_lanes:
            effect.disk.note_stall(effect.lane, False)
        self._advance(lane, *attempt(call))

    def _note_stall(self, lane):
        first, *waiting = lane
        first.effect.disk.note_stall(first.effect.lane, True)
        leaving = [job for job in waiting if job.effect.gives_up != "never"]
        for job in leaving:
            lane.remove(job)
        if first.effect.gives_up == "always":
            leaving.append(first)
        for job in leaving:
            job.end(None, Stalled())


class _Job:
    def __init__(self, effect, resume):
        self.effect = effect
        self._resume = resume

    def end(self, result, error):
        """Only the first call counts, as work goes on after its operation has given up on it."""
        resume = self._resume
        self._resume = None
        if resume:
            resume(result, error)

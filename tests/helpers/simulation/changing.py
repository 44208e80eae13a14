"""Runs that change what is stored: learners write to items, or writers end episodes late."""

import numpy as np

from apex_replay._recording.backlog import PendingBlock
from apex_replay._remote.writing.calls import Call
from apex_replay._sampling.writes import Write
from apex_replay_core import end_marks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import ARRAY, Nest, dict_nest
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from simulation.learners import SimulatedLearner
from simulation.run import FAULTS, OLD, Run
from simulation.writers import SimulatedWriter

_NUMBER = Nest(ARRAY, dtype="int64")
_STAMPED = Schema(dict_nest({"old": _NUMBER, "stamp": _NUMBER}))
_STAMP_FIELD = 1
_STEPS = Schema(OLD.nest, has_episodes=True)
_FAULTS = [fault for fault in FAULTS if fault not in ("clear", "suspended learner")]


def _some_faults(seed):
    return np.random.default_rng(seed).choice(_FAULTS, 2).tolist()


class WritingLearner(SimulatedLearner):
    """Before each update, it writes that priority to the items' field `stamp`."""

    def _put_update(self, updates, table):
        columns = {_STAMP_FIELD: updates.td_errors.astype(np.int64)}
        parts = Write(_STAMPED, updates.keys, columns, frozenset()).parts()
        self._prefetcher.updates.put_write(parts, table, self._world.now)
        super()._put_update(updates, table)

    def _make(self, request, end):
        """As RemoteFeed: the request's writes go first, and if any fails, so does the request."""
        prefetcher = self._prefetcher
        if request.updates and not (yield from self._write(request.sequence)):
            self.seen["writes sent again"] += 1
            prefetcher.note_heads(request, request.shards, False, self._world.now)
            prefetcher.note_batches(request, [], self._world.now)
            self._wake()
        else:
            yield from super()._make(request, end)

    def _write(self, sequence):
        reader = pb.Reader(id=self._reader.progress.id, sequence=sequence)
        have_answered = True
        for shard, writes in list(self._prefetcher.updates.write_calls.items()):
            for write in writes:
                write.pack(values := np.empty(write.size_bytes, np.uint8))
                call = Call(shard, write.request("replay", reader), values)
                self._connections[0].start(call)
                yield from self._wait(call.is_done, 1000)
                assert isinstance(call.error, Unavailable | None), call.error
                if call.error:
                    have_answered = False
                    break
                write.is_answered = True
                self.seen["writes"] += 1
        return have_answered

    def _check_handed_out(self, drawn, spec, updated):
        super()._check_handed_out(drawn, spec, updated)
        stamps = dict(zip(drawn.key.tolist(), drawn.data["stamp"].tolist(), strict=True))
        self._check_updated(stamps, updated, "a write is lost")

    def _check_flushed(self, shard, table, updated):
        super()._check_flushed(shard, table, updated)
        self._check_updated(shard.stamps(), updated, "a write is lost")


class WritingRun(Run):
    def __init__(self, seed, kind=None, faults=None):
        self._stamps = {}  # by a shard's instance_id, as last seen
        super().__init__(seed, kind or ["plain", "ratio"][seed % 2], faults or _some_faults(seed))

    def _settings(self):
        settings = super()._settings()
        settings.writable.append("stamp")
        return settings

    def _schema(self, _):
        return _STAMPED

    def _learner(self, number, count):
        prefetch = self.rng.choice([None, 0, 1, 4])
        return WritingLearner(
            self.world, self.tables, None, prefetch, True, owns=lambda item: item % count == number
        )

    def _check_shards(self):
        super()._check_shards()
        for shard in self.world.shards:
            stamps, earlier = shard.stamps(), self._stamps.get(shard.instance_id, {})
            assert all(stamps[key] >= earlier.get(key, 0) for key in stamps), "writes out of order"
            self._stamps[shard.instance_id] = stamps
            if not shard.started_at:  # a kill may take an item's write, and leave its priority
                for key, priority in shard.priorities("replay").items():
                    assert priority <= max(stamps[key], 1), "an update overtook a write"


class EpisodeWriter(SimulatedWriter):
    """Its items are steps. It ends an episode only after it has submitted the last of them."""

    def __init__(self, *arguments, **keywords):
        self.ended = []  # each episode's items
        self._open = []
        super().__init__(*arguments, **keywords)

    def _submit(self, items):
        name = (self._open or items)[0] + 1
        shard = name % len(self.view.shards)
        runs = np.array([name, len(self._open), len(items), 0]).tobytes()
        block = Block(len(items), np.array(items, np.int64).tobytes(), runs=runs)
        self._submit_block(PendingBlock(_STEPS, block, np.ones(len(items)), shard=shard), items)
        self._open += items
        if self._world.rng.random() < 0.6:
            marks = end_marks.block_of([(name, len(self._open))])
            pending = PendingBlock(_STEPS, marks, np.zeros(0), shard=shard, skips_ratio=True)
            self._submit_block(pending, [])
            self.ended.append(self._open)
            self._open = []


class EpisodeRun(Run):
    def __init__(self, seed, kind=None, faults=None):
        super().__init__(seed, kind or ["plain", "ratio"][seed % 2], faults or _some_faults(seed))

    def finish(self):
        super().finish()
        shards = self.world.shards
        whole = [episode for shard in shards for episode in shard.whole_episodes()]
        self.whole_episodes = len(whole)
        ended = [episode for writer in self.writers for episode in writer.ended]
        assert all(episode in ended for episode in whole), "part of an episode passes for whole"
        # A shard's fault may move an episode's later steps, or its end, to another shard.
        may_move = len(shards) > 1 and self.faults - {"slow shard", "close"}
        may_forget = "restarts" in self.faults and not self.has_data_dir
        if not (may_move or may_forget or any(w.has_close_failed for w in self.writers)):
            assert sorted(whole) == sorted(ended), "an episode's end is lost"
        return self

    def _writer(self, number):
        items = list(range(100 * number, 100 * number + self.rng.randint(8, 30)))
        timeout_s = self.rng.choice([3.0, 30.0])
        return EpisodeWriter(self.world, "replay", _STEPS, items, timeout_s, waits_while_paced=True)

"""A crashed run of a table whose items change: they are written, used, evicted and ended late.

The run keeps every state that the table has been in. After a kill, which items are there, their
uses and their ends must be those of the last answered call, or later ones. All else, and everything
after a loss of power, must be from the start of the last whole save or later. An item's writable
fields must all be from one state.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

import apex_replay as ar
from apex_replay._values.nests import flatten_rows
from apex_replay_core import end_marks
from apex_replay_core.codec import blocks
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws, inserts
from apex_replay_server.storage.disk_work import run_now
from apex_replay_server.table.changes import USES
from crashing import Crashes
from stored_shard import SCRATCH, runs_of

WRITABLE = ["large", "small", "text"]
_LARGE_BYTES = 130  # enough to be kept as a frame
_ROW = {"id": [0], "large": np.zeros((1, _LARGE_BYTES), np.uint8), "small": [0], "text": [b""]}
SCHEMA = Schema(flatten_rows(_ROW, (), None)[0])
STEP_SCHEMA = Schema(SCHEMA.nest, has_episodes=True)
_ID, _LARGE, _SMALL, _TEXT = range(4)


class Item(NamedTuple):
    key: int
    priority: float
    versions: tuple  # of the value of each writable field
    uses: int
    has_ended: bool


def values_of(field, versions):
    """A field's values, from which `versions_in` can tell these numbers."""
    if field == _SMALL:
        return np.array(versions, np.int64)
    if field == _LARGE:
        return np.array(versions, np.uint16)[:, None].repeat(_LARGE_BYTES // 2, 1).view(np.uint8)
    return np.array([b"%d " % each * (1 + each % 7) for each in versions], object)


def versions_in(field, column):
    if field == _TEXT:
        versions = [int(cell.split()[0]) for cell in column]
    else:
        versions = column.view(np.int64 if field == _SMALL else np.uint16)[:, 0].tolist()
    assert field == _SMALL or (values_of(field, versions) == column).all()
    return versions


def insert_request(ids, labels=None):
    """Each item's priority is its id, and its writable fields have the version 0."""
    columns = [np.array(ids), *(values_of(field, [0] * len(ids)) for field in range(1, 4))]
    columns[:_TEXT] = [each.reshape(len(ids), -1).view(np.uint8) for each in columns[:_TEXT]]
    block = blocks.plain_block(SCHEMA, columns, len(ids))
    return pb.InsertRequest(
        writer_id=1,
        sequence=ids[0],
        schema_id=(STEP_SCHEMA if labels else SCHEMA).id,
        blocks=[block._replace(runs=runs_of(labels) if labels else b"").to_proto()],
        priorities=np.array(ids, np.float64).tobytes(),
    )


def insert(shard, request):
    shard.table.register(STEP_SCHEMA if request.schema_id == STEP_SCHEMA.id else SCHEMA)
    return run_now(inserts.answer(shard.served, inserts.Insert(request)))


def write(shard, item_keys, fields, version):
    new = {field: values_of(field, [version] * len(item_keys)) for field in fields}
    shard.table.write(np.array(item_keys, np.int64), new)


def state_of(table):
    """By id."""
    parts = table._parts
    state = {}
    from_key = 0
    while count := len((found := table.scan(from_key, 1000)).keys):
        from_key = found.keys.item(-1) + 1
        columns = blocks.decoded_columns(SCHEMA, found.items.read().blocks(SCRATCH), count)
        versions = zip(*(versions_in(field, columns[field]) for field in range(1, 4)), strict=True)
        uses = ends = np.zeros(count, int)
        if USES in parts.columns:
            uses = parts.columns[USES].get(parts.index.live_slots(found.keys)[0])
        if table.schema.has_episodes:
            ends = parts.store.episodes.ends(parts.index.numbers_of(found.keys))
        rest = (found.keys.tolist(), found.priorities.tolist(), versions, uses.tolist(), ends)
        ids = columns[_ID].view(np.int64)[:, 0].tolist()
        state |= dict(zip(ids, map(Item, *rest), strict=True))
    return state


class ChangingRun(Crashes):
    def __init__(self, seed, options, has_steps=False, share=1):
        self.share = share
        self.has_steps = has_steps
        self.versions = itertools.count(1)
        self.streams = [(name, 0) for name in range(2)]  # the episode's name, and its next position
        self.reader = pb.Reader(id=1, holds_uses=True)
        super().__init__(seed, {"writable": WRITABLE} | options)
        self._start_over()

    def _start_over(self):
        self.states = [state_of(self.shard.table)]
        self.answered = 0  # the index of the state after the last call that had to be logged
        self.saved = 0  # and of the one at the start of the last whole save
        self.reader = pb.Reader(id=self.reader.id + 1, holds_uses=True)

    def check(self, is_answered=False):
        self.states.append(state := state_of(self.shard.table))
        self.counts["ended"] += any(item.has_ended for item in state.values())
        self.counts["used"] += any(item.uses for item in state.values())
        self._check_restarts()
        if is_answered:
            self.answered = len(self.states) - 1
            self._check_restarts()

    def _check_restarts(self):
        for killed, unpowered in self.restarts():
            self._check_shard(killed, max(self.answered, self.saved))
            self._check_shard(unpowered, self.saved)

    def _check_shard(self, shard, logged):
        found = state_of(shard.table)
        since_log = self.states[logged:]
        assert set.intersection(*map(set, since_log)) <= found.keys()
        for each, item in found.items():
            was = [state[each] for state in since_log if each in state]
            assert (item.uses, item.has_ended) in {(w.uses, w.has_ended) for w in was}, each
            was = [state[each] for state in self.states[self.saved :] if each in state]
            assert item.versions in {w.versions for w in was}, each
            assert item.priority in {w.priority for w in was}, each
        stats = shard.table.stats()
        assert stats.size == stats.inserted - stats.trimmed - stats.deleted - stats.used_up

    def some_keys(self, chance):
        return [item.key for item in self.states[-1].values() if self.rng.random() < chance]

    def change(self):
        changes = [self.insert, self.write, self.update, self.draw, self.delete, self.end]
        weights = [8, 8, 2, 6 * ("max_uses" in self.options), 1, 3 * self.has_steps]
        is_answered = False
        with contextlib.suppress(ar.Unavailable) if self.disk.is_full else contextlib.nullcontext():
            is_answered = self.rng.choices([*changes, self.clear], [*weights, 0.2])[0]()
        self.check(is_answered and not self.disk.is_full)

    def insert(self):
        ids = [next(self.ids) for _ in range(self.rng.randint(1, 5))]
        labels = None
        if self.has_steps:
            stream = self.rng.randrange(2)
            name, position = self.streams[stream]
            labels = [(name, position + row, False) for row in range(len(ids))]
            self.streams[stream] = name, position + len(ids)
        # Between the record of the items and that of the victims, the table has all of them.
        arrived = {each: Item(0, each, (0, 0, 0), 0, False) for each in ids}
        self.states.append(self.states[-1] | arrived)
        assert bool(insert(self.shard, insert_request(ids, labels)).unwritten) == self.disk.is_full
        return True

    def write(self):
        fields = self.rng.sample([_LARGE, _SMALL, _TEXT], self.rng.randint(1, 3))
        write(self.shard, self.some_keys(self.rng.choice([0.2, 0.9])), fields, next(self.versions))

    def update(self):
        some = np.array(self.some_keys(0.4), np.int64)
        priorities = np.array([float(self.rng.randint(1, 99)) for _ in some])
        draws.set_priorities(self.shard.served, some, priorities)

    def _draw_request(self):
        reader = None
        if self.rng.random() < 0.5:  # it has handed out some of its lease, and gives back the rest
            reader = self.reader
            reader.used = reader.kept = self.rng.randint(reader.used, reader.kept)
        return pb.SampleRequest(counts=[3], reader=reader)

    def _note_drawn(self, request, answer):
        if request.HasField("reader") and answer.response.drawn:
            self.reader.kept += 3

    def draw(self):
        request = self._draw_request()
        self._note_drawn(request, self.shard.sample(request))
        return True

    def delete(self):
        return bool(self.shard.delete(self.some_keys(0.4)))

    def end(self):
        stream = self.rng.randrange(2)
        name, position = self.streams[stream]
        self.streams[stream] = name + 2, 0
        request = pb.InsertRequest(blocks=[end_marks.block_of([(name, position)]).to_proto()])
        response = run_now(inserts.answer(self.shard.served, inserts.Insert(request)))
        assert not response.refusal
        return not response.unwritten

    def clear(self):
        self.shard.clear()
        return True

    def save(self):
        at_start = len(self.states) - 1

        def meanwhile(is_exclusive):
            self.check()
            if self.rng.random() > 0.2:
                return
            if not is_exclusive and self.rng.random() < 0.6:
                self.change()
                return
            # Neither of these waits for the log's lane before it changes the table.
            if "max_uses" in self.options and self.rng.random() < 0.7:
                request = self._draw_request()
                self._note_drawn(request, run_now(draws.draw_and_load(self.shard.served, request)))
            else:
                self.write()
            self.check()

        is_full = self.disk.is_full
        with contextlib.suppress(OSError) if is_full else contextlib.nullcontext():
            self.shard.save(meanwhile)
        self.check()
        if not is_full:
            self.saved = at_start
            self.check()
        self.counts["compacted"] += self.shard.journal._log.compacted is not None
        self.counts["cleaned"] += self.shard.journal._log.head.columns.first > 0

    def crash(self):
        """Goes on from what a crash has left, once that is saved."""
        is_kill = self.rng.random() < 0.5
        self.start(self.disk.killed() if is_kill else self.disk.unpowered(self.rng))
        self.check()
        self.shard.save()
        self.check()
        self._start_over()
        self.streams = [(name + 2, 0) for name, _ in self.streams]

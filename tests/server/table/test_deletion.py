"""Deletions and compactions in one shard's table, against plain lists, under every sampler."""

import itertools

import numpy as np
import pytest

from apex_replay_core import keys, windows
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import saving
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.store import compaction
from apex_replay_server.table.store import segments as store
from stored_shard import runs_of
from table_driver import Driver, columns_of, stored_blocks

pytestmark = pytest.mark.core

SHAPES = [(0, 2), (2, 1)]


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(compaction, "SLICE_BLOCKS", 2)


class Steps:
    """Three interleaved streams of episodes, and the table that they go to."""

    def __init__(self, seed, **options):
        self.rng, self.real = (
            np.random.default_rng(seed),
            Driver(600, alpha=1, epsilon=0, **options),
        )
        self.table, self.schema = self.real.table, Schema(self.real.schema.nest, True)
        self.table.register(self.schema)
        self.streams, self.labels, self.live = [(name, 0) for name in range(3)], [], {}

    def insert(self):
        rng, first = self.rng, len(self.labels)
        for stream in np.sort(rng.integers(3, size=rng.integers(1, 12))):
            (name, position), ends = self.streams[stream], rng.random() < 0.08
            self.labels.append((name, position, ends))
            self.streams[stream] = (name + 3, 0) if ends else (name, position + 1)
        ids = np.arange(first, len(self.labels))
        (block,) = Encoder(self.schema).blocks(list(columns_of(ids, 600).values()), len(ids), 99)
        block = block._replace(runs=runs_of(self.labels[first:]))
        key = self.table.insert(Incoming([block], ids + 1.0, ids >= 0), 0)
        self.live |= dict(zip(ids.tolist(), itertools.count(key, keys.STEP), strict=False))
        if len(self.live) > self.table.settings.hard_capacity:
            self.live = dict(list(self.live.items())[-self.table.settings.capacity :])

    def delete(self):
        doomed = [each for each in self.live if self.rng.random() < self.rng.choice([0.05, 0.4])]
        assert self.table.delete(np.array([self.live.pop(i) for i in doomed], int)) == len(doomed)

    def episode_around(self, each):
        """The live steps before it without a break, and those after it."""
        at = {self.labels[other][:2]: other for other in self.live}
        name, position, _ = self.labels[each]
        ways = ((at.get((name, position + way * i)) for i in itertools.count(1)) for way in (-1, 1))
        return [list(itertools.takewhile(lambda other: other is not None, way)) for way in ways]

    def check(self):
        table, ids = self.table, list(self.live)
        found, numbers = table.scan(0, 999), table._parts.index.live_among(table._parts.index.span)
        assert dict(zip(self.real.ids(found), found.keys.tolist(), strict=True)) == self.live
        assert table.labels(found.keys).tolist() == [[*self.labels[i][:2]] for i in ids]
        around, id_of = [*map(self.episode_around, ids)], dict(zip(numbers, ids, strict=True))
        followed = table._parts.store.episodes.follow(numbers, -1, 3).tolist()
        assert [[*map(id_of.get, row)] for row in followed] == [
            [(before or [None])[0], each, (after or [None])[0]]
            for each, (before, after) in zip(ids, around, strict=True)
        ]
        assert table.stats().episodes == sum(not before for before, _ in around)
        assert found.masses.tolist() == pytest.approx(self.masses(ids))
        for before, after in SHAPES:
            whole = [
                i
                for i, (b, a) in zip(ids, around, strict=True)
                if len(b) >= before and len(a) >= after
            ]
            selector = table._parts.views.view_for(windows.Sequence(after + 1, before, whole=True))
            slots = table._parts.index.slots_of(numbers[np.isin(ids, whole)])
            assert selector.size == len(whole)
            assert selector.tree.masses(slots).tolist() == pytest.approx(self.masses(whole))
            assert selector.tree.mass == pytest.approx(sum(self.masses(whole)))

    def masses(self, ids):
        """A step's priority is its id + 1."""
        return {
            "proportional": [each + 1.0 for each in ids],
            "uniform": [1.0] * len(ids),
            "rank": [1 / (len(ids) - place) for place in range(len(ids))],
        }[self.table.settings.sampler]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["proportional", "uniform", "rank"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 6))]
)
def test_episodes_windows_and_masses_are_those_of_the_live_steps(sampler, seed):
    run = Steps(seed, sampler=sampler, capacity=40, hard_capacity=45)
    for operation in run.rng.choice(3, 80, p=[0.55, 0.2, 0.25]):
        if operation == 0:
            run.insert()
        elif operation == 1:
            run.delete()
        elif run.table._parts.index.holes:
            run.table._parts.compact()
        run.check()
    copy = Steps(seed, sampler=sampler, capacity=40, hard_capacity=45)
    copy.labels, copy.live = run.labels, run.live
    head = saving.head_of(run.table)
    restoring = saving.Restoring(copy.table, head)
    for stored in stored_blocks(run.table):
        restoring.add(run.schema, stored)
    restoring.finish(head, run.table.next_key)
    copy.check()
    assert copy.table.stats().inserted == len(run.labels)


def test_distinct_and_massless_draws_pass_over_the_holes():
    for options, wanted in (
        ({"sampler": "uniform"}, Wanted([20], distinct=True)),
        ({"epsilon": 0}, Wanted([20])),
    ):
        real = Driver(**options)
        real.table.delete(real.insert(np.arange(24), np.zeros(24))[[3, 4, 11, 23]])
        assert sorted(real.ids(real.table.draw(wanted, 0).parts[0])) == sorted(
            {*range(24)} - {3, 4, 11, 23}
        )


def test_a_terminal_bias_moves_with_its_item():
    real = Driver(alpha=1, epsilon=0, terminal_bias=9)
    schema = Schema(real.schema.nest._replace(names=("id", "terminated")))
    real.table.register(schema)
    ids = np.arange(30)
    flags = np.repeat(ids[:, None] % 3 == 0, 3, axis=1).astype(np.uint8)
    first = real.table.insert(
        Incoming([*Encoder(schema).blocks([ids, flags], 30, 4)], np.ones(30), ids >= 0), 0
    )
    real.table.delete(first + keys.STEP * ids[1::2])
    while real.table.compact():
        pass
    real.table.update(left := first + keys.STEP * ids[::2], np.full(15, 2.0))
    assert not real.table._parts.index.holes
    assert real.table.get(left).masses.tolist() == [20, 2, 2] * 5


def test_a_queue_gives_its_live_items_in_order_and_has_room_for_the_deleted():
    real, reader = Driver(sampler="fifo", capacity=10), pb.Reader(id=1)
    table, given = real.table, real.insert(np.arange(14), np.ones(14))
    assert real.ids(table.draw(Wanted([3], reader=reader), 0).parts[0]) == [0, 1, 2]
    table.draw(Wanted([], reader=reader), 0)  # which gives them back
    assert (table.has_room(), table.is_visible(given[-1])) == (False, False)
    assert table.delete(given[[1, 4, 5, 12]]) == 4
    assert (table.has_room(), table.is_visible(given[-1])) == (True, True)
    drawn = [each for part in table.draw(Wanted([10]), 0).parts for each in real.ids(part)]
    assert drawn == [0, 2, 3, 6, 7, 8, 9, 10, 11, 13]


def test_a_compaction_keeps_frames_shared():
    real = Driver(600)
    given = real.insert(np.zeros(1000, int), np.ones(1000))
    before = real.table.size_bytes
    real.table.delete(given[1::2])
    real.table._parts.compact()
    assert real.table.size_bytes < 0.6 * before


def test_one_old_item_keeps_neither_memory_nor_slots(monkeypatch):
    monkeypatch.setattr(store, "_MIN_SEGMENT_BYTES", 4096)
    real, held = Driver(capacity=1000, hard_capacity=1000), []
    kept = real.insert(np.arange(500), np.ones(500))
    for start in range(1000, 11_000, 100):
        real.table.delete(real.insert(np.arange(start, start + 100), np.ones(100)))
        while real.table.compact():
            pass
        held.append((len(real.table._parts.store._blocks.segments.buffers), real.table.size_bytes))
    assert real.table.scan(0, 999).keys.tolist() == kept.tolist()
    assert np.max(held, axis=0).tolist() <= [3, 1.25 * 500 * 11]

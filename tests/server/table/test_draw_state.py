"""A table that is saved and restored draws, bit for bit, as one that never was.

The two get the same calls at other times, so their blocks are merged in other ways too.
DRAW_STATE_SEEDS=100 runs more seeds.
"""

import os

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import keys, windows
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_server import Local
from apex_replay_server.table import draw_state, saving
from apex_replay_server.table.episodes import links
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.samplers import rank, sliced_sort
from apex_replay_server.table.store import compaction, tail
from stored_shard import runs_of
from table_driver import Driver, columns_of, stored_blocks

WIDTH = 300
WINDOWS = [None, windows.Sequence(3, 2, False), *(windows.Sequence(2, n, True) for n in (0, 2))]
GOALS = windows.Hindsight(0.5, "episode", 1.0, "achieved", "desired")
SEEDS = range(int(os.environ.get("DRAW_STATE_SEEDS", "2")))


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """A small table then pauses its sorts and compactions, as a large one does."""
    monkeypatch.setattr(rank, "_ALWAYS_EXACT_ITEMS", 20)
    monkeypatch.setattr(rank, "_WORK_PER_BATCH", 20)
    monkeypatch.setattr(sliced_sort, "RUN", 16)
    monkeypatch.setattr(sliced_sort, "_SAMPLES_PER_RUN", 4)
    monkeypatch.setattr(compaction, "SLICE_BLOCKS", 2)
    monkeypatch.setattr(tail, "FEWEST_NEW", 3)
    monkeypatch.setattr(tail, "FINAL_ITEMS", 40)
    monkeypatch.setattr(links, "_MOST_RUNS_WALKED", 3)


def restored(real, options):
    """A new Driver with all that a snapshot would keep of this one's table."""
    table, copy = real.table, Driver(real.width, **options)
    head, state = saving.head_of(table), draw_state.capture(table)()
    restoring = saving.Restoring(copy.table, head, state)
    for stored in stored_blocks(table):
        restoring.add(table.schema, stored)
    if table.schema:
        copy.table.register(table.schema)
    restoring.finish(head, table.next_key + 1000 * keys.STEP)
    return copy


class Run:
    """Random calls on a table of three interleaved streams. Each returns what a user would see."""

    def __init__(self, seed, are_steps, options):
        self.rng, self.options = np.random.default_rng(seed), options
        self.real = Driver(WIDTH, **options)
        self.schema = Schema(self.real.schema.nest, are_steps)
        self.streams, self.labels, self.now_s = [(name, 0) for name in range(3)], [], 0

    @property
    def table(self):
        return self.real.table

    def call(self):
        calls = [self.insert, self.insert_singly, self.update, self.delete, self.draw]
        return calls[self.rng.choice(5, p=[0.2, 0.2, 0.15, 0.15, 0.3])]()

    def insert(self, count=None):
        rng, first = self.rng, len(self.labels)
        for stream in rng.integers(3, size=count or rng.integers(1, 25)):
            (name, position), ends = self.streams[stream], rng.random() < 0.05
            self.labels.append((name, position, ends))
            self.streams[stream] = (name + 3, 0) if ends else (name, position + 1)
        ids = np.arange(first, len(self.labels))
        (block,) = Encoder(self.schema).blocks(list(columns_of(ids, WIDTH).values()), len(ids), 99)
        if self.schema.has_episodes:
            block = block._replace(runs=runs_of(self.labels[first:]))
        self.table.register(self.schema)
        priorities = rng.random((2, len(ids)))
        self.table.insert(Incoming([block], priorities[0], priorities[1] < 0.7), self.now_s)

    def insert_singly(self):
        for _ in range(self.rng.integers(1, 10)):
            self.insert(1)

    def some_keys(self, share):
        live = self.table.scan(0, 999).keys
        return live[self.rng.random(len(live)) < share]

    def update(self):
        chosen = self.some_keys(0.2)
        self.table.update(chosen, self.rng.random(len(chosen)))

    def delete(self):
        self.table.delete(self.some_keys(self.rng.choice([0.02, 0.05, 0.2])))
        while self.table.compact():
            pass

    def draw(self):
        window = WINDOWS[self.rng.integers(4)] if self.schema.has_episodes else None
        found, stats, eligible = self.table.draw(Wanted([16], window=window), self.now_s)
        totals = [(each.size, each.mass, each.min_mass) for each in (stats, eligible) if each]
        totals.append((stats.episodes, stats.lead_offset, stats.can_lengthen_warm_up))
        if not found:
            return totals
        return totals, self.real.ids(found[0]), found[0].masses.tolist()

    def links(self):
        """For each live item: its id, and those of its neighbours and of a goal."""
        index, episodes = self.table._parts.index, self.table._parts.store.episodes
        ids, numbers = self.real.ids(self.table.scan(0, 999)), index.live_among(index.span)
        if not (ids and self.schema.has_episodes):
            return [[each] for each in ids]
        goals = episodes.with_goals(numbers, GOALS, np.random.default_rng(0))
        id_of = dict(zip(numbers.tolist(), ids, strict=True))
        rows = np.hstack([goals, episodes.follow(numbers, -1, 3)[:, ::2]]).tolist()
        found = [[id_of.get(number) for number in row] for row in rows]
        at = {self.labels[each][:2]: each for each in ids}
        for each, goal, before, after in found:
            name, position, _ = self.labels[each]
            assert (before, after) == (at.get((name, position - 1)), at.get((name, position + 1)))
            low, high = sorted([position, self.labels[goal][1]])
            assert self.labels[goal][0] == name
            assert all((name, between) in at for between in range(low, high))
        return found


def run_both(seed, are_steps, options, calls):
    options = {"capacity": 90, "hard_capacity": 100, "trim_every": 7, "alpha": 0.7, **options}
    straight, stopped = Run(seed, are_steps, options), Run(seed, are_steps, options)
    chance = np.random.default_rng(seed + 1)
    for _ in range(calls):
        stopped.now_s += chance.choice([1, 1, 1, 100])
        if chance.random() < 0.15:
            stopped.real = restored(stopped.real, options)
        assert stopped.call() == straight.call()
        assert stopped.links() == straight.links()


@pytest.mark.core
def test_a_restored_table_draws_as_one_that_never_stopped():
    run_both(0, are_steps=True, options={"sampler": "rank"}, calls=60)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("are_steps", "options"),
    [
        (True, {"sampler": "proportional"}),
        (True, {"sampler": "rank"}),
        (False, {"sampler": "rank", "priority_clip": 0.8}),
        (False, {"sampler": "uniform", "samples_per_insert": 2, "min_size": 20}),
    ],
)
def test_it_does_under_every_sampler(seed, are_steps, options):
    run_both(seed + 1, are_steps, options, calls=200)


def filled(**options):
    real = Driver(capacity=100, **options)
    real.table.delete(real.insert(np.arange(50), np.arange(50.0))[[3, 4, 49]])
    real.draw(5)
    return real


@pytest.mark.parametrize(
    "options",
    [{"capacity": 100, "sampler": "rank"}, {"capacity": 900}],
    ids=["another sampler", "more slots"],
)
def test_under_other_options_the_items_are_whole_and_the_generator_goes_on(options):
    real = filled()
    copy = restored(real, options)
    assert copy.ids(copy.table.scan(0, 99)) == [0, 1, 2, *range(5, 49)]
    assert copy.table.stats().inserted == 50
    assert copy.table.new_seed() == real.table.new_seed()


def test_a_state_that_is_malformed_is_refused():
    real = filled()
    state = draw_state.capture(real.table)()
    for malformed in (b"", b"no archive", state[:-30]):
        with pytest.raises(InvalidInput, match="state of its draws is malformed"):
            saving.Restoring(Driver().table, saving.head_of(real.table), malformed)


def draws_of_a_local(folder, kind, stops):
    """Among inserts of all sizes and deletions. It is stopped and resumed at every ninth."""
    rng, options = np.random.default_rng(1), {"capacity": 600, "seed": 1, "trim_every": 5}
    if kind == "cold":
        options |= {"max_bytes": 300_000, "max_disk_bytes": 10**9, "sampler": "rank"}
    replay, drawn, inserted = Local(data_dir=folder / "0", **options), [], 0
    for turn in range(1, 70):
        with ar.Client(replay) as client:
            ids = inserted + np.arange(rng.choice([1, 1, 3, 50]))
            inserted += len(ids)
            values = rng.integers(256, size=(len(ids), 1000), dtype=np.uint8)
            if kind == "variable":
                sizes = rng.choice([5, 50, 20_000], len(ids), p=[0.6, 0.35, 0.05])
                values = [rng.bytes(size) for size in sizes]
            client.insert({"id": ids, "value": values}, rng.random(len(ids)))
            batch = client.sample(8)
            drawn.append((batch.data["id"].tolist(), batch.probability.tolist()))
            if rng.random() < 0.3 and inserted > 100:
                client.delete(batch.key[:3])
            if not stops or turn % 9:
                continue
            client.snapshot(folder / "snapshot", force=True)
        replay.close()
        replay = Local(restore=folder / "snapshot", data_dir=folder / str(turn), **options)
    replay.close()
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cold", "variable"])
def test_the_bytes_that_deleted_items_leave_change_no_draw(tmp_path, kind):
    stopped = draws_of_a_local(tmp_path / "stopped", kind, stops=True)
    assert stopped == draws_of_a_local(tmp_path / "straight", kind, stops=False)

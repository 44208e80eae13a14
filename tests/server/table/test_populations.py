"""Under every sampler, a filter leaves just what a plain model says, after any changes.

POPULATION_SEEDS=100 runs more seeds.
"""

import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

from apex_replay._values.nests import flatten_rows
from apex_replay_core import filters, keys, windows
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table import draw_state, saving, trackers, views
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.samplers import rank, sliced_sort
from apex_replay_server.table.where import bucket_layout, buckets, tested_fields
from stored_shard import runs_of
from table_driver import Driver, stored_blocks

SEEDS = int(os.environ.get("POPULATION_SEEDS", "1"))
ALPHA = 0.7
WHOLE = windows.Sequence(3, 0, True)
FIELDS = {"rising": np.int64, "scattered": np.float32, "task": np.uint8, "written": np.int16}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """A small table then has many buckets, sorts them often, and outgrows its backlog."""
    monkeypatch.setattr(bucket_layout, "_LEVEL", 1)
    monkeypatch.setattr(bucket_layout, "_PLACED_AT_ONCE", 32)
    monkeypatch.setattr(buckets, "_TESTS_PER_SORT", 1)
    monkeypatch.setattr(buckets, "_MANY_MATCHES", 40)
    monkeypatch.setattr(trackers, "_LEAST_BACKLOG", 150)
    monkeypatch.setattr(tested_fields, "_SLICE_ITEMS", 50)
    monkeypatch.setattr(tested_fields, "MAX_TESTED_FIELDS", 2)


class Run:
    """Random calls on a table of steps. `rows` has each key's values and priority."""

    def __init__(self, seed, sampler):
        self.rng = np.random.default_rng(seed)
        self.options = {"sampler": sampler, "alpha": ALPHA, "epsilon": 0, "writable": ["written"]}
        self.options |= {"capacity": 200, "hard_capacity": 200}
        self.table = Driver(**self.options).table
        example = {name: np.zeros(1, dtype) for name, dtype in FIELDS.items()}
        self.schema = Schema(flatten_rows(example, (), None)[0], has_episodes=True)
        self.rows, self.hidden, self.made, self.episode, self.position = {}, set(), 0, 0, 0
        self.insert(150)

    def change(self):
        calls = [self.insert, self.update, self.write, self.delete, self.hide, self.clear, list]
        calls[self.rng.choice(7, p=[0.3, 0.2, 0.15, 0.1, 0.1, 0.005, 0.145])]()
        self.rows = {key: row for key, row in self.rows.items() if key >= self.table.first_key}

    def priorities(self, count):
        """With ties and zeros, and sometimes of very different sizes."""
        return self.rng.integers(0, 5, count) * self.rng.choice([1.0, 1.0, 1e-30, 1e30])

    def some_keys(self):
        return self.rng.choice(list(self.rows), self.rng.integers(1, 12))

    def insert(self, count=None):
        rng = self.rng
        count = count or rng.integers(1, 30)
        values = [
            (self.made + np.arange(count)) // 20 - (rng.random(count) < 0.1) * 4,
            np.where(rng.random(count) < 0.1, np.nan, rng.integers(-20, 20, count) / 2),
            rng.integers(3, size=count),
            rng.integers(10, size=count),
        ]
        columns = [own.astype(dtype) for own, dtype in zip(values, FIELDS.values(), strict=True)]
        labels = []
        for ends in rng.random(count) < 0.1:
            labels.append((self.episode, self.position, ends))
            self.episode += int(ends)
            self.position = 0 if ends else self.position + 1
        (block,) = Encoder(self.schema).blocks(columns, count, count)
        priorities = self.priorities(count)
        self.table.register(self.schema)
        new = Incoming([block._replace(runs=runs_of(labels))], priorities, np.ones(count, bool))
        first_key = self.table.insert(new, 0)
        for row, label in enumerate(labels):
            own = dict(zip(FIELDS, (column[row].item() for column in columns), strict=True))
            own |= {"priority": priorities[row], "label": label[:2]}
            self.rows[first_key + keys.STEP * row] = own
        self.made += count

    def update(self):
        some = self.some_keys()
        priorities = self.priorities(len(some))
        self.table.update(some, priorities)
        for key, priority in zip(some, priorities, strict=True):
            self.rows[key]["priority"] = priority

    def write(self):
        some = self.some_keys()
        values = self.rng.integers(10, size=len(some)).astype(np.int16)
        self.table.write(some, {3: values})
        for key, value in zip(some, values.tolist(), strict=True):
            self.rows[key]["written"] = value

    def delete(self):
        some = self.some_keys()
        self.table.delete(some)
        while self.table.compact():
            pass
        self.rows = {key: row for key, row in self.rows.items() if key not in some}
        if not self.rows:
            self.insert()

    def hide(self):
        """As a limit on uses does. It shows those that it hid before."""
        parts = self.table._parts
        parts.set_hidden(self.slots_of([key for key in self.rows if key in self.hidden]), False)
        self.hidden = set(self.some_keys().tolist())
        parts.set_hidden(self.slots_of(sorted(self.hidden)), True)
        parts.maintain()

    def clear(self):
        self.table.clear()
        self.rows = {}
        self.episode += 1
        self.position = 0
        self.insert(100)

    def slots_of(self, item_keys):
        return self.table._parts.index.live_slots(np.array(item_keys, np.int64))[0]

    def a_draw(self):
        """A window, and a filter as a dict of ranges."""
        rng = self.rng
        low, high = sorted(rng.integers(-10, 11, 2).tolist())
        task = rng.integers(3).item()
        rising = (self.made // 20 - rng.integers(12).item(), None)
        choices = [
            {},
            {"rising": rising},
            {"scattered": (low, high)},
            {"written": (None, abs(low))},
            {"rising": rising, "task": (task, task)},
            {"scattered": (low, None), "written": (abs(high) // 2, None)},
        ]
        return WHOLE if rng.random() < 0.3 else None, choices[rng.integers(len(choices))]

    def matching(self, window, where):
        """The plain model: the keys, oldest first."""
        labels = {row["label"] for row in self.rows.values()}

        def passes(row):
            episode, position = row["label"]
            if window and not labels.issuperset([(episode, position + 1), (episode, position + 2)]):
                return False
            return all(
                (-np.inf if low is None else low) <= row[name] <= (np.inf if high is None else high)
                for name, (low, high) in where.items()
            )

        return [key for key, row in self.rows.items() if passes(row) and key not in self.hidden]

    def restore(self):
        table, copy = self.table, Driver(**self.options).table
        head = saving.head_of(table)
        restoring = saving.Restoring(copy, head, draw_state.capture(table)())
        for stored in stored_blocks(table):
            restoring.add(table.schema, stored)
        restoring.finish(head, table.next_key)
        self.table = copy


def masses_of(sampler, priorities, ranks):
    if sampler == "proportional":
        return priorities**ALPHA
    return ranks**-ALPHA if sampler == "rank" else np.ones(len(priorities))


def cases(samplers):
    return [(sampler, seed) for sampler in samplers for seed in range(SEEDS)]


@pytest.mark.parametrize(("sampler", "seed"), cases(["proportional", "uniform", "rank", "top"]))
def test_a_population_has_the_matching_items_and_their_masses(sampler, seed, monkeypatch):
    monkeypatch.setattr(rank, "_ALWAYS_EXACT_ITEMS", 300)
    run = Run(seed, sampler)
    sizes = []
    for _ in range(80 if SEEDS == 1 else 400):
        run.change()
        window, where = run.a_draw()
        if where and run.rng.random() < 0.5:  # a build in steps, of which it may take only some
            steps = run.table.build_filter(window, filters.checked(where))
            for _ in itertools.islice(steps, run.rng.integers(1, 8)):
                run.change()
        expected = run.matching(window, where)
        slots = run.slots_of(expected)
        priorities = np.array([run.rows[key]["priority"] for key in expected])
        best_first = np.argsort(priorities, kind="stable")[::-1]
        masses = masses_of(sampler, priorities, best_first.argsort() + 1.0)
        if where and not window:
            scanned = run.table.scan(0, 20, filters.checked(where))
            assert scanned.keys.tolist() == expected[:20]

        items = run.table._filtering.population(window, filters.checked(where))
        sizes.append(items.size)
        assert items.size == len(expected)
        assert items.members().tolist() == slots.tolist()
        assert np.array(list(run.rows))[items.contains(run.slots_of(list(run.rows)))].tolist() == (
            expected
        )
        assert_allclose(items.reported_masses(slots), masses)
        least = min(masses[masses > 0], default=0)
        assert_allclose(items.reported_totals(), (masses.sum(), least))
        if sampler == "top":
            assert items.offer(7)[0].tolist() == slots[best_first[:7]].tolist()
        elif masses.any():
            # Without replacement, a draw comes to every item that has mass, and leaves no trace.
            assert sorted(items.offer(1000)[0]) == sorted(slots[masses > 0])
            points = (np.arange(2000) + 0.5) / 2000 * items.mass
            counts = np.bincount(items.find(points), minlength=slots.max() + 1)[slots]
            assert_allclose(counts, masses / masses.sum() * 2000, atol=1)
        assert len(run.table._parts.views.filters) <= views.MAX_FILTERS
    assert min(sizes) < 20 < 100 < max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("sampler", "seed"), cases(["proportional", "rank"]))
def test_a_restored_table_draws_under_filters_as_one_that_was_not(sampler, seed, monkeypatch):
    monkeypatch.setattr(rank, "_ALWAYS_EXACT_ITEMS", 20)
    monkeypatch.setattr(rank, "_WORK_PER_BATCH", 20)
    monkeypatch.setattr(sliced_sort, "RUN", 16)
    monkeypatch.setattr(sliced_sort, "_SAMPLES_PER_RUN", 4)

    def drawn(restores_every):
        run = Run(seed, sampler)
        run.hide = list  # a snapshot has no hidden items
        draws = [run.a_draw() for _ in range(3)]
        for step in range(1, 30 if SEEDS == 1 else 200):
            run.change()
            if step % restores_every == 0:
                run.restore()
            window, where = draws[step % 3] if step % 5 else run.a_draw()
            wanted = Wanted([5], distinct=step % 2, window=window, where=filters.checked(where))
            for found in run.table.draw(wanted, 0).parts or ():
                yield found.keys.tolist(), found.masses.tolist()

    expected = list(drawn(1000))
    assert len(expected) > 5
    assert list(drawn(7)) == expected


def test_a_moved_bound_tests_only_a_few_items_and_sorts_none(monkeypatch):
    monkeypatch.setattr(bucket_layout, "_LARGE_ITEMS", 10_000)
    monkeypatch.setattr(bucket_layout, "_LEVEL_IF_LARGE", 2)
    real = Driver(capacity=20_000)
    real.insert(np.random.default_rng(0).permutation(20_000), np.ones(20_000))
    real.draw(1, where=filters.checked({"id": 0}))
    (tracker,) = real.table._parts.views.filters.values()
    tested = []

    def in_ranges(ranges, codes):
        tested.append(codes[0].size)
        return tested_fields.in_ranges(ranges, codes)

    monkeypatch.setattr(buckets, "in_ranges", in_ranges)
    tracker._build = tracker._sort = None
    for low in range(0, 19_000, 997):
        ids = real.ids(real.draw(50, where=filters.checked({"id": (low, low + 900)})))
        assert low <= min(ids) < max(ids) <= low + 900
    assert 0 < max(tested) <= 2 * 64

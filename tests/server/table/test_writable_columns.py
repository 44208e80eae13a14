"""Writable fields in one shard's table, against a plain dict. Set WRITABLE_SEEDS for more seeds."""

import os

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._values.nests import flatten_items
from apex_replay_core import copying, keys, windows
from apex_replay_core.arrays import typed_rows
from apex_replay_core.codec import blocks
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import select
from apex_replay_core.errors import InvalidInput
from apex_replay_server.table import saving, selecting
from apex_replay_server.table.items import Incoming, Wanted
from apex_replay_server.table.store import field_columns, frame_heap, live_blocks, writable
from apex_replay_server.table.store.located import blocks_of
from stored_shard import runs_of
from table_driver import SCRATCH, Driver, stored_blocks

pytestmark = pytest.mark.core

SEEDS = int(os.environ.get("WRITABLE_SEEDS", "1"))
WRITABLE = ["extras", "reward"]
GAMMA = 0.5


def steps_of(ids, version=0):
    """Each writable value tells its item and the write that it came from."""
    marks = ids * 1000 + version
    return {
        "action": ids,
        "extras": {
            "empty": np.zeros((len(ids), 0), np.float32),
            "latent": (marks[:, None] + np.arange(600)).astype(np.float32),
            "note": [f"{mark}" * (mark % 4) for mark in marks.tolist()],
            "policy": (marks[:, None, None] * np.ones((5, 5))).astype(np.int64),
            "tokens": ar.Ragged([np.arange(mark, mark + mark % 5) for mark in marks.tolist()]),
        },
        "name": [f"step {each}" for each in ids.tolist()],
        "next_obs": (ids[:, None] + 1 + np.arange(200)).astype(np.uint8),
        "obs": (ids[:, None] + np.arange(200)).astype(np.uint8),
        "reward": marks.astype(np.float32),
        "terminated": np.zeros(len(ids), bool),
        "truncated": np.zeros(len(ids), bool),
    }


def arrays_of(ids, version=0):
    return flatten_items(steps_of(ids, version))[1]


SCHEMA = Schema(flatten_items(steps_of(np.arange(1, 3)))[0], has_episodes=True)
NUMBERS = {field.name: number for number, field in enumerate(SCHEMA.fields)}
WRITTEN = [number for name, number in NUMBERS.items() if name.startswith(tuple(WRITABLE))]


def decoded(schema, found, count):
    """By name, an array or cells."""
    columns = blocks.decoded_columns(schema, found, count)
    return {
        field.name: own if field.variable else typed_rows(own, field.dtype, field.shape)
        for field, own in zip(schema.fields, columns, strict=True)
    }


def gathered(schema, found):
    return decoded(schema, blocks_of(found.groups(), SCRATCH), len(found.keys))


class Steps:
    """One long episode in a table, and by key the row that each field should have."""

    def __init__(self, seed=0, **options):
        self.rng = np.random.default_rng(seed)
        self.table = Driver(writable=WRITABLE, **options).table
        self.table.register(SCHEMA)
        self.rows, self.ids, self.writes = {}, {}, 0

    def insert(self, count, is_raw=True):
        ids = np.arange(len(self.ids), len(self.ids) + count)
        arrays = arrays_of(ids)
        (block,) = Encoder(SCHEMA, WRITABLE if is_raw else ()).blocks(arrays, count, count)
        if self.rng.random() < 0.2:  # so that the table holds two layouts
            block = blocks.to_plain(SCHEMA, [block], count)
        block = block._replace(runs=runs_of([(1, each, False) for each in ids]))
        new = Incoming([block], np.ones(count), np.ones(count, bool))
        self.table.check_insert(new)
        item_keys = self.table.insert(new, 0) + keys.STEP * np.arange(count)
        for row, key in enumerate(item_keys.tolist()):
            self.ids[key] = ids.item(row)
            self.rows[key] = [array[row] for array in arrays]
        return item_keys

    def live_keys(self):
        return self.table.priorities_from(0, 10**6).keys

    def write(self, item_keys, fields=WRITTEN):
        self.writes += 1
        # A repeated key gets other values each time.
        arrays = arrays_of(self.rng.integers(10_000, size=len(item_keys)), self.writes)
        live = set(self.live_keys().tolist())
        written = self.table.write(item_keys, {field: arrays[field] for field in fields})
        assert written.tolist() == sorted(live.intersection(item_keys.tolist()))
        for row, key in enumerate(item_keys.tolist()):
            if key in live:
                own = enumerate(self.rows[key])
                self.rows[key] = [arrays[f][row] if f in fields else old for f, old in own]

    def expected(self, item_keys, names=NUMBERS):
        return {name: [self.rows[key][NUMBERS[name]] for key in item_keys] for name in names}

    def check(self):
        found = self.table.scan(0, 10**6)
        assert_equal(gathered(SCHEMA, found), self.expected(found.keys))

    # Each of these finds some items now, and returns a function that reads and checks them later.

    def read_items(self):
        (found,) = self.table.draw(Wanted([9]), 0).parts
        expected = self.expected(found.keys)
        return lambda: assert_equal(gathered(SCHEMA, found), expected)

    def read_some_fields(self):
        names = tuple(sorted(self.rng.choice([*NUMBERS][2:], 3, replace=False).tolist()))
        selection = select(SCHEMA, names)
        found = self.table.get(self.rng.choice(self.live_keys(), 7))
        expected = self.expected(found.keys, names)
        plain = self.rng.random() < 0.5
        return lambda: assert_equal(
            gathered(selection.schema, selecting.only(found, selection, plain)), expected
        )

    def read_sequences(self):
        window = windows.Sequence(4, 1, False)
        (found,) = self.table.draw(Wanted([5], window=window), 0).parts
        exists = found.step_keys >= 0
        names = [name for name in NUMBERS if "obs" not in name]
        expected = self.expected(found.step_keys[exists], names)

        def check():
            got = gathered(windows.schema_of(SCHEMA, window), found)
            assert_equal({name: got[name][exists] for name in names}, expected)
            assert not got["extras.latent"][~exists].any()
            assert not any(got["extras.note"][~exists])

        return check

    def read_n_steps(self):
        window = windows.NStep(2, GAMMA)
        (found,) = self.table.draw(Wanted([5], window=window), 0).parts
        expected = self.expected(found.keys, ["extras.latent", "extras.tokens", "reward"])
        by_id = {self.ids[key]: key for key in self.live_keys().tolist()}
        for row, key in enumerate(found.keys.tolist()):
            if following := by_id.get(self.ids[key] + 1):
                later = float(self.rows[following][NUMBERS["reward"]])
                expected["reward"][row] = np.float32(float(expected["reward"][row]) + GAMMA * later)
        selection = select(windows.schema_of(SCHEMA, window), tuple(expected))
        return lambda: assert_equal(
            gathered(selection.schema, selecting.only(found, selection, False)), expected
        )

    def read_copy(self):
        groups = saving.stored_now(self.table)
        live = self.live_keys()
        expected = self.expected(live)

        def check():
            found = [block for group in groups for block in group.blocks]
            blocks.check(SCHEMA, *found)
            assert_equal(decoded(SCHEMA, found, len(live)), expected)

        return check


def assert_equal(got, expected):
    assert got.keys() == expected.keys()
    for name, rows in expected.items():
        if got[name].dtype == object:
            assert got[name].tolist() == rows, name
        else:
            assert np.array_equal(got[name], rows), name


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(frame_heap, "_MIN_SEGMENT_BYTES", 8 << 10)
    monkeypatch.setattr(field_columns, "_ALWAYS_KEPT_BYTES", 0)
    monkeypatch.setattr(writable, "_STRETCH_BYTES", 30_000)
    monkeypatch.setattr(live_blocks, "_WRITTEN_GROUP_BYTES", 20_000)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("options", [{"capacity": 40}, {"max_bytes": 150_000}], ids=str)
def test_every_reader_gets_the_values_of_the_moment_when_it_found_its_items(seed, options):
    steps = Steps(seed, **{"capacity": 60} | options)
    rng, table, unread = steps.rng, steps.table, []
    readers = [getattr(steps, name) for name in dir(steps) if name.startswith("read_")]
    for turn in range(40):
        steps.insert(int(rng.choice([1, 2, 14])), is_raw=rng.random() < 0.5)
        unread.append(readers[turn % len(readers)]())
        fields = rng.choice(WRITTEN, rng.integers(1, 5), replace=False).tolist()
        steps.write(rng.choice([-1, *list(steps.ids)[-70:]], 25), fields)
        if rng.random() < 0.2:
            live = steps.live_keys()[:-1]
            table.delete(live[rng.random(len(live)) < 0.6])
        if rng.random() < 0.5:
            table.compact()
        if turn == 25:
            table._parts.grow(table._parts.index.slot_count + 7)
        while unread and rng.random() < 0.45:
            unread.pop(rng.integers(len(unread)))()
    for check in unread:
        check()
    steps.check()


def test_a_restored_copy_has_the_written_values_and_the_whole_episode():
    steps = Steps()
    steps.write(steps.insert(30)[::2])
    copy = Driver(writable=WRITABLE).table
    restoring = saving.Restoring(copy, saving.head_of(steps.table))
    for stored in stored_blocks(steps.table):
        restoring.add(SCHEMA, stored)
    steps.table = copy
    assert (copy.size, copy.stats().episodes) == (30, 1)
    steps.check()


def test_values_are_kept_once_and_their_memory_follows_the_live_items():
    steps = Steps(capacity=200)
    item_keys = steps.insert(100, is_raw=False)
    store = steps.table._parts.store
    raw_bytes = 100 * sum(SCHEMA.field_bytes[field] for field in WRITTEN)
    assert raw_bytes < store.memory().writable < 1.2 * raw_bytes
    assert store.memory().blocks < 100 * 300

    def mapped_bytes():
        return sum(map(len, store.locate(np.zeros(0, np.int64)).written.segments))

    before = mapped_bytes()
    for _ in range(10):
        steps.write(item_keys, [NUMBERS["extras.latent"]])
    assert mapped_bytes() == before
    slow_reader = steps.read_copy()
    for _ in range(3):
        steps.write(item_keys, [NUMBERS["extras.latent"]])
    assert mapped_bytes() < 2.1 * before
    slow_reader()
    del slow_reader
    steps.write(item_keys, [NUMBERS["extras.latent"]])
    assert mapped_bytes() < 1.3 * before
    steps.table.delete(item_keys[:90])
    assert mapped_bytes() < 0.2 * before
    steps.check()


def test_max_bytes_holds_item_by_item_and_when_a_write_makes_values_longer():
    steps = Steps(max_bytes=200_000)
    item_keys = steps.insert(100)
    table = steps.table
    assert 195_000 < table._bytes.counted_bytes() <= 200_000
    size = table.size
    table.write(item_keys[-2:], {NUMBERS["extras.note"]: np.array([b"x" * 30_000] * 2, object)})
    assert 195_000 < table._bytes.counted_bytes() <= 200_000
    assert table.dropped_for_bytes == 100 - table.size > 100 - size


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("action", np.arange(2), "action cannot be written: the table's option writable has only"),
        ("reward", np.zeros(2), r"reward is float64 of shape \(2,\), but must have float32"),
        ("reward", np.zeros(3, np.float32), "for each of the 2 keys"),
        ("extras.note", np.array([b"\xff", b""], object), "extras.note: a text is not UTF-8"),
        ("extras.note", np.array(["a", "b"], object), "must be encoded"),
        ("extras.tokens", np.array([b"123", b""], object), "no whole number of its elements"),
    ],
)
def test_a_write_that_does_not_fit_changes_nothing(name, bad, message):
    steps = Steps()
    item_keys = steps.insert(2)
    good = {NUMBERS["extras.latent"]: np.zeros((2, 600), np.float32)}
    with pytest.raises(InvalidInput, match=message):
        steps.table.write(item_keys, good | {NUMBERS[name]: bad})
    steps.check()


def test_items_that_lack_a_writable_field_are_refused_and_fix_no_schema():
    table = Driver(writable=["extras.latnet"]).table
    with pytest.raises(
        InvalidInput, match=r"writable has 'extras.latnet', but the items have only"
    ):
        table.register(SCHEMA)
    assert table.schema is None


def test_every_field_may_be_writable():
    schema = Schema(flatten_items({"id": np.arange(1), "x": np.zeros((1, 300), np.uint8)})[0])
    table = Driver(writable=["id", "x"]).table
    table.register(schema)
    values = [np.arange(3), np.ones((3, 300), np.uint8)]
    new = Incoming([*Encoder(schema).blocks(values, 3, 1)], np.ones(3), np.ones(3, bool))
    table.write(np.array([table.insert(new, 0)]), {0: np.array([7])})
    got = gathered(schema, table.scan(0, 9))
    assert got["id"].tolist() == [7, 1, 2]
    assert got["x"].all()
    copied = [stored.block for stored in stored_blocks(table)]
    assert_equal(decoded(schema, copied, 3), got)


def test_strided_values_and_two_threads_give_the_same_bytes(monkeypatch):
    monkeypatch.setattr(copying, "_THREAD_BYTES", 1)
    monkeypatch.setattr(copying, "_MIN_PART_BYTES", 1)
    steps = Steps()
    item_keys = steps.insert(9)
    steps.write(item_keys[::-1])
    window = windows.Sequence(2, 0, False)
    (found,) = steps.table.draw(Wanted([5], window=window), 0).parts
    selection = select(windows.schema_of(SCHEMA, window), ("extras.latent",))
    latents = np.empty((5, 2, 600), np.float32)
    for group in found.groups():
        group.only(selection).decode([latents])
    assert_equal({"extras.latent": latents[:, 0]}, steps.expected(found.keys, ["extras.latent"]))
    wide = np.arange(9 * 1200, dtype=np.float32).reshape(9, 1200)
    for view in (
        wide[:, :600],
        wide[:, ::2],
        wide[::-1, 600:],
        np.broadcast_to(wide[0, 5], (9, 600)),
    ):
        steps.table.write(item_keys, {NUMBERS["extras.latent"]: view})
        assert (gathered(SCHEMA, steps.table.get(item_keys))["extras.latent"] == view).all()


def test_an_encoder_leaves_writable_fields_in_the_records():
    arrays = arrays_of(np.arange(5))
    for writable_names, is_pooled in ((), True), (WRITABLE, False):
        (block,) = Encoder(SCHEMA, writable_names).blocks(arrays, 5, 5)
        pooled = blocks.layout_of(SCHEMA, block.splits).pooled
        assert (NUMBERS["extras.latent"] in pooled) == is_pooled
        assert NUMBERS["obs"] in pooled


def test_a_write_during_the_read_of_a_queues_items_is_not_lost():
    steps = Steps()
    item_keys = steps.insert(6)
    loaded = steps.table.get(item_keys).items.copied()
    steps.write(item_keys[::2])
    found = steps.table.get(item_keys)
    found = found._replace(items=loaded.with_values_of(found.items))
    assert_equal(gathered(SCHEMA, found), steps.expected(item_keys))

"""The store by itself: merges and compactions change no item, and memory follows the live ones."""

import numpy as np
import pytest

import images
from apex_replay._values.nests import flatten_rows
from apex_replay_core import keys
from apex_replay_core.codec import blocks
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.codec.schema import Schema
from apex_replay_server.table.store import compaction, segments, tail
from apex_replay_server.table.store.located import Scratch
from apex_replay_server.table.store.store import Store

FIRST_KEY = keys.make(keys.first_serial("replay", 0), 0)


class Filled:
    """A store of rows out of `columns`. Row i has the i-th key, whatever becomes of its number."""

    def __init__(self, columns, slots=4096, has_other_shards=False):
        nest, self.arrays = flatten_rows(columns, (), None)[:2]
        self.schema, self.store = Schema(nest), Store(slots, FIRST_KEY, has_other_shards)
        self.encoder, self.appended = Encoder(self.schema), 0

    def append(self, count, now_s=0.0, is_plain=False):
        rows = slice(self.appended, self.appended + count)
        [block] = self.encoder.blocks([array[rows] for array in self.arrays], count, count)
        if is_plain:
            block = blocks.to_plain(self.schema, [block], count)
        self.appended += count
        return self.store.append(self.schema, block, now_s)

    def live(self):
        """The numbers of the live items, and the row of each."""
        index = self.store.index
        numbers = index.live_among(index.span)
        return numbers, (index.numbering.keys(numbers) - FIRST_KEY) // keys.STEP

    def delete(self, numbers):
        self.store.delete(self.store.index.slots_of(np.sort(numbers)))
        self.store.remove(self.store.index.oldest(0))

    def compact(self):
        while self.store.is_compaction_due():
            self.store.compact()
            self.store.remove(self.store.index.oldest(0))

    def assert_holds(self, rows):
        numbers, found = self.live()
        assert found.tolist() == list(rows)
        located = self.store.locate(numbers)
        for field, array in enumerate(self.arrays if len(rows) else ()):
            assert np.array_equal(located.column(self.schema, field), array[found])


def transitions(rng, count, streams, axis):
    """Of stacked frames, from several environments in turn."""
    games = np.stack([images.game(rng, count // streams + 5, (16, 20)) for _ in range(streams)], 1)
    stacks = np.stack([games[at : len(games) - 3 + at] for at in range(4)], axis)
    stacks = stacks.reshape(-1, *stacks.shape[2:])
    return {"id": np.arange(count), "next_obs": stacks[streams:][:count], "obs": stacks[:count]}


@pytest.mark.parametrize(("seed", "streams", "axis"), [(0, 1, 2), (1, 3, 4), (2, 5, 2)])
def test_merges_and_compactions_change_no_item(seed, streams, axis, monkeypatch):
    monkeypatch.setattr(tail, "FEWEST_NEW", 3)
    monkeypatch.setattr(tail, "FINAL_ITEMS", 40)
    monkeypatch.setattr(compaction, "SLICE_BLOCKS", 2)
    rng = np.random.default_rng(seed)
    filled, live = Filled(transitions(rng, 800, streams, axis)), []
    store = filled.store
    while filled.appended < 700:
        choice, (numbers, _) = rng.random(), filled.live()
        if choice < 0.8:
            count = int(rng.choice([1, 1, 1, 2, 5, 40], p=[0.3, 0.3, 0.2, 0.1, 0.07, 0.03]))
            live += range(filled.appended, filled.appended + count)
            slots = filled.append(count, is_plain=rng.random() < 0.3)
            assert slots.tolist() == store.index.slots_of(filled.live()[0][-count:]).tolist()
        elif choice < 0.85:
            count = int(rng.integers(12))
            store.remove(store.index.oldest(count))
            live = live[count:]
        elif choice < 0.9:
            is_gone = rng.random(len(live)) < rng.choice([0.01, 0.3])
            filled.delete(numbers[is_gone])
            live = np.array(live, int)[~is_gone].tolist()
        elif store.index.holes or store.is_compacting:
            old_slots, new_slots = store.compact()
            store.remove(store.index.oldest(0))
            moved = dict(zip(old_slots.tolist(), new_slots.tolist(), strict=True))
            expected = [moved.get(slot, slot) for slot in store.index.slots_of(numbers).tolist()]
            assert store.index.slots_of(filled.live()[0]).tolist() == expected
        filled.assert_holds(live)
    saved = [block for group in store.live_blocks([store.index.span]) for block in group.blocks]
    assert len(saved) < 50
    ids = [blocks.field_of(filled.schema, block, 0) for block in saved]
    assert np.concatenate(ids).tolist() == live


def test_it_gives_back_an_items_bytes_even_after_its_block_is_dropped():
    filled = Filled({"id": np.arange(600)})
    filled.append(300)
    filled.append(300)
    located = filled.store.locate(np.array([400, 2]))
    filled.store.remove(range(300))
    assert filled.store.size_bytes == 300 * 8
    for items in (located, located.copied()):
        records = [bytes(block.records) for block in items.blocks(Scratch())]
        assert records == [np.array([400, 2]).tobytes()]


def test_a_dropped_segment_is_used_again_unless_located_items_lie_in_it():
    count, held = 1 << 15, {}
    filled = Filled({"id": np.arange(1)}, slots=2 * count)
    store = filled.store
    for turn in range(200):
        store.append(filled.schema, blocks.Block(count, bytes([turn]) * (8 * count)), 0)
        store.remove(store.index.oldest(len(store.index) - count), will_refill=True)
        newest = store.locate(np.array([turn * count]))
        if turn in (5, 40):
            held[turn] = newest
    for turn, items in held.items():
        assert set(next(items.blocks(Scratch())).records) == {turn}
    assert newest.segments[newest.places[0, 0]][20 * 8 * count] != 0  # not fresh


def test_items_that_were_located_stay_readable_after_their_blocks_are_merged():
    filled = Filled(transitions(np.random.default_rng(0), 200, 1, 2))
    for _ in range(5):
        filled.append(1)
    located = filled.store.locate(np.arange(5))
    for _ in range(195):
        filled.append(1)
    assert np.array_equal(located.column(filled.schema, 2), filled.arrays[2][:5])


def test_a_merge_keeps_the_mean_age_and_joins_no_items_that_are_a_minute_apart():
    filled, times_s = Filled({"id": np.arange(300)}), np.r_[0:100:0.5, 5000:5050:0.5]
    for now_s in times_s:
        filled.append(1, now_s)
    born_s = filled.store.locate(np.arange(300)).born_us / 1e6
    assert len(np.unique(born_s)) < 20
    assert born_s.mean() == pytest.approx(times_s.mean(), abs=1e-4)
    assert np.abs(born_s - times_s).max() <= 60


def test_on_several_shards_merged_items_keep_their_own_times(monkeypatch):
    monkeypatch.setattr(tail, "FINAL_ITEMS", 20)
    filled = Filled({"id": np.arange(300)}, slots=512, has_other_shards=True)
    store, times_s = filled.store, 1.8e9 + np.arange(300) / 8
    for now_s in times_s:
        filled.append(1, now_s)
    store.remove(range(25))
    filled.delete(np.arange(30, 300, 2))
    store.resize(700)
    filled.compact()  # which merges the blocks again, since they are tiny
    numbers, rows = filled.live()
    assert len(np.unique(block_s := store.locate(numbers).born_us / 1e6)) < 10
    assert store.times.frozen().of(numbers, block_s[0]).tolist() == times_s[rows].tolist()
    assert store.times.size_bytes == 4 * len(rows)
    store.clear()
    assert store.times.size_bytes == 0


def test_blocks_that_gain_nothing_from_a_merge_are_soon_left_as_they_are(monkeypatch):
    filled, merged = Filled({"obs": images.noise(np.random.default_rng(0), 3000, (32, 32))}), []
    merge = tail.Merger.merge
    monkeypatch.setattr(tail.Merger, "merge", lambda *args: merged.append(args) or merge(*args))
    filled.store.expect(2**20, 2**62)
    for _ in range(30):
        filled.append(50)
    assert 0 < len(merged) <= 3


def test_a_compaction_leaves_the_bytes_of_whole_blocks_where_they_are():
    filled = Filled({"id": np.arange(4000)})
    for _ in range(4):
        filled.append(1000)
    before = filled.store.locate(np.array([0, 1000, 2001])).places
    gone = np.r_[2000, 2002:2990, 3000:3900]
    filled.delete(gone)
    filled.compact()
    filled.assert_holds(np.setdiff1d(np.arange(4000), gone))
    numbers, rows = filled.live()
    after = filled.store.locate(numbers[rows.searchsorted([0, 1000, 2001])]).places
    assert (after == before).all(axis=1).tolist() == [True, True, False]
    assert filled.store.index.holes == 0


@pytest.mark.parametrize("victims", ["anywhere", "all but some whole blocks"])
def test_memory_stays_level_while_items_leave_from_anywhere(victims, monkeypatch):
    monkeypatch.setattr(segments, "_MIN_SEGMENT_BYTES", 1 << 15)
    monkeypatch.setattr(segments, "_FIRST_SEGMENT_BYTES", 1 << 15)
    rng, size, count = np.random.default_rng(0), 2000, 200
    filled = Filled({"obs": rng.integers(256, size=(21 * size, 100), dtype=np.uint8)})
    held = []
    for _ in range(21 * size // count):
        filled.append(count)
        numbers, rows = filled.live()
        if victims != "anywhere":  # so that each of many segments is left with one whole block
            numbers = numbers[rows // count % 30 > 0]
        excess = max(len(rows) - size, 0)
        filled.delete(rng.choice(numbers, excess, replace=False))
        filled.compact()
        held.append(sum(filled.store.memory()))
    filled.assert_holds(filled.live()[1])
    assert max(held) < 2.8 * 100 * size
    assert max(held[-50:]) < 1.15 * max(held[20:70])


@pytest.mark.parametrize(("deleted", "is_due"), [([11, 12, 13], False), ([10, 20, 30], True)])
def test_a_few_holes_are_compacted_if_their_values_were_large(deleted, is_due):
    filled = Filled({"value": [bytes([row]) * (5 if row % 10 else 20_000) for row in range(100)]})
    filled.append(100)
    size_bytes = filled.store.size_bytes
    filled.delete(np.array(deleted))
    assert filled.store.is_compaction_due() == is_due
    filled.compact()
    assert (filled.store.size_bytes < size_bytes - 59_000) == is_due

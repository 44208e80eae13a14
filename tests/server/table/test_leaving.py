"""Which items leave a table, against a plain model: evictors, the ranking, and max_uses."""

import itertools
import os
from collections import Counter

import numpy as np
import pytest

from apex_replay_core import windows
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import removals
from apex_replay_server.shard.operation import run_at_once
from apex_replay_server.storage import log
from apex_replay_server.table import index as index_module
from apex_replay_server.table import ranking
from apex_replay_server.table.index import Index
from apex_replay_server.table.items import Wanted
from apex_replay_server.table.store import compaction
from simulated_disk import Disk
from stored_shard import StoredShard, insert_request
from support import assert_distribution
from table_driver import Driver

SEEDS = range(int(os.environ.get("LEAVING_SEEDS", "1")))


def ids_in(real):
    return real.ids(real.table.scan(0, 10**6))


@pytest.mark.parametrize("distinct_priorities", [1, 3, 1000])
def test_a_ranking_agrees_with_a_sort_wherever_the_ring_starts(monkeypatch, distinct_priorities):
    monkeypatch.setattr(ranking, "_LEAST_NODES", 8)
    rng = np.random.default_rng(distinct_priorities)
    for _ in range(25):
        slot_count = int(rng.integers(2, 3000))
        index = Index(slot_count, 1)
        index.restart_at(int(rng.integers(5 * slot_count)), 1)
        slots = index.add(int(rng.choice([slot_count, rng.integers(1, slot_count)])), 0)
        priorities = rng.integers(distinct_priorities, size=len(slots)) * rng.choice([5e-324, 1e55])
        is_live = rng.random(len(slots)) < 0.9
        order = priorities.argsort(kind="stable")
        order = order[is_live[order]]
        count = int(rng.integers(40))
        ranked = ranking.Ranking(index)
        ranked.set(slots, priorities)
        ranked.delete(slots[~is_live])
        assert ranked.first(count).tolist() == slots[order[:count]].tolist()
        assert ranked.first_numbers(count).tolist() == sorted(index.span.start + order[:count])


class Model:
    """A table as a dict, with readers that fetch ahead. Its items are in order of age."""

    def __init__(self, capacity, hard_capacity, evict, max_uses):
        self.capacity, self.hard_capacity = capacity, hard_capacity
        self.evict, self.max_uses = evict, max_uses or 10**9
        self.priorities, self.uses, self.leased = {}, Counter(), Counter()

    def shown(self):
        return [i for i in self.priorities if self.uses[i] < self.max_uses]

    def insert(self, ids, priorities):
        self.priorities |= dict(zip(ids, priorities, strict=True))
        if len(self.shown()) > self.hard_capacity:
            self.trim()

    def trim(self):
        shown = self.shown()
        excess = max(len(shown) - self.capacity, 0)
        if self.evict == "priority":
            self.delete(sorted(shown, key=self.priorities.get)[:excess])
        elif excess:  # with the hidden items among them
            self.delete([i for i in self.priorities if i < shown[excess]])

    def delete(self, ids):
        for i in ids:
            self.priorities.pop(i, None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("evict", "max_uses", "sampler"),
    [
        ("priority", None, "proportional"),
        ("priority", 2, "rank"),
        ("oldest", 1, "top"),
        ("oldest", 3, "proportional"),
    ],
)
def test_every_operation_agrees_with_the_model(monkeypatch, seed, evict, max_uses, sampler):
    monkeypatch.setattr(compaction, "SLICE_ITEMS", 8)  # so that operations fall within a pass
    monkeypatch.setattr(index_module, "_MANY_JUMPS", 2)
    rng = np.random.default_rng(seed)
    limits = {"capacity": 40, "hard_capacity": int(rng.choice([40, 50])), "evict": evict}
    real = Driver(alpha=1, epsilon=0, trim_every=0, sampler=sampler, max_uses=max_uses, **limits)
    model = Model(**limits, max_uses=max_uses)
    readers = {i: pb.Reader(id=i, holds_uses=True) for i in (1, 2)}
    held = {1: [], 2: []}
    keys, handed_out = {}, Counter()
    for _ in range(100):
        action = rng.choice(["insert", "draw", "draw", "draw", "update", "delete", "trim"])
        some = rng.permutation(list(model.priorities))[:5].tolist()
        priorities = rng.integers(1, 5, 30).astype(float)
        if action == "insert" or not some:
            ids = np.arange(len(keys), len(keys) + rng.integers(1, 30))
            keys |= dict(zip(ids.tolist(), real.insert(ids, priorities[: len(ids)]), strict=True))
            model.insert(ids.tolist(), priorities[: len(ids)])
        elif action == "update":
            real.table.update(np.array([keys[i] for i in some]), priorities[: len(some)])
            model.priorities |= dict(zip(some, priorities, strict=False))
        elif action == "delete":
            real.table.delete(np.array([keys[i] for i in some]))
            model.delete(some)
        elif action == "trim":
            real.table.trim()
            model.trim()
        else:
            reader = readers.get(int(rng.integers(3))) if max_uses else None
            if reader:
                own = held[reader.id]
                used, kept = sorted(rng.integers(len(own) + 1, size=2))
                reader.kept = reader.used + kept
                reader.used += used
                handed_out.update(own[:used])
                model.uses.subtract(own[kept:])
                model.leased.subtract(own[:used] + own[kept:])
                held[reader.id] = own[used:kept]
            counts = rng.integers(1, 8, rng.integers(1, 3)).tolist()
            distinct = rng.random() < 0.3
            ids = draw_and_check(real, model, Wanted(counts, distinct=distinct, reader=reader))
            if reader:
                held[reader.id] += ids
                model.leased.update(ids)
            else:
                handed_out.update(ids)
            spent = [i for i in model.priorities if model.uses[i] == model.max_uses]
            model.delete([i for i in spent if not model.leased[i]])
        stats = real.table.stats()
        assert ids_in(real) == model.shown()
        assert real.table.size == len(model.priorities)
        assert stats.size == len(model.shown())
        assert stats.size == stats.inserted - stats.trimmed - stats.deleted - stats.used_up
        if max_uses:
            assert stats.uses_left == sum(max_uses - model.uses[i] for i in model.shown())
    assert max(handed_out.values()) == max_uses or not max_uses


def draw_and_check(real, model, wanted):
    left = sum(model.max_uses - model.uses[i] for i in model.shown())
    parts = real.table.draw(wanted, 0).parts
    is_top = real.settings.sampler == "top"
    if not (wanted.distinct or is_top):
        assert (parts is not None) == (left >= sum(wanted.counts))
    elif len(model.shown()) >= sum(wanted.counts):
        assert parts is not None
    if parts is None:
        return []
    ids = real.ids(parts[0])
    assert len(ids) == sum(wanted.counts)
    uses = []
    for batch in np.split(ids, np.cumsum(wanted.counts)[:-1]):
        if is_top:
            best = sorted(model.shown(), key=model.priorities.get)[::-1]
            assert batch.tolist() == best[: len(batch)]
        assert len(set(batch)) == len(batch) or not wanted.distinct
        for i in batch.tolist():
            assert i in model.shown()
            model.uses[i] += 1
            uses.append(model.uses[i])
    if real.settings.max_uses:
        assert parts[0].uses.tolist() == uses
    return ids


@pytest.mark.slow
def test_a_batch_draws_each_item_from_those_that_have_uses_left():
    """With masses 6, 1 and 1 and two uses each, 0 comes twice in three draws but never thrice."""
    real = Driver(alpha=1, epsilon=0, max_uses=2)
    real.insert(np.arange(3), np.array([6.0, 1, 1]))
    reader = pb.Reader(id=1, holds_uses=True)  # which keeps nothing, so each draw starts afresh
    counts = np.zeros(4, int)
    for _ in range(300):
        found = real.draw(3, independent=True, reader=reader)
        assert found.masses.tolist() == found.priorities.tolist()
        counts[np.count_nonzero(found.priorities == 6)] += 1
    # One of the others can be spent only by the second draw, and then 0 has 6/7 of the third.
    none = 2 * (1 / 8) ** 2 * (1 / 7) + 2 * (1 / 8) ** 2 * (2 / 8)
    once = 2 * (6 / 8) * (2 / 8) ** 2 + 2 * (1 / 8) ** 2 * (6 / 7 + 6 / 8)
    assert counts[3] == 0
    assert_distribution([counts[:2].sum(), counts[2]], [none + once, 1 - none - once])


def test_a_reader_that_is_forgotten_has_used_what_it_held():
    real = Driver(max_uses=1)
    real.insert(np.arange(300), np.ones(300))
    drawn = [real.draw(1, reader=pb.Reader(id=i, holds_uses=True)) for i in range(1, 258)]
    assert (real.table.size, real.table.stats().size) == (299, 43)
    for i in (2, 1):  # each gives back all that it has
        real.table.draw(Wanted([], reader=pb.Reader(id=i, holds_uses=True)), 0)
    assert real.ids(drawn[0])[0] not in ids_in(real)
    assert real.ids(drawn[1])[0] in ids_in(real)
    with pytest.raises(InvalidInput, match=r"used is above reader\.kept"):
        real.table.check_draw(Wanted([], reader=pb.Reader(id=1, used=1, holds_uses=True)))


@pytest.mark.parametrize("is_handed_out", [True, False])
@pytest.mark.parametrize("lost", [[], [0], [1], [0, 1, 2]])
def test_a_held_episode_goes_or_returns_whole_whatever_it_has_lost_meanwhile(lost, is_handed_out):
    shard = StoredShard(disk := Disk(), max_uses=1)
    labels = [(7, 0, 0), (7, 1, 0), (7, 2, 1), (8, 0, 0)]  # the second episode is unfinished
    shard.insert(insert_request(range(4), np.ones(4), labels=labels))
    keys = [key for key, _ in shard.items().values()]
    reader = pb.Reader(id=1, holds_uses=True)
    shard.table.draw(Wanted([1], window=windows.Episode(10), reader=reader), 0)
    assert list(shard.items()) == [3]
    assert shard.delete([keys[i] for i in lost]) == 0
    reader.used = reader.kept = int(is_handed_out)
    shard.draw(0, reader)
    left = [3] if is_handed_out else [i for i in range(4) if i not in lost]
    stats = shard.table.stats()
    assert list(shard.items()) == left
    assert (shard.table.size, stats.used_up, stats.trimmed) == (len(left), 4 - len(left), 0)
    assert list(StoredShard(disk.killed(), max_uses=1).items()) == left


def test_an_item_that_expires_while_it_is_held_does_not_come_back():
    shard = StoredShard(Disk(), max_uses=1)
    shard.insert(insert_request(range(4), np.ones(4)))
    reader = pb.Reader(id=1, holds_uses=True)
    shard.draw(4, reader)
    run_at_once(removals.delete(shard.shard, pb.ExpireRequest(field="id", integer=2)))
    shard.draw(0, reader)
    assert list(shard.items()) == [2, 3]


@pytest.mark.parametrize("max_uses", [2, 5, None])
def test_a_kill_makes_leased_uses_final_whatever_the_limit_is_next(max_uses):
    shard = StoredShard(disk := Disk(), max_uses=2, sampler="top")
    shard.insert(insert_request(range(3), [3, 2, 1]))
    assert shard.draw(2) == [0, 1]
    assert shard.draw(1, pb.Reader(id=1, holds_uses=True)) == [0]
    restored = StoredShard(disk.killed(), max_uses=max_uses, sampler="top")
    stats = restored.table.stats()
    assert list(restored.items()) == [1, 2]
    assert (stats.used_up, stats.uses_left) == (1, 2 * max_uses - 1 if max_uses else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits",
    [{"capacity": 1000}, {"capacity": 1000, "hard_capacity": 1700}, {"max_bytes": 60_000}],
    ids=["always", "at_trims", "max_bytes"],
)
def test_a_reservoir_keeps_items_of_every_age_alike(limits):
    real = Driver(evict="reservoir", **limits)
    rng = np.random.default_rng(0)
    edges = np.unique([0, *rng.integers(8000, size=150), 8000])
    for start, stop in itertools.pairwise(edges):
        real.insert(np.arange(start, stop), rng.random(stop - start))
    real.table.trim()
    ids = np.array(ids_in(real))
    assert len(ids) == 1000 or "max_bytes" in limits
    # A limit on bytes acts only now and then, so the newest items may all be there still.
    assert_distribution(np.bincount(ids // 750)[:10], np.full(10, 0.1))


@pytest.mark.parametrize("evict", ["priority", "reservoir"])
def test_a_table_that_evicts_from_anywhere_stays_nearly_full_under_max_bytes(evict):
    real, rng, sizes = Driver(100, max_bytes=60_000, evict=evict), np.random.default_rng(0), []
    for start in range(1, 2000, 20):
        real.insert(np.arange(start, start + 20), rng.random(20))
        sizes.append(real.table.size)
        assert real.table.size_bytes < 60_000
    assert min(sizes[30:]) > 0.7 * max(sizes)


def test_max_bytes_takes_the_lowest_priorities():
    real = Driver(100, max_bytes=30_000, evict="priority", epsilon=0)
    priorities = np.random.default_rng(0).random(1000)
    for start in range(0, 1000, 20):
        real.insert(np.arange(start, start + 20), priorities[start : start + 20])
    assert set(priorities.argsort()[-100:]) <= set(ids_in(real))
    assert real.table.stats().trimmed_for_bytes == 1000 - real.table.size


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"evict": "priority"}, {"evict": "reservoir"}, {"max_uses": 1, "evict": "priority"}]
)
def test_memory_stays_level_through_20_turnovers(options):
    real, rng, held = Driver(40, capacity=2000, **options), np.random.default_rng(0), []
    for start in range(0, 40_000, 500):
        real.insert(np.arange(start, start + 500), rng.random(500) + start / 4000)
        if "max_uses" in options:
            real.draw(200)
        held.append(real.table._bytes.footprint().counted_bytes)
    assert max(held[40:]) < 1.1 * max(held[:40])
    assert max(held) < 2 * 2500 * (48 + 24 + 20)


@pytest.mark.slow
@pytest.mark.parametrize("width", [40, 600])
def test_blocks_that_have_lost_most_items_are_joined_and_keep_their_bytes(width):
    real = Driver(width, capacity=8000, evict="priority", epsilon=0)
    priorities = np.random.default_rng(0).random(48_000)
    for start in range(0, 48_000, 200):
        real.insert(np.arange(start, start + 200), priorities[start : start + 200])
    real.table.trim()
    assert ids_in(real) == sorted(priorities.argsort()[-8000:])
    assert len(real.table._parts.store._blocks) < 120


def test_the_disk_stays_level_through_20_turnovers_and_a_kill_brings_back_no_victim(monkeypatch):
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    shard = StoredShard(disk := Disk(), evict="priority", capacity=24)
    rng, sizes = np.random.default_rng(0), []
    for start in range(0, 480, 12):
        priorities = rng.random(12) + (100 if start == 0 else start / 50)  # the oldest never leave
        shard.insert(insert_request(np.arange(start, start + 12), priorities))
        if start % 120 == 108:
            assert (
                StoredShard(disk.killed(), evict="priority", capacity=24).items() == shard.items()
            )
        shard.save()
        sizes.append(shard.journal.size_bytes)
    assert list(shard.items())[:12] == [*range(12)]
    assert max(sizes[20:]) < 1.2 * max(sizes[:20])


@pytest.mark.slow
def test_merged_offers_with_replacement_are_one_draw_after_another():
    """Of two shards, one has an item of mass 4, and the other those of mass 2 and 3."""
    masses = np.array([4.0, 2, 3])
    shards = [Driver(alpha=1, epsilon=0, max_uses=2) for _ in range(2)]
    shards[0].insert(np.array([0]), masses[:1])
    shards[1].insert(np.array([1, 2]), masses[1:])
    shards[1].table._parts.rng.random(10**5)  # so that their random numbers differ
    gives_all_back = pb.Reader(id=1, holds_uses=True)
    counts = np.zeros((3, 3, 3))
    for _ in range(600):
        offers = [real.draw(3, wants_offer=True, reader=gives_all_back) for real in shards]
        ids = np.concatenate([real.ids(own) for real, own in zip(shards, offers, strict=True)])
        turns = np.frombuffer(b"".join(own.offer.turns for own in offers))
        counts[tuple(ids[turns.argsort()[:3]])] += 1
    chances = np.zeros((3, 3, 3))
    for first, second, third in np.ndindex(3, 3, 3):
        left = masses * ((np.arange(3) != first) | (first != second))
        chances[first, second, third] = masses[first] * masses[second] * left[third] / left.sum()
    assert_distribution(counts.reshape(-1), chances.reshape(-1) / 81)


def test_no_item_is_evicted_for_the_bytes_of_spent_ones():
    real = Driver(max_bytes=400_000, capacity=10**5, max_uses=1)
    size = 0
    while real.table._bytes.free_bytes > 120_000:  # the rest is for the jumps in the keys
        real.insert(size + np.arange(100), np.ones(100))
        size += 100
    for _ in range(10):
        real.draw(size // 400 * 100)
        for _ in range(size // 400):
            real.insert(np.arange(100), np.ones(100))
    stats = real.table.stats()
    assert stats.used_up > size
    assert not stats.trimmed


def test_a_compaction_makes_no_block_that_a_limit_on_bytes_would_drop_much_with():
    real = Driver(max_bytes=400_000, capacity=10**5)
    keys = np.concatenate([real.insert(np.arange(100), np.ones(100)) for _ in range(80)])
    size = len(keys) - real.table.delete(keys[np.arange(len(keys)) % 100 >= 70])
    while real.table.compact():
        pass
    while not real.table.stats().trimmed:
        real.insert(np.arange(100), np.ones(100))
    assert real.table.stats().trimmed < size / 10

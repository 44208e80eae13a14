"""Draws and updates go on while a write waits for the disk. Neither disturbs the other."""

import random

import numpy as np
import pytest

import changing_run
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws
from apex_replay_server.storage import log, state_file
from apex_replay_server.storage.disk_work import run_now
from simulated_disk import Disk
from stored_shard import StoredShard, insert_request, interleaved


def test_items_cannot_be_drawn_until_they_are_written():
    shard, seen = StoredShard(Disk()), []
    shard.insert(insert_request([1, 2], [1, 1]))
    shard.insert(insert_request([3, 4], [9, 9]), during_write=lambda: seen.extend(shard.draw(50)))
    assert (set(seen), set(shard.draw(50))) == ({1, 2}, {1, 2, 3, 4})


def test_a_default_priority_that_changes_during_the_write_is_saved():
    shard = StoredShard(disk := Disk())
    first = np.array([shard.insert(insert_request([1, 2], [1, 1])).first_key])
    shard.save()
    shard.insert(
        insert_request([3], []), lambda: draws.set_priorities(shard.served, first, np.array([7.0]))
    )
    shard.save()
    assert [priority for _, priority in shard.items().values()] == [7, 1, 7]
    assert StoredShard(disk.killed()).items() == shard.items()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_queue_delivers_each_item_once_whenever_draws_come_between_its_writes(seed, monkeypatch):
    """A draw is applied at once, but its reader gets the items only after a later commit."""
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    monkeypatch.setattr(log, "RESERVE_BYTES", 100)
    monkeypatch.setattr(state_file, "MIN_REWRITE_BYTES", 100)
    rng, options = random.Random(seed), {"sampler": "fifo", "capacity": 1000}
    shard = StoredShard(disk := Disk(), **options)
    readers, unused, unanswered = [pb.Reader(id=n) for n in (1, 2, 3)], set(), {}

    def kill_and_drain():
        after = StoredShard(disk.killed(), **options)
        for reader in readers:
            after.draw(0, reader)
        assert sorted(after.draw(after.table.stats().size)) == sorted(unused)

    def meanwhile(*_):
        kill_and_drain()
        if (reader := rng.choice(readers)).id not in unanswered:
            unanswered[reader.id] = shard.draw(2, reader, commits=False)

    def during_insert():
        if shard.table.stats().inserted == ids[-1]:  # it now commits the draws from meanwhile
            unused.update(ids)
        meanwhile()

    for start in range(1, 120, 4):
        ids = range(start, start + 4)
        shard.insert(insert_request(ids, ids, 1, start), during_insert)
        unused.update(ids)
        if start % 3 == 0:
            shard.save(meanwhile)
        answered = dict(unanswered)
        interleaved(shard.journal.commit(), meanwhile)
        for number, drawn in answered.items():
            del unanswered[number]
            if rng.random() < 0.8:  # or else the answer is lost
                readers[number - 1].used = readers[number - 1].kept = readers[
                    number - 1
                ].used + len(drawn)
                unused.difference_update(drawn)
        kill_and_drain()
    assert all(reader.used for reader in readers)
    assert "log-00000000" not in shard.journal.folder.names()


def shard_due_for_compaction(monkeypatch, **options):
    """With the items 1 to 5, and a log of many more."""
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    shard = StoredShard(disk := Disk(), writable=changing_run.WRITABLE, **options)
    for start in range(1, 30, 5):
        changing_run.insert(shard, changing_run.insert_request(range(start, start + 5)))
    keys = [item.key for item in changing_run.state_of(shard.table).values()]
    changing_run.write(shard, keys, [2], 1)
    shard.save()
    shard.delete(keys[5:])
    return shard, disk, keys[:5]


def restarted_state(disk, **options):
    shard = StoredShard(disk.killed(), writable=changing_run.WRITABLE, **options)
    return changing_run.state_of(shard.table)


def run_phases(phases):
    for work, _ in phases:
        run_now(work)


def test_a_compacted_log_waits_for_the_values_that_it_has_in_part(monkeypatch):
    shard, disk, keys = shard_due_for_compaction(monkeypatch)
    changing_run.write(shard, keys, [1, 2], 2)
    run_phases(shard.journal.compact_log())
    run_phases(shard.journal.save())
    assert {item.versions for item in restarted_state(disk).values()} == {(0, 1, 0)}
    shard.save()
    assert shard.journal._log.compacted
    assert {item.versions for item in restarted_state(disk).values()} == {(2, 2, 0)}


def use_up_the_highest(shard):
    """Its answer, and so its commit, is still to come."""
    run_now(draws.draw_and_load(shard.served, pb.SampleRequest(counts=[1])))


def test_a_compacted_log_follows_the_removals_that_it_lacks(monkeypatch):
    options = {"max_uses": 1, "sampler": "top"}
    shard, disk, _ = shard_due_for_compaction(monkeypatch, **options)
    use_up_the_highest(shard)
    shard.save()
    assert shard.journal._log.compacted
    restarted = StoredShard(disk.killed(), writable=changing_run.WRITABLE, **options)
    assert changing_run.state_of(restarted.table) == changing_run.state_of(shard.table)
    assert restarted.table.stats().inserted == 30


def test_an_item_that_is_used_up_during_a_save_never_returns_with_an_old_priority(monkeypatch):
    options = {"max_uses": 1, "sampler": "top"}
    shard, disk, keys = shard_due_for_compaction(monkeypatch, **options)
    draws.set_priorities(shard.served, np.array(keys[2:3]), np.array([99.0]))
    plan, *others = shard.journal.save()
    run_phases([plan])
    use_up_the_highest(shard)
    run_phases(others)
    assert list(restarted_state(disk.unpowered(random.Random(0)), **options)) == [1, 2, 4, 5]

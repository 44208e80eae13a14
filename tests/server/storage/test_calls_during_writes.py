"""Draws and updates go on while a write waits for the disk. Neither disturbs the other."""

import random

import numpy as np
import pytest

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard import draws
from apex_replay_server.storage import log, state_file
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

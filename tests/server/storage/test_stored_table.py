"""The one reader of a table's folder, and that a restore, verify and reshard agree through it."""

import errno
import random
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import log, records
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from simulated_disk import Disk
from stored_shard import StoredShard, insert_request
from support import assert_same, contents


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)


def table_folder(disk):
    return disk.folder().child("shard-0-of-1").child("table-replay")


def read(disk):
    stored = StoredTable(table_folder(disk), 0, disk.boot_id, DamageReport(stops_at_damage=True))
    return stored, list(stored.live_blocks())


def insert(shard, first, stop):
    ids = range(first, stop)
    shard.insert(insert_request(ids, ids))


def delete(shard, ids):
    items = shard.items()
    assert shard.delete([items[each][0] for each in ids]) == len(ids)


def failing_head_writes():
    return mock.patch.object(log.Log, "write_head", side_effect=OSError(errno.EIO, "I/O error"))


def test_it_yields_only_live_items_whose_numbers_end_at_the_count_of_inserts():
    shard = StoredShard(disk := Disk(), capacity=16, hard_capacity=16)
    for first in (1, 8, 15):
        insert(shard, first, first + 7)
    delete(shard, [7, 8, 9, 10, 13, 21])
    stored, found = read(disk)
    live = [6, 11, 12, 14, 15, 16, 17, 18, 19, 20]
    assert np.concatenate([each.priorities for each in found]).tolist() == live
    numbers = [each.first_number + row for each in found for row in range(each.block.items)]
    assert numbers == list(range(11, 21))
    assert (stored.head.inserted, stored.head.deleted) == (21, 6)


def test_it_finds_a_deletion_and_a_clear_that_the_head_missed():
    shard = StoredShard(disk := Disk())
    insert(shard, 1, 9)
    with failing_head_writes():
        with pytest.raises(ar.Unavailable):
            shard.clear()
        insert(shard, 9, 13)
        delete(shard, [10])
    stored, found = read(disk)
    assert np.concatenate([each.priorities for each in found]).tolist() == [9, 11, 12]
    assert (stored.head.inserted, stored.head.deleted) == (4, 1)
    assert list(StoredShard(disk.killed()).items()) == [9, 11, 12]


def test_a_deletion_after_a_lost_write_is_lost_with_it():
    shard = StoredShard(disk := Disk())
    insert(shard, 1, 9)
    shard.journal._log.begin_segment()
    shard.save()
    insert(shard, 9, 30)
    with failing_head_writes():
        delete(shard, [2])
    disk.boot_id += 1
    table_folder(disk).truncate("log-00000001", 0)
    assert table_folder(disk).size_bytes("log-00000002")
    assert list(StoredShard(disk).items()) == list(range(1, 9))


def test_a_head_that_hides_a_deletion_is_damage_which_a_salvage_mends():
    shard = StoredShard(disk := Disk())
    insert(shard, 1, 5)
    delete(shard, [2])
    for first in range(5, 50, 15):
        insert(shard, first, first + 15)
    head = shard.journal._log.head
    head.deleted = 0
    head.has_deletions = False
    table_folder(disk).write("head", 0, records.head_sector(head))
    with pytest.raises(ar.InvalidInput, match="out of place"):
        StoredShard(disk.killed())
    assert StoredShard(disk, salvage=True).items() == shard.items()
    assert StoredShard(disk).items() == shard.items()


def test_a_log_of_single_rows_is_compacted_though_none_was_deleted(monkeypatch):
    monkeypatch.setattr(log, "MIN_UNMERGED_BYTES", 0)
    segment = log.Segment(0, 0, size_bytes=50_000, next_key=1, items=100, block_bytes=40_000)
    table_log = log.Log(None, 0, [segment], 100, None)
    assert table_log.is_worth_compacting(0, items=100, block_bytes=2_000)
    assert not table_log.is_worth_compacting(0, items=100, block_bytes=40_000)


def test_a_restore_verify_and_a_reshard_find_the_same_items(tmp_path):
    rng = random.Random(0)
    options = {"capacity": 60, "hard_capacity": 100}
    with Local(data_dir=tmp_path / "old", **options) as replay, ar.Client(replay) as client:
        for first in range(0, 100, 10):
            keys = client.insert({"id": np.arange(first, first + 10)}, episode=[first // 30] * 10)
            client.update(keys[:3], [rng.random() for _ in range(3)])
            client.delete(rng.sample(keys.tolist(), 2))
        client.trim()
        wanted = contents(replay)
    assert verify(tmp_path / "old").items == {"replay": 60}
    reshard(tmp_path / "old", tmp_path / "new", 1)
    for name in ("old", "new"):
        with Local(data_dir=tmp_path / name) as replay:
            found, info = contents(replay), ar.Client(replay).info()
        assert_same((found.data, found.priorities), (wanted.data, wanted.priorities))
        assert_same(found.episodes[:, 1], wanted.episodes[:, 1])
        assert (info.inserted, info.deleted, info.trimmed) == (100, 20, 20)

"""Forced snapshots of a changing table, each stopped at every write, sync, rename and removal.

What a kill, a loss of power, a full disk or Ctrl-C leaves must be the old snapshot or the new one,
whole. Now and then the run goes on from such a disk. CRASH_SEEDS sets the number of runs.
"""

import collections
import errno
import itertools
import os
import random

import pytest

import apex_replay as ar
from apex_replay._transfer.snapshot import request_for, write_files
from apex_replay._transfer.snapshot_writer import replacing
from apex_replay_core import snapshot_index
from apex_replay_core.codec import blocks
from apex_replay_server.storage import snapshot_folder, snapshots, verifying
from apex_replay_server.storage.stored_table import StoredTable
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.table.store import live_blocks
from simulated_disk import Disk
from stored_shard import SCHEMA, StoredShard, insert_request

SEEDS = range(int(os.environ.get("CRASH_SEEDS", 1)))
RING = {"capacity": 24, "hard_capacity": 24}
COLD = {"max_disk_bytes": 2**30, "max_bytes": 4000}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(live_blocks, "GROUP_BYTES", 2500)
    monkeypatch.setattr(snapshots, "MIN_FILE_BYTES", 600)
    monkeypatch.setattr(snapshots, "MIN_KEPT_BYTES", 300)


def take(shard, disk):
    with replacing(disk.folder()) as writer:
        request = request_for(writer, 0, 1, "replay", ["replay"])
        responses = snapshots.snapshot_responses(shard.served.contents, request, "job")
        write_files(writer, responses, lambda: None)
    return writer


def items_in(disk):
    """As StoredShard.items, or None if there is no snapshot. Any damage raises."""
    if snapshot_index.INDEX not in disk.folder().names():
        with pytest.raises(ar.InvalidInput, match=r"never finished|no data directory"):
            verifying.verify(snapshot_folder.viewed(disk.folder()), 1, DamageReport())
        return None
    report = DamageReport(stops_at_damage=True)
    root = snapshot_folder.viewed(disk.folder())
    (folder,) = verifying.table_folders(root.child("shard-0-of-1"), report).values()
    stored = StoredTable(folder, 0, 1, report)
    ids, priorities = {}, {}
    for each in stored.live_blocks():
        assert each.first_number >= len(ids)
        ids |= zip(each.keys.tolist(), blocks.field_of(SCHEMA, each.block, 0).tolist(), strict=True)
        priorities |= zip(each.keys.tolist(), each.priorities.tolist(), strict=True)
        next_number = each.first_number + len(each.keys)
    assert not ids or next_number == stored.head.inserted
    for keys, values in stored.later_priorities():
        priorities |= zip(keys.tolist(), values.tolist(), strict=True)
    return {own: (key, priorities[key]) for key, own in ids.items()}


def change(shard, rng, ids):
    for _ in range(rng.randint(1, 3)):
        new = list(itertools.islice(ids, rng.randint(1, 7)))
        shard.insert(insert_request(new, [rng.random() for _ in new]))
    keys = [key for key, _ in shard.items().values()]
    if rng.random() < 0.3:
        shard.delete(rng.sample(keys, min(len(keys), 2)))
    elif rng.random() < 0.1:
        shard.clear()
    else:
        found = shard.table.priorities_from(rng.choice(keys), 3)
        shard.table.update(found.keys, found.priorities + 1)


@pytest.mark.parametrize("options", [RING, COLD])
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_kill_or_a_loss_of_power_leaves_the_old_snapshot_or_the_new(seed, options):
    rng, ids = random.Random(seed), itertools.count(1)
    shard, disk, seen = StoredShard(Disk(), **options), Disk(), collections.Counter()
    allowed = [None]
    for _ in range(9):
        change(shard, rng, ids)
        new, left = shard.items(), []
        disk.on_step = lambda _, disk=disk, left=left: left.append(
            (disk.killed(), disk.unpowered(rng))
        )
        seen["kept"] += take(shard, disk).kept_bytes > 0
        for crashed in itertools.chain(*left):
            found = items_in(crashed)
            assert found in (*allowed, new)
            seen["new" if found == new else "old"] += 1
        assert items_in(disk.unpowered(rng)) == new
        listed = [file.name for file in snapshot_index.read(disk.folder()).values()]
        assert disk.folder().names() == sorted([*listed, snapshot_index.INDEX])
        if rng.random() < 0.4:
            disk = rng.choice(rng.choice(left))
            allowed.append(new)  # a kill may have left the rename unsynced
        else:
            allowed = [new]
    assert all(seen[what] for what in ("kept", "old", "new"))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_an_error_at_any_step_leaves_the_old_snapshot_or_the_new(error):
    rng, ids = random.Random(0), itertools.count(1)
    shard, before = StoredShard(Disk(), **RING), Disk()
    for _ in range(3):
        change(shard, rng, ids)
    take(shard, before)
    old, old_names = shard.items(), before.folder().names()
    shard.insert(insert_request(list(itertools.islice(ids, 12)), [1.0] * 12))
    new, seen = shard.items(), collections.Counter()

    for failing in itertools.count():
        disk, steps = before.killed(), itertools.count()

        def step(_, steps=steps, failing=failing):
            if next(steps) == failing:
                raise error

        disk.on_step = step
        try:
            take(shard, disk)
            assert items_in(disk) == new
        except type(error):
            assert items_in(disk.unpowered(rng)) in (old, new)
            found = items_in(disk)
            assert found == new or (found, disk.folder().names()) == (old, old_names)
            seen["new" if found == new else "old"] += 1
        if next(steps) <= failing:
            break
    assert seen["old"] > 10
    assert seen["new"] > 0

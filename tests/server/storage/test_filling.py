"""A restore into a data directory."""

import itertools
import os
import shutil

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import directory, filling, restore_source
from apex_replay_server.storage.folder import Folder
from support import assert_same, contents


def filled(ids, **options):
    replay = Local(**options)
    with ar.Client(replay) as client:
        client.insert({"id": np.array(ids)})
    return replay


def ids_in(**options):
    with Local(**options) as replay:
        return sorted(contents(replay).data["id"].tolist())


@pytest.fixture
def snapshot(tmp_path):
    with filled(range(6)) as replay, ar.Client(replay) as client:
        client.snapshot(tmp_path / "snapshot")
    return tmp_path / "snapshot"


def test_a_requeued_job_does_not_lose_what_came_after_the_snapshot(snapshot, tmp_path):
    data_dir = tmp_path / "data"
    with Local(restore=snapshot, data_dir=data_dir) as replay, ar.Client(replay) as client:
        client.insert({"id": np.array([6])})
    with pytest.raises(ar.InvalidInput, match=r"has items.*leave restore out.*--allow-drop"):
        Local(restore=snapshot, data_dir=data_dir)
    assert ids_in(data_dir=data_dir) == list(range(7))
    assert ids_in(restore=snapshot, data_dir=data_dir, allow_drop=True) == list(range(6))
    assert sorted(os.listdir(data_dir)) == ["has-shard-0-of-1", "shard-0-of-1"]


def test_a_directory_with_no_items_needs_no_consent(snapshot, tmp_path):
    with filled([9], data_dir=tmp_path / "data") as replay, ar.Client(replay) as client:
        client.clear()
    assert ids_in(restore=snapshot, data_dir=tmp_path / "data") == list(range(6))


def test_a_damaged_snapshot_costs_the_directory_nothing(snapshot, tmp_path):
    filled([9], data_dir=tmp_path / "data").close()
    (items,) = [p for p in snapshot.iterdir() if np.arange(6).tobytes() in p.read_bytes()]
    items.write_bytes(items.read_bytes()[:-1])
    with pytest.raises(ar.InvalidInput, match=items.name):
        Local(restore=snapshot, data_dir=tmp_path / "data", allow_drop=True)
    assert ids_in(data_dir=tmp_path / "data") == [9]


def test_a_directory_in_use_is_not_replaced(snapshot, tmp_path, monkeypatch):
    monkeypatch.setattr("apex_replay_server.storage.locking._LOCK_WAIT_S", 0)
    with filled([9], data_dir=tmp_path / "data"):
        with pytest.raises(ar.Unavailable, match="in use"):
            Local(restore=snapshot, data_dir=tmp_path / "data", allow_drop=True)
        with pytest.raises(ar.Unavailable, match="in use"):
            Local(restore=tmp_path / "data")
    assert ids_in(data_dir=tmp_path / "data") == [9]


def test_no_snapshot_is_filled(snapshot, tmp_path):
    other = shutil.copytree(snapshot, tmp_path / "other")
    names = sorted(os.listdir(snapshot))
    for data_dir in snapshot, snapshot / "data", other:
        with pytest.raises(ar.InvalidInput, match=r"data_dir is .*Give "):
            Local(restore=snapshot, data_dir=data_dir, allow_drop=True)
    assert sorted(os.listdir(snapshot)) == sorted(os.listdir(other)) == names


@pytest.mark.parametrize("shard", ["shard-0-of-1", "shard-2-of-4"])
def test_allow_drop_removes_nothing_that_is_not_a_shard_s(snapshot, tmp_path, shard):
    data_dir = tmp_path / "data"
    filled([9], data_dir=data_dir).close()
    inner = shutil.copytree(snapshot, data_dir / shard / "backup")
    for source in snapshot, inner:
        with pytest.raises(ar.InvalidInput, match=f"{shard}, but 'backup' in it is no part"):
            Local(restore=source, data_dir=data_dir, allow_drop=True)
    assert sorted(os.listdir(inner)) == sorted(os.listdir(snapshot))
    shutil.rmtree(inner)
    (data_dir / shard / "damaged-1-table-replay").mkdir()
    (data_dir / shard / "manifest.json.new").touch()
    assert ids_in(restore=snapshot, data_dir=data_dir, allow_drop=True) == list(range(6))


def test_cold_items_are_served_from_the_copy(tmp_path):
    data = {"obs": np.random.default_rng(0).integers(0, 256, (400, 10_000), np.uint8)}
    options = {"max_bytes": "1M", "max_disk_bytes": "1G"}
    with Local(data_dir=tmp_path / "old", **options) as replay, ar.Client(replay) as client:
        for part in np.split(data["obs"], 20):
            client.insert({"obs": part})
        client.snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot", data_dir=tmp_path / "new") as replay:
        shutil.rmtree(tmp_path / "snapshot")
        with ar.Client(replay) as client:
            assert client.info().cold_bytes > 2_000_000
        assert_same(contents(replay).data, data)


def test_a_queue_keeps_its_order_and_gives_no_item_twice(tmp_path):
    with filled(range(9), sampler="fifo") as replay, ar.Client(replay) as client:
        assert client.sample(4).id.tolist() == [0, 1, 2, 3]
        client.snapshot(tmp_path / "snapshot")
    for data_dir in None, tmp_path / "data":
        with Local(restore=tmp_path / "snapshot", data_dir=data_dir) as replay:
            assert contents(replay).data["id"].tolist() == [4, 5, 6, 7, 8]


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("old_count", [2, 3])
def test_a_kill_at_any_point_never_mixes_old_and_new_shards(snapshot, tmp_path, old_count):
    filled(range(100, 112), data_dir=tmp_path / "one").close()
    reshard(tmp_path / "one", tmp_path / "old", old_count)
    source = restore_source.find(snapshot)
    outcomes = set()

    def fill(root):
        filling.fill(root, source, [0, 1], 2, allow_drop=True, salvage=False)

    def size_at_start(root, count):
        try:
            directory.prepare_path(root.path, range(count), count, salvage=False)
        except ar.InvalidInput:
            return "refused"
        found = verify(root.path)
        assert not found.damage
        return found.items["replay"]

    for kill_at in itertools.count():
        root = Folder(shutil.copytree(tmp_path / "old", tmp_path / f"try-{kill_at}"))
        calls = itertools.count()

        def dying(call, calls=calls, kill_at=kill_at):
            def wrapper(*arguments, **keywords):
                if next(calls) >= kill_at:  # so nothing is cleaned up either
                    raise Killed
                return call(*arguments, **keywords)

            return wrapper

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in (Folder, "create"), (Folder, "rename"), (Folder, "remove"):
                patch.setattr(owner, name, dying(getattr(owner, name)))
            patch.setattr(shutil, "rmtree", dying(shutil.rmtree))
            try:
                fill(root)
                break
            except Killed:
                pass
        outcomes |= {size_at_start(root, count) for count in (old_count, 2)}
        fill(root)
        assert size_at_start(root, 2) == 6
        assert len(root.names()) == 4
    assert outcomes == {12, "refused", 6}

"""A snapshot's folder: what `force` replaces, keeps and refuses. And the call on the stubs."""

import itertools
import shutil
import sys
import threading

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer.snapshot_writer import SnapshotWriter
from apex_replay_core import keys, snapshot_index
from apex_replay_core.file_system import BasicFolder
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from apex_replay_proto.v1.storage_pb2 import Record
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import snapshots
from apex_replay_server.table.store import live_blocks
from support import ROOT, add_counting, assert_same, contents, eventually, run_command, running

WIDTH = 500


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_KEPT_BYTES", 1)


def insert(replay, ids, **options):
    """Each item takes WIDTH bytes, which do not compress."""
    noise = np.random.default_rng(ids[0]).integers(256, size=(len(ids), WIDTH), dtype=np.uint8)
    with ar.Client(replay) as client:
        return client.insert({"id": np.array(ids), "obs": noise}, **options)


def take(replay, folder, **options):
    with ar.Client(replay) as client:
        return client.snapshot(folder, force=True, **options)


def assert_holds(folder, replay):
    with Local(restore=folder) as restored:
        assert_same(tuple(contents(restored)), tuple(contents(replay)))
        theirs, ours = (ar.Client(each).info() for each in (restored, replay))
        assert (theirs.inserted, theirs.episodes) == (ours.inserted, ours.episodes)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def indexed(folder, kind):
    """The first file whose path in the snapshot has this word."""
    index = snapshot_index.read(BasicFolder(folder))
    return folder / next(file.name for path, file in index.items() if kind in path)


@pytest.mark.parametrize("episode", [pytest.param(None, marks=pytest.mark.slow), "one"])
def test_a_forced_snapshot_writes_only_what_is_new(tmp_path, episode):
    with Local(capacity=250, hard_capacity=250) as replay, ar.Client(replay) as client:
        old_keys = insert(replay, range(200), episode=episode)
        with ar.Learner(replay) as learner:
            learner.publish(np.arange(20_000))
        assert take(replay, tmp_path) > 200 * WIDTH + 160_000
        client.update(old_keys, np.arange(200))
        new_keys = insert(replay, range(200, 260), episode=episode)  # which pushes out the first 10
        assert 60 * WIDTH < take(replay, tmp_path) < 75 * WIDTH
        assert_holds(tmp_path, replay)
        client.delete(new_keys[5:7])
        assert 58 * WIDTH < take(replay, tmp_path) < 75 * WIDTH
        assert_holds(tmp_path, replay)
        insert(replay, range(260, 510), episode=episode)
        take(replay, tmp_path)
    assert sum(map(len, files_in(tmp_path).values())) < 275 * WIDTH + 160_000
    with Local(restore=tmp_path) as replay:
        insert(replay, [510], episode=episode)
        assert take(replay, tmp_path) < 15 * WIDTH + 170_000  # restored params have a new version
        assert_holds(tmp_path, replay)
        assert ar.Client(replay).fetch_params().data.tolist() == list(range(20_000))


@pytest.mark.parametrize("history", ["another table", "cleared", "another way"])
def test_no_file_is_kept_for_other_items_under_the_same_keys(tmp_path, monkeypatch, history):
    monkeypatch.setattr(keys, "first_serial", lambda *_: 1 << 52)
    folder, older = tmp_path / "newest", tmp_path / "older"
    with Local() as replay:
        insert(replay, range(10))
        take(replay, folder)
        shutil.copytree(folder, older)
    with Local(restore=older if history == "another way" else None) as replay:
        first_keys = insert(replay, range(100, 110))
        take(replay, folder)
        if history == "cleared":
            ar.Client(replay).clear()
            ar.Client(replay).insert({"other": np.arange(10)})
            take(replay, folder)
            assert_holds(folder, replay)
            return
    with Local(restore=older if history == "another way" else None) as replay:
        assert_same(insert(replay, range(200, 210)), first_keys)
        take(replay, folder)
        assert_holds(folder, replay)


@pytest.mark.parametrize("kind", ["items", "head", "index"])
@pytest.mark.parametrize("harm", ["removed", pytest.param("cut", marks=pytest.mark.slow)])
def test_a_harmed_file_is_named_and_the_next_snapshot_mends_it(tmp_path, kind, harm):
    with Local() as replay:
        insert(replay, range(10))
        take(replay, tmp_path)
        path = tmp_path / snapshot_index.INDEX if kind == "index" else indexed(tmp_path, kind)
        path.unlink() if harm == "removed" else path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(ar.InvalidInput, match=path.name):
            Local(restore=tmp_path)
        take(replay, tmp_path)
        assert_holds(tmp_path, replay)


def test_a_snapshot_after_a_salvage_keeps_no_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setattr(live_blocks, "GROUP_BYTES", 1)  # so that each insert is a record
    with Local() as replay:
        insert(replay, range(200))
        insert(replay, range(200, 400))
        take(replay, tmp_path)
    with indexed(tmp_path, "items").open("r+b") as file:
        file.write(b"harm")
    with Local(restore=tmp_path, salvage=True) as replay:
        assert contents(replay).data["id"].tolist() == list(range(200, 400))
        take(replay, tmp_path)
        assert_holds(tmp_path, replay)


def test_force_touches_nothing_that_is_not_a_snapshot_s(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/snapshot-2", tmp_path / "released")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.pt").write_text("weights")
    with Local(data_dir=tmp_path / "live") as replay:
        insert(replay, range(10))
        before = files_in(tmp_path)
        for name in ("live", "live/shard-0-of-1", "released", "run", "."):
            with pytest.raises(ar.InvalidInput, match="`force` replaces only a snapshot"):
                take(replay, tmp_path / name)
        assert files_in(tmp_path) == before

        take(replay, tmp_path / "copy")
        shutil.copytree(tmp_path / "run", tmp_path / "copy", dirs_exist_ok=True)
        shutil.copytree(tmp_path / "run", tmp_path / "copy/snapshot-notes")
        with pytest.raises(ar.InvalidInput, match="pass force=True"):
            ar.Client(replay).snapshot(tmp_path / "copy")
        take(replay, tmp_path / "copy")
        assert len(list(tmp_path.glob("copy/**/model.pt"))) == 2
        assert_holds(tmp_path / "copy", replay)
    with pytest.raises(ar.InvalidInput, match="--restore"):
        Local(data_dir=tmp_path / "copy")


def test_a_file_or_a_broken_link_is_no_folder_for_a_snapshot(tmp_path):
    (tmp_path / "file").write_text("weights")
    (tmp_path / "link").symlink_to(tmp_path / "purged")
    with Local() as replay:
        for name in ("file", "link"):
            with pytest.raises(ar.InvalidInput, match=f"{name} is a file or a broken link"):
                take(replay, tmp_path / name)
    assert files_in(tmp_path) == {tmp_path / "file": b"weights"}


def test_a_second_snapshot_into_one_folder_waits_for_the_first(tmp_path):
    with Local() as first, Local() as second:
        insert(first, range(10))
        insert(second, range(100, 105))
        other = threading.Thread(target=take, args=(second, tmp_path))

        def meanwhile(*_):
            if other.ident is None:
                with pytest.raises(ar.Unavailable, match="in use by a snapshot"):
                    ar.Client(second, timeout=0.05).snapshot(tmp_path, force=True)
                other.start()

        take(first, tmp_path, progress=meanwhile)
        other.join()
        assert_holds(tmp_path, second)


def test_an_unfinished_snapshot_is_refused_and_an_interrupted_one_is_removed(tmp_path):
    def interrupt(*_):
        with pytest.raises(ar.InvalidInput, match="never finished"):
            verify(tmp_path)
        raise KeyboardInterrupt

    with Local() as replay, ar.Client(replay) as client:
        client.insert({"id": np.arange(5)})
        with pytest.raises(KeyboardInterrupt):
            client.snapshot(tmp_path, progress=interrupt)
        assert {path.name for path in tmp_path.iterdir()} <= {snapshot_index.LOCK}
        client.snapshot(tmp_path)
    assert verify(tmp_path).items == {"replay": 5}


def test_verify_counts_the_items_that_an_actor_held(tmp_path):
    with Local() as replay, ar.Actor(replay, n_step=1) as actor:
        add_counting(actor, 7)
        take(replay, tmp_path)
    assert verify(tmp_path).items == {"replay": 7}


def test_a_reshard_of_a_snapshot_is_as_private_as_the_snapshot(tmp_path):
    with Local() as replay:
        insert(replay, range(10))
        take(replay, tmp_path / "copy")
    assert reshard(tmp_path / "copy", tmp_path / "wider", 2).items == {"replay": 10}
    assert not (tmp_path / "wider/shard-0-of-2").stat().st_mode & 0o077
    assert not any(path.stat().st_mode & 0o002 for path in (tmp_path / "wider").rglob("*"))


def test_a_queue_comes_back_from_kept_files_with_what_was_not_drawn(tmp_path):
    with Local(sampler="fifo") as replay, ar.Client(replay) as client:
        insert(replay, range(100))
        take(replay, tmp_path)
        assert client.sample(30).id.tolist() == list(range(30))
        insert(replay, range(100, 105))
        assert take(replay, tmp_path) < 15 * WIDTH
    with Local(restore=tmp_path) as replay, ar.Client(replay) as client:
        assert client.info().size == 75
        assert client.sample(75).id.tolist() == list(range(30, 105))


@pytest.mark.slow
def test_each_snapshot_of_a_busy_service_has_all_that_was_acknowledged_before_it(serve, tmp_path):
    address, acknowledged, is_over = serve(shards=2).address, [], threading.Event()

    def write():
        with ar.Client(address) as client:
            for start in itertools.takewhile(lambda _: not is_over.is_set(), range(0, 10**5, 50)):
                ids = np.arange(start, start + 50)
                client.insert({"id": ids, "obs": np.zeros((50, 20))})
                acknowledged.extend(ids.tolist())

    writer = threading.Thread(target=write)
    writer.start()
    try:
        eventually(lambda: acknowledged)
        for _ in range(6):
            before = set(acknowledged)
            take(address, tmp_path)
            with Local(restore=tmp_path) as restored:
                found = contents(restored).data["id"].tolist()
            assert len(found) == len(set(found))
            assert before <= set(found)
    finally:
        is_over.set()
        writer.join()


@pytest.mark.slow
def test_a_killed_process_leaves_the_old_snapshot_and_no_lock(tmp_path):
    script = """if True:
        import os, sys, numpy as np, apex_replay as ar, apex_replay_server as server
        client = ar.Client(server.Local(restore=sys.argv[1]))
        client.insert({"id": np.arange(9000), "obs": np.ones((9000, 500), np.uint8)})
        client.snapshot(sys.argv[1], force=True, progress=lambda *_: os._exit(9))
    """
    with Local() as replay:
        insert(replay, range(10))
        take(replay, tmp_path)
        count = len(files_in(tmp_path))
        with running([sys.executable, "-c", script, tmp_path]) as process:
            assert process.wait(60) == 9
        assert len(files_in(tmp_path)) > count
        assert_holds(tmp_path, replay)
        take(replay, tmp_path)
        assert len(files_in(tmp_path)) == count


@pytest.mark.slow
def test_the_command_replaces_a_snapshot_of_several_shards(serve, tmp_path):
    address = serve(shards=2).address
    for stop in (10, 20):
        insert(address, range(stop - 10, stop))
        assert run_command("snapshot", address, tmp_path, "--force").returncode == 0
        assert verify(tmp_path).items == {"replay": stop}
    assert "--force" in run_command("snapshot", address, tmp_path).stderr


@pytest.mark.parametrize(
    "path", ["", "/a", "../a", "a/../../b", "a//b", "a/", "a\\..\\b", "a\n", "a\0", "a" * 300]
)
def test_a_path_that_is_no_snapshot_s_is_refused(tmp_path, path):
    with pytest.raises(ar.ReplayError, match="cannot hold"):
        SnapshotWriter(BasicFolder(tmp_path)).append(path, b"x")
    assert not list(tmp_path.iterdir())


def test_one_call_cannot_add_to_the_files_of_another(tmp_path):
    writer = SnapshotWriter(BasicFolder(tmp_path))
    writer.append("a/b", b"1")
    writer.append("a/b", b"2")
    writer.end_call()
    for call in (lambda: writer.append("a/b", b"3"), lambda: writer.keep("a/c")):
        with pytest.raises(ar.ReplayError, match="cannot hold"):
            call()
    writer.commit()
    assert indexed(tmp_path, "a/b").read_bytes() == b"12"


def test_a_program_on_the_stubs_gets_records_or_files(serve):
    address = serve().address
    with ar.Client(address) as client, grpc.insecure_channel(address) as channel:
        client.insert({"id": np.arange(5)})
        stub = ReplayStub(channel)
        (response,) = stub.Snapshot(pb.SnapshotRequest())
        head, items, _ = map(Record.FromString, response.records)
        assert (head.head.inserted, items.blocks[0].count, response.files) == (5, 5, [])
        (response,) = stub.Snapshot(pb.SnapshotRequest(directory={"id": "a", "tables": ["replay"]}))
        assert "shard-0-of-1/manifest.json" in [part.path for part in response.files]
        for wrong in ({"id": "", "tables": ["replay"]}, {"id": "a", "tables": ["other"]}):
            with pytest.raises(grpc.RpcError, match=r"directory\.(id|tables) is"):
                list(stub.Snapshot(pb.SnapshotRequest(directory=wrong)))


def test_small_blocks_of_every_kind_of_field_come_back_whole_when_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(live_blocks, "JOINED_FRACTION", 2)
    rng = np.random.default_rng(0)
    screen = rng.integers(256, size=(40, 40), dtype=np.uint8)
    with Local() as replay, ar.Client(replay) as client:
        for turn in range(6):
            obs = np.stack([screen] * 150)  # so that most frames are differences from a key frame
            obs[:, turn, :3] = rng.integers(256, size=(150, 3))
            texts = ["é" * (row % 3) + str(turn) * (row % 2) for row in range(150)]
            found = client.insert({"obs": obs, "text": texts}, episode=turn % 2)
        client.delete(found[3:5])
        take(replay, tmp_path)
        assert_holds(tmp_path, replay)
        with Local(restore=tmp_path) as restored:
            for each, is_joined in (replay, False), (restored, True):
                table = each._shard._shard.table("replay").table
                assert (len(table._parts.store._blocks) < 3) == is_joined

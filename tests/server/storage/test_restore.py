"""Starting from a snapshot. test_filling.py has what is particular to a data_dir."""

import contextlib
import os
import shutil

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core import keys, limits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from apex_replay_server import Local, verify
from apex_replay_server.storage import loading
from support import ROOT, assert_same, contents, eventually, kill_shard, rows, run_command

PLAIN = {"alpha": 1, "epsilon": 0}


def insert(address, ids, **keywords):
    """Each item's priority is its id plus 1."""
    ids = np.array(ids)
    with ar.Client(address, **keywords) as client:
        return client.insert({"id": ids}, priorities=ids + 1.0)


def take_snapshot(address, folder):
    with ar.Client(address) as client:
        client.snapshot(folder, force=True)
    return folder


def ids_in(address, **keywords):
    found = contents(address, **keywords)
    assert_same(found.priorities, found.data["id"] + 1.0)
    return sorted(found.data["id"].tolist())


def files_in(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def snapshot(tmp_path):
    with Local(capacity=100, **PLAIN) as replay:
        insert(replay, range(60))
        with ar.Client(replay) as client:
            client.publish({"w": np.arange(3.0)}, step=7)
        return take_snapshot(replay, tmp_path / "snapshot")


def test_two_restores_at_once_leave_the_folder_as_it_was(snapshot):
    before = files_in(snapshot)
    with Local(restore=snapshot) as first, Local(restore=str(snapshot)) as second:
        insert(first, range(60, 70))
        assert ids_in(first) == list(range(70))
        assert ids_in(second) == list(range(60))
        with ar.Client(second) as client:
            params = client.fetch_params()
        assert_same(params.data, {"w": np.arange(3.0)})
        assert params.step == 7
    assert files_in(snapshot) == before


def test_the_folder_is_not_needed_after_the_start(snapshot):
    with Local(restore=snapshot) as replay:
        shutil.rmtree(snapshot)
        replay.configure(capacity=200)
        replay.configure("more")
        assert ids_in(replay) == list(range(60))


@pytest.mark.parametrize("fills", [False, True])
def test_stored_options_apply_and_tighter_ones_need_consent(snapshot, tmp_path, fills):
    start = {"restore": snapshot, "data_dir": tmp_path / "data" if fills else None}
    with pytest.raises(ar.InvalidInput, match=r"drop the oldest 50 of its 60 .*--allow-drop"):
        Local(capacity=10, **start)
    with Local(**start) as replay, ar.Client(replay) as client:
        assert client.info().capacity == 100
        assert client.info().mass == sum(range(1, 61))
    with Local(capacity=10, allow_drop=True, **start) as replay:
        assert ids_in(replay) == list(range(50, 60))


def test_a_folder_with_no_snapshot_is_refused(tmp_path):
    with pytest.raises(ar.InvalidInput, match=r"which is no folder.*leave restore out"):
        Local(restore=tmp_path / "absent")
    with pytest.raises(ar.InvalidInput, match=r"which is empty.*leave restore out"):
        Local(restore=tmp_path)
    (tmp_path / "model.pt").touch()
    with pytest.raises(ar.InvalidInput, match="which has no snapshot"):
        Local(restore=tmp_path)
    assert os.listdir(tmp_path) == ["model.pt"]


def test_every_file_is_checked(snapshot):
    for path in [path for path in snapshot.iterdir() if path.stat().st_size]:
        sound = path.read_bytes()
        flipped = bytearray(sound)
        flipped[len(sound) // 2] ^= 4
        for data in flipped, sound[:-2]:
            path.write_bytes(data)
            with pytest.raises(ar.InvalidInput, match=path.name):
                Local(restore=snapshot)
        path.unlink()
        with pytest.raises(ar.InvalidInput, match=path.name):
            Local(restore=snapshot)
        path.write_bytes(sound)


@pytest.mark.parametrize("fills", [False, True])
def test_a_salvage_keeps_what_is_intact(snapshot, tmp_path, fills, caplog):
    (params,) = [p for p in snapshot.iterdir() if np.arange(3.0).tobytes() in p.read_bytes()]
    params.write_bytes(b"x")
    before = files_in(snapshot)
    data_dir = tmp_path / "data" if fills else None
    with Local(restore=snapshot, data_dir=data_dir, salvage=True) as replay:
        assert ids_in(replay) == list(range(60))
    assert f"salvaging: {params}" in caplog.text
    assert files_in(snapshot) == before


@pytest.mark.parametrize("fills", [False, True])
def test_a_salvage_does_without_a_state_of_draws_that_lacks_a_chunk(tmp_path, monkeypatch, fills):
    with Local(**PLAIN) as replay, monkeypatch.context() as patch:
        insert(replay, range(60))
        patch.setattr(limits, "CHUNK_BYTES", 200)
        folder = take_snapshot(replay, tmp_path / "snapshot")
    (state,) = [p for p in folder.iterdir() if b"fields.npy" in p.read_bytes()]
    state.write_bytes(state.read_bytes()[:-1])
    data_dir = tmp_path / "data" if fills else None
    with Local(restore=folder, data_dir=data_dir, salvage=True) as replay:
        assert ids_in(replay) == list(range(60))


def test_a_damaged_manifest_does_not_send_the_user_to_a_salvage_that_fails(snapshot):
    (manifest,) = [p for p in snapshot.iterdir() if b'"origin"' in p.read_bytes()]
    manifest.write_bytes(b"x")
    for salvage in False, True:
        with pytest.raises(ar.InvalidInput, match=f"{manifest.name} is not JSON.*even with --salv"):
            Local(restore=snapshot, salvage=salvage)


def test_a_snapshot_that_is_replaced_while_it_is_read_is_not_called_damaged(snapshot, monkeypatch):
    load = loading.load

    def replace_and_load(*arguments):
        with Local(**PLAIN) as other:
            insert(other, [99])
            take_snapshot(other, snapshot)
        load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "load", replace_and_load)
        with pytest.raises(ar.Unavailable, match="was replaced or removed while"):
            Local(restore=snapshot)
    with Local(restore=snapshot) as replay:
        assert ids_in(replay) == [99]


def test_two_restores_give_out_different_keys(snapshot, monkeypatch):
    """The clock is behind the stored keys, as another machine's may be."""
    given = set()
    first_serial = keys.first_serial
    monkeypatch.setattr(keys, "first_serial", lambda name, now_s: first_serial(name, now_s - 999))
    for _ in range(2):
        with Local(restore=snapshot) as replay:
            new = insert(replay, [60]).item()
            assert new == contents(replay).keys.max()
            given.add(new)
    assert len(given) == 2


def test_a_stopped_data_directory_can_be_restored_too(tmp_path):
    with Local(data_dir=tmp_path, **PLAIN) as replay:
        insert(replay, range(5))
    with Local(restore=tmp_path) as replay:
        assert ids_in(replay) == list(range(5))


@pytest.mark.parametrize("name", ["snapshot-1", "snapshot-2"])
def test_the_two_shards_of_a_released_snapshot_become_a_local(name):
    folder = ROOT / "tests/fixtures" / name
    before = files_in(folder)
    with Local(restore=folder) as replay, ar.Client(replay) as client:
        found = contents(replay)
        assert_same(client.fetch_params().data, {"w": np.arange(3.0)})
    order = np.argsort(found.priorities)
    assert_same(rows(found.data, order)["obs"][0], np.arange(60.0).reshape(20, 3))
    assert_same(found.priorities[order], np.arange(20) + 1e-6)
    assert files_in(folder) == before


def test_a_table_that_was_larger_than_memory_names_its_ways_out(tmp_path):
    folder = tmp_path / "snapshot"
    with Local(data_dir=tmp_path / "data", max_disk_bytes="1G", **PLAIN) as replay:
        insert(replay, range(5))
        take_snapshot(replay, folder)
    with pytest.raises(ar.InvalidInput, match=r"needs a data_dir.*snapshot has.*disk_bytes=None"):
        Local(restore=folder)
    with Local(restore=folder, max_disk_bytes=None) as replay:
        assert ids_in(replay) == list(range(5))


@pytest.mark.parametrize("way", ["restore", "data_dir"])
def test_joined_blocks_keep_their_items_and_stay_a_small_part_of_the_table(tmp_path, way):
    obs = np.random.default_rng(0).random((12_801, 8), np.float32)
    with Local(data_dir=tmp_path / "data_dir") as replay, ar.Client(replay) as client:
        for start in range(0, 12_800, 64):
            steps = {"obs": obs[start:][:64], "next_obs": obs[start + 1 :][:64]}
            client.insert(steps, episode=start // 640)
        client.delete(contents(replay).keys[5::97])
        expected = contents(replay)
        episodes = client.info().episodes
        client.snapshot(tmp_path / "restore")
    with Local(**{way: tmp_path / way}) as replay, ar.Client(replay) as client:
        found = contents(replay)
        assert_same((found.keys, found.data), (expected.keys, expected.data))
        assert client.info().episodes == episodes
        assert 32 <= len(replay._shard._shard.tables["replay"].table._parts.store._blocks) < 150


# Exact draws

WINDOWS = [None, ar.NStep(3, 0.9), ar.Sequence(4), ar.Sequence(3, whole=True)]


def draws_of(folder, stops, data_dir=None, **options):
    """A job that inserts, draws, updates, trims and deletes, and is resumed after some rounds."""
    rng = np.random.default_rng(0)
    drawn = []
    with contextlib.ExitStack() as stack:
        replay = stack.enter_context(Local(seed=3, capacity=60, trim_every=3, **options))
        for turn in range(10):
            with ar.StepActor(replay) as actor:
                for t in range(20 * turn, 20 * turn + 20):
                    actor.add(t, t % 2, t / 7, t + 1, t % 10 == 9)
            with ar.Client(replay) as client:
                for window in WINDOWS:
                    batch = client.sample(8, window=window)
                    drawn.append((batch.data, batch.probability, batch.weight))
                    client.update(batch.key, rng.random(8))
                client.delete(batch.key[: turn % 7])
            if turn in stops:
                take_snapshot(replay, folder)
                stack.close()
                again = Local(restore=folder, data_dir=data_dir, allow_drop=True)
                replay = stack.enter_context(again)
    return tuple(drawn)


@pytest.mark.parametrize("sampler", ["proportional", "rank", "uniform"])
def test_a_restored_table_draws_as_one_that_never_stopped(tmp_path, sampler):
    expected = draws_of(None, (), sampler=sampler)
    assert_same(draws_of(tmp_path / "a", (1, 5, 6), sampler=sampler), expected)
    assert_same(draws_of(tmp_path / "b", (4, 8), tmp_path / "data", sampler=sampler), expected)


def test_another_seed_starts_a_run_of_its_own(tmp_path):
    def draw(replay):
        with replay, ar.Client(replay) as client:
            return client.sample(30).id.tolist()

    replay = Local(seed=1, **PLAIN)
    insert(replay, range(500))
    folder = take_snapshot(replay, tmp_path / "snapshot")
    expected = draw(replay)
    assert draw(Local(restore=folder)) == draw(Local(restore=folder, seed=1)) == expected
    assert draw(Local(restore=folder, seed=2)) == draw(Local(restore=folder, seed=2)) != expected


# Services


@pytest.mark.slow
def test_any_number_of_shards_gets_each_item_and_episode_once(serve, tmp_path):
    folder = tmp_path / "snapshot"
    with Local(tables={"replay": PLAIN, "steps": {}}) as replay:
        insert(replay, range(90))
        with ar.StepActor(replay, table="steps") as actor:
            for t in range(95):
                actor.add(t, 0, 1.0, t + 1, t % 10 == 9)
            take_snapshot(replay, folder)  # which has these steps beside the table
    for shards, data_dir in (3, None), (2, tmp_path / "data"), (2, None):
        with serve(shards=shards, restore=folder, data_dir=data_dir) as server:
            assert ids_in(server.address) == list(range(90))
            with ar.Client(server.address) as client:
                assert {shard.size for shard in client.info().shards} == {90 // shards}
            with ar.Client(server.address, table="steps") as client:
                assert sorted(contents(server.address, table="steps").data["obs"]) == [*range(95)]
                windows = client.sample(200, window=ar.Sequence(10, whole=True)).obs
            assert {each[0] for each in windows.tolist()} == set(range(0, 90, 10))
            take_snapshot(server.address, folder)
    assert verify(folder).items == {"replay": 90, "steps": 95}
    with Local(restore=folder) as replay:
        assert contents(replay).data["id"].tolist() == list(range(90))


@pytest.mark.slow
def test_peers_each_take_their_part(peers, snapshot, tmp_path):
    addresses, start = peers
    for index, data_dir in enumerate([tmp_path / "shared", tmp_path / "shared", None]):
        start(index, restore=snapshot, data_dir=data_dir)
    assert ids_in(addresses[0]) == list(range(60))


@pytest.mark.slow
def test_a_shard_that_dies_does_not_go_back_to_the_snapshot(serve, snapshot):
    server = serve(shards=2, restore=snapshot)
    with ar.Client(server.address, timeout=20) as client:
        assert client.info().size == 60
        kill_shard(server, 1)
        eventually(lambda: [shard.size for shard in client.info().shards] == [30, 0])
        with pytest.raises(ar.ReplayError, match=r"shard 1 restarted .* without"):
            client.snapshot(snapshot, force=True)
    assert verify(snapshot).items == {"replay": 60}


@pytest.mark.slow
def test_a_shard_that_dies_goes_on_from_its_filled_data_directory(serve, snapshot, tmp_path):
    server = serve(restore=snapshot, data_dir=tmp_path / "data")
    insert(server.address, range(60, 70))
    shutil.rmtree(snapshot)
    kill_shard(server)
    assert ids_in(server.address) == list(range(70))


@pytest.mark.slow
def test_clients_carry_on_with_a_service_that_is_restored(serve, tmp_path):
    server = serve(**PLAIN)
    port = server.address.split(":")[1]
    with ar.Client(server.address, timeout=20) as client:
        insert(server.address, range(5))
        client.publish({"w": np.zeros(1)})
        folder = take_snapshot(server.address, tmp_path / "own")
        lost = client.insert({"id": np.array([5])})
        later = client.publish({"w": np.ones(1)})
        server.close()
        with serve(port=port, restore=folder):
            assert client.info().size == 5
            client.insert({"id": np.array([6])})
            assert client.update(lost, [1.0]) == 0
            assert_same(client.fetch_params(newer_than=later).data, {"w": np.zeros(1)})


@pytest.mark.slow
def test_the_command_refuses_a_snapshot_as_a_data_directory(snapshot):
    done = run_command("serve", "--port", 0, "--data-dir", snapshot)
    assert (done.returncode, "--restore" in done.stderr) == (2, True)
    done = run_command("serve", "--port", 0, "--restore", snapshot, "--capacity", 10)
    assert (done.returncode, "--allow-drop" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_queue_s_batches_that_were_drawn_ahead_are_the_next_ones(serve, tmp_path):
    server = serve(sampler="fifo", **PLAIN)
    insert(server.address, range(10))
    reader = pb.Reader(id=1, lease_s=600)
    with grpc.insecure_channel(server.address) as channel:
        list(ReplayStub(channel).Sample(pb.SampleRequest(counts=[4], reader=reader)))
    folder = take_snapshot(server.address, tmp_path / "snapshot")
    for data_dir in None, tmp_path / "data":
        with Local(restore=folder, data_dir=data_dir) as replay, ar.Client(replay) as client:
            assert client.sample(6).id.tolist() == list(range(6))
    with Local(data_dir=tmp_path / "data") as replay:
        assert ids_in(replay) == [6, 7, 8, 9]

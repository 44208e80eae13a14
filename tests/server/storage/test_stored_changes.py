"""What changes about stored items outlasts a stop, a kill, a snapshot, a reshard and an export."""

import random
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
import changing_run
from apex_replay._transfer.snapshot import request_for, write_files
from apex_replay._transfer.snapshot_writer import replacing
from apex_replay_core import snapshot_index
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import column_files, log, snapshots, state_file
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.table_files import stored_head
from apex_replay_server.table.store import live_blocks
from simulated_disk import Disk, File, SimulatedFolder
from stored_shard import StoredShard
from support import assert_distribution, assert_same, contents, eventually, kill_shard, rows
from waiting import wait_for_all_shards

WRITABLE = ["latent", "reward", "text", "tokens"]


def values(ids, version):
    ids = np.asarray(ids)
    return {
        "latent": (ids[:, None] * 1000 + version + np.arange(64)).astype(np.float32),
        "reward": ids + version / 8,
        "text": [f"{each} v{version}" * (each % 3) for each in ids],
        "tokens": ar.Ragged([np.arange((each + version) % 5) for each in ids]),
    }


def fill(client, count):
    ids = np.arange(count)
    return client.insert({"id": ids, **values(ids, 0)})


def by_id(address):
    data = contents(address).data
    return rows(data, data["id"].argsort())


def write_some(client, keys):
    """Different fields of different items, some of them twice."""
    ids = np.arange(len(keys))
    client.write(keys[::2], values(ids[::2], 1))
    client.write(keys[::3], {"reward": values(ids[::3], 2)["reward"]})
    client.write(keys[::5], {"text": values(ids[::5], 3)["text"]})


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 2000)
    monkeypatch.setattr(state_file, "MIN_REWRITE_BYTES", 1000)
    monkeypatch.setattr(column_files, "MIN_FILE_BYTES", 2000)
    monkeypatch.setattr(live_blocks, "GROUP_BYTES", 20_000)
    monkeypatch.setattr(snapshots, "MIN_FILE_BYTES", 20_000)
    monkeypatch.setattr(snapshots, "MIN_KEPT_BYTES", 1000)


def test_writes_outlast_a_stop_a_snapshot_a_reshard_and_an_export(tmp_path):
    # These names alone would not fit in the head's sector.
    long_names = {f"{'x' * 300}{number}": np.zeros(40) for number in range(2)}
    with Local(data_dir=tmp_path / "data", writable=[*WRITABLE, *long_names]) as replay:
        client = ar.Client(replay)
        keys = client.insert({"id": np.arange(40), **values(range(40), 0), **long_names})
        write_some(client, keys)
        client.delete(keys[4:7])
        wanted = by_id(replay)
        client.snapshot(tmp_path / "snapshot")
        client.export_to(tmp_path / "items.npz")
    assert (tmp_path / "data/shard-0-of-1/table-replay/head").stat().st_size == 512
    reshard(tmp_path / "data", tmp_path / "three", 3)
    assert not verify(tmp_path / "three").damage
    for options in (
        {"restore": tmp_path / "snapshot"},
        {"restore": tmp_path / "three"},
        {"restore": tmp_path / "data", "data_dir": tmp_path / "copy"},
        {"data_dir": tmp_path / "data"},
    ):
        with Local(**options) as replay:
            assert_same(by_id(replay), wanted)
            assert ar.Client(replay).write(contents(replay).keys[:1], {"reward": [1.0]}) == 1
    with Local(writable=WRITABLE) as replay:
        ar.Client(replay).import_from(tmp_path / "items.npz")
        assert_same(by_id(replay), wanted)


@pytest.mark.slow
def test_a_later_snapshot_has_the_writes_and_stays_cheap(tmp_path, small_files):
    folder = tmp_path / "snapshot"

    def new_bytes(client):
        before = set(folder.glob("snapshot-*"))
        client.snapshot(folder, force=True)
        with Local(restore=folder) as restored:
            assert_same(by_id(restored), by_id(replay))
        return sum(path.stat().st_size for path in set(folder.glob("snapshot-*")) - before)

    with Local(writable=WRITABLE) as replay:
        client = ar.Client(replay)
        keys = fill(client, 1000)
        whole = new_bytes(client)
        client.write(keys[::100], values(range(0, 1000, 100), 1))  # some in every file
        assert new_bytes(client) < whole / 10
    with Local(restore=folder) as replay:  # its files lack those writes, and are kept again
        client = ar.Client(replay)
        client.write(keys[1::100], values(range(1, 1000, 100), 2))
        assert new_bytes(client) < whole / 10
        client.write(keys, values(range(1000), 3))
        assert new_bytes(client) < 1.1 * whole
        assert not any("columns" in path for path in snapshot_index.read(Folder(folder)))
        assert new_bytes(client) < whole / 10


def filled_shard(items, **options):
    shard = StoredShard(disk := Disk(), writable=changing_run.WRITABLE, **options)
    for first in range(1, items + 1, 10):
        changing_run.insert(shard, changing_run.insert_request(range(first, first + 10)))
    return shard, disk, [item.key for item in changing_run.state_of(shard.table).values()]


def test_a_snapshot_has_the_values_of_its_first_moment(tmp_path, small_files):
    shard, _, keys = filled_shard(300)
    for version in (1, 3):  # the second keeps the first one's files
        changing_run.write(shard, keys[::20], [1, 2, 3], version)
        wanted = changing_run.state_of(shard.table)
        with replacing(Folder(tmp_path)) as writer:
            request = request_for(writer, 0, 1, "replay", ["replay"])
            responses = snapshots.snapshot_responses(shard.served.contents, request, "job")
            changing_run.write(shard, keys[::10], [1, 2, 3], version + 1)
            write_files(writer, responses, lambda: None)
        with Local(restore=tmp_path) as replay:
            assert contents(replay).data["small"].tolist() == [
                item.versions[1] for item in wanted.values()
            ]
            assert_same(contents(replay).data["large"], large_values(wanted))
    assert writer.kept_bytes


def large_values(state):
    return changing_run.values_of(1, [item.versions[0] for item in state.values()])


@pytest.mark.parametrize(("fields", "row_bytes"), [([1, 2], 138 + 16), ([2], 16)])
@pytest.mark.parametrize("share", [0.1, 1])
@pytest.mark.slow
def test_rewrites_leave_the_directory_level_and_write_little_more_than_changed(
    share, fields, row_bytes, small_files
):
    shard, disk, keys = filled_shard(200)
    shard.save()
    logged_bytes, sizes, rng = disk.root.size(), [], random.Random(0)
    with mock.patch.object(
        SimulatedFolder, "write", autospec=True, side_effect=SimulatedFolder.write
    ) as write:
        for version in range(int(10 / share)):
            changing_run.write(shard, rng.sample(keys, int(share * 200)), fields, version)
            shard.save()
            sizes.append(disk.root.size() - logged_bytes)
    calls = [call.args for call in write.call_args_list if call.args[1].startswith("columns")]
    assert sum(len(piece) for args in calls for piece in args[3:]) < 2 * 10 * 200 * row_bytes
    assert max(sizes) < 3 * 200 * row_bytes + 2000
    restarted = StoredShard(disk.unpowered(rng), writable=changing_run.WRITABLE)
    assert changing_run.state_of(restarted.table) == changing_run.state_of(shard.table)
    shard.clear()
    shard.save()
    assert not any(name.startswith("columns") for name in shard.journal.folder.names())


@pytest.mark.parametrize("evict", ["priority", "reservoir"])
@pytest.mark.slow
def test_a_table_that_evicts_from_anywhere_stays_level_on_disk(evict, small_files):
    options = {"evict": evict, "capacity": 50, "hard_capacity": 50}
    shard, disk, keys = filled_shard(50, **options)
    shard.table.update(np.array(keys[:1]), np.array([1e9]))  # so the oldest file cannot simply go
    shard.journal.note_priorities(np.array(keys[:1]))
    full_bytes, sizes = disk.root.size(), []
    for first in range(51, 1051, 25):
        changing_run.insert(shard, changing_run.insert_request(range(first, first + 25)))
        shard.save()
        sizes.append(disk.root.size())
    assert max(sizes) < 3 * full_bytes
    restarted = StoredShard(disk.killed(), writable=changing_run.WRITABLE, **options)
    assert changing_run.state_of(restarted.table) == changing_run.state_of(shard.table)
    assert restarted.table.stats().trimmed == 1000


@pytest.mark.slow
def test_damage_to_a_file_of_columns_or_to_the_option_is_named(small_files):
    shard, disk, keys = filled_shard(40)
    for version, some in enumerate((keys[:20], keys[20:]), 1):
        changing_run.write(shard, some, [1, 2, 3], version)
        shard.save()
    files = shard.journal.folder.directory.entries
    names = [name for name in files if name.startswith(("columns", "writable"))]
    assert len(names) == 3
    for name in names:
        data = files[name].data
        # The second leaves whole frames: it takes just the record that ends a file.
        for damaged in (data[:-1], data[: data.rindex(b"ARec")], data[:30] + b"?" + data[31:]):
            files[name] = File(damaged)
            with pytest.raises(ar.InvalidInput, match=f"{name} .*Damaged data"):
                StoredShard(disk.killed(), writable=changing_run.WRITABLE)
            salvaged = StoredShard(disk.killed(), salvage=True, writable=changing_run.WRITABLE)
            found = changing_run.state_of(salvaged.table)
            assert len(found) == 40
            assert any(item.versions != (0, 0, 0) for item in found.values())
        files[name] = File(data)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_queue_s_leased_items_keep_what_was_written_to_them(is_saved):
    shard, disk, keys = filled_shard(10, sampler="fifo", capacity=100)
    changing_run.write(shard, keys, [1, 2, 3], 1)
    shard.save()
    shard.sample(pb.SampleRequest(counts=[4], reader=pb.Reader(id=1)))
    if is_saved:
        shard.sample(pb.SampleRequest(reader=pb.Reader(id=1)))  # gives them back
        changing_run.write(shard, keys, [1, 2, 3], 2)
        shard.save()
    shard = StoredShard(disk.killed(), writable=changing_run.WRITABLE, sampler="fifo", capacity=100)
    shard.sample(pb.SampleRequest(reader=pb.Reader(id=1)))
    found = changing_run.state_of(shard.table)
    assert [item.versions for item in found.values()] == [(1 + is_saved,) * 3] * 10


def drain(address):
    """The ids of all the draws that a table with max_uses has left."""
    ids = []
    with ar.Client(address, timeout=20) as client:
        while size := client.info().size:
            ids += client.sample(size).id.tolist()
    return ids


def test_counts_of_uses_outlast_a_stop_a_snapshot_and_a_reshard(tmp_path):
    with Local(data_dir=tmp_path / "data", max_uses=3) as replay:
        client = ar.Client(replay)
        client.insert({"id": np.arange(30)})
        client.snapshot(tmp_path / "snapshot")
        drawn = client.sample(50).id.tolist()
        client.snapshot(tmp_path / "snapshot", force=True)
    reshard(tmp_path / "data", tmp_path / "three", 3)
    for options in (
        {"restore": tmp_path / "snapshot"},
        {"restore": tmp_path / "three"},
        {"data_dir": tmp_path / "data"},
    ):
        with Local(**options) as replay:
            assert sorted(drawn + drain(replay)) == sorted([*range(30)] * 3)
            assert ar.Client(replay).info().used_up == 30


def test_counts_start_over_once_max_uses_has_been_off(tmp_path):
    with Local(data_dir=tmp_path, max_uses=2) as replay:
        ar.Client(replay).insert({"id": np.arange(10)})
        ar.Client(replay).sample(10, replace=False)
    for max_uses in (None, 2):
        Local(data_dir=tmp_path, max_uses=max_uses).close()
    with Local(data_dir=tmp_path) as replay:
        assert len(drain(replay)) == 20


def episodes_in(address):
    """The ids of each episode that can be drawn whole."""
    batch = ar.Client(address).sample(200, window=ar.Episode())
    return {tuple(ids[mask]) for ids, mask in zip(batch.extras["id"], batch.mask, strict=True)}


def test_which_episodes_are_whole_outlasts_every_kind_of_copy(tmp_path, small_files):
    noise = np.random.default_rng(0).integers(0, 256, (3, 2000), np.uint8)
    with Local(data_dir=tmp_path / "data") as replay:
        client = ar.Client(replay)
        actor = ar.StepActor(replay)
        for step in range(3):
            actor.add(noise[step], 0, 0.0, noise[(step + 1) % 3], False, extras={"id": step})
        actor.flush()
        steps = contents(replay).data
        client.snapshot(tmp_path / "snapshot")
        actor.end_episode()  # after its last step is in a file that the next snapshot keeps
        actor.flush()
        for name, last in enumerate((True, False, True, True, True), 1):
            own = steps | {"extras": {"id": 10 * name + np.arange(3)}}
            keys = client.insert(own, episode=name, last=last)
            client.delete(keys[name - 3 : name - 2] if name >= 3 else keys[:0])
        wanted = {(0, 1, 2), (10, 11, 12)}  # one is open, and three have lost a step
        assert episodes_in(replay) == wanted
        client.snapshot(tmp_path / "snapshot", force=True)
        client.export_to(tmp_path / "steps.npz")
    reshard(tmp_path / "data", tmp_path / "two", 2)
    for options in (
        {"restore": tmp_path / "snapshot"},
        {"restore": tmp_path / "two"},
        {"data_dir": tmp_path / "data"},
        {},
    ):
        with Local(**options) as replay:
            if not options:
                ar.Client(replay).import_from(tmp_path / "steps.npz")
            assert episodes_in(replay) == wanted, options


def test_an_imported_file_s_episodes_are_whole_with_no_flags(tmp_path):
    np.savez(tmp_path / "groups.npz", episode=[5, 5, 6, 6, 6], **{"extras/id": np.arange(5)})
    with Local() as replay:
        ar.Client(replay).import_from(tmp_path / "groups.npz", episodes=True)
        assert episodes_in(replay) == {(0, 1), (2, 3, 4)}


def test_an_import_counts_what_an_evictor_has_left_of_it(tmp_path):
    np.savez(tmp_path / "items.npz", id=np.arange(10), priority=[9.0, 1] * 5)
    with Local(evict="priority", capacity=10) as replay:
        client = ar.Client(replay)
        client.insert({"id": np.arange(10, 20)}, np.full(10, 5.0))
        assert client.import_from(tmp_path / "items.npz", keep_newest=True) == 5


@pytest.mark.slow
def test_a_reservoir_stays_fair_through_a_restart_a_snapshot_and_a_reshard(serve, tmp_path):
    def insert(address, part):
        with ar.Client(address, timeout=30) as client:
            for ids in np.split(np.arange(6000) + 6000 * part, 30):
                client.insert({"id": ids})
            client.trim()

    with Local(data_dir=tmp_path / "data", evict="reservoir", capacity=1500, seed=0) as replay:
        insert(replay, 0)
    with Local(data_dir=tmp_path / "data", seed=1) as replay:
        insert(replay, 1)
        ar.Client(replay).snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot", data_dir=tmp_path / "copy") as replay:
        insert(replay, 2)
    reshard(tmp_path / "copy", tmp_path / "three", 3)
    server = serve(shards=3, data_dir=tmp_path / "three", seed=2)
    insert(server.address, 3)
    ids = contents(server.address).data["id"]
    assert abs(len(ids) - 1500) <= 3
    assert_distribution(np.bincount(ids // 2000), np.full(12, 1 / 12))


@pytest.mark.slow
def test_no_item_is_drawn_too_often_over_real_kills(serve, tmp_path):
    server = serve(shards=2, data_dir=tmp_path, max_uses=2)
    drawn = []
    with ar.Client(server.address, timeout=30) as client:
        wait_for_all_shards(client)
        for ids in np.split(np.arange(400), 8):
            client.insert({"id": ids})
        with ar.Learner(server.address, batch_size=20, prefetch=3, timeout=30) as learner:
            for turn in range(20):
                drawn += learner.sample().id.tolist()
                if turn in (6, 13):
                    kill_shard(server, turn % 2)
        wait_for_all_shards(client)
    counts = np.bincount(drawn + drain(server.address), minlength=400)
    assert counts.max() == 2
    assert counts.sum() >= 800 - 2 * 5 * 20  # less the uses that were leased at each kill


@pytest.mark.slow
def test_a_real_kill_keeps_saved_writes_and_tears_none(serve, tmp_path):
    server = serve(data_dir=tmp_path, writable=WRITABLE)
    ids = np.arange(200)
    with ar.Client(server.address, timeout=30) as client:
        keys = fill(client, 200)
        client.write(keys, values(ids, 1))
        folder = Folder(tmp_path / "shard-0-of-1/table-replay")
        eventually(lambda: stored_head(folder, 0).columns.count)
        for version in range(2, 8):
            client.write(keys[version::3], values(ids[version::3], version))
        kill_shard(server)
        found = by_id(server.address)
    versions = (8 * (found["reward"] - ids)).astype(int)
    assert versions.min() >= 1
    for version in set(versions.tolist()):
        own = ids[versions == version]
        assert_same(rows(found, own), {"id": own, **values(own, version)})

"""Variable fields and deletions in a data directory, a snapshot and an export."""

import collections
import io
import shutil
import zipfile

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Local, verify
from apex_replay_server.storage import directory
from fuzzing import damaged, variable_columns
from support import ROOT, assert_same, contents, eventually, kill_shard, shard_pids

Pair = collections.namedtuple("Pair", ["left", "right"])
PARAMS = {"name": "é", "w": np.arange(3)}


def fill(client):
    """30 steps of one episode, less every fourth."""
    ids = np.arange(30)
    data = variable_columns(30) | {"arms": {1: Pair(ids, None)}}
    client.delete(client.insert(data, ids, episode="one")[1::4])
    client.publish(PARAMS)


def assert_filled(client, address):
    found, ids = contents(address), np.array([i for i in range(30) if i % 4 != 1])
    wanted = variable_columns(30)
    wanted["meta"] = wanted["meta"]._values
    wanted = {
        name: own[ids] if name == "points" else np.array(own, object)[ids]
        for name, own in wanted.items()
    }
    assert_same(found.data, wanted | {"id": ids, "arms": {1: (ids, None)}})
    assert found.priorities == pytest.approx(ids, abs=1e-5)
    assert (client.info().episodes, client.sample(1).arms[1]._fields) == (8, Pair._fields)


@pytest.mark.both
@pytest.mark.slow_on_a_service
def test_a_restart_a_snapshot_and_an_export_keep_them(serve, tmp_path):
    first = serve(data_dir=tmp_path / "data")
    with ar.Client(first.address) as client:
        fill(client)
        keys = contents(first.address).keys
        assert client.snapshot(tmp_path / "copy") > 0
        assert client.export_to(tmp_path / "all.npz") == 22
    first.close()
    for option, folder in ("data_dir", tmp_path / "data"), ("restore", tmp_path / "copy"):
        found = verify(folder)
        assert (found.items, found.damage) == ({"replay": 22}, [])
        with ar.Client(address := serve(**{option: folder}).address) as client:
            assert_filled(client, address)
            assert_same(contents(address).keys, keys)
            assert (client.info().deleted, client.info().inserted) == (8, 30)
            assert client.fetch_params().data["name"] == "é"
    with ar.Client(address := serve().address) as client:
        assert client.import_from(tmp_path / "all.npz") == 22
        assert_filled(client, address)


def test_an_export_has_the_documented_layout(tmp_path):
    with Local() as replay, ar.Client(replay) as client:
        client.insert(
            {"obs": {"text": ["é", "", "ab"]}, "x": ar.Ragged([[[1, 2]], [], [[3, 4]] * 2])}
        )
        client.export_to(tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz", allow_pickle=False) as file:
        assert file["obs/text/values"].tobytes().decode() == "éab"
        assert file["obs/text/lengths"].tolist() == [2, 0, 2]
        assert (file["x/values"].tolist(), file["x/lengths"].tolist()) == (
            [[1, 2], [3, 4], [3, 4]],
            [1, 0, 2],
        )


def test_the_fixture_of_these_features_opens_whole(tmp_path):
    """Never write it again. It is as `fill` leaves it, with a compacted log amid the deletions."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-features", tmp_path / "data")
    assert list(folder.glob("*/*/base-*"))
    with Local(data_dir=folder) as replay, ar.Client(replay) as client:
        assert_filled(client, replay)
        client.clear()
        client.import_from(ROOT / "tests/fixtures/format-2-features.npz")
        assert_filled(client, replay)


@pytest.mark.parametrize("rounds", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_damaged_export_is_refused_whole_or_is_readable(tmp_path, rounds):
    outcomes = collections.Counter()
    with Local() as replay, ar.Client(replay) as client:
        client.insert(variable_columns(5))
        client.export_to(tmp_path / "sound.npz")
        sound = dict(np.load(tmp_path / "sound.npz"))
        for seed in range(rounds):
            rng, name = np.random.default_rng(seed), list(sound)[seed % len(sound)]
            client.clear()
            with zipfile.ZipFile(tmp_path / "bad.npz", "w") as archive:  # with right checksums
                for own, array in sound.items():
                    if own == name and seed % 3:
                        data = damaged(rng, array.tobytes()).ljust(array.nbytes, b"\0")
                        array = np.frombuffer(data[: array.nbytes], array.dtype).reshape(
                            array.shape
                        )
                    np.save(file := io.BytesIO(), array)
                    is_hit = own == name and not seed % 3
                    archive.writestr(
                        f"{own}.npy", damaged(rng, file.getvalue()) if is_hit else file.getvalue()
                    )
            try:
                count = client.import_from(tmp_path / "bad.npz")
            except ar.InvalidInput:
                count = 0
            assert sum(map(len, client.scan())) == count, seed
            outcomes[count > 0] += 1
    assert min(outcomes[True], outcomes[False]) > rounds / 10


@pytest.mark.parametrize("lengths", [[-1, 4], [2, 2], [1, 1], [2**62, 2**62]])
def test_lengths_that_do_not_fit_the_values_are_refused(tmp_path, lengths):
    with Local() as replay, ar.Client(replay) as client:
        client.insert({"t": ["a", "bc"]})
        client.export_to(path := tmp_path / "a.npz")
        np.savez(path, **{**np.load(path), "t/lengths": np.array(lengths)})
        with pytest.raises(ar.InvalidInput, match=r"'t/lengths' (has the length|does not add up)"):
            client.import_from(path)
        assert client.info().inserted == 2


def test_a_smaller_capacity_drops_nothing_for_items_that_were_deleted(tmp_path):
    with Local(data_dir=tmp_path, capacity=100) as replay, ar.Client(replay) as client:
        keys = [client.insert({"id": np.arange(at, at + 10)}) for at in range(0, 100, 10)]
        client.delete(np.concatenate(keys[4:]))
    with Local(data_dir=tmp_path, capacity=50) as replay:
        assert contents(replay).data["id"].tolist() == list(range(40))


@pytest.mark.slow
def test_ten_times_the_capacity_leaves_memory_and_disk_level_and_a_kill_brings_none_back(
    serve, tmp_path
):
    server, rng = (
        serve(data_dir=tmp_path, capacity=20_000, hard_capacity=20_000),
        np.random.default_rng(0),
    )
    process, kept, sizes = psutil.Process(shard_pids(server)[0]), [], []
    with ar.Client(server.address) as client:
        for start in range(0, 200_000, 2000):
            ids = np.arange(start, start + 2000)
            is_kept = rng.random(2000) < (1 if start < 10_000 else 0.002)
            client.insert(
                {
                    "id": ids,
                    "is_kept": is_kept,
                    "x": rng.integers(256, size=(2000, 2000), dtype="u1"),
                }
            )
            assert client.expire("is_kept", True) == 2000 - is_kept.sum()
            kept += ids[is_kept].tolist()
            sizes.append((process.memory_info().rss, client.info().size_bytes))
        live_bytes = len(kept) * 2025
        resident, stored = np.array(sizes).T
        assert stored.max() < 1.3 * live_bytes
        assert resident[50:].min() < resident[10:50].min() + live_bytes
        # While a base is written, it holds the segments that a compaction has just emptied.
        assert resident[50:].max() < resident[10:50].max() + 2 * live_bytes
        eventually(lambda: directory.size_bytes(tmp_path / "shard-0-of-1") < 2.2 * live_bytes)
        assert client.delete(next(client.scan(page=5, fields=[]))) == 5
        kill_shard(server)
        eventually(lambda: client.info().shards[0].up and shard_pids(server)[0] != process.pid)
    assert contents(server.address).data["id"].tolist() == kept[5:]

"""A resharded directory holds what the old one would have been opened with."""

import errno
import re
import shutil
import tracemalloc

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage.folder import Folder
from support import ROOT, assert_same, contents, rows, run_command, shard_of
from waiting import wait_for_all_shards

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
COUNTS = ("size", "inserted", "trimmed", "deleted", "sampled", "stale_updates", "episodes")
TABLES = {"replay": {"capacity": 600}, "steps": {"capacity": 900}, "empty": {}}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def described(address, table="replay"):
    """All that must stay, with the items in order of id."""
    with ar.Client(address, table=table) as client:
        info, params = client.info(), client.fetch_params()
    found = {name: np.array(getattr(info, name)) for name in COUNTS}
    if params:
        found["params"] = {"version": np.array(params.version), **params.data}
    if info.size:
        own = contents(address, table=table)
        found["items"] = rows({"priority": own.priorities, **own.data}, own.data["id"].argsort())
    return found


def windows_in(address):
    with ar.Client(address, table="steps") as client:
        client.update(keys := np.concatenate([p.key for p in client.scan()]), np.ones(len(keys)))
        batch = client.sample(4 * len(keys), window=ar.Sequence(3, 1))
    return {*map(tuple, np.where(batch.mask, batch.id, -1))}


def use(address, seed):
    """Clears, trims, deletes and updates, with frames that neighbours share. Returns some keys."""
    rng, frames = np.random.default_rng(seed), np.arange(1300 * 64).reshape(-1, 8, 8).astype("u1")
    for table in ("replay", "steps"):
        with ar.Client(address, table=table) as client:
            client.insert({"other": np.arange(9)})
            client.clear()
            for ids in np.split(np.arange(1200), 24):
                data = {
                    "id": ids,
                    "obs": frames[ids],
                    "next_obs": frames[ids + 1],
                    "terminated": rng.random(50) < 0.1,
                }
                episode = rng.integers(5, size=50) if table == "steps" else None
                keys = client.insert(data | {"note": [*map(str, ids)]}, rng.random(50), episode)
                client.delete(rng.choice(keys, 3))
                client.update(batch := client.sample(20), rng.random(len(batch)))
            client.trim()
            client.publish({"weights": rng.random(5)})
    return keys


@pytest.mark.parametrize(("old", "new"), [(1, 2), (3, 1), (2, 5), (3, 3)])
def test_tables_keep_their_items_priorities_order_episodes_params_and_counters(
    serve, tmp_path, old, new
):
    with serve(shards=old, data_dir=tmp_path / "old", tables=TABLES) as server:
        old_keys = use(server.address, old)
        before = {table: described(server.address, table) for table in TABLES}
        with ar.Client(server.address) as client:
            client.snapshot(tmp_path / "copy")
    stored, shown = files_in(tmp_path / "old"), []
    found = reshard(tmp_path / "old", tmp_path / "new", new, progress=lambda *a: shown.append(a[1]))
    assert (found.items, found.notes) == ({name: before[name]["size"] for name in TABLES}, [])
    assert (files_in(tmp_path / "old"), verify(tmp_path / "new")) == (stored, found)
    assert shown == sorted(shown)
    assert shown[-1] > 0.8

    address = serve(shards=new, data_dir=tmp_path / "new", tables=TABLES).address
    assert_same({table: described(address, table) for table in TABLES}, before)
    for table, slack in (("replay", 1), ("steps", 60)):
        own = contents(address, table=table)
        assert np.ptp(np.bincount(shard_of(own.keys), minlength=new)) <= slack
        for shard in range(new):  # each insert had 50 ids
            assert (np.diff(own.data["id"][shard_of(own.keys) == shard] // 50) >= 0).all()
    with ar.Client(address, table="steps") as client:
        old_keys = old_keys[shard_of(old_keys) < new]
        assert client.update(old_keys, np.ones(len(old_keys))) == 0
    copy = serve(shards=old, restore=tmp_path / "copy", tables=TABLES).address
    assert windows_in(address) == windows_in(copy)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-features"])
def test_released_formats_go_up_and_down_again(tmp_path, name):
    sizes = verify(folder := shutil.copytree(FIXTURES / name, tmp_path / "old")).items
    assert reshard(folder, tmp_path / "up", 3).items == sizes
    assert reshard(tmp_path / "up", tmp_path / "down", 1).items == sizes
    tables = {table: {"sampler": "fifo"} if table == "queue" else {} for table in sizes}
    with (
        Local(data_dir=folder, tables=tables) as old,
        Local(data_dir=tmp_path / "down", tables=tables) as new,
    ):
        for table in sizes:
            assert sorted(items_of(new, table)) == sorted(items_of(old, table))


def items_of(replay, table):
    def plain(value):
        if isinstance(value, dict | tuple):
            return [*map(plain, value.values() if isinstance(value, dict) else value)]
        return value.values.tolist() if isinstance(value, ar.Ragged) else np.array(value).tolist()

    return [
        repr(plain((page.priority, page.data))) for page in ar.Client(replay, table=table).scan(1)
    ]


def test_a_queue_keeps_what_was_given_back_and_says_what_readers_held(tmp_path):
    found = reshard(shutil.copytree(FIXTURES / "format-1", tmp_path / "old"), tmp_path / "new", 1)
    tables = {"queue": {"sampler": "fifo"}, "replay": {}}
    with (
        Local(data_dir=tmp_path / "old", tables=tables) as old,
        Local(data_dir=tmp_path / "new", tables=tables) as new,
    ):
        size = found.items["queue"]
        drawn = [ar.Client(each, table="queue").sample(size).id.tolist() for each in (old, new)]
    assert drawn[0] == drawn[1]
    assert found.notes == [f"table 'queue': {10 - size} items that readers held are left out"]


def test_a_stream_that_fills_a_ring_stays_whole_on_one_shard(serve, tmp_path):
    ring = {"capacity": 100, "hard_capacity": 100}
    with Local(data_dir=tmp_path / "old", **ring) as replay:
        ar.Client(replay).insert({"id": np.arange(130)}, episode=0)
    assert reshard(tmp_path / "old", tmp_path / "new", 3).notes == []
    found = described(serve(shards=3, data_dir=tmp_path / "new", **ring).address)
    assert (found["items"]["id"].tolist(), found["episodes"]) == ([*range(30, 130)], 1)


def test_a_queue_stays_whole_on_the_first_shard(serve, tmp_path):
    with Local(data_dir=tmp_path / "old", sampler="fifo") as replay:
        ar.Client(replay).insert({"id": np.arange(100)})
        ar.Client(replay).sample(10)
    assert reshard(tmp_path / "old", tmp_path / "up", 3).notes == []
    server = serve(shards=3, data_dir=tmp_path / "up")
    with ar.Client(server.address, timeout=30) as client:
        wait_for_all_shards(client)
        counts = [(each.size, each.inserted, each.sampled) for each in client.info().shards]
        assert counts == [(90, 100, 10), (0, 0, 0), (0, 0, 0)]
        assert client.sample(10).id.tolist() == [*range(10, 20)]
        client.snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot") as replay:
        assert ar.Client(replay).sample(80).id.tolist() == [*range(20, 100)]


def store_noise(folder, item_bytes, episode, **options):
    """An insert of 50 items for each of these sizes."""
    rng = np.random.default_rng(0)
    with Local(data_dir=folder, **options) as replay, ar.Client(replay) as client:
        for size in item_bytes:
            client.insert({"noise": [rng.bytes(size) for _ in range(50)]}, episode=episode)
        assert client.info().size == 50 * len(item_bytes)


@pytest.mark.parametrize("limit", ["max_bytes", "max_disk_bytes"])
def test_a_stream_is_cut_to_fit_each_shard_s_bytes(serve, tmp_path, limit):
    store_noise(tmp_path / "old", [4000] * 20, episode=0, **{limit: "6M"})
    (note,) = reshard(tmp_path / "old", tmp_path / "new", 3).notes
    assert "2 episodes are cut" in note
    with ar.Client(serve(shards=3, data_dir=tmp_path / "new", **{limit: "6M"}).address) as client:
        assert client.info().size == 1000


@pytest.mark.parametrize("limit", ["max_bytes", "max_disk_bytes"])
def test_a_shard_that_needs_more_than_its_bytes_is_named_and_never_cut_in_silence(
    serve, tmp_path, caplog, limit
):
    store_noise(tmp_path / "old", [8000] * 5 + [100] * 15, episode=0, **{limit: "3M"})
    reshard(tmp_path / "old", tmp_path / "new", 3)
    with pytest.raises(ar.InvalidInput, match="of its 1,000 stored items") as refusal:
        serve(shards=3, data_dir=tmp_path / "new")
    needed = int(re.search(f"--{limit.replace('_', '-')} ([0-9]+)", str(refusal.value))[1])
    for options, is_whole in (({limit: needed}, True), ({"allow_drop": True}, False)):
        folder = shutil.copytree(tmp_path / "new", tmp_path / str(is_whole))
        with ar.Client(serve(shards=3, data_dir=folder, **options).address) as client:
            assert (client.info().size == 1000) == is_whole
        assert ("items are dropped" in caplog.text) != is_whole


@pytest.fixture
def old(tmp_path):
    with Local(data_dir=tmp_path / "old") as replay, ar.Client(replay) as client:
        for noise in np.random.default_rng(0).random((40, 50, 1000)):
            client.insert({"noise": noise})
    return tmp_path / "old"


def test_it_needs_memory_for_an_insert_and_not_for_the_table(old):
    reshard(old, old.with_name("first"), 3)  # so that no import counts
    tracemalloc.start()
    try:
        reshard(old, old.with_name("new"), 3)
        assert tracemalloc.get_traced_memory()[1] < 16e6 / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_a_failure_leaves_nothing_and_a_kill_nothing_that_opens(old, error, monkeypatch):
    new, killed, write, calls = old.with_name("new"), old.with_name("killed"), Folder.write, []

    def failing_write(*arguments):
        calls.append(arguments)
        if len(calls) == 20:
            shutil.copytree(new, killed)
            raise error
        return write(*arguments)

    monkeypatch.setattr(Folder, "write", failing_write)
    with pytest.raises(type(error)):
        reshard(old, new, 1)
    assert (new.exists(), verify(old).items) == (False, {"replay": 2000})
    with pytest.raises(ar.InvalidInput, match="never finished"):
        Local(data_dir=killed)


def test_what_cannot_be_resharded_is_named(old, monkeypatch):
    monkeypatch.setattr("apex_replay_server.storage.locking._LOCK_WAIT_S", 0.1)
    new = old.with_name("new")
    for arguments, message in [
        ((old, new, 0), "shards is 0"),
        ((old, old / "inside", 2), "is within"),
        ((old, old.parent, 2), "not an empty folder"),
        ((old.parent, new.parent.with_name("elsewhere"), 2), "no data directory"),
    ]:
        with pytest.raises(ar.InvalidInput, match=message):
            reshard(*arguments)
    with Local(data_dir=old), pytest.raises(ar.Unavailable, match="in use"):
        reshard(old, new, 2)
    reshard(old, peers := old.with_name("peers"), 2)
    with pytest.raises(ar.InvalidInput, match="reshard DIR NEW_DIR --shards 1"):
        Local(data_dir=peers)
    shutil.rmtree(peers / "shard-1-of-2")
    with pytest.raises(ar.InvalidInput, match="lacks shard-1-of-2"):
        reshard(peers, new, 1)
    with min(old.glob("*/*/log-*")).open("r+b") as log:
        log.seek(5000)
        log.write(b"damage")
    with pytest.raises(ar.InvalidInput, match=r"log-0+ .*checksum.*--salvage"):
        reshard(old, new, 2)
    assert not new.exists()


def test_the_command(old):
    done = run_command("reshard", old, new := old.with_name("new"), "--shards", 2)
    assert done.stdout == f"table 'replay': 2,000 items\n{new} is ready for `serve --shards 2`\n"
    assert (done.returncode, "resharding" in done.stderr) == (0, True)

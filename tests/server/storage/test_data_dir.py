"""A real service with a data directory: stopped, killed, changed, copied and out of room."""

import contextlib
import json
import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.net.address import Address
from apex_replay_server import Server
from apex_replay_server.config import memory_limit, scatter
from apex_replay_server.config.options import load
from support import (
    COMMAND,
    add_counting,
    assert_same,
    contents,
    eventually,
    free_port,
    kill_shard,
    on_a_small_disk,
    run_command,
    running,
    shard_pids,
)
from waiting import assert_gives_up, wait_for_all_shards


def items(start, stop, width=100):
    ids = np.arange(start, stop)
    noise = np.random.default_rng(start).integers(0, 256, (len(ids), width), np.uint8)
    return {"id": ids, "obs": {"noise": noise}, "terminated": ids % 2 == 0}


def counters(info):
    names = (
        "size",
        "inserted",
        "sampled",
        "trimmed",
        "stale_updates",
        "mass",
        "total_sample_age_s",
    )
    return [getattr(info, name) for name in names]


@contextlib.contextmanager
def served(folder, **options):
    with Server(**{"port": 0, "data_dir": folder, **options}) as server:
        with ar.Client(server.address, timeout=30) as client:
            wait_for_all_shards(client)
            yield server, client


def size_on_disk(folder):
    sizes = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sum(sizes)


def test_a_clean_stop_keeps_everything(tmp_path):
    options = {"shards": 2, "capacity": 900}
    with served(tmp_path / "new" / "folder é", **options) as (server, client):
        keys = client.insert(items(0, 1000), np.arange(1000))
        client.trim()
        client.sample(64)
        client.update(keys[::3], np.arange(334) + 0.5)
        with ar.Learner(server.address) as learner:
            learner.publish({"w": np.arange(1_000_000.0)})
        before, info, params = contents(server.address), client.info(), client.fetch_params()
    with served(tmp_path / "new" / "folder é", **options) as (server, client):
        assert counters(client.info()) == counters(info)
        assert_same(tuple(contents(server.address)), tuple(before))
        assert client.fetch_params().version == params.version
        assert_same(client.fetch_params().data, params.data)
        new_keys = client.insert(items(1000, 1010))
        assert not set(new_keys) & set(keys)
        both = np.concatenate([before.keys, new_keys])
        assert client.update(both, np.ones(len(both))) == len(both)
        assert client.update(before.keys.max() + 256 * np.arange(1, 9), np.ones(8)) == 0
        assert client.get(both)["id"].tolist() == [*before.data["id"], *range(1000, 1010)]
        assert len(contents(server.address).keys) == len(both)


@pytest.mark.slow
def test_inserts_trims_and_clears_survive_a_kill_at_once(tmp_path, caplog):
    with served(tmp_path, capacity=100, hard_capacity=1000) as (server, client):

        def after_a_kill():
            kill_shard(server)
            return client.info()

        keys = client.insert(items(0, 150), 2.0)
        assert after_a_kill().size == 150
        eventually(lambda: "restarted, and has 150 items from its data directory" in caplog.text)
        client.trim()
        assert after_a_kill().size == 100
        assert client.get(keys[50:])["id"].tolist() == list(range(50, 150))
        client.clear()
        assert after_a_kill().inserted == 0
        client.insert({"other": [1.5]})
        assert after_a_kill().size == 1


@pytest.mark.slow
def test_priorities_are_saved_in_the_background(tmp_path):
    with served(tmp_path, epsilon=0) as (server, client):
        keys = client.insert(items(0, 100), 1.0)
        client.update(keys, np.arange(100))
        (table,) = tmp_path.glob("*/table-replay")
        eventually(lambda: max(file.stat().st_size for file in table.glob("state-*")) > 800)
        head = (table / "head").read_bytes()
        client.sample(1)  # a counter moves, so the next save writes the head again
        eventually(lambda: (table / "head").read_bytes() != head)
        kill_shard(server)
        assert contents(server.address).priorities.tolist() == list(range(100))


@pytest.mark.slow
def test_an_actor_stores_each_step_once_through_kills(tmp_path):
    with served(tmp_path, shards=2) as (server, _), ar.Actor(server.address, n_step=1) as actor:
        for turn in range(3):
            add_counting(actor, 20_000, start=20_000 * turn)
            kill_shard(server, turn % 2)
        actor.close()
        with ar.Client(server.address) as client:
            wait_for_all_shards(client)
        assert sorted(contents(server.address).data["obs"]) == list(range(60_000))
        assert not actor.possible_duplicates


@pytest.mark.slow
def test_new_settings_apply_to_the_stored_items(tmp_path, caplog):
    with served(tmp_path, epsilon=0) as (_, client):
        client.insert(items(0, 100), np.arange(100) + 1)
    priorities, is_terminal = np.arange(51.0, 101), np.arange(50, 100) % 2 == 0
    for options, masses in (
        ({"alpha": 2}, priorities**2),
        ({"alpha": 1, "terminal_bias": 3}, priorities * (1 + 3 * is_terminal)),
        ({"sampler": "rank", "alpha": 1}, 1 / np.arange(50, 0, -1)),
        ({"alpha": 1, "priority_clip": 60}, np.minimum(priorities, 60)),
    ):
        options = {"sampler": None, "terminal_bias": None} | options
        with served(tmp_path, capacity=50, allow_drop=True, **options) as (_, client):
            assert client.info().size == 50
            batch = client.sample(200)
            np.testing.assert_allclose(batch.probability, (masses / masses.sum())[batch.id - 50])
    assert caplog.text.count("the oldest 50 items are dropped") == 1


@pytest.mark.slow
def test_a_table_that_is_not_set_up_is_left_alone(tmp_path, caplog):
    with served(tmp_path) as (_, client):
        client.insert(items(0, 5))
    (config := tmp_path / "replay.toml").write_text("[tables.other]\n")
    with Server(port=0, data_dir=tmp_path, config=config):
        assert "no table 'replay' is set up" in caplog.text
    with served(tmp_path) as (_, client):
        assert client.info().size == 5
    shutil.rmtree(tmp_path / "shard-0-of-1/table-other")
    (tmp_path / "shard-0-of-1/table-replay.tar").touch()
    Server(port=0, data_dir=tmp_path).close()
    assert run_command("verify", tmp_path).returncode == 0


@pytest.mark.slow
def test_no_default_and_no_change_of_kind_drops_stored_items(tmp_path):
    with served(tmp_path, capacity="3M") as (_, client):
        client.insert({"flag": np.zeros(2_000_100, bool)})
    for other_option in ({}, {"hard_capacity": "4M"}):
        with pytest.raises(ar.InvalidInput, match=r"the oldest 100 .* --capacity 3000000"):
            Server(port=0, data_dir=tmp_path, capacity=None, **other_option)
    with pytest.raises(ar.InvalidInput, match="stored with the sampler 'proportional'"):
        Server(port=0, data_dir=tmp_path, capacity="3M", sampler="fifo")
    with served(tmp_path, capacity="3M") as (_, client):
        assert client.info().size == 2_000_100


@pytest.mark.slow
def test_a_default_hard_capacity_drops_no_stored_items(tmp_path):
    with served(tmp_path, capacity=100, hard_capacity=500) as (_, client):
        client.insert(items(0, 300))
    with pytest.raises(ar.InvalidInput, match=r"the oldest 200 .* --hard-capacity 500"):
        Server(port=0, data_dir=tmp_path, hard_capacity=None)


def as_under_ray(is_restart=False, **options):
    """What a Ray actor starts for a service of one shard."""
    source = scatter.source(load(options, {}), [Address("127.0.0.1", free_port())], 0)
    return Server._of(scatter.own_options(source, is_restart))


@pytest.mark.slow
def test_a_smaller_machine_drops_no_stored_items(tmp_path, monkeypatch):
    with served(tmp_path) as (_, client):
        for start in range(0, 1000, 100):
            client.insert(items(start, start + 100))
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 500_000)
    with pytest.raises(ar.InvalidInput, match=r"of its 1,000 stored items, which --max-bytes"):
        Server(port=0, data_dir=tmp_path, tables={"replay": {"max_bytes": None}})
    monkeypatch.setenv("APEX_REPLAY_MAX_BYTES", "50k")  # a node's own, which the caller never gave
    with pytest.raises(ar.InvalidInput, match=r"of its 1,000 stored items, which --max-bytes"):
        as_under_ray(data_dir=tmp_path)
    with as_under_ray(data_dir=tmp_path, max_bytes="1M") as server:
        assert len(contents(server.address).keys) == 1000


def test_a_shard_that_ray_restarts_does_not_salvage(tmp_path):
    as_under_ray(data_dir=tmp_path, salvage=True).close()
    (tmp_path / "shard-0-of-1/table-replay/head").unlink()
    with pytest.raises(ar.InvalidInput, match="head is missing"):
        as_under_ray(is_restart=True, data_dir=tmp_path, salvage=True)


@pytest.mark.slow
def test_a_new_ratio_holds_from_the_restart_on(tmp_path):
    options = {"shards": 2, "min_size": 10, "ratio_tolerance": 100}
    with served(tmp_path, samples_per_insert=8, **options) as (_, client):
        for start in range(0, 200, 10):
            client.insert(items(start, start + 10))
            client.sample(80)
    for _ in range(2):
        with served(tmp_path, samples_per_insert=2, **options) as (server, client):
            for start in range(0, 100, 10):
                client.insert(items(start, start + 10))
                client.sample(20)
    with served(tmp_path, samples_per_insert=2, **options) as (server, client):
        client.sample(100)
        reason = "waiting for actors"
        assert_gives_up(lambda other: other.sample(1), ar.ReplayTimeout, reason, server.address)


@pytest.mark.slow
def test_a_queue_keeps_what_its_learner_has_not_used(tmp_path):
    options = {"sampler": "fifo", "capacity": 100, "port": free_port()}
    with served(tmp_path, **options) as (server, client):
        client.insert(items(0, 100))
        with ar.Learner(server.address, batch_size=10, prefetch=4) as learner:
            seen = [*learner.sample().id, *learner.sample().id]
            os.kill(shard_pids(server)[0], signal.SIGKILL)
            seen += [each for _ in range(5) for each in learner.sample().id]
    with served(tmp_path, **options) as (_, client):
        assert [*seen, *client.sample(30).id] == list(range(100))


@pytest.mark.slow
def test_disk_use_follows_the_capacity(tmp_path):
    with served(tmp_path, capacity=2000, hard_capacity=2000) as (_, client):
        for start in range(0, 40_000, 500):
            client.insert(items(start, start + 500, width=1000))
        eventually(lambda: size_on_disk(tmp_path) < 4_000_000)
        client.clear()
        eventually(lambda: size_on_disk(tmp_path) < 20_000)


@pytest.mark.slow
def test_a_directory_in_use_or_of_another_shard_count_is_refused(tmp_path):
    with served(tmp_path, shards=2) as (_, client):
        client.insert(items(0, 10))
        with pytest.raises(ar.Unavailable, match="in use by a running service"):
            Server(port=0, data_dir=tmp_path, shards=2)
    with pytest.raises(ar.InvalidInput, match=r"of 2 shards, not 3\. Start with 2"):
        Server(port=0, data_dir=tmp_path, shards=3)
    with pytest.raises(ar.InvalidInput, match="give its parent"):
        Server(port=0, data_dir=tmp_path / "shard-0-of-2")
    shutil.rmtree(tmp_path / "shard-1-of-2")
    for options in ({"shards": 2}, {"peers": "a,b", "shard_index": 1}):
        with pytest.raises(ar.InvalidInput, match="shard-1-of-2 is missing"):
            Server(port=0, data_dir=tmp_path, **options)
    assert "shard-1-of-2 is missing" in run_command("verify", tmp_path).stdout
    Server(port=0, data_dir=tmp_path / "other", shards=2).close()
    (tmp_path / "other/shard-1-of-2").rename(tmp_path / "shard-1-of-2")
    with pytest.raises(ar.InvalidInput, match="of another service than shard-0-of-2"):
        Server(port=0, data_dir=tmp_path, shards=2)
    with served(tmp_path, shards=2, salvage=True) as (_, client):
        assert client.info().size == 5


def test_paths_that_cannot_be_a_data_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ar.Unavailable, match="it is a file"):
        Server(port=0, data_dir=tmp_path / "file")
    with pytest.raises(ar.InvalidInput, match="must be the path of a folder"):
        Server(port=0, data_dir=" ")
    for name in ("../out", "a/b", "..", "a\\b"):
        with pytest.raises(ar.InvalidInput, match="the table name"):
            Server(port=0, data_dir=tmp_path, tables={name: {}})
    with pytest.raises(ar.InvalidInput, match="cannot tell the table names"):
        Server(port=0, data_dir=tmp_path, tables={"a": {}, "A": {}})
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_a_snapshot_of_a_service_with_no_data_directory_serves_the_same(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    options = {"shards": 2, "tables": {"replay": {"capacity": 700}, "empty": {}}}
    address = serve(**options).address
    with ar.Client(address) as client, ar.Learner(address) as learner:
        client.insert(items(0, 801, width=9000), np.arange(801))
        client.trim()
        learner.publish([np.arange(3)])
        learner.flush()
        copied = run_command("snapshot", address, tmp_path / "copy")
        assert copied.returncode == 0, copied.stderr
        assert "serve --shards 2 --restore" in copied.stdout
        assert "is not empty" in run_command("snapshot", address, tmp_path / "copy").stderr
        verified = run_command("verify", tmp_path / "copy")
        assert (verified.returncode, "'replay': 700 items" in verified.stdout) == (0, True)
        with served(tmp_path / "data", restore=tmp_path / "copy", **options) as (server, restored):
            assert_same(tuple(contents(server.address)), tuple(contents(address)))
            assert counters(restored.info()) == counters(client.info())
            assert restored.fetch_params().data[0].tolist() == [0, 1, 2]
            assert not set(restored.insert(items(0, 9, 9000))) & set(
                client.insert(items(0, 9, 9000))
            )
            assert "in use" in run_command("verify", tmp_path / "data").stderr
    assert "restored 350 items" in caplog.text


@pytest.mark.slow
def test_a_full_disk_takes_no_more_and_leaves_sampling_working(tmp_path):
    block, acknowledged, is_cleared = items(0, 500, width=1000), [], threading.Event()

    def fill(address):
        with ar.Client(address) as writer:
            while not is_cleared.is_set():
                acknowledged.extend(writer.insert(block))

    with ThreadPoolExecutor() as pool, on_a_small_disk(tmp_path, "--port", 0) as (address, process):
        filling = pool.submit(fill, address)
        for text in ("the capacity will not fit", "the disk is full; inserts wait"):
            assert any(text in line for line in process.stderr)
        reason = "data directory: the disk is full"
        assert_gives_up(lambda other: other.insert(block), ar.Unavailable, reason, address)
        with ar.Client(address) as client:
            eventually(lambda: 0 < client.info().size == len(acknowledged))
            # Another program takes the rest.
            filler = f"/proc/{process.pid}/root{tmp_path}/filler"
            with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
                for _ in range(4096):
                    file.write(bytes(4096))
            batch = client.sample(64)
            assert client.update(batch, np.ones(64))
            is_cleared.set()
            client.clear()
            filling.result()
            assert client.info().size == 500  # of the insert that was waiting


@pytest.mark.slow
@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_stop_whose_last_save_fails_exits_with_1(tmp_path, log_format):
    flags = ["--port", 0, "--data-dir", tmp_path, "--log-format", log_format]
    with running([*COMMAND, "serve", *flags]) as process:
        with ar.Client(process.stdout.readline().split()[-1]) as client:
            keys = client.insert(items(0, 10))
            (tmp_path / "shard-0-of-1").rename(tmp_path / "moved")
            client.update(keys, np.ones(10))
        process.terminate()
        last = process.communicate(timeout=30)[1].splitlines()[-1]
    assert process.returncode == 1
    assert "the last save failed" in (json.loads(last)["message"] if log_format == "json" else last)


@pytest.mark.slow
def test_writers_leave_a_full_shard_for_one_with_room(serve, tmp_path):
    ports = [free_port(), free_port()]
    peers = ",".join(f"127.0.0.1:{port}" for port in ports)
    serve(port=ports[1], peers=peers, shard_index=1)
    with on_a_small_disk(tmp_path, "--port", ports[0], "--peers", peers, "--shard-index", 0):
        with ar.Client(peers) as client:
            wait_for_all_shards(client)
            for start in range(0, 20_000, 500):
                client.insert(items(start, start + 500, width=1000))
            assert 0 < client.info().shards[0].size < 8000
        assert sorted(contents(peers).data["id"]) == list(range(20_000))

"""Options that change while clients go on: `configure`, and `serve --reload`."""

import contextlib
import json
import os
import signal
import threading
import urllib.request
from unittest import mock

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, Server
from apex_replay_server.config import changing
from apex_replay_server.config.options import load
from apex_replay_server.supervisor import process, reloading
from apex_replay_server.table import option_change
from support import assert_same, contents, eventually, kill_shard, run_command, shard_pids

PLAIN = {"alpha": 1, "epsilon": 0}


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(reloading, "_LOOK_EVERY_S", 0.02)


@pytest.fixture(params=["local", "grpc"])
def either(request):
    with contextlib.ExitStack() as stack:

        def start(**options):
            if request.param == "local":
                return (replay := stack.enter_context(Local(**options))), replay
            return (server := stack.enter_context(Server(port=0, **options))), server.address

        yield start


def steps(ids):
    ids = np.asarray(ids)
    return {"id": ids, "terminated": ids % 10 == 9, "obs": np.tile(ids[:, None], 50)}


def fill(client, ids):
    return client.insert(steps(ids), 1.0 + np.asarray(ids) % 13, episode=0)


CHANGES = [
    {"alpha": 0.3},
    {"sampler": "rank"},
    {"sampler": "uniform", "min_size": 50},
    {"terminal_bias": 4},
    {"priority_clip": 5, "epsilon": 0.5},
    {"capacity": 150},
    {"capacity": 5000, "trim_every": 3},
    {"max_bytes": "60k"},
    {"samples_per_insert": 2, "ratio_tolerance": 10**6},
]


@pytest.mark.parametrize(
    "cold", [{}, {"max_bytes": "50k", "max_disk_bytes": "1G"}], ids=["", "cold"]
)
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: "-".join(change))
def test_it_has_the_effect_of_a_restart(tmp_path, monkeypatch, change, cold):
    monkeypatch.setattr(option_change, "SLICE_ITEMS", 64)
    before, window, found = {"capacity": 400, **PLAIN, **cold}, ar.Sequence(3, whole=True), []
    for name in ("restarted", "configured"):
        replay = Local(data_dir=tmp_path / name, **before)
        client = ar.Client(replay)
        keys = np.concatenate([fill(client, range(at, at + 100)) for at in range(0, 900, 100)])
        client.delete(keys[-140:-100:7])
        client.sample(8, window=window)
        if name == "configured":
            replay.configure(**change)
        else:
            replay.close()
            replay = Local(data_dir=tmp_path / name, allow_drop=True, **before | change)
            client = ar.Client(replay)
        fill(client, range(900, 920))
        info, laws = client.info(), []
        for each in (None, window):
            batch = client.sample(10_000, window=each)  # stratified, so it has every item
            ids, rows = np.unique(batch.data["id"].reshape(10_000, -1)[:, 0], return_index=True)
            laws.append(dict(zip(ids.tolist(), batch.probability[rows].round(12), strict=True)))
        replay.close()
        with Local(data_dir=tmp_path / name) as again:
            assert ar.Client(again).info().options == info.options
            stored = contents(again)
        found.append((info.size, info.options, laws, stored.priorities.tolist()))
    assert found[0] == found[1]


@pytest.mark.parametrize("sampler", ["proportional", "rank"])
def test_whatever_happens_between_its_slices_is_in_the_new_distribution(monkeypatch, sampler):
    monkeypatch.setattr(option_change, "SLICE_ITEMS", 50)
    rng, window, turns = np.random.default_rng(0), ar.Sequence(3, whole=True), []
    with Local(capacity=600, **PLAIN) as replay:
        client = ar.Client(replay)
        fill(client, range(700))
        client.sample(8, window=window)

        def meanwhile(_):
            keys = contents(replay).keys
            fill(client, 1000 + 20 * len(turns) + np.arange(20))
            client.update(rng.choice(keys, 50), rng.random(50) * 20)
            with mock.patch("time.sleep"):  # a deletion has slices too
                client.delete(rng.choice(keys, 25))
            turns.append(client.trim())

        with monkeypatch.context() as patch:
            patch.setattr("apex_replay_server.local.local_shard.time.sleep", meanwhile)
            replay.configure(sampler=sampler, alpha=0.5, terminal_bias=2, priority_clip=15)
        stored = contents(replay)
        ids, masses = stored.data["id"], stored.priorities**0.5
        is_whole = np.append((ids[2:] == ids[:-2] + 2) & (ids[:-2] % 10 < 8), [False] * 2)
        assert len(turns) > 10
        assert stored.priorities.max() == 15
        for each, is_in in ((None, np.ones(len(ids), bool)), (window, is_whole)):
            if sampler == "rank":
                order = np.lexsort((-np.arange(len(ids)), np.where(is_in, -stored.priorities, 1)))
                masses[order] = np.arange(1.0, len(ids) + 1) ** -0.5
            law = masses * is_in * (1 + 2 * stored.data["terminated"])
            batch = client.sample(5000, window=each)
            wanted = (law / law.sum())[stored.keys.searchsorted(batch.key)]
            np.testing.assert_allclose(batch.probability, wanted, 1e-9)


def test_a_table_is_added_and_the_others_stay(either, tmp_path):
    service, address = either(data_dir=tmp_path, capacity=500)
    with ar.Client(address) as client:
        fill(client, range(100))
        service.configure("demos", sampler="uniform")
        assert client.tables() == ["demos", "replay"]
        with ar.Client(address, table="demos") as demos:
            fill(demos, range(7))
            assert (demos.info().capacity, demos.info().options["sampler"]) == (500, "uniform")
        service.configure(alpha=0.25, priority_clip=3)
        service.configure(priority_clip=None)
        options = client.info().options
        assert (options["alpha"], options["priority_clip"], options["capacity"]) == (
            0.25,
            None,
            500,
        )
    service.close()
    with Local(data_dir=tmp_path, tables={"replay": {}, "demos": {}}) as again:
        assert_same(contents(again, table="demos").data, steps(range(7)))
    with pytest.raises(ar.InvalidInput, match="is closed"):
        service.configure(alpha=1)


def test_what_is_wrong_is_named_and_changes_nothing(either):
    service, address = either(capacity=500, hard_capacity=2000, trim_every=0)
    with ar.Client(address) as client:
        client.insert({"x": np.arange(1000)})
        before = client.info().options
        for table, options, named in [
            ("replay", {"alpha": -1}, "alpha is -1"),
            ("replay", {"alpah": 1}, "alpha"),
            ("replay", {"capacity": 3000}, "hard_capacity is 2,000"),
            ("replay", {"sampler": "fifo"}, "cannot change to or from 'fifo'"),
            ("replay", {"shards": 2}, "shards cannot change without a restart"),
            ("replay", {"max_disk_bytes": "1G"}, "needs a data_dir"),
            ("replay", {"alpha": 1, "terminal_bias": 1}, "needs a field 'terminated'"),
            ("a/b", {}, "letters, digits"),
        ]:
            with pytest.raises(ar.InvalidInput, match=named):
                service.configure(table, **options)
        assert (client.info().options, client.info().size, client.tables()) == (
            before,
            1000,
            ["replay"],
        )


def test_a_queue_keeps_its_items_and_leases_and_a_writer_gets_the_new_room(either):
    service, address = either(sampler="fifo", capacity=100)
    with ar.Client(address, timeout=20) as client:
        client.insert({"id": np.arange(100)})
        with ar.Learner(address, batch_size=10) as learner:
            learner.sample()
            service.configure(capacity=20, priority_clip=0.5)
        service.configure(capacity="2M")
        client.insert({"id": np.arange(100, 5000)})
        assert client.sample(4990).data["id"].tolist() == list(range(10, 5000))


@pytest.mark.slow
def test_running_clients_take_up_a_ratio_and_drop_it_again(either):
    service, address = either()
    with ar.Client(address, timeout=0.5) as client, ar.Client(address, timeout=0.5) as reader:
        client.insert({"x": np.arange(1000)})
        reader.sample(10)
        service.configure(samples_per_insert=1, ratio_tolerance=100)
        with pytest.raises(ar.ReplayTimeout, match="samples_per_insert 1"):
            [reader.sample(50) for _ in range(5)]
        service.configure(samples_per_insert=None, ratio_tolerance=None)
        assert len([reader.sample(50) for _ in range(50)]) == 50


@pytest.mark.slow
def test_every_batch_has_one_distribution_while_three_shards_change_over(serve):
    server, alphas, seen = serve(shards=3, **PLAIN), (1, 0.2, 2), []
    with ar.Client(server.address) as client:
        for start in range(0, 60_000, 1000):
            client.insert({"id": np.arange(1000)}, 1.0 + np.arange(1000) % 50 * (1 + start % 3))
        priorities = contents(server.address).priorities
    totals = {alpha: (priorities**alpha).sum() for alpha in alphas}

    def change():
        for turn in range(1, 31):
            server.configure(alpha=(alpha := alphas[turn % 3]))
            eventually(lambda alpha=alpha: seen[-1:] == [alpha])

    with ar.Learner(server.address, batch_size=256) as learner:
        (changer := threading.Thread(target=change)).start()
        while changer.is_alive():
            batch = learner.sample()
            laws = [
                a
                for a in alphas
                if np.allclose(batch.probability, batch.priority**a / totals[a], 1e-9, 0)
            ]
            assert len(laws) == 1
            seen.extend(laws)
    assert set(seen) == set(alphas)


@pytest.mark.slow
def test_a_shard_that_is_silent_stops_the_change_and_one_that_restarts_has_it(serve, monkeypatch):
    monkeypatch.setattr(process, "_ANSWER_S", 0.5)
    server = serve(shards=2, **PLAIN)
    os.kill(shard_pids(server)[1], signal.SIGSTOP)
    with pytest.raises(ar.Unavailable, match="not answering"):
        server.configure(alpha=0.1)
    os.kill(shard_pids(server)[1], signal.SIGCONT)
    with ar.Client(server.address) as client:
        assert client.info().options["alpha"] == 1

    def configures():
        with contextlib.suppress(ar.Unavailable):
            return server.configure(alpha=0.5) is None

    eventually(configures)
    kill_shard(server, 1)
    eventually(configures)
    with ar.Client(server.address) as client:
        assert [s.up for s in client.info().shards] == [True, True]
        assert client.info().options["alpha"] == 0.5


FILE = """capacity = 2000
alpha = 0.5
[tables.a]
capacity = 50000
[tables.b]
max_bytes = "1G"
hard_capacity = 40000
"""


@pytest.mark.parametrize("text", [FILE, FILE.replace("0.5", "0.7"), FILE.replace("\n", "\r\n")])
def test_no_part_of_a_file_shrinks_or_drops_a_table(tmp_path, text):
    (file := tmp_path / "replay.toml").write_text(FILE)
    old, taken = load({"config": file}, {}), []
    for length in range(len(text) + 1):
        with contextlib.suppress(ar.InvalidInput):
            new = changing.with_file(old, text[:length]).tables
            taken.append((new["a"].capacity, new["b"].capacity, new["b"].hard_capacity))
    assert set(taken) == {(50_000, 2000, 40_000)}
    assert changing.with_file(old, FILE.replace("50000", "70")).tables["a"].capacity == 70


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("alpha = 1\ntrim_every = 0\n", "alpha = 1\n", "line for trim_every has gone"),
        ("[tables.a]\n", "# nothing yet\n", "no options now"),
        ("trim_every = 9000\n", "trim_every = 9", "lower the trim_every"),
        ("[tables.a]\n", "[tables.a]\n[tables.stored]\ncapacity = 10", "adds table 'stored'"),
        ("alpha = 1\n", "alpha = 1\n[tables.demos]\n", r"section \[tables.replay\]"),
    ],
)
def test_a_file_that_could_lose_items_is_refused_with_the_way_out(tmp_path, old, new, named):
    (file := tmp_path / "replay.toml").write_text(old)
    options = load({"config": file, "data_dir": tmp_path / "data", "max_bytes": "1G"}, {})
    with pytest.raises(ar.InvalidInput, match=named):
        changing.with_file(options, new)


@pytest.mark.slow
def test_reload_applies_each_sound_version_and_names_the_others(serve, tmp_path, caplog):
    (file := tmp_path / "replay.toml").write_text("capacity = 1000\n[tables.replay]\n")
    server = serve(config=file, reload=True, shards=2, http_port=0)

    def warnings():
        status = json.loads(run_command("status", server.address, "--json").stdout)
        return [
            f"{f['title']}. {f['detail']}" for f in status["findings"] if f["level"] == "warning"
        ]

    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(500)})
        for text, named in [
            ("", "no options now"),
            ("capacity = 10", "ends in a number"),
            ("capacity = 1000\nshards = 3\nport = 9\nseed = 1\n", "seed cannot change"),
            ("capacity = 1000\nalpha = \n", "is not TOML"),
            ("capacity = " + "[" * 2000, "nested more than"),
            (None, "replay.toml"),
        ]:
            caplog.clear()
            file.unlink() if text is None else file.write_text(text)
            eventually(lambda: "nothing has changed" in caplog.text)
            assert named in caplog.text
        (warning,) = warnings()
        assert warning.startswith("The config file is not applied. Shards 0 and 1 kept the earlier")
        assert (client.info().size, client.info().capacity) == (500, 1000)
        file.write_bytes("\ufeffcapacity = '2k'\r\n[tables.replay]\r\n[tables.new]".encode())
        eventually(lambda: client.tables() == ["new", "replay"])
        eventually(lambda: client.info().capacity == 2000)
        assert warnings() == []
    metrics = urllib.request.urlopen(f"{server.http_url}/metrics").read().decode()
    assert 'apex_replay_capacity_items{shard="1",table="new"} 1000' in metrics


def test_reload_needs_a_file():
    with pytest.raises(ar.InvalidInput, match="reload needs a config file"):
        Server(port=0, reload=True)


@pytest.mark.slow
def test_peers_with_different_laws_give_true_probabilities(peers, tmp_path, caplog):
    (addresses, start), files = peers, [tmp_path / f"{index}.toml" for index in range(3)]
    for index, file in enumerate(files):
        file.write_text("alpha = 1\n")
        start(index, alpha=None, config=file, reload=True)
    with ar.Client(addresses[0]) as client:
        for count in (10, 20, 30, 40, 50, 60):
            client.insert({"x": np.arange(count)}, 1.0 + np.arange(count))
        keys, priorities, _, _ = contents(addresses[0])
        shards = keys % 256 - 1
        files[1].write_text("alpha = 2\n")
        eventually(lambda: client.info().shards[1].mass == (priorities[shards == 1] ** 2).sum())
        masses = priorities ** np.where(shards == 1, 2, 1)
        law = masses / np.bincount(shards, masses)[shards] * np.bincount(shards)[shards] / len(keys)
        with ar.Client(addresses[2]) as late:
            for batch in (client.sample(100_000), late.sample(100_000)):
                rows = keys.argsort()[np.sort(keys).searchsorted(batch.key)]
                np.testing.assert_allclose(batch.probability, law[rows], 1e-9)
                assert np.abs(np.bincount(rows, minlength=len(keys)) - 100_000 * law).max() < 4
        assert "different sampling options" in caplog.text
        assert "The shards have different options" in run_command("status", addresses[0]).stdout
        for file in files:
            file.write_text("alpha = 2\n")
        eventually(lambda: client.info().mass == (priorities**2).sum())
        batch = client.sample(100)
        np.testing.assert_allclose(batch.probability, batch.priority**2 / (priorities**2).sum())

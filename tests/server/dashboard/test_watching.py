"""What a real service tells its page, its metrics, its log and `status`."""

import json
import math
import os
import shlex
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import monitor_pb2, monitor_pb2_grpc
from apex_replay_server import Server
from support import (
    COMMAND,
    ROOT,
    add_counting,
    eventually,
    free_port,
    on_a_small_disk,
    run_command,
    running,
    shard_pids,
)
from watching import TOKEN, get, metrics_when, state_when, titles, token_file

TABLES = {
    "replay": {},
    "params": {},
    "large": {},
    "held": {"samples_per_insert": 1, "ratio_tolerance": 20},
}


@pytest.fixture(scope="module")
def server():
    with Server(port=0, shards=2, http_port=0, alpha=0.5, epsilon=0, tables=TABLES) as server:
        yield server


def observer(address):
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    stub = monitor_pb2_grpc.MonitorStub(channel)
    return lambda **request: stub.Observe(monitor_pb2.ObserveRequest(**request), timeout=10)


@pytest.mark.slow
def test_the_page_the_metrics_and_status_give_the_figures_of_the_formulas(server):
    priorities = np.random.default_rng(0).lognormal(0, 2, 100_000)  # two slices on each shard
    with ar.Client(server.address) as client:
        times = [time.time()]
        keys = client.insert({"id": np.arange(100_000)}, priorities)
        times.append(time.time())
        state_when(server, lambda state: state["report"]["surveyed_items"] == 100_000)
        times.append(time.time())
        client.sample(1000)
        times.append(time.time())
        with pytest.raises(ar.InvalidInput):
            client.get([keys[-1] + 256])
        shards = client.info().shards
    youngest_s, oldest_s = times[2] - times[1], times[3] - times[0]
    effective = (priorities**0.5).sum() ** 2 / priorities.sum()
    item_bins = Counter(math.ceil(4 * math.log2(priority)) for priority in priorities)

    state_when(server, lambda state: state["report"]["sampled"] == 1000)
    state = state_when(server, lambda state: state["report"]["recent"]["refusals"])
    report = state["report"]
    assert titles(state) == ["1 request refused in the last minute"]
    assert {int(number): items for number, items in report["item_bins"].items()} == item_bins
    assert report["effective_sample_size"] == pytest.approx(effective)
    assert youngest_s * 2**-0.25 <= report["age_p50_s"] <= oldest_s * 2**0.25
    assert sum(report["age_bins"].values()) == sum(state["series"]["sampled"]) == 1000

    metrics = metrics_when(server)
    for index, shard in enumerate(shards):
        own = {key[0]: value for key, value in metrics.items() if key[1:] == (str(index), "replay")}
        masses = priorities[keys % 256 == index + 1] ** 0.5
        assert own["effective_sample_size"] == pytest.approx(masses.sum() ** 2 / (masses**2).sum())
        assert (own["size_items"], own["capacity_items"]) == (len(masses), 1_000_000)
        assert own["sampled_items_total"] == own["sample_age_seconds_count"] == shard.sampled
        assert own["sample_age_seconds_sum"] == pytest.approx(shard.total_sample_age_s, abs=0.01)
        for edge in 2.0 ** np.arange(-4, 18):
            below = metrics["sample_age_seconds_bucket", str(edge), str(index), "replay"]
            assert youngest_s <= edge < oldest_s or below == (edge >= oldest_s) * shard.sampled

    status = json.loads(run_command("status", server.address, "--json").stdout)
    assert status["effective_sample_size"] == pytest.approx(effective)
    assert status["priority_histogram"] == [
        {"up_to": 2 ** (number / 4), "items": items} for number, items in sorted(item_bins.items())
    ]
    top = state_when(server, lambda state: state["top_items"])["top_items"]
    assert [(item["key"], item["values"][0]["text"]) for item in top] == [
        (str(keys[row]), str(row)) for row in (-priorities).argsort()[:8]
    ]


def test_actors_are_listed_once_with_the_params_that_they_took(server):
    where = {"address": server.address, "table": "params"}
    with ar.Learner(**where) as learner, ar.Actor(**where) as old, ar.Actor(**where) as new:
        versions = []
        for actor in (old, new):
            learner.publish([len(versions)])
            learner.flush()
            versions.append(eventually(actor.poll_params).version)
        for actor in (old, new) * 3:  # each then has written to both shards
            add_counting(actor, 100, episode=100)
            actor.flush()
        state = state_when(server, lambda state: state["report"]["inserted"] == 600, "params")
        report, metrics = state["report"], metrics_when(server)
        first, second = report["actors"]
        assert report["actor_count"] == metrics["actors", "1", "params"] == 2
        assert first["name"].endswith(f":{os.getpid()}")
        assert second["params_age_s"] == report["params_age_s"] <= time.time() - versions[1] / 1e6
        gap_s = first["params_age_s"] - second["params_age_s"]
        assert gap_s == pytest.approx((versions[1] - versions[0]) / 1e6, abs=1e-5)
        assert metrics["oldest_actor_params_timestamp_seconds", "1", "params"] == versions[0] / 1e6
    state_when(server, lambda state: not state["report"]["actors"], "params")


def test_an_actor_that_the_ratio_holds_is_seen_to_wait(server):
    where = {"address": server.address, "table": "held"}
    with ar.Actor(**where) as actor, ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: (add_counting(actor, 100, episode=100), actor.flush()))
        report = state_when(server, lambda state: state["report"]["held"], "held")["report"]
        with ar.Learner(**where, batch_size=10) as learner:
            for _ in range(10):
                learner.sample()
            adding.result()
    assert (report["held"], report["actor_count"]) == ("actors", 1)
    assert report["lead"] == report["inserted"] - 1


def test_observe_is_bounded_and_refuses_bad_requests(server):
    observe = observer(server.address)
    with ar.Client(server.address, table="large") as client:
        client.insert({"obs": np.zeros((12, 1000, 1500), np.uint8)})
        (seen,) = observe(tables=["large"], top_items=16).tables
        assert [item.HasField("block") for item in seen.top_items] == [True] * 2 + [False] * 4
        eventually(lambda: observe(tables=["large"]).tables[0].survey.item_bins)
        client.clear()
    assert not observe(tables=["large"]).tables[0].survey.item_bins
    for request, words in [({"top_items": 17}, "limit is 16"), ({"tables": ["x"]}, "no table 'x'")]:
        with pytest.raises(grpc.RpcError, match=words):
            observe(**request)


@pytest.mark.slow
def test_looking_changes_no_seeded_draw(serve):
    def draws(is_watched):
        address, found = serve(seed=1, sampler="rank").address, []
        observe = observer(address)
        with ar.Client(address) as client:
            client.insert({"id": np.arange(40_000)}, np.arange(40_000) % 977)
            for _ in range(20):
                assert not is_watched or observe(top_items=8).tables[0].top_items
                batch = client.sample(64)
                client.update(batch, batch.id % 13)
                found.append((batch.id.tolist(), batch.weight.tolist()))
        return found

    assert draws(is_watched=True) == draws(is_watched=False)


def test_a_queue_is_watched_and_its_counter_never_falls(serve):
    server = serve(sampler="fifo", capacity=100, http_port=0)
    counter = "sampled_items_total", "0", "replay"
    with ar.Client(server.address) as client:
        client.insert({"id": np.arange(50)})
        with ar.Learner(server.address, batch_size=10) as learner:
            learner.sample()
            prefetched = metrics_when(server, lambda metrics: metrics[counter] > 10)[counter]
        eventually(lambda: client.info().sampled == 10)  # the learner has given the rest back
    metrics = metrics_when(server)
    assert metrics["size_items", "0", "replay"] == 40
    assert metrics[counter] >= prefetched
    assert titles(state_when(server)) in (["Healthy"], ["Idle"])  # by how long ago that was


def test_every_metric_is_in_the_manual(server):
    manual = (ROOT / "docs/monitoring.md").read_text()
    lines = get(server.http_url, "/metrics").body.decode().splitlines()
    names = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert len(names) > 20
    assert [name for name in names if f"`{name.removeprefix('apex_replay_')}`" not in manual] == []


@pytest.mark.slow
def test_a_frozen_shard_is_down_and_the_other_is_still_shown(server):
    shard = psutil.Process(shard_pids(server)[1])
    page = SimpleNamespace(http_url=server.http_url)  # each refresh would wait for the shard
    shard.suspend()
    try:
        status = run_command("status", server.address, "--table", "replay")
        metrics = metrics_when(page, lambda found: found["shard_up", "0"] > found["shard_up", "1"])
        state = state_when(page, lambda state: titles(state)[0] == "Shard 1 is down")
    finally:
        shard.resume()
    assert (status.returncode, status.stdout.split(".")[0]) == (1, "Shard 1 is down")
    assert [key for key in metrics if "1" in key] == [("shard_up", "1")]
    assert "items on 1 of 2 shards" in status.stdout
    assert state["report"]["shards_up"] == 1
    metrics_when(server, lambda metrics: metrics["shard_up", "1"])


@pytest.mark.slow
def test_json_logs_from_the_parent_and_its_shards():
    options = ["--port", "0", "--shards", "2", "--max-bytes", "10k", "--log-format", "JSON"]
    environment = os.environ | {'APEX_REPLAY_A\n\x1b"B': "1"}
    with running([*COMMAND, "serve", *options], env=environment) as process:
        address = process.stdout.readline().split()[-1]
        with ar.Client(address) as client:
            for _ in range(3):
                client.insert({"x": np.arange(1000)})
        shards = [shard.pid for shard in psutil.Process(process.pid).children()]
        refused = run_command("serve", "--port", address.split(":")[1], "--log-format", "json")
        process.send_signal(signal.SIGTERM)
        lines = [json.loads(line) for line in process.communicate(timeout=10)[1].splitlines()]
    assert (lines[0]["level"], lines[0]["pid"]) == ("warning", process.pid)
    assert "is ignored" in lines[0]["message"]
    assert abs(datetime.fromisoformat(lines[0]["time"]).timestamp() - time.time()) < 600
    full = [line for line in lines if "share of max_bytes" in line["message"]]
    assert sorted((line["shard"], line["table"]) for line in full) == [(0, "replay"), (1, "replay")]
    assert {line["pid"] for line in full} == set(shards)
    assert refused.returncode == 1
    assert f"cannot listen on {address}" in json.loads(refused.stderr)["message"]


@pytest.mark.slow
def test_counters_start_anew_where_a_data_directory_restores_them(serve, tmp_path):
    with Server(port=0, data_dir=tmp_path) as first, ar.Client(first.address) as client:
        client.insert({"x": np.arange(100)})
        client.sample(7)
    server = serve(data_dir=tmp_path, http_port=0)
    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(20)})
        metrics = metrics_when(server, lambda found: found["size_items", "0", "replay"] == 120)
        assert metrics["disk_bytes", "0", "replay"] >= 120 * 8 <= client.info().disk_bytes
        client.clear()
        client.insert({"x": np.arange(3)})
    assert metrics["inserted_items_total", "0", "replay"] == 20
    assert metrics["sampled_items_total", "0", "replay"] == 0
    assert metrics_when(server)["inserted_items_total", "0", "replay"] == 23


@pytest.mark.slow
def test_a_table_of_steps_shows_its_episodes(serve):
    server = serve(http_port=0)
    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(20)}, episode=np.arange(20) % 3)
    metrics_when(server, lambda found: found["episodes", "0", "replay"] == 3)
    state = state_when(server, lambda state: state["top_items"])
    assert (state["shards"][0]["episodes"], len(state["top_items"])) == (3, 8)
    lines = run_command("status", server.address).stdout.splitlines()
    assert ["episodes", "3", "3"] in [line.split() for line in lines]


def test_no_counter_falls_at_a_clear(serve):
    server = serve(capacity=10, http_port=0)
    with ar.Client(server.address) as client:
        keys = client.insert({"x": np.arange(10)})
        client.insert({"x": np.arange(4)})
        client.trim()
        client.sample(7)
        client.update(keys[:2], [1, 1])
        with pytest.raises(ar.InvalidInput):
            client.get([keys[-1] + 256 * 100])
        before = metrics_when(server)
        client.clear()
        after = metrics_when(server)
    counters = [key for key in before if key[0].endswith(("_total", "_count", "_sum", "_bucket"))]
    assert [key for key in counters if after[key] < before[key]] == []
    names = ("inserted_items", "sampled_items", "trimmed_items", "stale_updates", "refusals")
    assert [after[f"{name}_total", "0", "replay"] for name in names] == [14, 7, 4, 2, 1]
    assert after["size_items", "0", "replay"] == 0


@pytest.mark.slow
def test_status_gives_the_recent_replay_ratio_beside_that_of_all_time(serve, tmp_path):
    with Server(port=0, data_dir=tmp_path) as first, ar.Client(first.address) as client:
        client.insert({"x": np.arange(100_000)})
    address = serve(data_dir=tmp_path).address
    with ar.Client(address) as client:
        with running([*COMMAND, "status", address, "--json", "--watch"]) as process:

            def look():
                client.insert({"x": np.arange(10)})
                client.sample(40)
                report = json.loads(process.stdout.readline())
                return report["recent_replay_ratio"] == pytest.approx(4, rel=0.1) and report

            report = eventually(look, 60)
    assert report["replay_ratio"] == report["sampled"] / report["inserted"] < 0.1
    assert report["shards"][0]["inserted_per_s"] == report["inserted_per_s"] > 0


@pytest.mark.slow
def test_the_advice_for_an_empty_table_runs_as_it_is_shown(serve, tmp_path):
    tables = {"replay": {"sampler": "fifo"}, "other": {}}
    server = serve(http_port=0, token_file=token_file(tmp_path), tables=tables)
    access = {"Authorization": f"Bearer {TOKEN}"}
    assert len(state_when(server, **access)["first_steps"]) == 1  # the load test takes no queue
    (_, program), (_, command) = state_when(server, table="other", **access)["first_steps"]
    where = [server.address, "--table", "other", "--token-file", token_file(tmp_path)]
    shown = " ".join(run_command("status", *where).stdout.split())
    assert all(" ".join(code.split()) in shown for code in (program, command))

    _, *words = shlex.split(command.replace("TOKEN_FILE", str(token_file(tmp_path))))
    result = run_command(*words, "--items", "1k", "--seconds", "0.2")
    assert result.returncode == 0, result.stderr
    step = {"obs": 0, "action": 1, "reward": 2, "next_obs": 3, "terminated": True}
    exec(program, {"apex_replay": ar, "TOKEN": TOKEN, "truncated": False, **step})
    state = state_when(server, table="other", **access)
    assert (state["report"]["size"], state["first_steps"]) == (1, [])


def test_memory_that_is_said_to_be_full_looks_full_though_the_index_takes_most_of_it(serve):
    server = serve(http_port=0, max_bytes="8M")
    with ar.Client(server.address) as client:
        for _ in range(10):
            client.insert({"x": np.zeros(50_000, "u1")})
    state = state_when(server)
    (shard,) = state["shards"]
    assert titles(state) == ["Memory is full before the capacity is reached"]
    assert shard["size_bytes"] < 1e6 < 6e6 < shard["memory_bytes"] <= shard["max_bytes"] == 8e6
    assert metrics_when(server)["free_bytes", "0", "replay"] == 8e6 - shard["memory_bytes"]


@pytest.mark.slow
def test_a_status_that_has_just_started_knows_the_last_minute_and_still_gives_first_steps(serve):
    with ar.Client(serve().address) as client:
        keys = client.insert({"x": np.arange(10)})
        client.sample(7)
        with pytest.raises(ar.InvalidInput):
            client.get([keys[-1] + 256 * 100])
        client.clear()
        report = next(client.watch())
    assert titles(report) == ["1 request refused in the last minute", "No items yet"]
    assert "apex_replay.Actor(" in report["first_steps"][0][1]
    assert sum(each["items"] for each in report["sample_age_histogram"]) == 7


@pytest.mark.slow
def test_a_full_disk_is_the_verdict(tmp_path):
    port = free_port()
    with on_a_small_disk(tmp_path, "--port", 0, "--http-port", port) as (address, _):
        server = SimpleNamespace(http_url=f"http://127.0.0.1:{port}")
        with ThreadPoolExecutor(1) as pool, ar.Client(address) as client:
            # The insert waits for room on the disk until the client is closed.
            pool.submit(client.insert, {"x": np.random.default_rng(0).random((10_000, 200))})
            metrics_when(server, lambda found: found["disk_failing", "0", "replay"])
            assert "the disk is full" in client.info().shards[0].disk_problem
        assert titles(state_when(server))[0] == "Shard 0 cannot write to disk"
        lines = run_command("status", address).stdout.splitlines()
    assert lines[0].startswith("Shard 0 cannot write to disk.")
    assert any(line.startswith("on disk") for line in lines)

"""What the page, `status` and the metrics say of restarts, and of the items that those lose."""

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_core.health import verdict
from apex_replay_core.health.report import report_of
from made_up_polls import DOWN, poll, watched
from support import eventually, free_port, run_command, shard_pids
from watching import metrics_when, state_when, titles

LOG = " The service's log says more."


def process(start, size, restarts=0, restored=None, inserted=None):
    """One of a shard's processes. `restored` is None without a data_dir, or else two counts."""
    return start, size, restarts, restored, size if inserted is None else inserted


def look_at(second, processes):
    started = [each for each in processes if each[0] <= second]
    start, size, restarts, restored, inserted = started[-1]
    if size is None:
        return DOWN
    restored_size, restored_inserts = restored or (0, 0)
    return poll(
        second,
        inserted,
        stats={"instance_id": len(started), "size": size},
        shard={"uptime_s": second - start, "restarts": restarts, "has_data_dir": bool(restored)},
        restored_items=restored_size,
        at_start={"size": restored_size, "inserted": restored_inserts},
    )


STEADY = [process(0, 500)]
STORED = (0, 0)
STORIES = {
    "one crash": (
        [STEADY, [process(0, 700), process(60, 5, 1)]],
        [0, 700],
        "Shard 1 restarted 10 s ago. It held 700 items when last seen before, and came back "
        "empty, since there is no data_dir.",
    ),
    "a crash loop": (
        [[process(0, 13_827), process(20, 6455, 1), process(40, None), process(50, 5, 2)]],
        [20_282],
        "Shard 0 restarted 2 times, the last 20 s ago. It lost 20,282 items in all, and came back "
        "empty each time, since there is no data_dir.",
    ),
    "crashes between two polls": (
        [[process(0, 700), process(60, 5, 3)], [process(0, 30), process(65, 5, 1)]],
        [700, 30],
        "Shards 0 and 1 restarted 4 times, the last 5 s ago. They lost at least 730 items in all, "
        "and came back empty each time, since there is no data_dir.",
    ),
    "crashes before the watcher came": (
        [[process(-20, 5, 3)]],
        [0],
        "Shard 0 restarted 3 times, the last 90 s ago. It came back empty each time, since there "
        "is no data_dir.",
    ),
    "an old crash and a new one": (
        [[process(-9000, 5, 1)], [process(0, 30), process(65, 5, 1)]],
        [0, 30],
        "Shards 0 and 1 restarted, the last 5 s ago. They lost at least 30 items in all, and came "
        "back empty, since there is no data_dir.",
    ),
    "the whole service, twice": (
        [[process(0, 700), process(30, 100), process(60, 5)]] * 2,
        [800, 800],
        "The service restarted 2 times, the last 10 s ago. It lost 1,600 items in all, and came "
        "back empty each time, since there is no data_dir.",
    ),
    "a trim just before a crash is no loss": (
        [[process(0, 700, 0, STORED), process(60, 600, 1, (600, 710), 710)]],
        [0],
        "Shard 0 restarted 10 s ago. It held 700 items when last seen before, and restored 600 "
        "items from the data directory.",
    ),
    "a data directory that did not last": (
        [
            [process(0, 700, 0, STORED), process(30, 50, 0, STORED), process(60, 50, 1, (50, 50))],
            STEADY,
        ],
        [700, 0],
        "Shard 0 restarted 2 times, the last 10 s ago. The last time, it held 50 items when last "
        "seen before, and restored 50 items from the data directory. In all, at least 700 items "
        "did not come back.",
    ),
    "a crash of long ago": ([[process(-600, 5, 1)]], [0], None),
}


@pytest.mark.parametrize(("shards", "lost", "expected"), STORIES.values(), ids=STORIES)
def test_restarts_and_their_losses_add_up(shards, lost, expected):
    history = watched(lambda second: [look_at(second, each) for each in shards])
    findings = verdict.findings(history, report_of(history))
    said = [f"{each.title}. {each.detail}" for each in findings if each.level == "warning"]
    assert said == ([expected + LOG] if expected else [])
    assert [history.restarts_of(index).lost_items for index in range(len(shards))] == lost


def report_when(reports, holds):
    return eventually(lambda: holds(report := next(reports)) and report, 60)


@pytest.mark.slow
@pytest.mark.parametrize("has_data_dir", [False, True])
def test_the_page_status_and_the_metrics_agree_on_a_crash_loop(serve, tmp_path, has_data_dir):
    server = serve(http_port=0, data_dir=tmp_path if has_data_dir else None)
    with ar.Client(server.address) as client:
        reports = client.watch()
        for restarts, count in enumerate([100, 30], start=1):
            client.insert({"x": np.arange(count)})
            size = next(reports)["size"]
            state_when(server, lambda state, size=size: state["report"]["size"] == size)
            psutil.Process(shard_pids(server)[0]).kill()
            report = report_when(reports, lambda each, n=restarts: each.get("restarts") == n)
    lost = 0 if has_data_dir else 130
    outcome = "restored 130 items" if has_data_dir else "It lost 130 items in all"
    state = state_when(server, lambda state: state["shards"][0]["restarts"] == 2)
    for said in (state, report):
        assert titles(said)[0].startswith("Shard 0 restarted 2 times, the last")
        assert outcome in said["findings"][0]["detail"]
        assert said["shards"][0]["lost_items"] == lost
        assert bool(said["first_steps"]) != has_data_dir
    metrics = metrics_when(server)
    assert metrics["shard_restarts_total", "0"] == 2
    assert metrics["lost_items_total", "0", "replay"] == report["lost_items"] == lost

    # A status that was not watching knows the number of restarts, and not what they lost.
    lines = run_command("status", server.address).stdout.splitlines()
    assert lines[0].startswith("Shard 0 restarted 2 times")
    assert ["restarts", "2", "2"] in [line.split() for line in lines]
    assert ["items", "lost", "-", "-"] in [line.split() for line in lines]


@pytest.mark.slow
def test_a_watcher_that_sees_the_whole_service_come_back_empty_says_what_was_lost(serve):
    port = free_port()
    server = serve(port=port)
    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(1234)})
        reports = client.watch()
        next(reports)
        server.close()
        serve(port=port)
        report = report_when(reports, lambda each: each.get("restarts"))
    assert titles(report)[0].startswith("The service restarted")
    assert "held 1,234 items when last seen before" in report["findings"][0]["detail"]
    assert (report["health"], report["lost_items"]) == ("warning", 1234)


@pytest.mark.slow
def test_a_shard_of_a_cluster_counts_its_losses_with_no_page_open(serve):
    ports = [free_port(), free_port()]
    peers = [f"127.0.0.1:{port}" for port in ports]
    servers = [
        serve(peers=peers, shard_index=index, port=port, http_port=0)
        for index, port in enumerate(ports)
    ]
    with ar.Client(peers[0]) as client:
        client.insert({"x": np.arange(100)})
    held = metrics_when(servers[1])["size_items", "1", "replay"]
    psutil.Process(shard_pids(servers[1])[0]).kill()
    metrics = metrics_when(servers[1], lambda found: found.get(("shard_restarts_total", "1")))
    assert metrics["lost_items_total", "1", "replay"] == held > 0

"""What `info`, `status` and the metrics say of why items leave, and of why learners wait."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_cli import essentials
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import Local
from apex_replay_server.shard.traffic import Traffic
from support import eventually, run_command
from watching import metrics_when

TRIMS = "Trims remove the oldest (0 so far)."
LEAVING = [
    ({"sampler": "fifo"}, "Each item leaves when it is drawn."),
    ({}, TRIMS),
    ({"max_uses": 1}, f"An item leaves after its first draw (2 items so far). {TRIMS}"),
    ({"evict": "priority", "capacity": 4}, "Trims remove the lowest priorities (6 so far)."),
    (
        {"evict": "reservoir", "capacity": 4},
        "Trims remove random items, so that all ever inserted are equally likely to stay (6 so "
        "far).",
    ),
]


@pytest.mark.parametrize(("options", "expected"), LEAVING)
def test_info_says_what_leaves(options, expected):
    with Local(**options) as replay, ar.Client(replay) as client:
        client.insert({"id": np.arange(10)})
        client.sample(2)
        info = client.info()
    assert info.leaving == expected
    assert info.options.items() >= ({"evict": "oldest", "max_uses": None} | options).items()


def test_items_that_left_for_want_of_memory_and_deleted_ones_are_told_apart():
    with Local(max_bytes="200k", capacity=1000) as replay, ar.Client(replay) as client:
        for _ in range(30):
            keys = client.insert({"x": np.random.default_rng(0).random((10, 200))})
        client.delete(keys[:3])
        info = client.info()
    assert info.leaving == (
        f"Trims remove the oldest ({info.trimmed} so far, {info.trimmed} of them because memory "
        "was full). Clients have deleted 3."
    )


WAITS = [
    ({"min_size": 9}, {}, "min_size of 9"),
    ({}, {"where": {"id": (7, None)}}, "id >= 7"),
    ({}, {"window": ar.Episode()}, "episode"),
]


@pytest.mark.parametrize("place", ["Local", pytest.param("service", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("options", "asked", "words"), WAITS)
def test_info_says_what_a_learner_waits_for(serve, place, options, asked, words):
    replay = Local(**options) if place == "Local" else serve(shards=2, **options).address
    with ThreadPoolExecutor(1) as pool, ar.Client(replay) as client:
        client.insert({"id": np.arange(5)}, episode=0)
        assert client.info().waiting_for == ()
        batch = pool.submit(client.sample, 2, **asked)
        eventually(lambda: words in "".join(client.info().waiting_for))
        assert client.info().waiting == "learners"
        client.insert({"id": np.arange(5, 10)}, episode=0, last=True)
        batch.result(20)
        eventually(lambda: not client.info().waiting_for)


def test_a_shard_keeps_few_waits_and_not_for_long():
    now = [0.0]
    traffic = Traffic(lambda: now[0])
    for reader in range(1000):
        traffic.note_wait(pb.ReaderWait(reader_id=reader, reason="é" * 999, waited_s=-reader))
    traffic.note_wait(pb.ReaderWait(reader_id=1, waited_s=math.nan))
    traffic.note_wait(pb.ReaderWait(reader_id=2, reason="é" * 999, waited_s=math.inf))
    first, *others = traffic.waits()
    assert (first.reader_id, first.reason, first.waited_s) == (2, "é" * 400, 1e9)
    assert [wait.waited_s for wait in others] == [0] * 15
    traffic.forget_wait(2)
    assert traffic.waits()[0].waited_s == 0
    now[0] = 2.1
    assert traffic.waits() == []


@pytest.mark.slow
@pytest.mark.parametrize("max_uses", [None, 1])
def test_rows_that_lose_a_merge_are_not_counted_as_samples(serve, max_uses):
    server = serve(shards=2, http_port=0, sampler="top", max_uses=max_uses)
    with ar.Client(server.address) as client:
        client.insert({"id": np.arange(100)}, np.arange(100))
        client.sample(10)
    found = metrics_when(server)
    assert sum(found["sampled_items_total", shard, "replay"] for shard in "01") == 10


def test_a_reason_cannot_command_the_terminal():
    wait, _ = essentials.reasons({"waiting_for": ["[red]\x1b[2J"], "leaving": "", "findings": []})
    assert (wait.plain, wait.spans) == ("a learner is waiting for [red]?[2J", [])


@pytest.mark.slow
def test_status_and_the_metrics_cover_every_table(serve):
    name = "[red]é"
    tables = {
        "groups": {"max_uses": 1, "writable": ["reward"]},
        "queue": {"sampler": "fifo", "capacity": 64},
    }
    server = serve(shards=2, http_port=0, tables=tables)
    with ThreadPoolExecutor(1) as pool, ar.Client(server.address, table="groups") as client:
        keys = client.insert({name: np.arange(10), "reward": np.zeros(10)})
        (spelt,) = set(client.info().fields) - {"reward"}
        with ar.Client(server.address, table="groups") as reader:
            reader.sample(3)
        client.write(keys, {"reward": np.ones(10)})
        pool.submit(client.sample, 1, where={spelt: 99})
        found = metrics_when(server, lambda m: m["longest_learner_wait_seconds", "0", "groups"] > 1)
        shown = " ".join(run_command("status", server.address).stdout.split())
        report = json.loads(run_command("status", server.address, "--json").stdout)
        only = run_command("status", server.address, "--table", "queue").stdout
    for words in (
        "table groups: 7 items",
        "table queue: 0 items",
        "An item leaves after its first draw (3 items so far).",
        "a learner is waiting for table 'groups'",
        f"{spelt} == 99",
        "writable reward",
    ):
        assert words in shown
    assert (name in spelt, "table queue" in only, "groups" in only) == (True, True, False)
    assert [each["table"] for each in (report, *report["other_tables"])] == ["groups", "queue"]
    assert (report["used_up"], report["written"], report["stale_writes"]) == (3, 7, 3)
    assert (report["longest_wait_s"] > 1, len(report["waiting_for"])) == (True, 1)
    assert [found["capacity_items", shard, "queue"] for shard in "01"] == [64, 0]

    def totals(metrics):
        names = ("used_up_items_total", "written_items_total", "stale_writes_total")
        return [metrics[each, "0", "groups"] + metrics[each, "1", "groups"] for each in names]

    with ar.Client(server.address, table="groups") as client:
        client.clear()
    assert totals(found) == totals(metrics_when(server)) == [3, 7, 3]

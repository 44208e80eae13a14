"""A shard's tables and params share one budget of memory."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.config import memory_limit

BUDGET = 16_000_000


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 10 * BUDGET)


def fill(client, megabytes):
    noise = np.random.default_rng(0).integers(0, 256, (25, 10_000), np.uint8)
    for _ in range(4 * megabytes):
        client.insert({"noise": noise})


def share(client):
    return client.info().size_bytes / BUDGET


def test_a_table_takes_what_the_others_leave_and_gives_it_back(caplog):
    with Local(tables={name: {} for name in "abcd"}) as replay:
        a, b, c = (ar.Client(replay, table=name) for name in "abc")
        fill(a, 20)
        assert 0.9 < share(a) <= 1
        fill(c, 2)
        fill(b, 20)
        assert c.info().trimmed == 0
        assert 0.38 < share(a) < 0.44
        assert 0.38 < share(b) < 0.44


def test_a_table_that_only_loses_items_to_another_is_named(caplog):
    with Local(tables={"demos": {}, "online": {}}) as replay:
        fill(ar.Client(replay, table="demos"), 12)
        assert "oldest are dropped" not in caplog.text
        fill(ar.Client(replay, table="online"), 6)
        assert "table 'demos': this shard's share of max_bytes" in caplog.text


def test_a_table_with_max_bytes_gets_them_and_a_queue_loses_nothing():
    tables = {"own": {"max_bytes": "8M"}, "queue": {"sampler": "fifo"}, "rest": {}}
    with Local(tables=tables) as replay:
        own, queue, rest = (ar.Client(replay, table=name, timeout=0.1) for name in tables)
        fill(rest, 20)
        fill(own, 10)
        with pytest.raises(ar.ReplayTimeout):
            fill(queue, 10)
        assert 0.48 < share(own) <= 0.5
        assert 0.28 < share(queue) < 0.36
        assert queue.info().size == queue.info().inserted
        assert share(own) + share(queue) + share(rest) <= 1


def test_params_count_twice_and_ones_that_would_crowd_out_the_items_are_refused():
    with Local() as replay, ar.Client(replay) as client:
        fill(client, 20)
        for _ in range(3):
            client.publish({"w": np.zeros(3_000_000, np.uint8)})
            fill(client, 5)
            assert 0.55 < share(client) < 1 - 6 / 16
        size = client.info().size
        with pytest.raises(ar.InvalidInput, match="the params take 7,000,000 B"):
            client.publish({"w": np.zeros(7_000_000, np.uint8)})
        assert (client.info().size, len(client.fetch_params().data["w"])) == (size, 3_000_000)


def test_each_shape_of_whole_window_counts_and_new_masses_cost_no_item():
    with Local(capacity="10M") as replay, ar.Client(replay) as client:
        for episode in range(40):
            client.insert({"x": np.zeros(5000, np.uint8)}, episode=episode)
        sizes = [client.info().size]
        assert sizes[0] < 200_000
        replay.configure(alpha=0.1)
        assert client.info().size == sizes[0]
        for length in (2, 3):
            client.sample(4, window=ar.Sequence(length, whole=True))
            sizes.append(client.info().size)
        assert 0.5 < sizes[1] / sizes[0] < 0.6
        assert 0.3 < sizes[2] / sizes[0] < 0.42


@pytest.mark.parametrize(("program", "budget"), [(100e6, 0.8 * 3850e6), (2e9, 0.9 * (4e9 - 2**31))])
def test_a_local_leaves_room_for_its_program(monkeypatch, program, budget):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 4_000_000_000)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=int(program)))
    with Local() as replay:
        assert ar.Client(replay).info().options["max_bytes"] == pytest.approx(budget)


def test_max_bytes_counts_runs_and_a_full_table_stays_level():
    with Local(max_bytes="1M") as replay, ar.Client(replay) as client:
        sizes = []
        for _ in range(100):
            client.insert({"x": np.zeros(256, np.uint8)}, episode=np.arange(256))
            sizes.append(client.info().size)
        assert 9_000 < min(sizes[50:]) <= max(sizes) < 1_000_000 / (1 + 24 + 64)

"""A shard's tables and params share one budget of memory."""

import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay_server import Local
from apex_replay_server.config import memory_limit

BUDGET = 16_000_000
NOISE = np.random.SFC64(0)


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 10 * BUDGET)


def fill(client, megabytes):
    """No row repeats, since a table stores equal ones only once when it merges blocks."""
    for _ in range(4 * megabytes):
        client.insert({"noise": NOISE.random_raw((25, 1250)).view(np.uint8)})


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


@pytest.mark.slow
@pytest.mark.parametrize("order", [("hot", "cold"), ("cold", "hot")], ids="-".join)
def test_items_that_are_on_the_disk_leave_memory_before_any_is_lost(tmp_path, order):
    tables = {name: {"max_disk_bytes": "1G"} if name == "cold" else {} for name in order}
    with Local(data_dir=tmp_path, tables=tables) as replay:
        fill(ar.Client(replay, table="hot"), 12)
        fill(ar.Client(replay, table="cold"), 20)
    with Local(data_dir=tmp_path, tables=tables) as replay:
        hot, cold = (ar.Client(replay, table=name).info() for name in ("hot", "cold"))
        assert (hot.size, cold.size) == (1200, 2000)
        assert 0 < cold.size_bytes - cold.cold_bytes < BUDGET - hot.size_bytes


@pytest.mark.slow
@pytest.mark.parametrize("own", [{}, {"max_bytes": "17M"}], ids=["shared", "own"])
def test_a_kill_and_a_little_less_memory_leave_full_tables_as_they_were(tmp_path, monkeypatch, own):
    def sizes(replay):
        return [ar.Client(replay, table=name).info().size for name in tables]

    tables = {"a": {}, "b": own, "c": {}}
    with Local(data_dir=tmp_path / "data", tables=tables) as replay:
        for name, megabytes in (("a", 18), ("c", 1), ("b", 18)):
            fill(ar.Client(replay, table=name), megabytes)
        killed, before = shutil.copytree(tmp_path / "data", tmp_path / "killed"), sizes(replay)
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 10 * (BUDGET - 4096))
    with Local(data_dir=killed, tables=tables) as replay:
        assert sizes(replay) == before


def test_a_change_that_the_system_refuses_costs_no_item():
    with Local(capacity="10M") as replay, ar.Client(replay) as client:
        client.insert({"x": np.zeros(150_000, np.uint8)})
        with pytest.raises(ar.Unavailable, match="cannot reserve the memory"):
            replay.configure(sampler="rank", capacity=10**12)
        assert client.info().size == 150_000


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


@pytest.mark.parametrize(("program", "budget"), [(100e6, 0.8 * 3850e6), (1.9e9, 0.9 * 2e9)])
def test_a_local_leaves_room_for_its_program(monkeypatch, program, budget):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 4_000_000_000)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=int(program)))
    with Local() as replay:
        assert ar.Client(replay).info().options["max_bytes"] == pytest.approx(budget)


def test_max_bytes_counts_runs_and_a_full_table_stays_level():
    with Local(max_bytes="1M") as replay, ar.Client(replay) as client:
        sizes = []
        for _ in range(100):  # each step is a whole episode, and so a run
            client.insert({"terminated": np.ones(256, bool)}, episode=np.arange(256))
            sizes.append(client.info().size)
        assert 9_000 < min(sizes[50:]) <= max(sizes) < 1_000_000 / (1 + 24 + 64)


@pytest.mark.slow
def test_writable_fields_count_and_give_their_memory_back_to_another_table():
    with Local(tables={"written": {"writable": ["noise"]}, "other": {}}) as replay:
        written, other = (ar.Client(replay, table=name) for name in ("written", "other"))
        fill(written, 20)
        assert 0.85 < share(written) <= 1
        fill(other, 12)
        assert 0.4 < share(written) <= 0.5
        assert 0.4 < share(other) <= 0.55

"""Episodes outlast restarts, snapshots and salvages, in real data directories."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import apex_replay as ar
from apex_replay_cli import snapshot, verify
from apex_replay_server import Local, Server
from histories import assert_windows, insert_steps, make_episodes
from support import ROOT, assert_same, contents, free_port, kill_shard, run_command, sealing_every
from waiting import wait_for_all_shards

WINDOWS = [None, ar.NStep(3, 0.9), ar.Sequence(5, 2), ar.Sequence(4, 3, whole=True)]


@contextlib.contextmanager
def opened(kind, folder, **options):
    """Gives what a client takes as its address."""
    if kind is Local:
        with Local(data_dir=folder, **options) as replay:
            yield replay
    else:
        with Server(**{"port": 0, "data_dir": folder, **options}) as server:
            yield server.address


def insert_in_turns(client, episodes, start=0, stop=1000):
    """Those steps of each episode, in blocks that have five steps of each."""
    for at in range(start, min(stop, max(map(len, episodes))), 5):
        parts = [episode[at : min(at + 5, stop)] for episode in episodes]
        names = [name for name, part in enumerate(parts) for _ in part]
        insert_steps(client, list(itertools.chain(*parts)), names)


def verified(folder):
    result = CliRunner().invoke(verify.command, [str(folder)])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(Local, Server), (Server, Local)])
def test_a_local_and_a_service_open_each_others_episodes(tmp_path, first, second):
    episodes = make_episodes([1, 23, 40, 2, 17], "stack")
    with opened(first, tmp_path) as address, ar.Client(address) as client:
        insert_in_turns(client, episodes, stop=30)
    assert "73 items" in verified(tmp_path)
    with opened(second, tmp_path) as address:
        assert_windows(address, episodes, WINDOWS)
        assert ar.Client(address).info().size == 73


@pytest.mark.parametrize("capacity", [1, 13, 37])
def test_a_smaller_capacity_cuts_episodes_as_a_trim_does(tmp_path, capacity):
    episodes = make_episodes([20, 9, 30], "vector")
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        insert_in_turns(client, episodes)
        newest = contents(replay).keys[-capacity:]
    for options in ({"capacity": capacity, "hard_capacity": capacity, "allow_drop": True}, {}):
        with Local(data_dir=tmp_path, **options) as replay:
            assert_same(contents(replay).keys, newest)
            assert_windows(replay, episodes, WINDOWS)


def test_a_cleared_table_takes_the_other_kind_of_item(tmp_path):
    episodes = make_episodes([12, 9])
    for has_steps in (True, False, True):
        with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
            client.clear()
            insert_in_turns(client, episodes) if has_steps else client.insert({"x": np.arange(21)})
        with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
            assert (client.info().size, client.info().episodes) == (21, 2 * has_steps)


def test_a_table_of_steps_joins_a_directory_of_format_1(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "data")
    old = {"replay": {"capacity": 20, "alpha": 1}, "queue": {"sampler": "fifo", "capacity": 20}}
    episodes = make_episodes([12, 9])
    with Local(data_dir=folder, tables=old | {"steps": {}}) as replay:
        before = contents(replay)
        with ar.Client(replay, table="steps") as client:
            insert_in_turns(client, episodes)
    with Local(data_dir=folder, tables=old) as replay:  # with the steps left out
        assert_same(tuple(contents(replay)), tuple(before))
    assert "21 items" in verified(folder)
    with Local(data_dir=folder, tables={"steps": {}}) as replay:
        batch = ar.Client(replay, table="steps").sample(4, window=ar.Sequence(12, whole=True))
        assert batch.action.tolist() == [list(range(12))] * 4


@pytest.mark.slow
def test_open_episodes_go_on_after_a_kill_and_after_a_stop(tmp_path):
    episodes, options = make_episodes([40, 35, 3, 40], "nest"), {"shards": 2, "port": free_port()}
    with ar.Client(f"127.0.0.1:{options['port']}") as client:
        with Server(data_dir=tmp_path, **options) as server:
            insert_in_turns(client, episodes, stop=12)
            for shard in range(2):
                kill_shard(server, shard)
                wait_for_all_shards(client)
            insert_in_turns(client, episodes, 12, 21)
        with Server(data_dir=tmp_path, **options) as server:
            wait_for_all_shards(client)
            insert_in_turns(client, episodes, 21)
            assert (client.info().size, client.info().episodes) == (118, 4)
            assert_windows(server.address, episodes, WINDOWS, 200)


@pytest.mark.slow
def test_a_step_actors_episodes_are_restored_from_a_snapshot_of_three_shards(serve, tmp_path):
    episodes, server = make_episodes([1, 90, 2, 60, 9, 70], "woven"), serve(shards=3, capacity=150)
    with sealing_every(17), ar.StepActor(server.address) as actor:
        for step in itertools.chain(*episodes):
            step.add_to(actor)
    assert ar.Client(server.address).trim()
    assert run_command("snapshot", server.address, tmp_path).returncode == 0
    copy = serve(shards=3, capacity=150, restore=tmp_path).address
    assert_same(tuple(contents(copy)), tuple(contents(server.address)))
    assert_windows(copy, episodes, WINDOWS, 200)


@pytest.mark.slow
def test_a_snapshot_keeps_cut_and_open_episodes_and_these_go_on(tmp_path):
    # The first block has 3 + 5 + 5 steps. The trim takes its first run, and two of its second.
    episodes, options = make_episodes([3, 30, 12], "stack"), {"port": free_port(), "capacity": 30}
    with ar.Client(f"127.0.0.1:{options['port']}") as client:
        with Server(**options) as server:
            insert_in_turns(client, episodes, stop=20)
            assert client.trim() == 5
            before = contents(server.address)
            result = CliRunner().invoke(snapshot.command, [server.address, str(tmp_path)])
            assert result.exit_code == 0, result.output
        assert "30 items" in verified(tmp_path)
        with Server(restore=tmp_path, **options | {"capacity": 100}) as server:
            assert_same(tuple(contents(server.address)), tuple(before))
            assert_windows(server.address, episodes, WINDOWS)
            insert_steps(client, episodes[1][20:], 1)
            assert (client.info().size, client.info().episodes) == (40, 2)
            assert_windows(server.address, episodes, [ar.Sequence(28, whole=True), *WINDOWS])


def test_a_salvage_cuts_an_episode_in_two_where_a_block_is_lost(tmp_path):
    episodes = make_episodes([25], "vector")
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        insert_in_turns(client, episodes)
    (segment,) = tmp_path.rglob("log-*")
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 16
    segment.write_bytes(data)
    assert CliRunner().invoke(verify.command, [str(tmp_path)]).exit_code == 1
    for salvage in (True, False):
        with Local(data_dir=tmp_path, salvage=salvage) as replay:
            assert contents(replay).data["action"].tolist() == [*range(10), *range(15, 25)]
            assert_windows(replay, episodes, WINDOWS, 200)

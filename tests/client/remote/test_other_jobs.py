"""A client keeps to its own job's service, through restarts, whoever else has the port."""

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, Server
from support import add_counting, contents, eventually, free_port, run_command, unchanging
from waiting import assert_times_out

pytestmark = pytest.mark.slow


def test_shards_with_different_lists_of_peers_are_not_joined(serve):
    ours, theirs, shared = (f"127.0.0.1:{free_port()}" for _ in range(3))
    for own, first, index in [(ours, ours, 0), (shared, theirs, 1)]:
        serve(port=own.split(":")[1], peers=f"{first},{shared}", shard_index=index)
    for address in (ours, f"{ours},{shared}"):
        with ar.Client(address) as client, pytest.raises(ar.InvalidInput, match=theirs):
            client.info()


def test_a_peer_that_comes_later_with_another_list_stays_down(serve):
    ours, theirs, shared = (f"127.0.0.1:{free_port()}" for _ in range(3))
    serve(port=ours.split(":")[1], peers=f"{ours},{shared}", shard_index=0)
    with ar.Client(ours) as client:
        client.info()
        serve(port=shared.split(":")[1], peers=f"{theirs},{shared}", shard_index=1)
        eventually(lambda: "of another service" in client._backend.cluster.shards[1].problem)
        assert [shard.up for shard in client.info().shards] == [True, False]


def test_no_call_reaches_another_directory_s_service_and_steps_wait_for_their_own(tmp_path):
    port = free_port()
    address = f"127.0.0.1:{port}"
    calls = [
        ar.Client.clear,
        ar.Client.fetch_params,
        lambda client: client.sample(1),
        lambda client: client.insert({"x": [2]}),
        lambda client: client.expire("x", 9),
        lambda client: client.publish([2.0]),
        lambda client: client.snapshot(tmp_path / "copy"),
    ]
    clients, actor = [ar.Client(address) for _ in calls], ar.Actor(address, n_step=1)
    with Server(port=port, data_dir=tmp_path / "ours"):
        add_counting(actor, 1, episode=1)
        for client in clients:
            client.info()
    with Server(port=port, data_dir=tmp_path / "theirs"), ar.Client(address) as theirs:
        theirs.insert({"x": [1]})
        before = theirs.info()
        for client, call in zip(clients, calls, strict=True):
            with client:
                reason = "another job's service, with another data directory"
                assert_times_out(client, lambda: call(client), reason, ar.Unavailable)  # noqa: B023
        assert (unchanging(theirs.info()), theirs.info().sampled) == (unchanging(before), 0)
        assert theirs.fetch_params() is None
        add_counting(actor, 1, start=1, episode=1)
        assert_times_out(actor, actor.flush, "another job's", ar.Unavailable)
    with Server(port=port, data_dir=tmp_path / "ours"):
        actor.close()
        assert contents(address).data["obs"].tolist() == [0, 1]


def test_a_client_follows_its_job_to_a_snapshot_and_a_reshard_but_not_to_no_directory(tmp_path):
    port = free_port()
    with ar.Client(f"127.0.0.1:{port}") as client:
        for step, data_dir in enumerate([None, None, "data", "data", "resharded"]):
            if data_dir == "resharded":
                done = run_command("reshard", tmp_path / "data", tmp_path / data_dir, "--shards", 1)
                assert done.returncode == 0, done.stderr
            restore = tmp_path / "copy" if step == 2 else None
            with Server(port=port, data_dir=data_dir and tmp_path / data_dir, restore=restore):
                client.insert({"x": [step]})
                assert client.info().size == max(step, 1)
                if step == 1:
                    with pytest.raises(ar.ReplayError, match="take the snapshot again"):
                        client.snapshot(tmp_path / "copy")
                    client.snapshot(tmp_path / "copy")
        with Server(port=port):
            assert_times_out(client, client.info, "with no data directory", ar.Unavailable)


@pytest.mark.parametrize("change", ["folder", "scheduler's job", "stored items"])
def test_a_service_with_no_directory_is_not_followed_by_another_job_s(
    tmp_path, monkeypatch, change
):
    port, options = free_port(), {}
    with ar.Client(f"127.0.0.1:{port}") as client:
        with Server(port=port):
            client.insert({"x": [0]})
        if change == "folder":
            monkeypatch.chdir(tmp_path)
        elif change == "scheduler's job":
            monkeypatch.setenv("SLURM_JOB_ID", "another")
        else:
            options = {"data_dir": tmp_path}
            with Local(**options) as replay:
                ar.Client(replay).insert({"x": np.arange(3)})
        with Server(port=port, **options):
            assert_times_out(
                client, lambda: client.insert({"x": [1]}), "another job", ar.Unavailable
            )


def test_a_peer_may_come_back_on_its_directory_but_not_on_another(peers, tmp_path):
    addresses, start = peers
    server = start(0, data_dir=tmp_path / "ours")
    with ar.Client(addresses[0]) as client:
        client.insert({"x": [0]})
        server.close()
        with start(0, data_dir=tmp_path / "theirs"):
            assert_times_out(client, client.info, "another job", ar.Unavailable)
        start(0, data_dir=tmp_path / "ours")
        assert client.info().size == 1


def test_calls_on_a_whole_table_leave_the_actor_of_another_job_alone(tmp_path):
    port = free_port()
    address = f"127.0.0.1:{port}"
    actor = ar.Actor(address, n_step=1)
    with Server(port=port, data_dir=tmp_path / "ours"):
        add_counting(actor, 1, episode=1)
    add_counting(actor, 1, start=1, episode=1)
    with Server(port=port, data_dir=tmp_path / "theirs"), ar.Client(address, timeout=10) as theirs:
        theirs.insert({"x": [1]})
        assert len(list(theirs.scan())) == theirs.export_to(tmp_path / "theirs.npz") == 1
        theirs.snapshot(tmp_path / "copy")
        theirs.clear()
        eventually(lambda: actor._backend.cluster.shards[0].is_other_job)
    with Server(port=port, data_dir=tmp_path / "ours"):
        actor.close()
        assert contents(address).data["obs"].tolist() == [0, 1]

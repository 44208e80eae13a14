import collections
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1 import replay_pb2_grpc
from apex_replay_server import Local, Server
from support import assert_same, eventually, free_port, kill_shard, shard_pids
from waiting import assert_times_out

pytestmark = pytest.mark.both
TABLES = {name: {} for name in ("copied", "polled", "unchanged", "steps", "cleared")}


@pytest.fixture(scope="module")
def two_shards():
    """Params outlast a clear, so each test has a table of its own."""
    with Server(port=0, shards=2, tables=TABLES) as server:
        yield server.address


@pytest.fixture
def address(transport, serve, request):
    if transport == "local":
        return serve(tables=TABLES).address
    return request.getfixturevalue("two_shards")


def test_params_come_back_as_a_writable_copy_in_their_order(address):
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    state = collections.OrderedDict(
        z=[weights.T, np.zeros(0)], a=({"step": 2**60 + 1}, None), sizes=[1, 2], on=True
    )
    with (
        ar.Client(address, table="copied") as client,
        ar.Learner(address, table="copied") as learner,
    ):
        assert client.fetch_params() is None
        learner.publish(state)
        weights[:] = -1
        learner.flush()
        data = client.fetch_params().data
    assert list(data) == ["z", "a", "sizes", "on"]
    assert isinstance(data["z"], list)
    assert_same(tuple(data["z"]), (np.float32([[0, 3], [1, 4], [2, 5]]), np.zeros(0)))
    assert data["z"][0].flags.writeable
    assert data["a"] == ({"step": 2**60 + 1}, None)
    assert_same((data["sizes"], data["on"]), (np.array([1, 2]), np.True_))


def test_an_actor_gets_each_version_at_most_once_and_the_latest_wins(address):
    seen = []

    def has_seen(number):
        if params := actor.poll_params():
            seen.append((params.version, int(params.data)))
        return seen and seen[-1][1] == number

    with ar.Actor(address, table="polled") as actor, ar.Learner(address, table="polled") as learner:
        assert actor.poll_params() is None
        for number in range(200):
            learner.publish(np.array(number))
            has_seen(number)
        eventually(lambda: has_seen(199))
        assert actor.poll_params() is None
    for column in zip(*seen, strict=True):
        assert list(column) == sorted(set(column))


@pytest.mark.service_only
def test_nothing_is_sent_when_params_are_unchanged(address):
    with ar.Learner(address, table="unchanged") as learner:
        learner.publish({"w": np.ones(3)})
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        fetch = replay_pb2_grpc.ReplayStub(channel).FetchParams
        (response,) = fetch(pb.FetchParamsRequest(table="unchanged"))
        request = pb.FetchParamsRequest(table="unchanged", newer_than=response.version, wait_s=0.05)
        assert not list(fetch(request))


@pytest.mark.slow
@pytest.mark.service_only
def test_versions_rise_across_clear_and_restart(serve):
    port, versions = free_port(), []
    address = f"127.0.0.1:{port}"
    with ar.Actor(address) as actor, ar.Learner(address) as learner, ar.Client(address) as client:
        for _ in range(2):
            with serve(port=port):
                for _ in range(2):
                    learner.publish(np.ones(1))
                    learner.flush()
                    versions.append(eventually(actor.poll_params).version)
                    client.clear()
                    assert client.fetch_params().version == versions[-1]
    assert versions == sorted(set(versions))


@pytest.mark.slow
@pytest.mark.service_only
def test_params_outlive_their_shard_while_their_learner_runs(serve):
    server = serve(shards=2)
    with ar.Client(server.address) as client, ar.Learner(server.address, batch_size=1) as learner:
        client.insert({"x": [1, 2]})
        learner.publish({"state": {0: np.ones(2)}})
        learner.flush()
        first = client.fetch_params()
        os.kill(shard_pids(server)[0], signal.SIGKILL)
        again = eventually(
            lambda: (
                learner.sample()
                and (p := client.fetch_params())
                and p.version > first.version
                and p
            )
        )
    assert again.data["state"][0].tolist() == [1, 1]


@pytest.mark.slow
def test_200_megabytes(serve):
    address = serve().address
    params = {"big": np.arange(25_000_000), "odd": np.arange(1_000_003, dtype=np.int16)}
    with ar.Learner(address) as learner, ar.Actor(address) as actor:
        learner.publish(params)
        assert_same(eventually(actor.poll_params, 60).data, params)


@pytest.mark.slow
def test_an_actor_can_wait_for_params(serve):
    address = serve(shards=2).address
    with ar.Actor(address) as hasty, ar.Actor(address) as actor:
        assert_times_out(
            hasty, lambda: hasty.wait_for_params(), "a learner to publish params to table 'replay'"
        )
        with ar.Learner(address) as learner, ThreadPoolExecutor(1) as pool:
            for number in range(3):
                waited = pool.submit(actor.wait_for_params)
                learner.publish(number)
                assert waited.result(20).data == number
            assert actor.poll_params() is None
            eventually(lambda: (params := hasty.poll_params()) and params.data == 2)
            assert_times_out(hasty, lambda: hasty.wait_for_params(), "to publish newer params")


@pytest.mark.service_only
def test_a_wait_for_params_names_what_else_is_wrong(address):
    with ar.Actor(address, table="other") as actor:
        with pytest.raises(ar.InvalidInput, match="no table 'other'"):
            actor.wait_for_params()
    with ar.Actor(f"127.0.0.1:{free_port()}") as actor:
        assert_times_out(actor, actor.wait_for_params, r"127\.0\.0\.1", ar.Unavailable)


def test_a_step_and_a_fetch_of_only_newer_params(address):
    with (
        ar.Client(address, table="steps") as client,
        ar.Learner(address, table="steps") as learner,
        ar.Actor(address, table="steps") as actor,
    ):
        assert client.fetch_params(newer_than=0) is None
        version = client.publish([1], step=0)
        assert client.fetch_params(newer_than=version - 1).step == 0
        assert client.fetch_params(newer_than=version) is None
        assert actor.wait_for_params().step == 0
        learner.publish([2], np.int64(2**62 + 1))
        assert actor.wait_for_params().step == 2**62 + 1
        assert client.fetch_params(version).data == [2]
        version = client.publish([3])
        for wrong in (-1, 0.5, True, "7", 2**63):
            with pytest.raises(ar.InvalidInput, match=r"step is .* whole number"):
                learner.publish([4], step=wrong)
            with pytest.raises(ar.InvalidInput, match=r"newer_than is .* whole number"):
                client.fetch_params(newer_than=wrong)
        learner.flush()
        params = client.fetch_params()
        assert (params.version, params.step) == (version, None)


def test_a_clear_can_take_the_params_too(address):
    with (
        ar.Client(address, table="cleared") as client,
        ar.Learner(address, table="cleared") as learner,
        ar.Actor(address, table="cleared") as actor,
    ):
        first = client.publish([1])
        actor.wait_for_params()
        client.insert({"x": [1]})
        with pytest.raises(ar.InvalidInput, match="params is 'no'"):
            client.clear(params="no")
        for number in range(20):  # some are on their way at the clear
            learner.publish([number])
            client.clear(params=True)
            assert actor.poll_params() is None
        learner.flush()
        assert (client.fetch_params(), client.info().size) == (None, 0)
        learner.publish([2], step=5)
        params = actor.wait_for_params()
        assert (params.version > first, params.step) == (True, 5)


def test_a_data_directory_keeps_the_step_and_a_clear_is_on_disk_at_once(tmp_path):
    with Local(data_dir=tmp_path / "data") as replay:
        ar.Client(replay).publish([1], step=7)
    with Local(data_dir=tmp_path / "data") as replay, ar.Client(replay) as client:
        before = client.fetch_params()
        client.clear(params=True)
        shutil.copytree(tmp_path / "data", tmp_path / "killed")
    assert before.step == 7
    with Local(data_dir=tmp_path / "killed") as replay, ar.Client(replay) as client:
        assert client.fetch_params() is None
        assert client.publish([2]) > before.version


def looked_twice(learner):
    """Returns once the learner has twice considered sending its params again, or has none."""
    channel = learner._backend.params
    with mock.patch.object(
        channel, "_send_again_if_lost", wraps=channel._send_again_if_lost
    ) as look:
        eventually(lambda: look.call_count > 2 or channel._kept is None)


@pytest.mark.slow
@pytest.mark.service_only
@pytest.mark.parametrize("lost", ["one shard", "the service"])
def test_a_learner_does_not_undo_another_process_s_clear(serve, lost):
    port = free_port()
    server = serve(port=port, shards=2 if lost == "one shard" else 1)
    with ar.Client(server.address) as client, ar.Learner(server.address, batch_size=1) as learner:
        learner.publish([1])
        learner.flush()
        with mock.patch("apex_replay._other_clients.clients_of_table", return_value=[]):
            client.clear(params=True)
        if lost == "one shard":
            kill_shard(server)
        else:
            looked_twice(learner)
            server.close()
            serve(port=port)
        eventually(lambda: all(shard.up for shard in client.info().shards))
        client.insert({"x": [1, 2]})
        learner.sample()
        looked_twice(learner)
        assert client.fetch_params() is None

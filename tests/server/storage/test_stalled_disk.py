"""A disk that does not respond delays only what needs it, and the service names it."""

import contextlib
import json
import os
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from stored_shard import SCHEMA, columns_of, insert_request
from support import contents, eventually, kill_shard, run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file leases")


@pytest.fixture(autouse=True)
def short_patience(tmp_path, monkeypatch):
    """Each shard runs this as it starts."""
    (tmp_path / "sitecustomize.py").write_text(
        "from apex_replay_server.rpc import main, runner\n"
        "runner.STALL_S[runner.Lane.LOG] = main._GIVE_UP_SAVING_S = 0.3\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@contextlib.contextmanager
def stalled(data_dir):
    """Holds a read lease on shard 0's log, so the kernel blocks whoever opens it to write."""
    import fcntl

    def take_lease():
        with contextlib.suppress(BlockingIOError):  # the shard has it open just now
            return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0

    with max(data_dir.glob("shard-0-*/table-replay/log-*")).open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which, unlike SIGIO, is ignored
        eventually(take_lease)
        yield


@contextlib.contextmanager
def stub_of(address):
    with grpc.insecure_channel(address) as channel:
        stub = ReplayStub(channel)
        stub.Register(pb.RegisterRequest(schema=SCHEMA.proto))
        yield stub


def send(stub, ids, writer_id):
    (response,) = stub.Insert(iter([insert_request(ids, ids, writer_id, 1)]), timeout=30)
    return response


def store(stub, ids, writer_id):
    eventually(lambda: send(stub, ids, writer_id).first_key)


@pytest.mark.slow
def test_draws_go_on_and_the_insert_that_stalled_is_stored_once(serve, tmp_path):
    server = serve(shards=2, data_dir=tmp_path / "data", http_port=0, trim_every=1, capacity=8)
    with stub_of(server.address) as stub, ar.Client(server.address, timeout=20) as client:
        store(stub, [1, 2, 3, 4, 5], writer_id=1)
        with stalled(tmp_path / "data"):
            assert send(stub, [6, 7], writer_id=2).busy
            assert send(stub, [6, 7], writer_id=2).busy  # never `unwritten`: it may yet be stored
            assert "does not respond" in send(stub, [8, 9], writer_id=3).unwritten
            assert send(stub, [1, 2, 3, 4, 5], writer_id=1).first_key
            for _ in range(3):  # the first one also trims
                batch = client.sample(64)
                assert set(batch.id) <= {1, 2, 3, 4, 5}
                assert client.update(batch, np.ones(64))
            with pytest.raises(grpc.RpcError, match="does not respond"):
                stub.Clear(pb.ClearRequest())
            problems = [shard.disk_problem for shard in client.info().shards]
            assert f"the disk of {tmp_path}/data/shard-0-of-2" in problems[0]
            assert not problems[1]
            server._site.refresh()
            with urllib.request.urlopen(f"{server.http_url}/page/state") as page:
                assert "Shard 0 cannot write to disk" in json.dumps(json.load(page))
            client.insert(columns_of(np.arange(10, 14)))  # which all go to the other shard
        eventually(lambda: not client.info().shards[0].disk_problem)
        store(stub, [6, 7], writer_id=2)
        stub.Trim(pb.TrimRequest(shard_sizes=[7, 4]))
        kill_shard(server)
        eventually(lambda: all(shard.up for shard in client.info().shards))
        assert client.info().shards[0].inserted == 7
    assert sorted(contents(server.address).data["id"]) == [4, 5, 6, 7, 10, 11, 12, 13]


def test_an_insert_with_no_writer_id_waits_for_its_write(serve, tmp_path):
    address = serve(data_dir=tmp_path / "data").address
    with stub_of(address) as stub, ThreadPoolExecutor(1) as pool:
        with stalled(tmp_path / "data"):
            answer = pool.submit(send, stub, [1, 2], writer_id=0)
            eventually(lambda: stub.Describe(pb.DescribeRequest()).stats.disk_problem)
            assert send(stub, [3, 4], writer_id=0).unwritten
            assert not answer.done()
        assert answer.result().first_key
    assert contents(address).data["id"].tolist() == [1, 2]


def test_a_queue_hands_out_nothing_that_it_could_not_log_and_loses_nothing(serve, tmp_path):
    address = serve(data_dir=tmp_path / "data", sampler="fifo").address
    with (
        stub_of(address) as stub,
        ar.Client(address, timeout=20) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        store(stub, [1, 2, 3], writer_id=1)
        with stalled(tmp_path / "data"):
            request = pb.SampleRequest(counts=[2], reader=pb.Reader(id=7))
            first = pool.submit(lambda: list(stub.Sample(request)))
            eventually(lambda: client.info().shards[0].disk_problem)
            for reader in (pb.Reader(id=8), None):
                with pytest.raises(grpc.RpcError, match="does not respond"):
                    list(stub.Sample(pb.SampleRequest(counts=[1], reader=reader)))
            assert not first.done()
        assert first.result()[0].drawn  # however long its write took
        eventually(lambda: not client.info().shards[0].disk_problem)
        list(stub.Sample(pb.SampleRequest(reader=pb.Reader(id=7))))
        assert client.sample(3).id.tolist() == [1, 2, 3]


@pytest.mark.slow
def test_status_names_the_disk_and_a_stop_does_not_hang_on_it(serve, tmp_path):
    server = serve(data_dir=tmp_path / "data")
    with stub_of(server.address) as stub, stalled(tmp_path / "data"):
        assert send(stub, [1, 2], writer_id=1).busy
        assert "cannot write to disk" in run_command("status", server.address).stdout
        with pytest.raises(ar.Unavailable, match="the last save failed"):
            server.close()

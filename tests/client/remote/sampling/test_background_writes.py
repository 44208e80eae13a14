"""A Learner's writes on their way to a service: their route, their memory, and failures."""

import contextlib
import os
import signal
import sys

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote.grpc_transport import GrpcTransport
from apex_replay._remote.sampling import update_queue
from apex_replay._sampling.writes import Write
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1 import replay_pb2_grpc
from support import contents, eventually, kill_shard, shard_of, shard_pids

pytestmark = pytest.mark.slow
WIDTH = 1 << 18  # a row takes 1 MiB


@contextlib.contextmanager
def frozen(server, shard=0):
    os.kill(pid := shard_pids(server)[shard], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def requests(monkeypatch):
    sent = []
    write = GrpcTransport.write

    def noting(transport, request, *rest):
        sent.append(request)
        return write(transport, request, *rest)

    monkeypatch.setattr(GrpcTransport, "write", noting)
    return sent


def fill(address, count=2, width=WIDTH):
    with ar.Client(address) as client:
        one = {"x": np.zeros((1, width), np.float32)}
        return np.concatenate([client.insert(one) for _ in range(count)])


def stored(address, keys):
    with ar.Client(address) as client:
        x = client.get(keys)["x"]
    assert (x == x[:, :1]).all()
    return x[:, 0].tolist()


def rows_of(*values, width=WIDTH):
    return {"x": np.float32(values)[:, None].repeat(width, axis=1)}


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_large_write_goes_in_parts_by_either_route(serve, requests, shared_memory):
    address = serve(writable=["x"]).address
    keys = fill(address, count := limits.WRITE_SHARE_BYTES // (4 * WIDTH) + 2)
    with ar.Learner(address, shared_memory=shared_memory) as learner:
        learner.write(keys, rows_of(*range(count)))
    assert stored(address, keys) == list(range(count))
    is_shared = shared_memory and sys.platform == "linux"
    assert [bool(request.share_id) for request in requests] == [is_shared] * 2


def test_only_arrays_that_the_caller_keeps_are_copied(serve, monkeypatch):
    address = serve(writable=["x"]).address
    keys = fill(address, width=2)
    borrowed = []
    copied = Write.copied
    monkeypatch.setattr(
        Write,
        "copied",
        lambda write, *rest: borrowed.append(write.borrowed) or copied(write, *rest),
    )
    with ar.Learner(address) as learner:
        learner.write(keys, {"x": np.ones((2, 2), np.float32)})
        values = {"x": np.ones((2, 2), np.float32)}
        learner.write(keys, values)
        values["x"][:] = 9
    assert borrowed == [set(), {0}]
    assert stored(address, keys) == [1, 1]


def test_a_write_waits_for_room_while_the_service_is_frozen_and_none_is_lost(serve, monkeypatch):
    monkeypatch.setattr(update_queue, "WRITE_BYTES", 3 << 20)
    server = serve(writable=["x"])
    keys = fill(server.address, 4)
    with ar.Learner(server.address, timeout=20) as learner:
        learner.write(keys[:1], rows_of(9))
        learner.flush()
        with frozen(server), monkeypatch.context() as patch:
            patch.setattr(learner._guard, "timeout_s", 0.3)
            for row in range(3):
                learner.write(keys[row : row + 1], rows_of(row + 1))
            with pytest.raises((ar.ReplayTimeout, ar.Unavailable), match="waiting"):
                learner.write(keys[3:], rows_of(4))
    assert stored(server.address, keys) == [1, 2, 3, 0]


def test_writes_and_updates_outlast_a_restart_in_their_order(serve, tmp_path):
    server = serve(shards=2, writable=["x"], data_dir=tmp_path, alpha=1, epsilon=0)
    keys = fill(server.address)
    assert set(shard_of(keys)) == {0, 1}
    with ar.Learner(server.address) as learner, ar.Client(server.address) as client:
        client.write(keys, rows_of(9, 9))
        learner.write(keys, rows_of(9, 9))
        learner.flush()
        os.kill(shard_pids(server)[1], signal.SIGSTOP)
        for number in range(1, 5):
            learner.update(keys, [number, number])
            learner.write(keys, rows_of(number, -number))
        kill_shard(server, 1)
        learner.flush()
        assert stored(server.address, keys) == [4, -4]
        assert contents(server.address).priorities.tolist() == [4, 4]
        assert client.write(keys, rows_of(5, 6)) == 2
    assert stored(server.address, keys) == [5, 6]


def test_a_shard_that_stays_away_loses_its_oldest_writes_and_holds_up_no_other(peers, monkeypatch):
    monkeypatch.setattr(update_queue, "WRITE_BYTES", 3 << 20)
    addresses, start = peers
    servers = [start(index, writable=["x"]) for index in range(3)]
    keys = np.sort(fill(addresses[0], 3))
    keys = keys[shard_of(keys).argsort()]
    with ar.Learner(addresses[0], timeout=20) as learner:
        learner.write(keys, rows_of(0, 0, 0))
        learner.flush()
        servers[2].close()
        for number in range(1, 9):
            learner.write(keys, rows_of(number, number, number))
        eventually(lambda: stored(addresses[0], keys[:2]) == [8, 8])
        assert eventually(lambda: learner.dropped_updates >= 5)
        monkeypatch.setattr(learner._guard, "timeout_s", 0.3)
        with pytest.raises(ar.Unavailable, match="8 updates and writes were dropped"):
            learner.flush()


@pytest.mark.parametrize("next_call", ["flush", "close"])
def test_a_write_that_a_shard_refuses_is_raised_and_spares_the_updates(serve, next_call):
    address = serve(writable=["x"], alpha=1, epsilon=0).address
    with ar.Learner(address) as learner, ar.Client(address) as client:
        learner.write(fill(address, width=2), rows_of(1, 1, width=2))
        learner.flush()
        client.clear()
        keys = fill(address, width=3)
        learner.update(keys, [5, 6])
        learner.write(keys, rows_of(1, 1, width=2))
        with pytest.raises(ar.InvalidInput, match="another schema"):
            getattr(learner, next_call)()
        writer = learner if next_call == "flush" else client
        writer.write(keys[:1], rows_of(7, width=3))
    assert stored(address, keys) == [7, 0]
    assert contents(address).priorities.tolist() == [5, 6]


def test_a_shard_refuses_a_late_or_malformed_write_whole(serve):
    address = serve(writable=["x"]).address
    keys = fill(address, width=1)
    with grpc.insecure_channel(address) as channel:
        stub = replay_pb2_grpc.ReplayStub(channel)
        sound = {
            "keys": keys.tobytes(),
            "fields": [0],
            "values": np.float32([1, 2]).tobytes(),
            "schema_id": stub.Describe(pb.DescribeRequest()).stats.schema_id,
            "reader": pb.Reader(id=1, sequence=2),
        }
        assert stub.Write(pb.WriteRequest(**sound)).live == 2
        nan = pb.Updates(keys=keys.tobytes(), td_errors=np.full(2, np.nan).tobytes())
        for change, message in [
            ({"reader": pb.Reader(id=1, sequence=1)}, "a later request"),
            ({"values": bytes(7)}, "1 bytes short of x"),
            ({"values": bytes(9)}, "1 bytes more"),
            ({"fields": [0, 0]}, "must rise"),
            ({"fields": [1]}, "has field 1"),
            ({"keys": (keys + np.arange(2)).tobytes()}, "belongs to shard 1"),
            ({"updates": nan}, "td_errors"),
            ({"share_id": 5}, "has gone"),
        ]:
            with pytest.raises(grpc.RpcError, match=message):
                stub.Write(pb.WriteRequest(**sound | {"values": bytes(8)} | change))
    assert stored(address, keys) == [1, 2]

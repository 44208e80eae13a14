"""Large inserts by way of shared memory: the same items, and gRPC wherever that cannot be had."""

import contextlib
import sys

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._remote import shared_buffer
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from support import assert_same, contents, eventually, kill_shard, unchanging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux only")


@pytest.fixture
def routes(monkeypatch):
    """For each request, whether its blocks went through a shared buffer."""
    found, put = [], shared_buffer.InsertBuffer.put

    def noting(buffer, blocks):
        fields = put(buffer, blocks)
        found.append(fields is not None)
        return fields

    monkeypatch.setattr(shared_buffer.InsertBuffer, "put", noting)
    return found


def noise(seed, count=300):
    return {"obs": np.random.default_rng(seed).integers(256, size=(count, 4000), dtype=np.uint8)}


def joined(parts):
    return {"obs": np.concatenate([part["obs"] for part in parts])}


def test_only_large_inserts_ask_for_a_buffer(client, address, routes):
    parts = [noise(0, 2), noise(1), noise(2, 3000), noise(3)]
    for part in parts:
        client.insert(part)
    assert routes[0] is False
    assert all(routes[2:])
    assert_same(contents(address).data, joined(parts))


def test_a_buffer_that_cannot_be_opened_is_done_without(client, address, routes, monkeypatch):
    monkeypatch.setattr(shared_buffer, "open_file", lambda *_: None)
    client.insert(noise(0))
    assert not any(routes)
    assert_same(contents(address).data, noise(0))


def test_writers_beyond_the_limit_use_grpc_until_others_have_closed(serve, routes):
    address = serve().address
    with contextlib.ExitStack() as stack:
        for seed in range(limits.INSERT_SHARES + 1):
            stack.enter_context(ar.Client(address)).insert(noise(seed, 150))
            assert routes[-1] == (seed < limits.INSERT_SHARES)

    def is_shared():
        with ar.Client(address) as client:
            client.insert(noise(0, 150))
        return routes[-1]

    eventually(is_shared)


@pytest.mark.slow
def test_shared_inserts_outlast_a_kill_and_go_on_after_it(serve, tmp_path, routes):
    server = serve(data_dir=tmp_path)
    with ar.Client(server.address) as client:
        client.insert(noise(0))
        kill_shard(server)
        client.insert(noise(1))
    assert routes[-1]
    assert_same(contents(server.address).data, joined([noise(0), noise(1)]))


@pytest.mark.parametrize(
    ("is_known", "offsets", "code"),
    [
        (False, [(64, 72, 72)], grpc.StatusCode.UNAVAILABLE),
        (True, [(64, 60, 72)], grpc.StatusCode.INVALID_ARGUMENT),
        (True, [(64, 72, 2**40)], grpc.StatusCode.INVALID_ARGUMENT),
        (True, [(64, 72, 72)] * 2, grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_blocks_that_are_not_in_a_buffer_are_refused(client, address, is_known, offsets, code):
    client.insert({"id": [1]})
    before = unchanging(client.info())
    with grpc.insecure_channel(address) as channel:
        stub = ReplayStub(channel)
        offer = next(share := stub.Share(pb.ShareRequest(for_inserts=True)))
        request = pb.InsertRequest(
            share_id=offer.id + (not is_known), schema_id=client._backend.cluster.schema.id
        )
        for records_at, pool_at, end in offsets:
            request.shared.add(
                block=pb.Block(count=1), records_at=records_at, pool_at=pool_at, end=end
            )
        with pytest.raises(grpc.RpcError) as caught:
            next(stub.Insert(iter([request])))
        share.cancel()
    assert caught.value.code() == code
    assert unchanging(client.info()) == before

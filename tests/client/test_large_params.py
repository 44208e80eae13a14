"""Params that are large enough for shared memory: on their way through it, and round it."""

import asyncio
import mmap
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay._remote import params_calls
from apex_replay._remote.shared_buffer import open_file
from apex_replay_core import limits
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1 import replay_pb2_grpc
from apex_replay_server import Local, Server
from apex_replay_server.rpc import params_calls as shards_calls
from apex_replay_server.storage.params import ParamsStore, StoredParams
from support import assert_same, eventually, shard_pids

pytestmark = pytest.mark.slow
SIZE = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="NOT TESTED: this needs Linux")


@pytest.fixture(scope="module")
def server():
    """Params outlast a clear, so these tests have a service of their own."""
    with Server(port=0) as server:
        yield server


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield replay_pb2_grpc.ReplayStub(channel)


def weights(seed):
    """Its arrays end within chunks, and lie at odd offsets."""
    rng = np.random.default_rng(seed)
    large = rng.integers(256, size=3 * SIZE, dtype=np.uint8).view(np.float32).reshape(-1, 4)
    return {"odd": rng.random(3) < 0.5, "large": large.T, "none": np.zeros(0), "last": np.ones(())}


def out_of_reach():
    return mock.patch.object(params_calls, "open_file", return_value=None)


def open_files(server):
    folder = f"/proc/{shard_pids(server)[0]}/fd"
    try:
        paths = [f"{folder}/{name}" for name in os.listdir(folder)]
        return len({os.stat(path).st_ino for path in paths if "memfd" in os.readlink(path)})
    except FileNotFoundError:
        return None


class Upload:
    """A PublishSharedParams of SIZE bytes, after its first response."""

    def __init__(self, stub):
        self.requests = queue.SimpleQueue()
        self.requests.put(pb.PublishParamsRequest(nest=pb.Node(dtype="uint8", shape=[SIZE])))
        self.call = stub.PublishSharedParams(iter(self.requests.get, None), 30)
        self.offer = next(self.call).shared

    def end(self, **last):
        self.requests.put(pb.PublishParamsRequest(**last))
        self.requests.put(None)
        return list(self.call)[-1].version


@on_linux
def test_on_one_machine_no_bytes_go_by_grpc(server):
    with (
        ar.Client(server.address) as client,
        mock.patch.object(params_calls, "ChunkReader", side_effect=AssertionError),
    ):
        version = client.publish(weights(0), step=7)
        params = client.fetch_params()
        assert (params.version, params.step) == (version, 7)
        assert_same(params.data, weights(0))
        params.data["large"][:] = 0
        assert_same(client.fetch_params().data, weights(0))


@on_linux
def test_a_client_on_another_machine_uses_grpc_and_asks_for_memory_once(server):
    large = weights(1)
    with ar.Client(server.address) as near, ar.Client(server.address) as far:
        with out_of_reach():
            far.publish(large)
        assert_same(near.fetch_params().data, large)
        near.publish(weights(2))
        with out_of_reach() as opened:
            for _ in range(2):
                assert_same(far.fetch_params().data, weights(2))
        assert opened.call_count == 1


@pytest.mark.parametrize("kind", [ar.Client, ar.Learner])
@pytest.mark.parametrize("is_local", [False, True])
def test_weights_may_change_once_publish_has_returned(server, is_local, kind):
    given = np.ones(SIZE, np.uint8)
    with Local() as local, kind(local if is_local else server.address) as publisher:
        publisher.publish(given)
        given[:] = 2
        publisher.close()
        with ar.Client(local if is_local else server.address) as client:
            assert (client.fetch_params().data == 1).all()


@on_linux
def test_a_fetch_keeps_its_version_while_others_replace_it_and_those_are_freed(server):
    read_into = params_calls._read_into
    with ar.Client(server.address) as client, ar.Client(server.address) as publisher:
        publisher.publish(weights(3))

        def publish_and_read(file, space):
            publisher.publish(weights(4))
            read_into(file, space)

        with mock.patch.object(params_calls, "_read_into", publish_and_read):
            assert_same(client.fetch_params().data, weights(3))
        eventually(lambda: open_files(server) == 1)
        client.clear(params=True)
        eventually(lambda: open_files(server) == 0)


@on_linux
def test_published_memory_cannot_be_changed(server, stub):
    upload = Upload(stub)
    with open_file(upload.offer, for_writing=True) as file:
        with pytest.raises(PermissionError):
            file.truncate(0)
        file.write(b"\1" * SIZE)
        version = upload.end(is_written=True)
        with pytest.raises(PermissionError):
            os.pwrite(file.fileno(), b"\2", limits.SHARE_HEADER_BYTES)
    responses = list(stub.FetchParams(pb.FetchParamsRequest()))
    assert (responses[0].version, responses[0].chunk) == (version, b"\1" * SIZE)


@on_linux
def test_an_upload_that_fails_changes_nothing_and_is_freed(server, stub):
    with ar.Client(server.address) as client:
        version = client.publish([1.5])
        for last, problem in [({}, "hold 0 bytes"), ({"chunk": bytes(SIZE + 1)}, "hold 1048577")]:
            with pytest.raises(grpc.RpcError, match=problem):
                Upload(stub).end(**last)
        upload = Upload(stub)
        with open_file(upload.offer, for_writing=True) as file, mmap.mmap(file.fileno(), 0):
            with pytest.raises(grpc.RpcError, match="is mapped"):
                upload.end(is_written=True)
        upload = Upload(stub)
        upload.call.cancel()
        upload.requests.put(None)
        eventually(lambda: open_files(server) == 0)
        assert client.fetch_params().version == version


def test_a_publish_waits_for_the_save_of_replaced_params_but_not_for_ever(monkeypatch):
    store = ParamsStore()
    store.replace(StoredParams(1, pb.Node(), memoryview(b"ab")))
    responses = store.for_saving().responses()
    assert not store.is_saving_earlier
    store.replace(StoredParams(2, pb.Node(), memoryview(b"cd")))
    monkeypatch.setattr(shards_calls, "_SAVE_WAIT_S", 0)
    asyncio.run(shards_calls._wait_for_save(store))
    assert store.is_saving_earlier
    monkeypatch.setattr(shards_calls, "_SAVE_WAIT_S", None)

    async def save_meanwhile():
        waiting = asyncio.create_task(shards_calls._wait_for_save(store))
        await asyncio.sleep(0)
        assert not waiting.done()
        assert [each.chunk for each in responses] == [b"ab"]
        await waiting

    asyncio.run(save_meanwhile())


@on_linux
def test_a_stored_shard_holds_two_versions_and_each_fetch_is_of_one(serve, tmp_path):
    size = 48 * SIZE
    server = serve(data_dir=tmp_path)
    shard = psutil.Process(shard_pids(server)[0])
    with ar.Client(server.address) as client, ThreadPoolExecutor() as pool:
        client.publish([1.5])
        before = shard.memory_info().rss

        def publish():
            for step in range(12):
                client.publish(np.full(size, step, np.uint8), step)

        publishing = pool.submit(publish)
        while not publishing.done():
            if (params := client.fetch_params()).step is not None:
                assert params.data.min() == params.data.max() == params.step
        publishing.result()
        eventually(lambda: size <= shard.memory_info().rss - before < 1.5 * size)
    server.close()
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        assert_same(client.fetch_params().data, np.full(size, 11, np.uint8))

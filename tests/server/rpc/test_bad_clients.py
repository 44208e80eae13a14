"""Clients that stop reading, come in crowds, or ask for too much."""

import contextlib
import os
import queue
import struct
import threading
import time

import grpc
import lz4.block
import numpy as np
import psutil
import pytest

import apex_replay as ar
from apex_replay._values.nests import flatten_rows
from apex_replay_core import limits
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from support import COMMAND, contents, eventually, running, shard_pids, unchanging

ITEM_BYTES = 10_000


def noise(count, seed=0):
    return {"obs": np.random.default_rng(seed).integers(0, 256, (count, ITEM_BYTES), np.uint8)}


@contextlib.contextmanager
def connected(address):
    """A connection of its own. It sends no pings, which a shard under a flood may answer late."""
    options = [
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.http2.bdp_probe", 0),
    ]
    with grpc.insecure_channel(address, options) as channel:
        yield ReplayStub(channel)


def register(stub, data):
    schema = Schema(flatten_rows(data, (), None)[0])
    stub.Register(pb.RegisterRequest(schema=schema.proto))
    return schema


@pytest.mark.slow
def test_readers_that_stop_reading_hold_nothing_for_long(serve, capfd):
    server = serve(capacity=4000, hard_capacity=4000)
    shard, data = psutil.Process(shard_pids(server)[0]), noise(4000)
    with ar.Client(server.address) as client, connected(server.address) as stub:
        client.insert(data)
        client.insert(data)
        before, stalled = shard.memory_info().rss, []
        for _ in range(8):  # each of these was drawn from 40 MB that are then replaced
            stalled.append(stub.Sample(pb.SampleRequest(counts=[3000])))
            for reader in stalled:  # so that none counts as stalled before the last round
                next(reader)
            client.insert(data)
            assert len(client.sample(64)) == 64
        assert shard.memory_info().rss > before + 200e6
        eventually(lambda: shard.memory_info().rss < before + 100e6, timeout_s=40)
        with pytest.raises(grpc.RpcError) as caught:
            list(stalled[0])
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert "stopped reading" in caught.value.details()
    server.close()
    log = capfd.readouterr().err
    assert "Traceback" not in log, log


@contextlib.contextmanager
def flooding(writers):
    """Each (stub, request) is sent again as soon as it is answered. Gives the outcomes so far."""
    outcomes, is_over = [], threading.Event()

    def flood(stub, request):
        asked = queue.SimpleQueue()
        asked.put(request)
        for response in stub.Insert(iter(asked.get, None)):
            outcomes.append(response.WhichOneof("outcome"))
            asked.put(None if is_over.is_set() else request)

    threads = [threading.Thread(target=flood, args=writer) for writer in writers]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


@pytest.mark.slow
def test_a_flood_is_put_off_and_a_learner_goes_on(serve):
    """Each writer is one of 100 with 2 MB always in flight."""
    server, data = serve(capacity=2000, hard_capacity=2000), noise(200)
    with contextlib.ExitStack() as stack:
        stubs = [stack.enter_context(connected(server.address)) for _ in range(4)]
        block = pb.Block(records=data["obs"].tobytes(), count=200)
        request = pb.InsertRequest(schema_id=register(stubs[0], data).id, blocks=[block])
        seen = stack.enter_context(flooding((stubs[i % 4], request) for i in range(100)))
        with ar.Learner(server.address, batch_size=32, prefetch=0) as learner:
            for _ in range(20):
                learner.sample()
    assert set(seen) <= {"first_key", "busy"}
    with ar.Client(server.address) as client:
        assert client.info().inserted == 200 * seen.count("first_key")


@pytest.mark.slow
def test_writers_that_are_put_off_lose_and_repeat_nothing(serve):
    # Requests that wait for room in a queue are a crowd too, and one that comes for certain.
    address, data = serve(sampler="fifo", capacity=200).address, noise(200)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(ar.Client(address))
        stub = stack.enter_context(connected(address))
        client.insert(data)
        block = pb.Block(records=data["obs"].tobytes() * 20, count=4000)
        schema_id = register(stub, data).id
        crowd = [
            (stub, pb.InsertRequest(writer_id=n, schema_id=schema_id, blocks=[block]))
            for n in (1, 2, 3)
        ]
        late = threading.Thread(
            target=stack.enter_context(ar.Client(address)).insert, args=[noise(9, 1)]
        )
        with flooding(crowd) as seen:
            eventually(lambda: "busy" in seen, timeout_s=60)
            late.start()
            seen.clear()
            eventually(lambda: {"full", "busy"} <= set(seen), timeout_s=60)
        assert set(seen) == {"full", "busy"}
        client.sample(200)
        late.join()
    assert (contents(address).data["obs"] == noise(9, 1)["obs"]).all()


@pytest.mark.slow
def test_connections_beyond_the_limit_are_turned_away_and_the_rest_served():
    script = 'ulimit -n 150 && exec "$@"'  # which leaves 75 for connections
    with running(["sh", "-c", script, "sh", *COMMAND, "serve", "--port", 0]) as process:
        address, answered = process.stdout.readline().split()[-1], 0
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(ar.Client(address))
            client.insert({"id": [1]})
            for _ in range(100):
                with contextlib.suppress(grpc.RpcError):
                    stack.enter_context(connected(address)).Describe(pb.DescribeRequest(), 60)
                    answered += 1
            assert answered == 74
            assert client.sample(1).id == [1]
        with ar.Client(address) as client:
            assert client.info().size == 1


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [False, True])
def test_a_shard_warns_once_that_it_is_at_its_limit_of_connections(has_tls, pems, tmp_path):
    hurry = "from apex_replay_server.rpc import connection_limit as it\n"
    hurry += "it._CHECK_INTERVAL_S = 0.01"
    (tmp_path / "sitecustomize.py").write_text(hurry)  # which the shard runs as it starts
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    cert, key, log = pems["server"]["cert"], pems["server"]["key"], tmp_path / "log"
    flags = ["--tls-cert", cert, "--tls-key", key] if has_tls else []
    script = f'ulimit -n 60 && exec "$@" 2> {log}'  # which leaves 30 for connections
    command = ["sh", "-c", script, "sh", *COMMAND, "serve", "--port", 0, *flags]
    with running(command, env=os.environ | {"PYTHONPATH": path}) as process:
        address = process.stdout.readline().split()[-1]
        with contextlib.ExitStack() as stack:
            for _ in range(30):
                assert "connections" not in log.read_text()
                client = stack.enter_context(ar.Client(address, tls=cert if has_tls else None))
                client.info()
            eventually(lambda: "connections" in log.read_text(), timeout_s=60)
            for _ in range(200):  # time for many more checks
                client.info()
    (line,) = (line for line in log.read_text().splitlines() if "connections" in line)
    assert f"WARNING the shard on {address} is at its limit of 30 connections" in line
    assert "(ulimit -Hn) of 4224, it would take 4,096" in line


@pytest.mark.slow
def test_an_idle_client_keeps_its_connection_through_many_pings(serve):
    address = serve().address
    port = int(address.rpartition(":")[2])

    def connections():
        sockets = psutil.Process().net_connections("tcp")
        return {each.laddr for each in sockets if each.raddr[1:] == (port,)}

    with ar.Client(address) as client:
        client.info()
        first = connections()
        time.sleep(8)  # it is the idle time that is tested; grpcio 1.78 disconnects within 5 s
        assert connections() == first
    assert len(first) == 1


def test_calls_beyond_a_connections_limit_wait_for_one_to_end(address):
    with connected(address) as stub, connected(address) as other:
        stub.Describe(pb.DescribeRequest())
        hold = pb.FetchParamsRequest(newer_than=2**62, wait_s=60)
        held = [stub.FetchParams(hold) for _ in range(63)]
        assert stub.Describe(pb.DescribeRequest(), 10).shard_count == 1
        held.append(stub.FetchParams(hold))
        waiting = stub.Describe.future(pb.DescribeRequest(), 20)
        assert other.Describe(pb.DescribeRequest(), 10).shard_count == 1
        with pytest.raises(grpc.FutureTimeoutError):
            waiting.result(0.25)
        held.pop().cancel()
        assert waiting.result().shard_count == 1


def test_a_third_snapshot_is_refused_until_one_has_ended(address, client):
    client.insert(noise(2000))  # more than a connection holds unread
    with connected(address) as stub:
        under_way = [stub.Snapshot(pb.SnapshotRequest()) for _ in range(2)]
        for snapshot in under_way:
            next(snapshot)
        with pytest.raises(grpc.RpcError, match="2 snapshots are under way") as caught:
            next(stub.Snapshot(pb.SnapshotRequest()))
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        list(under_way[0])
        assert (
            sum(part.ByteSize() for part in stub.Snapshot(pb.SnapshotRequest())) > 2000 * ITEM_BYTES
        )


@pytest.mark.slow
def test_params_that_stall_halfway_are_given_up(serve, tmp_path, monkeypatch):
    hurry = "from apex_replay_core import limits; limits.PARAMS_WAIT_S = 0.3"
    (tmp_path / "sitecustomize.py").write_text(hurry)  # which the shard runs as it starts
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def params(size_bytes):
        nest = pb.Node(kind=pb.Node.ARRAY, dtype="uint8", shape=[size_bytes])
        return pb.PublishParamsRequest(nest=nest, chunk=b"ab")

    def dripping():
        yield params(1000)
        for _ in range(998):
            time.sleep(0.05)
            yield pb.PublishParamsRequest(chunk=b"c")

    def is_published():
        """On a busy machine, even whole params can be later than this shard allows."""
        call = stub.PublishParams.future(iter([params(2)]))
        return "stopped sending" not in (call.details() or "") and call.result().version

    requests = queue.SimpleQueue()
    requests.put(params(limits.PARAMS_BYTES))  # all the room that there is for arriving params
    with connected(serve().address) as stub:
        with pytest.raises(grpc.RpcError, match="stopped sending halfway") as caught:
            stub.PublishParams(iter(requests.get, None), 10)
        requests.put(None)
        with pytest.raises(grpc.RpcError, match="stopped sending halfway"):
            stub.PublishParams(dripping(), 10)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert not list(stub.FetchParams(pb.FetchParamsRequest()))
        eventually(is_published)


@pytest.mark.slow
def test_a_small_block_that_decodes_to_a_huge_one_is_refused(address, client):
    size = 16 << 20
    body = lz4.block.compress(bytes(size), store_size=False)
    frame = struct.pack("<III", 1 << 29 | len(body), size, 0) + body
    split, many = pb.Split(rows=1, outer=1, parts=1), limits.DECODED_BYTES // size + 1
    with connected(address) as stub:
        schema = register(stub, {"obs": np.zeros((1, size), np.uint8)})
        before = unchanging(client.info())
        for blocks, rule in (
            ([pb.Block(pool=frame, records=bytes(4 * many), count=many, splits=[split])], "fewer"),
            (
                [pb.Block(pool=frame, records=bytes(4), count=1, splits=[split])] * many,
                "key frames",
            ),
        ):
            (response,) = stub.Insert(iter([pb.InsertRequest(schema_id=schema.id, blocks=blocks)]))
            assert rule in response.refusal
    assert unchanging(client.info()) == before


def test_the_first_insert_warns_of_a_capacity_that_cannot_fit(serve, capfd):
    address = serve(
        max_bytes="100M", tables={"fits": {"capacity": "9k"}, "over": {"capacity": "11k"}}
    ).address
    with ar.Client(address, table="fits") as client:
        client.insert(noise(5))
    assert "will not fit" not in capfd.readouterr().err
    with ar.Client(address, table="over") as client:
        client.insert(noise(5))
    assert "max_bytes has room for about 9,9" in capfd.readouterr().err

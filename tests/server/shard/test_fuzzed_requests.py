"""Every call of a real service, given requests with odd values and damaged bytes.

Each gets an answer or a refusal, never a crash or a hang, and a refusal changes nothing.
FUZZ_ROUNDS sets how many times ten are sent.
"""

import collections
import os

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto import names
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.net import framing, grpc_options
from apex_replay_proto.v1 import replay_pb2 as pb
from fuzzing import damaged, with_odd_values
from stored_shard import SCHEMA, columns_of, insert_request
from support import run_command, shard_pids

ROUNDS = 10 * int(os.environ.get("FUZZ_ROUNDS", 50))
REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)


def as_our_clients_send(request):
    blocks = [Block.from_proto(block) for block in getattr(request, "blocks", ())]
    if blocks:
        request.ClearField("blocks")
    return framing.write(blocks, request.SerializeToString(), framing.INSERTED_BLOCKS)


def sound_requests(keys, sequence):
    updates = pb.Updates(keys=keys.tobytes(), td_errors=np.ones(len(keys)).tobytes())
    nest = pb.Node(kind=pb.Node.LIST, children=[pb.Node(dtype="int16", shape=[2, 2])])
    return {
        "Describe": pb.DescribeRequest(),
        "Register": pb.RegisterRequest(schema=SCHEMA.proto),
        "Insert": insert_request([1, 2, 3, 4], [1, 2, 3, 4], sequence + 1, sequence),
        "Sample": pb.SampleRequest(updates=updates, counts=[2, 1], reader=pb.Reader(id=1)),
        "Update": pb.UpdateRequest(updates=updates),
        "Get": pb.GetRequest(keys=keys.tobytes()),
        "Scan": pb.ScanRequest(from_key=keys[0], max_items=3),
        "Trim": pb.TrimRequest(),
        "Clear": pb.ClearRequest(),
        "PublishParams": pb.PublishParamsRequest(chunk=bytes(8), nest=nest),
        "FetchParams": pb.FetchParamsRequest(),
        "Snapshot": pb.SnapshotRequest(),
    }


@pytest.mark.slow
@pytest.mark.timeout(180 + ROUNDS)
@pytest.mark.parametrize("sampler", ["proportional", "fifo"])
def test_no_request_crashes_hangs_or_half_applies(serve, tmp_path, capfd, sampler):
    server, outcomes = (
        serve(sampler=sampler, capacity=100, data_dir=tmp_path),
        collections.Counter(),
    )
    pids, keys = shard_pids(server), None
    methods = [method.name for method in pb.DESCRIPTOR.services_by_name["Replay"].methods]
    methods.remove("Share")  # its request has no fields, and it lasts until it is cancelled
    channel = grpc.insecure_channel(server.address, grpc_options.CLIENT_OPTIONS)
    with channel, ar.Client(server.address) as client:

        def call(method, data):
            stub = channel.stream_stream(f"/{names.SERVICE}/{method}")
            return list(stub(iter([data]), timeout=30))

        def state():
            stats = pb.DescribeResponse.FromString(call("Describe", b"")[0]).stats
            for name in ("refusals", "disk_bytes", "readers_wait", "writers_wait"):
                stats.ClearField(name)
            return stats

        for seed in range(ROUNDS):
            rng, before = np.random.default_rng(seed), state()
            if seed % 50 == 0 or not before.size or before.size > 80:
                client.clear()
                keys, before = client.insert(columns_of(np.arange(20)))[-3:], state()
            method = rng.choice([*methods, *["Insert", "Sample"] * 4])
            request = sound_requests(keys, seed)[method]
            if seed % 3 or not request.ByteSize():
                request = with_odd_values(rng, request)
                if 0 < getattr(request, "wait_s", 0) <= 60:
                    request.wait_s = 0.001
                data = request.SerializeToString()
            else:
                data = damaged(rng, as_our_clients_send(request))
            try:
                answers = call(method, data)
                is_refused = (
                    method == "Insert" and not pb.InsertResponse.FromString(answers[0]).first_key
                )
            except grpc.RpcError as error:
                assert error.code() in REFUSALS, (seed, method, error.details())  # noqa: PT017
                is_refused = True
            assert not is_refused or state() == before, (seed, method)
            outcomes[is_refused] += 1
    assert shard_pids(server) == pids
    assert min(outcomes[True], outcomes[False]) > ROUNDS / 10
    server.close()
    assert "Traceback" not in capfd.readouterr().err
    assert run_command("verify", tmp_path).returncode == 0

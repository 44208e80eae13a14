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
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import Write, WriteCall
from apex_replay._values.nests import flatten_rows
from apex_replay_core import names, windows
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.encoder import Encoder
from apex_replay_core.net import framing, grpc_options
from apex_replay_proto.v1 import replay_pb2 as pb
from fuzzing import damaged, variable_columns, with_odd_values
from histories import as_stored, insert_steps, make_episodes
from stored_shard import SCHEMA, columns_of, insert_request, runs_of
from support import map_nest, run_command, shard_pids

ROUNDS = 10 * int(os.environ.get("FUZZ_ROUNDS", 50))
REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
# For a request that names an unknown shared buffer, or has a sequence number that is too low.
TO_REPEAT = ("has gone; send it again", "a later request of this reader")
DESCRIBE = pb.DescribeRequest().SerializeToString()
(STEPS,) = make_episodes([20], "picture goals")
WRITABLE_VALUES = ["id", "meta", "points"]
WINDOWS = [
    windows.NStep(3, 0.9),
    windows.Sequence(4, 2, whole=False),
    windows.Sequence(4, 2, whole=True),
    windows.Hindsight(0.9, "future", 0.8, "achieved_goal", "desired_goal"),
]


def as_our_clients_send(request):
    blocks = [Block.from_proto(block) for block in getattr(request, "blocks", ())]
    if blocks:
        request.ClearField("blocks")
    return framing.write(blocks, request.SerializeToString(), framing.INSERTED_BLOCKS)


def write_request(keys, schema, arrays):
    names = [field.name for field in schema.fields]
    columns = {names.index(name): array for name, array in arrays.items()}
    (part,) = Write(schema, keys, columns, frozenset()).parts()
    call = WriteCall([Updates(keys, np.ones(len(keys)))], [part])
    call.pack(values := np.empty(call.size_bytes, np.uint8))
    request = call.request("", pb.Reader())
    request.values = values.tobytes()
    return request


def sound_requests(keys, sequence):
    updates = pb.Updates(keys=keys.tobytes(), td_errors=np.ones(len(keys)).tobytes())
    nest = pb.Node(kind=pb.Node.LIST, children=[pb.Node(dtype="int16", shape=[2, 2])])
    return {
        "Describe": pb.DescribeRequest(),
        "Register": pb.RegisterRequest(schema=SCHEMA.proto),
        "Insert": insert_request([1, 2, 3, 4], [1, 2, 3, 4], sequence + 1, sequence),
        "Sample": pb.SampleRequest(updates=updates, counts=[2, 1], reader=pb.Reader(id=1)),
        "Update": pb.UpdateRequest(updates=updates),
        "Write": write_request(keys, SCHEMA, {"id": np.arange(len(keys))}),
        "Get": pb.GetRequest(keys=keys.tobytes()),
        "Scan": pb.ScanRequest(from_key=keys[0], max_items=3, max_bytes=999, fields=[0]),
        "Trim": pb.TrimRequest(),
        "Delete": pb.DeleteRequest(keys=keys[:1].tobytes()),
        "Expire": pb.ExpireRequest(field="id", integer=2),
        "Clear": pb.ClearRequest(),
        "PublishParams": pb.PublishParamsRequest(chunk=bytes(8), nest=nest),
        "FetchParams": pb.FetchParamsRequest(),
        "Snapshot": pb.SnapshotRequest(),
    }


def requests_for_steps(rng, keys, sequence, schema):
    """Those that differ for a table of steps."""
    steps = map_nest(lambda *values: np.stack(values), *map(as_stored, STEPS[:4]))
    (block,) = Encoder(schema).blocks(flatten_rows(steps, (), None)[1], 4, 4)
    runs = runs_of([(1, 2 * sequence, 0), (1, 2 * sequence + 1, 0), (2, 0, 0), (2, 1, 1)])
    found = sound_requests(keys, sequence)
    found["Register"].schema.CopyFrom(schema.proto)
    found["Insert"].schema_id = schema.id
    found["Insert"].ClearField("blocks")
    found["Insert"].blocks.append(block._replace(runs=runs).to_proto())
    found["Sample"].window.CopyFrom(windows.to_proto(WINDOWS[rng.integers(len(WINDOWS))]))
    found["Get"].window.CopyFrom(found["Sample"].window)
    found["Get"].fields.append("reward")
    rewards = steps["reward"][: len(keys)].astype(schema.nest.children_by_key()["reward"].dtype)
    found["Write"] = write_request(keys, schema, {"reward": rewards})
    return found


def requests_for_variable_fields(keys, sequence, schema):
    (block,) = Encoder(schema).blocks(flatten_rows(variable_columns(4), (), None)[1], 4, 4)
    found = sound_requests(keys, sequence)
    found["Register"].schema.CopyFrom(schema.proto)
    found["Insert"].schema_id = schema.id
    found["Insert"].ClearField("blocks")
    found["Insert"].blocks.append(block.to_proto())
    cells = flatten_rows(variable_columns(len(keys)), (), None)[1]
    arrays = {field.name: own for field, own in zip(schema.fields, cells, strict=True)}
    found["Write"] = write_request(keys, schema, {name: arrays[name] for name in WRITABLE_VALUES})
    return found


@pytest.mark.slow
@pytest.mark.timeout(180 + ROUNDS)
@pytest.mark.parametrize("kind", ["table", "queue", "steps", "variable"])
def test_no_request_crashes_hangs_or_half_applies(serve, tmp_path, capfd, kind):
    server = serve(
        sampler="fifo" if kind == "queue" else "proportional",
        capacity=100,
        data_dir=tmp_path,
        writable={"steps": ["reward"], "variable": WRITABLE_VALUES}.get(kind, ["id"]),
    )
    outcomes = collections.Counter()
    pids, keys = shard_pids(server), None
    methods = [method.name for method in pb.DESCRIPTOR.services_by_name["Replay"].methods]
    methods.remove("Share")  # its request has no fields, and it lasts until it is cancelled
    channel = grpc.insecure_channel(server.address, grpc_options.CLIENT_OPTIONS)
    with channel, ar.Client(server.address) as client:

        def call(method, data):
            stub = channel.stream_stream(f"/{names.SERVICE}/{method}")
            return list(stub(iter([data]), timeout=30))

        def state():
            stats = pb.DescribeResponse.FromString(call("Describe", DESCRIBE)[0]).stats
            for name in ("refusals", "disk_bytes", "readers_wait", "writers_wait"):
                stats.ClearField(name)
            return stats

        for seed in range(ROUNDS):
            rng, before = np.random.default_rng(seed), state()
            if seed % 50 == 0 or not before.size or before.size > 80:
                client.clear()
                if kind == "steps":
                    keys = insert_steps(client, STEPS, 0)[-3:]
                else:
                    data = variable_columns(20) if kind == "variable" else columns_of(np.arange(20))
                    keys = client.insert(data)[-3:]
                before = state()
            method = rng.choice([*methods, *["Insert", "Sample", "Write"] * 3])
            like = {"Draw": "Sample", "PublishSharedParams": "PublishParams"}.get(method, method)
            if kind == "steps":
                request = requests_for_steps(rng, keys, seed, client._backend.cluster.schema)[like]
            elif kind == "variable":
                request = requests_for_variable_fields(keys, seed, client._backend.cluster.schema)[
                    like
                ]
            else:
                request = sound_requests(keys, seed)[like]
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
                code, details = error.code(), error.details()
                assert code in REFUSALS or any(why in details for why in TO_REPEAT), (seed, code)
                is_refused = True
            assert not is_refused or state() == before, (seed, method)
            outcomes[is_refused] += 1
            if kind == "variable":  # whatever was stored must be readable
                assert sum(map(len, client.scan())) == state().size
    assert shard_pids(server) == pids
    assert min(outcomes[True], outcomes[False]) > ROUNDS / 10
    server.close()
    assert "Traceback" not in capfd.readouterr().err
    assert run_command("verify", tmp_path).returncode == 0

"""tests/fixtures/format-1 was written by release 0.1.0, and every later release must open it.

Never write it again. It is what a kill left of a service of one shard with two tables:
"replay" was cleared once, restarted once, trimmed and updated, and has params and every kind of
frame; "queue" has items that are with a reader, given back, and not yet drawn.
"""

import shutil

import grpc
import numpy as np

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from apex_replay_server import verify
from support import ROOT, assert_same, contents

FIXTURES = ROOT / "tests/fixtures"
TABLES = {"replay": {"capacity": 20, "alpha": 1}, "queue": {"sampler": "fifo", "capacity": 20}}


def test_it_opens_whole(serve, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "data")
    assert verify(folder).damage == []
    address = serve(data_dir=folder, tables=TABLES).address
    with np.load(FIXTURES / "format-1.npz") as file:
        wanted = dict(file)
    found = contents(address)
    assert list(found.data) == sorted(found.data)
    assert_same({"key": found.keys, "priority": found.priorities, **found.data}, wanted)
    with ar.Client(address) as client:
        info = client.info()
        assert (info.size, info.inserted, info.trimmed, info.sampled) == (20, 24, 4, 5)
        assert info.mass == wanted["priority"].sum()
        assert_same(client.fetch_params().data, {"w": np.arange(6.0).reshape(2, 3)})
        assert client.insert(client.get(wanted["key"][:1]))[0] > wanted["key"].max()
    with grpc.insecure_channel(address) as channel, ar.Client(address, table="queue") as queue:
        stub = ReplayStub(channel)
        (repeat,) = stub.Insert(iter([pb.InsertRequest(table="queue", writer_id=5, sequence=1)]))
        assert repeat.first_key
        list(stub.Sample(pb.SampleRequest(table="queue", reader=pb.Reader(id=1, used=1, kept=1))))
        assert queue.sample(9).id.tolist() == list(range(1, 10))

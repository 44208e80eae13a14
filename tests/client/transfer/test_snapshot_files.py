"""A snapshot as the named files that shards send, and as records for a program on the stubs."""

import grpc
import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer.snapshot import NewDirectory
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from apex_replay_proto.v1.storage_pb2 import Record
from apex_replay_server import Local, verify


@pytest.mark.parametrize(
    "name",
    ["", "/a", "../a", "a/../../b", "a//b", "a/", "a\\..\\b", "C:a", "a\n", "a\0", "a" * 300],
)
def test_a_path_that_could_leave_the_directory_is_refused(tmp_path, name):
    with pytest.raises(ar.ReplayError, match="cannot hold"):
        NewDirectory(tmp_path / "copy").append(name, b"x")
    assert [path.name for path in tmp_path.rglob("*")] == ["copy"]


def test_one_call_cannot_add_to_the_files_of_another(tmp_path):
    new = NewDirectory(tmp_path)
    new.append("a/b", b"1")
    new.append("a/b", b"2")
    new.sync_files()
    with pytest.raises(FileExistsError):
        new.append("a/b", b"3")
    new.put_in_place()
    assert (tmp_path / "a/b").read_bytes() == b"12"


def test_an_unfinished_snapshot_is_refused_and_an_interrupted_one_is_removed(tmp_path):
    def interrupt(*_):
        with pytest.raises(ar.InvalidInput, match="never finished"):
            verify(tmp_path)
        raise KeyboardInterrupt

    with Local() as replay, ar.Client(replay) as client:
        client.insert({"id": np.arange(5)})
        with pytest.raises(KeyboardInterrupt):
            client.snapshot(tmp_path, progress=interrupt)
        assert not list(tmp_path.iterdir())
        client.snapshot(tmp_path)
    assert verify(tmp_path).items == {"replay": 5}


def test_a_program_on_the_stubs_gets_records_or_files(serve):
    address = serve().address
    with ar.Client(address) as client, grpc.insecure_channel(address) as channel:
        client.insert({"id": np.arange(5)})
        stub = ReplayStub(channel)
        (response,) = stub.Snapshot(pb.SnapshotRequest())
        head, items, _ = map(Record.FromString, response.records)
        assert (head.head.inserted, items.blocks[0].count, response.files) == (5, 5, [])
        (response,) = stub.Snapshot(pb.SnapshotRequest(directory={"id": "a", "tables": ["replay"]}))
        assert "shard-0-of-1/manifest.json" in [part.path for part in response.files]
        for wrong in ({"id": "", "tables": ["replay"]}, {"id": "a", "tables": ["other"]}):
            with pytest.raises(grpc.RpcError, match=r"directory\.(id|tables) is"):
                list(stub.Snapshot(pb.SnapshotRequest(directory=wrong)))

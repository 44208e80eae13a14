"""What written values take on the disk, and in memory while a snapshot is under way."""

import numpy as np

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import Local
from apex_replay_server.config import memory_limit
from apex_replay_server.shard import reads, writes
from apex_replay_server.shard.operation import Wait


def test_max_disk_bytes_has_room_for_the_written_values(tmp_path):
    limit = 12_000_000
    options = {"data_dir": tmp_path, "writable": ["state"], "max_disk_bytes": limit}
    rng = np.random.default_rng(0)
    for turn in range(4):  # each close saves
        with Local(**options) as replay, ar.Client(replay) as client:
            for _ in range(0 if turn else 60):
                client.insert({"state": rng.integers(256, size=(50, 4096), dtype=np.uint8)})
            keys = np.concatenate([page.key for page in client.scan()])
            client.write(keys, {"state": rng.integers(256, size=(len(keys), 4096), dtype=np.uint8)})
            assert len(keys) * 4096 > limit / 4
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1.5 * limit


def test_a_write_waits_while_a_snapshot_keeps_more_old_values_than_fit(monkeypatch):
    monkeypatch.setattr(memory_limit, "memory_limit_bytes", lambda: 80_000_000)
    with Local(writable=["state"]) as replay, ar.Client(replay) as client:
        for _ in range(40):
            client.insert({"state": np.zeros((64, 4096), np.uint8)})
        keys = np.concatenate([page.key for page in client.scan()])
        shard = replay._shard._shard
        schema_id = shard.table("replay").table.schema.id

        def waits(keys):
            request = pb.WriteRequest(keys=keys.tobytes(), fields=[0], schema_id=schema_id)
            incoming = writes.IncomingWrite(request, bytes([1]) * 4096 * len(keys))
            return any(isinstance(effect, Wait) for effect in writes.write(shard, incoming))

        assert not waits(keys)
        snapshot = reads.Snapshot(shard, pb.SnapshotRequest())
        assert not waits(keys[-10:])
        assert waits(keys)
        del snapshot
        assert not waits(keys)
        assert client.info().size > 0.9 * len(keys)

"""A snapshot does not pass for a whole one after a shard has lost its items."""

import stat
import sys

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import Local
from apex_replay_server.shard.losses import Losses
from support import kill_shard, run_command
from waiting import wait_for_all_shards

ITEMS = {"x": np.arange(30)}


@pytest.mark.slow
def test_the_first_snapshot_after_a_loss_is_refused_and_later_ones_warn(serve, tmp_path, caplog):
    server = serve(shards=2, tables={"a": {}, "b": {}})
    with ar.Client(server.address, table="b") as client:
        client.insert(ITEMS)
        kill_shard(server, 1)
        refused = run_command("snapshot", server.address, tmp_path / "copy")
        assert refused.returncode
        assert "shard 1 restarted" in refused.stderr
        assert "take the snapshot again" in refused.stderr
        assert not (tmp_path / "copy").exists()
        client.snapshot(tmp_path / "copy")
        assert "the snapshot lacks some items: shard 1" in caplog.text

        kill_shard(server, 1)
        with pytest.raises(ar.ReplayError, match="shard 1 restarted"):
            client.snapshot(tmp_path / "second")


@pytest.mark.slow
def test_a_restart_on_a_data_directory_and_a_clear_leave_nothing_to_report(serve, tmp_path, caplog):
    for name, data_dir in [("stored", tmp_path / "data"), ("cleared", None)]:
        server = serve(data_dir=data_dir)
        with ar.Client(server.address) as client:
            client.info()
            kill_shard(server)
            if not data_dir:
                client.clear()
            client.snapshot(tmp_path / name)
    assert "lacks" not in caplog.text


@pytest.mark.slow
def test_peers_know_of_one_that_was_restarted_from_outside_and_of_one_that_is_late(peers, tmp_path):
    addresses, start = peers
    servers = [start(0), start(1)]
    with ar.Client(addresses[0]) as client:
        client.insert(ITEMS)
        start(2)
        client.snapshot(tmp_path / "whole")
    servers[1].close()
    start(1)
    with ar.Client(addresses[0]) as client:
        with pytest.raises(ar.ReplayError, match=r"since shard 1 restarted [^;]*\. Keep"):
            client.snapshot(tmp_path / "copy")
        client.snapshot(tmp_path / "copy")


@pytest.mark.slow
def test_a_shard_that_restarts_before_its_turn_ends_the_snapshot(serve, tmp_path):
    server, killed = serve(shards=2), []

    def kill_once(*_):
        if not killed:
            killed.append(kill_shard(server, 1))
            with ar.Client(server.address) as other:
                wait_for_all_shards(other)

    with ar.Client(server.address) as client:
        client.insert(ITEMS)
        with pytest.raises(ar.Unavailable):
            client.snapshot(tmp_path, progress=kill_once)
    assert not list(tmp_path.glob("snapshot-*"))
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.slow
def test_only_an_import_into_the_emptied_table_settles_the_loss(serve, tmp_path, caplog):
    server = serve()
    with ar.Client(server.address) as client:
        client.insert(ITEMS)
        client.export_to(tmp_path / "items.npz")
        kill_shard(server)
        client.import_from(tmp_path / "items.npz")
        client.snapshot(tmp_path / "restored")
        assert "lacks" not in caplog.text

        kill_shard(server)
        client.insert(ITEMS)
        client.import_from(tmp_path / "items.npz")
        with pytest.raises(ar.ReplayError, match="take the snapshot again"):
            client.snapshot(tmp_path / "mixed")


def test_a_loss_is_over_once_the_table_has_filled_up_again():
    losses = Losses(is_restart=True)
    losses.note_empty_start("a")
    assert losses.of("a", pb.Stats(size=9)).HasField("started_empty_s_ago")
    assert not losses.of("a", pb.Stats(trimmed=1)).HasField("started_empty_s_ago")
    assert not losses.of("added later", pb.Stats()).HasField("started_empty_s_ago")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_new_snapshot_s_folder_is_private(tmp_path):
    with Local() as replay:
        ar.Client(replay).snapshot(tmp_path / "copy")
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o700

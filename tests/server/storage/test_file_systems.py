"""A real service on file systems that have no flock, or that cannot sync a folder."""

import os
import re
import socket
import sys

import pytest

import apex_replay as ar
from apex_replay_server import Server
from support import COMMAND, contents, kill_shard, run_command, running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows makes neither call")

FAILING_CALL = """
import errno, fcntl, os, stat

def fail(*_):
    raise OSError(errno.{code}, os.strerror(errno.{code}))

def sync_files_only(descriptor, fsync=os.fsync):
    (fail if stat.S_ISDIR(os.fstat(descriptor).st_mode) else fsync)(descriptor)

{patch}
"""
FLOCK, FOLDER_FSYNC = "fcntl.flock = fail", "os.fsync = sync_files_only"


@pytest.fixture
def make_fail(tmp_path_factory, monkeypatch):
    """Makes a system call fail with this code, in each Python process that starts from now on."""

    def install(patch, code):
        folder = tmp_path_factory.mktemp("site")
        (folder / "sitecustomize.py").write_text(FAILING_CALL.format(patch=patch, code=code))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return install


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ENOSYS", "EOPNOTSUPP"])
def test_without_flock_a_marker_keeps_a_second_service_out(make_fail, tmp_path, code):
    make_fail(FLOCK, code)
    with Server(port=0, data_dir=tmp_path) as server, ar.Client(server.address) as client:
        client.insert({"id": [1, 2]})
        with pytest.raises(ar.Unavailable, match="marked as in use"):
            Server(port=0, data_dir=tmp_path)
    with Server(port=0, data_dir=tmp_path) as server:
        assert contents(server.address).data["id"].tolist() == [1, 2]


@pytest.mark.slow
def test_the_marker_of_a_killed_service_is_named_with_the_way_out(make_fail, tmp_path):
    make_fail(FLOCK, "ENOSYS")
    marker = tmp_path / "shard-0-of-1/lock"
    with Server(port=0, data_dir=tmp_path) as server, ar.Client(server.address) as client:
        client.insert({"id": [1, 2]})
        written = marker.read_text()
    # As a job that was killed on another node leaves it.
    marker.write_text(written.replace(socket.gethostname(), "another-node"))
    with pytest.raises(ar.Unavailable, match=f"no service .* delete {re.escape(str(marker))} and"):
        Server(port=0, data_dir=tmp_path)
    marker.unlink()
    with Server(port=0, data_dir=tmp_path) as server:
        assert contents(server.address).data["id"].tolist() == [1, 2]


@pytest.mark.slow
def test_without_flock_a_killed_shard_comes_back_on_the_same_machine(make_fail, tmp_path):
    make_fail(FLOCK, "ENOSYS")
    with Server(port=0, data_dir=tmp_path) as server, ar.Client(server.address) as client:
        client.insert({"id": [1, 2]})
        kill_shard(server)
        assert contents(server.address).data["id"].tolist() == [1, 2]


def test_a_lock_service_that_is_down_is_named(make_fail, tmp_path):
    make_fail(FLOCK, "ENOLCK")
    with pytest.raises(ar.Unavailable, match=r"cannot lock .*start the lock service"):
        Server(port=0, data_dir=tmp_path)


@pytest.mark.slow
def test_a_file_system_that_cannot_sync_folders_keeps_items_and_snapshots(make_fail, tmp_path):
    make_fail(FOLDER_FSYNC, "EINVAL")
    with running([*COMMAND, "serve", "--port", 0, "--data-dir", tmp_path / "data"]) as process:
        line = process.stdout.readline()
        assert line.startswith("listening on"), process.stderr.read()
        with ar.Client(address := line.split()[-1]) as client:
            client.insert({"id": [1, 2]})
        assert run_command("snapshot", address, tmp_path / "copy").returncode == 0
        process.terminate()
        assert process.wait(60) == 0
    for options in {"data_dir": tmp_path / "data"}, {"restore": tmp_path / "copy"}:
        with Server(port=0, **options) as server:
            assert contents(server.address).data["id"].tolist() == [1, 2]


@pytest.mark.slow
def test_a_disk_error_in_syncing_a_folder_stops_the_start(make_fail, tmp_path):
    make_fail(FOLDER_FSYNC, "EIO")
    result = run_command("serve", "--port", 0, "--data-dir", tmp_path)
    assert (result.returncode, "Input/output error" in result.stderr) == (1, True)

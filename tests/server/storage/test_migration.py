"""A directory of an earlier format becomes one of format 3 once a start is accepted."""

import json
import random
import shutil

import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import directory
from simulated_disk import Disk, File
from stored_shard import StoredShard, insert_request
from support import ROOT


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in paths}


def formats_in(folder):
    return [json.loads(path.read_text())["format"] for path in folder.glob("*/manifest.json")]


@pytest.mark.parametrize(("name", "old_format"), [("format-1", 1), ("format-2", 2)])
def test_only_an_accepted_start_changes_a_directory(tmp_path, name, old_format):
    folder = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "old")
    before, items = files_in(folder), verify(folder).items
    reshard(folder, tmp_path / "new", 2)
    with pytest.raises(ar.InvalidInput, match="would drop"):
        Local(data_dir=folder, tables={"replay": {"capacity": 2}, "another": {}})
    assert files_in(folder) == before
    assert (formats_in(folder), formats_in(tmp_path / "new")) == ([old_format], [3, 3])
    Local(data_dir=folder).close()
    assert formats_in(folder) == [3]
    assert verify(folder).items == items


def test_a_crash_during_a_migration_loses_nothing_and_no_write_precedes_it():
    shard = StoredShard(disk := Disk())
    shard.insert(insert_request([1, 2, 3], [1, 2, 3]))
    shard.save()
    old = {"format": 2, "service": "a", "tables": ["replay"], "features": ["deletions"]}
    text = json.dumps(old | {"checksum": directory.json_checksum(old)})
    shard_folder = disk.root.entries["shard-0-of-1"]
    shard_folder.entries["manifest.json"] = File(text.encode())
    rng, left = random.Random(0), []
    disk.on_step = lambda _: left.extend([disk.killed(), disk.unpowered(rng)])
    StoredShard(disk)

    def format_of(disk):
        return directory.read_manifest(disk.folder().child("shard-0-of-1")).format

    assert {format_of(crashed) for crashed in left} == {2, 3}
    for crashed in left:
        again = StoredShard(crashed)
        assert again.items() == shard.items()
        again.insert(insert_request([4], [4]))
        assert all(format_of(crashed.unpowered(rng)) == 3 for _ in range(5))

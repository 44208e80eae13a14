"""Damage to a data directory is named, never served and never overwritten, and can be salvaged.

FUZZ_ROUNDS sets how many damaged directories the fuzz tests try.
"""

import io
import json
import os
import random

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Record
from apex_replay_server import Server
from apex_replay_server.shard import draws
from apex_replay_server.storage import directory, log, records
from apex_replay_server.storage.table_files import DamageReport
from apex_replay_server.storage.verifying import Census, verify_shard
from fuzzing import damaged, with_odd_values
from simulated_disk import Disk, File
from stored_shard import StoredShard, insert_request
from support import contents, run_command

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
REFUSED = "Damaged data is neither served nor changed"
SHARD, TABLE = "shard-0-of-1", "table-replay"


def filled(has_steps=False, **options):
    """A disk with every kind of file, and its items. The last insert has not been synced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "MIN_SEGMENT_BYTES", 1500)
        shard = StoredShard(disk := Disk(), **options)
        for start in range(1, 37, 4):
            ids = range(start, start + 4)
            shard.insert(insert_request(ids, ids, 7, start, has_steps and labels_of(ids)))
            if options:
                shard.draw(3, pb.Reader(id=1, used=start // 4, kept=start // 4 * 3))
        draws.set_priorities(shard.served, np.array([shard.table.first_key]), np.array([0.5]))
        shard.publish()
        shard.save()
        shard.insert(insert_request([37, 38], [37, 38], 7, 37, has_steps and labels_of([37, 38])))
    return disk, shard.items()


def labels_of(ids):
    """Episodes of 15 steps."""
    return [(each // 15, each % 15, each % 15 == 14) for each in ids]


def entries(disk, name):
    """Those of the folder that holds this file."""
    shard = disk.root.entries[SHARD].entries
    return shard if name == "manifest.json" else shard[TABLE].entries


def everything(node):
    if isinstance(node, File):
        return node.data
    return {name: everything(child) for name, child in node.entries.items()}


def damage_found(disk):
    verify_shard(disk.folder().child(SHARD), 0, disk.boot_id, report := DamageReport(), Census())
    return report.damage


def harms(data):
    yield "missing", None
    yield "empty", b""
    ends = [frame.end for frame in records.frames(io.BytesIO(data))]
    for size in {1, len(data) // 2, len(data) - 2, *ends[:-1]}:
        yield f"cut at {size}", data[:size]
    for at in {0, 5, 9, 11, *range(13, len(data) - 1, 97), len(data) - 2}:
        yield f"flipped at {at}", data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


NAMES = ["manifest.json", *entries(filled()[0], "head")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_any_harm_to_any_file_is_named_and_left_as_it_is(name):
    whole, items = filled()
    assert not damage_found(whole)
    for harm, data in harms(entries(whole, name)[name].data):
        disk = whole.killed()
        entries(disk, name)[name] = File(data)
        if data is None:
            del entries(disk, name)[name]
        before = everything(disk.root)
        with pytest.raises(ar.InvalidInput, match=f"/{name} .*{REFUSED}"):
            StoredShard(disk)
        assert {damage.path.name for damage in damage_found(disk)} == {name}, harm
        assert everything(disk.root) == before, harm

        salvaged = StoredShard(disk, salvage=True).items()
        assert all(items[each][0] == key for each, (key, _) in salvaged.items()), harm
        lost = len(items) - len(salvaged)
        assert lost == 0 if not name.startswith("log") else 0 < lost <= 12, harm
        assert lost <= 4 or "flipped" not in harm
        assert not damage_found(disk)
        assert StoredShard(disk).items() == salvaged
        if data is not None:
            kept = everything(disk.root)[SHARD]
            aside = kept.get("damaged-1-manifest.json", kept.get(f"damaged-1-{TABLE}"))
            assert aside in (data, before[SHARD][TABLE]), harm


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_file_of_another_table_is_named(name):
    disk, other = filled()[0], filled()[0]
    entries(disk, name)[name] = entries(other, name)[name]
    with pytest.raises(ar.InvalidInput, match=f"another table or copy.*{REFUSED}"):
        StoredShard(disk)


@pytest.mark.slow
def test_a_salvage_can_be_killed_at_any_step():
    disk, _ = filled()
    segment = entries(disk, "head")["log-00000001"]
    segment.data = segment.synced = b""
    wanted, left = StoredShard(disk.killed(), salvage=True).items(), []
    disk.on_step = lambda _: left.extend([disk.killed(), disk.unpowered(random.Random(len(left)))])
    StoredShard(disk, salvage=True)
    for crashed in left:
        found = StoredShard(crashed, salvage=True).items()
        assert wanted.keys() - {37, 38} <= found.keys() <= wanted.keys()


def test_a_salvage_never_joins_the_steps_on_either_side_of_a_lost_record():
    whole, items = filled(has_steps=True)
    harmed = 0
    for name, file in entries(whole, "head").items():
        for frame in records.frames(io.BytesIO(file.data)) if name.startswith("log") else ():
            disk, data = whole.killed(), bytearray(file.data)
            data[frame.end - 1] ^= 1
            entries(disk, name)[name] = File(bytes(data))
            assert damage_found(disk)
            found = StoredShard(disk, salvage=True).neighbours()
            assert 0 < len(items) - len(found) <= 4
            for each, pair in found.items():
                near = (each - 1, each + 1)
                assert pair == tuple(
                    n if n in found and n // 15 == each // 15 else None for n in near
                )
            assert StoredShard(disk).neighbours() == found
            harmed += 1
    assert harmed == 10


def test_a_torn_last_write_is_cut_off_and_logged(caplog):
    disk, items = filled()
    name = max(name for name in NAMES if name.startswith("log"))
    file = entries(disk, name)[name]
    whole = file.data
    file.set(whole + whole[:100])
    assert not damage_found(disk)
    assert StoredShard(disk).items() == items
    assert f"{name} ends in a torn write" in caplog.text
    assert file.data == whole


@pytest.mark.slow
def test_the_commands_name_damage_and_salvage_on_a_real_disk(tmp_path):
    with Server(port=0, data_dir=tmp_path) as server, ar.Client(server.address) as client:
        for start in range(0, 300, 100):
            client.insert({"id": np.arange(start, start + 100)})
    (segment,) = tmp_path.rglob("log-*")
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 16
    segment.write_bytes(data)
    refused = run_command("serve", "--port", 0, "--data-dir", tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"{segment} is cut short or fails its checksum" in refused.stderr
    assert "--salvage" in refused.stderr
    verified = run_command("verify", tmp_path)
    assert verified.returncode == 1
    assert f"DAMAGE: {segment}" in verified.stdout
    assert "200 items intact" in verified.stdout
    with Server(port=0, data_dir=tmp_path, salvage=True) as server:
        assert contents(server.address).data["id"].tolist() == [*range(100), *range(200, 300)]
    assert [path.read_bytes() for path in tmp_path.glob("*/damaged-*/log-*")] == [data]
    assert run_command("verify", tmp_path).returncode == 0
    assert run_command("verify", tmp_path / SHARD / TABLE).returncode == 2


def test_a_newer_format_is_refused_even_by_a_salvage():
    disk, content = filled()[0], {"format": 4}
    newer = content | {"checksum": directory.json_checksum(content)}
    entries(disk, "manifest.json")["manifest.json"] = File(json.dumps(newer).encode())
    before = everything(disk.root)
    with pytest.raises(ar.InvalidInput, match=r"manifest\.json has format 4.*upgrade"):
        StoredShard(disk, salvage=True)
    assert everything(disk.root) == before


def with_a_sound_checksum(rng, name, data):
    """One of the file's records is changed, as a bug in a writer might."""
    found = [frame for frame in records.frames(io.BytesIO(data)) if frame.body]
    bodies = [frame.body for frame in found]
    at = rng.integers(len(bodies))
    if rng.random() < 0.3:
        bodies[at] = damaged(rng, bodies[at])
    else:
        bodies[at] = with_odd_values(rng, Record.FromString(bodies[at])).SerializeToString()
    data = b"".join(piece for body in bodies for piece in records.framed(found[0].table_id, body))
    return data.ljust(records.HEAD_BYTES, b"\0") if name == "head" else data


@pytest.mark.slow
@pytest.mark.timeout(180 + ROUNDS)
@pytest.mark.parametrize("kind", ["table", "queue", "steps"])
def test_the_reader_withstands_any_file(kind):
    options = {"sampler": "fifo"} if kind == "queue" else {}
    (whole, items), refused = filled(kind == "steps", **options), 0
    names = [
        name for name, file in entries(whole, "head").items() if file.data and name != "reserve"
    ]
    for seed in range(ROUNDS):
        rng, disk, is_forged = np.random.default_rng(seed), whole.killed(), seed % 3 > 0
        name = rng.choice(names)
        data = entries(disk, name)[name].data
        data = with_a_sound_checksum(rng, name, data) if is_forged else damaged(rng, data)
        entries(disk, name)[name] = File(data)
        before, found = everything(disk.root), damage_found(disk)
        try:
            shard = StoredShard(disk, **options)
            assert not found, seed
            assert is_forged or shard.items() == items, seed
        except ar.InvalidInput as error:
            if REFUSED not in str(error):  # but the settings that a forged head claims
                assert (name, is_forged) == ("head", True)
                continue
            assert found, seed
            assert everything(disk.root) == before, seed
            shard, refused = StoredShard(disk, salvage=True, **options), refused + 1
        shard.table.scan(0, 100)
        shard.served.stats()
        shard.save()
        assert StoredShard(disk, **options).table.stats().size == shard.table.stats().size, seed
    assert ROUNDS / 3 < refused < ROUNDS

"""Tables with max_disk_bytes give just what they would give from memory."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard, verify
from apex_replay_server.storage import log
from apex_replay_server.storage.disk_work import run_now
from apex_replay_server.storage.folder import Folder
from apex_replay_server.table.store import compaction, log_view
from simulated_disk import Disk
from stored_shard import StoredShard, ids_of, insert_request
from support import assert_same, contents, eventually, run_command

COLD = {"max_bytes": "300k", "max_disk_bytes": "1G"}
WINDOWS = [
    None,
    ar.NStep(1, 0.9),
    ar.NStep(5, 0.9),
    ar.Sequence(6, burn_in=2),
    ar.Sequence(4, whole=True),
    ar.Hindsight(lambda achieved, goal, _: (achieved == goal).all(axis=1), 0.9),
]


def observation(rng, frames, t):
    """Stacks of slowly changing frames, which form chains; noise; and values of any length."""
    frames.append(frames[-1].copy())
    frames[-1][t % 40, :8] = rng.integers(0, 256, 8)
    return {
        "stack": np.stack(frames[-3:]),
        "noise": rng.integers(0, 256, 700, np.uint8),
        "text": "word " * (t % 7),
        "achieved_goal": np.array([t % 5]),
        "desired_goal": np.array([3]),
    }


def add_steps(address, seed, steps, kind=ar.StepActor, **options):
    rng = np.random.default_rng(seed)
    frames = [rng.integers(0, 4, (40, 40), np.uint8)] * 3
    with kind(address, **options) as actor:
        obs = observation(rng, frames, 0)
        for t in range(steps):
            after = observation(rng, frames, t + 1)
            priority = {} if kind is ar.SequenceActor else {"priority": rng.random()}
            actor.add(obs, seed * 10**6 + t, t / 8, after, t % 37 == 36, **priority)
            obs = after
            if t % 150 == 149:
                actor.flush()


def noise(ids, width=3000):
    rows = [np.random.default_rng(each).integers(0, 256, width, np.uint8) for each in ids]
    return {"id": np.asarray(ids), "obs": np.stack(rows)}


def insert_noise(client, ids):
    return np.concatenate([client.insert(noise(ids[at:][:50])) for at in range(0, len(ids), 50)])


def assert_same_batches(ours, theirs, window=None, size=96):
    got, wanted = (each.sample(size, window=window) for each in (ours, theirs))
    assert_same(got.data, wanted.data)
    assert_same((got.priority, got.weight), (wanted.priority, wanted.weight))
    np.testing.assert_allclose(got.probability, wanted.probability, 1e-12)
    for client, batch in ((ours, got), (theirs, wanted)):
        client.update(batch.key, np.arange(size) % 7)


def assert_same_contents(ours, theirs):
    got, wanted = contents(ours), contents(theirs)
    assert_same((got.priorities, got.data), (wanted.priorities, wanted.data))


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["proportional", "rank"])
def test_every_window_is_the_one_from_memory_through_deletions_and_restarts(
    tmp_path, monkeypatch, sampler
):
    monkeypatch.setattr(compaction, "SLICE_ITEMS", 100)
    monkeypatch.setattr(log_view, "_RECORDS_AT_ONCE", 300)
    monkeypatch.setattr(log_view, "_MAX_POOL_BYTES", 200_000)
    options = {"seed": 1, "sampler": sampler, "capacity": 100_000}
    for run in range(3):
        with (
            Local(data_dir=tmp_path / "cold", **options, **COLD) as cold,
            Local(data_dir=tmp_path / "hot", **options) as hot,
        ):
            ours, theirs = ar.Client(cold), ar.Client(hot)
            for replay, client in ((cold, ours), (hot, theirs)):
                add_steps(replay, run, 900)
                if run:
                    keys = contents(replay).keys
                    assert client.delete(keys[np.random.default_rng(run).random(len(keys)) < 0.3])
                    assert client.expire("reward", 3 * run)
            info = ours.info()
            assert info.size_bytes - 300_000 < info.cold_bytes <= info.size_bytes
            for window in WINDOWS:
                assert_same_batches(ours, theirs, window)
            assert_same_contents(cold, hot)
            assert info.episodes == theirs.info().episodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [(ar.Actor, {"n_step": 3}), (ar.SequenceActor, {"length": 8, "period": 4})]
)
def test_a_service_serves_cold_items_of_any_actor(serve, tmp_path, kind, options):
    cold, hot = serve(seed=1, data_dir=tmp_path, **COLD).address, Local(seed=1)
    with hot, ar.Client(cold) as ours, ar.Client(hot) as theirs:
        for address in (cold, hot):
            add_steps(address, 0, 900, kind, **options)
        assert ours.info().cold_bytes > 500_000
        assert_same_batches(ours, theirs)
        assert_same_contents(cold, hot)
        assert_same(ours.get(contents(cold).keys[::-7]), theirs.get(contents(hot).keys[::-7]))
        with ar.Learner(cold, batch_size=64) as learner:
            batches = [learner.sample() for _ in range(10)]
            assert_same([b.data for b in batches][-1], ours.get(batches[-1].key))


@pytest.mark.slow
def test_a_queue_gives_its_cold_items_once_and_in_order(serve, tmp_path):
    options = {"sampler": "fifo", "capacity": 5000, "data_dir": tmp_path, **COLD}
    with contextlib.closing(serve(**options)) as server, ar.Client(server.address) as client:
        insert_noise(client, range(1000))
        with ar.Learner(server.address, batch_size=70) as learner:  # which gives some back
            assert_same(learner.sample().data, noise(range(70)))
    with ar.Client(serve(**options).address) as client:
        assert client.info().cold_bytes
        for start in range(70, 1000, 310):
            assert_same(client.sample(310).data, noise(range(start, start + 310)))
        assert client.info().size == 0


def test_a_queue_at_max_disk_bytes_makes_its_writer_wait(tmp_path):
    with Local(sampler="fifo", data_dir=tmp_path, max_bytes="300k", max_disk_bytes="1M") as replay:
        client = ar.Client(replay, timeout=0.2)
        with pytest.raises(ar.ReplayTimeout):
            insert_noise(client, range(1000))
        assert 300 < client.info().size < 400


@pytest.mark.slow
def test_only_past_max_disk_bytes_do_the_oldest_go(tmp_path, caplog):
    options = {"data_dir": tmp_path, "max_bytes": "300k", "max_disk_bytes": "6M"}
    with Local(**options) as replay:
        insert_noise(client := ar.Client(replay), range(1500))
        assert client.info().size == 1500
        insert_noise(client, range(1500, 6000))
        size = client.info().size
    assert 5.5e6 < 3000 * size < 6e6
    assert "share of max_disk_bytes, 6,000,000 B, holds only" in caplog.text
    assert sum(file.stat().st_size for file in tmp_path.rglob("log-*")) < 6e6 + 1.2 * 2**20
    with Local(**options) as replay:
        assert_same(contents(replay).data, noise(range(6000 - size, 6000)))


def test_it_needs_a_data_dir():
    with pytest.raises(ar.InvalidInput, match="max_disk_bytes needs a data_dir"):
        Local(max_disk_bytes="1G")


def test_a_table_from_memory_can_outgrow_it_and_is_never_cut_back_by_omission(tmp_path):
    with Local(data_dir=tmp_path) as replay:
        insert_noise(ar.Client(replay), range(500))
    with Local(data_dir=tmp_path, **COLD) as replay:
        insert_noise(ar.Client(replay), range(500, 600))
        assert_same(contents(replay).data, noise(range(600)))
    with pytest.raises(ar.InvalidInput, match=r"would drop the oldest \d+ of its 600 stored"):
        Local(data_dir=tmp_path, max_bytes="300k", max_disk_bytes=None)
    for options in ({"max_bytes": "300k"}, {"max_bytes": None, "max_disk_bytes": None}):
        with Local(data_dir=tmp_path, **options) as replay:
            assert_same(contents(replay).data, noise(range(600)))


@pytest.mark.slow
def test_a_snapshot_an_export_and_a_reshard_have_the_cold_items(serve, tmp_path):
    with ar.Client(serve(data_dir=tmp_path / "data", **COLD).address) as client:
        client.delete(insert_noise(client, range(1000))[1::2])
        client.snapshot(tmp_path / "copy")
        client.export_to(tmp_path / "all.npz")
    wanted = noise(range(0, 1000, 2))
    with np.load(tmp_path / "all.npz") as file:
        assert_same(file["obs"], wanted["obs"])
    assert reshard(tmp_path / "copy", tmp_path / "wider", 2).items == {"replay": 500}
    found = contents(serve(data_dir=tmp_path / "wider", shards=2, **COLD).address).data
    assert_same(found["obs"][found["id"].argsort()], wanted["obs"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_start_reads_little_more_than_it_keeps_in_memory(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    options = {"data_dir": tmp_path, "max_bytes": "2M", "max_disk_bytes": "1G"}
    with Local(**options) as replay:
        for start in range(0, 1000, 20):
            ar.Client(replay).insert(noise(range(start, start + 20), 30_000))
    before = bytes_read()
    with Local(**options) as replay:
        assert bytes_read() - before < 4e6
        info = ar.Client(replay).info()
        assert 0.5e6 < info.size_bytes - info.cold_bytes < 1.5e6
        assert_same(contents(replay).data, noise(range(1000), 30_000))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (flip_a_bit, "fails its checksum at byte"),
        (lambda file: os.truncate(file, 5000), "is cut short"),
        (Path.unlink, "is missing"),
        (lambda file: (file.unlink(), file.mkdir()), r"fails to read \(Is a directory\)"),
    ],
)
def test_a_cold_item_that_cannot_be_read_is_named_and_never_served(serve, tmp_path, harm, named):
    with Local(data_dir=tmp_path, **COLD) as replay:
        keys = insert_noise(ar.Client(replay), range(1000))
    address = serve(data_dir=tmp_path, **COLD).address
    with ar.Client(address) as client, ar.Learner(address, batch_size=4000) as learner:
        harm(min(tmp_path.rglob("log-*")))
        calls = (lambda: client.get(keys), learner.sample, lambda: list(client.scan()))
        for call in (*calls, lambda: client.snapshot(tmp_path / "copy")):
            with pytest.raises(ar.InvalidInput, match=f"log-00000000 {named}.*--salvage"):
                call()
        assert_same(client.get(keys[500:]), noise(range(500, 1000)))
        assert "log-00000000" in client.info().shards[0].disk_problem


def test_damage_that_a_start_did_not_read_is_found_by_verify_and_salvaged(tmp_path):
    with Local(data_dir=tmp_path, **COLD) as replay:
        insert_noise(ar.Client(replay), range(1000))
    flip_a_bit(min(tmp_path.rglob("log-*")))
    with Local(data_dir=tmp_path, **COLD) as replay, pytest.raises(ar.InvalidInput, match="check"):
        contents(replay)
    assert len(verify(tmp_path).damage) == 1
    with Local(data_dir=tmp_path, salvage=True, **COLD) as replay:
        found = contents(replay).data
    assert len(found["id"]) == 950
    assert_same(found, noise(found["id"]))


@pytest.mark.slow
def test_a_flipped_bit_anywhere_in_the_log_gives_an_error_or_the_right_items(tmp_path):
    with Local(data_dir=tmp_path, max_bytes="10k", max_disk_bytes="1G") as replay:
        ar.Client(replay).insert(wanted := noise(range(30)))
    (file,), refused = tmp_path.rglob("log-*"), 0
    sound = file.read_bytes()
    for at in [
        *range(0, 40, 3),
        *range(40, len(sound), 4001),
        *range(len(sound) - 900, len(sound), 13),
    ]:
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 16]) + sound[at + 1 :])
        try:
            with Local(data_dir=tmp_path, max_bytes="10k", max_disk_bytes="1G") as replay:
                assert_same(contents(replay).data, wanted)
        except ar.InvalidInput:
            refused += 1
    assert refused > 100


def test_a_file_outlasts_its_items_for_as_long_as_a_read_needs_it(monkeypatch):
    monkeypatch.setattr(log, "MIN_SEGMENT_BYTES", 1200)
    shard = StoredShard(disk := Disk(), max_bytes=1, max_disk_bytes="1G", capacity=4)
    for first in range(0, 40, 4):
        shard.insert(insert_request(range(first, first + 4), [1] * 4))
        drawn = shard.table.scan(0, 4) if not first else drawn  # noqa: F821
    shard.trim()
    shard.save()
    assert ids_of(run_now(shard.served.disk.load(drawn))) == [0, 1, 2, 3]
    held = disk.root.size()
    del drawn
    shard.save()
    assert disk.root.size() < held


@contextlib.contextmanager
def unreadable(data_dir, table):
    """Holds a write lease on a file of shard 0's log, so the kernel blocks whoever opens it."""
    import fcntl

    def take_lease():
        with contextlib.suppress(BlockingIOError):  # the shard has it open just now
            return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0

    with min(data_dir.glob(f"shard-0-*/table-{table}/log-*")).open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which, unlike SIGIO, is ignored
        eventually(take_lease)
        yield


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file leases")
@pytest.mark.parametrize("shards", [1, 2])
def test_a_stalled_read_delays_no_other_table_or_shard(serve, tmp_path, shards):
    address = serve(data_dir=tmp_path, shards=shards, tables={"a": COLD, "b": COLD}).address
    with ar.Client(address, table="a", timeout=4) as a, ar.Client(address, table="b") as b:
        keys = insert_noise(a, range(2000))
        insert_noise(b, range(1000))
        with unreadable(tmp_path, "a"):
            if shards == 1:
                with pytest.raises(ar.ReplayTimeout, match=r"cannot read .* does not respond"):
                    a.sample(256)
            else:
                batch = a.sample(256)
                assert_same(batch.data, noise(batch.data["id"]))
                assert (batch.key % 256 == 2).all()
                np.testing.assert_allclose(batch.probability, 1 / (keys % 256 == 2).sum())
            batch = b.sample(256)
            assert_same(batch.data, noise(batch.data["id"]))
            a.update(keys, np.ones(len(keys)))
            assert (
                "Shard 0 cannot read from disk"
                in run_command("status", address, "--table", "a").stdout
            )
        eventually(lambda: (a.sample(256).key % 256 == 1).any())


@pytest.mark.slow
def test_status_shows_memory_against_disk(serve, tmp_path):
    with ar.Client(address := serve(data_dir=tmp_path, **COLD).address) as client:
        insert_noise(client, range(1000))
    rows = {
        " ".join(line.split()[:-4]): line.split()[-2:]
        for line in run_command("status", address).stdout.splitlines()
    }
    assert (rows["in memory"][1], rows["only on disk"][1]) == ("kB", "MB")


def test_ranges_of_several_files_are_read_in_order(tmp_path):
    first, second = (np.random.default_rng(seed).bytes(5000) for seed in (0, 1))
    (tmp_path / "a").write_bytes(first)
    (tmp_path / "ü").write_bytes(second)
    out, progress = np.zeros(1004, np.uint8), np.zeros(1, np.int64)

    def read(name, offset):
        ranges = [("a", [7, 0], [3, 1000]), (name, [offset, 9], [1, 0])]
        ranges = [(name, np.array(offsets), np.array(sizes)) for name, offsets, sizes in ranges]
        Folder(tmp_path).read_ranges(ranges, out, progress)

    read("ü", 4999)
    assert out.tobytes() == first[7:10] + first[:1000] + second[4999:]
    assert progress[0] > 0
    with pytest.raises(EOFError, match="ü"):
        read("ü", 5000)
    with pytest.raises(FileNotFoundError, match="gone"):
        read("gone", 0)

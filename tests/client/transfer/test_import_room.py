"""An import pushes out no item unasked, and reports the items that the table really has."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from apex_replay._transfer import page
from apex_replay_core.codec.encoder import Encoder

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service]


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "d.npz", **arrays)
        return tmp_path / "d.npz"

    return save


def ids_in(client):
    return sorted(each for items in client.scan() for each in items.data["id"].tolist())


def noise(rows, size=1000):
    return np.random.default_rng(0).integers(0, 256, (rows, size), np.uint8)


def summary_of(client, path, **options):
    said = []
    count = client.import_from(path, progress=lambda *each: said.append(each), **options)
    return count, said[-1][2]


@pytest.mark.parametrize("shards", [1, 3])
def test_one_item_too_many_is_refused_with_the_counts(serve, saved, shards):
    with ar.Client(serve(shards=shards, capacity=1000).address) as client:
        client.insert({"id": np.arange(100)})
        counts = "has 901 rows.* room for 900: it holds 100 items, and its capacity is 1,000"
        with pytest.raises(ar.InvalidInput, match=f"^the import {counts}.*--keep-newest"):
            client.import_from(saved(id=np.arange(100, 1001)))
        assert client.info().inserted == 100
        assert client.import_from(saved(id=np.arange(100, 1000))) == 900
        client.trim()
        assert ids_in(client) == [*range(1000)]


def test_the_capacity_is_for_all_shards_together(serve, saved):
    with ar.Client(serve(shards=2, capacity=1000).address) as client:
        assert client.import_from(saved(id=np.arange(900)), episodes=True) == 900
        client.trim()
        assert ids_in(client) == [*range(900)]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    ("rows", "count", "figures"),
    [
        (5000, "the newest 1,000 of 5,000", "; 300 older items were pushed out"),
        (800, "800", "; 100 older items were pushed out"),
        (700, "700", ""),
    ],
)
def test_keep_newest_reports_what_stays(serve, saved, shards, rows, count, figures):
    with ar.Client(serve(shards=shards, capacity=1000).address) as client:
        client.insert({"id": np.full(300, -1)})
        kept, summary = summary_of(client, saved(id=np.arange(rows)), keep_newest=True)
        assert summary == f"{count} items, with the highest priority{figures}"
        assert client.trim() == 0
        assert kept == sum(each >= 0 for each in ids_in(client)) == min(rows, 1000)
        assert ids_in(client)[-1] == rows - 1


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("episodes", [False, True])
def test_bytes_that_do_not_fit_are_refused_or_counted(serve, saved, shards, episodes):
    path = saved(id=np.arange(12_000), x=noise(12_000), truncated=np.arange(12_000) % 50 == 49)
    with ar.Client(serve(shards=shards, max_bytes="8M").address) as client:
        with pytest.raises(ar.InvalidInput, match=r"12,000 items take [\d,]+ bytes.*max_bytes"):
            client.import_from(path, episodes=episodes)
        assert client.info().inserted == 0
        kept, summary = summary_of(client, path, episodes=episodes, keep_newest=True)
        assert 0 < kept == client.info().size < 12_000
        assert summary.startswith(f"the newest {kept:,} of 12,000")


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["max_bytes", "max_disk_bytes"])
def test_what_is_not_refused_is_kept_whole(serve, saved, limit, tmp_path):
    outcomes = set()
    options = {"max_bytes": "2M", "data_dir": tmp_path / "data"} | {limit: "4M"}
    with ar.Client(serve(shards=2, **options).address) as client:
        for rows in range(1000, 4400, 300):
            try:
                count = client.import_from(saved(x=noise(rows)))
            except ar.InvalidInput:
                count = 0
            assert (client.info().size, client.info().trimmed) == (count, 0)
            outcomes.add(count == rows)
            client.clear()
    assert outcomes == {True, False}


def test_items_that_fit_only_compressed_are_taken(serve, saved):
    with ar.Client(serve(max_bytes="8M").address) as client:
        assert client.import_from(saved(x=np.zeros((2000, 10_000), np.uint8))) == 2000
        assert client.info().size == 2000


def test_items_that_fit_raw_are_encoded_once(client, saved, monkeypatch):
    counts, blocks = [], Encoder.blocks
    monkeypatch.setattr(Encoder, "blocks", lambda *a: counts.append(a[2]) or blocks(*a))
    client.import_from(saved(x=noise(100), note=["a"] * 100))
    assert counts == [100]


def test_an_import_stops_when_another_writer_has_taken_the_room(serve, saved, monkeypatch):
    monkeypatch.setattr(page, "_PAGE_ITEMS", 100)
    address = serve(capacity=1000, hard_capacity=1000).address
    with ar.Client(address) as client, ar.Client(address) as other:

        def write(phase, *_):
            if phase == "inserting":
                other.insert({"id": np.full(150, -1)})

        with pytest.raises(ar.InvalidInput, match=r"filled up.* first 400 items are imported\."):
            client.import_from(saved(id=np.arange(600)), progress=write)
        assert ids_in(client) == [-1] * 600 + [*range(400)]


def test_items_that_another_writer_pushes_out_are_not_reported_as_imported(serve, saved):
    address = serve(capacity=100, hard_capacity=100).address
    with ar.Client(address) as client, ar.Client(address) as other:

        def write(phase, *_):
            if phase == "inserting":
                other.insert({"id": np.full(70, -1)})

        with pytest.raises(ar.ReplayError, match="only 30 of the 50 imported items"):
            client.import_from(saved(id=np.arange(50)), progress=write)


def test_a_queue_takes_more_than_its_capacity_as_it_is_read(serve, saved):
    address = serve(sampler="fifo", capacity=50).address
    with ar.Client(address) as client, ar.Client(address) as reader, ThreadPoolExecutor(1) as pool:
        imported = pool.submit(client.import_from, saved(id=np.arange(200)))
        drawn = [reader.sample(10).id for _ in range(20)]
        assert imported.result() == 200
    assert np.concatenate(drawn).tolist() == [*range(200)]


@pytest.mark.parametrize(
    ("options", "arrays", "message"),
    [
        ({}, {"x": np.zeros((2, *[1] * 19))}, "'x' has rows of 19 axes, but the limit is 16"),
        ({}, {"x" * 600: [1]}, "at most 512 characters"),
        ({}, {"/".join("x" * 20): [1]}, "levels deep"),
        ({"terminal_bias": 1}, {"x": [1]}, "need a field 'terminated'"),
        ({"sampler": "fifo"}, {"x": [1]}, "a queue, which cannot hold episodes"),
    ],
)
def test_what_a_shard_would_refuse_is_refused_by_the_check(serve, saved, options, arrays, message):
    with ar.Client(serve(**options).address) as client:
        with pytest.raises(ar.InvalidInput, match=message) as refusal:
            client.import_from(saved(**arrays), episodes=True)
        assert "are imported" not in str(refusal.value)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_forced_export_keeps_the_mode_from_its_first_byte(client, tmp_path, mode):
    client.insert({"id": np.arange(5)})
    (path := tmp_path / "d.npz").touch()
    path.chmod(mode)
    modes = set()

    def look(*_):
        modes.update(stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir())

    umask = os.umask(0o022)
    try:
        client.export_to(path, force=True, progress=look)
        look()
        client.export_to(tmp_path / "new.npz")
    finally:
        os.umask(umask)
    assert modes == {mode}
    assert stat.S_IMODE((tmp_path / "new.npz").stat().st_mode) == 0o644

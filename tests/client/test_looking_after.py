"""Deleting, expiring, scanning and the other calls that look after a table."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apex_replay as ar
from support import assert_distribution, assert_same, contents, eventually, unchanging
from waiting import assert_times_out

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service, pytest.mark.core]


def ids_in(client):
    return sorted(each for items in client.scan(fields="id") for each in items.data["id"].tolist())


@pytest.mark.parametrize("shards", [1, 3])
def test_a_deleted_item_is_gone_as_a_trimmed_one_is(serve, shards):
    with ar.Client(serve(shards=shards, capacity=90, hard_capacity=90).address) as client:
        keys = client.insert({"id": np.arange(90)})
        assert client.delete([*keys[10:40], keys[10]]) == 30
        assert client.delete(keys[35:45]) == client.update(keys[40:50], np.ones(10)) == 5
        with pytest.raises(ar.InvalidInput, match="is gone"):
            client.get(keys[10:11])
        info = client.info()
        assert (info.size, info.deleted, info.trimmed, info.stale_updates) == (55, 35, 0, 5)
        assert client.sample(9, beta=1, normalize="none").weight == pytest.approx(1, 1e-5)
        if shards == 1:
            client.insert({"id": np.arange(90, 126)})
            assert ids_in(client) == [*range(1, 10), *range(45, 126)]
        batch = client.sample(4)
        assert client.delete(batch) == len(set(batch.key))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["proportional", "uniform", "rank"])
def test_the_law_is_that_of_the_items_that_are_left(serve, sampler):
    address = serve(sampler=sampler, alpha=1, epsilon=0, seed=0).address
    with (
        ar.Client(address) as client,
        ar.Learner(address, batch_size=500, stratified=False) as learner,
    ):
        ids = np.arange(40)
        keys = client.insert({"id": ids, "version": ids % 4}, ids + 1)
        learner.update(keys, ids + 1.0)  # still on its way during the first deletion
        assert (client.expire("version", 1), client.delete(keys[[5, 39]])) == (10, 2)
        learner.update(keys, ids + 1.0)
        learner.flush()
        is_live = (ids % 4 > 0) & ~np.isin(ids, [5, 39])
        ranks = np.maximum(is_live[::-1].cumsum()[::-1], 1)
        masses = is_live * {"proportional": ids + 1, "uniform": 1, "rank": 1 / ranks}[sampler]
        batches, law = [learner.sample() for _ in range(10)], masses / masses.sum()
    assert batches[0].probability == pytest.approx(law[batches[0].id])
    assert_distribution(
        np.bincount(np.concatenate([batch.id for batch in batches]), minlength=40), law
    )


def test_a_deleted_step_cuts_its_episode_in_two(client):
    keys = client.insert({"x": np.arange(1, 8)}, episode="one")
    client.delete(keys[3])
    client.insert({"x": [8]}, episode="one")
    assert client.info().episodes == 2
    windows = {tuple(row) for row in client.sample(200, window=ar.Sequence(3)).x.tolist()}
    assert windows == {(1, 2, 3), (2, 3, 0), (3, 0, 0), (5, 6, 7), (6, 7, 8), (7, 8, 0), (8, 0, 0)}


@pytest.mark.parametrize(
    ("values", "below", "deleted"),
    [
        (np.array([2**62, 2**62 + 1]), 2**62 + 1, 1),
        (np.array([2**64 - 2, 2**64 - 1], np.uint64), np.uint64(2**64 - 1), 1),
        (np.array([0, 255], np.uint8), 2**70, 2),
        (np.array([0, 255], np.uint8), -1, 0),
        (np.array([[-3], [-2]]), -2.5, 1),
        (np.array([0.7, 0.6, np.nan], np.float32), 0.7, 1),
        (np.array([6e4, np.inf], np.float16), 1e9, 1),
        (np.array([False, True]), True, 1),
    ],
)
def test_expire_compares_exactly(client, values, below, deleted):
    client.insert({"extras": {"version": values}})
    assert client.expire("extras.version", below) == deleted
    assert client.info().size == len(values) - deleted


def test_a_bad_call_is_refused_by_name_and_changes_nothing(client):
    assert (client.expire("v", 1), list(client.scan()), client.delete([])) == (0, [], 0)
    keys = client.insert({"v": [0, 1], "obs": np.zeros((2, 3)), "text": ["a", "b"]})
    before = unchanging(client.info())
    for message, call in {
        "'version' is no field of the table, .* has 'v'$": lambda: client.expire("version", 1),
        r"'obs' is float64 of shape \(3,\)": lambda: client.expire("obs", 1),
        "'text' is text": lambda: client.expire("text", 1),
        "below is nan": lambda: client.expire("v", np.nan),
        "below is 'a'": lambda: client.expire("v", "a"),
        "field is None": lambda: client.expire(None, 1),
        "keys.1. is 7": lambda: client.delete([keys[0], 7]),
        "fields has 'ob', but the items have only": lambda: client.scan(fields=["ob"]),
        "page is 0": lambda: client.scan(page=0),
    }.items():
        with pytest.raises(ar.InvalidInput, match=message):
            call()
    assert unchanging(client.info()) == before


def test_expiring_makes_room_in_a_full_queue(serve):
    address = serve(sampler="fifo", capacity=8).address
    with ar.Client(address) as client:
        client.insert({"id": np.arange(8), "version": np.arange(8) % 2})
        later = threading.Thread(target=client.insert, args=[{"id": [8, 9], "version": [1, 1]}])
        later.start()
        assert client.expire("version", 1) == 4
        later.join()
        assert client.sample(6).id.tolist() == [1, 3, 5, 7, 8, 9]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_scan_gives_each_item_once_and_draws_none(serve, shards):
    with ar.Client(serve(shards=shards, epsilon=0).address) as client:
        ids = np.arange(50)
        data = {"id": ids, "obs": {"a": (ids + 1, ids + 2), "b": ids[:, None].repeat(600, 1)}}
        keys, seen = client.insert(data, ids), {}
        for items in client.scan(page=8):
            assert len(items) <= 8
            assert (np.diff(items.key) > 0).all()
            assert_same(items.data, client.get(items))
            seen |= dict(zip(items.key.tolist(), items.priority.tolist(), strict=True))
            client.insert(items.data)  # which the scan does not go on to
            assert client.delete(items) == len(items)
        assert (seen, client.info().sampled) == (dict(zip(keys.tolist(), ids, strict=True)), 0)
        some = next(client.scan(fields=["obs.a[1]", "id"])).data
        assert_same(some, {"id": some["id"], "obs": {"a": (None, some["id"] + 2)}})
        assert_same(
            next(client.scan(fields="obs.b")).data, {"obs": {"b": data["obs"]["b"][some["id"]]}}
        )
        assert [(items.data, len(items)) for items in client.scan(fields=[])] == [
            ({}, 50 // shards)
        ] * shards


def test_tables_and_options(serve):
    address = serve(tables={"b": {"capacity": 10, "max_bytes": "1MB"}, "a": {}}, alpha=0.5).address
    with ar.Client(address, table="b") as client:
        assert (client.tables(), client.info().fields) == (["a", "b"], {})
        options = client.info().options
    assert options == {
        "capacity": 10,
        "hard_capacity": 12,
        "max_bytes": 10**6,
        "max_disk_bytes": None,
        "min_size": 1,
        "trim_every": 100,
        "sampler": "proportional",
        "alpha": 0.5,
        "epsilon": 1e-6,
        "priority_clip": None,
        "terminal_bias": 0,
        "samples_per_insert": None,
        "ratio_tolerance": None,
        "evict": "oldest",
        "max_uses": None,
        "writable": None,
    }
    with ar.Client(serve(**options).address) as client:
        assert client.info().options == options


@pytest.mark.service_only
def test_a_client_lists_the_tables_though_its_own_is_not_one(serve):
    with ar.Client(serve(tables={"a": {}}).address) as client:
        assert client.tables() == ["a"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_learner_gives_a_batch_of_any_size_after_its_updates(serve, shards):
    address = serve(shards=shards, epsilon=0).address
    with ar.Client(address) as client, ar.Learner(address, batch_size=8) as learner:
        keys = client.insert({"id": np.arange(4)})
        assert [len(learner.sample(size)) for size in (3, None, 8, 100, None)] == [3, 8, 8, 100, 8]
        learner.update(keys, [0, 0, 1, 0])
        assert learner.sample(5).id.tolist() == [2] * 5
        with pytest.raises(ar.InvalidInput, match="batch_size is 0"):
            learner.sample(0)


def test_batches_of_several_sizes_take_a_queues_items_in_order(serve):
    address = serve(sampler="fifo", capacity=100).address
    with ar.Client(address) as client, ar.Learner(address, batch_size=4, timeout=1) as learner:
        client.insert({"id": np.arange(40)})
        drawn = [learner.sample(size).id for size in (None, 3, None, None, 10, 1, None, 7)]
        with pytest.raises(ar.InvalidInput, match="holds only 100"):
            learner.sample(101)
        drawn.append(learner.sample(3).id)
    assert np.concatenate(drawn).tolist() == list(range(40))


def test_an_import_ignores_the_ratio_and_a_later_insert_does_not(serve, tmp_path):
    np.savez(tmp_path / "a.npz", rew=np.arange(5000), note=["é"] * 5000, other=np.arange(3))
    address = serve(samples_per_insert=1, ratio_tolerance=10).address
    with ar.Client(address) as client:
        assert client.import_from(tmp_path, rename={"rew": "reward"}, skip="other") == 5000
        assert_same(contents(address).data, {"reward": np.arange(5000), "note": ["é"] * 5000})
        assert_times_out(client, lambda: client.insert({"reward": [1], "note": [""]}), "learners")


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    "wanted", [{"window": ar.Sequence(20, whole=True)}, {"replace": False}], ids=str
)
def test_a_reader_that_a_deletion_leaves_short_lets_the_writers_go_on(serve, shards, wanted):
    options = {"sampler": "uniform", "samples_per_insert": 2, "ratio_tolerance": 400}
    address = serve(shards=shards, **options).address
    with ar.Client(address, timeout=10) as client, ar.Client(address, timeout=0.3) as reader:
        client.insert({"version": np.zeros(100)}, episode=0)
        client.sample(32, **wanted)
        client.insert({"version": np.repeat([0.0, 1.0], [100, 12])}, episode=0, ignore_ratio=True)
        assert client.expire("version", 1) == 200
        with pytest.raises(ar.ReplayTimeout):
            reader.sample(32, **wanted)
        client.insert({"version": np.ones(50)}, episode=1)
        assert (client.sample(32, **wanted).version == 1).all()


def test_refilling_a_table_to_min_size_earns_no_samples(serve):
    address = serve(min_size=100, samples_per_insert=2, ratio_tolerance=50).address
    with ar.Client(address) as client:
        for version in range(4):
            client.expire("version", version)
            client.insert({"version": np.full(100, version)})
            client.sample(10)
        client.sample(10)
        assert_times_out(client, lambda: client.sample(10), "50 items are sampled")


def test_deleted_items_give_their_room_under_max_bytes_to_new_ones(serve):
    noise = np.random.default_rng(0).random((115, 1, 1280))
    with ar.Client(serve(max_bytes="1MiB").address) as client:
        keys = [client.insert({"id": [n], "x": noise[n]})[0] for n in range(100)]
        client.delete(keys[50:65])
        for n in range(100, 115):
            client.insert({"id": [n], "x": noise[n]})
        assert ids_in(client) == [*range(50), *range(65, 115)]


@pytest.mark.slow
@pytest.mark.service_only
def test_an_expired_item_that_a_trim_took_first_stays_gone_after_a_kill(serve, tmp_path):
    noise, options = np.random.default_rng(0).random((110, 1280)), {"max_bytes": "1MiB"}
    with ar.Client(serve(data_dir=tmp_path / "live", **options).address) as client:
        keys = [client.insert({"id": [n], "x": noise[n : n + 1]})[0] for n in range(100)]
        client.delete(keys[50:55])
        client.insert({"id": np.arange(100, 110), "x": noise[100:]})
        assert client.expire("id", 5) == 0
        left = ids_in(client)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with ar.Client(serve(data_dir=tmp_path / "killed", **options).address) as client:
        assert ids_in(client) == left


@pytest.mark.slow
@pytest.mark.service_only
def test_a_scan_misses_no_item_when_a_reader_gives_others_back_to_a_queue(serve):
    address = serve(sampler="fifo", capacity=100).address
    with ar.Client(address) as client:
        client.insert({"id": np.arange(60)})
        with ar.Learner(address, batch_size=10, prefetch=2) as learner:
            learner.sample()
            eventually(lambda: client.info().size < 50)
            pages = client.scan(page=7)
        assert [each for items in pages for each in items.data["id"]] == [*range(10, 60)]


@pytest.mark.parametrize("shards", [1, 3])
def test_of_importers_that_find_a_table_empty_one_fills_it(serve, shards, tmp_path):
    np.savez(path := tmp_path / "items.npz", id=np.arange(50))
    address, all_have_looked = serve(shards=shards).address, threading.Barrier(3)

    def restore(_):
        def progress(phase, *_):
            return phase == "checking" and all_have_looked.wait(30)

        with ar.Client(address) as client:
            return client.import_from(path, if_empty=True, progress=progress)

    with ar.Client(address) as client, ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            client.clear()
            assert sorted(pool.map(restore, range(3))) == [0, 0, 50]
            assert client.import_from(path, if_empty=True) == 0
            assert ids_in(client) == [*range(50)]


def test_a_scan_keeps_its_client_open(client, address):
    client.insert({"id": np.arange(5)})
    pages = ar.Client(address).scan(page=1)
    gc.collect()
    assert [page.data["id"].item() for page in pages] == [*range(5)]

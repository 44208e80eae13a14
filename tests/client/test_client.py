"""Inserts, keys, updates and capacity, through the plain client."""

import gc
import threading

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_same, contents, free_port, rows, shard_of
from waiting import assert_times_out

pytestmark = [pytest.mark.core, pytest.mark.both]


def ids(start, stop):
    return {"id": np.arange(start, stop)}


def live_ids(server):
    return sorted(contents(server.address).data["id"].tolist())


def test_any_nest_comes_back_as_it_went_in(sharded_client):
    rng = np.random.default_rng(0)
    data = {
        "id": np.arange(50),
        "pair": (rng.random((50, 2, 3)), {"flag": rng.random(50) < 0.5, "none": np.zeros((50, 0))}),
        "image": rng.integers(255, size=(50, 30, 30), dtype=np.uint8),
        "mass": rng.random(50),
    }
    keys = sharded_client.insert(dict(reversed(data.items())))
    assert_same(sharded_client.get(keys[::-1]), rows(data, slice(None, None, -1)))
    batch = sharded_client.sample(200)
    assert_same(batch.data, rows(data, batch.id))
    assert (batch.key == keys[batch["id"]]).all()
    assert batch.weight is batch["weight"]
    for array in (batch.key, batch.weight, batch.probability, batch.image, batch.pair[0]):
        assert array.flags.c_contiguous
        assert array.flags.writeable
    with pytest.raises(AttributeError, match="no field 'obs'; it has"):
        _ = batch.obs


def test_arrays_never_change_while_anything_refers_to_them(client):
    client.insert({"image": np.arange(9, dtype=np.uint8).repeat(40_000).reshape(9, -1)})
    held = [memoryview(client.sample(9).image[3:].T[::2]) for _ in range(3)]
    copies = [view.tobytes() for view in held]
    gc.collect()
    places = {client.sample(9).image.ctypes.data for _ in range(20)}
    assert [view.tobytes() for view in held] == copies
    assert len(places) < 5  # while the memory of those that nothing refers to is used again


def test_capacity_is_soft_until_the_hard_ceiling(serve):
    server = serve(capacity=100, hard_capacity=150, trim_every=0)
    with ar.Client(server.address) as client:
        client.insert(ids(0, 150))
        for _ in range(120):
            client.sample(1)
        assert client.info().size == 150
        client.insert(ids(150, 151))
        assert live_ids(server) == list(range(51, 151))
        client.insert(ids(151, 160))
        assert (client.trim(), client.trim()) == (9, 0)
        client.insert(ids(160, 9000))
        assert live_ids(server)[-100:] == list(range(8900, 9000))
        assert client.info().size <= 150


@pytest.mark.service_only
def test_every_shard_trims_on_the_same_batch(serve):
    server = serve(shards=3, capacity=100, hard_capacity=300, trim_every=4, epsilon=0)
    with ar.Client(server.address) as client:
        # Only one item, so only one shard, is ever drawn from.
        client.insert(ids(0, 200), np.arange(200) == 199)
        for _ in range(4):
            assert client.info().size == 200
            client.sample(2)
        assert [shard.size for shard in client.info().shards] == [34, 33, 33]
    assert live_ids(server)[:1] >= [100 - 3 * 2]  # blocks of 2 here
    assert live_ids(server)[-90:] == list(range(110, 200))


@pytest.mark.slow
@pytest.mark.service_only
def test_past_max_bytes_the_oldest_go_with_a_warning(serve, capfd):
    server = serve(shards=2, max_bytes="100kB")
    with ar.Client(server.address) as client:
        for start in range(0, 10_000, 100):
            client.insert(ids(start, start + 100))
    # An item takes 8 bytes and 24 of index, and each block 128.
    assert live_ids(server) == list(range(7200, 10_000))
    assert capfd.readouterr().err.count("share of max_bytes") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "capacity"), [(1, 1000), (3, 1000), (4, 100_003)])
def test_an_insert_of_the_capacity_survives_a_trim_whole(serve, shards, capacity):
    with ar.Client(serve(shards=shards, capacity=capacity).address) as client:
        client.insert(ids(0, capacity))
        assert client.trim() == 0


def test_many_small_writers_fill_the_shards_evenly(sharded_address, sharded_client):
    for number in range(30):
        with ar.Client(sharded_address) as writer:
            writer.insert(ids(number, number + 1))
    assert [shard.size for shard in sharded_client.info().shards] == [10, 10, 10]


def test_late_updates_are_harmless(serve):
    server = serve(capacity=4, hard_capacity=4, alpha=1, epsilon=0)
    with ar.Client(server.address) as client:
        old = client.insert(ids(0, 4), [1, 2, 3, 4])
        new = client.insert(ids(4, 7), [5, 6, 7])  # these take the slots of the first three
        assert client.update(np.tile(old, 2), [9, 9, 9, 9, 9, 9, 9, -8]) == 1
        assert contents(server.address).priorities.tolist() == [8, 5, 6, 7]
        assert client.info().stale_updates == 3
        with pytest.raises(ar.InvalidInput, match=f"{old[0]} is gone"):
            client.get(old)
        client.clear()
        newer = client.insert({"other": np.ones(4)}, 2)
        assert client.update(new, [9, 9, 9]) == 0
        assert client.info().mass == 8
        assert newer.min() > new.max()


@pytest.mark.slow
@pytest.mark.service_only
def test_keys_are_not_reused_after_a_restart_nor_shared_between_tables(serve):
    port, earlier = free_port(), []
    for _ in range(2):
        with serve(port=port, tables={"a": {}, "b": {}}) as server:
            for table in "ab":
                with ar.Client(server.address, table=table) as client:
                    keys = client.insert(ids(0, 100_000))
                    assert [client.update(k, np.ones(len(k))) for k in earlier] == [0] * len(
                        earlier
                    )
                    earlier.append(keys)


def test_an_item_with_no_priority_takes_the_highest_of_any_shard(sharded_client, sharded_address):
    first = sharded_client.insert(ids(0, 1))
    assert sharded_client.info().max_priority == 1
    with ar.Client(sharded_address) as other:
        other.update(first, [0.25])
    assert len(set(shard_of(sharded_client.insert(ids(1, 7))))) == 3
    assert contents(sharded_address).priorities.tolist() == [0.25] * 7


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_no_draws_below_min_size(serve, shards):
    server = serve(shards=shards, min_size=10)
    with ar.Client(server.address) as client:
        client.insert(ids(0, 9))
        assert_times_out(client, lambda: client.sample(1), "min_size of 10 items; it has 9")
        assert (client.info().ready, client.info().sampled) == (False, 0)
        client.insert(ids(9, 10))
        assert len(client.sample(32)) == 32
        assert (client.info().ready, client.info().sampled) == (True, 32)


@pytest.mark.service_only
def test_a_client_may_start_before_its_server(serve):
    port, keys = free_port(), []
    with ar.Client(f"localhost:{port}", timeout=0.3) as client:
        with pytest.raises(
            ar.Unavailable, match=f"0.3 s waiting for the service at localhost:{port}"
        ):
            client.info()
    with ar.Client(f"grpc://127.0.0.1:{port}") as client, ar.Actor(f"127.0.0.1:{port}") as actor:
        actor.add(0, 0, 0, 1, True)
        thread = threading.Thread(target=lambda: keys.extend(client.sample(2).key))
        thread.start()
        serve(port=port)
        thread.join()
    assert len(keys) == 2


def test_any_shards_address_finds_the_rest(sharded_client):
    addresses = [shard.address for shard in sharded_client.info().shards]
    for address in (addresses[2], " , ".join(addresses[::-1]), addresses[1:]):
        with ar.Client(address) as client:
            assert [shard.address for shard in client.info().shards] == addresses


@pytest.mark.slow
@pytest.mark.service_only
def test_a_seed_makes_the_same_calls_give_the_same_batches(serve):
    def run(seed):
        with ar.Client(serve(seed=seed, capacity=500).address) as client:
            batches = []
            for start in range(0, 2000, 200):
                client.insert(ids(start, start + 200))
                batch = client.sample(32, stratified=start % 400 == 0)
                client.update(batch, batch.id % 17)
                batches.append((batch.id.tolist(), batch.weight.tolist()))
            return batches

    assert run(0) == run(0) != run(1)


def test_clear_frees_the_schema_on_every_shard(sharded_client, sharded_address):
    with ar.Client(sharded_address) as other:
        other.insert(ids(0, 1))
        for _ in range(3):  # whichever shard the next block is for
            with pytest.raises(ar.InvalidInput, match="id is missing; x is not a field"):
                sharded_client.insert({"x": [1.0]})
        sharded_client.clear()
        sharded_client.insert({"x": [1.0]})
        with pytest.raises(ar.InvalidInput, match="x is missing"):
            other.insert(ids(0, 9))
        assert other.sample(1).x.tolist() == [1]
        assert other.info().inserted == 1


def test_a_draw_from_a_local_goes_by_its_latest_options():
    with (
        Local(sampler="uniform", capacity=4) as replay,
        ar.Learner(replay, replace=False) as learner,
    ):
        replay.configure(capacity=8)
        with ar.Client(replay) as client:
            client.insert(ids(0, 8))
        assert sorted(learner.sample(8).id) == list(range(8))

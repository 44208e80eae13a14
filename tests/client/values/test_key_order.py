"""Batches keep the dict keys in the order of the table's first insert, at every depth."""

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import apex_replay as ar
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.replay_pb2_grpc import ReplayStub
from support import assert_same, emptied, key_order, map_nest, run_command, shard_of

pytestmark = pytest.mark.both


def observation(value):
    arm = {"z": value + 3, "empty": {}, "x": value + 4}
    return {"position": value, "velocity": (value + 1, arm), "height": value + 2}


def items(count=12):
    return {"reward": np.ones(count), "obs": observation(10 * np.arange(count))}


def backwards(nest):
    if isinstance(nest, dict):
        return {name: backwards(nest[name]) for name in reversed(nest)}
    return tuple(map(backwards, nest)) if isinstance(nest, tuple) else nest


def assert_as_inserted(data, wanted=None):
    assert key_order(data) == key_order(wanted or items())
    assert_same(data["obs"], observation(data["obs"]["position"]))


@pytest.mark.slow
@given(
    shape=st.recursive(
        st.just(0),
        lambda parts: st.tuples(parts, parts) | st.dictionaries(st.text(max_size=2), parts),
        max_leaves=12,
    )
)
def test_any_nest_comes_back_in_order_with_each_value_under_its_key(shared_either, shape):
    numbers = iter(range(100))
    data = map_nest(lambda _: np.array([next(numbers)]), {"z": 0, "nest": shape, "a": 0})
    with ar.Client(emptied(shared_either)) as client:
        keys = client.insert(data)
        client.insert(backwards(data))
        for got in (client.get(keys), client.sample(1).data):
            assert key_order(got) == key_order(data)
            assert_same(got, data)


@pytest.mark.parametrize("kind", [ar.Actor, ar.SequenceActor])
def test_an_actors_nests_keep_their_order(sharded_address, kind):
    seen, extras = [], {"version": 1, "log_prob": 0.5}

    def priority_fn(data):
        seen.append(data["obs"])
        return np.ones(len(data["reward"]))

    for spell in (dict, backwards):
        with kind(sharded_address, priority_fn=priority_fn) as actor:
            for time in range(3):
                step = (spell(observation(time)), 0, 1.0, spell(observation(time + 1)), False)
                actor.add(*step, extras=spell(extras))
    with ar.Learner(sharded_address, batch_size=8) as learner:
        batch = learner.sample().apply(np.copy)
    for obs in (seen[0], batch.obs, batch.data.get("next_obs", batch.obs)):
        assert key_order(obs) == key_order(observation(0))
    assert list(batch.extras) == list(extras)
    assert list(batch.data) == sorted(batch.data)  # the actor's own names


@pytest.mark.slow
@pytest.mark.service_only
def test_a_shard_that_joins_later_takes_the_order_of_the_others(peers):
    addresses, start = peers
    first = start(2)
    with ar.Client(addresses[2]) as client:
        client.insert(items())
    start(0), start(1)
    with ar.Client(addresses[0]) as client:
        assert set(shard_of(client.insert(backwards(items())))) >= {0, 1}
    first.close()
    with ar.Client(addresses[0]) as client:
        assert_as_inserted(client.sample(8).data)


def test_after_a_clear_the_next_first_insert_sets_it_for_clients_old_and_new(sharded_address):
    with (
        ar.Client(sharded_address) as writer,
        ar.Client(sharded_address) as cleaner,
        ar.Learner(sharded_address, batch_size=4, prefetch=0) as learner,
    ):
        for data in (items(), backwards(items()), {"obs": items()["obs"], "reward": np.ones(12)}):
            cleaner.clear()
            keys = writer.insert(data)
            assert_as_inserted(learner.sample().data, data)
            assert_as_inserted(cleaner.get(keys), data)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"shards": 2}, {"sampler": "fifo"}])
@pytest.mark.service_only
def test_it_outlasts_a_restart_a_snapshot_and_an_export(serve, tmp_path, options):
    with serve(data_dir=tmp_path / "data", **options) as server:
        with ar.Client(server.address) as client:
            client.insert(items())
        assert run_command("snapshot", server.address, tmp_path / "copy").returncode == 0
        assert run_command("export", server.address, tmp_path / "items.npz").returncode == 0
    imported = serve(**options).address
    assert run_command("import", imported, tmp_path / "items.npz").returncode == 0
    reopened = [
        serve(data_dir=tmp_path / "data", **options).address,
        serve(restore=tmp_path / "copy", **options).address,
    ]
    for address in (imported, *reopened):
        with ar.Client(address) as client:
            client.insert(backwards(items()))
            assert_as_inserted(client.sample(16).data)
    with np.load(tmp_path / "items.npz") as file:
        assert [name for name in file if name.count("/") == 1] == ["obs/position", "obs/height"]


@pytest.mark.service_only
def test_on_the_wire_the_schema_is_sorted_and_the_order_is_beside_it(client, address):
    client.insert({"b": [1], "c": {"y": [2], "x": [3]}, "a": [4]})
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = ReplayStub(channel)
        said = stub.Describe(pb.DescribeRequest())
        assert [child.name for child in said.schema.children] == ["a", "b", "c"]
        assert said.key_order == [1, 2, 0, 1, 0]
        again = stub.Register(pb.RegisterRequest(schema=said.schema))
        assert (again.schema_id, again.key_order) == (said.stats.schema_id, said.key_order)
        for wrong in ([1, 2, 0], [1, 1, 0, 1, 0], [1, 2, 0, 1, 2], [1, 2, 0, 1, 0, 0]):
            with pytest.raises(grpc.RpcError, match="key_order"):
                stub.Register(pb.RegisterRequest(schema=said.schema, key_order=wrong))

"""The client's part in where=, fields=, merged offers and max_uses, over real shards."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import assert_distribution, eventually, shard_of
from waiting import assert_times_out


def test_a_moving_bound_is_never_escaped_and_nothing_is_drawn_to_be_thrown_away(sharded_address):
    with ar.Client(sharded_address) as client, ar.Learner(sharded_address, batch_size=8) as learner:
        client.insert({"version": np.arange(30)})
        for low in range(25):
            batch = learner.sample(where={"version": (low, None)})
            assert batch.version.min() >= low
            assert np.allclose(batch.probability, 1 / (30 - low))
        assert client.info().sampled == 25 * 8
        assert_times_out(
            learner,
            lambda: learner.sample(where={"version": 99}),
            "hold an item where version == 99; it has 0 among its 30 items",
        )


def test_a_filter_of_the_call_replaces_the_learner_s_own(sharded_address):
    options = {"batch_size": 64, "where": {"task": 0}, "prefetch": 4}
    with ar.Client(sharded_address) as client, ar.Learner(sharded_address, **options) as learner:
        client.insert({"task": np.arange(12) % 2})
        for where, tasks in (None, {0}), ({"task": 1}, {1}), ({}, {0, 1}), (None, {0}):
            assert set(learner.sample(where=where).task) == tasks
        with pytest.raises(ar.InvalidInput, match="'tsak'"):
            learner.sample(where={"tsak": 1})
        assert set(learner.sample().task) == {0}


@pytest.mark.slow
def test_distinct_items_of_all_shards_are_drawn_one_after_another(sharded_address):
    masses = np.array([8.0, 1, 1, 4, 2])
    options = {"batch_size": 2, "replace": False}
    with ar.Client(sharded_address) as client, ar.Learner(sharded_address, **options) as learner:
        for item, mass in enumerate(masses):
            client.insert({"id": [item]}, [mass])
        counts = np.zeros((5, 5))
        for batch in itertools.islice(learner, 2000):
            assert np.allclose(batch.probability, masses[batch.id] / 16)
            counts[tuple(batch.id)] += 1
        assert client.info().sampled <= 2 * (2000 + 64)  # and not all that were offered
    pairs = masses[:, None] / 16 * masses / (16 - masses[:, None]) * (1 - np.eye(5))
    assert_distribution(counts.reshape(-1), pairs.reshape(-1))


@pytest.mark.slow
def test_rows_that_a_spent_item_leaves_go_to_all_shards_by_their_masses(serve):
    address = serve(shards=2, max_uses=2, alpha=1, epsilon=0).address
    with ar.Client(address) as client:
        keys = np.concatenate([client.insert({"id": [item]}, [1]) for item in range(300)])
        by_shard = [keys[shard_of(keys) == shard] for shard in range(2)]
        client.update(by_shard[0][:1], [1e30])
        client.update(by_shard[1], np.full(len(by_shard[1]), 3))
        batch = client.sample(202, beta=0)
    assert batch.key[:2].tolist() == [by_shard[0][0]] * 2
    assert batch.uses[:2].tolist() == [1, 2]
    assert np.allclose(batch.probability[2:] * 1e30, np.where(shard_of(batch.key[2:]), 3, 1))

    rng = np.random.default_rng(0)

    def rows_from_shard_0():
        """By the plain rule: one draw after another."""
        masses = np.repeat([1.0, 3.0], [len(by_shard[0]) - 1, len(by_shard[1])])
        uses = np.zeros(len(masses))
        for _ in range(200):
            left = (masses * (uses < 2)).cumsum()
            uses[left.searchsorted(rng.random() * left[-1], "right")] += 1
        return uses[: len(by_shard[0]) - 1].sum()

    expected = [rows_from_shard_0() for _ in range(60)]
    found = np.count_nonzero(shard_of(batch.key[2:]) == 0)
    assert abs(found - np.mean(expected)) < 7 * np.std(expected) < 200 - np.mean(expected)


@pytest.mark.parametrize(
    "fields",
    [
        ["reward"],
        ["obs.desired_goal", "discount"],
        ["action"],
        ["next_obs.achieved_goal", "reward"],
    ],
)
def test_relabelled_rows_are_the_same_with_fewer_fields(fields):
    def reward(achieved, desired, info):
        return (achieved == desired) * info["bonus"]

    def last_batch(**how):
        goals = {"achieved_goal": np.arange(6), "desired_goal": np.full(6, -1)}
        steps = {"obs": goals, "next_obs": goals, "action": np.arange(6), "reward": np.zeros(6)}
        steps |= {"terminated": np.arange(6) == 5, "truncated": np.zeros(6, bool)}
        with Local(min_size=1, seed=0) as replay, ar.Client(replay) as client:
            client.insert(steps | {"extras": {"bonus": np.full(6, 7.0)}}, episode="a")
            window = ar.Hindsight(compute_reward=reward, gamma=0.5)
            return [client.sample(16, window=window, **how) for _ in range(2)][1].data

    whole = last_batch()
    part = last_batch(fields=fields)
    assert whole["reward"].max() == 7
    assert set(part) == {name.split(".")[0] for name in fields}
    for name in fields:
        top, _, inner = name.partition(".")
        got, expected = part[top], whole[top]
        if inner:
            assert list(got) == [inner]
            got, expected = got[inner], expected[inner]
        assert got.tolist() == expected.tolist()


def test_a_wrong_field_is_refused_before_it_uses_an_item_up():
    with Local(min_size=1, max_uses=2) as replay, ar.Client(replay) as client:
        client.insert({"id": [5], "other": [0]})
        for fields, why in (["di"], "'di'"), (["uses"], "add a field"):
            with pytest.raises(ar.InvalidInput, match=why):
                client.sample(1, fields=fields)
        batches = [client.sample(1, fields=["id"]) for _ in range(2)]
        assert [list(batch.data) for batch in batches] == [["id"], ["id"]]
        assert [batch.uses.item() for batch in batches] == [1, 2]


def test_a_table_in_order_mixes_by_shares_and_not_as_one_memory():
    tables = {"best": {"sampler": "top", "min_size": 1}, "all": {"min_size": 1, "max_uses": 1}}
    with Local(tables=tables) as replay:
        for table in tables:
            with ar.Client(replay, table=table) as client:
                client.insert({"id": np.arange(4)}, np.arange(1, 5))
        with ar.Learner(replay, table={"best": 1, "all": 1}, batch_size=4) as learner:
            batches = [learner.sample() for _ in range(2)]
        for batch in batches:
            assert sorted(batch.id[batch.table == 0]) == [2, 3]
            assert (batch.weight[batch.table == 0] == 1).all()
            assert (batch.uses == batch.table).all()
        assert sorted(np.concatenate([b.id[b.table == 1] for b in batches])) == [0, 1, 2, 3]
        with (
            ar.Learner(replay, table=list(tables)) as learner,
            pytest.raises(ar.InvalidInput, match="cannot be one memory"),
        ):
            learner.sample()


@pytest.mark.slow
def test_batches_that_were_drawn_ahead_use_nothing_up_in_a_snapshot_or_a_close(serve, tmp_path):
    server = serve(shards=3, min_size=1, max_uses=1)
    with ar.Client(server.address) as client:
        client.insert({"id": np.arange(60)}, np.arange(1, 61))
        with ar.Learner(server.address, batch_size=5, prefetch=4) as learner:
            used = learner.sample().id.tolist()
            eventually(lambda: client.info().size <= 60 - 20)
            client.snapshot(tmp_path / "replay")
            used += learner.sample().id.tolist()
        assert sorted(used + client.sample(50).id.tolist()) == list(range(60))
        assert client.info().size == 0
    with Local(restore=tmp_path / "replay") as replay, ar.Client(replay) as client:
        assert sorted(used[:5] + client.sample(55).id.tolist()) == list(range(60))


@pytest.mark.slow
def test_a_ratio_does_not_count_fresh_batches_that_were_given_up(serve):
    server = serve(shards=3, min_size=4, samples_per_insert=4, ratio_tolerance=8)
    options = {"batch_size": 4, "prefetch": 4, "fresh_first": True, "timeout": 20}
    with ar.Client(server.address) as client, ar.Learner(server.address, **options) as learner:
        client.insert({"id": np.arange(64)}, ignore_ratio=True)
        for _ in range(40):  # 40 * (4 + 2) is all that 60 inserts earn
            learner.sample()
            learner.sample(2)
        assert client.info().sampled > 240
        learner.sample(4)
        learner.sample(4)
        assert_times_out(learner, learner.sample, "waiting for actors to add")


@pytest.mark.parametrize(
    ("table", "options", "why"),
    [({"max_uses": 2}, {}, "has max_uses"), ({}, {"fresh_first": True}, "2 workers would serve")],
)
def test_a_data_loader_s_workers_refuse_batches_that_are_counted(monkeypatch, table, options, why):
    in_a_worker = SimpleNamespace(get_worker_info=lambda: SimpleNamespace(num_workers=2))
    with Local(**table) as replay, ar.Learner(replay, **options) as learner:
        monkeypatch.setitem(sys.modules, "torch.utils.data", in_a_worker)
        with pytest.raises(ar.InvalidInput, match=why):
            iter(learner)
        monkeypatch.undo()


@pytest.mark.slow
def test_a_learner_that_waits_for_matches_lets_actors_past_the_ratio(serve):
    server = serve(shards=3, min_size=2, samples_per_insert=4, ratio_tolerance=8)
    with (
        ar.Client(server.address) as client,
        ar.Learner(server.address, batch_size=2) as learner,
        ThreadPoolExecutor(1) as pool,
    ):
        client.insert({"version": np.zeros(30, int)}, ignore_ratio=True)
        learner.sample(where={"version": 0})
        inserted = pool.submit(client.insert, {"version": [1]})
        assert learner.sample(where={"version": 1}).version.tolist() == [1, 1]
        inserted.result()

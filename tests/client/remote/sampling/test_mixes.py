"""Batches from several tables: in fixed shares, or as one memory."""

import copy
import itertools

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local
from support import add_counting, assert_distribution, eventually, kill_shard, shard_of
from waiting import assert_times_out

pytestmark = pytest.mark.both
TABLES = {"online": {}, "demos": {}}
SIZES = {"online": 12, "demos": 6}


def fill(address):
    """Returns each table's masses, which are unequal among shards too."""
    masses = []
    for table, size in SIZES.items():
        with ar.Client(address, table=table) as client:
            keys = client.insert({"id": np.arange(size)})
            masses.append((size + 4 * np.arange(size)) * np.array([5, 1, 2])[shard_of(keys)])
            client.update(keys, masses[-1])
    return masses


@pytest.mark.slow
@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_each_table_fills_its_share_by_its_own_law(serve, shards, stratified):
    address = serve(shards=shards, alpha=1, epsilon=0, tables=TABLES).address
    laws = [masses / masses.sum() for masses in fill(address)]
    options = {"batch_size": 22, "stratified": stratified, "prefetch": 128}
    with ar.Learner(address, table={"online": 3, "demos": 1}, **options) as learner:
        batches = list(itertools.islice(learner, 400))
    tables, ids = (np.array([batch[name] for batch in batches]) for name in ("table", "id"))
    assert_distribution(np.bincount(tables.sum(axis=1))[5:], [0.5, 0.5])  # of the 5.5 from demos
    assert_distribution(tables.sum(axis=0), np.full(22, 1 / 22))
    for table, law in enumerate(laws):
        assert_distribution(np.bincount(ids[tables == table]), law)
        for batch in batches[:20]:
            own = law[batch.id[batch.table == table]]
            np.testing.assert_allclose(batch.probability[batch.table == table], own)
            np.testing.assert_allclose(
                batch.weight[batch.table == table], (own / own.min()) ** -0.4, 1e-6
            )


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_list_of_tables_is_one_memory(serve, shards, stratified):
    address = serve(shards=shards, alpha=1, epsilon=0, tables=TABLES).address
    law = np.concatenate(fill(address))
    law, options = law / law.sum(), {"batch_size": 32, "stratified": stratified, "prefetch": 128}
    with ar.Learner(address, table=["online", "demos"], **options) as learner:
        batches = list(itertools.islice(learner, 400))
    ids = np.concatenate([batch.id + 12 * batch.table for batch in batches])
    assert_distribution(np.bincount(ids), law)
    np.testing.assert_allclose(np.concatenate([batch.probability for batch in batches]), law[ids])


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("normalize", ["none", "memory"])
@pytest.mark.parametrize("table", [["online", "demos"], {"online": 1, "demos": 1}])
def test_weights(serve, table, normalize):
    address = serve(shards=3, alpha=1, epsilon=0, tables=TABLES).address
    masses = fill(address)
    memories = [np.concatenate(masses)] if isinstance(table, list) else masses
    weights = np.concatenate(
        [(own / (own.mean() if normalize == "none" else own.min())) ** -0.5 for own in memories]
    )
    with ar.Learner(address, table=table, batch_size=40, beta=0.5, normalize=normalize) as learner:
        batch = learner.sample()
    np.testing.assert_allclose(batch.weight, weights[batch.id + 12 * batch.table], 1e-6)


@pytest.mark.parametrize("shards", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_updates_go_to_each_rows_own_table(serve, shards):
    address = serve(shards=shards, epsilon=0, sampler="uniform", tables=TABLES).address
    fill(address)
    with ar.Learner(address, table=["demos", "online"], batch_size=18, replace=False) as learner:
        batch = learner.sample()
        errors = 1000 + batch.id + 100 * batch.table
        moved = copy.deepcopy(batch).apply(lambda array: array * 0)
        learner.update(moved, errors)
        with pytest.raises(ar.InvalidInput, match="give update\\(\\) the batch"):
            learner.update(batch.key, errors)
        learner.publish({"w": 1})
    for index, table in enumerate(["demos", "online"]):
        with ar.Client(address, table=table) as client:
            drawn = client.sample(SIZES[table], replace=False)
            assert (drawn.priority == 1000 + drawn.id + 100 * index).all()
            assert client.info().stale_updates == 0
            assert bool(client.fetch_params()) == (index == 0)
            with pytest.raises(ar.InvalidInput, match="is a mix of the tables"):
                client.update(batch, errors)


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("shards", [1, 3])
def test_one_memory_needs_its_min_size_only_in_all(serve, shards):
    address = serve(shards=shards, tables={"online": {"min_size": 5}, "demos": {}}).address
    with ar.Client(address, table="demos") as demos, ar.Client(address, table="online") as online:
        demos.insert({"id": np.arange(4)})
        with ar.Learner(address, table=["online", "demos"], batch_size=4) as learner:
            why = "'online' with 'demos' to reach its min_size of 5 items; it has 4"
            assert_times_out(learner, learner.sample, why)
        demos.insert({"id": [4]})
        with ar.Learner(address, table=["online", "demos"], batch_size=4) as learner:
            assert (learner.sample().table == 1).all()
        with ar.Learner(address, table={"online": 0, "demos": 1}, batch_size=4) as learner:
            assert (learner.sample().table == 1).all()
        online.insert({"id": [9]})
        with ar.Learner(address, table=["online", "demos"], batch_size=6) as learner:
            assert sorted(learner.sample().id) == [0, 1, 2, 3, 4, 9]
        with ar.Learner(address, table={"demos": 1, "online": 1}, batch_size=4) as learner:
            assert_times_out(learner, learner.sample, "table 'online' to reach its min_size of 5")


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("shards", [1, 3])
def test_a_table_keeps_its_ratio_in_a_mix(serve, shards):
    paced = {"samples_per_insert": 2, "min_size": 6, "ratio_tolerance": 12}
    address = serve(shards=shards, tables={"online": paced, "demos": {}}).address
    fill(address)
    with ar.Learner(address, table={"online": 1, "demos": 1}, batch_size=8) as learner:
        for _ in range(6):  # 2 * (12 - 6) + 12 items, at 4 a batch
            learner.sample()
        assert_times_out(learner, learner.sample, "actors to add to table 'online'")


@pytest.mark.slow
@pytest.mark.parametrize("table", [["online", "demos"], {"online": 1, "demos": 1}])
def test_windows_are_cut_in_each_table(serve, table):
    address = serve(shards=2, tables=TABLES).address
    for index, name in enumerate(TABLES):
        with ar.StepActor(address, table=name) as actor:
            add_counting(actor, 40, start=1000 * index, episode=10)
    with ar.Learner(
        address, table=table, batch_size=28, window=ar.Sequence(4, whole=True)
    ) as learner:
        batch = learner.sample()
    assert (batch.obs == batch.obs[:, :1] + np.arange(5)).all()
    assert (batch.obs[:, 0] // 1000 == batch.table).all()
    np.testing.assert_allclose(batch.probability, 1 / (56 if isinstance(table, list) else 28))


@pytest.mark.parametrize(
    ("online", "demos", "message"),
    [
        ({"x": [1]}, {"x": [1.0]}, "'demos' cannot be mixed with table 'online'.*x is float64"),
        ({"x": [1]}, {"x": [[1]]}, r"x is int64 of shape \(1,\)"),
        ({"x": [1], "y": [1]}, {"x": [1]}, "y is missing"),
        ({"table": [1]}, {"table": [1]}, "adds a field 'table'"),
    ],
)
def test_tables_that_differ_are_refused_by_name(serve, online, demos, message):
    address = serve(tables=TABLES).address
    for table, data in zip(TABLES, (online, demos), strict=True):
        ar.Client(address, table=table).insert(data)
    with ar.Learner(address, table=list(TABLES), batch_size=1) as learner:
        with pytest.raises(ar.InvalidInput, match=message):
            learner.sample()


def test_a_queue_or_an_unknown_table_is_refused(serve):
    address = serve(tables={"a": {}, "queue": {"sampler": "fifo"}}).address
    for other, message in ("queue", "is a queue"), ("b", "no table 'b'"):
        with (
            pytest.raises(ar.InvalidInput, match=message),
            ar.Learner(address, table=["a", other]) as learner,
        ):
            learner.sample()


@pytest.mark.parametrize(
    "table", [[], {}, ["a", "a"], [1], {"a": -1, "b": 2}, {"a": 0}, {"a": np.nan}, {"a", "b"}]
)
def test_bad_mixes_are_refused_at_once(table):
    with pytest.raises(ar.InvalidInput, match="table"):
        ar.Learner("localhost:1", table=table)


def test_a_seed_repeats_a_mix_on_a_local():
    def run(seed):
        with Local(tables=TABLES, seed=seed) as replay:
            fill(replay)
            learner = ar.Learner(replay, table={"online": 2, "demos": 1}, batch_size=8)
            return [
                (batch.id + 12 * batch.table).tolist() for batch in itertools.islice(learner, 5)
            ]

    assert run(1) == run(1) != run(2)


@pytest.mark.slow
@pytest.mark.service_only
def test_a_mix_goes_on_through_a_kill_and_closes_every_connection(serve, tmp_path):
    server = serve(shards=2, tables=TABLES, data_dir=tmp_path)
    fill(server.address)
    with ar.Learner(server.address, table=list(TABLES), batch_size=200) as learner:
        learner.sample()
        kill_shard(server, 1)
        for _ in range(3):
            eventually(lambda: len(set(learner.sample().key)) == 18)
    links = [link for cluster in learner._backend.clusters for link in cluster.shards]
    assert [link.transport._channel for link in links] == [None] * 4

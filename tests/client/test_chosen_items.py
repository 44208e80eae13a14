"""The laws of `where`, of the sampler "top" and of replace=False, at 1 and 3 shards."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import apex_replay as ar
from apex_replay_server import Local, Server
from support import assert_distribution, shard_of
from waiting import assert_times_out

ALPHA = 0.7
IDS = np.arange(60)
VERSIONS = IDS * 7 % 10


@pytest.fixture(
    scope="module",
    params=["local", *(pytest.param(shards, marks=pytest.mark.slow) for shards in (1, 3))],
)
def replay(request):
    options = {"alpha": ALPHA, "epsilon": 0, "writable": "score", "capacity": 10_000, "seed": 0}
    if request.param == "local":
        with Local(**options) as local:
            yield local, local
    else:
        with Server(port=0, shards=request.param, **options) as server:
            yield server, server.address


@pytest.fixture
def client_for(replay):
    """Empties the table, gives it a sampler, and returns a client and the address."""
    holder, address = replay
    with ar.Client(address, timeout=20) as client:

        def with_sampler(sampler):
            client.clear()
            holder.configure(sampler=sampler)
            return client, address

        yield with_sampler


def insert(client, ids, **how):
    data = {"id": ids, "version": ids * 7 % 10, "extras": {"task": ids % 2 == 0}}
    return client.insert(data | {"score": np.full(len(ids), np.nan, np.float32)}, **how)


def filled(client, count=60):
    """Returns the keys and the priorities, which are far higher on some shards."""
    keys = np.concatenate([insert(client, ids) for ids in np.array_split(IDS[:count], 6)])
    priorities = (np.random.default_rng(0).permutation(count) / count + 1) * (
        1 + 2 * shard_of(keys)
    )
    client.update(keys, priorities)
    return keys, priorities


def masses_among(matches, sampler, keys, priorities):
    """The plain model. A rank counts the matching items of one shard."""
    is_above = (priorities[:, None] <= priorities) & (shard_of(keys)[:, None] == shard_of(keys))
    ranks = np.maximum((is_above & matches).sum(1), 1)
    masses = {"uniform": 1, "proportional": priorities**ALPHA, "rank": ranks**-ALPHA}
    return masses[sampler] * matches.astype(float)


@pytest.mark.parametrize("sampler", ["proportional", "uniform", "rank"])
def test_a_filter_gives_the_law_of_a_table_of_just_its_items(client_for, sampler):
    client, _ = client_for(sampler)
    keys, priorities = filled(client)
    for where, matches in [
        ({"version": (4, None)}, VERSIONS >= 4),
        ({"version": (2, 6), "extras.task": True}, np.isin(VERSIONS, [2, 4, 6])),
    ]:
        masses = masses_among(matches, sampler, keys, priorities)
        chances = masses / masses.sum()
        for normalize, least in ("none", 1 / matches.sum()), ("memory", chances[matches].min()):
            batch = client.sample(
                5000, where=where, stratified=False, beta=0.5, normalize=normalize
            )
            assert_distribution(np.bincount(batch.id, minlength=len(IDS)), chances)
            assert_allclose(batch.probability, chances[batch.id], 1e-12)
            assert_allclose(batch.weight, (chances[batch.id] / least) ** -0.5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["proportional", "uniform", "rank"])
def test_without_replacement_each_item_is_drawn_from_those_left(client_for, sampler):
    client, address = client_for(sampler)
    keys, priorities = filled(client, 6)
    masses = masses_among(IDS[:6] > 0, sampler, keys, priorities)
    first = masses / masses.sum()
    how = {"replace": False, "stratified": False, "where": {"id": (1, None)}, "prefetch": 256}
    with ar.Learner(address, batch_size=2, **how) as learner:
        batches = list(itertools.islice(learner, 800))
    pairs = np.array([batch.id for batch in batches])
    in_turn = first[:, None] * first / (1 - first[:, None]) * (1 - np.eye(6))
    assert_distribution(np.bincount(pairs @ [6, 1], minlength=36), in_turn.ravel())
    assert_allclose([batch.probability for batch in batches], first[pairs], 1e-12)


def test_without_replacement_masses_may_differ_hugely_and_none_is_not_drawn(client_for):
    client, _ = client_for("proportional")
    keys, _ = filled(client, 6)
    client.update(keys, [1e-60, 1e60, 0, 1e-20, 1e20, 1])
    assert client.sample(5, replace=False, beta=0).id.tolist() == [1, 4, 5, 3, 0]
    assert_times_out(client, lambda: client.sample(6, replace=False), "above 0")
    client.update(keys, np.zeros(6))
    assert sorted(client.sample(6, replace=False).id) == [*range(6)]


def test_top_gives_the_highest_priorities_and_of_equals_the_newest(client_for):
    client, _ = client_for("top")
    keys = np.concatenate([insert(client, ids) for ids in IDS[:, None]])
    assert client.sample(7).id.tolist() == [*range(59, 52, -1)]
    priorities = np.random.default_rng(0).integers(4, size=len(IDS)) * (1 + shard_of(keys) // 2)
    client.update(keys, priorities)
    best = np.argsort(priorities, kind="stable")[::-1]
    for normalize in "batch", "memory", "none":
        batch = client.sample(50, normalize=normalize)
        assert batch.id.tolist() == best[:50].tolist()
        assert (batch.weight == 1).all()
    matching = best[VERSIONS[best] >= 7]
    assert client.sample(9, where={"version": (7, None)}).id.tolist() == matching[:9].tolist()
    assert client.info().sampled == 7 + 150 + 9
    assert_times_out(
        client, lambda: client.sample(19, where={"version": (7, None)}), "version >= 7"
    )


def test_a_filter_on_a_written_field_holds_at_the_draw(client_for):
    client, address = client_for("proportional")
    keys, _ = filled(client)
    has_score = {"score": (None, None)}
    assert_times_out(client, lambda: client.sample(1, where=has_score), "score is not NaN")
    client.write(keys[:20], {"score": np.arange(20) / 10})
    with ar.Learner(address, batch_size=500, where=has_score) as learner:
        assert set(learner.sample().id) == set(range(20))
        assert set(learner.sample(where={"score": (0.3, 0.7)}).id) == set(range(3, 8))
    client.write(keys[[3, 40]], {"score": np.array([0, 0.5])})
    assert set(client.sample(500, where={"score": (0.3, 0.7)}).id) == {4, 5, 6, 7, 40}
    pages = client.scan(where={"score": (0.3, 0.7)})
    assert sorted(np.concatenate([page.data["id"] for page in pages])) == [4, 5, 6, 7, 40]


def test_a_filter_tests_the_drawn_step_of_a_window(client_for):
    client, _ = client_for("proportional")
    for episode in range(6):
        insert(client, IDS[10 * episode :][:10], episode=episode, last=episode < 5)
    where = {"id": (18, 52)}
    batch = client.sample(2000, window=ar.Sequence(4, whole=True), where=where)
    starts = [step for step in range(18, 53) if step % 10 <= 6]
    assert set(batch.id[:, 0]) == set(starts)
    assert_allclose(batch.probability, 1 / len(starts))
    batch = client.sample(3, window=ar.Episode(), where=where, replace=False)
    assert sorted(batch.id.tolist()) == IDS[20:50].reshape(3, 10).tolist()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("verison", "no such field. It can test 'extras.task', 'score', 'version'"),
        ("extras", "a branch"),
        ("obs", r"float32 of shape \(3,\)"),
        ("note", "text"),
    ],
)
def test_a_field_that_cannot_be_tested_is_refused_by_name(client_for, name, why):
    client, _ = client_for("proportional")
    data = {"version": [1], "extras": {"task": [1]}, "obs": np.ones((1, 3), "f"), "note": ["a"]}
    client.insert(data | {"score": [0.0]})
    for call in client.sample, lambda _, where: list(client.scan(where=where)):
        with pytest.raises(ar.InvalidInput, match=f"'{name}', but .*{why}"):
            call(1, where={name: 1})
    assert client.info().sampled == 0


def test_a_queue_scans_by_a_filter_but_refuses_to_draw_by_one():
    with Local(sampler="fifo") as replay, ar.Client(replay) as client:
        insert(client, IDS[:20])
        (page,) = client.scan(where={"version": 7})
        assert page.data["id"].tolist() == [1, 11]
        with pytest.raises(ar.InvalidInput, match="queue"):
            client.sample(1, where={"version": 7})


def test_a_draw_sees_the_steps_that_an_actor_has_just_added():
    with Local() as replay, ar.StepActor(replay) as actor, ar.Client(replay) as client:
        for step in range(12):
            obs = np.float32([step])
            actor.add(obs, step, 0.0, obs + 1, False)
            assert client.sample(4).action.max() <= step
            assert set(client.sample(4, where={"action": (step, None)}).action) == {step}


@pytest.mark.slow
@pytest.mark.both
def test_cold_items_are_filtered_too(serve, tmp_path):
    address = serve(data_dir=tmp_path, max_bytes=4 << 20, max_disk_bytes=1 << 30).address
    rng = np.random.default_rng(0)
    with ar.Client(address, timeout=20) as client:
        for ids in np.arange(3000).reshape(30, 100):
            client.insert({"id": ids, "noise": rng.random((100, 500))})
        assert client.info().cold_bytes
        assert set(client.sample(200, where={"id": (5, 9)}).id) == set(range(5, 10))


def test_the_memory_of_filters_counts_against_max_bytes():
    with Local(max_bytes=2 << 20) as replay, ar.Client(replay) as client:
        for ids in np.arange(60_000).reshape(60, -1):
            client.insert({"id": ids})
        size = client.info().size
        assert client.sample(1, where={"id": 59_999}).id.tolist() == [59_999]
        assert client.info().size < 0.7 * size


def test_a_filter_narrows_each_table_of_a_mix():
    with Local(tables={"a": {}, "b": {}}) as replay:
        for table, ids in ("a", IDS[:20]), ("b", IDS[20:]):
            with ar.Client(replay, table=table) as client:
                insert(client, ids)
        mix = {"a": 0.25, "b": 0.75}
        with ar.Learner(replay, table=mix, batch_size=400, where={"version": 7}) as learner:
            counts = np.bincount(learner.sample().id, minlength=len(IDS))
    assert counts[VERSIONS == 7].tolist() == [50, 50, 75, 75, 75, 75]

"""Client.epoch gives each item once, whatever the shards, the ranks and the changes meanwhile."""

import itertools

import numpy as np
import pytest
from scipy import stats

import apex_replay as ar
from apex_replay._epoch import _batch_sizes
from apex_replay_core import limits
from apex_replay_server import Local

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service]
on_a_local = pytest.mark.parametrize("transport", ["local"])


def ids(batches):
    return [int(each) for batch in batches for each in batch.id.reshape(len(batch), -1)[:, 0]]


def filled(client, items=100):
    for start in range(0, items, 10):
        numbers = np.arange(start, start + 10)
        client.insert({"id": numbers, "task": numbers % 3}, numbers**2)
    return client


def test_each_item_comes_once_and_nothing_counts_as_drawn(client):
    batches = list(filled(client).epoch(32))
    assert [len(batch) for batch in batches] == [32, 32, 32, 4]
    assert sorted(ids(batches)) == list(range(100)) != ids(batches)
    for batch in batches:
        np.testing.assert_allclose(batch.priority, batch.id**2, atol=1e-5)
        assert (batch.weight == 1).all()
        assert (batch.probability == 0.01).all()
        assert np.array_equal(client.get(batch)["id"], batch.id)
    assert client.info().sampled == 0


@pytest.mark.service_only
def test_shards_are_shuffled_together_and_ranks_share_them(sharded_client, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_ITEMS", 16)  # so that the keys take several pages
    client = filled(sharded_client, 200)
    firsts = itertools.islice(client.epoch(16, seed=0), 3)
    assert len({key & 0xFF for batch in firsts for key in batch.key}) == 3
    parts = [list(client.epoch(16, seed=1, rank=rank, world_size=3)) for rank in range(3)]
    assert len({len(part) for part in parts}) == 1
    assert sorted(ids(itertools.chain(*parts))) == list(range(200))


def test_it_holds_what_was_there_at_the_call_less_what_goes(client):
    keys = client.insert({"id": np.arange(40)})
    epoch = client.epoch(8, seed=0)
    client.insert({"id": np.arange(40, 50)})
    first = ids([next(epoch)])
    gone = [each for each in range(40) if each not in first][:-3]
    client.delete(keys[gone])
    rest = list(epoch)
    assert sorted(first + ids(rest) + gone) == list(range(40))
    assert all(len(batch) for batch in rest)


def test_a_filter_and_values_are_as_at_each_batch(serve):
    with ar.Client(serve(writable=["task"]).address) as client:
        keys = client.insert({"id": np.arange(30), "task": np.arange(30) % 3, "x": np.zeros(30)})
        epoch = client.epoch(4, where={"task": (1, 2)}, fields=["id", "task"])
        client.write(keys[[1, 2, 3]], {"task": np.array([0, 1, 1])})
        batches = list(epoch)
    assert sorted(ids(batches)) == [each for each in range(2, 30) if each % 3]
    assert all(set(batch.data) == {"id", "task"} for batch in batches)
    assert [b.task[b.id == 2].item() for b in batches if 2 in b.id] == [1]


def test_windows_are_cut_only_where_a_draw_could_cut_them(client):
    keys = client.insert({"id": np.arange(5)}, episode="a", last=True)
    client.insert({"id": np.arange(5, 7)}, episode="b", last=True)
    client.insert({"id": np.arange(7, 11)}, episode="open")
    assert sorted(ids(client.epoch(3, window=ar.Sequence(3)))) == list(range(11))
    assert sorted(ids(client.epoch(3, window=ar.Sequence(3, whole=True)))) == [0, 1, 2, 7, 8]
    (batch,) = client.epoch(3, window=ar.Episode())
    order = batch.id[:, 0].argsort()
    assert batch.id[order].tolist() == [[0, 1, 2, 3, 4], [5, 6, 0, 0, 0]]
    assert batch.step_key[order[0]].tolist() == keys.tolist()


@pytest.mark.service_only
@on_a_local
def test_a_seed_gives_the_same_epoch_in_another_run_and_every_order_is_as_likely(client):
    def epoch(source, seed, **ranks):
        return ids(source.epoch(10, seed=seed, **ranks))

    filled(client, 10)
    with Local() as replay, ar.Client(replay) as other:
        filled(other, 10)
        assert epoch(client, 5) == epoch(other, 5) != epoch(other, 6)
        assert epoch(client, 5, world_size=2) == epoch(other, 5, world_size=2)
    assert epoch(client, None) != epoch(client, None)
    firsts = [epoch(client, seed, world_size=2)[0] for seed in range(200)]
    assert stats.chisquare(np.bincount(firsts, minlength=10)).pvalue > 0.01


@pytest.mark.service_only
@on_a_local
def test_ranks_stay_disjoint_when_the_table_changes_between_their_starts(client):
    keys = client.insert({"id": np.arange(100)})
    first = ids(client.epoch(10, seed=3, world_size=2))
    client.delete(keys[[0, 50, 51]])
    client.insert({"id": np.arange(100, 107)})
    second = ids(client.epoch(10, seed=3, rank=1, world_size=2))
    assert not set(first) & set(second)
    assert set(first + second) >= set(range(100)) - {0, 50, 51}


def test_ranks_keep_in_step_with_empty_batches_if_they_must(client):
    client.insert({"id": np.arange(2), "text": ["a", "b"]})
    parts = [list(client.epoch(4, seed=0, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted([len(batch) for batch in part] for part in parts) == [[0], [1], [1]]


@pytest.mark.service_only
def test_batch_sizes_add_up_and_are_empty_only_for_want_of_items():
    for items, more, size in itertools.product(range(25), range(3), (1, 2, 7)):
        count = -(-items // size) + more
        sizes = _batch_sizes(items, count, size)
        assert (len(sizes), sum(sizes)) == (count, items)
        assert all(int(items >= count) <= each <= size for each in sizes)


def test_an_empty_table_gives_no_batch_and_bad_arguments_are_refused_at_the_call(client):
    assert list(client.epoch(4)) == []
    filled(client, 10)
    for options, problem in [
        ({"world_size": 2}, "same seed"),
        ({"world_size": 2, "rank": 2, "seed": 0}, "rank"),
        ({"where": {"tsak": 1}}, "tsak"),
        ({"fields": ["di"]}, "di"),
        ({"window": ar.Sequence(2)}, "holds episodes"),
    ]:
        with pytest.raises(ar.InvalidInput, match=problem):
            client.epoch(4, **options)


def test_get_follows_a_table_that_another_client_has_cleared(client, address):
    """A get goes by the schema that it last heard of, until an answer shows another."""
    with ar.Client(address) as other:
        for data in {"a": [1], "b": [2]}, {"b": [3], "a": [4]}, {"c": [0.5]}:
            other.clear()
            keys = other.insert(data)
            got = client.get(keys)
            assert [(name, own.tolist()) for name, own in got.items()] == list(data.items())
        other.clear()
        with pytest.raises(ar.InvalidInput, match="is empty"):
            client.get(keys)

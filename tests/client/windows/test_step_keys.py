"""`batch.step_key` names each step of a Sequence."""

import numpy as np
import pytest

import apex_replay as ar

pytestmark = [pytest.mark.both, pytest.mark.slow_on_a_service]


@pytest.mark.parametrize("shards", [1, 2])
def test_each_step_has_the_key_that_its_insert_returned(serve, shards):
    address = serve(shards=shards).address
    with ar.Client(address) as client:
        parts = np.arange(1, 61).reshape(10, 6)
        keys = np.concatenate([client.insert({"x": x}, episode=x % 3) for x in parts])
        key_of = np.append(-1, keys)  # by x, which is 0 in padding
        window = ar.Sequence(3, burn_in=2)
        for gone in (keys[:0], keys[10:40]):  # so many holes make the table renumber its items
            client.delete(gone)
            with ar.Learner(address, batch_size=50, window=window) as learner:
                batches = [learner.sample() for _ in range(3)]
            for batch in (*batches, client.sample(200, window=window).apply(np.copy)):
                assert batch.step_key.tolist() == key_of[batch.x].tolist()
                assert batch.step_key[:, 2].tolist() == batch.key.tolist()
                assert "step_key" not in batch.data
        assert not hasattr(client.sample(2), "step_key")


def test_a_field_of_that_name_is_not_hidden(serve):
    with ar.Client(serve().address) as client:
        client.insert({"step_key": [7, 8]}, episode=0)
        batch = client.sample(1, window=ar.Sequence(2, whole=True))
        assert batch.step_key.tolist() == batch.apply(np.copy).step_key.tolist() == [[7, 8]]


def test_a_numpy_string_names_the_same_episode_as_a_plain_one(client):
    keys = [
        *client.insert({"x": [1]}, episode="a"),
        *client.insert({"x": [2]}, episode=np.str_("a")),
    ]
    assert client.sample(1, window=ar.Sequence(2, whole=True)).step_key.tolist() == [keys]

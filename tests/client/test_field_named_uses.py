"""max_uses adds a field to each batch, so the items cannot have one of that name."""

import pytest

import apex_replay as ar
from apex_replay_server import Local


def test_the_first_insert_is_refused(serve):
    with ar.Client(serve(max_uses=2).address) as client:
        with pytest.raises(ar.InvalidInput, match="max_uses adds a field 'uses'"):
            client.insert({"uses": [7]})
        client.insert({"extras": {"uses": [7]}})
        batch = client.sample(1)
        assert (batch.uses.tolist(), batch.extras["uses"].tolist()) == ([1], [7])


def test_configure_is_refused_and_changes_nothing():
    with Local() as replay, ar.Client(replay) as client:
        client.insert({"uses": [7]})
        with pytest.raises(ar.InvalidInput, match="max_uses adds a field 'uses'"):
            replay.configure(max_uses=2)
        assert client.sample(3).uses.tolist() == [7, 7, 7]

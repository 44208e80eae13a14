"""A learner's state by itself. test_exact_resume.py has it with snapshots and actors."""

import json

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local

pytestmark = pytest.mark.both


def beta_of(batch):
    """For a table of two items, of masses 1 and 4."""
    return round(float(-np.log(batch.weight.min()) / np.log(4)), 3)


def test_schedules_go_on_from_the_batches_that_were_handed_out(address, client):
    client.insert({"id": [0, 1]}, [1, 4])
    options = {"batch_size": 64, "beta": ar.Linear(0, 1, 10), "prefetch": 8}
    with ar.Learner(address, **options) as learner:
        assert [beta_of(learner.sample()) for _ in range(3)] == [0, 0.1, 0.2]
    state = json.loads(json.dumps(learner.state_dict()))
    with ar.Learner(address, **options) as resumed:
        for _ in range(2):  # the second time, it has batches ready
            resumed.load_state_dict(state)
            assert [beta_of(resumed.sample()) for _ in range(2)] == [0.3, 0.4]


@pytest.mark.service_only
def test_the_generator_goes_on_and_needs_no_service(sharded_address, sharded_client):
    for _ in range(3):
        sharded_client.insert({"id": np.arange(10)})
    with ar.Learner(sharded_address, batch_size=5, prefetch=0) as learner:
        learner.sample()
        state = learner.state_dict()
        expected = [learner.sample().key % 256 for _ in range(4)]  # each row's shard
    with ar.Learner(sharded_address, batch_size=5, prefetch=0) as resumed:
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        np.testing.assert_array_equal([resumed.sample().key % 256 for _ in range(4)], expected)


def test_a_wrong_state_is_refused_and_changes_nothing():
    with Local(tables={"a": {}, "b": {}}) as replay:
        for table in "ab":
            ar.Client(replay, table=table).insert({"id": [0]})
        learner = ar.Learner(replay, table=["a", "b"])
        learner.sample()
        good = learner.state_dict()
        other = good | {"batches": 9}
        cases = [
            (None, r"state is None, but must be a result of Learner.state_dict\(\)"),
            ({"learner": good}, "must be a result of Learner"),
            (other | {"kind": "Actor"}, "is 'Actor', but must be 'Learner'"),
            (other | {"version": 2}, "is 2, but this release reads up to 1"),
            (good | {"batches": -1}, r"state\['batches'\] is -1"),
            ({"kind": "Learner", "version": 1, "batches": 9}, "has no 'generator'"),
            (other | {"generator": {}}, r"state\['generator'\] is \{\}"),
            (other | {"generator": good["generator"] | {"state": "f" * 33}}, "not as state_dict"),
        ]
        for state, message in cases:
            with pytest.raises(ar.InvalidInput, match=message):
                learner.load_state_dict(state)
            assert learner.state_dict() == good

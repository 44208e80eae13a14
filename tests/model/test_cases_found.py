"""Combinations that few seeds of the model meet, each with its right result."""

import numpy as np
import pytest

import apex_replay as ar
import apex_replay_server
from apex_replay_server import Local, Server


def test_a_snapshot_of_a_table_that_was_emptied_after_a_filtered_draw_opens(tmp_path):
    with Local(max_uses=1) as replay, ar.Client(replay) as client:
        client.insert({"task": [1, 1]})
        client.sample(2, where={"task": 1})
        client.snapshot(tmp_path / "snapshot")
    with Local(restore=tmp_path / "snapshot") as replay, ar.Client(replay) as client:
        client.insert({"task": [1, 2]})
        assert client.sample(1, where={"task": 2}).task.tolist() == [2]


def test_nothing_is_fresh_again_after_a_reshard_to_as_many_shards(tmp_path):
    options = {"batch_size": 4, "fresh_first": True}
    with Local(data_dir=tmp_path / "old") as replay, ar.Client(replay) as client:
        client.insert({"x": [1, 2, 3]})
        with ar.Learner(replay, **options) as learner:
            learner.sample()
    apex_replay_server.reshard(tmp_path / "old", tmp_path / "new", 1)
    with Local(data_dir=tmp_path / "new") as replay, ar.Learner(replay, **options) as resumed:
        resumed.load_state_dict(learner.state_dict())
        assert not resumed.sample().fresh.any()
        with ar.Client(replay) as client:
            client.insert({"x": [4]})
        batch = resumed.sample()
        assert batch.x[batch.fresh].tolist() == [4]


def test_ranks_under_a_filter_are_those_of_a_first_draw_while_items_are_used_up():
    with Local(sampler="rank", alpha=1, max_uses=2, seed=0) as replay, ar.Client(replay) as client:
        client.insert({"rank": np.arange(1, 11)}, np.arange(10.0, 0, -1))
        batch = client.sample(8, where={"rank": (None, 4)})
        assert batch.probability == pytest.approx(1 / batch.rank / (1 + 1 / 2 + 1 / 3 + 1 / 4))


def test_a_reshard_of_a_snapshot_gives_out_no_key_of_the_run_that_went_on(tmp_path):
    with Local(data_dir=tmp_path / "run") as replay, ar.Client(replay) as client:
        client.insert({"x": [1, 2, 3]})
        client.snapshot(tmp_path / "snapshot")
        later_keys = client.insert({"x": [4, 5, 6]})
    apex_replay_server.reshard(tmp_path / "snapshot", tmp_path / "new", 1)
    with Local(data_dir=tmp_path / "new") as replay, ar.Client(replay) as client:
        assert client.update(later_keys, [1.0] * 3) == 0


@pytest.mark.slow
def test_an_item_that_was_used_up_does_not_count_as_deleted_after_a_restart(tmp_path):
    with (
        Server(port=0, data_dir=tmp_path, max_uses=1) as server,
        ar.Client(server.address) as client,
    ):
        keys = client.insert({"x": [1, 2, 3]})
        client.sample(1)  # the shard keeps it until the client's next draw
        assert client.delete(keys) == 2
    with Local(data_dir=tmp_path) as replay, ar.Client(replay) as client:
        assert (client.info().deleted, client.info().used_up) == (2, 1)

"""Combinations that few seeds of the model meet, each with its right result."""

import apex_replay as ar
import apex_replay_server
from apex_replay_server import Local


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

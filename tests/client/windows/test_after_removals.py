"""Windows hold only live steps of their own episode, after trims and deletions together."""

import numpy as np
import pytest

import apex_replay as ar

pytestmark = pytest.mark.both


def test_a_deletion_after_a_trim_links_no_other_episode(serve):
    with ar.Client(serve(capacity=8, trim_every=0, hard_capacity=100).address) as client:
        client.insert({"x": np.array([100])}, episode="A")
        keys = client.insert({"x": np.arange(200, 205)}, episode="B")
        client.insert({"x": np.arange(101, 104)}, episode="A")
        assert client.trim() == 1
        assert client.delete(keys[2:3]) == 1
        batch = client.sample(64, window=ar.Sequence(2, burn_in=2))
        assert set(map(tuple, batch.x.tolist())) == {
            (0, 0, 200, 201),
            (0, 200, 201, 0),
            (0, 0, 203, 204),
            (0, 203, 204, 0),
            (0, 0, 101, 102),
            (0, 101, 102, 103),
            (101, 102, 103, 0),
        }


@pytest.mark.parametrize("runs", [10, 70])  # few enough to walk along, and too many
def test_goals_stay_in_their_episode_while_steps_expire(serve, runs):
    envs = np.arange(16).repeat(3)
    address = serve(capacity=16 * 20 + 5, trim_every=0, hard_capacity=10_000).address
    with ar.Client(address) as client:
        for run in range(runs):
            steps = 3 * run + np.arange(len(envs)) % 3
            goals = np.stack([envs, steps], axis=1)
            obs = {"achieved_goal": goals, "desired_goal": goals * 0}
            data = {name: np.zeros(len(envs), bool) for name in ("terminated", "truncated")}
            data |= {"obs": obs, "next_obs": obs, "action": envs, "reward": envs * 0.0}
            client.insert(data | {"version": (steps + envs) % 10}, episode=envs)
        client.trim()
        oldest = next(client.scan(page=30))
        assert client.delete(oldest.key[oldest.data["version"] < 1]) > 0
        assert client.expire("version", 1) > 0
        window = ar.Hindsight(lambda achieved, *_: achieved[:, 0] * 0, strategy="episode", share=1)
        batch = client.sample(4096, window=window)
    own, goal = batch.obs["achieved_goal"], batch.obs["desired_goal"]
    assert (goal[:, 0] == own[:, 0]).all()
    # Every tenth step of an environment has expired, which ended an episode.
    assert (goal.sum(axis=1) // 10 == own.sum(axis=1) // 10).all()
    assert (goal.sum(axis=1) % 10 > 0).all()

"""An insert stores NaN like any other value. Only a window that computes with one is refused."""

import numpy as np
import pytest

import apex_replay as ar

pytestmark = [pytest.mark.core, pytest.mark.both]
NAN = np.float32("nan")


def test_episodes_that_begin_with_a_row_of_nan_come_back_as_they_went_in(client):
    episode = {  # as TD-MPC2 lays one out
        "obs": np.arange(4, dtype=np.float32),
        "action": np.array([[NAN, NAN], [1, 2], [3, 4], [5, 6]], np.float32),
        "reward": np.array([NAN, 1, 2, 3], np.float32),
        "terminated": np.array([NAN, 0, 0, 1], np.float32),
    }
    client.insert(episode, episode="worker")
    client.insert(episode, episode="worker")
    batch = client.sample(16, window=ar.Sequence(4, whole=True))
    for name, column in episode.items():
        np.testing.assert_array_equal(batch[name], np.stack([column] * 16))


def test_plain_items_may_have_any_reward(client):
    rewards = np.array([NAN, np.inf, 1], np.float32)
    stored = client.get(client.insert({"reward": rewards}))
    np.testing.assert_array_equal(stored["reward"], rewards)


def steps(**changes):
    goals = {"achieved_goal": np.zeros(3), "desired_goal": np.zeros(3)}
    flags = {"terminated": np.zeros(3), "truncated": np.zeros(3), "step_discount": np.ones(3)}
    rest = {"obs": goals, "next_obs": goals, "action": np.full(3, NAN), "reward": [1.0, 2, 4]}
    return flags | rest | changes


WINDOWS = [ar.NStep(2, gamma=0.5), ar.Hindsight(lambda *_: 1 / 0, gamma=0.5, share=0)]


@pytest.mark.parametrize("window", WINDOWS, ids=["NStep", "Hindsight"])
@pytest.mark.parametrize(
    ("field", "value", "result"),
    [
        ("reward", NAN, "reward"),
        ("reward", -np.inf, "reward"),
        ("step_discount", NAN, "discount"),
        ("terminated", NAN, "discount"),
        ("truncated", NAN, "discount"),
    ],
)
def test_a_transition_that_is_computed_from_nan_is_refused(client, window, field, value, result):
    data = steps()
    data[field][2] = value
    keys = client.insert(data, [0, 0, 1], episode=0)
    with pytest.raises(ar.InvalidInput, match=f"the {result} of .* at key {keys[2]} .*{field}"):
        client.sample(4, window=window)
    client.delete(keys[2:])
    client.update(keys[:2], [0, 1])
    batch = client.sample(4, window=window)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([2] * 4, [0.5] * 4)


def test_a_learner_goes_on_after_such_a_window(address, client):
    keys = client.insert(steps(reward=[1, NAN, 3e37]), [1, 0, 0], episode=0)
    with ar.Learner(address, batch_size=4, window=WINDOWS[0], prefetch=0) as learner:
        with pytest.raises(ar.InvalidInput, match=f"reward of the NStep window at key {keys[0]}"):
            learner.sample()
        client.update(keys, [0, 0, 1])
        assert learner.sample().reward.tolist() == [np.float32(3e37)] * 4

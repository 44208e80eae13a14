"""Hindsight takes its goals from the drawn step's own episode, by the strategy's law."""

import itertools

import numpy as np
import pytest

import apex_replay as ar
from histories import expected_window, live_parts, make_episodes
from support import assert_distribution, assert_same, rows, sealing_every

pytestmark = [pytest.mark.core, pytest.mark.both]


def distance(achieved, goal, info):
    assert len(info["late"]) == len(goal)
    return (achieved - goal)[:, 0]


def is_reached(achieved, goal, info):
    return (achieved == goal).all(axis=1)


def fill(address, lengths, kind="goals"):
    episodes = make_episodes(lengths, kind)
    with sealing_every(3), ar.StepActor(address) as actor:
        for step in itertools.chain(*episodes):
            step.add_to(actor)
    return episodes


@pytest.mark.slow_on_a_service
@pytest.mark.parametrize("kind", ["goals", "picture goals"])
@pytest.mark.parametrize("compute_terminated", [None, is_reached])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_rows_are_steps_with_a_goal_of_their_episode(serve, kind, strategy, compute_terminated):
    address = serve(capacity=21, hard_capacity=100).address
    episodes = fill(address, [10, 1, 7, 9], kind)
    with ar.Client(address) as client:
        client.trim()
        window = ar.Hindsight(distance, 0.5, strategy, 0.7, compute_terminated)
        batch, places = client.sample(150, window=window), live_parts(address, episodes)
    for row, number in enumerate(batch.action.tolist()):
        (part, t), got = places[number], rows(batch.data, row)
        item = expected_window(ar.NStep(1, 0.5), part, t) | {"relabelled": got["relabelled"]}
        if got["relabelled"]:
            goal = got["obs"]["desired_goal"]
            choices = {"future": part[t:], "final": part[-1:], "episode": part}[strategy]
            assert any((step.next_obs["achieved_goal"] == goal).all() for step in choices)
            item |= {name: item[name] | {"desired_goal": goal} for name in ("obs", "next_obs")}
            item["reward"] = np.float32(number + 1 - goal[0])
            if compute_terminated:
                item["terminated"] = item["reward"] == 0
                item["discount"] = np.float32(0.5 * part[t].discount * (item["reward"] != 0))
        assert_same(got, item)


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_the_law_of_the_goals(address, client, strategy):
    fill(address, [8])
    batch = client.sample(20_000, window=ar.Hindsight(distance, strategy=strategy, share=0.75))
    goals = np.where(batch.relabelled, batch.obs["desired_goal"][:, 0] - 1, 8).astype(int)
    law = np.triu(np.ones((8, 8))) if strategy == "future" else np.ones((8, 8))
    law = np.c_[0.75 * law / law.sum(axis=1, keepdims=True), np.full(8, 0.25)] / 8
    assert_distribution(np.bincount(batch.action * 9 + goals, minlength=72), law.ravel())


def test_a_share_of_0_calls_nothing(address, client):
    fill(address, [4])
    batch = client.sample(9, window=ar.Hindsight(lambda *_: 1 / 0, share=0))
    assert not batch.relabelled.any()
    assert (batch.discount[batch.terminated] == 0).all()


def test_goals_may_have_other_names_dtypes_and_be_nests(client):
    obs = {"at": {"x": np.arange(3.0)}, "to": {"x": np.full(3, 9, np.float32)}}
    next_obs = obs | {"at": {"x": np.arange(3.0) + 1}}
    flags = {"terminated": [0, 0, 1], "truncated": [0, 0, 0]}
    client.insert(
        {"obs": obs, "next_obs": next_obs, "action": [0] * 3, "reward": [0] * 3, **flags}, episode=0
    )
    window = ar.Hindsight(
        lambda at, to, info: to["x"] - at["x"] + len(info),
        0.5,
        "final",
        1,
        achieved="at",
        desired="to",
    )
    batch = client.sample(3, window=window)
    assert_same(batch.obs["to"], {"x": np.full(3, 3, np.float32)})
    assert_same(batch.reward, (2 - batch.obs["at"]["x"]).astype(np.float32))


def _stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("reward", lambda *_: 0.0, ar.InvalidInput, r"returned shape \(\), but must return \(8,\)"),
        ("reward", lambda a, *_: a, ar.InvalidInput, r"returned shape \(8, 2\)"),
        ("reward", lambda *_: np.full(8, np.nan), ar.InvalidInput, r"compute_reward\[0\] is nan"),
        ("reward", lambda *_: None, ar.InvalidInput, "result of compute_reward is None"),
        ("reward", lambda *_: 1 / 0, ZeroDivisionError, "called compute_reward.* with 8 rows"),
        ("reward", _stop, ar.InvalidInput, "compute_reward raised StopIteration"),
        ("terminated", lambda *_: True, ar.InvalidInput, "compute_terminated returned one value"),
        ("terminated", distance, ar.InvalidInput, "compute_terminated is"),
    ],
)
def test_a_wrong_function_is_named_and_the_learner_goes_on(address, name, wrong, error, message):
    fill(address, [30])
    right = {"reward": distance, "terminated": is_reached}
    functions = right | {name: wrong}
    window = ar.Hindsight(
        lambda *given: functions["reward"](*given),
        share=1,
        compute_terminated=lambda *given: functions["terminated"](*given),
    )
    with ar.Learner(address, batch_size=8, window=window) as learner:
        with pytest.raises(error, match=message):
            next(learner)
        functions = right
        batch = next(learner)
        assert (batch.reward == batch.action + 1 - batch.obs["desired_goal"][:, 0]).all()
        learner.update(batch, batch.reward)


def insert_goals(client, achieved, desired):
    obs = {"achieved_goal": achieved, "desired_goal": desired}
    numbers = dict.fromkeys(["action", "reward", "terminated", "truncated"], [0] * len(desired))
    client.insert({"obs": obs, "next_obs": obs, **numbers}, episode=0)


@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize("dtypes", ["i8 f8", "i4 f4", "u1 i2", "f8 f4", "? u1"])
def test_a_goal_keeps_its_value_in_another_dtype(client, dtypes, size):
    achieved, desired = dtypes.split()
    insert_goals(client, np.ones((3, size), achieved), np.zeros((3, size), desired))
    batch = client.sample(3, window=ar.Hindsight(lambda a, b, _: (a == b).all(axis=1), share=1))
    assert_same(batch.obs["desired_goal"], np.ones((3, size), desired))
    assert batch.reward.all()


@pytest.mark.parametrize("dtypes", ["f8 i8", "i8 i4", "u1 i1", "u1 ?"])
def test_a_goal_that_may_not_fit_is_refused(client, dtypes):
    insert_goals(client, *(np.ones((3, 2), dtype) for dtype in dtypes.split()))
    with pytest.raises(ar.InvalidInput, match=r"table 'replay': .* give both goals one dtype"):
        client.sample(3, window=ar.Hindsight(is_reached))

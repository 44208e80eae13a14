"""Checks each row of a batch against the model: its probability, its weight and its window."""

import math
from collections import Counter

import numpy as np

import apex_replay as ar
from model import rows
from support import assert_same, map_nest

BETA = 0.5


def goal_reward(achieved_goal, desired_goal, info):
    return (desired_goal - achieved_goal)[:, 0]


def check_law(world, batch, window, options):
    law = world.table.probabilities(window)
    drawn = _drawn(world, batch)
    assert all(law.get(item) for item in drawn), "an item was drawn that has no chance"
    probability = np.array([law[item] for item in drawn])
    np.testing.assert_allclose(batch.probability, probability, rtol=1e-9)
    assert batch.priority.tolist() == [item.priority for item in drawn]
    weight_of_one = {
        "batch": probability.min(),
        "memory": min(filter(None, law.values())),
        "none": 1 / len(law),
    }[options["normalize"]]
    np.testing.assert_allclose(batch.weight, (probability / weight_of_one) ** -BETA, rtol=1e-5)
    counts = Counter(drawn)
    if not options["replace"]:
        assert len(counts) == len(drawn), "an item was drawn twice"
    elif options["stratified"]:
        # An item's mass covers whole strata, and part of one more at each end. Its shard's number
        # of rows is rounded too.
        slack = 2 if world.service.shards == 1 else 3
        assert all(abs(counts[item] - chance * len(drawn)) <= slack for item, chance in law.items())


def check_data(world, batch, window):
    expected = {
        type(None): _items,
        ar.NStep: _transitions,
        ar.Sequence: _sequences,
        ar.Hindsight: _relabelled,
    }[type(window)]
    assert_same(batch.data, expected(world, _drawn(world, batch), window, batch))


def _drawn(world, batch):
    assert world.table.items.keys() >= set(batch.key.tolist()), "an item was drawn that is gone"
    return [world.table.items[key] for key in batch.key.tolist()]


def _items(world, drawn, *_):
    return world.fields([item.value for item in drawn])


def _transitions(world, drawn, window, _):
    """The rewards, the discounts and gamma are such that every sum is exact."""
    rewards, discounts, lasts = [], [], []
    for item in drawn:
        reward, discount = 0.0, 1.0
        for step in item.steps_from_here(window.n):
            reward += discount * rows.reward(step.value)
            discount *= window.gamma * rows.step_discount(step.value)
        rewards.append(reward)
        discounts.append(0.0 if rows.is_terminated(step.value) else discount)
        lasts.append(step)
    data, last = _items(world, drawn), _items(world, lasts)
    del data["step_discount"]
    data |= {name: last[name] for name in ("next_obs", "terminated", "truncated")}
    return data | {"reward": np.float32(rewards), "discount": np.float32(discounts)}


def _sequences(world, drawn, window, _):
    values = np.zeros((len(drawn), window.burn_in + window.length + 1), np.int64)  # 0 for no step
    stops = []
    for row, item in zip(values, drawn, strict=True):
        before, rest = item.steps_before(window.burn_in), item.steps_from_here(window.length)
        stops.append(window.burn_in + len(rest))
        row[window.burn_in - len(before) : stops[-1]] = [step.value for step in before + rest]

    def padded(column):
        column = column.copy()
        column[values == 0] = 0
        return column

    data, every_row = map_nest(padded, world.fields(values)), np.arange(len(drawn))
    obs, next_obs = data.pop("obs"), data.pop("next_obs")
    for name, column in obs.items():
        column[every_row, stops] = next_obs[name][every_row, np.subtract(stops, 1)]
    return map_nest(lambda column: column[:, :-1], data | {"mask": values > 0}) | {"obs": obs}


def _relabelled(world, drawn, window, batch):
    """Any goal that the strategy allows is right."""
    data = _transitions(world, drawn, ar.NStep(1, window.gamma), batch)
    (relabelled,) = batch.relabelled.nonzero()
    # Hoeffding's bound, for a chance of 1e-9.
    assert abs(len(relabelled) - window.share * len(drawn)) <= math.sqrt(11 * len(drawn))
    goals, allowed = batch.obs["desired_goal"][relabelled], {}
    for item in set(drawn):
        steps = item.steps_from_here()
        steps = {"future": steps, "final": steps[-1:], "episode": item.steps_before() + steps}
        allowed[item] = {rows.next_state(step.value) for step in steps[window.strategy]}
    for row, goal in zip(relabelled.tolist(), goals[:, 0].tolist(), strict=True):
        assert goal in allowed[drawn[row]], f"{drawn[row]} has a goal from another episode"
    data["obs"]["desired_goal"][relabelled] = data["next_obs"]["desired_goal"][relabelled] = goals
    data["reward"][relabelled] = goal_reward(
        data["next_obs"]["achieved_goal"][relabelled], goals, {}
    )
    return data | {"relabelled": batch.relabelled}

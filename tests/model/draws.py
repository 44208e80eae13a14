"""Checks each row of a batch against the model: its probability, its weight and its window."""

import math
from collections import Counter

import numpy as np

import apex_replay as ar
from model import plain, rows
from support import assert_same, map_nest

BETA = 0.5


def goal_reward(achieved_goal, desired_goal, info):
    return (desired_goal - achieved_goal)[:, 0]


def drawn_items(world, batch):
    assert world.table.items.keys() >= set(batch.key.tolist()), "an item was drawn that is gone"
    return [world.table.items[key] for key in batch.key.tolist()]


# Which items


def check_law(world, batch, window, options, fresh=0):
    """The first `fresh` rows are not drawn by the law."""
    law = world.table.probabilities(window, options["where"])
    drawn = drawn_items(world, batch)
    assert law.keys() >= set(drawn), "an item was drawn that fails the filter, or has no window"
    assert batch.priority.tolist() == [item.priority for item in drawn]
    is_top = world.table.option("sampler") == "top"
    if is_top or not options["replace"]:
        assert len(set(drawn)) == len(drawn), "an item was drawn twice"
    certain = len(drawn) if is_top else fresh
    assert set(batch.weight[:certain]) | set(batch.probability[:certain]) <= {1}
    if is_top:
        _check_highest(drawn[fresh:], law.keys() - drawn[:fresh])
    elif fresh < len(drawn):
        _check_weights(batch, slice(fresh, None), drawn, law, options["normalize"])
        if options["replace"] and options["stratified"] and not world.table.option("max_uses"):
            _check_strata(world, drawn[fresh:], law)


def _check_highest(drawn, choices):
    ranked = plain.highest_first(choices)
    assert [item.priority for item in drawn] == [item.priority for item in ranked[: len(drawn)]]
    for shard in {item.shard for item in drawn}:  # between shards, ties go by their clocks
        own = [item for item in drawn if item.shard == shard]
        assert own == [item for item in ranked if item.shard == shard][: len(own)]


def _check_weights(batch, at_random, drawn, law, normalize):
    probability = np.array([law[item] for item in drawn])[at_random]
    assert probability.all(), "an item was drawn that has no chance"
    np.testing.assert_allclose(batch.probability[at_random], probability, rtol=1e-9)
    weight_of_one = {
        "batch": probability.min(),
        "memory": min(filter(None, law.values())),
        "none": 1 / len(law),
    }[normalize]
    weight = (probability / weight_of_one) ** -BETA
    np.testing.assert_allclose(batch.weight[at_random], weight, rtol=1e-5)


def _check_strata(world, drawn, law):
    # An item's mass covers whole strata, and part of one more at each end. Its shard's number
    # of rows is rounded too.
    slack = 2 if world.service.shards == 1 else 3
    counts = Counter(drawn)
    assert all(abs(counts[item] - chance * len(drawn)) <= slack for item, chance in law.items())


def count_uses(world, batch):
    """Checks the batch's `uses`, and removes from the model what it has used up."""
    table = world.table
    if not (limit := table.option("max_uses")):
        assert not np.any(getattr(batch, "uses", 0))  # which a mix has for its other tables
        return
    drawn = drawn_items(world, batch)
    for uses, item in sorted(zip(batch.uses.tolist(), drawn, strict=True), key=lambda row: row[0]):
        assert item.uses < uses <= (limit if item.may_have_more_uses else item.uses + 1)
        assert uses <= limit, "an item was drawn too often"
        item.uses, item.may_have_more_uses = uses, False
    table.use_up([item for item in dict.fromkeys(drawn) if item.uses == limit])


# Their data


def check_batch(world, batch, window, fields):
    drawn = drawn_items(world, batch)
    data = {name: own for name, own in batch.data.items() if name not in ("uses", "fresh", "table")}
    check_data(world, drawn, data, window, fields)
    if isinstance(window, ar.Sequence | ar.Episode):
        keys = [[step.key if step else -1 for step in row] for row in _steps(drawn, window)]
        assert batch.step_key.tolist() == keys


def check_data(world, drawn, data, window, fields):
    expected = {
        type(None): _items,
        ar.NStep: _transitions,
        ar.Sequence: _sequences,
        ar.Episode: _sequences,
        ar.Hindsight: _relabelled,
    }[type(window)]
    assert_same(data, rows.only(expected(world, drawn, window, data), fields))


def _items(world, drawn, *_):
    return world.fields([item.marks for item in drawn])


def _transitions(world, drawn, window, _):
    """The rewards, the discounts and gamma are such that every sum is exact."""
    rewards, discounts, lasts = [], [], []
    for item in drawn:
        reward, discount = 0.0, 1.0
        for step in item.steps_from_here(window.n):
            reward += discount * rows.reward(step.marks.reward)
            discount *= window.gamma * rows.step_discount(step.value)
        rewards.append(reward)
        discounts.append(0.0 if rows.is_terminated(step.value) else discount)
        lasts.append(step)
    data, last = _items(world, drawn), _items(world, lasts)
    del data["step_discount"]
    data |= {name: last[name] for name in ("next_obs", "terminated", "truncated")}
    return data | {"reward": np.float32(rewards), "discount": np.float32(discounts)}


def _steps(drawn, window):
    """Each window's steps, with None for padding."""
    if isinstance(window, ar.Episode):
        found = [item.episode() for item in drawn]
        length = max(map(len, found))
    else:
        length, found = window.burn_in + window.length, []
        for item in drawn:
            before = item.steps_before(window.burn_in)
            padding = [None] * (window.burn_in - len(before))
            found.append(padding + before + item.steps_from_here(window.length))
    return [row + [None] * (length - len(row)) for row in found]


def _sequences(world, drawn, window, _):
    steps = _steps(drawn, window)
    marks = np.array([[step.marks if step else rows.PADDING for step in row] for row in steps])
    mask = marks[..., 0] > 0

    def padded(column):
        if not isinstance(column, ar.Ragged):  # whose rows for padding are empty already
            column = column.copy()
            column[~mask] = 0
        return column

    data, every_row = map_nest(padded, world.fields(marks)), np.arange(len(drawn))
    stops = mask.argmax(axis=1) + mask.sum(axis=1)
    for name, later in data.pop("next_obs").items():
        column = np.concatenate([data["obs"][name], np.zeros_like(later[:, :1])], axis=1)
        column[every_row, stops] = later[every_row, stops - 1]
        data["obs"][name] = column
    return _rows_at(data | {"mask": mask}, dict(getattr(window, "at", None) or {}), mask.shape)


def _rows_at(data, at, shape, name=""):
    if isinstance(data, dict):
        return {key: _rows_at(own, at, shape, f"{name}{key}.") for key, own in data.items()}
    branches = [branch for branch in at if rows.is_under(name[:-1], [branch])]
    if not branches:
        return data
    kept = list(at[max(branches, key=len)])
    if isinstance(data, ar.Ragged):
        return data[np.arange(len(data)).reshape(shape)[:, kept]]
    return data[:, kept]


def _relabelled(world, drawn, window, got):
    """Any goal that the strategy allows is right."""
    data = _transitions(world, drawn, ar.NStep(1, window.gamma), got)
    (relabelled,) = got["relabelled"].nonzero()
    # Hoeffding's bound, for a chance of 1e-9.
    assert abs(len(relabelled) - window.share * len(drawn)) <= math.sqrt(11 * len(drawn))
    goals, allowed = got["obs"]["desired_goal"][relabelled], {}
    for item in set(drawn):
        steps = item.steps_from_here()
        steps = {"future": steps, "final": steps[-1:], "episode": item.episode()}
        allowed[item] = {rows.next_state(step.value) for step in steps[window.strategy]}
    for row, goal in zip(relabelled.tolist(), goals[:, 0].tolist(), strict=True):
        assert goal in allowed[drawn[row]], f"{drawn[row]} has a goal from another episode"
    data["obs"]["desired_goal"][relabelled] = data["next_obs"]["desired_goal"][relabelled] = goals
    data["reward"][relabelled] = goal_reward(
        data["next_obs"]["achieved_goal"][relabelled], goals, {}
    )
    return data | {"relabelled": got["relabelled"]}

"""Made-up episodes, and plain reconstructions of the windows that are cut from them."""

import dataclasses
import itertools

import numpy as np

import apex_replay as ar
from reference import Step, sequences, transitions
from support import assert_same, contents, map_nest, rows

_PICTURES = np.random.default_rng(0).integers(0, 256, (64, 12, 16), np.uint8)
_PICTURES[1:, 2:] = _PICTURES[0, 2:]  # so that most are stored as changes to the one before
# From the number of an observation, to it.
OBSERVATIONS = {
    "number": lambda n: np.int64(n),
    "vector": lambda n: np.arange(n, n + 20, dtype=np.float32),
    "stack": lambda n: _PICTURES[np.arange(n, n + 4) % 64],
    "woven": lambda n: np.moveaxis(_PICTURES[np.arange(n, n + 4) % 64], 0, -1).copy(),
    "nest": lambda n: {"z": (np.int8(n % 100), np.full(9, n)), "a": _PICTURES[n % 64]},
    "goals": lambda n: {
        "observation": np.float32(n),
        "desired_goal": np.array([-1.0, -2.0]),
        "achieved_goal": np.array([n, n + 0.5]),
    },
    "picture goals": lambda n: {
        "observation": np.float32(n),
        "desired_goal": np.full(80, -1),
        "achieved_goal": np.full(80, n),
    },
}


def make_episodes(lengths, kind="number", first=0):
    """Each step's action is a number of its own. Two in three episodes end by termination."""
    episodes, number, observe = [], first, OBSERVATIONS[kind]
    for index, length in enumerate(lengths):
        ends = [(False, False)] * (length - 1) + [(index % 3 != 1, index % 3 == 1)]
        episodes.append(
            [
                Step(
                    *(observe(n), np.int64(n), float(np.float32(np.sin(n))), observe(n + 1), *end),
                    discount=(1.0, 0.75, 1.0)[n % 3],
                    extras={"late": np.float32(-n)},
                )
                for n, end in enumerate(ends, number)
            ]
        )
        number += length + 5
    return episodes


def as_stored(step):
    return {
        "obs": step.obs,
        "action": step.action,
        "reward": np.float32(step.reward),
        "next_obs": step.next_obs,
        "terminated": np.bool_(step.terminated),
        "truncated": np.bool_(step.truncated),
        "step_discount": np.float32(step.discount),
        "extras": step.extras,
    }


def live_parts(address, episodes):
    """By each live step's number: the live steps around it on its shard, and its place there."""
    stored = contents(address)
    shard_of = dict(zip(stored.data["action"].tolist(), (stored.keys % 256).tolist(), strict=True))
    places = {}
    for episode in episodes:
        part, last_shard = [], None
        for step in episode:
            if (shard := shard_of.get(int(step.action))) != last_shard:
                part, last_shard = [], shard
            if shard:
                places[int(step.action)] = (part, len(part))
                part.append(step)
    assert places.keys() == shard_of.keys()
    return places


def expected_window(window, part, t):
    if window is None:
        return as_stored(part[t])
    if isinstance(window, ar.NStep):
        return next(transitions(part[t:], window.n, window.gamma))[0]
    start = max(t - window.burn_in, 0)
    # The discounts ride along as the only extras that `sequences` knows of.
    steps = [
        dataclasses.replace(step, extras=(step.extras, np.float32(step.discount)))
        for step in part[start : t + window.length]
    ]
    made = sequences(steps, window.length, max(t - start, 1), window.burn_in)
    item = next(itertools.islice(made, 1 if t > start else 0, None))[0]
    item["extras"], item["step_discount"] = item["extras"]
    return item


def is_whole(window, part, t):
    return window.burn_in <= t <= len(part) - window.length


def drawn_steps(batch, window):
    return (
        batch.action[:, window.burn_in] if isinstance(window, ar.Sequence) else batch.action
    ).tolist()


def assert_windows(address, episodes, windows, draws=48):
    """Draws some of each window, and compares them with what the live steps give."""
    places = live_parts(address, episodes)
    with ar.Client(address, timeout=20) as client:
        assert client.info().episodes == len({id(part) for part, _ in places.values()})
        for window in windows:
            needs_whole = getattr(window, "whole", False)
            eligible = [p for p in places.values() if not needs_whole or is_whole(window, *p)]
            if not eligible:
                continue
            batch = client.sample(draws, window=window)
            np.testing.assert_allclose(batch.probability, 1 / len(eligible))
            for row, number in enumerate(drawn_steps(batch, window)):
                assert_same(rows(batch.data, row), expected_window(window, *places[number]))
                assert not needs_whole or batch.mask[row].all()


def insert_steps(client, steps, names):
    columns = map_nest(lambda *values: np.stack(values), *map(as_stored, steps))
    return client.insert(columns, episode=names)

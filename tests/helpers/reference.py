"""Plain reconstructions of what actors must store, one episode at a time. Slow and obvious."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from support import assert_same, contents, map_nest, rows, stacked


@dataclass
class Step:
    obs: Any
    action: Any
    reward: float
    next_obs: Any
    terminated: bool
    truncated: bool
    q_values: Any = None
    next_q_values: Any = None
    priority: Any = None
    discount: float = 1.0
    extras: Any = None
    state: Any = None

    def __post_init__(self):
        self.__dict__.update(copy.deepcopy(self.__dict__))

    def add_to(self, actor):
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.discount == 1:
            del given["discount"]
        actor.add(**given)


def episodes_of(steps):
    """One environment's steps as episodes. An unfinished last one ends as truncated."""
    episodes = [[]]
    for step in steps:
        episodes[-1].append(step)
        if step.terminated or step.truncated:
            episodes.append([])
    if episodes[-1]:
        episodes[-1][-1] = copy.copy(episodes[-1][-1])
        episodes[-1][-1].truncated = True
    return [episode for episode in episodes if episode]


def transitions(episode, n_step, gamma):
    """Each item, and its TD error or None."""
    for t, step in enumerate(episode):
        window, reward, discount = episode[t : t + n_step], 0.0, 1.0
        for each in window:
            reward += discount * np.float64(each.reward)
            discount *= gamma * each.discount
        last = window[-1]
        discount *= not last.terminated
        item = {
            "obs": step.obs,
            "action": step.action,
            "reward": np.float32(reward),
            "discount": np.float32(discount),
            "next_obs": last.next_obs,
            "terminated": np.bool_(last.terminated),
            "truncated": np.bool_(last.truncated),
        }
        if step.extras is not None:
            item["extras"] = step.extras
        error = step.priority
        if error is None and step.q_values is not None:
            seen = [each.q_values for each in episode[t : t + len(window) + 1]]
            next_q = [q for q in (*seen, last.next_q_values) if q is not None][-1]
            chosen = step.q_values[step.action] if np.ndim(step.q_values) else step.q_values
            error = reward + discount * float(np.max(next_q)) - float(chosen)
        yield item, error


def sequences(episode, length, period, burn_in):
    """Each item, and its TD error or None."""

    def padded(values, start, stop):
        zero = map_nest(np.zeros_like, values[0])
        return stacked([values[t] if 0 <= t < len(values) else zero for t in range(start, stop)])

    observations = [step.obs for step in episode] + [episode[-1].next_obs]
    columns = {
        "action": [step.action for step in episode],
        "reward": [np.float32(step.reward) for step in episode],
        "terminated": [np.bool_(step.terminated) for step in episode],
        "truncated": [np.bool_(step.truncated) for step in episode],
        "mask": [np.True_] * len(episode),
    }
    if episode[0].extras is not None:
        columns["extras"] = [step.extras for step in episode]
    for s in range(0, len(episode), period):
        item = {name: padded(values, s - burn_in, s + length) for name, values in columns.items()}
        item["obs"] = padded(observations, s - burn_in, s + length + 1)
        if episode[0].state is not None:
            item["state"] = episode[max(s - burn_in, 0)].state
        errors = [abs(e.priority) for e in episode[s : s + length] if e.priority is not None]
        yield item, 0.9 * max(errors) + 0.1 * np.mean(errors) if errors else None


def expected(steps, make, *settings):
    """The items of one environment's steps, as columns, and their TD errors (NaN for none)."""
    pairs = [pair for episode in episodes_of(steps) for pair in make(episode, *settings)]
    errors = np.array([np.nan if error is None else error for _, error in pairs])
    return stacked([item for item, _ in pairs]), np.abs(errors)


def assert_stored(address, tapes, make, *settings):
    """The table holds each environment's items, in order, and no others.

    With several environments, every step's extras must have its environment's number as "env".
    """
    stored, total = contents(address), 0
    for number, steps in enumerate(tapes):
        if not steps:
            continue
        own = slice(None)
        if len(tapes) > 1:
            envs = stored.data["extras"]["env"]
            own = envs.reshape(len(envs), -1).max(axis=1) == number
        items, errors = expected(steps, make, *settings)
        assert_same(rows(stored.data, own), items)
        is_known = ~np.isnan(errors)
        np.testing.assert_allclose(stored.priorities[own][is_known], errors[is_known], 1e-12, 1e-12)
        total += len(errors)
    assert len(stored.keys) == total

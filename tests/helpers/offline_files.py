"""The same made-up episodes as each of the field's programs saves them, and what a table has."""

from typing import NamedTuple

import numpy as np

import apex_replay as ar
from support import contents, rows


class Episode(NamedTuple):
    obs: np.ndarray  # with the last one
    action: np.ndarray
    reward: np.ndarray
    is_terminated: bool  # or else truncated


def make_episodes(lengths=(5, 2, 8, 4), first=1):
    """No value is 0, and each step's reward is a number of its own. Every other one terminates."""
    episodes = []
    for index, length in enumerate(lengths):
        n = np.arange(first, first + length + 1, dtype=np.float32)
        obs, action = np.stack([n, n / 4, -n], axis=1), np.stack([n + 0.5, -n], axis=1)
        episodes.append(Episode(obs, action[:-1], n[:-1], index % 2 == 0))
        first += length + 10
    return episodes


def columns_of(episodes):
    """A row for each step, with every array that any layout is made from."""
    parts = []
    for index, (obs, action, reward, is_terminated) in enumerate(episodes):
        step = np.arange(len(reward))
        last = step == step[-1]
        parts.append(
            {
                "obs": obs[:-1],
                "action": action,
                "reward": reward,
                "next_obs": obs[1:],
                "terminated": last & is_terminated,
                "truncated": last & (not is_terminated),
                "first": step == 0,
                "last": last,
                "id": np.full(len(step), index),
                "step": step,
            }
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def named(columns, **names):
    """Takes the file's name for each column as a keyword."""
    return {name: columns[own] for name, own in names.items()}


def stops_of(episodes):
    return np.cumsum([len(episode.reward) for episode in episodes])


def ending(episodes, is_terminated):
    """As a file gives them that has no way to tell the two kinds of end apart."""
    return [episode._replace(is_terminated=is_terminated) for episode in episodes]


def without_last_obs(episodes):
    """As a file gives them that has no observation after an episode's last step."""
    found = []
    for obs, action, reward, is_terminated in episodes:
        if is_terminated:
            found.append(Episode(np.concatenate([obs[:-1], obs[-2:-1]]), action, reward, True))
        elif len(reward) > 1:
            found.append(Episode(obs[:-1], action[:-1], reward[:-1], False))
    return found


def assert_episodes(address, episodes, obs_of=lambda obs: obs):
    """The table has just these, and every step's NStep item is the one worked out here."""
    stored, wanted = contents(address), columns_of(episodes)
    order = stored.data["reward"].argsort()
    data, (names, positions) = rows(stored.data, order), stored.episodes[order].T
    data |= {name: obs_of(data[name]) for name in ("obs", "next_obs")}
    for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
        np.testing.assert_array_equal(data[name], wanted[name], name, strict=True)
    assert positions.tolist() == wanted["step"].tolist()
    assert len({*zip(names, wanted["id"], strict=True)}) == len({*names}) == len(episodes)
    items = {}
    for obs, _, reward, is_terminated in episodes:
        for t in range(len(reward)):
            n = min(3, len(reward) - t)
            discount = 0 if is_terminated and t + n == len(reward) else 0.5**n
            items[obs[t, 0]] = (reward[t : t + n] @ 0.5 ** np.arange(n), discount, obs[t + n, 0])
    with ar.Client(address) as client:
        # With equal masses, a stratified draw of so many takes each step once.
        batch = client.sample(len(items), window=ar.NStep(3, 0.5))
    drawn = zip(batch.reward, batch.discount, obs_of(batch.next_obs)[:, 0], strict=True)
    assert dict(zip(obs_of(batch.obs)[:, 0], drawn, strict=True)) == items

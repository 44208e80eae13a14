"""Agents that skip ticks, come and go, against a plain reconstruction of their steps."""

import collections
import gc
import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.test.example_envs import generated_agents_parallel_v0

import apex_replay as ar
from apex_replay_adapters.pettingzoo import ParallelActor
from apex_replay_server import Local
from support import contents

pytestmark = pytest.mark.slow
SPACE = spaces.Discrete(10**6)


def env_of(agents=None):
    listed = {} if agents is None else {"possible_agents": agents}
    return SimpleNamespace(
        observation_space=lambda _: SPACE, action_space=lambda _: SPACE, **listed
    )


def episode(random, agents, counter, log):
    """Yields the arguments of `add`, and logs each agent's lives, each as [obs, action, reward]s.

    Every observation is a new number. An agent that does not act may be left out of the dicts.
    """
    busy, hiding = random.choice([1, 0.6, 0.3]), random.choice([0, 0.5, 1])
    unborn, lives = list(agents[2:]), {agent: [] for agent in agents[:2]}
    obs = {agent: next(counter) for agent in lives}
    due = list(lives)
    for ticks_left in reversed(range(random.integers(1, 25))):
        actions = {agent: next(counter) for agent in due}
        for agent in due:
            lives[agent].append([obs[agent], actions[agent], 0])
        if unborn and random.random() < 0.7:
            lives[unborn.pop()] = []
        rewards, next_obs, terminations, truncations, due = {}, {}, {}, {}, []
        for agent, steps in list(lives.items()):
            dies, acts = random.random() < 0.08 and len(lives) > 1, random.random() < busy
            if not (dies or acts or not ticks_left or random.random() >= hiding):
                continue
            next_obs[agent], rewards[agent] = next(counter), int(random.integers(-3, 4))
            terminations[agent], truncations[agent] = dies, not (dies or ticks_left)
            if steps:
                steps[-1][2] += rewards[agent]
            if dies or not ticks_left:
                log.append((agent, lives.pop(agent), next_obs[agent], dies))
            elif acts:
                due.append(agent)
        yield obs, actions, rewards, next_obs, terminations, truncations
        obs = next_obs


def n_step_items(log, n, gamma):
    for agent, steps, last_obs, has_died in log:
        seen = [step[0] for step in steps] + [last_obs]
        for t, (obs, action, _) in enumerate(steps):
            window = steps[t : t + n]
            reward = sum(gamma**i * step[2] for i, step in enumerate(window))
            is_final = has_died and t + n >= len(steps)
            discount = 0 if is_final else gamma ** len(window)
            yield obs, action, reward, seen[t + len(window)], discount, agent


@pytest.mark.parametrize("seed", range(18))
def test_items_are_those_of_each_agents_own_steps(seed):
    random, counter, log = np.random.default_rng(seed), itertools.count(), []
    agents = [f"agent_{i}" for i in range(random.choice([2, 5, 30]))]
    is_listed, n_step, replay = seed % 2, [1, 3, None][seed % 3], Local()
    order = dict.fromkeys(agents if is_listed else ())
    with ParallelActor(replay, env_of(agents if is_listed else None), n_step, gamma=0.5) as actor:
        for _ in range(4):
            for tick in episode(random, random.permutation(agents).tolist(), counter, log):
                actor.add(*tick)
                order |= dict.fromkeys(tick[1])
    if n_step:
        data = contents(replay).data
    else:
        data = ar.Client(replay).sample(20_000, window=ar.NStep(2, 0.5)).data
    columns = [data[name].tolist() for name in ("obs", "action", "reward", "next_obs", "discount")]
    names = [list(order)[number] for number in data["extras"]["agent"]]
    expected = list(n_step_items(log, n_step or 2, 0.5))
    assert set(zip(*columns, names, strict=True)) == set(expected)
    assert ar.Client(replay).info().size == len(expected)


def tick(obs=(), rewards=(), next_obs=(), terminated=(), truncated=()):
    """Each agent in `obs` acts."""
    obs, next_obs = dict(obs), dict(next_obs)
    flags = [{a: a in ended for a in (*next_obs, *ended)} for ended in (terminated, truncated)]
    return obs, dict.fromkeys(obs, 0), dict.fromkeys(next_obs, 0) | dict(rewards), next_obs, *flags


def stored(replay):
    data = contents(replay).data
    columns = (data[name].tolist() for name in ("obs", "reward", "next_obs", "terminated"))
    return sorted(zip(*columns, strict=True))


def test_a_step_whose_agent_missed_the_end_is_not_linked_to_the_next_episode():
    with ParallelActor(replay := Local(), env_of(["a", "b"]), 1) as actor:
        actor.add(*tick({"a": 1, "b": 11}, next_obs={"a": 2}, truncated=["a"]))
        actor.add(*tick({"a": 3}, {"b": 5}, {"a": 4, "b": 12}))
    assert stored(replay) == [(1, 0, 2, False), (3, 0, 4, False)]


def test_an_agent_may_end_with_no_last_observation():
    with ParallelActor(replay := Local(), env_of(["a", "b"]), 1) as actor:
        actor.add(*tick({"a": 1, "b": 11}, {"b": 2}, {"a": 2}))
        actor.add(*tick({"a": 2}, {"b": 3}, {"a": 3}, terminated=["b"]))
    assert stored(replay)[-1] == (11, 5, 11, True)


def test_flush_stores_the_newest_steps_unless_agents_skip_ticks():
    with ParallelActor(replay := Local(), env_of(["a", "b"]), 1) as actor:
        actor.add(*tick({"a": 1, "b": 11}, next_obs={"a": 2, "b": 12}))
        actor.flush()
        assert len(stored(replay)) == 2
        with pytest.raises(ar.InvalidInput, match="'b' has a reward or an end but no action"):
            actor.add(*tick({"a": 2}, {"b": 1}, {"a": 3}))
        actor.add(*tick({"a": 2}, next_obs={"a": 3, "b": 13}))
        actor.add(*tick({"b": 13}, {"a": 1}, {"a": 4, "b": 14}))
        actor.flush()
        actor.add(*tick({"a": 4}, {"b": 7}, {"a": 5, "b": 15}))
    assert [row[:3] for row in stored(replay)] == [
        *[(1, 0, 2), (2, 1, 4), (4, 0, 5)],
        *[(11, 0, 12), (13, 7, 15)],
    ]


def test_values_are_copied_and_named_tuples_are_matched_by_name():
    first, second = (collections.namedtuple("Obs", names) for names in ("x y", "y x"))
    one, two = np.ones(1), np.full(1, 2.0)
    obs = {"a": first(x=one, y=two), "b": second(x=one, y=two)}
    with ParallelActor(replay := Local(), env_of(["a", "b"]), 1) as actor:
        actor.add(*tick(obs, next_obs=obs))
        one[:] = 9
    assert contents(replay).data["next_obs"][0].tolist() == [[1], [1]]


def test_a_wrong_tick_is_refused_and_changes_nothing():
    wide = {}
    for _ in range(15):
        wide = dict.fromkeys("abcdefgh", wide)
    with ParallelActor(replay := Local(), env_of(["a"]), 1) as actor:
        actor.add(*tick({"a": 1}, {"a": 4}))
        for wrong, message in [
            (tick({"a": 2}), r"'a' acts again.*end_episode\(\)"),
            (tick(rewards={"a": np.nan}), "the reward of 'a' is nan"),
            (tick(next_obs={"a": wide}), "over 16,384 parts"),
        ]:
            with pytest.raises(ar.InvalidInput, match=message):
                actor.add(*wrong)
        actor.add(*tick(next_obs={"a": 2}))
    assert stored(replay) == [(1, 4, 2, False)]
    with pytest.raises(ar.InvalidInput, match="closed"):
        actor.add(*tick({"a": 2}))


def test_an_actor_that_is_dropped_stores_its_open_steps():
    ParallelActor(replay := Local(), env_of(["a"]), 1).add(*tick({"a": 1}, next_obs={"a": 2}))
    gc.collect()
    assert ar.Client(replay).sample(1).next_obs.tolist() == [2]


def test_an_actor_that_is_open_at_exit_stores_its_open_steps():
    script = """
from types import SimpleNamespace
from gymnasium.spaces import Discrete
from apex_replay_adapters.pettingzoo import ParallelActor
from apex_replay_server import Local
env = SimpleNamespace(observation_space=lambda _: Discrete(9), action_space=lambda _: Discrete(9))
actor = ParallelActor(Local(data_dir="data"), env, 1)
actor.add({"a": 1}, {"a": 0}, {"a": 0}, {"a": 2}, {"a": False}, {"a": False})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with Local(data_dir="data") as replay:
        assert stored(replay) == [(1, 0, 2, False)]


def test_pettingzoos_environment_that_makes_up_its_agents():
    class ByType(dict):
        def __missing__(self, agent):
            return agent.split("_")[0]

    env, acted = generated_agents_parallel_v0.parallel_env(), collections.Counter()
    replay = Local(tables={f"type{i}": {"capacity": 5000} for i in range(9)})
    obs, _ = env.reset(seed=1)
    with ParallelActor(replay, env, table=ByType()) as actor:
        for _ in range(60):
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            next_obs, *results, _ = env.step(actions)
            actor.add(obs, actions, results[0], next_obs, *results[1:])
            obs = next_obs
            acted.update(ByType()[agent] for agent in actions)
    assert len(acted) > 1
    assert {name: ar.Client(replay, table=name).info().size for name in acted} == acted

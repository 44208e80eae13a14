"""Each agent's items are those that an actor of its own would have written."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.butterfly import knights_archers_zombies_v11 as zombies

import apex_replay as ar
from apex_replay_adapters.pettingzoo import ParallelActor
from apex_replay_server import Local
from support import assert_same, contents, rows

pytestmark = pytest.mark.slow


def play(env, episodes):
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        for number, agent in enumerate(env.possible_agents):
            env.action_space(agent).seed(4 * seed + number)
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            next_obs, rewards, terminations, truncations, _ = env.step(actions)
            yield obs, actions, rewards, next_obs, terminations, truncations
            obs = next_obs


@pytest.mark.parametrize("n_step", [3, None])
def test_agents_that_leave_at_different_steps(n_step):
    env = zombies.parallel_env(spawn_delay=2, max_cycles=150)
    agents, left_early = env.possible_agents, 0
    replay = Local(tables={name: {} for name in ["archer", "knight", *agents]})
    tables = {agent: agent.split("_")[0] for agent in agents}
    kind, options = (ar.Actor, {"n_step": n_step}) if n_step else (ar.StepActor, {})
    with ParallelActor(replay, env, n_step, table=tables) as actor, contextlib.ExitStack() as stack:
        own = {agent: stack.enter_context(kind(replay, table=agent, **options)) for agent in agents}
        for step in play(env, 4):
            actor.add(*step)
            left_early += 0 < len(env.agents) < len(step[1])
            for agent in step[1]:
                own[agent].add(
                    *(part[agent] for part in step), extras={"agent": agents.index(agent)}
                )
    assert left_early
    for number, agent in enumerate(agents):
        data = contents(replay, table=tables[agent]).data
        assert_same(
            rows(data, data["extras"]["agent"] == number), contents(replay, table=agent).data
        )
    if not n_step:
        with ar.Client(replay, table="knight") as client:
            batch = client.sample(500, window=ar.Sequence(5, whole=True))
            assert client.info().episodes == 8
        assert not np.ptp(batch.extras["agent"], axis=1).any()


def env_of(**observation_spaces):
    return SimpleNamespace(
        possible_agents=list(observation_spaces),
        observation_space=observation_spaces.get,
        action_space=lambda _: spaces.Discrete(2),
    )


def test_an_agent_may_join_late_or_be_left_out_and_nests_are_kept():
    def step(time, *agents):
        values = (
            {"at": time, "say": ("hi", None)},
            1,
            0.5,
            {"at": time + 1, "say": ("hi", None)},
            False,
            False,
        )
        return [dict.fromkeys(agents, value) for value in values]

    replay, space = Local(epsilon=0), spaces.Discrete(9)
    env, tables = (
        env_of(a=space, b=space, c=spaces.Box(0, 1)),
        {"a": "replay", "b": "replay", "c": None},
    )
    with ParallelActor(replay, env, 2, gamma=0.5, table=tables) as actor:
        actor.add(*step(0, "a", "c"), priority={"a": 3}, extras={"a": {"version": 7}})
        actor.add(
            *step(1, "b", "a"),
            priority={"a": 4, "b": 5},
            extras={agent: {"version": 8} for agent in "ab"},
        )
    items = next(ar.Client(replay).scan())
    assert items.priority.tolist() == [3, 4, 5]
    assert items.data["reward"].tolist() == [0.75, 0.5, 0.5]
    assert_same(
        items.data["extras"], {"version": np.array([7, 8, 8]), "agent": np.array([0, 0, 1])}
    )
    assert items.data["obs"]["say"][0].tolist() == ["hi"] * 3


def test_mistakes_are_named():
    replay, env = Local(), env_of(a=spaces.Discrete(2), b=spaces.Discrete(3))
    with pytest.raises(ar.InvalidInput, match=r"observation_space of 'b' is Box.*different tables"):
        ParallelActor(replay, env_of(a=spaces.Discrete(2), b=spaces.Box(0, 1)))
    with pytest.raises(ar.InvalidInput, match="'b' is in only one of table and"):
        ParallelActor(replay, env, table={"a": "replay"})
    with pytest.raises(ar.InvalidInput, match=r"parallel_env\(\)"):
        ParallelActor(replay, zombies.env())
    both, one = {"a": 0, "b": 0}, {"a": 0}
    with ParallelActor(replay, env) as actor:
        with pytest.raises(ar.InvalidInput, match="'b' has an action, but no entry in rewards"):
            actor.add(both, both, one, both, both, both)
        with pytest.raises(ar.InvalidInput, match="actions has 'z'"):
            actor.add(one, {"z": 0}, one, one, one, one)
        actor.add(both, both, one, one, one, one)  # the environment has dropped b
    assert ar.Client(replay).info().size == 1

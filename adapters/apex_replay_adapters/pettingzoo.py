"""An actor for PettingZoo's parallel environments."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

import apex_replay as ar
from apex_replay_adapters._extras import needing
from apex_replay_adapters._table import Access, Address, check_access

with needing("pettingzoo"):
    import pettingzoo
    from gymnasium import spaces

__all__ = ["ParallelActor"]

ByAgent = Mapping[Any, Any]


class ParallelActor:
    """Stores each agent's steps in episodes of its own. Use it from one thread.

    An item has `extras["agent"]`, the agent's index in `env.possible_agents`.

    Args:
        env: a ParallelEnv. It is only asked for its agents and their spaces.
        n_step, gamma: as for an Actor. With n_step=None it writes steps, as a StepActor does.
        table: a name; or one for each agent, as agents whose spaces differ need. An agent that is
            mapped to None is left out.
        address, token, tls, timeout: as for apex_replay.Client.
    """

    def __init__(
        self,
        address: Address,
        env: Any,
        n_step: int | None = 3,
        *,
        gamma: float = 0.99,
        table: str | Mapping[Any, str | None] = "replay",
        **access: Unpack[Access],
    ) -> None:
        check_access("ParallelActor", access)
        if isinstance(env, pettingzoo.AECEnv):
            raise ar.InvalidInput("env takes turns (an AECEnv); use its module's parallel_env()")
        if not getattr(env, "possible_agents", None):
            raise ar.InvalidInput("env has no possible_agents, by which its agents are numbered")
        self._numbers = {agent: number for number, agent in enumerate(env.possible_agents)}
        self._has_q_values = n_step is not None
        # A table's agents are the environments of one vector actor.
        self._groups: list[tuple[list[Hashable], ar.Actor | ar.StepActor]] = []
        with contextlib.ExitStack() as stack:
            for name, agents in _agents_by_table(env, table).items():
                options: dict[str, Any] = {"num_envs": len(agents), "autoreset": "disabled"}
                options |= {"table": name, **access}
                actor: ar.Actor | ar.StepActor
                if n_step is None:
                    actor = ar.StepActor(address, **options)
                else:
                    actor = ar.Actor(address, n_step=n_step, gamma=gamma, **options)
                stack.push(actor)
                self._groups.append((agents, actor))
            self._actors = stack.pop_all()

    def add(
        self,
        obs: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        next_obs: ByAgent,
        terminations: ByAgent,
        truncations: ByAgent,
        *,
        q_values: ByAgent | None = None,
        priority: ByAgent | None = None,
        extras: Mapping[Any, Mapping[str, Any]] | None = None,
    ) -> None:
        """Copies a step of each agent that has an action, unless the environment has dropped it.

        The keywords are an Actor's, by agent. If it raises, the step may be in some of the tables.
        """
        given = {"obs": obs, "actions": actions, "rewards": rewards, "next_obs": next_obs}
        given |= {"terminations": terminations, "truncations": truncations}
        optional = {"q_values": q_values, "priority": priority, "extras": extras}
        given |= {name: each for name, each in optional.items() if each is not None}
        if q_values is not None and not self._has_q_values:
            raise ar.InvalidInput("q_values need an n_step; with None, give priority instead")
        acting = self._acting(given)
        for agents, actor in self._groups:
            if not (rows := [row for row, agent in enumerate(agents) if agent in acting]):
                continue
            own = [agents[row] for row in rows]
            columns = {n: _stacked(n, [each[agent] for agent in own]) for n, each in given.items()}
            step = [columns.pop(name) for name in list(given)[:6]]
            numbers = np.array([self._numbers[agent] for agent in own])
            columns["extras"] = {**columns.get("extras", {}), "agent": numbers}
            actor.add(*step, **columns, info={"env_id": rows})
            ended = [a in acting and bool(terminations[a] or truncations[a]) for a in agents]
            if any(ended):
                actor.end_episode(ended)  # the next may start from this very observation

    def end_episode(self) -> None:
        """Says that the caller is about to reset: every agent's open episode ends, as truncated."""
        for _, actor in self._groups:
            actor.end_episode()

    def flush(self) -> None:
        for _, actor in self._groups:
            actor.flush()

    def close(self) -> None:
        self._actors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._actors.__exit__(*error)

    def _acting(self, given: dict[str, ByAgent]) -> set[Hashable]:
        for name, each in given.items():
            if not isinstance(each, Mapping):
                raise ar.InvalidInput(f"{name} is {each!r:.60}, but must be a dict by agent")
        for agent in given["actions"].keys() - self._numbers.keys():
            raise ar.InvalidInput(f"actions has {agent!r}, which is not in env.possible_agents")
        results = (given["rewards"], given["next_obs"], given["terminations"])
        stored = {agent for agents, _ in self._groups for agent in agents}
        acting = {a for a in given["actions"] if a in stored and any(a in r for r in results)}
        for name, each in given.items():
            for agent in acting.difference(each):
                raise ar.InvalidInput(f"{agent!r} has an action, but no entry in {name}")
        for each in given.get("extras", {}).values():
            if not isinstance(each, Mapping) or "agent" in each:
                raise ar.InvalidInput("each agent's extras must be a dict, with no key 'agent'")
        return acting


def _agents_by_table(env: Any, table: str | Mapping[Any, str | None]) -> dict[str, list[Hashable]]:
    agents = list(env.possible_agents)
    names = table if isinstance(table, Mapping) else dict.fromkeys(agents, table)
    for agent in names.keys() ^ set(agents):
        raise ar.InvalidInput(f"{agent!r} is in only one of table and env.possible_agents")
    found: dict[str, list[Hashable]] = {}
    for agent in agents:
        if (name := names[agent]) is not None:
            first = found.setdefault(name, [agent])[0]
            for kind in ("observation_space", "action_space"):
                own, other = (getattr(env, kind)(each) for each in (agent, first))
                if _layout(own) != _layout(other):
                    raise ar.InvalidInput(
                        f"the {kind} of {agent!r} is {own}, but that of {first!r} is {other}; "
                        "give them different tables, as table={agent: name, ...}"
                    )
            found[name] += [agent] * (agent != first)
    return found


def _layout(space: Any) -> Any:
    """Equal for spaces whose values one table can hold, whatever their bounds."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_layout, space))
    return space.shape, space.dtype


def _stacked(name: str, values: Sequence[Any]) -> Any:
    """With a row for each agent. A list is left for the actor to convert and check."""
    first = values[0]
    if isinstance(first, Mapping | tuple):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        try:
            if all(len(each) == len(first) for each in values):
                parts = {key: _stacked(name, [each[key] for each in values]) for key in keys}
                return parts if isinstance(first, Mapping) else tuple(parts.values())
        except (LookupError, TypeError):
            pass
        raise ar.InvalidInput(f"the agents of one table have different parts in {name}")
    if isinstance(first, ar.Ragged):
        return ar.Ragged([each[0] for each in values], first.values.dtype, first.values.shape[1:])
    return None if first is None else list(values)

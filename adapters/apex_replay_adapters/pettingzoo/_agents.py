"""An environment's agents: each one's number and table, and the way of its steps there."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

import apex_replay as ar
from apex_replay_adapters.pettingzoo._rows import AgentRows, AnyActor
from apex_replay_adapters.pettingzoo._turns import ByAgent, Step, Tick, Turns

# Of agents that the environment does not list. One that returns after so many gets a new number.
_MOST_NAMES = 1 << 16
_SPACES = ("observation_space", "action_space")


class _Agent(NamedTuple):
    number: int
    table: str | None


class Agents:
    """Owns the agents' open steps, and the rows of each table. One thread uses it."""

    def __init__(
        self,
        env: Any,
        table: str | Mapping[Any, str | None],
        new_actor: Callable[[str, int], AnyActor],
    ) -> None:
        self._env, self._table, self._new_actor = env, table, new_actor
        self._turns = Turns()
        self._rows: dict[str, AgentRows] = {}
        self._firsts: dict[str, tuple[Hashable, dict[str, Any]]] = {}  # each table's, with spaces
        self._numbers = itertools.count()
        listed = list(getattr(env, "possible_agents", None) or ())
        if listed and isinstance(table, Mapping):
            for agent in table.keys() ^ set(listed):
                raise ar.InvalidInput(f"{agent!r} is in only one of table and env.possible_agents")
        self._listed = {agent: self._admit(agent) for agent in listed}
        self._unlisted = functools.lru_cache(_MOST_NAMES)(self._admit)
        for found in self._listed.values():
            if found.table is not None:
                self._rows_of(found.table)
        if not listed and isinstance(table, str):
            self._rows_of(table)

    def add(self, tick: Tick, keywords: dict[str, ByAgent]) -> None:
        acting = [agent for agent in tick.actions if self._find(agent).table is not None]
        if self._turns.follows_reset(acting):
            self.end()
        followed, ended = self._turns.take(tick, acting, keywords)
        try:
            self._write(followed)
            self._write([step for step in ended if step.next_obs is not None])
        finally:
            if ended:
                for rows in self._rows.values():
                    rows.end_episodes([step.agent for step in ended])

    def end(self) -> None:
        try:
            self._write(self._turns.end())
        finally:
            for rows in self._rows.values():
                rows.end_episodes()

    def end_quietly(self) -> None:
        with contextlib.suppress(ar.ReplayError):
            self.end()

    def flush(self) -> None:
        self._write(self._turns.flush())
        for rows in self._rows.values():
            rows.flush()

    def _write(self, steps: list[Step]) -> None:
        by_table: dict[Any, list[Step]] = {}
        for step in steps:
            by_table.setdefault(self._find(step.agent).table, []).append(step)
        for name, own in by_table.items():
            self._rows_of(name).add(own, lambda agent: self._find(agent).number)

    def _rows_of(self, name: str) -> AgentRows:
        if name not in self._rows:
            listed = [agent for agent, found in self._listed.items() if found.table == name]
            self._rows[name] = AgentRows(functools.partial(self._new_actor, name), listed)
        return self._rows[name]

    def _find(self, agent: Hashable) -> _Agent:
        if not self._listed:
            return self._unlisted(agent)
        if agent not in self._listed:
            raise ar.InvalidInput(f"actions has {agent!r}, which is not in env.possible_agents")
        return self._listed[agent]

    def _admit(self, agent: Hashable) -> _Agent:
        try:
            name = self._table[agent] if isinstance(self._table, Mapping) else self._table
        except KeyError:
            raise ar.InvalidInput(
                f"table has no entry for {agent!r}; add one, or give a dict that has __missing__"
            ) from None
        if name is not None:
            own = {kind: getattr(self._env, kind)(agent) for kind in _SPACES}
            first, others = self._firsts.setdefault(name, (agent, own))
            for kind in _SPACES:
                if _layout(own[kind]) != _layout(others[kind]):
                    raise ar.InvalidInput(
                        f"the {kind} of {agent!r} is {own[kind]}, but that of {first!r} is "
                        f"{others[kind]}; give them different tables, as table={{agent: name, ...}}"
                    )
        return _Agent(next(self._numbers), name)


def _layout(space: Any) -> Any:
    """Equal for spaces whose values one table can hold, whatever their bounds."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_layout, space))
    return space.shape, space.dtype

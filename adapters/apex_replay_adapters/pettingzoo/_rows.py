"""Writes agents' steps to one table, as the environments of vector actors."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

import apex_replay as ar
from apex_replay_adapters.pettingzoo._turns import Step, like_tuple

AnyActor = ar.Actor | ar.StepActor
# For agents that the environment does not list. The rows double whenever all are in use.
_FIRST_ROWS = 8


class AgentRows:
    """Owns the row that each agent has while its episode runs. One thread uses it."""

    def __init__(self, new_actor: Callable[[int], AnyActor], listed: Sequence[Hashable]) -> None:
        """`new_actor` takes a number of environments. The `listed` agents keep their rows."""
        self._new_actor = new_actor
        self._sizes: dict[AnyActor, int] = {}
        self._free: list[tuple[AnyActor, int]] = []
        self._rows: dict[Hashable, tuple[AnyActor, int]] = {}
        self._keeps_rows = bool(listed)
        self._add_actor(len(listed) or _FIRST_ROWS)
        for agent in listed:
            self._row_of(agent)

    def add(self, steps: list[Step], numbers: Callable[[Hashable], int]) -> None:
        """At most one step for each agent."""
        groups: dict[AnyActor, dict[int, Step]] = {}
        for step in steps:
            actor, row = self._row_of(step.agent)
            groups.setdefault(actor, {})[row] = step
        for actor, by_row in groups.items():
            rows = sorted(by_row)
            own = [by_row[row] for row in rows]
            keywords = {
                name: _stacked(name, [step.keywords[name] for step in own])
                for name in own[0].keywords
            }
            agents = np.array([numbers(step.agent) for step in own])
            keywords["extras"] = {**keywords.get("extras", {}), "agent": agents}
            actor.add(
                _stacked("obs", [step.obs for step in own]),
                _stacked("actions", [step.action for step in own]),
                np.array([step.reward for step in own]),
                _stacked("next_obs", [step.next_obs for step in own]),
                np.array([step.terminated for step in own]),
                np.array([step.truncated for step in own]),
                **keywords,
                info={"env_id": rows} if len(rows) < self._sizes[actor] else None,
            )

    def end_episodes(self, agents: list[Hashable] | None = None) -> None:
        """With None, those of all agents."""
        masks: dict[AnyActor, Any] = {}
        for agent in list(self._rows) if agents is None else agents:
            if agent in self._rows:
                actor, row = self._rows[agent]
                masks.setdefault(actor, np.zeros(self._sizes[actor], np.bool_))[row] = True
                if not self._keeps_rows:
                    self._free.append(self._rows.pop(agent))
        for actor, mask in masks.items():
            actor.end_episode(mask)

    def flush(self) -> None:
        for actor in self._sizes:
            actor.flush()

    def _row_of(self, agent: Hashable) -> tuple[AnyActor, int]:
        if agent not in self._rows:
            if not self._free:
                self._add_actor(len(self._rows))
            self._rows[agent] = self._free.pop()
        return self._rows[agent]

    def _add_actor(self, rows: int) -> None:
        actor = self._new_actor(rows)
        self._sizes[actor] = rows
        self._free += [(actor, row) for row in reversed(range(rows))]


def _stacked(name: str, values: Sequence[Any]) -> Any:
    """With a row for each agent. What is not plain numbers is left as a list for the actor."""
    first = values[0]
    if isinstance(first, np.ndarray | np.number | int | float):
        with contextlib.suppress(ValueError):  # for shapes that differ, which the actor names
            if (array := np.array(values)).dtype.kind in "biuf":
                return array
    if isinstance(first, Mapping | tuple):
        try:
            if all(len(each) == len(first) for each in values):
                return _stacked_parts(name, values)
        except (AttributeError, LookupError, TypeError):
            pass
        raise ar.InvalidInput(f"the agents of one table have different parts in {name}")
    if isinstance(first, ar.Ragged):
        return ar.Ragged([each[0] for each in values], first.values.dtype, first.values.shape[1:])
    return None if first is None else list(values)


def _stacked_parts(name: str, values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _stacked(name, [each[key] for each in values]) for key in first}
    if all(hasattr(each, "_fields") for each in values):
        values = [[getattr(each, field) for field in first._fields] for each in values]
    return like_tuple(first, [_stacked(name, parts) for parts in zip(*values, strict=True)])

"""Makes each agent's steps from an environment's ticks. No I/O.

An agent need not act, or even be in the dicts, on every tick. Its step runs from one of its actions
to the next, or to the end of its episode, and has the sum of the rewards on the way.
"""

import copy
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import apex_replay as ar

ByAgent = Mapping[Any, Any]
_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))
_MOST_PARTS, _MOST_DEPTH = 16_384, 16  # an actor takes no more


class Tick(NamedTuple):
    obs: ByAgent
    actions: ByAgent
    rewards: ByAgent
    next_obs: ByAgent
    terminations: ByAgent
    truncations: ByAgent


@dataclass(slots=True)
class Step:
    agent: Hashable
    obs: Any
    action: Any
    keywords: dict[str, Any]  # for the actor's `add`
    reward: float = 0.0
    next_obs: Any = None  # until the agent is shown one
    terminated: bool = False
    truncated: bool = False


class Turns:
    """Owns each agent's open step, which a later tick may still add to. One thread uses it."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Step] = {}
        self._flushed: set[Hashable] = set()  # agents whose open step was given out early
        self._just_ended: set[Hashable] = set()
        self._have_all_ended = False  # of the agents that the last tick showed
        self._has_idle_agents = False

    def follows_reset(self, acting: list[Hashable]) -> bool:
        """Whether an agent acts on an observation that can only have come from `reset`.

        Agents that the last tick left out got no flag then, but their episodes are over too.
        """
        return self._have_all_ended and not all(map(self._has_next_obs, acting))

    def take(
        self, tick: Tick, acting: list[Hashable], keywords: dict[str, ByAgent]
    ) -> tuple[list[Step], list[Step]]:
        """Returns the steps that these actions follow, and the steps whose episodes this ends.

        Of the latter, one with no `next_obs` is not to be stored.
        """
        acting = [agent for agent in acting if self._is_playing(agent, tick)]
        self._check(tick, acting, keywords)
        started = {agent: _started(agent, tick, keywords) for agent in acting}
        shown = {
            agent: _copied(next_obs)
            for agent, next_obs in tick.next_obs.items()
            if agent in started or agent in self._open
        }
        followed = [step for step in self._unwritten() if step.agent in started]
        self._flushed.difference_update(started)
        self._open.update(started)
        if len(acting) < len(self._open) or any(a not in tick.next_obs for a in acting):
            self._has_idle_agents = True
        self._just_ended = {
            agent
            for flags in (tick.terminations, tick.truncations)
            for agent, flag in flags.items()
            if flag
        }
        self._have_all_ended = bool(self._just_ended) and self._just_ended.issuperset(tick.next_obs)
        for step in self._open.values():
            _add_results(step, tick, shown)
        ended = [step for step in self._open.values() if step.agent in self._just_ended]
        for step in ended:
            del self._open[step.agent]
            if step.agent in self._flushed:
                self._flushed.remove(step.agent)
                step.next_obs = None
        return followed, ended

    def flush(self) -> list[Step]:
        """The open steps, unless agents skip ticks here, so that those may not be finished."""
        if self._has_idle_agents:
            return []
        steps = self._unwritten()
        self._flushed.update(step.agent for step in steps)
        return steps

    def end(self) -> list[Step]:
        """The open steps, less those whose agents never saw what came of them."""
        steps = self._unwritten()
        self._open.clear()
        self._flushed.clear()
        self._just_ended.clear()
        self._have_all_ended = False
        return steps

    def _unwritten(self) -> list[Step]:
        steps = (step for step in self._open.values() if step.agent not in self._flushed)
        return [step for step in steps if step.next_obs is not None]

    def _has_next_obs(self, agent: Hashable) -> bool:
        return agent in self._open and self._open[agent].next_obs is not None

    def _is_playing(self, agent: Hashable, tick: Tick) -> bool:
        """False for an action of an agent that the environment has dropped."""
        if agent in tick.next_obs or agent in tick.rewards or agent in tick.terminations:
            return True
        return agent in tick.obs and agent not in self._just_ended

    def _check(self, tick: Tick, acting: list[Hashable], keywords: dict[str, ByAgent]) -> None:
        if_shown, if_left_out = tick._asdict() | keywords, {"obs": tick.obs} | keywords
        for agent in acting:
            for name, values in (if_shown if agent in tick.next_obs else if_left_out).items():
                if agent not in values:
                    raise ar.InvalidInput(f"{agent!r} has an action, but no entry in {name}")
            step = self._open.get(agent)
            if step is not None and step.next_obs is None and step.reward:
                raise ar.InvalidInput(
                    f"{agent!r} acts again, but has had a reward of {step.reward} and no entry in "
                    "next_obs since its last action; if the environment was reset, call "
                    "end_episode() first"
                )
        for agent in (self._open.keys() | acting) & tick.rewards.keys():
            if not math.isfinite(_number(reward := tick.rewards[agent])):
                raise ar.InvalidInput(
                    f"the reward of {agent!r} is {reward!r:.60}, but must be a finite number"
                )
        for agent in self._flushed.difference(acting):
            if tick.rewards.get(agent) or tick.terminations.get(agent):
                raise ar.InvalidInput(
                    f"{agent!r} has a reward or an end but no action. That belongs to its last "
                    "step, which flush() stored as no agent had yet skipped a tick; flush later, "
                    "or call end_episode() to go on without it"
                )


def _number(reward: Any) -> float:
    """NaN for what is not one number."""
    try:
        value = reward.item() if hasattr(reward, "item") else reward
    except (ValueError, RuntimeError):  # NumPy's and PyTorch's, for several numbers
        return math.nan
    return float(value) if isinstance(value, int | float) else math.nan


def _started(agent: Hashable, tick: Tick, keywords: dict[str, ByAgent]) -> Step:
    own = {name: _copied(values[agent]) for name, values in keywords.items()}
    return Step(agent, _copied(tick.obs[agent]), _copied(tick.actions[agent]), own)


def _add_results(step: Step, tick: Tick, shown: ByAgent) -> None:
    agent = step.agent
    if agent in tick.rewards:
        step.reward += _number(tick.rewards[agent])
    step.next_obs = shown.get(agent, step.next_obs)
    step.terminated = bool(tick.terminations.get(agent))
    step.truncated = bool(tick.truncations.get(agent))
    if step.terminated and step.next_obs is None:
        step.next_obs = step.obs  # a target makes no use of it


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    return _copied_part(value, itertools.count(), 0)


def _copied_part(value: Any, parts: Iterator[int], depth: int) -> Any:
    if next(parts) > _MOST_PARTS or depth > _MOST_DEPTH:
        raise ar.InvalidInput(
            f"an agent's value has over {_MOST_PARTS:,} parts or {_MOST_DEPTH} levels of nesting; "
            "put its numbers into fewer arrays"
        )
    if isinstance(value, Mapping):
        return {key: _copied_part(part, parts, depth + 1) for key, part in value.items()}
    if isinstance(value, tuple):
        return like_tuple(value, [_copied_part(part, parts, depth + 1) for part in value])
    if hasattr(value, "detach"):  # deepcopy refuses a PyTorch tensor that has a gradient
        return value.detach().clone()
    return copy.deepcopy(value)


def like_tuple(model: Any, parts: list[Any]) -> Any:
    """A tuple of these parts, with the names that `model` has, if any."""
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)

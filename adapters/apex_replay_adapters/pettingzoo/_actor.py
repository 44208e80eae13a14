"""The actor that users hold, which checks their arguments and closes the tables' actors."""

import atexit
import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, Self, Unpack

import pettingzoo

import apex_replay as ar
from apex_replay_adapters._table import Access, Address, check_access
from apex_replay_adapters.pettingzoo._agents import Agents
from apex_replay_adapters.pettingzoo._rows import AnyActor
from apex_replay_adapters.pettingzoo._turns import ByAgent, Tick


class ParallelActor:
    """Stores each agent's steps in episodes of its own. Use it from one thread.

    An item has `extras["agent"]`, the agent's index in `env.possible_agents`. If the environment
    has no such list, agents are numbered in the order in which they first act.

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
        self._has_q_values = n_step is not None
        with contextlib.ExitStack() as stack:

            def new_actor(name: str, rows: int) -> AnyActor:
                options: dict[str, Any] = {"num_envs": rows, "autoreset": "disabled"}
                options |= {"table": name, **access}
                actor: AnyActor
                if n_step is None:
                    actor = ar.StepActor(address, **options)
                else:
                    actor = ar.Actor(address, n_step=n_step, gamma=gamma, **options)
                actors.push(actor)
                return actor

            self._actors = actors = stack.enter_context(contextlib.ExitStack())
            self._agents = Agents(env, table, new_actor)
            stack.pop_all()
        # The actors look after what they hold if they are never closed, but not the open steps.
        self._end_unclosed = weakref.finalize(self, self._agents.end_quietly)
        atexit.register(self._end_unclosed)  # so it runs before the actors' own handler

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
        """Copies one tick of the environment. Each action starts a step of its agent.

        That step is finished when the agent next acts or its episode ends, so a wrong value may
        be refused only then. The keywords are an Actor's, by agent. If it raises, the finished
        steps may be in some of the tables.
        """
        if not self._end_unclosed.alive:
            raise ar.InvalidInput("this ParallelActor is closed")
        tick = Tick(obs, actions, rewards, next_obs, terminations, truncations)
        optional = {"q_values": q_values, "priority": priority, "extras": extras}
        keywords = {name: each for name, each in optional.items() if each is not None}
        if q_values is not None and not self._has_q_values:
            raise ar.InvalidInput("q_values need an n_step; with None, give priority instead")
        for name, each in (tick._asdict() | keywords).items():
            if not isinstance(each, Mapping):
                raise ar.InvalidInput(f"{name} is {each!r:.60}, but must be a dict by agent")
        for each in (extras or {}).values():
            if not isinstance(each, Mapping) or "agent" in each:
                raise ar.InvalidInput("each agent's extras must be a dict, with no key 'agent'")
        self._agents.add(tick, keywords)

    def end_episode(self) -> None:
        """Says that the caller is about to reset: every agent's open episode ends, as truncated."""
        self._agents.end()

    def flush(self) -> None:
        """Waits until every finished item is stored."""
        self._agents.flush()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        atexit.unregister(self._end_unclosed)
        if self._end_unclosed.detach():
            self._actors.callback(self._agents.end_quietly if error[0] else self._agents.end)
        self._actors.__exit__(*error)

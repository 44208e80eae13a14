"""The buffer for hindsight replay. Checkpoints hold its attributes by name, so rename none."""

import functools
from typing import Any, Unpack

import numpy as np
import stable_baselines3 as sb3

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.sb3 import _infos
from apex_replay_adapters.sb3._buffer import ReplayBuffer, map_parts

_NO_EPISODE = (
    "no episode has ended yet, so there is nothing to draw; make learning_starts larger than the "
    "length of an episode, times the number of environments"
)


class HerReplayBuffer(ReplayBuffer, sb3.HerReplayBuffer):
    """Stands in for SB3's HerReplayBuffer. As there, an episode can be drawn once it has ended.

    It takes that class's keywords, and `address`, `table`, `token`, `tls` and `timeout`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        *,
        address: Address | None = None,
        table: str = "replay",
        **access: Unpack[Access],
    ) -> None:
        _table.check_access("HerReplayBuffer", access)
        for goal in ("achieved_goal", "desired_goal"):
            if goal not in getattr(observation_space, "spaces", ()):
                raise ar.InvalidInput(f"HerReplayBuffer needs Dict observations with {goal!r}")
        if not n_sampled_goal >= 0:
            raise ar.InvalidInput(f"n_sampled_goal is {n_sampled_goal}, but must be at least 0")
        given = (buffer_size, observation_space, action_space, device, n_envs)
        flags = (optimize_memory_usage, handle_timeout_termination)
        super().__init__(*given, *flags, address=address, table=table, **access)
        self.env, self.copy_info_dict = env, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        self._strategy: Any = getattr(goal_selection_strategy, "name", goal_selection_strategy)
        self._strategy = str(self._strategy).lower()
        self._window()  # which checks the strategy
        self.goal_selection_strategy = sb3.her.GoalSelectionStrategy[self._strategy.upper()]
        # For each environment, the arguments of `add` for the steps of its running episode.
        self._running: list[list[tuple[Any, ...]]] = [[] for _ in range(n_envs)]

    def set_env(self, env: Any) -> None:
        self.env = env
        if self._learner is not None:
            self._learner.close()
            self._learner = None

    def truncate_last_trajectory(self) -> None:
        """Ends the running episodes, so that they can be drawn."""
        for index, steps in enumerate(self._running):
            if steps:
                self._store_episode(index)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if self.env is None:
            raise ar.InvalidInput("the buffer needs an environment for its rewards; call set_env")
        if self._learner is None and not self.client.info().size:
            if self.address is None:
                raise ar.InvalidInput(_NO_EPISODE)
            _table.log.warning("waiting for another trainer, since %s", _NO_EPISODE)
        return super().sample(batch_size, env)

    def reset(self) -> None:
        super().reset()
        self._running = [[] for _ in range(self.n_envs)]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"env": None}
        if state["address"] is not None:  # this run will store them, and a load must not again
            state["_running"] = [[] for _ in self._running]
        return state

    def _new_actor(self) -> ar.StepActor:
        return ar.StepActor(self._address, table=self.table, **self._access)

    def _write(self, step: tuple[Any, ...], ended: Any, infos: Any) -> None:
        plain = [_infos.to_plain(info) for info in infos] if self.copy_info_dict else None
        if not all(np.isfinite(step[2])):
            raise ar.InvalidInput(f"reward is {step[2]}, but must be finite")
        for index, steps in enumerate(self._running):
            own = (map_parts(lambda column, row=index: column[row].copy(), part) for part in step)
            steps.append((*own, None if plain is None else plain[index]))
            if ended is not None and ended[index]:
                self._store_episode(index)

    def _store_episode(self, index: int) -> None:
        if self._client is None:
            self._connect()
        assert self._actor is not None
        steps, self._running[index] = self._running[index], []
        for *step, info in steps:
            self._actor.add(*step, extras=None if info is None else ar.Objects([info]))
        self._actor.end_episode()
        self._actor.flush()

    def _window(self) -> ar.Hindsight:
        rewards = functools.partial(_rewards, self.env, self.copy_info_dict)
        return ar.Hindsight(rewards, strategy=self._strategy, share=self.her_ratio)


def _rewards(env: Any, has_infos: bool, achieved: Any, goals: Any, extras: Any) -> Any:
    if has_infos:
        infos: Any = np.array([_infos.from_plain(each) for each in extras], object)
    else:
        infos = [{} for _ in goals]
    shape = (len(goals), *(goals.shape[1:] or (1,)))  # SB3 gives a Discrete an axis
    arguments = (achieved.reshape(shape), goals.reshape(shape), infos)
    return env.env_method("compute_reward", *arguments, indices=[0])[0]

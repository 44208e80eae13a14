"""The buffer for hindsight replay. Checkpoints hold its attributes by name, so rename none."""

import functools
from typing import Any, Unpack

import numpy as np
import stable_baselines3 as sb3

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.sb3 import _infos, _model, _samples, _steps
from apex_replay_adapters.sb3._buffer import ReplayBuffer

_NO_EPISODE = (
    "no episode has ended yet, so there is nothing to draw; make learning_starts larger than the "
    "length of an episode, times the number of environments"
)
# SB3's class samples through these, which index its arrays.
_METHODS_ON_ARRAYS = ("_get_real_samples", "_get_virtual_samples", "_sample_goals")
_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class HerReplayBuffer(ReplayBuffer, sb3.HerReplayBuffer):
    """Stands in for SB3's HerReplayBuffer. As there, an episode can be drawn once it has ended.

    It takes that class's keywords, and `address`, `table`, `token`, `tls` and `timeout`. Its
    transitions are of one step, so it refuses an `n_steps` above 1.
    """

    # For each environment, its running episode: each step's _STEP_FIELDS, and then its info.
    _running: list[list[tuple[Any, ...]]]
    # Episodes that a load has ended while the table could not be reached.
    _unstored: list[list[tuple[Any, ...]]]
    # SB3 drops a whole episode when it overwrites the first step. This has the keys of the
    # episodes in the buffer's own table, by the value of `_added` at which that would happen.
    _expiring: dict[int, list[Any]]
    _saved_keys: Any = (
        None  # in an older checkpoint, those that the steps in `_saved` had, in order
    )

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
        n_steps: int | None = None,
        gamma: float | None = None,
        **access: Unpack[Access],
    ) -> None:
        _table.check_access("HerReplayBuffer", access)
        for goal in ("achieved_goal", "desired_goal"):
            if goal not in getattr(observation_space, "spaces", ()):
                raise ar.InvalidInput(f"HerReplayBuffer needs Dict observations with {goal!r}")
        if not n_sampled_goal >= 0:
            raise ar.InvalidInput(f"n_sampled_goal is {n_sampled_goal}, but must be at least 0")
        for name in _METHODS_ON_ARRAYS:
            if getattr(type(self), name) is not getattr(sb3.HerReplayBuffer, name):
                raise ar.InvalidInput(
                    f"{type(self).__name__} overrides {name}, which would never be called: the "
                    "table picks the steps and the goals. Override sample instead"
                )
        given = (buffer_size, observation_space, action_space, device, n_envs)
        flags = (optimize_memory_usage, handle_timeout_termination)
        super().__init__(
            *given, *flags, address=address, table=table, n_steps=n_steps, gamma=gamma, **access
        )
        self.env, self.copy_info_dict = env, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy))
        self._window(strategy.lower())  # which checks the strategy
        self.goal_selection_strategy = sb3.her.GoalSelectionStrategy[strategy.upper()]
        self._forget_steps()

    def set_env(self, env: Any) -> None:
        self.env = env
        self._close_learners()

    def truncate_last_trajectory(self) -> None:
        """Ends the running episodes, so that they can be drawn."""
        truncated = np.bool_(self.handle_timeout_termination)
        for index, steps in enumerate(self._running):
            if steps:
                *transition, _, _, info = steps[-1]
                steps[-1] = (*transition, ~truncated, truncated, info)
                self._unstored.append(steps)
                self._running[index] = []
        if self._unstored and (self._client is not None or self.address is None):
            self._store_unstored(self.client)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if self.env is None:
            raise ar.InvalidInput("the buffer needs an environment for its rewards; call set_env")
        # As SB3's: the rows that keep their goals, and then a fixed number that get new ones.
        relabelled = int(self.her_ratio * batch_size)
        parts = []
        if relabelled < batch_size:
            parts.append(self._draw_window(batch_size - relabelled, None).data)
        if relabelled:
            part = self._draw_window(relabelled, self.goal_selection_strategy.name.lower()).data
            # The window's gamma is 1, so this is the step's own discount, or 0 after termination.
            parts.append(part | {"step_discount": part["discount"] + part["terminated"]})
        names = (*_STEP_FIELDS, "step_discount")
        data = {
            name: _steps.joined([part[name] for part in parts])
            for name in names
            if name in parts[0]
        }
        return _samples.as_tensors(self, self._transitions(data, env), env, copy=False)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"env": None}
        if state["_is_copy"] and state["address"] is not None:  # this buffer will store them
            state |= {"_running": [[] for _ in self._running], "_unstored": []}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_expiring": {}, "_unstored": []} | state)

    def _agreed_with(self, model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        chosen, load = super()._agreed_with(model, keywords), _model.model_load()
        if load is not None and "n_steps" not in _model.given_to(load):
            chosen.pop("n_steps", None)  # whatever a saved model says, it trained on single steps
        return chosen

    def _set_returns(self, n_steps: Any, gamma: Any) -> None:
        if n_steps != 1:
            raise ar.InvalidInput(
                f"n_steps is {n_steps!r:.60}, but hindsight transitions are of one step, as in "
                "SB3's HerReplayBuffer; leave n_steps out"
            )
        super()._set_returns(n_steps, gamma)

    def _write(
        self, step: _steps.Step, done: Any, terminated: Any, truncated: Any, infos: Any
    ) -> None:
        client = self._checked_client()
        plain = [None] * self.n_envs
        if self.copy_info_dict:
            rows = np.broadcast_to(np.array(infos, object), self.n_envs)
            plain = [_infos.to_plain(info) for info in rows]
        if not np.isfinite(step[2]).all():
            raise ar.InvalidInput(f"reward is {step[2]}, but must be finite")
        if overwritten := self._expiring.pop(self._added, None):
            client.delete(np.concatenate(overwritten))
            if not self._expiring:
                self._close_learners()  # so that the next draw looks whether the table is empty
        fields = (*step, terminated, done ^ terminated)
        for index, steps in enumerate(self._running):
            steps.append((*[_steps.row_of(part, index) for part in fields], plain[index]))
            if done[index]:
                self._running[index] = []
                self._store_episode(client, steps, self._added + 1)

    def _connect(self) -> ar.Client:
        client = super()._connect()
        self._store_unstored(client)
        return client

    def _store_unstored(self, client: ar.Client) -> None:
        while self._unstored:
            self._store_episode(client, self._unstored.pop(0), self._added)

    def _store_episode(self, client: ar.Client, steps: list[tuple[Any, ...]], end: int) -> None:
        """`end` is the value of `_added` after the episode's last step."""
        *columns, infos = zip(*steps, strict=True)
        data = dict(zip(_STEP_FIELDS, map(_steps.stacked, columns), strict=True))
        data["step_discount"] = np.ones(len(steps), np.float32)
        if self.copy_info_dict:
            data["extras"] = ar.Objects(list(infos))
        keys = client.insert(data, episode=0)  # whose last step has a flag that ends it
        if self.address is None and len(steps) <= self.buffer_size:
            self._expiring.setdefault(end - len(steps) + self.buffer_size, []).append(keys)

    def _recorded_steps(self, steps: dict[str, Any], action_space: Any) -> dict[str, Any]:
        if self.copy_info_dict:
            raise ar.InvalidInput("copy_info_dict is True, but a dataset's infos are not imported")
        return super()._recorded_steps(steps, action_space)

    def _restore(self, client: ar.Client) -> bool:
        is_added = super()._restore(client)
        if not is_added:  # the run that saved them went on, and so stored these episodes too
            self._running = [[] for _ in self._running]
            self._unstored = []
        if self.address is None and self._saved_keys is not None:
            old, new = self._saved_keys, _keys_of(client)
            self._expiring = {
                time: [new[old.searchsorted(keys[_are_in(keys, old)])] for keys in episodes]
                for time, episodes in self._expiring.items()
            }
        else:
            self._expiring = {}
        self._saved_keys = None
        return is_added

    def _forget_steps(self) -> None:
        super()._forget_steps()
        self._running = [[] for _ in range(self.n_envs)]
        self._unstored = []
        self._expiring = {}

    def _note_empty(self) -> None:
        if self.address is None:
            raise ar.InvalidInput(_NO_EPISODE)
        _table.log.warning("waiting for another trainer, since %s", _NO_EPISODE)

    def _window(self, kind: Any) -> ar.Hindsight | None:
        """`kind` is a strategy, or None for steps that keep their goals."""
        if kind is None:
            return None
        rewards = functools.partial(_rewards, self.env, self.copy_info_dict)
        return ar.Hindsight(rewards, gamma=1, strategy=kind, share=1)


def _keys_of(client: ar.Client) -> Any:
    """In order of age, which on one shard is also that of their values."""
    pages = [page.key for page in client.scan(fields="terminated")]
    return np.concatenate([np.zeros(0, np.int64), *pages])


def _are_in(keys: Any, sorted_keys: Any) -> Any:
    return sorted_keys.searchsorted(keys, "right") > sorted_keys.searchsorted(keys)


def _rewards(env: Any, has_infos: bool, achieved: Any, goals: Any, extras: Any) -> Any:
    if has_infos:
        infos: Any = np.array([_infos.from_plain(each) for each in extras], object)
    else:
        infos = [{} for _ in goals]
    shape = (len(goals), *(goals.shape[1:] or (1,)))  # SB3 gives a Discrete an axis
    arguments = (achieved.reshape(shape), goals.reshape(shape), infos)
    return env.env_method("compute_reward", *arguments, indices=[0])[0]

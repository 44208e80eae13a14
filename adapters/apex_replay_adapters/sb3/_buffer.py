"""The buffer for DQN, SAC and TD3. Checkpoints hold its attributes by name, so rename none."""

from typing import Any, Unpack

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.sb3 import _model, _samples, _steps
from apex_replay_adapters.sb3._on_table import CLIENTS, BufferOnTable
from apex_replay_adapters.sb3._samples import DrawnRows, Transitions
from apex_replay_adapters.sb3._shared import SharedTable

# Steps reach a service with a delay. For the first steps of a run, a draw first sends them once
# they are this fraction of all, so that early training does not see only its oldest steps.
_EARLY_STEPS = 4096
_MOST_UNSENT = 1 / 32
_TIMED_OUT = "TimeLimit.truncated"


class ReplayBuffer(BufferOnTable):
    """Stands in for SB3's ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. Use one thread.

    SB3 gives the first six arguments; give the others as `replay_buffer_kwargs`.

    Args:
        address: a service that several trainers may share. Its own capacity then applies. With
            None, the steps are in a Local of `buffer_size`, seeded from NumPy's global generator.
        n_steps, gamma: for n-step returns. They are those of the model that builds the buffer.
            With no model, `n_steps` is 1 unless given, and above 1 it needs `gamma`.
        alpha: the exponent of priorities, which only a PrioritizedDQN can train with.
        table, token, tls, timeout: as for apex_replay.Client.

    It connects at its first use. A pickled buffer, as from `save_replay_buffer`, holds the steps.
    With no address, it goes on to draw what the saved buffer would have drawn.
    """

    n_steps: int
    gamma: float | None
    _is_n_steps_chosen = False  # by the user, so that a loaded buffer's does not replace it
    _has_model = False  # which stores continuous actions scaled to [-1, 1]
    _is_weighted = False  # its model applies importance weights
    _casts: tuple[_steps.Cast, ...]  # for obs, next_obs, action, reward and done
    _NOT_SAVED = (*CLIENTS, "_casts")

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        address: Address | None = None,
        table: str = "replay",
        n_steps: int | None = None,
        gamma: float | None = None,
        alpha: float | None = None,
        **access: Unpack[Access],
    ) -> None:
        _table.check_access(type(self).__name__, access)
        if optimize_memory_usage:
            raise ar.InvalidInput(
                "optimize_memory_usage is True, but this buffer always stores each observation "
                "once; leave it False"
            )
        # SB3's own ReplayBuffer, between this class and that one, would allocate the arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = bool(handle_timeout_termination)
        is_double = action_space.dtype == np.float64
        self._action_dtype = np.dtype(np.float32) if is_double else action_space.dtype
        chosen = _model.return_options_in({"n_steps": n_steps, "gamma": gamma})
        if (model := _model.builder_of(self)) is None:
            self.alpha = alpha
            self._set_returns(chosen.get("n_steps", 1), gamma)
        else:
            self._follow(model, self._agreed_with(model, chosen), _model.alpha_for(model, alpha))
        self._forget_clients()
        self._place(address, table, access)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        as_obs, as_next_obs, as_action, as_reward, as_done = self._casts
        action = as_action(action)
        terminated = done = as_done(done)
        truncated = None
        if self.handle_timeout_termination:
            if type(infos) is not list or len(infos) != self.n_envs:
                _steps.check_infos(infos, self.n_envs)
            for info in infos:
                if info.get(_TIMED_OUT):
                    truncated = as_done([each.get(_TIMED_OUT, False) for each in infos])
                    terminated = done & ~truncated
                    break
        step = (as_obs(obs), action, as_reward(reward), as_next_obs(next_obs))
        self._write(step, done, terminated, truncated, infos)
        self._added += 1
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if self.alpha and not self._is_weighted:
            raise ar.InvalidInput(
                f"alpha is {self.alpha}, but only a PrioritizedDQN sets priorities and applies "
                "importance weights; leave alpha out, or load this buffer with load_replay_buffer"
            )
        return self._samples(self._draw(batch_size), env)

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        """Every sample comes through here, so that a subclass can augment it."""
        if not isinstance(batch_inds, DrawnRows):
            raise ar.InvalidInput(f"_get_samples was given indices, but {_samples.NO_POSITIONS}")
        # A subclass may call this twice, and change each result in place.
        copies = type(self) is not ReplayBuffer
        return _samples.as_tensors(self, batch_inds.transitions, env, copies)

    def _agreed_with(self, model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        return _model.agreed(model, keywords)

    def _follow(self, model: Any, chosen: dict[str, Any], alpha: float | None) -> None:
        self._set_returns(chosen.get("n_steps", 1), chosen.get("gamma", model.gamma))
        self._is_n_steps_chosen = "n_steps" in chosen
        self._has_model, self._is_weighted = True, _model.applies_weights(type(model))
        self.alpha = alpha
        _model.write_back(model, {"n_steps": self.n_steps, "gamma": self.gamma})

    def _set_returns(self, n_steps: Any, gamma: Any) -> None:
        if not isinstance(n_steps, int | np.integer) or n_steps < 1:
            raise ar.InvalidInput(f"n_steps is {n_steps!r:.60}, but must be a whole number above 0")
        if gamma is not None:
            _table.check_number("gamma", gamma, 1)
        elif n_steps > 1:
            raise ar.InvalidInput(
                f"n_steps is {n_steps}, but no model builds this buffer, so it also needs gamma"
            )
        self.n_steps, self.gamma = int(n_steps), gamma

    def _join_model(self) -> tuple[Address | None, str, Access]:
        self._is_weighted = False
        if (model := _model.buffer_loader()) is not None:
            return self._replace_buffer_of(model)
        if (load := _model.model_load()) is not None:
            return self._come_with_model(load)
        return None, self.table, {}

    def _replace_buffer_of(self, model: Any) -> tuple[Address | None, str, Access]:
        """For `load_replay_buffer`. The file gives the steps, and the model their table."""
        buffer = model.replay_buffer  # which this one is about to replace
        chosen = _model.return_options_in(model.replay_buffer_kwargs) | _model.chosen_for(model)
        if isinstance(buffer, ReplayBuffer) and buffer._is_n_steps_chosen:
            chosen.setdefault("n_steps", buffer.n_steps)
        if "n_steps" not in chosen and self.n_steps > 1:  # as SB3's own n-step buffer stays one
            chosen = {"n_steps": self.n_steps, "gamma": self.gamma} | chosen
        self._follow(model, chosen, _model.alpha_for(model, None))
        if isinstance(buffer, ReplayBuffer):
            return buffer.address, buffer.table, buffer._access
        return None, self.table, {}

    def _come_with_model(self, load: _model.ModelLoad) -> tuple[Address | None, str, Access]:
        """For a model that was saved with `include=["replay_buffer"]`, and so builds no buffer."""
        given = _model.given_to(load)
        self._set_returns(given.get("n_steps", self.n_steps), given.get("gamma", self.gamma))
        load.keywords.update(given)
        self._has_model, self._is_weighted = True, _model.applies_weights(load.algorithm)
        self.alpha = load.given.get("alpha", self.alpha) if self._is_weighted else None
        if (keywords := load.given.get("replay_buffer_kwargs")) is None:
            # A file of release 0.2 has the token's text there, which the model must not save again.
            if saved := _model.saved_keywords():
                newer = {name: given[name] for name in given.keys() & saved.keys()}
                load.keywords["replay_buffer_kwargs"] = _model.fit_to_save(saved | newer)
            return self.address, self.table, self._access
        load.keywords["replay_buffer_kwargs"] = _model.fit_to_save(keywords)
        access: Any = {name: keywords[name] for name in keywords.keys() & Access.__optional_keys__}
        return keywords.get("address"), keywords.get("table", "replay"), access

    def _forget_clients(self) -> None:
        super()._forget_clients()
        self._casts = (
            _steps.cast_to_space("obs", self.observation_space, self.n_envs),
            _steps.cast_to_space("next_obs", self.observation_space, self.n_envs),
            _steps.cast_action(self._action_dtype, (self.n_envs, *self.action_space.shape)),
            _steps.cast("reward", np.dtype(np.float32), (self.n_envs,)),
            _steps.cast("done", np.dtype(np.bool_), (self.n_envs,)),
        )

    def _checked_client(self) -> ar.Client:
        """For training. A table that is unfit for that can still be read or cleared by `client`."""
        client = self._client or self._connect()
        if self.address is not None and self._shared is None:
            self._shared = SharedTable(
                client, self.observation_space, self.action_space, self._has_model
            )
        return client

    def _write(
        self, step: _steps.Step, done: Any, terminated: Any, truncated: Any, infos: Any
    ) -> None:
        """`truncated` is None if no row is."""
        actor = self._actor or self._first_actor()
        last = self._last_next_obs
        # SB3 takes transitions in any order, where an actor would take that for a mistake.
        if last is not None and (obs := _steps.as_bytes(step[0])) != last:
            actor.end_episode(_steps.differing_rows(obs, last, self.n_envs))
        may_go_on = True
        if truncated is None and not np.count_nonzero(done):
            actor.add(*step, done, done)
        else:
            ended = done if truncated is None else done | truncated
            actor.add(*step, terminated, ended ^ terminated)
            actor.end_episode(ended)  # the next may start from this very observation
            may_go_on = np.count_nonzero(ended) < self.n_envs
        is_compared = may_go_on and self.n_steps == 1
        self._last_next_obs = _steps.as_bytes(step[3]) if is_compared else None

    def _first_actor(self) -> ar.StepActor:
        self._checked_client()  # which may restore one
        self._actor = self._actor or self._actor_on(self._address)
        return self._actor

    def _recorded_steps(self, steps: dict[str, Any], action_space: Any) -> dict[str, Any]:
        """Converts an episode from its environment's own terms to what the model would store."""
        action = steps["action"]
        if not isinstance(action, np.ndarray) or action.shape[1:] != self.action_space.shape:
            raise ar.InvalidInput(
                f"the actions are of {action_space}, but the model's are of {self.action_space}"
            )
        if self._has_model and isinstance(self.action_space, spaces.Box):
            action = _steps.scaled_actions(action, action_space)
        stored = steps | {"action": action.astype(self._action_dtype)}
        for name in ("obs", "next_obs"):
            stored[name] = _steps.recorded_observations(name, steps[name], self.observation_space)
        return stored

    def _count_recorded(self, steps: int) -> None:
        self._advance(steps // self.n_envs)

    def _draw(self, batch_size: int) -> ar.Batch:
        if self._added < _EARLY_STEPS and self._added - self._flushed > _MOST_UNSENT * self._added:
            self._send_steps()
        return self._draw_window(batch_size, self.n_steps)

    def _draw_window(self, batch_size: int, kind: Any) -> ar.Batch:
        learner = self._learners.get(kind) or self._new_learner(batch_size, kind)
        batch = learner.sample(batch_size)
        if self._shared is not None:
            self._shared.check(batch, must_be_uniform=not self._is_weighted)
        return batch

    def _new_learner(self, batch_size: int, kind: Any) -> ar.Learner:
        self._checked_client()
        # On a Local, `info` stores the actor's steps, which a run that had not stopped would not.
        if self._actor is None and not self.client.info().size:
            self._note_empty()
        self._learners[kind] = ar.Learner(
            self._address,
            table=self.table,
            batch_size=batch_size,
            beta=0.0,  # the quickest, and PrioritizedDQN makes its own weights
            stratified=bool(self.alpha),
            window=self._window(kind),
            **self._access,
        )
        return self._learners[kind]

    def _note_empty(self) -> None:
        """A shared table may yet be filled by others, so a draw from one waits."""
        if self.address is None:
            raise ar.InvalidInput("the buffer is empty, so there is nothing to draw")

    def _window(self, kind: Any) -> ar.Sequence | ar.Hindsight | None:
        return ar.Sequence(kind) if kind > 1 else None

    def _samples(self, batch: ar.Batch, env: Any) -> Any:
        return self._get_samples(DrawnRows(self._transitions(batch.data, env)), env=env)

    def _transitions(self, data: dict[str, Any], env: Any) -> Transitions:
        if self.n_steps == 1:
            return _samples.one_step(data, self.gamma, self._normalize_reward, env)
        assert self.gamma is not None
        return _samples.n_step(data, self.gamma, self._normalize_reward, env)

    def _update(self, batch: ar.Batch, td_errors: Any) -> None:
        self._learners[self.n_steps].update(batch, td_errors)

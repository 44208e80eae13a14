"""The buffer for DQN, SAC and TD3. Checkpoints hold its attributes by name, so rename none."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, type_aliases

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address, log
from apex_replay_server import Local

# An actor stores steps up to 128 at a time. While the table is small, a draw first stores them
# once they are this fraction of it, so that early training sees its newest steps.
_MOST_UNSTORED = 1 / 32
# How long a load waits to hear from the service, before it leaves that to the first use.
_PROBE_S = 5.0
_CPU = torch.device("cpu")
_CLIENTS = ("_address", "_client", "_actor", "_learner", "_casts")
_made: "weakref.WeakSet[ReplayBuffer]" = weakref.WeakSet()  # by models, rather than by loads


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for SB3's ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. Use one thread.

    SB3 gives the first six arguments; give the others as `replay_buffer_kwargs`.

    Args:
        address: a service that several trainers may share. Its own capacity then applies. With
            None, the steps are in a Local of `buffer_size`, seeded from NumPy's global generator.
        n_steps, gamma: for n-step returns. SB3 does not pass on the model's own.
        alpha: the exponent of priorities, which PrioritizedDQN sets. None draws uniformly.
        table, token, tls, timeout: as for apex_replay.Client.

    It connects at its first use. A pickled buffer, as from `save_replay_buffer`, holds the steps.
    """

    pos: int
    full: bool
    _address: Any  # the given one, or the buffer's own Local
    _client: ar.Client | None
    _actor: ar.StepActor | None
    _learner: ar.Learner | None
    _casts: tuple[Callable[[Any], Any], ...]  # for observations, actions, rewards and flags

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
        n_steps: int = 1,
        gamma: float = 0.99,
        alpha: float | None = None,
        **access: Unpack[Access],
    ) -> None:
        if optimize_memory_usage:
            raise ar.InvalidInput(
                "optimize_memory_usage is True, but this buffer always stores each observation "
                "once; leave it False"
            )
        if not isinstance(n_steps, int | np.integer) or n_steps < 1:
            raise ar.InvalidInput(f"n_steps is {n_steps!r:.60}, but must be a whole number above 0")
        _table.check_number("gamma", gamma, 1)
        # The class between these two would allocate the arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = bool(handle_timeout_termination)
        is_double = action_space.dtype == np.float64
        self._action_dtype = np.dtype(np.float32) if is_double else action_space.dtype
        self.n_steps, self.gamma, self.alpha = n_steps, gamma, alpha
        self._added = self._flushed = 0  # steps of every environment
        self._saved = b""  # from a checkpoint, until they are in the table
        self._forget_clients()
        self.move_to(address, table=table, **access)
        _made.add(self)
        if isinstance(access.get("token"), str):
            warnings.warn(
                "model.save and save_replay_buffer will write this token into their files; to "
                "keep it out, give the pathlib.Path of its file, or set APEX_REPLAY_TOKEN",
                stacklevel=2,
            )
        if isinstance(address, Local):
            warnings.warn(
                "model.save cannot write a Local, so it will need "
                "exclude=['replay_buffer_kwargs']; with no address, the buffer makes its own",
                stacklevel=2,
            )

    def move_to(
        self, address: Address | None, *, table: str = "replay", **access: Unpack[Access]
    ) -> None:
        """Gives the buffer another table, which takes its steps if it is empty."""
        _table.check_access(type(self).__name__, access)
        if self._client is not None:
            saved = _table.export_bytes(self.client)
            self._disconnect()
            self._saved = saved
        self.address, self.table, self._access = address, table, access

    @property
    def client(self) -> ar.Client:
        """A client of the table, for `info`, `scan`, `delete` and so on. Every step is stored."""
        client = self._client or self._connect()
        self._flush()
        return client

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        if self._client is None:
            self._connect()
        if len(infos) != self.n_envs:
            raise ar.InvalidInput(
                f"this is of {len(infos)} environments, but the buffer was made for {self.n_envs}"
            )
        as_obs, as_action, as_reward, as_flags = self._casts
        terminated = truncated = ended = as_flags(done)
        if has_end := np.count_nonzero(ended):
            timed_out = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
            truncated = ended & timed_out & self.handle_timeout_termination
            terminated = ended ^ truncated
        step = (as_obs(obs), as_action(action), as_reward(reward), as_obs(next_obs))
        self._write((*step, terminated, truncated), ended if has_end else None, infos)
        self._added += 1
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def sample(self, batch_size: int, env: Any = None) -> Any:
        batch = self._draw(batch_size)
        if self._may_be_skewed:
            self._check_uniform(batch)
        return self._samples(batch, env)

    def size(self) -> int:
        """In steps of every environment, as SB3 counts. A shared table's are all counted."""
        if self.address is None:
            return int(self.buffer_size if self.full else self.pos)
        return self.client.info().size // int(self.n_envs)

    def reset(self) -> None:
        if self.address is not None:
            raise ar.InvalidInput(
                "reset() would empty a shared table; for that, use client.clear()"
            )
        self.close()

    def close(self) -> None:
        """Sends the last steps to a shared table, or frees the buffer's own. Exit does so too."""
        self._disconnect()
        if self.address is None:
            self.pos, self.full, self._added, self._flushed, self._saved = 0, False, 0, 0, b""

    def __getstate__(self) -> dict[str, Any]:
        is_unused = self._client is None and (self._saved or self.address is None)
        state = {name: value for name, value in vars(self).items() if name not in _CLIENTS}
        state["_saved"] = self._saved if is_unused else _table.export_bytes(self.client)
        if isinstance(self.address, Local):  # it cannot be saved, so the copy has its own
            state |= {"address": None, "table": "replay"}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_clients()
        self._warn_of_another_table()
        if self.address is None or not self._saved:
            return
        try:
            probe: Access = {**self._access, "timeout": _PROBE_S}
            with ar.Client(self.address, table=self.table, **probe) as client:
                client.info()
        except (ar.ReplayError, OSError) as error:
            log.warning(
                "%s. The buffer keeps the checkpoint's steps until its first use, and "
                "replay_buffer.move_to(address) can give it another table.",
                str(error).removesuffix("."),
            )
        else:
            self._connect()

    def _disconnect(self) -> None:
        for each in (self._actor, self._learner, self._client):
            if each is not None:
                each.close()
        self._forget_clients()

    def _warn_of_another_table(self) -> None:
        """A load replaces the model's buffer, so the file's address counts, not the model's."""
        given = {(str(each.address), each.table) for each in _made if each.address is not None}
        if given and (str(self.address), self.table) not in given:
            log.warning(
                "the loaded buffer uses %s, as when it was saved, and not the model's; to change "
                "that, call replay_buffer.move_to(address, table=...)",
                f"table {self.table!r} at {self.address}" if self.address else "a table of its own",
            )

    def _forget_clients(self) -> None:
        self._address = self._client = self._actor = self._learner = None
        self._casts = (
            _cast_to_space(self.observation_space, self.n_envs),
            _cast(self._action_dtype, (self.n_envs, *self.action_space.shape)),
            _cast(np.dtype(np.float32), (self.n_envs,)),
            _cast(np.dtype(np.bool_), (self.n_envs,)),
        )

    def _connect(self) -> ar.Client:
        address = self.address
        capacity = self.buffer_size * self.n_envs
        if address is None:
            seed = np.random.randint(2**31)  # noqa: NPY002 - the model's seed is in that generator
            options = _table.own_options(capacity, self.alpha or 0, epsilon=1e-6)
            address = Local(tables={self.table: {}}, seed=seed, **options)
        client = ar.Client(address, table=self.table, **self._access)
        if self.address is not None:
            _table.check_shared(client, capacity, self.alpha, self.n_envs)
        self._may_be_skewed = self.address is not None or bool(self.alpha)
        _table.restore(client, self._saved)
        self._address, self._client, self._saved = address, client, b""
        self._actor = self._new_actor()
        return client

    def _new_actor(self) -> ar.StepActor:
        envs: dict[str, Any] = {"num_envs": self.n_envs, "autoreset": "disabled"}
        return ar.StepActor(self._address, table=self.table, **envs, **self._access)

    def _write(self, step: tuple[Any, ...], ended: Any, infos: Any) -> None:
        """`ended` is None if no episode ends."""
        assert self._actor is not None
        self._actor.add(*step)
        if ended is not None:
            self._actor.end_episode(ended)  # the next may start from this very observation

    def _flush(self) -> None:
        if self._actor is not None and self._flushed < self._added:
            self._actor.flush()
            self._flushed = self._added

    def _window(self) -> ar.Sequence | ar.Hindsight | None:
        # Not an NStep, since VecNormalize clips each reward before the sum.
        return ar.Sequence(self.n_steps) if self.n_steps > 1 else None

    def _draw(self, batch_size: int) -> ar.Batch:
        if self._client is None:
            self._connect()
        if self._added < 128 / _MOST_UNSTORED and (
            self._added - self._flushed > _MOST_UNSTORED * self._added
        ):
            self._flush()
        if self._learner is None:
            self._learner = ar.Learner(
                self._address,
                table=self.table,
                batch_size=batch_size,
                stratified=bool(self.alpha),
                window=self._window(),
                **self._access,
            )
        return self._learner.sample(batch_size)

    def _check_uniform(self, batch: ar.Batch) -> None:
        """A PrioritizedDQN may have set priorities, and this trainer learns with no weights."""
        if batch.probability.max() > 2 * batch.probability.min():
            assert self._client is not None
            options = self._client.info().options
            by_priority = options["sampler"] != "uniform" and options["alpha"] > 0
            is_rank = options["sampler"] == "rank"
            if options["terminal_bias"] or (by_priority and (is_rank or np.ptp(batch.priority))):
                self._may_be_skewed = False
                log.warning(
                    "table %r draws some steps more often than others, and this trainer applies no "
                    "importance weights; give it a table with the sampler 'uniform'",
                    self.table,
                )

    def _samples(self, batch: ar.Batch, env: Any) -> Any:
        data, rows = batch.data, len(batch)
        if self.n_steps == 1:
            obs, action, next_obs = data["obs"], data["action"], data["next_obs"]
            reward, discounts = self._normalize_reward(data["reward"].reshape(rows, 1), env), None
            terminated = data["terminated"]
        else:
            steps, each = data["mask"].sum(axis=1), np.arange(rows)
            obs, action = map_parts(lambda part: part[:, 0], data["obs"]), data["action"][:, 0]
            next_obs = map_parts(lambda part: part[each, steps], data["obs"])
            gammas = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
            rewards = self._normalize_reward(data["reward"], env) * gammas[:-1] * data["mask"]
            reward, discounts = rewards.sum(axis=1, keepdims=True), gammas[steps, None]
            terminated = data["terminated"].any(axis=1)
        is_dict = isinstance(obs, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            self._observations(obs, env),
            self._tensor(np.asarray(action, self._action_dtype).reshape(rows, self.action_dim)),
            self._observations(next_obs, env),
            self._tensor(terminated.astype(np.float32).reshape(rows, 1)),
            self._tensor(reward),
            None if discounts is None else self._tensor(discounts),
        )

    def _observations(self, obs: Any, env: Any) -> Any:
        space, shape = self.observation_space, self.obs_shape
        if isinstance(obs, dict):
            obs = {key: _shaped(obs[key], space[key], own) for key, own in shape.items()}
        else:
            obs = _shaped(obs, space, shape)
        return map_parts(self._tensor, self._normalize_obs(obs, env))

    def _tensor(self, array: Any) -> Any:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor if self.device == _CPU else tensor.to(self.device)


def map_parts(function: Callable[..., Any], value: Any) -> Any:
    """SB3's observations are an array, or a flat dict of them."""
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items()}
    return function(value)


def _cast(dtype: Any, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """A function that converts as SB3's assignment to its arrays does."""

    def cast(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            return value
        return np.asarray(value, dtype).reshape(shape)

    return cast


def _cast_to_space(space: Any, envs: int) -> Callable[[Any], Any]:
    if not isinstance(space, spaces.Dict):
        return _cast(space.dtype, (envs, *space.shape))
    casts = {key: _cast_to_space(part, envs) for key, part in space.items()}
    return lambda value: {key: cast(value[key]) for key, cast in casts.items()}


def _shaped(array: Any, space: Any, shape: tuple[int, ...]) -> Any:
    return np.asarray(array, space.dtype).reshape(len(array), *shape)

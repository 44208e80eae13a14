"""From a table's batch to the samples that SB3's algorithms train on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from stable_baselines3.common import type_aliases

import apex_replay as ar
from apex_replay_adapters.sb3._steps import map_parts

if TYPE_CHECKING:
    from apex_replay_adapters.sb3._buffer import ReplayBuffer

NO_POSITIONS = (
    "this buffer keeps its steps in a table, so they have no positions in arrays. A subclass's "
    "_get_samples can only pass batch_inds on to super()._get_samples, and change the result"
)


class Transitions(NamedTuple):
    """Arrays with B rows, of which only the rewards are normalized."""

    obs: Any
    action: Any
    next_obs: Any
    terminated: Any
    reward: Any  # (B, 1)
    discount: Any  # (B, 1), or None where it is the model's gamma


class DrawnRows:
    """What `_get_samples` gets as `batch_inds`. It has their length, and refuses to be an index.

    Any numbers in its place would pick other steps' rows from a subclass's own arrays.
    """

    def __init__(self, transitions: Transitions) -> None:
        self.transitions, self.shape = transitions, (len(transitions.action),)

    def __len__(self) -> int:
        return self.shape[0]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ar.InvalidInput(f"batch_inds was used as numbers, but {NO_POSITIONS}")

    __array__ = __getitem__ = __iter__ = __add__ = __sub__ = __mod__ = _refuse


def one_step(
    data: dict[str, Any], gamma: float | None, normalize: Callable[[Any], Any]
) -> Transitions:
    discount, factors = None, data.get("step_discount")
    if factors is not None and np.count_nonzero(factors != 1):
        if gamma is None:
            raise ar.InvalidInput(
                "the table has steps with a discount= of their own, which multiplies gamma, but "
                "no model built this buffer; give it gamma"
            )
        discount = (gamma * factors).astype(np.float32)[:, None]
    reward = normalize(data["reward"].astype(np.float32, copy=False).reshape(-1, 1))
    return Transitions(
        data["obs"], data["action"], data["next_obs"], data["terminated"], reward, discount
    )


def n_step(data: dict[str, Any], gamma: float, normalize: Callable[[Any], Any]) -> Transitions:
    """From a Sequence rather than an NStep, since VecNormalize clips each reward before the sum."""
    mask = data["mask"]
    lengths, rows = mask.sum(axis=1), np.arange(len(mask))
    # (B, n + 1): the weight of each reward, and then of the value that follows the last.
    weights = np.tile(gamma ** np.arange(mask.shape[1] + 1, dtype=np.float32), (len(mask), 1))
    if "step_discount" in data:
        weights[:, 1:] *= data["step_discount"].cumprod(axis=1)
    rewards = normalize(data["reward"].reshape(mask.shape)) * weights[:, :-1] * mask
    return Transitions(
        map_parts(lambda part: part[:, 0], data["obs"]),
        data["action"][:, 0],
        map_parts(lambda part: part[rows, lengths], data["obs"]),
        data["terminated"].any(axis=1),
        rewards.sum(axis=1, keepdims=True).astype(np.float32, copy=False),
        weights[rows, lengths, None].astype(np.float32, copy=False),
    )


def as_tensors(buffer: "ReplayBuffer", drawn: Transitions, env: Any, copy: bool) -> Any:
    """In the shapes and dtypes of SB3's arrays, on the buffer's device."""
    space, shape, rows = buffer.observation_space, buffer.obs_shape, len(drawn.action)

    def tensor(array: Any) -> Any:
        return buffer.to_torch(np.ascontiguousarray(array), copy)

    def observations(obs: Any) -> Any:
        if isinstance(obs, dict):
            obs = {key: _shaped(obs[key], space[key].dtype, own) for key, own in shape.items()}
        else:
            obs = _shaped(obs, space.dtype, shape)
        return map_parts(tensor, buffer._normalize_obs(obs, env))

    is_dict = isinstance(drawn.obs, dict)
    kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
    return kind(
        observations(drawn.obs),
        tensor(_shaped(drawn.action, buffer._action_dtype, (buffer.action_dim,))),
        observations(drawn.next_obs),
        tensor(drawn.terminated.astype(np.float32).reshape(rows, 1)),
        tensor(drawn.reward),
        None if drawn.discount is None else tensor(drawn.discount),
    )


def _shaped(array: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return np.asarray(array, dtype).reshape(len(array), *shape)

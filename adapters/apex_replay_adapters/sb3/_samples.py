"""From a table's batch to the samples that SB3's algorithms train on."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch
from stable_baselines3.common import buffers, type_aliases

import apex_replay as ar
from apex_replay_adapters.sb3._steps import map_parts

if TYPE_CHECKING:
    from apex_replay_adapters.sb3._buffer import ReplayBuffer

Normalize = Callable[[Any, Any], Any]  # a buffer's, of rewards by a VecNormalize or None
_ONE = np.float32(1).tobytes()
_CPU = torch.device("cpu")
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
    data: dict[str, Any], gamma: float | None, normalize: Normalize, env: Any
) -> Transitions:
    discount = None
    if (factors := _own_discounts(data)) is not None:
        if gamma is None:
            raise ar.InvalidInput(
                "the table has steps with a discount= of their own, which multiplies gamma, but "
                "no model built this buffer; give it gamma"
            )
        discount = (gamma * factors).astype(np.float32)[:, None]
    reward = normalize(data["reward"].astype(np.float32, copy=False).reshape(-1, 1), env)
    return Transitions(
        data["obs"], data["action"], data["next_obs"], data["terminated"], reward, discount
    )


def n_step(data: dict[str, Any], gamma: float, normalize: Normalize, env: Any) -> Transitions:
    """From a Sequence rather than an NStep, since VecNormalize clips each reward before the sum."""
    mask = data["mask"]
    lengths, rows = mask.sum(axis=1), np.arange(len(mask))
    # The weight of each reward, and then of the value that follows the last.
    weights = gamma ** np.arange(mask.shape[1] + 1, dtype=np.float32)
    rewards = normalize(data["reward"].reshape(mask.shape), env) * weights[:-1] * mask
    discount = weights[lengths]
    if (factors := _own_discounts(data, mask)) is not None:
        products = factors.cumprod(axis=1)
        rewards[:, 1:] *= products[:, :-1]
        discount *= products[rows, lengths - 1]
    return Transitions(
        map_parts(lambda part: part[:, 0], data["obs"]),
        data["action"][:, 0],
        map_parts(lambda part: part[rows, lengths], data["obs"]),
        data["terminated"].any(axis=1),
        rewards.sum(axis=1, keepdims=True).astype(np.float32, copy=False),
        discount[:, None].astype(np.float32, copy=False),
    )


def as_tensors(buffer: "ReplayBuffer", drawn: Transitions, env: Any, copy: bool) -> Any:
    """In the shapes and dtypes of SB3's arrays, on the buffer's device."""
    tensor: Callable[[Any], Any] = torch.from_numpy  # as to_torch does, but faster
    if copy or type(buffer).to_torch is not buffers.BaseBuffer.to_torch or buffer.device != _CPU:
        tensor = functools.partial(_by_buffer, buffer, copy)
    is_dict = isinstance(drawn.obs, dict)
    kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
    return kind(
        _observations(buffer, drawn.obs, env, tensor),
        tensor(_shaped(drawn.action, buffer._action_dtype, (buffer.action_dim,))),
        _observations(buffer, drawn.next_obs, env, tensor),
        tensor(drawn.terminated.astype(np.float32).reshape(-1, 1)),
        tensor(drawn.reward),
        None if drawn.discount is None else tensor(drawn.discount),
    )


def _by_buffer(buffer: "ReplayBuffer", copy: bool, array: Any) -> Any:
    return buffer.to_torch(array, copy)


def _observations(buffer: "ReplayBuffer", obs: Any, env: Any, tensor: Callable[[Any], Any]) -> Any:
    space, shape = buffer.observation_space, buffer.obs_shape
    if not isinstance(obs, dict):
        return tensor(buffer._normalize_obs(_shaped(obs, space.dtype, shape), env))
    obs = {key: _shaped(obs[key], space[key].dtype, own) for key, own in shape.items()}
    return map_parts(tensor, buffer._normalize_obs(obs, env))


def _own_discounts(data: dict[str, Any], mask: Any = None) -> Any:
    """The steps' `discount=`, or None if all are 1. Comparing bytes is the quickest way to see."""
    if (factors := data.get("step_discount")) is None:
        return None
    real = factors if mask is None else factors[mask]
    return None if real.astype(np.float32, copy=False).tobytes() == _ONE * real.size else factors


def _shaped(array: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    array = np.ascontiguousarray(array, dtype)
    return array if array.shape[1:] == shape else array.reshape(len(array), *shape)

"""From what SB3 gives `add`, and from an environment's own values, to a table's steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import preprocessing

import apex_replay as ar

# Scaling an action in float32 may take it this far past -1 or 1.
ACTION_LIMIT = 1 + 1e-4

Cast = Callable[[Any], Any]
# obs, action, reward and next_obs, with a row for each environment.
Step = tuple[Any, Any, Any, Any]


def map_parts(function: Callable[..., Any], value: Any) -> Any:
    """SB3's observations are an array, or a flat dict of them."""
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items()}
    return function(value)


def row_of(value: Any, index: int) -> Any:
    """A copy of one environment's part of an array, or of a flat dict of them."""
    if isinstance(value, dict):
        return {key: part[index].copy() for key, part in value.items()}
    return value[index].copy()


def stacked(values: Sequence[Any]) -> Any:
    return _combined(np.array, values)  # several times as fast as np.stack


def joined(values: Sequence[Any]) -> Any:
    return _combined(np.concatenate, values)


def cast(name: str, dtype: Any, shape: tuple[int, ...]) -> Cast:
    """A function that converts as SB3's assignment to its arrays does."""

    def convert(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            return value
        array = np.asarray(value, dtype)
        if array.squeeze().shape == tuple(length for length in shape if length != 1):
            return array.reshape(shape)
        try:
            return np.broadcast_to(array, shape)
        except ValueError:
            raise _wrong_shape(name, array, shape) from None

    return convert


def cast_to_space(name: str, space: Any, envs: int) -> Cast:
    if not isinstance(space, spaces.Dict):
        return cast(name, space.dtype, (envs, *space.shape))
    casts = {key: cast_to_space(f"{name}[{key!r}]", part, envs) for key, part in space.items()}
    return lambda value: {key: convert(value[key]) for key, convert in casts.items()}


def cast_action(dtype: Any, shape: tuple[int, ...]) -> Cast:
    """SB3 reshapes an action, where it broadcasts every other value."""

    def convert(value: Any) -> Any:
        array = np.asarray(value, dtype)
        if array.shape == shape:
            return array
        try:
            return array.reshape(shape)
        except ValueError:
            raise _wrong_shape("action", array, shape) from None

    return convert


def bytes_of(space: Any) -> int:
    """Of one value."""
    if isinstance(space, spaces.Dict):
        return sum(bytes_of(part) for part in space.values())
    return int(np.prod(space.shape)) * int(space.dtype.itemsize)


def check_infos(infos: Any, envs: int) -> None:
    if isinstance(infos, Mapping) or len(infos) not in (1, envs):
        raise ar.InvalidInput(
            f"infos is {infos!r:.60}, but must be a list with a dict for each of the {envs} "
            "environments; with handle_timeout_termination=False, time limits are not read from it"
        )


def as_bytes(obs: Any) -> bytes | list[bytes]:
    if isinstance(obs, dict):
        return [part.tobytes() for part in obs.values()]
    whole: bytes = obs.tobytes()
    return whole


def differing_rows(first: Any, second: Any, envs: int) -> Any:
    """(envs,): where two results of `as_bytes` differ."""
    if isinstance(first, list):
        parts = [differing_rows(*pair, envs) for pair in zip(first, second, strict=True)]
        return np.any(parts, axis=0)
    unequal = np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8)
    return unequal.reshape(envs, -1).any(axis=1)


def recorded_observations(name: str, rows: Any, space: Any) -> Any:
    """An environment's own observations as its model sees them, with an image's channels first."""
    if isinstance(space, spaces.Dict):
        if not isinstance(rows, dict) or rows.keys() != space.spaces.keys():
            raise ar.InvalidInput(f"{name} is not a dict with the model's keys, {list(space)}")
        return {k: recorded_observations(f"{name}.{k}", rows[k], part) for k, part in space.items()}
    if not isinstance(rows, np.ndarray):
        raise ar.InvalidInput(f"{name} is a {type(rows).__name__}, but the model's is {space}")
    if rows.ndim == 4 and rows.shape[1:] != space.shape and preprocessing.is_image_space(space):
        rows = rows.transpose(0, 3, 1, 2)
    if rows.shape[1:] != space.shape:
        raise ar.InvalidInput(
            f"{name} has the shape {rows.shape[1:]}, but the model's has {space.shape}"
        )
    return np.ascontiguousarray(rows, space.dtype)


def scaled_actions(actions: Any, space: Any) -> Any:
    """From the bounds of a Box to [-1, 1], as SB3's algorithms store them."""
    if not space.is_bounded():
        raise ar.InvalidInput(f"the actions are of {space}, which has no bounds to scale them by")
    scaled = 2 * ((actions - space.low) / (space.high - space.low)) - 1
    outside = ~(np.abs(scaled) <= ACTION_LIMIT)
    if outside.any():
        step = np.argwhere(outside)[0, 0]
        raise ar.InvalidInput(f"step {step} has the action {actions[step]}, outside {space}")
    return scaled


def _combined(combine: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: combine([each[key] for each in values]) for key in values[0]}
    return combine(values)


def _wrong_shape(name: str, array: Any, shape: tuple[int, ...]) -> ar.InvalidInput:
    return ar.InvalidInput(
        f"{name} has the shape {array.shape}, but the buffer was made for {shape[0]} "
        f"environments, and needs {shape}"
    )

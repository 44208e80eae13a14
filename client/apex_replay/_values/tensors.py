"""The way from our arrays to a framework's. Neither PyTorch nor JAX is a dependency."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._values.ragged import Ragged
from apex_replay_core.dtypes import is_narrow, widened
from apex_replay_core.errors import InvalidInput


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` is one that came from the service, so its containers are of the plain types."""
    if isinstance(nest, dict):
        return {name: map_leaves(function, child) for name, child in nest.items()}
    if isinstance(nest, tuple | list):
        children = (map_leaves(function, child) for child in nest)
        return getattr(nest, "_make", type(nest))(children)
    return None if nest is None else function(nest)


def map_arrays(function: Callable[[Any], Any], nest: Any) -> Any:
    """For the arrays of numbers, a Ragged's too. Text and objects stay as they are."""

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return leaf._map(function)
        is_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object
        return leaf if is_objects or isinstance(leaf, str) else function(leaf)

    return map_leaves(change, nest)


def torch_mover(device: Any, non_blocking: bool, dtype: Any = None) -> Callable[[Any], Any]:
    """With a `dtype`, the result also casts arrays of floats to that."""
    torch = importlib.import_module("torch")
    try:
        kind = None if device is None else torch.device(device).type
    except (TypeError, RuntimeError) as error:
        raise InvalidInput(f"device is {device!r:.60}, which PyTorch refuses: {error}") from error
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidInput(
            f"dtype is {dtype!r:.60}, but must be one of PyTorch's floats, such as torch.float32"
        )
    # A batch's memory is used again once it is dropped. CUDA has read it, or holds on to it, when
    # `to` returns. Apple's "mps" reads it later without holding on to it, and others may too.
    non_blocking = non_blocking and kind == "cuda"

    def move(array: Any) -> Any:
        tensor = _as_tensor(torch, array)
        if dtype is None or not tensor.is_floating_point():
            return tensor.to(device=device, non_blocking=non_blocking)
        return tensor.to(device=device, dtype=dtype, non_blocking=non_blocking)

    return move


def _as_tensor(torch: Any, array: Any) -> Any:
    """With the array's own memory. `torch.as_tensor` would copy it to the default device."""
    if isinstance(array, np.generic):
        array = np.asarray(array)
    if not isinstance(array, np.ndarray):
        return array if isinstance(array, torch.Tensor) else torch.as_tensor(array)
    if not is_narrow(array.dtype):
        return torch.from_numpy(array)
    if own := getattr(torch, array.dtype.type.__name__, None):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(own)
    return torch.from_numpy(widened(array))  # a kind of float8 that only JAX has


def register_as_dataset(kind: type) -> None:
    """If PyTorch has been imported, tells it that a DataLoader can iterate over these."""
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(kind)

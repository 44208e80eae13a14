"""The way from our arrays to a framework's. Neither PyTorch nor JAX is a dependency."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from apex_replay._values.ragged import Ragged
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


def torch_mover(device: Any, non_blocking: bool) -> Callable[[Any], Any]:
    torch = importlib.import_module("torch")
    try:
        kind = None if device is None else torch.device(device).type
    except (TypeError, RuntimeError) as error:
        raise InvalidInput(f"device is {device!r:.60}, which PyTorch refuses: {error}") from error
    # A batch's memory is used again once it is dropped. CUDA has read it, or holds on to it, when
    # `to` returns. Apple's "mps" reads it later without holding on to it, and others may too.
    non_blocking = non_blocking and kind == "cuda"

    def move(array: Any) -> Any:
        # `as_tensor` would first copy an array or a tensor to PyTorch's default device.
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array)
        elif not isinstance(array, torch.Tensor):
            array = torch.as_tensor(array)
        return array.to(device=device, non_blocking=non_blocking)

    return move


def register_as_dataset(kind: type) -> None:
    """If PyTorch has been imported, tells it that a DataLoader can iterate over these."""
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(kind)

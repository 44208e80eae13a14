"""Takes a TensorDict apart into leaves with a row for each step, and puts one together again.

Leaves of no bytes record what tensors alone do not show: a nested TensorDict's batch size, and
the axis of a lazy stack whose members differ.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
)
from torchrl.envs.transforms import Transform

import apex_replay as ar

Key = tuple[str, ...]
# A tensor; or for text and other Python values, a NumPy array of objects.
Leaf = Any

_BATCH_SIZE = "_batch_size"
_STACK_DIM = "_stack_dim"
_CPU = torch.device("cpu")


class Steps(NamedTuple):
    """The leaves of some steps. `partial` has the keys that were filled in for a few of them."""

    rows: int
    leaves: dict[Key, Leaf]
    partial: set[Key]

    def part(self, rows: slice) -> "Steps":
        leaves = {key: leaf[rows] for key, leaf in self.leaves.items()}
        return Steps(len(range(self.rows)[rows]), leaves, self.partial)


def as_key(key: Any) -> Key:
    """From TorchRL's spelling, in which a top-level key is a plain name."""
    return (key,) if isinstance(key, str) else tuple(key)


def take_apart(data: Any) -> Steps:
    """Makes a step of each entry of the batch, whatever its shape."""
    rows, axes, partial = data.numel(), data.ndim, set[Key]()
    leaves = _leaves(data, (), axes, partial)
    if axes != 1:
        leaves = {key: leaf.reshape(rows, *leaf.shape[axes:]) for key, leaf in leaves.items()}
    return Steps(rows, leaves, partial)


def put_together(nest: dict[str, Any], rows: int) -> Any:
    """`nest` has NumPy arrays or tensors, in dicts that nest as the keys do."""
    if _STACK_DIM in nest:
        members = [put_together(nest[_member(index)], rows) for index in range(len(nest) - 1)]
        return LazyStackedTensorDict(*members, stack_dim=nest[_STACK_DIM].shape[1] + 1)
    entries = {}
    for name, value in nest.items():
        if isinstance(value, dict):
            entries[name] = put_together(value, rows)
        elif name != _BATCH_SIZE:
            entries[name] = _entry(name, value)
    batch_size = nest[_BATCH_SIZE].shape[:-1] if _BATCH_SIZE in nest else (rows,)
    # The shapes are right by construction, and checking them takes longer than a draw does.
    return TensorDict._new_unsafe(entries, torch.Size(batch_size), _CPU, nested=False)


def to_tensor(array: Any) -> Any:
    """As `torch.from_numpy`, also for bfloat16 and float8."""
    kind = array.dtype.type
    if kind.__module__ != "ml_dtypes":
        return torch.from_numpy(array)
    if own := getattr(torch, kind.__name__, None):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(own)
    return torch.from_numpy(array.astype(np.float32))  # a kind of float8 that only JAX has


def blank_like(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    """What TorchRL's storage has for a step that lacks the key: zeros, or None."""
    return np.full(shape, None) if isinstance(leaf, np.ndarray) else leaf.new_zeros(shape)


def _entry(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column
    if not isinstance(column, np.ndarray):
        raise ar.InvalidInput(f"the table's {name!r} is a {type(column).__name__}, not an array")
    if column.dtype == object:
        return NonTensorStack(*column)
    return to_tensor(column)


def _leaves(data: Any, path: Key, axes: int, partial: set[Key]) -> dict[Key, Leaf]:
    """The first `axes` axes of `data` are those of the steps."""
    if isinstance(data, LazyStackedTensorDict):
        return _leaves_of_stack(data, path, axes, partial)
    leaves = {(*path, _BATCH_SIZE): _marker(*data.shape)} if data.ndim > axes else {}
    for name, value in data.items():
        key = (*path, name)
        if name in (_BATCH_SIZE, _STACK_DIM):
            raise ar.InvalidInput(f"the buffer uses the key {name!r} itself; rename yours")
        if isinstance(value, torch.Tensor) and not value.is_nested:
            leaves[key] = value.detach() if value.requires_grad else value
        elif is_non_tensor(value):
            leaves[key] = _objects(key, value, data.shape[:axes])
        elif isinstance(value, TensorDictBase):
            leaves |= _leaves(value, key, axes, partial)
        else:
            raise ar.InvalidInput(f"{key} is neither a dense tensor nor a TensorDict nor text")
    return leaves


def _leaves_of_stack(stack: Any, path: Key, axes: int, partial: set[Key]) -> dict[Key, Leaf]:
    dim = stack.stack_dim
    if dim < axes:
        members = [_leaves(member, path, axes - 1, partial) for member in stack.tensordicts]
        return _stacked_steps(members, dim, partial)
    if _are_alike([_leaves(member, path, axes, set()) for member in stack.tensordicts]):
        return _leaves(stack.to_tensordict(), path, axes, partial)
    # Members such as agents have keys or shapes of their own, so each is stored by itself.
    leaves = {(*path, _STACK_DIM): _marker(*stack.shape[:axes], dim - axes)}
    for index, member in enumerate(stack.tensordicts):
        own = (*path, _member(index))
        leaves[*own, _BATCH_SIZE] = _marker(*member.shape)
        leaves |= _leaves(member, own, axes, partial)
    return leaves


def _stacked_steps(members: list[dict[Key, Leaf]], dim: int, partial: set[Key]) -> dict[Key, Leaf]:
    stacked = {}
    for key, example in {key: leaf for each in members for key, leaf in each.items()}.items():
        parts: list[Leaf] = [each.get(key) for each in members]
        if any(part is None for part in parts):
            partial.add(key)
            blank = blank_like(example, example.shape)
            parts = [blank if part is None else part for part in parts]
        if len(kinds := {_kind(part) for part in parts}) > 1:
            raise ar.InvalidInput(
                f"{key} is {' and '.join(sorted(kinds)[:2])} in different steps of a lazy stack, "
                "but a key has one shape in all steps; pad it, or use a buffer for each shape"
            )
        stack = np.stack if isinstance(example, np.ndarray) else torch.stack
        stacked[key] = stack(parts, dim)
    return stacked


def _are_alike(members: list[dict[Key, Leaf]]) -> bool:
    """True if the members have only tensors, and the same ones."""
    if any(isinstance(leaf, np.ndarray) for leaf in members[0].values()):
        return False
    kinds = [{key: (leaf.dtype, leaf.shape) for key, leaf in each.items()} for each in members]
    return all(each == kinds[0] for each in kinds)


def _kind(leaf: Leaf) -> str:
    return "a Python value" if isinstance(leaf, np.ndarray) else f"of shape {tuple(leaf.shape)}"


def _objects(key: Key, value: Any, shape: Any) -> Leaf:
    found = value.reshape(-1).tolist() if value.ndim else [value.data]
    if len(found) != shape.numel():
        raise ar.InvalidInput(
            f"{key} has {len(found)} values for {shape.numel()} steps, but may have one each"
        )
    return np.fromiter(found, object, len(found)).reshape(shape)


def _marker(*shape: int) -> Leaf:
    return torch.empty((*shape, 0), dtype=torch.bool, device=_CPU)


def _member(index: int) -> str:
    return f"_member_{index}"


class Inverted(Transform):
    """Release 0.2's pickles name this class, for a transform that was given with `invert=True`."""

    transform: Any

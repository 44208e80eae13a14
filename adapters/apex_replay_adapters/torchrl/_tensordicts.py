"""The way between a TensorDict and a table's columns, and a transform's state as JSON."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor
from torchrl.envs.transforms import Transform

import apex_replay as ar

# A field of no bytes, whose shape keeps the batch size of a nested TensorDict, as for its agents.
_AXES = "_batch_size"


def keys_among(fields: Iterable[str]) -> set[str]:
    return {name for name in fields if not name.endswith(f".{_AXES}")}


def columns_of(data: Any, axes: int | None = None) -> dict[str, Any]:
    """A nest of arrays with a row for each entry of the first `axes` axes, or of the batch."""
    axes = data.ndim if axes is None else axes
    rows, columns = data.shape[:axes].numel(), dict[str, Any]()
    if data.ndim > axes:
        columns[_AXES] = np.empty((rows, *data.shape[axes:], 0), np.bool_)
    for key, value in data.items():
        if is_non_tensor(value):
            columns[key] = _values(key, value, rows)
        elif isinstance(value, TensorDictBase):
            if own := columns_of(value, axes):
                columns[key] = own
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            columns[key] = value.detach().reshape(rows, *value.shape[axes:])
        else:
            raise ar.InvalidInput(f"{key!r} is neither a dense tensor nor a TensorDict nor text")
    return columns


def _values(key: str, value: Any, rows: int) -> Any:
    found = value.reshape(-1).tolist() if value.ndim else [value.data]
    if len(found) != rows:
        raise ar.InvalidInput(
            f"{key!r} has {len(found)} values for {rows} steps, but may have one each"
        )
    return found if all(isinstance(each, str) for each in found) else ar.Objects(found)


def from_columns(columns: dict[str, Any], rows: int) -> Any:
    entries = {key: _entry(key, each, rows) for key, each in columns.items() if key != _AXES}
    return TensorDict(entries, columns[_AXES].shape[:-1] if _AXES in columns else [rows])


def _entry(key: str, column: Any, rows: int) -> Any:
    if isinstance(column, dict):
        return from_columns(column, rows)
    if not isinstance(column, np.ndarray):
        raise ar.InvalidInput(f"the table's {key!r} is a {type(column).__name__}, not an array")
    return NonTensorStack(*column) if column.dtype == object else torch.from_numpy(column)


def from_slices(columns: dict[str, Any], slices: int, length: int) -> Any:
    """End to end, with the flags by which TorchRL tells where each starts and ends."""

    def flat(nest: Any) -> Any:
        if isinstance(nest, dict):
            return {key: flat(each) for key, each in nest.items()}
        return nest[:, :length].reshape(slices * length, *nest.shape[2:])

    rows = slices * length
    data = from_columns(flat({k: v for k, v in columns.items() if k != "mask"}), rows)
    position = (torch.arange(rows, device="cpu") % length).unsqueeze(1)
    is_last, never = position == length - 1, torch.zeros_like(position, dtype=torch.bool)
    data["next", "done"] = _or(data.get(("next", "done"), never), is_last)
    data["next", "terminated"] = data.get(("next", "terminated"), never)
    data["next", "truncated"] = is_last
    if (is_init := data.get("is_init", None)) is not None:
        data["is_init"] = _or(is_init, position == 0)
    return data


def _or(flags: Any, others: Any) -> Any:
    return flags | others.view(-1, *[1] * (flags.ndim - 1))


class Inverted(Transform):
    """Applies a transform to what is added, and its inverse to samples."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, data: Any) -> Any:
        return self.transform.inv(data) if isinstance(self.transform, Transform) else data

    def inv(self, data: Any) -> Any:
        return self.transform(data.copy())  # the caller's batch stays as it is


def to_json(value: Any) -> Any:
    """For `json.dumps(default=...)`."""
    if isinstance(value, TensorDictBase):
        return {"$tensordict": dict(value.items()), "shape": list(value.shape)}
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"$tensor": value.reshape(-1).tolist(), "dtype": dtype, "shape": list(value.shape)}
    raise ar.InvalidInput(f"a transform's state has a {type(value).__name__}; use state_dict()")


def from_json(value: dict[str, Any]) -> Any:
    """For `json.loads(object_hook=...)`."""
    if "$tensor" in value:
        dtype = getattr(torch, value["dtype"], value["dtype"])
        return torch.tensor(value["$tensor"], dtype=dtype).reshape(value["shape"])
    return TensorDict(value["$tensordict"], value["shape"]) if "$tensordict" in value else value

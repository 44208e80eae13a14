"""The folder that `dumps` writes, and the checkpoints of release 0.2.

TorchRL's own folder has pickles, so this one has the table's export and a JSON file instead.
"""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs.transforms.transforms import _CallableTransform

import apex_replay as ar
from apex_replay_adapters.torchrl._layout import dtype_named, name_of
from apex_replay_adapters.torchrl._step_table import StepTable

_ITEMS_FILE, _STATE_FILE = "items.npz", "state.json"


def write_folder(folder: Path, table: StepTable, state: dict[str, Any]) -> None:
    """`state` is the buffer's state_dict, without the storage's part."""
    # First, so that a state that cannot be saved leaves an earlier checkpoint whole.
    plain = json.loads(json.dumps(state, default=_to_json))
    folder.mkdir(parents=True, exist_ok=True)
    size = table.export_to(folder / _ITEMS_FILE)
    plain |= {"size": size, "_storage": {"notes": json.dumps(table.notes())}}
    (unfinished := folder / f"{_STATE_FILE}.tmp").write_text(json.dumps(plain))
    unfinished.replace(folder / _STATE_FILE)


def read_folder(folder: Path) -> dict[str, Any]:
    """A state_dict, whose steps are a file's path."""
    try:
        text = (folder / _STATE_FILE).read_bytes()
        state: dict[str, Any] = json.loads(text, object_hook=_from_json)
        # Release 0.2 had the steps at the top of a state_dict.
        state.get("_storage", state)["items"] = folder / _ITEMS_FILE if state["size"] else b""
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ar.InvalidInput(f"{folder} is not a folder that dumps() wrote: {error}") from error
    return state


def upgraded(state: dict[str, Any], transform: Any, batch_size: int | None) -> dict[str, Any]:
    """Turns a state_dict of release 0.2 into today's, for a buffer with these transforms."""
    if not {"items", "write_count", "transforms"} <= state.keys():
        return state
    return {
        "_storage": {
            "items": state["items"],
            "notes": json.dumps({"write_count": state["write_count"]}),
        },
        "_sampler": {},
        "_writer": {},
        "_transforms": _by_new_names(state["transforms"], transform),
        "_batch_size": batch_size,
    }


def _by_new_names(states: list[dict[str, Any]], transform: Any) -> dict[str, Any]:
    """That release had a state for each transform, and none for a module that is no Transform."""
    current = dict(transform.state_dict())
    saved = [item for state in states for item in state.items()]
    if not saved:
        return current
    unsaved = tuple(_prefixes_of_callables(transform))
    names = [name for name in current if not name.startswith(unsaved)]
    if [name.split(".")[-1] for name in names] != [name.split(".")[-1] for name, _ in saved]:
        raise ar.InvalidInput(
            f"the checkpoint's transforms have the state {[name for name, _ in saved]}, but the "
            f"buffer's have {names}; give it the same ones before loading"
        )
    return current | {name: value for name, (_, value) in zip(names, saved, strict=True)}


def _prefixes_of_callables(transform: Any) -> Iterator[str]:
    for name, module in transform.named_modules():
        if isinstance(module, _CallableTransform):
            yield f"{name}."


def _to_json(value: Any) -> Any:
    if isinstance(value, TensorDictBase):
        return {"$tensordict": dict(value.items()), "shape": list(value.shape)}
    if isinstance(value, torch.Tensor):
        memory = value.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
        text = base64.b64encode(memory.view(torch.uint8).numpy().tobytes()).decode()
        return {"$bytes": text, "dtype": name_of(value.dtype), "shape": list(value.shape)}
    raise ar.InvalidInput(f"a transform's state has a {type(value).__name__}; use state_dict()")


def _from_json(value: dict[str, Any]) -> Any:
    if "$tensordict" in value:
        return TensorDict(value["$tensordict"], value["shape"])
    if value.get("$bytes"):
        memory = bytearray(base64.b64decode(value["$bytes"]))
        return torch.frombuffer(memory, dtype=dtype_named(value["dtype"])).reshape(value["shape"])
    if "$tensor" in value or "$bytes" in value:  # a list, as release 0.2 wrote; or no values
        numbers = torch.tensor(value.get("$tensor", []), dtype=dtype_named(value["dtype"]))
        return numbers.reshape(value["shape"])
    return value

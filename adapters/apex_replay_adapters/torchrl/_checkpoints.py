"""The table in a state_dict, the folder that `dumps` writes, and the checkpoints of release 0.2.

TorchRL's own folder has pickles, so this one has a JSON file beside the table's snapshot or export.
"""

import base64
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs.transforms.transforms import _CallableTransform

import apex_replay as ar
from apex_replay_adapters.torchrl._layout import dtype_named, name_of
from apex_replay_adapters.torchrl._saved import Saved, damaged_notes
from apex_replay_adapters.torchrl._step_table import StepTable

_ITEMS_FILE, _STATE_FILE = "items.npz", "state.json"
# Saves use these in turn, so that the state file and the snapshot that it names change at once.
_SNAPSHOTS = ("steps-a", "steps-b")


def storage_state(saved: Saved) -> dict[str, Any]:
    """The steps are one tensor of bytes. `torch.load` reads it all with weights_only."""
    notes, files = saved.notes, saved.snapshot
    assert isinstance(saved.items, bytes)
    assert not isinstance(files, Path)
    parts = [np.frombuffer(saved.items, np.uint8)]
    if files is not None:
        notes = notes | {"file_bytes": {name: len(each) for name, each in files.items()}}
        parts = list(files.values())
    items = torch.from_numpy(np.concatenate(parts))
    return {"items": items, "notes": json.dumps(notes, default=_to_json)}


def saved_in(state: dict[str, Any]) -> Saved:
    """From `storage_state`, `read_folder` or `upgraded`."""
    if not {"items", "notes"} <= state.keys():
        raise ar.InvalidInput("state_dict has no 'items', so it is another buffer's")
    items = state["items"]
    try:
        notes = json.loads(state["notes"], object_hook=_from_json)
        sizes = notes.pop("file_bytes", {})
        starts = np.cumsum([0, *sizes.values()], dtype=np.int64)[1:-1]
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged_notes(error) from None
    if isinstance(items, Path | bytes):
        return Saved(items, notes, state.get("snapshot"))
    memory = items.cpu().numpy()
    if not sizes:
        return Saved(memory.tobytes(), notes)
    return Saved(b"", notes, dict(zip(sizes, np.split(memory, starts), strict=True)))


def write_folder(folder: Path, table: StepTable, state: dict[str, Any]) -> None:
    """`state` is the buffer's state_dict, without the storage's part."""
    # First, so that a state that cannot be saved leaves an earlier checkpoint whole.
    plain = json.loads(json.dumps(state, default=_to_json))
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _earlier_steps(folder)
    name = next(name for name in _SNAPSHOTS if folder / name != earlier)
    saved = table.save_to(folder / _ITEMS_FILE, folder / name)
    plain["_storage"] = {"notes": json.dumps(saved.notes, default=_to_json)}
    plain["snapshot"] = name if saved.snapshot else None
    plain["has_export"] = bool(saved.items)
    with open(unfinished := folder / f"{_STATE_FILE}.tmp", "w") as file:
        json.dump(plain, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(folder / _STATE_FILE)
    if earlier is None or earlier == saved.items:
        return
    if earlier.is_dir():
        shutil.rmtree(earlier)
    else:
        earlier.unlink(missing_ok=True)


def read_folder(folder: Path) -> dict[str, Any]:
    """A state_dict, whose steps are the path of an export or of a snapshot."""
    try:
        text = (folder / _STATE_FILE).read_bytes()
        state: dict[str, Any] = json.loads(text, object_hook=_from_json)
        # Release 0.2 had the steps at the top of a state_dict, and their number.
        storage = state.get("_storage", state)
        has_export = state["has_export"] if "has_export" in state else state["size"]
        storage["items"] = folder / _ITEMS_FILE if has_export else b""
        storage["snapshot"] = None
        if (name := state.pop("snapshot", None)) is not None:
            if name not in _SNAPSHOTS:
                raise ValueError(f"its snapshot is {name!r:.200}, and not one of {_SNAPSHOTS}")
            storage["snapshot"] = folder / name
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ar.InvalidInput(f"{folder} is not a folder that dumps() wrote: {error}") from error
    return state


def _earlier_steps(folder: Path) -> Path | None:
    """The snapshot or export of the checkpoint that is in the folder, if one is."""
    try:
        state = read_folder(folder)
    except ar.InvalidInput:
        return None
    storage = state.get("_storage", state)
    return storage["snapshot"] or storage["items"] or None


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
    if isinstance(value, bytes):
        return {"$base64": base64.b64encode(value).decode()}
    if isinstance(value, TensorDictBase):
        return {"$tensordict": dict(value.items()), "shape": list(value.shape)}
    if isinstance(value, torch.Tensor):
        memory = value.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
        text = base64.b64encode(memory.view(torch.uint8).numpy().tobytes()).decode()
        return {"$bytes": text, "dtype": name_of(value.dtype), "shape": list(value.shape)}
    raise ar.InvalidInput(f"a transform's state has a {type(value).__name__}; use state_dict()")


def _from_json(value: dict[str, Any]) -> Any:
    if "$base64" in value:
        return base64.b64decode(value["$base64"])
    if "$tensordict" in value:
        return TensorDict(value["$tensordict"], value["shape"])
    if value.get("$bytes"):
        memory = bytearray(base64.b64decode(value["$bytes"]))
        return torch.frombuffer(memory, dtype=dtype_named(value["dtype"])).reshape(value["shape"])
    if "$tensor" in value or "$bytes" in value:  # a list, as release 0.2 wrote; or no values
        numbers = torch.tensor(value.get("$tensor", []), dtype=dtype_named(value["dtype"]))
        return numbers.reshape(value["shape"])
    return value

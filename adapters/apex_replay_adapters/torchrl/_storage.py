"""The table as a TorchRL storage and writer. An index is a step's key, not a position."""

import os
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torchrl.data import Storage, Writer

import apex_replay as ar
from apex_replay_adapters.torchrl import _checkpoints
from apex_replay_adapters.torchrl._step_table import Keys, StepTable

_LOWEST_KEY = 2**60


def refuse(call: str, instead: str) -> NoReturn:
    raise ar.InvalidInput(f"this buffer does not support {call}; {instead}")


def keys_in(index: Any) -> Keys:
    """Flat. Negative ones are kept, since TorchRL's updates skip those."""
    keys: Keys = torch.as_tensor(index, device="cpu").reshape(-1).numpy()
    # As unsigned numbers, negative ones are the highest.
    if keys.size and (keys.dtype != np.int64 or keys.view(np.uint64).min() < _LOWEST_KEY):
        raise _position_error(index)
    return keys


def _position_error(index: Any) -> ar.InvalidInput:
    return ar.InvalidInput(
        f'{index!s:.60} is a position, not a key from "index"; for the steps at positions, '
        "counted from the oldest, use buffer[:][positions]"
    )


class TableStorage(Storage):
    """Owns, for each thread, the steps of its last draw until the buffer asks for them."""

    initialized = True  # or a multi-process collector adds made-up steps, and then calls `empty`
    _is_full = False  # TorchRL would take a full storage's steps to wrap around

    def __init__(self, table: StepTable, device: Any) -> None:
        # Any other than a compilable storage makes locks, which suit only one start method.
        with torch.device("cpu"):
            super().__init__(0, compilable=True)
        self.table, self.device = table, device
        self._drawn = threading.local()

    @property
    def max_size(self) -> int:
        return self.table.connection.max_size()

    @max_size.setter
    def max_size(self, _: int) -> None:
        """The base class sets it, but the table knows it."""

    def hand_over(self, data: Any, keys: Keys) -> Any:
        """Returns the index for which `get` gives these steps, which a draw has already read."""
        index = torch.from_numpy(keys).to(self.device)
        self._drawn.index = index
        self._drawn.data = data
        return index

    def get(self, index: Any) -> Any:
        drawn = vars(self._drawn)
        if drawn.pop("index", None) is index:
            data = drawn.pop("data")
        elif isinstance(index, slice):
            data, keys = self.table.read(index)
            index = torch.from_numpy(keys.copy())
        else:
            if ((keys := keys_in(index)) < 0).any():
                raise _position_error(index)
            data, index = self.table.get(keys), torch.as_tensor(index, device="cpu")
        if index.ndim != 1:
            data = data.reshape(index.shape) if index.ndim else data[0]
        if data.device != self.device:
            data = data.to(self.device)
        return data.set("index", index)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> NoReturn:
        refuse("changing a stored step", "delete it with buffer.client.delete(), and add a new one")

    def contains(self, item: Any) -> NoReturn:
        refuse("storage.contains()", 'use torch.isin(keys, buffer[:]["index"])')

    def register_save_hook(self, hook: Any) -> NoReturn:
        refuse("hooks on checkpoints", "use a transform")

    register_load_hook = register_save_hook

    def state_dict(self) -> dict[str, Any]:
        return _checkpoints.storage_state(self.table.saved())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.table.load(_checkpoints.saved_in(state_dict), state_dict.get("alpha"))

    def dumps(self, path: str | os.PathLike[str]) -> NoReturn:
        refuse("saving or loading its storage alone", "call the buffer's own dumps() or loads()")

    loads = dumps

    def _empty(self) -> None:
        self.table.clear()

    def __len__(self) -> int:
        return self.table.info().size

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_drawn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._drawn = threading.local()


class TableWriter(Writer):
    """Counts the writes. The buffer itself adds steps, together with their priorities."""

    def __init__(self, table: StepTable) -> None:
        super().__init__()
        self._table = table

    @property
    def _write_count(self) -> int:
        return self._table.write_count

    def extend(self, data: Any) -> NoReturn:
        refuse("its writer's own methods", "call the buffer's")

    add = dumps = loads = extend

    def _empty(self, empty_write_count: bool = True) -> None:
        """The buffer resets the count, after the storage has emptied the table."""

    def state_dict(self) -> dict[str, Any]:
        return {}  # the storage saves the count

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The storage loads the count."""

"""TorchRL's samplers, with the table in place of their trees.

TorchRL tells samplers apart by class: only a PrioritizedSampler gets updates, and some trainers
need a SliceSampler. So there is a class for each pairing, and alpha=0 is not prioritized.
"""

import os
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

import numpy as np
import torch
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, Sampler, SliceSampler

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.torchrl._connection import EPSILON
from apex_replay_adapters.torchrl._step_table import StepTable
from apex_replay_adapters.torchrl._storage import keys_in, refuse
from apex_replay_adapters.torchrl._tensordicts import Key, as_key
from apex_replay_adapters.torchrl._trajectories import Markers

Beta = float | Callable[[int], float]
_IDS = (("collector", "traj_ids"), ("episode",))
# The settings of a SliceSampler that this one cannot vary.
_FIXED = {
    "num_slices": None,
    "span": (False, False),
    "strict_length": True,
    "pad_output": False,
    "fragmented": False,
}


def sampler_for(
    table: StepTable, alpha: float, beta: Beta, slice_len: int | None
) -> "TableSampler":
    if slice_len is None:
        return (PrioritizedTableSampler if alpha else TableSampler)(table, beta)
    return (PrioritizedTableSliceSampler if alpha else TableSliceSampler)(table, beta, slice_len)


class TableSampler(Sampler):
    """Draws single steps. It owns beta, the count of batches, and the highest priority so far."""

    requires_shared_state = False  # DataLoader's workers all draw from the one table
    reduction = "max"

    def __init__(self, table: StepTable, beta: Beta) -> None:
        self._table, self._beta, self._batches = table, beta, 0
        # PyTorch moves a tensor into shared memory when it goes to a worker.
        self._highest = torch.ones((), dtype=torch.float64, device="cpu")

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        data, keys, weights = self._draw(batch_size, None)
        return storage.hand_over(data, keys), {"priority_weight": torch.from_numpy(weights)}

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        info = self._table.info()
        return info.size >= max(info.min_size, 1)

    def markers(self) -> Markers | None:
        return None

    @property
    def default_priority(self) -> float:
        """That of a new step: the highest that any has had, and at least 1."""
        if self._table.connection.address is not None:  # where other programs set priorities too
            self._note_table()
        return float(self._highest)

    def note_priority(self, priority: float) -> None:
        if priority > self._highest.item():
            self._highest.fill_(priority)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        index = torch.as_tensor(index)
        priority = torch.as_tensor(priority, dtype=torch.float64, device="cpu")
        keys, priorities = keys_in(index), priority.numpy(force=True).reshape(-1)
        if index.shape != priority.shape:
            _check_shapes(index.shape, priority.shape)
            priorities = np.resize(priorities, len(keys))
        if len(keys) and keys.min() < 0:
            keys, priorities = keys[keys >= 0], priorities[keys >= 0]
        if len(keys):
            self._table.update(keys, priorities)
            self.note_priority(np.abs(priorities).max())

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        self.update_priority(index, self.default_priority)

    def state_dict(self) -> dict[str, Any]:
        state = {"highest_priority": float(self._highest), "batches": self._batches}
        state["alpha"] = float(self._table.connection.alpha)
        return state if callable(self._beta) else state | {"beta": float(self._beta)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._highest.fill_(state_dict.get("highest_priority", 1.0))
        if "highest_priority" not in state_dict:  # of release 0.2
            self._note_table()
        self._batches = state_dict.get("batches", 0)

    def alpha_after(self, state_dict: dict[str, Any]) -> float:
        """The table's alpha once this state is loaded."""
        return self._table.connection.alpha

    def dumps(self, path: str | os.PathLike[str]) -> NoReturn:
        refuse("saving or loading its sampler alone", "call the buffer's own dumps() or loads()")

    loads = dumps

    def forget_priorities(self) -> None:
        self._highest.fill_(1.0)

    _empty = forget_priorities

    def _note_table(self) -> None:
        info = self._table.info()
        self.note_priority(info.max_priority - info.options["epsilon"])

    def _draw(self, draws: int, length: int | None) -> tuple[Any, Any, Any]:
        beta = self._beta(self._batches) if callable(self._beta) else self._beta
        drawn = self._table.draw(draws, beta, length)
        self._batches += 1
        return drawn

    def __getstate__(self) -> dict[str, Any]:
        """Unlike TorchRL's PrioritizedSampler, it may go to a worker. Only then is it shared."""
        is_for_worker = get_spawning_popen() is not None
        return vars(self) | {"_highest": self._highest if is_for_worker else self._highest.clone()}


class PrioritizedTableSampler(TableSampler, PrioritizedSampler):
    """TorchRL's schedulers can set its `alpha` and `beta`."""

    _eps = EPSILON

    @property
    def alpha(self) -> float:
        return self._table.connection.alpha

    @alpha.setter
    def alpha(self, value: Any) -> None:
        _table.check_number("alpha", alpha := float(value), 4)
        if alpha != self.alpha:
            self._table.connection.set_alpha(alpha)

    _alpha = alpha

    @property
    def max_size(self) -> int:
        return self._table.connection.max_size()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"is_prioritized": True}  # even if alpha has fallen to 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in TorchRL, the checkpoint's alpha and beta apply, since a scheduler may set them."""
        super().load_state_dict(state_dict)
        self.alpha = self.alpha_after(state_dict)
        if _is_prioritized(state_dict) and not callable(self._beta):
            self._beta = state_dict.get("beta", self._beta)

    def alpha_after(self, state_dict: dict[str, Any]) -> float:
        if _is_prioritized(state_dict) and self._table.connection.address is None:
            return float(state_dict["alpha"])
        return self.alpha


class TableSliceSampler(TableSampler, SliceSampler):
    """Draws slices by their first steps. SliceSampler's own code makes the flags of their ends."""

    slice_len: int

    def __init__(self, table: StepTable, beta: Beta, slice_len: int) -> None:
        TableSampler.__init__(self, table, beta)
        SliceSampler.__init__(self, slice_len=slice_len)

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        length = self.slice_len
        for name, value in _FIXED.items():
            if getattr(self, name) != value:
                refuse(f"sampler.{name}={getattr(self, name)!r}", f"leave it at {value!r}")
        if batch_size % length:
            raise ar.InvalidInput(f"batch_size {batch_size} is no multiple of slice_len {length}")
        data, keys, weights = self._draw(batch_size // length, length)
        shape = (-1, length) if self.output_layout == "batch_time" else (-1,)
        info = {"priority_weight": torch.from_numpy(weights).view(shape)}
        return storage.hand_over(data, keys.reshape(shape)), info | self._flags(data)

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        window = ar.Sequence(self.slice_len, whole=True)
        return super().can_sample(storage, batch_size) and self._table.connection.has_window(window)

    def markers(self) -> Markers:
        ids = _IDS if self.traj_key is None else [as_key(self.traj_key)]
        return Markers(ids, [as_key(key) for key in self.end_keys or [self.end_key]])

    def _flags(self, data: Any) -> dict[Any, Any]:
        """It gives TorchRL only the stored flags, each as a matrix, in place of a storage."""
        rows, stored = len(data), {}
        for key in self._flag_keys():
            if (flags := data.get(key, None)) is not None:
                stored[key] = flags
        matrices = {key: flags.reshape(rows, -1) for key, flags in stored.items()}
        _, info = self._finalize_index(
            index=torch.zeros((rows, 1), dtype=torch.int64, device="cpu"),
            num_slices=rows // self.slice_len,
            seq_length=self.slice_len,
            target_seq_length=None,
            mask_flat=None,
            storage=_EveryRow(matrices),
        )
        for key, flags in info.items():
            if (own := stored.get(as_key(key))) is not None:
                info[key] = flags.reshape((*flags.shape[:-1], *own.shape[1:]))
        return dict(info)

    def _flag_keys(self) -> list[Key]:
        keys = [] if self.init_key is None else [as_key(self.init_key)]
        if self.truncated_key is not None:
            parent = as_key(self.truncated_key)[:-1]
            keys += [(*parent, "done"), (*parent, "terminated")]
        return keys


class PrioritizedTableSliceSampler(TableSliceSampler, PrioritizedTableSampler):
    """As TorchRL's PrioritizedSliceSampler."""


class _EveryRow:
    """Stands for a storage that holds just one sample, and is only asked for all of it."""

    def __init__(self, tensors: dict[Key, Any]) -> None:
        self._tensors = tensors

    def __getitem__(self, _: object) -> "_EveryRow":
        return self

    def get(self, key: Any, default: Any = None) -> Any:
        return self._tensors.get(as_key(key), default)


def _is_prioritized(state_dict: dict[str, Any]) -> bool:
    return bool(state_dict.get("is_prioritized") or state_dict.get("alpha"))


def _check_shapes(index: Any, priority: Any) -> None:
    """Axes of length 1 do not count. Like TorchRL, it also takes any shape for a flat index."""
    long_index, long_priority = ([n for n in shape if n != 1] for shape in (index, priority))
    is_flat = len(long_index) == 1 and index.numel() == priority.numel()
    if long_priority and long_priority != long_index and not is_flat:
        raise ar.InvalidInput(
            f"priority has the shape {tuple(priority)}, but must have one value for each of the "
            f"index's {tuple(index)}, or one for all; reduce it first, as with amax()"
        )

"""The buffer: TorchRL's own, over a storage and a sampler that use a table."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NoReturn, Self, Unpack

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs.transforms import Transform
from torchrl.envs.transforms.transforms import _CallableTransform

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.torchrl import _checkpoints, _reshaping
from apex_replay_adapters.torchrl._connection import Connection
from apex_replay_adapters.torchrl._samplers import PrioritizedTableSampler, sampler_for
from apex_replay_adapters.torchrl._saved import Saved
from apex_replay_adapters.torchrl._step_table import StepTable
from apex_replay_adapters.torchrl._storage import TableStorage, TableWriter, refuse
from apex_replay_adapters.torchrl._tensordicts import Inverted, as_key, take_apart
from apex_replay_server import parse_count

_NO_LOCK = property(lambda _: contextlib.nullcontext(), lambda *_: None)


class ReplayBuffer(TensorDictReplayBuffer):
    """A TorchRL buffer whose steps are in a table. It acts as a TensorDictPrioritizedReplayBuffer.

    One thread may add while another draws.

    Args:
        address: a service that several processes may share. Its own capacity then applies. With
            None, the steps are in a Local, seeded from PyTorch's global generator.
        capacity: in steps. None is a million, or with an address, the table's own.
        alpha, beta: the exponents of the priorities and the weights; alpha=0 draws uniformly. A
            shared table must have this alpha. beta may be a function of the number of batches.
        priority_key: where `extend` and `update_tensordict_priority` find the priorities.
        slice_len: draws slices of so many steps, as a PrioritizedSliceSampler does.
        transform: a Transform or a function, for each sample. Its `inv` applies to what is added.
        prefetch: how many batches to draw ahead from a service.
        device: where samples arrive, before the transforms run.
        table, token, tls, timeout: as for apex_replay.Client.
    """

    shared = False
    # The table has locks of its own. Under these, a draw that waits would hold up the write that it
    # waits for.
    _replay_lock = _write_lock = _NO_LOCK

    def __init__(
        self,
        address: Address | None = None,
        capacity: int | str | None = None,
        batch_size: int | None = 256,
        alpha: float = 0.6,
        beta: float | Callable[[int], float] = 0.4,
        priority_key: str | tuple[str, ...] = "td_error",
        slice_len: int | None = None,
        transform: Any = None,
        *,
        prefetch: int | None = None,
        device: Any = "cpu",
        table: str = "replay",
        **access: Unpack[Access],
    ) -> None:
        _table.check_access("ReplayBuffer", access)
        _table.check_number("alpha", alpha, 4)
        _table.check_number("beta", beta(0) if callable(beta) else beta, 16)
        if slice_len is not None:
            ar.Sequence(slice_len)  # which checks it
        capacity = None if capacity is None else parse_count(str(capacity))
        connection = Connection(address, table, access, capacity, alpha, prefetch or 0)
        self._table = StepTable(connection, has_slices=slice_len is not None)
        super().__init__(
            storage=TableStorage(self._table, _checked_device(device)),
            sampler=sampler_for(self._table, alpha, beta, slice_len),
            writer=TableWriter(self._table),
            collate_fn=_unchanged,
            batch_size=batch_size,
            priority_key=priority_key,
            transform=None if transform is None else _as_transform(transform),
        )

    @property
    def address(self) -> Address | None:
        return self._table.connection.address

    @property
    def table(self) -> str:
        return self._table.connection.table

    @property
    def client(self) -> ar.Client:
        """A client of the table, for `info`, `scan`, `expire` and so on."""
        return self._table.client

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Adds a step for each entry of the batch, whose last axis is time. Returns their keys."""
        data = self._inverted(tensordicts)
        length = data.shape[-1] if data is not None and data.ndim else 1
        return self._write(data, length, update_priority is not False)

    def add(self, data: Any) -> Any:
        """Adds one step, and returns its key; or one step of each environment of a batch."""
        if isinstance(data, TensorDictBase) and data.names[-1:] == ["time"]:
            return self.extend(data)  # a rollout, whose entries are no environments
        with _set_dispatch_td_nn_modules(True):
            data = self._inverted(data)
        index = self._write(data, 1, True)
        return int(index) if data is not None and not data.ndim else index

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        super().insert_transform(index, _as_transform(transform), invert=invert)
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes every step, from a shared table too."""
        super().empty(empty_write_count)
        if empty_write_count:
            self._table.set_write_count(0)

    def share(self, shared: bool = True) -> Self:
        """Moves the buffer's own table into a child process, for a collector's workers."""
        super().share(False)  # the table needs none of TorchRL's locks between processes
        if shared:
            self._share_replay_buffer_transform()
            self._table.share()
        self.shared = shared
        return self

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        # Writers in other processes wake no one here. Given an event, TorchRL polls instead.
        event = cancel_event or threading.Event()
        return bool(super().wait_until_sampleable(min_items, timeout, event))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the buffer's own steps. A shared table takes them only if it is empty."""
        state = _checkpoints.upgraded(state_dict, self._transform, self._batch_size)
        wanted = {"_storage", "_sampler", "_writer", "_transforms", "_batch_size"}
        if missing := wanted - state.keys():
            raise ar.InvalidInput(f"state_dict has no {min(missing)!r}, so it is another buffer's")
        # TorchRL loads the transforms last, when a refusal would already have cost the steps.
        before = copy.deepcopy(self._transform.state_dict())
        try:
            try:
                self._transform.load_state_dict(state["_transforms"])
            except RuntimeError as error:
                raise ar.InvalidInput(
                    f"give the buffer the checkpoint's transforms before loading it. {error}"
                ) from None
            # A snapshot goes on exactly only if it is restored with the alpha that it had.
            alpha = self._sampler.alpha_after(state["_sampler"])
            super().load_state_dict(state | {"_storage": state["_storage"] | {"alpha": alpha}})
        except ar.ReplayError:
            self._transform.load_state_dict(before)
            raise

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder: the table's snapshot or export, and the rest as state.json."""
        state = {
            "_sampler": self._sampler.state_dict(),
            "_writer": self._writer.state_dict(),
            "_transforms": self._transform.state_dict(),
            "_batch_size": self._batch_size,
            "_sample_calls": self._sample_call_count_value,
            "_sampled_items": self._sampled_item_count_value,
        }
        _checkpoints.write_folder(Path(path), self._table, state)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """As `load_state_dict`, from what `dumps` wrote."""
        self.load_state_dict(_checkpoints.read_folder(Path(path)))

    def close(self) -> None:
        """Disconnects from a shared table, or frees the buffer's own. Exit does so too."""
        self._table.close()
        self._sampler.forget_priorities()
        self.shared = False

    def set_rng(self, generator: Any) -> None:
        if generator is not None:
            refuse("a generator of its own", "call torch.manual_seed() before its first use")
        super().set_rng(None)

    def set_sampler(self, *_: Any, **__: Any) -> NoReturn:
        refuse("another sampler, storage or writer", "choose how it draws by alpha and slice_len")

    set_storage = set_writer = set_sampler

    def __setitem__(self, *_: Any, **__: Any) -> None:
        # TorchRL's would write into a copy of the steps, and report no error.
        self._storage.set(None, None)

    set_ = set_at_ = update_ = __setitem__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            self._share_replay_buffer_transform()
        state: dict[str, Any] = super().__getstate__()
        state.pop("_readiness_condition", None)
        # A copy has a table of its own again, and a worker needs none of TorchRL's locks.
        return state | {"shared": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_transforms" not in state:
            super().__setstate__(state)
            return
        # Release 0.2 pickled these attributes.
        names = ("address", "_capacity", "batch_size", "_alpha", "_beta", "priority_key")
        arguments = [state[name] for name in (*names, "_slice_len")]
        keywords = {"prefetch": state["_prefetch"], "table": state["table"], **state["_access"]}
        ReplayBuffer.__init__(self, *arguments, **keywords)
        for transform in state["_transforms"]:
            is_inverted = isinstance(transform, Inverted)
            given = transform.transform if is_inverted else transform
            self.append_transform(given, invert=is_inverted)
        if "_saved" in state:
            items, written = state["_saved"]
            self._table.load(Saved(items, {"write_count": written}))
            self._sampler.load_state_dict({})

    def _initialize_prioritized_sampler(self) -> None:
        """A shared table's steps keep their priorities, and nothing connects before it is used."""

    def _inverted(self, data: Any) -> Any:
        if not isinstance(data, TensorDictBase):
            raise ar.InvalidInput(f"the buffer takes a TensorDict, not a {type(data).__name__}")
        return self._transform.inv(data) if len(self._transform) else data

    def _write(self, data: Any, length: int, takes_priorities: bool) -> Any:
        """Unlike TorchRL's, it stores steps and priorities in one call, so both or neither."""
        if data is None or 0 in data.shape:
            return torch.zeros(0, dtype=torch.int64)
        steps, sampler, priority_key = take_apart(data), self._sampler, as_key(self.priority_key)
        for key in ("index",), ("priority_weight",):  # which each sample gets anew
            steps.leaves.pop(key, None)
        priorities = None
        if isinstance(sampler, PrioritizedTableSampler):
            given = steps.leaves.get(priority_key) if takes_priorities else None
            priorities = sampler.default_priority if given is None else _largest(given)
        keys = self._table.write(steps, priorities, length, sampler.markers(), priority_key)
        if priorities is not None:
            sampler.note_priority(np.abs(priorities).max())
        self._notify_replay_state_change()
        return torch.from_numpy(keys).to(data.device or "cpu")

    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        data, info = super()._sample(batch_size)
        if data.shape != info["index"].shape:
            info = _reshaping.info_for(data, info, getattr(self._sampler, "slice_len", 1))
        return data, info


def _unchanged(data: Any) -> Any:
    return data


def _as_transform(transform: Any) -> Any:
    if not callable(transform):
        raise ar.InvalidInput(f"transform is {transform!r:.60}, but must be a function")
    is_transform = isinstance(transform, Transform)
    return transform if is_transform else _CallableTransform(transform)


def _checked_device(device: Any) -> Any:
    """With its number, as a tensor's device has, so that the two compare equal."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ar.InvalidInput(f"device is {device!r:.60}, which PyTorch refuses: {error}") from None


def _largest(priorities: Any) -> Any:
    """One for each step, which may have several, as for its agents."""
    return priorities.reshape(len(priorities), -1).amax(1).cpu().double().numpy()

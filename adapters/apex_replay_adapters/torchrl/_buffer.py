"""The buffer. A pickled one holds its attributes by name, so rename none."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, Unpack

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor
from torchrl.envs.transforms import Transform

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.torchrl import _tensordicts
from apex_replay_adapters.torchrl._private_service import PrivateService
from apex_replay_adapters.torchrl._trajectories import Trajectories
from apex_replay_server import Local, parse_count

_LOWEST_KEY = 2**60
_EPSILON = 1e-8  # TorchRL's
_CONNECTED = (
    "_address",
    "_client",
    "_learner",
    "_service",
    "_trajectories",
    "_fields",
    "_left_out",
    "_lock",
)


class ReplayBuffer:
    """Stands in for TorchRL's TensorDictPrioritizedReplayBuffer.

    One thread may add while another draws. It connects under `_lock`, and adds under it too.

    Args:
        address: a service that several processes may share. Its own capacity then applies. With
            None, the steps are in a Local, seeded from PyTorch's global generator.
        capacity: in steps. None is a million, or with an address, the table's own.
        alpha, beta: the exponents of the priorities and the weights; alpha=0 draws uniformly. A
            shared table must have this alpha. beta may be a function of the number of batches.
        priority_key: where `extend` and `update_tensordict_priority` find the priorities.
        slice_len: draws slices of so many steps of one trajectory, laid end to end.
        transform: a Transform or a function, for each sample. Its `inv` applies to what is added.
        prefetch: how many batches to draw ahead from a service.
        table, token, tls, timeout: as for apex_replay.Client.
    """

    # Without this, a multi-process collector adds made-up steps, and then calls `empty`.
    _storage = SimpleNamespace(initialized=True)
    storage = SimpleNamespace(device="cpu")  # TorchRL's trainers ask where samples are
    _address: Any
    _client: ar.Client | None
    _learner: ar.Learner | None
    _service: PrivateService | None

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
        table: str = "replay",
        **access: Unpack[Access],
    ) -> None:
        _table.check_access("ReplayBuffer", access)
        _table.check_number("alpha", alpha, 4)
        _table.check_number("beta", beta(0) if callable(beta) else beta, 16)
        self.address, self.table, self._access = address, table, access
        self._capacity = None if capacity is None else parse_count(str(capacity))
        self.batch_size, self.priority_key, self._slice_len = batch_size, priority_key, slice_len
        self._alpha, self._beta, self._prefetch = alpha, beta, prefetch or 0
        self._window = None if slice_len is None else ar.Sequence(slice_len, whole=True)
        self._lock = threading.RLock()
        self._transforms: list[Any] = []
        self._written_before = 0  # what a checkpoint counted beyond the items that it held
        self._forget_clients()
        if transform is not None:
            self.append_transform(transform)

    @property
    def client(self) -> ar.Client:
        """A client of the table, for `info`, `scan`, `expire` and so on."""
        with self._lock:
            if self._client is None:
                if self._address is None:
                    seed = int(torch.randint(2**31, ()))
                    self._address = Local(tables={self.table: {}}, seed=seed, **self._own_options())
                client = ar.Client(self._address, table=self.table, **self._access)
                if self.address is not None:
                    _table.check_shared(client, self._capacity, self._alpha)
                self._client = client
            return self._client

    @property
    def write_count(self) -> int:
        return self._written_before + self.client.info().inserted

    @property
    def shared(self) -> bool:
        return not isinstance(self._address, Local | None)

    def share(self, shared: bool = True) -> Self:
        """Moves the buffer's own table into a child process, for a collector's workers."""
        if isinstance(self.address, Local):
            raise ar.InvalidInput(
                "other processes cannot use a Local; give no address, or a Server's"
            )
        if shared and not self.shared:
            saved = self._contents() if self._client else None
            service = PrivateService(tables={self.table: {}}, **self._own_options())
            self.close()
            self._service, self._address = service, service.address
            self._access = {**self._access, "token": service.token_file, "tls": None}
            if saved:
                self._load(*saved)
        return self

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Adds a step for each entry of the batch, whatever its shape. Returns their keys, flat."""
        if not isinstance(data := tensordicts, TensorDictBase):
            raise ar.InvalidInput(f"the buffer takes a TensorDict, not a {type(data).__name__}")
        for transform in reversed(self._transforms):
            if isinstance(transform, Transform) and (data := transform.inv(data)) is None:
                return torch.zeros(0, dtype=torch.int64)
        if not data.numel() or 0 in data.shape:
            return torch.zeros(0, dtype=torch.int64)
        steps, priorities = data.numel(), data.get(self.priority_key, None)
        if priorities is not None:
            priorities = None if update_priority is False else _largest(priorities, steps)
        kept = data.exclude("index", "priority_weight", self.priority_key)
        columns = _tensordicts.columns_of(self._without_later_keys(kept))
        if self._slice_len is None:
            keys = self.client.insert(columns, priorities)
        else:
            with self._lock, self._trajectories.naming(columns, data.shape) as names:
                keys = self.client.insert(columns, priorities, names)
        index = torch.from_numpy(keys)
        if not data.is_locked:
            data.set("index", index.view(data.shape))
        return index

    def add(self, data: Any) -> Any:
        """As `extend`, which is faster and compresses better. One step's key is an int."""
        index = self.extend(data)
        return int(index) if len(index) == 1 and not data.ndim else index

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A TensorDict with "index", the steps' keys, and "priority_weight"."""
        draws = self._draws(self.batch_size if batch_size is None else batch_size)
        if self._learner is None:
            self.client  # noqa: B018 - which checks the table
            self._learner = ar.Learner(
                self._address,
                table=self.table,
                batch_size=draws,
                beta=self._beta,
                normalize="memory",
                stratified=False,
                prefetch=self._prefetch,
                window=self._window,
                **self._access,
            )
        batch, length = self._learner.sample(draws), self._slice_len
        if length is None:
            data = _tensordicts.from_columns(batch.data, draws)
        else:
            data = _tensordicts.from_slices(batch.data, draws, length)
        data = self._transformed(data)
        if data.numel() % draws:
            raise ar.InvalidInput(f"a transform made {data.numel()} entries of {draws} draws")
        # Each draw's entries are side by side, also after a transform has reshaped the batch.
        info = {
            name: torch.from_numpy(np.repeat(each, data.numel() // draws)).view(data.shape)
            for name, each in (("index", batch.key), ("priority_weight", batch.weight))
        }
        data.update(info)
        return (data, info) if return_info else data

    def update_tensordict_priority(self, data: Any) -> None:
        if (priority := data.get(self.priority_key, None)) is None:
            raise ar.InvalidInput(
                f"the sample has no {self.priority_key!r}; give priority_key the name under which "
                "the loss writes its errors"
            )
        self.update_priority(data.get("index"), priority)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Of the priorities that are given for one key, as for a slice, the largest counts."""
        keys = torch.as_tensor(index).reshape(-1).cpu().numpy()
        priority = torch.as_tensor(priority)
        each = _largest(
            priority.expand(len(keys)) if priority.numel() == 1 else priority, len(keys)
        )
        order = each.argsort()  # of duplicate keys, the last wins
        (self._learner or self.client).update(keys[order], each[order])

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        return self.insert_transform(len(self._transforms), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        if not callable(transform):
            raise ar.InvalidInput(f"transform is {transform!r:.60}, but must be a function")
        if isinstance(transform, Transform):
            transform.eval()
        self._transforms.insert(index, _tensordicts.Inverted(transform) if invert else transform)
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes every item, from a shared table too."""
        self._written_before = 0 if empty_write_count else self.write_count
        self._close_learner()
        self.client.clear()
        self._forget_table()

    def state_dict(self) -> dict[str, Any]:
        """With the items, as the bytes of an export. `torch.load` reads it with weights_only."""
        saved, written = self._contents()
        items = torch.from_numpy(np.frombuffer(saved, np.uint8).copy())
        return {"items": items, "write_count": written, "transforms": self._transform_states()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the buffer's own items. A shared table takes them only if it is empty."""
        if missing := {"items", "write_count", "transforms"} - state_dict.keys():
            raise ar.InvalidInput(f"state_dict has no {min(missing)!r}, so it is another buffer's")
        self._load_transforms(state_dict["transforms"])
        self._load(state_dict["items"].cpu().numpy().tobytes(), state_dict["write_count"])

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder: the table's export as items.npz, and the rest as state.json."""
        (folder := Path(path)).mkdir(parents=True, exist_ok=True)
        state = {"write_count": self.write_count, "transforms": self._transform_states()}
        text = json.dumps(state | {"size": (size := len(self))}, default=_tensordicts.to_json)
        if size:
            self._flushed().export_to(folder / "items.npz", force=True)
        (folder / "state.json").write_text(text)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """As `load_state_dict`, from what `dumps` wrote."""
        try:
            text = Path(path, "state.json").read_bytes()
            state = json.loads(text, object_hook=_tensordicts.from_json)
            size, written, transforms = state["size"], state["write_count"], state["transforms"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ar.InvalidInput(f"{path} is not a folder that dumps() wrote: {error}") from error
        self._load_transforms(transforms)
        self._load(Path(path, "items.npz") if size else b"", written)

    def close(self) -> None:
        """Disconnects from a shared table, or frees the buffer's own. Exit does so too."""
        for each in (self._learner, self._client, self._service):
            if each is not None:
                each.close()
        self._forget_clients()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.client.info().size

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """The steps with these keys, as in "index"; or for a slice, those of all, oldest first."""
        if isinstance(index, slice):
            pages = [_tensordicts.from_columns(p.data, len(p.key)) for p in self.client.scan()]
            return self._transformed(torch.cat(pages)[index]) if pages else TensorDict({}, [0])
        if isinstance(index, str | tuple):
            return self[:][index]
        keys = torch.as_tensor(index)
        if (keys < _LOWEST_KEY).any():
            raise ar.InvalidInput(
                f'{index} is a position, not a key from "index"; use buffer[:][{index}]'
            )
        data = _tensordicts.from_columns(self.client.get(keys.reshape(-1)), keys.numel())
        return self._transformed(data).reshape(keys.shape)

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy uses the same table. Any other copy of an own table has its items."""
        state = {name: value for name, value in vars(self).items() if name not in _CONNECTED}
        if self.address is None and self.shared and get_spawning_popen() is not None:
            return state | {"address": self._address}
        if self.address is None and (self._client is not None or self.shared):
            return state | {"_saved": self._contents(), "_access": {}}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("_saved", None)
        self.__dict__.update(state, _lock=threading.RLock())
        self._forget_clients()
        if saved:
            self._load(*saved)

    def _forget_clients(self) -> None:
        self._address, self._client, self._learner, self._service = self.address, None, None, None
        self._forget_table()

    def _forget_table(self) -> None:
        self._trajectories = Trajectories()
        self._fields: set[str] = set()
        self._left_out: set[str] = set()

    def _without_later_keys(self, data: Any) -> Any:
        """A collector's random first batches lack the keys that its policy writes later."""
        self._fields = self._fields or _tensordicts.keys_among(self.client.info().fields)
        keys = data.keys(True, True, is_leaf=is_leaf_nontensor) if self._fields else ()
        names = {key if isinstance(key, str) else ".".join(key): key for key in keys}
        later = names.keys() - self._fields
        if not names.keys() >= self._fields or not later:
            return data  # for the table to take, or to refuse
        if new := later - self._left_out:
            self._left_out |= new
            _table.log.warning("left out, since the first steps had no such keys: %s", sorted(new))
        return data.exclude(*(names[name] for name in later))

    def _close_learner(self) -> None:
        learner, self._learner = self._learner, None
        if learner is not None:
            learner.close()

    def _own_options(self) -> dict[str, Any]:
        capacity = 1_000_000 if self._capacity is None else self._capacity
        return _table.own_options(capacity, self._alpha, _EPSILON)

    def _draws(self, batch_size: int | None) -> int:
        if batch_size is None:
            raise ar.InvalidInput("give batch_size to the buffer, or to sample()")
        if batch_size % (length := self._slice_len or 1):
            raise ar.InvalidInput(f"batch_size {batch_size} is no multiple of slice_len {length}")
        return batch_size // length

    def _transformed(self, data: Any) -> Any:
        for transform in self._transforms:
            data = transform(data)
        return data

    def _flushed(self) -> ar.Client:
        if self._learner is not None:
            self._learner.flush()
        return self.client

    def _contents(self) -> tuple[bytes, int]:
        return _table.export_bytes(self._flushed()), self.write_count

    def _load(self, saved: Path | bytes, written: int) -> None:
        if self.address is None and len(self):
            _table.check_saved(saved)  # so that a damaged checkpoint leaves the items as they are
            self.empty()
        _table.restore(self.client, saved)
        self._written_before = max(written - self.client.info().inserted, 0)

    def _transform_states(self) -> list[dict[str, Any]]:
        return [dict(t.state_dict()) if isinstance(t, Transform) else {} for t in self._transforms]

    def _load_transforms(self, states: list[dict[str, Any]]) -> None:
        if any(states) and len(states) != len(self._transforms):
            raise ar.InvalidInput(
                f"the checkpoint has {len(states)} transforms, but the buffer "
                f"{len(self._transforms)}; give it the same ones before loading"
            )
        for transform, state in zip(self._transforms, states, strict=False):
            if state:
                transform.load_state_dict(state)


def _largest(priorities: Any, rows: int) -> Any:
    """One for each row, of which there may be several."""
    if not rows or priorities.numel() % rows or not priorities.numel():
        raise ar.InvalidInput(f"there are {priorities.numel()} priorities for {rows} steps")
    return priorities.detach().reshape(rows, -1).abs().amax(1).cpu().double().numpy()

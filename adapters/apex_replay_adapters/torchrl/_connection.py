"""Where the buffer's table is: in a Local of its own, in a private service, or at an address."""

import os
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

import apex_replay as ar
from apex_replay_adapters import _snapshot_files, _table
from apex_replay_adapters._snapshot_files import Files
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.torchrl._private_service import PrivateService
from apex_replay_adapters.torchrl._saved import Resume
from apex_replay_server import Local

EPSILON = 1e-8  # TorchRL's
_DEFAULT_CAPACITY = 1_000_000
_MOST_PATIENCE_S = 10.0


class Drawn(NamedTuple):
    """Each has a row for each step. Slices lie end to end."""

    columns: dict[str, Any]
    keys: NDArray[np.int64]
    weights: NDArray[np.float32]


class Connection:
    """Owns the clients, and the Local or private service, each from its first use.

    Its user makes the first call of `client` under a lock. One thread at a time draws.
    """

    _patience_s = 0.05  # of `has_window`, which must have time to connect

    def __init__(
        self,
        address: Address | None,
        table: str,
        access: Access,
        capacity: int | None,
        alpha: float,
        prefetch: int,
    ) -> None:
        self.address, self.table, self.access = address, table, _table.fit_to_pickle(access)
        self.capacity, self.alpha, self.prefetch = capacity, alpha, prefetch
        self._beta = 0.0
        self._is_proportional = True
        self._client: ar.Client | None = None
        self._learner: ar.Learner | None = None
        self._prober: ar.Learner | None = None  # finds the table's lowest priority
        self._window: ar.Sequence | None = None
        self._local: Local | None = None
        self._service: PrivateService | None = None

    @property
    def is_open(self) -> bool:
        return self._client is not None

    @property
    def is_alone(self) -> bool:
        """True if no other process, and no other buffer, can have the table."""
        return self.address is None and self._service is None

    @property
    def has_table(self) -> bool:
        """False until the first use of a table that is the buffer's alone."""
        return self.is_open or not self.is_alone

    @property
    def client(self) -> ar.Client:
        if self._client is None:
            if self.is_alone:
                self._local = Local(
                    tables={self.table: {}}, seed=_new_seed(), **self._own_options()
                )
            client = ar.Client(**self._target())
            if self.address is not None:
                _table.check_shared(client, self.capacity, self.alpha)
                self._is_proportional = client.info().options["sampler"] == "proportional"
            self._client, self._pid = client, os.getpid()
        if self._pid != os.getpid():
            raise ar.InvalidInput(
                "a forked process cannot use the buffer; spawn it instead, as with "
                'DataLoader(..., multiprocessing_context="spawn")'
            )
        return self._client

    def max_size(self) -> int:
        if self.address is None:
            return _DEFAULT_CAPACITY if self.capacity is None else self.capacity
        return self.client.info().capacity

    def sample(self, draws: int, beta: float, window: ar.Sequence | None) -> Drawn:
        """A weight of 1 is that of the table's lowest priority, as in TorchRL."""
        self._beta = beta
        if self._learner is None or window != self._window:
            self.close_learners()
            self._learner = self._new_learner(draws, lambda _: self._beta, window)
            self._window = window
        batch, columns = _apart(self._learner.sample(draws))
        if window and beta and self.alpha and self._is_proportional:
            # The learner takes the lowest only among the steps that start a slice. The weight of
            # a single step, with a beta of 1, is the lowest mass of all over that step's own.
            self._prober = self._prober or self._new_learner(1, 1.0, None)
            step, _ = _apart(self._prober.sample())
            if lowest_mass := float(step.weight[0]) * step.priority[0] ** self.alpha:
                batch.weight[:] = (batch.priority**self.alpha / lowest_mass).clip(min=1) ** -beta
        if window is None:
            return Drawn(columns, batch.key, batch.weight)
        del columns["mask"]
        keys, weights = batch.step_key.reshape(-1), batch.weight.repeat(window.length)
        return Drawn(_end_to_end(columns, window.length), keys, weights)

    def has_window(self, window: ar.Sequence) -> bool:
        """Only a draw can tell whether the table has such a window."""
        target = self._target()
        while True:
            target["timeout"] = self._patience_s
            with ar.Client(**target) as impatient:
                try:
                    impatient.sample(1, window=window)
                except ar.Unavailable:
                    self.client.info()  # which raises if the service is away, not merely far
                    if self._patience_s >= _MOST_PATIENCE_S:
                        raise
                    self._patience_s *= 2
                except ar.ReplayTimeout:
                    return False
                else:
                    return True

    def update(self, keys: Any, priorities: Any) -> None:
        (self._learner or self.client).update(keys, priorities)

    def flush(self) -> None:
        """Waits until the table has every update."""
        if self._learner is not None:
            self._learner.flush()

    def set_alpha(self, alpha: float) -> None:
        if self.address is not None:
            raise ar.InvalidInput(
                f"alpha is {alpha:g}, but a shared table draws with its own, {self.alpha:g}; "
                "change it with the service's configure()"
            )
        if holder := self._service or self._local:
            holder.configure(self.table, **_table.sampling_options(alpha, EPSILON))
        self.alpha = alpha

    def restore(self, snapshot: Files | Path, resume: Resume, alpha: float) -> None:
        """Puts a new Local in place of the buffer's own, which an error leaves as it is."""
        options = _table.own_options(self.max_size(), alpha, EPSILON)
        seed = _new_seed() if resume.needs_seed else None
        local = _snapshot_files.restore(snapshot, tables={resume.table: {}}, seed=seed, **options)
        client = ar.Client(local, table=resume.table, **self.access)
        client.load_state_dict(resume.client)
        old = self._local
        self.close_learners()
        self.table, self.alpha = resume.table, alpha
        self._local, self._client, self._pid = local, client, os.getpid()
        if old is not None:
            old.close()

    def start_private_service(self) -> None:
        """Before the first use. The table is then in a child process."""
        self._service = PrivateService(tables={self.table: {}}, **self._own_options())

    def for_worker(self) -> "Connection":
        """For a child process that is to use the same table."""
        target = self._target()
        address, _ = target.pop("address"), target.pop("table")
        return self._unopened(address, cast(Access, target))

    def for_copy(self) -> "Connection":
        """A copy keeps a service's address. Any other table is made anew."""
        if not isinstance(self.address, Local):
            return self._unopened(self.address, self.access)
        other = self._unopened(None, self.access)
        other.capacity = self.client.info().options["hard_capacity"]
        return other

    def close_learners(self) -> None:
        """Batches that they have drawn ahead go with them."""
        learners = self._learner, self._prober
        self._learner = self._prober = None
        for learner in filter(None, learners):
            learner.close()

    def close(self) -> None:
        for each in (self._learner, self._prober, self._client, self._service, self._local):
            if each is not None:
                each.close()
        self._learner = self._prober = self._client = self._service = self._local = None

    def _new_learner(self, batch_size: int, beta: Any, window: ar.Sequence | None) -> ar.Learner:
        return ar.Learner(
            batch_size=batch_size,
            beta=beta,
            normalize="memory",
            stratified=False,
            prefetch=self.prefetch,
            window=window,
            **self._target(),
        )

    def _unopened(self, address: Address | None, access: Access) -> "Connection":
        return Connection(address, self.table, access, self.capacity, self.alpha, self.prefetch)

    def _target(self) -> dict[str, Any]:
        """The arguments of a client."""
        target = {"address": self._local or self.address, "table": self.table, **self.access}
        if service := self._service:
            return target | {"address": service.address, "token": service.token_file, "tls": None}
        return target

    def _own_options(self) -> dict[str, Any]:
        return _table.own_options(self.max_size(), self.alpha, EPSILON)


def _new_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def _apart(batch: ar.Batch) -> tuple[ar.Batch, dict[str, Any]]:
    """Takes the fields out, since in a table of release 0.2 one may hide the batch's `weight`."""
    columns, batch.data = batch.data, {}
    return batch, columns


def _end_to_end(columns: Any, length: int) -> Any:
    """From a row for each slice to a row for each step."""
    if isinstance(columns, dict):
        return {name: _end_to_end(each, length) for name, each in columns.items()}
    if not isinstance(columns, np.ndarray):
        return columns  # which `put_together` refuses by name
    return columns[:, :length].reshape(len(columns) * length, *columns.shape[2:])

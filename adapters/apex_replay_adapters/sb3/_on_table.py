"""Where a buffer's table is, its clients, and how a checkpoint carries its steps.

A buffer's own table is saved as a snapshot, from which a new Local goes on exactly. A shared table
cannot be replaced like that, so steps leave one and enter one as an export. Releases up to 0.2
saved every table as an export.
"""

import math
from typing import Any, Unpack

import numpy as np
from stable_baselines3.common import buffers

import apex_replay as ar
from apex_replay_adapters import _snapshot_files, _table
from apex_replay_adapters._table import Access, Address
from apex_replay_adapters.sb3 import _model, _saved, _steps
from apex_replay_adapters.sb3._shared import SharedTable
from apex_replay_server import Local

# How long a load waits to hear from the service, before it leaves that to the first use.
_PROBE_S = 5.0
CLIENTS = ("_address", "_client", "_actor", "_last_next_obs", "_learners", "_shared")


class BufferOnTable(buffers.ReplayBuffer):
    """Owns the clients, which it makes at its first use. One thread uses it.

    Checkpoints hold its attributes by name, so rename none. One that a checkpoint may lack has a
    default here.
    """

    buffer_size: int
    pos: int
    full: bool
    alpha: float | None
    address: Address | None
    table: str
    _access: Access
    _added = _flushed = 0  # steps of every environment
    _saved = b""  # an export, from a checkpoint or another table, until it is in this one
    _was_shared = False  # its steps are of a shared table, which may still have them
    _snapshot: dict[str, Any] | None = None  # see `_snapshot_to_save`; until it is restored

    _address: Any  # the given one, or the buffer's own Local
    _client: ar.Client | None
    _actor: ar.StepActor | None
    _last_next_obs: (
        bytes | list[bytes] | None
    )  # that the actor was given, if the next must equal it
    _learners: dict[Any, ar.Learner]  # for each kind of window
    _shared: SharedTable | None
    _NOT_SAVED: tuple[str, ...] = CLIENTS

    def move_to(
        self, address: Address | None, *, table: str = "replay", **access: Unpack[Access]
    ) -> None:
        """Gives the buffer and its steps another table. With None, that is a table of its own."""
        _table.check_access(type(self).__name__, access)
        if address is None and self.address is None:
            return
        steps = {}
        if self._client is not None or self._snapshot:
            steps = self._export_to_save()
        before, clients = dict(vars(self)), self._clients()
        self.__dict__.update(steps)
        self._was_shared = self._was_shared or self.address is not None
        self._forget_clients()
        try:
            self._place(address, table, access)
            self._restore_if_reachable()
        except ar.InvalidInput:
            self.__dict__ = before
            raise
        for client in clients:
            client.close()

    @property
    def client(self) -> ar.Client:
        """A client of the table, for `info`, `scan`, `delete` and so on. Every step is stored."""
        client = self._client or self._connect()
        self._send_steps()
        return client

    def size(self) -> int:
        """In steps of every environment, as SB3 counts. A shared table's are all counted."""
        if self.address is None:
            return int(self.buffer_size if self.full else self.pos)
        return self.client.info().size // int(self.n_envs)

    def reset(self) -> None:
        if self.address is not None:
            raise ar.InvalidInput(
                "reset() would empty a shared table; for that, use client.clear()"
            )
        self.close()

    def close(self) -> None:
        """Sends the last steps to a shared table, or frees the buffer's own. Exit does so too."""
        for client in self._clients():
            client.close()
        self._forget_clients()
        if self.address is None:
            self._forget_steps()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in self._NOT_SAVED}
        state["_is_copy"] = _model.is_copy()
        if self.address is None:
            return state | {"_snapshot": self._snapshot_to_save(state["_is_copy"])}
        if isinstance(self.address, Local):  # it cannot be pickled, so the result has its own
            return state | self._export_to_save() | {"address": None}
        if state["_is_copy"]:
            self._send_steps()
            return state
        return state | self._export_to_save()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        is_copy = self.__dict__.pop("_is_copy", False)
        self._was_shared = self._was_shared or self.address is not None
        self._forget_clients()
        if is_copy:
            self._place(self.address, self.table, self._access)
            return
        address, table, access = self._join_model()
        if not self._snapshot:
            self._place(address, table, access)
            self._restore_if_reachable()
        elif address is not None:
            self.move_to(address, table=table, **access)
        else:
            self._place(None, self.table, access)  # the snapshot has the table by this name
            if not self._snapshot["needs_seed"]:
                self._connect()  # now, so that a damaged file fails the load

    def _join_model(self) -> tuple[Address | None, str, Access]:
        """For a buffer that is being loaded. Returns the place of the loading model's table."""
        raise NotImplementedError

    def _place(self, address: Address | None, table: str, access: Access) -> None:
        self.address, self.table = address, table
        self._access = _table.fit_to_pickle(access)
        if address is None and self._was_shared:
            # A shared table has a capacity of its own, and other trainers' steps.
            steps = math.ceil(_saved.count_steps(self._saved) / self.n_envs)
            self.buffer_size = max(self.buffer_size, steps)
            self.pos, self.full = 0, False
            self._advance(steps)

    def _advance(self, steps: int) -> None:
        self.full = self.full or self.pos + steps >= self.buffer_size
        self.pos = (self.pos + steps) % self.buffer_size

    def _snapshot_to_save(self, is_copy: bool) -> dict[str, Any] | None:
        """Of the buffer's own table. Even `info` would store steps, and so change later draws."""
        snapshot = self._snapshot
        if self._client is not None:
            step_bytes = _steps.bytes_of(self.observation_space) + _steps.bytes_of(
                self.action_space
            )
            snapshot = {
                "files": _snapshot_files.take(self._client, self.size() * self.n_envs * step_bytes),
                "actor": None if self._actor is None else self._actor.state_dict(),
                "last_next_obs": self._last_next_obs,
                "needs_seed": False,
            }
        # The RL Zoo trains on a new copy in each round, and each would draw the same numbers.
        if snapshot and is_copy:
            return snapshot | {"needs_seed": True}
        return snapshot

    def _export_to_save(self) -> dict[str, Any]:
        """The attributes that hold the table's steps until they are in another."""
        if self._client is None and self._saved:
            return {}
        return {"_saved": _table.export_bytes(self.client), "_was_shared": self.address is not None}

    def _restore_if_reachable(self) -> None:
        if self.address is None or not self._saved:
            return
        try:
            probe: Access = {**self._access, "timeout": _PROBE_S}
            with ar.Client(self.address, table=self.table, **probe) as client:
                client.info()
        except (ar.ReplayError, OSError) as error:
            _table.log.warning(
                "%s. The buffer keeps the checkpoint's steps until its first use, and "
                "replay_buffer.move_to(address) can give it another table.",
                str(error).removesuffix("."),
            )
        else:
            self._connect()

    def _connect(self) -> ar.Client:
        if self._snapshot:
            return self._resume(self._snapshot)
        address = self.address
        if address is None:
            address = Local(seed=_new_seed(), **self._own_options())
        client = ar.Client(address, table=self.table, **self._access)
        if self.address is not None:
            _table.check_shared(client, self.buffer_size * self.n_envs, self.alpha, self.n_envs)
        if self._saved:
            self._restore(client)
        self._address, self._client = address, client
        self._saved, self._was_shared = b"", False
        return client

    def _resume(self, snapshot: dict[str, Any]) -> ar.Client:
        seed = _new_seed() if snapshot["needs_seed"] else None
        local = _snapshot_files.restore(snapshot["files"], seed=seed, **self._own_options())
        if snapshot["actor"] is not None:
            actor = self._actor_on(local)
            actor.load_state_dict(snapshot["actor"])
            self._actor, self._last_next_obs = actor, snapshot["last_next_obs"]
        self._address, self._client = local, ar.Client(local, table=self.table, **self._access)
        self._snapshot = None
        return self._client

    def _own_options(self) -> dict[str, Any]:
        options = _table.own_options(self.buffer_size * self.n_envs, self.alpha or 0, epsilon=1e-6)
        return options | {"tables": {self.table: {}}}

    def _actor_on(self, address: Address) -> ar.StepActor:
        return ar.StepActor(
            address, table=self.table, num_envs=self.n_envs, autoreset="disabled", **self._access
        )

    def _restore(self, client: ar.Client) -> bool:
        """Returns whether it added the steps of the export."""
        timeout_s = self._access.get("timeout", 60.0)
        return _saved.restore(client, self._saved, self._was_shared, timeout_s)

    def _send_steps(self) -> None:
        """To a service. Any call to a Local already sees them."""
        if isinstance(self._address, Local):
            return
        if self._actor is not None and self._flushed < self._added:
            self._actor.flush()
            self._flushed = self._added

    def _close_learners(self) -> None:
        while self._learners:
            self._learners.popitem()[1].close()

    def _clients(self) -> list[ar.StepActor | ar.Learner | ar.Client]:
        """In the order in which to close them."""
        clients = (self._actor, *self._learners.values(), self._client)
        return [client for client in clients if client is not None]

    def _forget_clients(self) -> None:
        self._address = self._client = self._actor = self._last_next_obs = self._shared = None
        self._learners = {}

    def _forget_steps(self) -> None:
        self.pos, self.full = 0, False
        self._added = self._flushed = 0
        self._saved, self._snapshot = b"", None


def _new_seed() -> int:
    return np.random.randint(2**31)  # noqa: NPY002 - the model's seed is in that generator

"""The tables of a service, in the caller's own process."""

import threading
import weakref
from typing import NoReturn, Self, Unpack

from apex_replay_core import exit_order, names
from apex_replay_core.errors import InvalidInput
from apex_replay_core.in_process import InProcess
from apex_replay_server.config import changing
from apex_replay_server.config.keywords import LocalKeywords, TableKeywords
from apex_replay_server.config.memory_limit import memory_for_local
from apex_replay_server.config.options import load_for_local
from apex_replay_server.config.plan import Secrets
from apex_replay_server.config.planning import prepare_data_dir, shard_plans, table_plans
from apex_replay_server.local.local_shard import LocalShard
from apex_replay_server.local.shard_lock import OTHER_PROCESS


class Local(InProcess):
    """A replay memory in this process, with no thread, socket or child. It replaces an address.

        with Local(capacity="1M", seed=0) as replay:
            actor, learner = apex_replay.Actor(replay), apex_replay.Learner(replay)

    It takes a table's options as Server does, and `tables`, `config`, `data_dir`, `restore`,
    `salvage`, `allow_drop` and `seed`. It reads no environment variable, and ignores a `config`
    file's other options.

    With a `seed`, the same calls give the same batches. Threads may share it; processes cannot.

    Raises InvalidInput for a wrong option, or a damaged data directory or snapshot. Raises
    Unavailable if that directory is in use or cannot be written, or the snapshot is replaced while
    it is read.
    """

    # Its clients refer to it, so it closes by itself once they too are dropped, or else at exit.

    def __init__(self, **options: Unpack[LocalKeywords]) -> None:
        loaded = load_for_local(options)._replace(shard_memory_bytes=memory_for_local())
        prepare_data_dir(loaded)
        (plan,) = shard_plans(loaded, 0, Secrets())
        self._options = loaded
        self._configuring = threading.Lock()
        self._budget_bytes = plan.budget_bytes
        self._shard: LocalShard = LocalShard(plan)
        weakref.finalize(self, exit_order.close_or_fail, self._shard.close, "Local")

    def configure(self, table: str = names.DEFAULT_TABLE, **options: Unpack[TableKeywords]) -> None:
        """Changes a table's options, or adds the table, as `Server.configure` does."""
        with self._configuring:
            new = changing.with_keywords(self._options, table, options)
            plans = table_plans(new, self._budget_bytes)
            self._shard.configure(plans, lambda: setattr(self, "_options", new))

    def close(self) -> None:
        """Closes its clients, which store what they hold, and then frees the tables.

        Their items are gone, unless there is a data_dir. With one, it raises if the last save
        fails or a client cannot store its steps, and is closed even so. A second call does nothing.
        """
        self._shard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._shard.close_quietly()
        else:
            self._shard.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(OTHER_PROCESS)

    def __repr__(self) -> str:
        return f"Local(tables={list(self._options.tables)})"

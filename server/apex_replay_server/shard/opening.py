"""Makes a shard from its plan, with tables that are empty or as its data directory has them."""

import contextlib
import functools
import logging
import secrets
import time
from pathlib import Path

import numpy as np

from apex_replay_proto import keys
from apex_replay_proto.disk import directory
from apex_replay_proto.disk.files import Damaged
from apex_replay_proto.disk.folder import Folder, boot_id
from apex_replay_proto.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.memory.table import Shard, Table
from apex_replay_server.shard.service import ShardService
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage import locking
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.opening import Opening, TableSetup

log = logging.getLogger("apex_replay_server")

_PROGRESS_EVERY_S = 1.0


def open_shard(plan: ShardPlan, stack: contextlib.ExitStack) -> ShardService:
    """The data directory, which must have been prepared, stays locked until `stack` is closed."""
    instance_id = secrets.randbits(64)
    restored = _restore(plan, plan.data_dir, stack) if plan.data_dir else {}
    tables = {}
    for name in plan.tables:
        contents, journal = restored.get(name) or (_empty(plan, name), None)
        tables[name] = TableService(name, contents, journal, instance_id)
    return ShardService(plan, tables)


def _restore(
    plan: ShardPlan, data_dir: Path, stack: contextlib.ExitStack
) -> dict[str, tuple[Contents, Journal]]:
    path = data_dir / directory.shard_name(plan.shard_index, plan.shard_count)
    setups = {
        name: TableSetup(functools.partial(_empty, plan, name), table.given)
        for name, table in plan.tables.items()
    }
    try:
        stack.enter_context(locking.locked(path))
        opening = Opening(Folder(path), plan.shard_index, boot_id(), plan.salvage, _Progress(path))
        return opening.open(setups)
    except Damaged as error:
        raise InvalidInput(str(error)) from None
    except ReplayError:
        raise
    except OSError as error:
        raise Unavailable(f"cannot use {error.filename or path}: {error.strerror}") from None
    except (RuntimeError, MemoryError) as error:
        raise Unavailable(f"cannot restore {path}: {error!r}") from None


def _empty(plan: ShardPlan, name: str) -> Contents:
    table, shard = plan.tables[name], Shard(plan.shard_index, plan.shard_count)
    seed = None if plan.seed is None else [plan.seed, shard.index, *name.encode()]
    serial, rng = keys.first_serial(name, time.time()), np.random.default_rng(seed)
    try:
        return Contents(Table(table.settings, shard, table.max_bytes, serial, rng))
    except (OSError, MemoryError):
        raise Unavailable(
            f"table {name!r}: this machine cannot reserve the memory for a hard_capacity of "
            f"{table.settings.hard_capacity:,}; lower the capacity"
        ) from None


class _Progress:
    """Owns the count of bytes restored, and logs it. The thread that opens the shard calls it."""

    def __init__(self, path: Path) -> None:
        self._path, self._done, self._shown_at = path, 0, time.monotonic()
        self._total = directory.size_bytes(path)

    def __call__(self, size_bytes: int) -> None:
        self._done += size_bytes
        if time.monotonic() > self._shown_at + _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            percent = 100 * min(self._done / max(self._total, 1), 1)
            log.info("restoring %s: %.0f%% of %.0f MB", self._path, percent, self._total / 1e6)

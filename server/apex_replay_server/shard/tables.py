"""Makes a shard's tables from its plan: empty, or as its data directory has them."""

import contextlib
import functools
import logging
import secrets
import time
from pathlib import Path
from typing import Any

import numpy as np

from apex_replay_proto import keys, names
from apex_replay_proto.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory.queue import Queue
from apex_replay_server.memory.table import Shard, Table
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage import directory
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.files import Damaged
from apex_replay_server.storage.folder import Folder, boot_id
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.opening import Opening, Recipe

log = logging.getLogger("apex_replay_server")

_PROGRESS_EVERY_S = 1.0


def open_tables(
    plan: dict[str, Any], stack: contextlib.ExitStack
) -> tuple[dict[str, TableService], list[Journal]]:
    """The data directory stays locked until `stack` is closed."""
    shard = Shard(plan["identity"]["shard_index"], plan["identity"]["shard_count"])
    makers = {name: functools.partial(_empty, plan, shard, name) for name in plan["tables"]}
    instance_id = secrets.randbits(64)
    if not plan["data_dir"]:
        return {
            name: TableService(name, make(), None, instance_id) for name, make in makers.items()
        }, []
    path = Path(plan["data_dir"], directory.shard_name(shard.index, shard.count))
    try:
        stack.enter_context(directory.locked(path))
        opening = Opening(Folder(path), shard.index, boot_id(), plan["salvage"], _Progress(path))
        opened = opening.open({n: Recipe(make, plan["given"][n]) for n, make in makers.items()})
    except Damaged as error:
        raise InvalidInput(str(error)) from None
    except ReplayError:
        raise
    except OSError as error:
        raise Unavailable(f"cannot use {error.filename or path}: {error.strerror}") from None
    served = {name: TableService(name, *each, instance_id) for name, each in opened.items()}
    return served, [journal for _, journal in opened.values()]


def _empty(plan: dict[str, Any], shard: Shard, name: str) -> Contents:
    settings = pb.TableSettings(**plan["tables"][name])
    kind = Queue if settings.sampler == names.QUEUE else Table
    seed = None if plan["seed"] is None else [plan["seed"], shard.index, *name.encode()]
    serial, rng = keys.first_serial(name, time.time()), np.random.default_rng(seed)
    try:
        return Contents(kind(settings, shard, plan["max_bytes"][name], serial, rng))
    except (OSError, MemoryError):
        raise Unavailable(
            f"table {name!r}: this machine cannot reserve the memory for a hard_capacity of "
            f"{settings.hard_capacity:,}; lower the capacity"
        ) from None


class _Progress:
    def __init__(self, path: Path) -> None:
        self._path, self._done, self._shown_at = path, 0, time.monotonic()
        self._total = directory.size_bytes(path)

    def __call__(self, size_bytes: int) -> None:
        self._done += size_bytes
        if time.monotonic() > self._shown_at + _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            share = min(self._done / max(self._total, 1), 1)
            log.info("restoring %s: %.0f%% of %.0f MB", self._path, 100 * share, self._total / 1e6)

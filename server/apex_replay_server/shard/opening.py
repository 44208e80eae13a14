"""Makes a shard's tables, empty or as its data directory has them."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from apex_replay_core import keys
from apex_replay_core.disk import directory
from apex_replay_core.disk.files import Damaged
from apex_replay_core.disk.folder import Folder, boot_id
from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.shard.operation import Clock
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.storage import changes, locking
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.opening import Opening
from apex_replay_server.table.budget import Budget
from apex_replay_server.table.capacity import Shard
from apex_replay_server.table.table import Table, TableOptions

log = logging.getLogger("apex_replay_server")

_PROGRESS_EVERY_S = 1.0


def options_of(plan: TablePlan) -> TableOptions:
    fields = pb.TableSettings.DESCRIPTOR.fields
    numbers = [field.number for field in fields if field.name in plan.given]
    chosen = Chosen(settings=numbers, max_bytes=plan.given_max_bytes)
    return TableOptions(plan.settings, plan.max_bytes, chosen)


class Opener:
    """Owns the shard's budget, and its folder if it has one. One thread at a time opens tables."""

    def __init__(
        self, plan: ShardPlan, stack: contextlib.ExitStack, instance_id: int, clock: Clock
    ) -> None:
        """The data directory, which must have been prepared, stays locked until `stack` closes."""
        self._plan = plan
        self._instance_id = instance_id
        self._clock = clock
        self.budget = Budget(plan.budget_bytes)
        self._opening: Opening | None = None
        if plan.data_dir:
            self._path = path = plan.data_dir / directory.shard_name(
                plan.shard_index, plan.shard_count
            )
            with self._naming_errors():
                stack.enter_context(locking.locked(path))
                self._opening = Opening(
                    Folder(path),
                    plan.shard_index,
                    boot_id(),
                    plan.salvage,
                    plan.allow_drop,
                    _Progress(path),
                )
                self._opening.leave_alone_all_but(plan.tables)

    def stored_among(self, tables: dict[str, TablePlan]) -> dict[str, TablePlan]:
        with self._naming_errors():
            stored = self._opening.stored_tables() if self._opening else ()
        return {name: plan for name, plan in tables.items() if name in stored}

    def open_tables(self, tables: dict[str, TablePlan], budget: Budget) -> list[ServedTable]:
        """A stored one needs its TableChange applied before it is served."""
        makers = {
            name: functools.partial(self._empty, name, plan, budget)
            for name, plan in tables.items()
        }
        if self._opening is None:
            return [
                ServedTable(n, make(), None, self._instance_id, self._clock)
                for n, make in makers.items()
            ]
        with self._naming_errors():
            opened = self._opening.open(makers)
        return [
            ServedTable(name, *own, self._instance_id, self._clock) for name, own in opened.items()
        ]

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            raise InvalidInput(str(error)) from None
        except ReplayError:
            raise
        except OSError as error:
            raise Unavailable(
                f"cannot use {error.filename or self._path}: {error.strerror}"
            ) from None
        except (RuntimeError, MemoryError) as error:
            raise Unavailable(f"cannot restore {self._path}: {error!r}") from None

    def _empty(self, name: str, table: TablePlan, budget: Budget) -> Contents:
        plan = self._plan
        shard = Shard(plan.shard_index, plan.shard_count)
        seed = None if plan.seed is None else [plan.seed, shard.index, *name.encode()]
        serial, rng = keys.first_serial(name, self._clock.wall()), np.random.default_rng(seed)
        with changes.reserving_memory(name, table.settings):
            return Contents(Table(options_of(table), shard, serial, rng), budget)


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

"""The operation that gives a shard other table options and more tables.

A start is the same operation, on a shard that has no table yet.
"""

import contextlib
import functools
import logging
import secrets
from collections.abc import Callable, Mapping

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen, Head
from apex_replay_server.config import consent
from apex_replay_server.config.consent import Fit, Fits, Sizes
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.shard.operation import (
    REAL_TIME,
    Blocking,
    Clock,
    Operation,
    Pause,
    run_at_once,
)
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.shard.shard import Shard
from apex_replay_server.storage import restore_source
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.disk_work import DiskWork
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.restore import MakeEmpty, ShardFolder
from apex_replay_server.storage.restore_source import RestoreSource
from apex_replay_server.table.budget import TOLERANCE, Budget
from apex_replay_server.table.option_change import OptionChange, reserving_memory
from apex_replay_server.table.queue import new_table
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import ShardPosition, TableOptions

log = logging.getLogger("apex_replay_server")

# Decides from a change's `fits` whether it may go on, and raises if it may not.
Consent = Callable[["ShardChange"], Operation[None]]


def refuse_losses(change: "ShardChange") -> Operation[None]:
    """The Consent of a shard that has no parent to ask, and may lose nothing."""
    consent.check([change.fits({})])
    yield from ()


def start(
    plan: ShardPlan,
    stack: contextlib.ExitStack,
    clock: Clock = REAL_TIME,
    ask: Consent | None = None,
    instance_id: int | None = None,
    folder: ShardFolder | None = None,
) -> Shard:
    """Makes a shard with the plan's tables. Its data directory stays locked until `stack` closes.

    A simulation gives the `instance_id`, and a `folder` in place of the data directory.
    """
    if plan.data_dir and folder is None:
        locked = ShardFolder.locked(
            plan.data_dir,
            plan.shard_index,
            plan.shard_count,
            salvage=plan.salvage,
            allow_drop=plan.allow_drop,
        )
        folder = stack.enter_context(locked)
    instance_id = secrets.randbits(64) if instance_id is None else instance_id
    shard = Shard(plan, folder, instance_id, clock)
    run_at_once(change_tables(shard, plan.tables, ask))
    return shard


def change_tables(
    shard: Shard, plans: dict[str, TablePlan], ask: Consent | None = None
) -> Operation[None]:
    """One at a time. With no `ask`, items are evicted if the new limits have no room for them.

    The shard goes on serving meanwhile. An error leaves its tables with the options that they had.
    """
    change = ShardChange(shard, plans)
    try:
        yield Blocking(change.restore_tables)
        if ask:
            yield from ask(change)
        yield Blocking(change.create_tables)
        yield from change.prepare()
        if ask and shard.tables:  # they may have taken more items since the first answer
            yield from ask(change)
        yield from change.apply()
    finally:
        change.abandon()


class ShardChange:
    """Owns one change of a shard's tables. `change_tables` takes it through its steps."""

    def __init__(self, shard: Shard, plans: dict[str, TablePlan]) -> None:
        self._shard = shard
        self._budget = shard.budget
        self._plans = plans
        self._changes = {
            served: _checked(served, OptionChange(served.table, _options_of(plans[name])))
            for name, served in shard.tables.items()
            if served.table.options != _options_of(plans[name])
        }
        self._new_tables: dict[str, ServedTable] = {}
        self._unopened = [name for name in plans if name not in shard.tables]
        # A restore runs on another thread, which must not push out the items of tables in service.
        # So it reads the new tables under a budget of their own.
        part_bytes = self._budget.size_bytes * len(self._unopened) // len(plans)
        self._restore_budget = Budget(max(self._budget.count_free_bytes(), part_bytes))

    def restore_tables(self) -> None:
        """Reads the stored tables that the shard does not serve yet."""
        shard = self._shard
        if shard.folder:
            stored = shard.folder.stored_tables()
            wanted = [name for name in self._unopened if name in stored]
            makers = self._makers(wanted, self._restore_budget)
            for name, (contents, journal) in shard.folder.restore(makers).items():
                self._add_restored(name, contents, journal, journal.opened_head)
        # A restart must not go back to the snapshot, behind the other shards and the clients.
        elif shard.plan.restore and not (shard.tables or shard.plan.is_restart):
            self._restore_snapshot(shard.plan.restore)

    def _restore_snapshot(self, source: RestoreSource) -> None:
        with restore_source.opened(source, self._shard.plan.salvage) as found:
            for name in found.tables:
                if name in self._plans:
                    contents = self._make_empty(name, self._restore_budget)
                    self._add_restored(name, contents, None, found.load(name, contents))
                else:
                    log.warning("table %r of %s is not set up, and is left out", name, source.path)

    def _add_restored(
        self, name: str, contents: Contents, journal: Journal | None, stored: Head | None
    ) -> None:
        shard = self._shard
        served = ServedTable(name, contents, journal, shard.instance_id, shard.clock)
        self._new_tables[name] = served
        self._unopened.remove(name)
        change = OptionChange(served.table, served.table.options, stored)
        self._changes[served] = _checked(served, change)

    def create_tables(self) -> None:
        """Makes the tables that are new. This is the first step that writes to the disk."""
        shard = self._shard
        makers = self._makers(self._unopened, Budget())
        created: Mapping[str, tuple[Contents, Journal | None]]
        if shard.folder:
            created = shard.folder.accept(self._plans, makers)
        else:
            created = {name: (make(), None) for name, make in makers.items()}
        for name, (contents, journal) in created.items():
            served = ServedTable(name, contents, journal, shard.instance_id, shard.clock)
            self._new_tables[name] = served

    def fits(self, sizes: Sizes) -> Fits:
        """What the change would cost each table. `sizes` has those on all shards, if known."""
        self._join_budget()
        tables = self._shard.tables | self._new_tables
        for name, served in tables.items():
            served.table.note_shard_sizes(sizes.get(name, ()))
        limits = self._budget.limits(self._planned()) if self._needs_room() else {}
        fits = {}
        for name, served in tables.items():
            table = served.table
            if served in self._changes or table in limits:
                change = self._changes.get(served) or OptionChange(table, table.options)
                fits[name] = Fit(*_checked(served, change).cost(limits.get(table)))
            else:
                fits[name] = Fit(table.size)
        return fits

    def prepare(self) -> Operation[None]:
        """Does all the slow work, a slice at a time."""
        self._join_budget()
        # Ask first for what the system may refuse, and only then drop items to make room.
        for served, change in self._changes.items():
            with reserving_memory(served.name, change.options.settings):
                _checked(served, change).reserve()
        if self._needs_room():
            self._budget.make_room(self._planned())
            yield from self._shard.commit_removals()
        for served, change in self._changes.items():
            for read in change.prepare():
                if read:
                    yield from served.disk.read(served.disk.cold_read(read))
                yield Pause()
        for served, change in self._changes.items():  # a table may have got its schema meanwhile
            _checked(served, change)

    def apply(self) -> Operation[None]:
        """Puts the options to use. A restored table has them before any client can reach it."""
        in_service = [served for served in self._changes if served.name in self._shard.tables]
        for served in self._changes:
            if served not in in_service:
                yield from served.disk.write(self._apply_to(served, is_restored=True), "never")
        for name in self._plans:
            if name in self._new_tables:
                self._shard.add(self._new_tables.pop(name))
        for served in in_service:
            yield from served.disk.write(self._apply_to(served, is_restored=False), "never")

    def _apply_to(self, served: ServedTable, is_restored: bool) -> DiskWork[None]:
        """It cannot fail: a head that is not written now is written later."""
        dropped = self._changes[served].apply()
        if dropped and is_restored:
            settings = served.table.settings
            are_oldest = settings.evict == names.EVICT_OLDEST and not settings.max_uses
            count = f"the oldest {dropped:,}" if are_oldest else f"{dropped:,}"
            log.warning("table %r: %s items are dropped", served.name, count)
        served.capacity_warnings.start_over()
        served.items_changed.announce()
        if journal := served.disk.journal:
            yield from served.disk.try_to(journal.commit_settings())

    def abandon(self) -> None:
        """Frees all that has been prepared and not applied."""
        for change in self._changes.values():
            change.abandon()
        for served in self._new_tables.values():
            served.contents.discard()

    def _makers(self, tables: list[str], budget: Budget) -> dict[str, MakeEmpty]:
        return {name: functools.partial(self._make_empty, name, budget) for name in tables}

    def _make_empty(self, name: str, budget: Budget) -> Contents:
        plan = self._shard.plan
        options = _options_of(self._plans[name])
        position = ShardPosition(plan.shard_index, plan.shard_count)
        serial = keys.first_serial(name, self._shard.clock.wall())
        seed = None if plan.seed is None else [plan.seed, position.index, *name.encode()]
        with reserving_memory(name, options.settings):
            table = new_table(options, position, serial, np.random.default_rng(seed))
        return Contents(table, budget)

    def _join_budget(self) -> None:
        for served in self._new_tables.values():
            served.contents.join(self._budget)

    def _planned(self) -> dict[Table, TableOptions]:
        return {served.table: change.options for served, change in self._changes.items()}

    def _needs_room(self) -> bool:
        """Tables may pass the budget by its tolerance only if they are as they were stored."""
        changes = self._changes.values()
        is_exact = any(change.needs_more_of_budget or change.left_out for change in changes)
        return self._budget.fullness(self._planned()) > (1 if is_exact else TOLERANCE)


def _options_of(plan: TablePlan) -> TableOptions:
    fields = pb.TableSettings.DESCRIPTOR.fields
    numbers = [field.number for field in fields if field.name in plan.given]
    chosen = Chosen(settings=numbers, max_bytes=plan.given_max_bytes)
    return TableOptions(plan.settings, plan.max_bytes, chosen)


def _checked(served: ServedTable, change: OptionChange) -> OptionChange:
    if served.disk.stall:
        raise Unavailable(f"table {served.name!r} {served.disk.stall}")
    try:
        change.check()
    except InvalidInput as error:
        raise InvalidInput(f"table {served.name!r}: {error}") from None
    return change

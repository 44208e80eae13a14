"""Gives a shard other table options and more tables. A start does so to a shard that has none.

A change goes through these steps, and until the last it can be abandoned:
1. `restore` reads the stored tables that the shard does not serve yet.
2. `fits` says what the options would cost, for config/consent.py to decide on.
3. `create`, `make_room` and each table's `prepare` do the slow work, while the shard goes on.
4. `add_tables` and each table's `apply` put the options to use.
"""

from apex_replay_server.config.consent import Fit, Fits, Sizes
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.shard.opening import Opener, options_of
from apex_replay_server.shard.service import ShardService
from apex_replay_server.shard.table_change import TableChange
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage.steps import run_now
from apex_replay_server.table.budget import TOLERANCE, Budget
from apex_replay_server.table.table import Table, TableOptions


def begin_start(plan: ShardPlan, opener: Opener) -> "ShardChange":
    """A shard's start, up to the decision on its `fits`. Follow it with `finish_start`."""
    start = ShardChange(ShardService(plan, {}), opener, plan.tables)
    start.restore()
    return start


class ShardChange:
    """Owns one change of a shard's tables.

    `restore` and `create` block, and may run on any thread. All else runs on the tables' thread.
    """

    def __init__(self, shard: ShardService, opener: Opener, plans: dict[str, TablePlan]) -> None:
        self.changes = [
            TableChange(service, options_of(plans[name]), is_restored=False)
            for name, service in shard.tables.items()
            if service.table.options != options_of(plans[name])
        ]
        self.new_tables: list[TableService] = []
        self._shard, self._opener, self._budget = shard, opener, opener.budget
        self._order = list(plans)
        self._unserved = {name: plan for name, plan in plans.items() if name not in shard.tables}
        # Another thread must not push out the items of tables that are in use, so new tables are
        # read under a budget of their own.
        part_bytes = self._budget.size_bytes * len(self._unserved) // len(plans)
        self._new_budget = Budget(max(self._budget.count_free_bytes(), part_bytes))

    def restore(self) -> None:
        stored = self._opener.stored_among(self._unserved)
        self.new_tables = self._opener.open_tables(stored, self._new_budget)
        for service in self.new_tables:
            self.changes.append(TableChange(service, service.table.options, is_restored=True))
            del self._unserved[service.name]

    def fits(self, sizes: Sizes) -> Fits:
        """`sizes` has each table's on all shards, if those are known. No item changes."""
        self._join_budget()
        services = [*self._shard.tables.values(), *self.new_tables]
        for service in services:
            service.table.capacity.note_sizes(sizes.get(service.name, ()))
        limits = self._budget.limits(self._planned()) if self._needs_room() else {}
        changes = {change.service: change for change in self.changes}
        fits = {}
        for service in services:
            table = service.table
            if service in changes or table in limits:
                change = changes.get(service) or TableChange(service, table.options, False)
                change.check()
                fits[service.name] = change.fit(limits.get(table))
            else:
                fits[service.name] = Fit(len(table.index))
        return fits

    def make_room(self) -> None:
        """Preparing new options takes the memory that they need, so any items go for that first.

        What the system may refuse comes before that.
        """
        self._join_budget()
        for change in self.changes:
            change.reserve()
        if self._needs_room():
            self._budget.make_room(self._planned())

    def create(self) -> None:
        self.new_tables += self._opener.open_tables(self._unserved, Budget())
        self._unserved = {}

    def add_tables(self) -> list[TableService]:
        self._join_budget()
        added = sorted(self.new_tables, key=lambda service: self._order.index(service.name))
        self.new_tables = []
        for service in added:
            self._shard.add(service)
        return added

    def abandon(self) -> None:
        """After the change is applied, this does nothing."""
        for change in self.changes:
            change.abandon()
        for service in self.new_tables:
            service.contents.discard()
        self.changes, self.new_tables = [], []

    def finish_start(self) -> ShardService:
        """Steps 3 and 4, for a shard that serves nobody yet."""
        self.create()
        self.make_room()
        self.add_tables()
        for change in self.changes:
            run_now(change.apply())
        return self._shard

    def _join_budget(self) -> None:
        for service in self.new_tables:
            service.contents.join(self._budget)

    def _planned(self) -> dict[Table, TableOptions]:
        return {change.service.table: change.options for change in self.changes}

    def _needs_room(self) -> bool:
        """Tables get the tolerance only if they are as they were stored."""
        is_exact = any(change.needs_more_of_budget or change.left_out for change in self.changes)
        return self._budget.fullness(self._planned()) > (1 if is_exact else TOLERANCE)

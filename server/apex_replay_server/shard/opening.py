"""Makes a shard's tables, empty or as its data directory has them."""

import functools
from collections.abc import Collection

import numpy as np

from apex_replay_core import keys
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Chosen
from apex_replay_server.config.plan import ShardPlan, TablePlan
from apex_replay_server.shard.operation import Clock
from apex_replay_server.shard.served_table import ServedTable
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.storage.restore import MakeEmpty, ShardFolder
from apex_replay_server.table.budget import Budget
from apex_replay_server.table.option_change import reserving_memory
from apex_replay_server.table.queue import new_table
from apex_replay_server.table.table_options import ShardPosition, TableOptions


def options_of(plan: TablePlan) -> TableOptions:
    fields = pb.TableSettings.DESCRIPTOR.fields
    numbers = [field.number for field in fields if field.name in plan.given]
    chosen = Chosen(settings=numbers, max_bytes=plan.given_max_bytes)
    return TableOptions(plan.settings, plan.max_bytes, chosen)


class Opener:
    """Owns the shard's budget, and its folder if it has one. One thread at a time opens tables."""

    def __init__(
        self, plan: ShardPlan, folder: ShardFolder | None, instance_id: int, clock: Clock
    ) -> None:
        self.budget = Budget(plan.budget_bytes)
        self.folder = folder
        self._plan = plan
        self._instance_id = instance_id
        self._clock = clock

    def restore(self, plans: dict[str, TablePlan], budget: Budget) -> list[ServedTable]:
        """Reads those of these tables that are stored. It writes nothing, unless it salvages."""
        if self.folder is None:
            return []
        stored = self.folder.stored_tables()
        plans = {name: plan for name, plan in plans.items() if name in stored}
        opened = self.folder.restore(self._makers(plans, budget))
        return [self._served(name, *parts) for name, parts in opened.items()]

    def create(self, plans: dict[str, TablePlan], all_names: Collection[str]) -> list[ServedTable]:
        """Makes these new tables, and readies the restored ones for writing."""
        makers = self._makers(plans, Budget())
        if self.folder is None:
            return [self._served(name, make(), None) for name, make in makers.items()]
        opened = self.folder.accept(all_names, makers)
        return [self._served(name, *parts) for name, parts in opened.items()]

    def _served(self, name: str, contents: Contents, journal: Journal | None) -> ServedTable:
        return ServedTable(name, contents, journal, self._instance_id, self._clock)

    def _makers(self, plans: dict[str, TablePlan], budget: Budget) -> dict[str, MakeEmpty]:
        return {
            name: functools.partial(self._empty, name, plan, budget) for name, plan in plans.items()
        }

    def _empty(self, name: str, table: TablePlan, budget: Budget) -> Contents:
        plan = self._plan
        shard = ShardPosition(plan.shard_index, plan.shard_count)
        seed = None if plan.seed is None else [plan.seed, shard.index, *name.encode()]
        serial = keys.first_serial(name, self._clock.wall())
        rng = np.random.default_rng(seed)
        with reserving_memory(name, table.settings):
            return Contents(new_table(options_of(table), shard, serial, rng), budget)

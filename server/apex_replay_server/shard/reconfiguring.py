"""Gives a running shard other table options and more tables, with the effect of a restart.

A change is first checked, then prepared a slice at a time while the shard goes on as it was, and
then applied in one step for each table. Until then it can be abandoned.
"""

from collections.abc import Iterator

import numpy as np

from apex_replay_proto import settings_ids
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_server.config.plan import TablePlan
from apex_replay_server.memory import saving
from apex_replay_server.memory.law import Law
from apex_replay_server.memory.table import INDEX_BYTES, terminated_field
from apex_replay_server.shard.service import ShardService
from apex_replay_server.shard.table_service import TableService
from apex_replay_server.storage import changes
from apex_replay_server.storage.steps import Steps, at_once

SLICE_ITEMS = 1 << 15


def checked(shard: ShardService, tables: dict[str, TablePlan]) -> list["TableChange"]:
    """For the tables that it has, and whose plans are not those they have. It changes nothing."""
    return [
        TableChange(service, tables[name])
        for name, service in shard.tables.items()
        if (service.table.settings, service.table.max_bytes)
        != (tables[name].settings, tables[name].max_bytes)
    ]


class TableChange:
    """Owns one table's next law, until that is applied. Only the table's thread uses it."""

    def __init__(self, service: TableService, plan: TablePlan) -> None:
        self.service, self._table, self._plan = service, service.table, plan
        self.check()

    def check(self) -> None:
        table, plan = self._table, self._plan
        if self.service.disk_stall:
            raise Unavailable(f"table {self.service.name!r} {self.service.disk_stall}")
        try:
            changes.check_live(table, plan.settings, plan.max_bytes, plan.given)
            if (
                plan.settings.terminal_bias
                and table.schema
                and terminated_field(table.schema) is None
            ):
                raise InvalidInput(
                    "a terminal_bias needs a field 'terminated', which its items lack"
                )
        except InvalidInput as error:
            raise InvalidInput(f"table {self.service.name!r}: {error}") from None

    def prepare(self) -> Iterator[Steps[None]]:
        """Each may read cold items. The table may be used in any way between them."""
        table, settings = self._table, self._plan.settings
        self.check()
        with changes.reserving_memory(self.service.name, settings):
            table.make_slots_for(settings)
            if settings_ids.of_law(settings) == settings_ids.of_law(table.settings):
                return
            table.laws.append(law := table.laws[0].successor(settings, table.episodes))
        for selector in law.selectors:
            selector.release_memory()  # which gives it huge pages, and is slow once it is filled
            yield at_once(None)
        key, stop = 0, table.next_key
        while key < stop and len(numbers := table.index.live_from(key, SLICE_ITEMS)):
            after = table.index.numbering.key(numbers.item(-1)) + 1
            yield self._fill(law, key)
            key = after
        for selector in law.selectors:
            for _ in selector.catch_up_in_slices():
                yield at_once(None)

    def abandon(self) -> None:
        del self._table.laws[1:]

    def apply(self) -> Steps[None]:
        """Exclusive, and it cannot fail: a head that is not written now is written later."""
        table, before = self._table, saving.head_of(self._table)
        table.take_settings(self._plan.settings, self._plan.max_bytes)
        if table.settings.capacity < before.settings.capacity or table.is_past_hard_capacity:
            table.trim()
        table.keep_within_bytes(INDEX_BYTES)
        changes.restart_ratio(table, before)
        yield from self.service.commit_settings()

    def _fill(self, law: Law, key: int) -> Steps[None]:
        """For a slice of the items from this key on."""
        table, old, is_terminal = self._table, self._table.laws[0], None
        found = table.oldest(SLICE_ITEMS, key)
        if law.has_bias and not old.has_bias and table.schema and len(found.keys):
            field = terminated_field(table.schema) or 0
            flags = yield from self.service.column(found.items, table.schema, field)
            is_terminal = np.asarray(flags.reshape(len(flags), -1).any(axis=1))
        slots = table.index.live_slots(found.keys)[0]  # the table may have changed during a read
        live = slots[slots >= 0]
        if is_terminal is not None:
            is_terminal = is_terminal[slots >= 0]
        elif law.has_bias:
            is_terminal = old.selector.are_terminal(live)
        law.fill(live, old.selector.tree.priorities(live), is_terminal)

"""Carries out the parent's orders to change the shard's tables (config/handshake.py)."""

import asyncio
import logging
from collections.abc import Callable

from apex_replay_proto.errors import ReplayError
from apex_replay_server.config import handshake
from apex_replay_server.config.handshake import Done, Failed, Order, Working
from apex_replay_server.config.plan import TablePlan
from apex_replay_server.shard import reconfiguring
from apex_replay_server.shard.rpc.calls import Calls
from apex_replay_server.shard.table_service import TableService

log = logging.getLogger("apex_replay_server")

_WORKING_EVERY_S = 1.0


class Orders:
    """Owns the change that is under way. Only the event loop uses it, with no lock."""

    def __init__(
        self,
        calls: Calls,
        open_table: Callable[[str, TablePlan], TableService],
        start_table: Callable[[TableService], None],
        answer: Callable[[handshake.Message], None],
    ) -> None:
        """`open_table` may take long, and is called on another thread."""
        self.waiting = asyncio.Queue[Order]()
        self._calls, self._answer = calls, answer
        self._open_table, self._start_table = open_table, start_table
        self._changes: list[reconfiguring.TableChange] = []
        self._new_tables: list[TableService] = []

    async def run(self) -> None:
        while True:
            work = asyncio.create_task(self._carry_out(await self.waiting.get()))
            try:
                while (await asyncio.wait([work], timeout=_WORKING_EVERY_S))[1]:
                    self._answer(Working())
                work.result()
            except Exception as error:  # not even a bug may cost the shard its items
                if not isinstance(error, ReplayError):
                    log.exception("the change of options failed")
                self._abandon()
                self._answer(Failed.of(error))
            else:
                self._answer(Done())
            finally:
                work.cancel()

    async def _carry_out(self, order: Order) -> None:
        shard = self._calls.shard
        match order.step:
            case "check":
                shard.may_change_settings = True
                self._changes = reconfiguring.checked(shard, order.tables)
            case "prepare":
                for change in self._changes:
                    await self._calls.tables[change.service].run_slices(change.prepare())
                for name in order.tables.keys() - shard.tables.keys():
                    opening = asyncio.to_thread(self._open_table, name, order.tables[name])
                    self._new_tables.append(await opening)
                for change in self._changes:
                    change.check()  # more items may have come
            case "apply":
                for service in self._new_tables:
                    self._start_table(service)
                tables = self._calls.tables
                await asyncio.gather(*(tables[c.service].apply(c.apply()) for c in self._changes))
                self._changes, self._new_tables = [], []
            case "abandon":
                self._abandon()
            case "note":
                shard.reload_problem = order.problem

    def _abandon(self) -> None:
        for change in self._changes:
            change.abandon()
        self._changes, self._new_tables = [], []

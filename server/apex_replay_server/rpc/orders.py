"""Carries out the parent's orders to change the shard's tables (config/handshake.py)."""

import asyncio
import logging
from collections.abc import Callable

from apex_replay_core.errors import ReplayError
from apex_replay_server.config import handshake
from apex_replay_server.config.consent import Fits
from apex_replay_server.config.handshake import Done, Failed, Order, Working
from apex_replay_server.rpc.async_table import AsyncTable
from apex_replay_server.rpc.calls import Calls
from apex_replay_server.shard.opening import Opener
from apex_replay_server.shard.reconfiguring import ShardChange

log = logging.getLogger("apex_replay_server")

_WORKING_EVERY_S = 1.0


class Orders:
    """Owns the change that is under way. Only the event loop uses it, with no lock."""

    def __init__(
        self,
        calls: Calls,
        opener: Opener,
        start_saving: Callable[[AsyncTable], None],
        answer: Callable[[handshake.Message], None],
    ) -> None:
        self._calls, self._opener = calls, opener
        self._start_saving, self._answer = start_saving, answer
        self._change: ShardChange | None = None

    async def run(self, waiting: asyncio.Queue[Order]) -> None:
        while True:
            work = asyncio.create_task(self._carry_out(await waiting.get()))
            try:
                while (await asyncio.wait([work], timeout=_WORKING_EVERY_S))[1]:
                    self._answer(Working())
                fits = work.result()
            except Exception as error:  # not even a bug may cost the shard its items
                if not isinstance(error, ReplayError):
                    log.exception("the change of options failed")
                self._abandon()
                self._answer(Failed.of(error))
            else:
                self._answer(Done(fits))
            finally:
                work.cancel()

    async def _carry_out(self, order: Order) -> Fits:
        shard, change = self._calls.shard, self._change
        match order.step:
            case "check":
                shard.may_change_settings = True
                self._change = change = ShardChange(shard, self._opener, order.tables)
                await asyncio.to_thread(change.restore)
                return change.fits({})
            case "measure" if change:
                return change.fits(order.sizes)
            case "prepare" if change:
                await asyncio.to_thread(change.create)
                change.make_room()
                for each in change.changes:
                    if table := self._calls.tables.get(each.service):
                        await table.run_slices(each.prepare())
                return change.fits({})
            case "apply" if change:
                await self._apply(change)
            case "abandon":
                self._abandon()
            case "note":
                shard.reload_problem = order.problem
        return {}

    async def _apply(self, change: ShardChange) -> None:
        self._change = None
        added = [self._calls.add_table(service) for service in change.add_tables()]
        tables = self._calls.tables
        await asyncio.gather(*(tables[each.service].apply(each.apply()) for each in change.changes))
        for table in added:
            self._start_saving(table)

    def _abandon(self) -> None:
        if self._change:
            self._change.abandon()
        self._change = None

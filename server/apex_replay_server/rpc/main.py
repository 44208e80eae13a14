"""The main program of a shard's process.

It reads its plan from standard input, and reports its start to its parent (config/handshake.py). It
takes orders from there too, and stops when standard input closes or its parent is gone. No signal
to the whole job stops it.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys

from apex_replay_core.errors import ReplayError
from apex_replay_server.config import handshake, logs
from apex_replay_server.config.handshake import UNSAVED, Failed, Ready
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.rpc.listening import CannotBind, listeners
from apex_replay_server.rpc.parent import Parent
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.rpc.service import ReplayService
from apex_replay_server.shard import inserts, reconfiguring
from apex_replay_server.shard.operation import run_at_once
from apex_replay_server.shard.saves import TableSaves
from apex_replay_server.shard.shard import Shard

log = logging.getLogger("apex_replay_server")

_STOP_GRACE_S = 0.1
_STALL_CHECK_S = 0.2
# A shard that is stopping gives up its last save once a disk call has taken this long. That is
# just before its parent would kill it, which would not tell anyone that the save was lost.
_GIVE_UP_SAVING_S = 50.0


class _Program:
    """Owns the life of the process: its start, its background tasks, and its stop."""

    def __init__(self, plan: ShardPlan) -> None:
        self._plan = plan
        self._loop = asyncio.get_running_loop()
        self._runner = Runner()
        self._has_started = False
        self._must_stop = asyncio.Event()
        self._calls_have_ended = asyncio.Event()
        self._savers: dict[str, tuple[TableSaves, asyncio.Task[bool]]] = {}
        self._parent = Parent(plan.parent_pid, self._ask_to_stop)

    async def run(self, stack: contextlib.ExitStack) -> int:
        """Returns the exit status."""
        plan = self._plan
        parent = self._parent
        try:
            with parent.forwarding_log():
                ask = parent.ask_consent if plan.waits_for_consent else None
                shard = reconfiguring.start(plan, stack, ask=ask)
                _store_unstored(shard)
            service = ReplayService(shard, self._runner)
            servers, plain_address = listeners(service, plan.address, plan.secrets)
        except ReplayError as error:
            failed = Failed.of(error)
            parent.tell(Failed("port", failed.reason) if isinstance(error, CannotBind) else failed)
            return 1
        self._has_started = True
        for server in servers:
            await server.start()
        self._adopt_tables(service)
        obeying = asyncio.create_task(
            parent.obey(shard, self._runner, lambda: self._adopt_tables(service))
        )
        obeying.add_done_callback(self._stop_after)
        parent.tell(Ready(plain_address))

        await self._must_stop.wait()
        obeying.cancel()
        recalls = [served.use_recall for served in shard.tables.values() if served.disk.journal]
        for recall in recalls:
            stack.enter_context(recall.under_way())
        await asyncio.gather(*(self._runner.run(recall.wait()) for recall in recalls))
        for server in servers:
            await server.stop(_STOP_GRACE_S)
        is_saved = await self._save_last()
        # Calls that the stop cut off end by themselves. grpcio prints a traceback for any other.
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=1)
        return 0 if is_saved else UNSAVED

    def _adopt_tables(self, service: ReplayService) -> None:
        """Starts to watch and to save each table that is new."""
        service.observer.watch_new_tables()
        for name, served in service.shard.tables.items():
            if served.disk.journal and name not in self._savers:
                saves = TableSaves(served.disk, served.disk.journal)
                task = asyncio.create_task(self._runner.keep_saved(saves, self._calls_have_ended))
                task.add_done_callback(self._stop_after)
                self._savers[name] = (saves, task)

    def _stop_after(self, _: object) -> None:
        """A background task ends early only by a bug, and to go on without it would hide that."""
        self._must_stop.set()

    def _ask_to_stop(self) -> None:
        """Any thread may call it."""
        if not self._has_started:
            os._exit(0)  # a restore may be long, and is safe to cut off anywhere
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._must_stop.set)

    async def _save_last(self) -> bool:
        for saves, _ in self._savers.values():
            saves.stop_compacting()
        self._calls_have_ended.set()
        tasks = [task for _, task in self._savers.values()]
        while not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=_STALL_CHECK_S)
            for (disk, _), queue in self._runner.queues.items():
                if queue.call_age_s > _GIVE_UP_SAVING_S:
                    log.error("cannot save to %s: the disk does not respond", disk.path)
                    os._exit(UNSAVED)  # the directory must stay locked while a write may land
        return all(await asyncio.gather(*tasks))


def _store_unstored(shard: Shard) -> None:
    """Inserts what a Local's actors held at its snapshot. Their states will not send it again."""
    for name, served in shard.tables.items():
        run_at_once(inserts.store_unstored(shard, name))
        if left := sum(entry.items for entry in served.contents.unstored):
            log.warning(
                "queue %r is full, so %s items that actors held are left to their states",
                *(name, f"{left:,}"),
            )
        served.contents.unstored.clear()


async def _serve(plan: ShardPlan, stack: contextlib.ExitStack) -> int:
    return await _Program(plan).run(stack)


def main() -> None:
    for number in handshake.JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # or every full collection, and the exit, would walk all that has been imported
    line = sys.stdin.readline()
    if line:
        plan = ShardPlan.from_json(line)
        logs.configure(plan.log_format, shard=plan.shard_index)
        with contextlib.ExitStack() as stack:
            sys.exit(asyncio.run(_serve(plan, stack)))


if __name__ == "__main__":
    main()

"""Runs a shard's operations on the event loop, with their disk calls on other threads."""

import asyncio
import contextlib
import functools
import time

from apex_replay_server.rpc.disk_queue import DiskQueue
from apex_replay_server.shard import saves
from apex_replay_server.shard.operation import (
    Blocking,
    Effect,
    Lane,
    OnDisk,
    Operation,
    Pause,
    TakeTurn,
    Wait,
)
from apex_replay_server.shard.saves import RepeatedSave, TableSaves
from apex_replay_server.shard.table_disk import TableDisk
from apex_replay_server.storage.disk_work import Result

# With no pause at all, another call would get only one of its several steps between two slices.
_PAUSE_S = 0.001
# A disk call that takes longer has stalled. An append only has to reach the page cache, but a sync
# may take seconds on a disk that is merely busy.
STALL_S = {Lane.LOG: 2.0, Lane.READS: 2.0, Lane.STATE: 10.0, Lane.PARAMS: 10.0}


class Runner:
    """Owns a DiskQueue for each lane of each table. Only the event loop uses it, with no lock."""

    def __init__(self) -> None:
        self.queues: dict[tuple[TableDisk, Lane], DiskQueue] = {}
        self._insert_line = asyncio.Lock()

    async def run(self, operation: Operation[Result]) -> Result:
        """If the caller is cancelled, the operation is closed."""
        answer: object = None
        error: Exception | None = None
        try:
            while True:
                effect = operation.throw(error) if error else operation.send(answer)
                answer = error = None
                try:
                    answer = await self._carry_out(effect)
                except Exception as failure:
                    error = failure
        except StopIteration as stop:
            result: Result = stop.value
            return result
        finally:
            error = None  # or it would be in a reference cycle with this frame
            operation.close()

    async def keep_saved(self, table_saves: TableSaves, stopped: asyncio.Event) -> bool:
        """Ends with a save that began once `stopped` was set, and returns whether that worked."""
        await asyncio.gather(*(self._repeat(save, stopped) for save in table_saves.repeated))
        return await self.run(table_saves.last_save())

    async def _repeat(self, save: RepeatedSave, stopped: asyncio.Event) -> None:
        took_s = 0.0
        while True:
            # Resting at least as long as a save took leaves a slow disk time for the log. A save
            # that waited out a stall may have taken hours, which says nothing of the disk's speed.
            rest_s = min(max(save.every_s, took_s), saves.LONGEST_REST_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), rest_s)
                return
            started = time.monotonic()
            await self.run(save.run())
            took_s = time.monotonic() - started

    async def _carry_out(self, effect: Effect) -> object:
        match effect:
            case OnDisk():
                queue = self._queue(effect.disk, effect.lane)
                outcome = queue.run(effect.work, effect.gives_up, effect.is_bulk)
                if effect.is_awaited:
                    return await outcome
            case TakeTurn():
                # The loop runs all that is ready before it looks for more. Without this line, each
                # step of a learner's call would wait for an insert from every actor.
                async with self._insert_line:
                    await asyncio.sleep(0)
            case Wait():
                return await _wait(effect)
            case Pause():
                await asyncio.sleep(_PAUSE_S)
            case Blocking():
                return await asyncio.to_thread(effect.call)
        return None

    def _queue(self, disk: TableDisk, lane: Lane) -> DiskQueue:
        if (disk, lane) not in self.queues:
            assert disk.journal is not None
            self.queues[disk, lane] = DiskQueue(
                f"apex-replay {lane.value}",
                STALL_S[lane],
                functools.partial(disk.note_stall, lane),
                disk.journal.log_files.progress if lane is Lane.READS else None,
            )
        return self.queues[disk, lane]


async def _wait(wait: Wait) -> bool:
    changed = asyncio.Event()
    wait.signal.listeners.add(changed.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait.timeout_s):
                while not wait.is_done():
                    await changed.wait()
                    changed.clear()
    finally:
        wait.signal.listeners.discard(changed.set)
    return wait.is_done()

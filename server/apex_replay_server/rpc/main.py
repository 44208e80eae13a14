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
import threading
import time
from collections.abc import Callable, Iterator

from apex_replay_core.errors import ReplayError
from apex_replay_server.config import handshake, logs
from apex_replay_server.config.handshake import UNSAVED, Done, Failed, Logged, Order, Ready
from apex_replay_server.config.plan import ShardPlan
from apex_replay_server.rpc.async_table import AsyncTable, TableDisk
from apex_replay_server.rpc.calls import Calls
from apex_replay_server.rpc.listening import CannotBind, listeners
from apex_replay_server.rpc.orders import Orders
from apex_replay_server.rpc.saving import keep_saved
from apex_replay_server.shard import reconfiguring
from apex_replay_server.shard.opening import Opener
from apex_replay_server.shard.service import ShardService

log = logging.getLogger("apex_replay_server")

_PARENT_CHECK_S = 0.2
_STOP_GRACE_S = 0.1
# A shard that is stopping gives up its last save once a disk call has taken this long. That is
# just before its parent would kill it, which would not tell anyone that the save was lost.
_GIVE_UP_SAVING_S = 50.0


def _tell_parent(message: handshake.Message) -> None:
    with contextlib.suppress(OSError):  # it is gone, and this shard is about to follow
        sys.stdout.buffer.write(handshake.encode(message))
        sys.stdout.buffer.flush()


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell_parent(Logged(record.levelno, record.getMessage()))


@contextlib.contextmanager
def _logging_to_parent() -> Iterator[None]:
    log.addHandler(handler := _ToParent())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True


def _listen_to_parent(parent: int, take: Callable[[Order], None], stop: Callable[[], None]) -> None:
    pipe = handshake.take_input()

    def watch_input() -> None:
        with open(pipe, "rb", buffering=0) as lines:
            while (line := lines.readline()).strip() and line.endswith(b"\n"):
                take(Order.decode(line))
        stop()

    def watch_parent() -> None:
        # A process forked from the parent holds the pipe open, so its closing is not enough.
        while sys.platform == "win32" or os.getppid() == parent:
            time.sleep(_PARENT_CHECK_S)
        stop()

    for watch in (watch_input, watch_parent):
        threading.Thread(target=watch, daemon=True).start()


async def _start(plan: ShardPlan, opener: Opener, orders: asyncio.Queue[Order]) -> ShardService:
    start = reconfiguring.begin_start(plan, opener)
    if plan.waits_for_consent:
        _tell_parent(Done(start.fits({})))
        while (order := await orders.get()).step == "measure":
            _tell_parent(Done(start.fits(order.sizes)))
    return start.finish_start()


async def _serve(plan: ShardPlan, stack: contextlib.ExitStack) -> int:
    """Returns the exit status."""
    loop, told_to_stop, has_started = asyncio.get_running_loop(), asyncio.Event(), False
    waiting = asyncio.Queue[Order]()

    def stop() -> None:
        if not has_started:
            os._exit(0)  # a restore may be long, and is safe to cut off anywhere
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(told_to_stop.set)

    def take(order: Order) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(waiting.put_nowait, order)

    def start_saving(table: AsyncTable) -> None:
        if table.disk:
            disks.append(table.disk)
            savers.append(asyncio.create_task(keep_saved(table.disk, stopped)))
            # A saver ends early only by a bug, and to go on without it would hide that.
            savers[-1].add_done_callback(lambda _: told_to_stop.set())

    _listen_to_parent(plan.parent_pid, take, stop)
    try:
        with _logging_to_parent():
            opener = Opener(plan, stack)
            calls = Calls(await _start(plan, opener, waiting), plan.shared_bytes)
        servers, plain_address = listeners(calls, plan.address, plan.secrets)
    except ReplayError as error:
        _tell_parent(
            Failed("port", Failed.of(error).reason)
            if isinstance(error, CannotBind)
            else Failed.of(error)
        )
        return 1
    has_started, stopped = True, asyncio.Event()
    for server in servers:
        await server.start()
    disks, savers = list[TableDisk](), list[asyncio.Task[bool]]()
    for table in calls.tables.values():
        start_saving(table)
    orders = Orders(calls, opener, start_saving, _tell_parent)
    obeying = asyncio.create_task(orders.run(waiting))
    obeying.add_done_callback(lambda _: told_to_stop.set())  # likewise
    _tell_parent(Ready(plain_address))
    await told_to_stop.wait()
    obeying.cancel()
    for server in servers:
        await server.stop(_STOP_GRACE_S)
    stopped.set()
    while savers and (await asyncio.wait(savers, timeout=_PARENT_CHECK_S))[1]:
        _exit_if_stalled(disks)
    are_saved = await asyncio.gather(*savers)
    # Calls that the stop cut off end by themselves. grpcio prints a traceback for any that doesn't.
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks, timeout=1)
    return 0 if all(are_saved) else UNSAVED


def _exit_if_stalled(disks: list[TableDisk]) -> None:
    for disk in disks:
        if any(queue.call_age_s > _GIVE_UP_SAVING_S for queue in disk.queues):
            log.error("cannot save to %s: the disk does not respond", disk.journal.folder.path)
            os._exit(UNSAVED)  # the directory must stay locked for as long as a write may land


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

"""A shard's end of the pipes to its parent process. config/handshake.py has their messages."""

import asyncio
import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from apex_replay_core.errors import ReplayError
from apex_replay_server.config import handshake
from apex_replay_server.config.handshake import Done, Failed, Logged, Order, Working
from apex_replay_server.rpc.runner import Runner
from apex_replay_server.shard import reconfiguring
from apex_replay_server.shard.operation import Blocking, Operation
from apex_replay_server.shard.shard import Shard

log = logging.getLogger("apex_replay_server")

_CHECK_EVERY_S = 0.2
_WORKING_EVERY_S = 1.0


class _Abandoned(Exception):
    """The parent has given up the change of options."""


class Parent:
    """Owns the threads that watch the parent, and the orders that they have read."""

    def __init__(self, pid: int, on_stop: Callable[[], None]) -> None:
        """Any thread calls `on_stop`, once the parent asks for a stop or is gone."""
        self._pid = pid
        self._on_stop = on_stop
        self._pipe = handshake.take_input()
        self._orders = queue.SimpleQueue[Order]()
        self._owes_answer = False
        for watch in (self._read_orders, self._watch_process):
            threading.Thread(target=watch, daemon=True).start()

    def tell(self, message: handshake.Message) -> None:
        with contextlib.suppress(OSError):  # the parent is gone, and this shard is about to follow
            sys.stdout.buffer.write(handshake.encode(message))
            sys.stdout.buffer.flush()

    @contextlib.contextmanager
    def forwarding_log(self) -> Iterator[None]:
        """During a start, the log goes to the parent, which also takes it as a sign of life."""
        log.addHandler(handler := _Forwarder(self))
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
            log.propagate = True

    def ask_consent(self, change: reconfiguring.ShardChange) -> Operation[None]:
        """Says what a change would cost, and waits for the parent's decision for all shards."""
        self._answer(Done(change.fits({})))
        while (order := (yield Blocking(self._next_order))).step == "measure":
            self._answer(Done(change.fits(order.sizes)))
        if order.step == "abandon":
            raise _Abandoned

    async def obey(self, shard: Shard, runner: Runner, on_change: Callable[[], None]) -> None:
        """Carries out orders until it is cancelled. `on_change` follows each change of tables."""
        self._owes_answer = False
        self._keep_saying_working()
        try:
            while True:
                order = await asyncio.to_thread(self._next_order)
                if order.step == "check":
                    answer = await self._change_tables(shard, runner, order)
                    on_change()
                    self._answer(answer)
                else:
                    if order.step == "note":
                        shard.reload_problem = order.problem
                    self._answer(Done())
        finally:
            self._orders.put(Order("abandon"))  # for the thread that waits for an order

    async def _change_tables(self, shard: Shard, runner: Runner, order: Order) -> Done | Failed:
        shard.may_change_settings = True
        try:
            await runner.run(reconfiguring.change_tables(shard, order.tables, self.ask_consent))
        except _Abandoned:
            pass
        except Exception as error:  # not even a bug may cost the shard its items
            if not isinstance(error, ReplayError):
                log.exception("the change of options failed")
            return Failed.of(error)
        return Done()

    def _next_order(self) -> Order:
        order = self._orders.get()
        self._owes_answer = True
        return order

    def _answer(self, message: Done | Failed) -> None:
        self._owes_answer = False
        self.tell(message)

    def _keep_saying_working(self) -> None:
        asyncio.get_running_loop().call_later(_WORKING_EVERY_S, self._keep_saying_working)
        if self._owes_answer:
            self.tell(Working())

    def _read_orders(self) -> None:
        with open(self._pipe, "rb", buffering=0) as lines:
            while (line := lines.readline()).strip() and line.endswith(b"\n"):
                self._orders.put(Order.decode(line))
        self._on_stop()

    def _watch_process(self) -> None:
        # A process forked from the parent holds the pipe open, so its closing is not enough.
        while sys.platform == "win32" or os.getppid() == self._pid:
            time.sleep(_CHECK_EVERY_S)
        self._on_stop()


class _Forwarder(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.tell(Logged(record.levelno, record.getMessage()))

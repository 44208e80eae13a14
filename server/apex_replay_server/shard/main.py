"""The main program of a shard's process.

It reads its plan as one line of JSON on standard input. While it starts, it writes lines of JSON to
standard output: what it logs, and at last that it is ready or why it cannot be. It stops when
standard input closes or its parent is gone.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from apex_replay_proto.errors import InvalidInput, ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.config import logs
from apex_replay_server.shard.rpc.listening import listeners
from apex_replay_server.shard.saving import keep_saved
from apex_replay_server.shard.service import Service
from apex_replay_server.shard.tables import open_tables
from apex_replay_server.supervisor.process import UNSAVED, take_input

log = logging.getLogger("apex_replay_server")

_PARENT_CHECK_S = 0.2
_STOP_GRACE_S = 0.1


def _tell_parent(**message: object) -> None:
    with contextlib.suppress(OSError):  # it is gone, and this shard is about to follow
        sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
        sys.stdout.buffer.flush()


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell_parent(level=record.levelno, text=record.getMessage())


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


def _call_when_unwanted(parent: int, stop: Callable[[], None]) -> None:
    pipe = take_input()

    def watch_input() -> None:
        os.read(pipe, 1)
        stop()

    def watch_parent() -> None:
        # A process forked from the parent holds the pipe open, so its closing is not enough.
        while sys.platform == "win32" or os.getppid() == parent:
            time.sleep(_PARENT_CHECK_S)
        stop()

    signal.signal(signal.SIGTERM, lambda *_: stop())
    for watch in (watch_input, watch_parent):
        threading.Thread(target=watch, daemon=True).start()


async def _serve(plan: dict[str, Any], stack: contextlib.ExitStack) -> int:
    """Returns the exit status."""
    loop, unwanted, has_started = asyncio.get_running_loop(), asyncio.Event(), False

    def stop() -> None:
        if not has_started:
            os._exit(0)  # a restore may be long, and is safe to cut off anywhere
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(unwanted.set)

    _call_when_unwanted(plan["parent"], stop)
    try:
        with _logging_to_parent():
            tables, journals = open_tables(plan, stack)
        identity = pb.DescribeResponse(
            tables=list(tables), has_data_dir=bool(journals), **plan["identity"]
        )
        servers, plain = listeners(Service(tables, identity), plan["address"], **plan["secrets"])
    except (ReplayError, RuntimeError) as error:
        _tell_parent(
            error=" ".join(str(error).split()),
            is_input=isinstance(error, InvalidInput),
            is_port=isinstance(error, RuntimeError),
        )
        return 1
    has_started, stopped = True, asyncio.Event()
    for server in servers:
        await server.start()
    savers = [asyncio.create_task(keep_saved(journal, stopped)) for journal in journals]
    _tell_parent(ready=True, plain_address=plain)
    # A saver ends early only by a bug, and to go on without it would hide that.
    await asyncio.wait(
        [asyncio.create_task(unwanted.wait()), *savers], return_when=asyncio.FIRST_COMPLETED
    )
    for server in servers:
        await server.stop(_STOP_GRACE_S)
    stopped.set()
    are_saved = await asyncio.gather(*savers)
    # Calls that the stop cut off end by themselves. grpcio prints a traceback for any that doesn't.
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=1)
    return 0 if all(are_saved) else UNSAVED


def main() -> None:
    line = sys.stdin.readline()
    if line:
        plan = json.loads(line)
        logs.configure(plan["log_format"], shard=plan["identity"]["shard_index"])
        with contextlib.ExitStack() as stack:
            sys.exit(asyncio.run(_serve(plan, stack)))


if __name__ == "__main__":
    main()

"""The main program of a shard's process.

It reads its plan as one line of JSON on standard input, and answers with one line on standard
output: "ready", or why it cannot start. It stops when standard input closes or its parent is gone.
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
from typing import Any

import grpc
import numpy as np

from apex_replay_proto import keys, transport
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server import _routes
from apex_replay_server._guard import TokenGuard
from apex_replay_server._service import Service
from apex_replay_server.memory.queue import Queue
from apex_replay_server.memory.table import Shard, Table

_PARENT_CHECK_S = 0.5
_STOP_GRACE_S = 0.1


def _tables(plan: dict[str, Any]) -> dict[str, Table]:
    shard = Shard(plan["identity"]["shard_index"], plan["identity"]["shard_count"])
    tables = {}
    for name, settings in plan["tables"].items():
        seed = None if plan["seed"] is None else [plan["seed"], shard.number, *name.encode()]
        try:
            kind = Queue if settings["sampler"] == transport.QUEUE else Table
            tables[name] = kind(
                pb.TableSettings(**settings),
                shard,
                plan["max_bytes"][name],
                keys.first_serial(name, time.time()),
                np.random.default_rng(seed),
            )
        except (OSError, MemoryError):
            raise RuntimeError(
                f"table {name!r}: this machine cannot reserve the memory for a hard_capacity of "
                f"{settings['hard_capacity']:,}; lower the capacity"
            ) from None
    return tables


def _tell_parent(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # it is gone, and this shard is about to follow
        os.write(sys.stdout.fileno(), f"{line}\n".encode())


def _servers(plan: dict[str, Any]) -> list[grpc.aio.Server]:
    token, identity, client_ca = (plan["secrets"][n] for n in ("token", "identity", "client_ca"))
    replay, health = _routes.handlers(
        Service(_tables(plan), pb.DescribeResponse(**plan["identity"]))
    )
    guards = [TokenGuard(token)] if token else []
    server = grpc.aio.server(
        handlers=[replay, health], interceptors=guards, options=transport.SERVER_OPTIONS
    )
    if not identity:
        server.add_insecure_port(plan["address"])
        return [server]
    key, cert = identity
    tls = grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], client_ca.encode() if client_ca else None, bool(client_ca)
    )
    server.add_secure_port(plan["address"], tls)
    # The image's health check has no certificate to trust or to show.
    for_probes = grpc.aio.server(handlers=[health])
    for_probes.add_insecure_port("127.0.0.1:0")
    return [server, for_probes]


async def _serve(plan: dict[str, Any]) -> None:
    try:
        servers = _servers(plan)
    except RuntimeError as error:
        _tell_parent(" ".join(str(error).split()))
        return
    for server in servers:
        await server.start()

    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop_soon(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stop.set)

    def watch_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop_soon()

    signal.signal(signal.SIGTERM, stop_soon)
    threading.Thread(target=watch_input, daemon=True).start()
    _tell_parent("ready")
    # A process forked from the parent holds the pipe open, so its closing is not enough.
    while not stop.is_set() and (sys.platform == "win32" or os.getppid() == plan["parent"]):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _PARENT_CHECK_S)
    for server in servers:
        await server.stop(_STOP_GRACE_S)
    # Calls that the stop cut off end by themselves. grpcio prints a traceback for any that doesn't.
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=1)


def main() -> None:
    line = sys.stdin.readline()
    if line:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        asyncio.run(_serve(json.loads(line)))


if __name__ == "__main__":
    main()

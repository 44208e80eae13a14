"""The service on this machine: starts its shards, restarts one that dies, and stops them."""

import atexit
import logging
import os
import secrets
import threading
from typing import Any, Self

from apex_replay_proto import kernels
from apex_replay_proto.address import Address
from apex_replay_proto.errors import Unavailable
from apex_replay_server import _access, _ports
from apex_replay_server._memory_limit import memory_limit_bytes
from apex_replay_server._options import Options, load
from apex_replay_server._process import ShardProcess

log = logging.getLogger("apex_replay_server")

_WATCH_INTERVAL_S = 0.2
_RESTART_PAUSE_S = 2.0
# Another program may take a free port between our finding it and the shard's binding it.
_FREE_PORT_TRIES = 3
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# What a shard takes beside its tables, and the share of the rest that they may fill by default.
_SHARD_BYTES = 150_000_000
_TABLES_SHARE = 0.8


def _shard_max_bytes(options: Options) -> dict[str, int]:
    """Each table's max_bytes for one shard. Those that set none share what the others leave."""
    service = options.service
    given = {
        n: t.max_bytes // service.shard_count for n, t in options.tables.items() if t.max_bytes
    }
    limit = memory_limit_bytes() / service.shards
    free = max(_TABLES_SHARE * (limit - _SHARD_BYTES) - sum(given.values()), limit / 10)
    each = int(free / max(len(options.tables) - len(given), 1))
    return {name: given.get(name, each) for name in options.tables}


class Server:
    """A replay service, with each shard in a process of its own. It serves once this returns.

    It takes the options of `apex-replay serve` as keywords, and reads the same environment
    variables and `config` file. No shard outlives the process that made the Server.

        with Server(port=0, shards=2, capacity="2M") as server:
            client = apex_replay.Client(server.address)

    Raises InvalidInput for a wrong option, and Unavailable if a shard cannot start.
    """

    def __init__(self, **serve_options: Any) -> None:
        options = load(serve_options, os.environ)
        self._secrets = _access.secrets_of(options.service)
        _access.warn_if_open(options.service)
        self._shards: list[ShardProcess] = []
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="apex-replay shards", daemon=True)
        self._owner = os.getpid()
        tries = 1 if options.service.port else _FREE_PORT_TRIES
        for attempt in range(1, tries + 1):
            try:
                self._listening = self._start(options)
                break
            except BaseException as error:
                self._stop_shards()
                if attempt == tries or not isinstance(error, Unavailable):
                    raise
        atexit.register(self.close)
        self._watcher.start()
        for name, table in options.tables.items():
            log.info("table %r: %s", name, table.summary())
        if kernels.active.NAME == "c":
            log.info("using the C kernels")
        else:
            log.warning("using the NumPy kernels, which are slower; a C compiler builds fast ones")

    @property
    def address(self) -> str:
        """What a client on this machine dials."""
        host, port = self._listening
        return str(Address(_LOOPBACK_FOR.get(host, host), port))

    def close(self) -> None:
        """Stops the shards. Their items are gone."""
        if os.getpid() != self._owner:
            return  # in a forked child, the shards are still the parent's
        atexit.unregister(self.close)
        self._stopping.set()
        self._watcher.join()
        self._stop_shards()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, options: Options) -> Address:
        service = options.service
        port = service.port or _ports.find_free(service.host, service.shards)
        _ports.check_free(service.host, port, service.shards)
        max_bytes = _shard_max_bytes(options)
        service_id = 0 if service.peers else secrets.randbits(64) or 1
        for offset in range(service.shards):
            identity = {
                "shard_index": (service.shard_index or 0) + offset,
                "shard_count": service.shard_count,
                "peers": service.peers,
                "service_id": service_id,
            }
            plan = {
                "address": str(Address(service.host, port + offset)),
                "identity": identity,
                "max_bytes": max_bytes,
                "secrets": self._secrets,
                "seed": service.seed,
                "tables": {name: table.resolved() for name, table in options.tables.items()},
            }
            self._shards.append(ShardProcess(plan))
        for shard in self._shards:
            shard.wait_until_ready()
            log.info("shard on %s is process %d", shard.plan["address"], shard.pid)
        return Address(service.host, port)

    def _watch(self) -> None:
        while not self._stopping.wait(_WATCH_INTERVAL_S):
            for index, shard in enumerate(self._shards):
                status = shard.exit_status()
                if status is None or self._stopping.is_set():
                    continue
                address = shard.plan["address"]
                log.error("shard on %s ended with status %d; restarting it, empty", address, status)
                shard.stop()
                try:
                    self._shards[index] = shard = ShardProcess(shard.plan)
                    shard.wait_until_ready()
                    log.info("shard on %s is process %d", address, shard.pid)
                except OSError as error:
                    log.error("%s", error)
                    self._stopping.wait(_RESTART_PAUSE_S)

    def _stop_shards(self) -> None:
        for shard in self._shards:
            shard.ask_to_stop()
        while self._shards:
            self._shards.pop().stop()
